"""The pass tree, with similar passes grouped and minor ones pruned to keep it readable."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from diagnostics.render.cells import cell_len, set_cell_size
from diagnostics.render.formatting import (
    Line,
    format_count,
    format_counters,
    format_duration,
    strip_styles,
)
from diagnostics.render.model.excerpts import truncate_to_width
from diagnostics.render.model.timeline import Timeline, TimelinePass
from diagnostics.render.safe_text import escape_controls
from diagnostics.render.terminal.lines import wrap_line

_MAX_BRIEF_ROWS = 24
_CHANGED_WEIGHT = 8  # Multiplies the duration of a pass that changed the IR when ranking rows.
_MAX_GUIDE_DEPTH = 24
_MAX_ORDERED_SIBLINGS = 12
_MAX_CHANGED_PASS_NAMES = 2
_BAR_CELLS = 10
_TIME_CELLS = 9
_MAX_NAME_CELLS = 72
_MIN_WIDTH_FOR_BARS = 90
_MIN_LABEL_CELLS = 20
_MAX_BRIEF_COUNTERS = 12
_MAX_BRIEF_COUNTERS_PER_PASS = 2


@dataclass(frozen=True, slots=True)
class _PassRow:
    """One row of the tree. `guides` is its branch prefix; `labels` are (style, text) pairs."""

    guides: str
    name: str
    count: str
    duration_ns: int
    time: str
    labels: Sequence[tuple[str, str]]
    counters: dict[str, int]
    is_remainder: bool = False


class _PassGroup:
    """A tree node for sibling passes with the same name and status."""

    def __init__(self, passes: list[TimelinePass], depth: int) -> None:
        self.passes = passes
        self.depth = depth
        self.duration_ns = sum(pass_.net_ns for pass_ in passes)
        self.children: list[_PassGroup] = []
        # `_build_tree` updates these four attributes to include the descendants.
        self.pass_count = len(passes)
        self.has_failure = any(pass_.status != "ok" or pass_.error_count for pass_ in passes)
        self.changed = any(pass_.changed for pass_ in passes)
        self.skipped = passes[0].skipped

    @property
    def priority(self) -> tuple[bool, bool, bool, int]:
        """The sort key for pruning: groups with lower keys are displayed first."""
        weight = _CHANGED_WEIGHT if self.changed else 1
        return not self.has_failure, not self.skipped, self.depth > 0, -self.duration_ns * weight


def _iter_rows(passes: Sequence[TimelinePass], verbose: bool) -> Iterator[_PassRow]:
    """Yield the tree's rows in preorder, pruned to the highest priorities unless `verbose`."""
    roots = _build_tree(passes)
    displayed = None if verbose else _select_displayed_groups(roots)
    pending = _create_branches(roots, displayed, None)
    while pending:
        guides, child_guides, item = pending.pop()
        if isinstance(item, list):
            yield _create_remainder_row(guides, item)
            continue
        is_expanded = displayed is None or not displayed.isdisjoint(item.children)
        yield _create_row(guides, item, is_expanded)
        if is_expanded:
            pending += _create_branches(
                item.children, displayed, child_guides[-3 * _MAX_GUIDE_DEPTH :]
            )


def get_pass_labels(passes: Sequence[TimelinePass]) -> list[tuple[str, str]]:
    """Return (style, text) labels for the status, diagnostics and IR changes of `passes`.

    All of `passes` must have the same status.
    """
    labels = []
    if passes[0].skipped:
        labels.append(("note", "skipped"))
    elif (status := passes[0].status) != "ok":
        labels.append(("error" if status == "failed" else "warning", status))
    if error_count := sum(pass_.error_count for pass_ in passes):
        labels.append(("error", format_count(error_count, "error")))
    if warning_count := sum(pass_.warning_count for pass_ in passes):
        labels.append(("warning", format_count(warning_count, "warning")))
    if changed_count := sum(pass_.changed is True for pass_ in passes):
        fraction = f" {changed_count:,} of {len(passes):,}" if changed_count < len(passes) else ""
        labels.append(("changed", f"changed IR{fraction}"))
    return labels


def _build_tree(passes: Sequence[TimelinePass]) -> list[_PassGroup]:
    """Group `passes` into a tree, and return its roots."""
    # Iterate, because passes of a recursive function can nest as deep as the recursion limit.
    roots = _group_siblings(
        [pass_ for pass_ in passes if pass_.parent is None], 0, may_reorder=False
    )
    groups = list(roots)
    for group in groups:
        children = [child for pass_ in group.passes for child in pass_.children]
        group.children = _group_siblings(
            children, group.depth + 1, may_reorder=len(group.passes) > 1
        )
        groups += group.children
    for group in reversed(groups):
        for child in group.children:
            group.pass_count += child.pass_count
            group.has_failure |= child.has_failure
            group.changed |= child.changed
            group.skipped |= child.skipped
    return roots


