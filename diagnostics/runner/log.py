"""Assembly of the log from the shards of saved runs and the journals of unsaved ones."""

__lazy_modules__ = ["diagnostics.storage.log_file"]

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from diagnostics.rules.builtin import CANNOT_HOOK, PROCESS_STOPPED
from diagnostics.runner.job import TOOL_NAME, JobDirectory
from diagnostics.sarif.errors import UnreadableError
from diagnostics.sarif.io import write_atomically
from diagnostics.sarif.schema import SCHEMA_URI, require_valid
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import encode_json, encode_log
from diagnostics.storage import reproducers
from diagnostics.storage.journal import files
from diagnostics.storage.log_file import save_runs
from diagnostics.storage.snapshots import get_snapshot_directory, remove_stale_snapshots
from diagnostics.storage.terminations import Termination


def collect_runs(
    directory: JobDirectory,
    output: str,
    main_process_id: int,
    get_termination: Callable[[int], Termination],
) -> list[Json]:
    """Return the runs for the log: those of `main_process_id` first, then the others by rank.

    Empty runs of other processes are omitted.
    """
    saved_runs = {shard_path.stem for shard_path in directory.list_shards()}
    unsaved_journals = [
        directory.resolve_link(str(link), output)
        for link in directory.list_journals()
        if files.parse_name(link.name)[1] not in saved_runs
    ]
    runs = [
        json.loads(shard_path.read_bytes())["runs"][0] for shard_path in directory.list_shards()
    ]
    if unsaved_journals:
        runs += _recover_from_journals(unsaved_journals, directory, output, get_termination)

    def get_sort_key(run: Json) -> tuple[object, ...]:
        invocation, rank = run["invocations"][0], run["properties"]["diagnostics"].get("rank", -1)
        is_main = invocation["processId"] == main_process_id
        is_session_run = run["tool"]["driver"]["name"] == TOOL_NAME
        return not is_main, not (is_main and is_session_run), rank, invocation["startTimeUtc"]

    return [
        run
        for run in sorted(runs, key=get_sort_key)
        if run["invocations"][0]["processId"] == main_process_id or _has_content(run)
    ]


def write_log(runs: list[Json], path: str, arguments: Sequence[str], start_unix_ns: int) -> Json:
    """Validate the log that consists of `runs`, write it to `path` and return it.

    The snapshots and reproducers of the previous log are removed, except for reproducers that the
    program's `arguments` name or that it has read since `start_unix_ns`.
    """
    log = {"$schema": SCHEMA_URI, "version": "2.1.0", "runs": runs}
    require_valid(log)
    data, previous_reproducers = b"".join(encode_log(log)), reproducers.list_referenced(path)
    write_atomically(path, [data])
    remove_stale_snapshots(get_snapshot_directory(path), lambda name: name.encode() in data)
    stale_reproducers = {name for name in previous_reproducers if encode_json(name) not in data}
    reproducers.remove_unused(path, stale_reproducers, arguments, start_unix_ns)
    return log


def remove_journals(directory: JobDirectory, output: str) -> None:
    """Once the log is written, remove the journals next to `output` whose writers have exited."""
    for link in directory.list_journals():
        journal_path = output + str(link).removeprefix(directory.journal_prefix)
        if not files.has_running_writer(journal_path):
            files.remove_file(journal_path)


def _recover_from_journals(
    paths: list[str],
    directory: JobDirectory,
    output: str,
    get_termination: Callable[[int], Termination],
) -> list[Json]:
    """Return the SARIF runs that are recovered from the journals at `paths`."""
    from diagnostics.runner.pytest_attribution import attribute_results
    from diagnostics.storage.journal.reader import JournalFile
    from diagnostics.storage.journal.recovery import recover_runs

    journals = []
    for path in paths:
        # The process had not written the header yet.
        with contextlib.suppress(UnreadableError, OSError):
            journals.append(JournalFile(path))
    recorders = [run.recorder for run in recover_runs(journals, get_termination)]
    attribute_results(recorders, directory)
    # Not in `directory`, because a full disk there may be why the run was not saved.
    runs, shard_path = [], Path(f"{output}.{files.generate_token()}.part")
    try:
        for recorder in recorders:
            save_runs([recorder], output, shard_path=shard_path)
            runs.append(json.loads(shard_path.read_bytes())["runs"][0])
    finally:
        files.remove_file(str(shard_path))
    return runs


def _has_content(run: Json) -> bool:
    """Return whether `run` is worth saving. Most subprocesses of a program record nothing."""
    properties, invocation = run["properties"]["diagnostics"], run["invocations"][0]
    has_checks = any(properties.get("checks", {}).values())
    has_results = any(result["ruleId"] != PROCESS_STOPPED.id for result in run["results"])
    has_records = (
        has_results or has_checks or properties.get("passes") or properties.get("counters")
    )
    notifications = invocation.get("toolExecutionNotifications", ())
    has_hook_failures = any(
        notification.get("descriptor", {}).get("id") == CANNOT_HOOK.id
        for notification in notifications
    )
    return bool(
        has_records
        or has_hook_failures
        or "rank" in properties
        or not invocation["executionSuccessful"]
    )
