"""Repairs of the common errors in tools' logs for which GitHub rejects an entire upload."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from diagnostics.sarif.descriptors import Descriptors, build_rule_reference
from diagnostics.sarif.github import limits
from diagnostics.sarif.merging import deduplicate, is_snapshot
from diagnostics.sarif.messages import resolve_link
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.regions import diagnose_context_region, find_reversed_end
from diagnostics.sarif.schema import (
    Objects,
    collect_objects,
    find_violations,
    get_definition,
    is_uri_reference,
)
from diagnostics.sarif.tolerance import move_to_bag, put_in_bag
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import (
    FileResolver,
    get_item,
    get_relative_path,
    is_rooted,
    is_url,
    path_to_uri,
    uri_to_path,
)

_CHECKOUT_BASE = "CHECKOUT"
# Removing these objects would change the log's meaning, so their required properties are filled in.
# Each row has the definition, the key, the keys to copy the value from, and a default.
_REQUIRED: list[tuple[str, str, tuple[str, ...], Any]] = [
    ("toolComponent", "name", ("fullName",), "unknown tool"),
    ("reportingDescriptor", "id", ("name", "guid"), "unknown"),
    ("multiformatMessageString", "text", ("markdown",), ""),
    ("suppression", "kind", (), "external"),
]
_PROTECTED_POINTER = re.compile(r"(/runs(/\d+(/tool(/driver)?|/(results|invocations)(/\d+)?)?)?)?")
# The lowest score of each of GitHub's bands.
_SCORES = {"critical": "9.1", "high": "7.0", "medium": "4.0", "low": "0.1"}


def repair_run(run: Json, checkout: str | None, changes: Counter[str]) -> None:
    """Repair `run` in place, and count each change in `changes`.

    `checkout` is the repository's root, against which GitHub resolves relative URIs.
    """
    run.setdefault("tool", {}).setdefault("driver", {})
    objects = collect_objects([run], "run")
    _repair_outcome(run, changes)
    _repair_rule_ids(run, objects, changes)
    _add_required_properties(objects, changes)
    _repair_uris(run, objects, checkout, changes)
    for location in limits.find_non_file_locations(objects):
        move_to_bag(location, "uri")
        changes["URIs with a scheme other than file moved into a property bag"] += 1
    for physical in objects["physicalLocation"]:
        _repair_regions(physical, changes)
    for rule in objects["reportingDescriptor"]:
        _repair_score(rule.get("properties", {}), changes)


def satisfy_schema(log: Json, changes: Counter[str]) -> None:
    """Repair the remaining schema violations in `log`.

    This must run last, because other repairs can create duplicate array items.
    """
    objects = collect_objects([log], "sarifLog")
    for name in list(objects):
        if name != "propertyBag":
            for key in sorted(
                set().union(*objects[name]) - get_definition(name)["properties"].keys()
            ):
                for owner in objects.select_with_key(name, key):
                    move_to_bag(owner, key)
                    changes["unknown properties moved into a property bag"] += 1
    while _move_invalid_values(log, changes):  # Removing a value may leave its owner incomplete.
        _add_required_properties(objects, changes)
    for name in reversed(list(objects)):
        for key, schema in get_definition(name)["properties"].items():
            if schema.get("uniqueItems"):
                _remove_duplicates(
                    (owner[key] for owner in objects.select_with_key(name, key)), changes
                )


def _move_invalid_values(log: Json, changes: Counter[str]) -> bool:
    """Move each invalid value to a property bag, and return whether `log` changed.

    Otherwise an empty `helpUri` or a stack without frames would fail the entire upload.
    """
    pointers = {
        violation.problem.pointer
        for violation in find_violations(log)
        if violation.keyword != "uniqueItems"
    }
    # Skip the ancestors of other violations, which may be valid once those are removed.
    pointers -= {
        pointer[:end]
        for pointer in pointers
        for end, character in enumerate(pointer)
        if character == "/"
    }
    has_changed = False
    # Process later items first, so that the remaining pointers stay valid.
    for pointer in sorted(pointers, key=lambda pointer: (len(pointer), pointer), reverse=True):
        chain, keys = resolve_link(log, pointer) or [], pointer.split("/")
        if not chain or _PROTECTED_POINTER.fullmatch(pointer):
            continue
        is_item = isinstance(chain[-2], list)
        owner, key = (chain[-3], keys[-2]) if is_item else (chain[-2], keys[-1])
        if is_item:
            item = chain[-2].pop(int(keys[-1]))
            put_in_bag(owner, f"{key}[{keys[-1]}]", item)
        else:
            move_to_bag(owner, key)
        changes[f"malformed or incomplete values of {key} moved into a property bag"] += 1
        has_changed = True
    return has_changed


def _repair_outcome(run: Json, changes: Counter[str]) -> None:
    """Set `executionSuccessful` on each invocation, and to false on one if `run` failed."""
    has_failed = bool(RunReader(run).get_failures())
    for invocation in run.get("invocations", ()):
        if "executionSuccessful" not in invocation:
            invocation["executionSuccessful"] = not has_failed
            changes[
                f"missing values of executionSuccessful set to {str(not has_failed).lower()}"
            ] += 1
    if has_failed and all(
        invocation["executionSuccessful"] for invocation in run.get("invocations", ())
    ):
        run["invocations"] = run.get("invocations") or [{}]
        run["invocations"][0]["executionSuccessful"] = False
        changes["failed runs with executionSuccessful set to false"] += 1
    changes["missing results arrays set to []"] += "results" not in run


def _repair_rule_ids(run: Json, objects: Objects, changes: Counter[str]) -> None:
    """Fill in missing rule ids. Duplicate rules and stale indexes are only counted here.

    `merge_runs` repairs those: it deduplicates the rules and recomputes each index from the id.
    """
    descriptors = Descriptors(run)
    for result in objects["result"]:
        reference = build_rule_reference(result)
        rule, component = descriptors.find_descriptor(reference)
        index = reference.get("index", -1)
        if not rule and "id" not in reference:
            result["ruleId"] = "unknown"
            changes["missing rule ids set to 'unknown'"] += 1
        elif not rule and index >= 0:
            changes["rule indexes removed because no rule has the result's id"] += 1
        elif index >= 0 and get_item(component.get("rules", []), index) is not rule:
            changes["rule indexes corrected to match the rule id"] += 1
    for component in objects["toolComponent"]:
        ids = [rule["id"] for rule in component.get("rules", ()) if "id" in rule]
        changes["duplicate rules removed"] += len(ids) - len(set(ids))


def _add_required_properties(objects: Objects, changes: Counter[str]) -> None:
    for name, key, source_keys, default in _REQUIRED:
        for owner in objects[name]:
            if key not in owner:
                owner[key] = next(
                    (owner[source_key] for source_key in source_keys if source_key in owner),
                    default,
                )
                changes[f"missing values of {name}.{key} filled in"] += 1
    for notification in objects["notification"]:
        if not notification.setdefault("message", {}).keys() & {"text", "id"}:
            notification["message"]["text"] = notification["message"].get("markdown", "No message.")
            changes["missing values of notification.message filled in"] += 1


def _repair_score(bag: Json, changes: Counter[str]) -> None:
    key = limits.SECURITY_SEVERITY
    if key not in bag or limits.is_score(bag[key]):
        return
    normalised = str(bag[key]).strip().lower()
    if limits.is_score(score := _SCORES.get(normalised, normalised)):
        bag[key] = score
        changes[f"values of {key} converted to a numeric string"] += 1
    else:
        bag[f"{key}_"] = bag.pop(key)
        changes[f"invalid values of {key} renamed to {key}_"] += 1


def _repair_uris(run: Json, objects: Objects, checkout: str | None, changes: Counter[str]) -> None:
    bases = run.get("originalUriBaseIds", {})
    for base in bases.values():
        if "uri" in base and not base["uri"].endswith("/"):
            base["uri"] += "/"
    files, base_ids = FileResolver(run), {id(base) for base in bases.values()}
    nested_ids = {
        id(artifact.get("location"))
        for artifact in objects["artifact"]
        if "parentIndex" in artifact
    }
    repaired_uris: dict[str, str] = {}
    uses_checkout = False
    for location in objects["artifactLocation"]:
        file = (
            None
            if id(location) in base_ids or id(location) in nested_ids
            else files.resolve(location)
        )
        if file and "uri" not in location:  # GitHub does not resolve indexes.
            indexed_location = run["artifacts"][location["index"]]["location"]
            location |= {
                key: indexed_location[key]
                for key in ("uri", "uriBaseId")
                if key in indexed_location
            }
        if "uri" not in location or id(location) in nested_ids or is_snapshot(location):
            continue
        uri = location["uri"]
        if file and checkout and (relative_path := get_relative_path(checkout, file.resolved)):
            location |= {"uri": path_to_uri(relative_path), "uriBaseId": _CHECKOUT_BASE}
            uses_checkout = True
            continue
        if uri not in repaired_uris:
            repaired_uris[uri] = _repair_uri(uri)
        if repaired_uris[uri] != uri:
            location["uri"] = repaired_uris[uri]
            changes["paths rewritten as valid URIs"] += 1
        if "uriBaseId" in location and is_rooted(uri):
            del location["uriBaseId"]
    if checkout and uses_checkout:
        run["originalUriBaseIds"] = bases | {_CHECKOUT_BASE: {"uri": path_to_uri(f"{checkout}/")}}


def _repair_uri(uri: str) -> str:
    is_path = uri.startswith("/") or uri[1:2] == ":"
    has_parent_segment = uri.lower().startswith("file:") and ".." in uri.split("/")
    # A file has no fragment or query, so `C#/Main.cs` is a path that the tool did not escape.
    has_unescaped_delimiter = not is_url(uri) and ("#" in uri or "?" in uri)
    if is_uri_reference(uri) and not (is_path or has_parent_segment or has_unescaped_delimiter):
        return uri
    path = uri_to_path(uri)
    if has_parent_segment or is_path:
        path = posixpath.normpath(path) + "/" * path.endswith("/")
    return path_to_uri(path)


def _repair_regions(physical: Json, changes: Counter[str]) -> None:
    for key in ("region", "contextRegion"):
        region = physical.get(key)
        if region is None:
            continue
        bounds = ("startLine", "startColumn", "endLine", "endColumn")
        if invalid_bounds := [bound for bound in bounds if region.get(bound, 1) < 1]:
            region |= dict.fromkeys(invalid_bounds, 1)
            changes["regions with a line or column below 1, raised to 1"] += 1
        while reversed_end := find_reversed_end(region):
            del region[reversed_end[0]]
            changes["region ends removed because they preceded the start"] += 1
        if not region.keys() & {"startLine", "charOffset", "byteOffset"}:
            del physical[key]
            changes["regions without a start removed"] += 1
    if "contextRegion" in physical and diagnose_context_region(physical):
        del physical["contextRegion"]
        changes["context regions removed because they did not enclose the region"] += 1


def _remove_duplicates(arrays: Iterator[list[Json]], changes: Counter[str]) -> None:
    for array in arrays:
        if len(array) > 1 and len(unique_items := deduplicate(array)) < len(array):
            changes["duplicate tags, locations and other array items removed"] += len(array) - len(
                unique_items
            )
            array[:] = unique_items
