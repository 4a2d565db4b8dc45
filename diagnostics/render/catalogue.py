"""Rendering of rule descriptors as a Markdown page."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from markdown_it import MarkdownIt

from diagnostics.render.safe_text import escape_ci_commands, escape_controls, split_escaped_lines
from diagnostics.sarif.markdown import (
    MAX_HEADING_LEVEL,
    format_code_block,
    format_heading,
    format_inline,
)
from diagnostics.sarif.messages import fill_placeholders
from diagnostics.sarif.types import Json

# GitHub and MkDocs generate the same anchor for such a title. Others need an explicit anchor.
_SIMPLE_TITLE = re.compile(r"[A-Za-z0-9]+(?:[ _-][A-Za-z0-9]+)*")
_HTTP_URL = re.compile(r"https?://[^\s<>|]+")
_UNSAFE_TOKEN_TYPES = ("html_block", "html_inline", "image")


def render_catalogue(descriptors: Sequence[Json], title: str, introduction: str = "") -> str:
    """Return a page with `title`, the Markdown `introduction`, a table and each rule's section."""
    rows, sections = ["| Rule | Level | Summary |", "|---|---|---|"], []
    slug_counts = Counter([_slugify(title)])
    for descriptor in descriptors:
        anchor = slug = _slugify(_get_title(descriptor)) or "rule"
        anchor += f"-{slug_counts[slug]}" if slug_counts[slug] else ""
        slug_counts[slug] += 1
        rows.append(_render_table_row(descriptor, anchor))
        if anchor != slug or not _SIMPLE_TITLE.fullmatch(_get_title(descriptor)):
            sections.append(f'<a id="{anchor}"></a>')
        sections += _render_section(descriptor, depth=2)
    return _join_paragraphs(
        [format_heading(1, escape_controls(title)), introduction, "\n".join(rows), *sections]
    )


def render_rule(descriptor: Json) -> str:
    """Return a Markdown page for one rule `descriptor`."""
    return _join_paragraphs(_render_section(descriptor, depth=1))


def _join_paragraphs(paragraphs: Iterable[str]) -> str:
    return escape_ci_commands("\n\n".join(filter(None, paragraphs)) + "\n")


def _slugify(title: str) -> str:
    """Return the anchor that GitHub generates for the heading `title`."""
    characters = (char for char in title if char in " -_" or unicodedata.category(char)[0] in "LMN")
    return "".join(characters).lower().replace(" ", "-")


def _render_table_row(descriptor: Json, anchor: str) -> str:
    rule = f"[{_escape_inline(_get_title(descriptor))}](#{anchor})"
    summary = _escape_inline(_get_message_string(descriptor, "shortDescription"))
    return f"| {rule} | {_format_level(descriptor)} | {summary} |"


def _render_section(descriptor: Json, depth: int) -> Iterator[str]:
    """Yield the paragraphs for `descriptor` under a level `depth` heading, without duplicates."""
    yield format_heading(depth, escape_controls(_get_title(descriptor)))
    seen_texts = {summary := _get_message_string(descriptor, "shortDescription")}
    yield _escape_inline(summary)
    yield "\n".join(_render_property_rows(descriptor))
    for key in "fullDescription", "help":
        text = _get_message_string(descriptor, key)
        markdown = _get_message_string(descriptor, key, "markdown")
        if markdown and markdown not in seen_texts:
            yield _embed_markdown(markdown, depth)
        elif not markdown and text not in seen_texts:
            yield from _render_description(text, depth)
        seen_texts |= {text, markdown}


def _render_description(text: str, depth: int) -> Iterator[str]:
    """Yield `text` as paragraphs, or as Markdown if it has headings or fences, as ruff's does."""
    if re.search(r"^(#{1,6} |```)", text, re.MULTILINE):
        yield _embed_markdown(text, depth)
    else:
        yield from map(_escape_inline, re.split(r"\n[ \t]*\n", text))


def _render_property_rows(descriptor: Json) -> Iterator[str]:
    yield f"| Level | {_format_level(descriptor)} |\n|---|---|"
    for strings in descriptor.get("messageStrings", {}).values():
        if template := strings.get("text"):
            yield f"| Message | {_escape_inline(template)} |"
    if tags := descriptor.get("properties", {}).get("tags"):
        yield f"| Tags | {', '.join(map(_escape_inline, tags))} |"
    if uri := descriptor.get("helpUri"):
        yield f"| Help | {f'<{uri}>' if _HTTP_URL.fullmatch(uri) else _escape_inline(uri)} |"


def _embed_markdown(markdown: str, depth: int) -> str:
    """Return `markdown` with its headings shifted below level `depth`.

    Return it as a code block if it has HTML, an image, or an unclosed fence that would include the
    rest of the page.
    """
    lines = split_escaped_lines(markdown)
    *tokens, sentinel = _get_parser().parse("\n".join([*lines, "", "***"]))
    token_types = {nested.type for token in tokens for nested in (token, *(token.children or ()))}
    if sentinel.type != "hr" or token_types.intersection(_UNSAFE_TOKEN_TYPES):
        return format_code_block("\n".join(lines), "text")
    headings = [
        (int(token.tag[1]), token.map, tokens[index + 1].content)
        for index, token in enumerate(tokens)
        if token.type == "heading_open" and token.level == 0 and token.map
    ]
    shift = depth + 1 - min((level for level, _, _ in headings), default=0)
    for level, (start, end), title in reversed(headings):
        hashes = "#" * min(level + shift, MAX_HEADING_LEVEL)
        lines[start:end] = [f"{hashes} {' '.join(title.split())}"]
    return "\n".join(lines)


@functools.cache
def _get_parser() -> MarkdownIt:
    """Return a shared parser, because creating one costs as much as parsing a description."""
    return MarkdownIt("commonmark")


def _get_title(descriptor: Json) -> str:
    return " ".join(dict.fromkeys(filter(None, (descriptor.get("id"), descriptor.get("name")))))


def _format_level(descriptor: Json) -> str:
    return _escape_inline(descriptor.get("defaultConfiguration", {}).get("level", "warning"))


def _get_message_string(descriptor: Json, key: str, variant: str = "text") -> str:
    """Return the "text" or "markdown" `variant` of the message `descriptor[key]`, or ""."""
    return fill_placeholders(descriptor.get(key, {}).get(variant, ""), []).strip()


def _escape_inline(text: str) -> str:
    return format_inline(escape_controls(" ".join(text.split())))
