"""Validation and merging of timelines: the passes and counters in `run.properties.diagnostics`."""

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from diagnostics.sarif.errors import Problem, create_problem, quote
from diagnostics.sarif.schema import Validator, load_schema
from diagnostics.sarif.stage_coverage import StageRows, merge_stage_rows
from diagnostics.sarif.types import Json, JsonPath

_FORMAT_VERSION = 1
_REQUIRED_KEYS = {"format", "passes", "counters"}
_CHECK_COUNTS = {"agreed", "differed", "unchecked", "outputs", "inputSets", "passes"}


def get_valid_timeline(run: Json) -> Json | None:
    """Return the timeline of `run`, or None if it is absent, invalid or has a bad index."""
    timeline = _get_unvalidated_timeline(run)
    return None if timeline is None or any(find_timeline_problems(run)) else timeline


def find_timeline_problems(run: Json, json_path: JsonPath = ()) -> Iterator[Problem]:
    """Yield the problems in the timeline of `run`, if it has one. `json_path` is the run's path."""
    timeline = _get_unvalidated_timeline(run)
    if timeline is None:
        return
    json_path = (*json_path, "properties", "diagnostics")
    if isinstance(version := timeline.get("format"), int) and version > _FORMAT_VERSION:
        message = (
            f"unsupported format: expected {_FORMAT_VERSION}, got {quote(version)}"
            " (upgrade diagnostics)"
        )
        yield create_problem((*json_path, "format"), message)
        return
    for error in _get_validator().find_errors(timeline, only_first=True):
        yield create_problem((*json_path, *error.instance_path), error.message[:200])
        return
    sizes = {"result": len(run.get("results", ())), "lane": len(timeline.get("lanes", ())) or 1}
    for key in ("passes", "instants"):
        for index, entry in enumerate(timeline.get(key, ())):
            sizes["parent"] = index if key == "passes" else len(timeline["passes"])
            for name, size in sizes.items():
                # JSON Schema accepts 1.0 as an integer, but it is not a valid list index.
                if name in entry and (entry[name] >= size or isinstance(entry[name], float)):
                    message = f"expected an integer index below {size}, got {entry[name]}"
                    yield create_problem((*json_path, key, index, name), message)


def sum_checks(timelines: Iterable[Json]) -> Json | None:
    """Return the sum of the `checks` objects of `timelines`, or None if none has one."""
    all_checks = [
        checks for timeline in timelines if isinstance(checks := timeline.get("checks"), dict)
    ]
    if not all_checks:
        return None
    sums: Json = {"agreed": 0, "differed": 0, "unchecked": 0}
    rows: StageRows = {}
    for key, value in (item for checks in all_checks for item in checks.items()):
        if key in _CHECK_COUNTS and isinstance(value, int | float):
            sums[key] = sums.get(key, 0) + int(value)
        elif key in ("largestDifference", "threshold") and isinstance(value, int | float):
            sums[key] = max(sums.get(key, 0), min(value, sys.float_info.max))
        elif key == "stages":
            merge_stage_rows(rows, value)
    return sums | ({"stages": list(rows.values())} if rows else {})


def get_failure(timeline: Json, result_count: int) -> Json | None:
    """Return the `result` index and `startNs` of the error that ended the process, or None."""
    match timeline.get("failure"):
        case {"result": int(index), "startNs": int(start)} if 0 <= index < result_count:
            return {"result": index, "startNs": start}
    return None


def get_first_invocation(run: Json) -> Json:
    """Return the invocation that the timeline of `run` refers to, or `{}` if there is none."""
    return next(iter(run.get("invocations", ())), {})


def get_start_time(run: Json) -> datetime | None:
    """Return the time origin of the timeline of `run`, or None if it is unknown."""
    return parse_time(get_first_invocation(run).get("startTimeUtc"))


