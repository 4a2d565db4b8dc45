"""The open file of a journal, whose descriptor the host may close and reuse at any time.

Each record is appended with a system call. A shared memory mapping would be faster, but the host
would get SIGBUS if the file were truncated or a copy-on-write file system ran out of space.
"""

import errno
import json
import os
import sys
import threading
from collections.abc import Callable
from os import SEEK_CUR, lseek

from diagnostics.interruptions import reraise_interruption
from diagnostics.sarif.io import suppress_system_errors
from diagnostics.sarif.writer import encode_json
from diagnostics.storage.journal import files

_WRITE_FLAGS = os.O_WRONLY | getattr(os, "O_BINARY", 0)


class AppendOnlyFile:
    """A new file, which stays locked until it is closed or its process terminates."""

    # On Linux, `pwrite` to an `O_APPEND` file appends without changing the file offset. The offset
    # can therefore hold a sentinel value that identifies the descriptor, and `lseek` reads it in a
    # third of the time that `fstat` takes.
    _sentinel_offset = -1

    def __init__(self, path: str, *, is_reserved: bool = False) -> None:
        """Create the file at `path`. If `is_reserved`, open the empty file that exists there."""
        self.path = path
        create_flags = 0 if is_reserved else os.O_CREAT | os.O_EXCL
        self._descriptor = os.open(path, _WRITE_FLAGS | os.O_APPEND | create_flags, 0o666)
        self._status = os.fstat(self._descriptor)
        self._is_closed = False
        self.on_write_error: Callable[[OSError], None] | None = None
        # Prevents a write to the descriptor number after another thread has closed it.
        self._descriptor_lock = threading.RLock()
        self.is_locked = files.acquire_lock(self._descriptor)
        if sys.platform == "linux":
            with suppress_system_errors():
                offset = 2**30 + self._status.st_ino * 2654435761 % 2**30
                self._sentinel_offset = os.lseek(self._descriptor, offset, os.SEEK_SET)

    def append_line(self, line: str) -> None:
        """Append `line`, which is JSON and a newline, with a single write.

        An `OSError` is passed to `on_write_error`, or raised if that is None.
        """
        try:
            data = line.encode()
        except UnicodeEncodeError:
            data = encode_json(json.loads(line)) + b"\n"
        try:
            with self._descriptor_lock:
                descriptor, offset = self._descriptor, self._sentinel_offset
                try:
                    has_sentinel_offset = offset > 0 and lseek(descriptor, 0, SEEK_CUR) == offset
                except OSError as error:
                    reraise_interruption(error)
                    has_sentinel_offset = False
                written_size = (
                    os.pwrite(descriptor, data, 0)
                    if has_sentinel_offset
                    else self._reopen_and_append(data)
                )
            if written_size < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            if self.on_write_error is None:
                raise
            self.on_write_error(error)

    def overwrite(self, offset: int, data: bytes) -> None:
        """Replace the bytes at `offset` with `data`. This works even if the file cannot grow."""
        with suppress_system_errors(), open(self._reopen(0), "wb", buffering=0) as file:
            file.seek(offset)
            file.write(data)

    def close(self) -> None:
        with self._descriptor_lock:
            descriptor, self._descriptor, self._is_closed = self._descriptor, -1, True
            if self._is_same_file(descriptor):
                os.close(descriptor)

    def reset_lock(self) -> None:
        """In a forked child, replace the lock, which another thread may have held at the fork."""
        self._descriptor_lock = threading.RLock()

    def _reopen_and_append(self, data: bytes) -> int:
        """Append `data`, reopening the file if the host closed it. Return the byte count."""
        if self._is_closed:
            return len(data)
        if not self._is_same_file(self._descriptor):
            self._descriptor = self._reopen(os.O_APPEND)
            files.acquire_lock(self._descriptor)
        return os.write(self._descriptor, data)

    def _is_same_file(self, descriptor: int) -> bool:
        """Return whether `descriptor` is open and refers to this file."""
        with suppress_system_errors():
            return os.path.samestat(os.fstat(descriptor), self._status)
        return False

    def _reopen(self, flags: int) -> int:
        """Return a new descriptor for this file, opened for writing with the extra `flags`."""
        descriptor = os.open(self.path, _WRITE_FLAGS | flags)
        if not self._is_same_file(descriptor):
            os.close(descriptor)
            raise FileNotFoundError(
                errno.ENOENT, "The journal was replaced by another file", self.path
            )
        return descriptor
