"""Compares floats by the error ratio against a reference in higher precision.

The source program's own error against that reference is its noise. A correct transformation rounds
differently but no worse, so its error may be only a small multiple of the noise. That is tested for
the array as a whole, for each channel along each axis, and for each element. The last two tests
take their multiple from the source's own worst channel or element, because real rounding errors
have heavy tails.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diagnostics.checking.comparison import arrays, blocks
from diagnostics.checking.comparison.arrays import Measurement
from diagnostics.checking.comparison.blocks import Block
from diagnostics.checking.comparison.tolerances import Precision, get_precision
from diagnostics.checking.comparison.verdicts import Array, Criterion, Violation

MAX_SAMPLE_COUNT = 16

_BASE_RATIO = 1.4
_CHANNEL_RATIO = 3
_ELEMENT_RATIO = 4
_MIN_ELEMENT_SPREAD = 2
# A small channel may have the absolute error of the others, up to this multiple of its own noise.
_SMALL_CHANNEL_RATIO = 16
# In float32 the noise depends on the algorithm, such as the order of a sum, more than on the type.
_FLOAT32_SLACK = 3
# An output this far below its noise is mathematically zero, like the gradient of a key's bias.
_ZERO_RATIO = 16
_ZERO_SLACK = 8
# By the triangle inequality, a difference within this fraction of the tolerance at zero noise
# passes at any noise.
_FAST_PATH_FRACTION = (_BASE_RATIO - 1) / _BASE_RATIO


class ArrayReference(NamedTuple):
    """What is known about the rounding of one output of the source program."""

    precise: Array
    has_narrow_floats: bool
    """Whether the program computes anything in 16 bits or fewer."""
    further_errors: Sequence[Array] = ()
    """The source's errors on perturbed inputs."""
    is_final: bool = False
    """False while a violation would lead to more samples, so that the tightest limits apply."""
    noise_factor: float = 1
    """How many times more rounding error than the source the transformed program may have."""


class _Operands(NamedTuple):
    """The arrays of one comparison, which all have the same shape."""

    expected: Array
    actual: Array
    precise: Array
    ambiguity: Array | None


def get_ratio_limit(element_count: float, sample_count: int) -> float:
    """Return the largest error ratio that passes for `element_count` elements.

    The ratio of two independent errors is near 1 for many elements, but has the tails of a Cauchy
    distribution for a single one. Further samples of the noise thin those tails.
    """
    return _BASE_RATIO + 4 / math.sqrt(element_count) + 30 / (element_count * sample_count)


def measure_error_ratio(
    expected: Array,
    actual: Array,
    included: Array,
    dtype: str,
    reference: ArrayReference | None,
    ambiguity: Array | None = None,
) -> Measurement:
    """Measure the error ratio of the `included` elements of `actual`.

    With no `reference`, this is the fast path: it passes only what any reference would pass.
    `ambiguity` is how far each element moved in the source's other valid outputs. The elements that
    moved are compared apart from the rest, with that distance as their noise.
    """
    is_unmasked = arrays.find_unmasked(expected, dtype)
    precise = (
        expected
        if reference is None
        else _sanitize_reference(reference.precise, expected, is_unmasked)
    )
    operands = _Operands(expected, actual, precise, ambiguity)
    ambiguous = None if ambiguity is None else ambiguity > 0
    selections = [included] if ambiguous is None else [included & ~ambiguous, included & ambiguous]
    squared_error = squared_tolerance = squared_scale = 0.0
    unit = arrays.get_max_magnitude(precise, included & is_unmasked) or 1.0
    for is_mask in False, True:
        for selection in selections:
            if not (members := selection & (is_unmasked != is_mask)).any():
                continue
            group = _Group(operands, members, get_precision(dtype), reference)
            if (violation := next(group.find_violations(), None)) is not None:
                relative_error = group.error / group.scale if group.scale else math.inf
                return Measurement(
                    relative_error, None, violation, _find_exceeding(operands, violation)
                )
            # A few elements at a discontinuity do not make the rest any less sensitive.
            is_minority = selection is not selections[0] and 2 * group.count < included.sum()
            if not (is_mask or is_minority or group.is_zero):
                weight = group.count * (group.unit / unit) ** 2
                squared_error += weight * group.error**2
                squared_tolerance += weight * group.tolerance**2
                squared_scale += weight * group.scale**2
    if not squared_scale:
        return Measurement(0.0, None)
    return Measurement(
        math.sqrt(squared_error / squared_scale), math.sqrt(squared_tolerance / squared_scale)
    )


