"""Propagation of exceptions that the host's signal handlers raise inside this package.

A timeout that is built on `signal.alarm` raises an ordinary exception, often a `TimeoutError`,
which is an `OSError`. Code that catches `Exception` or `OSError` must therefore call
`reraise_interruption` first.

Code that runs inside the host also avoids functions that would swallow such an exception:
`os.path.exists`, `linecache`, a non-strict `realpath`, and any finalizer written in Python.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts each result to an enum.
import functools
import os
from types import CodeType, FrameType

from diagnostics.code_flags import CO_VARARGS

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_SIGNALS = sorted(_signal.valid_signals())


def reraise_interruption(error: BaseException) -> None:
    """Re-raise `error` if its traceback shows that a signal handler raised it."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        entry = entry.tb_next
    # All frames are internal, as for a failed system call. Listing the handlers is far slower.
    if entry is None:
        return
    handler_codes = {_get_handler_code(handler) for handler in _get_signal_handlers().values()}
    while entry is not None:
        if entry.tb_frame.f_code in handler_codes or _was_called_as_handler(entry.tb_frame):
            raise error
        entry = entry.tb_next


def _get_signal_handlers() -> dict[int, object]:
    """Return the Python signal handlers by signal number.

    The default SIGINT handler is omitted, because no code here catches `KeyboardInterrupt`.
    """
    return {
        signal_number: handler
        for signal_number in _SIGNALS
        if callable(handler := _signal.getsignal(signal_number))
        and handler is not _signal.default_int_handler
    }


def _get_handler_code(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_called_as_handler(frame: FrameType) -> bool:
    """Return whether the last arguments of `frame` are a signal number and the calling frame.

    This identifies a handler that uninstalled itself before it raised.
    """
    code = frame.f_code
    if frame.f_back is None or code.co_filename.startswith(_PACKAGE_DIRECTORY):
        return False
    names = code.co_varnames
    arguments = [frame.f_locals.get(name) for name in names[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        extra_args = frame.f_locals.get(names[code.co_argcount + code.co_kwonlyargcount])
        arguments += extra_args if type(extra_args) is tuple else ()
    return len(arguments) > 1 and arguments[-1] is frame.f_back and type(arguments[-2]) is int
