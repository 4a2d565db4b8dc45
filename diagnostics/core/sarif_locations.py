"""SARIF locations, validated against the files that they refer to."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import quote

from diagnostics.core.ir_diff import IrChange
from diagnostics.core.locations import FrozenLocation, SourceLines
from diagnostics.credentials import redact
from diagnostics.sarif import messages, regions, uris
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import LOG_DIRECTORY_BASE

_Position = tuple[int | None, int | None]  # A line and a column.
_LINE_KEYS = ("startLine", "endLine")


class SidecarFiles(NamedTuple):
    """The files that a log refers to by a path relative to its directory."""

    log_directory: str = ""
    snapshot_directory: str | None = None
    reproducers: Mapping[str, str] = {}  # By their absolute path.


NO_SIDECAR_FILES = SidecarFiles()


class LocationBuilder:
    """Builds the locations of one save, and reads each file once. Its results may be shared."""

    def __init__(self, source_root: str, sidecar_files: SidecarFiles) -> None:
        self._source_root = source_root
        self._snapshot_directory = sidecar_files.snapshot_directory
        self.reproducers = sidecar_files.reproducers
        self._get_file = functools.lru_cache(256)(self._read_file)
        self.get_location = functools.lru_cache(4096)(self.build_location)

    def build_physical_location(self, location: FrozenLocation) -> Json | None:
        """Return the SARIF `physicalLocation` of `location`, or None if it has no source."""
        if (resolved := self._resolve_source(location)) is None:
            return None
        artifact, source, line_offset = resolved
        start, end = _get_endpoints(location, line_offset)
        if source is not None and start[0] == len(source) + 1:  # A lexer's end-of-file position.
            source = source or [""]
            start = end = len(source), len(source[-1]) + 1
        snippet = location.snippet if line_offset is None else None
        built = regions.build_regions(source, start, end, snippet)
        if line_offset is not None and source is not None and "snippet" not in built["region"]:
            # At any length, because no file has this text.
            built |= _build_context_region(source, built["region"])
        if line_offset:
            built = {key: _shift_region(region, line_offset) for key, region in built.items()}
        return {"artifactLocation": artifact, **_redact_snippets(built)}

    def build_artifact_change(self, location: FrozenLocation, text: str) -> Json | None:
        """Return the `artifactChange` that writes `text` at `location`, or None if out of range."""
        if (resolved := self._resolve_source(location)) is None:
            return None
        artifact, source, line_offset = resolved
        if (
            edit := regions.build_replacement(source, *_get_endpoints(location, line_offset), text)
        ) is None:
            return None
        edit["deletedRegion"] = _shift_region(edit["deletedRegion"], line_offset)
        return {"artifactLocation": artifact, "replacements": [edit]}

    def format_file_and_line(self, uri: str, line: int | None) -> str:
        """Return `path:line`, with a path relative to the source root if it is inside it."""
        path = None if uris.is_pseudo_file(uri) else uris.to_local_path(uri, self._source_root)
        name = (path and uris.get_path_from_root(self._source_root, path)) or uri
        return f"{name}:{line}" if line else name

    def get_snapshot_path(self, file_name: str) -> str | None:
        return self._snapshot_directory and f"{self._snapshot_directory}/{file_name}"

    def build_snapshot_location(self, ir: IrChange, message: str) -> Json | None:
        """Return the location of `ir.line` in the output snapshot, or None if that is not saved."""
        path = ir.after and self.get_snapshot_path(ir.after.file_name)
        if ir.after is None or not path:
            return None
        lines = regions.split_lines(ir.after.decompress().decode())
        region = regions.build_regions(
            lines, (min(ir.line, len(lines)) or None, None), (None, None)
        )
        artifact = {"uri": path, "uriBaseId": LOG_DIRECTORY_BASE}
        physical = {"artifactLocation": artifact, **_redact_snippets(region)}
        return {"physicalLocation": physical, "message": messages.build_label(message)}

    def build_location(
        self, location: FrozenLocation, pass_path: tuple[str, str] | None = None
    ) -> Json:
        """Return the SARIF `location`. `pass_path` is the name and the path of its pass."""
        built: Json = {}
        logical = []
        if pass_path is not None:
            logical.append(build_pass_location(*pass_path))
        if location.logical_name:
            logical.append({"fullyQualifiedName": redact(location.logical_name), "kind": "node"})
        if location.function:
            logical.append({"fullyQualifiedName": location.function, "kind": "function"})
        if physical := self.build_physical_location(location):
            built["physicalLocation"] = physical
        elif location.uri:
            name = f"{location.uri}:{location.line}" if location.line else location.uri
            logical.append({"fullyQualifiedName": redact(name), "kind": "module"})
        if logical:
            built["logicalLocations"] = logical
        if text := location.message or (None if physical else location.snippet):
            built["message"] = messages.build_label(redact(text))
        return built

    def _resolve_source(
        self, location: FrozenLocation
    ) -> tuple[Json, list[str] | None, int | None] | None:
        """Return the artifact of `location`, its source lines, and their offset in the file.

        The offset is None if the lines are those of the file, and not those of the snippet.
        """
        if location.uri is None:
            return None
        lines, line_offset = _get_complete_lines(location), (location.line or 1) - 1
        if uris.is_pseudo_file(location.uri):
            is_displayable = lines and (
                type(location.snippet) is SourceLines or not location.function
            )
            name = quote(location.uri, safe="", errors="replace")
            return ({"uri": name}, lines, line_offset) if is_displayable else None
        (artifact, file_lines), end_index = (
            self._get_file(location.uri),
            line_offset + len(lines or ()),
        )
        if lines is None or (
            file_lines is not None
            and (
                type(location.snippet) is not SourceLines
                or lines == file_lines[line_offset:end_index]
            )
        ):
            return artifact, file_lines, None
        return artifact, lines, line_offset

    def _read_file(self, uri: str) -> tuple[Json, list[str] | None]:
        path = uris.to_local_path(uri, self._source_root)
        source = regions.read_lines(path) if path and os.path.isabs(path) else None
        return uris.build_artifact_location(redact(uri), self._source_root), source


def _get_complete_lines(location: FrozenLocation) -> list[str] | None:
    """Return the snippet's lines if they are complete lines, and not only the spanned text."""
    if location.snippet is None or not location.line or not location.start_column:
        return None
    line_count = max((location.end_line or 0) - location.line, 0) + 1
    lines = regions.split_lines(location.snippet + "\n")
    if type(location.snippet) is SourceLines:
        return lines
    first_line, last_line = lines[0], lines[min(line_count, len(lines)) - 1]
    end_column = location.end_column or location.start_column
    is_only_span = location.start_column > 1 and len(last_line) == end_column - (
        line_count > 1 or location.start_column
    )
    # A span may include the line break.
    is_in_range = (
        len(lines) >= line_count
        and location.start_column <= len(first_line) + 1
        and end_column <= len(last_line) + 2
    )
    return lines[:line_count] if is_in_range and not is_only_span else None


