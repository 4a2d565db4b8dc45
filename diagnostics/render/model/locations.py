"""Resolution of a SARIF location to its display position, its label and its source span."""

import functools
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from diagnostics.render.cells import cell_len
from diagnostics.sarif.reader import RunReader, is_in_ir
from diagnostics.sarif.regions import read_lines, read_source_file, split_lines
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import File, get_item

_FILE_CACHE_SIZE = 64
_NEARBY_LINE_COUNT = 8  # On either side of a span's first and last line.
_MAX_DISPLAY_LINE_LENGTH = 100_000
_MAX_NESTING = 12
_NO_LINES = range(0)
_TRUNCATION_PREFIX = "… "  # Replaces the start of a line that the log does not quote.


class SpanEdge(NamedTuple):
    """A position: a 1-based `line`, and a 0-based character `offset` in it."""

    line: int
    offset: int


class SourceSpan(NamedTuple):
    """A region, with the available source lines around its start and end."""

    start: SpanEdge
    end: SpanEdge
    lines: tuple[tuple[int, str], ...]
    context: range = range(0)
    """The line numbers of the context region in the log."""
    is_numbered: bool = True


class ResolvedLocation(NamedTuple):
    """A location with its references resolved. Any field may be empty."""

    path: str = ""
    position: str = ""
    """The `path:line:column` text, which terminals and editors turn into a link."""
    function: str = ""
    message: str = ""
    span: SourceSpan | None = None
    nesting: int | None = None
    """The depth in a tree of notes or flow locations; None if it is not in one."""
    is_in_ir: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.position or self.function or self.message or self.span)

    @property
    def is_label(self) -> bool:
        """Whether, as a related location, it is rendered as a label in the result's excerpt."""
        return self.span is not None and self.nesting is None and not self.is_in_ir


