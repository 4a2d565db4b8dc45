"""Compares the outputs of a lossy stage, such as quantization, by cosine similarity per row."""

from diagnostics.checking.comparison import arrays
from diagnostics.checking.comparison.arrays import Measurement
from diagnostics.checking.comparison.verdicts import Array, Criterion, Similarity, Violation

# The direction of a row that is this much shorter than the median row is mostly noise.
_NEGLIGIBLE_NORM = 0.1


def measure_similarity(
    expected: Array, actual: Array, included: Array, dtype: str, min_cosine: float
) -> tuple[Measurement, Similarity]:
    """Compare the `included` elements along the last axis. Axes of size 1 are skipped."""
    import numpy

    is_measured = included & arrays.find_unmasked(expected, dtype)
    scale = arrays.get_rms(expected[is_measured]) or 1.0
    row_length = next((size for size in reversed(expected.shape) if size > 1), 1)
    expected_rows, actual_rows = (
        numpy.where(is_measured, values.real / scale, 0).astype(float).reshape(-1, row_length)
        for values in (expected, actual)
    )
    error = arrays.get_rms((actual_rows - expected_rows)[is_measured.reshape(-1, row_length)])
    expected_norms, actual_norms = (
        numpy.linalg.norm(rows, axis=1) for rows in (expected_rows, actual_rows)
    )
    products = (expected_rows * actual_rows).sum(1)
    cosines = numpy.nan_to_num(products / (expected_norms * actual_norms))
    min_norm = _NEGLIGIBLE_NORM * arrays.get_median(expected_norms)
    is_negligible = (numpy.maximum(expected_norms, actual_norms) <= min_norm) | (min_norm == 0)
    cosines[is_negligible] = 1
    row_index = int(cosines.argmin())
    top1_agreement = None
    if row_length > 1 and expected.ndim > 1 and row_length == expected.shape[-1]:
        top1_agreement = float((expected.real.argmax(-1) == actual.real.argmax(-1)).mean())
    similarity = Similarity(min(float(cosines[row_index]), 1.0), top1_agreement)
    if similarity.cosine >= min_cosine:
        return Measurement(error, None), similarity
    region = numpy.zeros(expected_rows.shape, bool)
    region[row_index] = True
    region = region.reshape(expected.shape) & is_measured
    scope = f"row {row_index}" if len(cosines) > 1 else "the whole output"
    violation = Violation(Criterion.COSINE, expected, region, similarity.cosine, min_cosine, scope)
    return Measurement(error, None, violation, region & (expected != actual)), similarity


def combine_similarities(similarities: list[Similarity]) -> Similarity | None:
    """Return the lowest of each figure, or None if there are no `similarities`."""
    if not similarities:
        return None
    agreements = [top1 for _, top1 in similarities if top1 is not None]
    return Similarity(min(cosine for cosine, _ in similarities), min(agreements, default=None))
