"""Tracks the stage and the source that produced each `ExportedProgram` of a run."""

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch.export import ExportedProgram

from diagnostics.checking import CheckSkippedError, Lineage, report_unchecked
from diagnostics.instrumentation import Recorder, RunState
from diagnostics.integrations.torch.exporting.axes import AxisTrace
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher
from diagnostics.integrations.torch.exporting.programs import ExportedGraphProgram, WeightHashes
from diagnostics.integrations.torch.exporting.stages import TorchStage


class _Origin(NamedTuple):
    key: Hashable
    """The program's key in `Lineage`, or None if the stage that produced it is not checked."""
    graph: ExportedGraphProgram | None
    axis_trace: AxisTrace
    source: object = None
    """The source module or program. It shares the weights, so retaining it costs little memory."""


class Origins(RunState):
    """The origin of each live `ExportedProgram`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._origins = weakref.WeakKeyDictionary[ExportedProgram, _Origin]()

    def add_stage(
        self,
        stage: TorchStage,
        parent_key: Hashable,
        graph: ExportedGraphProgram,
        axis_trace: AxisTrace,
        source: object = None,
    ) -> None:
        """Add `stage`, which made `graph` from the artifact `parent_key`, to the lineage."""
        self.recorder.get_state(Lineage).add(stage.pass_, stage, stage, parent_key)
        self._origins[graph.exported] = _Origin(stage, graph, axis_trace, source)

    def set_axis_trace(self, exported: ExportedProgram, axis_trace: AxisTrace) -> None:
        self._origins[exported] = _Origin(None, None, axis_trace)

    def get_axis_trace(self, exported: ExportedProgram) -> AxisTrace:
        origin = self._origins.get(exported)
        return AxisTrace() if origin is None else origin.axis_trace

    def get_graph(self, exported: ExportedProgram) -> tuple[Hashable, ExportedGraphProgram]:
        """Return the key in `Lineage` of `exported`, and its graph.

        A graph that the host has edited has no key, since its earlier stages did not make it.
        """
        origin = self._origins.get(exported)
        if origin is not None and origin.graph is not None:
            try:
                origin.graph.require_unchanged({}, WeightHasher())
            except CheckSkippedError as error:
                _report_skipped(self.get_chain(origin.key), str(error))
            else:
                return origin.key, origin.graph
        return None, ExportedGraphProgram(exported)

    def get_chain(self, key: Hashable) -> list[TorchStage]:
        """Return the torch stages that led to the artifact `key`, earliest first."""
        stages = self.recorder.get_state(Lineage).get_chain(key)
        return [stage for stage in stages if isinstance(stage, TorchStage)]


def drop_stale_stages(
    stages: Sequence[TorchStage], weight_hashes: WeightHashes, hasher: WeightHasher
) -> tuple[list[TorchStage], str]:
    """Return `stages` from the first whose source is unchanged and matches `weight_hashes`.

    The second result is the reason why the preceding stage was dropped. A dropped stage that no
    check has covered gets a `not-checked` warning.
    """
    reason = ""
    for index, stage in enumerate(stages):
        try:
            stage.source.require_unchanged(weight_hashes, hasher)
        except CheckSkippedError as error:
            _report_skipped([stage], reason := str(error))
        else:
            return list(stages[index:]), reason
    return [], reason


def _report_skipped(stages: Sequence[TorchStage], reason: str) -> None:
    for stage in stages:
        if not stage.has_result:
            stage.has_result = True
            report_unchecked(stage.pass_, reason)
