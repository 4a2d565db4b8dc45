"""Converts a log's Markdown to HTML that can neither run a script nor fetch a resource."""

import functools
import re
from collections.abc import Sequence
from html import escape
from itertools import starmap
from typing import TYPE_CHECKING, Any

from diagnostics.render.html.diffs import render_diff
from diagnostics.render.html.links import is_web_url, linkify, render_opening_tag
from diagnostics.render.model.messages import create_parser, split_simple_blocks
from diagnostics.render.safe_text import escape_controls, split_escaped_lines

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_INTERNAL_LINK_TARGET = re.compile(r"\d+|sarif:.*")  # SARIF 3.11.6
_CARETS = re.compile(r"[\s|]*[~-]*\^[~^-]*(\s|$)")


def convert_to_html(markdown: str) -> str:
    """Render `markdown`. Raw HTML is escaped, only http(s) URLs are links, and no image loads."""
    if (blocks := split_simple_blocks(markdown)) is not None:
        return "".join(starmap(_render_simple_block, blocks))
    html: str = _get_parser().render(markdown)
    return "\n".join(map(escape_controls, html.split("\n")))


def _render_simple_block(heading_level: int, text: str) -> str:
    tag = f"h{heading_level}" if heading_level else "p"
    return f"<{tag}>{linkify(text) if '://' in text else escape(text)}</{tag}>\n"


@functools.cache
def _get_parser() -> MarkdownIt:
    parser = create_parser().enable("table").disable("image")
    parser.validateLink = _is_link_target  # type: ignore[method-assign,assignment]
    for token_type in ("fence", "code_block"):
        parser.add_render_rule(token_type, _render_code_block)
    for token_type in ("th_open", "td_open"):
        parser.add_render_rule(token_type, _render_cell_open)
    parser.add_render_rule("link_open", _render_link_open)
    parser.add_render_rule("link_close", _render_link_close)
    parser.add_render_rule("text", _render_text)
    return parser


def _is_link_target(target: str) -> bool:
    return is_web_url(target) or bool(_INTERNAL_LINK_TARGET.fullmatch(target))


def _render_link_open(
    _: Any, tokens: Sequence[Token], index: int, __: Any, state: dict[str, bool]
) -> str:
    state["in_link"] = True
    target = str(tokens[index].attrs["href"])
    # Any other target is a location, which is rendered below the message.
    return render_opening_tag(target) if is_web_url(target) else "<a>"


def _render_link_close(*arguments: Any) -> str:
    *_, state = arguments
    state["in_link"] = False
    return "</a>"


def _render_text(
    _: Any, tokens: Sequence[Token], index: int, __: Any, state: dict[str, bool]
) -> str:
    text = tokens[index].content
    return escape(text) if state.get("in_link") else str(linkify(text))


def _render_cell_open(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    return f"<{tokens[index].tag}>"  # The content security policy forbids its alignment style.


def _render_code_block(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    lines = split_escaped_lines(tokens[index].content)
    if tokens[index].info == "diff":
        body = "".join(starmap(_render_line, render_diff(lines)))
        return f'<pre class="diff"><code>{body}</code></pre>\n'
    body = _render_line("", linkify("\n".join(lines)))
    layout = "" if any(map(_CARETS.match, lines)) else "wrapped"  # Wrapping would misalign carets.
    return f'<pre class="{layout}" tabindex="0"><code>{body}</code></pre>\n'


def _render_line(style: str, html: str) -> str:
    return f'<span class="line {style}">{html}\n</span>'