class SourceDirectory:
    """Cached reading of files, restricted to one directory because a log may contain any path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._root = os.path.join(os.path.realpath(path), "")
        self.read_lines = functools.lru_cache(_FILE_CACHE_SIZE)(self._read_lines_uncached)
        self.read_bytes = functools.lru_cache(_FILE_CACHE_SIZE)(self._read_bytes_uncached)
        self._unreadable: set[str] = set()  # Unbounded, since a log may name many absent files.

    def _read_lines_uncached(self, path: str) -> list[str] | None:
        real_path = None if path in self._unreadable else self._resolve_path(path)
        if (lines := read_lines(real_path) if real_path else None) is None:
            self._unreadable.add(path)
        return lines

    def _read_bytes_uncached(self, path: str) -> bytes | None:
        real_path = self._resolve_path(path)
        return read_source_file(real_path) if real_path else None

    def _resolve_path(self, path: str) -> str | None:
        """Return the real path of `path`, or None if it is invalid or outside the directory."""
        # On Windows, merely resolving //host/share would contact that host.
        if path.replace("\\", "/").startswith("//"):
            return None
        try:
            real_path = os.path.realpath(os.path.join(self._root, path))
        except OSError, ValueError:
            return None
        return real_path if real_path.startswith(self._root) else None


class _Text(NamedTuple):
    """Consecutive lines of a file, starting at the line number `first`."""

    first: int
    lines: Sequence[str]
    missing_columns: int = 0
    """The number of unknown leading columns of the first line, which a prefix replaces."""

    @property
    def line_numbers(self) -> range:
        return range(self.first, self.first + len(self.lines))

    def get_line(self, line_number: int) -> str:
        index = line_number - self.first
        return self.lines[index] if 0 <= index < len(self.lines) else ""

    def map_column(self, line_number: int, column: int) -> int:
        """Convert a `column` of the file to a column of the stored text of `line_number`."""
        is_truncated = self.missing_columns and line_number == self.first
        return (
            max(column - self.missing_columns, 1) + len(_TRUNCATION_PREFIX)
            if is_truncated
            else column
        )


_NO_TEXT = _Text(1, ())


class LocationResolver:
    """Reads the locations of one run, with source from the log or the working directory."""

    def __init__(self, reader: RunReader, working_directory: SourceDirectory) -> None:
        self._reader = reader
        self._working_directory = working_directory
        self._counts_utf16 = reader.run.get("columnKind") != "unicodeCodePoints"
        self._encode_source = functools.lru_cache(_FILE_CACHE_SIZE)(_encode_with_line_offsets)
        self._split_lines = functools.lru_cache(_FILE_CACHE_SIZE)(split_lines)
        self._files_without_source: set[tuple[File | None, int | None]] = set()
        """Each file, with its artifact index, that is neither embedded nor readable."""

    def resolve(self, location: Json, result: Json | None = None) -> ResolvedLocation:
        physical = self.convert_offsets(location.get("physicalLocation", {}))
        file, region = self._reader.resolve_file(physical), physical.get("region", {})
        message = location.get("message") or region.get("message")
        return ResolvedLocation(
            file.path if file else "",
            _format_position(file, region),
            self._get_function_name(location) if "logicalLocations" in location else "",
            self._reader.format_message(message, result) if message else "",
            self._resolve_span(physical, region, file),
            get_nesting_level(location["properties"]) if "properties" in location else None,
            is_in_ir(physical),
        )

    def _get_function_name(self, location: Json) -> str:
        """Return the name of the first logical location that is neither a pass nor a node."""
        for kind, logical_location in self.get_logical_locations(location).items():
            if kind not in ("pass", "node"):
                return get_full_name(logical_location)
        return ""

    def resolve_physical_location(
        self, physical: Json, neighbours: Iterable[Json]
    ) -> ResolvedLocation:
        """Resolve `physical`, such as a fix's location, preferring source from `neighbours`."""
        physical = self.convert_offsets(physical)
        region, file = physical.get("region", {}), self._reader.resolve_file(physical)
        for neighbour in neighbours:
            full_lines = _get_context_text(neighbour) or self._get_full_line_snippet(neighbour)
            if full_lines and full_lines.missing_columns:
                continue
            if full_lines and self._reader.resolve_file(neighbour) == file:
                first, last = _get_line_range(region)
                if first in full_lines.line_numbers and last in full_lines.line_numbers:
                    span = self._build_span(full_lines, region)
                    return ResolvedLocation(
                        file.path if file else "", self.format_position(physical), span=span
                    )
        # A file that was edited after the run is not used for any location of the result.
        is_stale = any(
            self._reader.resolve_file(neighbour) == file
            and not _matches_snippets(self._read_file_text(physical, file), neighbour)
            for neighbour in neighbours
        )
        resolved = self.resolve({"physicalLocation": physical})
        if resolved.span and not is_stale:
            return resolved
        position = resolved.position
        if file and "endColumn" in region:  # Without source to underline, show the end position.
            position += f"-{_get_line_range(region)[1]}:{region['endColumn']}"
        return resolved._replace(position=position, span=None)

    def format_position(self, physical: Json) -> str:
        region = self.convert_offsets(physical).get("region", {})
        return _format_position(self._reader.resolve_file(physical), region)

    def get_logical_locations(self, location: Json) -> dict[str, Json]:
        """Return the first named logical location of each kind in `location`, keyed by kind."""
        by_kind: dict[str, Json] = {}
        for logical in location.get("logicalLocations", ()):
            shared = get_item(self._reader.run.get("logicalLocations", []), logical.get("index"))
            if get_full_name(merged := shared | logical):
                by_kind.setdefault(merged.get("kind", ""), merged)
        return by_kind

    def convert_offsets(self, physical: Json) -> Json:
        """Return `physical` with lines and columns added if its region has only offsets."""
        region = physical.get("region", {})
        if region.get("startLine", 0) > 0:
            return physical
        unit = next(
            (unit for unit in ("char", "byte") if region.get(f"{unit}Offset", -1) >= 0), None
        )
        if unit is None or (source := self._read_file_data(physical)) is None:
            return physical
        codec, size = "utf-8", 1
        if unit == "char":
            codec, size = ("utf-16-le", 2) if self._counts_utf16 else ("utf-32-le", 4)
        data, starts = self._encode_source(source, codec)
        start = region[f"{unit}Offset"] * size
        if start > len(data):
            return physical
        end = min(start + max(region.get(f"{unit}Length", 0), 0) * size, len(data))
        lines: Json = {}
        for edge, offset in (("start", start), ("end", end)):
            line = lines[f"{edge}Line"] = bisect_right(starts, offset)
            before = data[starts[line - 1] : offset].decode(codec, "ignore").strip("\ufeff\r")
            lines[f"{edge}Column"] = self._get_column_offsets(before)[-1] + 1
        return physical | {"region": region | lines}

    def _resolve_span(self, physical: Json, region: Json, file: File | None) -> SourceSpan | None:
        """Return the span of `region`, with source from its context, its file or its snippet."""
        first, last = _get_line_range(region)
        if first < 1:
            return _build_snippet_span(_get_snippet_lines(region), 1, is_numbered=False)
        context = _get_context_text(physical)
        context_lines = context.line_numbers if context else _NO_LINES
        if (
            context
            and first in context_lines
            and last in context_lines
            and not context.missing_columns
        ):
            return self._build_span(context, region, context_lines)
        text = self._read_file_text(physical, file)
        # If the file was edited after the run, the log's snippets have priority.
        if text.lines and first <= len(text.lines) + 1 and _matches_snippets(text, physical):
            is_at_end = region.get("startColumn") == 1 == region.get("endColumn")
            if first in text.line_numbers or is_at_end:
                return self._build_span(text, region, context_lines)
        if context and first in context_lines:
            return self._build_span(context, region, context_lines)
        snippet_lines, start_column = _get_snippet_lines(region), region.get("startColumn", 1)
        has_columns = start_column > 1 or "endColumn" in region
        if not has_columns and len(snippet_lines) == 1:
            line = snippet_lines[0]
            return SourceSpan(SpanEdge(first, 0), SpanEdge(first, len(line)), ((first, line),))
        if full_lines := self._get_full_line_snippet(physical):
            return self._build_span(full_lines, region)
        return _build_snippet_span(snippet_lines, first, is_truncated=start_column > 1)

    def _get_full_line_snippet(self, physical: Json) -> _Text | None:
        """Return the region's snippet if it consists of full lines, and otherwise None.

        A snippet should be exactly the region's text, but many tools write full lines.
        """
        region = physical.get("region", {})
        lines, (first, last) = _get_snippet_lines(region), _get_line_range(region)
        if not lines or first < 1:
            return None
        start, end = region.get("startColumn", 1), region.get("endColumn")
        length = self._get_column_offsets(lines[0])[-1]
        if first == last and end is not None:
            has_full_lines = length >= end - 1 and length != end - start
        else:
            has_full_lines = start <= length and lines[0][:1].isspace()
        return _Text(first, lines) if has_full_lines or start <= 1 else None

    def _build_span(self, text: _Text, region: Json, context: range = _NO_LINES) -> SourceSpan:
        first, last = _get_line_range(region)
        start_column, end_column = region.get("startColumn"), region.get("endColumn")
        line_numbers = text.line_numbers
        if last > line_numbers.stop or (last == line_numbers.stop and end_column != 1):
            last, end_column = line_numbers.stop - 1, None
        first_line, last_line = text.get_line(first), text.get_line(last)
        start = (
            self._column_to_offset(first_line, text.map_column(first, start_column))
            if start_column
            else 0
        )
        end = (
            self._column_to_offset(last_line, text.map_column(last, end_column))
            if end_column
            else len(last_line)
        )
        nearby_numbers = {
            line_number
            for edge in {first, last}
            for line_number in range(
                max(edge - _NEARBY_LINE_COUNT, text.first),
                min(edge + _NEARBY_LINE_COUNT + 1, line_numbers.stop),
            )
        }
        lines = tuple(
            [
                (line_number, text.lines[line_number - text.first])
                for line_number in sorted(nearby_numbers)
            ]
        )
        begin = SpanEdge(first, start)
        return SourceSpan(begin, max(begin, SpanEdge(last, end)), lines, context)

    def _column_to_offset(self, line: str, column: int) -> int:
        if line.isascii() and not self._reader.tab_stop:
            return min(max(column - 1, 0), len(line))
        return max(
            bisect_right(self._get_column_offsets(line[: max(column, 0) * 2]), column - 1) - 1, 0
        )

    def _get_column_offsets(self, line: str) -> Sequence[int]:
        """Return the number of the tool's columns before each character of `line` and its end."""
        tab_stop = self._reader.tab_stop if len(line) < _MAX_DISPLAY_LINE_LENGTH else None
        if not tab_stop and (line.isascii() or not self._counts_utf16):
            return range(len(line) + 1)
        edges = [0]
        for character in line:
            if not tab_stop:
                width = 1 + (character > "\uffff")
            else:
                width = (
                    tab_stop - edges[-1] % tab_stop if character == "\t" else cell_len(character)
                )
            edges.append(edges[-1] + width)
        return edges

    def _read_file_text(self, physical: Json, file: File | None) -> _Text:
        key = file, physical.get("artifactLocation", {}).get("index")
        if key in self._files_without_source:
            return _NO_TEXT
        if (embedded := self._get_embedded_text(physical)) is not None:
            return _Text(1, self._split_lines(embedded))
        for path in self._iter_candidate_paths(physical):
            if lines := self._working_directory.read_lines(path):
                return _Text(1, lines)
        self._files_without_source.add(key)
        return _NO_TEXT

    def _read_file_data(self, physical: Json) -> bytes | str | None:
        if (embedded := self._get_embedded_text(physical)) is not None:
            return embedded
        return next(
            filter(
                None, map(self._working_directory.read_bytes, self._iter_candidate_paths(physical))
            ),
            None,
        )

    def _get_embedded_text(self, physical: Json) -> str | None:
        artifact = get_item(
            self._reader.run.get("artifacts", []), physical.get("artifactLocation", {}).get("index")
        )
        if (
            not artifact
            and self._artifacts_with_contents
            and (file := self._reader.resolve_file(physical))
        ):
            artifact = self._artifacts_with_contents.get(file.resolved, {})
        text: str | None = artifact.get("contents", {}).get("text")
        return text

    @functools.cached_property
    def _artifacts_with_contents(self) -> dict[str, Json]:
        """The embedded artifacts by resolved path. gcc refers to them by URI, without an index."""
        return {
            file.resolved: artifact
            for artifact in self._reader.run.get("artifacts", ())
            if "contents" in artifact
            and (file := self._reader.files.resolve(artifact.get("location", {})))
        }

    def _iter_candidate_paths(self, physical: Json) -> Iterator[str]:
        if file := self._reader.resolve_file(physical):
            yield file.resolved
            # For a log from another checkout, try the path relative to the root.
            yield file.portable


