"""Conversion of values to text that never raises, and truncation to the log's size limit."""

__lazy_modules__ = ["fnmatch"]

import fnmatch
import re
from string.templatelib import Interpolation, Template

from diagnostics.credentials import redact, redact_prefix
from diagnostics.interruptions import reraise_interruption
from diagnostics.templates import format_interpolation, render_template

MAX_TEXT_BYTES = 16 * 2**20
# No text of this length can exceed the limit, so `len` decides the common case.
SAFE_TEXT_LENGTH = MAX_TEXT_BYTES // 6

_ANSI_COLOR = r"\x1b\[[\d;]*m"


def to_text(value: object) -> str:
    """Return `str(value)` or a template string's text, or a placeholder if that raises."""
    try:
        if type(value) is str:
            return value
        if type(value) is Template:
            return render_template(value, _format_leniently)
        return str.__str__(str(value))
    except Exception as error:
        reraise_interruption(error)
        return f"<{type(value).__name__} that raised {summarize_exception(error, 100)}>"


def _format_leniently(interpolation: Interpolation[object]) -> str:
    try:
        return format_interpolation(interpolation)
    except Exception as error:
        reraise_interruption(error)
        return to_text(interpolation.value)


def summarize_exception(error: BaseException, max_length: int = 300) -> str:
    """Return the type and the full message of `error` on one line, such as `KeyError: 'x'`."""
    return _format_with_type(error, _get_message_lines(error, max_length), max_length)


def summarize_first_line(error: BaseException, max_length: int = 300) -> str:
    """Like `summarize_exception`, with only the first line, extended while it ends in a colon."""
    lines = _get_message_lines(error, max_length)
    line_count = next(
        (line_number for line_number, line in enumerate(lines, 1) if not line.endswith(":")),
        len(lines),
    )
    return _format_with_type(error, lines[:line_count], max_length)


def _get_message_lines(error: BaseException, max_length: int) -> list[str]:
    try:
        lines = redact_prefix(strip_colors(str(error)), max_length * 10).splitlines()
    except Exception as format_error:
        reraise_interruption(format_error)
        return ["<str() failed>"]
    return [" ".join(line.split()) for line in lines if line.strip()]


def _format_with_type(error: BaseException, lines: list[str], max_length: int) -> str:
    name = type(error).__name__
    return truncate_text(f"{name}: {' '.join(lines)}", max_length) if lines else name


def get_type_and_text(error: BaseException) -> tuple[str, str]:
    """Return the qualified type name of `error`, and its redacted and truncated message."""
    cls = type(error)
    module = "" if cls.__module__ == "builtins" else f"{cls.__module__}."
    return module + cls.__qualname__, truncate_text(to_text(error), 4096)


def strip_colors(text: str) -> str:
    """Remove the ANSI color codes that some libraries put in exception messages from `text`."""
    return re.sub(_ANSI_COLOR, "", text) if "\x1b" in text else text


def truncate_text(text: str, max_length: int) -> str:
    """Redact `text`, and then truncate it to `max_length` characters."""
    text = redact_prefix(text, max_length + 1)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def truncate_middle(text: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """If `text` exceeds `max_bytes`, replace its middle with the number of omitted bytes."""
    if len(text) <= max_bytes // 6:
        return text
    data = text.encode("utf-8", "backslashreplace")
    if len(data) <= max_bytes:
        return text
    # Redact first: truncation could separate a secret from its name.
    data = redact(text).encode("utf-8", "backslashreplace")
    if len(data) <= max_bytes:
        return data.decode()
    half = max_bytes // 2 - 64
    prefix, suffix = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    omitted_bytes = len(data) - len(prefix.encode()) - len(suffix.encode())
    return f"{prefix}\n[... {omitted_bytes:,} bytes omitted ...]\n{suffix}"


def matches_any_pattern(patterns: tuple[str, ...], *names: str) -> bool:
    """Return whether any of `names` matches any of the glob `patterns`."""
    return any(
        name == pattern or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
        for name in names
    )
