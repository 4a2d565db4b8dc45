"""Stores IR snapshots in the page, up to a size limit. Each distinct line is stored once."""

import os
from pathlib import Path

from diagnostics.render.model.locations import SourceDirectory
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.types import Json

_MAX_TOTAL_BYTES = 32 * 2**20
_BYTES_PER_LINE_INDEX = 6
_CONTEXT_LINE_COUNT = 500
_OMITTED_ENTRY = {
    "unavailableReason": "was omitted to limit the page's size; its file is in the log's directory"
}
_UNREADABLE_ENTRY = {"unavailableReason": "was too large, or missing from the log's directory"}


class SnapshotTable:
    """Reads snapshots from their log's directory, in request order, up to `_MAX_TOTAL_BYTES`."""

    def __init__(self) -> None:
        self.entries: list[Json] = []
        self._indexes: dict[tuple[Path | None, str], int] = {}
        self._line_indexes: dict[str, int] = {}
        self._total_bytes = 0
        self._is_full = False

    @property
    def lines(self) -> list[str]:
        return [escape_controls(line.expandtabs(4)) for line in self._line_indexes]

    def add_snapshot(self, directory: Path | None, path: str, line: int | None = None) -> int:
        """Return the index of the snapshot at `path` in `directory`, and read it if it is new.

        If the snapshot exceeds the size limit, only the lines around `line` are stored.
        """
        if (directory, path) not in self._indexes:
            self._indexes[directory, path] = len(self.entries)
            name = escape_controls(os.path.basename(path))
            self.entries.append({"name": name} | self._read_entry(directory, path, line))
        return self._indexes[directory, path]

    def _read_entry(self, directory: Path | None, path: str, line: int | None) -> Json:
        if self._is_full and line is None:
            return _OMITTED_ENTRY
        lines = None if directory is None else SourceDirectory(directory).read_lines(path)
        if lines is None:
            return _UNREADABLE_ENTRY
        if self._reserve_space(lines):
            return self._build_entry(lines, 0, len(lines))
        self._is_full = True
        if line is not None:
            start = max(min(line, len(lines)) - _CONTEXT_LINE_COUNT, 0)
            if self._reserve_space(excerpt := lines[start : line + _CONTEXT_LINE_COUNT]):
                return self._build_entry(excerpt, start, len(lines))
        return _OMITTED_ENTRY

    def _reserve_space(self, lines: list[str]) -> bool:
        """Add the size of `lines` to the total, or return False if that would exceed the limit."""
        new_lines = set(lines).difference(self._line_indexes)
        size = sum(map(len, new_lines)) + _BYTES_PER_LINE_INDEX * len(lines)
        is_within_limit = self._total_bytes + size <= _MAX_TOTAL_BYTES
        self._total_bytes += size * is_within_limit
        return is_within_limit

    def _build_entry(self, lines: list[str], offset: int, line_count: int) -> Json:
        """Build the entry for `lines`, which start at `offset` of the snapshot's `line_count`."""
        line_indexes = [
            self._line_indexes.setdefault(line, len(self._line_indexes)) for line in lines
        ]
        return {"lineIndexes": line_indexes, "offset": offset, "lineCount": line_count}
