"""Walks two sets of outputs side by side, and applies a criterion to each pair of values.

A different type, shape or order is a mismatch, and so is a NaN or an infinity that appears or
disappears. Integers and text are exact.
"""

import cmath
import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, override

from diagnostics.checking.comparison import blocks
from diagnostics.checking.comparison.arrays import Measurement
from diagnostics.checking.comparison.error_ratio import measure_error_ratio
from diagnostics.checking.comparison.reference import Reference
from diagnostics.checking.comparison.similarity import combine_similarities, measure_similarity
from diagnostics.checking.comparison.tolerances import (
    DEFAULT_TOLERANCE,
    Tolerance,
    get_precision,
    get_python_limits,
    measure_elementwise,
)
from diagnostics.checking.comparison.values import (
    ArraySnapshot,
    NamedOutputs,
    ObjectSnapshot,
    TupleSnapshot,
    get_children,
    require_comparison_memory,
    take_snapshot,
)
from diagnostics.checking.comparison.verdicts import (
    MAX_THRESHOLD,
    Array,
    Aspect,
    Match,
    Mismatch,
    Position,
    Similarity,
    ValuePath,
)
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.core.dispatch import format_type_name
from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption

NO_REFERENCE = Reference(is_final=True)

_MAX_SEPARATE_FLOATS = 8


class Masked:
    """The placeholder in a `Mismatch` for a masked element of a masked array."""

    @override
    def __repr__(self) -> str:
        return "masked"


def compare(
    expected: object,
    actual: object,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    reference: Reference | None = NO_REFERENCE,
    min_cosine: float | None = None,
) -> Match | Mismatch:
    """Return the worst mismatch, if any. Raises `CheckSkippedError` for values without equality.

    Floats are compared by the first that applies: an explicit `tolerance`, `min_cosine` for a lossy
    stage, the error ratio against `reference`, and the dtype's tolerance. A `reference` of None
    selects the fast path, which matches only what any reference would match.
    """
    walk = _Comparison(tolerance, reference, min_cosine)
    snapshots = take_snapshot(expected, copy=False), take_snapshot(actual, copy=False)
    mismatch = select_worst(walk.find_mismatches(*snapshots, ()))
    similarity = combine_similarities(walk.similarities)
    if mismatch is not None:
        return mismatch._replace(similarity=similarity)
    if walk.has_changed_integers and similarity is None:
        raise CheckSkippedError("the lossy stage changed integers, and has no float to compare")
    return walk.match._replace(similarity=similarity)


def select_worst(mismatches: Iterable[Mismatch]) -> Mismatch | None:
    """Return the first of the most severe `mismatches`."""
    return max(mismatches, key=lambda mismatch: mismatch.severity, default=None)


