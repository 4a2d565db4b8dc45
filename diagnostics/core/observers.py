"""`Observer`, the extension point, and the subscription, sampling and notification of observers."""

from typing import Self

from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.notifications import ExceptionGuard, Notify
from diagnostics.core.state import PROCESS
from diagnostics.rules.builtin import CALLBACK_FAILED


class Observer:
    """Receives recording events. Override the methods that you need; the others do nothing.

    Each method is called in the thread that records the event. An exception from it becomes a
    notification in the log, and is not propagated. An observer does not receive the events that it
    causes.

    >>> from diagnostics import DiagnosticContext
    >>> class Progress(Observer):
    ...     def pass_started(self, diagnostic):
    ...         print("starting", diagnostic.message)
    >>> with DiagnosticContext("demo", "1.0", observers=[Progress()]) as context:
    ...     with context.record_pass("fold"):
    ...         pass
    starting fold
    """

    def pass_started(self, diagnostic: Diagnostic) -> None:
        """Called when a pass starts. `diagnostic.message` is its name."""

    def pass_ended(self, diagnostic: Diagnostic, duration_ns: int) -> None:
        """Called when a pass ends, whether or not it succeeded."""

    def diagnostic_logged(self, diagnostic: Diagnostic) -> None:
        """Called when `diagnostic` is logged. A pass is logged when it ends."""

    def diagnostic_updated(self, diagnostic: Diagnostic) -> None:
        """Called when a logged `diagnostic` is suppressed, or its level or message changes."""

    def line_logged(self, diagnostic: Diagnostic, level: int, text: str) -> None:
        """Called when a log message is added to an open pass or to a logged diagnostic."""

    def stat_added(self, name: str, value: int) -> None:
        """Called when `value` is added to the counter `name`."""

    def api_used(self, name: str) -> None:
        """Called when `log_api_usage_once` receives `name` for the first time."""


class Subscription:
    """The registration of an observer. As a context manager, it calls `remove` on exit."""

    __slots__ = ("_observer", "_sample_rate")

    def __init__(self, observer: Observer, sample_rate: float = 1.0) -> None:
        if not isinstance(observer, Observer):
            raise TypeError(f"expected an instance of Observer, not {observer!r}")
        if not isinstance(sample_rate, int | float) or not 0 <= sample_rate <= 1:
            raise ValueError(f"sample_rate must be a number from 0 to 1, not {sample_rate!r}")
        self._observer = observer
        self._sample_rate = float(sample_rate)

    def remove(self) -> None:
        """Unsubscribe. The observer still receives the end of each pass whose start it received."""
        with PROCESS.lock:
            _set_subscriptions(tuple(other for other in PROCESS.subscriptions if other is not self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


Subscriptions = tuple[Subscription, ...]


def add_observer(observer: Observer, *, sample_rate: float = 1.0) -> Subscription:
    """Subscribe `observer` to the events of the whole process, inside and outside contexts.

    `sample_rate` is the fraction of passes that it receives, each sampled at random with all of its
    events. The returned `Subscription` has `remove()`, and is a context manager.

    >>> from diagnostics import record_pass
    >>> class Timer(Observer):
    ...     def pass_ended(self, diagnostic, duration_ns):
    ...         print(diagnostic.message, "ended")
    >>> with add_observer(Timer()), record_pass("fold"):
    ...     pass
    fold ended
    """
    subscription = Subscription(observer, sample_rate)
    with PROCESS.lock:
        if sample_rate < 1 and PROCESS.sample_random is float:
            PROCESS.start_sampling()
        _set_subscriptions((*PROCESS.subscriptions, subscription))
    return subscription


def _set_subscriptions(subscriptions: Subscriptions) -> None:
    PROCESS.max_sample_rate = max(
        (subscription._sample_rate for subscription in subscriptions), default=0.0
    )
    PROCESS.subscriptions = subscriptions
    PROCESS.seen_api_names.clear()


def select_subscriptions(sample: float) -> Subscriptions:
    """Return the process-wide subscriptions that receive a pass whose random number is `sample`."""
    return tuple(
        [
            subscription
            for subscription in PROCESS.subscriptions
            if sample < subscription._sample_rate
        ]
    )


def dispatch_event(
    subscriptions: Subscriptions, event: str, arguments: tuple[object, ...], notify: Notify
) -> None:
    """Call the method `event` of each observer. An exception from one goes to `notify`."""
    active_subscriptions = PROCESS.thread.active_subscriptions
    for subscription in subscriptions:
        # This observer caused the event, and would recurse without end.
        if subscription in active_subscriptions:
            continue
        depth, observer = len(active_subscriptions), subscription._observer
        try:
            active_subscriptions.append(subscription)
            getattr(observer, event)(*arguments)
        except Exception as error:
            ExceptionGuard(
                notify, CALLBACK_FAILED, f"{type(observer).__name__}.{event}"
            ).report_error(error)
        finally:
            del active_subscriptions[depth:]
