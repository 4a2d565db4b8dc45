"""The verdicts that need all runs and all exit statuses, which only the supervisor has."""

__lazy_modules__ = ["diagnostics.core.standalone_result", "diagnostics.storage.to_sarif.run"]

from collections.abc import Callable

from diagnostics.core.diagnostic import create_diagnostic, get_record
from diagnostics.core.locations import Location
from diagnostics.core.options import DEFAULT_VERBOSITY
from diagnostics.core.source_files import to_absolute_path
from diagnostics.core.standalone_result import build_standalone_run
from diagnostics.rules.builtin import JOURNAL_STOPPED, NOTHING_CHECKED, PROCESS_DIED, RUN_STOPPED
from diagnostics.runner.job import TOOL_NAME, CommandLine, Job
from diagnostics.sarif.types import Json
from diagnostics.storage.terminated_peers import mark_terminated_peers
from diagnostics.storage.terminations import Termination, describe_exit_status
from diagnostics.storage.to_sarif.run import ensure_rule_index

_NOTHING_VERIFIED_TEXT = "--verify was given, but no verifier ran on any pass."


def apply_terminations(runs: list[Json], get_termination: Callable[[int], Termination]) -> None:
    """Update `runs`, so that no process with a nonzero exit status appears to have succeeded."""
    crashed_process_ids = {
        _get_process_id(run) for run in runs if any(map(_is_crash_result, run["results"]))
    }
    for run in runs:
        process_id = _get_process_id(run)
        termination = get_termination(process_id)
        is_session_run = run["tool"]["driver"]["name"] == TOOL_NAME
        if termination.was_stopped and termination.status:
            _mark_as_stopped(run, is_session_run)
        elif is_session_run:
            _report_exit_status(run, termination, process_id in crashed_process_ids)
    mark_terminated_peers(runs)


def _get_process_id(run: Json) -> int:
    return int(run["invocations"][0]["processId"])


def _is_crash_result(result: Json) -> bool:
    return result["ruleId"] in (PROCESS_DIED.id, JOURNAL_STOPPED.id)


def _mark_as_stopped(run: Json, is_session_run: bool) -> None:
    """Mark `run` as stopped by the program, unless it has a failure of its own.

    A signal handler that calls `sys.exit` has obeyed the signal, which is not a failure.
    """
    invocation, properties = run["invocations"][0], run["properties"]["diagnostics"]
    notifications = invocation.get("toolExecutionNotifications", ())
    exit_notifications = [
        notification
        for notification in notifications
        if notification["descriptor"]["id"] == RUN_STOPPED.id
    ]
    if "failure" not in properties and (exit_notifications or is_session_run):
        properties["stopped"] = invocation["executionSuccessful"] = True
        for notification in exit_notifications:
            notification["level"] = "note"


def _report_exit_status(run: Json, termination: Termination, has_crash_result: bool) -> None:
    """Fail `run` with a notification if its results do not already explain a nonzero status."""
    invocation = run["invocations"][0]
    if not termination.status or run["properties"]["diagnostics"].get("stopped"):
        return
    if invocation["executionSuccessful"] or (
        termination.fatal_error and termination.was_killed and not has_crash_result
    ):
        # Native libraries often crash during interpreter shutdown, which is after the save.
        phase = " while Python was shutting down" if termination.was_killed else ""
        text = f"The process {describe_exit_status(termination.status, 'exited')}{phase}."
        notification = {"level": "error", "message": {"text": text}}
        invocation.setdefault("toolExecutionNotifications", []).append(notification)
        invocation["executionSuccessful"] = False


def require_requested_checks(runs: list[Json], job: Job) -> None:
    """Add `nothing-checked` to the first run for each kind of check in `job` that never ran.

    A job that has already failed gets no second error.
    """
    if any(map(_has_failed, runs)):
        return
    property_bags = [run["properties"]["diagnostics"] for run in runs]
    tallies = [properties.get("checks", {}) for properties in property_bags]
    has_compared = any(tally.get("agreed") or tally.get("differed") for tally in tallies)
    if job.check_outputs and not has_compared:
        _add_nothing_checked(runs[0], job.program, NOTHING_CHECKED.format_message())
    if job.verify and not any(properties.get("verified") for properties in property_bags):
        _add_nothing_checked(runs[0], job.program, _NOTHING_VERIFIED_TEXT)


def _has_failed(run: Json) -> bool:
    results = run["results"]
    has_errors = any(
        result["level"] == "error" and "suppressions" not in result for result in results
    )
    return has_errors or not run["invocations"][0]["executionSuccessful"]


def _add_nothing_checked(run: Json, program: CommandLine, message: str) -> None:
    record = get_record(create_diagnostic(DEFAULT_VERBOSITY, NOTHING_CHECKED, None, message))
    record.set_origin(Location(None if program.flag else to_absolute_path(program.name)))
    result = build_standalone_run(record, to_absolute_path())[1]
    run["results"].append(result | {"ruleIndex": ensure_rule_index(run, NOTHING_CHECKED)})
