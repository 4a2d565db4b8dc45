"""Locates a mismatch at nodes of a model, and at their lines if the file has torch's metadata."""

import os
from collections.abc import Sequence
from typing import Any

import attrs
import onnx

from diagnostics import Location
from diagnostics.checking import Divergence, Explanation
from diagnostics.instrumentation import parse_stack_trace
from diagnostics.integrations.onnx.printing import STACK_TRACE_KEY, format_nodes, locate_node
from diagnostics.integrations.onnx.protos import find_ancestors, get_producers
from diagnostics.integrations.onnx.snapshots import Snapshot

_MAX_LINES = 12


def get_frames(node: Any) -> Sequence[Location]:
    """Return the stack that created `node`, a `NodeProto` or an `ir.Node`, innermost first."""
    if isinstance(node, onnx.NodeProto):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
    else:
        metadata = node.metadata_props
    return parse_stack_trace(metadata.get(STACK_TRACE_KEY))


def find_replaced_nodes(
    name: str, original: Snapshot, failing: Snapshot, passing: Snapshot
) -> list[Any]:
    """Return the nodes of `original` that compute the value `name` or were fused into it.

    The values of a fused node are missing from `failing`, but not from `passing`.
    """
    in_failing, in_passing = (get_producers(model.to_proto().graph) for model in (failing, passing))
    indexes = find_ancestors(original.to_proto().graph, [name], in_failing.keys() - {name})
    nodes = list(original.restore().graph)

    def is_replaced(node: Any) -> bool:
        names = {value.name for value in node.outputs}
        return name in names or (node.op_type != "Constant" and not names.isdisjoint(in_passing))

    return [nodes[index] for index in indexes if is_replaced(nodes[index])]


def find_producers(snapshot: Snapshot, value_name: str | None) -> list[Any]:
    """Return a list with the `ir.Node` that computes `value_name`, or an empty list."""
    nodes = snapshot.restore().graph if value_name else ()
    return [node for node in nodes if any(value.name == value_name for value in node.outputs)]


def find_named_nodes(snapshot: Snapshot, node_name: str | None) -> list[Any]:
    """Return each `ir.Node` of the main graph whose name is `node_name`."""
    return [node for node in snapshot.restore().graph if node_name and node.name == node_name]


def explain_nodes(nodes: Sequence[Any], divergence: Divergence | None = None) -> Explanation:
    """Return an explanation that lists `nodes`, at the first of them that has a source line."""
    if not nodes:
        return Explanation(divergence=divergence)
    located = [node for node in nodes if locate_node(node).uri is not None]
    main_node = (located or nodes)[0]
    by_line = {(location.uri, location.line): location for location in map(locate_node, located)}
    return Explanation(
        get_frames(main_node),
        locate_node(main_node).logical_name,
        divergence,
        [format_lines("Nodes: ", format_nodes(nodes))],
        [
            attrs.evolve(location, message="Another affected node was created here")
            for location in list(by_line.values())[1:_MAX_LINES]
        ],
    )


def get_node_name(node: Any) -> str:
    """Return the name of the `ir.Node`, or else that of its first output after a %."""
    return str(node.name or f"%{node.outputs[0].name}")


def format_node(node: Any) -> str:
    """Return a label such as `'square' (Mul, model.py:12)`."""
    location = locate_node(node)
    line = f", {os.path.basename(location.uri)}:{location.line}" if location.uri else ""
    return f"'{get_node_name(node)}' ({node.op_type}{line})"


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each of `rows`, with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_change(before: Sequence[str], after: Sequence[str]) -> list[str]:
    """Return one detail that shows the removed and the added lines, if there are any."""
    blocks = format_lines("Before: ", before), format_lines("After:  ", after)
    return ["\n".join(filter(None, blocks))] if any(blocks) else []


def format_lines(title: str, lines: Sequence[str]) -> str:
    """Return up to `_MAX_LINES` of `lines`, aligned after `title`, or "" if there are none."""
    displayed = list(lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        displayed.append(f"... and {len(lines) - _MAX_LINES:,} more")
    return title + f"\n{' ' * len(title)}".join(displayed) if lines else ""
