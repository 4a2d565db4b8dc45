"""File I/O: JSON parsing with size and depth limits, and atomic writes.

The standard library's JSON parser is used, because the faster ones crash when memory runs out.
"""

import contextlib
import io
import json
import math
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NoReturn

from diagnostics.interruptions import reraise_interruption
from diagnostics.sarif.errors import SizeLimitError, UnreadableError, quote

Source = str | os.PathLike[str] | IO[bytes]

LOG_SUFFIXES = (".sarif", ".sarif.json", ".sarif.gz", ".sarif.json.gz")
MAX_SIZE = 2**30
MAX_DEPTH = 128
DEPTH_LIMIT_MESSAGE = f"nesting depth exceeds the limit of {MAX_DEPTH} levels"
NOT_FINITE_MESSAGE = "is not a finite number"

_CHUNK_SIZE = 2**22
GZIP_MAGIC = b"\x1f\x8b"
GZIP_WBITS = 31  # zlib writes a gzip header without a timestamp or a file name.
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_OPEN_FILES_CANNOT_BE_REPLACED = sys.platform == "win32"

_SQUARE_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
# Compiled on first use, since a program that only saves reads no JSON.
_SURROGATE_ESCAPE = r"(?i)\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<lone>ud[89a-f][0-9a-f]{2}))"
_TRAILING_JSON = r'\A[]},:"]|\{\s*(["}]|\Z)'


def read_source(source: Source, max_size: int = MAX_SIZE) -> bytes:
    """Return the content of `source`, a path or a binary stream, decompressed if it is gzip.

    Errors omit the file name; `prefix_errors` adds it.
    """
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            if os.fstat(file.fileno()).st_size > max_size:
                _raise_size_error(max_size)
            return read_source(file, max_size)
    data = b"".join(_read_chunks(source, max_size))
    if not data.startswith(GZIP_MAGIC):
        return data
    import gzip

    try:
        # Measure the size first, so that a decompression bomb cannot exhaust memory.
        size = sum(map(len, _read_chunks(gzip.GzipFile(fileobj=io.BytesIO(data)), max_size)))
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(size)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableError(f"the gzip data is truncated or corrupt ({error})") from None


def get_source_name(source: Source) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source if is_path else getattr(source, "name", "<stream>"))


@contextlib.contextmanager
def prefix_errors(source: Source) -> Iterator[None]:
    """Prefix each `UnreadableError` with the name of `source`, and convert `MemoryError` to one."""
    name = get_source_name(source)
    try:
        yield
    except UnreadableError as error:
        raise type(error)(f"{name}: {error}") from None
    except MemoryError:
        raise UnreadableError(f"{name}: not enough memory to read the file") from None


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8, UTF-16 or UTF-32, detecting the encoding as `json.loads` does."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        name = encoding.upper().removesuffix("-SIG")
        if error.end == len(error.object) and error.reason.endswith("data"):
            raise UnreadableError(f"the file is truncated inside a {name} character") from None
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UnreadableError(f"line {line} is not valid {name} (save the file as UTF-8)") from None


def _create_decoder(non_finite: list[str] | None) -> json.JSONDecoder:
    """Return a decoder that handles non-finite numbers as `parse_json` describes."""

    def parse_float(literal: str) -> float | str:
        if math.isfinite(value := float(literal)):
            return value
        if non_finite is None:
            raise UnreadableError(
                f"invalid JSON: {quote(literal)} {NOT_FINITE_MESSAGE} (write it as a string)"
            )
        non_finite.append(literal)
        return literal

    return json.JSONDecoder(parse_constant=parse_float, parse_float=parse_float)


_STRICT_DECODER = _create_decoder(None)  # Shared, because a journal is parsed line by line.


