"""Detection of the program's exit status, for a context that is still open at exit.

Python does not pass the status to exit handlers. However, the outermost frame shows whether the
program returned or raised `SystemExit`, and a wrapper of `sys.exit` observes most statuses.
"""

import functools
import opcode
import sys
import threading
from types import FrameType
from typing import Any, NoReturn

from diagnostics.core.exceptions import is_clean_exit
from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder
from diagnostics.rules.builtin import RUN_STOPPED

_UNKNOWN_STATUS_TEXT = (
    "The program exited while the context was still open, and its exit status is unknown. "
    "Close the context first, for example by using a `with` statement."
)


class _ExitState:
    main_frame: FrameType | None = None
    exception: SystemExit | None = None
    """The exception from the main thread's most recent `sys.exit`."""
    original_exit: Any = None
    exit_wrapper: Any = None


def start_monitoring(entering_frame: FrameType | None) -> None:
    """Track the exit status for a context that `entering_frame` enters.

    `sys.exit` is not wrapped for a `with` statement, which receives `SystemExit` itself.
    """
    # Python does not wait for a daemon thread to leave its `with` block.
    is_daemon = threading.current_thread().daemon
    main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if entering_frame is not None and main_frame is not None:
        _ExitState.main_frame = _get_outermost_frame(main_frame)
    if _ExitState.exit_wrapper is None and (
        entering_frame is None or is_daemon or not _is_entering_with_block(entering_frame)
    ):
        _ExitState.original_exit = original_exit = sys.exit

        @functools.wraps(original_exit)
        def exit(status: Any = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                _ExitState.main_frame, _ExitState.exception = (
                    _get_outermost_frame(sys._getframe()),
                    SystemExit(status),
                )
            original_exit(status)

        sys.exit = _ExitState.exit_wrapper = exit


def stop_monitoring() -> None:
    if sys.exit is _ExitState.exit_wrapper:
        sys.exit = _ExitState.original_exit
    _ExitState.main_frame = _ExitState.exception = _ExitState.exit_wrapper = None


def apply_exit_status(recorder: Recorder, *, is_supervised: bool = False) -> None:
    """In an exit handler, mark the run of `recorder` as failed unless the exit status is 0.

    If `is_supervised`, an unknown status is left for the supervisor to report.
    """
    frame, exception = _ExitState.main_frame, _ExitState.exception
    if frame is None or _get_opcode_name(frame).startswith("RETURN") or not recorder.is_successful:
        return
    is_successful = is_supervised if exception is None else is_clean_exit(exception)
    if not is_successful:
        text = (
            _UNKNOWN_STATUS_TEXT
            if exception is None
            else f"The run was stopped by sys.exit({exception.code!r})."
        )
        recorder.notify(Notification(RUN_STOPPED, text, text))
        recorder.mark_failed()


def _get_outermost_frame(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _get_opcode_name(frame: FrameType, instructions_back: int = 0) -> str:
    return opcode.opname[frame.f_code.co_code[max(frame.f_lasti - 2 * instructions_back, 0)]]


def _is_entering_with_block(frame: FrameType) -> bool:
    return _get_opcode_name(frame, 1) == "LOAD_SPECIAL"