def _format_position(file: File | None, region: Json) -> str:
    """Return `path:line:column`, without the fields that `region` lacks, or "" with no `file`."""
    if file is None:
        return ""
    line, column = region.get("startLine", 0), region.get("startColumn", 0)
    if line > 0:
        return f"{file.path}:{line}:{column}" if column > 0 else f"{file.path}:{line}"
    for key, unit in (("charOffset", "character"), ("byteOffset", "byte")):
        if region.get(key, -1) >= 0:
            return f"{file.path} ({unit} offset {region[key]})"
    return file.path


def get_full_name(logical_location: Json) -> str:
    return str(logical_location.get("fullyQualifiedName") or logical_location.get("name") or "")


def get_nesting_level(owner: Json) -> int | None:
    """Return the `nestingLevel` of a flow location, or of a property bag from gcc or MSVC."""
    level = owner.get("nestingLevel")
    return min(max(level, 0), _MAX_NESTING) if isinstance(level, int) else None


def _encode_with_line_offsets(source: bytes | str, codec: str) -> tuple[bytes, list[int]]:
    """Return `source` encoded with `codec`, and the byte offset of each line's start."""
    data = source if isinstance(source, bytes) else source.encode(errors="replace")
    lines = data.splitlines(keepends=True)
    has_last_line = not lines or not lines[-1].endswith((b"\n", b"\r"))
    if codec != "utf-8":
        lines = [line.decode("utf-8-sig", "replace").encode(codec) for line in lines]
    return b"".join(lines), [0, *accumulate(map(len, lines[: len(lines) - has_last_line]))]


