"""`Result`: the displayable data of one SARIF result, computed on access."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from diagnostics.render.formatting import format_relative_path, get_level_label
from diagnostics.render.model.locations import ResolvedLocation, get_full_name, get_nesting_level
from diagnostics.render.model.runs import Run
from diagnostics.render.model.timeline import TimelineInstant
from diagnostics.sarif import markdown
from diagnostics.sarif.messages import fill_placeholders
from diagnostics.sarif.reader import get_physical_location, is_in_ir, is_inactive
from diagnostics.sarif.types import Json

# Ids of built-in rules. `rules` is in the same layer, so it cannot be imported.
PROCESS_DIED = "DIAG005"
NOT_CHECKED = "DIAG007"
PASS = "DIAG001"
PASS_FAILURES = ("DIAG002", "DIAG003", "DIAG006")
ALREADY_PRINTED_RULE_IDS = (
    "DIAG101",
    "DIAG102",
)  # Log records and warnings, which the program already printed.

_WORDS = re.compile(r"[^\W_]+")
_WEB_TARGET = re.compile(r"(?<=\]\()https?://[^\s)]+", re.IGNORECASE)
_KIND_LABELS = {
    "pass": "pass",
    "review": "review",
    "open": "open",
    "notApplicable": "not applicable",
}
_FACT_KEYS = frozenset(("properties", "suppressions", "baselineState"))
_SUPPRESSION_KINDS = {"inSource": "in the source", "external": "outside the source"}
_UNACCEPTED_STATUSES = {"rejected": "rejected", "underReview": "under review"}


class ExecutionStep(NamedTuple):
    """A stack frame, or a code flow location with the variable values in `state`."""

    location: ResolvedLocation
    state: tuple[tuple[str, str], ...] = ()
    module: str = ""


class ExecutionPath(NamedTuple):
    """A stack or a code flow."""

    title: str
    steps: tuple[ExecutionStep, ...]


class Suggestion(NamedTuple):
    """A proposed fix. Each edit is a location and its replacement text."""

    description: str
    edits: tuple[tuple[ResolvedLocation, str], ...]


class Result:
    """A result of a run."""

    __slots__ = ("_text", "instant", "is_inactive", "level", "raw", "rule_id", "run")

    def __init__(self, run: Run, raw: Json, instant: TimelineInstant | None = None) -> None:
        self.run = run
        self.raw = raw
        self.instant = instant
        self.level = run.reader.get_level(raw)
        self.rule_id = run.reader.get_rule_id(raw) or ""
        self.is_inactive = is_inactive(raw)
        self._text: str | None = None

    @property
    def rule(self) -> Json:
        return self.run.reader.get_rule(self.raw)

    @property
    def rule_name(self) -> str:
        name: str = self.rule.get("name", "")
        return "" if name == self.rule_id else name

    @property
    def label(self) -> str:
        """The result's level or, if it is not a failure, its kind."""
        return _KIND_LABELS.get(self.raw.get("kind", ""), get_level_label(self.level))

    @property
    def is_absent(self) -> bool:
        """Whether the result is only in the baseline."""
        return self.raw.get("baselineState") == "absent"

    @property
    def is_crash(self) -> bool:
        return self.rule_id == PROCESS_DIED and self.run.reader.timeline is not None

    @property
    def is_not_checked(self) -> bool:
        """Whether the result reports that a requested check could not be run."""
        is_native_run = self.run.reader.timeline is not None
        return is_native_run and (self.rule_id == NOT_CHECKED or self.rule_name == "not-checked")

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = self.run.reader.get_text(self.raw).strip()
        return self._text

    @property
    def headline(self) -> str:
        return self.text.partition("\n")[0].rstrip()

    @property
    def remaining_text(self) -> str:
        """The message's plain text after the headline."""
        return self.text.partition("\n")[2].strip("\r\n")

    @property
    def details(self) -> str:
        """The message as Markdown, without what the headline, facts and locations repeat."""
        full_markdown, remaining_text = self.run.reader.get_markdown(self.raw), self.remaining_text
        if full_markdown is None:
            return markdown.format_block(remaining_text) if remaining_text else ""
        paragraphs = full_markdown.rstrip().split("\n\n")
        if paragraphs[0] == markdown.format_block(self.headline) or self._repeats_headline(
            paragraphs[0]
        ):
            del paragraphs[0]
        fact_paragraphs = [markdown.REPRODUCER_HINT_MARKDOWN]
        if "properties" in self.raw:
            fact_paragraphs.append(markdown.format_reproducer(self._reproducer_directory))
            fact_paragraphs += map(markdown.format_help, self._help_texts)
        paragraphs = [paragraph for paragraph in paragraphs if paragraph not in fact_paragraphs]
        may_repeat_locations = paragraphs and markdown.may_list_locations(paragraphs[-1])
        location_paragraphs = set(self._iter_location_paragraphs()) if may_repeat_locations else ()
        while paragraphs and paragraphs[-1] in location_paragraphs:
            paragraphs.pop()
        if remaining_text and (
            missing := _find_lines_missing_from_markdown(full_markdown, remaining_text)
        ):
            paragraphs.insert(0, markdown.format_block(missing))
        return "\n\n".join(paragraphs)

    @property
    def occurrences(self) -> int:
        return max(int(self.raw.get("occurrenceCount", 1)), 1)

    @property
    def pass_names(self) -> tuple[str, ...]:
        """The pass names, outermost first. The timeline disambiguates names with a slash."""
        pass_ = self.instant.parent if self.instant else None
        logical = self._get_logical_location("pass")
        if not logical:
            return pass_.names if pass_ else ()
        path, name = get_full_name(logical), logical.get("name", "")
        if pass_ and path in ("", "/".join(pass_.names)):
            return pass_.names
        if name and f"/{path}".endswith(f"/{name}"):
            return (*filter(None, path.removesuffix(name).split("/")), name)
        return tuple(filter(None, path.split("/")))

    @property
    def node(self) -> str:
        logical_location = self._get_logical_location("node")
        return get_full_name(logical_location) if logical_location else ""

    @property
    def run_label(self) -> str:
        """The label of the result's run, or its rank if the run was merged from several."""
        timeline = self.run.timeline
        rank = timeline.get_lane(self.instant.lane).rank if self.instant else None
        return self.run.label if rank in (None, timeline.rank) else f"rank {rank}"

    @property
    def position(self) -> str:
        format_position = self.run.locations.format_position
        return format_position(get_physical_location(self.raw)) or format_position(
            self._analysis_target
        )

    @property
    def is_in_ir(self) -> bool:
        return is_in_ir(get_physical_location(self.raw))

    @property
    def location(self) -> ResolvedLocation:
        """The first location. If the result has no file, its `analysisTarget` is used."""
        raw, resolver = self.raw, self.run.locations
        locations = raw.get("locations")
        location = resolver.resolve(locations[0] if locations else {}, raw)
        if raw.get("analysisTarget") and not resolver.format_position(get_physical_location(raw)):
            target = self._resolve_location({"physicalLocation": self._analysis_target})
            return location._replace(path=target.path, position=target.position)
        return location

    @property
    def _analysis_target(self) -> Json:
        """The file that the tool analysed (SARIF 3.27.13), as a `physicalLocation`."""
        target = self.raw.get("analysisTarget")
        return {"artifactLocation": target} if target else {}

    @property
    def related_locations(self) -> list[ResolvedLocation]:
        """The locations after the first, and the annotations of all (SARIF 3.28.6)."""
        locations = self._get_all_locations()
        if len(locations) == 1 and "annotations" not in locations[0]:
            return []
        flattened: list[Json] = []
        for location in locations:
            physical = location.get("physicalLocation", {})
            annotations = (
                {
                    "physicalLocation": physical | {"region": region},
                    "message": region.get("message", {}),
                }
                for region in location.get("annotations", ())
            )
            flattened += (location, *annotations)
        return [
            resolved
            for resolved in map(self._resolve_location, flattened[1:])
            if not resolved.is_empty
        ]

    @property
    def stacks(self) -> list[ExecutionPath]:
        return [
            self._build_execution_path(
                self._format_message(stack.get("message")) or "Stack", stack.get("frames", [])
            )
            for stack in self.raw.get("stacks", ())
        ]

    @property
    def flows(self) -> list[ExecutionPath]:
        return [
            self._build_execution_path(
                self._format_flow_title(flow, thread),
                self.run.reader.resolve_flow_locations(thread),
            )
            for flow in self.raw.get("codeFlows", ())
            for thread in flow.get("threadFlows", ())
        ]

    @property
    def fixes(self) -> list[Suggestion]:
        return [
            Suggestion(
                self._format_message(fix.get("description")) or "A fix is proposed.",
                tuple(
                    self._resolve_edit(change, replacement)
                    for change in fix.get("artifactChanges", ())
                    for replacement in change.get("replacements", ())
                ),
            )
            for fix in self.raw.get("fixes", ())
        ]

    @property
    def reproducer(self) -> str:
        """The reproducer's directory, relative to the working directory."""
        directory, log_directory = self._reproducer_directory, self.run.log_directory
        return (
            format_relative_path(log_directory / directory)
            if log_directory and directory
            else directory
        )

    @property
    def _reproducer_directory(self) -> str:
        directory = self.raw.get("properties", {}).get("reproducer")
        return directory if isinstance(directory, str) else ""

    @property
    def _help_texts(self) -> list[str]:
        texts = self.raw.get("properties", {}).get(markdown.HELP_KEY)
        return [str(text) for text in texts] if isinstance(texts, list) else []

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        """`(name, text)` pairs for help, suppressions, baseline state and reproducer."""
        lacks_reproducer = markdown.REPRODUCER_HINT_MARKDOWN in self.raw.get("message", {}).get(
            "markdown", ""
        )
        if not lacks_reproducer and _FACT_KEYS.isdisjoint(self.raw):
            return ()
        facts = [("help", text) for text in self._help_texts]
        facts += [
            _describe_suppression(suppression) for suppression in self.raw.get("suppressions", ())
        ]
        facts += [("baseline", self.raw.get("baselineState", "")), ("reproducer", self.reproducer)]
        if lacks_reproducer:
            facts.append(("help", "" if self.reproducer else markdown.REPRODUCER_HINT))
        return tuple([(name, words) for name, words in facts if words])

    @property
    def tags(self) -> list[str]:
        """The tags of the result and of its rule, followed by their taxa."""
        tag_lists = [owner.get("properties", {}).get("tags") for owner in (self.raw, self.rule)]
        tags = [
            str(tag) for tag_list in tag_lists if isinstance(tag_list, list) for tag in tag_list
        ]
        return list(dict.fromkeys(tags + self.run.reader.get_taxa(self.raw)))

    @property
    def properties(self) -> dict[str, str]:
        """The properties that are not displayed elsewhere, formatted as text."""
        displayed_types = {"tags": list, "reproducer": str, markdown.HELP_KEY: list}
        return {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in self.raw.get("properties", {}).items()
            if type(value) is not displayed_types.get(name)
        }

    def _repeats_headline(self, paragraph: str) -> bool:
        """Return whether `paragraph` is the headline with different markup or punctuation."""
        if any(target not in self.headline for target in _WEB_TARGET.findall(paragraph)):
            return False
        words = _WORDS.findall(self._format_message({"text": paragraph}))
        is_code = paragraph.startswith(("```", "~~~"))
        return bool(words) and not is_code and _WORDS.findall(self.headline)[: len(words)] == words

    def _iter_location_paragraphs(self) -> Iterator[str]:
        """Yield the location paragraphs that the recorder may have appended for VS Code."""
        locations = self._get_all_locations()
        logical_locations = [
            self.run.locations.get_logical_locations(location) for location in locations[:2]
        ]
        path = get_full_name(self._get_logical_location("pass"))
        physicals = (location.get("physicalLocation", {}) for location in locations)
        snapshots = [
            markdown.format_name_and_line(location) for location in physicals if is_in_ir(location)
        ]
        for node in {
            "",
            *(get_full_name(location.get("node", {})) for location in logical_locations),
        }:
            for snapshot in ("", *snapshots):
                yield markdown.format_pass_and_node(path, node, snapshot)
        related = self.raw.get("relatedLocations", [])
        yield markdown.format_related_locations(related)
        yield markdown.format_related_locations(related[:-1])  # The last may be the pass's call.

    def _get_all_locations(self) -> list[Json]:
        return [*(self.raw.get("locations") or [{}]), *self.raw.get("relatedLocations", ())]

    def _get_logical_location(self, kind: str) -> Json:
        locations = self.raw.get("locations")
        if not locations or "logicalLocations" not in locations[0]:
            return {}
        return self.run.locations.get_logical_locations(locations[0]).get(kind, {})

    def _resolve_location(self, location: Json) -> ResolvedLocation:
        return self.run.locations.resolve(location, self.raw)

    def _format_message(self, message: Json | None) -> str:
        return self.run.reader.format_message(message, self.raw) if message else ""

    def _format_flow_title(self, flow: Json, thread: Json) -> str:
        """Join the messages of the code `flow` and its `thread`."""
        titles = (
            self._format_message(owner.get("message")).removesuffix(".") for owner in (flow, thread)
        )
        return ": ".join(dict.fromkeys(filter(None, titles))) or "Code flow"

    def _build_execution_path(self, title: str, steps: list[Json]) -> ExecutionPath:
        min_nesting = min((get_nesting_level(step) or 0 for step in steps), default=0)
        return ExecutionPath(
            title.removesuffix("."),
            tuple(self._build_execution_step(step, min_nesting) for step in steps),
        )

    def _build_execution_step(self, step: Json, min_nesting: int) -> ExecutionStep:
        """Resolve `step`, omitting the function name and state that its message already has."""
        nesting = (get_nesting_level(step) or 0) - min_nesting
        location = self._resolve_location(step.get("location", {}))._replace(nesting=nesting)
        if f"{location.message} ".startswith(f"{location.function} "):
            location = location._replace(function="")
        state = (
            (name, fill_placeholders(value.get("text", ""), []))
            for name, value in step.get("state", {}).items()
        )
        remaining_state = tuple(
            pair for pair in state if not _has_assignment(location.message, *pair)
        )
        return ExecutionStep(location, remaining_state, step.get("module", ""))

    def _resolve_edit(self, change: Json, replacement: Json) -> tuple[ResolvedLocation, str]:
        deleted = {
            "artifactLocation": change.get("artifactLocation", {}),
            "region": replacement.get("deletedRegion", {}),
        }
        neighbours = [
            location.get("physicalLocation", {}) for location in self._get_all_locations()
        ]
        inserted = replacement.get("insertedContent", {}).get("text", "")
        return self.run.locations.resolve_physical_location(deleted, neighbours), inserted


