"""Recovery of runs from journals, after a crash or to merge the records of worker processes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import JOURNAL_INCOMPLETE
from diagnostics.sarif.errors import UnreadableError
from diagnostics.sarif.io import stat_or_none
from diagnostics.storage.journal import files
from diagnostics.storage.journal.crashes import report_termination
from diagnostics.storage.journal.reader import JournalFile
from diagnostics.storage.journal.replay import Replay
from diagnostics.storage.terminations import Termination

# Maps a process id to what `diagnostics run` observed of that process's termination.
TerminationLookup = Callable[[int], Termination]


class RecoveredRun(NamedTuple):
    recorder: Recorder
    crash_result: Diagnostic | None
    """The result that says where the run's process crashed or was stopped, if there is one."""
    warnings: list[str]
    """Messages for the user about damaged or unfinished journals."""


def recover_runs(
    journals: Iterable[JournalFile],
    get_termination: TerminationLookup | None = None,
    *,
    is_parent_alive: bool = False,
) -> list[RecoveredRun]:
    """Return one run for each context in `journals`, including the records of its workers.

    `is_parent_alive` means that the caller is the parent of the processes that wrote the journals.
    """
    journals_by_run: dict[str, list[JournalFile]] = {}
    for journal in sorted(journals, key=_get_replay_order):
        journals_by_run.setdefault(journal.header["run"], []).append(journal)
    replays_by_run = [_replay_run(run_journals) for run_journals in journals_by_run.values()]
    crash_results = _report_terminations(
        [replay for replays in replays_by_run for replay in replays],
        get_termination,
        is_parent_alive,
    )
    runs = []
    for replays in replays_by_run:
        main_replay, recorder = replays[0], replays[0].recorder
        recorder.end_ns = max(1, *(replay.latest_ns for replay in replays))
        has_crashed = (
            main_replay in crash_results
            and get_record(crash_results[main_replay]).is_active_error()
        )
        recorder.is_successful = not (main_replay.has_failed or has_crashed)
        warnings = [warning for replay in replays for warning in replay.warnings]
        runs.append(RecoveredRun(recorder, crash_results.get(main_replay), warnings))
    return runs


class WorkerJournals:
    """Merges the journals of a run's worker processes into `recorder`, each entry once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._running_replays: dict[str, Replay] = {}
        self.finished_paths: set[str] = set()
        """The journals that have been merged to their end."""
        self.merged_sizes: dict[str, int] = {}
        """For each running worker's journal, its size in bytes when it was last merged."""

    def merge(
        self, paths: Iterable[str], get_termination: TerminationLookup | None
    ) -> list[Recorder]:
        """Merge the new entries of the journals at `paths`.

        Return the runs of the contexts that the workers opened with `propagate=True`.
        """
        recorder, child_journals, propagated_journals, running_count = self._recorder, [], [], 0
        pending_paths = set(paths) - self.finished_paths
        if recorder.end_ns is None and all(map(self._is_up_to_date, pending_paths)):
            return []
        for journal in _open_journals(pending_paths):
            if journal.header["isChild"]:
                child_journals.append(journal)
            elif files.has_running_writer(journal.path):
                running_count += 1
            else:
                propagated_journals.append(journal)
        if child_journals:
            running_count += self._merge_child_journals(child_journals, get_termination)
        _update_running_notification(recorder, running_count)
        self.finished_paths.update(journal.path for journal in propagated_journals)
        return [
            run.recorder
            for run in recover_runs(propagated_journals, get_termination, is_parent_alive=True)
        ]

    def _is_up_to_date(self, path: str) -> bool:
        """Return whether the worker is running, and has appended nothing since the last merge."""
        status = stat_or_none(path)
        return bool(
            status
            and status.st_size == self.merged_sizes.get(path)
            and files.has_running_writer(path)
        )

    def _merge_child_journals(
        self, journals: list[JournalFile], get_termination: TerminationLookup | None
    ) -> int:
        """Merge `journals`, and return how many of their workers have records and still run."""
        recorder, finished = self._recorder, []
        existing = [*recorder.diagnostics, *(pass_.diagnostic for pass_ in recorder.passes)]
        diagnostics_by_id = {
            journal_id: diagnostic
            for diagnostic in existing
            if (journal_id := get_record(diagnostic).journal_id) is not None
        }
        for journal in sorted(journals, key=_get_replay_order):
            status = stat_or_none(journal.path)
            if (replay := self._running_replays.pop(journal.path, None)) is None:
                replay = Replay(journal, recorder, diagnostics_by_id, is_resumable=True)
            else:
                replay.replay_new_entries()
            if replay.is_running:
                self._running_replays[journal.path] = replay
                self.merged_sizes[journal.path] = status.st_size if status else 0
            else:
                finished.append(replay)
                self.finished_paths.add(journal.path)
                self.merged_sizes.pop(journal.path, None)
        _report_terminations(finished, get_termination, is_parent_alive=True)
        if recorder.failures.pool_results:
            # Only a replayed record has no recorder.
            replayed = [
                diagnostic
                for diagnostic in recorder.diagnostics
                if get_record(diagnostic).recorder is None
            ]
            recorder.failures.merge_worker_results(replayed, recorder)
        return sum(replay.last_active is not None for replay in self._running_replays.values())


