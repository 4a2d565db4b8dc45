"""Elementwise tolerances: the user's, and the dtype's for a program with no precise reference.

By default a value may change by a fraction of its own magnitude, or of the typical magnitude of the
values that changed, because a small value may be a difference of large ones. A channel that is
small throughout is compared at its own scale, and a mask widens no tolerance.
"""

import cmath
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from diagnostics.checking.comparison import arrays, blocks
from diagnostics.checking.comparison.arrays import Measurement
from diagnostics.checking.comparison.verdicts import Array, Criterion, Violation

WIDE_FLOATS = ("float16", "bfloat16", "float32", "float64")
"""The floats of 16 bits or more."""


class Precision(NamedTuple):
    """The rounding behaviour of one float type."""

    relative_tolerance: float
    """The fraction of a value by which another order of operations may change it."""
    noise_floor: float
    """The relative error that is assumed for a source program that happens to be more exact."""
    residue: float
    """What remains when values near 1 cancel. Narrow floats are accumulated in float32."""
    min_step: float
    """The smallest subnormal."""


# In 16 bits or fewer, the noise floor is the root mean square error of one rounding. In float32 it
# is well above that, because runtimes approximate functions such as `erf` and `exp`.
_PRECISIONS = {
    "float64": Precision(1e-7, 1e-8, 4.5e-16, 5e-324),
    "float32": Precision(1e-4, 1e-5, 2.4e-7, 1.5e-45),
    "float16": Precision(1e-2, 2.1e-4, 2.4e-7, 6e-8),
    "bfloat16": Precision(3e-2, 1.7e-3, 2.4e-7, 1e-40),
}
_FLOAT8 = Precision(0.25, 3e-2, 2.4e-7, 0.0)
_COMPONENT_DTYPES = {"complex128": "float64", "complex64": "float32", "float128": "float64"}
# A channel is small by design if its spread is this many times below that of the median channel.
_SMALL_CHANNEL_FACTOR = 4


class Tolerance(NamedTuple):
    """The user's limit, `abs(actual - expected) <= atol + rtol * abs(expected)`.

    With `atol` alone, `rtol` is 0. With `rtol` alone, values near zero keep their default
    tolerance, or less if `rtol` is stricter than the default.
    """

    rtol: float | None = None
    atol: float | None = None

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None


DEFAULT_TOLERANCE = Tolerance()


def get_precision(dtype: str) -> Precision:
    return _PRECISIONS.get(_COMPONENT_DTYPES.get(dtype, dtype), _FLOAT8)


def measure_elementwise(
    expected: Array,
    actual: Array,
    included: Array,
    dtype: str,
    tolerance: Tolerance,
    ambiguity: Array | None = None,
) -> Measurement:
    """Compare the `included` elements of `actual`, each against its own tolerance.

    `ambiguity` is how far each element moved in the source program's other valid outputs.
    """
    import numpy

    errors = numpy.where(included, numpy.abs(actual - expected), 0)
    limits = _get_limits(expected, errors > 0, dtype, tolerance)
    is_measured = included & arrays.find_unmasked(expected, dtype)
    scale = arrays.get_rms(expected[is_measured])
    error = arrays.get_rms(errors[is_measured]) / scale if scale else 0.0
    threshold = arrays.get_rms(limits[is_measured]) / scale if scale else None
    if not tolerance.is_explicit:  # The default is relative, so a uniform error trips it first.
        threshold = get_precision(dtype).relative_tolerance
    if ambiguity is not None:
        limits = numpy.maximum(limits, 2 * ambiguity)
    if not (exceeding := errors > limits).any():
        return Measurement(error, threshold)
    index = blocks.find_argmax(
        lambda block: numpy.where(exceeding[block], errors[block], 0), errors.shape
    )
    violation = Violation(
        Criterion.USER_TOLERANCE if tolerance.is_explicit else Criterion.DTYPE_TOLERANCE,
        expected,
        arrays.select_element(expected.shape, index),
        float(errors[index]),
        float(limits[index]),
        "this element",
    )
    return Measurement(error, threshold, violation, exceeding)


