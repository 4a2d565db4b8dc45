"""Merging of several runs of one tool into a single run, preserving each result's meaning."""

from collections import defaultdict

from diagnostics.sarif.descriptors import (
    DESCRIPTOR_KINDS,
    Descriptors,
    build_rule_reference,
    matches_id,
)
from diagnostics.sarif.merging import merge_properties, store_conflicts
from diagnostics.sarif.messages import resolve_message_strings
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.schema import RUN_INDEXES, Objects, collect_objects, get_parent_indexes
from diagnostics.sarif.timeline import extract_merged_timeline, get_start_time
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import get_item
from diagnostics.sarif.writer import encode_json

_SEPARATELY_MERGED_KEYS = {"tool", "taxonomies", "results", "originalUriBaseIds", *RUN_INDEXES}


def merge_runs(runs: list[Json]) -> Json:
    """Return one run that combines `runs`. The inputs are mutated and must not be reused.

    In a conflict the first run has priority, and the other values are stored in
    `properties.foldedRuns`.
    """
    starts = [start for run in runs if (start := get_start_time(run))]
    if len(starts) == len(runs) and all("diagnostics" in run.get("properties", ()) for run in runs):
        # A timeline counts from the first invocation, so that must be the earliest.
        runs = [runs[index] for index in sorted(range(len(runs)), key=starts.__getitem__)]
    timeline = extract_merged_timeline(runs) if len(runs) > 1 else None
    merged: Json = {}
    tool: Json = {}
    bases: Json = {}
    components, tables, conflicts = Components(), Tables(), []
    objects_by_run = [collect_objects([run], "run") for run in runs]
    undefined = {
        name
        for run, objects in zip(runs, objects_by_run, strict=True)
        for name in _find_undefined_bases(run, objects)
    }
    for run, objects in zip(runs, objects_by_run, strict=True):
        _inline_inherited_values(run, objects)
        _add_bases(bases, undefined, run, objects)
        conflict = {"toolComponents": components.add_run(run, objects)}
        tables.add_run(run, objects)
        tool_conflict = {
            "tool": merge_properties(tool, run.get("tool", {}), skip={"driver", "extensions"})
        }
        nonempty_conflicts = {
            key: value for key, value in (conflict | tool_conflict).items() if value
        }
        conflicts.append(
            merge_properties(merged, run, skip=_SEPARATELY_MERGED_KEYS) | nonempty_conflicts
        )

    merged = components.build_properties() | merged
    merged["tool"] |= tool
    shared = {"originalUriBaseIds": bases, **tables.entries}
    merged |= {key: value for key, value in shared.items() if value}
    if timeline:
        merged.setdefault("properties", {})["diagnostics"] = timeline
    store_conflicts(merged, "foldedRuns", conflicts)
    merged["results"] = [result for run in runs for result in run.get("results", ())]
    return merged


def _inline_inherited_values(run: Json, objects: Objects) -> None:
    """Copy inherited levels and message strings into `run`, whose rules may be replaced."""
    reader = RunReader(run)
    has_ids = any("text" not in message for message in objects["message"])
    for result in reader.results:
        result["level"] = reader.get_level(result)
        if has_ids:
            _inline_message_strings(
                result, "result", reader.descriptors.find_descriptor(build_rule_reference(result))
            )
    for notification in objects["notification"]:
        rule = reader.descriptors.find_descriptor(
            notification.get("descriptor", {}), "notifications"
        )
        _inline_message_strings(notification, "notification", rule)


def _inline_message_strings(owner: Json, definition: str, rule: tuple[Json, Json]) -> None:
    for message in collect_objects([owner], definition)["message"]:
        if "text" not in message:
            strings = resolve_message_strings(message, *rule)
            message |= {key: strings[key] for key in ("text", "markdown") if key in strings}


def _find_undefined_bases(run: Json, objects: Objects) -> set[str]:
    """Return the base ids that `run` uses without defining. Other runs must not define them."""
    used = {
        location["uriBaseId"] for location in objects["artifactLocation"] if "uriBaseId" in location
    }
    return used.difference(run.get("originalUriBaseIds", ()))


