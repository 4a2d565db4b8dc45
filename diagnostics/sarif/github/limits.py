"""Checks for the documented requirements and limits of GitHub code scanning."""

import functools
import re
from collections.abc import Iterator

from diagnostics.sarif.checks import CheckedRun, Issue
from diagnostics.sarif.errors import quote
from diagnostics.sarif.io import compress_chunks
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.schema import Objects
from diagnostics.sarif.types import Json, JsonPath
from diagnostics.sarif.uris import is_url
from diagnostics.sarif.writer import encode_log

MAX_GZIPPED_BYTES = 10_000_000
MAX_RUNS = 20
MAX_RESULTS = 25_000
MAX_DISPLAYED_RESULTS = 5_000
MAX_RULES = 25_000
MAX_EXTENSIONS = 100
MAX_LOCATIONS = 1_000
MAX_FLOW_LOCATIONS = 10_000
MAX_TAGS = 20
MAX_NAME_LENGTH = 255
MAX_DESCRIPTION_LENGTH = 1_024

DESCRIPTION_KEYS = ("shortDescription", "fullDescription")
RULE_TEXT_KEYS = (*DESCRIPTION_KEYS, "help")
SECURITY_SEVERITY = "security-severity"

_GZIP_OVERHEAD_BYTES = 64
_REPAIR_HINT = "(`diagnostics merge --github` repairs this)"
_FALLBACK_HINT = "(`diagnostics merge --github --fallback-file PATH` keeps results without a file)"


def get_tool_and_category(run: Json) -> tuple[str, str]:
    """Return the tool name and category of `run`. GitHub accepts one run for each such pair."""
    category, _, _ = run.get("automationDetails", {}).get("id", "").rpartition("/")
    return run.get("tool", {}).get("driver", {}).get("name", ""), category


def get_thread_flows(result: Json) -> list[Json]:
    return [
        thread for flow in result.get("codeFlows", ()) for thread in flow.get("threadFlows", ())
    ]


def get_artifact_location(location: Json) -> Json:
    file: Json = location.get("physicalLocation", {}).get("artifactLocation", {})
    return file


def find_non_file_locations(objects: Objects) -> list[Json]:
    """Return the analysed artifact locations whose scheme is not `file`, that of a checkout."""
    metadata_objects = [
        *objects["versionControlDetails"],
        *objects["invocation"],
        *objects["toolComponent"],
    ]
    metadata_objects += (run.get("originalUriBaseIds", {}) for run in objects["run"])
    metadata_ids = {
        id(item)
        for owner in metadata_objects
        for value in owner.values()
        for item in (value if isinstance(value, list) else [value])
    }
    urls = set(
        filter(is_url, {location.get("uri", "") for location in objects["artifactLocation"]})
    )
    return [
        location
        for location in objects["artifactLocation"]
        if location.get("uri") in urls and id(location) not in metadata_ids
    ]


def is_score(value: object) -> bool:
    """Return whether GitHub accepts `value` as a `security-severity`."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value) <= 10
    return False


def measure_upload_size(log: Json) -> int:
    """Return the gzipped size of `log` in bytes, or an upper bound that is within the limit."""
    data = b"".join(encode_log(log))
    upper_bound = len(data) + len(data) // 1000 + _GZIP_OVERHEAD_BYTES  # For incompressible data.
    return upper_bound if upper_bound <= MAX_GZIPPED_BYTES else _measure_gzipped_size(data)


@functools.lru_cache(1)  # A merged log is measured when it is truncated and when it is validated.
def _measure_gzipped_size(data: bytes) -> int:
    return sum(map(len, compress_chunks([data])))


def check_upload(log: Json) -> Iterator[Issue]:
    """Check the number of runs in `log`, their uniqueness and the log's compressed size."""
    runs = log.get("runs") or []
    if not runs:
        yield Issue(log, ("runs",), "GitHub requires at least one run")
    yield from _check_limit(log, ("runs",), len(runs), MAX_RUNS, "runs per file")
    yield from _check_limit(log, (), measure_upload_size(log), MAX_GZIPPED_BYTES, "bytes gzipped")
    first_indexes: dict[tuple[str, str], int] = {}
    for index, run in enumerate(runs):
        if (first_index := first_indexes.setdefault(get_tool_and_category(run), index)) != index:
            cause = f"GitHub rejects a second run with the tool and category of runs[{first_index}]"
            yield Issue(run, (), f"{cause} {_REPAIR_HINT}")


def check_uploaded_rules(checked: CheckedRun) -> Iterator[Issue]:
    run, descriptors = checked.run, checked.descriptors
    extensions = descriptors.extensions
    rules = [component.get("rules", []) for component in (descriptors.driver, *extensions)]
    yield from _check_limit(run, ("tool",), len(extensions), MAX_EXTENSIONS, "extensions per run")
    yield from _check_limit(run, ("tool",), sum(map(len, rules)), MAX_RULES, "rules per run")
    for component_rules in rules:
        rules_by_id: dict[str | None, Json] = {}
        for rule in component_rules:
            if rules_by_id.setdefault(rule.get("id"), rule) is not rule:
                cause = (
                    f"GitHub rejects the duplicate rule id {quote(rule.get('id'))} {_REPAIR_HINT}"
                )
                yield Issue(rule, ("id",), cause)
            yield from _check_rule(rule)


