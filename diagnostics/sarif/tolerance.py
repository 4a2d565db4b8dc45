"""Tolerant reading: repairs of invalid values, and the quirks of individual tools.

No repair lowers a severity, so an invalid value cannot let an error pass a gate.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from diagnostics.sarif.errors import Problem, UnreadableError, create_problem, quote
from diagnostics.sarif.schema import Validator, load_schema, resolve_ref
from diagnostics.sarif.types import Json, JsonPath


class Quirks(NamedTuple):
    """The ways in which one tool's logs deviate from the specification."""

    levels_as_ids: dict[str, str] = {}  # noqa: RUF012
    """The level for each rule id that is only a diagnostic category, such as "error"."""
    tab_stop: int | None = None
    """If set, columns are display cells: tabs expand to this width, and wide characters take 2."""
    redacted_snippet: str | None = None
    """The placeholder that the tool writes instead of source text."""
    escapes_all_brackets: bool = False
    """Whether the tool also escapes brackets outside a link's text."""


_GCC_ERRORS = ("error", "fatal error", "internal compiler error", "sorry, unimplemented")
_QUIRKS = {
    r"GNU \w|g(cc|\+\+|fortran)\b": Quirks(
        levels_as_ids=dict.fromkeys(_GCC_ERRORS, "error") | {"warning": "warning", "note": "note"},
        tab_stop=8,
    ),
    "semgrep|opengrep": Quirks(redacted_snippet="requires login"),
    "gitleaks": Quirks(redacted_snippet="REDACTED"),
    "codeql": Quirks(escapes_all_brackets=True),
}

# Patterns for non-standard level names. Any other name is read as "error".
_NON_ERROR_LEVELS = {
    "none": "none|off|ignored?",
    "note": "note|notice|info.*|hint|help|low|minor|style|remark|suggestion|recommendation"
    "|debug|trace|verbose",
    "warning": "warn.*|medium|moderate",
}
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "object": ((dict,), "an object"),
    "array": ((list,), "an array"),
    "string": ((str,), "a string"),
    "integer": ((int,), "an integer"),
    "number": ((int, float), "a number"),
    "boolean": ((bool,), "true or false"),
}
# Ignoring one of these properties could hide a failure or an error.
_CRITICAL_KEYS = {
    "runs",
    "results",
    "invocations",
    "executionSuccessful",
    "toolExecutionNotifications",
    "toolConfigurationNotifications",
    "tool",
    "driver",
    "extensions",
    "rules",
    "defaultConfiguration",
    "ruleConfigurationOverrides",
    "configuration",
}
_PLACEHOLDER = (
    r"(?i)[\W0]*+|\W*+(?:[a-z]++(?: [a-z]++)++"
    r"|n/?a|none|null|nil|undefined|unknown|todo|placeholder|redacted)\W*"
    r"|d41d8cd98f00b204\w+|da39a3ee5e6b4b0d\w+|e3b0c44298fc1c14\w+"  # MD5, SHA-1, SHA-256 of "".
)
_NULL_REPAIR_KIND = "null properties removed"
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.[0-9]{1,18})?")


class Repair(NamedTuple):
    """One kind of repaired value, with its first occurrence and the number of occurrences."""

    first: Problem
    kind: str
    total: int


def iter_repair_warnings(repairs: list[Repair]) -> Iterator[Problem]:
    """Yield a warning for each of `repairs`, except nulls, which are equivalent to omission."""
    for first, kind, total in repairs:
        if kind != _NULL_REPAIR_KIND:
            suffix = f" (and {total - 1:,} more)" if total > 1 else ""
            yield Problem(first.pointer, first.message + suffix)


def is_placeholder(fingerprint: str, rule_id: str | None) -> bool:
    """Return whether `fingerprint` is a constant, such as "requires login" or `rule_id`."""
    return fingerprint == rule_id or re.fullmatch(_PLACEHOLDER, fingerprint.strip()) is not None


def get_quirks(tool_name: str) -> Quirks:
    matches = (
        quirks for pattern, quirks in _QUIRKS.items() if re.match(pattern, tool_name, re.IGNORECASE)
    )
    return next(matches, Quirks())


def repair_types(log: Json) -> list[Repair]:
    """Convert each value in `log` to its schema type in place, and remove null properties.

    A value that cannot be converted moves to a property bag. If it is one of `_CRITICAL_KEYS`, this
    raises `UnreadableError` instead.
    """
    if _get_type_validator().is_valid(log):
        return []
    repairer = _Repairer()
    repairer.visit(log, load_schema(), ())
    return list(repairer.repairs.values())


def move_to_bag(owner: Json, key: str) -> None:
    put_in_bag(owner, key, owner.pop(key))


def put_in_bag(owner: Json, key: str, value: Any) -> None:
    """Store `value` in the property bag of `owner`, appending `_` to `key` until it is unused."""
    bag = owner.setdefault("properties", {})
    while key in bag or key == "tags":
        key += "_"
    bag[key] = value


