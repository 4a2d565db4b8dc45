"""The stages of `torch.export`, which are also the first ones of an ONNX export."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, override

from diagnostics.checking import (
    CheckSkippedError,
    Evidence,
    Explanation,
    Inconclusive,
    Mismatch,
    Program,
    Stage,
    find_divergence_by_content,
)
from diagnostics.instrumentation import CHANGED_OUTPUTS, Pass
from diagnostics.integrations.rules import EXPORT_DIFFERS
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.programs import (
    Call,
    ExportedGraphProgram,
    GraphError,
    ModuleProgram,
    TorchProgram,
    get_user_inputs,
)

if TYPE_CHECKING:  # It needs onnx, which `torch.export` does not.
    from diagnostics.integrations.torch.exporting.onnx_signature import OnnxSignature

type AnyStage = Stage[Any, Any]

ONNX_HEADLINE = "The ONNX model does not compute what torch does"
ONNX_SIDES = "in torch", "in ONNX"


class TorchStage(Stage[Any, Any]):
    """A stage that starts from the torch program `source`, and ran as `pass_`."""

    rule = EXPORT_DIFFERS
    headline = "The exported program does not compute what the module does"

    def __init__(
        self, pass_: Pass, name: str, source: TorchProgram, after: Program[Call, Any] | None = None
    ) -> None:
        super().__init__(name, source.isolate(), after)
        self.pass_ = pass_
        self.source = source
        self.signature: OnnxSignature | None = None
        self.reference_name = (
            "the module" if isinstance(source, ModuleProgram) else "the exported program"
        )

    def wrap(self, signature: OnnxSignature) -> Self:
        """Return a copy of this stage with the inputs and outputs of the ONNX `signature`."""
        wrapped = copy.copy(self)
        wrapped.signature = signature
        wrapped._before = signature.wrap(self.source.isolate())
        wrapped._after = self._after and signature.wrap(self._after)
        wrapped.headline = ONNX_HEADLINE
        wrapped.sides = self.sides and ONNX_SIDES
        return wrapped

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        return f"{self.headline}: {self.format_difference(mismatch, variation)}."

    @override
    def confirm(self, evidence: Evidence[Any, Any]) -> AnyStage | Inconclusive:
        if not evidence.is_reproduced:
            return Inconclusive(
                "the module that module() returned differs from its exported program, so it was "
                "probably edited"
            )
        if isinstance(self.source, ModuleProgram):
            inputs = evidence.sample.inputs
            try:
                call = inputs if self.signature is None else self.signature.create_call(inputs)
                if not self.source.is_repeatable(call):
                    return Inconclusive("the module returns different outputs on repeated calls")
            except CheckSkippedError as error:
                return Inconclusive(str(error))
        return self

    def create_explanation(self, stage_name: str, details: Sequence[str] = ()) -> Explanation:
        return Explanation(details=details, properties={"stage": stage_name}, pass_=self.pass_)

    def explain_by_content(self, evidence: Evidence[Any, Any], base: Explanation) -> Explanation:
        """Return `base` with the first value of `after` that `before` does not compute, if any."""
        assert self.before is not None
        assert self.after is not None
        if isinstance(error := evidence.mismatch.actual, GraphError):
            return base._replace(frames=error.frames)
        inputs = evidence.sample.inputs
        try:
            expected, actual = self.before.trace_values(inputs), self.after.trace_values(inputs)
            divergence = find_divergence_by_content(expected, actual)
        except CheckSkippedError:
            return base
        return (
            base._replace(frames=divergence.frames, divergence=divergence) if divergence else base
        )


class CaptureStage(TorchStage):
    """The stage from `module` to the `graph` that `torch.export` traced."""

    sides = "in the module", "in the exported program"

    def __init__(self, pass_: Pass, name: str, module: object, graph: ExportedGraphProgram) -> None:
        leaves, input_spec = _compat.flatten_example_inputs(graph.exported)
        source = ModuleProgram(module, input_spec, leaves)
        source.record_attributes()
        super().__init__(pass_, name, source, graph.isolate())
        self._merged_inputs = _find_merged_inputs(graph)

    @override
    def explain(self, evidence: Evidence[Any, Any]) -> Explanation:
        details = ["The graph that torch.export captured already differs from the module."]
        if self._merged_inputs is None:
            return self.explain_by_content(evidence, self.create_explanation("capture", details))
        unused_name, used_name = self._merged_inputs
        details.append(
            f"One tensor was the example for '{unused_name}' and '{used_name}', so the graph reads "
            f"'{used_name}' for both. Export with a separate tensor for each."
        )
        return self.create_explanation("capture", details)


class GraphStage(TorchStage):
    """The stage from one exported graph to another. `kind` is its error's property `stage`."""

    rule = CHANGED_OUTPUTS

    def __init__(
        self,
        pass_: Pass,
        name: str,
        source: ExportedGraphProgram,
        result: ExportedGraphProgram,
        kind: str = "decomposition",
    ) -> None:
        super().__init__(pass_, name, source, result.isolate())
        self._kind = kind

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        return Stage.format_message(self, subject, mismatch, variation)

    @override
    def explain(self, evidence: Evidence[Any, Any]) -> Explanation:
        return self.explain_by_content(evidence, self.create_explanation(self._kind))


def _find_merged_inputs(graph: ExportedGraphProgram) -> tuple[str, str] | None:
    """Return the names of an unused input, and of a used one that had the same example tensor."""
    exported = graph.exported
    leaves, _ = _compat.flatten_example_inputs(exported)
    nodes = [node for node, _ in get_user_inputs(exported)]
    tensors = [
        (node, leaf) for node, leaf in zip(nodes, leaves, strict=True) if hasattr(leaf, "shape")
    ]
    used_names = {id(leaf): node.name for node, leaf in tensors if node.users}
    merged = (
        (node.name, used_names[id(leaf)])
        for node, leaf in tensors
        if not node.users and id(leaf) in used_names
    )
    return next(merged, None)
