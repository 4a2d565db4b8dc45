"""Generates inputs from an example by resizing a dynamic axis, and preserves its invariants.

An axis that is the sum of two others stays so, values are tiled, and no mask row becomes empty.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from diagnostics.checking import Array
from diagnostics.integrations.onnx.samples import evaluate_dimension, find_symbols
from diagnostics.integrations.torch.exporting.axes import InputAxis, SizeRange

# The large size exceeds the limits that models commonly have, unless that is too expensive.
_LARGE_SIZE = 1100
_MAX_WORK = 2**32  # The number of weights times that of input elements.
_MAX_ELEMENTS = 2**22
_MIN_GROWTH = 4
_MAX_INPUT_ELEMENTS = 2**25
_MAX_LONGER_AXES = 2
_MAX_OFFSETS = 64
_MAX_MASKED_VALUE = -1e4  # In an additive mask.


class DynamicAxis(NamedTuple):
    """All axes of the model's inputs that have one name."""

    name: str
    size: int
    """The size in the example."""
    occurrences: list[InputAxis]
    label: str
    """The description in messages, such as "axis 1 ('seq') of 'x'"."""


class InputResizer:
    """Resizes the dynamic axes of the inputs `example`.

    `declared_inputs` are the inputs of the final model, whose axes have the user's names.
    `allowed_sizes` has the ranges that the user declared.
    """

    def __init__(
        self,
        declared_inputs: Sequence[onnx.ValueInfoProto],
        example: Mapping[str, Array],
        allowed_sizes: Mapping[InputAxis, SizeRange],
    ) -> None:
        self._input_names, self._arrays = list(example), list(example.values())
        self._allowed_sizes = allowed_sizes
        self._axis_names: dict[InputAxis, str] = {}
        axes: dict[str, DynamicAxis] = {}
        """The axes that can be resized independently, shortest first."""
        static_sizes = set()
        for index, value in enumerate(declared_inputs):
            for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
                size, occurrence = self._arrays[index].shape[axis], InputAxis(index, axis)
                if dimension.HasField("dim_value"):
                    static_sizes.add(size)
                    continue
                name = dimension.dim_param or f"unnamed_{index}_{axis}"
                self._axis_names[occurrence] = name
                quoted_name = f" ('{name}')" if dimension.dim_param else ""
                label = f"axis {axis}{quoted_name} of '{value.name}'"
                axes.setdefault(name, DynamicAxis(name, size, [], label))
                axes[name].occurrences.append(occurrence)
        # An axis named `past + seq` follows from the others.
        named = [axis for name, axis in axes.items() if not _is_expression_of(name, axes)]
        self._named_axes = sorted((axis for axis in named if axis.size), key=lambda axis: axis.size)
        self._sums = _find_sums([axis.size for axis in named], static_sizes)
        self._ties_equal_sizes = bool(self._sums) or len(named) > len(self._named_axes)
        self.axes = [axis for axis in self._named_axes if axis.size not in self._sums]
        """Those that can be resized, shortest first."""

    def choose_sizes(
        self, axis: DynamicAxis, weight_count: int, output_element_count: int
    ) -> list[list[int]]:
        """Return a size near the example's, 1, and a large size, each followed by its fallbacks."""
        size, element_count = axis.size, sum(map(np.size, self._arrays))
        max_growth = min(
            _MAX_WORK // max(weight_count * element_count, 1),
            _MAX_ELEMENTS // (element_count + output_element_count),
        )
        growth = max(min(math.ceil(_LARGE_SIZE / size), max_growth), _MIN_GROWTH)
        large = [size * (growth >> shift) for shift in range(0, growth.bit_length() - 1, 2)]
        if (max_size := min(sizes.upper for sizes in self._get_ranges(axis))) < large[0]:
            large.insert(0, int(max_size))
        groups = [size + 1, size - 1, 2 * size], [1], large
        return [[other for other in group if self.is_allowed(axis, other)] for group in groups]

    def is_allowed(self, axis: DynamicAxis, size: int) -> bool:
        """Return whether `size` is new for `axis`, in its declared ranges, and within the size
        limit.
        """
        element_count = sum(np.size(self._arrays[index]) for index, _ in axis.occurrences)
        is_affordable = element_count // axis.size * size <= _MAX_INPUT_ELEMENTS
        is_declared = all(sizes.contains(size) for sizes in self._get_ranges(axis))
        return 0 < size != axis.size and is_declared and is_affordable

    def resize(self, axis: DynamicAxis, size: int) -> Iterator[dict[str, Array]]:
        """Yield inputs with `axis` at `size`, to try in turn until the module accepts one.

        The later ones resize further axes by the same amount, in case the module ties them to it.
        """
        equal = [other for other in self.axes if other.size == axis.size]
        other_sizes = sorted({other.size for other in self.axes} - {axis.size})
        longer_sizes = [other for other in other_sizes if other > axis.size][:_MAX_LONGER_AXES]
        groups = [equal] if self._ties_equal_sizes else [[axis], equal]
        for other_size in other_sizes if self._sums else longer_sizes:
            groups.append([*equal, *(other for other in self.axes if other.size == other_size)])
        seen = []
        for group in groups:
            sizes = {other.name: other.size + size - axis.size for other in group}
            if sizes not in seen and (all_sizes := self._solve_sums(sizes)) is not None:
                seen.append(sizes)
                if (arrays := self._resize_arrays(all_sizes)) is not None:
                    yield dict(zip(self._input_names, arrays, strict=True))

    def _get_ranges(self, axis: DynamicAxis) -> list[SizeRange]:
        return [self._allowed_sizes.get(occurrence, SizeRange()) for occurrence in axis.occurrences]

    def _solve_sums(self, changed_sizes: Mapping[str, int]) -> dict[str, int] | None:
        """Return the size of every axis, or None if a sum or a declared range would not hold."""
        sizes: dict[str, int] = {}
        new_by_old: dict[int, int] = {}
        for axis in self._named_axes:
            totals = {
                new_by_old.get(first, first)
                + (new_by_old.get(second, second) if is_free else second)
                for first, second, is_free in self._sums.get(axis.size, ())
            }
            size = totals.pop() if totals else changed_sizes.get(axis.name, axis.size)
            if totals or not (size == axis.size or self.is_allowed(axis, size)):
                return None
            sizes[axis.name] = new_by_old[axis.size] = size
        return sizes

    def _resize_arrays(self, sizes: Mapping[str, int]) -> list[Array] | None:
        """Return None if every way to shorten the inputs would empty a row of a mask."""
        shapes = [list(np.shape(array)) for array in self._arrays]
        for (index, axis), name in self._axis_names.items():
            shapes[index][axis] = evaluate_dimension(name, sizes) or shapes[index][axis]
        pairs = list(zip(self._arrays, shapes, strict=True))
        masks = [(mask, shape) for array, shape in pairs for mask in _read_masks(array)]
        if (offset := _choose_offset(masks)) is None:
            return None
        return [_resize_array(array, shape, offset) for array, shape in pairs]


