"""Source file reading, and SARIF regions that are clamped to the file and have snippets."""

import functools
import math
import re
import stat
from collections.abc import Sequence

from diagnostics.sarif.io import stat_or_none, suppress_system_errors
from diagnostics.sarif.types import Json

COLUMN_KIND = "utf16CodeUnits"

_MAX_SOURCE_BYTES = 64 * 2**20
_MAX_SNIPPET_LINES = 10
_MAX_SNIPPET_LENGTH = 2000
_LINE_BREAK = re.compile(r"\r\n?|\n")


Position = tuple[int, int]  # Line and column, in characters from 1.


def split_lines(text: str) -> list[str]:
    """Split `text` at CR, LF and CRLF, as editors do; `str.splitlines` has more separators."""
    lines = _LINE_BREAK.split(text) if "\r" in text else text.split("\n")
    return lines if lines[-1] else lines[:-1]


def read_source_file(path: str) -> bytes | None:
    """Return the content of `path`, or None if it is missing, too large, binary or not regular."""
    status = stat_or_none(path)
    if status and stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_SOURCE_BYTES:
        with suppress_system_errors(), open(path, "rb") as file:
            data = file.read()
            return None if b"\0" in data else data
    return None


def decode_source(data: bytes) -> str:
    """Decode `data` as UTF-8, as editors do. Each invalid byte becomes U+FFFD."""
    return data.decode(errors="replace").removeprefix("\ufeff")  # "utf-8-sig" needs an import.


def read_lines(path: str) -> list[str] | None:
    data = read_source_file(path)
    return None if data is None else list(_split_source(data))


@functools.lru_cache(1)
def _split_source(data: bytes) -> list[str]:
    """Decode and split `data`. Cached by content, since a file may change between diagnostics."""
    return split_lines(decode_source(data))


def build_regions(
    source: Sequence[str] | None,
    start: tuple[int | None, int | None],
    end: tuple[int | None, int | None],
    snippet: str | None = None,
) -> Json:
    """Return the `region` and `contextRegion` of a physical location, or `{}` for an invalid line.

    `start` and `end` are 1-based `(line, column)` pairs, in characters. They are clamped to
    `source`, the file's lines, unless that is None.
    """
    (line, column), (end_line, end_column) = start, end
    if line is None:
        return {}
    if end_line is None or end_line < line:
        end_line = line
    if end_line == line and column and end_column and end_column < column:
        column, end_column = end_column, column
    if source is None:
        return {"region": _build_region(line, column, end_line, end_column, snippet)}

    if line > len(source):
        return {}
    if end_line > len(source):
        end_line, end_column = len(source), None
    first_line, last_line = source[line - 1], source[end_line - 1]
    if column and column > len(first_line) + 1:  # The last column is that of the line break.
        column = end_column = None
    if end_column:
        end_column = min(end_column, len(last_line) + 1)
    elif end_line != line:  # Without an endColumn, VS Code uses the first line's length.
        end_column = len(last_line) + 1

    context = None
    if end_line - line < _MAX_SNIPPET_LINES:
        context = "\n".join(source[line - 1 : end_line])
    if context is not None and len(context) <= _MAX_SNIPPET_LENGTH:
        stop = len(context) - len(last_line) + end_column - 1 if end_column else None
        snippet = context[column - 1 if column else 0 : stop]
    else:
        context = None
    column, end_column = (
        _to_utf16_column(column, first_line),
        _to_utf16_column(end_column, last_line),
    )
    properties = {"region": _build_region(line, column, end_line, end_column, snippet)}
    # SARIF 3.29.5: a context region is a proper superset of the region.
    if context and context != snippet:
        properties["contextRegion"] = _build_region(line, None, end_line, None, context)
    return properties


def _to_utf16_column(column: int | None, line: str) -> int | None:
    if column is None or line.isascii():
        return column
    return column + sum(character > "\uffff" for character in line[: column - 1])


def _build_region(
    line: int, column: int | None, end_line: int, end_column: int | None, snippet: str | None
) -> Json:
    region: Json = {"startLine": line}
    if column:
        region["startColumn"] = column
    if end_line != line:
        region["endLine"] = end_line
    if end_column:
        region["endColumn"] = end_column
    if snippet:
        region["snippet"] = {"text": snippet}
    return region


