"""`Report`: the runs of one or more logs, with their grouped results and overall verdict."""

from collections import Counter
from collections.abc import Iterable, Sequence

from diagnostics.render.formatting import format_count
from diagnostics.render.model.check_totals import CheckTotals, sum_check_totals
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run, ToolNotification
from diagnostics.sarif.reader import SEVERITY
from diagnostics.sarif.timeline import get_failure

_MAX_DISPLAYED_PER_RULE = {"error": 3, "warning": 2, "note": 1, "none": 0}
_MAX_DISPLAYED_PER_LEVEL = {"error": 20, "warning": 10, "note": 5, "none": 0}
_MAX_STOPPED_LABELS = 8


class Report:
    """The results of `runs`, both in log order and grouped by level and rule."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = list(runs)
        self.results = [
            Result(run, raw, run.timeline.instants.get(index))
            for run in self.runs
            for index, raw in enumerate(run.reader.results)
        ]
        active = [result for result in self.results if not result.is_inactive]
        self.counts = Counter(result.level for result in active)
        self._occurrence_counts = Counter[str]()
        for result in active:
            self._occurrence_counts[result.level] += result.occurrences
        self.inactive = len(self.results) - len(active)
        self.inactive_counts = Counter(
            "absent" if result.is_absent else "suppressed"
            for result in self.results
            if result.is_inactive
        )
        """The number of inactive results in each state, "suppressed" or "absent"."""
        self.first_failure = _find_first_failure(self.runs, active)
        """The error of the process that failed first, or None if the log does not identify one."""
        self.groups = _group_by_level_and_rule(active, self.first_failure)
        """The active results of each rule and level, with the most important group first."""
        self.errors = [
            result for group in self.groups if group[0].level == "error" for result in group
        ]
        self.not_checked = [
            result for group in self.groups if group[0].is_not_checked for result in group
        ]
        first_failed_run = self.first_failure.run if self.first_failure else None
        failed = (run for run in self.runs if run.failures)
        self.failed_runs = sorted(failed, key=lambda run: run is not first_failed_run)
        self.stopped_runs = [run for run in self.runs if run.was_stopped]
        self.checks = self._compute_check_totals()
        """The totals of the output checks; None if no check was requested."""
        _add_counts_to_passes(active)
        _assign_labels(self.runs)

    @property
    def verdict(self) -> str:
        stopped = len(self.stopped_runs)
        if not self.runs:
            return "The log has no runs"
        if stopped == len(self.runs):
            return "The run was stopped" if stopped == 1 else f"{stopped:,} runs were stopped"
        if stopped:
            verb = "was" if stopped == 1 else "were"
            return f"{self._describe_outcome()} and {stopped:,} {verb} stopped"
        return self._describe_outcome()

    @property
    def tally_prefix(self) -> str:
        """The verdict, phrased as a prefix for `tally`."""
        if self.errors and len(self.runs) == 1 and not (self.failed_runs or self.stopped_runs):
            first_failure = self._describe_first_failure()
            return (
                f"{first_failure}; the run finished with"
                if first_failure
                else "The run finished with"
            )
        return f"{self.verdict}:"

    @property
    def style(self) -> str:
        if self.failed_runs or self.errors:
            return "error"
        is_inconclusive = self.not_checked or (self.checks and self.checks.style != "good")
        were_all_stopped = self.runs and self.stopped_runs == self.runs
        return "warning" if is_inconclusive or were_all_stopped else "good"

    @property
    def tally(self) -> str:
        """The counts by level and state, such as "2 errors, 1 warning"."""
        levels = ("error", "warning", "note")
        counts = self._occurrence_counts
        parts = [format_count(counts[level], level) for level in levels if counts[level]]
        parts = parts or ["no diagnostics" if self.failed_runs else "no errors or warnings"]
        parts += [f"{count:,} {state}" for state, count in self.inactive_counts.items()]
        return ", ".join(parts)

    @property
    def stopped_sentence(self) -> str:
        """A sentence that lists the stopped runs of a multi-run report; "" if there are none."""
        labels = [run.label for run in self.stopped_runs if run.label]
        if not labels:
            return ""
        suffix = (
            f" and {len(labels) - _MAX_STOPPED_LABELS:,} more"
            if labels[_MAX_STOPPED_LABELS:]
            else ""
        )
        return f"Stopped by a parent or launcher: {'; '.join(labels[:_MAX_STOPPED_LABELS])}{suffix}"

    def select_top_errors(self, limit: int) -> list[Result]:
        """Return up to `limit` errors: the first of each rule, then the second, and so on."""
        groups = [group for group in self.groups if group[0].level == "error"][:limit]
        errors = [group[index] for index in range(limit) for group in groups if index < len(group)]
        return errors[:limit]

    def split_group(
        self, group: Sequence[Result], verbose: bool
    ) -> tuple[Sequence[Result], Sequence[Result]]:
        """Split `group` into the results to display and the results to only count.

        A short log without duplicates is displayed in full, as a compiler would print it.
        """
        first = group[0]
        rule_limit, level_limit = (
            _MAX_DISPLAYED_PER_RULE[first.level],
            _MAX_DISPLAYED_PER_LEVEL[first.level],
        )
        if first.is_not_checked or first.rule_name == "process-stopped":
            rule_limit = _MAX_DISPLAYED_PER_RULE["error"]
        elif not first.rule_id:  # Results without a rule id are unrelated to each other.
            rule_limit = level_limit
        is_short = self.counts[first.level] <= level_limit and _are_distinct(group)
        if verbose or is_short or (rule_limit and len(group) <= rule_limit + 1):
            return group, ()
        return group[:rule_limit], group[rule_limit:]

    def get_failure_reasons(self) -> list[tuple[Run, ToolNotification]]:
        """Return `(run, reason)` pairs for the failed runs.

        A run with no explicit reason is omitted if its process has errors.
        """
        processes_with_errors = {result.run.process for result in self.errors}
        return [
            (run, reason)
            for run in self.failed_runs
            for reason in run.reasons
            or [
                ToolNotification("error", text, invocation_index=run.failed_invocation_index)
                for text in run.failures
                if run.process not in processes_with_errors
            ]
        ]

    def get_clock_offsets(self) -> dict[Run, int]:
        """Return each run's start in nanoseconds after the earliest, to align the timelines."""
        starts = {run: run.start_ns for run in self.runs}
        earliest = min((start for start in starts.values() if start is not None), default=0)
        return {run: 0 if start is None else start - earliest for run, start in starts.items()}

    def _describe_outcome(self) -> str:
        """Return the verdict for the runs that were not stopped."""
        if self.failed_runs:
            failed = f"{self._format_run_count(len(self.failed_runs))} failed"
            first_failure = self._describe_first_failure()
            return f"{first_failure}; {failed[0].lower()}{failed[1:]}" if first_failure else failed
        if self.errors:
            return f"{self._format_run_count(_count_runs(self.errors))} finished with errors"
        if self.not_checked:
            subject = self._format_run_count(_count_runs(self.not_checked))
            return f"{subject} finished, not fully checked"
        finished_count = len(self.runs) - len(self.stopped_runs)
        subject = "The run" if len(self.runs) == 1 else format_count(finished_count, "run")
        if self.checks and self.checks.differed:  # The corresponding errors were disabled.
            return f"{subject} finished with changed outputs"
        if self.checks and self.checks.style != "good":
            return f"{subject} finished, not fully checked"
        return f"{subject} succeeded"

    def _describe_first_failure(self) -> str:
        """Return a phrase that names the process that failed first, or "" if that is unknown."""
        if (first := self.first_failure) and (name := self._name_process(first)):
            is_only_crash = sum(error.is_crash for error in self.errors) == 1
            if first.is_crash:
                return f"{name} died" if is_only_crash and first.run_label else f"{name} died first"
            return f"{name} failed first"
        crashed_labels = list(
            dict.fromkeys(error.run_label for error in self.errors if error.is_crash)
        )
        if not crashed_labels or not all(crashed_labels):
            return ""
        return (
            f"{crashed_labels[0]} and {len(crashed_labels) - 1:,} more died"
            if crashed_labels[1:]
            else f"{crashed_labels[0]} died"
        )

    def _name_process(self, error: Result) -> str:
        """Return a name for the process of `error`, or "" if no other process has an error."""
        process_id = _get_process_id(error)
        is_main = process_id == error.run.invocation.get("processId")
        if error.run_label and (is_main or error.run_label != error.run.label):
            return error.run_label
        if not error.run_label and len(set(map(_get_process_id, self.errors))) < 2:
            return ""
        if is_main:
            return "The main process"
        worker = f"pid {process_id}"
        return f"{error.run_label} (worker {worker})" if error.run_label else f"Worker {worker}"

    def _format_run_count(self, count: int) -> str:
        total = len(self.runs)
        return "The run" if total == 1 else f"{count:,} of {format_count(total, 'run')}"

    def _compute_check_totals(self) -> CheckTotals | None:
        totals = sum_check_totals(run.reader for run in self.runs)
        if totals and totals.agreed and not totals.unchecked:
            # A match in one run must not hide that another run compared nothing.
            nothing_checked = [
                error for error in self.errors if error.rule_name == "nothing-checked"
            ]
            return totals._replace(unchecked=len({*nothing_checked, *self.not_checked}))
        return totals


