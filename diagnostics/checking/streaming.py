"""Compares the outputs of a large program one at a time, and frees each that matches.

Only the outputs that need more than the reference to decide are computed again, in batches.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, override

from diagnostics.checking.baseline import Baseline
from diagnostics.checking.comparison.reference import flatten_arrays
from diagnostics.checking.comparison.tolerances import Tolerance
from diagnostics.checking.comparison.verdicts import Match, Mismatch, Verdict
from diagnostics.checking.programs import OutputStream, PreciseOutputs, Program

# Each batch takes several runs of the whole program. The first is small, so that a fault is found
# in little memory, and the later ones grow, so that there are few.
_FIRST_BATCH_ELEMENTS = 2**22
_BATCH_GROWTH = 4


def compare_stream(
    stream: OutputStream[Any],
    outputs: Mapping[Any, Any],
    tolerance: Tolerance,
    evaluate_batch: Callable[[Collection[Any]], Verdict],
) -> Verdict:
    """Compare `outputs` with those of `stream`. `evaluate_batch` decides on the given keys."""
    verdicts = []
    for item in _screen_outputs(stream, outputs, tolerance):
        verdict = item if isinstance(item, Match) else evaluate_batch(item)
        if isinstance(verdict, Mismatch):
            return verdict
        verdicts.append(verdict)
    matches = [verdict for verdict in verdicts if isinstance(verdict, Match)]
    if len(matches) < len(verdicts):
        return next(verdict for verdict in verdicts if not isinstance(verdict, Match))
    return Match.combine(matches)._replace(
        output_count=sum(match.output_count for match in matches),
        non_finite=frozenset().union(*(match.non_finite for match in matches)),
        unresolved=frozenset().union(*(match.unresolved for match in matches)),
    )


def _screen_outputs(
    stream: OutputStream[Any], outputs: Mapping[Any, Any], tolerance: Tolerance
) -> Iterator[Match | list[Any]]:
    """Yield a match for each output that passes at once, and the keys of the others in batches."""
    unseen_keys = dict.fromkeys(outputs)
    batch, element_count, max_element_count = [], 0, _FIRST_BATCH_ELEMENTS
    for key, expected in stream.outputs:
        unseen_keys.pop(key, None)
        baseline = Baseline(_StreamedOutput(key, stream), None, {key: expected})
        if match := baseline.screen({key: outputs.get(key)}, tolerance):
            yield match
            continue
        batch.append(key)
        element_count += sum(array.size for array in flatten_arrays(baseline.snapshot).values())
        del baseline, expected  # The batch computes them again.
        if element_count >= max_element_count:
            yield batch
            batch, element_count, max_element_count = [], 0, _BATCH_GROWTH * max_element_count
    if batch or unseen_keys:
        yield [*batch, *unseen_keys]


class _StreamedOutput(Program[None, Any]):
    """One output of a stream. Its reference is computed only as far as some output needs it."""

    def __init__(self, key: object, stream: OutputStream[Any]) -> None:
        self._key = key
        self._stream = stream

    @override
    def run_precise(self, inputs: None) -> PreciseOutputs[Any] | None:
        for key, precise in self._stream.precise_outputs:
            if key == self._key:
                return precise._replace(outputs={key: precise.outputs})
        return None
