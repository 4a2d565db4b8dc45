"""Copies of tensors that keep their strides, and share memory where the originals do."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import torch

from diagnostics.checking import NEGLIGIBLE_BYTES, CheckSkippedError, require_memory
from diagnostics.integrations.torch import _compat

# Takes a storage as a flat tensor, and returns a new one with the same number of elements.
type Converter = Callable[[torch.Tensor], torch.Tensor]


def clone_tensors(values: Sequence[Any], convert: Converter = torch.clone) -> list[Any]:
    """Return `values` with each tensor replaced by a copy, whose storage `convert` makes.

    Raises `CheckSkippedError` if the host cannot spare the memory.
    """
    groups = collections.defaultdict[int, dict[int, torch.Tensor]](dict)
    copies: dict[int, torch.Tensor] = {}
    with _compat.disable_torch_function():
        for value in values:
            if isinstance(value, torch.Tensor):
                groups[_compat.get_storage_id(value)][id(value)] = value
        first_views = [next(iter(group.values())) for group in groups.values()]
        _require_memory(first_views, may_widen=convert is not torch.clone)
        for group in groups.values():
            copies.update(zip(group, _clone_views(list(group.values()), convert), strict=True))
    return [copies.get(id(value), value) for value in values]


def is_inexact(value: Any) -> bool:
    """Return whether `value` is a dense tensor of floats or complex numbers of 16 bits or more."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and (value.is_floating_point() or value.is_complex())
        and value.element_size() > 1
    )


def require_device_memory(device: torch.device, byte_count: int) -> None:
    """Raise `InsufficientMemoryError` unless the host can spare `byte_count` bytes on `device`."""
    available_bytes = None
    if device.type != "cpu" and byte_count > NEGLIGIBLE_BYTES:
        free_bytes, _ = torch.accelerator.get_memory_info(device)
        cached_bytes = torch.accelerator.memory_reserved(device)
        available_bytes = free_bytes + cached_bytes - torch.accelerator.memory_allocated(device)
    require_memory(byte_count, available_bytes)


def _require_memory(tensors: Sequence[torch.Tensor], *, may_widen: bool) -> None:
    """Require the memory for a copy of each storage, with its floats in float64 if `may_widen`."""
    byte_counts = collections.Counter[torch.device]()
    for tensor in tensors:
        is_widened = may_widen and is_inexact(tensor)
        growth = torch.float64.itemsize // tensor.dtype.to_real().itemsize if is_widened else 1
        byte_counts[tensor.device] += growth * tensor.untyped_storage().nbytes()
    for device, byte_count in byte_counts.items():
        require_device_memory(device, byte_count)


def _clone_views(views: Sequence[torch.Tensor], convert: Converter) -> Iterator[torch.Tensor]:
    """Yield a copy of each of `views`, which share one storage."""
    first = views[0]
    has_one_dtype = all(view.dtype == first.dtype for view in views)
    if not has_one_dtype and convert is not torch.clone:
        raise CheckSkippedError("inputs of different types share memory")
    with torch.inference_mode(False), torch.no_grad():
        flat_dtype = first.dtype if has_one_dtype else torch.uint8
        flat = convert(first.new_empty(0, dtype=flat_dtype).set_(first.untyped_storage()))
    for view in views:
        with torch.inference_mode(view.is_inference()), torch.no_grad():
            copy = flat.new_empty(0, dtype=flat.dtype if has_one_dtype else view.dtype)
            copy.set_(flat.untyped_storage(), view.storage_offset(), view.shape, view.stride())
            _compat.copy_lazy_flags(view, copy)
        if view.requires_grad and not view.is_leaf:
            with torch.inference_mode(False), torch.enable_grad():
                _MakeNonLeaf.apply(torch.zeros((), requires_grad=True), copy)
        elif view.requires_grad:
            with torch.inference_mode(view.is_inference()):
                copy.requires_grad_()
        yield copy


class _MakeNonLeaf(torch.autograd.Function):
    """Gives a tensor a gradient function, because a leaf must not be modified in place."""

    @staticmethod
    @override
    def forward(leaf: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    @staticmethod
    @override
    def setup_context(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
        ctx.mark_dirty(output)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None
