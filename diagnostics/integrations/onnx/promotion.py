"""Rewrites a model to compute in float64, as the reference for its rounding error.

The weights are unchanged, and are cast when they are read. A node for which onnxruntime has no
float64 kernel runs in float32. Its data input is dithered by less than one float32 ULP, so that its
rounding error is independent of that in the normal run. Otherwise the two errors would cancel, and
a model that consists of one `Conv` would appear to have no error.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from diagnostics.integrations.onnx.alternatives import is_discontinuous
from diagnostics.integrations.onnx.protos import iter_subgraphs, replace_nodes

# For a serialized model of one node: its output types, or None if it cannot be loaded.
type KernelProbe = Callable[[bytes], Sequence[str] | None]

_DOUBLE, _FLOAT, _UNKNOWN = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.UNDEFINED
_FLOAT_TYPES = (TensorProto.BFLOAT16, TensorProto.FLOAT16, _FLOAT, _DOUBLE)
_DITHER_AMPLITUDE = 2.0**-24


def promote_model(
    model: ModelProto, probe: KernelProbe, float32_operators: Collection[str]
) -> ModelProto:
    """Return `model` in float64. Its inputs are the same, and its outputs may be renamed.

    `probe` tests whether a kernel exists. Nodes of `float32_operators` run in float32 regardless.
    """
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model = onnx.shape_inference.infer_shapes(model)
    scope = _Scope(_KernelSelector(model, probe, float32_operators), itertools.count())
    scope.promote_graph(model.graph, is_main=True)
    return model


class _KernelSelector:
    """Finds the widest float type in which onnxruntime can run a node."""

    def __init__(
        self, model: ModelProto, probe: KernelProbe, float32_operators: Collection[str]
    ) -> None:
        self._template = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
        self._probe = probe
        self._float32_operators = float32_operators

    def select_types(self, node: NodeProto, types: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the input and output types to use for `node`, whose inputs have `types`."""
        has_known_types = all(
            type_ or not name for name, type_ in zip(node.input, types, strict=True)
        )
        if has_known_types and node.input and not any(iter_subgraphs(node)):
            widths = (_FLOAT,) if node.op_type in self._float32_operators else (_DOUBLE, _FLOAT)
            for width in widths:
                widened = [width if type_ in _FLOAT_TYPES[:-1] else type_ for type_ in types]
                if (output_types := self._get_output_types(node, widened)) is not None:
                    return widened, output_types
        return list(types), [_UNKNOWN] * len(node.output)

    def _get_output_types(self, node: NodeProto, types: Sequence[int]) -> list[int] | None:
        """Return the output types of `node` for the input `types`, or None if it has no such
        kernel.
        """
        model = ModelProto()
        model.CopyFrom(self._template)
        graph = model.graph
        graph.name = "probe"
        probe_node = graph.node.add(
            op_type=node.op_type, domain=node.domain, attribute=node.attribute
        )
        probe_node.input.extend(name and f"input{index}" for index, name in enumerate(node.input))
        probe_node.output.extend(
            name and f"output{index}" for index, name in enumerate(node.output)
        )
        for name, type_ in zip(probe_node.input, types, strict=True):
            if name:
                graph.input.append(helper.make_tensor_value_info(name, type_, None))
        for name in filter(None, probe_node.output):
            graph.output.add(name=name)
        if (type_names := self._probe(model.SerializeToString())) is None:
            return None
        if not all(name.startswith("tensor(") for name in type_names):
            return None  # A sequence cannot be cast, so it keeps its element type.
        parsed = map(_parse_type, type_names)
        return [next(parsed) if name else _UNKNOWN for name in node.output]


