"""Escaping of untrusted text, so that it cannot control a terminal or issue CI commands."""

import re
import shlex
import sys

from diagnostics.sarif.regions import split_lines

# These patterns are compiled on first use, because most text needs none of them. This one matches
# control characters, line separators, bidirectional marks and lone surrogates.
_CONTROL_CHARACTER = (
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]"
)
# GitHub Actions interprets `::name::` after a line's indentation and `##[name]` anywhere. Azure
# Pipelines interprets `##vso[`, and TeamCity `##teamcity[`.
_LEADING_COMMAND = r"(?m)^([^\S\n]*)(?=::)"
_BRACKET_COMMAND = r"(?i)(##(?:vso|teamcity)?)\["
_UNSAFE_JSON_SEQUENCE = (
    rb"(?i)(##(?:vso|teamcity)?)(\[)"
    rb"|()(\x7f|\xc2[\x80-\x9f]|\xd8\x9c|\xe2\x80[\x8e\x8f\xa8-\xae]|\xe2\x81[\xa6-\xa9])"
)


def sanitize_text(text: str) -> str:
    r"""Return `text` as one line, with control characters and CI commands escaped.

    >>> print(sanitize_text("\x1b[2Jtwo\nlines"))
    \x1b[2Jtwo\nlines
    >>> print(sanitize_text("::error::no ##[group]"))
    \::error::no ##\[group]
    """
    return escape_ci_commands(escape_controls(text))


def escape_controls(text: str) -> str:
    """Return `text` with an escape for each character that moves the cursor or reorders text."""
    if text.isprintable():
        return text
    return re.sub(
        _CONTROL_CHARACTER, lambda match: match[0].encode("unicode_escape").decode(), text
    )


def split_escaped_lines(text: str) -> list[str]:
    """Split `text` into lines, with tabs expanded and control characters escaped."""
    return [escape_controls(line.expandtabs(4)) for line in split_lines(text)]


def escape_ci_commands(output: str) -> str:
    """Escape each CI command in `output`. Call it after wrapping, which creates line starts."""
    if "::" in output:
        output = re.sub(_LEADING_COMMAND, r"\1\\", output)
    if "##" in output:
        output = re.sub(_BRACKET_COMMAND, r"\1\\[", output)
    return output


def format_shell_command(arguments: list[str]) -> str:
    """Return `arguments` as a command line, quoted for this platform's shell."""
    if sys.platform != "win32":
        return shlex.join(arguments)
    # Double quotes work in cmd and PowerShell. `list2cmdline` does not quote `&`, `(` or `;`.
    escaped = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", argument) for argument in arguments)
    return " ".join(
        argument if re.fullmatch(r"[\w.:/\\=+-]+", argument) else f'"{escaped_argument}"'
        for argument, escaped_argument in zip(arguments, escaped, strict=True)
    )


def sanitize_json(encoded: bytes) -> bytes:
    """Escape control characters and CI commands in the JSON `encoded`, preserving its value."""
    if encoded.isascii() and b"##" not in encoded and b"\x7f" not in encoded:
        return encoded
    return re.sub(_UNSAFE_JSON_SEQUENCE, _escape_json_match, encoded)


def _escape_json_match(match: re.Match[bytes]) -> bytes:
    return (match[1] or b"") + b"\\u%04x" % ord((match[2] or match[4]).decode())
