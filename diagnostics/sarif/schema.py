"""Validation against the OASIS schema, and schema-driven traversal of a log.

jsonschema-rs validates, at about a microsecond per result. jsonschema, which is hundreds of times
slower, only formats the error messages.
"""

import functools
import json
import mmap
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from diagnostics.sarif.errors import InvalidSarifError, Problem, create_problem, quote
from diagnostics.sarif.io import stat_or_none, suppress_system_errors
from diagnostics.sarif.types import Json, JsonPath
from diagnostics.sarif.writer import encode_json

# For each indexed array of a run, the definition and key of each property that indexes it.
RUN_INDEXES = {
    "artifacts": (("artifactLocation", "index"), ("artifact", "parentIndex")),
    "logicalLocations": (("logicalLocation", "index"), ("logicalLocation", "parentIndex")),
    "addresses": (("address", "index"), ("address", "parentIndex")),
    "webRequests": (("webRequest", "index"),),
    "webResponses": (("webResponse", "index"),),
    # The entries of these arrays contain indexes into the arrays above.
    "threadFlowLocations": (("threadFlowLocation", "index"),),
    "graphs": (("graphTraversal", "runGraphIndex"),),
    "invocations": (("resultProvenance", "invocationIndex"),),
}


SCHEMA_URI = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)

# RFC 3986, in a syntax that Python and Rust share. A colon before any slash must end a scheme.
_NO_COLON = "[-A-Za-z0-9._~!$&'()*+,;=@]|%[0-9A-Fa-f]{2}"
_URI_CHARACTERS = f"(?:{_NO_COLON}|[:/?])*"
_IP_HOST = r"//\[[0-9A-Fa-f:.]+\]"
_ABSOLUTE = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{_IP_HOST})?{_URI_CHARACTERS}"
_RELATIVE = f"(?:{_NO_COLON})*(?:[/?]{_URI_CHARACTERS})?"
_URI_REFERENCE = f"^(?:{_ABSOLUTE}|{_RELATIVE})(?:#{_URI_CHARACTERS})?$"


_HINTS = {
    ("minimum", "startLine"): "lines count from 1",
    ("minimum", "endLine"): "lines count from 1",
    ("minimum", "startColumn"): "columns count from 1",
    ("minimum", "endColumn"): "columns count from 1",
    (
        "format",
        "uri-reference",
    ): "use forward slashes, and percent-encode spaces and special characters",
    (
        "format",
        "uri",
    ): "expected an absolute URI, with spaces and special characters percent-encoded",
    ("format", "date-time"): "write it as 2024-01-31T12:00:00Z",
}


_RESULT_BATCH_SIZE = 500
_HEADROOM = 8 * 2**20
_IMPORT_HEADROOM = 40 * 2**20
_ERROR_HEADROOM = 48 * 2**20  # Includes the import of jsonschema.
_RUST_SIZE_FACTOR = 24  # An error copies its value, at this multiple of its JSON size.


class Child(NamedTuple):
    """A property whose value consists of SARIF objects of the type `definition`."""

    definition: str
    container: type | None
    """`list` or `dict` for a collection of objects; None for a single object."""


@functools.cache
def load_schema(name: str = "sarif-2.1.0.json") -> Json:
    """Return the parsed schema file `name` from the package's `schemas` directory."""
    package = Path(__file__).parent.parent
    # The directory is inside the package in a wheel, and next to it in a checkout.
    directory = (
        package / "schemas" if stat_or_none(package / "schemas") else package.parent / "schemas"
    )
    schema: Json = json.loads((directory / name).read_bytes())
    return schema


def get_definition(name: str) -> Json:
    """Return the schema of the object type `name`, such as "result" or "sarifLog"."""
    schema = load_schema()
    return schema if name == "sarifLog" else schema["definitions"][name]


def resolve_ref(schema: Json) -> Json:
    """Return the target of `schema` if it is a `$ref`, and otherwise `schema` itself."""
    return get_definition(_get_ref_name(schema)) if "$ref" in schema else schema


def get_parent_indexes(table: str, entries: list[Json]) -> dict[int, int]:
    """Map each index of `entries` to its parent's, or to -1. `table` is a key of `RUN_INDEXES`."""
    has_parents = any(key == "parentIndex" for _, key in RUN_INDEXES[table])
    return {
        index: entry.get("parentIndex", -1) if has_parents else -1
        for index, entry in enumerate(entries)
    }


@functools.cache
def get_child_properties(name: str) -> dict[str, Child]:
    """Return the properties of the definition `name` that contain SARIF objects."""
    properties = {}
    for key, schema in get_definition(name)["properties"].items():
        for container, item_schema in (
            (None, schema),
            (list, schema.get("items", {})),
            (dict, schema.get("additionalProperties", {})),
        ):
            if "$ref" in item_schema:
                properties[key] = Child(_get_ref_name(item_schema), container)
    return properties


