"""A source program's outputs on one set of inputs, and the measurements of their rounding.

Only as much is measured as a verdict needs. The fast path compares the outputs directly. If that
fails, the source runs in higher precision. If the error ratio fails too, further samples of the
source's error and its other valid outputs are measured before the mismatch stands.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from diagnostics.checking.comparison.arrays import get_rms
from diagnostics.checking.comparison.error_ratio import MAX_SAMPLE_COUNT
from diagnostics.checking.comparison.reference import (
    ArraysByPath,
    Reference,
    flatten_arrays,
    measure_distances,
    replace_arrays,
)
from diagnostics.checking.comparison.structure import compare
from diagnostics.checking.comparison.tolerances import Tolerance
from diagnostics.checking.comparison.values import take_snapshot
from diagnostics.checking.comparison.verdicts import (
    MAX_THRESHOLD,
    Aspect,
    Criterion,
    Match,
    Mismatch,
)
from diagnostics.checking.errors import CheckSkippedError, NoReferenceError
from diagnostics.checking.programs import Program

type RoundingSampler = Callable[[Any], Iterable[tuple[Any, Any]]]

# A large output shows its noise in a few samples. A smaller one gets `MAX_SAMPLE_COUNT`.
_LARGE_SAMPLE_COUNT = 4
_MAX_SMALL_ELEMENTS = 256
# No further sample of the noise would excuse an error this many times above its tolerance.
_MAX_SAMPLED_EXCESS = 1000
# A transformation that is exact in higher precision may round up to this much worse.
_MAX_ROUNDING_EXCESS = 8
# Among millions of rounding errors, the largest may be this multiple of their root mean square.
_MAX_ERROR_SPREAD = 16
_MAX_FLOAT32_THRESHOLD = 1e-3


class Baseline[Inputs, Outputs]:
    """The source's outputs on one sample, and the measurements of its rounding, made on demand."""

    def __init__(
        self,
        source: Program[Inputs, Outputs],
        inputs: Inputs,
        expected: Outputs | None = None,
        sample_weight_rounding: RoundingSampler = lambda inputs: (),
    ) -> None:
        self._source = source
        self._sample_weight_rounding = sample_weight_rounding
        self._inputs = inputs
        self.expected = source.run(inputs) if expected is None else expected
        self._reference: Reference | None = None
        self._reference_error: CheckSkippedError | None = None
        self._errors: list[ArraysByPath] = []
        self._weight_errors: list[ArraysByPath] | None = None
        self._ambiguity: ArraysByPath | None = None
        self._is_repeatable: bool | None = None

    @functools.cached_property
    def snapshot(self) -> Any:
        return take_snapshot(self.expected, copy=False)

    def screen(self, outputs: Outputs, tolerance: Tolerance) -> Match | None:
        """Return a match if at most the reference is needed to accept `outputs`."""
        actual = take_snapshot(outputs, copy=False)
        if tolerance.is_explicit:
            verdict, is_decided = compare(self.snapshot, actual, tolerance), True
        else:
            verdict, is_decided = self._compare_with_reference(actual)
        is_reference_missing = self._reference is not None and not self._reference.precise
        if is_decided and not is_reference_missing and isinstance(verdict, Match):
            return verdict
        return None

    def compare_by_ratio(
        self, outputs: Outputs, program: Program[Inputs, Outputs]
    ) -> Match | Mismatch:
        """Compare `outputs`, which `program` returned, with as few measurements as suffice.

        Raises `CheckSkippedError` if only a reference could decide, and that failed to run.
        """
        expected, actual = self.snapshot, take_snapshot(outputs, copy=False)
        verdict, is_decided = self._compare_with_reference(actual)
        if is_decided:
            return verdict
        reference = attrs.evolve(self._get_reference(), ambiguity=self._get_ambiguity(outputs))
        if reference.ambiguity:
            verdict = compare(expected, actual, reference=reference)
        if isinstance(verdict, Match):
            return verdict
        if (error := self._reference_error) is not None and _may_be_rounding(verdict, error):
            raise CheckSkippedError(
                f"the relative error of {verdict.relative_error:.2g} may be rounding, and there "
                f"is no reference in higher precision because {error}"
            )
        reference = attrs.evolve(reference, is_final=True)
        self._sample_errors(verdict)
        while True:
            errors = [*self._errors, *(self._weight_errors or ())]
            reference = attrs.evolve(reference, further_errors=errors)
            verdict = compare(expected, actual, reference=reference)
            if not isinstance(verdict, Mismatch):
                return verdict
            # The worst mismatch may now be in a smaller output, which needs more samples.
            if not (self._sample_errors(verdict) or self._sample_weight_errors(verdict)):
                return (
                    self._match_in_higher_precision(verdict, actual, program, reference) or verdict
                )

    def is_repeatable(self, tolerance: Tolerance) -> bool:
        if self._is_repeatable is None:
            repeated = self._source.run(self._inputs)
            self._is_repeatable = isinstance(compare(self.snapshot, repeated, tolerance), Match)
        return self._is_repeatable

    def _compare_with_reference(self, actual: Any) -> tuple[Match | Mismatch, bool]:
        """Compare the snapshot `actual` by the fast path, and then if necessary by the reference.

        Return the verdict, and False if further measurements could change it.
        """
        verdict = compare(self.snapshot, actual, reference=None)
        if not _is_numeric(verdict):
            return verdict, True
        reference = self._get_reference()
        verdict = compare(self.snapshot, actual, reference=reference)
        return verdict, not (_is_numeric(verdict) or _is_insensitive(verdict, reference))

    def _get_reference(self) -> Reference:
        if self._reference is None:
            self._reference = Reference()
            try:
                if (precise := self._source.run_precise(self._inputs)) is not None:
                    self._reference = Reference(
                        _flatten(precise.outputs), precise.has_narrow_floats
                    )
            except CheckSkippedError as error:
                self._reference_error = error.with_traceback(None)
        return self._reference

    def _get_ambiguity(self, actual: Outputs) -> ArraysByPath:
        """Return how far each element can move by a free choice of the source.

        An integer that differs in higher precision is such an element too.
        """
        if self._ambiguity is None:
            self._ambiguity = {}
            if precise := self._get_reference().precise:
                integers = {
                    path: values for path, values in precise.items() if values.dtype.kind in "biu"
                }
                self._widen_ambiguity(self._ambiguity, integers)
            with contextlib.suppress(CheckSkippedError):
                for alternative in self._source.run_alternatives(self._inputs, actual):
                    self._widen_ambiguity(self._ambiguity, _flatten(alternative))
        return self._ambiguity

    def _widen_ambiguity(self, ambiguity: ArraysByPath, alternative: ArraysByPath) -> None:
        import numpy

        for path, distance in measure_distances(flatten_arrays(self.snapshot), alternative).items():
            if distance.any():
                ambiguity[path] = numpy.maximum(distance, ambiguity.get(path, 0))

    def _sample_errors(self, mismatch: Mismatch) -> bool:
        """Sample the source's error as often as `mismatch` needs. False if no sample is new."""
        previous_count = len(self._errors)
        violation = mismatch.violation
        if violation is None or violation.criterion is not Criterion.ERROR_RATIO:
            return False
        is_small = violation.region.size <= _MAX_SMALL_ELEMENTS
        sample_count = MAX_SAMPLE_COUNT if is_small else _LARGE_SAMPLE_COUNT
        if _get_excess(mismatch) > _MAX_SAMPLED_EXCESS:
            # A few elements may have been exact by chance, which says nothing about their noise.
            sample_count = _LARGE_SAMPLE_COUNT if is_small else 0
        with contextlib.suppress(CheckSkippedError):
            for seed in range(previous_count + 1, sample_count):
                if (errors := self._measure_perturbed_errors(seed)) is None:
                    break
                self._errors.append(errors)
        return len(self._errors) > previous_count

    def _measure_perturbed_errors(self, seed: int) -> ArraysByPath | None:
        if (pair := self._source.run_perturbed(self._inputs, seed)) is None:
            return None
        outputs, precise = map(_flatten, pair)
        if seed >= _LARGE_SAMPLE_COUNT:
            outputs = {
                path: values
                for path, values in outputs.items()
                if values.size <= _MAX_SMALL_ELEMENTS
            }
        return _drop_infinities(measure_distances(outputs, precise))

    def _sample_weight_errors(self, mismatch: Mismatch) -> bool:
        """Measure the rounding of the stage's new weights, once. False if no sample is new."""
        if self._weight_errors is not None or _get_excess(mismatch) > _MAX_ROUNDING_EXCESS:
            return False
        self._weight_errors = []
        with contextlib.suppress(CheckSkippedError):
            for pair in self._sample_weight_rounding(self._inputs):
                distances = measure_distances(*map(_flatten, pair))
                self._weight_errors.append(_drop_infinities(distances))
        return bool(self._weight_errors)

    def _match_in_higher_precision(
        self,
        mismatch: Mismatch,
        actual: Any,
        program: Program[Inputs, Outputs],
        reference: Reference,
    ) -> Match | None:
        """Return a match if `program` is correct in higher precision and only rounds more often.

        An operator that is split into several float16 nodes is an example.
        """
        if _get_excess(mismatch) > _MAX_ROUNDING_EXCESS:
            return None
        try:
            if (precise := program.run_precise(self._inputs)) is None:
                return None
        except CheckSkippedError:
            return None
        exact = replace_arrays(actual, _flatten(precise.outputs))
        strict = compare(self.snapshot, exact, reference=reference)
        widened = attrs.evolve(reference, noise_factor=_MAX_ROUNDING_EXCESS)
        verdict = compare(self.snapshot, actual, reference=widened)
        if isinstance(strict, Mismatch) or isinstance(verdict, Mismatch):
            return None
        # A fault would have shown in higher precision, where the tolerance was not widened.
        return strict._replace(max_difference=verdict.max_difference, error=verdict.error)


