"""`show --format markdown`, for a job summary or a bug report.

Markdown from a log is parsed into blocks and rendered again, so that it cannot inject HTML, an
image, a mention or an unclosed fence.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from diagnostics.render.formatting import (
    UNLIMITED_WIDTH,
    Line,
    format_count,
    format_timeline_problem,
    strip_styles,
)
from diagnostics.render.model.brief import abbreviate_details
from diagnostics.render.model.excerpts import truncate_to_width
from diagnostics.render.model.messages import Block, format_rule_help, read_blocks
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.safe_text import escape_ci_commands, escape_controls
from diagnostics.render.terminal.pass_tree import render_counters, render_passes
from diagnostics.render.terminal.result import ResultRenderer, render_notification
from diagnostics.sarif.markdown import escape, format_code_block, format_heading

# GitHub discards a job summary larger than 1 MiB. Leave a margin for the step's other output.
_MAX_BYTES = 1_000_000
_MAX_HEADER_BYTES = 100_000
_MAX_BLOCK_LINES = 1000
_MAX_LINE_LENGTH = 2000
_MENTION = re.compile(r"(?<![^\W_])@[A-Za-z0-9](?:[A-Za-z0-9@/-]|(?<!\\)_)*")


class _Section(NamedTuple):
    """Paragraphs that are included or omitted together. If omitted, they count as `noun`."""

    paragraphs: Iterable[str]
    noun: str = ""
    item_count: int = 1


def render_markdown(report: Report, verbose: bool) -> Iterator[str]:
    """Yield the verdict, the failure reasons, the errors and the rest, up to the size limit."""
    tools = ", ".join(dict.fromkeys(run.tool for run in report.runs))
    yield _render_heading(2, f"{report.tally_prefix} {report.tally}") + "\n"
    summary_lines = report.checks.sentence if report.checks else "", report.stopped_sentence, tools
    used_bytes, omitted_counts = 0, Counter[str]()
    for sections, limit in (
        (
            chain(
                [_Section(map(_escape_text, summary_lines))],
                _render_failure_reasons(report, verbose),
                _render_coverage(report),
            ),
            _MAX_HEADER_BYTES,
        ),
        (_render_body(report, verbose), _MAX_BYTES),
    ):
        is_full = False
        for paragraphs, noun, item_count in sections:
            text = (
                ""
                if is_full
                else "".join(f"\n{paragraph}\n" for paragraph in paragraphs if paragraph)
            )
            size = len((text := escape_ci_commands(text)).encode())
            if is_full or used_bytes + size > limit:
                is_full = is_full or size < limit // 10  # Skip a huge result, but continue.
                omitted_counts[noun] += item_count
            else:
                used_bytes += size
                yield text
    if omissions := [format_count(count, noun) for noun, count in omitted_counts.items() if noun]:
        yield (
            f"\n> **Omitted** to stay under the 1 MiB job summary limit: {', '.join(omissions)}."
            " `diagnostics show -v` prints everything.\n"
        )


def _render_failure_reasons(report: Report, verbose: bool) -> Iterator[_Section]:
    for run, reason in report.get_failure_reasons():
        lines = render_notification(reason, f"{run.title} failed", UNLIMITED_WIDTH, verbose)
        if reason.locations or reason.exception or "\n" in reason.text:
            yield _Section([_render_code_block(lines)], "failure reason")
        else:
            message = _escape_text(f"{run.title}: {reason.text}")
            yield _Section([f"> **Failed:** {message}"], "failure reason")


def _render_coverage(report: Report) -> Iterator[_Section]:
    if report.checks and (stages := report.checks.stages):
        rows = [report.checks.stage_headings, ["---"] * len(report.checks.stage_headings)]
        rows += [[_escape_text(cell) for cell in stage.cells] for stage in stages]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        yield _Section([table], "stage", len(stages))


def _render_body(report: Report, verbose: bool) -> Iterator[_Section]:
    """Yield the diagnostics, notifications, timelines and, if `verbose`, rule descriptions."""
    groups = [
        group
        for group in report.groups
        if verbose or group[0].level != "none" or group[0].is_not_checked
    ]
    for group in groups:
        yield from _render_group(report, group, verbose)
    for state, count in report.inactive_counts.items() if verbose else ():
        noun = f"{state} diagnostic"
        yield _Section([_render_heading(3, format_count(count, noun))])
        for result in report.results:
            if result.is_inactive and result.is_absent == (state == "absent"):
                yield _Section(_render_result(result, verbose), noun)
    if notifications := [(run, entry) for run in report.runs for entry in run.notifications]:
        yield _Section([_render_heading(3, "Notifications")])
        for run, notification in notifications:
            lines = render_notification(notification, run.title, UNLIMITED_WIDTH, verbose)
            yield _Section([_render_code_block(lines)], "notification")
    for run in report.runs:
        if run.timeline.passes or run.timeline.counters or run.reader.timeline_damage:
            yield _Section(_render_timeline(run, verbose), "timeline")
    for first, *_ in groups:
        if verbose and first.level != "none" and (text := format_rule_help(first.rule)):
            title = _render_heading(3, f"About {first.rule_id}")
            yield _Section(chain([title], _render_blocks(read_blocks(text), 4)), "rule description")


def _render_group(report: Report, group: Sequence[Result], verbose: bool) -> Iterator[_Section]:
    first = group[0]
    rule = f"{first.rule_id} {first.rule_name}".strip() or "No rule"
    noun = "diagnostic" if first.level == "none" else first.level
    title = [_render_heading(3, f"{rule}: {format_count(len(group), noun)}")]
    displayed, omitted = report.split_group(group, verbose)
    for result in displayed:
        yield _Section(chain(title, _render_result(result, verbose)), noun)
        title = []
    if omitted:
        yield _Section([*title, f"… and {len(omitted):,} more."], noun, len(omitted))


def _render_result(result: Result, verbose: bool) -> Iterator[str]:
    renderer = ResultRenderer(result, UNLIMITED_WIDTH, verbose)
    count_suffix = f" (×{result.occurrences:,})" if result.occurrences > 1 else ""
    has_level_in_heading = not result.is_inactive and result.level != "none"
    label = "" if has_level_in_heading else f"{result.label} {result.rule_id}".strip() + ": "
    yield _render_heading(4, label + result.headline + count_suffix)
    yield _render_code_block(renderer.render_source())
    blocks, omitted_count = (
        (read_blocks(result.details), 0) if verbose else abbreviate_details(result)
    )
    yield from _render_blocks(blocks, 5)
    if omitted_count:
        yield f"… {format_count(omitted_count, 'more line')} with `-v`."
    yield _render_code_block(renderer.render_attachments())


def _render_blocks(blocks: Iterable[Block], depth: int) -> Iterator[str]:
    """Yield `blocks` as escaped Markdown, with headings starting at level `depth`."""
    for block in blocks:
        if block.kind == "heading":
            yield _render_heading(depth + block.depth, " ".join(block.lines))
        elif block.kind == "text":
            yield "\\\n".join(filter(None, map(_escape_text, _truncate_lines(block.lines))))
        else:
            language = "diff" if block.kind == "diff" else "text"
            yield format_code_block("\n".join(_truncate_lines(block.lines)), language)


def _render_timeline(run: Run, verbose: bool) -> Iterator[str]:
    label = f" ({run.label})" if run.label else ""
    if problem := run.reader.timeline_damage:
        yield f"> **Warning:** {_escape_text(f'{run.title}: {format_timeline_problem(problem)}')}"
    if run.timeline.passes:
        yield _render_heading(3, f"Passes{label}")
        yield _render_code_block(render_passes(run.timeline, UNLIMITED_WIDTH, verbose))
    if run.timeline.counters:
        yield _render_heading(3, f"Counters{label}")
        yield _render_code_block(render_counters(run.timeline.counters, UNLIMITED_WIDTH, verbose))


def _render_code_block(lines: Iterable[Line]) -> str:
    """Return terminal `lines` as a fenced code block, or "" if there are none."""
    texts = _truncate_lines([escape_controls(strip_styles(line)) for line in lines])
    return format_code_block("\n".join(texts), "text") if texts else ""


def _truncate_lines(lines: Sequence[str]) -> list[str]:
    retained = [truncate_to_width(line, _MAX_LINE_LENGTH) for line in lines[:_MAX_BLOCK_LINES]]
    omitted_count = len(lines) - len(retained)
    return retained + [f"… {format_count(omitted_count, 'more line')}"] * bool(omitted_count)


def _render_heading(depth: int, title: str) -> str:
    return _escape_mentions(
        format_heading(depth, truncate_to_width(escape_controls(title), _MAX_LINE_LENGTH))
    )


def _escape_text(text: str) -> str:
    return _escape_mentions(
        escape(truncate_to_width(escape_controls(" ".join(text.split())), _MAX_LINE_LENGTH))
    )


def _escape_mentions(markdown: str) -> str:
    """Wrap each `@name` in `markdown` in a code span, where GitHub sends no notification."""
    return _MENTION.sub(r"`\g<0>`", markdown)
