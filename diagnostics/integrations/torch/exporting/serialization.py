"""Links a loaded `ExportedProgram` to the one that was saved with the same content."""

import collections
from collections.abc import Hashable
from typing import NamedTuple, override

from torch.export import ExportedProgram

from diagnostics.instrumentation import Pass, PatchedCall, Recorder, RunState
from diagnostics.integrations.torch.exporting.axes import AxisTrace
from diagnostics.integrations.torch.exporting.current import OpenExport
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher, hash_file
from diagnostics.integrations.torch.exporting.origins import Origins
from diagnostics.integrations.torch.exporting.programs import ExportedGraphProgram, WeightHashes
from diagnostics.integrations.torch.exporting.retention import Retention
from diagnostics.integrations.torch.exporting.stages import GraphStage

_MAX_PROGRAMS = 32


class _SavedProgram(NamedTuple):
    digest: bytes
    key: Hashable
    graph: ExportedGraphProgram
    axis_trace: AxisTrace
    weight_hashes: WeightHashes


class SavedPrograms(RunState):
    """The programs that `torch.export.save` has recently written, by the digest of their file."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._programs = collections.deque[_SavedProgram](maxlen=_MAX_PROGRAMS)

    def add(self, exported: ExportedProgram, file: object) -> None:
        if (digest := hash_file(file)) is None:
            return
        origins = self.recorder.get_state(Origins)
        key, graph = origins.get_graph(exported)
        hashes = WeightHasher().hash_weights(graph.get_weights())
        trace = origins.get_axis_trace(exported)
        self._programs.appendleft(_SavedProgram(digest, key, graph, trace, hashes))
        self.recorder.get_state(Retention).retain([exported], graph.get_tensors())

    def find_by_content(self, file: object) -> _SavedProgram | None:
        digest = hash_file(file) if self._programs else None
        return next((saved for saved in self._programs if saved.digest == digest), None)


class ProgramLoad(OpenExport):
    """A call of `torch.export.load`, which is a stage if the file was saved in this run."""

    def __init__(self, call: PatchedCall) -> None:
        super().__init__(call)
        self._saved = call.recorder.get_state(SavedPrograms).find_by_content(call.get_argument("f"))

    @override
    def check_result(self, pass_: Pass, result: ExportedProgram) -> None:
        if (saved := self._saved) is None:
            return
        graph = ExportedGraphProgram(result)
        # A later check runs every stage on the loaded weights, so it would miss a change in them.
        if WeightHasher().hash_weights(graph.get_weights()) == saved.weight_hashes:
            stage = GraphStage(pass_, pass_.name, saved.graph, graph, "serialization")
            pass_.recorder.get_state(Origins).add_stage(stage, saved.key, graph, saved.axis_trace)
