"""An export with `dynamo=False`, whose one stage goes from the module to the ONNX model."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, override

import onnx
import torch

from diagnostics import Location
from diagnostics.checking import (
    CheckSkippedError,
    Divergence,
    Explanation,
    find_divergence_by_content,
    get_user_line,
)
from diagnostics.instrumentation import Pass, get_model_frames
from diagnostics.integrations.onnx.feeds import Feed, get_required_inputs
from diagnostics.integrations.onnx.locations import get_frames
from diagnostics.integrations.onnx.printing import STACK_TRACE_KEY
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import get_producers
from diagnostics.integrations.onnx.snapshots import load_snapshot
from diagnostics.integrations.onnx.stages import OnnxOracle
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher
from diagnostics.integrations.torch.exporting.onnx_signature import InputSlot, OnnxSignature
from diagnostics.integrations.torch.exporting.onnx_stages import ExportStage, TranslationStage
from diagnostics.integrations.torch.exporting.programs import ModuleProgram
from diagnostics.integrations.torch.exporting.retention import Retention

_FRAME = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)


class Trace:
    """The artifacts of a TorchScript export.

    It is created once the exporter has set the mode of `module` and put `args` in order.
    """

    def __init__(self, module: Any, args: Any) -> None:
        args = tuple(args) if isinstance(args, list | tuple) else (args,)
        self._module = module
        self._leaves, input_spec = _compat.flatten((args, {}))
        self._program = ModuleProgram(module, input_spec, self._leaves)
        self._graph: Any = None
        self._input_ids: list[int] = []
        self._serialized: bytes | None = None
        self._directory = ""

    def set_graph(self, graph: Any) -> None:
        """Store TorchScript's `graph` of ONNX operators, before unused inputs are dropped."""
        self._graph, self._input_ids = graph, [value.unique() for value in graph.inputs()]

    def set_model(self, serialized: bytes, target: object) -> None:
        """Store the `serialized` model. `target` is the path or the file that it is written to."""
        self._serialized = serialized
        if isinstance(target, str | os.PathLike):
            self._directory = os.path.dirname(os.path.abspath(target))

    def create_stage(self, pass_: Pass) -> tuple[ExportStage, list[Any]]:
        """Return the stage of the finished export, and its example inputs."""
        if self._serialized is None or self._graph is None:
            raise CheckSkippedError("the exporter of this version of torch is not supported")
        proto, self._serialized = onnx.ModelProto.FromString(self._serialized), None
        self._add_stack_traces(proto.graph)
        model = OnnxProgram(load_snapshot(proto, directory=self._directory))
        signature = OnnxSignature(proto.graph, self._create_leaves(proto.graph))
        self._program.record_attributes()
        translation = _TracingStage(pass_, self._program, model, signature)
        stage, weights = ExportStage(pass_, [translation], None, model), self._program.get_weights()
        stage.weight_hashes = WeightHasher().hash_weights(weights)
        pass_.recorder.get_state(Retention).retain([self._module], weights.values())
        return stage, signature.select_inputs(self._leaves)

    def _create_leaves(self, graph: onnx.GraphProto) -> list[object]:
        """Return the argument leaves, with an `InputSlot` for each that is an input of `graph`.

        Tracing makes an input of each tensor and number, and the exporter drops unused ones.
        """
        leaves = list(self._leaves)
        traced_indexes = [
            index
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor | int | float)
        ]
        index_by_id = dict(zip(self._input_ids, traced_indexes, strict=False))
        indexes = {
            value.debugName(): index_by_id.get(value.unique()) for value in self._graph.inputs()
        }
        for input_index, value in enumerate(get_required_inputs(graph)):
            if (index := indexes.get(value.name)) is None:
                raise CheckSkippedError(
                    f"the model's input '{value.name}' is not one of the module's"
                )
            leaves[index] = InputSlot.from_example(input_index, leaves[index])
        return leaves

    def _add_stack_traces(self, graph: onnx.GraphProto) -> None:
        """Copy the stack traces of TorchScript's graph to `graph`, which has none."""
        producers = get_producers(graph)
        traces: dict[str, str] = {}
        for node in self._graph.nodes():
            name = next((value.debugName() for value in node.outputs()), "")
            if name in producers and producers[name].op_type != "Constant":
                if (text := node.sourceRange()) not in traces:
                    traces[text] = _convert_stack_trace(text)
                producers[name].metadata_props.add(key=STACK_TRACE_KEY, value=traces[text])


class _TracingStage(TranslationStage):
    """A TorchScript translation. Values are matched by content, since they share no names."""

    @override
    def find_divergence(
        self, feed: Feed, value_names: Sequence[str], oracle: OnnxOracle
    ) -> Divergence | None:
        assert self.before is not None
        producers = get_producers(self.model.snapshot.to_proto().graph)
        names = list(_select_line_results([producers[name] for name in value_names if name]))
        actual = self.model.trace_values(feed, names)
        return find_divergence_by_content(self.before.trace_values(feed), actual)

    @override
    def add_divergence(self, explanation: Explanation, divergence: Divergence) -> Explanation:
        named = divergence._replace(name=f"%{divergence.name}")
        return explanation._replace(frames=divergence.frames, divergence=named)


def _select_line_results(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    """Yield the values that another source line consumes. The others are exporter temporaries."""
    lines = [get_user_line(get_frames(node)) for node in nodes]
    consumer_lines: dict[str, set[object]] = {}
    for node, line in zip(nodes, lines, strict=True):
        for name in node.input:
            consumer_lines.setdefault(name, set()).add(line)
    results = (
        name
        for node, line in zip(nodes, lines, strict=True)
        for name in node.output
        if name and line is not None and consumer_lines.get(name) != {line}
    )
    return iter(dict.fromkeys(results))


def _convert_stack_trace(text: str) -> str:
    """Return the model's frames in TorchScript's `text`, in the format of a Python traceback."""
    frames = [
        Location(path, int(line) or None, function=name)
        for path, line, name in _FRAME.findall(text)
    ]
    return "\n".join(
        f'File "{frame.uri}", line {frame.line or 0}, in {frame.function}'
        for frame in reversed(get_model_frames(frames))
    )
