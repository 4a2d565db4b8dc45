"""A backward pass for a forked child, in which torch's engine raises once the host has used it.

It calls the autograd nodes directly, in topological order. Hooks on tensors and nodes do not run.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from diagnostics.integrations.torch import _compat

type _Edge = tuple[Any, int]


def install_backward() -> None:
    """Replace the autograd engine for the rest of the process."""
    _compat.replace_autograd_engine(_compat.disable_dynamo(_run_backward))


def _run_backward(
    outputs: Sequence[torch.Tensor | GradientEdge],
    output_gradients: Sequence[torch.Tensor | None],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[torch.Tensor | GradientEdge],
    allow_unreachable: bool = True,
    *,
    accumulate_grad: bool,
    **options: object,
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of `inputs`, or with `accumulate_grad` add them to each `.grad`."""
    roots, targets = [*map(_get_edge, outputs)], [*map(_get_edge, inputs)]
    gradients: dict[_Edge, torch.Tensor] = {}
    with torch.set_grad_enabled(create_graph):
        for edge, gradient in zip(roots, output_gradients, strict=True):
            _add_gradient(gradients, edge, gradient)
        for node in _sort_nodes([node for node, _ in roots], {node for node, _ in targets}):
            is_accumulator = hasattr(node, "variable")
            slots = range(len(_compat.get_gradient_metadata(node)))
            incoming = [gradients.get((node, slot)) for slot in slots]
            if all(gradient is None for gradient in incoming):
                continue
            if not is_accumulator:
                for edge, gradient in _call_node(node, incoming):
                    _add_gradient(gradients, edge, gradient)
            elif accumulate_grad:
                node(*incoming)
            for edge in {(node, slot) for slot in slots}.difference(targets):
                gradients.pop(edge, None)
    return tuple(map(gradients.get, targets))


def _get_edge(value: torch.Tensor | GradientEdge) -> _Edge:
    edge = get_gradient_edge(value) if isinstance(value, torch.Tensor) else value
    return edge.node, edge.output_nr


def _sort_nodes(roots: Sequence[Any], targets: set[Any]) -> list[Any]:
    """Return the nodes below `roots`, parents first. With `targets`, only those leading to one."""
    parent_counts = collections.Counter[Any]()
    children: dict[Any, list[Any]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            parent_counts.update(children[node])
            pending += children[node]
    order = [node for node in children if not parent_counts[node]]
    for node in order:
        for child in children[node]:
            parent_counts[child] -= 1
            order += [child] * (not parent_counts[child])
    if not targets:
        return order
    required = {node for node in targets if hasattr(node, "variable")}
    for node in reversed(order):
        if any(child in required or child in targets for child in children[node]):
            required.add(node)
    return [node for node in order if node in required]


def _call_node(node: Any, incoming: list[Any]) -> list[tuple[_Edge, Any]]:
    """Run the autograd `node` on the `incoming` gradients. Return each edge with its gradient."""
    edges = node.next_functions
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        results = node(*incoming)
        results = results if isinstance(results, tuple) else (results,)
        return [pair for pair in zip(edges, results, strict=True) if pair[0][0] is not None]
    for slot, metadata in enumerate(_compat.get_gradient_metadata(node)):
        if incoming[slot] is None:
            incoming[slot] = torch.zeros(metadata.shape, dtype=metadata.dtype)
    results = node.apply(*incoming)  # type: ignore[no-untyped-call]
    results = results if isinstance(results, tuple | list) else (results,)
    # A Python function also returns a value for each input that is not a tensor.
    pairs = zip(results, node.needs_input_grad, strict=False)
    required = [gradient for gradient, is_required in pairs if is_required]
    return list(zip([edge for edge in edges if edge[0] is not None], required, strict=True))


def _add_gradient(gradients: dict[_Edge, torch.Tensor], edge: _Edge, gradient: Any) -> None:
    """Accumulate `gradient` at `edge`, undoing broadcasting and type promotion like the engine."""
    if gradient is not None:
        metadata = _compat.get_gradient_metadata(edge[0])[edge[1]]
        gradient = gradient.sum_to_size(metadata.shape).to(metadata.dtype)
        gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