def _sanitize_reference(precise: Array, expected: Array, is_unmasked: Array) -> Array:
    """Return `precise`, with `expected` wherever the precision changes the value's meaning.

    A mask of `finfo(dtype).min` is an example.
    """
    import numpy

    def is_valid(block: Block) -> Array:
        is_near = numpy.abs(precise[block] - expected[block]) <= numpy.abs(expected[block])
        valid: Array = numpy.isfinite(precise[block]) & (is_unmasked[block] | is_near)
        return valid

    valid = blocks.compute_mask(is_valid, expected.shape)
    return precise if valid.all() else numpy.where(valid, precise, expected)


def _find_exceeding(operands: _Operands, violation: Violation) -> Array:
    """Return True for each element of the `violation` whose own error is above the tolerance."""

    def is_exceeding(block: Block) -> Array:
        errors = abs(operands.actual[block] - operands.precise[block])
        return violation.region[block] & (errors > violation.tolerance)

    return blocks.compute_mask(is_exceeding, violation.region.shape)


class _Group:
    """The elements of one array that share a scale. All magnitudes are in multiples of `unit`.

    The statistics are accumulated block by block, because an array may have billions of elements.
    """

    def __init__(
        self,
        operands: _Operands,
        members: Array,
        precision: Precision,
        reference: ArrayReference | None,
    ) -> None:
        import numpy

        self._operands, self._members = operands, members
        self._further_errors = reference.further_errors if reference else ()
        self.count = int(numpy.count_nonzero(members))
        self.unit = arrays.get_max_magnitude(operands.precise, members) or 1.0
        self._accumulate_statistics()
        self.scale, self.error, *sample_noises = numpy.sqrt(self._squares / self.count).tolist()
        self._noise = math.hypot(*sample_noises) / math.sqrt(len(sample_noises))
        self._max_noise = max(sample_noises)
        self.is_zero = self.scale <= self._noise / _ZERO_RATIO
        noise_factor = 1 if reference is None else reference.noise_factor
        self._floor = precision.noise_floor * noise_factor
        self._residue = max(precision.residue, precision.min_step / self.unit)
        is_final = reference is not None and reference.is_final
        self._sample_count = len(sample_noises) if is_final else MAX_SAMPLE_COUNT
        self._fraction = _FAST_PATH_FRACTION if reference is None else 1.0
        self._slack: float = 1 if reference and reference.has_narrow_floats else _FLOAT32_SLACK
        if self.is_zero:
            self._slack = _ZERO_SLACK
        self._slack *= noise_factor

    @functools.cached_property
    def tolerance(self) -> float:
        """The largest root mean square error of the whole group that passes."""
        noise = max(self._slack * self._noise, self._floor * self.scale)
        limit = get_ratio_limit(self.count, self._sample_count)
        return self._fraction * max(limit * noise, self._max_noise, self._residue)

    def find_violations(self) -> Iterator[Violation]:
        if self.error > self.tolerance:
            yield self._create_violation(self._members, self.tolerance, "the whole output")
        for axis in self._channel_squares:
            yield from self._find_channel_violations(axis)
        yield from self._find_element_violations()

    def _accumulate_statistics(self) -> None:
        """Sum the squares of the rows of `_normalize`, in all and by channel, and sample them."""
        import numpy

        shape, size = self._members.shape, self._members.size
        row_count = 3 + len(self._further_errors)
        self._squares = numpy.zeros(row_count)
        self._channel_squares = {
            axis: numpy.zeros((row_count, channel_count))
            for axis, channel_count in enumerate(shape)
            if 1 < channel_count < size
        }
        sampled_magnitudes, sampled_noises = [], []
        for block in blocks.iter_blocks(shape):
            rows = self._normalize(block)
            sampled_magnitudes.append(arrays.sample_nonzero(rows[0], size))
            sampled_noises.append(arrays.sample_nonzero(rows[2:].max(0), size))
            for row_index, squares in enumerate(numpy.square(rows, dtype=float)):
                self._squares[row_index] += squares.sum()
                for axis, sums in self._channel_squares.items():
                    sums[row_index, block[axis]] += arrays.sum_channels(squares, axis)
        self._median_magnitude = arrays.get_median(numpy.concatenate(sampled_magnitudes))
        self._median_noise = arrays.get_median(numpy.concatenate(sampled_noises))

    def _find_channel_violations(self, axis: int) -> Iterator[Violation]:
        import numpy

        counts = numpy.maximum(arrays.sum_channels(self._members, axis), 1)
        scales, errors, *sample_noises = numpy.sqrt(self._channel_squares[axis] / counts)
        noises = self._slack * numpy.max(sample_noises, axis=0)
        baselines = self._get_baselines(
            scales, arrays.get_median(scales), arrays.get_median(noises)
        )
        spread = max(1.0, float((noises / baselines).max()))
        row_count = max(float(numpy.median(counts)), 1)
        limit = max(_CHANNEL_RATIO, get_ratio_limit(row_count, MAX_SAMPLE_COUNT))
        tolerances = self._fraction * limit * spread * baselines
        channel_noises = numpy.maximum(noises, numpy.maximum(self._floor * scales, self._residue))
        small_channel_tolerances = self._fraction * _SMALL_CHANNEL_RATIO * channel_noises
        for index in map(
            int, numpy.flatnonzero(errors > numpy.minimum(tolerances, small_channel_tolerances))
        ):
            tolerance = tolerances[index]
            channel = blocks.get_channel_block(axis, index)
            if arrays.has_distinct_rows(self._normalize(channel)[0]):
                tolerance = min(tolerance, small_channel_tolerances[index])
            if errors[index] > tolerance:
                region = numpy.zeros_like(self._members)
                region[channel] = self._members[channel]
                scope = f"index {index} of axis {axis}"
                yield self._create_violation(region, float(tolerance), scope)

    def _find_element_violations(self) -> Iterator[Violation]:
        import numpy

        def get_baselines(magnitudes: Array) -> Array:
            median_noise = self._slack * self._median_noise
            return self._get_baselines(magnitudes, self._median_magnitude, median_noise)

        def get_ratios(block: Block) -> Array:
            magnitudes, errors = self._normalize(block)[:2]
            ratios: Array = errors / get_baselines(magnitudes)
            return ratios

        max_error_ratio = max_noise_ratio = 0.0
        for block in blocks.iter_blocks(self._members.shape):
            rows = self._normalize(block)
            ratios = rows[1:] / get_baselines(rows[0])
            max_error_ratio = max(max_error_ratio, float(ratios[0].max()))
            max_noise_ratio = max(max_noise_ratio, float(ratios[1:].max()))
        spread = max(_MIN_ELEMENT_SPREAD, self._slack * max_noise_ratio)
        limit = max(_ELEMENT_RATIO, get_ratio_limit(self.count, self._sample_count))
        if max_error_ratio > (max_ratio := self._fraction * limit * spread):
            index = blocks.find_argmax(get_ratios, self._members.shape)
            magnitude = numpy.abs(self._operands.precise[index]) / self.unit
            tolerance = max_ratio * float(get_baselines(magnitude))
            region = arrays.select_element(self._members.shape, index)
            yield self._create_violation(region, tolerance, "this element")

    def _get_baselines(self, scales: Array, median_scale: float, median_noise: float) -> Array:
        """Return the noise to expect at each of `scales`: additive, or else proportional.

        The additive part is a median, so that a few large values do not hide the small ones.
        """
        import numpy

        additive = max(median_noise, self._floor * median_scale)
        relative = 0.0 if self.is_zero else self._slack * self._noise / self.scale
        baselines: Array = numpy.maximum(
            max(relative, self._floor) * scales, max(additive, self._residue)
        )
        return baselines

    def _create_violation(self, region: Array, tolerance: float, scope: str) -> Violation:
        scale, error = self.scale, self.error
        if region is not self._members:
            _, actual, precise, _ = self._operands
            scale = arrays.get_rms(precise[region]) / self.unit
            error = arrays.get_rms(actual[region] - precise[region]) / self.unit
        return Violation(
            Criterion.ERROR_RATIO,
            self._operands.precise,
            region,
            self.unit * error,
            self.unit * tolerance,
            scope,
            self.unit * scale,
        )

    def _normalize(self, block: Block) -> Array:
        """Return the magnitudes in `block` in multiples of `unit`, with 0 outside the group.

        Row 0 has those of the precise values, row 1 the errors, and each further row one sample
        of the noise.
        """
        import numpy

        expected, actual, precise, ambiguity = self._operands
        values = precise[block]
        noise = numpy.abs(expected[block] - values)
        if ambiguity is not None:
            noise = numpy.maximum(noise, ambiguity[block] / _BASE_RATIO)
        magnitudes = [numpy.abs(values), numpy.abs(actual[block] - values), noise]
        magnitudes += [errors[block] for errors in self._further_errors]
        rows = numpy.empty((len(magnitudes), *values.shape), "float32")
        for row_index, row in enumerate(magnitudes):
            rows[row_index] = row / self.unit
        numpy.copyto(rows, 0, where=~self._members[block])
        return rows
