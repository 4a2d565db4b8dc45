"""Reading any tool's log: each result's rule, level, message and location, and run failures.

A `RunReader` accepts any run from `read_log` without raising.
"""

import functools
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from diagnostics.sarif.descriptors import Descriptors, build_rule_reference, matches_id
from diagnostics.sarif.errors import Problem, UnreadableError, create_problem, quote
from diagnostics.sarif.io import (
    MAX_SIZE,
    NOT_FINITE_MESSAGE,
    Source,
    decode_text,
    parse_json,
    prefix_errors,
    read_source,
)
from diagnostics.sarif.messages import (
    fill_placeholders,
    resolve_message_strings,
    strip_links,
    unescape_brackets,
)
from diagnostics.sarif.schema import collect_objects
from diagnostics.sarif.timeline import find_timeline_problems, get_valid_timeline
from diagnostics.sarif.tolerance import Repair, get_quirks, repair_types
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import LOG_DIRECTORY_BASE, File, FileResolver, get_item

SEVERITY = {"none": 0, "note": 1, "warning": 2, "error": 3}

NO_RUNS_MESSAGE = "the log has no runs, so its tool did not start"


class Document(NamedTuple):
    """A parsed log before any repair, with details of its file."""

    log: Json
    encoding: str
    trailer: str
    """Any text after the JSON, such as clang's count of errors."""
    non_finite: list[str]
    """Each `NaN` or infinity literal, which Python writes but JSON forbids. `log` has strings."""


def read_log(source: Source, max_size: int = MAX_SIZE, repairs: list[Repair] | None = None) -> Json:
    """Read a log from a path or a binary stream, gzipped or not, and append repairs to `repairs`.

    In the returned log, each property of the schema is absent or has the schema's type, at any
    depth, and each `level` and result `kind` is valid. Nulls are removed, but `log.get("runs")` may
    be None. Nothing else is guaranteed: a required property may be missing, an index out of range,
    a line 0 or a URI malformed, and a property bag may contain anything.

    Raises `UnreadableError`, whose message names the file and the cause, or `OSError`.
    """
    log, _, trailer, non_finite = read_document(source, max_size)
    repairs = [] if repairs is None else repairs
    if non_finite:
        first_problem = Problem(
            "", f"{quote(non_finite[0])} {NOT_FINITE_MESSAGE}; read as a string"
        )
        repairs.append(
            Repair(first_problem, "non-finite numbers converted to strings", len(non_finite))
        )
    with prefix_errors(source):
        repairs += repair_types(log)
    if trailer:
        ignored = Problem("", f"the text after the JSON is ignored: {quote(trailer)}")
        repairs.append(Repair(ignored, "trailing texts after the JSON removed", 1))
    return log


def read_document(source: Source, max_size: int = MAX_SIZE) -> Document:
    """Parse `source` as JSON, and check only that it identifies itself as SARIF 2.1.0."""
    with prefix_errors(source):
        data = read_source(source, max_size)
        encoding, text = json.detect_encoding(data), decode_text(data)
        del data  # Free it now: the parsed log takes several times as much memory.
        non_finite: list[str] = []
        value, trailer = parse_json(text, allow_trailer=True, non_finite=non_finite)
        return Document(require_sarif_log(value), encoding, trailer, non_finite)


def require_sarif_log(value: Any) -> Json:
    """Return `value`, or raise `UnreadableError` if it does not identify itself as SARIF 2.1.0."""
    if not isinstance(value, dict) or not ("runs" in value or value.get("version") == "2.1.0"):
        raise UnreadableError('not a SARIF log: expected a JSON object with "runs"')
    version = value.get("version")
    if isinstance(version, str) and not version.startswith("2.1"):
        raise UnreadableError(
            f"unsupported SARIF version: expected 2.1.0, got {quote(version)}"
            " (configure the tool to write 2.1.0, or convert the file with the SARIF multitool)"
        )
    return value


class ResolvedResult(NamedTuple):
    """A result with its references resolved. The first five fields are its JSON form."""

    rule: str | None
    level: str
    message: str
    path: str | None
    line: int | None
    inactive: bool
    result: Json


class _ResolvedRule(NamedTuple):
    id: str | None
    descriptor: Json
    component: Json
    stale: Json
    """The descriptor at the reference's index if it conflicts with the id, and otherwise `{}`."""


