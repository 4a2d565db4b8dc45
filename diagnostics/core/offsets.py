"""Conversion of a lexer's offsets to lines and columns."""

import functools
import operator
import os
import re
from bisect import bisect_right
from typing import Any, NamedTuple

from diagnostics.core.source_files import to_absolute_path
from diagnostics.core.state import get_current_scope
from diagnostics.sarif.io import stat_or_none
from diagnostics.sarif.regions import decode_source, read_source_file
from diagnostics.sarif.uris import is_pseudo_file, to_local_path

_MAX_SNIPPET_LENGTH = 20_000  # Each location stores a copy of its lines.


class Span(NamedTuple):
    first_line: int
    start_column: int
    last_line: int
    end_column: int
    lines: str | None
    """The complete lines of the span, if the source is explicit and they are short enough."""


class _IndexedText:
    """A `str` or UTF-8 bytes, with the offset at which each line starts."""

    def __init__(self, content: str | bytes) -> None:
        line_break: Any = r"\r\n?|\n" if isinstance(content, str) else rb"\r\n?|\n"
        self._content = content
        self._line_starts = [0, *(match.end() for match in re.finditer(line_break, content))]
        if len(self._line_starts) > 1 and self._line_starts[-1] == len(content):
            self._line_starts.pop()  # A trailing line break does not start another line.
        self._line_starts.append(len(content))

    def get_position(self, offset: int, rounds_up: bool) -> tuple[int, int]:
        """Return the line and the column of `offset`, which is clamped to the text.

        An offset inside a character is rounded up if `rounds_up`, and otherwise down.
        """
        line = bisect_right(self._line_starts, offset, hi=len(self._line_starts) - 1)
        text, prefix = (
            self.get_lines(line, line),
            self._decode_range(self._line_starts[line - 1], offset),
        )
        is_inside_character = not text.startswith(prefix[: len(text)])
        column = min(len(prefix), len(text)) + 1
        return line, column - 1 if is_inside_character and not rounds_up else column

    def get_lines(self, first: int, last: int) -> str:
        text = self._decode_range(self._line_starts[first - 1], self._line_starts[last])
        return text.removesuffix("\n").removesuffix("\r")

    def _decode_range(self, start: int, end: int) -> str:
        content = self._content[start:end]
        return (
            content.removeprefix("\ufeff") if isinstance(content, str) else decode_source(content)
        )


_index_source = functools.lru_cache(4)(_IndexedText)


def find_span(uri: str | None, start: Any, end: Any, content: Any) -> Span | None:
    """Return the span from `start` to `end` in `content`, or else in the file `uri`.

    Return None if there is no source, or an offset is not an integer.
    """
    if isinstance(content, bytearray | memoryview):
        content = bytes(content)
    source = _index_source(content) if isinstance(content, str | bytes) else _index_file(uri)
    try:
        start, end = sorted(max(operator.index(offset), 0) for offset in (start, end))
    except TypeError:
        return None
    if source is None:
        return None
    first_line, start_column = source.get_position(start, rounds_up=False)
    last_line, end_column = source.get_position(end, rounds_up=True)
    lines = None
    if content is not None and end - start <= _MAX_SNIPPET_LENGTH:
        lines = source.get_lines(first_line, last_line)
    has_snippet = lines is not None and len(lines) <= _MAX_SNIPPET_LENGTH
    return Span(first_line, start_column, last_line, end_column, lines if has_snippet else None)


def _index_file(uri: str | None) -> _IndexedText | None:
    scope = get_current_scope()
    root = (scope and scope.recorder.source_root) or to_absolute_path()
    path = None if uri is None or is_pseudo_file(uri) else to_local_path(uri, root)
    status = stat_or_none(path) if path and os.path.isabs(path) else None
    return status and _read_and_index(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(4)
def _read_and_index(path: str, *version: int) -> _IndexedText | None:
    """Read and index `path`. `version` is only a part of the cache key."""
    content = read_source_file(path)
    return None if content is None else _IndexedText(content)
