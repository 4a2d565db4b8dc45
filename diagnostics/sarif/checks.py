"""Checks for the requirements of the SARIF specification that its schema cannot express."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from diagnostics.sarif.descriptors import Descriptors, build_rule_reference, matches_id
from diagnostics.sarif.errors import quote
from diagnostics.sarif.messages import (
    PLACEHOLDER,
    find_linked_location_ids,
    find_sarif_links,
    iter_sarif_link_owners,
    resolve_link,
    resolve_message_strings,
)
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.regions import diagnose_context_region, find_reversed_end
from diagnostics.sarif.schema import RUN_INDEXES, Objects, collect_objects, get_parent_indexes
from diagnostics.sarif.timeline import parse_time
from diagnostics.sarif.types import Json, JsonPath
from diagnostics.sarif.uris import FileResolver, get_item, is_rooted

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")


class CheckedRun(NamedTuple):
    """The run being validated. Its values have the right types, but may violate the schema."""

    log: Json
    run: Json
    objects: Objects
    descriptors: Descriptors
    reader: RunReader


class Issue(NamedTuple):
    """A problem at the object `owner`.

    The object's path is computed afterwards, so that validating a valid log computes no paths.
    """

    owner: Json
    json_path: JsonPath
    """The path from `owner` to the invalid value."""
    message: str
    is_warning: bool = False


def find_cycles[Key](parents: Mapping[Key, Key | None]) -> Iterator[Key]:
    """Yield one key from each cycle in the child-to-parent mapping `parents`."""
    reached_from: dict[Key, Key] = {}
    for start in parents:
        if start in reached_from:
            continue
        key: Key | None = start
        while key is not None and key in parents and key not in reached_from:
            reached_from[key] = start
            key = parents[key]
        if key is not None and reached_from.get(key) == start:
            yield key


def check_uris(checked: CheckedRun) -> Iterator[Issue]:
    """Check that absolute artifact URIs are well formed (SARIF 3.4.3, 3.4.4, 3.10.2)."""
    locations, artifacts = checked.objects["artifactLocation"], checked.run.get("artifacts", [])
    rooted_uris = set(filter(is_rooted, {location.get("uri", "") for location in locations}))
    if not rooted_uris:
        return
    causes = {
        (uri, has_base): _diagnose_rooted_uri(uri, has_base)
        for uri in rooted_uris
        for has_base in (False, True)
    }
    nested_ids = {
        id(artifact.get("location"))
        for artifact in artifacts
        if artifact.get("parentIndex", -1) >= 0
    }
    for location in locations:
        if cause := causes.get((location.get("uri", ""), "uriBaseId" in location)):
            artifact = get_item(artifacts, location.get("index"))
            # SARIF 3.24.2: a nested artifact's URI is a path from its parent's root.
            is_nested = id(location) in nested_ids or id(artifact.get("location")) in nested_ids
            if not (is_nested and location["uri"].startswith("/")):
                yield Issue(location, ("uri",), f"{quote(location['uri'])} {cause}")


def check_base_uris(checked: CheckedRun) -> Iterator[Issue]:
    """Check the entries of `originalUriBaseIds` (SARIF 3.14.14)."""
    bases: dict[str, Json] = checked.run.get("originalUriBaseIds", {})
    for base in bases.values():
        if (uri := base.get("uri")) is None:
            continue
        if "uriBaseId" not in base and not is_rooted(uri):
            yield Issue(base, ("uri",), f"{quote(uri)} is relative (add a uriBaseId, or a scheme)")
        if "?" in uri or "#" in uri:
            yield Issue(
                base,
                ("uri",),
                f"{quote(uri)} is a base URI, so it must not have a query or fragment",
            )
        elif not uri.endswith("/"):
            yield Issue(base, ("uri",), f"{quote(uri)} is a base URI, so it must end with '/'")
        if ".." in uri.split("/") and not uri.lower().startswith("file:"):
            yield Issue(base, ("uri",), f"{quote(uri)} has a '..' segment (write the path in full)")
    for name in find_cycles({name: base.get("uriBaseId") for name, base in bases.items()}):
        yield Issue(bases[name], ("uriBaseId",), f"{quote(name)} has a circular uriBaseId chain")


def check_links(checked: CheckedRun) -> Iterator[Issue]:
    """Check that each `sarif:` link has a target (SARIF 3.10.3)."""
    for owner, key in iter_sarif_link_owners(checked.objects):
        for link in find_sarif_links(owner[key], key):
            if resolve_link(checked.log, link) is None:
                yield Issue(owner, (key,), f"{quote(link)} has no target in this log")


def _diagnose_rooted_uri(uri: str, has_base: bool) -> str | None:
    """Return the reason why `uri`, which has a scheme or a leading slash, is invalid, or None."""
    if re.match(r"[A-Za-z]:[/\\]", uri):
        return "is a Windows path, not a URI (write it as file:///C:/...)"
    if not _SCHEME.match(uri):  # SARIF 3.4.3
        return "is an absolute path, not a URI (prefix it with file://, or make it relative)"
    if has_base:  # SARIF 3.4.4
        return "is absolute, so it cannot have a uriBaseId"
    if uri.lower().startswith("file:") and ".." in uri.split("/"):  # SARIF 3.10.2
        return "has a '..' segment (write the path in full)"
    return None


def check_regions(checked: CheckedRun) -> Iterator[Issue]:
    """Check that no region ends before it starts, and that context regions enclose theirs."""
    objects = checked.objects
    for region in objects["region"]:
        if cause := find_reversed_end(region):
            yield Issue(region, (cause[0],), cause[1])
    for physical in objects.select_with_key("physicalLocation", "contextRegion"):
        if reason := diagnose_context_region(physical):
            yield Issue(physical, ("contextRegion",), reason)


def check_indexes(checked: CheckedRun) -> Iterator[Issue]:
    """Check that indexes into the run's arrays are in range, and that parents form no cycle."""
    run, objects = checked.run, checked.objects
    for table, referrers in RUN_INDEXES.items():
        if table in run.get("externalPropertyFileReferences", ()):
            continue  # SARIF 3.15: the table is in an external file.
        items = run.get(table, [])
        for definition, key in referrers:
            for referrer in objects.select_with_key(definition, key):
                if referrer[key] >= len(items):
                    yield Issue(
                        referrer,
                        (key,),
                        _format_index_error(referrer[key], items, f"the run's {table}"),
                    )
        for index in find_cycles(get_parent_indexes(table, items)):
            yield Issue(items[index], ("parentIndex",), "the parentIndex chain is circular")
    for result in objects.select_with_key("result", "graphTraversals"):
        graphs = result.get("graphs", [])
        for traversal in result["graphTraversals"]:
            if (index := traversal.get("resultGraphIndex", -1)) >= len(graphs):
                cause = _format_index_error(index, graphs, "the result's graphs")
                yield Issue(traversal, ("resultGraphIndex",), cause)


