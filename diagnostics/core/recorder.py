"""`Recorder`: the state of one run. It stores each event, and sends it to journal and observers.

A context fills a recorder while it runs, and recovery fills one from a journal.
"""

import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, override

from diagnostics.core import environment, failures
from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record, is_active_error
from diagnostics.core.formatting import fill_template, format_main_message
from diagnostics.core.locations import (
    get_instruction_location,
    locate_or_use_caller,
)
from diagnostics.core.notifications import ExceptionGuard, Notification
from diagnostics.core.observers import Subscriptions, dispatch_event
from diagnostics.core.options import (
    Verbosity,
    create_default_options,
    get_configured_level,
    is_exempt,
)
from diagnostics.core.record import Record
from diagnostics.core.state import (
    PROCESS,
    Scope,
    get_current_scope,
    get_host_name,
    get_scope_chain,
    is_recording_suspended,
)
from diagnostics.core.text import SAFE_TEXT_LENGTH
from diagnostics.rules.builtin import (
    BAD_VALUE,
    CALLBACK_FAILED,
    FORMATTING_FAILED,
    LIMIT_REACHED,
)
from diagnostics.rules.rule import Level, Rule

if TYPE_CHECKING:
    from diagnostics.core.ir_diff import IrSnapshot
    from diagnostics.core.passes import Pass
    from diagnostics.core.sinks import RunJournal, RunOutput
    from diagnostics.core.unhandled import ThreadException

MAX_STORED = 1_000_000
MAX_NOTIFICATIONS = 1000
MAX_OVERFLOW_PER_LEVEL = 1000

# By thread id and name. No two threads write the same key, so no lock is needed.
Counts = dict[tuple[int, str], int]
NO_COUNTS: Counts = {}  # Shared, and never modified.

_LIMITED_NOTIFICATION_RULES = (BAD_VALUE, CALLBACK_FAILED, FORMATTING_FAILED)
# Looking up an enum member is as slow as a call.
_WARNING, _ERROR = Level.WARNING, Level.ERROR


class Failure(NamedTuple):
    """A crash or an exception that ended a process, and its time."""

    record: Record
    clock_ns: int
    is_sigterm: bool = False
    """Whether SIGTERM caused it. A launcher sends that to the peers of a failed process."""
    parent_process_id: int | None = None
    """The process that started this worker, and that may have sent the signal."""


