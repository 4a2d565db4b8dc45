"""Collects the values of one graph call that a check compares, keyed by label.

A reproducer contains the source of these definitions, so they may use nothing but torch.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

ALIASED_INPUTS = "the aliasing of inputs"
MUTATED_INPUTS = "the set of mutated inputs"


def get_output_labels(output_count: int) -> list[str]:
    """Return a label for each output. They may differ from the function's, also in order."""
    if output_count == 1:
        return ["output"]
    return [f"graph output {index}" for index in range(output_count)]


def compute_checksums(arguments: Sequence[Any], indexes: Iterable[int]) -> dict[int, object]:
    """Return a value that changes with the contents of each tensor at `indexes`."""
    checksums: dict[int, object] = {}
    for index in indexes:
        if isinstance(tensor := arguments[index], torch.Tensor) and tensor.numel():
            dimensions = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in dimensions)
            item_size = min(tensor.element_size(), 4)
            scale = tensor.element_size() // item_size
            dtype = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[item_size]
            integers = torch.empty(0, dtype=dtype, device=tensor.device)
            offset = tensor.storage_offset() * scale
            if (offset + span * scale) * item_size > tensor.untyped_storage().nbytes():
                raise RuntimeError(f"the storage of input {index} has been freed")
            integers.set_(tensor.untyped_storage(), offset, (span * scale,), (1,))
            # `sum` converts its operand to int64 first, so the chunks bound its memory.
            total = int(sum(chunk.sum() for chunk in torch.split(integers, 2**20)))
            checksums[index] = tensor.shape, total
    return checksums


def find_mutated_indexes(arguments: Sequence[Any], checksums: Mapping[int, object]) -> list[int]:
    """Return the indexes of the `arguments` that no longer match their `checksums`."""
    current = compute_checksums(arguments, checksums)
    return [index for index, checksum in checksums.items() if current.get(index) != checksum]


def label_results(
    outputs: Sequence[Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    written_indexes: Sequence[int],
    mutated_indexes: Sequence[int],
) -> dict[str, Any]:
    """Return the outputs, the inputs at `written_indexes`, the aliases and the mutations."""

    def get_address(value: Any) -> int | None:
        has_memory = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return value.untyped_storage().data_ptr() if has_memory and value.numel() else None

    values = dict(zip(get_output_labels(len(outputs)), outputs, strict=True))
    names_by_address = dict(zip(map(get_address, arguments), names, strict=True))
    aliases = [
        f"{label} aliases '{names_by_address[address]}'"
        for label, value in values.items()
        if (address := get_address(value)) and address in names_by_address
    ]
    values |= {f"input '{names[index]}'": arguments[index] for index in written_indexes}
    values[ALIASED_INPUTS] = aliases
    values[MUTATED_INPUTS] = [f"'{names[index]}'" for index in mutated_indexes]
    return values


def observe_forward(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    written_indexes: Sequence[int],
    monitored_indexes: Iterable[int],
    mode: contextlib.AbstractContextManager[object],
) -> dict[str, Any]:
    """Call `function` inside `mode`. A write to one of `monitored_indexes` is a mutation."""
    checksums = compute_checksums(arguments, sorted({*monitored_indexes} - {*written_indexes}))
    with mode:
        outputs = function(*arguments)
    mutated_indexes = find_mutated_indexes(arguments, checksums)
    return label_results(outputs, arguments, names, written_indexes, mutated_indexes)


def requires_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def label_gradients(
    gradients: Mapping[int, torch.Tensor | None], arguments: Sequence[Any], names: Sequence[str]
) -> dict[str, Any]:
    """Return `gradients` by label. A missing one is zeros, as compiled code may return."""
    return {
        f"the gradient of '{names[index]}'": (
            torch.zeros_like(value) if gradients.get(index) is None else gradients[index]
        )
        for index, value in enumerate(arguments)
        if requires_gradient(value)
    }


def observe_backward(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    output_gradients: Mapping[int, torch.Tensor],
    backward_mode: contextlib.AbstractContextManager[object],
) -> dict[str, Any]:
    """Return the gradient of each of `arguments`, by label."""
    gradients = compute_gradients(function, arguments, output_gradients, backward_mode)
    return label_gradients(gradients, arguments, names)


def compute_gradients(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    output_gradients: Mapping[int, torch.Tensor],
    backward_mode: contextlib.AbstractContextManager[object],
) -> dict[int, torch.Tensor | None]:
    """Return the gradients of `arguments` by index, and write no `.grad`."""
    edges = {
        index: torch.autograd.graph.get_gradient_edge(value)
        for index, value in enumerate(arguments)
        if requires_gradient(value)
    }
    outputs = function(*arguments)
    output_indexes = [index for index in output_gradients if requires_gradient(outputs[index])]
    if not output_indexes or not edges:
        return {}
    with backward_mode:
        gradients = torch.autograd.grad(
            [outputs[index] for index in output_indexes],
            list(edges.values()),
            # A compiled backward graph may reuse the memory of these for its results.
            [
                output_gradients[index].to(outputs[index].dtype, copy=True)
                for index in output_indexes
            ],
            allow_unused=True,
        )
    return dict(zip(edges, gradients, strict=True))