def _add_bases(bases: Json, undefined: set[str], run: Json, objects: Objects) -> None:
    """Add the base URIs of `run` to `bases`, with a numeric suffix on each conflicting id."""
    run_bases: Json = run.get("originalUriBaseIds", {})
    # Two bases are equal only if their parent bases are, so process the parents first.
    renamed: dict[str, str] = {}
    for name in sorted(run_bases, key=lambda name: _get_base_chain_length(run_bases, name)):
        base = dict(run_bases[name])
        if "uriBaseId" in base:
            base["uriBaseId"] = renamed.get(base["uriBaseId"], base["uriBaseId"])
        new_name, suffix = name, 1
        while new_name in undefined or bases.setdefault(new_name, base) != base:
            suffix += 1
            new_name = f"{name}_{suffix}"
        renamed[name] = new_name
    for location in objects["artifactLocation"]:
        if location.get("uriBaseId") in renamed:
            location["uriBaseId"] = renamed[location["uriBaseId"]]


def _get_base_chain_length(bases: Json, name: str) -> int:
    length = 0
    while name in bases and length < 64:
        name, length = bases[name].get("uriBaseId"), length + 1
    return length


class Component:
    """A driver, extension or taxonomy of the merged run."""

    def __init__(self, position: int | None) -> None:
        self.json: Json = {}
        self.position = position
        self.indexes: dict[tuple[str, str | None], int] = {}

    def merge_component(self, component: Json) -> Json:
        """Merge one run's version of this `component`, and return the conflicting properties."""
        conflicts = merge_properties(self.json, component, skip=set(DESCRIPTOR_KINDS))
        for kind in DESCRIPTOR_KINDS:
            for descriptor in component.get(kind, ()):
                descriptors = self.json.setdefault(kind, [])
                index = self.indexes.setdefault((kind, descriptor.get("id")), len(descriptors))
                if index == len(descriptors):
                    descriptors.append(descriptor)
                elif descriptors[index] != descriptor and (
                    conflict := merge_properties(descriptors[index], descriptor, set())
                ):
                    conflicts.setdefault(kind, []).append({"id": descriptor.get("id")} | conflict)
        return conflicts

    def bind_reference(self, reference: Json) -> None:
        """Update the `toolComponentReference` `reference` to refer to this component."""
        reference.pop("index", None)
        if self.position is not None:
            reference["index"] = self.position
        _copy_guid(reference, self.json)


class Components:
    """The driver, extensions and taxonomies of the merged run."""

    def __init__(self) -> None:
        self._driver = Component(None)
        self._extensions: dict[str | None, Component] = {}
        self._taxonomies: dict[str | None, Component] = {}

    def add_run(self, run: Json, objects: Objects) -> list[Json]:
        """Merge the components of `run` and update its references. Return the conflicts."""
        run_descriptors = Descriptors(run)
        targets = _resolve_references(run_descriptors, objects)
        merged_by_id = {id(run_descriptors.driver): self._driver}
        for components, table in (
            (run_descriptors.extensions, self._extensions),
            (run_descriptors.taxonomies, self._taxonomies),
        ):
            for component in components:
                merged_by_id[id(component)] = table.setdefault(
                    component.get("name"), Component(len(table))
                )
        conflicts = [
            {"name": component.get("name")} | conflict
            for component in run_descriptors.components
            if (conflict := merged_by_id[id(component)].merge_component(component))
        ]
        for reference, kind, descriptor, component in targets:
            _bind_descriptor_reference(reference, kind, descriptor, merged_by_id.get(id(component)))
        _bind_component_references(run_descriptors, merged_by_id)
        for result in objects["result"]:
            _flatten_rule_reference(result)
        return conflicts

    def build_properties(self) -> Json:
        """Return the merged run's `tool`, and its `taxonomies` if it has any."""
        properties: Json = {"tool": {"driver": self._driver.json}}
        if self._extensions:
            properties["tool"]["extensions"] = [
                extension.json for extension in self._extensions.values()
            ]
        if self._taxonomies:
            properties["taxonomies"] = [taxonomy.json for taxonomy in self._taxonomies.values()]
        return properties


def _resolve_references(
    run_descriptors: Descriptors, objects: Objects
) -> list[tuple[Json, str, Json, Json]]:
    """Return `(reference, kind, descriptor, component)` for each reference, before reindexing."""
    for result in objects["result"]:
        if reference := build_rule_reference(result):
            result["rule"] = reference
    return [
        (reference, kind, *run_descriptors.find_descriptor(reference, kind))
        for reference, kind in run_descriptors.iter_references(objects)
    ]