def parse_json(
    text: str, *, allow_trailer: bool = False, non_finite: list[str] | None = None
) -> tuple[Any, str]:
    """Parse `text`, and return the JSON value and any trailing text.

    Trailing text is an error unless `allow_trailer` is true. Trailing JSON is always an error,
    because it would be lost. A lone surrogate becomes U+FFFD. A non-finite number such as `NaN` is
    an error if `non_finite` is None; otherwise it is appended to that list and read as a string.
    """
    if _exceeds_max_depth(text):
        raise UnreadableError(DEPTH_LIMIT_MESSAGE)
    if "\\u" in text:
        text = re.sub(
            _SURROGATE_ESCAPE, lambda match: r"\ufffd" if match["lone"] else match[0], text
        )
    decoder = _STRICT_DECODER if non_finite is None else _create_decoder(non_finite)
    try:
        value, end = decoder.raw_decode(text, len(text) - len(text.lstrip()))
        trailer = text[end:].lstrip()
        if trailer and (
            not allow_trailer or not isinstance(value, dict) or re.search(_TRAILING_JSON, trailer)
        ):
            raise json.JSONDecodeError("Extra data", text, len(text) - len(trailer))
    except json.JSONDecodeError as error:
        raise UnreadableError(_describe_json_error(text, error)) from None
    except UnreadableError:
        raise
    except ValueError:  # Python's limit on the digits of an integer.
        digit_count = max(map(len, re.findall("[0-9]+", text)))
        raise UnreadableError(
            f"a number has {digit_count:,} digits (write it as a string)"
        ) from None
    return value, trailer.rstrip()


def write_atomically(
    path: str | os.PathLike[str], chunks: Iterable[bytes], *, compress: bool = False
) -> None:
    """Replace the file `path` with `chunks`. On failure, the previous content is preserved.

    The data is gzipped if `compress` is true or `path` ends in `.gz`. Missing directories are
    created, permissions are preserved and a symlink is followed. A target that cannot be replaced
    is written in place: a device, a pipe or, on Windows, a file that another process has open.
    """
    path = os.fspath(path)
    if compress or path.lower().endswith(".gz"):
        chunks = compress_chunks(chunks)
    target, status = path, _lstat_or_none(path)
    if status is not None and stat.S_ISLNK(status.st_mode):
        target, status = resolve_symlinks(path), stat_or_none(path)
    if _is_stream_status(path, status):
        # Append, because /dev/stdout may be a file that the shell has already written to.
        with open(path, "ab") as stream:
            stream.writelines(chunks)
        return
    try:
        _write_via_temporary_file(target, status, chunks)
    except OSError as error:
        reraise_interruption(error)
        is_unnamed = error.filename is None or str(error.filename).endswith(".tmp")
        if is_unnamed and error.errno:
            raise type(error)(error.errno, error.strerror, path) from None
        raise


def compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=GZIP_WBITS)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a device, a pipe or an open file descriptor."""
    return _is_stream_status(path, stat_or_none(path))


def _is_stream_status(path: str | os.PathLike[str], status: os.stat_result | None) -> bool:
    if os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        return True
    return status is not None and not stat.S_ISREG(status.st_mode) | stat.S_ISDIR(status.st_mode)


class suppress_system_errors:
    """Like `suppress(OSError)`, but propagates exceptions raised by the host's signal handlers."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (isinstance(error, OSError) and error.errno):
            return False
        reraise_interruption(error)
        return True


def stat_or_none(path: str | os.PathLike[str]) -> os.stat_result | None:
    """Return `os.stat(path)`, or None if it fails."""
    if _is_valid_path(os.fspath(path)):
        with suppress_system_errors():
            return os.stat(path)
    return None


def resolve_symlinks(path: str) -> str:
    """Return `path` with the symlinks resolved in its existing components."""
    if not _is_valid_path(path):
        return path
    with suppress_system_errors():  # strict=False would also swallow a host's timeout.
        return os.path.realpath(path, strict=True)
    return os.path.realpath(path)


def create_directories(path: str) -> None:
    """Create the directory `path` and its parents.

    `os.makedirs` may swallow a host's timeout exception, so it is called only if `path` is missing.
    """
    if stat_or_none(path or os.curdir) is None:
        os.makedirs(path, exist_ok=True)