class _Comparison:
    """One traversal of two snapshots. `match` accumulates the statistics of the values compared so
    far.
    """

    def __init__(
        self, tolerance: Tolerance, reference: Reference | None, min_cosine: float | None
    ) -> None:
        self._tolerance = tolerance
        self._reference = reference
        self._min_cosine = min_cosine
        self.match = Match(output_count=0)
        self.similarities: list[Similarity] = []
        self.has_changed_integers = False

    def find_mismatches(self, old: Any, new: Any, path: ValuePath) -> Iterator[Mismatch]:
        if self._get_form(old) != self._get_form(new):
            yield Mismatch(Aspect.TYPE, path, old, new)
        elif type(old) is type(new) is TupleSnapshot and old.fields != new.fields:
            aspect = Aspect.ORDER if set(old.fields) == set(new.fields) else Aspect.KEYS
            yield Mismatch(aspect, path, list(old.fields), list(new.fields))
        elif isinstance(old, ArraySnapshot):
            yield from self._compare_arrays(old, new, path)
        elif isinstance(old, list | tuple) and _are_floats(old) and _are_floats(new):
            yield from self._compare_floats(old, new, path)
        elif self._is_measured_number(old, path):
            for mismatch in self._compare_arrays(_to_array(old), _to_array(new), path):
                yield mismatch._replace(expected=old, actual=new)
        elif isinstance(old, float | complex):
            for mismatch in self._compare_floats([old], [new], path):
                yield mismatch._replace(path=path)
        elif (children := get_children(old)) is not None:
            yield from self._compare_containers(old, children, new, path)
        else:
            self._count_output()
            if not _are_equal(old, new):
                distance = abs(new - old) if type(old) is int else None
                yield Mismatch(Aspect.VALUE, path, old, new, distance)

    def _get_form(self, value: Any) -> object:
        """Return what must be equal before the contents of two values are compared."""
        if isinstance(value, ArraySnapshot):
            may_be_narrowed = self._min_cosine is not None and value.values.dtype.kind == "f"
            return may_be_narrowed or value.dtype, value.values.shape, value.mask is None
        if isinstance(value, ObjectSnapshot):
            return value.type_name
        if isinstance(value, list | tuple):
            return isinstance(value, list), len(value)
        return dict if isinstance(value, dict) else type(value).__qualname__

    def _is_measured_number(self, value: Any, path: ValuePath) -> bool:
        """Return whether `value` is a Python number whose ambiguity the reference has measured.

        A 0-dimensional tensor becomes a Python number, and may be as ambiguous as any tensor.
        """
        is_number = isinstance(value, int | float | complex)
        return is_number and self._reference is not None and path in self._reference.ambiguity

    def _compare_containers(
        self, old: Any, old_children: dict[Any, Any], new: Any, path: ValuePath
    ) -> Iterator[Mismatch]:
        new_children = get_children(new) or {}
        if isinstance(old, NamedOutputs):
            new_children = _restore_names(old, new)
        keys = list(old_children), list(new_children)
        is_ordered = isinstance(old, NamedOutputs | collections.OrderedDict)
        if old_children.keys() != new_children.keys():
            yield Mismatch(Aspect.KEYS, path, *keys)
        elif is_ordered and type(old) is type(new) and keys[0] != keys[1]:
            yield Mismatch(Aspect.ORDER, path, *keys)
        else:
            for key, child in old_children.items():
                yield from self.find_mismatches(child, new_children[key], (*path, key))

    def _compare_floats(
        self, old: Sequence[complex], new: Sequence[complex], path: ValuePath
    ) -> Iterator[Mismatch]:
        """Compare two lists of Python floats, each as one array."""
        self._count_output(path if not any(map(cmath.isfinite, old)) else None)
        threshold = self._tolerance.rtol
        if not self._tolerance.is_explicit:
            threshold = get_precision("float64").relative_tolerance
        mismatches, max_difference, scale = [], 0.0, 0.0
        for index, limit in enumerate(get_python_limits(old, new, self._tolerance)):
            before, after = old[index], new[index]
            is_finite = cmath.isfinite(before) and cmath.isfinite(after)
            distance = abs(after - before) if is_finite else None
            if distance is not None and distance <= limit:
                max_difference, scale = max(max_difference, distance), max(scale, abs(before))
            elif not _are_equal(before, after):
                mismatch = Mismatch(Aspect.VALUE, (*path, index), before, after, distance)
                mismatches.append(mismatch._replace(tolerance=limit if is_finite else None))
        error = max_difference / scale if scale else 0.0
        self._record_measurement(path, Measurement(error, threshold), max_difference)
        if (worst := select_worst(mismatches)) is not None:
            yield worst._replace(mismatch_count=len(mismatches), element_count=len(old))

    def _compare_arrays(
        self, before: ArraySnapshot, after: ArraySnapshot, path: ValuePath
    ) -> Iterator[Mismatch]:
        import numpy

        old, new = before.values, after.values
        require_comparison_memory(old.size)
        is_float = old.dtype.kind in "fc"
        measurement = None
        with numpy.errstate(all="ignore"):
            has_no_finite_value = is_float and old.size and not numpy.isfinite(old).any()
            self._count_output(path if has_no_finite_value else None)
            if before.mask is not None and (before.mask != after.mask).any():
                differs = before.mask != after.mask
            elif is_float:
                differs, measurement = self._find_changed_floats(before, after, path)
            else:
                differs = self._find_changed_integers(old, new, path)
            if not (mismatch_count := int(numpy.count_nonzero(differs))):
                return
            index, distance = _find_worst_element(old, new, differs)
        yield Mismatch(
            Aspect.VALUE,
            (*path, Position(index)) if index else path,
            _get_element(before, index),
            _get_element(after, index),
            distance,
            mismatch_count,
            old.size,
            violation=measurement.violation if measurement else None,
            relative_error=measurement.error if measurement else None,
        )

    def _find_changed_integers(self, old: Array, new: Array, path: ValuePath) -> Array:
        """Return True for each exact element that changed and does not depend on a tie."""
        # Like NaN, the time NaT does not equal itself.
        differs: Array = (old != new) & ((old == old) | (new == new))
        if self._min_cosine is not None and differs.any():
            self.has_changed_integers = True
            return differs & False
        if (ambiguity := self._get_ambiguity(path, old)) is not None:
            differs &= ambiguity == 0
        return differs

    def _find_changed_floats(
        self, before: ArraySnapshot, after: ArraySnapshot, path: ValuePath
    ) -> tuple[Array, Measurement | None]:
        """Return True for each element that counts as different, and the measurement if finite."""
        import numpy

        dtype = numpy.promote_types(before.values.dtype, "float32")
        old, new = before.values.astype(dtype, copy=False), after.values.astype(dtype, copy=False)
        differs = (old != new) & ~(numpy.isnan(old) & numpy.isnan(new))
        included = numpy.isfinite(old) & numpy.isfinite(new)
        is_non_finite_change = differs & ~included
        if (ambiguity := self._get_ambiguity(path, old)) is not None:
            is_non_finite_change &= numpy.isfinite(ambiguity)
            included &= numpy.isfinite(ambiguity)
        if is_non_finite_change.any() or not included.any():
            return is_non_finite_change, None
        if not differs.any() and self._reference is None and self._min_cosine is None:
            # The commonest case needs no statistics.
            threshold = get_precision(before.dtype).noise_floor
            self._record_measurement(path, Measurement(0.0, threshold), 0.0)
            return differs, None
        measurement = self._measure(old, new, included, before.dtype, path, ambiguity)
        if measurement.exceeding is not None:
            exceeding = measurement.exceeding & differs
            return exceeding if exceeding.any() else measurement.exceeding, measurement
        max_difference = blocks.get_max(lambda block: abs(new[block] - old[block]), included)
        self._record_measurement(path, measurement, max_difference)
        return is_non_finite_change, measurement

    def _measure(
        self,
        old: Array,
        new: Array,
        included: Array,
        dtype: str,
        path: ValuePath,
        ambiguity: Array | None,
    ) -> Measurement:
        """Apply the criterion that `compare` selects for this array."""
        if self._min_cosine is None and not self._tolerance.is_explicit:
            reference = self._reference.select(path, old.shape) if self._reference else None
            if reference is not None or self._reference is None:
                return measure_error_ratio(old, new, included, dtype, reference, ambiguity)
        require_comparison_memory(old.size, is_blockwise=False)
        if self._min_cosine is not None:
            measurement, similarity = measure_similarity(
                old, new, included, dtype, self._min_cosine
            )
            self.similarities.append(similarity)
            if not self._tolerance.is_explicit:
                return measurement
        return measure_elementwise(old, new, included, dtype, self._tolerance, ambiguity)

    def _get_ambiguity(self, path: ValuePath, values: Array) -> Array | None:
        ambiguity = None if self._reference is None else self._reference.ambiguity.get(path)
        return ambiguity if ambiguity is not None and ambiguity.shape == values.shape else None

    def _count_output(self, non_finite_path: ValuePath | None = None) -> None:
        self.match = self.match._replace(output_count=self.match.output_count + 1)
        if non_finite_path is not None:
            self.match = self.match._replace(non_finite=self.match.non_finite | {non_finite_path})

    def _record_measurement(
        self, path: ValuePath, measurement: Measurement, max_difference: float
    ) -> None:
        match, threshold = self.match, measurement.threshold or 0.0
        if threshold > MAX_THRESHOLD and not self._tolerance.is_explicit:
            self.match = match._replace(unresolved=match.unresolved | {path})
            return
        self.match = match._replace(
            max_difference=max(match.max_difference or 0.0, max_difference),
            error=max(match.error or 0.0, measurement.error),
            threshold=max(match.threshold or 0.0, threshold),
        )


