"""`Diagnostic`: one result, with the logging methods of a `logging.Logger`."""

__lazy_modules__ = ["copy", "diagnostics.core.values"]

import contextlib
import copy
import logging
import operator
from collections import deque
from collections.abc import Callable, Mapping
from logging import CRITICAL, DEBUG, ERROR, INFO, WARNING
from string.templatelib import Template
from typing import TYPE_CHECKING, Any, ClassVar, Self, Unpack, cast, override

import attrs

from diagnostics.core import formatting
from diagnostics.core.exceptions import get_cause_chain, get_chain_locations, get_notes
from diagnostics.core.formatting import LOGGER, LineOptions, to_logging_level
from diagnostics.core.frames import get_stack_locations
from diagnostics.core.locations import FrozenLocation, Location, find_frozen_location, find_location
from diagnostics.core.notifications import Notification
from diagnostics.core.observable_collections import ObservableDict, ObservableList, copy_to_list
from diagnostics.core.options import DEFAULT_VERBOSITY, DISABLED_LEVEL, Verbosity
from diagnostics.core.quiet import DROPPED_SECTION, LazyString, guard_methods
from diagnostics.core.record import Record, UnformattedMessage
from diagnostics.core.state import PROCESS, get_current_scope
from diagnostics.core.text import SAFE_TEXT_LENGTH, get_type_and_text, to_text, truncate_middle
from diagnostics.core.tracebacks import format_traceback
from diagnostics.core.values import format_argument, format_named_value
from diagnostics.rules.rule import Level, Rule, Tag, coerce_level

if TYPE_CHECKING:
    from sarif_om import Result

    from diagnostics.core.attachments import Fix, Graph, Stack, ThreadFlowLocation
    from diagnostics.core.pass_info import PassInfo


MAX_BUFFERED_MESSAGES = 1000


class _LazyCollection[T]:
    """A descriptor that creates a list or dict on first access. Most diagnostics need none."""

    def __init__(self, field: str, doc: str) -> None:
        self._field = field
        self.__doc__ = doc

    def __get__(self, diagnostic: Diagnostic | None, owner: type | None = None) -> T:
        if diagnostic is None:
            return self  # type: ignore[return-value]
        record = diagnostic._record
        value: Any = getattr(record, self._field)
        if value is None and self._field == "properties":
            value = ObservableDict((), record.attachments_changed)
        elif value is None or type(value) is list:
            if value is None and self._field == "locations":
                value = _get_initial_locations(record.ensure_initialized())
            value = ObservableList(value or (), record.attachments_changed)
        setattr(record, self._field, value)
        return cast(T, value)

    def __set__(self, diagnostic: Diagnostic, value: T) -> None:
        collection = value if self._field == "properties" else copy_to_list(value)
        setattr(diagnostic._record, self._field, collection)
        diagnostic._record.attachments_changed()


def _get_initial_locations(record: Record) -> list[Location]:
    """Return `[record.origin]`, or `[]` for a `with` pass, where an added location is primary."""
    is_with_block = record.associated_pass is not None and record.associated_pass.is_with_block
    return [record.origin.to_location()] if record.origin and not is_with_block else []


def _finish_init(self: Diagnostic) -> int:
    """Move the constructor's arguments to a record, and return the diagnostic's threshold.

    This is the last field's default factory, so a subclass need not call an initialization hook.
    """
    exception, scope = self.source_exception, get_current_scope()
    verbosity = DEFAULT_VERBOSITY if scope is None else scope.verbosity
    record = create_diagnostic(
        verbosity, self._rule, self._level, self._message, None, self
    )._record
    record.locations, record.graphs = copy_to_list(self._locations), copy_to_list(self._graphs)
    record.tags = copy_to_list(self._tags)
    if (stacks := copy_to_list(self._stacks)) is not None:
        record.stacks = stacks + (record.stacks or [])
    self.source_exception, self._message = exception, None
    return self._threshold


