"""Splits a large graph into consecutive segments, which can run one at a time.

A run in float64 needs up to four times the memory of the program's weights, activations and
gradients. In segments, it holds only one segment's share of them, and the values between segments.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling.captured_graph import (
    CapturedGraph,
    get_example_tensors,
)

_MAX_SEGMENT_COUNT = 32
_MIN_SEGMENT_ELEMENTS = 2**21
# The values at the end of a segment are retained, so they may be only this fraction of its own.
_MAX_BOUNDARY_FRACTION = 0.25
_SCALAR_TYPES = (int, float, torch.SymInt, torch.SymFloat)


class Segment(NamedTuple):
    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    """The inputs of the graph that `nodes` use."""
    operands: Sequence[fx.Node]
    """The nodes of earlier segments that `nodes` use."""
    results: Sequence[fx.Node]
    """Those of `nodes` and `operands` that a later segment uses or the graph returns."""


def split_graph(graph: CapturedGraph, arguments: Sequence[Any]) -> list[Segment]:
    """Return the segments of `graph` for a call with `arguments`. A small graph has only one."""
    nodes = [node for node in graph.module.graph.nodes if node.op not in ("placeholder", "output")]
    indexes = {node: index for index, node in enumerate(nodes)}
    last_uses = {
        node: max((indexes.get(user, len(nodes)) for user in node.users), default=-1)
        for node in nodes
    }
    stops = [*_find_boundaries(graph, arguments, nodes, last_uses), len(nodes)]
    segments = []
    for start, stop in zip([0, *stops], stops, strict=False):
        members = nodes[start:stop]
        used = dict.fromkeys(operand for node in members for operand in node.all_input_nodes)
        inputs = [node for node in used if node.op == "placeholder"]
        operands = [node for node in used if indexes.get(node, start) < start]
        results = [node for node in (*operands, *members) if last_uses[node] >= stop]
        segments.append(Segment(members, inputs, operands, results))
    return segments


def _find_boundaries(
    graph: CapturedGraph,
    arguments: Sequence[Any],
    nodes: Sequence[fx.Node],
    last_uses: dict[fx.Node, int],
) -> Iterator[int]:
    """Yield the index in `nodes` at which each segment but the first starts."""
    new_counts = [*_count_new_elements(nodes)]
    min_count = max(_MIN_SEGMENT_ELEMENTS, sum(new_counts) // _MAX_SEGMENT_COUNT)
    if sum(new_counts) <= min_count or not _is_separable(graph, arguments):
        return
    written_spans = [*_find_written_input_spans(graph, nodes)]
    live: dict[fx.Node, int] = {}
    start = element_count = operation_count = 0
    for index, node in enumerate(nodes[:-1]):
        live[node] = index
        for candidate in (node, *node.all_input_nodes):
            if candidate in live and last_uses[candidate] <= index:
                del live[candidate]
        element_count += new_counts[index]
        operation_count += node.op != "get_attr"
        if element_count < min_count:
            continue
        new_values = [value for value, value_index in live.items() if value_index >= start]
        if (
            sum(map(_count_elements, get_example_tensors(new_values)))
            <= _MAX_BOUNDARY_FRACTION * element_count
            and graph.can_split_at(operation_count, allows_autocast=True)
            and not any(first <= index < last for first, last in written_spans)
            and _can_detach(graph, [*live])
        ):
            start, element_count = index + 1, 0
            yield start


def _is_separable(graph: CapturedGraph, arguments: Sequence[Any]) -> bool:
    """Return whether the graph computes the same if its parts run apart, and more than once."""
    if graph.calls_user_code or graph.calls_autograd:
        return False
    if graph.has_traced_backward and graph.may_use_rng:  # The backward pass may draw numbers too.
        return False
    view_counts = collections.Counter(
        _compat.get_storage_id(value) for value in arguments if isinstance(value, torch.Tensor)
    )
    written = (arguments[index] for index in graph.written_indexes)
    return all(view_counts[_compat.get_storage_id(tensor)] == 1 for tensor in written)


def _find_written_input_spans(
    graph: CapturedGraph, nodes: Sequence[fx.Node]
) -> Iterator[tuple[int, int]]:
    """Yield the indexes of the first and last use of the memory of each written input.

    Each segment starts from a new copy of its inputs, so all those uses must be in one segment.
    """
    indexes_by_storage = collections.defaultdict[int, list[int]](list)
    for index, node in enumerate(nodes):
        for tensor in get_example_tensors(node.all_input_nodes):
            indexes_by_storage[_compat.get_storage_id(tensor)].append(index)
    for tensor in get_example_tensors([graph.inputs[index] for index in graph.written_indexes]):
        if indexes := indexes_by_storage[_compat.get_storage_id(tensor)]:
            yield indexes[0], indexes[-1]


def _can_detach(graph: CapturedGraph, live: Sequence[fx.Node]) -> bool:
    """Return whether the values of `live` can be detached from autograd one by one.

    That would lose the relation between two views of a tensor that is written.
    """
    written_ids = []
    for node in live:
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.layout is torch.strided:
            if (storage_id := _compat.get_storage_id(example)) in graph.written_storage_ids:
                written_ids.append(storage_id)
        elif not (isinstance(example, _SCALAR_TYPES) or _compat.is_autocast_entry(node.target)):
            return False
    return len(set(written_ids)) == len(written_ids)


def _count_new_elements(nodes: Sequence[fx.Node]) -> Iterator[int]:
    """Yield the number of elements in the memory that each of `nodes` is the first to use."""
    seen_ids = set()
    for node in nodes:
        element_count = 0
        for tensor in get_example_tensors(node.all_input_nodes, node):
            if (storage_id := _compat.get_storage_id(tensor)) not in seen_ids:
                seen_ids.add(storage_id)
                element_count += _count_elements(tensor)
        yield element_count


def _count_elements(example: torch.Tensor) -> int:
    """Return the size of a fake tensor in the traced call, or 0 if that depends on data."""
    return math.prod(_compat.get_hint(size) or 0 for size in example.shape)
