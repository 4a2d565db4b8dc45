"""A worker process for native code that may crash, hang or exhaust memory.

Such a failure makes one check inconclusive, and the compile continues. The worker starts on first
use and again only after it has died. On POSIX it is not a child of the host, which might wait for
all of its children: a launcher forks a monitor and exits, and the monitor forks the worker. The
monitor reports the worker's exit status, and kills it when the host closes the control socket or
dies.
"""

import atexit
import contextlib
import faulthandler
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from diagnostics.checking.errors import CheckSkippedError
from diagnostics.core.state import register_fork_hook, suspend_recording
from diagnostics.core.text import summarize_exception

_IMPORT_TIMEOUT_SECONDS = 300
_EXIT_TIMEOUT_SECONDS = 5
# The first fork comes before any import, so that the host waits only for Python's start-up.
_BOOTSTRAP = f"""\
import os, sys
if hasattr(os, "fork") and os.fork():
    os._exit(0)
import json
sys.path[:] = json.loads(sys.argv[1])
from {__name__} import serve_requests
serve_requests(sys.argv[2], *map(int, sys.argv[3:]))
"""


class WorkerCrashedError(CheckSkippedError):
    """The library crashed the worker, which neither timed out nor was killed from outside."""


class Worker:
    """Runs functions of `library`, which it imports at start-up while the host continues."""

    def __init__(self, library: str, environment: dict[str, str]) -> None:
        self._library = library
        self._environment = environment
        self._process: _WorkerProcess | None = None
        self._inherited: list[_WorkerProcess] = []
        self._lock = threading.RLock()
        register_fork_hook(self._detach)

    def start(self) -> None:
        """Start the process if it is not running. Calling this early hides its start-up time."""
        with self._lock:
            if self._process is not None and self._process.get_exit_status(0) is not None:
                self.stop()
            if self._process is None:
                self._process = _WorkerProcess(self._library, self._environment)
                atexit.register(self.stop)

    def call[T](
        self, function: Callable[..., T], *args: Any, timeout: float, file: IO[bytes] | None = None
    ) -> T:
        """Return `function(*args)` from the worker. The open `file` becomes a first argument.

        Raises `CheckSkippedError` if it raises, crashes, or runs for more than `timeout` seconds.
        """
        with self._lock:
            self.start()
            assert self._process is not None
            start_time = time.monotonic()
            try:
                response = self._process.request((function, args, timeout), file)
            except BaseException:  # After Ctrl-C, this response would go to the next request.
                self.stop()
                raise
            if response is None:
                has_timed_out = time.monotonic() - start_time >= timeout
                status = self._process.get_exit_status(_EXIT_TIMEOUT_SECONDS)
                self.stop()
                if has_timed_out:
                    raise CheckSkippedError(f"{self._library} ran for more than {timeout:g} s")
                raise _create_crash_error(self._library, status)
        result: T
        result, error_message = response
        if error_message is not None:
            raise CheckSkippedError(error_message)
        return result

    def call_if_idle(self, function: Callable[..., object], *args: Any) -> None:
        """Like `call`, for a finalizer: it does nothing if the worker is busy or not running."""
        if self._lock.acquire(blocking=False):
            try:
                if self._process is not None and not self._process.is_busy:
                    with contextlib.suppress(CheckSkippedError):
                        self.call(function, *args, timeout=_IMPORT_TIMEOUT_SECONDS)
            finally:
                self._lock.release()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        process, self._process = self._process, None
        if process is not None:
            process.terminate()

    def _detach(self) -> None:
        """In a forked child of the host: leave the running worker to the parent."""
        if self._process is not None:
            self._process.detach()
            self._inherited.append(self._process)  # Collecting it would flush and warn.
        self._process, self._lock = None, threading.RLock()


