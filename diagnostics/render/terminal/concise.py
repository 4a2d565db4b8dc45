"""The concise format: one line for each diagnostic, which editors and problem matchers parse."""

from collections.abc import Iterator

from diagnostics.render.formatting import Line, get_level_label
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run, ToolNotification


def render_concise_report(report: Report, verbose: bool) -> Iterator[Line]:
    """Yield the results in log order, then the failure reasons and the notifications."""
    for result in report.results:
        is_verbose_only = result.is_inactive or (
            result.level == "none" and not result.is_not_checked
        )
        if verbose or not is_verbose_only:
            yield render_concise_result(result)
    yield from render_concise_notifications(report, verbose)


def render_concise_notifications(report: Report, verbose: bool) -> Iterator[Line]:
    """Yield each failure reason, then the warning notifications, or all of them if `verbose`."""
    for run, reason in report.get_failure_reasons():
        yield _render_notification(run, reason)
    for run in report.runs:
        for notification in run.notifications:
            if verbose or notification.level == "warning":
                yield _render_notification(run, notification)


def render_concise_result(result: Result) -> Line:
    """Return `main.toy:1:3: error: Message. [T001]`, with the tool's name if there is no file."""
    label, style = result.label, result.level
    if result.is_inactive:
        label, style = "absent" if result.is_absent else "suppressed", "quiet"
    line = _render_line(
        result.position or result.run.reader.tool_name, label, style, result.headline
    )
    if result.occurrences > 1:
        line.append((f" (×{result.occurrences:,})", "quiet"))
    if result.rule_id:
        line.append((f" [{result.rule_id}]", "quiet"))
    return line


def _render_notification(run: Run, notification: ToolNotification) -> Line:
    level, headline = notification.level, notification.text.strip().partition("\n")[0]
    return _render_line(run.reader.tool_name, get_level_label(level), level, headline)


def _render_line(location: str, label: str, style: str, message: str) -> Line:
    return [(f"{location}: " if location else "", "strong"), (label, style), (f": {message}", "")]
