"""Starting the program's process, forwarding signals to it, and exiting with its status."""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

_SCRIPT_DIRECTORY = Path(__file__).parent
_GRACE_PERIOD_SECONDS = 2
_FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Supervisor:
    """A context manager in which signals are forwarded to the program, not acted on."""

    def __init__(self, is_quiet: bool = False, timeout: float | None = None) -> None:
        """If `is_quiet`, connect the program's standard streams to the null device.

        A program that runs for more than `timeout` seconds is terminated.
        """
        self.has_timed_out = False
        self._timeout = timeout
        self.last_signal: int | None = None
        self._streams = subprocess.DEVNULL if is_quiet else None
        # A signal that is ignored, as under `nohup`, stays ignored, and the program inherits that.
        signal_numbers = [
            getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)
        ]
        self._signal_numbers = [
            signal_number
            for signal_number in signal_numbers
            if signal.getsignal(signal_number) is not signal.SIG_IGN
        ]
        self._exit_stack = contextlib.ExitStack()
        self._pending_signals: deque[int] = deque()
        self._is_forwarding = False
        self._program: subprocess.Popen[bytes] | None = None
        self._probe: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Supervisor:
        for signal_number in self._signal_numbers:
            self._exit_stack.callback(
                signal.signal, signal_number, signal.signal(signal_number, self._handle_signal)
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def run_program(
        self, job_directory: str, environment: dict[str, str] | None
    ) -> tuple[int, int]:
        """Run the job in `job_directory` with `environment`, and wait for it.

        Return the program's process id, and its exit status or negated signal number.
        """
        self.has_timed_out = False
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, str(_SCRIPT_DIRECTORY / "launch.py"), job_directory]
        streams = self._streams
        program = subprocess.Popen(
            command,
            stdin=streams,
            stdout=streams,
            stderr=streams,
            close_fds=False,
            env=environment,
            # In a new process group, its children can be killed with it at a timeout.
            process_group=0 if self._timeout and sys.platform != "win32" else None,
        )
        if sys.platform == "win32":  # The console sends Ctrl-C to every process.
            return program.pid, self._wait_for_exit(program)
        with self._run_signal_probe(program):
            self._program = program
            self._forward_pending_signals()
            try:
                return program.pid, self._wait_for_exit(program)
            finally:
                self._program = None

    def _wait_for_exit(self, program: subprocess.Popen[bytes]) -> int:
        """Return the exit status of `program`, terminating it at the timeout."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return program.wait(self._timeout)
        self.has_timed_out = True
        program.terminate()  # Unlike SIGKILL, SIGTERM lets it dump its stacks.
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_GRACE_PERIOD_SECONDS)
        program.kill()
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(program.pid, signal.SIGKILL)
        return program.wait()

    @contextlib.contextmanager
    def _run_signal_probe(self, program: subprocess.Popen[bytes]) -> Iterator[None]:
        """Run `signal_probe.py` for `program` during the block."""
        command = [
            sys.executable,
            "-I",
            "-S",
            str(_SCRIPT_DIRECTORY / "signal_probe.py"),
            str(program.pid),
        ]
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signal_numbers)
        try:
            pipe = subprocess.PIPE
            self._probe = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        with self._probe:
            try:
                yield
            finally:
                self._probe.kill()

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self.last_signal = signal_number
        self._pending_signals.append(signal_number)
        self._forward_pending_signals()

    def _forward_pending_signals(self) -> None:
        # Signal handlers can nest, but the probe handles one request at a time.
        while self._pending_signals and self._program is not None and not self._is_forwarding:
            self._is_forwarding = True
            signal_number = self._pending_signals.popleft()
            if self._timeout or not self._was_sent_to_group(signal_number):
                self._program.send_signal(signal_number)
            self._is_forwarding = False

    def _was_sent_to_group(self, signal_number: int) -> bool:
        """Return whether the probe also received `signal_number`, and therefore the program did."""
        probe = self._probe
        assert probe is not None
        assert probe.stdin is not None
        assert probe.stdout is not None
        try:
            probe.stdin.write(bytes([signal_number]))
            return probe.stdout.read(1) == b"\x01"
        except OSError:
            return False


def propagate_exit_status(status: int) -> int:
    """Return the exit code for the program's `status`, or die of the signal that killed it.

    A shell aborts a loop only if its child dies of the signal.
    """
    if sys.platform == "win32":  # Python's exit status is a signed 32-bit integer.
        return status - 2**32 if status >= 2**31 else status
    if status >= 0:
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Do not overwrite the program's core file.
    with contextlib.suppress(OSError):  # The handler of SIGKILL cannot be set.
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status  # PID 1 of a container ignores the signal.