def _get_process_id(result: Result) -> object:
    lane = result.run.timeline.get_lane(result.instant.lane) if result.instant else None
    return (lane and lane.process_id) or result.run.invocation.get("processId")


def _count_runs(results: Iterable[Result]) -> int:
    return len({result.run for result in results})


def _are_distinct(results: Sequence[Result]) -> bool:
    return len({(result.position, result.headline) for result in results}) == len(results)


def _find_first_failure(runs: Sequence[Run], results: Iterable[Result]) -> Result | None:
    """Return the earliest error that terminated a process, or None if there is only one process."""
    has_workers = any(len({lane.process_id for lane in run.timeline.lanes}) > 1 for run in runs)
    if not has_workers and len({run.process for run in runs}) < 2:
        return None
    timestamps = {
        id(run.reader.results[failure["result"]]): (run.start_ns or 0) + failure["startNs"]
        for run in runs
        if (failure := get_failure(run.reader.timeline or {}, len(run.reader.results)))
    }
    errors = (
        result for result in results if result.level == "error" and id(result.raw) in timestamps
    )
    return min(errors, key=lambda result: timestamps[id(result.raw)], default=None)


def _group_by_level_and_rule(
    results: Iterable[Result], first_failure: Result | None
) -> list[list[Result]]:
    """Group `results`, and sort the groups by importance, with that of `first_failure` first."""
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in sorted(results, key=lambda result: result is not first_failure):
        key = result.level, result.run.reader.tool_name, result.rule_id
        groups.setdefault(key, []).append(result)
    # The errors of other ranks are consequences of the first failure, or else of a crash.
    return sorted(
        groups.values(),
        key=lambda group: (
            group[0] is not first_failure,
            -SEVERITY[group[0].level],
            not group[0].is_crash,
        ),
    )


