"""Statistics of float arrays that the criteria share. numpy is imported only when needed."""

from typing import NamedTuple

from diagnostics.checking.comparison import blocks
from diagnostics.checking.comparison.verdicts import Array, Violation

# Attention masks are -1e4 or lower, or -1e3 in 16 bits. The bounds leave room for added scores.
MAX_MASK_VALUE = -9900
MIN_OFFSET = 900
OFFSET_SPREAD = 0.97

MIN_DISTINCT_ROWS = 8
_MAX_SAMPLED_ELEMENTS = 100_000
_MAX_SAMPLED_ROWS = 256


class Measurement(NamedTuple):
    """What a criterion found in one array. The first two fields are relative."""

    error: float
    threshold: float | None
    violation: Violation | None = None
    exceeding: Array | None = None
    """True for the elements that count as different, if there is a `violation`."""


def get_rms(values: Array) -> float:
    """Return the root mean square of `values`, without overflow; 0 if there are none."""
    import numpy

    magnitudes = numpy.abs(values).ravel()
    max_magnitude = float(magnitudes.max(initial=0))
    if not 0 < max_magnitude < numpy.inf:
        return max_magnitude
    return max_magnitude * float(
        numpy.sqrt(numpy.square(magnitudes / max_magnitude).mean(dtype=float))
    )


def get_median(magnitudes: Array) -> float:
    """Return the median of the nonzero `magnitudes`, estimated from a sample; 0 if all are 0."""
    import numpy

    sampled = sample_nonzero(magnitudes, magnitudes.size)
    return float(numpy.quantile(sampled, 0.5, method="lower")) if sampled.size else 0.0


def sample_nonzero(magnitudes: Array, total_count: int) -> Array:
    """Return evenly spaced nonzero `magnitudes`, which are a part of `total_count` elements."""
    nonzero: Array = magnitudes[magnitudes > 0]
    return nonzero[:: (total_count // _MAX_SAMPLED_ELEMENTS) | 1].copy()


def get_max_magnitude(values: Array, selected: Array) -> float:
    return blocks.get_max(lambda block: abs(values[block]), selected)


def find_unmasked(values: Array, dtype: str) -> Array:
    """Return True for the finite `values` that are not part of an additive mask.

    A mask is far below zero, at several depths where two overlap. It may also be one large offset,
    of either sign, that most values share.
    """
    import numpy

    is_narrow = dtype in ("float16", "bfloat16")
    is_unmasked: Array = numpy.isfinite(values)
    is_unmasked &= values.real > (-MIN_OFFSET if is_narrow else MAX_MASK_VALUE)
    if (max_magnitude := get_max_magnitude(values, is_unmasked)) >= MIN_OFFSET:
        is_below: Array = is_unmasked & (numpy.abs(values) < OFFSET_SPREAD * max_magnitude)
        if 0 < 2 * is_below.sum() < is_unmasked.sum():
            return is_below
    return is_unmasked


def sum_channels(values: Array, axis: int) -> Array:
    """Sum `values` over every axis but `axis`, in float64."""
    other_axes = tuple(other for other in range(values.ndim) if other != axis)
    sums: Array = values.sum(other_axes, dtype=float)
    return sums


def has_distinct_rows(channel: Array) -> bool:
    """Return whether `channel` has enough distinct values for its own statistics to be reliable.

    A channel of a few or repeated values can be small by chance cancellation.
    """
    import numpy

    channel = channel.ravel()
    sampled = channel[:: (channel.size // _MAX_SAMPLED_ROWS) | 1]
    return numpy.unique(sampled[sampled != 0]).size >= MIN_DISTINCT_ROWS


def select_element(shape: tuple[int, ...], index: tuple[int, ...]) -> Array:
    """Return a boolean array of `shape` that is true at `index` alone."""
    import numpy

    region = numpy.zeros(shape, bool)
    region[index] = True
    return region
