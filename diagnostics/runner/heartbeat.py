"""Timing of a termination that leaves no timestamp, such as one by SIGKILL.

The parent may detect it much later, so the supervisor records when each process was last running.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from diagnostics.storage.shared_directory import SharedDirectory
from diagnostics.storage.terminations import is_running

_POLL_INTERVAL_SECONDS = 0.05


@contextlib.contextmanager
def record_heartbeats(directory: SharedDirectory) -> Iterator[None]:
    """While the block runs, poll each process that records into `directory`. Linux only."""
    if sys.platform != "linux":
        yield
        return
    stop_event = threading.Event()
    thread = threading.Thread(target=_poll_processes, args=(directory, stop_event), daemon=True)
    # The thread inherits the mask, so that signals still interrupt the main thread's wait.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with contextlib.suppress(RuntimeError):  # The limit on threads has been reached.
            thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        yield
    finally:
        stop_event.set()
        if thread.is_alive():
            thread.join()


def _poll_processes(directory: SharedDirectory, stop_event: threading.Event) -> None:
    terminated_ids: set[int] = set()
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        for process_id in directory.list_processes() - terminated_ids:
            if is_running(process_id):
                directory.record_alive(process_id)
            else:
                terminated_ids.add(process_id)
