"""Gives a torch program the inputs and outputs of its ONNX model, so that they can be compared."""

import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple, override

import attrs
import numpy as np
import onnx
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind

from diagnostics.checking import (
    ArraySnapshot,
    CheckSkippedError,
    NamedOutputs,
    PreciseOutputs,
    Program,
    ScriptPart,
    TracedValue,
    take_snapshot,
)
from diagnostics.integrations.onnx.feeds import Feed, adapt_feed, get_dtype, get_required_inputs
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import get_producers
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.programs import Call, get_user_inputs, iter_nodes


class InputSlot(NamedTuple):
    """An argument leaf that is an input of the model."""

    input_index: int
    device: torch.device | None = None
    """None for a Python number."""
    is_complex: bool = False

    @classmethod
    def from_example(cls, input_index: int, example: object) -> InputSlot:
        if isinstance(example, torch.Tensor):
            return cls(input_index, example.device, example.is_complex())
        return cls(input_index)

    def convert_array(self, array: Any) -> Any:
        """Return a copy of the model's `array` in torch's representation."""
        if self.device is None:
            return array.item()
        if array.dtype.type.__module__ == "ml_dtypes":  # Torch takes only their bits from numpy.
            bits = torch.tensor(array.view(f"i{array.itemsize}"), device=self.device)
            return bits.view(getattr(torch, array.dtype.name))
        tensor = torch.tensor(array, device=self.device)
        return torch.view_as_complex(tensor.contiguous()) if self.is_complex else tensor


class SymbolicValues:
    """The results of the symbolic operators in `exported`, which only its translation computes."""

    def __init__(self, exported: ExportedProgram, translated: OnnxProgram) -> None:
        self._translated = translated
        nodes = find_symbolic_nodes(exported)
        self._is_in_subgraph = any(node.graph is not exported.graph for node in nodes)
        self._value_names = [_get_result_names(node) for node in nodes]

    def compute_results(self, feed: Feed) -> list[Any]:
        """Return the result of each symbolic operator on `feed`, from a run of the translated
        model.
        """
        if self._is_in_subgraph:
            raise CheckSkippedError("a symbolic operator is inside torch's control flow")
        if not self._value_names:
            return []
        producers = get_producers(self._translated.snapshot.to_proto().graph)
        names = [name for name in _compat.get_leaves(self._value_names) if name in producers]
        values = self._translated.run(feed, names)
        slot = InputSlot(0, torch.device("cpu"))

        def read_tensor(candidates: tuple[str, ...]) -> torch.Tensor:
            name = next((name for name in candidates if name in values), None)
            if name is None:
                raise CheckSkippedError("the result of a symbolic operator is not in the model")
            return torch.as_tensor(slot.convert_array(values[name]))

        return [
            list(map(read_tensor, names)) if isinstance(names, list) else read_tensor(names)
            for names in self._value_names
        ]


class OnnxSignature:
    """Maps the arguments and results of a torch program to the inputs and outputs of `graph`.

    `leaves` has an `InputSlot` or a constant for each leaf of the module's arguments. `is_output`
    marks the leaves of the result that are outputs of `graph`; by default, all numeric ones.
    `symbolic_values` is None if the export cannot have symbolic operators.
    """

    def __init__(
        self,
        graph: onnx.GraphProto,
        leaves: Sequence[object],
        is_output: Sequence[bool] = (),
        symbolic_values: SymbolicValues | None = None,
    ) -> None:
        self._graph = onnx.GraphProto(input=get_required_inputs(graph), output=graph.output)
        self._default_names = {value.name for value in graph.input} - set(self.input_names)
        self._leaves = leaves
        self._is_output = is_output
        self._symbolic_values = symbolic_values

    @classmethod
    def from_exported(
        cls, graph: onnx.GraphProto, exported: ExportedProgram, translated: OnnxProgram
    ) -> OnnxSignature:
        """Return the signature of `graph`. `translated` is the direct translation of `exported`."""
        leaves: list[object] = []
        input_count = 0
        for node, spec in get_user_inputs(exported):
            if isinstance(spec.arg, ConstantArgument):
                leaves.append(spec.arg.value)
            else:
                leaves.append(InputSlot.from_example(input_count, node.meta["val"]))
                input_count += 1
        outputs = (
            spec
            for spec in exported.graph_signature.output_specs
            if spec.kind is OutputKind.USER_OUTPUT
        )
        is_output = [not isinstance(spec.arg, ConstantArgument) for spec in outputs]
        return cls(graph, leaves, is_output, SymbolicValues(exported, translated))

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self._graph.input]

    def with_graph(self, graph: onnx.GraphProto) -> OnnxSignature:
        """Return this signature with the names of `graph`, an earlier form of the same model."""
        return OnnxSignature(graph, self._leaves, self._is_output, self._symbolic_values)

    def wrap(self, program: Program[Call, Any]) -> Program[Feed, NamedOutputs]:
        """Return `program` as a program that takes a feed and returns named outputs."""
        return _WrappedProgram(program, self)

    def order_feed(self, feed: Feed) -> dict[str, Any]:
        return adapt_feed(self._graph, feed)

    def select_inputs(self, example_leaves: Sequence[Any]) -> list[Any]:
        """Return the model's inputs, in order, from the leaves of the module's arguments."""
        pairs = zip(self._leaves, example_leaves, strict=True)
        values = {slot.input_index: leaf for slot, leaf in pairs if isinstance(slot, InputSlot)}
        return [_view_as_real(values[index]) for index in sorted(values)]

    def create_call(self, inputs: Feed) -> Call:
        """Convert the model's `inputs` into the arguments of the torch program."""
        if not self._default_names.isdisjoint(inputs):
            raise CheckSkippedError("the inputs replace weights of the model")
        arrays = list(self.order_feed(inputs).values())
        leaves = [
            leaf.convert_array(arrays[leaf.input_index]) if isinstance(leaf, InputSlot) else leaf
            for leaf in self._leaves
        ]
        symbolic_results = (
            self._symbolic_values.compute_results(inputs) if self._symbolic_values else ()
        )
        return Call(leaves, symbolic_results=symbolic_results)

    def get_output_indexes(self, result_leaves: Sequence[object]) -> dict[str, int]:
        """Return the index among `result_leaves` of each of the model's outputs."""
        is_output = self._is_output
        if len(is_output) != len(result_leaves):
            is_output = [not isinstance(leaf, str | None) for leaf in result_leaves]
        indexes = [index for index, is_included in enumerate(is_output) if is_included]
        if len(indexes) != len(self._graph.output):
            raise CheckSkippedError(
                f"torch has {len(indexes)} outputs, but the model has {len(self._graph.output)}"
            )
        return {value.name: index for value, index in zip(self._graph.output, indexes, strict=True)}

    def name_outputs(
        self, result_leaves: Sequence[object], is_precise: bool = False
    ) -> NamedOutputs:
        """Convert `result_leaves` into named outputs. With `is_precise`, floats stay float64."""
        outputs = NamedOutputs()
        indexes = self.get_output_indexes(result_leaves).values()
        for declared, index in zip(self._graph.output, indexes, strict=True):
            value = _view_as_real(take_snapshot(result_leaves[index], copy=False))
            if isinstance(value, int | float):  # A size is a number in torch, and an array in ONNX.
                dtype = None if is_precise and isinstance(value, float) else get_dtype(declared)
                value = np.full([1] * len(declared.type.tensor_type.shape.dim), value, dtype)
            outputs[declared.name] = value
        return outputs

    def order_outputs(self, outputs: NamedOutputs) -> tuple[object, ...]:
        """Convert `outputs` into the leaves of torch's result, as the inverse of `name_outputs`."""
        values = iter(outputs.values())
        is_output = self._is_output or [True] * len(outputs)
        return tuple(next(values, None) if is_included else None for is_included in is_output)


