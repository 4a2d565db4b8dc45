"""Builders for Markdown that renders a user's text literally."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from diagnostics.sarif.messages import fill_placeholders
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import LOG_DIRECTORY_BASE

MAX_HEADING_LEVEL = 6
# The title of the section that explains a result. A brief view shows only this section.
CAUSE_TITLE = "Cause"
# The result property that lists the texts of its `help:` lines.
HELP_KEY = "diagnostics/help"

# An underscore between letters or digits is not emphasis, so it needs no escape.
_INLINE_SYNTAX = re.compile(r"[\\`*\[\]<~|$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_SYNTAX = re.compile(r"\d{1,9}(?=[.)](?:\s|$))|(?=[#>=+-])")
# Fast path: most paragraphs, such as `f32[1, 3]`, `a | b` or `node_1`, need no escaping.
_LITERAL_RUN = r"[^\\`*\]<~$&_\n\r]*+"
_INERT_SYNTAX = r"\](?![(:])|(?<=[^\W_])_(?=[^\W_])|(?<= )[*<&](?= )"
_LITERAL_PARAGRAPH = re.compile(
    rf"[A-Za-z]{_LITERAL_RUN}(?:\Z|(?:(?:{_INERT_SYNTAX}){_LITERAL_RUN})++)"
)
_BACKTICKS = re.compile(r"`+")


def escape(text: str) -> str:
    """Escape a single line of `text` so that it is literal at any position in a paragraph."""
    text = _INLINE_SYNTAX.sub(r"\\\g<0>", text)
    if match := _BLOCK_SYNTAX.match(text):
        return f"{match[0]}\\{text[match.end() :]}"
    return text


def format_code_block(text: str, language: str = "") -> str:
    """Return `text` as a fenced code block whose fence is longer than any backtick run in it."""
    max_run_length = max(map(len, _BACKTICKS.findall(text)), default=0)
    delimiter = "`" * max(3, max_run_length + 1)
    body = text.removesuffix("\n")
    return f"{delimiter}{language}\n{body}\n{delimiter}"


def format_block(text: str) -> str:
    """Return `text` as a paragraph, or as a code block if it has line breaks or indentation."""
    if _LITERAL_PARAGRAPH.fullmatch(text):
        return text
    if "\n" in text or "\r" in text or text[:1].isspace():
        return format_code_block(text)
    return escape(text)


def format_inline(text: str) -> str:
    """Collapse the whitespace in `text` and escape it, for use within a line."""
    return escape(" ".join(text.split()))


def format_heading(depth: int, title: str) -> str:
    # Escape a trailing `#`, which would be parsed as the heading's closing sequence.
    return (
        "#" * min(depth, MAX_HEADING_LEVEL)
        + " "
        + re.sub(r"(?<= )#+$", r"\\\g<0>", format_inline(title))
    )


# VS Code shows neither logical nor related locations, so a result's Markdown ends with them. This
# library's views render them from the result itself, and omit paragraphs equal to those below.
# Stored logs contain this exact wording, so it must not change.


def format_pass_and_node(pass_path: str | None, node: str | None, ir: str = "") -> str:
    """Return the paragraph that names a result's pass, node and IR snapshot."""
    names = (("pass", pass_path), ("node", node))
    parts = [f"{kind} {format_inline(name)}" for kind, name in names if name]
    ir_sentence = f". Its IR is in {ir}" if ir else ""
    return f"*In {', at '.join(parts)}{ir_sentence}.*"


def may_list_locations(paragraph: str) -> bool:
    """Return False if `paragraph` cannot be one that lists a pass, node or related location."""
    return not paragraph or paragraph.startswith(("*In ", "- "))


REPRODUCER_HINT = (
    "For a reproducer, give `diagnostics run` --reproducers, "
    "or use DiagnosticOptions(reproducers=True)."
)
REPRODUCER_HINT_MARKDOWN = format_block(REPRODUCER_HINT)


def format_help(text: str) -> str:
    return f"**help:** {format_inline(text)}"


def format_reproducer(directory: str) -> str:
    return f"A reproducer is in {format_inline(directory)}."


def format_related_locations(locations: Iterable[Json]) -> str:
    """Return a Markdown list of `locations` and their labels, except those in IR snapshots."""
    items = []
    for location in locations:
        physical = location.get("physicalLocation", {})
        if physical.get("artifactLocation", {}).get("uriBaseId") != LOG_DIRECTORY_BASE:
            label = fill_placeholders(location.get("message", {}).get("text", ""), [])
            items.append(": ".join(filter(None, (format_name_and_line(physical), label))))
    return "\n".join(f"- {format_inline(item)}" for item in items if item)


def format_name_and_line(physical: Json) -> str:
    """Return `name:line` for VS Code's Go to File. `merge` may rename the omitted directory."""
    name = unquote(physical.get("artifactLocation", {}).get("uri", "")).rpartition("/")[2]
    line = physical.get("region", {}).get("startLine")
    return f"{name}:{line}" if name and line else name