class RunReader:
    """Reads the results of `run`. Snapshot paths are resolved against `log_directory`."""

    def __init__(self, run: Json, log_directory: str | os.PathLike[str] | None = None) -> None:
        self.run = run
        self.results: list[Json] = run.get("results", [])
        self.descriptors = Descriptors(run)
        self.tool_name: str = self.descriptors.driver.get("name", "unknown tool")
        self.quirks = get_quirks(self.tool_name)
        self.tab_stop = self.quirks.tab_stop
        self.files = FileResolver(run, log_directory)
        self._invocations: list[Json] = run.get("invocations", [])
        self._rules: dict[tuple[str | None, int | None], _ResolvedRule] = {}
        # Cached for the last result, whose messages are read consecutively.
        self._link_targets: tuple[Json, set[int]] = {}, set()
        self._overrides = [
            self._read_level_overrides(invocation.get("ruleConfigurationOverrides", []), "rules")
            for invocation in self._invocations
        ]

    @functools.cached_property
    def timeline(self) -> Json | None:
        """The run's passes and counters; None if another tool wrote it or they are invalid."""
        return get_valid_timeline(self.run)

    @functools.cached_property
    def timeline_damage(self) -> Problem | None:
        """The first problem of an invalid timeline, with a pointer relative to the run."""
        return None if self.timeline else next(find_timeline_problems(self.run), None)

    @property
    def was_stopped(self) -> bool:
        """Whether a parent or launcher terminated the process: neither failure nor success."""
        return (self.timeline or {}).get("stopped") is True

    @classmethod
    def from_trusted_run(
        cls, run: Json, log_directory: str | os.PathLike[str] | None = None
    ) -> Self:
        """Return a reader for a `run` that this process built, without validating its timeline."""
        reader = cls(run, log_directory)
        reader.timeline = run.get("properties", {}).get("diagnostics")
        return reader

    def resolve_result(self, result: Json) -> ResolvedResult:
        path, line = self.get_path_and_line(result)
        rule, level, text = (
            self._resolve_rule(result).id,
            self.get_level(result),
            self.get_text(result),
        )
        return ResolvedResult(rule, level, text, path, line, is_inactive(result), result)

    def get_rule(self, result: Json) -> Json:
        """Return the descriptor of the rule of `result`, or `{}` if the log has none."""
        return self._resolve_rule(result).descriptor

    def get_rule_id(self, result: Json) -> str | None:
        """Return the rule id of `result`, or None if it is absent or a level (gcc's "error")."""
        rule_id = self._resolve_rule(result).id
        return None if rule_id in self.quirks.levels_as_ids else rule_id

    def get_taxa(self, result: Json) -> list[str]:
        """Return the names of the taxa of `result` and of its rule, such as "CWE-78"."""
        targets = (
            relationship.get("target", {})
            for relationship in self.get_rule(result).get("relationships", ())
        )
        references = [*result.get("taxa", ())]
        references += (
            target for target in targets if self.descriptors.infer_target_kind(target) == "taxa"
        )
        names = []
        for reference in references:
            taxon = self._resolve_reference(reference, "taxa")
            taxonomy = (reference.get("toolComponent", {}) | taxon.component).get("name")
            if taxon.id:
                names.append(
                    f"{taxonomy}-{taxon.id}" if taxonomy and taxon.id.isdigit() else taxon.id
                )
        return list(dict.fromkeys(names))

    def get_level(self, result: Json) -> str:
        """Return the effective level of `result` (SARIF 3.27.10), which is a key of `SEVERITY`."""
        if result.get("kind", "fail") != "fail":
            return "none"
        level: str | None = result.get("level") or self.quirks.levels_as_ids.get(
            result.get("ruleId", "")
        )
        if level:
            return level
        rule = self._resolve_rule(result)
        # SARIF 3.48.6: invocationIndex defaults to 0 if there is a single invocation.
        default_index = 0 if len(self._overrides) == 1 else None
        overrides = get_item(
            self._overrides, result.get("provenance", {}).get("invocationIndex", default_index)
        )
        return _get_inherited_level(rule, overrides)

    def get_text(self, result: Json) -> str:
        """Return the message of `result` as plain text."""
        return self.format_message(result.get("message", {}), result)

    def get_markdown(self, result: Json) -> str | None:
        """Return the message of `result` as Markdown, or None if it has no Markdown form."""
        message, rule = result.get("message", {}), self._resolve_rule(result)
        template = resolve_message_strings(message, rule.descriptor, rule.component).get("markdown")
        return (
            None if template is None else fill_placeholders(template, message.get("arguments", []))
        )

    def format_message(self, message: Json, result: Json | None = None) -> str:
        """Return `message`, of `result` or of its location, stack or fix, as plain text."""
        result = result or {}
        return self._format_text(
            message, None if "text" in message else self._resolve_rule(result), result
        )

    def resolve_flow_locations(self, thread_flow: Json) -> list[Json]:
        """Return the locations of `thread_flow`, with indexes resolved (SARIF 3.38.2)."""
        shared = self.run.get("threadFlowLocations", [])
        flow_locations = thread_flow.get("locations", ())
        return [
            get_item(shared, flow_location.get("index")) | flow_location
            for flow_location in flow_locations
        ]

    def collect_locations(self, owner: Json, definition: str = "result") -> list[Json]:
        """Return each location in `owner`, a result or notification, as possible link targets."""
        objects = collect_objects([owner], definition)
        flow_locations = (
            flow_location
            for flow in objects["threadFlow"]
            for flow_location in self.resolve_flow_locations(flow)
        )
        nested = [
            *objects["location"],
            *(
                flow_location["location"]
                for flow_location in flow_locations
                if "location" in flow_location
            ),
        ]
        return list(
            {id(location): location for location in (*owner.get("locations", ()), *nested)}.values()
        )

    def get_path_and_line(self, result: Json) -> tuple[str | None, int | None]:
        """Return the path and line of the first physical location of `result`."""
        physical = get_physical_location(result)
        file = self.resolve_file(physical)
        line = physical.get("region", {}).get("startLine", 0)
        return (file.path if file else None), (line if line > 0 else None)

    def resolve_file(self, physical: Json) -> File | None:
        """Return the file of the `physicalLocation` `physical`, or None if it has none."""
        return self.files.resolve(physical.get("artifactLocation", {}))

    def iter_notifications(self) -> Iterator[tuple[str, str]]:
        """Yield the level and text of each tool notification."""
        return ((level, text) for level, text, _ in self.iter_raw_notifications())

    def iter_raw_notifications(self) -> Iterator[tuple[str, str, Json]]:
        """Yield the level, the text and the SARIF object of each tool notification."""
        for invocation in self._invocations:
            overrides = invocation.get("notificationConfigurationOverrides", [])
            levels = self._read_level_overrides(overrides, "notifications")
            for key in ("toolConfigurationNotifications", "toolExecutionNotifications"):
                for notification in invocation.get(key, ()):
                    rule = self._resolve_reference(
                        notification.get("descriptor", {}), "notifications"
                    )
                    level = notification.get("level") or _get_inherited_level(rule, levels)
                    message = notification.get("message", {})
                    yield (
                        level,
                        self._format_text(message, rule, notification, "notification"),
                        notification,
                    )

    def get_failures(self) -> list[str]:
        """Return the reasons why the run's results may be incomplete; `[]` if it succeeded."""
        reasons = [
            text or "an error" for level, text in self.iter_notifications() if level == "error"
        ]
        if not reasons and any(
            invocation.get("executionSuccessful") is False for invocation in self._invocations
        ):
            reasons.append("the tool reported that its execution failed")
        claims_success = any(
            invocation.get("executionSuccessful") for invocation in self._invocations
        )
        if not reasons and "results" not in self.run and not claims_success:  # SARIF 3.14.23
            reasons.append("the run has no results array")
        return reasons

    def iter_warnings(self) -> Iterator[Problem]:
        """Yield each ambiguity that the reader resolved, with a pointer relative to the run."""
        if stale_indexes := [
            index for index, result in enumerate(self.results) if self._resolve_rule(result).stale
        ]:
            rule_id = quote(self.get_rule_id(self.results[stale_indexes[0]]))
            suffix = f" (and {len(stale_indexes) - 1:,} more)" if stale_indexes[1:] else ""
            cause = f"ruleId {rule_id} does not match ruleIndex; ruleId is used{suffix}"
            yield create_problem(("results", stale_indexes[0]), cause)
        if "results" not in self.run and not self.get_failures():
            yield Problem(
                "",
                "the run has no results array; read as empty, because executionSuccessful is true",
            )

    def _format_text(
        self, message: Json, rule: _ResolvedRule | None, owner: Json, kind: str = "result"
    ) -> str:
        """Return `message` as plain text, using the strings of `rule` and locations of `owner`."""
        strings = (
            resolve_message_strings(message, rule.descriptor, rule.component) if rule else message
        )
        template, arguments = (
            strings.get("text", strings.get("markdown")),
            message.get("arguments", []),
        )
        if template is None:  # The id does not resolve, so fall back to the id itself.
            return " ".join([message.get("id", ""), *arguments]).strip()
        # Strip links before substituting arguments, whose brackets are literal text.
        if "](" in template:
            if self._link_targets[0] is not owner:
                ids = {location.get("id", -1) for location in self.collect_locations(owner, kind)}
                self._link_targets = owner, ids
            template = strip_links(template, self._link_targets[1])
        if "\\[" in template and not self.timeline:  # This library never escapes brackets.
            template = unescape_brackets(template, always=self.quirks.escapes_all_brackets)
        return fill_placeholders(template, arguments)

    def _resolve_rule(self, result: Json) -> _ResolvedRule:
        if "rule" in result:
            return self._resolve_reference(build_rule_reference(result), "rules")
        key = result.get("ruleId"), result.get("ruleIndex")
        if key not in self._rules:
            self._rules[key] = self._resolve_reference(build_rule_reference(result), "rules")
        return self._rules[key]

    def _resolve_reference(self, reference: Json, kind: str) -> _ResolvedRule:
        descriptor, component = self.descriptors.find_descriptor(reference, kind)
        indexed = get_item(component.get(kind, []), reference.get("index"))
        stale = {} if matches_id(reference, indexed) else indexed
        return _ResolvedRule(
            reference.get("id", descriptor.get("id")), descriptor, component, stale
        )

    def _read_level_overrides(self, overrides: list[Json], kind: str) -> Json:
        return {
            _get_override_key(self._resolve_reference(override.get("descriptor", {}), kind)): level
            for override in overrides
            if (level := override.get("configuration", {}).get("level"))
        }


