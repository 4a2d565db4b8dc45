"""Reductions over an array in blocks, so that temporary arrays stay small and in the CPU cache."""

import itertools
import math
from collections.abc import Callable, Iterator
from types import EllipsisType

from diagnostics.checking.comparison.verdicts import Array

# One slice for each axis. The final ellipsis keeps a 0-dimensional array from becoming a scalar.
type Block = tuple[*tuple[slice, ...], EllipsisType]

_MAX_BLOCK_ELEMENTS = 2**16


def iter_blocks(shape: tuple[int, ...]) -> Iterator[Block]:
    """Yield the index of each block of an array of `shape`.

    The blocks of a large matrix are square, which is as fast if it is transposed in memory.
    """
    slices_by_axis: list[list[slice]] = []
    remaining = _MAX_BLOCK_ELEMENTS
    for axis, size in reversed([*enumerate(shape)]):
        outer_count = max(1, min(math.prod(shape[:axis]), math.isqrt(remaining)))
        step = max(1, min(size, remaining // outer_count))
        slices_by_axis.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        remaining //= step
    for slices in itertools.product(*slices_by_axis):
        yield (*slices, ...)


def get_channel_block(axis: int, index: int) -> Block:
    """Return the block of all the elements at `index` of `axis`."""
    slices: tuple[slice, ...] = (*[slice(None)] * axis, slice(index, index + 1))
    return (*slices, ...)


def get_max(compute: Callable[[Block], Array], selected: Array) -> float:
    """Return the largest value of `compute` among the `selected` elements, and at least 0."""
    maxima = (
        float(compute(block).max(where=selected[block], initial=0))
        for block in iter_blocks(selected.shape)
    )
    return max(maxima, default=0.0)


def find_argmax(compute: Callable[[Block], Array], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the index of the largest value of `compute`. A NaN counts as the largest."""
    import numpy

    max_value, max_index = -math.inf, (0,) * len(shape)
    for block in iter_blocks(shape):
        values = compute(block)
        offsets = numpy.unravel_index(values.argmax(), values.shape)
        if not (value := float(values[offsets])) <= max_value:
            pairs = zip(block[:-1], offsets, strict=True)
            max_index = tuple(axis_slice.start + int(offset) for axis_slice, offset in pairs)
            max_value = value
            if math.isnan(value):
                break
    return max_index


def compute_mask(predicate: Callable[[Block], Array], shape: tuple[int, ...]) -> Array:
    """Return a boolean array of `shape` with the result of `predicate` in each block."""
    import numpy

    mask = numpy.empty(shape, bool)
    for block in iter_blocks(shape):
        mask[block] = predicate(block)
    return mask
