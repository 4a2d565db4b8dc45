"""Exception chains and groups, and the classification of exceptions."""

import sys
import threading
from collections.abc import Iterable, Sequence

from diagnostics.core.locations import Location, get_traceback_locations
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.text import to_text


def get_explicit_cause(exception: BaseException) -> BaseException | None:
    """Return the exception that `raise ... from` wrapped. `__context__` may be unrelated."""
    return None if _is_remote_traceback(exception.__cause__) else exception.__cause__


def is_from_process_pool(exception: BaseException) -> bool:
    """Return whether `exception` is a worker's, which a pool re-raised in this process."""
    return _is_remote_traceback(exception.__cause__)


def _is_remote_traceback(cause: BaseException | None) -> bool:
    """Return whether `cause` is the placeholder in which a pool sends a worker's traceback."""
    return type(cause).__name__.endswith("RemoteTraceback")


def get_cause_chain(exception: BaseException) -> list[BaseException]:
    """Return `exception` and its causes, root cause last. A group leads to its first member."""
    chain: dict[int, BaseException] = {}
    current: BaseException | None = exception
    while current is not None and id(current) not in chain:
        chain[id(current)] = current
        current = (
            current.exceptions[0]
            if isinstance(current, BaseExceptionGroup)
            else get_explicit_cause(current)
        )
    return list(chain.values())


def flatten_group(exception: BaseException) -> list[BaseException]:
    """Return the leaf exceptions of an `ExceptionGroup`, or `[exception]` if it is not a group."""
    if not isinstance(exception, BaseExceptionGroup):
        return [exception]
    return [leaf for member in exception.exceptions for leaf in flatten_group(member)]


def get_chain_locations(chain: Sequence[BaseException]) -> list[Location]:
    """Return the traceback frames of the exceptions in `chain`, from the root cause outward."""
    return [
        location for exception in reversed(chain) for location in get_traceback_locations(exception)
    ]


def is_clean_exit(exception: BaseException) -> bool:
    """Return whether `exception` is a `SystemExit` with status 0.

    Like the interpreter, it never compares a code that is not an integer.
    """
    if not isinstance(exception, SystemExit):
        return False
    code = exception.code
    return code is None or (isinstance(code, int) and not int.__bool__(code))


def get_uncaught_exception() -> BaseException | None:
    """Return the exception that terminated the program, if its exit handlers are running."""
    exception = vars(sys).get("last_exc")  # A failed `getattr` on a module is slow.
    if not isinstance(exception, BaseException) or hasattr(sys, "ps1"):
        return None
    # Test runners and debuggers also set `sys.last_exc`, but catch the exception in an inner frame.
    main_thread, entry = threading.main_thread(), exception.__traceback__
    is_exiting = threading.current_thread() is main_thread and not main_thread.is_alive()
    return exception if is_exiting and entry is not None and entry.tb_frame.f_back is None else None


def get_notes(exceptions: Iterable[BaseException]) -> tuple[str, ...]:
    """Return the texts that `add_note` has added to `exceptions`."""
    notes: list[str] = []
    for exception in exceptions:
        with SUPPRESS_ERRORS:  # `__notes__` may be any object, or a property that raises.
            if isinstance(raw_notes := getattr(exception, "__notes__", ()), list | tuple):
                notes += map(to_text, raw_notes)
    return tuple(notes)