def _is_numeric(verdict: Match | Mismatch) -> bool:
    """Return whether `verdict` is a mismatch of numbers, which a measurement might excuse."""
    if isinstance(verdict, Match):
        return False
    return verdict.aspect is Aspect.VALUE and hasattr(verdict.expected, "imag")


def _is_insensitive(verdict: Match | Mismatch, reference: Reference) -> bool:
    """Return whether a discontinuity in the source's own error may have widened the tolerance."""
    if isinstance(verdict, Mismatch):
        return False
    is_high = not reference.has_narrow_floats and (verdict.threshold or 0) > _MAX_FLOAT32_THRESHOLD
    return is_high or bool(verdict.unresolved)


def _may_be_rounding(mismatch: Mismatch, reference_error: CheckSkippedError) -> bool:
    """Return whether a reference might have excused `mismatch`, which the dtype's tolerance found.

    That tolerance is for one operator, and rounding accumulates over a deep program. A float32
    output may also carry the rounding of narrower intermediate values.
    """
    if (violation := mismatch.violation) is None:
        return False
    limit, relative_error = _MAX_ROUNDING_EXCESS * violation.tolerance, mismatch.relative_error or 0
    if isinstance(reference_error, NoReferenceError) and reference_error.has_narrow_floats:
        values = violation.reference
        scale = max(get_rms(values[violation.region]), get_rms(values[abs(values) < math.inf]))
        limit = max(limit, MAX_THRESHOLD * scale, _MAX_ERROR_SPREAD * relative_error * scale)
    return violation.error <= limit and relative_error <= MAX_THRESHOLD


def _get_excess(mismatch: Mismatch) -> float:
    """Return the error as a multiple of its tolerance; infinite unless the error ratio failed."""
    violation = mismatch.violation
    if violation is None or violation.criterion is not Criterion.ERROR_RATIO:
        return math.inf
    return violation.error / violation.tolerance


def _flatten(outputs: object) -> ArraysByPath:
    return flatten_arrays(take_snapshot(outputs, copy=False))


def _drop_infinities(distances: ArraysByPath) -> ArraysByPath:
    """Replace infinite `distances` with 0: an overflow does not measure the rounding of finite
    values.
    """
    import numpy

    return {
        path: numpy.nan_to_num(values, copy=False, posinf=0) for path, values in distances.items()
    }
