"""Finds the properties of a result, a rule or a run that the page does not otherwise render.

The tables here list what the page renders. Everything else goes into the "Other properties"
section, so that an unknown property is never lost.
"""

import enum
import functools
import json
import re
from collections.abc import Container, Iterable, Sequence
from html import escape
from typing import Any

from diagnostics.credentials import is_secret_key, redact_json
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.safe_text import escape_controls, split_escaped_lines
from diagnostics.sarif.types import Json

SECURITY_SEVERITY_KEY = "security-severity"

_ANY_KEY = "*"
_MAX_VALUE_LENGTH = 20_000
_MAX_EXCEPTION_DEPTH = 50  # The tables must be finite, because their traversal is recursive.
_MAX_SCANNED_HTML_LENGTH = 4000  # Each text is searched for, so the time would be quadratic.
_MARKUP = re.compile(r"<[^>]*>|&#?\w+;")
_NON_WORD_CHARACTERS = re.compile(r"\W+")
_ASCII_NON_WORD_BYTES = bytes(code for code in range(128) if _NON_WORD_CHARACTERS.match(chr(code)))
# Syntax that is not rendered literally: line breaks, placeholders and internal link targets.
_UNRENDERED_SYNTAX = re.compile(r"\n|\{\d+\}|\]\((?:\d+|sarif:[^)]*)\)")


type OtherProperty = tuple[str, str]
"""The path to a value, such as `webRequest.method`, and the value as text."""


class _Rendered(enum.Enum):
    """Whether the page renders a property."""

    ALWAYS = enum.auto()
    SOMETIMES = enum.auto()
    """The page renders it only in some cases, so the rendered text has to be searched for it."""


# Globals are faster to read than enum attributes.
_ALWAYS, _SOMETIMES = _Rendered.ALWAYS, _Rendered.SOMETIMES

type _Table = dict[str, _Table] | _Rendered | tuple[str, ...]
"""Describes what is rendered of a value or of each array item. A tuple lists rendered values."""


def _mark_always_rendered(*keys: str) -> dict[str, _Table]:
    return dict.fromkeys(keys, _Rendered.ALWAYS)


def _mark_sometimes_rendered(*keys: str) -> dict[str, _Table]:
    return dict.fromkeys(keys, _Rendered.SOMETIMES)


_MESSAGE = _mark_sometimes_rendered("text", "markdown", "arguments") | _mark_always_rendered("id")
_ARTIFACT_LOCATION = _mark_always_rendered("uri", "uriBaseId", "index")
_REGION: dict[str, _Table] = {
    **_mark_always_rendered(
        "startLine", "startColumn", "endLine", "endColumn", "charOffset", "byteOffset"
    ),
    "snippet": _mark_sometimes_rendered("text"),
    "message": _MESSAGE,
}
_LOCATION: dict[str, _Table] = {
    **_mark_always_rendered("id"),
    "physicalLocation": {
        "artifactLocation": _ARTIFACT_LOCATION,
        "region": _REGION,
        "contextRegion": _REGION,
    },
    "logicalLocations": {
        **_mark_sometimes_rendered("name", "fullyQualifiedName"),
        **_mark_always_rendered("index"),
        "kind": ("function", "pass", "node"),
    },
    "message": _MESSAGE,
    "annotations": _REGION,
    "properties": _mark_always_rendered("nestingLevel"),
}
_REFERENCE: dict[str, _Table] = {
    **_mark_sometimes_rendered("id"),
    **_mark_always_rendered("index"),
    "toolComponent": _mark_always_rendered("index"),
}
_FRAME_OR_FLOW_LOCATION: dict[str, _Table] = {
    **_mark_always_rendered("index", "nestingLevel", "module"),
    "state": {_ANY_KEY: _mark_always_rendered("text")},
    "location": _LOCATION,
}
_REPLACEMENT: dict[str, _Table] = {
    "deletedRegion": _REGION,
    "insertedContent": _mark_sometimes_rendered("text"),
}
_RESULT: dict[str, _Table] = {
    **_mark_always_rendered(
        "ruleId", "ruleIndex", "level", "kind", "baselineState", "occurrenceCount"
    ),
    **_mark_always_rendered("properties"),
    "rule": _REFERENCE,
    "message": _MESSAGE | _mark_always_rendered("text", "markdown"),
    "analysisTarget": _ARTIFACT_LOCATION | _mark_sometimes_rendered("uri"),
    "locations": _LOCATION,
    "relatedLocations": _LOCATION,
    "stacks": {"message": _MESSAGE, "frames": _FRAME_OR_FLOW_LOCATION},
    "codeFlows": {
        "message": _MESSAGE,
        "threadFlows": {"message": _MESSAGE, "locations": _FRAME_OR_FLOW_LOCATION},
    },
    "fixes": {
        "description": _MESSAGE,
        "artifactChanges": {"artifactLocation": _ARTIFACT_LOCATION, "replacements": _REPLACEMENT},
    },
    "suppressions": _mark_always_rendered("kind", "status", "justification"),
    "taxa": _REFERENCE
    | {"toolComponent": _mark_always_rendered("index") | _mark_sometimes_rendered("name")},
}
_RULE: dict[str, _Table] = {
    **_mark_always_rendered("id", "name", "helpUri"),
    **dict.fromkeys(
        ("shortDescription", "fullDescription", "help"),
        _mark_sometimes_rendered("text", "markdown"),
    ),
    "properties": _mark_sometimes_rendered("tags", SECURITY_SEVERITY_KEY),
}
_EXCEPTION: dict[str, _Table] = {
    **_mark_always_rendered("kind", "message"),
    "stack": {"frames": {"location": _LOCATION}},
}
for _ in range(_MAX_EXCEPTION_DEPTH):
    _EXCEPTION = {**_EXCEPTION, "innerExceptions": _EXCEPTION}
