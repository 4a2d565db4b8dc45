"""The output of a context: its journal while it is open, and its log when it closes.

Every process appends its records to its own journal, and holds that journal's lock until it has
finished. The process that saves the run merges the journals. If no process survives to save it, the
run can be recovered from the journals.

All modules that a save needs are imported when the output is created, because memory or file
descriptors may be exhausted later.
"""

import atexit
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from diagnostics.core import (
    environment,
    pool_exceptions,  # noqa: F401  # A worker may be unable to import it later.
    unhandled,
)
from diagnostics.core.interpreters import IS_MAIN_INTERPRETER
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.recorder import Recorder
from diagnostics.core.state import PROCESS, get_parent_process_id, register_fork_hook
from diagnostics.interruptions import reraise_interruption
from diagnostics.sarif.io import is_stream, stat_or_none, suppress_system_errors
from diagnostics.storage import exit_status, reproducers, stack_dumps
from diagnostics.storage.journal import files
from diagnostics.storage.journal.append_only import AppendOnlyFile
from diagnostics.storage.journal.writer import Journal
from diagnostics.storage.log_file import save_runs
from diagnostics.storage.propagated_runs import collect_recorders, get_propagated_runs
from diagnostics.storage.shared_directory import SharedDirectory

if TYPE_CHECKING:
    from diagnostics.storage.journal.recovery import WorkerJournals

_MAX_CREATE_ATTEMPTS = 5

_OPEN_OUTPUTS: set[Output] = set()
# For each journal of a worker that outlived its context: the size in bytes that has been merged.
_MERGED_SIZES: dict[str, int] = {}
_TEMPORARY_DIRECTORIES: set[str] = set()
_OPEN_MARKERS: set[str] = set()
register_fork_hook(_OPEN_MARKERS.clear)
register_fork_hook(_MERGED_SIZES.clear)
register_fork_hook(_TEMPORARY_DIRECTORIES.clear)


class WorkerSettings(NamedTuple):
    """The settings with which a spawned worker records into its parent's run."""

    path: str
    run: str
    start_ns: int  # All processes of a machine share the `perf_counter_ns` clock.
    start_unix_ns: int
    source_root: str
    shared_directory: str | None
    is_temporary: bool


def get_output(recorder: Recorder) -> Output | None:
    """Return `recorder.output`, which `core` types only by its protocol."""
    return cast(Output | None, recorder.output)


def ensure_worker_destination(recorder: Recorder) -> Output:
    """Return the output next to which the workers of `recorder` write their journals.

    A recorder without an output gets a private temporary directory.
    """
    if recorder.output is None and recorder.temporary_output is None:
        import tempfile

        directory = os.path.join(tempfile.gettempdir(), f"diagnostics-{os.urandom(16).hex()}")
        output = Output(os.path.join(directory, "log"), recorder, save=None)
        output.is_temporary, recorder.temporary_output = True, output
        output.create_open_marker()
    return cast(Output, recorder.output or recorder.temporary_output)


def create_worker_output(recorder: Recorder, settings: WorkerSettings) -> None:
    """In a spawned worker, make `recorder` record into the run that `settings` describes."""
    recorder.output = output = Output(settings.path, recorder, save=None)
    output.join_run(settings)


def generate_default_path(recorder: Recorder) -> str:
    """Return a log path in `DIAGNOSTICS_DIR`, or "" if that variable is not set.

    The path is unique across contexts, processes and hosts.
    """
    if not (directory := environment.DIR.get()):
        return ""
    rank = [] if recorder.rank is None else [f"rank{recorder.rank}"]
    components = [
        recorder.name[:60],
        *rank,
        recorder.host[:60],
        str(os.getpid()),
        files.generate_token(),
    ]
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", "-".join(components)).lstrip(".-")
    return os.path.join(directory, f"{name}.sarif")


def save_log(output: Output) -> None:
    """Write the run of `output`, and the runs that propagated to it, to `output.path`."""
    recorders = collect_recorders(output.recorder)
    if not output.has_forked() or is_stream(output.path):
        save_runs(recorders, output.path)
    else:
        from diagnostics.storage.siblings import save_with_siblings

        save_with_siblings(recorders, output.path)


