"""Configuration of `faulthandler` to write the Python stacks to a file at a fatal signal.

The signal then has its default effect, and Python-level signal handlers are not modified.
"""

import os
import signal
import sys
from collections.abc import Iterable

from diagnostics.core.interpreters import IS_MAIN_INTERPRETER
from diagnostics.sarif.io import suppress_system_errors

if IS_MAIN_INTERPRETER:
    import faulthandler

# A host that closes all descriptors and opens its own files is unlikely to reuse this number.
_MIN_DESCRIPTOR = 200


class _DumpFile:
    """One descriptor for the lifetime of the process, which can be redirected to another file."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self.follows_journals = False
        self._status: os.stat_result | None = None

    def redirect_to(self, path: str, flags: int = 0) -> int:
        """Make the descriptor append to `path`, opened with the extra `flags`, and return it."""
        new_descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | flags, 0o600)
        try:
            if self.descriptor is not None and self._is_same_file(self.descriptor):
                os.dup2(new_descriptor, self.descriptor, inheritable=False)
            else:
                self.descriptor = _duplicate_descriptor(new_descriptor)
            self._status = os.fstat(self.descriptor)
            return self.descriptor
        finally:
            os.close(new_descriptor)

    def _is_same_file(self, descriptor: int) -> bool:
        """Return False if the host has closed or reused `descriptor`."""
        with suppress_system_errors():
            return self._status is not None and os.path.samestat(os.fstat(descriptor), self._status)
        return False


def _duplicate_descriptor(descriptor: int) -> int:
    """Return a duplicate of `descriptor`, numbered at least `_MIN_DESCRIPTOR` if possible."""
    if sys.platform != "win32":
        import fcntl

        with suppress_system_errors():
            return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_DESCRIPTOR)
    return os.dup(descriptor)


_DUMP_FILE = _DumpFile()


def enable_crash_dumps(path: str) -> None:
    """For `diagnostics run`, dump the stacks to `path` at a crash or a termination signal."""
    descriptor = _DUMP_FILE.redirect_to(path, os.O_CREAT)
    faulthandler.enable(descriptor)
    _register_signals(("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU"), descriptor)


def redirect_dumps(path: str) -> None:
    """In a forked child, write dumps to `path` instead of the parent's file."""
    with suppress_system_errors():
        _DUMP_FILE.redirect_to(path, os.O_CREAT)


def enable_sigterm_dumps() -> None:
    """In a worker or a rank, dump the stacks at SIGTERM, to distinguish a stop from a crash."""
    if not IS_MAIN_INTERPRETER:
        return
    # Otherwise `diagnostics run` has configured the dumps.
    if _DUMP_FILE.descriptor is None or _DUMP_FILE.follows_journals:
        with suppress_system_errors():
            is_first = not _DUMP_FILE.follows_journals
            descriptor, _DUMP_FILE.follows_journals = _DUMP_FILE.redirect_to(os.devnull), True
            if is_first and not _has_native_handler(signal.SIGTERM):
                _register_signals(("SIGTERM",), descriptor)


def redirect_to_journal(journal_path: str) -> None:
    """If `enable_sigterm_dumps` was called, append the dump to `journal_path`."""
    if _DUMP_FILE.follows_journals:
        with suppress_system_errors():
            _DUMP_FILE.redirect_to(journal_path)


def _has_native_handler(signal_number: int) -> bool:
    """Return whether the process handles `signal_number`, possibly in C and unknown to Python.

    Such a handler may inspect the sender, as that of torch's data loaders does, so it must not be
    wrapped.
    """
    with suppress_system_errors(), open("/proc/self/status", "rb") as status:
        masks = [line.split()[1] for line in status if line.startswith(b"SigCgt:")]
        return any(int(mask, 16) >> (signal_number - 1) & 1 for mask in masks)
    return False


def _register_signals(names: Iterable[str], descriptor: int) -> None:
    """Dump the stacks to `descriptor` at each signal in `names` that has its default handler."""
    if sys.platform != "win32":
        for signal_number in (getattr(signal, name) for name in names):
            if signal.getsignal(signal_number) is signal.SIG_DFL:
                faulthandler.register(signal_number, descriptor, chain=True)
