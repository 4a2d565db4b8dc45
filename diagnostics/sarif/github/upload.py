"""Conversion of a log to one that GitHub accepts, dropping the least important data first."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from diagnostics.sarif.descriptors import Descriptors, build_rule_reference
from diagnostics.sarif.github import limits
from diagnostics.sarif.github.locations import assign_files, inline_flow_locations
from diagnostics.sarif.github.repair import repair_run, satisfy_schema
from diagnostics.sarif.github.run_merging import merge_runs
from diagnostics.sarif.merging import bind_links, rewrite_links
from diagnostics.sarif.messages import build_label, inline_arguments
from diagnostics.sarif.reader import SEVERITY, RunReader, is_inactive
from diagnostics.sarif.schema import collect_objects
from diagnostics.sarif.timeline import set_results
from diagnostics.sarif.types import Json


def make_uploadable(
    log: Json, checkout: str | None = None, fallback_uri: str | None = None
) -> Counter[str]:
    """Merge the runs of `log`, then repair and truncate it, in place. Return counts of the changes.

    A result without a file is moved to `fallback_uri`, or removed if that is None.
    """
    changes: Counter[str] = Counter()
    for run in log["runs"]:
        inline_flow_locations(run)
    links = bind_links(log)
    for run in log["runs"]:
        repair_run(run, checkout, changes)
    groups = _group_runs(log["runs"], limits.get_tool_and_category)
    changes["runs merged into another with the same tool and category"] += len(log["runs"]) - len(
        groups
    )
    if len(groups) > limits.MAX_RUNS:
        by_tool = _group_runs(log["runs"], lambda run: limits.get_tool_and_category(run)[0])
        changes["categories merged into another of the same tool"] += len(groups) - len(by_tool)
        groups = by_tool
    log["runs"] = [merge_runs(group) for group in groups]
    for run in log["runs"]:
        _enforce_result_limits(run, fallback_uri, changes)
        _inline_messages(run, changes)
        _enforce_tool_limits(run, changes)
    _enforce_run_limit(log, changes)
    satisfy_schema(log, changes)
    _enforce_size_limit(log, changes)
    rewrite_links(links, log)
    return +changes


def _group_runs(runs: list[Json], key: Callable[[Json], Hashable]) -> list[list[Json]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _get_sort_key(result: Json) -> int:
    """Order errors first and inactive results last. `merge_runs` has set every `level`."""
    return 1 if is_inactive(result) else -SEVERITY[result["level"]]


def _count_removed_results(results: list[Json], reason: str, changes: Counter[str]) -> None:
    for result in results:
        changes[f"results of level {result['level']} removed {reason}"] += 1


def _enforce_result_limits(run: Json, fallback_uri: str | None, changes: Counter[str]) -> None:
    located: list[Json] = []
    unlocated: list[Json] = []
    for result in run["results"]:
        (located if assign_files(result, fallback_uri, changes) else unlocated).append(result)
    _count_removed_results(
        unlocated, "because they have no file (--fallback-file keeps them)", changes
    )
    located.sort(key=_get_sort_key)
    _count_removed_results(
        located[limits.MAX_RESULTS :],
        f"to fit the limit of {limits.MAX_RESULTS:,} per run",
        changes,
    )
    set_results(run, located[: limits.MAX_RESULTS])
    for result in run["results"]:
        for key in ("locations", "relatedLocations"):
            _truncate_list(
                result.get(key, []), limits.MAX_LOCATIONS, "locations of a result", changes
            )
        if "codeFlows" in result:
            _truncate_code_flows(result, changes)


def _inline_messages(run: Json, changes: Counter[str]) -> None:
    """Substitute message arguments, and give each result in `run` a `message.text`."""
    for message in collect_objects([run], "run").select_with_key("message", "arguments"):
        if "text" in message and message["arguments"]:
            inline_arguments(message)
            changes["messages with their arguments substituted"] += 1
    reader = RunReader(run)
    for result in reader.results:
        if not result.setdefault("message", {}).get("text"):
            result["message"] |= build_label(
                reader.get_text(result) or result.get("ruleId") or "No message."
            )
            result["message"].pop("arguments", None)
            changes["missing values of result.message.text filled in"] += 1


def _truncate_code_flows(result: Json, changes: Counter[str]) -> None:
    capacity = limits.MAX_FLOW_LOCATIONS
    for flow in result["codeFlows"]:
        for thread in flow.get("threadFlows", ()):
            _truncate_list(thread.get("locations", []), capacity, "steps of a code flow", changes)
            capacity -= len(thread.get("locations", ()))
        flow["threadFlows"] = [
            thread for thread in flow.get("threadFlows", ()) if thread.get("locations")
        ]
    result["codeFlows"] = [flow for flow in result["codeFlows"] if flow["threadFlows"]]


def _truncate_list(items: list[Json], limit: int, description: str, changes: Counter[str]) -> None:
    if len(items) > limit:
        changes[f"{description} removed to fit GitHub's limit"] += len(items) - limit
        del items[limit:]


def _enforce_tool_limits(run: Json, changes: Counter[str]) -> None:
    descriptors = Descriptors(run)
    components = [descriptors.driver, *descriptors.extensions]
    too_many_rules = (
        sum(len(component.get("rules", ())) for component in components) > limits.MAX_RULES
    )
    if too_many_rules or len(descriptors.extensions) > limits.MAX_EXTENSIONS:
        _remove_unused_rules(run, descriptors, changes)
    for component in components:
        for descriptor in (*component.get("rules", ()), *component.get("notifications", ())):
            _enforce_descriptor_limits(descriptor, changes)


def _enforce_descriptor_limits(rule: Json, changes: Counter[str]) -> None:
    if tags := rule.get("properties", {}).get("tags"):
        changes["duplicate tags, locations and other array items removed"] += len(tags) - len(
            set(tags)
        )
        tags[:] = dict.fromkeys(tags)
        _truncate_list(tags, limits.MAX_TAGS, "tags of a rule", changes)
    existing_texts = (rule[key].get("text") for key in limits.RULE_TEXT_KEYS if key in rule)
    text = next(filter(None, existing_texts), None) or rule.get("name") or rule["id"]
    if missing := [key for key in limits.RULE_TEXT_KEYS if key not in rule]:
        help_text = rule.get("fullDescription", {}).get("text") or text
        rule |= {key: {"text": help_text if key == "help" else text} for key in missing}
        changes["rules with missing descriptions filled in"] += 1
    texts = [(rule[key], "text", limits.MAX_DESCRIPTION_LENGTH) for key in limits.DESCRIPTION_KEYS]
    for owner, key, limit in (rule, "name", limits.MAX_NAME_LENGTH), *texts:
        if len(owner.get(key, "")) > limit:
            owner[key] = owner[key][: limit - 1] + "…"
            changes["rule names and descriptions truncated to GitHub's limit"] += 1


def _remove_unused_rules(run: Json, descriptors: Descriptors, changes: Counter[str]) -> None:
    """Move the rules that results use to the driver, remove the others, and refer to all by id."""
    used = {
        id(rule): rule
        for result in run["results"]
        if (rule := descriptors.find_descriptor(build_rule_reference(result))[0])
    }
    rules = list({rule.get("id"): rule for rule in used.values()}.values())
    objects = collect_objects([run], "run")
    for reference, kind in list(descriptors.iter_references(objects)):
        descriptor, component = descriptors.find_descriptor(reference, kind)
        if kind == "rules" or any(component is extension for extension in descriptors.extensions):
            name = reference.get("id", descriptor.get("id", "unknown"))
            reference.clear()
            reference["id"] = name
    for result in run["results"]:
        result.pop("ruleIndex", None)
    for component in descriptors.components:
        changes["unused rules removed to fit GitHub's limit"] += len(component.pop("rules", ()))
        component.get("associatedComponent", {}).pop("index", None)
    changes["unused rules removed to fit GitHub's limit"] -= len(rules)
    descriptors.driver["rules"] = rules
    _truncate_list(descriptors.extensions, limits.MAX_EXTENSIONS, "extensions", changes)


def _enforce_run_limit(log: Json, changes: Counter[str]) -> None:
    if len(log["runs"]) > limits.MAX_RUNS:
        log["runs"].sort(key=lambda run: _get_sort_key(run["results"][0]) if run["results"] else 2)
        for run in log["runs"][limits.MAX_RUNS :]:
            changes[
                f"runs of {limits.get_tool_and_category(run)[0]} removed to fit the limit of"
                f" {limits.MAX_RUNS} tools"
            ] += 1
            _count_removed_results(run["results"], "with their run", changes)
        del log["runs"][limits.MAX_RUNS :]


def _enforce_size_limit(log: Json, changes: Counter[str]) -> None:
    size = limits.measure_upload_size(log)
    if size > limits.MAX_GZIPPED_BYTES:  # First remove the data that GitHub never displays.
        for run in log["runs"]:
            timeline = run.get("properties", {}).pop("diagnostics", None)
            changes["timelines removed to fit 10 MB"] += timeline is not None
            for index, artifact in enumerate(run.get("artifacts", ())):
                if artifact.get("contents"):
                    # Leave a marker, so that artifacts that differed only in content stay unique.
                    changes["embedded files removed to fit 10 MB"] += 1
                    artifact["contents"] = {"properties": {"leftOut": index}}
        size = limits.measure_upload_size(log)
    ranked = sorted((result for run in log["runs"] for result in run["results"]), key=_get_sort_key)
    while size > limits.MAX_GZIPPED_BYTES and ranked:
        retained_count = int(len(ranked) * 0.98 * limits.MAX_GZIPPED_BYTES / size)
        _count_removed_results(ranked[retained_count:], "to fit 10 MB", changes)
        del ranked[retained_count:]
        retained_ids = set(map(id, ranked))
        for run in log["runs"]:
            set_results(run, [result for result in run["results"] if id(result) in retained_ids])
        size = limits.measure_upload_size(log)