class Output:
    """The journal and the log of one context.

    `save` is called when the context closes. If it is None, the run is saved later as part of
    another log, and the journal stays on disk.
    """

    def __init__(
        self, path: str, recorder: Recorder, save: Callable[[Output], None] | None = save_log
    ) -> None:
        self.path = path
        self.recorder = recorder
        self.save = save
        if save is save_log and IS_MAIN_INTERPRETER:
            import jsonschema_rs  # noqa: F401
        self.run = files.generate_token()  # The unique run id, shared with workers.
        self.shared_directory: SharedDirectory | None = None  # Set under `diagnostics run`.
        self.is_child = False  # Another process saves this run.
        self.has_spawned_workers = False
        self.is_temporary = False  # `path` is in a private directory, and no log is saved there.
        self._has_registered_workers = False
        # In a worker, the id of the run that this one propagates to.
        self.host_run: str | None = None
        self._initial_fork_count = PROCESS.fork_count
        self._is_inherited = False  # Inherited by fork while the context was closed.
        self._has_delegated_records = False  # The parent saves the records made so far.
        self._owned_journal_suffix: str | None = (
            None  # Set while this output must remove the journal.
        )
        self._workers: WorkerJournals | None = None

    def open(self) -> None:
        """Start or resume the journal, when the context opens."""
        recorder = self.recorder
        _OPEN_OUTPUTS.add(self)
        PROCESS.allocate_memory_reserve()
        if self._is_inherited:
            # If the parent has opened the context since the fork, the parent writes the log.
            self.is_child = files.has_running_writer(
                self._get_journal_prefix() + files.format_suffix(self.run)
            )
            if self._has_delegated_records and not self.is_child:
                recorder.clear_events()
        is_worker = (
            self.is_child or recorder.rank is not None or get_parent_process_id() is not None
        )
        if is_worker and self.shared_directory is None:
            stack_dumps.enable_sigterm_dumps()
        if self.save is save_log and not self.is_child:
            reproducers.reset_access_times(self.path)
        if self._journal is not None and not self._is_inherited:
            self._journal.run_resumed()
        elif self.is_child and not self.has_spawned_workers:
            self._replace_journal()
        else:
            self._replace_journal().start()

    def close(self, exception: BaseException | None) -> None:
        """Save the log, when the context closes.

        A failure is raised if `exception` is None. Otherwise it is added as a note to `exception`,
        which is propagating out of the context.
        """
        if self not in _OPEN_OUTPUTS and sys.is_finalizing():
            return  # The exit handler has already saved it.
        _OPEN_OUTPUTS.discard(self)
        self._has_delegated_records = self.is_child
        if self.is_child:
            self._replace_journal()  # Closing the old journal tells the parent that it is complete.
            return
        if self._journal is not None:
            self._journal.run_ended()
        if self.save is None:
            return
        try:
            self.merge_worker_journals()
            self.save(self)
        except Exception as error:
            reraise_interruption(error)
            if self.save is not save_log:  # The program did not request this save.
                return
            note = f"The diagnostics log {self.path} could not be saved"
            if self._journal is not None and self._journal.path is not None:
                note += f" (`diagnostics recover` can create it from {self._journal.path})"
            if exception is None:
                error.add_note(note)
                raise
            with SUPPRESS_ERRORS:
                exception.add_note(f"{note}: {error}")
        else:
            self._remove_journals_after_save()

    def has_forked(self) -> bool:
        """Return whether this process or an ancestor has forked since the output was created."""
        return PROCESS.fork_count != self._initial_fork_count

    def has_parent_saved(self) -> bool:
        """In a worker, return whether the parent has closed the context and saved any log."""
        if not self.is_child or self.shared_directory is not None:
            return False
        return stat_or_none(self._get_parent_journal_path()) is None

    def create_open_marker(self) -> None:
        """For a temporary output, create an empty file at the path of the parent's journal.

        A worker tests for that path to determine whether the context is still open.
        """
        path = self._get_parent_journal_path()
        _OPEN_MARKERS.add(path)
        with suppress_system_errors():
            self._create_file(path).close()

    def remove_open_marker(self) -> None:
        """Remove the marker before the last merge, so that workers log any later errors."""
        _remove_open_marker(self._get_parent_journal_path())

    def register_worker(self) -> WorkerSettings:
        """Return the settings for a worker process that is about to be spawned."""
        self._has_registered_workers = True
        recorder = self.recorder
        shared_directory = (
            None if self.shared_directory is None else str(self.shared_directory.path)
        )
        return WorkerSettings(
            self.path,
            self._get_journal_run(),
            recorder.start_ns,
            recorder.start_unix_ns,
            recorder.source_root,
            shared_directory,
            self.is_temporary,
        )

    def join_run(self, settings: WorkerSettings) -> None:
        """In a spawned worker, record into the parent's run as a forked worker does."""
        recorder = self.recorder
        self.run, self.is_child, self.is_temporary = settings.run, True, settings.is_temporary
        if settings.shared_directory is not None:
            self.shared_directory = SharedDirectory(settings.shared_directory)
        recorder.start_ns, recorder.start_unix_ns = settings.start_ns, settings.start_unix_ns
        recorder.options.source_root = settings.source_root
        PROCESS.use_child_journal_ids()

    def merge_worker_journals(self) -> None:
        """Merge the new entries of the workers' journals into the recorder."""
        # The search for journals takes time proportional to the size of the directory.
        has_workers = self.has_spawned_workers or self._has_registered_workers or self.has_forked()
        if self.is_child or not has_workers:
            return
        if paths := files.list_worker_journals(self._get_journal_prefix(), self._get_journal_run()):
            from diagnostics.storage.journal.recovery import WorkerJournals

            self._workers = self._workers or WorkerJournals(self.recorder)
            get_termination = None
            if self.shared_directory is not None:
                get_termination = self.shared_directory.read_terminations()
                paths = [self.shared_directory.resolve_link(path, self.path) for path in paths]
            for propagated in self._workers.merge(paths, get_termination):
                get_propagated_runs(self.recorder).add_run(propagated)
        if self.is_temporary:
            self._remove_worker_journals()

    def close_journal(self) -> None:
        """Close the journal's file, which stays on disk until `remove_journals`."""
        journal, self.recorder.journal = self._journal, None
        if journal is not None:
            journal.close()

    def remove_journals(self) -> None:
        """Remove the journals of a run that has been saved or dropped."""
        self.close_journal()  # Windows cannot remove an open file.
        self._remove_worker_journals()
        if self._owned_journal_suffix is not None:
            self._remove_journal(self._owned_journal_suffix)
        self._owned_journal_suffix = None

    def detach_in_child(self) -> None:
        """In a forked child that is not recorded, release the parent's journal and save nothing."""
        if self._journal is not None:
            self._journal.close_in_forked_child()
        self.recorder.journal = self.recorder.output = None
        _OPEN_OUTPUTS.discard(self)

    def reset_after_fork(self, is_open: bool) -> None:
        """In a forked child, replace the parent's journal. `is_open` is the context's state."""
        if is_open:
            self.run = self._get_journal_run()
        self.is_child, self._is_inherited, self._has_delegated_records = True, not is_open, False
        self._owned_journal_suffix = self._workers = None
        if self._journal is not None:
            self._journal.close_in_forked_child()
            self.recorder.journal = None
        if is_open and self.shared_directory is None:
            stack_dumps.enable_sigterm_dumps()
        # Create the file now, so that a crash of an idle worker is detected too.
        if is_open and self.has_spawned_workers:
            self._replace_journal().start()
        elif is_open:
            self._replace_journal()

    @property
    def _journal(self) -> Journal | None:
        return cast(Journal | None, self.recorder.journal)

    def _get_journal_prefix(self) -> str:
        return self.path if self.shared_directory is None else self.shared_directory.journal_prefix

    def _get_parent_journal_path(self) -> str:
        return self.path + files.format_suffix(self.run)

    def _get_journal_run(self) -> str:
        journal = self._journal
        return self.run if journal is None else journal.run

    def _replace_journal(self) -> Journal:
        """Close any current journal, and return a new one whose file is not yet created."""
        self.close_journal()
        if (
            self._owned_journal_suffix is not None
        ):  # The new journal starts with all records of the old one.
            self._remove_journal(self._owned_journal_suffix)
        run = files.generate_token() if self._is_inherited and not self.is_child else self.run
        parent_run = run if self.is_child else self.host_run
        child_id = parent_run and f"{os.getpid()}-{files.generate_token()}"
        suffix = files.format_suffix(parent_run or run, child_id)
        self._owned_journal_suffix = None if self.is_child else suffix
        create_file = functools.partial(self._create_journal_file, suffix)
        self.recorder.journal = journal = Journal(self.recorder, run, create_file, self.is_child)
        return journal

    def _create_journal_file(self, suffix: str) -> AppendOnlyFile:
        if self.shared_directory is not None and self.save is not save_log:
            return self.shared_directory.create_journal(self.path, suffix)
        file = self._create_file(self.path + suffix)
        if self.shared_directory is None:
            stack_dumps.redirect_to_journal(file.path)
        else:
            self.shared_directory.link_journal(file.path, suffix)
        return file

    def _create_file(self, path: str) -> AppendOnlyFile:
        """Create `path` and its directory. The parent may remove an empty temporary directory."""
        for _ in range(_MAX_CREATE_ATTEMPTS - 1):
            try:
                return AppendOnlyFile(path)
            except FileNotFoundError as error:
                reraise_interruption(error)
                mode = 0o700 if self.is_temporary else 0o777
                os.makedirs(os.path.dirname(path), mode, exist_ok=True)
        return AppendOnlyFile(path)

    def _remove_worker_journals(self) -> None:
        if self._workers is None:
            return
        for path in self._workers.finished_paths:
            prefix = (
                self._get_journal_prefix()
                if path.startswith(self._get_journal_prefix())
                else self.path
            )
            self._remove_journal(path.removeprefix(prefix))
            _MERGED_SIZES.pop(path, None)
        if self.shared_directory is None:
            _MERGED_SIZES.update(self._workers.merged_sizes)
        if self.is_temporary and self._workers.merged_sizes:
            _TEMPORARY_DIRECTORIES.add(os.path.dirname(self.path))
        if self.is_temporary:
            with suppress_system_errors():  # It is not empty while a worker is running.
                os.rmdir(os.path.dirname(self.path))

    def _remove_journal(self, suffix: str) -> None:
        """Remove the journal with this `suffix`, and its link unless the supervisor needs that."""
        files.remove_file(self.path + suffix)
        # A run with its own log is also part of the log of `diagnostics run`, which is saved later.
        is_still_needed = self.save is save_log and suffix == self._owned_journal_suffix
        if self.shared_directory is not None and not is_still_needed:
            files.remove_file(self.shared_directory.journal_prefix + suffix)

    def _remove_journals_after_save(self) -> None:
        for propagated in collect_recorders(self.recorder)[1:]:
            output = get_output(propagated)
            if (
                output
                and output.save is None
                and not output.shared_directory
                and propagated.end_ns is not None
            ):
                output.remove_journals()
        self.remove_journals()