class _Sum(NamedTuple):
    """Two sizes in the example whose sum is the size of a dynamic axis."""

    first: int
    second: int
    is_second_dynamic: bool


def _find_sums(
    dynamic_sizes: Sequence[int], static_sizes: Collection[int]
) -> dict[int, list[_Sum]]:
    """Return the ways in which each of `dynamic_sizes` is the sum of two other sizes.

    A coincidental sum is harmless, because inputs that preserve it are valid too.
    """
    sums = {}
    pairs = set(itertools.combinations(sorted(filter(None, dynamic_sizes)), 2))
    for total in set(dynamic_sizes):
        dynamic = [_Sum(*pair, True) for pair in sorted(pairs) if sum(pair) == total]
        static = [
            _Sum(size, total - size, False)
            for size in dynamic_sizes
            if 0 < size < total and total - size in static_sizes
        ]
        if terms := dynamic or static[:1]:
            sums[total] = terms
    return sums


def _is_expression_of(name: str, other_names: Collection[str]) -> bool:
    """Return whether the dimension `name` is an expression over `other_names` only."""
    symbols = set(find_symbols(name))
    return bool(symbols) and name not in symbols and symbols <= set(other_names)


def _read_masks(array: Array) -> list[Array]:
    """Return a boolean array, True where unmasked, for each interpretation of `array` as a mask."""
    if not isinstance(array, np.ndarray) or array.dtype.hasobject or not array.size:
        return []
    is_zero = np.asarray(array == 0)
    if is_zero.all() or not is_zero.any():
        return []
    nonzero_values = array[~is_zero].astype("float64")
    if (nonzero_values <= _MAX_MASKED_VALUE).all():
        return [is_zero]
    if array.dtype != bool:
        return [~is_zero] if (nonzero_values == 1).all() else []
    # True means masked in some of torch's masks. A row without padding shows which kind this is.
    return [mask for mask in (is_zero, ~is_zero) if mask.all(-1).any()] or [is_zero, ~is_zero]


def _choose_offset(masks: Sequence[tuple[Array, Sequence[int]]]) -> int | None:
    """Return the slice start that retains the most unmasked elements and empties no row, or None.

    Each of `masks` is paired with its new shape.
    """
    max_offset = max(
        (
            old_size - new_size
            for mask, shape in masks
            for old_size, new_size in zip(mask.shape, shape, strict=True)
        ),
        default=0,
    )
    offsets = [*range(min(max_offset, _MAX_OFFSETS)), max(max_offset, 0)]
    return max(
        (
            offset
            for offset in offsets
            if not any(_is_row_emptied(mask, shape, offset) for mask, shape in masks)
        ),
        key=lambda offset: sum(_resize_array(mask, shape, offset).mean() for mask, shape in masks),
        default=None,
    )


def _is_row_emptied(mask: Array, shape: Sequence[int], offset: int) -> bool:
    """Return whether slicing `mask` to `shape` at `offset` removes all unmasked elements of a row.

    A row runs along any shortened axis except the batch axis.
    """
    for axis in range(mask.ndim > 1, mask.ndim):
        if shape[axis] < mask.shape[axis]:
            row_shape = [*shape[:axis], 1, *shape[axis + 1 :]]
            had_element = _resize_array(mask.any(axis, keepdims=True), row_shape, offset)
            if (had_element & ~_resize_array(mask, shape, offset).any(axis, keepdims=True)).any():
                return True
    return False


def _resize_array(array: Array, shape: Sequence[int], offset: int) -> Array:
    """Repeat `array` along each axis that grows, and slice the others from `offset`."""
    for axis, (old_size, size) in enumerate(zip(np.shape(array), shape, strict=True)):
        if old_size and size != old_size:
            start = max(min(offset, old_size - size), 0)
            array = np.take(array, (start + np.arange(size)) % old_size, axis)
    return array
