"""Formats an ONNX IR model as text, and registers its types for `locate` and `format_argument`.

The text has one line per node, with scalar constants, but no weights and no memory addresses. This
module is imported when `onnx_ir` is.
"""

import ast
import functools
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from diagnostics import Location, format_argument, locate
from diagnostics.instrumentation import find_mentioned_line, find_user_location

STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"

_MAX_ITEMS = 16
# Matches a node's name in the errors of the checker, shape inference and onnxscript.
_NAMED_NODE = re.compile(
    r"\b[Nn]ame: ?(.+?)(?: OpType:|\): )|\b[Nn]ode ['\"](.+?)['\"]|Node\(name='(.+?)'"
)
_LINE_BREAK = re.compile(r"[\n\r]")


def format_model(model: Any) -> str:
    printer = _Printer()
    printer.lines.append(
        f"model ir_version={model.ir_version} {_format_opsets(model.opset_imports)}"
    )
    printer.add_graph(f"graph {model.graph.name or ''}".rstrip(), model.graph, "")
    for function in model.functions.values():
        name = format_operator(function.domain, function.name, function.overload)
        printer.add_graph(f"function {name} {_format_opsets(function.opset_imports)}", function, "")
    return "\n".join(printer.lines) + "\n"


def format_nodes(nodes: Iterable[Any]) -> list[str]:
    """Return one line for each of `nodes`, followed by the lines of its subgraphs."""
    printer = _Printer()
    for node in nodes:
        printer.add_node(node, "")
    return printer.lines


def format_initializer(value: Any) -> str:
    content = "no data" if value.const_value is None else _format_constant(value.const_value)
    return _remove_line_breaks(f"initializer %{value.name}: {content}")


def find_mentioned_node_line(lines: Sequence[str], message: str) -> int | None:
    """Return the 1-based number of the line in `lines` of the node that `message` names."""
    for match in _NAMED_NODE.finditer(message):
        start = f"{match[match.lastindex or 0]}: "
        for line_number, line in enumerate(lines, 1):
            if line.lstrip().startswith(start):
                return line_number
    return find_mentioned_line(lines, message)


def format_operator(domain: str, op_type: str, overload: str) -> str:
    name = f"{domain}::{op_type}" if domain else op_type
    return f"{name}:{overload}" if overload else name


def format_tensor_type(tensor: Any) -> str:
    return _format_dtype_and_shape(tensor.dtype, tensor.shape.dims)


def format_value_type(value: Any) -> str:
    """Return the type of `value`, such as `FLOAT[1,3,batch]`, with `?` for unknown components."""
    type_, shape = value.type, value.shape
    if type_ is None and shape is None:
        return "?" if value.const_value is None else format_tensor_type(value.const_value)
    if type(type_).__name__ == "TensorType":  # The common case, for which `str` is slow.
        return _format_dtype_and_shape(type_.dtype, None if shape is None else shape.dims)
    dimensions = "" if shape is None else _format_dimensions(shape.dims)
    return f"{'?' if type_ is None else type_}{dimensions}"


class _Printer:
    """Appends the text of graphs and nodes to `lines`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._generated_names: dict[int, str] = {}

    def add_graph(self, title: str, graph: Any, indent: str) -> None:
        add_line, inner_indent = self.lines.append, indent + "  "
        add_line(_remove_line_breaks(f"{indent}{title} {{"))
        for value in graph.inputs:
            add_line(_remove_line_breaks(f"{inner_indent}input {self._format_typed_value(value)}"))
        for value in getattr(graph, "initializers", {}).values():
            add_line(inner_indent + format_initializer(value))
        for node in graph:
            self.add_node(node, inner_indent)
        for value in graph.outputs:
            add_line(_remove_line_breaks(f"{inner_indent}output {self._format_typed_value(value)}"))
        add_line(f"{indent}}}")

    def add_node(self, node: Any, indent: str) -> None:
        subgraphs: list[tuple[str, Any]] = []
        arguments = [*map(self._format_operand, node.inputs)]
        attributes = node.attributes
        for name in attributes:  # Faster than its `items`, which is written in Python.
            attribute = attributes[name]
            arguments.append(f"{name}={_format_attribute(attribute, subgraphs)}")
        operator = format_operator(node.domain, node.op_type, node.overload)
        outputs = ", ".join(map(self._format_typed_value, node.outputs))
        line = f"{indent}{node.name or '_'}: {operator}({', '.join(arguments)}) -> {outputs}"
        self.lines.append(_remove_line_breaks(line))
        for name, graph in subgraphs:
            self.add_graph(name, graph, indent + "  ")

    def _format_typed_value(self, value: Any) -> str:
        type_text = format_value_type(value)
        return (
            self._get_value_name(value)
            if type_text == "?"
            else f"{self._get_value_name(value)}: {type_text}"
        )

    def _format_operand(self, value: Any) -> str:
        scalar = None if value is None else _format_scalar_value(value)
        return (
            self._get_value_name(value)
            if scalar is None
            else f"{self._get_value_name(value)}={scalar}"
        )

    def _get_value_name(self, value: Any) -> str:
        if value is None:
            return "_"
        name = value.name
        if name is None:
            return self._generated_names.setdefault(
                id(value), f"%unnamed{len(self._generated_names)}"
            )
        return f"%{name}"


def _format_attribute(attribute: Any, subgraphs: list[tuple[str, Any]]) -> str:
    """Return the text of `attribute`'s value, and append its graphs to `subgraphs`."""
    type_name, value = attribute.type._name_, attribute.value
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if type_name in ("INT", "FLOAT", "STRING"):
        return _abbreviate_text(repr(value) if type_name == "STRING" else str(value))
    if type_name in ("INTS", "FLOATS", "STRINGS"):
        items = [repr(item) if type_name == "STRINGS" else str(item) for item in value]
        if len(items) > _MAX_ITEMS:  # Tree ensembles keep their weights in such lists.
            return f"<{len(items)} {type_name.lower()} #{_hash_text(','.join(items))}>"
        return _format_list(items)
    if type_name == "TENSOR":
        return _format_constant(value)
    if type_name == "TENSORS":
        return _format_list(map(format_tensor_type, value))
    if type_name in ("GRAPH", "GRAPHS"):
        subgraphs += [
            (attribute.name, graph) for graph in ([value] if type_name == "GRAPH" else value)
        ]
    return f"<{type_name.lower()}>"


