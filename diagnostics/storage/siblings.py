"""Saving of a context that was created before a fork, and then opened in several processes.

None of them is the parent of the others' runs, so each adds its own run to the log.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.recorder import Recorder
from diagnostics.sarif.io import stat_or_none, suppress_system_errors
from diagnostics.sarif.reader import read_log
from diagnostics.sarif.types import Json
from diagnostics.storage.journal import files
from diagnostics.storage.log_file import save_runs
from diagnostics.storage.to_sarif.run import format_utc_time

_LOCK_TIMEOUT_SECONDS = 15


def save_with_siblings(recorders: Sequence[Recorder], path: str) -> None:
    """Save `recorders` to `path`, preserving the runs that sibling processes saved there."""
    with _hold_lock_file(f"{path}.saving"):
        save_runs(recorders, path, other_runs=_read_sibling_runs(recorders[0], path))


def _read_sibling_runs(recorder: Recorder, path: str) -> list[Json]:
    """Return the runs at `path` with the host and start time of `recorder`, but another process."""
    identity = format_utc_time(recorder, recorder.start_ns), recorder.host
    with SUPPRESS_ERRORS:  # Any other content is overwritten, as usual.
        if stat_or_none(path) is not None:
            runs = [(run, run["invocations"][0]) for run in read_log(path)["runs"]]
            return [
                run
                for run, invocation in runs
                if (invocation["startTimeUtc"], invocation["machine"]) == identity
                and invocation["processId"] != recorder.process_id
            ]
    return []


@contextlib.contextmanager
def _hold_lock_file(lock_path: str) -> Iterator[None]:
    """Lock `lock_path` during the block. If that times out or fails, run the block unlocked."""
    descriptor = None
    with suppress_system_errors():
        descriptor = _acquire_lock_file(lock_path)
    try:
        yield
    finally:
        if descriptor is not None:
            if not os.fstat(descriptor).st_size:  # A non-empty file is not a lock file.
                files.remove_file(lock_path)
            os.close(descriptor)


def _acquire_lock_file(path: str) -> int:
    """Open and lock `path`. Return its descriptor, even if the lock was not acquired."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if not files.acquire_lock(descriptor, _LOCK_TIMEOUT_SECONDS):
            return descriptor
        status = stat_or_none(path)
        if status is not None and os.path.samestat(status, os.fstat(descriptor)):
            return descriptor
        os.close(descriptor)  # The previous holder removed the file during the wait.
