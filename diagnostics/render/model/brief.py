"""Selection of the lines of a result's details that are shown without `--verbose`."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from diagnostics.render.model.messages import TRACEBACK, Block, classify_diff_line, read_blocks
from diagnostics.render.model.results import PASS, PASS_FAILURES, Result
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.markdown import CAUSE_TITLE

ELLIPSIS = "…"

_MAX_ERROR_LINES = 12
_MAX_NON_ERROR_LINES = 3
_MAX_CAUSE_LINES = 6
_MAX_LINES_AFTER_CAUSE = 2
_MAX_DIFF_LINES = 4
_CHANGE_STYLES = ("added", "removed")
_CARETS = re.compile(r"[\s|]*~*\^[\^~]*(?:\s|$)")
_GROUP_MARGIN = re.compile(r" +[|+](?: |$)")
_NEXT_EXCEPTION = re.compile(
    r"The above exception was the direct cause|During handling of the above| +(?:\+-)?\+-{8,}"
)


def abbreviate_details(result: Result) -> tuple[list[Block], int]:
    """Return the truncated blocks of the details of `result`, and the number of omitted lines.

    Blocks that state the cause have priority, and each omission is marked with `ELLIPSIS`.
    """
    blocks = read_blocks(result.details)
    capacity = _MAX_ERROR_LINES if result.level == "error" else _MAX_NON_ERROR_LINES
    headline = escape_controls(result.headline)
    bodies = {index: block for index, block in enumerate(blocks) if block.kind != "heading"}
    cause_indexes = [index for index, block in bodies.items() if block.is_traceback]
    is_chronological = bool(cause_indexes) or result.rule_id in (PASS, *PASS_FAILURES)
    other_indexes = [
        index for index in bodies if index not in cause_indexes and bodies[index].kind != "diff"
    ]
    # A check appends the pass's last section.
    if result.rule_id in PASS_FAILURES and not cause_indexes:
        last_heading = _find_heading_index(blocks, other_indexes[-1]) if other_indexes else None
        cause_indexes = [
            index for index in other_indexes if last_heading is not None and index > last_heading
        ]
        other_indexes = [index for index in other_indexes if index not in cause_indexes]

    if cause_section := [index for index in bodies if _is_in_section(CAUSE_TITLE, blocks, index)]:
        cause_indexes, other_indexes, capacity = cause_section, [], max(capacity, _MAX_CAUSE_LINES)

    selected: dict[int, list[int]] = {}
    for index in cause_indexes:
        selected[index] = _truncate_lines(
            blocks[index], _select_informative_lines(blocks[index], headline), capacity
        )
        capacity -= len(selected[index])
    if cause_indexes:
        capacity = min(
            capacity, _MAX_LINES_AFTER_CAUSE if any(selected.values()) else _MAX_NON_ERROR_LINES
        )
    # Prefer a pass's last log messages, which are closest to its failure.
    for index in reversed(other_indexes) if is_chronological else other_indexes:
        selected[index] = _truncate_lines(
            blocks[index], _select_informative_lines(blocks[index], headline), capacity
        )
        capacity -= len(selected[index])
    for index, block in bodies.items():
        if block.kind == "diff" and result.level == "error":
            changes = [
                line_index
                for line_index, line in enumerate(block.lines)
                if classify_diff_line(line) in _CHANGE_STYLES
            ]
            if len(changes) <= _MAX_DIFF_LINES:  # A partial diff is misleading.
                selected[index] = changes
    selected = {index: lines for index, lines in selected.items() if lines}
    total_count = sum(len(block.lines) for block in bodies.values())
    omitted_count = total_count - sum(map(len, selected.values()))
    return list(_build_truncated_blocks(blocks, selected)), omitted_count


def _select_informative_lines(block: Block, headline: str) -> list[int]:
    """Return the line indexes of `block`, except traceback frames and text that `headline` has."""
    indexes = []
    for message in _find_exception_messages(block.lines) if block.is_traceback else [None]:
        lines = [
            line_index
            for line_index in message or range(len(block.lines))
            if block.lines[line_index].strip()
        ]
        first_line = block.lines[lines[0]].strip(" |") if lines else ""
        # The headline names an exception without its module.
        exception_type, colon, description = first_line.partition(": ")
        summary = exception_type.rpartition(".")[2] + colon + description if message else first_line
        is_in_headline = (
            summary in headline if message or colon else headline.endswith(f": {summary}")
        )
        indexes += lines[is_in_headline:]
    return indexes


def _find_exception_messages(lines: Sequence[str]) -> list[list[int]]:
    """Return the line indexes of each exception's message and notes in the traceback `lines`."""
    messages: list[list[int]] = [[]]
    in_frames = in_group = False
    for index, line in enumerate(lines):
        if line.endswith(TRACEBACK) or _NEXT_EXCEPTION.match(
            line.lstrip("| ") if "|" in line else line
        ):
            in_group = bool(_GROUP_MARGIN.match(line))
            in_frames = line.endswith(TRACEBACK)
            messages.append([])
            continue
        in_frames = in_frames and (_GROUP_MARGIN.sub("", line, 1) if in_group else line)[:1] == " "
        if not in_frames:
            messages[-1].append(index)
    return [message for message in messages if message]


def _truncate_lines(block: Block, indexes: list[int], capacity: int) -> list[int]:
    """Select about `capacity` of `indexes`: a caret line and its source line, then both ends."""
    # An ellipsis would take as much space as the one omitted line.
    if len(indexes) <= capacity + bool(capacity):
        return indexes
    caret_lines = [
        line_index
        for pair in pairwise(indexes)
        if _CARETS.match(block.lines[pair[1]])
        for line_index in pair
    ]
    tail = indexes[len(indexes) - capacity // 3 :]
    return sorted(list(dict.fromkeys([*caret_lines[:2], *tail, *indexes]))[: max(capacity, 0)])


def _build_truncated_blocks(
    blocks: Sequence[Block], selected: dict[int, list[int]]
) -> Iterator[Block]:
    """Yield the `selected` lines of each block under its heading, with an ellipsis at each gap."""
    title, previous = None, -1
    for index in sorted(selected):
        block, indexes = blocks[index], selected[index]
        heading = _find_heading_index(blocks, index)
        is_new_section = heading is not None and heading != title
        skipped = range(
            heading + 1 if heading is not None and is_new_section else previous + 1, index
        )
        if heading is not None and is_new_section:
            yield blocks[title := heading]
        if any(blocks[skipped_index].kind != "heading" for skipped_index in skipped):
            yield Block("text", [ELLIPSIS], block.depth)
        lines = [block.lines[indexes[0]]]
        for before, line_index in pairwise(indexes):
            between = block.lines[before + 1 : line_index]
            lines += [ELLIPSIS] if any(map(str.strip, between)) else between[:1]
            lines.append(block.lines[line_index])
        yield block._replace(lines=lines)
        previous = index


def _is_in_section(title: str, blocks: Sequence[Block], index: int) -> bool:
    heading = _find_heading_index(blocks, index)
    return heading is not None and list(blocks[heading].lines) == [title]


def _find_heading_index(blocks: Sequence[Block], index: int) -> int | None:
    return next(
        (candidate for candidate in range(index, -1, -1) if blocks[candidate].kind == "heading"),
        None,
    )