def parse_time(text: str | None) -> datetime | None:
    """Parse the timestamp `text` (SARIF 3.9). Return None if it is absent or invalid."""
    try:
        timestamp = datetime.fromisoformat((text or "").upper())
    except ValueError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _get_unvalidated_timeline(run: Json) -> Json | None:
    """Return `run.properties.diagnostics` if it has at least two of the three required keys.

    Another tool may use the same property for something else.
    """
    bag = run.get("properties", {}).get("diagnostics")
    return bag if isinstance(bag, dict) and len(bag.keys() & _REQUIRED_KEYS) >= 2 else None


@functools.cache
def _get_validator() -> Validator:
    return Validator(load_schema("run-properties.schema.json"))


def extract_merged_timeline(runs: list[Json]) -> Json | None:
    """Remove the timelines from `runs`, and return one timeline for their concatenated results."""
    merged: Json = {"format": 1, "passes": [], "instants": [], "lanes": []}
    totals: dict[str, Counter[str]] = {"counters": Counter(), "dropped": Counter()}
    result_offset, first_start = 0, get_start_time(runs[0])
    timelines, failures = [], []
    for run in runs:
        if timeline := get_valid_timeline(run):
            timelines.append(run["properties"].pop("diagnostics"))
            start = get_start_time(run)
            delay = max(start - first_start, timedelta()) if start and first_start else timedelta()
            delay_ns = delay // timedelta(microseconds=1) * 1000
            _append_timeline(
                merged, timeline, _get_lane_origin(run, timeline), result_offset, delay_ns
            )
            if failure := get_failure(timeline, len(run.get("results", ()))):
                failures.append((failure["startNs"] + delay_ns, failure["result"] + result_offset))
            for key, total in totals.items():
                counts = timeline.get(key, {}).items()
                total.update({name: count for name, count in counts if isinstance(count, int)})
        result_offset += len(run.get("results", ()))
    if not timelines:
        return None
    if failures:
        merged["failure"] = dict(zip(("startNs", "result"), min(failures), strict=True))
    if checks := sum_checks(timelines):
        merged["checks"] = checks
    if all(timeline.get("stopped") for timeline in timelines):
        merged["stopped"] = True
    return merged | {
        key: dict(total) for key, total in totals.items() if total or key == "counters"
    }


def set_results(run: Json, results: list[Json]) -> None:
    """Replace the results of `run` with a reordered subset, and update the timeline's indexes."""
    if timeline := get_valid_timeline(run):
        new_index = {id(result): index for index, result in enumerate(results)}
        for entry in (*timeline["passes"], *timeline.get("instants", ())):
            if "result" in entry:
                result = run["results"][entry.pop("result")]
                if id(result) in new_index:
                    entry["result"] = new_index[id(result)]
        if failure := get_failure(timeline, len(run["results"])):
            del timeline["failure"]
            if (index := new_index.get(id(run["results"][failure["result"]]))) is not None:
                timeline["failure"] = failure | {"result": index}
        if "instants" in timeline:
            timeline["instants"] = [entry for entry in timeline["instants"] if "result" in entry]
    run["results"] = results


def _get_lane_origin(run: Json, timeline: Json) -> Json:
    """Return the rank and machine of `run`, which each of its lanes stores after a merge."""
    origin = {"rank": timeline.get("rank"), "machine": get_first_invocation(run).get("machine")}
    return {key: value for key, value in origin.items() if value is not None}


def _append_timeline(
    merged: Json, timeline: Json, origin: Json, result_offset: int, delay_ns: int
) -> None:
    """Append `timeline` to `merged`, offsetting its indexes and its timestamps."""
    offsets = {"result": result_offset, "parent": len(merged["passes"]), "startNs": delay_ns}
    for kind in ("passes", "instants"):
        for entry in timeline.get(kind, ()):
            entry["lane"] = entry.get("lane", 0) + len(merged["lanes"])
            for key in offsets.keys() & entry.keys():
                entry[key] += offsets[key]
            merged[kind].append(entry)
    lanes = timeline.get("lanes") or [{"processId": 0, "thread": "MainThread"}]
    merged["lanes"] += [origin | lane for lane in lanes]
