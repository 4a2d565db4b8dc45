"""Finds the passes with the most self time, summed over all their executions."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from diagnostics.render.formatting import format_count
from diagnostics.render.model.report import Report
from diagnostics.render.model.runs import Run
from diagnostics.render.model.timeline import TimelinePass

_MAX_GROUP_COUNT = 8


class PassGroup(NamedTuple):
    """Every execution of the passes with one tool, name and source location, in any process."""

    process_label: str
    """The label of the process that ran them, or the number of processes if there are several."""
    source_location: str
    passes: list[TimelinePass]

    @property
    def total_self_time_ns(self) -> int:
        return sum(pass_.self_time_ns for pass_ in self.passes)

    @property
    def is_lower_bound(self) -> bool:
        return any(pass_.is_lower_bound for pass_ in self.passes)

    @property
    def slowest_pass(self) -> TimelinePass:
        return max(self.passes, key=lambda pass_: pass_.self_time_ns)

    @property
    def parent_names(self) -> tuple[str, ...]:
        """The path of the parent of all the executions; empty if their parents' paths differ."""
        passes_by_parent = {pass_.parent: pass_ for pass_ in self.passes}
        paths = (pass_.names[:-1] for pass_ in passes_by_parent.values())
        first_path = next(paths)
        return first_path if all(path == first_path for path in paths) else ()


def find_slowest_passes(
    report: Report, get_process_label: Callable[[Run, int], str]
) -> list[PassGroup]:
    """Return the groups with the most self time, in descending order.

    `get_process_label` takes a run and a lane index.
    """
    passes_by_key: defaultdict[tuple[str, str, str], list[TimelinePass]] = defaultdict(list)
    lanes: defaultdict[tuple[str, str, str], set[tuple[Run, int]]] = defaultdict(set)
    for run in report.runs:
        for pass_ in run.timeline.passes:
            if not pass_.skipped:
                key = run.reader.tool_name, pass_.function_location, pass_.name
                passes_by_key[key].append(pass_)
                lanes[key].add((run, pass_.lane))
    pass_groups = []
    for key, group_passes in passes_by_key.items():
        labels = {get_process_label(run, lane) for run, lane in lanes[key]}
        process_label = labels.pop() if len(labels) == 1 else format_count(len(labels), "process")
        pass_groups.append(
            PassGroup(process_label, group_passes[0].function_location, group_passes)
        )
    return heapq.nlargest(_MAX_GROUP_COUNT, pass_groups, key=lambda group: group.total_self_time_ns)
