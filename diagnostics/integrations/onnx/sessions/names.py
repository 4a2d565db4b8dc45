"""Names the stage of each model's sessions, so that each model has its own coverage row."""

import collections

from diagnostics.instrumentation import Recorder, RunState

# The coverage table has a limited number of rows, which other stages need too.
_MAX_NAMED_MODELS = 32


class SessionNames(RunState):
    """The label of each model that a session of this run has loaded, by the model's key."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._labels: dict[bytes, str] = {}
        self._model_counts = collections.Counter[str]()

    def get_stage_name(self, pass_name: str, model_key: bytes, file_name: str) -> str:
        """Return `pass_name`, followed by the model's `file_name` or else by its ordinal.

        `file_name` is empty for a model that was loaded from bytes. The first such model has no
        label. Different models with one `file_name` are numbered.
        """
        if model_key not in self._labels and len(self._labels) < _MAX_NAMED_MODELS:
            self._model_counts[file_name] += 1
            ordinal = self._model_counts[file_name]
            numbered_name = f"{file_name or 'model'} #{ordinal}"
            self._labels[model_key] = file_name if ordinal == 1 else numbered_name
        label = self._labels.get(model_key, "other models")
        return f"{pass_name} of {label}" if label else pass_name
