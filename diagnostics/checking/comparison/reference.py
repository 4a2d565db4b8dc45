"""What has been measured of a source program's rounding, indexed by the path of each output."""

from collections.abc import Iterator
from typing import Any

import attrs

from diagnostics.checking.comparison.blocks import iter_blocks
from diagnostics.checking.comparison.error_ratio import ArrayReference
from diagnostics.checking.comparison.values import ArraySnapshot, get_children
from diagnostics.checking.comparison.verdicts import Array, ValuePath

type ArraysByPath = dict[ValuePath, Array]


@attrs.frozen(eq=False)
class Reference:
    """An empty one means that nothing could be measured, so that the dtype's tolerance applies."""

    precise: ArraysByPath = attrs.Factory(dict)
    """The outputs in higher precision."""
    has_narrow_floats: bool = False
    further_errors: list[ArraysByPath] = attrs.Factory(list)
    """The absolute errors of the source on each set of perturbed inputs."""
    ambiguity: ArraysByPath = attrs.Factory(dict)
    """How far each element moved in the source's other valid outputs. Infinite if arbitrary."""
    is_final: bool = False
    noise_factor: float = 1

    def select(self, path: ValuePath, shape: tuple[int, ...]) -> ArrayReference | None:
        """Return the measurements of one output, or None if it has no precise value of `shape`."""
        precise = self.precise.get(path)
        if precise is None or precise.shape != shape:
            return None
        errors = [sample[path] for sample in self.further_errors if path in sample]
        errors = [error for error in errors if error.shape == shape]
        return ArrayReference(
            precise, self.has_narrow_floats, errors, self.is_final, self.noise_factor
        )


def flatten_arrays(snapshot: Any) -> ArraysByPath:
    """Return each array and number in `snapshot`, by path."""
    return dict(_walk_arrays(snapshot, ()))


def replace_arrays(snapshot: Any, replacements: ArraysByPath, path: ValuePath = ()) -> Any:
    """Return `snapshot` with the values of its float arrays taken from `replacements`."""
    if isinstance(snapshot, ArraySnapshot):
        values = replacements.get(path)
        is_replaced = values is not None and snapshot.values.dtype.kind in "fc"
        return attrs.evolve(snapshot, values=values) if is_replaced else snapshot
    if isinstance(snapshot, dict):
        return type(snapshot)(
            (key, replace_arrays(child, replacements, (*path, key)))
            for key, child in snapshot.items()
        )
    if isinstance(snapshot, list | tuple):
        return type(snapshot)(
            replace_arrays(child, replacements, (*path, index))
            for index, child in enumerate(snapshot)
        )
    return snapshot


def measure_distances(expected: ArraysByPath, other: ArraysByPath) -> ArraysByPath:
    """Return the elementwise distances of the arrays that have the same path and shape.

    Different integers, and a number beside a NaN or an infinity, are infinitely far apart.
    """
    return {
        path: _measure_distance(old, new)
        for path, old in expected.items()
        if (new := other.get(path)) is not None and new.shape == old.shape
    }


def _measure_distance(expected: Array, other: Array) -> Array:
    import numpy

    distances = numpy.empty(expected.shape, numpy.promote_types(expected.real.dtype, "float32"))
    with numpy.errstate(all="ignore"):
        for block in iter_blocks(expected.shape):
            old, new = expected[block], other[block]
            is_same = (old == new) | ((old != old) & (new != new))
            distance = numpy.abs(new - old) if old.dtype.kind in "fc" else numpy.inf
            distance = numpy.where(distance >= 0, distance, numpy.inf)
            distances[block] = numpy.where(is_same, 0, distance)
    return distances


def _walk_arrays(value: Any, path: ValuePath) -> Iterator[tuple[ValuePath, Array]]:
    import numpy

    if isinstance(value, ArraySnapshot):
        if value.values.dtype.kind in "biufc":
            yield path, value.values
    elif isinstance(value, int | float | complex):
        if (array := numpy.asarray(value)).dtype.kind != "O":
            yield path, array
    else:
        for key, child in (get_children(value) or {}).items():
            yield from _walk_arrays(child, (*path, key))
