"""Rendering of the differences between two logs as text or JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter

import attrs

from diagnostics.render.formatting import (
    format_breadcrumbs,
    format_count,
    format_duration,
    get_level_label,
)
from diagnostics.render.safe_text import sanitize_json, sanitize_text
from diagnostics.sarif.diffing import CounterChange, Diff, PassChange, ResultChange
from diagnostics.sarif.writer import encode_json

_MAX_CHANGES_PER_KIND = 10


def render_diff_json(changes: Diff) -> bytes:
    return sanitize_json(encode_json(attrs.asdict(changes))) + b"\n"


def render_diff_text(changes: Diff) -> Iterator[str]:
    """Yield a section for each nonempty kind of change, then the new and fixed counts."""
    tools = {change.tool for change in changes.passes}
    tools |= {change.tool for change in changes.counters}
    has_several_tools = len(tools) > 1
    sections = {
        "New": list(_format_result_changes(changes.new, "+")),
        "Fixed": list(_format_result_changes(changes.fixed, "-")),
        "Passes": list(_format_pass_changes(changes.passes, has_several_tools)),
        "Counters": [
            _format_counter_change(change, has_several_tools) for change in changes.counters
        ],
        "Failed runs, whose diagnostics may be incomplete": changes.failures,
    }
    for title, lines in sections.items():
        if lines:
            yield f"{title}:"
            yield from (sanitize_text(f"  {line}") for line in lines)
            yield ""
    new_count = sum(entry.count for entry in changes.new)
    fixed_count = sum(entry.count for entry in changes.fixed)
    yield f"{format_count(new_count, 'new diagnostic')}, {fixed_count:,} fixed"


def _format_result_changes(changes: list[ResultChange], sign: str) -> Iterator[str]:
    """Yield `changes` grouped by rule, with `sign` before each line and duplicates counted."""
    by_rule: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for change in changes:
        label = get_level_label(change.level) + (f"[{change.rule}]" if change.rule else "")
        location = ":".join(str(component) for component in (change.path, change.line) if component)
        first_line = change.message.strip().partition("\n")[0].rstrip()
        by_rule[label][f"{location}: {first_line}" if change.path else first_line] += change.count
    for label, counts in by_rule.items():
        entries = list(counts.items())
        for text, count in entries[:_MAX_CHANGES_PER_KIND]:
            yield f"{sign} {label} {text}" + (f" ({count:,} times)" if count > 1 else "")
        if omitted_count := sum(count for _, count in entries[_MAX_CHANGES_PER_KIND:]):
            yield f"{sign} {label} and {omitted_count:,} more (--format json lists them)"


def _format_pass_changes(changes: list[PassChange], includes_tool: bool) -> Iterator[str]:
    for kind, group in groupby(changes, attrgetter("change")):
        yield from (
            _format_pass_change(change, includes_tool)
            for change in islice(group, _MAX_CHANGES_PER_KIND)
        )
        if omitted_count := len(list(group)):
            yield f"{kind:<11} and {omitted_count:,} more (--format json lists them)"


def _format_pass_change(change: PassChange, includes_tool: bool) -> str:
    times = " -> ".join(
        format_duration(time_ns)
        for time_ns in (change.old_ns, change.new_ns)
        if time_ns is not None
    )
    tool = f"{change.tool}: " if includes_tool else ""
    return f"{change.change:<11} {tool}{format_breadcrumbs(change.path.split('/'))} ({times})"


def _format_counter_change(change: CounterChange, includes_tool: bool) -> str:
    old, new = ("none" if value is None else f"{value:,}" for value in (change.old, change.new))
    tool = f"{change.tool}: " if includes_tool else ""
    return f"{tool}{change.name}: {old} -> {new} ({(change.new or 0) - (change.old or 0):+,})"
