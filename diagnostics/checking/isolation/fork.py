"""Runs the user's code again in a forked child, which is then discarded.

Python code can change anything: attributes, globals, a hook's list, a generator of its own. A fork
undoes all of that, and copies no weights. The child is cut off from what it would still share with
the host: open files, shared memory, and Python's access to files, sockets and processes.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import selectors
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.isolation.memory import limit_memory
from diagnostics.core.state import PROCESS, suspend_recording
from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption

CHANGES_FILES = "changes files"

_TIMEOUT_SECONDS = 600
_MAX_IDLE_SECONDS = 5
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Python's audit events, by the side effect that each announces.
_EVENTS_BY_EFFECT = {
    CHANGES_FILES: (
        *("os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.chmod"),
        *("os.chown", "os.truncate", "os.utime", "sqlite3.connect"),
    ),
    "uses the network": ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"),
    "starts or signals a process": (
        *("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"),
        *("os.kill", "os.killpg"),
    ),
}
_EFFECT_BY_EVENT = {
    event: effect for effect, events in _EVENTS_BY_EFFECT.items() for event in events
}


class ForkedChild:
    """The child's side of `run_in_fork`. It never returns into the host's code."""

    def __init__(self, pipe: int, subject: str) -> None:
        self._pipe = pipe
        self._subject = subject

    def reject_effect(self, effect: str) -> NoReturn:
        """End the child before a side effect. User code might catch an exception."""
        self._send(CheckSkippedError(f"{self._subject} {effect}, which a check must not repeat"))

    def run(
        self, function: Callable[[], object], prepare: Callable[[ForkedChild], object] | None
    ) -> NoReturn:
        try:
            with suspend_recording(), limit_memory(None):
                self._detach_from_host()
                if prepare is not None:
                    prepare(self)
                sys.addaudithook(self._audit)
                self._send(function())
        except CheckSkippedError as error:
            self._send(error)
        except BaseException as error:
            self._send(
                CheckSkippedError(f"running {self._subject} raised {summarize_exception(error)}")
            )
        finally:
            os._exit(1)

    def _send(self, response: object) -> NoReturn:
        data = memoryview(pickle.dumps(response, pickle.HIGHEST_PROTOCOL))
        while data:
            data = data[os.write(self._pipe, data) :]
        os._exit(0)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.mkdir" and os.path.isdir(arguments[0]):
            return  # `os.makedirs(exist_ok=True)` changes nothing here.
        if event in _EFFECT_BY_EVENT:
            self.reject_effect(_EFFECT_BY_EVENT[event])
        if event == "open" and arguments[2] & _WRITING_FLAGS and arguments[0] != os.devnull:
            self.reject_effect(CHANGES_FILES)

    def _detach_from_host(self) -> None:
        import resource

        gc.freeze()  # Only the host may run the finalizers of its garbage.
        sys.settrace(None)
        sys.setprofile(None)
        sys.dont_write_bytecode = True
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for signal_number in signal.valid_signals():
            if callable(signal.getsignal(signal_number)):
                signal.signal(signal_number, signal.SIG_DFL)
        # Writing to an open file now does nothing, and reading fails and so moves no offset.
        null = os.open(os.devnull, os.O_WRONLY)
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {self._pipe, null}:
            os.dup2(null, descriptor)
        # A notebook's streams write through a thread and a socket.
        sys.stdout = sys.stderr = open(null, "w", encoding="utf-8", errors="ignore")  # noqa: SIM115
        _protect_shared_memory()


def run_in_fork[T](
    function: Callable[[], T],
    subject: str,
    prepare: Callable[[ForkedChild], object] | None = None,
) -> T:
    """Return what `function` returns in a forked child, or raise its `CheckSkippedError`.

    Either must be picklable. `subject` names the user's code in messages, such as "the module".
    `prepare` runs in the child before side effects are forbidden.
    """
    if not hasattr(os, "fork"):
        raise CheckSkippedError(f"this system cannot fork, so {subject} cannot be run in isolation")
    host_id, (read_end, write_end) = os.getpid(), os.pipe()
    with open(read_end, "rb") as responses:
        try:
            if (child_id := _fork()) == 0:
                ForkedChild(write_end, subject).run(function, prepare)
        except OSError as error:
            reraise_interruption(error)
            raise CheckSkippedError(
                f"the process could not fork: {summarize_exception(error)}"
            ) from None
        finally:
            if os.getpid() != host_id:  # A signal handler raised just after the fork.
                os._exit(1)
            os.close(write_end)
        try:
            response = _read_response(responses, child_id, subject)
        finally:
            # A host that ignores SIGCHLD has no children to wait for.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if os.waitpid(child_id, os.WNOHANG)[0] == 0:
                    os.kill(child_id, signal.SIGKILL)
                    os.waitpid(child_id, 0)
    if isinstance(response, CheckSkippedError):
        raise response
    result: T = response
    return result


def _fork() -> int:
    _THREAD.is_forking = True
    try:
        with warnings.catch_warnings(action="ignore"):  # Of forking a process that has threads.
            return os.fork()
    finally:
        _THREAD.is_forking = False


def _cancel_fork_hooks() -> None:
    """Clear the fork hooks in a check's child, which must not start a journal as the host's workers
    do.
    """
    if getattr(_THREAD, "is_forking", False):
        PROCESS.fork_hooks.clear()


_THREAD = threading.local()
PROCESS.fork_hooks.insert(0, _cancel_fork_hooks)


def _read_response(responses: IO[bytes], child_id: int, subject: str) -> Any:
    """Return the unpickled response of the process `child_id`. Raises `CheckSkippedError` on a
    timeout.

    The child lacks the host's other threads and may block forever, so it times out as soon as it
    stops using CPU time.
    """
    deadline, cpu_time = time.monotonic() + _TIMEOUT_SECONDS, None
    with selectors.DefaultSelector() as selector:
        selector.register(responses, selectors.EVENT_READ)
        while not selector.select(_MAX_IDLE_SECONDS):
            previous_cpu_time, cpu_time = cpu_time, _get_cpu_time(child_id)
            if cpu_time is not None and cpu_time == previous_cpu_time:
                raise CheckSkippedError(
                    f"{subject} used no CPU time for {_MAX_IDLE_SECONDS} s in a forked process, "
                    "so it is probably blocked on another thread or process"
                )
            if time.monotonic() > deadline:
                raise CheckSkippedError(f"{subject} ran for more than {_TIMEOUT_SECONDS} s")
    try:
        return pickle.load(responses)
    except EOFError, pickle.UnpicklingError:
        raise CheckSkippedError(f"{subject} crashed, or wrote to shared memory") from None


def _get_cpu_time(process_id: int) -> list[bytes] | None:
    """Return the user and system time in clock ticks, or None if there is no `/proc`."""
    try:
        return Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
    except FileNotFoundError:
        return None


def _protect_shared_memory() -> None:
    """Make shared mappings read-only, so that a write ends the child. Only Linux lists them."""
    if sys.platform != "linux":
        return
    import ctypes
    import mmap

    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if permissions == b"rw-s":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            protect(start, end - start, mmap.PROT_READ)
