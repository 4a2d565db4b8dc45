"""Finds the first intermediate value at which two programs diverge."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diagnostics.checking.comparison.structure import compare
from diagnostics.checking.comparison.tolerances import DEFAULT_TOLERANCE, Tolerance
from diagnostics.checking.comparison.values import ArraySnapshot, take_snapshot
from diagnostics.checking.comparison.verdicts import Match, Mismatch
from diagnostics.checking.programs import TracedValue
from diagnostics.core.locations import Location
from diagnostics.core.stack_traces import get_model_frames

type _Line = tuple[object, int | None]


class Divergence(NamedTuple):
    name: str
    mismatch: Mismatch | None
    """None if the source program computes nothing that corresponds to the value."""
    frames: Sequence[Location] = ()


def find_divergence_by_name(
    expected: Iterable[TracedValue],
    actual: Iterable[TracedValue],
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Divergence | None:
    """Return the first of the `expected` values that differs from its namesake in `actual`."""
    actual_values = {traced.name: traced.value for traced in actual}
    for name, value, frames in expected:
        if name in actual_values:
            verdict = compare(value, actual_values[name], tolerance)
            if isinstance(verdict, Mismatch):
                return Divergence(name, verdict, frames)
    return None


def find_divergence_by_content(
    expected: Iterable[TracedValue], actual: Iterable[TracedValue]
) -> Divergence | None:
    """Return the first array in `actual` that matches no array in `expected`.

    This is for programs that share only source lines, such as a module and its captured graph. A
    value may match one of any line, because a compiler may fold a later operation into it.
    """
    by_shape = collections.defaultdict(list)
    by_line = collections.defaultdict[_Line, list[ArraySnapshot]](list)
    for _, value, frames in expected:
        if isinstance(array := take_snapshot(value, copy=False), ArraySnapshot):
            by_shape[array.values.shape].append(array)
            for frame in get_model_frames(frames):
                by_line[frame.uri, frame.line].append(array)
    fallback = None
    for name, value, frames in actual if by_shape else ():
        array, line = take_snapshot(value, copy=False), get_user_line(frames)
        if not isinstance(array, ArraySnapshot) or line is None or _may_be_size(array):
            continue
        candidates = by_shape.get(array.values.shape, [])
        if any(isinstance(compare(candidate, array), Match) for candidate in candidates):
            continue
        same_line = by_line.get(line, [])
        same_shape = [other for other in same_line if other.values.shape == array.values.shape]
        verdict = compare((same_shape or same_line)[-1], array) if same_line else None
        divergence = Divergence(name, verdict if isinstance(verdict, Mismatch) else None, frames)
        if same_shape or not same_line:
            return divergence
        # A value of another shape may be the compiler's own helper, so it is only a fallback.
        if fallback is None and (array.dtype, array.values.ndim) != ("int64", 1):
            fallback = divergence
    return fallback


def get_user_line(frames: Sequence[Location]) -> _Line | None:
    """Return the file and line of the innermost of `frames` that is in the user's model."""
    return next(((frame.uri, frame.line) for frame in get_model_frames(frames)), None)


def _may_be_size(array: ArraySnapshot) -> bool:
    """Return whether `array` may be a size, which a graph holds in a tensor and its source in an
    `int`.
    """
    return array.dtype == "int64" and array.values.shape == (1,)
