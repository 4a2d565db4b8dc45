"""Traversal and editing of ONNX's protocol buffers."""

from collections.abc import Collection, Iterable, Iterator

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from diagnostics.checking import Array

# Shape inference reads small tensors, such as Reshape's shape, so they stay in the graph.
MAX_INLINE_BYTES = 1024


def iter_nodes(proto: ModelProto | GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Yield every node of `proto`, including those in subgraphs."""
    if isinstance(proto, ModelProto):
        yield from iter_nodes(proto.graph)
        for function in proto.functions:
            yield from iter_nodes(function)
        return
    for node in proto.node:
        yield node
        if node.attribute:
            for graph in iter_subgraphs(node):
                yield from iter_nodes(graph)


def iter_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from (attribute.g,) if attribute.HasField("g") else attribute.graphs


def iter_tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    yield from iter_nested_tensors(model)


def iter_nested_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every tensor attribute, and the initializers of subgraphs."""
    for node in iter_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for graph in iter_subgraphs(node):
            yield from graph.initializer


def get_used_names(node: NodeProto) -> set[str]:
    """Return the inputs of `node` and the values that its subgraphs read."""
    names = set(node.input)
    for graph in iter_subgraphs(node):
        names.update(*map(get_used_names, graph.node), (value.name for value in graph.output))
    return names - {""}


def get_producers(graph: GraphProto) -> dict[str, NodeProto]:
    """Return the node that computes each value of `graph`, in the order of computation."""
    return {name: node for node in graph.node for name in node.output if name}


def find_ancestors(
    graph: GraphProto, names: Iterable[str], boundary: Collection[str] = ()
) -> list[int]:
    """Return the indexes of the nodes that compute `names` from the values in `boundary`."""
    required, indexes = set(names), []
    for index, node in reversed(list(enumerate(graph.node))):
        if any(name in required and name not in boundary for name in node.output):
            indexes.append(index)
            required |= get_used_names(node)
    return indexes[::-1]


def add_outputs(graph: GraphProto, names: Iterable[str]) -> None:
    """Append each of the values `names` to the outputs of `graph`, unless it is one already."""
    existing = {"", *(value.name for value in graph.output)}
    graph.output.extend(
        ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in existing
    )


def get_int_attribute(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def replace_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Replace the nodes of `graph` with `nodes`, some of which may belong to it."""
    copied = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copied.node)


def get_extent(tensor: TensorProto) -> tuple[int, int]:
    """Return the offset and the length of a snapshot's tensor in its weights file."""
    _, offset, length = (entry.value for entry in tensor.external_data)
    return int(offset), int(length)


def create_value_info(name: str, array: Array) -> ValueInfoProto:
    """Return the declaration of a value with the dtype and the rank of `array`."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, element_type, [None] * array.ndim)