def check_artifact_indexes(checked: CheckedRun) -> Iterator[Issue]:
    """Check that a location's `index` and `uri` identify the same artifact (SARIF 3.4.2).

    A mismatch is only a warning, because two URIs may refer to one file.
    """
    artifacts = checked.run.get("artifacts", [])
    files = FileResolver(checked.run)
    for location in checked.objects.select_with_key("artifactLocation", "index"):
        indexed_location = get_item(artifacts, location.get("index")).get("location", {})
        if "uri" not in location or indexed_location.get("uri") in (None, location["uri"]):
            continue
        if files.resolve(location) != files.resolve(indexed_location):
            cause = (
                f"expected the index of {quote(location['uri'])}, got that of"
                f" {quote(indexed_location['uri'])}"
            )
            yield Issue(location, ("index",), cause, is_warning=True)


def check_graphs(checked: CheckedRun) -> Iterator[Issue]:
    """Check that node ids are unique and edges refer to them (SARIF 3.40.2, 3.41.4, 3.41.5)."""
    for graph in checked.objects["graph"]:
        nodes, ids = list(graph.get("nodes", ())), set()
        for node in nodes:
            nodes += node.get("children", ())
            if "id" in node and node["id"] in ids:
                yield Issue(node, ("id",), f"duplicate node id {quote(node['id'])}")
            ids.add(node.get("id"))
        for edge in graph.get("edges", ()):
            for key in ("sourceNodeId", "targetNodeId"):
                if key in edge and edge[key] not in ids:
                    yield Issue(edge, (key,), f"the graph has no node {quote(edge[key])}")


