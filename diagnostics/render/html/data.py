"""Builds the data of the page's scripts: rows of plain text, and shared HTML fragments."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from typing import NamedTuple

from diagnostics.render.formatting import get_level_label
from diagnostics.render.html import links, other_properties
from diagnostics.render.html.figures import render_location
from diagnostics.render.html.fragments import FragmentTable
from diagnostics.render.html.other_properties import OtherProperty, RenderedText
from diagnostics.render.html.rules import RuleTable
from diagnostics.render.html.snapshots import SnapshotTable
from diagnostics.render.model.locations import ResolvedLocation
from diagnostics.render.model.report import Report
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.model.timeline import TimelinePass, assign_slots
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.reader import SEVERITY, is_in_ir
from diagnostics.sarif.types import Json

_BATCH_SIZE = 256
# Most results have none of these keys, and testing for them is faster than reading each property.
_STATUS_KEYS = frozenset(("occurrenceCount", "kind", "suppressions", "baselineState"))
_ATTACHMENT_KEYS = frozenset(("fixes", "codeFlows", "stacks", "properties"))

type _SourceFragments = tuple[int | None, int | None]
"""The index of the fragment of a result's labelled source, and that of its notes."""


class _ProcessNames(NamedTuple):
    label: str
    """The shortest text that distinguishes the process; empty if the page has only one."""
    name: str


