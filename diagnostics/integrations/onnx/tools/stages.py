"""One call of a tool as a stage, and the passes of onnxoptimizer as its steps."""

from collections.abc import Collection, Sequence
from typing import override

from diagnostics.checking import (
    CheckSkippedError,
    Explanation,
    Inconclusive,
    InputOrigin,
    Workaround,
    format_skip_setting,
)
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx.execution import WORKER, run_onnxoptimizer
from diagnostics.integrations.onnx.programs import TIMEOUT_SECONDS, OnnxProgram
from diagnostics.integrations.onnx.protos import iter_tensors
from diagnostics.integrations.onnx.snapshots import Snapshot, load_snapshot
from diagnostics.integrations.onnx.stages import AnyStage, ModelStage, OnnxEvidence
from diagnostics.integrations.onnx.tools import PassList

_MAX_PROTOBUF_BYTES = 2**31 - 1


class ToolStage(ModelStage):
    """The tool call `pass_`. Its error is located at the call, unless a node has a source line."""

    is_step = True

    def __init__(self, pass_: Pass, before: Snapshot, after: Snapshot | None) -> None:
        super().__init__(pass_.name, OnnxProgram(before), after and OnnxProgram(after))
        self.pass_ = pass_

    @property
    @override
    def subject(self) -> str:
        return self.name

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        """Treat a low cosine on generated integer inputs as inconclusive.

        A correct int8 language model can lose much more accuracy on arbitrary tokens than on text.
        """
        sample, similarity = evidence.sample, evidence.mismatch.similarity
        has_indexes = any(
            array.dtype.kind in "iu" for array in sample.inputs.values() if hasattr(array, "dtype")
        )
        is_finite = evidence.mismatch.absolute_error is not None
        if similarity and is_finite and has_indexes and sample.origin is InputOrigin.GENERATED:
            return Inconclusive(
                f"the cosine similarity is {similarity.cosine:.3g} on generated integer inputs, "
                "which may not be typical (run the model, or supply inputs)"
            )
        return super().confirm(evidence)

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        return super().explain(evidence)._replace(pass_=self.pass_)


class OptimizerStage(ToolStage):
    """A call of `onnxoptimizer.optimize`, which leaves its input unchanged and can be repeated."""

    def __init__(self, pass_: Pass, before: Snapshot, after: Snapshot, pass_list: PassList) -> None:
        super().__init__(pass_, before, after)
        self._pass_list = pass_list
        self._programs: dict[tuple[str, ...], OnnxProgram | None] = {}

    @property
    @override
    def pass_names(self) -> Sequence[str]:
        return self._pass_list.passes or [self.name]

    @override
    def get_steps(self) -> Sequence[AnyStage]:
        passes = self._pass_list.passes
        return [_OptimizerPassStage(self, passes[: index + 1]) for index in range(len(passes))]

    @override
    def run_without(self, names: Collection[str]) -> AnyStage | None:
        passes = tuple(name for name in self._pass_list.passes if name not in names)
        if (after := self.run_passes(passes)) is None:
            return None
        pass_list = self._pass_list._replace(passes=passes)
        return OptimizerStage(self.pass_, self.get_snapshots()[0], after.snapshot, pass_list)

    def run_passes(self, passes: tuple[str, ...]) -> OnnxProgram | None:
        """Return the program after `passes`, or None if they fail or the model exceeds 2 GB."""
        model = self.get_snapshots()[0]
        if passes not in self._programs and model.weights.size < _MAX_PROTOBUF_BYTES:
            proto = model.to_proto()
            model.weights.inline_tensors(iter_tensors(proto))
            arguments = proto.SerializeToString(), passes, self._pass_list.fixed_point
            try:
                optimized = WORKER.call(run_onnxoptimizer, *arguments, timeout=TIMEOUT_SECONDS)
                self._programs[passes] = OnnxProgram(load_snapshot(optimized, model.weights))
            except CheckSkippedError:
                self._programs[passes] = None
        return self._programs.get(passes)


class _OptimizerPassStage(ToolStage):
    """The last of `passes`, applied to the output of the preceding ones."""

    def __init__(self, parent: OptimizerStage, passes: tuple[str, ...]) -> None:
        super().__init__(parent.pass_, parent.get_snapshots()[0], None)
        self.name, self._parent, self._passes = passes[-1], parent, passes

    @property
    @override
    def before(self) -> OnnxProgram | None:
        return self._parent.run_passes(self._passes[:-1])

    @property
    @override
    def after(self) -> OnnxProgram | None:
        return self._parent.run_passes(self._passes)

    @property
    @override
    def subject(self) -> str:
        return f"onnxoptimizer's pass '{self.name}'"

    @override
    def get_annotated_model(self) -> Snapshot:
        return self._parent.get_snapshots()[0]

    @override
    def find_workaround(self, evidence: OnnxEvidence) -> Workaround | None:
        if evidence.skipped_names is None:
            return None
        setting = format_skip_setting(evidence.skipped_names)
        return Workaround([f"{setting} avoids it, as does removing the pass from passes=."])