def _get_endpoints(
    location: FrozenLocation, line_offset: int | None
) -> tuple[_Position, _Position]:
    """Return the start and the end of `location`, with `line_offset` subtracted from each line."""
    line, end_line = (
        line_number and line_number - (line_offset or 0)
        for line_number in (location.line, location.end_line)
    )
    return (line, location.start_column), (end_line, location.end_column)


def _build_context_region(lines: list[str], region: Json) -> Json:
    """Return `lines` as a `contextRegion`, or as the snippet of `region` if it spans them all."""
    text = "\n".join(lines)
    full_region: Json = {"startLine": 1, **({"endLine": len(lines)} if len(lines) > 1 else {})}
    spans_all_lines = region.get("startColumn") == 1 and region.get("endColumn", 0) > len(lines[-1])
    key, region = ("region", region) if spans_all_lines else ("contextRegion", full_region)
    return {key: {**region, "snippet": {"text": text}}} if text else {}


def _redact_snippets(regions_by_key: Json) -> Json:
    """Mask credentials in the snippets of `region` and `contextRegion`, keeping the columns."""
    snippets = {
        key: region["snippet"]["text"]
        for key, region in regions_by_key.items()
        if "snippet" in region
    }
    if not snippets:
        return regions_by_key
    masked = {key: redact(text, preserve_columns=True) for key, text in snippets.items()}
    if masked == snippets:
        return regions_by_key
    # The region alone may lack the name that identifies its text as a credential.
    if len(snippets) == 2 and (offset := snippets["contextRegion"].find(snippets["region"])) >= 0:
        masked["region"] = masked["contextRegion"][offset : offset + len(snippets["region"])]
    return {
        key: region | {"snippet": {"text": masked[key]}} if key in masked else region
        for key, region in regions_by_key.items()
    }


def _shift_region(region: Json, line_offset: int | None) -> Json:
    return region | {
        key: region[key] + line_offset for key in _LINE_KEYS if line_offset and key in region
    }


def build_pass_location(name: str, path: str) -> Json:
    return {"name": name, "fullyQualifiedName": path, "kind": "pass"}


def deduplicate(items: Iterable[Json | None]) -> list[Json]:
    """Return the non-empty `items` without duplicates, which the schema forbids in most lists."""
    return list({repr(item): item for item in items if item}.values())
