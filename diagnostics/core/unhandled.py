"""Exceptions that leave a thread's outermost pass, or the context."""

import sys
from threading import get_ident
from time import perf_counter_ns
from types import FrameType

from diagnostics.code_flags import CO_COROUTINE
from diagnostics.core import failures
from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record
from diagnostics.core.exceptions import get_uncaught_exception, is_clean_exit
from diagnostics.core.frames import select_user_location
from diagnostics.core.locations import get_traceback_locations
from diagnostics.core.notifications import ExceptionGuard, Notification
from diagnostics.core.options import get_configured_level
from diagnostics.core.recorder import NULL_RECORDER, Failure, Recorder
from diagnostics.core.state import PROCESS
from diagnostics.core.text import summarize_exception
from diagnostics.rules.builtin import BAD_VALUE, RUN_STOPPED, WORKER_EXITED
from diagnostics.rules.rule import Level

_MAX_THREAD_EXCEPTIONS = 1000
_MAX_RETAINED_BETWEEN_PASSES = 16  # Each keeps its frames alive, with all their variables.


def context_opened(recorder: Recorder) -> None:
    """Record the opening thread, and ignore an uncaught exception that predates the context."""
    recorder.thread_id, recorder.seen_uncaught_id = get_ident(), id(get_uncaught_exception())


def context_closed(recorder: Recorder) -> None:
    """Record an uncaught exception, and finalize the pending exceptions of worker threads."""
    record_uncaught(recorder)
    if recorder.thread_exceptions:
        resolve_thread_exceptions(recorder, is_in_pass=False)
        release_thread_exceptions(recorder, retained_count=0)


def record_escaped(recorder: Recorder, exception: BaseException, since_ns: int = 0) -> None:
    """Record that `exception` has left the context, and mark the run as failed."""
    if isinstance(exception, MemoryError):
        PROCESS.memory_reserve = None
    if is_clean_exit(exception):
        return
    if get_ident() == recorder.thread_id or not isinstance(exception, Exception):
        # First, in case describing the exception exhausts the stack or memory.
        recorder.mark_failed()
    with ExceptionGuard(recorder.notify, BAD_VALUE, "Recording an exception"):
        if isinstance(exception, Exception):
            record_unhandled(recorder, exception, since_ns)
        else:
            location = select_user_location(
                get_traceback_locations(exception), recorder.source_root
            )
            text = f"The run was stopped by {summarize_exception(exception)}"
            text += f" in {location.function}, line {location.line}." if location else "."
            recorder.notify(Notification(RUN_STOPPED, text, text, location))
    if (pending := recorder.thread_exceptions.get(id(exception))) is not None:
        pending.has_left_context = True
    else:
        recorder.mark_failed()


def record_uncaught(recorder: Recorder) -> None:
    """Record the exception that terminated the program, if the context is open at exit."""
    exception = get_uncaught_exception()
    if exception is not None and id(exception) != recorder.seen_uncaught_id:
        context_opened(recorder)
        record_escaped(recorder, exception)


def record_unhandled(
    recorder: Recorder, exception: Exception, since_ns: int = 0, detail: str = ""
) -> None:
    """Ensure that exactly one error describes `exception`."""
    resolve_thread_exceptions(recorder, is_in_pass=False)
    if results := recorder.failures.find_and_update_results(exception, since_ns, recorder):
        _escalate_to_errors(recorder, exception, results)
    else:
        rule = failures.get_rule_for_exception(exception, recorder.options)
        result = create_diagnostic(recorder.get_scope().verbosity, rule, Level.ERROR)
        if not recorder.resolve_level(result):
            return
        failures.describe_exception(result, exception, recorder, detail)
        recorder.add_diagnostic(result, None)
        member_results = failures.create_group_member_results(exception, recorder, Level.ERROR)
        for member_result in member_results:
            recorder.add_diagnostic(member_result, None)
        results = [result, *member_results]
        recorder.failures.register_results(exception, results)
        _track_thread_exception(
            recorder,
            exception,
            {diagnostic: min(diagnostic.level, Level.WARNING) for diagnostic in results},
        )
    if id(exception) not in recorder.thread_exceptions:
        record = get_record(results[0])
        pass_ = record.associated_pass
        clock_ns = (
            pass_.start_ns + pass_.duration_ns if pass_ and pass_.duration_ns else perf_counter_ns()
        )
        recorder.record_failure(Failure(record, clock_ns))