def _get_ref_name(reference: Json) -> str:
    return str(reference["$ref"]).removeprefix("#/definitions/")


class Violation(NamedTuple):
    problem: Problem
    keyword: str
    """The schema keyword that was violated, such as "minimum"."""


class Validator:
    """A compiled schema that checks formats and never fetches a remote reference.

    Rust aborts the process when an allocation fails, so each call first checks the available
    memory.
    """

    def __init__(self, schema: Json) -> None:
        require_memory(2 * _HEADROOM if "jsonschema_rs" in sys.modules else _IMPORT_HEADROOM)
        import jsonschema_rs  # Slow to import, and not needed to print diagnostics.

        self._error_type = jsonschema_rs.ValidationError
        self._compiled = jsonschema_rs.validator_for(
            schema, validate_formats=True, retriever=_reject_remote_reference
        )

    def is_valid(self, value: Any) -> bool:
        require_memory(_HEADROOM)
        return self._compiled.is_valid(value)

    def find_errors(self, value: Any, *, only_first: bool = False) -> list[Any]:
        """Return jsonschema-rs's errors for `value`: all of them, or one if `only_first`."""
        if self.is_valid(value):
            return []
        require_memory(_ERROR_HEADROOM + _RUST_SIZE_FACTOR * len(encode_json(value)))
        if only_first:
            try:
                self._compiled.validate(value)
            except self._error_type as error:
                return [error]
        return list(self._compiled.iter_errors(value))


def require_memory(size: int) -> None:
    """Raise `MemoryError` unless `size` bytes can be mapped. No page is touched."""
    with suppress_system_errors():
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    raise MemoryError


def require_valid(log: Json) -> None:
    """Raise `InvalidSarifError` unless the schema accepts the log, formats included."""
    if log_violations := find_violations(log):
        raise InvalidSarifError(violation.problem for violation in log_violations)


def require_valid_results(results: list[Json], indexes: Sequence[int]) -> None:
    """Like `require_valid`, for `results`, which are at `indexes` in the first run."""
    if result_violations := _find_result_violations(results, 0, indexes):
        raise InvalidSarifError(violation.problem for violation in result_violations)


def find_violations(log: Json) -> list[Violation]:
    """Return every schema violation in `log`."""
    if _get_log_validator().is_valid(log):
        return []
    # Validate the results in batches, to bound the memory that their errors need in Rust.
    runs = log["runs"] if isinstance(log.get("runs"), list) else []
    results = {
        index: run["results"]
        for index, run in enumerate(runs)
        if isinstance(run, dict) and isinstance(run.get("results"), list)
    }
    runs_without_results = [
        run | {"results": []} if index in results else run for index, run in enumerate(runs)
    ]
    errors = _get_log_validator().find_errors(
        log | {"runs": runs_without_results} if runs_without_results else log
    )
    log_violations = [_create_violation(tuple(error.instance_path), error) for error in errors]
    for index, run_results in results.items():
        for start in range(0, len(run_results), _RESULT_BATCH_SIZE):
            stop = start + _RESULT_BATCH_SIZE
            log_violations += _find_result_violations(
                run_results[start:stop], index, range(start, stop)
            )
    return log_violations


def _find_result_violations(
    results: list[Json], run_index: int, indexes: Sequence[int]
) -> list[Violation]:
    log = {"version": "2.1.0", "runs": [{"tool": {"driver": {"name": ""}}, "results": results}]}
    return [
        _create_violation(("runs", run_index, "results", indexes[index], *inner_path), error)
        for error in _get_log_validator().find_errors(log)
        for index, *inner_path in [error.instance_path[3:]]
    ]


def is_uri_reference(uri: str) -> bool:
    return re.fullmatch(_URI_REFERENCE, uri) is not None


def _reject_remote_reference(uri: str) -> NoReturn:
    raise LookupError(f"schemas are never fetched: {uri}")


@functools.cache
def _get_log_validator() -> Validator:
    return Validator(load_schema() | {"definitions": _patch_definitions()})


def _patch_definitions() -> Json:
    """Return the schema's definitions, with a pattern in place of the format "uri-reference".

    Draft 4 lacks that format, so jsonschema-rs would accept any string.
    """
    definitions: Json = load_schema()["definitions"]
    location = definitions["artifactLocation"]
    properties = location["properties"] | {"uri": {"type": "string", "pattern": _URI_REFERENCE}}
    return definitions | {"artifactLocation": location | {"properties": properties}}


def _create_violation(json_path: JsonPath, error: Any) -> Violation:
    keyword = str(error.schema_path[-1])
    # `_URI_REFERENCE`, which replaces the format.
    if keyword == "pattern" and json_path[-1] == "uri":
        keyword = "format"
    return Violation(
        create_problem(json_path, _describe_violation(json_path, keyword, error.instance)), keyword
    )