def _format_constant(tensor: Any) -> str:
    scalar = _format_scalar_tensor(tensor)
    return (
        format_tensor_type(tensor) if scalar is None else f"{format_tensor_type(tensor)} {scalar}"
    )


def _format_scalar_value(value: Any) -> str | None:
    """Return the text of `value` if it is a scalar initializer or `Constant`, or else None."""
    producer = value.producer()
    if producer is None:
        return None if value.const_value is None else _format_scalar_tensor(value.const_value)
    if producer.op_type == "Constant":  # Its `const_value` is set only by some passes.
        for name, attribute in producer.attributes.items():
            if not attribute.is_ref() and name in ("value", "value_float", "value_int"):
                return (
                    _format_scalar_tensor(attribute.value)
                    if name == "value"
                    else str(attribute.value)
                )
    return None


def _format_scalar_tensor(tensor: Any) -> str | None:
    """Return the text of a scalar `tensor`, or None unless it is a number in memory.

    Formatting must read no file and call no loader.
    """
    if tensor.shape.dims or not isinstance(tensor, ir.Tensor | ir.serde.TensorProtoTensor):
        return None
    try:
        return None if tensor.dtype is ir.DataType.STRING else str(tensor.numpy()[()])
    except RuntimeError, TypeError, ValueError:  # A fake tensor has no data.
        return None


@functools.lru_cache(maxsize=4096)
def _format_dtype_and_shape(dtype: Any, dimensions: tuple[Any, ...] | None) -> str:
    return f"{dtype.name}{'' if dimensions is None else _format_dimensions(dimensions)}"


def _format_dimensions(dimensions: tuple[Any, ...]) -> str:
    return _format_list(
        str(size.value or "?") if hasattr(size, "value") else str(size) for size in dimensions
    )


def _format_opsets(imports: Any) -> str:
    return "opsets=" + _format_list(
        f"{domain or 'ai.onnx'}:{version}" for domain, version in imports.items()
    )


def _format_list(items: Iterable[str]) -> str:
    return f"[{','.join(items)}]"


def _abbreviate_text(text: str) -> str:
    """Return `text`, or only its length and checksum if it is long."""
    return text if len(text) <= 200 else f"<{len(text)} characters #{_hash_text(text)}>"


def _hash_text(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _remove_line_breaks(line: str) -> str:
    return line if line.isprintable() else _LINE_BREAK.sub(" ", line)


def locate_node(node: Any) -> Location:
    """Return the user's line that created `node`, with its module path as the logical name."""
    trace = node.metadata_props.get(STACK_TRACE_KEY)
    return find_user_location(trace, _get_module_path(node) or node.name or node.op_type)


def _get_module_path(node: Any) -> str | None:
    """Return the path of the innermost torch module around `node`, or None if it is unknown.

    The metadata lists the paths of the enclosing modules, followed by the FX node's name.
    """
    try:
        *modules, _ = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])
        return str(modules[-1])
    except LookupError, SyntaxError, TypeError, ValueError:
        return None


def _locate_value(value: Any) -> Location:
    producer = value.producer()
    return Location(logical_name=value.name) if producer is None else locate_node(producer)


def _summarize_node(node: Any) -> str:
    return f"Node({node.name!r}, {format_operator(node.domain, node.op_type, node.overload)})"


def _summarize_tensor(tensor: Any) -> str:
    name = f"{tensor.name!r}, " if tensor.name else ""
    return f"Tensor({name}{format_tensor_type(tensor)})"


locate.register(ir.Node, locate_node)
locate.register(ir.Value, _locate_value)
format_argument.register(ir.Node, _summarize_node)
format_argument.register(
    ir.Value, lambda value: f"Value({value.name!r}, {format_value_type(value)})"
)
format_argument.register(ir.Graph, lambda graph: f"Graph({graph.name!r}, {len(graph)} nodes)")
format_argument.register(ir.Model, lambda model: f"Model({format_argument(model.graph)})")
for _type in (
    ir.Tensor,
    ir.ExternalTensor,
    ir.LazyTensor,
    ir.PackedTensor,
    ir.StringTensor,
    ir.serde.TensorProtoTensor,
):
    format_argument.register(_type, _summarize_tensor)
    locate.register(_type, lambda tensor: Location(logical_name=tensor.name))