class _Scope:
    """The values of one graph. Each is computed once, and cast to each consumer's type."""

    def __init__(self, kernels: _KernelSelector, counter: Iterator[int]) -> None:
        self._kernels, self._counter = kernels, counter
        self._nodes: list[NodeProto] = []
        self._original_types: dict[str, int] = {}
        # For each value, its name in each type. The first entry is the one that was computed.
        self._versions: dict[str, dict[int, str]] = {}

    def promote_graph(self, graph: GraphProto, is_main: bool = False) -> None:
        """Promote `graph` in place. Unless `is_main`, its inputs and outputs retain their types."""
        for value in (*graph.value_info, *graph.output, *graph.input):
            self._original_types[value.name] = value.type.tensor_type.elem_type
        for tensor in graph.initializer:
            self._original_types[tensor.name] = tensor.data_type
        for name in (value.name for value in itertools.chain(graph.input, graph.initializer)):
            self._versions.pop(name, None)  # It may shadow a value of an outer graph.
        for node in graph.node:
            self._promote_node(node)
        for value in graph.output:
            if not is_main:
                value.name = self._cast_value(value.name, self._get_original_type(value.name))
            elif value.name in self._versions:
                value.name = next(iter(self._versions[value.name].values()))
                value.ClearField("type")
        replace_nodes(graph, self._nodes)

    def _promote_node(self, node: NodeProto) -> None:
        """Append `node`, in its widest supported type, after the casts of its operands."""
        for subgraph in iter_subgraphs(node):
            inner = _Scope(self._kernels, self._counter)
            inner._original_types = dict(self._original_types)
            inner._versions = {name: dict(names) for name, names in self._versions.items()}
            inner.promote_graph(subgraph)
        original_types = [self._get_original_type(name) for name in node.input]
        float_type = next((type_ for type_ in original_types if type_ in _FLOAT_TYPES), _UNKNOWN)
        is_float_cast = False
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i in _FLOAT_TYPES:
                is_float_cast, float_type, attribute.i = True, attribute.i, _DOUBLE
        input_types, output_types = self._kernels.select_types(node, original_types)
        if is_float_cast:
            output_types = [_DOUBLE]
        for index, (name, type_) in enumerate(zip(list(node.input), input_types, strict=True)):
            is_dithered = index == 0 and type_ == _FLOAT and _FLOAT in output_types
            if is_dithered and not is_discontinuous(node):
                node.input[index] = self._dither_value(name)
            elif name:
                node.input[index] = self._cast_value(name, type_)
        for index, (name, type_) in enumerate(zip(list(node.output), output_types, strict=True)):
            if not self._get_original_type(name):
                self._original_types[name] = (type_ in _FLOAT_TYPES and float_type) or type_
            if type_ in _FLOAT_TYPES and type_ != self._original_types[name]:
                node.output[index] = self._create_name()
                self._versions[name] = {type_: node.output[index]}
        self._nodes.append(node)

    def _get_original_type(self, name: str) -> int:
        return self._original_types.get(name, _UNKNOWN) if name else _UNKNOWN

    def _cast_value(self, name: str, type_: int) -> str:
        """Return the name under which the value `name` has the element type `type_`."""
        if type_ not in _FLOAT_TYPES:
            return name
        versions = self._versions.setdefault(name, {self._get_original_type(name): name})
        if type_ not in versions:
            versions[type_] = self._add_node("Cast", [next(iter(versions.values()))], to=type_)
        return versions[type_]

    def _dither_value(self, name: str) -> str:
        """Return the name of a float32 copy of the value `name`, with random relative noise."""
        precise = self._cast_value(name, _DOUBLE)
        seed = float(next(self._counter))
        noise = self._add_node(
            "RandomUniformLike",
            [precise],
            low=-_DITHER_AMPLITUDE,
            high=_DITHER_AMPLITUDE,
            seed=seed,
        )
        one = self._add_node("Constant", [], value=helper.make_tensor("", _DOUBLE, [], [1]))
        factor = self._add_node("Add", [noise, one])
        return self._add_node("Cast", [self._add_node("Mul", [precise, factor])], to=_FLOAT)

    def _add_node(self, op_type: str, inputs: Sequence[str], **attributes: object) -> str:
        output = self._create_name()
        node = helper.make_node(op_type, inputs, [output])
        node.attribute.extend(itertools.starmap(helper.make_attribute, attributes.items()))
        self._nodes.append(node)
        return output

    def _create_name(self) -> str:
        return f"promoted/{next(self._counter)}"


def _parse_type(name: str) -> int:
    """Return the element type for a name such as `tensor(float)`."""
    element_name = name.removeprefix("tensor(").removesuffix(")").upper()
    return int(dict(TensorProto.DataType.items()).get(element_name, _UNKNOWN))
