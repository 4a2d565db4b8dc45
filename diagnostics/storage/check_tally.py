"""The number of output comparisons in a run, by outcome."""

import math
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, override

from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.frames import get_stack_locations, select_user_location
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.rules.builtin import NOTHING_CHECKED
from diagnostics.sarif.stage_coverage import StageRows, merge_stage_rows

_SUMMED_KEYS = ("agreed", "differed", "unchecked", "passes")
# Many comparisons use the same outputs and inputs, so a sum would overcount.
_MAXIMIZED_KEYS = ("outputs", "inputSets", "largestDifference", "threshold")


class CallCounter:
    """The calls that a sampler did not check. Incrementing `count` writes nothing."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class CheckTally(RunState):
    """The `checks` property of a run. Recording any count implies that a check was requested."""

    process_comparison_count: ClassVar[int] = 0
    """The number of comparisons in all contexts of this process."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._nothing_checked_result: Diagnostic | None = None
        self._totals: dict[str, Any] = {"agreed": 0, "differed": 0, "unchecked": 0}
        self._stage_rows: StageRows = {}
        self._skipped_calls: dict[tuple[tuple[str, str], ...], CallCounter] = {}
        self.is_requested = False
        self.requires_comparison = True
        """Whether a run without comparisons is an error. False if a supervisor decides that."""
        self.postponed: dict[object, str] = {}
        """The names of the passes whose comparison is pending."""

    def mark_requested(self) -> None:
        """Record that the user requested output checks."""
        if not self.is_requested:
            self.add_totals({})

    def record_match(
        self,
        *,
        outputs: int = 0,
        input_sets: int = 0,
        passes: int = 0,
        largest_difference: float | None = None,
        threshold: float | None = None,
    ) -> None:
        """Count a comparison that matched, with its coverage, largest difference and threshold."""
        sizes = {"outputs": outputs, "inputSets": input_sets, "passes": passes}
        totals: dict[str, Any] = {key: int(size) for key, size in sizes.items() if size}
        if largest_difference is not None and math.isfinite(largest_difference):
            totals["largestDifference"] = float(largest_difference)
        if threshold:
            totals["threshold"] = float(threshold)
        self.add_totals({"agreed": 1, **totals})

    def record_mismatch(self) -> None:
        self.add_totals({"differed": 1})

    def record_unchecked(self) -> None:
        self.add_totals({"unchecked": 1})

    def add_pending_check(self, key: object, name: str) -> None:
        """Record that the pass `name` is compared later, so that a crash leaves it unchecked."""
        if self.postponed.get(key) != name:
            self.postponed[key] = name
            self.add_totals({})

    def remove_pending_check(self, key: object) -> None:
        """Record that the comparison that is pending under `key` has finished."""
        if self.postponed.pop(key, None) is not None:
            self._record_change()

    def add_totals(self, totals: Mapping[str, Any]) -> None:
        """Add `totals` in the format of the log's `checks`, such as those of a worker process."""
        self.is_requested = True
        comparison_count = int(totals.get("agreed", 0) + totals.get("differed", 0))
        CheckTally.process_comparison_count += comparison_count
        for key, value in totals.items():
            if key in _SUMMED_KEYS:
                self._totals[key] = self._totals.get(key, 0) + int(value)
            elif key == "stages":
                merge_stage_rows(self._stage_rows, value)
            elif key in _MAXIMIZED_KEYS:
                self._totals[key] = max(self._totals.get(key, value), value)
        self._record_change()

    def has_compared(self) -> bool:
        return bool(self._totals["agreed"] or self._totals["differed"])

    def get_totals(self) -> dict[str, Any]:
        """Return the value of `checks` in the log."""
        rows = {key: dict(row) for key, row in self._stage_rows.copy().items()}
        skipped_rows = (
            {"name": name, "reference": reference, "total": counter.count}
            for keys, counter in self._skipped_calls.copy().items()
            if counter.count
            for name, reference in keys
        )
        merge_stage_rows(rows, skipped_rows)
        return self._totals | ({"stages": list(rows.values())} if rows else {})

    def get_skipped_calls(
        self, name: str, reference: str, *earlier_rows: tuple[str, str]
    ) -> CallCounter:
        """Return the counter of unchecked calls in `earlier_rows` and the row of `name`."""
        self.mark_requested()
        return self._skipped_calls.setdefault((*earlier_rows, (name, reference)), CallCounter())

    @override
    def finish_run(self) -> None:
        """Report `nothing-checked` if a check was requested and no comparison was made."""
        recorder = self.recorder
        if self._skipped_calls:
            self._record_change()
        if recorder.is_worker_process():  # The parent has the totals of all processes.
            return
        if not self.is_requested or not self.requires_comparison or self.has_compared():
            return
        # A run that has already failed needs no second error for its missing checks.
        if (
            self._nothing_checked_result is None
            and not recorder.count_errors()
            and recorder.is_successful
        ):
            location = select_user_location(get_stack_locations(), recorder.source_root)
            self._nothing_checked_result = recorder.report(
                NOTHING_CHECKED, (), {}, None, location, sys._getframe()
            )

    def _record_change(self) -> None:
        if self._nothing_checked_result is not None and self.has_compared():
            self.recorder.remove_result(
                self._nothing_checked_result
            )  # The context was entered again.
            self._nothing_checked_result = None
        if self.recorder.journal is not None:
            self.recorder.journal.checks_changed(self)


def get_tally(recorder: Recorder) -> CheckTally:
    return recorder.get_state(CheckTally)
