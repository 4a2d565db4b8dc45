"""The pass tree and counters from `run.properties.diagnostics`, and its layout on tracks."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from diagnostics.render.formatting import MAX_DURATION_NS, format_duration
from diagnostics.sarif.types import Json


@attrs.define(eq=False)
class TimelinePass:
    """One entry of the timeline."""

    name: str
    # Quoted, because attrs would otherwise import the `ast` unparser for the forward reference.
    parent: "TimelinePass | None" = attrs.field(repr=False)  # noqa: UP037
    lane: int
    start_ns: int
    duration_ns: int
    status: str
    changed: bool | None
    result: int | None
    ir_before: str | None
    ir_after: str | None
    counters: dict[str, int]
    function_location: str = ""  # The file and line of the function that the pass compiled.
    skipped: bool = False
    overhead_ns: int = 0  # Time within `duration_ns` spent printing and checking its children.
    net_ns: int = 0  # `duration_ns` minus the printing and checking overhead at any depth.
    children_ns: int = 0  # Time during which at least one child was running.
    is_lower_bound: bool = False  # The process crashed, so `duration_ns` is a lower bound.
    children: "list[TimelinePass]" = attrs.field(factory=list, repr=False)  # noqa: UP037
    error_count: int = 0  # Of the results logged directly in this pass. Set by `Report`.
    warning_count: int = 0

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    @property
    def self_time_ns(self) -> int:
        """The duration, excluding child passes and the printing and checking overhead."""
        return max(self.duration_ns - self.children_ns - self.overhead_ns, 0)

    @property
    def formatted_duration(self) -> str:
        """The net duration as text; "" if the pass was skipped."""
        return "" if self.skipped else format_duration(self.net_ns, self.is_lower_bound)

    @property
    def names(self) -> tuple[str, ...]:
        """The names from the outermost pass to this one. A name may contain a slash."""
        names = []
        pass_: TimelinePass | None = self
        while pass_ is not None:
            names.append(pass_.name)
            pass_ = pass_.parent
        return tuple(reversed(names))


class TimelineInstant(NamedTuple):
    """The pass, lane and time at which a result was logged."""

    parent: TimelinePass | None
    lane: int
    time_ns: int


class TimelineLane(NamedTuple):
    """A thread that recorded events. `rank` and `machine` are set only in a merged run."""

    process_id: int | None
    thread: str
    rank: int | None = None
    machine: str | None = None


@attrs.define
class Timeline:
    """The passes and counters of one run; empty for another tool's run."""

    passes: list[TimelinePass] = attrs.field(factory=list)
    instants: dict[int, TimelineInstant] = attrs.field(factory=dict)  # Keyed by result index.
    lanes: list[TimelineLane] = attrs.field(factory=list)
    counters: dict[str, int] = attrs.field(factory=dict)
    dropped: dict[str, int] = attrs.field(factory=dict)
    rank: int | None = None

    def get_lane(self, index: int) -> TimelineLane:
        return self.lanes[index] if self.lanes else TimelineLane(None, "main")


def read_timeline(bag: Json | None) -> Timeline:
    """Build a `Timeline`, with parent and child links, from `RunReader.timeline`."""
    if bag is None:
        return Timeline()
    passes: list[TimelinePass] = []
    instants: dict[int, TimelineInstant] = {}
    for entry in bag["passes"]:
        pass_ = read_pass(entry, passes[entry["parent"]] if "parent" in entry else None)
        passes.append(pass_)
        if pass_.parent is not None:
            pass_.parent.children.append(pass_)
        if pass_.result is not None:
            instants.setdefault(pass_.result, TimelineInstant(pass_, pass_.lane, pass_.end_ns))
    for pass_ in reversed(passes):
        if pass_.children:
            _account_for_children(pass_)
    for entry in bag.get("instants", ()):
        parent = passes[entry["parent"]] if "parent" in entry else None
        instants[entry["result"]] = TimelineInstant(
            parent, entry.get("lane", 0), _clamp_ns(entry["startNs"])
        )
    return Timeline(
        passes,
        instants,
        [_read_lane(lane) for lane in bag.get("lanes", ())],
        _convert_to_integers(bag["counters"]),
        {kind: int(bag.get("dropped", {}).get(kind, 0)) for kind in ("diagnostics", "passes")},
        int(bag["rank"]) if "rank" in bag else None,
    )


