"""In-memory logs for runs that have only journals, because they crashed or are still running.

A run removes its journal when it saves. A remaining journal can also be from an earlier attempt, in
which case a later log supersedes it.
"""

import copy
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from diagnostics.cli.errors import format_error, print_to_stderr
from diagnostics.cli.file_arguments import is_diagnostics_journal
from diagnostics.sarif.errors import UnreadableError
from diagnostics.sarif.messages import build_label
from diagnostics.sarif.timeline import parse_time
from diagnostics.sarif.types import Json
from diagnostics.storage.journal import files
from diagnostics.storage.journal.reader import JournalFile
from diagnostics.storage.journal.recovery import recover_runs
from diagnostics.storage.to_sarif.run import encode_runs

_EPOCH = datetime.fromtimestamp(0, UTC)


class JournalGroup(NamedTuple):
    """The journal `paths` of one run and its forked children, and the path of its log."""

    log_path: str
    paths: list[str]


def group_journals(journals: Iterable[str]) -> list[JournalGroup]:
    """Group the paths in `journals` by their log path and run id."""
    groups: dict[tuple[str, str], JournalGroup] = {}
    for path in sorted(journals, key=lambda path: path.removesuffix(files.SUFFIX)):
        log_path, run_id = files.parse_name(path)
        groups.setdefault(
            (os.path.realpath(log_path), run_id), JournalGroup(log_path, [])
        ).paths.append(path)
    return list(groups.values())


def recover_unsaved_logs(
    paths: list[str], saved_logs: Mapping[str, Json], max_size: int
) -> dict[str, Json]:
    """Return a log for each process that left journals in `paths`, keyed by its first journal.

    `saved_logs` maps real paths to the logs that can supersede those journals.
    """
    logs: dict[str, Json] = {}
    journals_by_process: dict[tuple[str, str, int], list[JournalFile]] = {}
    for group in group_journals(paths):
        journals, errors = _open_journals(group, max_size)
        if _is_superseded(group, journals, saved_logs):
            continue
        if not journals:
            logs[group.paths[0]] = _create_unknown_run_log(errors[0])
            continue
        for error in errors:
            print_to_stderr(f"{error}; skipped")
        # Recover all contexts of a process together, so that its crash is reported once.
        header = journals[0].header
        key = os.path.dirname(group.log_path), header["host"], header["processId"]
        journals_by_process.setdefault(key, []).extend(journals)
    for journals in journals_by_process.values():
        chunks = encode_runs([run.recorder for run in recover_runs(journals)])
        logs[journals[0].path] = json.loads(b"".join(chunks))
    return logs


def _open_journals(group: JournalGroup, max_size: int) -> tuple[list[JournalFile], list[str]]:
    """Return the readable journals of `group`, and an error message for each unreadable one."""
    journals, errors = [], []
    for path in group.paths:
        try:
            journals.append(JournalFile(path, max_size))
        except (UnreadableError, PermissionError) as error:
            if not is_diagnostics_journal(path):
                raise
            errors.append(format_error(error))
    return journals, errors


def _is_superseded(
    group: JournalGroup, journals: list[JournalFile], saved_logs: Mapping[str, Json]
) -> bool:
    """Return whether one of `saved_logs` was written after the last entry of `journals`.

    Timestamps inside the files take precedence over modification times, which copying resets.
    """
    if any(map(files.has_running_writer, group.paths)):
        return False
    associated_log = saved_logs.get(os.path.realpath(group.log_path))
    invocations = list(_iter_invocations(associated_log or {}))
    if journals:  # `recover` or `merge` may have written this run to a log with another name.
        all_invocations = (other for log in saved_logs.values() for other in _iter_invocations(log))
        invocations += (
            invocation
            for invocation in all_invocations
            if _is_same_run(invocation, journals[0].header)
        )
    if end_us := max(
        (_parse_unix_us(invocation.get("endTimeUtc")) for invocation in invocations), default=0
    ):
        timestamps = itertools.chain.from_iterable(map(_iter_timestamps, journals))
        return bool(journals) and max(timestamps) // 1000 <= end_us
    if associated_log is None:
        return False
    return max(map(os.path.getmtime, group.paths)) <= os.path.getmtime(group.log_path)


def _is_same_run(invocation: Json, header: Json) -> bool:
    """Return whether `invocation` has the host, process id and start time of a journal `header`."""
    process = invocation.get("machine"), invocation.get("processId")
    start_us = _parse_unix_us(invocation.get("startTimeUtc"))
    return (*process, start_us) == (
        header["host"],
        header["processId"],
        header["startUnixNs"] // 1000,
    )


def _iter_invocations(log: Json) -> Iterator[Json]:
    return (
        invocation for run in log.get("runs") or () for invocation in run.get("invocations", ())
    )


def _parse_unix_us(time: str | None) -> int:
    return ((parse_time(time) or _EPOCH) - _EPOCH) // timedelta(microseconds=1)


def _iter_timestamps(journal: JournalFile) -> Iterator[int]:
    """Yield the start time of `journal` and each of its entries' times, in Unix nanoseconds."""
    origin_ns = journal.header["startUnixNs"]
    start_ns_by_id: dict[int, int] = {}
    # Iterate over a copy, because each iteration adds to the journal's count of corrupt lines.
    for entry in itertools.chain([journal.header], copy.deepcopy(journal).read_entries()):
        if entry["kind"] == "end":
            yield origin_ns + start_ns_by_id.pop(entry["id"], 0) + entry["durationNs"]
        elif "startNs" in entry:
            if entry["kind"] == "pass":
                start_ns_by_id[entry["id"]] = entry["startNs"]
            yield origin_ns + entry["startNs"]


def _create_unknown_run_log(reason: str) -> Json:
    """Return a log with one failed run, whose error notification is `reason`.

    An unreadable journal is still evidence that a run started and did not save.
    """
    notification = {"level": "error", "message": build_label(reason)}
    invocation = {"executionSuccessful": False, "toolExecutionNotifications": [notification]}
    run = {"tool": {"driver": {"name": "unknown tool"}}, "invocations": [invocation], "results": []}
    return {"version": "2.1.0", "runs": [run]}