def build_replacement(
    source: Sequence[str] | None,
    start: tuple[int | None, int | None],
    end: tuple[int | None, int | None],
    text: str,
) -> Json | None:
    """Return the SARIF `replacement` that writes `text` from `start` to `end`.

    Return None if `source` has no such region, because a clamped region would replace the wrong
    text.

    VS Code's viewer moves a region's start past the line's indentation, and takes a missing end
    column from the region's first line. The returned edit is an equivalent one that triggers
    neither.
    """
    (line, column), (end_line, end_column) = start, end
    if line is None:
        return None
    if source is not None:
        end_line = max(end_line or line, line)
        if end_line > len(source):
            return None
        past_last = len(source[end_line - 1]) + 1
        first, last = sorted([(line, column or 1), (end_line, end_column or past_last)])
        if (column or 1) > len(source[line - 1]) + 1:
            return None
        start, end, text = _move_edit_out_of_indentation(
            source, first, min(last, (end_line, past_last)), text
        )
    region = build_regions(source, start, end)["region"]
    region.pop("snippet", None)
    return {"deletedRegion": region, "insertedContent": {"text": text}}


def _move_edit_out_of_indentation(
    source: Sequence[str], start: Position, end: Position, text: str
) -> tuple[Position, Position, str]:
    """Return an equivalent `(start, end, text)` that does not start inside the indentation."""
    (line, column), (end_line, end_column) = start, end
    indentation = _get_indentation(source[line - 1])
    if column > len(indentation):
        return start, end, text
    # Extend the edit over the indentation at both ends, to compute the new line's prefix.
    trailing_indentation = _get_indentation(source[end_line - 1])[end_column - 1 :]
    extended_text, extended_end = (
        indentation[: column - 1] + text + trailing_indentation,
        (end_line, end_column + len(trailing_indentation)),
    )
    if extended_text.startswith(indentation):
        return (line, len(indentation) + 1), extended_end, extended_text.removeprefix(indentation)
    if line > 1:  # The indentation changes, so start at the end of the line above.
        return (line - 1, len(source[line - 2]) + 1), extended_end, "\n" + extended_text
    return start, end, text


def _get_indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def find_reversed_end(region: Json) -> tuple[str, str] | None:
    """Return the invalid key and a message if `region` ends before it starts (SARIF 3.30.2)."""
    start = region.get("startLine", 1)
    end = region.get("endLine", start)
    if end < start:
        return "endLine", f"{end} is before startLine {start}"
    if end == start and region.get("endColumn", math.inf) < region.get("startColumn", 1):
        column = region.get("startColumn", 1)
        return "endColumn", f"{region.get('endColumn')} is before startColumn {column}"
    return None


def diagnose_context_region(physical: Json) -> str | None:
    """Return why `contextRegion` is not a proper superset of `region` (SARIF 3.29.5), or None."""
    if "region" not in physical:
        return "contextRegion requires a region"
    region, context = physical["region"], physical["contextRegion"]
    for unit in ("line", "char", "byte"):
        inner, outer = _get_span(region, unit), _get_span(context, unit)
        if inner is None or outer is None:
            continue
        if inner == outer:
            return "contextRegion equals region (enlarge or omit it)"
        # SARIF 3.30.8: without an endColumn, a region extends to the end of its line, which is
        # unknown.
        end = max(inner[0], inner[1][:1]) if math.inf in inner[1] else inner[1]
        if inner[0] < outer[0] or end > outer[1]:
            return "contextRegion does not contain region"
    return None


def _get_span(region: Json, unit: str) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return the start and end of `region` in `unit`s, or None if it does not use that unit."""
    if unit != "line":
        offset = region.get(f"{unit}Offset", -1)
        return ((offset,), (offset + region.get(f"{unit}Length", 0),)) if offset >= 0 else None
    return get_line_span(region) if "startLine" in region else None


def get_line_span(region: Json) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the `(line, column)` at which `region` starts, and that at which it ends."""
    start: tuple[int, int] = region["startLine"], region.get("startColumn", 1)
    return start, (region.get("endLine", start[0]), region.get("endColumn", math.inf))