def _describe_violation(json_path: JsonPath, keyword: str, value: Any) -> str:
    """Return a message that explains why `value`, at `json_path`, violates `keyword`."""
    import jsonschema  # Slow to import, and needed only for a violation.

    schema = _get_subschema(json_path)
    if keyword == "uniqueItems":
        value = _find_duplicate(value)  # jsonschema compares every pair.
    # Children are validated separately, so their schemas are replaced by empty ones.
    keyword_schema = {keyword: schema.get(keyword)}
    if keyword == "additionalProperties":
        keyword_schema["properties"] = {key: {} for key in schema["properties"]}
    validator = jsonschema.Draft4Validator(
        keyword_schema, format_checker=_get_rejecting_format_checker()
    )
    error = next(validator.iter_errors(_with_short_repr(value)), None)
    message = error.message if error else f"{quote(value)} violates the schema's {keyword!r}"
    hint = _get_hint(json_path, keyword, schema, value)
    return f"{message} ({hint})" if hint else message


def _get_subschema(json_path: JsonPath) -> Json:
    schema = load_schema()
    for key in json_path:
        if "items" in schema:
            schema = resolve_ref(schema["items"])
        else:
            schema = resolve_ref(
                schema.get("properties", {}).get(key) or schema["additionalProperties"]
            )
    return schema


def _get_hint(json_path: JsonPath, keyword: str, schema: Json, value: Any) -> str | None:
    if keyword in ("anyOf", "oneOf"):
        choices = ", ".join(choice["required"][0] for choice in schema[keyword])
        return f"expected {'exactly ' if keyword == 'oneOf' else ''}one of {choices}"
    if keyword == "additionalProperties":
        return "custom properties belong in 'properties'"
    if keyword == "type" and value is None and json_path[-1:] == ("results",):
        return "write [] if there are no results"
    if keyword == "type" and value is None and json_path and isinstance(json_path[-1], str):
        return "omit the property instead of writing null"
    subject = schema.get("format") if keyword == "format" else json_path and json_path[-1]
    return _HINTS.get((keyword, str(subject)))


def _find_duplicate(items: list[Any]) -> list[Any]:
    """Return `[item, item]` for the first duplicate in `items`."""
    seen = set()
    for item in items:
        key = json.dumps(item, sort_keys=True, default=repr)
        if key in seen:
            return [item, item]
        seen.add(key)
    return items[:2]


@functools.cache
def _get_rejecting_format_checker() -> Any:
    """Return a format checker that rejects every value, since the violation is already known.

    jsonschema itself checks these formats only if optional packages are installed.
    """
    import jsonschema

    checker = jsonschema.FormatChecker(formats=())
    for name in ("uri", "uri-reference", "date-time"):
        checker.checks(name)(lambda _: False)
    return checker


def _with_short_repr(value: Any) -> Any:
    """Return `value` with a truncated `repr`, because jsonschema's messages quote it in full."""
    kind = type(value)
    return _create_short_repr_type(kind)(value) if kind in (dict, list, str) else value


@functools.cache
def _create_short_repr_type(base: type) -> type:
    return type(base.__name__, (base,), {"__repr__": lambda self: quote(base(self))})


class Objects(defaultdict[str, list[Json]]):
    """SARIF objects grouped by their definition's name in the schema: `objects["region"]`."""

    def select_with_key(self, definition: str, key: str) -> list[Json]:
        """Return the objects of the type `definition` that have the property `key`."""
        return [owner for owner in self[definition] if key in owner]


def collect_objects(roots: list[Json], definition: str) -> Objects:
    """Return `roots`, whose type is `definition`, and every SARIF object nested in them."""
    objects, pending = Objects(list), [(definition, roots)]
    while pending:
        definition, owners = pending.pop()
        objects[definition] += owners
        nested = get_child_properties(definition)
        for key in sorted(nested.keys() & set().union(*owners)):
            child, container = nested[key]
            values = [value for owner in owners if (value := owner.get(key)) is not None]
            if container is not None:
                groups = values if container is list else map(dict.values, values)
                values = list(chain.from_iterable(groups))
            pending.append((child, values))
    return objects


def find_json_paths(log: Json, identities: set[int]) -> dict[int, JsonPath]:
    """Return the path of each object whose `id()` is in `identities`, in the order of `log`."""
    json_paths: dict[int, JsonPath] = {}

    def visit(value: Json, definition: str, json_path: JsonPath) -> None:
        if id(value) in identities:
            json_paths[id(value)] = json_path
        nested = get_child_properties(definition)
        for key, child_value in value.items():
            if key not in nested or child_value is None or len(json_paths) == len(identities):
                continue
            child, container = nested[key]
            if container is None:
                visit(child_value, child, (*json_path, key))
                continue
            for item_key, item in (
                enumerate(child_value) if container is list else child_value.items()
            ):
                visit(item, child, (*json_path, key, item_key))

    visit(log, "sarifLog", ())
    return json_paths