def _format_index_error(index: int, items: list[Json], name: str) -> str:
    extent = f"the last index is {len(items) - 1}" if items else "the array is empty"
    return f"index {index} is out of range for {name} ({extent})"


def check_result_rules(checked: CheckedRun) -> Iterator[Issue]:
    """Check that the `ruleId`, `ruleIndex` and `rule` of each result are consistent."""
    # A cache, since few distinct pairs cover all results.
    valid_pairs: set[tuple[str | None, int | None]] = set()
    for result in checked.objects["result"]:
        pair = result.get("ruleId"), result.get("ruleIndex")
        if pair in valid_pairs and "rule" not in result:
            continue
        issues = list(_check_rule_properties(result, is_converted="conversion" in checked.run))
        is_checked_as_reference = "index" in result.get("rule", ())
        if not is_checked_as_reference and (
            cause := _diagnose_descriptor_index(checked, build_rule_reference(result), "rules")
        ):
            issues.append(Issue(result, ("ruleIndex",), cause))
        if not issues and "rule" not in result:
            valid_pairs.add(pair)
        yield from issues


def check_kinds(checked: CheckedRun) -> Iterator[Issue]:
    """Check that a result whose `kind` is not "fail" has the level "none" (SARIF 3.27.10)."""
    for result in checked.objects.select_with_key("result", "kind"):
        if result["kind"] != "fail" and result.get("level", "none") != "none":
            yield Issue(
                result,
                ("level",),
                f"expected 'none' when kind is {quote(result['kind'])}, got"
                f" {quote(result['level'])}",
            )


def check_references(checked: CheckedRun) -> Iterator[Issue]:
    """Check the indexes in references to descriptors and tool components."""
    descriptors = checked.descriptors
    for reference, kind in descriptors.iter_references(checked.objects):
        if cause := _diagnose_descriptor_index(checked, reference, kind):
            yield Issue(reference, ("index",), cause)
        component = reference.get("toolComponent", {})
        if component.get("index", -1) >= 0 and not descriptors.find_component(component, kind):
            yield from _report_missing_component(checked, component, kind)
    for component in checked.objects["toolComponent"]:
        associated = component.get("associatedComponent", {})
        if associated.get("index", -1) >= len(descriptors.extensions):
            yield from _report_missing_component(checked, associated, "rules")


def check_descriptors(checked: CheckedRun) -> Iterator[Issue]:
    """Check that each descriptor's name differs from its id (SARIF 3.49.7)."""
    for descriptor in checked.objects["reportingDescriptor"]:
        if "name" in descriptor and descriptor["name"] == descriptor.get("id"):
            cause = f"{quote(descriptor['name'])} equals the id (use a readable name, or omit it)"
            yield Issue(descriptor, ("name",), cause, is_warning=True)


def _check_rule_properties(result: Json, *, is_converted: bool) -> Iterator[Issue]:
    """Check that `result` identifies its rule consistently (SARIF 3.27.5, 3.27.6).

    If `is_converted`, the rule may be absent, because a converter may not have it.
    """
    rule = result.get("rule", {})
    if "ruleId" not in result and "id" not in rule and not is_converted:
        is_resolvable = bool(rule) or result.get("ruleIndex", -1) >= 0
        yield Issue(result, (), "the result has no ruleId or rule.id", is_warning=is_resolvable)
    for result_key, rule_key in (("ruleId", "id"), ("ruleIndex", "index")):
        if result_key in result and rule_key in rule and result[result_key] != rule[rule_key]:
            cause = (
                f"{quote(result[result_key])} differs from rule.{rule_key}, {quote(rule[rule_key])}"
            )
            yield Issue(result, (result_key,), cause)


