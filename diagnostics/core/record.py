"""`Record`: the data of one diagnostic, which the journal and the SARIF writer read."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from string.templatelib import Template
from typing import TYPE_CHECKING, Any, Self

from diagnostics.core.locations import (
    FrozenLocation,
    Location,
    find_frozen_location,
    freeze_location,
)
from diagnostics.core.notifications import Notification, ignore_notification
from diagnostics.core.state import Lane
from diagnostics.core.text import to_text
from diagnostics.credentials import redact
from diagnostics.rules.rule import Level, Rule, Tag

if TYPE_CHECKING:
    from diagnostics.core.attachments import Fix, Graph, Stack, ThreadFlowLocation
    from diagnostics.core.passes import Pass
    from diagnostics.core.quiet import LazyString
    from diagnostics.core.recorder import Recorder

# A log message before formatting: its level, template, arguments and options.
UnformattedMessage = tuple[int, object, tuple[Any, ...], Mapping[str, Any]]
# The origin of an event: the enclosing pass, the lane, and the timestamp in nanoseconds.
EventOrigin = tuple["Pass | None", Lane, int]


class Record:
    """The state of a `Diagnostic`. Assigning to a field notifies neither journal nor observers.

    Most diagnostics use few fields, so the rare ones have class-level defaults, which cost nothing.
    `create_diagnostic` sets the others, because a class default slows assignment in CPython.
    """

    rule: Rule
    level: Level
    message: str | Template | LazyString | None
    origin: FrozenLocation | None
    """The location at which it was created, which applies while `locations` is None or empty."""
    verbosity: int
    """Log messages below this level are not formatted."""
    log_messages: Sequence[str]
    recorder: Recorder | None
    """The first recorder that it was logged to, which is notified of later changes."""
    associated_pass: Pass | None
    """The pass that this diagnostic represents."""
    event_origin: EventOrigin | None
    """Where and when it was logged. None for a pass."""
    journal_id: int | None

    locations: list[Location] | None = None
    related_locations: tuple[FrozenLocation, ...] = ()
    help: tuple[object, ...] = ()
    """Strings, or unformatted values if the diagnostic drops every message."""
    stacks: list[Stack] | None = None
    graphs: list[Graph] | None = None
    tags: list[Tag | str] | None = None
    flow_steps: list[ThreadFlowLocation] | None = None
    fixes: list[Fix] | None = None
    properties: dict[str, Any] | None = None
    suppression: str | None = None
    """The justification, which may be empty, or None if it is not suppressed."""
    reproducer: str | None = None
    """The absolute path of its reproducer's directory."""
    raised: tuple[str, str] | None = None
    """The type name and the text of the exception that it describes."""

    exception_notes: tuple[str, ...] = ()
    """The PEP 678 notes of that exception that are already in `log_messages`."""

    dispatched_state: tuple[object, ...] | None = None
    """The `get_observed_state()` that observers last received, or None."""
    is_sent_to_logging: bool = False
    is_fatal: bool = False
    """Whether it describes a crash, or an exception that ended its process or left the context."""
    is_dropped: bool = False
    """Whether it was not stored, because the recorder had reached its limit."""
    pending_notifications: tuple[Notification, ...] = ()
    """Notifications that occurred before it had a recorder."""
    section_depth: int = 0
    buffered_messages: deque[tuple[int, UnformattedMessage]] | None = None
    """Messages that are formatted only if the pass fails, each with its index in `log_messages`."""
    attachment_changes: int = 0
    lazy_initializer: Callable[[Record], None] | None = None
    """Sets the message and the origin of an unobserved report on first use."""

    def ensure_initialized(self) -> Self:
        """Run the pending `lazy_initializer`, if any, and return this record."""
        if (initialize := self.lazy_initializer) is not None:
            self.lazy_initializer = None
            initialize(self)
        return self

    def get_mutable_messages(self) -> list[str]:
        """Return `log_messages` as a list. It is allocated lazily, as most passes have none."""
        messages = self.log_messages
        if not isinstance(messages, list):
            self.log_messages = messages = []
        return messages

    def attachments_changed(self) -> None:
        """Notify the recorder that a location, stack, graph, tag, flow, fix or property changed."""
        if self.recorder is not None:
            self.recorder.attachments_changed(self)

    def has_attachments(self) -> bool:
        return bool(
            self.stacks
            or self.properties
            or self.tags
            or self.fixes
            or self.graphs
            or self.flow_steps
        )

    def format_help(self) -> list[str]:
        return [redact(to_text(text)) for text in self.help]

    def get_observed_state(self) -> tuple[object, ...]:
        """Return the fields whose change calls `Observer.diagnostic_updated`."""
        return self.level, self.message, self.suppression

    def is_active_error(self) -> bool:
        return self.level is Level.ERROR and self.suppression is None

    def set_origin(self, location: Location) -> None:
        self.origin = freeze_location(location)

    def get_first_location(self) -> FrozenLocation | None:
        return (
            find_frozen_location(self.locations[0], ignore_notification)
            if self.locations
            else self.origin
        )

    def get_explicit_locations(self) -> list[Location]:
        """Return `locations`, or `[]` if it has only the origin, which `Diagnostic` adds."""
        locations = self.locations or []
        return [] if len(locations) == 1 and self.get_first_location() == self.origin else locations

    def get_event_origin(self) -> EventOrigin | None:
        """Return where and when it was logged or, for a pass, started."""
        pass_ = self.associated_pass
        return self.event_origin if pass_ is None else (pass_.parent, pass_.lane, pass_.start_ns)

    def get_innermost_pass(self) -> Pass | None:
        """Return the associated pass, or else the pass in which it was logged."""
        return self.associated_pass if self.event_origin is None else self.event_origin[0]
