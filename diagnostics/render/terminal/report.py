"""The text report of `show`, the summary of `run`, and the output of `context.show()`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from diagnostics.render.formatting import UNLIMITED_WIDTH, Line, format_count, format_relative_path
from diagnostics.render.model.messages import format_rule_help, read_blocks
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import ALREADY_PRINTED_RULE_IDS, Result, count_occurrences
from diagnostics.render.model.runs import Run
from diagnostics.render.safe_text import format_shell_command
from diagnostics.render.terminal.concise import render_concise_notifications, render_concise_result
from diagnostics.render.terminal.coverage import render_coverage
from diagnostics.render.terminal.lines import MIN_WIDTH, LineWriter, format_line, wrap_line
from diagnostics.render.terminal.result import (
    render_blocks,
    render_notification,
    render_result_lines,
)
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.types import Json

_MAX_BRIEF_NOTIFICATIONS = 5
_MAX_BRIEF_TIMELINES = 4
_MAX_SUMMARY_RESULTS = 3
_DEFAULT_LIMIT = 20
_HANGING_INDENT: Line = [("  ", "")]


def render_report(report: Report, width: int, verbose: bool) -> Iterator[Line]:
    """Yield the diagnostics, timelines, coverage table and verdict of `report`."""
    yield from _render_grouped_diagnostics(report, width, verbose)
    yield from _render_timelines(report, width, verbose)
    yield from _render_coverage_section(report, width, verbose)
    yield from render_verdict(report, width)
    state_counts = {"informational": report.counts["none"], **report.inactive_counts}
    hidden_counts = {f"{state} diagnostic": count for state, count in state_counts.items()}
    if not verbose and (
        omissions := [format_count(count, noun) for noun, count in hidden_counts.items() if count]
    ):
        yield from wrap_line(
            [(f"-v also shows {', '.join(omissions)}, and all details.", "quiet")], width
        )


def render_text(report: Report, verbose: bool, color: bool = False) -> Iterator[str]:
    """Yield the lines of the text report for a file, without wrapping."""
    for line in render_report(report, UNLIMITED_WIDTH, verbose):
        yield format_line(line, color) + "\n"


def render_result(
    run: Json, result: Json, color: bool = False, width: int | None = None, verbose: bool = False
) -> str:
    """Return `result` as text without a final newline. `run["results"]` is not needed."""
    width = UNLIMITED_WIDTH if width is None else max(width, MIN_WIDTH)
    lines = render_result_lines(
        Result(Run(RunReader.from_trusted_run(run)), result), width, verbose, mentions_flags=False
    )
    return "\n".join(format_line(line, color) for line in lines)


def print_diagnostics(
    run: Json,
    file: IO[str],
    verbose: bool = False,
    limit: int | None = _DEFAULT_LIMIT,
    summary: bool = True,
    format: str = "text",
    color: bool | None = None,
) -> None:
    """Print the first `limit` errors of `run` and then its warnings to `file`, like a compiler.

    `run` must have been recorded by this library. Print nothing if it has nothing to report. If
    `summary` is true, end with the verdict line.
    """
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise ValueError(f"limit: expected an integer >= 0 or None, got {limit!r}")
    if format not in ("text", "concise"):
        raise ValueError(f"format: expected 'text' or 'concise', got {format!r}")
    report, writer = Report([Run(RunReader.from_trusted_run(run))]), LineWriter(file, color)
    if format == "concise":
        lines = list(_render_concise_diagnostics(report, verbose, limit))
    else:
        lines = list(_render_ordered_diagnostics(report, writer.width, verbose, limit))
    if lines and summary:
        lines += render_verdict(report, writer.width)
    elif lines and not lines[-1]:
        lines.pop()
    writer.write_lines(lines)


def print_summary(log: Json, path: Path, color: bool | None = None) -> None:
    """Print the first errors (or warnings) of `log` and the `show` command for `path` to stderr.

    `log` must have been recorded by this library.
    """
    if sys.stderr is None:
        return
    directory = path.absolute().parent
    readers = (RunReader.from_trusted_run(run, directory) for run in log["runs"])
    report = Report(Run(reader, str(path), directory) for reader in readers)
    writer = LineWriter(sys.stderr, color)
    writer.write_lines(_render_summary(report, path, writer.width))


def _render_summary(report: Report, path: Path, width: int) -> Iterator[Line]:
    yield []
    not_checked = [result for result in report.not_checked if result.level != "error"]
    errors = report.select_top_errors(_MAX_SUMMARY_RESULTS)
    warnings = [
        result
        for group in report.groups
        for result in group
        if result.level == "warning"
        and not (result.is_not_checked or result.rule_id in ALREADY_PRINTED_RULE_IDS)
    ]
    displayed = errors or warnings[:_MAX_SUMMARY_RESULTS]
    yield from _render_results(displayed + not_checked[:_MAX_SUMMARY_RESULTS], width, verbose=False)
    yield from _render_failure_reasons(report, width, verbose=False)
    yield from _render_notifications(report, width, verbose=False)
    yield from _render_coverage_section(report, width, verbose=False)
    yield from render_verdict(report, width)
    command = format_shell_command(["diagnostics", "show", format_relative_path(path)])
    yield [("Full report: ", "quiet"), (command, "")]


def _render_grouped_diagnostics(report: Report, width: int, verbose: bool) -> Iterator[Line]:
    """Yield the errors, the failure reasons, the other diagnostics and the notifications."""
    error_groups = [group for group in report.groups if group[0].level == "error"]
    for group in error_groups:
        yield from _render_group(report, group, width, verbose)
    yield from _render_failure_reasons(report, width, verbose)
    for group in report.groups[len(error_groups) :]:
        if verbose or group[0].level != "none" or group[0].is_not_checked:
            yield from _render_group(report, group, width, verbose)
    if verbose:
        yield from _render_results(
            (result for result in report.results if result.is_inactive), width, verbose
        )
    yield from _render_notifications(report, width, verbose)


def _render_ordered_diagnostics(
    report: Report, width: int, verbose: bool, limit: int | None
) -> Iterator[Line]:
    """Yield the diagnostics of each level in reporting order, without command-line flags."""
    for level, displayed, omission in _limit_results_by_level(report, verbose, limit):
        yield from _render_results(displayed, width, verbose, mentions_flags=False)
        if omission:
            yield from (omission, [])
        if level == "error":
            yield from _render_failure_reasons(report, width, verbose, mentions_flags=False)
    if verbose:
        inactive = (result for result in report.results if result.is_inactive)
        yield from _render_results(inactive, width, verbose, mentions_flags=False)
        for group in report.groups:
            yield from _render_rule_help(group[0], width)
    yield from _render_notifications(report, width, verbose, mentions_flags=False)


def _render_concise_diagnostics(report: Report, verbose: bool, limit: int | None) -> Iterator[Line]:
    for _, displayed, omission in _limit_results_by_level(report, verbose, limit):
        yield from map(render_concise_result, displayed)
        if omission:
            yield omission
    if verbose:
        yield from (
            render_concise_result(result) for result in report.results if result.is_inactive
        )
    yield from render_concise_notifications(report, verbose)


def _limit_results_by_level(
    report: Report, verbose: bool, limit: int | None
) -> Iterator[tuple[str, list[Result], Line]]:
    """Yield (level, displayed results, line that counts the omitted ones) for each level.

    `limit` applies to errors. The limit for other levels is at least `_DEFAULT_LIMIT`, so that a
    low `limit` does not hide warnings.
    """
    non_error_limit = None if limit is None or verbose else max(limit, _DEFAULT_LIMIT)
    for level in "error", "warning", "note", "none":
        results = [
            result for result in report.results if result.level == level and not result.is_inactive
        ]
        if level == "none" and not verbose:
            results = [result for result in results if result.is_not_checked]
        displayed = results[: limit if level == "error" else non_error_limit]
        omission: Line = []
        if hidden_count := count_occurrences(results[len(displayed) :]):
            omission = [(f"… and {format_count(hidden_count, f'more {results[0].label}')}", level)]
        yield level, displayed, omission


def _render_results(
    results: Iterable[Result], width: int, verbose: bool, mentions_flags: bool = True
) -> Iterator[Line]:
    for result in results:
        yield from render_result_lines(result, width, verbose, mentions_flags=mentions_flags)
        yield []


def _render_group(
    report: Report, group: Sequence[Result], width: int, verbose: bool
) -> Iterator[Line]:
    """Yield the first results of `group`, which share a rule and level, and count the others."""
    first = group[0]
    displayed, omitted = report.split_group(group, verbose)
    yield from _render_results(displayed, width, verbose)
    if omitted:
        files = {result.run.reader.get_path_and_line(result.raw)[0] for result in omitted} - {None}
        rule_suffix = f" from {first.rule_id}" if first.rule_id else ""
        file_suffix = f" in {format_count(len(files), 'file')}" if len(files) > 1 else ""
        omission = f"… and {format_count(count_occurrences(omitted), f'more {first.label}')}"
        line = [
            (omission, first.level),
            (rule_suffix + file_suffix, ""),
            (" (-v shows all)", "quiet"),
        ]
        yield from wrap_line(line, width, later_margin=_HANGING_INDENT)
        yield []
    if verbose:
        yield from _render_rule_help(first, width)


def _render_rule_help(result: Result, width: int) -> Iterator[Line]:
    if result.level != "none" and (blocks := read_blocks(format_rule_help(result.rule))):
        yield [(f"About {result.rule_id}", "gutter")]
        yield from render_blocks(blocks, _HANGING_INDENT, width)
        yield []


def _render_failure_reasons(
    report: Report, width: int, verbose: bool, mentions_flags: bool = True
) -> Iterator[Line]:
    for run, reason in report.get_failure_reasons():
        yield from render_notification(
            reason, f"{run.title} failed", width, verbose, mentions_flags=mentions_flags
        )
        yield []


def _render_coverage_section(report: Report, width: int, verbose: bool) -> Iterator[Line]:
    if report.checks and report.checks.stages:
        yield from render_coverage(report.checks, width, verbose)
        yield []


def render_verdict(report: Report, width: int) -> list[Line]:
    """Return the lines for the stopped runs, the checks, and the outcome with its counts."""
    line = [(report.tally_prefix, report.style), (f" {report.tally}", "strong")]
    if len(report.runs) == 1:
        line.append((f"  ({report.runs[0].tool})", "quiet"))
    lines = [[(report.stopped_sentence, "quiet")]] if report.stopped_sentence else []
    if report.checks:
        lines.append([(report.checks.sentence, report.checks.style)])
    return [
        row
        for text in (*lines, line)
        for row in wrap_line(text, width, later_margin=_HANGING_INDENT)
    ]


def _render_notifications(
    report: Report, width: int, verbose: bool, mentions_flags: bool = True
) -> Iterator[Line]:
    notifications = [(run, entry) for run in report.runs for entry in run.notifications]
    warnings = [(run, entry) for run, entry in notifications if entry.level == "warning"]
    displayed = notifications if verbose else warnings[:_MAX_BRIEF_NOTIFICATIONS]
    for run, notification in displayed:
        yield from render_notification(
            notification, run.title, width, verbose, mentions_flags=mentions_flags
        )
    if omitted_count := len(notifications if mentions_flags or verbose else warnings) - len(
        displayed
    ):
        omission = format_count(omitted_count, "more notification")
        yield from wrap_line(
            [(f"-v shows {omission}." if mentions_flags else f"… and {omission}", "quiet")], width
        )
    if displayed or omitted_count:
        yield []


def _render_timelines(report: Report, width: int, verbose: bool) -> Iterator[Line]:
    from diagnostics.render.terminal.pass_tree import (  # For `show` only.
        render_counters,
        render_passes,
    )

    runs = [run for run in report.runs if run.timeline.passes or run.timeline.counters]
    displayed = (
        runs if verbose else sorted(runs, key=lambda run: not run.failures)[:_MAX_BRIEF_TIMELINES]
    )
    for run in displayed:
        if run.timeline.passes:
            yield _render_title("Passes", run)
            yield from render_passes(run.timeline, width, verbose)
            yield []
        if run.timeline.counters:
            yield _render_title("Counters", run)
            yield from render_counters(run.timeline.counters, width, verbose)
            yield []
    if omitted_count := len(runs) - len(displayed):
        yield from wrap_line(
            [(f"-v shows the passes of {format_count(omitted_count, 'more run')}.", "quiet")], width
        )
        yield []


def _render_title(title: str, run: Run) -> Line:
    return [(title, "gutter"), (f" ({run.label})" if run.label else "", "quiet")]