def _diagnose_descriptor_index(checked: CheckedRun, reference: Json, kind: str) -> str | None:
    """Return the reason why the `index` of `reference` is invalid, or None."""
    index = reference.get("index", -1)
    component = checked.descriptors.find_component(reference.get("toolComponent", {}), kind)
    if index < 0 or not component or _has_external_components(checked):
        return None
    descriptors = component.get(kind, [])
    if index >= len(descriptors):
        return _format_index_error(
            index, descriptors, f"the {kind} of {quote(component.get('name', ''))}"
        )
    if not matches_id(reference, descriptors[index]):
        return f"{kind}[{index}] is {quote(descriptors[index]['id'])}, not {quote(reference['id'])}"
    return None


def _report_missing_component(checked: CheckedRun, reference: Json, kind: str) -> Iterator[Issue]:
    descriptors = checked.descriptors
    table = "taxonomies" if kind == "taxa" and descriptors.taxonomies else "extensions"
    if not _has_external_components(checked):
        cause = _format_index_error(
            reference["index"], getattr(descriptors, table), f"the run's {table}"
        )
        yield Issue(reference, ("index",), cause)


def _has_external_components(checked: CheckedRun) -> bool:
    """Return whether tool components are in external files (SARIF 3.15), which are not read."""
    external = checked.run.get("externalPropertyFileReferences", ())
    return any(key in external for key in ("driver", "extensions", "taxonomies"))


def check_messages(checked: CheckedRun) -> Iterator[Issue]:
    """Check the ids, placeholders and braces of the run's messages."""
    objects = checked.objects
    messages_without_text = []
    for message in objects["message"]:
        text = message.get("text")
        if text is None:
            messages_without_text.append(message)
        elif "{" in text or "}" in text or "markdown" in message:
            yield from _check_placeholders(message, message)
    if messages_without_text:
        yield from _check_message_ids(checked, messages_without_text)


def check_location_ids(checked: CheckedRun) -> Iterator[Issue]:
    """Check that location ids are unique and relationships refer to them (SARIF 3.28.2, 3.34.2)."""
    if not any(
        "id" in location or "relationships" in location for location in checked.objects["location"]
    ):
        return
    for result in checked.objects["result"]:
        locations, ids = checked.reader.collect_locations(result), set()
        for location in locations:
            if (location_id := location.get("id", -1)) in ids and location_id >= 0:
                cause = f"another location of this result has the id {location_id}"
                yield Issue(location, ("id",), cause)
            ids.add(location_id)
        for relationship in chain.from_iterable(
            location.get("relationships", ()) for location in locations
        ):
            if "target" in relationship and (target := relationship["target"]) not in ids:
                cause = f"the result has no location with id {target}"
                yield Issue(relationship, ("target",), cause)


def check_location_links(checked: CheckedRun) -> Iterator[Issue]:
    """Check that links in messages refer to existing location ids (SARIF 3.11.6).

    Covers the text and Markdown of results and notifications, including strings referenced by id.
    """
    if not any(
        "id" in message or "](" in message.get("text", "") or "](" in message.get("markdown", "")
        for message in checked.objects["message"]
    ):
        return
    for kind, descriptor_kind in ("result", "rules"), ("notification", "notifications"):
        for owner in checked.objects[kind]:
            reference = (
                build_rule_reference(owner) if kind == "result" else owner.get("descriptor", {})
            )
            rule = checked.descriptors.find_descriptor(reference, descriptor_kind)
            links = [
                (message, form, target)
                for message in collect_objects([owner], kind)["message"]
                for form in ("text", "markdown")
                for target in find_linked_location_ids(
                    resolve_message_strings(message, *rule).get(form, ""), form
                )
            ]
            locations = checked.reader.collect_locations(owner, kind) if links else ()
            ids = {location.get("id") for location in locations}
            for message, form, target in links:
                if target not in ids:
                    cause = (
                        f"the message links to location {target}, but the {kind} has none with that"
                        " id"
                    )
                    yield Issue(message, (form if form in message else "id",), cause)


