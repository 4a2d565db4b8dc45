"""The runs of other contexts that are saved in the log of a host context, up to a limit.

A server may open a context for each of millions of compiles. Every run that failed or has an error
is retained. Of the others, the earliest are retained and the rest are counted.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.rules.builtin import LIMIT_REACHED
from diagnostics.rules.rule import Level
from diagnostics.storage.check_tally import get_tally

if TYPE_CHECKING:
    from diagnostics.storage.output import Output

MAX_RUNS = 1000
"""The limit for runs with warnings, and separately for runs without."""
# A recently closed context may be entered again or receive more messages, so it is not evicted.
_MAX_RECENT_RUNS = 64


class PropagatedRuns(RunState):
    """The runs that propagate to `host`. `spill` writes an older run to disk to free its memory."""

    def __init__(self, host: Recorder, spill: Callable[[Recorder], None] | None = None) -> None:
        super().__init__(host)
        self._spill = spill
        self._older_runs: dict[Recorder, None] = {}
        self._recent_runs: dict[Recorder, None] = {}
        # Counts the evicted runs without errors, keyed by whether they have warnings.
        self._evicted_counts = Counter[bool]()
        self._lock = threading.RLock()

    def add_run(self, recorder: Recorder) -> None:
        """Add `recorder` as a recent run, and evict the oldest closed one if there are too many."""
        with self._lock:
            self._older_runs.pop(recorder, None)
            self._recent_runs[recorder] = None
            if len(self._recent_runs) <= _MAX_RECENT_RUNS:
                return
            candidates = (candidate for candidate in self._recent_runs if candidate is not recorder)
            if (
                oldest := next((candidate for candidate in candidates if candidate.end_ns), None)
            ) is None:
                return
            del self._recent_runs[oldest]
        self._evict_run(oldest)

    def list_in_memory(self) -> list[Recorder]:
        with self._lock:
            return [*self._older_runs, *self._recent_runs]

    def _evict_run(self, recorder: Recorder) -> None:
        """Retain, spill or drop `recorder`, which is no longer a recent run."""
        output = cast("Output | None", recorder.output)
        # Under `diagnostics run`, the session's instance owns the journals, not a host context's.
        owns_journals = (
            output and output.save is None and bool(output.shared_directory) == bool(self._spill)
        )
        if output and owns_journals:
            output.merge_worker_journals()
            output.close_journal()
        if not self._admit_run(recorder):
            if recorder.is_verified:
                self.recorder.record_verification()
            if get_tally(recorder).is_requested:
                get_tally(self.recorder).add_totals(get_tally(recorder).get_totals())
        elif self._spill is None:
            self._older_runs[recorder] = None
            return
        else:
            self._spill(recorder)
        if output and owns_journals:
            output.remove_journals()

    def _admit_run(self, recorder: Recorder) -> bool:
        """Return whether `recorder` is retained. If not, count it in a notification."""
        if not recorder.is_successful or recorder.count_errors():
            return True
        has_warnings = any(diagnostic.level is Level.WARNING for diagnostic in recorder.diagnostics)
        self._evicted_counts[has_warnings] += 1
        if (omitted_count := self._evicted_counts[has_warnings] - MAX_RUNS) <= 0:
            return True
        kind = "warnings but no error" if has_warnings else "no warning or error"
        text = (
            f"This log is limited to {MAX_RUNS:,} runs with {kind}; "
            f"{omitted_count:,} more were omitted."
        )
        notification = Notification(LIMIT_REACHED, f"runs with {kind}", text)
        # The journal gets the first count, and the log the last.
        self.recorder.notify(notification)
        self.recorder.notifications[LIMIT_REACHED.id, notification.cause] = notification
        return False


def get_propagated_runs(host: Recorder) -> PropagatedRuns:
    return host.get_state(PropagatedRuns)


def collect_recorders(host: Recorder) -> list[Recorder]:
    """Return `host` and each recorder that has propagated to it, directly or indirectly."""
    visited, queue = {host: None}, [host]
    for recorder in queue:
        for propagated in get_propagated_runs(recorder).list_in_memory():
            if propagated not in visited:
                visited[propagated] = None
                queue.append(propagated)
    return queue