def _add_counts_to_passes(results: Iterable[Result]) -> None:
    for result in results:
        if result.instant and (pass_ := result.instant.parent):
            pass_.error_count += result.level == "error"
            pass_.warning_count += result.level == "warning"


def _assign_labels(runs: Sequence[Run]) -> None:
    """Set the `label` of each of `runs`, from the first attributes that distinguish them all."""
    if len(runs) < 2:
        return
    ranks = ["" if run.timeline.rank is None else f"rank {run.timeline.rank}" for run in runs]
    pids = [f"pid {pid}" if (pid := run.invocation.get("processId")) else "" for run in runs]
    hosts = [run.invocation.get("machine", "") for run in runs]
    tools = [run.reader.tool_name for run in runs]
    processes = [rank or pid for rank, pid in zip(ranks, pids, strict=True)]
    candidates = (
        [processes] if any(ranks) else [],
        [[run.tool for run in runs]],
        [tools, ranks] if any(ranks) else [],
        [[run.log_name for run in runs]],
        [processes],
        [processes, hosts],
        [ranks, pids],
        [tools, processes, hosts],
        [tools, [f"run {ordinal}" for ordinal in range(1, len(runs) + 1)]],
    )
    for columns in candidates:
        labels = [", ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]
        if len(set(labels) - {""}) == len(runs):
            break
    for run, label in zip(runs, labels, strict=True):
        run.label = label
