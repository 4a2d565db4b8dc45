"""A status line on standard error for long operations."""

import shutil
import sys
import time
from typing import Self

from diagnostics.render.safe_text import sanitize_text

_DELAY_SECONDS = 0.5


class Progress:
    """A status line that appears only on a terminal. It avoids rich, which is slow to import."""

    def __init__(self) -> None:
        self._enabled = sys.stderr is not None and sys.stderr.isatty()
        self._start = time.monotonic()
        self._displayed_length = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def set_status(self, text: str, *, is_long: bool = False) -> None:
        """Display `text` if `is_long` is true or `_DELAY_SECONDS` have elapsed."""
        if self._enabled and (is_long or time.monotonic() - self._start > _DELAY_SECONDS):
            self._write(sanitize_text(text)[: shutil.get_terminal_size().columns - 1])

    def clear(self) -> None:
        if self._displayed_length:
            self._write("")

    def _write(self, text: str) -> None:
        sys.stderr.write(f"\r{' ' * self._displayed_length}\r{text}")
        sys.stderr.flush()
        self._displayed_length = len(text)
