"""HTML for the locations and the text of a result.

Nearly every result has these fragments, and a Jinja macro call costs more than building one.
"""

from collections.abc import Sequence
from html import escape

from diagnostics.render.html.excerpts import group_by_file, render_span, render_spans
from diagnostics.render.html.links import linkify
from diagnostics.render.html.markdown import convert_to_html
from diagnostics.render.model.locations import ResolvedLocation
from diagnostics.render.safe_text import escape_controls, split_escaped_lines


def render_source(location: ResolvedLocation, labels: Sequence[ResolvedLocation]) -> str:
    """Render one figure for each file among the primary `location` and its `labels`."""
    if not labels:
        return "" if location.is_empty else render_location(location)
    figures = []
    for first, remaining in group_by_file(location, labels):
        if first.is_empty:
            continue
        if remaining:
            primary, secondary = (
                ([first], remaining) if first is location else ([], [first, *remaining])
            )
            figures.append(_render_figure(render_caption(first), render_spans(primary, secondary)))
        elif first is location:
            figures.append(render_location(first))
        else:
            figures.append(f'<div class="note">{render_location(first)}</div>')
    return "\n".join(figures)


def render_location(location: ResolvedLocation) -> str:
    """Render `location`, with its message under its span, or under its caption if it has none."""
    caption = render_caption(location) if location.position or location.function else ""
    if location.span:
        return _render_figure(caption, render_span(location))
    return _render_figure(caption, render_paragraph(location.message) if location.message else "")


def render_caption(location: ResolvedLocation) -> str:
    caption = f'<span class="mono">{escape(escape_controls(location.position))}</span>\n'
    if location.function:
        caption += (
            f'<span class="mono muted">in {escape(escape_controls(location.function))}</span>\n'
        )
    return caption


def render_paragraph(text: str, embedded: bool = False) -> str:
    """Render plain `text` with its line breaks. With `embedded`, `[label](URL)` is a link too."""
    lines = "\n".join(linkify(line, embedded=embedded) for line in split_escaped_lines(text))
    return f'<p class="multiline">{lines}</p>'


def render_prose(markdown: str) -> str:
    return f'<div class="prose">{convert_to_html(markdown)}</div>'


def _render_figure(caption_html: str, body_html: str) -> str:
    caption = f"<figcaption>{caption_html}</figcaption>\n" if caption_html else ""
    return f'<figure class="excerpt">\n{caption}{body_html}\n</figure>'