def escalate_or_defer(recorder: Recorder, exception: Exception, results: list[Diagnostic]) -> None:
    """Make errors of `results`, whose `exception` has left the thread's outermost pass.

    In a process pool's worker they remain warnings, and the parent escalates them unless it handles
    the exception.
    """
    if recorder.is_worker_process():
        from diagnostics.core.pool_exceptions import defer_to_parent  # `Output` has imported it.

        if defer_to_parent(recorder, exception, results):
            return
    _escalate_to_errors(recorder, exception, results)


def record_worker_exit(recorder: Recorder, exception: SystemExit) -> None:
    """Add a notification for a failing `sys.exit` in a worker process.

    A worker never exits its parent's context, so only its passes see the `SystemExit`.
    """
    if recorder.is_worker_process() and not is_clean_exit(exception):
        text = WORKER_EXITED.format_message(
            status=exception.code if type(exception.code) is int else 1
        )
        recorder.notify(Notification(WORKER_EXITED, text, text))


def _escalate_to_errors(
    recorder: Recorder, exception: Exception, results: list[Diagnostic]
) -> None:
    _track_thread_exception(recorder, exception, {result: result.level for result in results})
    for result in results:
        level = get_configured_level(recorder.options, result.rule, Level.ERROR)
        if level is not None and level is not result.level:
            result.level = level


class ThreadException:
    """An exception that has left a worker thread's passes, and that another thread may handle.

    Until then it counts as unhandled, because the future's result may never be requested. When the
    context's thread exits its outermost pass, all but the newest few are released.
    """

    def __init__(self, exception: Exception, levels_if_handled: dict[Diagnostic, Level]) -> None:
        self.levels_if_handled = levels_if_handled
        self.has_left_context = False
        self._exception = exception
        self._worker_thread_id = get_ident()

    def is_reraised_here(self) -> bool:
        """Return whether this thread has re-raised it, as its traceback's root shows."""
        entry = self._exception.__traceback__
        if entry is None or get_ident() == self._worker_thread_id:
            return False
        root = _get_outermost_frame(entry.tb_frame)
        # A coroutine that is not running is in no thread's stack.
        is_coroutine = bool(root.f_code.co_flags & CO_COROUTINE)
        return is_coroutine or root is _get_outermost_frame(sys._getframe())


def _get_outermost_frame(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _track_thread_exception(
    recorder: Recorder, exception: Exception, levels_if_handled: dict[Diagnostic, Level]
) -> None:
    """In a worker thread, store `exception` with the levels to restore if it is handled."""
    is_worker_thread = get_ident() != recorder.thread_id and recorder is not NULL_RECORDER
    if is_worker_thread and len(recorder.thread_exceptions) < _MAX_THREAD_EXCEPTIONS:
        recorder.thread_exceptions.setdefault(
            id(exception), ThreadException(exception, levels_if_handled)
        )


def resolve_thread_exceptions(recorder: Recorder, is_in_pass: bool) -> None:
    """Treat each worker thread's exception that this thread has re-raised as a local one."""
    for key, pending in list(recorder.thread_exceptions.items()):
        if pending.is_reraised_here():
            recorder.thread_exceptions.pop(key, None)
            for result, level in pending.levels_if_handled.items() if is_in_pass else ():
                result.level = level


def release_thread_exceptions(
    recorder: Recorder, retained_count: int = _MAX_RETAINED_BETWEEN_PASSES
) -> None:
    """Stop tracking all but the newest `retained_count` exceptions. Their results remain errors."""
    for key in list(recorder.thread_exceptions)[: -retained_count or None]:
        pending = recorder.thread_exceptions.pop(key, None)
        if pending is not None and pending.has_left_context:
            recorder.mark_failed()