class RunState:
    """State that another module stores for one run. See `Recorder.get_state`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def finish_run(self) -> None:
        """Called when the run ends, before its log is saved."""


class Recorder:
    """The internal state of a `DiagnosticContext`."""

    # CPython stores at most 30 attributes inline, and reads those of a `__dict__` more slowly.
    __slots__ = (
        "__weakref__",
        "_errors",
        "_host",
        "_overflow",
        "_shared_diagnostics",
        "_states",
        "abandoned_reproducers",
        "counts",
        "deferred_checks",
        "diagnostics",
        "dropped_counts",
        "end_ns",
        "failures",
        "find_context",
        "first_failure",
        "information_uri",
        "is_successful",
        "is_verified",
        "journal",
        "name",
        "notifications",
        "options",
        "output",
        "passes",
        "process_id",
        "propagates",
        "rank",
        "reproducers",
        "seen_uncaught_id",
        "snapshots",
        "source_root",
        "start_ns",
        "start_unix_ns",
        "subscriptions",
        "temporary_directory",
        "temporary_output",
        "thread_exceptions",
        "thread_id",
        "unique_diagnostics",
        "verbosity",
        "version",
        "was_stopped",
    )

    def __init__(
        self, name: str, version: str, information_uri: str | None = None, source_root: str = ""
    ) -> None:
        self.name = name
        self.version = version
        self.information_uri = information_uri
        self.source_root = source_root
        self._host: str | None = None
        self.rank = environment.get_rank()
        # The start on two clocks: the monotonic one times passes, and the wall clock aligns ranks.
        self.start_ns = perf_counter_ns()
        self.start_unix_ns = time.time_ns()
        self.end_ns: int | None = None
        self.options = create_default_options()
        # The verbosity of the latest `with context`, for threads that have not entered it.
        self.verbosity: Verbosity | None = None
        self.find_context: Callable[[], RecorderOwner | None] = lambda: None
        self.subscriptions: Subscriptions = ()
        self.propagates = False
        self.output: RunOutput | None = None
        # Receives the journals of worker processes while there is no `output`.
        self.temporary_output: RunOutput | None = None
        self.journal: RunJournal | None = None
        self.temporary_directory: str | None = None  # For reproducers, while there is no output.
        self.clear_events()

    @property
    def host(self) -> str:
        """The machine's name. It takes a system call, which a run that is not saved avoids."""
        if self._host is None:
            self._host = get_host_name()
        return self._host

    @host.setter
    def host(self, host: str) -> None:
        self._host = host

    def clear_events(self) -> None:
        """Reset everything that the run has recorded."""
        self.process_id = os.getpid()
        self.is_successful = True
        self.was_stopped = False  # By its parent or its launcher.
        self.first_failure: Failure | None = None
        self.is_verified = False  # Whether any verifier has returned a result.
        self.thread_id = get_ident()  # The thread that opened the context.
        self.seen_uncaught_id = 0  # The id of an uncaught exception that needs no new result.
        self.thread_exceptions: dict[int, ThreadException] = {}  # By the id of the exception.
        self.diagnostics: list[Any] = []  # Of the context's `DiagnosticT`.
        self.passes: list[Pass] = []
        self.snapshots: dict[str, IrSnapshot] = {}
        self.counts: Counts = {}
        self.dropped_counts: Counts = {}
        # The unsuppressed notes and warnings that are stored beyond `MAX_STORED`, so that
        # `--fail-on` still sees them.
        self._overflow: dict[Level, set[Record]] = {Level.NOTE: set(), _WARNING: set()}
        self.notifications: dict[tuple[str, str], Notification] = {}
        self.failures = failures.ExceptionRegistry()
        self._states: dict[type[RunState], Any] = {}
        # Diagnostics that are reported once per key.
        self.unique_diagnostics: dict[object, Diagnostic] = {}
        self.reproducers: set[str] = set()
        self.abandoned_reproducers: set[str] = set()  # Of passes that were open at a crash.
        # Postponed work, by key. Each callback is called before the log is read.
        self.deferred_checks: dict[object, Callable[[], None]] = {}
        self._errors: set[Diagnostic] = set()
        # First logged to another recorder, which receives their changes.
        self._shared_diagnostics: set[Diagnostic] = set()

    def run_deferred_checks(self) -> None:
        for key in list(self.deferred_checks):
            with ExceptionGuard(self.notify, CALLBACK_FAILED, "Checking the outputs"):
                if (check := self.deferred_checks.pop(key, None)) is not None:
                    check()

    def get_state[State: RunState](self, state_type: type[State]) -> State:
        """Return this run's instance of `state_type`, which is created on first use."""
        state: State | None = self._states.get(state_type)
        return state or self._states.setdefault(state_type, state_type(self))

    def finish_states(self) -> None:
        for state in list(self._states.values()):
            state.finish_run()

    def remove_result(self, result: Diagnostic) -> None:
        """Remove `result`, which this library added and which has proved to be wrong."""
        result.level = Level.NONE
        self.diagnostics[:] = [
            diagnostic for diagnostic in self.diagnostics if diagnostic is not result
        ]

    def is_worker_process(self) -> bool:
        """Return whether a parent process saves this run. A worker may end without any cleanup."""
        return self.output is not None and self.output.is_child

    def owns_diagnostic(self, diagnostic: Diagnostic) -> bool:
        """Return whether `diagnostic` was first logged to this recorder."""
        return get_record(diagnostic).recorder is self

    def reset_after_fork(self, is_open: bool) -> None:
        """Discard the parent's events in a forked child, and start the child's journal."""
        self.clear_events()
        if self.output is None and is_open:
            self.output = self.temporary_output
        self.temporary_output = None
        if self.output is None:
            return
        # A process that this library forks is not a worker of the program.
        if is_recording_suspended():
            self.output.detach_in_child()
        else:
            self.output.reset_after_fork(is_open)

    def merge_worker_journals(self) -> None:
        """Merge what the run's worker processes have recorded so far."""
        for output in self.output, self.temporary_output:
            if output is not None:
                output.merge_worker_journals()

    def get_scope(self) -> Scope:
        """Return this recorder's innermost open scope in this thread or task, or an empty one."""
        scope = get_scope_chain()
        while scope is not None:
            if scope.recorder is self and scope.is_open:
                return scope
            scope = scope.outer
        return Scope(self, self.verbosity or Verbosity(self.options))

    def report(
        self,
        rule: Rule,
        args: Sequence[object],
        fields: Mapping[str, object],
        level: Level | None,
        location: object,
        caller: FrameType,
    ) -> Diagnostic:
        """Create, log and return a diagnostic. This is `log`, specialized for speed."""
        scope, options = self.get_scope(), self.options
        diagnostic = create_diagnostic(scope.verbosity, rule, level)
        if (options.rule_levels or options.warnings_as_errors) and not self.resolve_level(
            diagnostic
        ):
            return diagnostic
        record, notify = diagnostic._record, self.notify
        record.message = message = fill_template(rule, args, fields, notify)
        if location is None:
            record.origin = get_instruction_location(caller.f_code, caller.f_lasti)
        else:
            record.origin = locate_or_use_caller(location, caller, notify)
        record.recorder = self  # The message is a `str`, so `attach_diagnostic` is not needed.
        current_pass, lane, clock_ns = scope.current_pass, PROCESS.thread.lane, perf_counter_ns()
        record.event_origin = current_pass, lane, clock_ns
        # At DEBUG, the record has a call stack.
        if (journal := self.journal) is None or record.stacks:
            self.store_diagnostic(diagnostic, record)
        elif self.store_diagnostic(diagnostic, record, True):
            journal.diagnostic_reported(record, message, current_pass, lane, clock_ns)
        if self.subscriptions or PROCESS.subscriptions:
            self.dispatch_logged(diagnostic)
        return diagnostic

    def log(self, diagnostic: Diagnostic, caller: FrameType) -> bool:
        """Log a diagnostic that the user created. Return False if its rule is disabled."""
        record = get_record(diagnostic).ensure_initialized()
        if record.recorder is self or diagnostic in self._shared_diagnostics:
            return True
        if not self.resolve_level(diagnostic):
            return False
        if record.recorder is None:
            record.locations = diagnostic.locations
            if record.origin is None:
                record.origin = get_instruction_location(caller.f_code, caller.f_lasti)
            self.add_diagnostic(diagnostic, self.get_scope().current_pass)
        else:  # The other context still owns it.
            self._shared_diagnostics.add(diagnostic)
            self.store_diagnostic(diagnostic, record)
            self.dispatch_logged(diagnostic)
        if diagnostic.source_exception is not None:
            self.exception_logged(diagnostic)
        return True

    def resolve_level(self, diagnostic: Diagnostic) -> bool:
        """Apply the options to the level of `diagnostic`. Return False if its rule is disabled."""
        record = get_record(diagnostic)
        options, level = self.options, record.level
        if options.rule_levels:
            if (configured := get_configured_level(options, record.rule, level)) is None:
                self._errors.discard(diagnostic)
                return False
            level = configured
        if level is _WARNING and options.warnings_as_errors and not is_exempt(options, record.rule):
            level = _ERROR
        if level is not record.level:
            diagnostic.level = level
        return True

    def add_diagnostic(self, diagnostic: Diagnostic, current_pass: Pass | None) -> None:
        """Log `diagnostic`, whose level is resolved and which no recorder owns yet."""
        record = get_record(diagnostic)
        record.event_origin = current_pass, PROCESS.thread.lane, perf_counter_ns()
        self.attach_diagnostic(diagnostic)
        self.store_diagnostic(diagnostic, record)
        self.dispatch_logged(diagnostic)

    def attach_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Make this the recorder that receives the later changes of `diagnostic`."""
        record = get_record(diagnostic)
        record.recorder = self
        message = record.message
        if type(message) is not str or len(message) > SAFE_TEXT_LENGTH:
            self._format_message(diagnostic)
        if record.pending_notifications:
            for notification in record.pending_notifications:
                self.notify(notification)

    def store_diagnostic(
        self, diagnostic: Diagnostic, record: Record, is_journaled: bool = False
    ) -> bool:
        """Append `diagnostic` to `diagnostics`. Return False if the limit drops it."""
        if record.level is _ERROR:
            self.update_error_count(diagnostic)
        elif len(self.diagnostics) >= MAX_STORED and not self._admit_overflow(record):
            record.is_dropped = True
            self._count_dropped("diagnostics", 1)
            return False
        self.diagnostics.append(diagnostic)
        if self.journal is not None and not is_journaled:
            self.journal.diagnostic_logged(record)
        return True

    def _admit_overflow(self, record: Record) -> bool:
        """Return whether `record` is stored past the limit, and if so count it for its level."""
        stored = self._overflow.get(record.level)
        if stored is None or record.suppression is not None:
            return False
        if len(stored) < MAX_OVERFLOW_PER_LEVEL:
            stored.add(record)
        return record in stored

    def store_recovered(self, diagnostic: Diagnostic) -> None:
        """Append a `diagnostic` that was read from a journal, without journaling it again."""
        self.diagnostics.append(diagnostic)
        self.update_error_count(diagnostic)

    def update_error_count(self, diagnostic: Diagnostic) -> None:
        """Include `diagnostic` in the error count if it is an active error, or else exclude it."""
        if is_active_error(diagnostic) and diagnostic not in self._shared_diagnostics:
            self._errors.add(diagnostic)
        else:
            self._errors.discard(diagnostic)

    def count_errors(self) -> int:
        self.run_deferred_checks()
        return len(self._errors) + sum(map(is_active_error, list(self._shared_diagnostics)))

    def store_pass(self, pass_: Pass) -> bool:
        """Append the starting `pass_` to the timeline. Return False if the limit drops it."""
        if len(self.passes) >= MAX_STORED:
            self._count_dropped("passes", 1)
            return False
        self.passes.append(pass_)
        if self.journal is not None:
            self.journal.pass_started(pass_)
        return True

    def dispatch_logged(self, diagnostic: Diagnostic) -> None:
        """Call `diagnostic_logged` on the observers of `diagnostic`."""
        if self.subscriptions or PROCESS.subscriptions:
            record = get_record(diagnostic)
            state = record.get_observed_state()
            dispatch_event(
                self._get_subscriptions(diagnostic), "diagnostic_logged", (diagnostic,), self.notify
            )
            # An observer may have changed it. The others must receive the original event before
            # that update.
            record.dispatched_state = state
            self._dispatch_update(diagnostic, record)

    def _dispatch_update(self, diagnostic: Diagnostic, record: Record) -> None:
        if (state := record.get_observed_state()) != record.dispatched_state:
            record.dispatched_state = state
            dispatch_event(
                self._get_subscriptions(diagnostic),
                "diagnostic_updated",
                (diagnostic,),
                self.notify,
            )

    def add_stat(self, current_pass: Pass | None, name: str, value: int) -> None:
        """Add `value` to the counter `name` of the run and of `current_pass`."""
        key = get_ident(), name
        self.counts[key] = self.counts.get(key, 0) + value
        if current_pass is not None:
            counts = current_pass.counts or current_pass.get_mutable_counts()
            counts[key] = counts.get(key, 0) + value
        # A pool's worker has no exit hook at which to write its totals.
        if self.journal is not None and self.journal.is_child:
            self.journal.stat_added(current_pass, name, value)

    def notify(self, notification: Notification) -> None:
        """Store and journal `notification`, unless its rule and cause are already stored."""
        if self.add_notification(notification) and self.journal is not None:
            self.journal.notification_added(notification)

    def add_notification(self, notification: Notification) -> bool:
        """Store `notification` without journaling it. Return whether it was stored."""
        if (
            len(self.notifications) >= MAX_NOTIFICATIONS
            and notification.rule in _LIMITED_NOTIFICATION_RULES
        ):
            return False
        key = notification.rule.id, notification.cause
        return self.notifications.setdefault(key, notification) is notification

    def mark_failed(self) -> None:
        """Mark the run as unsuccessful."""
        was_successful, self.is_successful = self.is_successful, False
        if was_successful and self.journal is not None:
            self.journal.run_failed()

    def record_failure(self, failure: Failure) -> None:
        """Mark `failure` as fatal, and store it as `first_failure` if it is the earliest so far."""
        failure.record.is_fatal = True
        if self.first_failure is None or failure.clock_ns < self.first_failure.clock_ns:
            self.first_failure = failure
            if self.journal is not None:
                self.journal.failure_recorded(failure)

    def replace_failure(self, old: Record, new: Record) -> None:
        """Replace `old` with `new`, a worker's record of the same exception with its exact time."""
        if self.first_failure is not None and self.first_failure.record is old:
            self.first_failure = self.first_failure._replace(record=new)
        if old.is_fatal and (pass_ := new.associated_pass) is not None:
            self.record_failure(Failure(new, pass_.start_ns + (pass_.duration_ns or 0)))

    def record_verification(self) -> None:
        """Record that a verifier has returned a result."""
        was_verified, self.is_verified = self.is_verified, True
        if not was_verified and self.journal is not None:
            self.journal.verifier_ran()

    # Callbacks from a diagnostic to its recorder.

    def dispatch_message(self, diagnostic: Diagnostic, level: int, message: str) -> None:
        """Call `line_logged` on the observers of `diagnostic`."""
        dispatch_event(
            self._get_subscriptions(diagnostic),
            "line_logged",
            (diagnostic, level, message),
            self.notify,
        )

    def diagnostic_changed(self, diagnostic: Diagnostic) -> None:
        record = get_record(diagnostic)
        self._format_message(diagnostic)
        self.update_error_count(diagnostic)
        for level, stored in self._overflow.items():
            if level is not record.level or record.suppression is not None:
                stored.discard(record)
        if record.is_dropped and (record.level is _ERROR or self._admit_overflow(record)):
            record.is_dropped = False
            self._count_dropped("diagnostics", -1)
            self.store_diagnostic(diagnostic, record)
        elif self.journal is not None:
            self.journal.diagnostic_changed(record)
        if record.dispatched_state is not None:
            self._dispatch_update(diagnostic, record)

    def attachments_changed(self, record: Record) -> None:
        if self.journal is not None:
            self.journal.attachments_changed(record)

    def exception_logged(self, diagnostic: Diagnostic) -> None:
        self.failures.register_user_diagnostic(diagnostic)

    def _format_message(self, diagnostic: Diagnostic) -> None:
        record = get_record(diagnostic)
        if record.message is not None:
            record.message = format_main_message(record.message, self.notify)

    def _get_subscriptions(self, diagnostic: Diagnostic) -> Subscriptions:
        """Return the subscriptions for `diagnostic`. For a pass, they were sampled at its start."""
        record = get_record(diagnostic)
        if record.associated_pass is not None and record.recorder is self:
            return record.associated_pass.subscriptions
        return self.subscriptions + PROCESS.subscriptions

    def _count_dropped(self, category: str, delta: int) -> None:
        key = get_ident(), category
        if key not in self.dropped_counts:
            text = LIMIT_REACHED.format_message(limit=f"{MAX_STORED:,}", category=category)
            self.notify(Notification(LIMIT_REACHED, category, text))
        self.dropped_counts[key] = self.dropped_counts.get(key, 0) + delta