@atexit.register
def _save_open_outputs() -> None:
    """At exit, save each context that is still open.

    Such a context closes in a finalizer or never, and a finalizer cannot write files.
    """
    # Outputs that save a log go last, because it may include the runs of the others.
    for output in sorted(_OPEN_OUTPUTS, key=lambda output: output.save is not None):
        with SUPPRESS_ERRORS:  # After a failure, the journal stays on disk.
            recorder = output.recorder
            unhandled.context_closed(recorder)
            exit_status.apply_exit_status(recorder)
            recorder.run_deferred_checks()
            recorder.merge_worker_journals()
            recorder.finish_states()
            output.close(None)
    exit_status.stop_monitoring()
    for path in list(_OPEN_MARKERS):
        _remove_open_marker(path)
    _remove_merged_journals()


def _remove_open_marker(path: str) -> None:
    _OPEN_MARKERS.discard(path)
    files.remove_file(path)
    with suppress_system_errors():  # The directory stays while it has a worker's journal.
        os.rmdir(os.path.dirname(path))


def _remove_merged_journals() -> None:
    """Remove the journals of workers that outlived their context and recorded nothing more."""
    for path, merged_size in _MERGED_SIZES.items():
        directory, status = os.path.dirname(path), stat_or_none(path)
        is_temporary = directory in _TEMPORARY_DIRECTORIES
        is_merged = status is not None and status.st_size == merged_size
        if is_temporary or (is_merged and not files.has_running_writer(path)):
            files.remove_file(path)
        if is_temporary:
            with suppress_system_errors():
                os.rmdir(directory)
