"""Merging of logs, with updates to their `sarif:` links, snapshots and reproducer paths."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diagnostics.sarif import markdown
from diagnostics.sarif.io import write_atomically
from diagnostics.sarif.messages import (
    SARIF_LINK,
    build_label,
    inline_arguments,
    iter_sarif_link_owners,
    resolve_link,
)
from diagnostics.sarif.reader import get_runs
from diagnostics.sarif.schema import SCHEMA_URI, collect_objects, find_json_paths
from diagnostics.sarif.timeline import get_valid_timeline
from diagnostics.sarif.types import Json, JsonPath
from diagnostics.sarif.uris import (
    LOG_DIRECTORY_BASE,
    build_base_location,
    get_snapshot_directory_name,
    to_resolved_path,
)
from diagnostics.sarif.writer import encode_json

# Arrays that are sets and are never referenced by index, so they can be merged by union.
_SET_PROPERTIES = {
    "inlineExternalProperties",
    "locations",
    "policies",
    "redactionTokens",
    "runAggregates",
    "supportedTaxonomies",
    "tags",
    "translations",
    "versionControlProvenance",
}


def join_logs(logs: list[Json]) -> Json:
    """Return one log with the runs of all `logs`. The inputs are mutated and must not be reused."""
    links = [link for log in logs for link in bind_links(log)]
    joined: Json = {"$schema": SCHEMA_URI, "version": "2.1.0"}
    runs = [run for log in logs for run in get_runs(log)]
    conflicts = [merge_properties(joined, log, skip={"$schema", "version", "runs"}) for log in logs]
    store_conflicts(joined, "mergedLogs", conflicts)
    joined["runs"] = runs
    rewrite_links(links, joined)
    return joined


def merge_properties(target: Json, source: Json, skip: set[str]) -> Json:
    """Move the properties of `source`, except `skip`, to `target`. Return the conflicting ones."""
    conflicts = {}
    for key, value in source.items():
        if key in skip or target.setdefault(key, value) == value:
            continue
        if key == "properties" and isinstance(value, dict) and isinstance(target[key], dict):
            if bag_conflicts := merge_properties(target[key], value, set()):
                conflicts[key] = bag_conflicts
        elif key in _SET_PROPERTIES and isinstance(value, list) and isinstance(target[key], list):
            target[key] = deduplicate(target[key] + value)
        else:
            conflicts[key] = value
    return conflicts


def store_conflicts(target: Json, name: str, conflicts: list[Json]) -> None:
    """Append the non-empty `conflicts` to the list `name` in the property bag of `target`."""
    if any(conflicts):
        bag = target.setdefault("properties", {})
        existing = bag.get(name, [])
        bag[name] = [
            *(existing if isinstance(existing, list) else [existing]),
            *filter(None, conflicts),
        ]


def deduplicate(items: list[Json]) -> list[Json]:
    return list({encode_json(item, sort_keys=True): item for item in items}.values())


class BoundLinks(NamedTuple):
    """The `sarif:` links in the string `owner[key]`, with their resolved targets."""

    owner: Json
    key: str
    chains: dict[str, list[Any]]
    """For each link, the values on the path from the log to its target."""


def bind_links(log: Json) -> list[BoundLinks]:
    """Resolve each `sarif:` link in `log`, so that `rewrite_links` can update it after changes."""
    bound = []
    for owner, key in iter_sarif_link_owners(collect_objects([log], "sarifLog")):
        chains = {
            link: chain
            for link in SARIF_LINK.findall(owner[key])
            if (chain := resolve_link(log, link))
        }
        bound.append(BoundLinks(owner, key, chains))
    return bound


def rewrite_links(links: list[BoundLinks], log: Json) -> None:
    """Update `links` to their targets' paths in `log`, or to the nearest remaining ancestor's."""
    target_ids = {
        id(value) for bound in links for chain in bound.chains.values() for value in chain
    }
    json_paths = find_json_paths(log, target_ids)
    for owner, key, chains in links:
        new_links = {
            link: _relocate_link(link, chain, json_paths, log) for link, chain in chains.items()
        }
        if key in owner:
            owner[key] = _replace_links(owner[key], new_links)


def _relocate_link(link: str, chain: list[Any], json_paths: dict[int, JsonPath], log: Json) -> str:
    depth = max((depth for depth, value in enumerate(chain) if id(value) in json_paths), default=0)
    nearest = ["sarif:", *map(str, json_paths.get(id(chain[depth]), ()))]
    exact = "/".join(nearest + link.split("/")[depth + 1 :])
    if (new_chain := resolve_link(log, exact)) and new_chain[-1] is chain[-1]:
        return exact
    return "/".join(nearest) if len(nearest) > 1 else "sarif:/runs"


def _replace_links(text: str, new_links: dict[str, str]) -> str:
    return SARIF_LINK.sub(lambda link: new_links.get(link[0], link[0]), text)


# Only files with such names are copied, so that a log cannot cause arbitrary files to be copied.
_SNAPSHOT = re.compile(r"[A-Za-z0-9._-]+\.snapshots/[0-9a-f]{16}\.ir")


class SnapshotMover:
    """Collects the snapshots of several logs in one directory next to `output`."""

    def __init__(self, output: Path) -> None:
        self._directory = output.parent
        self._snapshot_directory_name = get_snapshot_directory_name(output.name)
        self._sources: dict[str, Path] = {}

    def add_log(self, log: Json, directory: Path | None) -> int:
        """Rename the snapshots of `log`, which is in `directory`. Return how many are missing."""
        missing = set()
        for owner, key in _iter_snapshot_references(log):
            name = owner[key]
            owner[key] = new_name = f"{self._snapshot_directory_name}/{name.partition('/')[2]}"
            if new_name in self._sources or name in missing:
                continue
            if source := directory and _resolve_contained_file(directory, name):
                self._sources[new_name] = source
            else:
                missing.add(name)
        set_log_directory(log, self._directory)
        return len(missing)

    def copy_snapshots(self, merged: Json) -> None:
        """Copy the snapshots that the log `merged` still references."""
        for name in {
            owner[key] for owner, key in _iter_snapshot_references(merged)
        } & self._sources.keys():
            with self._sources[name].open("rb") as source:
                write_atomically(self._directory / name, source)


def set_log_directory(log: Json, directory: str | os.PathLike[str]) -> None:
    """Set the base URI of the snapshots of `log` to `directory`."""
    for run in _get_native_runs(log):
        if base := run.get("originalUriBaseIds", {}).get(LOG_DIRECTORY_BASE):
            base["uri"] = build_base_location(to_resolved_path(directory))["uri"]


def relink_reproducers(
    log: Json, old_directory: str | os.PathLike[str], new_directory: Path | None
) -> None:
    """Update the reproducer paths of a log that moves from `old_directory` to `new_directory`.

    The paths become absolute if `new_directory` is None. Reproducers are not copied, because they
    contain weights and inputs.
    """
    for result in (result for run in _get_native_runs(log) for result in run.get("results", ())):
        old_path = result.get("properties", {}).get("reproducer")
        if not isinstance(old_path, str) or "\0" in old_path:
            continue
        new_path = os.path.normpath(os.path.join(os.path.realpath(old_directory), old_path))
        if new_directory is not None:
            with contextlib.suppress(ValueError):  # They are on different drives.
                new_path = os.path.relpath(new_path, os.path.realpath(new_directory))
        new_path = result["properties"]["reproducer"] = Path(new_path).as_posix()
        if new_path != old_path and "markdown" in (message := result.get("message", {})):
            if "arguments" in message:
                inline_arguments(message)
            before, after = (
                build_label(markdown.format_reproducer(path))["text"]
                for path in (old_path, new_path)
            )
            message["markdown"] = message["markdown"].replace(before, after)


def is_snapshot(location: Json) -> bool:
    """Return whether the `artifactLocation` `location` refers to an IR snapshot."""
    is_in_log_directory = location.get("uriBaseId") == LOG_DIRECTORY_BASE
    return is_in_log_directory and _SNAPSHOT.fullmatch(location.get("uri", "")) is not None


def _get_native_runs(log: Json) -> list[Json]:
    """Return the runs of `log` that this library wrote."""
    return [run for run in log.get("runs") or () if "diagnostics" in run.get("properties", ())]


def _iter_snapshot_references(log: Json) -> Iterator[tuple[Json, str]]:
    """Yield `(owner, key)` for each snapshot path `owner[key]` in `log`."""
    for run in _get_native_runs(log):
        for location in filter(is_snapshot, collect_objects([run], "run")["artifactLocation"]):
            yield location, "uri"
        for entry in (get_valid_timeline(run) or {}).get("passes", ()):
            for key in ("irBefore", "irAfter"):
                if _SNAPSHOT.fullmatch(entry.get(key, "")):
                    yield entry, key


def _resolve_contained_file(directory: Path, name: str) -> Path | None:
    """Return the real path of the file `name`, or None if it is missing or outside `directory`."""
    file = Path(os.path.realpath(directory / name))
    return (
        file if file.is_relative_to(os.path.realpath(directory)) and os.path.isfile(file) else None
    )
