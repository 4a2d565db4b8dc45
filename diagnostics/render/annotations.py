"""`show --format github`: workflow commands that GitHub Actions turns into annotations."""

from collections.abc import Iterator

from diagnostics.render.formatting import format_breadcrumbs, format_count
from diagnostics.render.model.brief import abbreviate_details
from diagnostics.render.model.messages import read_blocks
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import Result
from diagnostics.render.safe_text import sanitize_text, split_escaped_lines
from diagnostics.sarif.reader import get_physical_location, get_source_location

_COMMAND_BY_LEVEL = {"error": "error", "warning": "warning", "note": "notice"}
# The inverse of the unescaping in ActionCommand.cs of the GitHub Actions runner.
_MESSAGE_ESCAPES = str.maketrans({"%": "%25"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render_annotations(report: Report, verbose: bool) -> Iterator[str]:
    """Yield a workflow command for each run failure and each active result.

    Errors come first, because GitHub displays only a limited number of annotations.
    """
    if first_failure := report.first_failure:
        yield _format_command(
            "error", _get_properties(first_failure), _format_message_lines(first_failure, verbose)
        )
    for run in report.failed_runs:
        for reason in [notification.text for notification in run.reasons] or run.failures:
            yield _format_command(
                "error", {"title": f"{run.title} failed"}, split_escaped_lines(reason)
            )
    for group in report.groups:
        if command := _COMMAND_BY_LEVEL.get(group[0].level):
            for result in (member for member in group if member is not first_failure):
                yield _format_command(
                    command, _get_properties(result), _format_message_lines(result, verbose)
                )


def _get_properties(result: Result) -> dict[str, object]:
    """Return the annotation's file, line range, column range and title for `result`."""
    title = f"{result.rule_id} {result.rule_name}".strip() or result.run.tool
    # Prefer a source location: an IR snapshot is not in the checkout, so GitHub cannot display it.
    physical = get_source_location(result.raw) or get_physical_location(result.raw)
    physical = result.run.locations.convert_offsets(physical)
    file, region = result.run.reader.resolve_file(physical), physical.get("region", {})
    if file is None:
        return {"title": title}
    properties: dict[str, object] = {"file": file.path}
    if (line := region.get("startLine", 0)) > 0:
        properties["line"] = line
        if region.get("endLine", 0) > line:  # GitHub supports columns only on one line.
            properties["endLine"] = region["endLine"]
        elif (column := region.get("startColumn", 0)) > 0:
            properties["col"] = column
            if region.get("endColumn", 0) > column:
                properties["endColumn"] = region["endColumn"]
    return properties | {"title": title}


def _format_message_lines(result: Result, verbose: bool) -> list[str]:
    lines = [result.headline]
    if pass_path := format_breadcrumbs(result.pass_names, result.node):
        lines.append(f"In {pass_path}")
    blocks, omitted_count = (
        (read_blocks(result.details), 0) if verbose else abbreviate_details(result)
    )
    lines += [line for block in blocks for line in block.lines]
    lines += [f"… {format_count(omitted_count, 'more line')}"] * bool(omitted_count)
    facts = (f"{name}: {text}" for name, text in result.facts)
    return lines + [line for fact in facts for line in split_escaped_lines(fact)]


def _format_command(name: str, properties: dict[str, object], lines: list[str]) -> str:
    """Return the workflow command `name`, with `properties` and the message `lines` escaped."""
    property_list = ",".join(
        f"{key}={sanitize_text(str(value).translate(_PROPERTY_ESCAPES))}"
        for key, value in properties.items()
    )
    message = "%0A".join(sanitize_text(line).translate(_MESSAGE_ESCAPES) for line in lines)
    return f"::{name} {property_list}::{message}\n"