def _group_siblings(
    siblings: list[TimelinePass], depth: int, may_reorder: bool
) -> list[_PassGroup]:
    """Group adjacent `siblings` that have the same key, which preserves their order.

    Group nonadjacent ones too if `may_reorder` is true or the list would be too long.
    """
    adjacent_groups = [list(passes) for _, passes in groupby(siblings, _get_group_key)]
    if len(adjacent_groups) <= _MAX_ORDERED_SIBLINGS and not may_reorder:
        return [_PassGroup(passes, depth) for passes in adjacent_groups]
    passes_by_key: dict[tuple[str, str, bool, bool], list[TimelinePass]] = {}
    for pass_ in siblings:
        passes_by_key.setdefault(_get_group_key(pass_), []).append(pass_)
    return [_PassGroup(passes, depth) for passes in passes_by_key.values()]


def _get_group_key(pass_: TimelinePass) -> tuple[str, str, bool, bool]:
    return pass_.name, pass_.status, pass_.error_count > 0, pass_.skipped


def _select_displayed_groups(roots: list[_PassGroup]) -> set[_PassGroup]:
    """Return up to `_MAX_BRIEF_ROWS` groups by best-first search, each with its ancestors."""
    displayed: set[_PassGroup] = set()
    candidates = list(roots)
    frontier = [(group.priority, index) for index, group in enumerate(candidates)]
    heapq.heapify(frontier)
    while frontier and len(displayed) < _MAX_BRIEF_ROWS:
        group = candidates[heapq.heappop(frontier)[1]]
        displayed.add(group)
        for child in group.children:
            heapq.heappush(frontier, (child.priority, len(candidates)))
            candidates.append(child)
    return displayed


def _create_branches(
    siblings: list[_PassGroup], displayed: set[_PassGroup] | None, indent: str | None
) -> list[tuple[str, str, _PassGroup | list[_PassGroup]]]:
    """Return (guides, children's guides, item) for each sibling, in reverse order.

    Two or more siblings that are not in `displayed` become one list item. `displayed` is None to
    display all, and `indent` is None for roots.
    """
    items: list[_PassGroup | list[_PassGroup]] = list(siblings)
    if (
        displayed is not None
        and len(hidden := [group for group in siblings if group not in displayed]) > 1
    ):
        items = [*(group for group in siblings if group in displayed), hidden]
    if indent is None:
        return [("", "", item) for item in reversed(items)]
    return [
        (indent + "├─ ", indent + "│  ", item) if index else (indent + "└─ ", indent + "   ", item)
        for index, item in enumerate(reversed(items))
    ]


def _create_row(guides: str, group: _PassGroup, is_expanded: bool) -> _PassRow:
    """Return the row of `group`. Unless `is_expanded`, its labels summarize its descendants."""
    passes = group.passes
    count = f" ×{len(passes):,}" if len(passes) > 1 else ""
    at_least = any(pass_.is_lower_bound for pass_ in passes)
    time = "" if passes[0].skipped else format_duration(group.duration_ns, at_least)
    labels = get_pass_labels(passes)
    if (
        len(locations := {pass_.function_location for pass_ in passes}) == 1
        and passes[0].function_location
    ):
        labels.append(("quiet", locations.pop()))
    if group.children and not is_expanded:
        labels.append(("quiet", f"{format_count(group.pass_count - len(passes), 'pass')} inside"))
        labels += _get_hidden_labels(
            group.children, lists_changes=not any(pass_.changed for pass_ in passes)
        )
    counters: Counter[str] = Counter()
    for pass_ in passes:
        counters.update(pass_.counters)
    return _PassRow(guides, passes[0].name, count, group.duration_ns, time, labels, dict(counters))


def _create_remainder_row(guides: str, groups: list[_PassGroup]) -> _PassRow:
    """Return the "… N more" row that summarizes the pruned `groups`."""
    name = f"… {sum(len(group.passes) for group in groups):,} more"
    duration_ns = sum(group.duration_ns for group in groups)
    labels = _get_hidden_labels(groups, lists_changes=True)
    time = format_duration(
        duration_ns, any(pass_.is_lower_bound for group in groups for pass_ in group.passes)
    )
    return _PassRow(guides, name, "", duration_ns, time, labels, {}, is_remainder=True)


def _get_hidden_labels(hidden: list[_PassGroup], lists_changes: bool) -> list[tuple[str, str]]:
    """Return labels for the failures, skips and IR changes in `hidden` and its descendants."""
    groups = list(hidden)
    for group in groups:
        groups += group.children
    passes = [pass_ for group in groups for pass_ in group.passes]
    labels = []
    if failed_count := sum(pass_.status == "failed" or pass_.error_count > 0 for pass_ in passes):
        labels.append(("error", f"{failed_count:,} failed"))
    if skipped_count := sum(pass_.skipped for pass_ in passes):
        labels.append(("note", f"{skipped_count:,} skipped"))
    names = list(dict.fromkeys(pass_.name for pass_ in passes if pass_.changed))
    if names and lists_changes:
        count_suffix = (
            f" +{len(names) - _MAX_CHANGED_PASS_NAMES:,}"
            if len(names) > _MAX_CHANGED_PASS_NAMES
            else ""
        )
        labels.append(
            ("changed", f"IR changed by {', '.join(names[:_MAX_CHANGED_PASS_NAMES])}{count_suffix}")
        )
    return labels