class PageData:
    """Converts a report to JSON. Objects refer to each other by index; log.js adds defaults."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._fragments = FragmentTable()
        self._rules = RuleTable(self._fragments)
        self._property_paths: dict[str, int] = {}
        self._other_properties: dict[tuple[int, str], int] = {}
        self._rule_tags: dict[tuple[Run, int], list[str]] = {}
        self._lanes: list[Json] = []
        self._pass_paths: dict[tuple[str, ...], int] = {}
        self._snapshots = SnapshotTable()
        self._processes = {run: _list_process_names(run) for run in report.runs}
        self._process_indexes: dict[_ProcessNames, int] = {}
        passes = (pass_ for run in report.runs for pass_ in run.timeline.passes)
        self.pass_indexes = {pass_: index for index, pass_ in enumerate(passes)}
        self.result_indexes = {result: index for index, result in enumerate(report.results)}

    def build(self) -> Json:
        """Return the JSON object that log.js reads."""
        self._reserve_snapshots()
        results: list[Json] = []
        for batch in batched(self._report.results, _BATCH_SIZE, strict=False):
            results += self._build_result_rows(batch)
        passes: list[Json] = []
        first_result_index = 0
        for run, offset_ns in self._report.get_clock_offsets().items():
            passes += self._iter_pass_rows(run, offset_ns, first_result_index)
            first_result_index += len(run.reader.results)
        return {
            "results": results,
            "passes": passes,
            "rules": self._rules.build_rows(),
            "runs": [
                {"otherProperties": self._list_other_run_properties(run)}
                for run in self._report.runs
            ],
            "otherProperties": list(self._other_properties),
            "propertyPaths": list(self._property_paths),
            "lanes": self._lanes,
            "passPaths": [list(map(escape_controls, path)) for path in self._pass_paths],
            "processes": [process._asdict() for process in self._process_indexes],
            "fragments": self._fragments.html,
            "snapshots": self._snapshots.entries,
            "irLines": self._snapshots.lines,
        }

    def get_process_label(self, run: Run, lane_index: int) -> str:
        """Return the label of the process of the lane at `lane_index` in `run`."""
        return self._processes[run][lane_index].label

    def _add_process(self, run: Run, lane_index: int) -> int:
        """Return the page-wide index of the process of the lane at `lane_index` in `run`."""
        process = self._processes[run][lane_index]
        return self._process_indexes.setdefault(process, len(self._process_indexes))

    def _list_other_run_properties(self, run: Run) -> list[OtherProperty]:
        notifications = [*run.reasons, *run.notifications]
        rendered_text = RenderedText(
            [
                self._fragments.render_fragment("render_notification", notification)
                for notification in notifications
            ],
            (
                run.tool,
                *(notification.text + notification.descriptor for notification in notifications),
            ),
        )
        return other_properties.list_run_properties(
            run, rendered_text, self._rules.displayed_descriptor_ids
        )

    def _build_result_rows(self, results: Sequence[Result]) -> list[Json]:
        """Return the row of each of `results`.

        Each stage runs for all of `results` before the next one starts. Such short loops stay in
        the CPU's caches, and take about two thirds of the time of one loop over all the stages.
        """
        locations = [result.location for result in results]
        sources = list(map(self._add_source, results, locations, strict=True))
        details = list(map(self._add_details, results))
        fragment_indexes = list(
            map(self._list_fragment_indexes, results, locations, sources, details, strict=True)
        )
        rows = list(map(self._build_result_row, results, locations, fragment_indexes, strict=True))
        for result, row in zip(results, rows, strict=True):
            self._add_other_properties(result, row)
        return rows

    def _build_result_row(
        self, result: Result, location: ResolvedLocation, fragment_indexes: list[int]
    ) -> Json:
        """Build the row of `result`. It omits each key that has its default value."""
        pass_, lane_index, _ = result.instant or (None, 0, 0)
        rule_index = self._rules.add_rule(result)
        position, node, pass_names = (
            location.position or result.position,
            result.node,
            result.pass_names,
        )
        row: Json = {
            "rule": rule_index,
            "level": result.level,
            "message": escape_controls(links.format_plain_headline(result)),
            "passPath": self._pass_paths.setdefault(pass_names, len(self._pass_paths)),
            "fragmentIndexes": fragment_indexes,
        }
        if position or location.function:
            row["location"] = escape_controls(position or location.function)
        if node:
            row["node"] = escape_controls(node)
        if process_index := self._add_process(result.run, lane_index):
            row["process"] = process_index
        if pass_ is not None:
            row["pass"] = self.pass_indexes[pass_]
            has_snapshot = pass_.ir_before or pass_.ir_after
            if has_snapshot and (ir_location := next(_iter_ir_locations(result), None)):
                row["ir"] = self._build_ir_reference(result, *ir_location)
        if result is self._report.first_failure:
            row["isFirstFailure"] = True
        if result.is_crash:
            row["isCrash"] = True
        if not _STATUS_KEYS.isdisjoint(result.raw):
            row |= _build_status_fields(result)
        if tags := self._get_tags(result, rule_index):
            row["tags"] = list(map(escape_controls, tags))
        if "://" in result.text and links.has_web_url(result.headline):
            is_embedded = links.allows_embedded_links(result)
            row["headline"] = self._fragments.add_fragment(
                "render_linked_text", result.headline, is_embedded
            )
        return row

    def _get_tags(self, result: Result, rule_index: int) -> list[str]:
        """Return `result.tags`, which is cached by rule unless `result` may add to them."""
        if "properties" in result.raw or "taxa" in result.raw or not result.rule_id:
            return result.tags
        key = result.run, rule_index
        if key not in self._rule_tags:
            self._rule_tags[key] = result.tags
        return self._rule_tags[key]

    def _add_other_properties(self, result: Result, row: Json) -> None:
        """Store the properties of `result` that `row` does not display, and add them to `row`."""
        html = self._fragments.html
        rendered_text = RenderedText(
            [html[index] for index in row["fragmentIndexes"]], _iter_plain_texts(result)
        )
        if properties := other_properties.list_result_properties(result, rendered_text):
            paths, indexes = self._property_paths, self._other_properties
            row["otherPropertyIndexes"] = [
                indexes.setdefault((paths.setdefault(path, len(paths)), value), len(indexes))
                for path, value in properties
            ]

    def _build_ir_reference(self, result: Result, path: str, line: int) -> Json:
        """Return a reference to `line` of the snapshot at `path`, and store the snapshot."""
        return {
            "snapshot": self._snapshots.add_snapshot(result.run.log_directory, path, line),
            "line": line,
        }

    def _add_source(self, result: Result, location: ResolvedLocation) -> _SourceFragments:
        """Store the fragments for the primary `location` and the related locations of `result`."""
        labels: tuple[ResolvedLocation, ...] = ()
        notes: tuple[ResolvedLocation, ...] = ()
        if related := result.related_locations:
            labels = tuple(item for item in related if item.is_label)
            notes = tuple(item for item in related if not item.is_label)
        source_index = None
        if labels:
            source_index = self._fragments.add_fragment("render_source", location, labels)
        elif not location.is_empty:
            source_index = self._fragments.add_html(render_location(location))
        return source_index, self._fragments.add_fragment("render_notes", notes) if notes else None

    def _add_details(self, result: Result) -> int | None:
        """Store the fragment for the message below its headline, if any, and return its index."""
        if "://" in result.text and _has_plain_details_with_links(result):
            is_embedded = links.allows_embedded_links(result)
            return self._fragments.add_fragment(
                "render_paragraph", result.remaining_text, is_embedded
            )
        details = result.details
        return self._fragments.add_fragment("render_prose", details) if details else None

    def _list_fragment_indexes(
        self,
        result: Result,
        location: ResolvedLocation,
        sources: _SourceFragments,
        details_index: int | None,
    ) -> list[int]:
        """Return the index of each fragment of `result`, in display order."""
        source_index, notes_index = sources
        fields = result.facts
        fields_index = self._fragments.add_fragment("render_fields", fields) if fields else None
        optional_indexes = source_index, fields_index, details_index, notes_index
        indexes = [index for index in optional_indexes if index is not None]
        if not _ATTACHMENT_KEYS.isdisjoint(result.raw):
            indexes += self._add_attachments(result, location)
        return indexes

    def _add_attachments(self, result: Result, location: ResolvedLocation) -> Iterator[int]:
        """Yield the fragment indexes of the fixes, flows, stacks and properties of `result`."""
        for fix in result.fixes:
            yield self._fragments.add_fragment("render_fix", fix, location.path)
        for index, flow in enumerate(result.flows):
            yield self._fragments.add_fragment("render_flow", flow, index == 0)
        for stack in result.stacks:
            yield self._fragments.add_fragment("render_stack", stack)
        if properties := result.properties:
            yield self._fragments.add_fragment("render_properties", tuple(properties.items()))

    def _iter_pass_rows(self, run: Run, offset_ns: int, first_result_index: int) -> Iterator[Json]:
        """Yield the row of each pass of `run`. A row omits each key that has its default value.

        `offset_ns` is the run's start on the page's clock, and `first_result_index` is the
        page-wide index of its first result.
        """
        positions = self._lay_out_lanes(run)
        for pass_ in run.timeline.passes:
            lane_index, row_index = positions[pass_]
            row: Json = {
                "name": escape_controls(pass_.name),
                "start": offset_ns + pass_.start_ns,
                "duration": pass_.duration_ns,
                "lane": lane_index,
                "row": row_index,
            }
            if pass_.parent is not None:
                row["parent"] = self.pass_indexes[pass_.parent]
            if pass_.result is not None:
                row["result"] = first_result_index + pass_.result
            if pass_.status != "ok":
                row["status"] = pass_.status
            if process_index := self._add_process(run, pass_.lane):
                row["process"] = process_index
            if pass_.function_location:
                row["location"] = escape_controls(pass_.function_location)
            if pass_.changed is not None:
                row["changed"] = pass_.changed
            if pass_.skipped:
                row["skipped"] = True
            if pass_.is_lower_bound:
                row["isLowerBound"] = True
            if pass_.children and pass_.self_time_ns < pass_.net_ns:
                row["selfTime"] = pass_.self_time_ns
            if overhead_ns := pass_.duration_ns - pass_.net_ns:
                row["overhead"] = overhead_ns
            if pass_.error_count:
                row["errorCount"] = pass_.error_count
            if pass_.warning_count:
                row["warningCount"] = pass_.warning_count
            if pass_.ir_before:
                row["before"] = self._snapshots.add_snapshot(run.log_directory, pass_.ir_before)
            if pass_.ir_after:
                row["after"] = self._snapshots.add_snapshot(run.log_directory, pass_.ir_after)
            if pass_.counters:  # Strings, because JavaScript would round a large integer.
                row["counters"] = {
                    escape_controls(name): f"{value:,}" for name, value in pass_.counters.items()
                }
            yield row

    def _lay_out_lanes(self, run: Run) -> dict[TimelinePass, tuple[int, int]]:
        """Add the lanes of `run`, and return the lane index and row index of each of its passes.

        The tracks of a lane are stacked vertically.
        """
        slots = assign_slots(run.timeline.passes)
        track_heights: dict[int, dict[int, int]] = {}
        for pass_, (track, depth) in slots.items():
            tracks = track_heights.setdefault(pass_.lane, {})
            tracks[track] = max(tracks.get(track, 0), depth + 1)
        lane_indexes, track_offsets = {}, {}
        for lane, tracks in sorted(track_heights.items()):
            lane_indexes[lane] = len(self._lanes)
            track_offsets[lane] = [0, *accumulate(tracks.values())]
            name = f"{run.format_process_name(lane)} · {run.timeline.get_lane(lane).thread}"
            self._lanes.append({"name": escape_controls(name), "rowCount": track_offsets[lane][-1]})
        return {
            pass_: (lane_indexes[pass_.lane], track_offsets[pass_.lane][track] + depth)
            for pass_, (track, depth) in slots.items()
        }

    def _reserve_snapshots(self) -> None:
        """Store the snapshots of diagnostics and failed passes first, since the size is limited."""
        if not any(pass_.ir_before or pass_.ir_after for pass_ in self.pass_indexes):
            return
        diagnostics = (result for result in self._report.results if result.level != "none")
        for result in sorted(diagnostics, key=lambda result: -SEVERITY[result.level]):
            for path, line in _iter_ir_locations(result):
                self._snapshots.add_snapshot(result.run.log_directory, path, line)
        for run in self._report.runs:
            for pass_ in run.timeline.passes:
                if pass_.error_count or pass_.status != "ok":
                    for path in filter(None, (pass_.ir_before, pass_.ir_after)):
                        self._snapshots.add_snapshot(run.log_directory, path)


def _list_process_names(run: Run) -> list[_ProcessNames]:
    """Return the names of the process of each lane of `run`.

    A run has several processes if it forked, or if it combines several runs. Each label has the
    fewest fields that distinguish them.
    """
    lanes = [run.timeline.get_lane(index) for index in range(len(run.timeline.lanes) or 1)]
    names = [run.format_process_name(index) for index in range(len(lanes))]
    ranks = ["" if lane.rank is None else f"rank {lane.rank}" for lane in lanes]
    process_ids = [f"pid {lane.process_id}" for lane in lanes]
    hosts = [lane.machine or "" for lane in lanes]
    run_labels = [run.label] * len(lanes)
    for columns in (
        [run_labels],
        [run_labels, ranks],
        [run_labels, ranks, process_ids],
        [run_labels, ranks, process_ids, hosts],
    ):
        labels = [", ".join(filter(None, fields)) for fields in zip(*columns, strict=True)]
        if len(set(labels)) >= len(set(names)):
            break
    return list(
        map(_ProcessNames, map(escape_controls, labels), map(escape_controls, names), strict=False)
    )


def _has_plain_details_with_links(result: Result) -> bool:
    """Return whether the message has no Markdown form, and has a URL below its headline."""
    return (
        links.has_web_url(result.remaining_text)
        and result.run.reader.get_markdown(result.raw) is None
    )


def _iter_plain_texts(result: Result) -> Iterator[str]:
    """Yield the text that the page displays for `result` outside its fragments."""
    yield from (result.text, result.rule_id, result.position, result.node)
    yield from result.pass_names
    yield from result.tags


def _build_status_fields(result: Result) -> Json:
    """Return the fields of the row of `result` that derive from `_STATUS_KEYS`."""
    fields = {
        "occurrenceCount": result.occurrences > 1 and result.occurrences,
        "inactive": result.is_inactive,
        "kind": result.label != get_level_label(result.level) and result.label,
        "states": list(map(escape_controls, _iter_states(result))),
    }
    return {key: value for key, value in fields.items() if value}


def _iter_states(result: Result) -> Iterator[str]:
    """Yield "suppressed" if `result` is suppressed, and its baseline state if it has one."""
    if result.is_inactive and any(name.startswith("suppressed") for name, _ in result.facts):
        yield "suppressed"
    if state := result.raw.get("baselineState"):
        yield state


def _iter_ir_locations(result: Result) -> Iterator[tuple[str, int]]:
    """Yield the path and line of each location of `result` in a snapshot of its pass."""
    if not (result.instant and (pass_ := result.instant.parent)):
        return
    paths = {posixpath.basename(path): path for path in (pass_.ir_before, pass_.ir_after) if path}
    for location in (*result.raw.get("locations", ()), *result.raw.get("relatedLocations", ())):
        if is_in_ir(physical := location.get("physicalLocation", {})):
            path = paths.get(posixpath.basename(physical["artifactLocation"].get("uri", "")))
            if path and (line := physical.get("region", {}).get("startLine", 0)) > 0:
                yield path, line