def _find_lines_missing_from_markdown(markdown_form: str, text: str) -> str:
    """Return the lines of `text` that have words which `markdown_form` lacks."""
    markdown_words = set(_WORDS.findall(markdown_form))
    lines = text.split("\n")
    return "\n".join(line for line in lines if not markdown_words.issuperset(_WORDS.findall(line)))


def _has_assignment(message: str, name: str, value: str) -> bool:
    """Return whether `name=value` is a complete item of a list in `message`, as in `f (x=1, y=2)`.

    A substring is not enough: `max=10` does not state `x=1`.
    """
    assignment = f"{name}={value}"
    return any(
        f"{prefix}{assignment}{suffix}" in f", {message}, "
        for prefix in (", ", " (")
        for suffix in (", ", "), ")
    )


def _describe_suppression(suppression: Json) -> tuple[str, str]:
    status = _UNACCEPTED_STATUSES.get(suppression.get("status", ""))
    kind = _SUPPRESSION_KINDS.get(suppression.get("kind", ""), "by its tool")
    name = f"suppression {kind}, {status}" if status else f"suppressed {kind}"
    return name, suppression.get("justification") or "no reason given"


def count_occurrences(results: Iterable[Result]) -> int:
    """Return the number of diagnostics in `results`, counting merged duplicates."""
    return sum(result.occurrences for result in results)