def _get_line_range(region: Json) -> tuple[int, int]:
    first = region.get("startLine", 0)
    return first, max(region.get("endLine", 0), first)


def _get_snippet_lines(region: Json) -> list[str]:
    return split_lines(region.get("snippet", {}).get("text", ""))


def _get_context_text(physical: Json) -> _Text | None:
    """Return the context region's text, which may start mid-line (SARIF 3.29.5), or None."""
    if "contextRegion" not in physical:
        return None
    context, region = physical["contextRegion"], physical.get("region", {})
    lines, first = _get_snippet_lines(context), context.get("startLine", 0)
    if not lines or first < 1:
        return None
    missing_columns = context.get("startColumn", 1) - 1
    if missing_columns < 1 or _snippet_starts_at_line_start(context, region):
        return _Text(first, lines)
    if region.get("startLine") == first and region.get("startColumn", 1) <= missing_columns:
        return None  # The context does not contain the region's start.
    return _Text(first, [_TRUNCATION_PREFIX + lines[0], *lines[1:]], missing_columns)


def _snippet_starts_at_line_start(context: Json, region: Json) -> bool:
    """Return whether the snippet of `context` starts at column 1 despite its `startColumn`."""
    (line, *remaining_lines), start = _get_snippet_lines(context), context["startColumn"]
    if region.get("startLine") == context["startLine"] and (
        region_lines := _get_snippet_lines(region)
    ):
        offset = region.get("startColumn", 1) - 1
        return line.startswith(region_lines[0], offset) and not line.startswith(
            region_lines[0], offset - start + 1
        )
    return not remaining_lines and len(line) >= context.get("endColumn", len(line) + 2) - 1


def _matches_snippets(file: _Text, physical: Json) -> bool:
    """Return whether `file` still contains the text of the snippets in `physical`."""
    for region in (physical.get("region", {}), physical.get("contextRegion", {})):
        lines, first = _get_snippet_lines(region), region.get("startLine", 0)
        if lines and first > 0 and lines[0].strip() not in file.get_line(first):
            return False
    return True


def _build_snippet_span(
    lines: list[str], first: int, *, is_truncated: bool = False, is_numbered: bool = True
) -> SourceSpan | None:
    """Return the span of a region whose only available source is its snippet, `lines`."""
    if not lines:
        return None
    lines = [_TRUNCATION_PREFIX * is_truncated + lines[0], *lines[1:]]
    end = SpanEdge(first + len(lines) - 1, len(lines[-1]))
    numbered = tuple(enumerate(lines, first))
    return SourceSpan(
        SpanEdge(first, len(_TRUNCATION_PREFIX) * is_truncated),
        end,
        numbered,
        is_numbered=is_numbered,
    )
