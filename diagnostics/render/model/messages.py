"""Parsing of the Markdown in messages and rules into blocks, for the text views."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from diagnostics.render.safe_text import split_escaped_lines
from diagnostics.sarif.markdown import format_block
from diagnostics.sarif.messages import CALL_SUFFIX, fill_placeholders
from diagnostics.sarif.types import Json

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

TRACEBACK = "Traceback (most recent call last):"

_MARKDOWN = re.compile(r"^(?:#{2,6} \w|```)", re.MULTILINE)  # One `#` may start a comment.
# A heading or a paragraph of one line of printable ASCII, which has no Markdown syntax.
_SIMPLE_BLOCK = re.compile(
    r"(?:#{1,6} )?[A-Za-z]"
    r"""(?:[-A-Za-z0-9 .,:;?'"()/=+%@{}^>]++|(?<=[A-Za-z0-9])_(?=[A-Za-z0-9]))*+(?<! )"""
)


class Block(NamedTuple):
    """A heading, paragraph or code block as escaped lines. `depth` is its section nesting level."""

    kind: Literal["heading", "text", "code", "diff"]
    lines: Sequence[str]
    depth: int = 0

    @property
    def is_traceback(self) -> bool:
        return self.kind == "code" and any(line.endswith(TRACEBACK) for line in self.lines)


def split_simple_blocks(markdown: str) -> list[tuple[int, str]] | None:
    """Return each block's heading level (0 for a paragraph) and text; None if any needs a parser.

    Most details are that simple, and the parser is slow both to import and to run.
    """
    blocks = []
    for text in markdown.split("\n\n") if markdown else ():
        if not _SIMPLE_BLOCK.fullmatch(text):
            return None
        marker, _, title = text.partition(" ")
        blocks.append((len(marker), title) if text[0] == "#" else (0, text))
    return blocks


def read_blocks(markdown: str) -> list[Block]:
    """Parse `markdown` into blocks. Raw HTML is treated as text, and a link shows its target."""
    blocks: list[Block] = []
    depth, bullet, in_heading = 0, "", False
    if (simple_blocks := split_simple_blocks(markdown)) is not None:
        for level, text in simple_blocks:
            depth = _get_section_depth(level) if level else depth
            blocks.append(Block("heading" if level else "text", [text], depth - bool(level)))
        return blocks
    for token in _get_parser().parse(markdown):
        if token.type == "heading_open":
            depth, in_heading = _get_section_depth(int(token.tag[1])), True
        elif token.type == "list_item_open":
            bullet = "  " * (token.level // 2) + f"{token.info}{token.markup} "
        elif token.type == "inline":
            lines = split_escaped_lines(bullet + "".join(_iter_inline_text(token.children or ())))
            blocks.append(Block("heading" if in_heading else "text", lines, depth - in_heading))
            bullet, in_heading = "", False
        elif token.type in ("fence", "code_block"):
            lines = split_escaped_lines(token.content)
            blocks.append(Block("diff" if token.info == "diff" else "code", lines, depth))
    return [parsed_block for parsed_block in blocks if parsed_block.lines]


def _get_section_depth(heading_level: int) -> int:
    return max(heading_level - 1, 1)


def format_rule_help(rule: Json) -> str:
    """Return the descriptions of `rule` as Markdown, omitting any that a longer one contains."""
    texts: dict[str, str] = {}
    for key in ("help", "fullDescription", "shortDescription"):
        strings = rule.get(key, {})
        text = fill_placeholders(strings.get("text", strings.get("markdown", "")), []).strip()
        if text and not any(text in longer for longer in texts):
            texts[text] = get_description_markdown(strings) or "\n\n".join(
                map(format_block, text.split("\n\n"))
            )
    return "\n\n".join(reversed(texts.values()))


def get_description_markdown(strings: Json) -> str:
    """Return the Markdown of the description `strings`, or "". Some tools put it in `text`."""
    text = strings.get("text", "")
    return fill_placeholders(
        strings.get("markdown") or (text if _MARKDOWN.search(text) else ""), []
    ).strip()


def classify_diff_line(line: str) -> str:
    """Return the style of a unified diff's `line`: "added", "removed", "hunk" or ""."""
    if line.startswith(("@@", "--- ", "+++ ")):
        return "hunk"
    return {"+": "added", "-": "removed"}.get(line[:1], "")


def _iter_inline_text(tokens: Sequence[Token]) -> Iterator[str]:
    target = ""
    for token in tokens:
        if token.type == "link_open" and token.markup != "autolink":
            target = str(token.attrs["href"])
        elif token.type == "link_close":
            yield f" ({target})" if "://" in target else ""
            target = ""
        elif token.type == "code_inline":
            yield f"`{token.content}`"
        elif token.type.endswith("break"):
            yield "\n"
        else:
            yield token.content


def create_parser() -> MarkdownIt:
    """Return a CommonMark parser that treats raw HTML and calls like `handlers[4](0)` as text."""
    from markdown_it import MarkdownIt  # Slow to import, and most results have no details.

    parser = MarkdownIt("commonmark", {"html": False})
    parser.inline.ruler.before("link", "call", _parse_call_suffix)
    return parser


def _parse_call_suffix(state: StateInline, silent: bool) -> bool:
    """Consume a `CALL_SUFFIX` as text, so that it is not parsed as a link. An inline rule."""
    if not (match := CALL_SUFFIX.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


_get_parser = functools.cache(create_parser)
