"""What other processes observed of the termination of a process."""

import re
import signal
from typing import NamedTuple

from diagnostics.sarif.io import suppress_system_errors

_FATAL_ERROR = r"(?m)^(?:Fatal Python error|Windows fatal exception): (.*)$"
_PF_EXITING = 4  # A bit of the `flags` field in proc_pid_stat(5).
_STOPPING_SIGNALS = (signal.SIGTERM, getattr(signal, "SIGKILL", None))
# On Windows, the exit status of a process that an exception kills is the exception code.
_FIRST_WINDOWS_EXCEPTION = 0xC0000000
_WINDOWS_EXCEPTIONS = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000409: "a failed safety check, or abort()",
}


class Termination(NamedTuple):
    status: int | None = None
    """The exit status, or the negated number of the signal that killed the process."""
    signals_sent: tuple[int, ...] = ()
    """The signals that another process of the program sent to it."""
    was_running_at_sigterm: bool = False
    """Whether one of those signals was SIGTERM, and the process was still running then."""
    stack_dump: str = ""
    """What `faulthandler` wrote at a crash, or at a signal such as SIGTERM."""
    dumped_unix_ns: int | None = None
    alive_unix_ns: int | None = None
    """When the supervisor last saw it running."""

    @property
    def end_unix_ns(self) -> int | None:
        """A tight lower bound on the time of termination, or None if it was not observed."""
        if self.fatal_error is not None:  # Writing a core file can take long after the crash.
            return self.dumped_unix_ns
        return max(self.dumped_unix_ns or 0, self.alive_unix_ns or 0) or None

    @property
    def was_killed(self) -> bool:
        """Whether a signal or a Windows exception killed the process."""
        return self.status is not None and not 0 <= self.status < _FIRST_WINDOWS_EXCEPTION

    @property
    def fatal_error(self) -> str | None:
        """Python's name for a crash, such as `Segmentation fault`."""
        matches: list[str] = re.findall(_FATAL_ERROR, self.stack_dump) if self.stack_dump else []
        return matches[-1].strip() if matches else None

    @property
    def was_stopped(self) -> bool:
        """Whether the program terminated the process deliberately.

        A signal alone does not prove that, because a pool also signals workers that have crashed.
        """
        if self.fatal_error is not None or not self.signals_sent:
            return False
        # Its signal handler chose the exit status.
        if self.was_running_at_sigterm and not self.was_killed:
            return True
        if self.status is None:
            return any(signal_number in _STOPPING_SIGNALS for signal_number in self.signals_sent)
        return -self.status in self.signals_sent

    @property
    def is_external_sigterm(self) -> bool:
        """Whether it dumped its stacks without a crash, and the signal's sender is unknown."""
        return self.status is None and bool(self.stack_dump) and self.fatal_error is None


def is_running(process_id: int) -> bool:
    """Return whether the process exists and has not begun to exit. Always False outside Linux."""
    with suppress_system_errors(), open(f"/proc/{process_id}/stat", "rb") as file:
        state, *_, flags = file.read().rpartition(b")")[2].split()[:7]
        return state != b"Z" and not int(flags) & _PF_EXITING
    return False


def describe_exit_status(status: int, verb: str = "ended abruptly") -> str:
    """Return a verb phrase for `status`, which starts with `verb` for an ordinary exit status."""
    if status >= _FIRST_WINDOWS_EXCEPTION:
        return f"died of {_WINDOWS_EXCEPTIONS.get(status, 'an exception')} (0x{status:X})"
    if status >= 0:
        return f"{verb} with status {status}"
    try:
        return f"died of {signal.Signals(-status).name} ({signal.strsignal(-status)})"
    except ValueError:
        return f"died of signal {-status}"
