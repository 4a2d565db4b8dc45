"""`show --format trace`: the Chrome trace event format, which Perfetto opens."""

import json
from collections import Counter
from collections.abc import Iterator

from diagnostics.render.formatting import get_level_label
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.model.timeline import TimelinePass, assign_slots
from diagnostics.render.safe_text import sanitize_json
from diagnostics.sarif.types import Json


def render_trace(report: Report) -> Iterator[bytes]:
    """Yield `report` in the JSON object format, with one event per line."""
    yield b'{"displayTimeUnit":"ms","traceEvents":['
    for index, event in enumerate(_iter_events(report)):
        # Perfetto does not decode \u escapes in names.
        encoded = json.dumps(event, ensure_ascii=False, separators=(",", ":")).encode(
            errors="replace"
        )
        yield (b",\n" if index else b"\n") + sanitize_json(encoded)
    yield b"\n]}\n"


def _iter_events(report: Report) -> Iterator[Json]:
    results_by_run: dict[Run, list[Result]] = {run: [] for run in report.runs}
    for result in report.results:
        if not result.is_inactive:
            results_by_run[result.run].append(result)
    ids: dict[object, int] = {}
    for run, offset_ns in report.get_clock_offsets().items():
        yield from _RunTraceBuilder(run, offset_ns, ids).build_events(results_by_run[run])


class _RunTraceBuilder:
    """Builds the trace events of one run.

    `ids` is shared between runs, and maps processes and threads to generated ids, because two hosts
    can have the same process id.
    """

    def __init__(self, run: Run, offset_ns: int, ids: dict[object, int]) -> None:
        self._run = run
        self._offset_ns = offset_ns
        self._ids = ids
        self._metadata_events: list[Json] = []
        self._slots = assign_slots(run.timeline.passes)

    def build_events(self, results: list[Result]) -> list[Json]:
        """Return the metadata events, followed by all other events in timestamp order."""
        events = [
            *map(self._create_pass_event, self._run.timeline.passes),
            *map(self._create_result_event, results),
        ]
        events += self._iter_counter_events()
        for reason in self._run.failures:
            event = self._create_event("i", "run failed", self._get_end_ns())
            events.append(event | {"cat": "error", "s": "p", "args": {"reason": reason}})
        return self._metadata_events + sorted(events, key=lambda event: event["ts"])

    def _create_pass_event(self, pass_: TimelinePass) -> Json:
        event = self._create_event(
            "X", pass_.name, pass_.start_ns, pass_.lane, self._slots[pass_].track
        )
        args: Json = {"status": pass_.status}
        if pass_.function_location:
            args["place"] = pass_.function_location
        if pass_.skipped:
            args["skipped"] = True
        if pass_.is_lower_bound:
            args["atLeast"] = True
        if pass_.overhead_ns:
            # The self time that a viewer computes would include the overhead.
            args |= {"overheadNs": pass_.overhead_ns, "ownNs": pass_.self_time_ns}
        if pass_.changed is not None:
            args["changed"] = pass_.changed
        if pass_.counters:
            args["counters"] = pass_.counters
        return event | {"cat": "pass", "dur": pass_.duration_ns / 1000, "args": args}

    def _create_result_event(self, result: Result) -> Json:
        name = f"{get_level_label(result.level)} {result.rule_id}".strip()
        if instant := result.instant:
            pass_ = instant.parent
            track = self._slots[pass_].track if pass_ and pass_.lane == instant.lane else 0
            event = self._create_event("i", name, instant.time_ns, instant.lane, track)
        else:
            event = self._create_event("i", name, 0)
        args = {
            "message": result.headline,
            "location": result.position,
            "pass": "/".join(result.pass_names),
        }
        args = {key: value for key, value in args.items() if value}
        return event | {"cat": get_level_label(result.level), "s": "t", "args": args}

    def _iter_counter_events(self) -> Iterator[Json]:
        """Yield running totals at the end of each pass, and the run's totals at its end."""
        totals: Counter[str] = Counter()
        for pass_ in sorted(self._run.timeline.passes, key=lambda pass_: pass_.end_ns):
            for name, value in pass_.counters.items():
                if name not in totals:
                    yield self._create_event("C", name, 0) | {"args": {"total": 0}}
                totals[name] += value
                yield self._create_event("C", name, pass_.end_ns) | {
                    "args": {"total": totals[name]}
                }
        end_ns = self._get_end_ns()
        for name, value in self._run.timeline.counters.items():
            if totals.get(name) != value:
                yield self._create_event("C", name, end_ns) | {"args": {"total": value}}

    def _get_end_ns(self) -> int:
        return max((pass_.end_ns for pass_ in self._run.timeline.passes), default=0)

    def _create_event(
        self, phase: str, name: str, time_ns: int, lane: int = 0, track: int = 0
    ) -> Json:
        """Return an event on `lane` and `track`, and register its process and thread if new."""
        run, thread = self._run, self._run.timeline.get_lane(lane)
        process_key = run, thread.rank, thread.machine, thread.process_id
        thread_key = run, lane, track
        if process_key not in self._ids:
            self._ids[process_key] = len(self._ids) + 1
            self._add_metadata_event(
                "process_name", run.format_process_name(lane), pid=self._ids[process_key]
            )
        pid = self._ids[process_key]
        if thread_key not in self._ids:
            self._ids[thread_key] = len(self._ids) + 1
            title = f"{thread.thread} (overlap {track})" if track else thread.thread
            self._add_metadata_event("thread_name", title, pid=pid, tid=self._ids[thread_key])
        microseconds = (self._offset_ns + time_ns) / 1000
        return {
            "ph": phase,
            "name": name,
            "ts": microseconds,
            "pid": pid,
            "tid": self._ids[thread_key],
        }

    def _add_metadata_event(self, kind: str, name: str, **ids: int) -> None:
        self._metadata_events.append({"ph": "M", "name": kind, **ids, "args": {"name": name}})