def create_diagnostic(
    verbosity: Verbosity,
    rule: Rule,
    level: Level | None = None,
    message: str | Template | LazyString | None = None,
    origin: FrozenLocation | None = None,
    instance: Diagnostic | None = None,
) -> Diagnostic:
    """Create a diagnostic with `verbosity` instead of the current one, faster than `Diagnostic()`.

    If `instance` is given, it is initialized and returned.
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Rule, not {type(rule).__name__}")
    if type(level) is not Level:
        level = rule.level if level is None else coerce_level(level, rule.level)
    is_uniform = not (verbosity.log_patterns or verbosity.options.rule_levels)
    threshold = verbosity.level if is_uniform else verbosity.get_threshold(rule, level)
    self = _allocate(Diagnostic) if instance is None else instance
    self._record = record = Record()
    self._threshold = record.verbosity = threshold
    self.source_exception = None
    record.rule = rule
    record.level = level
    record.message = message
    record.origin = origin
    # Most records set these later. CPython reserves inline storage only for attributes that are
    # assigned early.
    record.log_messages = ()
    record.recorder = record.associated_pass = record.event_origin = record.journal_id = None
    if threshold <= DEBUG:
        with contextlib.suppress(ImportError):  # Python is shutting down.
            record.stacks = [_create_stack(get_stack_locations())]
    return self


_allocate = object.__new__
get_record: Callable[[Diagnostic], Record] = operator.attrgetter("_record")


@attrs.define(eq=False, repr=False, getstate_setstate=False)
class Diagnostic:
    """A reported problem or a pass: a rule, a level, a message, and any number of log messages.

    `level` defaults to the rule's level. The verbosity is fixed at construction: it is that of the
    current context, or else INFO. To add fields, write a subclass with `@attrs.define`.

    >>> diagnostic = Diagnostic(Rule("EX002", "slow-op", "A slow operator."))
    >>> with diagnostic.log_section(logging.INFO, "Shapes"):
    ...     diagnostic.info("input: %s", (1, 3))
    ...     diagnostic.debug("%s", LazyString(print, "never built"))
    >>> diagnostic.additional_messages
    ['## Shapes', 'input: (1, 3)']
    """

    logger: ClassVar[logging.Logger] = LOGGER
    """The `diagnostics` logger. It receives the log messages if a handler is attached to it."""

    # The constructor's arguments. `_finish_init` moves them to the record.
    _rule: Rule = attrs.field(alias="rule")
    _level: Level | Any = attrs.field(default=None, alias="level")
    _message: str | Template | LazyString | None = attrs.field(default=None, alias="message")
    _locations: list[Location] | None = attrs.field(default=None, kw_only=True, alias="locations")
    _stacks: "list[Stack] | None" = attrs.field(default=None, kw_only=True, alias="stacks")
    _graphs: "list[Graph] | None" = attrs.field(default=None, kw_only=True, alias="graphs")
    _tags: list[Tag | str] | None = attrs.field(default=None, kw_only=True, alias="tags")

    source_exception: BaseException | None = attrs.field(default=None, kw_only=True)
    _record: Record = attrs.field(init=False)
    # Messages below this level are dropped. It is below the verbosity only while a pass buffers
    # messages.
    _threshold: int = attrs.field(default=attrs.Factory(_finish_init, takes_self=True), init=False)

    locations = _LazyCollection[list[Location]](
        "locations", "The diagnostic's locations. Viewers open the first."
    )
    stacks = _LazyCollection["list[Stack]"]("stacks", "The diagnostic's call stacks.")
    graphs = _LazyCollection["list[Graph]"](
        "graphs", "Graphs, which are displayed after the log messages."
    )
    tags = _LazyCollection[list[Tag | str]]("tags", "Tags in addition to those of the rule.")
    thread_flow_locations = _LazyCollection["list[ThreadFlowLocation]"](
        "flow_steps", "The steps of the code flow that led to the diagnostic."
    )
    properties = _LazyCollection[dict[str, Any]](
        "properties", "Arbitrary data for the SARIF result's property bag."
    )

    @override
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # `attrs.define` generates these for a class that does not define them, and would compare by
        # value.
        for name in ("__eq__", "__hash__", "__repr__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))

    @override
    def __repr__(self) -> str:
        message = self._record.message if isinstance(self._record.message, str | None) else "..."
        return (
            f"<{type(self).__name__} {self._record.level.name.lower()}[{self.rule.id}] {message!r}>"
        )

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the diagnostic's content, without its context or its exception."""
        from diagnostics.sarif.writer import to_json_value

        record = copy.copy(self._record.ensure_initialized())
        record.recorder = record.associated_pass = record.event_origin = record.journal_id = None
        record.buffered_messages, record.is_dropped = None, False
        record.properties = to_json_value(record.properties, format_argument)
        record.log_messages = list(record.log_messages)
        record.help, record.dispatched_state = tuple(map(to_text, record.help)), None
        record.message = None if record.message is None else to_text(record.message)
        base_fields = attrs.fields_dict(Diagnostic)
        subclass_fields = [
            name for name in attrs.fields_dict(type(self)) if name not in base_fields
        ]
        state = getattr(self, "__dict__", {}) | {
            name: getattr(self, name) for name in subclass_fields
        }
        state |= {"_record": record, "_threshold": record.verbosity, "source_exception": None}
        return _unpickle_diagnostic, (type(self), state)

    @property
    def rule(self) -> Rule:
        """The rule that the diagnostic is reported under."""
        return self._record.rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._record.rule = rule

    @property
    def additional_messages(self) -> list[str]:
        """The log messages so far."""
        return self._record.get_mutable_messages()

    @additional_messages.setter
    def additional_messages(self, lines: list[str]) -> None:
        self._record.log_messages = lines

    @property
    def pass_info(self) -> "PassInfo | None":
        """The pass that this diagnostic represents, or None if it is not a pass.

        It has a read-only `name`, `path`, `parent`, `status`, `counters`, `location` and `changed`.
        """
        return (
            None
            if self._record.associated_pass is None
            else self._record.associated_pass.get_info()
        )

    @property
    def enclosing_pass(self) -> "PassInfo | None":
        """The `pass_info` of the pass in which the diagnostic was logged or started, if any."""
        event_origin = self._record.get_event_origin()
        return (
            None if event_origin is None or event_origin[0] is None else event_origin[0].get_info()
        )

    @property
    def raised(self) -> tuple[str, str] | None:
        """The qualified type name and the text of the diagnostic's exception, or None.

        That is the exception that it describes, or that left its pass. The exception object is not
        retained.
        """
        if self._record.raised is None and isinstance(self.source_exception, BaseException):
            return get_type_and_text(self.source_exception)
        return self._record.raised

    @property
    def related_locations(self) -> list[Location]:
        """A copy of the locations that `with_related_location` added."""
        return [location.to_location() for location in self._record.related_locations]

    @property
    def fixes(self) -> "list[Fix]":
        """A copy of the list of fixes that `with_fix` added."""
        return list(self._record.fixes or ())

    @property
    def is_suppressed(self) -> bool:
        """Whether `suppress` was called."""
        return self._record.suppression is not None

    @property
    def level(self) -> Level:
        """The severity. It may be changed after the diagnostic is logged."""
        return self._record.level

    @level.setter
    def level(self, level: Level) -> None:
        self._record.level = coerce_level(level, self._record.level)
        notify_changed(self)

    @property
    def message(self) -> str | Template | LazyString | None:
        """The main message. A t-string or `LazyString` is formatted when it is logged."""
        return self._record.ensure_initialized().message

    @message.setter
    def message(self, message: str | Template | LazyString | None) -> None:
        self._record.ensure_initialized().message = message
        notify_changed(self)

    # Each method inlines the comparison: for a dropped message, a call would dominate the cost.

    def debug(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at DEBUG."""
        if self._threshold <= DEBUG:
            self._add_message(DEBUG, message, args, options)

    def info(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at INFO."""
        if self._threshold <= INFO:
            self._add_message(INFO, message, args, options)

    def warning(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at WARNING. The diagnostic's `level` does not change."""
        if self._threshold <= WARNING:
            self._add_message(WARNING, message, args, options)

    def error(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at ERROR. The diagnostic's `level` does not change."""
        if self._threshold <= ERROR:
            self._add_message(ERROR, message, args, options)

    def exception(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at ERROR, with the traceback of the exception being handled."""
        if self._threshold <= ERROR:
            self._add_message(ERROR, message, args, {"exc_info": True, **options})

    def critical(self, message: object, *args: object, **options: Unpack[LineOptions]) -> None:
        """Add a log message at CRITICAL."""
        if self._threshold <= CRITICAL:
            self._add_message(CRITICAL, message, args, options)

    def log(
        self, level: int, message: object, *args: object, **options: Unpack[LineOptions]
    ) -> None:
        """Add the log message `message % args`, if the verbosity admits `level`.

        `options` are the keywords of `logging`. The message is plain text unless `markdown=True`.
        """
        if type(level) is not int:
            level = to_logging_level(level)
        if self._threshold <= level:
            self._add_message(level, message, args, options)

    def isEnabledFor(self, level: int) -> bool:
        """Return whether a log message at `level` would be formatted now."""
        return self._record.verbosity <= (level if type(level) is int else to_logging_level(level))

    def log_section(
        self, level: int, message: object, *args: object, **options: Unpack[LineOptions]
    ) -> contextlib.AbstractContextManager[None]:
        """Group the log messages of a `with` block under the title `message % args`.

        `level` applies only to the title; each message is filtered by its own level.
        """
        if type(level) is not int:
            level = to_logging_level(level)
        if self._threshold > level:
            return DROPPED_SECTION
        return _Section(self, (level, message, args, options))

    def log_source_exception(self, level: int, exception: BaseException) -> None:
        """Set `source_exception` and, if `level` is admitted, add its traceback and stack."""
        self.source_exception = exception
        if self._record.recorder is not None:
            self._record.recorder.exception_logged(self)
        if isinstance(exception, BaseException):
            log_exception(self, level, exception)

    def with_location(self, location: object) -> Self:
        """Add `location`, which is a `Location` or any value that `locate` supports."""
        if (resolved := find_location(location, self._notify)) is not None:
            self.locations.append(resolved)
            notify_changed(self)
        return self

    def with_related_location(self, location: object) -> Self:
        """Add a secondary location, labeled by its `message`. It may be any value for `locate`."""
        if (resolved := find_frozen_location(location, self._notify)) is not None:
            self._record.related_locations += (resolved,)
            notify_changed(self)
        return self

    def with_stack(self, stack: "Stack") -> Self:
        """Add a call stack."""
        self.stacks.append(stack)
        return self

    def with_graph(self, graph: "Graph") -> Self:
        """Add a graph."""
        self.graphs.append(graph)
        return self

    def with_thread_flow_location(self, location: "ThreadFlowLocation") -> Self:
        """Add a step to the code flow."""
        self.thread_flow_locations.append(location)
        return self

    def with_fix(self, fix: "Fix") -> Self:
        """Add a fix that an editor can apply."""
        self._record.fixes = [*(self._record.fixes or ()), fix]
        self._record.attachments_changed()
        return self

    def with_help(self, text: str | Template | LazyString) -> Self:
        """Add a `help:` line that tells the user what to do. It is stored at every verbosity."""
        record = self._record
        is_silent = record.verbosity >= DISABLED_LEVEL
        record.help += (text if is_silent else formatting.format_main_message(text, self._notify),)
        notify_changed(self)
        return self

    def suppress(self, justification: str | Template | None = None) -> Self:
        """Suppress the diagnostic, as a pragma does.

        It stays in the log, but is not counted or raised, and does not affect `--fail-on`.
        """
        self._record.suppression = (
            "" if justification is None else truncate_middle(to_text(justification))
        )
        notify_changed(self)
        return self

    def record_python_call_stack(self, frames_to_skip: int = 0) -> "Stack":
        """Add and return the caller's stack, and add its first frame as a location."""
        stack = _create_stack(get_stack_locations(frames_to_skip))
        if stack.frames:
            self.with_location(stack.frames[0].location)
        self.with_stack(stack)
        return stack

    def record_python_call(
        self,
        fn: Callable[..., object],
        state: Mapping[str, object],
        message: str | None = None,
        frames_to_skip: int = 0,
    ) -> "ThreadFlowLocation":
        """Add and return a code flow step for a call of `fn` from the caller, with `state`."""
        from diagnostics.core.attachments import StackFrame, ThreadFlowLocation

        location = attrs.evolve(find_location(fn, self._notify) or Location(), message=message)
        stack = _create_stack(get_stack_locations(frames_to_skip))
        stack.frames.insert(0, StackFrame(location))
        formatted_state = {
            to_text(name): format_named_value(name, value)
            for name, value in (state.items() if isinstance(state, Mapping) else ())
        }
        flow_location = ThreadFlowLocation(
            location, formatted_state, len(self.thread_flow_locations), stack
        )
        self.with_thread_flow_location(flow_location)
        return flow_location

    def sarif(self) -> "Result":
        """Return the diagnostic as a sarif-om `Result`."""
        from diagnostics.core.standalone_result import convert_to_model

        return convert_to_model(self._record.ensure_initialized())

    def render(
        self, *, color: bool = False, width: int | None = None, verbose: bool = False
    ) -> str:
        """Return the text that `context.show` prints for the diagnostic.

        Lines are wrapped only if `width` is given. Long details are truncated unless `verbose` is
        true.
        """
        from diagnostics.core.standalone_result import render_record

        return render_record(self._record.ensure_initialized(), color, width, verbose)

    def _add_message(
        self, level: int, message: object, args: tuple[Any, ...], options: Mapping[str, Any]
    ) -> None:
        """Format and store a log message, or buffer it if `level` is below the verbosity."""
        record = self._record
        try:
            if level < record.verbosity:
                if options:
                    options = formatting.capture_exc_info(options)
                if (buffer := record.buffered_messages) is not None:
                    buffer.append((len(record.log_messages), (level, message, args, options)))
                return
            text = formatting.format_log_message(message, args, self._notify)
            if options:
                text = formatting.apply_options(text, options, self._notify)
            elif len(text) > SAFE_TEXT_LENGTH:
                text = truncate_middle(text)
            if type(messages := record.log_messages) is list:
                messages.append(text)
            else:
                record.get_mutable_messages().append(text)
            if (recorder := record.recorder) is not None:
                if recorder.journal is not None:
                    recorder.journal.message_added(record, text)
                if recorder.subscriptions or PROCESS.subscriptions:
                    recorder.dispatch_message(self, level, text)
            if LOGGER.handlers:
                formatting.forward_to_logger(level, text, options, self._notify)
        except RecursionError:  # The stack is exhausted. Only this message is lost.
            return

    def _notify(self, notification: Notification) -> None:
        """Send `notification` to the recorder, or queue it until the diagnostic is logged."""
        if self._record.recorder is not None:
            self._record.recorder.notify(notification)
        elif all(
            notification.cause != pending.cause for pending in self._record.pending_notifications
        ):
            self._record.pending_notifications += (notification,)


class _Section:
    """The context manager that `log_section` returns when its title is not dropped."""

    __slots__ = ("_depth_increment", "_diagnostic", "_title")

    def __init__(self, diagnostic: Diagnostic, title: UnformattedMessage) -> None:
        self._diagnostic = diagnostic
        self._title = title
        # A buffered title does not increase the depth.
        self._depth_increment = int(title[0] >= diagnostic._record.verbosity)

    def __enter__(self) -> None:
        level, message, args, options = self._title
        heading_options = {
            formatting.MESSAGE_TYPE: formatting.Heading,
            formatting.HEADING_DEPTH: self._diagnostic._record.section_depth + 2,
        }
        self._diagnostic._add_message(level, message, args, {**options, **heading_options})
        self._diagnostic._record.section_depth += self._depth_increment

    def __exit__(self, exception_type: object, exception: object, traceback: object) -> None:
        self._diagnostic._record.section_depth -= self._depth_increment


guard_methods(
    Diagnostic,
    "_threshold",
    debug=DEBUG,
    info=INFO,
    warning=WARNING,
    error=ERROR,
    exception=ERROR,
    critical=CRITICAL,
)


class RuntimeErrorWithDiagnostic(RuntimeError):
    """Raised for a diagnostic at ERROR without a `source_exception`. See `.diagnostic`."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(to_text(diagnostic.message or diagnostic.rule.message_default_template))
        self.diagnostic = diagnostic

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnostic,), vars(self)


def is_active_error(diagnostic: Diagnostic) -> bool:
    return diagnostic._record.is_active_error()


def raise_if_error(diagnostic: Diagnostic) -> None:
    """If `diagnostic` is an unsuppressed error, raise its `source_exception` or a wrapper."""
    if is_active_error(diagnostic):
        if isinstance(diagnostic.source_exception, BaseException):
            raise diagnostic.source_exception
        raise RuntimeErrorWithDiagnostic(diagnostic)


# Internal operations. They are functions, so that they are not part of the public class.


def notify_changed(diagnostic: Diagnostic) -> None:
    """Notify the recorder of `diagnostic` that its rule, level, message or location changed."""
    if (recorder := diagnostic._record.recorder) is not None:
        recorder.diagnostic_changed(diagnostic)


def add_diff(diagnostic: Diagnostic, level: int, diff: str) -> None:
    """Add a log message that is rendered as a unified diff."""
    if diagnostic.isEnabledFor(level):
        diagnostic._add_message(level, diff, (), {formatting.MESSAGE_TYPE: formatting.UnifiedDiff})


def start_buffering(diagnostic: Diagnostic, min_level: int) -> None:
    """Buffer dropped messages from `min_level` up, unformatted, in case the pass fails."""
    if min_level < diagnostic._record.verbosity != DISABLED_LEVEL:
        diagnostic._threshold = min_level
        diagnostic._record.buffered_messages = deque(maxlen=MAX_BUFFERED_MESSAGES)


def flush_buffer(diagnostic: Diagnostic) -> None:
    """Format the buffered messages, and insert each at the index at which it was logged."""
    buffer, messages, verbosity = (
        diagnostic._record.buffered_messages,
        diagnostic.additional_messages,
        diagnostic._record.verbosity,
    )
    if not buffer:
        return
    diagnostic._record.buffered_messages, diagnostic._record.verbosity = None, diagnostic._threshold
    initial_count = len(messages)
    try:
        for index, unformatted in list(buffer):
            added_count = len(messages) - initial_count
            diagnostic._add_message(*unformatted)
            if len(messages) - initial_count > added_count:
                messages.insert(index + added_count, messages.pop())
    finally:
        diagnostic._record.verbosity = verbosity


def discard_buffer(diagnostic: Diagnostic) -> None:
    diagnostic._record.buffered_messages, diagnostic._threshold = None, diagnostic._record.verbosity


def get_threshold(diagnostic: Diagnostic) -> int:
    """Return the lowest level at which `diagnostic` formats or buffers a message."""
    return diagnostic._threshold


def change_rule(diagnostic: Diagnostic, rule: Rule, verbosity: Verbosity) -> None:
    """Set the rule of `diagnostic`, and its verbosity to that of an error under `rule`."""
    diagnostic.rule, diagnostic._record.verbosity = rule, verbosity.get_threshold(rule, Level.ERROR)
    diagnostic._threshold = min(diagnostic._threshold, diagnostic._record.verbosity)


def set_level_and_message(diagnostic: Diagnostic, level: Level, message: str) -> None:
    """Overwrite the level and the message, and clear any suppression, in a single update."""
    diagnostic._record.level, diagnostic._record.suppression = level, None
    diagnostic.message = message


def begin_cause_section(diagnostic: Diagnostic) -> None:
    """Start the section that explains an error, which even the brief views display."""
    from diagnostics.sarif.markdown import CAUSE_TITLE

    with diagnostic.log_section(ERROR, CAUSE_TITLE):
        pass


def log_exception(diagnostic: Diagnostic, level: int, exception: BaseException) -> None:
    """Add the traceback and the stack of `exception` to `diagnostic`, without retaining it."""
    with diagnostic.log_section(level, "Exception log"):
        diagnostic.log(level, LazyString(format_traceback, exception))
    if diagnostic.isEnabledFor(level):
        chain = get_cause_chain(exception)
        diagnostic._record.exception_notes += get_notes(chain)
        if locations := get_chain_locations(chain):
            title = f"Where {type(chain[-1]).__name__} was raised"
            diagnostic.stacks.insert(0, _create_stack(locations, title))


def _create_stack(locations: list[Location], title: str = "Python call stack") -> "Stack":
    from diagnostics.core.attachments import create_stack

    return create_stack(locations, title)


def _unpickle_diagnostic(cls: type[Diagnostic], state: dict[str, Any]) -> Diagnostic:
    diagnostic = _allocate(cls)
    for name, value in state.items():
        object.__setattr__(diagnostic, name, value)
    return diagnostic