def _bind_descriptor_reference(
    reference: Json, kind: str, descriptor: Json, component: Component | None
) -> None:
    """Update `reference` to refer to the merged version of `descriptor` in `component`."""
    if component is None:  # The run lacks this component, and the reference must stay unresolved.
        reference.get("toolComponent", {}).pop("index", None)
        if reference.get("toolComponent") == {}:
            reference["toolComponent"] = {"name": "unknown"}
        return
    if "toolComponent" in reference or component.position is not None:
        component.bind_reference(reference.setdefault("toolComponent", {}))
    if descriptor:
        reference["index"] = index = component.indexes[kind, descriptor.get("id")]
        _copy_guid(reference, component.json[kind][index])
        if "id" in descriptor and ("id" not in reference or not matches_id(reference, descriptor)):
            reference["id"] = descriptor["id"]  # It was found by its index or guid.
    elif "index" in reference:
        reference["index"] = -1


def _bind_component_references(
    run_descriptors: Descriptors, merged_by_id: dict[int, Component]
) -> None:
    """Update the `supportedTaxonomies` and `associatedComponent` of each component."""
    for component in run_descriptors.components:
        references = [
            (taxonomy, run_descriptors.taxonomies)
            for taxonomy in component.get("supportedTaxonomies", ())
        ]
        for reference, candidates in [
            *references,
            (component.get("associatedComponent", {}), run_descriptors.extensions),
        ]:
            if target := get_item(candidates, reference.get("index")):
                merged_by_id[id(target)].bind_reference(reference)
            else:
                reference.pop("index", None)


def _flatten_rule_reference(result: Json) -> None:
    """Set `ruleId` and `ruleIndex`, which GitHub reads, and remove `rule` if it is redundant."""
    rule = result.get("rule", {})
    result.pop("ruleIndex", None)
    if "id" in rule:
        result["ruleId"] = rule["id"]
    if rule.get("index", -1) >= 0 and "toolComponent" not in rule:
        result["ruleIndex"] = rule["index"]
    if rule.keys() <= {"id", "index"}:
        result.pop("rule", None)


def _copy_guid(reference: Json, target: Json) -> None:
    if "guid" in reference and "guid" in target:
        reference["guid"] = target["guid"]


class Tables:
    """The indexed arrays of the merged run, deduplicated because most require unique items."""

    def __init__(self) -> None:
        self.entries: defaultdict[str, list[Json]] = defaultdict(list)
        self._indexes: dict[tuple[str, int | None, bytes], int] = {}

    def add_run(self, run: Json, objects: Objects) -> None:
        """Append the entries of `run`, and update the indexes that refer to them."""
        for table, referrers in RUN_INDEXES.items():
            new_indexes = self._add_entries(table, run.get(table, []))
            for definition, key in referrers:
                for referrer in objects.select_with_key(definition, key):
                    # A dangling index must not become valid.
                    referrer[key] = new_indexes.get(referrer[key], -1)

    def _add_entries(self, table: str, entries: list[Json]) -> dict[int, int]:
        """Append `entries` to `table`, and return the new index for each old index."""
        new_indexes: dict[int, int] = {}
        merged_entries = self.entries[table]
        parents = get_parent_indexes(table, entries)
        for index in _sort_parents_first(parents):
            entry = entries[index]
            key = table, new_indexes.get(parents[index]), _encode_without_indexes(entry)
            is_event = table == "invocations"  # Equal invocations are still distinct events.
            new_indexes[index] = (
                len(merged_entries)
                if is_event
                else self._indexes.setdefault(key, len(merged_entries))
            )
            if new_indexes[index] == len(merged_entries):
                merged_entries.append(entry)
        return new_indexes


def _sort_parents_first(parents: dict[int, int]) -> list[int]:
    order: dict[int, None] = {}
    for index in parents:
        chain: dict[int, None] = {}
        while index in parents and index not in order and index not in chain:
            chain[index] = None
            index = parents[index]
        order.update(dict.fromkeys(reversed(chain)))
    return list(order)


def _encode_without_indexes(entry: Json) -> bytes:
    """Return a deduplication key for `entry`: its JSON without `index` and `parentIndex`."""
    content = {key: value for key, value in entry.items() if key not in ("index", "parentIndex")}
    if isinstance(location := content.get("location"), dict):
        content["location"] = {key: value for key, value in location.items() if key != "index"}
    return encode_json(content, sort_keys=True)
