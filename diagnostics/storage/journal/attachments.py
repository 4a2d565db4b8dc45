"""Encoding and decoding of a journal entry's `attachments`: the rarely used record fields."""

from typing import Any

from diagnostics.core.attachments import Fix, Graph, Stack, StackFrame, ThreadFlowLocation
from diagnostics.core.locations import (
    EMPTY_LOCATION,
    FrozenLocation,
    Location,
    find_frozen_location,
)
from diagnostics.core.notifications import ignore_notification
from diagnostics.core.record import Record
from diagnostics.core.sarif_attachments import build_properties, format_state
from diagnostics.core.text import to_text, truncate_middle
from diagnostics.credentials import REDACTED, redact
from diagnostics.sarif.types import Json


def encode_attachments(record: Record) -> Json:
    """Return the attachments of `record` as JSON, omitting items of the wrong type.

    Tags are stored in the properties, as in SARIF.
    """
    fixes = _filter_by_type(Fix, record.fixes)
    fields = {
        "locations": [_encode_location(location) for location in (record.locations or ())[1:]],
        "stacks": [_encode_stack(stack) for stack in _filter_by_type(Stack, record.stacks)],
        "fixes": [
            [redact(to_text(fix.description)), *_encode_edit(*fix.edits[0])]
            for fix in fixes
            if len(fix.edits) == 1
        ],
        # A separate key, so that an older version does not recover only the first edit.
        "multiEditFixes": [
            [index, redact(to_text(fix.description)), [_encode_edit(*edit) for edit in fix.edits]]
            for index, fix in enumerate(fixes)
            if len(fix.edits) > 1
        ],
        "graphs": [
            [
                truncate_middle(redact(to_text(graph.graph))),
                redact(to_text(graph.name)),
                _encode_optional_text(graph.description),
            ]
            for graph in _filter_by_type(Graph, record.graphs)
        ],
        "steps": [
            _encode_flow_location(flow_location)
            for flow_location in _filter_by_type(ThreadFlowLocation, record.flow_steps)
        ],
        "properties": build_properties(record),
    }
    return {key: value for key, value in fields.items() if value}


def decode_attachments(record: Record, fields: Json) -> None:
    """Set the attachments of `record` from `fields`, which `encode_attachments` returned."""
    extra_locations = [_decode_location(location) for location in fields.get("locations", ())]
    record.locations = (
        [(record.origin or EMPTY_LOCATION).to_location(), *extra_locations]
        if extra_locations
        else None
    )
    record.stacks = [_decode_stack(stack) for stack in fields.get("stacks", ())]
    record.fixes = [
        Fix(description, _decode_location(edit_location), text)
        for description, edit_location, text in fields.get("fixes", ())
    ]
    for index, description, edits in fields.get("multiEditFixes", ()):
        fix = Fix.from_edits(
            description, [(_decode_location(edit_location), text) for edit_location, text in edits]
        )
        record.fixes.insert(int(index), fix)
    record.graphs = [Graph(*graph) for graph in fields.get("graphs", ())]
    record.flow_steps = [
        ThreadFlowLocation(_decode_location(location), state, index, stack and _decode_stack(stack))
        for location, state, index, stack in fields.get("steps", ())
    ]
    record.properties = fields.get("properties")


def decode_frozen_location(fields: list[Any] | None) -> FrozenLocation | None:
    """Return the location with these `fields`, or None if there are none.

    Floats are converted to `int`, because JSON Schema accepts 1.0 as an integer.
    """
    values: list[Any] = [
        int(field) if isinstance(field, float) else field for field in fields or ()
    ]
    return FrozenLocation(*values) if values else None


def _filter_by_type(cls: type, items: list[Any] | None) -> list[Any]:
    return [item for item in items or () if isinstance(item, cls)]


def _encode_optional_text(text: object) -> str | None:
    return None if text is None else redact(to_text(text))


def _encode_location(value: object) -> FrozenLocation | None:
    location = find_frozen_location(value, ignore_notification)
    return location and location.redact_credentials()


def _encode_edit(location: object, replacement: object) -> list[Any]:
    """Return `[location, replacement]` as JSON.

    An edit that inserts a credential loses its location too, so that no version of the reader
    recovers it as an applicable fix.
    """
    text = to_text(replacement)
    return [_encode_location(location), text] if redact(text) == text else [None, REDACTED]


def _encode_stack(stack: Stack) -> list[Any]:
    return [
        _encode_optional_text(stack.message),
        [_encode_location(frame) for frame in stack.frames],
    ]


def _encode_flow_location(flow_location: ThreadFlowLocation) -> list[Any]:
    index = flow_location.index if type(flow_location.index) is int else -1
    return [
        _encode_location(flow_location.location),
        format_state(flow_location),
        index,
        flow_location.stack and _encode_stack(flow_location.stack),
    ]


def _decode_location(fields: list[Any] | None) -> Location:
    return (decode_frozen_location(fields) or EMPTY_LOCATION).to_location()


def _decode_stack(stack: list[Any]) -> Stack:
    message, frames = stack
    return Stack([StackFrame(_decode_location(frame)) for frame in frames], message)