def read_pass(entry: Json, parent: TimelinePass | None = None) -> TimelinePass:
    """Read one entry of `passes`."""
    duration_ns, overhead = _clamp_ns(entry.get("durationNs", 0)), entry.get("overheadNs")
    is_lower_bound = entry.get("atLeast") is True
    if duration_ns == 1 and (is_lower_bound or entry.get("status") == "interrupted"):
        # No event followed its start, so 1 ns is a placeholder.
        duration_ns, is_lower_bound = 0, True
    overhead_ns = min(overhead, duration_ns) if isinstance(overhead, int) and overhead > 0 else 0
    return TimelinePass(
        name=entry.get("name") or "(unnamed)",
        parent=parent,
        lane=entry.get("lane", 0),
        start_ns=_clamp_ns(entry.get("startNs", 0)),
        duration_ns=duration_ns,
        status=entry.get("status", "ok"),
        changed=entry.get("changed"),
        result=entry.get("result"),
        ir_before=entry.get("irBefore"),
        ir_after=entry.get("irAfter"),
        counters=_convert_to_integers(entry.get("counters", {})),
        function_location=location if isinstance(location := entry.get("place"), str) else "",
        skipped=entry.get("skipped") is True,
        overhead_ns=overhead_ns,
        net_ns=duration_ns - overhead_ns,
        is_lower_bound=is_lower_bound,
    )


def _account_for_children(pass_: TimelinePass) -> None:
    """Compute the times of `pass_` from those of its children, which may overlap."""
    children = pass_.children
    if pass_.is_lower_bound:  # It ran at least until its last child on the same thread ended.
        ends = (child.end_ns for child in children if child.lane == pass_.lane)
        pass_.duration_ns = max(pass_.duration_ns, max(ends, default=0) - pass_.start_ns)
    pass_.children_ns = _measure_busy_ns(children, pass_.start_ns, pass_.end_ns)
    # The log sums the overhead of all threads. Assume that it overlapped as much as their passes.
    if total_ns := sum(child.duration_ns for child in children):
        busy_ns = _measure_busy_ns(children, 0, max(child.end_ns for child in children))
        pass_.overhead_ns = pass_.overhead_ns * busy_ns // total_ns
    pass_.net_ns = pass_.duration_ns - pass_.overhead_ns
    if nested_overhead_ns := sum(child.duration_ns - child.net_ns for child in children):
        max_child_ns = min(max(child.net_ns for child in children), pass_.duration_ns)
        pass_.net_ns = max(pass_.net_ns - nested_overhead_ns, max_child_ns)


def _measure_busy_ns(passes: Iterable[TimelinePass], start_ns: int, end_ns: int) -> int:
    """Return the time from `start_ns` to `end_ns` during which any of `passes` was running."""
    covered_ns, cursor_ns = 0, start_ns
    for pass_ in sorted(passes, key=lambda pass_: pass_.start_ns):
        until_ns = max(min(pass_.end_ns, end_ns), cursor_ns)
        covered_ns += max(until_ns - max(pass_.start_ns, cursor_ns), 0)
        cursor_ns = until_ns
    return covered_ns


def _read_lane(entry: Json) -> TimelineLane:
    rank, machine = entry.get("rank"), entry.get("machine")  # The schema does not constrain these.
    return TimelineLane(
        int(entry["processId"]),
        entry["thread"],
        rank if isinstance(rank, int) else None,
        machine if isinstance(machine, str) else None,
    )


# JSON Schema accepts 1.0 and 1e300 as integers.
def _clamp_ns(nanoseconds: float) -> int:
    return min(int(nanoseconds), MAX_DURATION_NS)


def _convert_to_integers(values: Json) -> dict[str, int]:
    return {name: int(value) for name, value in values.items()}


class Slot(NamedTuple):
    """The position of a pass in the chart: a track of its lane, and a depth on that track."""

    track: int
    depth: int


class _Tracks:
    """The tracks of one lane."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._busy_until: list[tuple[int, int]] = []

    def allocate_track(self, pass_: TimelinePass) -> int:
        """Reserve the lowest track that is free when `pass_` starts, and return its index."""
        while self._busy_until and self._busy_until[0][0] <= pass_.start_ns:
            heapq.heappush(self._free, heapq.heappop(self._busy_until)[1])
        track = heapq.heappop(self._free) if self._free else len(self._busy_until)
        heapq.heappush(self._busy_until, (pass_.end_ns, track))
        return track


def assign_slots(passes: Iterable[TimelinePass]) -> dict[TimelinePass, Slot]:
    """Assign each pass the slot below its parent if that is free, or else the first free track."""
    slots: dict[TimelinePass, Slot] = {}
    lanes: dict[int, _Tracks] = {}
    free_from_ns: dict[TimelinePass, int] = {}
    for pass_ in sorted(passes, key=lambda pass_: pass_.start_ns):
        parent = pass_.parent
        if (
            parent in slots
            and parent.lane == pass_.lane
            and free_from_ns[parent] <= pass_.start_ns
            and pass_.end_ns <= parent.end_ns
        ):
            slots[pass_] = Slot(slots[parent].track, slots[parent].depth + 1)
            free_from_ns[parent] = pass_.end_ns
        else:
            slots[pass_] = Slot(lanes.setdefault(pass_.lane, _Tracks()).allocate_track(pass_), 0)
        free_from_ns[pass_] = pass_.start_ns
    return slots
