"""Whether a parent has handled the exception that a process pool's worker sent it.

The worker records the exception as a warning. The pool pickles a wrapper around it, and a reducer
for that wrapper makes the parent register its copy. A copy that the parent has neither raised nor
requested when the context closes is unhandled, and its results become errors.
"""

import copyreg
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, override

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.exceptions import get_cause_chain
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.options import get_configured_level
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.core.state import PROCESS
from diagnostics.rules.rule import Level

# By module: the worker's task loop, and the class in which it sends an exception.
_POOL_INTERNALS = {
    "multiprocessing.pool": ("worker", "ExceptionWithTraceback"),
    "concurrent.futures.process": ("_process_worker", "_ExceptionWithTraceback"),
    "joblib.externals.loky.process_executor": ("_process_worker", "_ExceptionWithTraceback"),
}
# A raised exception retains its frames, so each new one releases the handled ones among this many
# predecessors.
_RECENT_EXCEPTION_COUNT = 64


class _FailedTask(NamedTuple):
    """The metadata that a worker sends with an exception."""

    run_id: str
    result_ids: list[int | None]
    """The journal ids of the results that describe the exception."""
    task_id: int
    """`work_id` of an executor's task, or `job` of a `multiprocessing.Pool`'s."""
    is_executor_map: bool


class _ReceivedException:
    """The parent's copy of a worker's exception."""

    def __init__(self, exception: BaseException, task: _FailedTask, call_key: object) -> None:
        self.task = task
        self.call_key = call_key
        """Equal for the tasks of one `map`, which raises only the first of their exceptions."""
        self._exception: BaseException | None = exception

    def mark_handled(self) -> None:
        self._exception = None

    def check_handled(self) -> bool:
        """Return whether the parent has seen the exception, and if so release it."""
        if (exception := self._exception) is not None and exception.__traceback__ is not None:
            self.mark_handled()
        return self._exception is None


class _ReceivedExceptions(RunState):
    """The exceptions that one run has received from pool workers."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._exceptions: list[_ReceivedException] = []

    def add(self, received: _ReceivedException) -> None:
        for recent in self._exceptions[-_RECENT_EXCEPTION_COUNT:]:
            recent.check_handled()
        self._exceptions.append(received)

    @override
    def finish_run(self) -> None:
        """Make an error of each result whose exception the parent never handled."""
        exceptions, self._exceptions = self._exceptions, []
        handled_calls = {received.call_key for received in exceptions if received.check_handled()}
        unhandled_ids = {
            result_id
            for received in exceptions
            if received.call_key not in handled_calls
            for result_id in received.task.result_ids
            if result_id is not None
        }
        for result in list(self.recorder.diagnostics) if unhandled_ids else ():
            if get_record(result).journal_id in unhandled_ids:
                level = get_configured_level(self.recorder.options, result.rule, Level.ERROR)
                result.level = level or result.level
                self.recorder.update_error_count(result)


def defer_to_parent(recorder: Recorder, exception: Exception, results: list[Diagnostic]) -> bool:
    """In a worker, let the parent decide the level of `results`. Return False outside a pool."""
    assert recorder.output is not None
    frame, is_executor_map = sys._getframe(), False
    while not _is_task_loop(frame):
        if frame.f_back is None:
            return False
        is_executor_map |= frame.f_code.co_name == "_process_chunk"
        frame = frame.f_back
    with SUPPRESS_ERRORS:  # In a pool with other private names, the results stay warnings.
        variables = frame.f_locals
        task_id = variables["job"] if "job" in variables else variables["call_item"].work_id
        result_ids = [get_record(result).journal_id for result in results]
        task = _FailedTask(recorder.output.run, result_ids, task_id, is_executor_map)
        wrapper_type = frame.f_globals[_POOL_INTERNALS[frame.f_globals["__name__"]][1]]
        copyreg.pickle(wrapper_type, _create_reducer(exception, task))
    return True


def _is_task_loop(frame: FrameType) -> bool:
    pool = _POOL_INTERNALS.get(frame.f_globals.get("__name__", ""))
    return pool is not None and pool[0] == frame.f_code.co_name


def _create_reducer(exception: Exception, task: _FailedTask) -> Callable[[Any], Any]:
    """Return a reducer that pickles `task` along with a pool's wrapper of `exception`.

    The task may still handle `exception` itself, so the reducer must not retain it.
    """
    identity = id(exception), type(exception)

    def reduce_wrapper(wrapper: Any) -> Any:
        reduced = wrapper.__reduce__()
        copyreg.dispatch_table.pop(type(wrapper), None)
        with SUPPRESS_ERRORS:
            if identity in [
                (id(chained), type(chained)) for chained in get_cause_chain(wrapper.exc)
            ]:
                return _receive_exception, (*reduced, task)
        return reduced

    return reduce_wrapper


def _receive_exception(
    rebuild: Callable[..., BaseException], arguments: tuple[Any, ...], task: _FailedTask
) -> BaseException:
    """Rebuild and register a worker's exception, in the parent's thread that unpickles results."""
    exception = rebuild(*arguments)
    with SUPPRESS_ERRORS:
        if (recorder := _find_open_recorder(task.run_id)) is not None:
            recorder.get_state(_ReceivedExceptions).add(_track_exception(exception, task))
    return exception


def _find_open_recorder(run_id: str) -> Recorder | None:
    for scope in filter(None, [*PROCESS.open_scopes.values(), PROCESS.fallback_scope]):
        output = scope.recorder.output or scope.recorder.temporary_output
        if output is not None and output.run == run_id:
            return scope.recorder
    return None


def _track_exception(exception: BaseException, task: _FailedTask) -> _ReceivedException:
    """Start tracking whether the parent retrieves `exception` without raising it.

    It may do so through `Future.exception()` or an `error_callback`.
    """
    thread: Any = threading.current_thread()
    received = _ReceivedException(
        exception, task, (id(thread), task.is_executor_map or (task.task_id,))
    )
    if hasattr(thread, "pending_work_items"):
        _observe_future(thread.pending_work_items[task.task_id].future, received)
        return received
    _, _, jobs_by_id = thread._args  # Of `Pool._handle_results`.
    if getattr(jobs_by_id[task.task_id], "_error_callback", None) is not None:
        received.mark_handled()
    return received


def _observe_future(future: Any, received: _ReceivedException) -> None:
    """Mark `receipt` as handled if the program calls `future.exception()`, or is blocked in it."""
    if future._condition._waiters:
        received.mark_handled()
        return

    def get_exception(timeout: float | None = None) -> Any:
        received.mark_handled()
        vars(future).pop("exception", None)
        return future.exception(timeout)

    future.exception = get_exception