def _check_rule(rule: Json) -> Iterator[Issue]:
    bag = rule.get("properties", {})
    tags, name = bag.get("tags", ()), rule.get("name", "")
    yield from _check_limit(rule, ("properties", "tags"), len(tags), MAX_TAGS, "tags per rule")
    yield from _check_limit(rule, ("name",), len(name), MAX_NAME_LENGTH, "characters")
    for key in DESCRIPTION_KEYS:
        length = len(rule.get(key, {}).get("text", ""))
        yield from _check_limit(rule, (key, "text"), length, MAX_DESCRIPTION_LENGTH, "characters")
    if not is_score(score := bag.get(SECURITY_SEVERITY, "0")):
        cause = (
            f"GitHub requires a string with a number from 0 to 10, got {quote(score)}"
            f" {_REPAIR_HINT}"
        )
        yield Issue(rule, ("properties", SECURITY_SEVERITY), cause)
    if missing := [key for key in RULE_TEXT_KEYS if key not in rule]:
        yield Issue(rule, (), f"GitHub expects {', '.join(missing)}", is_warning=True)


def check_uploaded_results(checked: CheckedRun) -> Iterator[Issue]:
    run, results = checked.run, checked.reader.results
    if "results" not in run:
        yield Issue(run, (), f"GitHub requires a results array {_REPAIR_HINT}")
    yield from _check_limit(run, ("results",), len(results), MAX_RESULTS, "results per run")
    if MAX_DISPLAYED_RESULTS < len(results) <= MAX_RESULTS:
        cause = f"GitHub shows only {MAX_DISPLAYED_RESULTS:,} of these {len(results):,} results"
        yield Issue(run, ("results",), cause, is_warning=True)
    for result in results:
        yield from _check_locations(result, checked.reader)
        if not result.get("message", {}).get("text"):
            yield Issue(result, ("message",), f"GitHub requires message.text {_REPAIR_HINT}")
    for message in checked.objects.select_with_key("message", "arguments"):
        if message["arguments"]:
            cause = f"GitHub may not substitute message arguments {_REPAIR_HINT}"
            yield Issue(message, ("arguments",), cause, is_warning=True)
    for invocation in checked.objects["invocation"]:
        if invocation.get("executionSuccessful") is False:
            cause = (
                "GitHub may reject a failed run (keep the value false, or the upload closes alerts)"
            )
            yield Issue(invocation, ("executionSuccessful",), cause, is_warning=True)


def _check_locations(result: Json, reader: RunReader) -> Iterator[Issue]:
    def lacks_file(location: Json) -> bool:
        file = reader.files.resolve(get_artifact_location(location))
        return not (file and file.path)

    locations, related = result.get("locations", []), result.get("relatedLocations", [])
    if not locations or any(map(lacks_file, locations)):
        yield Issue(
            result, (), f"GitHub requires at least one location, each with a file {_FALLBACK_HINT}"
        )
    for location in filter(lacks_file, related):
        yield Issue(location, (), f"GitHub requires a physical location in a file {_REPAIR_HINT}")
    flow_location_count = 0
    for flow in get_thread_flows(result):
        for original, resolved in zip(
            flow.get("locations", ()), reader.resolve_flow_locations(flow), strict=True
        ):
            flow_location_count += 1
            if lacks_file(resolved.get("location", {})):
                yield Issue(
                    original, (), f"GitHub requires a physical location in a file {_REPAIR_HINT}"
                )
    yield from _check_limit(
        result, ("codeFlows",), flow_location_count, MAX_FLOW_LOCATIONS, "steps per result"
    )
    for key, items in ("locations", locations), ("relatedLocations", related):
        yield from _check_limit(result, (key,), len(items), MAX_LOCATIONS, "locations per result")


def check_uploaded_uris(checked: CheckedRun) -> Iterator[Issue]:
    for location in find_non_file_locations(checked.objects):
        cause = (
            f"GitHub requires a file in the checkout, got {quote(location['uri'])} {_FALLBACK_HINT}"
        )
        yield Issue(location, ("uri",), cause)


def _check_limit(
    owner: Json, json_path: JsonPath, count: int, limit: int, unit: str
) -> Iterator[Issue]:
    """Yield an issue if `count` exceeds `limit`. `unit` describes the counted items."""
    if count > limit:
        yield Issue(
            owner,
            json_path,
            f"GitHub accepts at most {limit:,} {unit}, got {count:,} {_REPAIR_HINT}",
        )


RUN_CHECKS = (check_uploaded_rules, check_uploaded_results, check_uploaded_uris)
