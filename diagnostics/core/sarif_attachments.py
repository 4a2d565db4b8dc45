"""The SARIF form of a result's stacks, code flows, graphs, fixes and properties."""

import itertools
import numbers
import os
from collections.abc import Callable, Iterable
from string.templatelib import Template
from typing import Any

from diagnostics.core.attachments import Fix, Graph, Stack, ThreadFlowLocation
from diagnostics.core.locations import EMPTY_LOCATION, FrozenLocation, find_frozen_location
from diagnostics.core.notifications import ExceptionGuard, Notify, create_bad_value_notification
from diagnostics.core.observable_collections import copy_to_list
from diagnostics.core.quiet import LazyString
from diagnostics.core.record import Record
from diagnostics.core.sarif_locations import LocationBuilder, deduplicate
from diagnostics.core.text import to_text, truncate_middle
from diagnostics.core.values import format_argument
from diagnostics.credentials import REDACTED, redact, redact_json
from diagnostics.rules.builtin import BAD_VALUE
from diagnostics.rules.rule import get_tag_names
from diagnostics.sarif import markdown, messages, regions
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import to_json_value

_MAX_STATE_LENGTH = 200


class AttachmentBuilder:
    def __init__(self, locations: LocationBuilder, notify: Notify) -> None:
        self._locations = locations
        self._notify = notify

    def build_attachments(self, record: Record) -> Json:
        """Return the members of a SARIF result for the attachments of `record`."""
        flow_locations = self._build_items(
            "step", self._build_flow_location, record.flow_steps, allows_duplicates=True
        )
        members = {
            "stacks": self._build_items("stack", self._build_stack, record.stacks),
            "codeFlows": flow_locations and [{"threadFlows": [{"locations": flow_locations}]}],
            "graphs": self._build_items("graph", self._build_graph, record.graphs),
            "fixes": self._build_items("fix", self._build_fix, record.fixes),
            "properties": next(
                iter(self._build_items("property", build_properties, [record])), None
            ),
        }
        return {key: member for key, member in members.items() if member}

    def _build_items(
        self,
        description: str,
        build: Callable[[Any], Json | None],
        items: Any,
        allows_duplicates: bool = False,
    ) -> list[Json]:
        """Call `build` on each of `items`. An invalid item is omitted, with a notification."""
        built = []
        for item in list(items or ()):
            with ExceptionGuard(self._notify, BAD_VALUE, f"Writing a {description}"):
                built.append(build(item))
        return [item for item in built if item] if allows_duplicates else deduplicate(built)

    def _build_location(self, value: object) -> Json:
        return self._locations.get_location(
            find_frozen_location(value, self._notify) or EMPTY_LOCATION
        )

    def _build_stack(self, stack: Stack) -> Json:
        # VS Code does not display a stack without a message.
        message = messages.build_label(redact(to_text(stack.message or "Stack")))
        locations = [self._build_location(frame) for frame in stack.frames]
        return {
            "message": message,
            "frames": [{"location": location} for location in locations if location],
        }

    def _build_flow_location(self, flow_location: ThreadFlowLocation) -> Json:
        location = find_frozen_location(flow_location.location, self._notify) or EMPTY_LOCATION
        state = format_state(flow_location)
        titled = location._replace(message=_format_flow_title(location, state))
        built: Json = {"location": self._locations.get_location(titled)}
        if state:
            built["state"] = {name: messages.build_label(value) for name, value in state.items()}
        if type(flow_location.index) is int and 0 <= flow_location.index < 2**31:
            built["executionOrder"] = flow_location.index
        if flow_location.stack is not None:
            built["stack"] = self._build_stack(flow_location.stack)
        return built

    def _build_graph(self, graph: Graph) -> Json:
        """Return the SARIF graph, without its text, which is in the result's Markdown."""
        name = redact(to_text(graph.name))
        description = messages.build_label(redact(to_text(graph.description or name)))
        return {"description": description, "properties": {"name": name}}

    def _build_fix(self, fix: Fix) -> Json | None:
        """Return the SARIF fix, or None, with a notification, if any of its edits is invalid."""
        description = redact(to_text(fix.description))
        edits = [
            (find_frozen_location(location, self._notify) or EMPTY_LOCATION, to_text(text))
            for location, text in fix.edits
        ]
        changes = list(itertools.starmap(self._locations.build_artifact_change, edits))
        by_file = _group_by_file(filter(None, changes))
        if any(itertools.starmap(_has_credential, edits)):
            reason = "its replacement text contains a credential"
        elif not all(changes):
            reason = "its file has no such region"
        elif any(_has_overlap(change["replacements"]) for change in by_file):
            reason = "its edits overlap"
        else:
            return {"description": messages.build_label(description), "artifactChanges": by_file}
        self._notify(
            create_bad_value_notification(f"The fix {description!r} was left out: {reason}.")
        )
        return None


def _has_credential(location: FrozenLocation, replacement: str) -> bool:
    """Return whether an edit inserts a credential, or did before a journal redacted it.

    Such a fix is not written, because an editor would insert the redacted text into the source.
    """
    was_redacted = location == EMPTY_LOCATION and replacement == REDACTED
    return was_redacted or redact(replacement) != replacement


def _group_by_file(changes: Iterable[Json]) -> list[Json]:
    """SARIF 3.55.3: a fix has at most one `artifactChange` for each file."""
    by_file: dict[str, Json] = {}
    for change in changes:
        group = by_file.setdefault(change["artifactLocation"]["uri"], change | {"replacements": []})
        group["replacements"] += change["replacements"]
    return list(by_file.values())


def _has_overlap(replacements: list[Json]) -> bool:
    spans = sorted(regions.get_line_span(edit["deletedRegion"]) for edit in replacements)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _format_flow_title(location: FrozenLocation, state: dict[str, str]) -> str | None:
    """Return a message with the step's function or node and `state`. VS Code shows only that."""
    title = location.message or location.function or location.logical_name
    values = " ".join(", ".join(f"{name}={value}" for name, value in state.items()).split())
    if len(values) > _MAX_STATE_LENGTH:
        values = values[: _MAX_STATE_LENGTH - 1] + "…"
    return f"{title} ({values})" if title and values else title or values or None


def format_state(flow_location: ThreadFlowLocation) -> Json:
    """Return `flow_location.state` with redacted text for its keys and values."""
    state = {
        to_text(name): format_value(value) for name, value in (flow_location.state or {}).items()
    }
    redacted: Json = redact_json(state)
    return redacted


def build_properties(record: Record) -> Json:
    """Return the redacted property bag of `record`, including its tags."""
    properties: Json = redact_json(to_json_value(dict(record.properties or {}), format_value))
    # SARIF 3.8.2 reserves the key for distinct strings.
    tags = [*(record.tags or ()), *(copy_to_list(properties.pop("tags", None)) or ())]
    return {**properties, "tags": get_tag_names(tags)} if tags else properties


def format_value(value: object) -> str:
    has_safe_str = isinstance(value, str | Template | LazyString | os.PathLike | numbers.Number)
    return to_text(value) if has_safe_str else format_argument(value)


def format_graphs(graphs: Iterable[object]) -> list[str]:
    """Return the Markdown blocks for `graphs`."""
    blocks = []
    for graph in graphs:
        if isinstance(graph, Graph):
            blocks.append(markdown.format_heading(2, f"Graph: {redact(to_text(graph.name))}"))
            if graph.description:
                blocks.append(markdown.format_block(redact(to_text(graph.description))))
            blocks.append(markdown.format_code_block(truncate_middle(redact(to_text(graph.graph)))))
    return blocks
