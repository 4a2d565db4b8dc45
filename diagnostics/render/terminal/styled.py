"""Color output and word wrapping, implemented with rich."""

import os
from collections.abc import Iterable
from typing import IO, override

from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from diagnostics.render.formatting import Line

_STYLE_DEFINITIONS = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "none": "bold blue",
    "good": "bold green",
    "changed": "cyan",
    "added": "green",
    "removed": "red",
    "hunk": "cyan",
    "gutter": "bold blue",
    "bar": "blue",
    "strong": "bold",
    "quiet": "dim",
}
_STYLES = {name: Style.parse(definition) for name, definition in _STYLE_DEFINITIONS.items()}


class _Console(Console):
    @override
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # By default rich exits, which would terminate the host.


class Terminal:
    """A stream that may support color. `width` is None if it has no known width."""

    def __init__(self, stream: IO[str]) -> None:
        self._console = _Console(
            file=stream,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            force_jupyter=False,
        )
        has_width = self._console.is_terminal or os.environ.get("COLUMNS", "").isdecimal()
        self.width = self._console.width if has_width else None

    def write_lines(self, lines: Iterable[Line]) -> None:
        styled_texts = (segment for line in lines for segment in (*line, ("\n", "")))
        segments = [Segment(text, _STYLES.get(style)) for text, style in styled_texts]
        self._console.print(Segments(segments), crop=False)


def colorize_line(line: Line) -> str:
    """Return `line` as text with ANSI color codes."""
    return "".join(
        _STYLES[style].render(text, color_system=ColorSystem.STANDARD) if style in _STYLES else text
        for text, style in line
    )


def split_into_rows(line: Line, width: int) -> list[Line]:
    return [_convert_to_line(row) for row in Text.assemble(*line).wrap(Console(), width)]


def _convert_to_line(row: Text) -> Line:
    """Return the rich `row` as segments, without trailing whitespace."""
    row.rstrip()
    segments: Line = []
    offset = 0
    for start, end, style in row.spans:
        segments += [(row.plain[offset:start], ""), (row.plain[start:end], str(style))]
        offset = end
    return [*segments, (row.plain[offset:], "")]