def sum_counts(counts: Counts) -> dict[str, int]:
    """Return each counter's sum over all threads, clamped to 64 bits for JSON readers."""
    sums: dict[str, int] = {}
    for (_, name), value in counts.copy().items():
        sums[name] = sums.get(name, 0) + value
    return {name: max(-(2**63), min(value, 2**63 - 1)) for name, value in sums.items()}


class RecorderOwner:
    """The base class of `DiagnosticContext`, by which `core` recognizes a context."""

    _recorder: Recorder


get_recorder: Callable[[RecorderOwner], Recorder] = operator.attrgetter("_recorder")


class _NullRecorder(Recorder):
    """Dispatches to the process's observers when no context is open, and stores nothing."""

    @override
    def store_diagnostic(
        self, diagnostic: Diagnostic, record: Record, is_journaled: bool = False
    ) -> bool:
        return False

    @override
    def store_pass(self, pass_: Pass) -> bool:
        return False

    @override
    def add_stat(self, current_pass: Pass | None, name: str, value: int) -> None:
        pass

    @override
    def update_error_count(self, diagnostic: Diagnostic) -> None:
        pass

    @override
    def exception_logged(self, diagnostic: Diagnostic) -> None:
        pass

    @override
    def notify(self, notification: Notification) -> None:
        pass


NULL_RECORDER = _NullRecorder("", "")


def get_current_recorder() -> Recorder | None:
    """Return the recorder of the current context, or None."""
    scope = get_current_scope()
    return None if scope is None or scope.recorder is NULL_RECORDER else scope.recorder
