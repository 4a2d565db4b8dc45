"""Checks that are deferred until the log is read, since a run on real inputs may replace them."""

from collections.abc import Callable, Hashable
from typing import Any

import attrs

from diagnostics.checking import Stage, get_tally, report_unchecked, skip_on_error
from diagnostics.instrumentation import Pass, Recorder

_MAX_PENDING = 8  # Each retains a temporary file of weights.


@attrs.frozen
class _PendingCheck:
    pass_: Pass
    key: Hashable
    name: str
    check: Callable[[], object]

    def __call__(self) -> None:
        with skip_on_error(self.pass_, [self.name]):
            self.check()
        get_tally(self.pass_.recorder).remove_pending_check(self.key)


def defer_check(pass_: Pass, key: Hashable, name: str, check: Callable[[], object]) -> None:
    """Call `check`, for the stage `name`, when the log is next read, unless `key` is cancelled."""
    recorder, pending = pass_.recorder, _PendingCheck(pass_, key, name, check)
    if recorder.is_worker_process():  # A worker may be terminated before its log is saved.
        pending()
        return
    recorder.deferred_checks[key] = pending
    get_tally(recorder).add_pending_check(key, name)
    queue = [
        entry
        for entry in list(recorder.deferred_checks.values())
        if isinstance(entry, _PendingCheck)
    ]
    for oldest in queue[:-_MAX_PENDING]:
        if recorder.deferred_checks.pop(oldest.key, None):
            oldest()


def defer_warning(pass_: Pass, stage: Stage[Any, Any], reason: str) -> None:
    """Warn that `stage` is unchecked for `reason`, unless a session runs its result first."""
    defer_check(pass_, stage, stage.name, lambda: report_unchecked(pass_, reason, stage.pass_names))


def cancel_check(recorder: Recorder, key: Hashable) -> None:
    """Remove the deferred check `key`, if it is still pending."""
    if recorder.deferred_checks.pop(key, None) is not None:
        get_tally(recorder).remove_pending_check(key)