def _check_message_ids(checked: CheckedRun, messages: list[Json]) -> Iterator[Issue]:
    """Check that the id of each of `messages` resolves to a string (SARIF 3.11.7).

    A message nested inside a result may use the strings of any rule.
    """
    objects, descriptors = checked.objects, checked.descriptors
    if "externalPropertyFileReferences" in checked.run:
        return
    owners = {id(owner.get("message")): (owner, "rules") for owner in objects["result"]}
    owners |= {
        id(owner.get("message")): (owner, "notifications") for owner in objects["notification"]
    }
    all_string_ids: Json = {}
    for provider in (*objects["reportingDescriptor"], *objects["toolComponent"]):
        all_string_ids |= dict.fromkeys(
            provider.get("messageStrings", provider.get("globalMessageStrings", ()))
        )
    for message in messages:
        if "markdown" in message and "id" in message:  # SARIF 3.11.9
            yield Issue(
                message, ("markdown",), "markdown requires a text property, for plain-text viewers"
            )
        if "id" not in message:
            continue
        if id(message) in owners:
            owner, descriptor_kind = owners[id(message)]
            reference = (
                build_rule_reference(owner)
                if descriptor_kind == "rules"
                else owner.get("descriptor", {})
            )
            strings = resolve_message_strings(
                message, *descriptors.find_descriptor(reference, descriptor_kind)
            )
        else:
            strings = message if message["id"] in all_string_ids else {}
        if not strings:
            cause = "is in neither the rule's messageStrings nor the tool's globalMessageStrings"
            yield Issue(message, ("id",), f"{quote(message['id'])} {cause}")
        yield from _check_placeholders(message, strings)


def _check_placeholders(message: Json, strings: Json) -> Iterator[Issue]:
    """Check that `message` has an argument for each placeholder (SARIF 3.11.5, 3.11.11)."""
    argument_count = len(message.get("arguments", ()))
    for key in ("text", "markdown"):
        template = strings.get(key, "")
        if "{" not in template and "}" not in template:
            continue
        max_index = max(map(int, filter(None, PLACEHOLDER.findall(template))), default=-1)
        if max_index >= argument_count:
            arguments = "1 argument" if argument_count == 1 else f"{argument_count} arguments"
            yield Issue(message, (), f"{key} uses {{{max_index}}}, but the message has {arguments}")
            return
        # Only a warning: most tools omit the escape, and every viewer displays the brace.
        if key in message and re.search("[{}]", PLACEHOLDER.sub("", template)):
            cause = "unescaped brace (double it: '{{' or '}}')"
            yield Issue(message, (key,), cause, is_warning=True)
            return


def check_invocations(checked: CheckedRun) -> Iterator[Issue]:
    """Check that no invocation ends before it starts."""
    for invocation in checked.objects["invocation"]:
        start, end = (parse_time(invocation.get(key)) for key in ("startTimeUtc", "endTimeUtc"))
        if start and end and end < start:
            cause = (
                f"{invocation['endTimeUtc']} is before startTimeUtc {invocation['startTimeUtc']}"
            )
            yield Issue(invocation, ("endTimeUtc",), cause)


SPECIFICATION_CHECKS = (
    check_uris,
    check_base_uris,
    check_links,
    check_regions,
    check_indexes,
    check_artifact_indexes,
    check_graphs,
    check_result_rules,
    check_kinds,
    check_references,
    check_descriptors,
    check_messages,
    check_location_ids,
    check_location_links,
    check_invocations,
)
