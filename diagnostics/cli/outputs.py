"""Protection against overwriting the wrong file with `-o`.

A command may overwrite only a file of the kind that it writes, and never one of its inputs. The
kind is detected from the head and tail of the file, so the cost does not depend on its size.
"""

import contextlib
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import IO, NamedTuple

from diagnostics.cli.errors import CommandError
from diagnostics.sarif.io import GZIP_MAGIC, GZIP_WBITS, LOG_SUFFIXES, is_stream

EMPTY_PATH_MESSAGE = "the path is empty (is a shell variable unset?)"

_SAMPLE_BYTES = 2**16
_MAX_DECOMPRESSED_BYTES = 2**22
_LOG_PREFIX = '{\n  "$schema": "https://docs.oasis-open.org/sarif/'
_COUNTS_PATTERN = (
    r"(no errors or warnings|no diagnostics|no findings|[\d,]+ (error|warning|note)s?)"
)
_RUNS_PATTERN = r"(.* (died|failed first); )?([Tt]he|[\d,]+( of [\d,]+)?) runs?"
_VERDICT_PATTERN = (
    r"(The run finished with|The log has no runs:"
    rf"|{_RUNS_PATTERN} (failed|succeeded|finished|was|were)[^:\n]*:) {_COUNTS_PATTERN}"
)
_CONCISE_LINE = r"[^\n:]+: (?:error|warning|note|info): .*+"  # The line of a notification.
_CONCISE_LINE_WITH_ID = r"(?=.{,1000}?\b(?:error|warning|note|info|suppressed): ).* \[[^-\s]\S*\]\n"
_COLOR_CODE = r"\x1b\[[\d;]*m"


class FileSample(NamedTuple):
    """The path of a file, and the decoded text of its head and tail."""

    name: str
    head: str
    tail: str


class FileKind(NamedTuple):
    """An output format, with a predicate that recognizes an existing file in that format."""

    description: str
    matches: Callable[[FileSample], object]


def _is_log(sample: FileSample) -> bool:
    """Return whether `sample` has two of: SARIF keys, a JSON start, a log's file extension.

    Two suffice, so that a corrupt log or one with another extension is recognized. A truncated
    prefix of a log that this library writes is recognized too.
    """
    text = sample.head + sample.tail
    has_sarif_keys = re.search(r'"\$schema"\s*:\s*"[^"]*sarif', text) or (
        re.search(r'"runs"\s*:\s*(\[|null)', text)
        and re.search(r'"version"\s*:\s*"2\.1\.0"|"driver"\s*:\s*\{', text)
    )
    head = sample.head.lstrip("\0 \t\r\n")  # A power failure can leave NUL bytes.
    indicators = has_sarif_keys, head[:1] in ("{", ""), sample.name.lower().endswith(LOG_SUFFIXES)
    is_truncated_prefix = bool(head) and _LOG_PREFIX.startswith(head)
    return sum(map(bool, indicators)) >= 2 or is_truncated_prefix


def _create_report_kind(description: str, head_pattern: str) -> FileKind:
    return FileKind(
        f"{description} from `diagnostics show`", lambda sample: re.match(head_pattern, sample.head)
    )


LOG = FileKind("a SARIF log", _is_log)

# The file extension is not enough (a README is Markdown too), so match the text that `show` writes.
REPORT_KINDS = {
    "text": FileKind(
        "a text report from `diagnostics show`",
        lambda sample: re.search(
            rf"(?m)^(?=\w){_VERDICT_PATTERN}(,|  \(|\r?$)", _get_last_lines(sample)
        ),
    ),
    "concise": _create_report_kind(
        "a concise report", rf"(?:{_CONCISE_LINE}\n?)+\Z|{_CONCISE_LINE_WITH_ID}"
    ),
    "json": _create_report_kind("a JSON report", r'\{"errors":\d+,"warnings":'),
    "markdown": _create_report_kind(
        "a Markdown report", f"## (?=.{{,500}}(\n|$)){_VERDICT_PATTERN}"
    ),
    "github": _create_report_kind("a list of GitHub annotations", "::(error|warning|notice) "),
    "html": _create_report_kind(
        "an HTML report", r"(?is)<!doctype html>.{,500}default-src \S+; script-src \S*sha256-"
    ),
    "trace": _create_report_kind("a trace", r'\{"displayTimeUnit":"ms","traceEvents":'),
}


def require_replaceable(
    output: str, kind: FileKind = LOG, *, input_paths: Iterable[str] = ()
) -> None:
    """Raise `CommandError` unless a file of `kind` may be written to `output`.

    `input_paths` are the files that the command reads, with "-" for standard input.
    """
    if not output:
        raise CommandError(f"-o: {EMPTY_PATH_MESSAGE}")
    if os.path.isdir(output) or output.endswith(("/", os.sep)):
        raise CommandError(f"{output}: is a directory (pass a file path to -o)")
    if not is_stream(output) and any(_is_same_file(output, name) for name in input_paths):
        raise CommandError(
            f"{output}: cannot overwrite an input of this command (pass another path to -o)"
        )
    if not _can_overwrite(kind, output):
        raise CommandError(
            f"{output}: cannot overwrite a file that is not {kind.description}"
            " (pass another path to -o, or delete the file)"
        )


def can_write_log(path: str) -> bool:
    """Return whether writing a log to `path` would overwrite at most another log. Never raises."""
    try:
        return _can_overwrite(LOG, path)
    except OSError:  # `path` is a directory or is unreadable.
        return False


def _can_overwrite(kind: FileKind, path: str) -> bool:
    """Return whether `path` is a stream, is missing or empty, or is a file of `kind`."""
    if is_stream(path) or not os.path.exists(path):
        return True
    with open(path, "rb") as file:
        is_gzip = file.peek().startswith(GZIP_MAGIC)
        head, tail = _read_gzip_head_and_tail(file) if is_gzip else _read_head_and_tail(file)
    if not head:
        return True
    encoding = json.detect_encoding(head)
    texts = (re.sub(_COLOR_CODE, "", data.decode(encoding, "replace")) for data in (head, tail))
    return bool(kind.matches(FileSample(path, *texts)))


def _read_head_and_tail(file: IO[bytes]) -> tuple[bytes, bytes]:
    head = file.read(_SAMPLE_BYTES)
    file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0))
    return head, file.read(_SAMPLE_BYTES)


def _read_gzip_head_and_tail(file: IO[bytes]) -> tuple[bytes, bytes]:
    """Decompress `file` up to the size limit or an error, and return the data's head and tail."""
    decompressor, data = zlib.decompressobj(GZIP_WBITS), bytearray()
    with contextlib.suppress(zlib.error):
        while (
            len(data) < _MAX_DECOMPRESSED_BYTES
            and not decompressor.eof
            and (chunk := file.read(256))
        ):
            data += decompressor.decompress(chunk)
    if not data and not decompressor.eof:  # A corrupt file must not be classified as empty.
        return b"\0", b""
    return _read_head_and_tail(io.BytesIO(data))


def _get_last_lines(sample: FileSample) -> str:
    """Return the last lines of `sample`, where a text report has its verdict and hints."""
    return "\n".join(line[:500] for line in sample.tail.splitlines()[-5:])


def _is_same_file(output: str, name: str) -> bool:
    try:
        input_stat = os.fstat(sys.stdin.fileno()) if name == "-" and sys.stdin else os.stat(name)
        return os.path.samestat(os.stat(output), input_stat)
    except OSError, ValueError:  # A file does not exist, or standard input is closed.
        return False
