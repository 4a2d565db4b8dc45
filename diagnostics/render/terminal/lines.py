"""Styled lines, and writing them to a stream.

Color and wrapping are in `styled.py`, which is imported on demand, because importing rich takes
longer than a short compilation.
"""

import os
from collections.abc import Iterable
from itertools import islice
from typing import IO

from diagnostics.render.cells import cell_len
from diagnostics.render.formatting import UNLIMITED_WIDTH, Line, strip_styles
from diagnostics.render.safe_text import escape_ci_commands, escape_controls

MIN_WIDTH = 30
_LINES_PER_WRITE = 500
_ASCII_REPLACEMENTS = str.maketrans("›×…µ├└│─━╸", ">x~u+`|-=-")
_TERMINAL_VARIABLES = "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS"


class LineWriter:
    """Writes styled lines to `stream`, and detects its width and color support.

    A pipe has no width and no color unless environment variables set them. A `color` other than
    None overrides both the stream and the environment.
    """

    def __init__(self, stream: IO[str], color: bool | None = None) -> None:
        self._stream = stream
        self._terminal = None
        self.width = UNLIMITED_WIDTH
        is_configured = any(name in os.environ for name in _TERMINAL_VARIABLES)
        self._color = color
        if _is_terminal(stream) or is_configured:
            from diagnostics.render.terminal.styled import Terminal

            self._terminal = Terminal(stream)
            self.width = max(self._terminal.width or UNLIMITED_WIDTH, MIN_WIDTH)

    def write_lines(self, lines: Iterable[Line]) -> None:
        """Write `lines`, sanitized, and converted to ASCII unless the stream is Unicode."""
        lines = map(_sanitize_line, lines)
        if not (getattr(self._stream, "encoding", None) or "utf-8").lower().startswith("utf"):
            lines = map(_convert_to_ascii, lines)
        while batch := list(islice(lines, _LINES_PER_WRITE)):
            if self._terminal and self._color is None:
                self._terminal.write_lines(batch)
            else:
                texts = (_join_segments(line, bool(self._color)) for line in batch)
                self._stream.write("".join(f"{text}\n" for text in texts))
                self._stream.flush()


def format_line(line: Line, color: bool = False) -> str:
    """Return `line` as sanitized text, with ANSI colors if and only if `color` is true."""
    return _join_segments(_sanitize_line(line), color)


def _join_segments(line: Line, color: bool) -> str:
    if not color:
        return strip_styles(line)
    from diagnostics.render.terminal.styled import colorize_line

    return colorize_line(line)


def _is_terminal(stream: IO[str]) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()


def _convert_to_ascii(line: Line) -> Line:
    return [
        (text.translate(_ASCII_REPLACEMENTS).encode("ascii", "backslashreplace").decode(), style)
        for text, style in line
    ]


def _sanitize_line(line: Line) -> Line:
    """Escape control characters and CI commands. A line with a CI command loses its styles."""
    line = [(escape_controls(text), style) for text, style in line]
    sanitized = escape_ci_commands(full_text := strip_styles(line))
    return line if sanitized == full_text else [(sanitized, "")]


def wrap_line(
    line: Line, width: int, first_margin: Line | None = None, later_margin: Line | None = None
) -> list[Line]:
    """Wrap `line` at word boundaries to `width`, including the margins.

    `first_margin` precedes the first line and `later_margin`, by default the same, each other line.
    """
    first_margin = first_margin or []
    later_margin = first_margin if later_margin is None else later_margin
    line = [(escape_controls(text), style) for text, style in line]
    if width == UNLIMITED_WIDTH or cell_len(strip_styles(first_margin + line)) <= width:
        return [first_margin + line]
    from diagnostics.render.terminal.styled import split_into_rows

    available_width = max(
        width - max(cell_len(strip_styles(first_margin)), cell_len(strip_styles(later_margin))), 10
    )
    rows = split_into_rows(line, available_width)
    return [(later_margin if index else first_margin) + row for index, row in enumerate(rows)]
