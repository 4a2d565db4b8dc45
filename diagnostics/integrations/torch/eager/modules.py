"""Runs a module on copies of its tensors. It must be a private copy, or in a forked child."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.tensors import Converter, clone_tensors


def get_module_tensors(module: object) -> dict[str, torch.Tensor]:
    """Return the parameters, buffers and tensor attributes of `module` by qualified name."""
    return {name: table[key] for name, table, key in _compat.get_tensor_slots(module)}


def clone_dense_tensors(values: Sequence[Any], convert: Converter | None = None) -> list[Any]:
    """Like `clone_tensors`, but the copies need no gradient and other layouts are not copied."""
    dense = [value for value in values if is_dense(value)]
    copies = {
        id(tensor): copy.detach()
        for tensor, copy in zip(dense, clone_tensors(dense, convert or torch.clone), strict=True)
    }
    return [copies.get(id(value), value) for value in values]


def is_dense(value: object) -> bool:
    """Return whether `value` is a tensor that a storage and strides describe completely."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


@contextlib.contextmanager
def replace_tensors(module: object, replacements: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """In the block, `module` holds `replacements`, whose keys are from `get_module_tensors`."""
    slots = [(*slot, slot[1][slot[2]]) for slot in _compat.get_tensor_slots(module)]
    try:
        for name, table, key, original in slots:
            table[key] = replacements.get(name, original)
        yield
    finally:
        for _, table, key, original in slots:
            table[key] = original
