"""Encoding of `run.properties.diagnostics`, as specified by `run-properties.schema.json`."""

from diagnostics.core.passes import Pass
from diagnostics.core.record import Record
from diagnostics.core.recorder import Recorder, sum_counts
from diagnostics.core.sarif_locations import LocationBuilder
from diagnostics.core.state import Lane
from diagnostics.credentials import redact
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import EncodedItems, encode_json
from diagnostics.storage.check_tally import get_tally

FORMAT = 1
_COMPILE_PASS_PREFIX = "compile "  # Starts the name of a pass that compiles one function.


def build_outcome(pass_: Pass, duration_ns: int) -> Json:
    """Return the keys of a timeline entry that describe how `pass_` ended."""
    return {"durationNs": duration_ns, "status": pass_.status, **_build_optional_keys(pass_)}


def _build_optional_keys(pass_: Pass) -> Json:
    keys: Json = {}
    if pass_.duration_ns is None or pass_.is_terminated:
        keys["atLeast"] = True
    if pass_.is_skipped:
        keys["skipped"] = True
    if pass_.overhead_ns:
        keys["overheadNs"] = pass_.overhead_ns
    if pass_.ir is not None and pass_.ir.changed is not None:
        keys["changed"] = pass_.ir.changed
    if pass_.counts:
        keys["counters"] = sum_counts(pass_.counts)
    return keys


class TimelineBuilder:
    """Builds the timeline of a run.

    Entries are numerous and mostly numeric, so they are formatted directly as bytes.
    """

    def __init__(
        self, recorder: Recorder, passes: list[Pass], end_ns: int, locations: LocationBuilder
    ) -> None:
        self._recorder = recorder
        self._end_ns = end_ns
        self._locations = locations
        self._pass_indexes: dict[Pass | None, int] = {
            pass_: index for index, pass_ in enumerate(passes)
        }
        self._passes = passes
        self._result_indexes: dict[Pass | None, int] = {}
        self._failure: Json | None = None
        self._instants = EncodedItems()
        self._lanes: dict[Lane, int] = {pass_.lane: 0 for pass_ in passes[:1]}
        self._last_parent: Pass | None = None
        self._last_lane: Lane | None = None
        self._last_members = b""

    def add_result(self, record: Record, result_index: int, is_first: bool) -> None:
        """Link `record` to the result at `result_index`. `is_first` is False for a duplicate."""
        if (failure := self._recorder.first_failure) is not None and failure.record is record:
            since_start_ns = max(failure.clock_ns - self._recorder.start_ns, 0)
            self._failure = {"result": result_index, "startNs": since_start_ns}
            if failure.is_sigterm:
                self._failure["terminated"] = True
            if failure.is_sigterm and failure.parent_process_id is not None:
                self._failure["parentProcessId"] = int(failure.parent_process_id)
        if record.associated_pass in self._pass_indexes:
            self._result_indexes[record.associated_pass] = result_index
        elif is_first and (event_origin := record.get_event_origin()):
            parent, lane, clock_ns = event_origin
            start_ns = clock_ns - self._recorder.start_ns
            self._instants.append(
                b'{"result":%d%b,"startNs":%d}'
                % (
                    result_index,
                    self._encode_parent_and_lane(parent, lane),
                    start_ns if start_ns > 0 else 0,  # A record from another context may be older.
                )
            )

    def build(self) -> Json:
        recorder = self._recorder
        properties: Json = {"format": FORMAT}
        if recorder.rank is not None:
            properties["rank"] = recorder.rank
        properties["counters"] = sum_counts(recorder.counts)
        if get_tally(recorder).is_requested:
            properties["checks"] = get_tally(recorder).get_totals()
        if recorder.is_verified:
            properties["verified"] = True
        if self._failure is not None:
            properties["failure"] = self._failure
        if recorder.was_stopped:
            properties["stopped"] = True
        if recorder.dropped_counts:
            properties["dropped"] = sum_counts(recorder.dropped_counts)
        names = {name: encode_json(redact(name)) for name in {pass_.name for pass_ in self._passes}}
        passes = [self._encode_pass(pass_, names[pass_.name]) for pass_ in self._passes]
        properties["lanes"] = [
            {"processId": process_id, "thread": name} for process_id, name in self._lanes
        ]
        return {**properties, "passes": EncodedItems(passes), "instants": self._instants}

    def _encode_pass(self, pass_: Pass, name: bytes) -> bytes:
        optional_keys = _build_optional_keys(pass_)
        if pass_.ir is not None:
            for key, snapshot in ("irBefore", pass_.ir.before), ("irAfter", pass_.ir.after):
                if snapshot and (path := self._locations.get_snapshot_path(snapshot.file_name)):
                    optional_keys[key] = path
        if pass_.name.startswith(_COMPILE_PASS_PREFIX) and (origin := pass_.origin) and origin.uri:
            optional_keys["place"] = self._locations.format_file_and_line(origin.uri, origin.line)
        if (duration_ns := pass_.duration_ns) is None:
            duration_ns = max(self._end_ns - pass_.start_ns, 1)
        return b'{"name":%b%b,"startNs":%d,"durationNs":%d,"status":"%b"%b%b' % (
            name,
            self._encode_parent_and_lane(pass_.parent, pass_.lane),
            max(pass_.start_ns - self._recorder.start_ns, 0),
            duration_ns,
            pass_.status.encode(),
            b',"result":%d' % self._result_indexes[pass_] if pass_ in self._result_indexes else b"",
            b"," + encode_json(optional_keys)[1:] if optional_keys else b"}",
        )

    def _encode_parent_and_lane(self, parent: Pass | None, lane: Lane) -> bytes:
        """Return the `parent` and `lane` members of an entry, omitting defaults."""
        # Consecutive entries usually have the same ones.
        if parent is not self._last_parent or lane is not self._last_lane:
            parent_index = self._pass_indexes.get(parent)
            lane_index = self._lanes.setdefault(lane, len(self._lanes))
            self._last_parent, self._last_lane = parent, lane
            self._last_members = b"%b%b" % (
                b"" if parent_index is None else b',"parent":%d' % parent_index,
                b',"lane":%d' % lane_index if lane_index else b"",
            )
        return self._last_members