_NOTIFICATION: dict[str, _Table] = {
    **_mark_always_rendered("level"),
    "message": _MESSAGE,
    "locations": _LOCATION,
    "descriptor": _REFERENCE,
    "associatedRule": _REFERENCE,
    "exception": _EXCEPTION,
}
_INVOCATION = _mark_always_rendered("exitCode", "exitCodeDescription") | dict.fromkeys(
    ("toolExecutionNotifications", "toolConfigurationNotifications"), _NOTIFICATION
)
_RUN: dict[str, _Table] = {
    **_mark_always_rendered("results", "columnKind"),
    "tool": {
        "driver": _mark_always_rendered("name", "version")
        | _mark_sometimes_rendered("semanticVersion")
    },
    "invocations": _INVOCATION,
}
# The overview displays these keys of the first invocation only.
_OVERVIEW_KEYS = {"executionSuccessful", "machine", "processId"}


class RenderedText:
    """The HTML and the plain text that the page displays for one result, rule or run."""

    def __init__(self, html: Sequence[str], plain_texts: Iterable[str]) -> None:
        self._html = html
        self._plain_texts = plain_texts
        self._position = 0

    def contains_text(self, text: str) -> bool:
        """Return whether each line of `text` is displayed, ignoring punctuation and whitespace."""
        # Most text is the entire content of an element, which needs no normalization to find.
        html = self._html[0] if self._html else ""
        if len(html) < _MAX_SCANNED_HTML_LENGTH and f">{escape(text.strip())}<" in html:
            return True
        segments = map(_strip_non_word_characters, _UNRENDERED_SYNTAX.split(text))
        return all(map(self._contains_normalized, filter(None, segments)))

    def _contains_normalized(self, segment: str) -> bool:
        # A code flow is rendered in the log's order, so resuming at the previous match is fast.
        position = self._normalized_text.find(segment, self._position)
        if position < 0:
            position = self._normalized_text.find(segment)
        self._position = max(position, 0)
        return position >= 0

    @functools.cached_property
    def _normalized_text(self) -> str:
        """The word characters of all the displayed text."""
        plain_text = _strip_non_word_characters("".join(self._plain_texts))
        return "".join([*map(_normalize_html, self._html), plain_text])


@functools.lru_cache(256)  # Results at the same source line have the same HTML.
def _normalize_html(html: str) -> str:
    return _strip_non_word_characters(_MARKUP.sub("", html))


def _strip_non_word_characters(text: str) -> str:
    if text.isascii():  # `bytes.translate` is several times as fast as the pattern.
        return text.encode().translate(None, _ASCII_NON_WORD_BYTES).decode()
    return _NON_WORD_CHARACTERS.sub("", text)


def list_result_properties(result: Result, rendered_text: RenderedText) -> list[OtherProperty]:
    return _collect_members("", result.raw, _RESULT, rendered_text, [])


