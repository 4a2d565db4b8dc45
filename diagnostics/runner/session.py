"""The recording of one process of the program, from before its first line until its exit."""

import atexit
import contextlib
import contextvars
import logging
import os
import sys
import threading
from typing import Any

from diagnostics.context import DiagnosticContext
from diagnostics.core import environment
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.options import DiagnosticOptions, Verbosity
from diagnostics.core.recorder import Recorder, get_current_recorder, get_recorder
from diagnostics.core.state import PROCESS, Scope, register_fork_hook
from diagnostics.core.unhandled import record_uncaught, record_unhandled
from diagnostics.integrations.logging import instrument_logging
from diagnostics.runner import children, pytest_attribution
from diagnostics.runner.job import TOOL_NAME, JobDirectory
from diagnostics.runner.plugins import Plugins
from diagnostics.storage import exit_status, stack_dumps
from diagnostics.storage.check_tally import get_tally
from diagnostics.storage.log_file import save_runs
from diagnostics.storage.output import Output, WorkerSettings, generate_default_path, get_output
from diagnostics.storage.propagated_runs import PropagatedRuns


class Session:
    """Records one process, and saves each of its runs as a shard for the supervisor to merge."""

    def __init__(self, directory: JobDirectory) -> None:
        self.job = job = directory.read_job()
        self._directory = directory
        self._initial_sys_path = list(sys.path)
        self._initial_modules = {
            name: module for name, module in sys.modules.items() if name != "__main__"
        }
        self._exit_stack = contextlib.ExitStack()
        # The context is entered here as well as around the main code, so that it stays open for
        # threads and exit handlers.
        self._variable_context = contextvars.Context()
        level = logging.DEBUG if job.verbose else logging.INFO
        options = DiagnosticOptions(
            level, rtol=job.rtol, atol=job.atol, reproducers=job.reproducers
        )
        self._context: DiagnosticContext[Any] = DiagnosticContext(TOOL_NAME, job.version, options)
        self._recorder = recorder = get_recorder(self._context)
        recorder.output = self._output = Output(job.output, recorder, save=None)
        self._output.shared_directory, self._output.has_spawned_workers = directory, True
        self._propagated_runs = PropagatedRuns(recorder, spill=self._save_shard)

    def start_as_main(self) -> DiagnosticContext[Any]:
        """Start recording the main process, and return the context to enter around its code."""
        self._output.run = self._directory.main_run
        self._start_recording()
        if self.job.check_outputs:
            get_tally(self._recorder).mark_requested()
        if self.job.children:
            children.record_subprocesses(self._directory)
        return self._context

    def start_as_child(self, settings: WorkerSettings | None) -> None:
        """Start recording a child, into the run in `settings` or, for None, a new run."""
        if settings is None:
            exit_status.start_monitoring(None)
        else:
            self._output.join_run(settings)
        self._start_recording()

    def _start_recording(self) -> None:
        job, directory, recorder = self.job, self._directory, self._recorder
        get_tally(
            recorder
        ).requires_comparison = False  # The supervisor checks the totals of all runs.
        PROCESS.context_open_hooks.append(self._add_run)
        if job.transform_limit is not None:
            from diagnostics.runner.transform_log import TransformLog

            transform_log = TransformLog(directory.path, job.transform_limit, job.records_skips)
            PROCESS.transform_listener = transform_log.add_transform
        options = job.check_calls, job.min_cosine, job.generate_inputs
        if job.inputs or any(option is not None for option in options):
            from diagnostics.checking import CheckSettings, InputFiles, RunDefaults

            RunDefaults.settings = CheckSettings(False, False, InputFiles(job.inputs), *options)
        verbosity = Verbosity(self._context.options, environment.LOG.get())
        PROCESS.set_fallback_scope(Scope(recorder, verbosity))
        for context_manager in (
            self._context,
            instrument_logging([], verbose=job.verbose),
            children.record_workers(directory, self._output),
            pytest_attribution.record_tests(directory),
            Plugins(job, recorder),
        ):
            # `ExitStack.enter_context` imports `inspect` in Python 3.15, which is slow.
            self._variable_context.run(context_manager.__enter__)
            self._exit_stack.callback(context_manager.__exit__, None, None, None)
        _install_thread_excepthook(recorder)
        stack_dumps.enable_crash_dumps(str(directory.get_stack_dump_path(os.getpid())))
        register_fork_hook(
            lambda: stack_dumps.redirect_dumps(str(directory.get_stack_dump_path(os.getpid())))
        )
        atexit.register(self._save_at_exit)  # Registered first, so it runs last.

    def _is_worker(self) -> bool:
        return self._output.is_child

    def _add_run(self, recorder: Recorder) -> None:
        """Include the run of `recorder` in the log. Called whenever a context opens."""
        if recorder is self._recorder:
            return
        output = get_output(recorder)
        if output is None and self._has_separate_log_directory():
            recorder.output = output = Output(generate_default_path(recorder), recorder)
        if output is not None and self._is_worker():
            return
        if output is None:
            # A worker runs no exit handlers, so it saves each run when its context closes.
            on_close = (lambda _: self._save_shard(recorder)) if self._is_worker() else None
            recorder.output = output = Output(self.job.output, recorder, on_close)
        output.shared_directory = self._directory
        if not self._is_worker():
            with (
                SUPPRESS_ERRORS
            ):  # If the run is reopened, its journals have all that its old shard had.
                self._directory.get_shard_path(output.run).unlink(missing_ok=True)
                self._propagated_runs.add_run(recorder)

    def _has_separate_log_directory(self) -> bool:
        """Return whether `DIAGNOSTICS_DIR` is set, and is not the directory of the job's log.

        A context's own log in the same directory would duplicate each result there.
        """
        directory, job_log_directory = environment.DIR.get(), os.path.dirname(self.job.output)
        return bool(directory) and os.path.realpath(directory) != os.path.realpath(
            job_log_directory
        )

    def _save_shard(self, recorder: Recorder) -> None:
        output = get_output(recorder)
        assert output is not None
        pytest_attribution.attribute_results([recorder], self._directory)
        save_runs(
            [recorder], self.job.output, shard_path=self._directory.get_shard_path(output.run)
        )

    def _save_at_exit(self) -> None:
        """Save each run as a shard. If this fails, the supervisor uses the journals."""
        with contextlib.suppress(Exception):
            record_uncaught(self._recorder)
            exit_status.apply_exit_status(self._recorder, is_supervised=True)
            self._variable_context.run(self._exit_stack.close)
            PROCESS.set_fallback_scope(None)
            if self._is_worker():
                return
            # The program's modules must not shadow those that saving imports.
            sys.path[:0] = self._initial_sys_path
            sys.modules.update(self._initial_modules)
            for recorder in self._recorder, *self._propagated_runs.list_in_memory():
                recorder.merge_worker_journals()
                self._save_shard(recorder)


def _install_thread_excepthook(recorder: Recorder) -> None:
    """Record each exception that terminates a thread, and then call the previous hook."""
    previous_hook = threading.excepthook

    def excepthook(hook_arguments: threading.ExceptHookArgs) -> None:
        with contextlib.suppress(Exception):
            if isinstance(hook_arguments.exc_value, Exception):
                detail = f"it ended the thread {threading.current_thread().name}"
                # Its passes may have recorded the exception in the only context that is open.
                record_unhandled(
                    get_current_recorder() or recorder, hook_arguments.exc_value, detail=detail
                )
        previous_hook(hook_arguments)

    threading.excepthook = excepthook
