"""The paths, the classification and the lines of Python source files."""

import functools
import linecache
import os
import re
import tokenize
from typing import Any

from diagnostics.interruptions import reraise_interruption

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CELL_FILENAME = r"^<i?python-input-|^<stdin[->]|[/\\]ipykernel_\d+[/\\]\d+\.py$"


def is_internal_file(filename: str) -> bool:
    """Return whether `filename` belongs to this library, whose frames are hidden from users."""
    # attrs compiles each `__init__` under such a name, including that of a user's subclass.
    return filename.startswith((_PACKAGE_DIRECTORY, "<attrs generated"))


def is_interactive_cell(filename: str) -> bool:
    """Return whether `filename` names code from IPython, Jupyter or the interactive prompt."""
    # The substring tests usually avoid compiling the pattern.
    is_candidate = filename.startswith("<") or "ipykernel_" in filename
    return is_candidate and re.search(_CELL_FILENAME, filename) is not None


def resolve_code_path(filename: str) -> str:
    """Return a code object's `filename` as an absolute path, unless it is like `<string>`."""
    return filename if filename.startswith("<") else to_absolute_path(filename)


def to_absolute_path(path: str | os.PathLike[str] = "") -> str:
    """Return `path` as an absolute path, even if the working directory has been deleted."""
    try:
        if not path:
            return os.getcwd()
        if ".." in os.fspath(path):
            from diagnostics.sarif import uris

            return uris.to_absolute_path(path)
        return os.path.abspath(path)
    except OSError as error:
        reraise_interruption(error)
        return os.path.normpath(os.path.join(os.sep, path))


def get_source_line(filename: str, line_number: int) -> str:
    """Return the 1-based line `line_number` of `filename`, or "" if it does not exist."""
    lines = get_source_lines(filename)
    return lines[line_number - 1] if 1 <= line_number <= len(lines) else ""


def get_source_lines(filename: str) -> list[str]:
    """Return the current lines of `filename`, or else those that `linecache` has for that name."""
    if filename.startswith("<"):  # `linecache` reads no file for such a name.
        return linecache.getlines(filename)
    entry: Any = linecache.cache.get(filename, ())
    try:
        status = os.stat(filename)
        return _read_lines(filename, status.st_mtime_ns, status.st_size)
    except (OSError, SyntaxError, ValueError) as error:
        reraise_interruption(error)
        return entry[2] if len(entry) > 2 else []


@functools.lru_cache(maxsize=64)
def _read_lines(path: str, modified_ns: int, size: int) -> list[str]:
    """Read the lines of `path`. `modified_ns` and `size` are only parts of the cache key."""
    with tokenize.open(path) as file:
        return file.readlines()


def offset_to_column(line: str, offset: int | None) -> int | None:
    """Convert a 0-based UTF-8 `offset` in `line` to a 1-based column in characters."""
    if offset is None or not line:
        return None
    return len(line.encode(errors="replace")[:offset].decode(errors="ignore")) + 1
