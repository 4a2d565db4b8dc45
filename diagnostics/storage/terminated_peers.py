"""Ranks and workers that their launcher terminated because another process had failed."""

__lazy_modules__ = ["diagnostics.storage.to_sarif.run"]

from diagnostics.rules.builtin import PROCESS_STOPPED
from diagnostics.rules.rule import SARIF_NAMES
from diagnostics.sarif import messages
from diagnostics.sarif.types import Json
from diagnostics.storage.to_sarif.run import ensure_rule_index


def mark_terminated_peers(runs: list[Json]) -> None:
    """If one of `runs` failed by itself, mark the runs that ended by SIGTERM as stopped.

    A worker whose parent has a successful run is marked too. Otherwise an external process may have
    terminated the whole job, so the terminations remain errors.
    """
    terminated = [run for run in runs if _find_sigterm_result(run) is not None]
    failed = [run for run in runs if _has_failed(run)]
    successful_process_ids = [
        invocation.get("processId")
        for run in (runs if terminated else ())
        for invocation in run.get("invocations") or ()
        if invocation.get("executionSuccessful")
    ]
    for run in terminated:
        parent_process_id = run["properties"]["diagnostics"]["failure"].get("parentProcessId")
        if len(failed) > len(terminated) or (
            parent_process_id is not None and parent_process_id in successful_process_ids
        ):
            _mark_as_stopped(run)


def _has_failed(run: Json) -> bool:
    return any(
        invocation.get("executionSuccessful") is False
        for invocation in run.get("invocations") or ()
    )


def _find_sigterm_result(run: Json) -> Json | None:
    """Return the result that says that `run` ended by SIGTERM, or None.

    `run` may come from any tool, and have any value under the `diagnostics` key.
    """
    try:
        failure = run["properties"]["diagnostics"]["failure"]
        result: Json = run["results"][failure["result"]]
        return result if failure["terminated"] is True and _has_failed(run) else None
    except LookupError, TypeError:
        return None


def _mark_as_stopped(run: Json) -> None:
    result, properties = _find_sigterm_result(run), run["properties"]["diagnostics"]
    assert result is not None
    logical_locations = [
        logical_location
        for location in result.get("locations", ())
        for logical_location in location.get("logicalLocations", ())
    ]
    paths = [
        logical_location.get("fullyQualifiedName")
        for logical_location in logical_locations
        if logical_location.get("kind") == "pass"
    ]
    text = PROCESS_STOPPED.format_message(path=paths[0]) if paths else "The process was stopped."
    result.update(
        ruleId=PROCESS_STOPPED.id,
        ruleIndex=ensure_rule_index(run, PROCESS_STOPPED),
        level=SARIF_NAMES[PROCESS_STOPPED.level],
        message=messages.build_message(text),
    )
    del properties["failure"]
    properties["stopped"] = run["invocations"][0]["executionSuccessful"] = True
