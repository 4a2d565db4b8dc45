"""Uses `onnx.reference` to detect a mismatch that a kernel of onnxruntime causes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs
import numpy as np

from diagnostics.checking import (
    Aspect,
    Candidate,
    CheckSkippedError,
    Divergence,
    Evidence,
    Explanation,
    Match,
    Mismatch,
    NamedOutputs,
    PreciseOutputs,
    Program,
    ScriptPart,
    Stage,
    TracedValue,
    find_divergence_by_name,
    format_mismatch,
)
from diagnostics.integrations.onnx import scripts
from diagnostics.integrations.onnx.execution import WORKER, run_reference
from diagnostics.integrations.onnx.feeds import Feed, adapt_feed
from diagnostics.integrations.onnx.locations import explain_nodes, find_producers
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import (
    add_outputs,
    find_ancestors,
    get_producers,
    iter_tensors,
)
from diagnostics.integrations.onnx.rules import KERNEL_DIFFERS
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.subgraphs import (
    Subgraph,
    SubgraphExtractor,
    format_node_count,
)

# `onnx.reference` is slow.
_MAX_NODES, _TIMEOUT_SECONDS = 200, 20
# `onnx.reference` applies the semantics of opset 13 to every version of these operators.
_SOFTMAX_OPERATORS, _SOFTMAX_OPSET = {"Softmax", "LogSoftmax", "Hardmax"}, 13
_SCRIPT_BODY = """\
evaluator = onnx.reference.ReferenceEvaluator(onnx.load(DIRECTORY / {model_name!r}))
feed = dict(np.load(DIRECTORY / {inputs_name!r}, allow_pickle=True))
return dict(zip(evaluator.output_names, evaluator.run(None, feed)))"""


@attrs.frozen
class ReferenceProgram(Program[Feed, NamedOutputs]):
    """A model on `onnx.reference`, which implements the operators' definitions in numpy."""

    snapshot: Snapshot

    @override
    def run(self, inputs: Feed, value_names: Sequence[str] = ()) -> NamedOutputs:
        model, operators = self.snapshot.to_proto(), self.snapshot.count_operators()
        opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
        if operators.total() - operators["Constant"] > _MAX_NODES:
            raise CheckSkippedError("the model is too large for onnx.reference")
        if opset < _SOFTMAX_OPSET and _SOFTMAX_OPERATORS.intersection(operators):
            raise CheckSkippedError(f"onnx.reference has no Softmax for opset {opset}")
        add_outputs(model.graph, value_names)
        self.snapshot.weights.inline_tensors(iter_tensors(model))
        arguments = model.SerializeToString(), adapt_feed(model.graph, inputs)
        return NamedOutputs(WORKER.call(run_reference, *arguments, timeout=_TIMEOUT_SECONDS))

    @override
    def run_precise(self, inputs: Feed) -> PreciseOutputs[NamedOutputs] | None:
        return OnnxProgram(self.snapshot).run_precise(inputs)

    @override
    def trace_values(self, inputs: Feed) -> Iterator[TracedValue]:
        names = list(get_producers(self.snapshot.to_proto().graph))
        values = self.run(inputs, names)
        return (TracedValue(name, values[name]) for name in names)

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        self.snapshot.save(directory / scripts.MODEL_NAME)
        inputs_name = scripts.write_inputs(directory, scripts.MODEL_NAME, inputs)
        body = _SCRIPT_BODY.format(model_name=scripts.MODEL_NAME, inputs_name=inputs_name)
        return ScriptPart(body, ["import onnx.reference"])


@attrs.frozen
class _HybridProgram(Program[Feed, NamedOutputs]):
    """A model on onnxruntime, except that `onnx.reference` computes the node of `value_name`."""

    snapshot: Snapshot
    value_name: str

    @override
    def run(self, inputs: Feed) -> NamedOutputs:
        node_model, node_feed = _extract_node(self.snapshot, inputs, self.value_name)
        values = ReferenceProgram(node_model).run(node_feed)
        arrays = {name: np.asarray(value) for name, value in values.items()}
        return OnnxProgram(self.snapshot).run_with_values(inputs, arrays)


class KernelStage(Stage[Feed, NamedOutputs]):
    """onnxruntime's kernel for the node at which it diverges from `onnx.reference`."""

    rule = KERNEL_DIFFERS
    sides = "on onnx.reference", "on onnxruntime"
    is_step = True

    def __init__(self, snapshot: Snapshot, divergence: Divergence, source_name: str) -> None:
        """`source_name`, such as "the module", is the program whose outputs were expected."""
        node = get_producers(snapshot.to_proto().graph)[divergence.name]
        super().__init__(node.op_type, ReferenceProgram(snapshot), OnnxProgram(snapshot))
        self._snapshot, self._divergence = snapshot, divergence
        self._output_sides = f"in {source_name}", "on onnxruntime"

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        difference = format_mismatch(mismatch, self.output_name, self._output_sides)
        if variation:
            difference = f"with {variation}, {difference}"
        return self.rule.format_message(operator=self.name, difference=difference)

    @override
    def explain(self, evidence: Evidence[Feed, NamedOutputs]) -> Explanation:
        name = self._divergence.name
        divergence = self._divergence._replace(name=f"%{name}")
        explanation = explain_nodes(find_producers(self._snapshot, name), divergence)
        detail = "The outputs are correct when onnx.reference computes this node."
        return explanation._replace(details=[detail, *explanation.details])

    @override
    def minimize(self, evidence: Evidence[Feed, NamedOutputs]) -> Iterator[Candidate[Any, Any]]:
        model, feed = _extract_node(self._snapshot, evidence.sample.inputs, self._divergence.name)
        yield Candidate(ReferenceProgram(model), OnnxProgram(model), feed, format_node_count(model))


def find_kernel_fault(
    snapshot: Snapshot, evidence: Evidence[Feed, NamedOutputs], value_name: str | None = None
) -> KernelStage | None:
    """Return the stage of a faulty kernel if `snapshot` passes the check on `onnx.reference`.

    `value_name` is the first divergent value, if that is known. Then only its node has to run on
    `onnx.reference`, so the model may be of any size.
    """
    if evidence.mismatch.aspect is Aspect.FAILURE:
        return None
    oracle, feed = evidence.oracle, evidence.sample.inputs
    source_name = evidence.root.reference_name

    def find_divergence(model: Snapshot, feed: Feed) -> Divergence | None:
        traces = ReferenceProgram(model).trace_values(feed), OnnxProgram(model).trace_values(feed)
        return find_divergence_by_name(*traces, oracle.tolerance)

    try:
        if value_name in get_producers(snapshot.to_proto().graph) and value_name is not None:
            divergence = find_divergence(*_extract_node(snapshot, feed, value_name))
            if divergence and isinstance(
                oracle.evaluate(_HybridProgram(snapshot, value_name)), Match
            ):
                return KernelStage(snapshot, divergence, source_name)
        if isinstance(oracle.evaluate(ReferenceProgram(snapshot)), Match):
            divergence = find_divergence(snapshot, feed)
            return divergence and KernelStage(snapshot, divergence, source_name)
    except CheckSkippedError:
        pass
    return None


def _extract_node(snapshot: Snapshot, feed: Feed, value_name: str) -> Subgraph:
    """Return the node that computes `value_name` as a model, with its operands for `feed`."""
    indexes = find_ancestors(snapshot.to_proto().graph, [value_name])[-1:]
    return SubgraphExtractor(snapshot, feed).extract(indexes)