def _open_journals(paths: Iterable[str]) -> list[JournalFile]:
    journals = []
    for path in sorted(paths):
        try:
            journals.append(JournalFile(path))
        except (UnreadableError, OSError) as error:  # The header is not written yet.
            reraise_interruption(error)
    return journals


def _update_running_notification(recorder: Recorder, count: int) -> None:
    """Replace the notification that `count` workers are still running, or remove it for 0."""
    recorder.notifications.pop((JOURNAL_INCOMPLETE.id, "running"), None)
    if count:
        text = (
            f"Child processes still running: {count}. Their later records are not in this "
            "log, but in their journals: see `diagnostics recover`."
        )
        recorder.add_notification(Notification(JOURNAL_INCOMPLETE, "running", text))


def _get_replay_order(journal: JournalFile) -> tuple[int, bool, int]:
    """Return a sort key that puts the journal of a parent before those of its workers."""
    return journal.header["startUnixNs"], journal.header["isChild"], journal.header["startNs"]


def _replay_run(journals: list[JournalFile]) -> list[Replay]:
    """Replay the `journals` of one run, parent first, into a new recorder."""
    header = journals[0].header
    uri = header.get("informationUri")
    recorder = Recorder(header["name"], header["version"], uri, header["sourceRoot"])
    recorder.host, recorder.process_id = header["host"], int(header["processId"])
    recorder.rank = None if header.get("rank") is None else int(header["rank"])
    recorder.start_ns, recorder.start_unix_ns = 0, int(header["startUnixNs"])
    diagnostics_by_id: dict[int, Diagnostic] = {}
    return [Replay(journal, recorder, diagnostics_by_id) for journal in journals]


def _report_terminations(
    replays: list[Replay], get_termination: TerminationLookup | None, is_parent_alive: bool
) -> dict[Replay, Diagnostic]:
    """Group `replays` by process, and return the results that describe how each one terminated."""
    replays_by_process: dict[object, list[Replay]] = {}
    for replay in replays:
        header = replay.journal.header
        # In containers, unrelated runs have the same process id. Only `diagnostics run` knows that
        # all journals belong to one job.
        process_token = None if get_termination else header.get("processToken", header["run"])
        replays_by_process.setdefault(
            (header["host"], replay.process_id, process_token), []
        ).append(replay)
    results: dict[Replay, Diagnostic] = {}
    for process_replays in replays_by_process.values():
        results |= report_termination(
            process_replays,
            get_termination(process_replays[0].process_id) if get_termination else None,
            is_parent_alive,
        )
    return results
