"""Renders a unified diff as HTML, with each removed line paired with its replacement."""

import operator
import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, takewhile

from diagnostics.render.model.messages import classify_diff_line

_TOKEN = re.compile(r"\w+|\W")
_WORD = re.compile(r"\w+")
_MAX_UNINTERLEAVED_LINES = 8
"""A change of at most this many lines keeps the usual order: removed lines, then added lines."""
_MAX_COMPARISONS = 20_000
"""Limits the line comparisons for one change, which would otherwise take quadratic time."""

type _StyledLine = tuple[str, str]
"""A CSS class, and the HTML of a line."""


def render_diff(lines: Sequence[str]) -> Iterator[_StyledLine]:
    """Yield the CSS class and the HTML of each of the diff's `lines`, in display order."""
    removed: list[str] = []
    for style, group in groupby(lines, classify_diff_line):
        if style == "removed":
            removed = list(group)
            continue
        if style == "added":
            yield from _render_change(removed, list(group))
        else:
            yield from _render_unpaired("removed", removed)
            yield from _render_unpaired(style, list(group))
        removed = []
    yield from _render_unpaired("removed", removed)


def _render_change(removed: list[str], added: list[str]) -> Iterator[_StyledLine]:
    """Render consecutive `removed` lines and the `added` lines that follow them."""
    if len(removed) + len(added) > _MAX_UNINTERLEAVED_LINES:
        yield from _render_interleaved(removed, added)
    elif len(removed) == len(added):
        lines = list(_render_interleaved(removed, added))
        yield from lines[::2] + lines[1::2]
    else:
        yield from _render_unpaired("removed", removed)
        yield from _render_unpaired("added", added)


def _render_interleaved(removed: list[str], added: list[str]) -> Iterator[_StyledLine]:
    if len(removed) <= len(added):
        index_pairs = list(enumerate(_match_lines(removed, added)))
    else:
        index_pairs = [(match, index) for index, match in enumerate(_match_lines(added, removed))]
    removed_start = added_start = 0
    for removed_index, added_index in index_pairs:
        yield from _render_unpaired("removed", removed[removed_start:removed_index])
        yield from _render_unpaired("added", added[added_start:added_index])
        old, new = removed[removed_index][1:], added[added_index][1:]
        yield "removed", "-" + highlight_edit(old, new)
        yield "added", "+" + highlight_edit(new, old)
        removed_start, added_start = removed_index + 1, added_index + 1
    yield from _render_unpaired("removed", removed[removed_start:])
    yield from _render_unpaired("added", added[added_start:])


def _render_unpaired(style: str, lines: list[str]) -> Iterator[_StyledLine]:
    return ((style, escape(line)) for line in lines)


def _match_lines(shorter: list[str], longer: list[str]) -> Iterator[int]:
    """Yield, for each line of `shorter`, the index of the most similar line of `longer`.

    The indexes increase, and each leaves enough lines of `longer` for the remaining matches.
    """
    if not shorter or len(shorter) == len(longer):
        yield from range(len(shorter))
        return
    word_sets = [set(_WORD.findall(line)) for line in longer]
    window_size = max(_MAX_COMPARISONS // len(shorter), 2)
    start = 0
    for index, line in enumerate(shorter):
        words = set(_WORD.findall(line))
        end = min(len(longer) - len(shorter) + index + 1, start + window_size)
        distances = [len(words ^ candidate) for candidate in word_sets[start:end]]
        start += distances.index(min(distances))
        yield start
        start += 1


def highlight_edit(line: str, other_line: str) -> str:
    """Return `line` as HTML, with the tokens that differ from `other_line` in bold."""
    tokens, other_tokens = _TOKEN.findall(line), _TOKEN.findall(other_line)
    start = _count_common_prefix(tokens, other_tokens)
    end = len(tokens) - _count_common_prefix(tokens[start:][::-1], other_tokens[start:][::-1])
    prefix, edit, suffix = (
        escape("".join(segment)) for segment in (tokens[:start], tokens[start:end], tokens[end:])
    )
    return f"{prefix}<b>{edit}</b>{suffix}"


def _count_common_prefix(tokens: list[str], other_tokens: list[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, tokens, other_tokens, strict=False)))