def render_passes(timeline: Timeline, width: int, verbose: bool) -> Iterator[Line]:
    """Yield the pass tree of `timeline`, with names, durations, bars and labels in columns."""
    rows = list(_iter_rows(timeline.passes, verbose))
    bar_cells = _BAR_CELLS if width >= _MIN_WIDTH_FOR_BARS else 0
    time_cells = max([_TIME_CELLS, *(len(row.time) + 2 for row in rows)])
    available_cells = max(width - time_cells - bar_cells - _MIN_LABEL_CELLS, width // 2)
    max_name_cells = max(
        (cell_len(row.guides + escape_controls(row.name) + row.count) for row in rows), default=0
    )
    name_cells = min(max_name_cells, available_cells, _MAX_NAME_CELLS)
    max_duration_ns = max((row.duration_ns for row in rows), default=0)
    truncates_names = available_cells < max_name_cells and available_cells <= _MAX_NAME_CELLS
    compresses_guides = truncates_names and any(len(row.guides) > name_cells // 2 for row in rows)
    for row in rows:
        guides = _compress_guides(row.guides, name_cells // 2) if compresses_guides else row.guides
        line = _render_name(row, guides, name_cells, truncates_names)
        line.append((f"{row.time:>{time_cells}}", "quiet"))
        labels = render_labels(
            row.labels, row.counters, None if verbose else _MAX_BRIEF_COUNTERS_PER_PASS
        )
        if bar_cells:
            bar = _render_bar(row.duration_ns / (max_duration_ns or 1))
            line.append((f" {bar:{bar_cells}}" if labels else f" {bar}".rstrip(), "bar"))
        used_cells = cell_len(strip_styles(line)) + 2
        if not labels or used_cells + cell_len(strip_styles(labels)) <= width:
            yield [*line, ("  " * bool(labels), ""), *labels]
        elif width - used_cells >= _MIN_LABEL_CELLS - 4:
            yield from wrap_line(labels, width, [*line, ("  ", "")], [(" " * used_cells, "")])
        else:
            yield line
            yield from wrap_line(labels, width, [(" " * 6, "")])


def render_labels(
    labels: Sequence[tuple[str, str]], counters: dict[str, int], limit: int | None = None
) -> Line:
    """Return the part of a pass's row after its duration: `labels`, and up to `limit` counters."""
    line: Line = []
    for style, text in labels:
        line += [(", ", "quiet"), (text, style)]
    if displayed := dict(islice(counters.items(), limit)):
        line += [
            ("  ", ""),
            (format_counters(displayed) + " …" * (len(displayed) < len(counters)), "quiet"),
        ]
    return line[1:]


def render_counters(counters: dict[str, int], width: int, verbose: bool) -> Iterator[Line]:
    displayed = list(islice(counters.items(), None if verbose else _MAX_BRIEF_COUNTERS))
    value_cells = max(len(f"{value:,}") for _, value in displayed)
    max_name_cells = max(cell_len(escape_controls(name)) for name, _ in displayed)
    name_cells = min(max_name_cells, max(width - value_cells - 2, 10))
    for name, value in displayed:
        label = set_cell_size(truncate_to_width(escape_controls(name), name_cells), name_cells)
        yield [(f"{label}  {value:>{value_cells},}", "")]
    if len(displayed) < len(counters):
        yield [(f"… {len(counters) - len(displayed):,} more", "quiet")]


def _compress_guides(guides: str, cells: int) -> str:
    """Return `guides` with one cell per level instead of three, left-truncated to `cells`."""
    guides = guides and guides[::3] + " "
    return guides if len(guides) <= cells else "…" + guides[1 - cells :]


def _render_name(row: _PassRow, guides: str, cells: int, truncates: bool) -> Line:
    """Return `guides` and the name of `row`, padded to `cells`."""
    name = escape_controls(row.name)
    if truncates:
        name = truncate_to_width(name, cells - len(guides) - len(row.count))
    label = name + row.count
    has_error = any(style == "error" for style, _ in row.labels)
    style = "quiet" if row.is_remainder else "error" if has_error else "" if guides else "strong"
    return [(guides, "quiet"), (label, style), (" " * (cells - cell_len(guides + label)), "")]


def _render_bar(fraction: float) -> str:
    full_cells, half_cells = divmod(round(fraction * _BAR_CELLS * 2), 2)
    return "━" * full_cells + "╸" * half_cells