@attrs.frozen
class _WrappedProgram(Program[Feed, NamedOutputs]):
    """A torch `program` with the inputs and outputs of an ONNX model."""

    program: Program[Call, Any]
    signature: OnnxSignature

    @override
    def run(self, inputs: Feed) -> NamedOutputs:
        return self.signature.name_outputs(self.program.run(self.signature.create_call(inputs)))

    @override
    def run_precise(self, inputs: Feed) -> PreciseOutputs[NamedOutputs] | None:
        precise = self.program.run_precise(self.signature.create_call(inputs))
        return precise and precise._replace(
            outputs=self.signature.name_outputs(precise.outputs, True)
        )

    @override
    def run_perturbed(self, inputs: Feed, seed: int) -> tuple[NamedOutputs, NamedOutputs] | None:
        pair = self.program.run_perturbed(self.signature.create_call(inputs), seed)
        name_outputs = self.signature.name_outputs
        return pair and (name_outputs(pair[0]), name_outputs(pair[1], True))

    @override
    def run_alternatives(self, inputs: Feed, actual: NamedOutputs) -> Iterator[NamedOutputs]:
        call, ordered = self.signature.create_call(inputs), self.signature.order_outputs(actual)
        return map(self.signature.name_outputs, self.program.run_alternatives(call, ordered))

    @override
    def trace_values(self, inputs: Feed) -> list[TracedValue]:
        values = self.program.trace_values(self.signature.create_call(inputs))
        return [traced._replace(value=_view_as_real(traced.value)) for traced in values]

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        call = self.signature.create_call(inputs)
        if (part := self.program.write_script(directory, call, role)) is None:
            return None
        indexes = self.signature.get_output_indexes(self.program.run(call))
        function = f"def run_{role}_graph():\n{indent(part.body, '    ')}"
        body = (
            f"results = run_{role}_graph()\n"
            f"return {{name: results[index] for name, index in {indexes!r}.items()}}"
        )
        return ScriptPart(body, part.imports, [*part.definitions, function])


def find_symbolic_nodes(exported: ExportedProgram) -> list[torch.fx.Node]:
    nodes = iter_nodes(exported.graph_module)
    return [node for node in nodes if _compat.is_symbolic_operator(node.target)]


def get_value_names(node: torch.fx.Node) -> tuple[str, ...]:
    """Return the names that the exporter may have given to the value of `node`."""
    if node.target is operator.getitem:
        return node.name, f"{node.args[0]}__{node.args[1]}"
    return (node.name,)


def _get_result_names(node: torch.fx.Node) -> tuple[str, ...] | list[tuple[str, ...]]:
    """Return `get_value_names` of the result of `node`, or a list of those for several results."""
    if isinstance(node.meta["val"], torch.Tensor):
        return get_value_names(node)
    by_index = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
    indexes = range(len(node.meta["val"]))
    return [(f"{node.name}__{index}", by_index.get(index, "")) for index in indexes]


def _view_as_real(value: Any) -> Any:
    """Return a complex `value` as ONNX represents it, with a last axis of size 2."""
    if isinstance(value, torch.Tensor) and value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    if isinstance(value, complex):
        return np.array([value.real, value.imag])
    if isinstance(value, ArraySnapshot) and value.values.dtype.kind == "c":
        return take_snapshot(np.stack([value.values.real, value.values.imag], -1), copy=False)
    return value