def get_python_limits(
    expected: Sequence[complex], actual: Sequence[complex], tolerance: Tolerance
) -> list[float]:
    """Return the tolerance of each of Python's own numbers, which are compared without numpy."""
    if tolerance.atol is not None:
        return [tolerance.atol + (tolerance.rtol or 0.0) * abs(value) for value in expected]
    pairs = [pair for pair in zip(expected, actual, strict=True) if cmath.isfinite(pair[0])]
    pairs = [pair for pair in pairs if pair[0].real > arrays.MAX_MASK_VALUE]
    if (offset := max((abs(old) for old, _ in pairs), default=0.0)) >= arrays.MIN_OFFSET:
        below = [pair for pair in pairs if abs(pair[0]) < arrays.OFFSET_SPREAD * offset]
        pairs = below if 2 * len(below) < len(pairs) else pairs
    changed = [abs(old) for old, new in pairs if old and old != new] or [0.0]
    max_magnitude = max((abs(old) for old, _ in pairs), default=0.0)
    precision = get_precision("float64")
    min_limit = max(
        precision.relative_tolerance * statistics.median_low(changed),
        _get_residue(precision, max(changed), max_magnitude),
    )
    rtol, strictness = _resolve_rtol(precision, tolerance)
    return [max(rtol * abs(value), strictness * min_limit) for value in expected]


def _get_limits(expected: Array, is_changed: Array, dtype: str, tolerance: Tolerance) -> Array:
    """Return how far each element of `expected` may change."""
    import numpy

    magnitudes = numpy.abs(expected)
    limits: Array
    if tolerance.atol is not None:
        limits = tolerance.atol + (tolerance.rtol or 0.0) * magnitudes
        return limits
    precision, is_unmasked = get_precision(dtype), arrays.find_unmasked(expected, dtype)
    changed = magnitudes[is_unmasked & is_changed]
    scales = _get_scales(numpy.where(is_unmasked, expected, 0), arrays.get_median(changed))
    residue = _get_residue(
        precision,
        float(changed.max(initial=0)),
        float(magnitudes.max(where=is_unmasked, initial=0)),
    )
    min_limits = numpy.maximum(precision.relative_tolerance * scales, residue)
    rtol, strictness = _resolve_rtol(precision, tolerance)
    limits = numpy.maximum(rtol * magnitudes, strictness * min_limits)
    return limits


def _get_scales(values: Array, typical: float) -> Array:
    """Return `typical`, lowered in each channel that is small by design. It broadcasts to `values`.

    Such a channel varies far less than the others do, which chance cancellation would not cause.
    """
    import numpy

    scales = numpy.full([1] * values.ndim, typical)
    for axis, channel_count in enumerate(values.shape):
        row_count = values.size // channel_count
        if not typical or channel_count < 2 or row_count < arrays.MIN_DISTINCT_ROWS:
            continue
        normalized = values.real / typical
        means = arrays.sum_channels(normalized, axis) / row_count
        squares = arrays.sum_channels(numpy.square(normalized), axis) / row_count
        spreads = numpy.sqrt(numpy.maximum(squares - means**2, 0))
        relative_scales = _SMALL_CHANNEL_FACTOR * spreads / numpy.median(spreads)
        relative_scales = numpy.maximum(relative_scales, numpy.sqrt(squares))
        factors = numpy.ones(channel_count)
        for index in numpy.flatnonzero(relative_scales < 1 / _SMALL_CHANNEL_FACTOR):
            if arrays.has_distinct_rows(values.take(index, axis)):
                factors[index] = relative_scales[index]
        if (factors < 1).any():
            shape = [-1 if other == axis else 1 for other in range(values.ndim)]
            scales = numpy.minimum(scales, typical * factors.reshape(shape))
    return scales


def _get_residue(precision: Precision, max_changed: float, max_magnitude: float) -> float:
    """Return how far a value that should be zero may be off: a few bits of its neighbours."""
    neighbours = max(max_changed, min(max_magnitude or 1.0, 1.0))
    return max(precision.residue * neighbours, precision.min_step)


def _resolve_rtol(precision: Precision, tolerance: Tolerance) -> tuple[float, float]:
    """Return the relative tolerance, and the factor by which it tightens the limit near zero."""
    if tolerance.rtol is None:
        return precision.relative_tolerance, 1.0
    return tolerance.rtol, min(1.0, tolerance.rtol / precision.relative_tolerance)
