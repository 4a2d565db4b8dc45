"""`Pass`: its timing, hooks, buffered messages, exceptions and observers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from threading import get_ident
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Literal

from diagnostics.core import failures, unhandled
from diagnostics.core.diagnostic import (
    Diagnostic,
    change_rule,
    create_diagnostic,
    discard_buffer,
    flush_buffer,
    get_record,
    is_active_error,
    set_level_and_message,
    start_buffering,
)
from diagnostics.core.locations import (
    FrozenLocation,
    Location,
    find_frozen_location,
    freeze_location,
    get_instruction_location,
    locate_or_use_caller,
)
from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.observers import Subscriptions, dispatch_event, select_subscriptions
from diagnostics.core.options import SILENT, Verbosity, get_configured_level
from diagnostics.core.pass_info import PassInfo
from diagnostics.core.record import Record
from diagnostics.core.recorder import NO_COUNTS, NULL_RECORDER, Counts, Recorder
from diagnostics.core.state import PROCESS, Scope, iter_open_scopes
from diagnostics.core.text import SAFE_TEXT_LENGTH, get_type_and_text, to_text
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import BAD_VALUE, PASS
from diagnostics.rules.rule import Level, Rule

if TYPE_CHECKING:
    from diagnostics.core.hooks import Hook
    from diagnostics.core.ir_diff import IrChange

Status = Literal["ok", "failed", "interrupted"]
ExceptionTypes = type[BaseException] | Iterable[type[BaseException]]

_REQUIRED_STACK_FRAMES = 40
_NONE, _ERROR = Level.NONE, Level.ERROR


class Pass(Scope):
    """A pass. One object is its context manager, its scope and its entry in the timeline."""

    __slots__ = (
        "_group_member_results",
        "_is_stored",
        "_pending_results",
        "_reentered_pass",
        "counts",
        "duration_ns",
        "error_message",
        "expected",
        "failure_hook_factory",
        "hooks",
        "ir",
        "is_skipped",
        "is_terminated",
        "is_with_block",
        "lane",
        "name",
        "origin",
        "overhead_ns",
        "parent",
        "record",
        "results",
        "running_callback",
        "start_ns",
        "status",
        "subscriptions",
    )

    diagnostic: Diagnostic
    record: Record

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        origin: FrozenLocation | None,
        hooks: Sequence[Hook] = (),
        expected: tuple[type[BaseException], ...] = (),
    ) -> None:
        self.recorder = recorder
        self.name = name
        self.origin = origin
        self.is_with_block = False  # Opened by `with`, and not by `diagnose_call`.
        # The user's callback that is running, such as `verify()`.
        self.running_callback: str | None = None
        self.hooks = hooks
        # Creates the hooks that are needed only if the block raises, which is rare.
        self.failure_hook_factory: Callable[[], Sequence[Hook]] | None = None
        self.expected = expected
        self.subscriptions: Subscriptions = ()
        self.is_open = False
        self.duration_ns: int | None = None
        self.status: Status = "interrupted"  # Remains if the pass never finishes.
        self.is_terminated = False  # Its process crashed, so `duration_ns` is a lower bound.
        self.is_skipped = False
        self.overhead_ns = 0  # The time spent in the hooks of its direct children.
        self.counts = NO_COUNTS  # Shared until `get_mutable_counts`. Most passes count nothing.
        self.ir: IrChange | None = None
        # Set while the hooks run: the full error message, and the results that describe the error.
        self.error_message: str | None = None
        self.results: Sequence[Diagnostic] = ()
        # Results for the exceptions of inner passes. They are warnings unless the exception also
        # leaves this pass.
        self._pending_results: dict[Diagnostic, bool] | None = None
        self._reentered_pass: Pass | None = None
        self._group_member_results: Sequence[Diagnostic] = ()  # If it raised a group.

    @classmethod
    def from_location(
        cls, recorder: Recorder, name: str, location: Location | None, hooks: Sequence[Hook] = ()
    ) -> Pass:
        """Create a pass at `location`, for an integration that records a library's call."""
        return cls(recorder, name, None if location is None else freeze_location(location), hooks)

    @property
    def location(self) -> Location | None:
        return self.origin and self.origin.to_location()

    @property
    def path(self) -> str:
        """The names from the outermost pass down to this one, such as `export/lower`."""
        names, pass_ = [self.name], self.parent
        while pass_ is not None:
            names.append(pass_.name)
            pass_ = pass_.parent
        return "/".join(reversed(names))

    def set_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Attach `diagnostic` to a pass that never starts: a skipped or a recovered one."""
        self.diagnostic, self.record = diagnostic, get_record(diagnostic)
        self.record.associated_pass = self

    def get_mutable_counts(self) -> Counts:
        """Return `counts`, after replacing the shared `NO_COUNTS` with a new dict."""
        with PROCESS.lock:
            if self.counts is NO_COUNTS:
                self.counts = {}
        return self.counts

    def track_callback(self, callback: str) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that marks `callback`, such as `verify()`, as running.

        If the process crashes inside it, the log names the callback and not the pass's code.
        """
        return _CallbackMarker(self, callback)

    def describe_position(self) -> str:
        """Return a phrase such as `in pass 'export/fold'`, for the message about a crash."""
        if self.running_callback is None:
            return f"in pass '{self.path}'"
        return f"in {self.running_callback}, while checking pass '{self.path}'"

    def get_info(self) -> PassInfo:
        return PassInfo(self)

    def __enter__(self, outer_scope: Scope | None = None) -> Diagnostic:
        """Start the pass. A caller that has `recorder.get_scope()` passes it as `outer_scope`."""
        if self.duration_ns is not None:  # The context manager is being reused.
            self._reentered_pass = Pass(self.recorder, self.name, self.origin, (), self.expected)
            return self._reentered_pass.__enter__()
        if outer_scope is None:
            outer_scope = self.recorder.get_scope()
        verbosity = outer_scope.verbosity
        if verbosity.log_patterns:
            verbosity = verbosity.derive_for_pass(self.name, PASS)
        diagnostic = create_diagnostic(verbosity, PASS, _NONE, self.name, self.origin)
        self.is_with_block = True
        sampled = self.subscriptions or (
            PROCESS.subscriptions and select_subscriptions(PROCESS.sample_random())
        )
        self.start(outer_scope, verbosity, diagnostic, sampled)
        return diagnostic

    def __exit__(
        self, exception_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        pass_ = self._reentered_pass or self
        if pass_.is_open:
            try:
                pass_.finish(exception)
            except RecursionError:  # An outer pass has enough stack to record it.
                pass_.is_open = False

    def start(
        self,
        outer_scope: Scope,
        verbosity: Verbosity,
        diagnostic: Diagnostic,
        sampled: Subscriptions,
    ) -> None:
        """Start inside `outer_scope`, and notify the context's and the `sampled` observers."""
        recorder = self.recorder
        self.verbosity = verbosity
        self.diagnostic = diagnostic
        self.record = record = diagnostic._record
        self.current_pass = record.associated_pass = self
        self.parent: Pass | None = outer_scope.current_pass
        self.lane = PROCESS.thread.lane
        if verbosity.failure_level is not None:
            start_buffering(diagnostic, verbosity.failure_level)
        if recorder.thread_exceptions:
            unhandled.resolve_thread_exceptions(recorder, is_in_pass=self.parent is not None)
        has_simple_message = record.message is self.name and len(self.name) <= SAFE_TEXT_LENGTH
        if has_simple_message and not record.pending_notifications:
            record.recorder = recorder  # An inlined `attach_diagnostic`.
        else:
            recorder.attach_diagnostic(diagnostic)
        self.start_ns = perf_counter_ns()
        self._is_stored = True
        try:
            self._is_stored = recorder.store_pass(self)
            self.open()
            if sampled or recorder.subscriptions:
                self.subscriptions = recorder.subscriptions + sampled
                dispatch_event(self.subscriptions, "pass_started", (diagnostic,), recorder.notify)
            if self.hooks:
                self._call_hooks("before_pass")
                self.start_ns = self._record_hook_time(self.start_ns)
        except BaseException as interruption:  # `__exit__` will not be called.
            self.is_open = False
            self.finish(interruption)
            raise

    def finish(self, exception: BaseException | None, fails_at_error: bool = False) -> bool:
        """End the pass with `exception`, if any. Return False if the pass is not logged.

        With `fails_at_error`, the status is `failed` if the diagnostic is at ERROR.
        """
        diagnostic, recorder = self.diagnostic, self.recorder
        duration_ns = perf_counter_ns() - self.start_ns
        if (
            exception is None
            and self.record.level is _NONE
            and not (self.hooks or self._pending_results or self.subscriptions)
            and self.record.buffered_messages is None
            and not (recorder.options.rule_levels or recorder.thread_exceptions)
            and self.lane[0] == recorder.process_id
        ):  # The fast path: none of the general handling below applies.
            self.status, self.duration_ns = "ok", duration_ns
            if (outer := self.outer) is not None and outer.is_open:
                self.is_open = False  # It is unlinked when the next scope opens or closes.
            else:
                self.close()
            is_stored = recorder.store_diagnostic(diagnostic, self.record, self._is_stored)
            if recorder.journal is not None and self._is_stored:
                recorder.journal.pass_ended(self, is_stored)
            return True
        if self._is_inherited():
            self.close()
            return False
        if isinstance(exception, MemoryError):
            PROCESS.memory_reserve = None
        is_logged = True
        try:
            if recorder.thread_exceptions:
                unhandled.resolve_thread_exceptions(recorder, is_in_pass=True)
                if self.parent is None and get_ident() == recorder.thread_id:
                    unhandled.release_thread_exceptions(recorder)
            is_logged = self._resolve_outcome(exception, fails_at_error)
        except RecursionError:  # An outer pass has enough stack to record the exception.
            pass
        # Such as MemoryError, which must not replace the host's exception.
        except Exception as error:
            ExceptionGuard(recorder.notify, BAD_VALUE, "Ending a pass").report_error(error)
        finally:
            self.is_open, self.duration_ns = False, duration_ns
            if self.hooks:
                self._record_hook_time(self.start_ns + duration_ns)
            self.hooks, self.error_message, self.results = (), None, ()
            self.close()
            discard_buffer(diagnostic)
            self._log_end(is_logged, duration_ns)
        return is_logged

    def skip(self) -> None:
        """Add the pass to the timeline as skipped, without running it."""
        recorder = self.recorder
        self.set_diagnostic(create_diagnostic(SILENT, PASS, _NONE, self.name, self.origin))
        self.parent, self.lane = recorder.get_scope().current_pass, PROCESS.thread.lane
        self.start_ns, self.duration_ns = perf_counter_ns(), 0
        self.status, self.is_skipped = "ok", True
        if recorder.store_pass(self) and recorder.journal is not None:
            recorder.journal.pass_ended(self, is_logged=False)

    def iter_outer_passes(self) -> Iterator[Pass]:
        """Yield the open passes that enclose this one in this thread or task, innermost first."""
        for scope in iter_open_scopes(self.recorder):
            if isinstance(scope, Pass) and scope is not self and not scope._is_inherited():
                yield scope

    def mark_failed(self, rule: Rule, message: str, error_message: str) -> bool:
        """Make the pass an error under `rule`, from a hook. Return False if `rule` is disabled."""
        if not self._apply_failure_rule(rule):
            return False
        self.status, self.error_message, self.results = "failed", error_message, [self.diagnostic]
        set_level_and_message(self.diagnostic, _ERROR, message)
        flush_buffer(self.diagnostic)
        return True

    def expect_exception(self, exception: BaseException, is_failure: bool) -> None:
        """Make `exception` neither create nor escalate a result when it ends this pass.

        With `is_failure`, the status is still `failed`.
        """
        self.expected = (type(exception),)
        if is_failure:
            self.status = "failed"

    def add_result(
        self, rule: Rule, message: str, location: object = None, level: Level | None = None
    ) -> Diagnostic:
        """Add and return a result inside this pass, even if it has ended. An error fails it."""
        recorder = self.recorder
        origin = find_frozen_location(location, recorder.notify) or self.origin
        result = create_diagnostic(self.verbosity, rule, level, message, origin)
        if recorder.resolve_level(result):
            recorder.add_diagnostic(result, self)
            if result.level is _ERROR:
                self.status = "failed"
        return result

    def _call_hooks(self, event: str, *arguments: object) -> None:
        """Call the method `event` of each hook. An error goes only to the hook that raised it."""
        for hook in self.hooks:
            try:
                getattr(hook, event)(self, *arguments)
            except RecursionError:  # The stack is exhausted.
                continue
            except Exception as error:
                reraise_interruption(error)
                hook.handle_hook_error(self, error)

    def _record_hook_time(self, since_ns: int) -> int:
        """Add the time since `since_ns` to the parent's overhead, and return the current time."""
        now_ns = perf_counter_ns()
        if self.parent is not None:
            self.parent.overhead_ns += now_ns - since_ns
        return now_ns

    def _resolve_outcome(self, exception: BaseException | None, fails_at_error: bool) -> bool:
        """Set the status and run the hooks. Return whether the pass is logged."""
        if exception is None or self._is_expected(exception):
            if self.status != "failed":
                self.status = "ok"
            self._call_hooks("after_pass" if exception is None else "after_pass_left_early")
        elif isinstance(exception, Exception):
            self.status = "failed"
            return self._resolve_exception(exception)
        elif isinstance(exception, SystemExit):
            unhandled.record_worker_exit(self.recorder, exception)
        is_logged = self.recorder.resolve_level(self.diagnostic)
        if is_active_error(self.diagnostic):
            flush_buffer(self.diagnostic)
            if fails_at_error:
                self.status = "failed"
        return is_logged

    def _is_expected(self, exception: BaseException) -> bool:
        """Return whether this pass or an ancestor lists the type of `exception` as `expected`."""
        pass_: Pass | None = self
        while pass_ is not None and not issubclass(type(exception), pass_.expected):
            pass_ = pass_.parent
        return pass_ is not None

    def _resolve_exception(self, exception: Exception) -> bool:
        """Record `exception`, unless an inner pass has. Return whether the pass is logged."""
        diagnostic, recorder = self.diagnostic, self.recorder
        if isinstance(exception, RecursionError):
            _require_frames(_REQUIRED_STACK_FRAMES)
        flush_buffer(diagnostic)
        existing = recorder.failures.find_and_update_results(exception, self.start_ns, recorder)
        results = [result for result in existing if result is not diagnostic]
        is_innermost = not results and self._apply_failure_rule(
            failures.get_rule_for_exception(exception, recorder.options)
        )
        if is_innermost:
            results = self._describe_exception(exception)
        else:
            self.record.raised = get_type_and_text(exception)
        self._propagate_results(exception, results)
        if self.failure_hook_factory is not None:
            self.hooks = self.failure_hook_factory()
        if self.hooks:
            self.error_message, self.results = to_text(exception), results
            self._call_hooks("after_pass_failed", exception)
        return is_innermost or recorder.resolve_level(diagnostic)

    def _describe_exception(self, exception: Exception) -> list[Diagnostic]:
        """Make the pass's diagnostic describe `exception`. Return it and other members' results."""
        diagnostic, recorder = self.diagnostic, self.recorder
        detail = f"in pass '{self.name}'"
        if diagnostic.message not in (self.name, None):
            detail += f": {diagnostic.message}"
        failures.describe_exception(diagnostic, exception, recorder, detail)
        # Options may lower a handled exception's level, but never raise it.
        max_level = get_configured_level(recorder.options, diagnostic.rule, _ERROR) or _NONE
        diagnostic.level = min(max(diagnostic.level, Level.WARNING), max_level)
        member_results = failures.create_group_member_results(exception, recorder, Level.WARNING)
        self._group_member_results = member_results
        recorder.failures.register_results(exception, [diagnostic, *member_results])
        return [diagnostic, *member_results]

    def _propagate_results(self, exception: Exception, results: list[Diagnostic]) -> None:
        """Hand `results` to the enclosing pass, or make them errors if there is none."""
        if (outer := next(self.iter_outer_passes(), None)) is None:
            unhandled.escalate_or_defer(self.recorder, exception, results)
            return
        for result in results:
            if result is self.diagnostic or (self._pending_results or {}).pop(result, False):
                outer._pending_results = outer._pending_results or {}
                outer._pending_results[result] = True

    def _apply_failure_rule(self, rule: Rule) -> bool:
        """Report this failing pass under `rule`. Return False if the rule is disabled.

        A decorated call retains its rule, unless `rule` comes from `exception_rules`.
        """
        options = self.recorder.options
        if self.record.rule is not PASS and rule not in options.exception_rules.values():
            rule = self.record.rule  # If a -W flag had disabled it, it accepts messages again.
        if get_configured_level(options, rule, _ERROR) is None:
            return False
        change_rule(self.diagnostic, rule, self.verbosity)
        return True

    def _log_end(self, is_logged: bool, duration_ns: int) -> None:
        """Store the finished pass, and notify the journal and the observers."""
        diagnostic, recorder = self.diagnostic, self.recorder
        for handled in list(self._pending_results or ()):
            recorder.dispatch_logged(handled)
        is_stored = is_logged and recorder.store_diagnostic(
            diagnostic, self.record, is_journaled=self._is_stored
        )
        if recorder.journal is not None and self._is_stored:
            recorder.journal.pass_ended(self, is_stored)
        for member in self._group_member_results:
            recorder.add_diagnostic(member, self)
        if self.subscriptions:
            outer = next(self.iter_outer_passes(), None)
            if is_logged and not (outer and diagnostic in (outer._pending_results or ())):
                recorder.dispatch_logged(diagnostic)
            dispatch_event(
                self.subscriptions, "pass_ended", (diagnostic, duration_ns), recorder.notify
            )

    def _is_inherited(self) -> bool:
        """Return whether the pass was open at a fork. Only the parent process ends such a pass."""
        return self.lane[0] != self.recorder.process_id and self.recorder is not NULL_RECORDER


class _CallbackMarker:
    """Sets `running_callback` of a pass during a `with` block, and journals each change."""

    def __init__(self, pass_: Pass, name: str) -> None:
        self._pass, self._name = pass_, name

    def __enter__(self) -> None:
        self._set_running_callback(self._name)

    def __exit__(self, *exception: object) -> None:
        self._set_running_callback(None)

    def _set_running_callback(self, name: str | None) -> None:
        self._pass.running_callback = name
        if (journal := self._pass.recorder.journal) is not None:
            journal.diagnostic_changed(self._pass.record)


def create_pass(
    recorder: Recorder, name: object, caller: FrameType, location: object, expected: object
) -> Pass:
    """Create a pass from the arguments of `record_pass`. An invalid one adds a notification."""
    if location is None:
        origin = get_instruction_location(caller.f_code, caller.f_lasti)
    else:
        origin = locate_or_use_caller(location, caller, recorder.notify)
    pass_ = Pass(recorder, name if type(name) is str else to_text(name), origin)
    if expected:
        with ExceptionGuard(recorder.notify, BAD_VALUE, "record_pass"):
            pass_.expected = parse_exception_types(expected)
    return pass_


def parse_exception_types(expected: object) -> tuple[type[BaseException], ...]:
    """Return `expected`, a class or an iterable of them, as a tuple. Raises `TypeError`."""
    types = tuple(expected) if isinstance(expected, Iterable) else (expected,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in types):
        raise TypeError(f"expected= must contain only exception classes, not {expected!r}")
    return types


def _require_frames(count: int) -> None:
    """Raise `RecursionError` now, and not partway through, unless `count` more frames fit."""
    if count:
        _require_frames(count - 1)
