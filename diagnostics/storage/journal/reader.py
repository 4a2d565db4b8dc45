"""Reading of a journal. Each line is validated against the schema, and skipped if invalid."""

import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from diagnostics.sarif.errors import UnreadableError, quote
from diagnostics.sarif.io import MAX_SIZE, decode_text, parse_json, prefix_errors, read_source
from diagnostics.sarif.schema import Validator, load_schema
from diagnostics.sarif.types import Json
from diagnostics.storage.journal.files import FIRST_BYTES
from diagnostics.storage.journal.writer import FORMAT

_BATCH_SIZE = 256
_STACK_DUMP_PREFIXES = (b"Current thread 0x", b"Thread 0x", b"Stack (most recent")


class JournalFile:
    """A journal on disk, whose `header` has been read.

    The constructor raises `UnreadableError` if the file is not a journal or has a newer format.
    """

    def __init__(self, path: str, max_size: int = MAX_SIZE) -> None:
        self.path = path
        self._max_size = max_size
        self._invalid_line_numbers: list[int] = []
        self._last_line_number = 0
        self.stack_dump = ""
        """What `faulthandler` appended when a worker received SIGTERM. `read_entries` sets it."""
        self.header = self._read_header()

    def read_entries(self) -> Iterator[Json]:
        """Yield each valid entry after the header."""
        lines = self._read_lines()
        next(lines)
        self._invalid_line_numbers, self.stack_dump = [], ""
        for (self._last_line_number, line), entry in _parse_in_batches(lines):
            is_in_dump = bool(self.stack_dump) and not line.startswith(b"{")
            if line.startswith(_STACK_DUMP_PREFIXES):
                self.stack_dump += "\n" + line.decode(errors="replace")
            elif is_in_dump:
                self.stack_dump += line.decode(errors="replace")
            elif entry is None or entry["kind"] == "journal":
                self._invalid_line_numbers.append(self._last_line_number)
            else:
                yield entry

    def describe_damage(self) -> str | None:
        """Describe the lines that `read_entries` skipped, or return None if it skipped none."""
        if not self._invalid_line_numbers:
            return None
        first_line_number, count = self._invalid_line_numbers[0], len(self._invalid_line_numbers)
        if first_line_number == self._last_line_number:
            return f"its last line ({first_line_number}) is truncated, and was skipped"
        suffix = f", as were {count - 1:,} more" if count > 1 else ""
        return f"line {first_line_number} is corrupt, and was skipped{suffix}"

    def _read_lines(self) -> Iterator[tuple[int, bytes]]:
        """Return an iterator over the line number and content of each non-blank line."""
        with prefix_errors(self.path):
            data = read_source(self.path, self._max_size)
            # Decode an unmodified journal line by line, so that a truncated UTF-8 sequence
            # invalidates only its own line.
            if not data.startswith(FIRST_BYTES):
                data = decode_text(data).encode()
        return (
            (line_number, line)
            for line_number, line in enumerate(io.BytesIO(data), 1)
            if not line.isspace()
        )

    def _read_header(self) -> Json:
        _, line = next(self._read_lines(), (0, b""))
        [header] = _parse_entries([line])
        if header is not None and header["kind"] == "journal":
            return header
        cause = "not a valid journal: line 1 is not a journal header"
        if not line or (line.startswith(FIRST_BYTES[: len(line)]) and b"}" not in line):
            cause = "the journal is empty: its process terminated before writing the header"
        elif (entry := _parse_object(line)) and entry.get("kind") == "journal":
            cause = "the journal header on line 1 is corrupt"
            if entry.get("format") != FORMAT:
                format_version = quote(entry.get("format"))
                cause = (
                    f"expected journal format {FORMAT}, got {format_version} "
                    "(upgrade sarif-diagnostics)"
                )
        raise UnreadableError(f"{self.path}: {cause}")


def _parse_object(line: bytes) -> Json | None:
    """Return the JSON object in `line`, or None if it has anything else."""
    try:
        value, _ = parse_json(line.decode())
    except UnicodeDecodeError, UnreadableError:
        return None
    return value if isinstance(value, dict) else None


def _parse_in_batches(
    lines: Iterator[tuple[int, bytes]],
) -> Iterator[tuple[tuple[int, bytes], Json | None]]:
    """Yield each of the numbered `lines` with its entry, which is None if it is invalid."""
    for batch in itertools.batched(lines, _BATCH_SIZE, strict=False):
        yield from zip(batch, _parse_entries([line for _, line in batch]), strict=True)


def _parse_entries(lines: Sequence[bytes]) -> list[Json | None]:
    """Return the entry in each of `lines`, or None if it does not match the journal schema.

    The entries of one kind are validated together, because each validation makes system calls.
    """
    entries: list[Json | None] = [None] * len(lines)
    candidates: dict[str, dict[int, Json]] = {kind: {} for kind in _get_validators()}
    for index, entry in enumerate(map(_parse_object, lines)):
        if entry is not None and isinstance(kind := entry.get("kind"), str) and kind in candidates:
            candidates[kind][index] = entry
    for kind, by_index in candidates.items():
        validator = _get_validators()[kind]
        are_all_valid = not by_index or validator.is_valid(list(by_index.values()))
        for index, entry in by_index.items():
            if are_all_valid or validator.is_valid([entry]):
                entries[index] = entry
    return entries


@functools.cache
def _get_validators() -> dict[str, Any]:
    """Return a validator for a list of entries of each `kind`, which is faster than trying all."""
    schema = load_schema("journal.schema.json")
    common_keywords = {key: schema[key] for key in ("$schema", "$defs")}
    return {
        kind["$ref"].rpartition("/")[2]: Validator(common_keywords | {"items": kind})
        for kind in schema["oneOf"]
    }
