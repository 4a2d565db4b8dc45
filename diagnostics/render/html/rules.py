"""The rules of a page. Runs share a rule only if their descriptors for it are equal."""

import json
from collections import Counter

from diagnostics.render.html import other_properties
from diagnostics.render.html.fragments import FragmentTable
from diagnostics.render.html.other_properties import SECURITY_SEVERITY_KEY, RenderedText
from diagnostics.render.model.messages import format_rule_help
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.messages import fill_placeholders
from diagnostics.sarif.types import Json


class RuleTable:
    """Assigns an index to each distinct rule, and builds its row for the page's scripts."""

    def __init__(self, fragments: FragmentTable) -> None:
        self.displayed_descriptor_ids: set[int] = set()
        """The `id()` of each descriptor that has a row."""
        self._fragments = fragments
        self._indexes_by_identity: dict[tuple[Run, str, int], int] = {}
        self._indexes_by_content: dict[tuple[str, str, str], int] = {}
        self._first_results: list[Result] = []

    def add_rule(self, result: Result) -> int:
        """Return the index of the rule of `result`, and store the rule if it is new."""
        descriptor = _get_descriptor(result)
        identity = result.run, result.rule_id, id(descriptor or None)
        if identity not in self._indexes_by_identity:
            content = json.dumps(descriptor, sort_keys=True)
            key = result.run.reader.tool_name, result.rule_id, content
            if key not in self._indexes_by_content:
                self._indexes_by_content[key] = len(self._first_results)
                self._first_results.append(result)
            if descriptor:
                self.displayed_descriptor_ids.add(id(descriptor))
            self._indexes_by_identity[identity] = self._indexes_by_content[key]
        return self._indexes_by_identity[identity]

    def build_rows(self) -> list[Json]:
        """Return the row of each rule. It has the tool's version if one id has several variants."""
        variant_counts = Counter((tool, rule_id) for tool, rule_id, _ in self._indexes_by_content)
        rows = []
        for result in self._first_results:
            tool_name = result.run.reader.tool_name
            tool = result.run.tool if variant_counts[tool_name, result.rule_id] > 1 else tool_name
            rows.append({"tool": escape_controls(tool)} | self._build_row(result))
        return rows

    def _build_row(self, result: Result) -> Json:
        descriptor = _get_descriptor(result)
        severity = descriptor.get("properties", {}).get(SECURITY_SEVERITY_KEY)
        severity = str(severity) if isinstance(severity, str | int | float) else ""
        summary = fill_placeholders(descriptor.get("shortDescription", {}).get("text", ""), [])
        help_text = format_rule_help(descriptor)
        name = result.rule_name or _get_name_property(descriptor, result.rule_id)
        rendered_text = RenderedText([], [summary, help_text, severity, *result.tags])
        row: Json = {
            "id": escape_controls(result.rule_id),
            "name": escape_controls(name),
            "summary": escape_controls(summary),
            "securitySeverity": escape_controls(severity),
            "otherProperties": other_properties.list_rule_properties(descriptor, rendered_text),
        }
        if help_text or "helpUri" in descriptor:
            row["help"] = self._fragments.add_fragment(
                "render_help", help_text, descriptor.get("helpUri", "")
            )
        return row


def _get_name_property(descriptor: Json, rule_id: str) -> str:
    """Return the name in the property bag of `descriptor`, where ruff stores it, or ""."""
    name = descriptor.get("properties", {}).get("name")
    return name if isinstance(name, str) and name != rule_id else ""


def _get_descriptor(result: Result) -> Json:
    return result.rule if result.rule_id else {}