def _find_worst_element(
    old: Array, new: Array, differs: Array
) -> tuple[tuple[int, ...], float | None]:
    """Return the index in `differs` that changed most, and the distance if it is finite."""
    import numpy

    if old.dtype.kind not in "iufc":
        return blocks.find_argmax(differs.__getitem__, old.shape), None
    dtype = numpy.promote_types(old.dtype, "float64")

    def get_distances(block: blocks.Block) -> Array:
        distances: Array = abs(new[block].astype(dtype) - old[block])
        return numpy.where(differs[block], distances, -1)

    index = blocks.find_argmax(get_distances, old.shape)
    distance = abs(new[index].item() - old[index].item())
    return index, distance if distance and cmath.isfinite(distance) else None


def _restore_names(old: NamedOutputs, new: dict[str, Any]) -> dict[str, Any]:
    """Give each renamed output in `new` the name that its index had in `old`."""
    if len(new) < len(old):
        return new
    return {
        name if name in old or former in new else former: value
        for former, (name, value) in zip(old, new.items(), strict=False)
    }


def _are_floats(values: Sequence[Any]) -> bool:
    """Return whether `values` are one output. A short tuple is several, each with its own scale."""
    is_one_output = len(values) > (_MAX_SEPARATE_FLOATS if isinstance(values, tuple) else 0)
    return is_one_output and {type(value) for value in values} in ({float}, {complex})


def _are_equal(old: Any, new: Any) -> bool:
    """Like `==`, except that a NaN equals a NaN."""
    try:
        is_number = hasattr(old, "imag")
        return bool(old is new or old == new or (old != old and new != new and is_number))
    except Exception as error:
        reraise_interruption(error)
        raise CheckSkippedError(
            f"comparing two values of type {format_type_name(old)} raised "
            f"{summarize_exception(error)} (pass same= to record_pass)"
        ) from None


def _to_array(number: complex) -> ArraySnapshot:
    import numpy

    array = numpy.asarray(number)
    return ArraySnapshot(array, array.dtype.name)


def _get_element(array: ArraySnapshot, index: tuple[int, ...]) -> Any:
    return Masked() if array.mask is not None and array.mask[index] else array.values[index]
