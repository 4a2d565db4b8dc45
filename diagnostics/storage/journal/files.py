"""Journal files: their names, their locks, and whether their writer is still running."""

import json
import os
import re
import sys
import time
from typing import IO

from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.state import get_host_name
from diagnostics.interruptions import reraise_interruption
from diagnostics.sarif.io import suppress_system_errors

SUFFIX = ".journal"
FIRST_BYTES = b'{"kind":"journal"'

_LOCK_CONTENTION_ERROR = PermissionError if sys.platform == "win32" else BlockingIOError


def generate_token() -> str:
    return os.urandom(4).hex()


def format_suffix(run: str, child: str | None = None) -> str:
    """Return what follows the log's name: `.<run>.journal`, or `.<run>-<child>.journal`."""
    return f".{run}-{child}{SUFFIX}" if child else f".{run}{SUFFIX}"


def parse_name(path: str) -> tuple[str, str]:
    """Return the log path and the run id in a journal's `path`, or `(path, "")` if it has none."""
    match = re.fullmatch(rf"(?s)(.*)\.(\w+)(?:-[\w-]+)?{re.escape(SUFFIX)}", path)
    return (match[1], match[2]) if match else (path, "")


def list_worker_journals(output: str, run: str) -> list[str]:
    """Return the sorted paths of the journals that the workers of `run` write next to `output`."""
    directory, name = os.path.split(output)
    prefix, names = f"{name}.{run}-", []
    with suppress_system_errors():
        names = [entry for entry in os.listdir(directory or ".") if entry.startswith(prefix)]
    return [os.path.join(directory, name) for name in sorted(names) if name.endswith(SUFFIX)]


def remove_file(path: str) -> None:
    """Remove the file at `path`, ignoring errors."""
    with suppress_system_errors():
        os.unlink(path)


def acquire_lock(descriptor: int, timeout: float = 2.0) -> bool:
    """Take an exclusive lock on `descriptor`, which is released at close or process exit.

    Return False if the file system does not support locks, or if `timeout` seconds elapse.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            _try_lock(descriptor)
        except OSError as error:
            reraise_interruption(error)
            if not isinstance(error, _LOCK_CONTENTION_ERROR) or time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        else:
            return True


def has_running_writer(path: str) -> bool:
    """Return whether the process that writes the journal at `path` may still append to it."""
    with suppress_system_errors(), open(path, "rb") as file:
        return _is_locked(file) or _has_unlocked_writer(file)
    return False


def _has_unlocked_writer(file: IO[bytes]) -> bool:
    """Return whether the header says that locking failed, and names a running local process."""
    with SUPPRESS_ERRORS:  # The file may have any content.
        file.seek(0)
        header = json.loads(file.readline(2**16))
        if header.get("isLocked") is False and header["host"] == get_host_name():
            return _process_exists(header["processId"])
    return False


if sys.platform == "win32":
    import msvcrt

    # A locked byte cannot be read, so lock one far past the end of any journal.
    _LOCK_OFFSET = 2**40

    def _try_lock(descriptor: int, mode: int = msvcrt.LK_NBLCK) -> None:
        os.lseek(descriptor, _LOCK_OFFSET, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, mode, 1)
        finally:
            os.lseek(descriptor, 0, os.SEEK_SET)

    def _is_locked(file: IO[bytes]) -> bool:
        try:
            _try_lock(file.fileno())
        except OSError as error:
            reraise_interruption(error)
            return isinstance(error, PermissionError) or not error.errno  # Wine sets no `errno`.
        _try_lock(file.fileno(), msvcrt.LK_UNLCK)
        return False

    def _process_exists(process_id: int) -> bool:
        return process_id == os.getpid()  # On Windows, `os.kill` cannot test for existence.

else:
    import fcntl

    def _try_lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _is_locked(file: IO[bytes]) -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            reraise_interruption(error)
            return isinstance(error, BlockingIOError)
        return False

    def _process_exists(process_id: int) -> bool:
        try:
            os.kill(process_id, 0)
        except (ProcessLookupError, PermissionError) as error:
            return isinstance(error, PermissionError)  # The process belongs to another user.
        return True