def list_rule_properties(rule: Json, rendered_text: RenderedText) -> list[OtherProperty]:
    return _collect_members("rule.", rule, _RULE, rendered_text, [])


def list_run_properties(
    run: Run, rendered_text: RenderedText, displayed_rule_ids: Container[int]
) -> list[OtherProperty]:
    """List the unrendered properties of `run`.

    `displayed_rule_ids` has the `id()` of each rule descriptor that is displayed with its results.
    """
    sarif_run = dict(run.reader.run)
    if run.invocation:
        invocation = {
            key: value for key, value in run.invocation.items() if key not in _OVERVIEW_KEYS
        }
        sarif_run["invocations"] = [invocation, *sarif_run["invocations"][1:]]
    table = _RUN | (
        {"properties": _mark_always_rendered("diagnostics")} if run.reader.timeline else {}
    )
    return _collect_members("", sarif_run, table, rendered_text, [], displayed_rule_ids)


def _collect_members(
    prefix: str,
    owner: Json,
    table: dict[str, _Table],
    rendered_text: RenderedText,
    properties: list[OtherProperty],
    skipped_ids: Container[int] = (),
) -> list[OtherProperty]:
    """Append the members of `owner` that are not rendered to `properties`, and return that list.

    `prefix` is the path of `owner` with a final dot. Array items whose `id()` is in `skipped_ids`
    are omitted. The recursion is only as deep as `table`.
    """
    for key, value in owner.items():
        entry = table[key] if key in table else table.get(_ANY_KEY, ())
        if entry is _ALWAYS:
            continue
        if type(entry) is not dict:
            if not _is_rendered(value, entry, rendered_text):
                _collect_leaves(prefix + key, value, properties, skipped_ids)
        elif type(value) is dict:
            _collect_members(
                f"{prefix}{key}.", value, entry, rendered_text, properties, skipped_ids
            )
        elif type(value) is list:
            for index, item in enumerate(value):
                path = f"{prefix}{key}[{index}]"
                if type(item) is dict:
                    _collect_members(
                        f"{path}.", item, entry, rendered_text, properties, skipped_ids
                    )
                else:
                    _collect_leaves(path, item, properties, skipped_ids)
        else:
            _collect_leaves(prefix + key, value, properties, skipped_ids)
    return properties


def _collect_leaves(
    path: str, value: Any, properties: list[OtherProperty], skipped_ids: Container[int]
) -> None:
    """Append each scalar and each array of scalars in `value` to `properties`, in the log's order.

    This does not recurse, because a property bag may be nested to any depth.
    """
    stack = [(path, value)]
    while stack:
        path, value = stack.pop()
        if type(value) is dict:
            for key in reversed(value):
                stack.append((f"{path}.{key}", value[key]))
        elif type(value) is list and _has_containers(value):
            stack += [
                (f"{path}[{index}]", value[index])
                for index in reversed(range(len(value)))
                if id(value[index]) not in skipped_ids
            ]
        elif value != []:
            properties.append((escape_controls(path), _format_value(_redact_property(path, value))))


def _has_containers(items: list[Any]) -> bool:
    return any(isinstance(item, (dict, list)) for item in items)


def _redact_property(path: str, value: Any) -> Any:
    """Redact `value`. `path` ends with its key, followed by `.text` for a SARIF message."""
    return redact_json(value, _is_secret_path(path))


@functools.lru_cache(1024)  # Most results of a run have the same paths.
def _is_secret_path(path: str) -> bool:
    return is_secret_key(path.removesuffix(".text").rpartition(".")[2])


def _is_rendered(value: Any, table: _Table, rendered_text: RenderedText) -> bool:
    if table is not _SOMETIMES:
        return type(table) is tuple and value in table
    if type(value) is list:
        return not _has_containers(value) and all(map(rendered_text.contains_text, map(str, value)))
    return type(value) is not dict and rendered_text.contains_text(str(value))


def _format_value(value: Any) -> str:
    """Return `value` as text, as JSON unless it is a string, truncated to `_MAX_VALUE_LENGTH`."""
    if type(value) is str and 0 < len(value) <= _MAX_VALUE_LENGTH and value.isprintable():
        return value
    text = value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    formatted = "\n".join(split_escaped_lines(text[:_MAX_VALUE_LENGTH]))
    omitted_count = len(text) - _MAX_VALUE_LENGTH
    return (
        f"{formatted}… ({omitted_count:,} more characters in the log)"
        if omitted_count > 0
        else formatted
    )