class _Repairer:
    def __init__(self) -> None:
        self.repairs: dict[str, Repair] = {}

    def visit(self, value: Any, schema: Json, json_path: JsonPath) -> Any:
        """Return `value` repaired recursively, or None if it cannot be repaired."""
        schema = resolve_ref(schema)
        if _affects_gate(schema):
            if value not in schema["enum"]:
                choices = ", ".join(schema["enum"])
                nearest = _find_nearest_enum_value(value, schema)
                outcome = f"read as {nearest!r}" if nearest else "ignored"
                kind = f"unknown values of {json_path[-1]} {outcome}"
                self._record_repair(
                    json_path, kind, f"expected one of {choices}, got {quote(value)}; {outcome}"
                )
                return nearest
            return value
        type_name = "array" if "items" in schema else schema["type"]
        if type(value) not in _TYPES[type_name][0]:
            value = self._convert_and_record(value, type_name, schema, json_path)
        if isinstance(value, list):
            items = (
                self.visit(item, schema["items"], (*json_path, index))
                for index, item in enumerate(value)
            )
            value[:] = [item for item in items if item is not None]
        elif isinstance(value, dict):
            self._visit_properties(value, schema, json_path)
        return value

    def _visit_properties(self, owner: Json, schema: Json, json_path: JsonPath) -> None:
        property_schemas, additional_schema = (
            schema.get("properties", {}),
            schema.get("additionalProperties"),
        )
        invalid_keys = []
        for key, value in list(owner.items()):
            if not isinstance(
                property_schema := property_schemas.get(key, additional_schema), dict
            ):
                continue
            if value is None:
                del owner[key]
                self._record_repair((*json_path, key), _NULL_REPAIR_KIND, "the value is null")
            elif (repaired := self.visit(value, property_schema, (*json_path, key))) is not None:
                owner[key] = repaired
            elif "properties" not in property_schemas:
                del owner[key]
            elif key == "properties":
                owner[key] = {key: value}
            else:
                invalid_keys.append(key)
        for key in invalid_keys:
            move_to_bag(owner, key)

    def _convert_and_record(
        self, value: Any, type_name: str, schema: Json, json_path: JsonPath
    ) -> Any:
        expected = _TYPES[type_name][1]
        cause = f"expected {expected}, got {'null' if value is None else quote(value)}"
        converted = _convert_value(value, type_name, schema)
        if converted is not None:
            self._record_repair(
                json_path, f"values converted to {expected}", f"{cause}; read as {quote(converted)}"
            )
            return converted
        key = next(token for token in reversed(json_path) if isinstance(token, str))
        if key in _CRITICAL_KEYS and (value is not None or key == "runs"):
            raise UnreadableError(str(create_problem(json_path, cause)))
        self._record_repair(json_path, "values of the wrong type ignored", f"{cause}; ignored")
        return None

    def _record_repair(self, json_path: JsonPath, kind: str, message: str) -> None:
        existing = self.repairs.get(kind) or Repair(create_problem(json_path, message), kind, 0)
        self.repairs[kind] = Repair(existing.first, kind, existing.total + 1)


def _convert_value(value: Any, type_name: str, schema: Json) -> Any:
    """Convert `value` to the JSON type `type_name`. Return None if the intent is ambiguous."""
    match type_name, value:
        case "integer" | "number", str() if _NUMBER.fullmatch(value.strip()):
            number = float(value) if "." in value else int(value)
            return _convert_value(number, type_name, schema) if type_name == "integer" else number
        case "integer", int() | float() if not isinstance(value, bool) and value == int(value):
            return int(value)
        case "boolean", str() | int():
            return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
        case "string", _ if value is not None and "enum" not in schema:
            return json.dumps(value, ensure_ascii=False, sort_keys=True)
        case "object", str():  # A string in place of an object is its main property.
            keys = [key for key in ("text", "uri") if key in schema.get("properties", ())]
            keys += (key for key in schema.get("required", ()) if key in ("id", "name"))
            return {keys[0]: value} if keys else None
        case "object" | "array", dict() | list() if not value:  # PHP and Lua use one type for both.
            return {} if type_name == "object" else []
        case "array", dict() | str() if value:  # PowerShell unwraps a one-item array.
            item_schema = resolve_ref(schema["items"])
            if isinstance(value, str):
                return [value] if item_schema["type"] == "string" else None
            if value.keys() <= item_schema.get("properties", {}).keys():
                return [value]
            if item_schema.get("required") == ["id"] and all(
                type(entry) is dict for entry in value.values()
            ):
                return [{"id": key} | entry for key, entry in value.items()]  # As in SARIF 1.
    return None


def _affects_gate(schema: Json) -> bool:
    """Return whether `schema` is that of a `level`, result `kind` or suppression `status`."""
    return not {"warning", "fail", "underReview"}.isdisjoint(schema.get("enum", ()))


def _find_nearest_enum_value(value: Any, schema: Json) -> str | None:
    """Return the enum member that `value` most likely means, defaulting to the most severe."""
    name = str(value).strip().lower()
    if not name:
        return None
    if "warning" not in schema["enum"]:
        matches = (
            str(member) for member in schema["enum"] if member.lower() == re.sub("[-_ ]", "", name)
        )
        return next(matches, "fail" if "fail" in schema["enum"] else "underReview")
    levels = (level for level, pattern in _NON_ERROR_LEVELS.items() if re.fullmatch(pattern, name))
    return next(levels, "error")


@functools.cache
def _get_type_validator() -> Validator:
    return Validator(
        {"$schema": load_schema()["$schema"]} | _extract_type_constraints(load_schema())
    )


def _extract_type_constraints(schema: Json) -> Json:
    """Return `schema` reduced to its type constraints and the enums that affect a gate."""
    constraints: Json = {key: schema[key] for key in ("type", "$ref") if key in schema}
    if _affects_gate(schema):
        constraints["enum"] = schema["enum"]
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            constraints[key] = _extract_type_constraints(schema[key])
    for key in ("properties", "definitions"):
        if key in schema:
            constraints[key] = {
                name: _extract_type_constraints(subschema)
                for name, subschema in schema[key].items()
            }
    return constraints
