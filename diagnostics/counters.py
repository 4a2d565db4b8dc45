"""Counters, timers and once-only usage events. They cost almost nothing when unobserved."""

import enum
import functools
import numbers
import os
import sys
import weakref
from threading import get_ident
from time import perf_counter_ns
from typing import override

from diagnostics.context import is_any_context_observed
from diagnostics.core.formatting import format_main_message
from diagnostics.core.notifications import SUPPRESS_ERRORS, create_bad_value_notification
from diagnostics.core.observers import Observer, dispatch_event
from diagnostics.core.quiet import LazyString
from diagnostics.core.recorder import NULL_RECORDER
from diagnostics.core.state import (
    CURRENT_SCOPE,
    PROCESS,
    get_current_scope,
    is_recording_suspended,
    register_fork_hook,
)
from diagnostics.core.text import to_text
from diagnostics.interruptions import reraise_interruption

__all__ = [
    "AggregationType",
    "Aggregator",
    "add_stat_value",
    "log_api_usage_once",
    "record_duration_since",
    "time_point",
]

_get_innermost_scope = CURRENT_SCOPE.get
_seen_api_names = PROCESS.seen_api_names


def add_stat_value(name: str, value: int = 1) -> None:
    """Add the integer `value` to the counter `name` of the open pass, the run and any observers.

    A `value` that is not an integer is ignored, with a notification in the log.

    >>> from diagnostics import add_observer
    >>> with add_observer(aggregator := Aggregator()):
    ...     add_stat_value("nodes.folded", 3)
    ...     add_stat_value("nodes.folded")
    >>> aggregator.get_counters()
    {'nodes.folded': 4}
    """
    if PROCESS.subscriptions or _get_innermost_scope() is not None or PROCESS.default_scope:
        _record_stat(name, value)


def time_point() -> int:
    """Return a monotonic timestamp in nanoseconds, for `record_duration_since`."""
    return perf_counter_ns()


def record_duration_since(name: str, start: int) -> None:
    """Add the nanoseconds since `start`, a `time_point()`, to the counter `name`.

    It does not wait for work that is queued on a GPU.
    """
    if PROCESS.subscriptions or _get_innermost_scope() is not None or PROCESS.default_scope:
        _record_stat(name, perf_counter_ns() - int(start) if _is_integer(start) else start)


def log_api_usage_once(name: str | LazyString) -> None:
    """Call `api_used(name)` on the observers, at most once for each `name` and process."""
    try:
        if name in _seen_api_names:
            return
    except Exception as error:  # `name` is unhashable.
        reraise_interruption(error)
        name = LazyString(to_text, name)
    _dispatch_api_usage(name)


class AggregationType(enum.Enum):
    """How an `Aggregator` combines the values of a counter."""

    SUM = "sum"
    AVG = "avg"
    MIN = "min"
    MAX = "max"


class Aggregator(Observer):
    """An observer that stores each counter's sum, count, minimum and maximum."""

    def __init__(self) -> None:
        # [sum, count, minimum, maximum] by thread id and counter name. No two threads write the
        # same entry, so no lock is needed.
        self._statistics: dict[tuple[int, str], list[int]] = {}
        self._aggregation_types: dict[str, AggregationType] = {}
        unregister = functools.partial(_aggregators.pop, id(self))
        _aggregators[id(self)] = weakref.ref(self, unregister)

    @override
    def stat_added(self, name: str, value: int) -> None:
        """Add `value` to the statistics of the counter `name`."""
        statistics = self._statistics.get((get_ident(), name))
        if statistics is None:
            self._statistics[get_ident(), name] = [value, 1, value, value]
            return
        statistics[0] += value
        statistics[1] += 1
        if value < statistics[2]:
            statistics[2] = value
        elif value > statistics[3]:
            statistics[3] = value

    def set_aggregation_type(self, name: str, aggregation_type: AggregationType) -> None:
        """Set how the counter `name` is aggregated, including its earlier values. Default: SUM."""
        self._aggregation_types[name] = AggregationType(aggregation_type)

    def get_counter_value(self, name: str) -> int | float:
        """Return the aggregated value of the counter `name`, or 0. An average is a float."""
        return self.get_counters().get(name, 0)

    def get_counters(self) -> dict[str, int | float]:
        """Return the aggregated value of every counter, by name."""
        by_name: dict[str, list[list[int]]] = {}
        for (_, name), statistics in self._statistics.copy().items():
            by_name.setdefault(name, []).append(statistics[:])
        return {
            name: self._aggregate_statistics(name, thread_statistics)
            for name, thread_statistics in by_name.items()
        }

    def _aggregate_statistics(self, name: str, thread_statistics: list[list[int]]) -> int | float:
        sums, counts, minimums, maximums = zip(*thread_statistics, strict=True)
        match self._aggregation_types.get(name):
            case AggregationType.AVG:
                return float(sum(sums) / sum(counts))
            case AggregationType.MIN:
                return int(min(minimums))
            case AggregationType.MAX:
                return int(max(maximums))
        return int(sum(sums))


_aggregators: dict[int, weakref.ref[Aggregator]] = {}


def _is_integer(value: object) -> bool:
    return type(value) is int or (
        not isinstance(value, bool) and isinstance(value, numbers.Integral)
    )


def _record_stat(name: str, value: int) -> None:
    scope = get_current_scope()
    if scope is None and is_recording_suspended():
        return
    recorder = NULL_RECORDER if scope is None else scope.recorder
    if type(value) is not int or type(name) is not str:
        name = to_text(name)
        if not _is_integer(value):
            message = (
                f"The value of counter {name!r} must be an integer, not {type(value).__name__}."
            )
            recorder.notify(create_bad_value_notification(message))
            return
        value = int(value)
    if scope is not None:
        recorder.add_stat(scope.current_pass, name, value)
    if subscriptions := recorder.subscriptions + PROCESS.subscriptions:
        dispatch_event(subscriptions, "stat_added", (name, value), recorder.notify)


def _dispatch_api_usage(name: object) -> None:
    """Send `name` to the observers and, if enabled, to stderr, unless it was sent before."""
    scope = get_current_scope()
    recorder = NULL_RECORDER if scope is None else scope.recorder
    subscriptions = recorder.subscriptions + PROCESS.subscriptions
    should_print = os.environ.get("DIAGNOSTICS_API_USAGE_STDERR", "") not in ("", "0")
    # A context's observers may still receive `name` from a thread that is in that context.
    if type(name) is str and (subscriptions or should_print or not is_any_context_observed()):
        _seen_api_names.add(name)
    if not subscriptions and not should_print:
        return
    text, sentinel = format_main_message(name, recorder.notify), object()
    # `setdefault` is atomic, so only one thread continues.
    if PROCESS.dispatched_api_names.setdefault(text, sentinel) is not sentinel:
        return
    if should_print:
        _print_usage(text)
    dispatch_event(subscriptions, "api_used", (text,), recorder.notify)


def _print_usage(name: str) -> None:
    from diagnostics.render.safe_text import sanitize_text

    with SUPPRESS_ERRORS:  # `sys.stderr` may be None or closed.
        sys.stderr.write(f"diagnostics: API used: {sanitize_text(' '.join(name.splitlines()))}\n")


@register_fork_hook
def _reset_after_fork() -> None:
    for reference in list(_aggregators.values()):
        if (aggregator := reference()) is not None:
            aggregator._statistics = {}