def _lstat_or_none(path: str) -> os.stat_result | None:
    with suppress_system_errors():
        return os.lstat(path)
    return None


def _is_valid_path(path: str) -> bool:
    """Return False if `path` has a NUL, or a surrogate that `surrogateescape` cannot encode."""
    if path.isascii():
        return "\0" not in path
    return re.search("[\0\ud800-\udc7f\udd00-\udfff]", path) is None


def _read_chunks(file: IO[bytes] | io.BufferedIOBase, max_size: int) -> Iterator[bytes]:
    size = 0
    while chunk := file.read(_CHUNK_SIZE):
        size += len(chunk)
        if size > max_size:
            _raise_size_error(max_size)
        yield chunk


def _raise_size_error(max_size: int) -> NoReturn:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("bytes", 1))
    limit = next(f"{max_size // size:,} {unit}" for unit, size in units if max_size % size == 0)
    raise SizeLimitError(f"the content exceeds the size limit of {limit}")


def _exceeds_max_depth(text: str) -> bool:
    """Return whether the JSON in `text` is nested more than `MAX_DEPTH` levels deep.

    This runs before parsing, because the parser's own limit depends on the Python version.
    """
    if len(text) < _CHUNK_SIZE and text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    data = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    outline = data.translate(_SQUARE_BRACKETS, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"?', b"", outline)
    for _ in range(MAX_DEPTH):
        if b"[]" not in brackets:
            return b"[" * (MAX_DEPTH + 1) in brackets  # The remaining brackets are unclosed.
        brackets = brackets.replace(b"[]", b"")  # Removes the innermost level.
    return b"[" in brackets


def _describe_json_error(text: str, error: json.JSONDecodeError) -> str:
    stripped_text = text.lstrip()
    if not stripped_text:
        return "the file is empty (did the tool that writes it fail?)"
    position = f"line {error.lineno}, column {error.colno}"
    if not stripped_text.startswith("{"):
        first_line = quote(stripped_text[:200].splitlines()[0])
        if re.search(r'\{\s*"(\$schema|version|runs)"', text):
            return (
                f"unexpected text before the JSON: {first_line} (keep other output out of the file)"
            )
        return f"not JSON: the file starts with {first_line}"
    if error.msg == "Extra data":
        return f"extra data after the JSON at {position} (expected one log per file)"
    remaining_text = text[error.pos :].rstrip()
    if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+-]{0,5}", remaining_text):
        return f"the JSON is truncated at {position} (did the tool that writes it finish?)"
    excerpt = quote(remaining_text[:20].partition("\n")[0] or remaining_text[0])
    return f"invalid JSON: {error.msg.removesuffix(' at').lower()} at {position}, near {excerpt}"


def _write_via_temporary_file(
    target: str, status: os.stat_result | None, chunks: Iterable[bytes]
) -> None:
    """Write `chunks` to `target`, whose `status` is None if it does not exist."""
    directory, name = os.path.split(target)
    if status is None:
        create_directories(directory)
    temporary = os.path.join(directory, f".{name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if status is not None:
                with suppress_system_errors():  # The file system may have no permission bits.
                    os.chmod(temporary, stat.S_IMODE(status.st_mode))
            file.writelines(chunks)
        _replace_file(temporary, target)
    except BaseException:
        with suppress_system_errors():
            os.unlink(temporary)
        raise


def _replace_file(temporary: str, target: str) -> None:
    """Rename `temporary` to `target`. If Windows has `target` locked, retry, then overwrite it."""
    for delay in (0, 0.01, 0.03, 0.1):  # A virus scanner or an indexer may lock it briefly.
        if delay:
            time.sleep(delay)
        try:
            return os.replace(temporary, target)
        except PermissionError:
            if not _OPEN_FILES_CANNOT_BE_REPLACED:
                raise
    with open(temporary, "rb") as temporary_file, open(target, "r+b") as target_file:
        target_file.writelines(temporary_file)
        target_file.truncate()
    return os.unlink(temporary)
