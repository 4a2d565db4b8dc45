"""Errors in the recording itself, which become notifications in the log and are never raised."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import BAD_VALUE
from diagnostics.rules.rule import Rule

if TYPE_CHECKING:
    from diagnostics.core.locations import Location


class Notification(NamedTuple):
    """A problem with the recording. A log stores one for each `rule` and `cause`."""

    rule: Rule
    cause: str
    text: str
    # Quoted, because evaluating an undefined name makes `NamedTuple` twice as slow to import.
    location: "Location | None" = None  # noqa: UP037


Notify = Callable[[Notification], None]


def ignore_notification(notification: Notification) -> None:
    """The `Notify` callback of code that has no log."""


def create_bad_value_notification(text: str) -> Notification:
    return Notification(BAD_VALUE, text, text)


class ExceptionGuard:
    """A context manager that converts an exception from the user's code to a notification.

    `description` names that code. A hot path uses `try`, which costs nothing, and `report_error`.
    """

    __slots__ = ("_description", "_notify", "_rule")

    def __init__(self, notify: Notify, rule: Rule, description: str) -> None:
        self._notify, self._rule, self._description = notify, rule, description

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, exception_type: object, error: BaseException | None, traceback: object
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        self.report_error(error)
        return True

    def report_error(self, error: Exception, hint: str = "") -> None:
        """Send a notification of `error`. The log stores one for each exception type."""
        reraise_interruption(error)
        cause = f"{self._description} {type(error).__name__}"
        text = f"{self._description} raised {summarize_exception(error)}{hint}"
        self._notify(Notification(self._rule, cause, text))


# For an operation that is retried later, or whose failure needs no notification.
SUPPRESS_ERRORS = ExceptionGuard(ignore_notification, BAD_VALUE, "")