def read_runs(log: Json, log_directory: str | os.PathLike[str] | None = None) -> list[RunReader]:
    """Return a reader for each run of `log`. A null or missing `runs` counts as one failed run."""
    return [RunReader(run, log_directory) for run in get_runs(log)]


def get_runs(log: Json) -> list[Json]:
    """Return the runs of `log`, or one synthetic failed run if `runs` is null (SARIF 3.13.4)."""
    runs: list[Json] | None = log.get("runs")
    if runs is not None:
        return runs
    invocation = {
        "executionSuccessful": False,
        "toolExecutionNotifications": [{"level": "error", "message": {"text": NO_RUNS_MESSAGE}}],
    }
    return [{"tool": {"driver": {"name": "unknown tool"}}, "invocations": [invocation]}]


def is_inactive(result: Json) -> bool:
    """Return whether `result` is only in the baseline, or all its suppressions are accepted."""
    if result.get("baselineState") == "absent":
        return True
    suppressions = result.get("suppressions")
    if not suppressions:
        return False
    return not any(
        suppression.get("status") in ("underReview", "rejected") for suppression in suppressions
    )


def get_physical_location(result: Json) -> Json:
    """Return the first `physicalLocation` of `result`, or `{}` if it has none."""
    for location in result.get("locations", ()):
        if "physicalLocation" in location:
            physical: Json = location["physicalLocation"]
            return physical
    return {}


def is_in_ir(physical: Json) -> bool:
    """Return whether the `physicalLocation` `physical` is in an IR snapshot."""
    return bool(physical.get("artifactLocation", {}).get("uriBaseId") == LOG_DIRECTORY_BASE)


def get_source_location(result: Json) -> Json:
    """Return the first `physicalLocation` of `result` or, if it is in the IR, its pass's caller."""
    if not is_in_ir(physical := get_physical_location(result)):
        return physical
    related = (
        location.get("physicalLocation", {}) for location in result.get("relatedLocations", ())
    )
    return next((location for location in related if location and not is_in_ir(location)), {})


def _get_override_key(rule: _ResolvedRule) -> str:
    return f"{id(rule.component)}/{rule.descriptor.get('id', rule.id)}"


def _get_inherited_level(rule: _ResolvedRule, overrides: Json) -> str:
    """Return the level of `rule` in `overrides`, or else its default level."""
    default = rule.descriptor.get("defaultConfiguration", {}).get("level", "warning")
    if not rule.descriptor and rule.stale.get("defaultConfiguration", {}).get("level") == "error":
        default = "error"  # The id matches no rule, so the index may be the correct one.
    return str(overrides.get(_get_override_key(rule), default) if overrides else default)
