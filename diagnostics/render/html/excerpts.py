"""Renders source excerpts and fixes as HTML, from the same rows as the terminal view."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from diagnostics.render.cells import cell_len
from diagnostics.render.html.diffs import highlight_edit
from diagnostics.render.model.excerpts import (
    Row,
    find_verbatim_lines,
    lay_out_excerpts,
    lay_out_without_carets,
)
from diagnostics.render.model.locations import ResolvedLocation
from diagnostics.render.safe_text import split_escaped_lines

_NON_ASCII_CHARACTER = re.compile(r"[^\x00-\x7f]")
_MAX_LABEL_INDENT = 24  # Beyond this cell, the source line may have wrapped.
_ROW_CLASSES = {"-": " removed", "+": " added", "...": " elided"}


def group_by_file(
    location: ResolvedLocation, labels: Sequence[ResolvedLocation]
) -> list[tuple[ResolvedLocation, list[ResolvedLocation]]]:
    """Group the primary `location` and its `labels` by file, with the primary file first.

    Return the first location of each group, and the remaining ones.
    """
    files = {location.path if location.span else None: [location]}
    for label in labels:
        files.setdefault(label.path, []).append(label)
    return [(first, remaining) for first, *remaining in files.values()]


def render_span(location: ResolvedLocation) -> str:
    """Render the span of `location`, and its message as a label.

    A span within one line is underlined instead of having carets, so that the line can wrap.
    """
    span, message = location.span, location.message
    if span and (verbatim := find_verbatim_lines(span)):
        lines, start, end = verbatim
        html = ""
        for line_number, text in lines:
            if line_number == span.start.line:
                marked = f"{escape(text[:start])}<mark>{escape(text[start:end])}</mark>"
                html += f'<span class="line highlighted" data-number="{line_number}">'
                html += f"{marked}{escape(text[end:].rstrip())}</span>"
                html += _render_label(message, start) if message else ""
            else:
                html += f'<span class="line" data-number="{line_number}">'
                html += f"{escape(text.rstrip())}</span>"
        return _render_block("wrapped", html)
    rows = span and lay_out_without_carets(span)
    if not rows or not any(_has_style(row, "marked") for row, _ in rows):
        return render_spans([location], [])
    html = "".join(
        _render_row(row) + ("" if offset is None else _render_label(message, offset))
        for row, offset in rows
    )
    return _render_block("wrapped", html)


def _render_label(message: str, offset: int) -> str:
    """Render `message` as a label under a span that starts `offset` cells into its line."""
    indent = " " * offset if offset <= _MAX_LABEL_INDENT else ""
    label = "\n".join(indent + line for line in split_escaped_lines(message.strip()))
    return label and f'<span class="line label">{escape(label)}</span>'


def render_spans(primary: Iterable[ResolvedLocation], secondary: Iterable[ResolvedLocation]) -> str:
    """Render the `primary` and `secondary` spans of one file, with carets and labels under them."""
    excerpts = lay_out_excerpts(primary, secondary, context=True)
    return "".join(
        _render_block("aligned", "".join(map(_render_row, excerpt.rows))) for excerpt in excerpts
    )


def render_fix_rows(rows: Sequence[Row]) -> str:
    """Render the `rows` of a fix. If it replaces one line, the changed tokens are in bold."""
    if [row.sign for row in rows] == ["-", "+"]:
        old, new = map(_get_row_text, rows)
        lines_html = highlight_edit(old, new), highlight_edit(new, old)
        return _render_block("wrapped", "".join(map(_render_row, rows, lines_html, strict=False)))
    has_carets = any(row.sign == "|" for row in rows)
    return _render_block("aligned" if has_carets else "wrapped", "".join(map(_render_row, rows)))


def _render_block(layout: str, lines_html: str) -> str:
    """Wrap `lines_html` in a `<pre>`. `layout` is "wrapped", or "aligned" for one that scrolls."""
    focus_attribute = ' tabindex="0"' if layout == "aligned" else ""  # Allows keyboard scrolling.
    return f'<pre class="{layout}"{focus_attribute}><code>{lines_html}</code></pre>'


def _has_style(row: Row, style: str) -> bool:
    return any(segment_style == style for _, segment_style in row.pieces)


def _get_row_text(row: Row) -> str:
    return "".join(text for text, _ in row.pieces)


def _render_row(row: Row, html: str | None = None) -> str:
    """Render `row` as a numbered line. `html`, if given, replaces its content."""
    classes = "line" + _ROW_CLASSES.get(
        row.sign, " highlighted" if _has_style(row, "marked") else ""
    )
    if html is None:
        is_changed = row.sign in ("-", "+")  # The class of the line styles all its text.
        html = "".join(
            [_render_segment(text, "" if is_changed else style) for text, style in row.pieces]
        )
    return f'<span class="{classes}" data-number="{row.line_number or ""}">{html}</span>'


def _render_segment(text: str, style: str) -> str:
    html = (
        escape(text)
        if text.isascii()
        else _NON_ASCII_CHARACTER.sub(_wrap_wide_character, escape(text))
    )
    if style == "marked":
        return f"<mark>{html}</mark>"
    return f'<span class="{style}">{html}</span>' if style else html


def _wrap_wide_character(match: re.Match[str]) -> str:
    """Give a wide character a width of two cells, which carets assume and fonts do not ensure."""
    return f'<span class="wide">{match[0]}</span>' if cell_len(match[0]) == 2 else match[0]
