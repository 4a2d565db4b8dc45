"""Assignment of a file in the checkout to each location for which GitHub requires one."""

import copy
from collections import Counter

from diagnostics.sarif.github.limits import get_artifact_location, get_thread_flows
from diagnostics.sarif.merging import is_snapshot
from diagnostics.sarif.messages import build_label
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.schema import collect_objects
from diagnostics.sarif.tolerance import move_to_bag
from diagnostics.sarif.types import Json


def inline_flow_locations(run: Json) -> None:
    """Copy shared `threadFlowLocations` into each code flow, since GitHub ignores their indexes."""
    reader = RunReader(run)
    for result in reader.results if run.get("threadFlowLocations") else ():
        for flow in get_thread_flows(result):
            for flow_location, resolved in zip(
                flow.get("locations", ()), reader.resolve_flow_locations(flow), strict=True
            ):
                flow_location |= copy.deepcopy(
                    {key: resolved[key] for key in resolved if key not in flow_location}
                )


def assign_files(result: Json, fallback_uri: str | None, changes: Counter[str]) -> bool:
    """Move `result` to a source file, and give each of its other locations a file.

    Return False if it has no file and `fallback_uri` is None. Each change is counted in `changes`.
    """
    locations = result.get("locations", [])
    file_locations = [location for location in locations if _has_file(location)]
    # Snapshots are not in the repository.
    if not file_locations or is_snapshot(get_artifact_location(file_locations[0])):
        file_locations = (
            _create_substitute_locations(result, fallback_uri, changes) or file_locations
        )
    if not file_locations:
        return False
    file_location_ids = set(map(id, file_locations))
    if other_locations := [
        location for location in locations if id(location) not in file_location_ids
    ]:
        result.setdefault("relatedLocations", []).extend(other_locations)
    result["locations"] = file_locations

    for related in result.get("relatedLocations", ()):
        if not _has_file(related):
            _move_location(related, file_locations[0])
            changes["related locations without a file moved to their result's location"] += 1
    for flow in get_thread_flows(result):
        previous = file_locations[0]
        for flow_location in flow.get("locations", ()):
            if not _has_file(flow_location.setdefault("location", {})):
                # SARIF 3.38.2: it no longer equals the shared entry.
                flow_location.pop("index", None)
                _move_location(flow_location["location"], previous)
                changes[
                    "flow steps without a file moved to the previous step's or the result's"
                    " location"
                ] += 1
            previous = flow_location["location"]
    return True


def _has_file(location: Json) -> bool:
    return bool(get_artifact_location(location).get("uri"))


def _create_substitute_locations(
    result: Json, fallback_uri: str | None, changes: Counter[str]
) -> list[Json]:
    """Return one source location with the pass and node of the first location, or `[]`."""
    target = {"physicalLocation": {"artifactLocation": result.get("analysisTarget", {})}}
    candidates = (*collect_objects([result], "result")["location"], target)
    source_locations = (
        location
        for location in candidates
        if _has_file(location) and not is_snapshot(get_artifact_location(location))
    )
    if source_location := next(source_locations, None):
        substitute = {"physicalLocation": source_location["physicalLocation"]}
        changes["results moved to another of their locations, which is in a source file"] += 1
    elif fallback_uri:
        physical = {"artifactLocation": {"uri": fallback_uri}, "region": {"startLine": 1}}
        substitute = {"physicalLocation": physical}
        changes["results moved to the fallback file"] += 1
    else:
        return []
    if logical_locations := (result.get("locations") or [{}])[0].get("logicalLocations"):
        substitute["logicalLocations"] = logical_locations
    return [copy.deepcopy(substitute)]


def _move_location(location: Json, target: Json) -> None:
    """Move `location` to the file and region of `target`.

    If it has no message, its original URI or logical name becomes the message.
    """
    names = [get_artifact_location(location).get("properties", {}).get("uri")]
    for logical in location.get("logicalLocations", ()):
        names += logical.get("fullyQualifiedName"), logical.get("name")
    if "message" not in location and (name := next(filter(None, names), None)):
        location["message"] = build_label(str(name))
    if "physicalLocation" in location:
        move_to_bag(location, "physicalLocation")
    physical = target["physicalLocation"]
    position = {key: physical[key] for key in ("artifactLocation", "region") if key in physical}
    location["physicalLocation"] = copy.deepcopy(position)