class _WorkerProcess:
    """Requests and responses are pickles on two pipes. Open files go over a socket, on POSIX."""

    def __init__(self, library: str, environment: dict[str, str]) -> None:
        # The host's path, without `site`, whose start-up hooks would record it as the user's child.
        paths = json.dumps([*map(str, sys.path), str(Path(__file__).parents[3])])
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("DIAGNOSTICS_")
        }
        pairs = [socket.socketpair() for _ in range(2)] if os.name == "posix" else []
        self._sockets = [local for local, _ in pairs]
        descriptors = [remote.fileno() for _, remote in pairs]
        self.is_busy = False
        try:
            with suspend_recording():
                self._popen: Any = subprocess.Popen(
                    [sys.executable, "-SPc", _BOOTSTRAP, paths, library, *map(str, descriptors)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=inherited | environment,
                    pass_fds=descriptors,
                    start_new_session=True,  # Ctrl-C is for the host alone.
                )
        finally:
            for _, remote in pairs:
                remote.close()
        if self._sockets:
            self._popen.wait()  # For the launcher.

    def request(self, request: object, file: IO[bytes] | None) -> Any:
        """Return the response, or None if the process has died."""
        self.is_busy = True
        try:
            if file is not None and self._sockets:
                socket.send_fds(self._sockets[0], [b"f"], [file.fileno()])
            pickle.dump(file and file.name, self._popen.stdin)
            pickle.dump(request, self._popen.stdin, pickle.HIGHEST_PROTOCOL)
            self._popen.stdin.flush()
            return pickle.load(self._popen.stdout)
        except ConnectionError, EOFError, pickle.UnpicklingError:
            return None
        finally:
            self.is_busy = False

    def get_exit_status(self, timeout: float) -> int | None:
        """Return the status as `Popen.returncode` has it, or None if `timeout` seconds elapse."""
        try:
            if not self._sockets:
                return int(self._popen.wait(timeout))
            self._sockets[1].settimeout(timeout)
            return int(self._sockets[1].recv(16, socket.MSG_PEEK) or -signal.SIGKILL)
        except BlockingIOError, TimeoutError, subprocess.TimeoutExpired:
            return None

    def terminate(self) -> None:
        for connection in self._sockets:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # A forked child may hold a duplicate.
        self._popen.kill()
        self._popen.wait()
        self._popen.stdout.close()
        with contextlib.suppress(ConnectionError):
            self._popen.stdin.close()

    def detach(self) -> None:
        """Replace a forked child's descriptors, which would keep the parent's worker alive."""
        with open(os.devnull, "r+b") as null:
            for channel in (self._popen.stdin, self._popen.stdout, *self._sockets):
                os.dup2(null.fileno(), channel.fileno(), inheritable=False)


def _create_crash_error(library: str, status: int | None) -> CheckSkippedError:
    cause = f"status {status}"
    if status is not None and -status in signal.Signals:
        cause = signal.Signals(-status).name
    error_type = CheckSkippedError if cause in ("SIGKILL", "SIGTERM") else WorkerCrashedError
    return error_type(f"{library} crashed with {cause}")


def serve_requests(
    library: str, file_socket: int | None = None, control_socket: int | None = None
) -> None:
    """Handle requests until the host closes the pipe."""
    if control_socket is not None and (worker_id := os.fork()):
        _monitor_worker(worker_id, socket.socket(fileno=control_socket))
    requests, responses = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not mix with the responses.
    files = None if file_socket is None else socket.socket(fileno=file_socket)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file would hold the weights.
    faulthandler.dump_traceback_later(_IMPORT_TIMEOUT_SECONDS, exit=True)
    with contextlib.suppress(Exception):  # The first request meets the error again, and reports it.
        importlib.import_module(library)
    faulthandler.cancel_dump_traceback_later()
    while requests.peek():
        with _receive_file(pickle.load(requests), files) as file_arguments:
            function, args, timeout = pickle.load(requests)
            # This timer does not need the GIL, which native code may be holding.
            faulthandler.dump_traceback_later(timeout, exit=True)
            response = _call_function(function, (*file_arguments, *args))
            faulthandler.cancel_dump_traceback_later()
        pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()
        del response, args


def _monitor_worker(worker_id: int, control: socket.socket) -> None:
    """Report the worker's exit status on `control`, and kill it at the end of `control`."""

    def kill_at_end_of_file() -> None:
        with contextlib.suppress(ConnectionError):
            control.recv(1)
        os.kill(worker_id, signal.SIGKILL)

    os.closerange(0, 2)  # The host must see the end of the pipes when the worker dies.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=kill_at_end_of_file, daemon=True).start()
    try:
        control.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker_id, 0)[1]))
    finally:
        os._exit(0)


def _call_function(
    function: Callable[..., object], args: tuple[Any, ...]
) -> tuple[object, str | None]:
    """Return the result, or else the message of the exception."""
    try:
        return function(*args), None
    except CheckSkippedError as error:
        return None, str(error)
    except Exception as error:
        return None, f"the check's worker raised {summarize_exception(error)}"


@contextlib.contextmanager
def _receive_file(name: Any, files: socket.socket | None) -> Iterator[list[IO[bytes]]]:
    if name is None:
        yield []
        return
    if files is None:  # Windows shares a self-deleting file only with the same flag.
        flags = os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY  # type: ignore[attr-defined]
        descriptor = os.open(name, flags)
    else:
        [descriptor] = socket.recv_fds(files, 1, 1)[1]
    with os.fdopen(descriptor, "rb") as file:
        yield [file]
