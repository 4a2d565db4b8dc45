"""Recording of the program's child processes. A forked child inherits the recording."""

__lazy_modules__ = ["shutil"]

import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any, override

from diagnostics.core.notifications import SUPPRESS_ERRORS, Notification
from diagnostics.core.recorder import get_current_recorder
from diagnostics.core.state import is_recording_suspended
from diagnostics.core.unhandled import record_unhandled
from diagnostics.instrumentation.patching import (
    Function,
    Instrumentation,
    Instrumentor,
    Patch,
    drop_catching_frame,
)
from diagnostics.rules.builtin import CANNOT_HOOK
from diagnostics.runner.job import JobDirectory
from diagnostics.storage.output import Output
from diagnostics.storage.terminations import is_running

_JOIN_SCRIPT = str(Path(__file__).with_name("join.py"))
_SUBINTERPRETER_TEXT = (
    "Could not record a subinterpreter that the program created. "
    "To record it, open a DiagnosticContext with an output inside it."
)


class _WorkerBootstrap:
    """Runs `join.py` in the process that unpickles it.

    The pickle references nothing in this library, which that process may be unable to import.
    """

    def __init__(self, directory: JobDirectory, output: Output) -> None:
        self.directory = directory
        self.output = output

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        settings = tuple(self.output.register_worker())
        arguments = str(self.directory.path), settings, sys.path[0]
        return runpy.run_path, (_JOIN_SCRIPT, {"WORKER": arguments})


_INSTRUMENTOR = Instrumentor[_WorkerBootstrap]("multiprocessing")


def record_workers(directory: JobDirectory, output: Output) -> Instrumentation:
    """Return a context manager in which `multiprocessing` workers of any start method are recorded.

    It also records the signals that the program sends to its children, and their exit statuses.
    """
    return _INSTRUMENTOR.instrument(_WorkerBootstrap(directory, output))


def record_subprocesses(directory: JobDirectory) -> None:
    """Make each Python process that inherits the environment run `join.py` at startup."""
    directory.site_directory.mkdir()
    shutil.copy(_JOIN_SCRIPT, directory.site_directory / "sitecustomize.py")
    paths = str(directory.site_directory), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _wrap_get_preparation_data(patch: Patch) -> Function:
    """Return a wrapper that adds the bootstrap objects to the data sent to a spawned worker."""

    def get_preparation_data(*args: Any, **kwargs: Any) -> Any:
        try:
            data = patch.original(*args, **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise
        if is_recording_suspended():
            return data
        return data | {"diagnostics": list(_INSTRUMENTOR.get_all_settings())}

    return get_preparation_data


def _wrap_bootstrap(patch: Patch) -> Function:
    """Return a wrapper that records an exception from `Process.run`.

    `multiprocessing` prints that exception without calling `sys.excepthook`.
    """

    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        original_run = process.run

        def run() -> None:
            try:
                original_run()
            except Exception as exception:
                drop_catching_frame(exception)
                for worker_bootstrap in (
                    () if is_recording_suspended() else _INSTRUMENTOR.get_all_settings()
                ):
                    with SUPPRESS_ERRORS:
                        detail = f"it ended the process {process.name}"
                        # Its passes may have recorded the exception in the program's context.
                        recorder = get_current_recorder() or worker_bootstrap.output.recorder
                        record_unhandled(recorder, exception, detail=detail)
                raise

        with SUPPRESS_ERRORS:
            process.run = run
        return patch.original(process, *args, **kwargs)

    return bootstrap


def _wrap_kill(patch: Patch) -> Function:
    """Return a wrapper of `os.kill` or `os.killpg` that records each signal to another process."""

    def kill(process_id: int, signal_number: int, /) -> None:
        was_running = (
            type(process_id) is int and bool(signal_number) and is_running(abs(process_id))
        )
        try:
            patch.original(process_id, signal_number)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise
        for bootstrap in (
            _INSTRUMENTOR.get_all_settings() if signal_number and process_id != os.getpid() else ()
        ):
            with SUPPRESS_ERRORS:
                bootstrap.directory.record_signal(abs(process_id), int(signal_number), was_running)

    return kill


def _wrap_reap(patch: Patch) -> Function:
    """Return a wrapper that records the exit status, for a method that may set `returncode`."""

    def reap(process: Any, *args: Any, **kwargs: Any) -> Any:
        was_running = process.returncode is None
        try:
            result = patch.original(process, *args, **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise
        if was_running and process.returncode is not None and patch.is_active:
            for bootstrap in _INSTRUMENTOR.get_all_settings():
                with SUPPRESS_ERRORS:
                    bootstrap.directory.record_exit_status(process.pid, process.returncode)
        return result

    return reap


def _wrap_create_interpreter(patch: Patch) -> Function:
    """Return a wrapper that adds a notification, because subinterpreters are not recorded."""

    def create(*args: Any, **kwargs: Any) -> Any:
        for bootstrap in _INSTRUMENTOR.get_all_settings():
            notification = Notification(CANNOT_HOOK, "subinterpreter", _SUBINTERPRETER_TEXT)
            bootstrap.output.recorder.notify(notification)
        try:
            return patch.original(*args, **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise

    return create


_INSTRUMENTOR.wrappers["_interpreters:create"] = _wrap_create_interpreter
if sys.platform != "win32":
    _INSTRUMENTOR.wrappers |= {
        "os:kill": _wrap_kill,
        "os:killpg": _wrap_kill,
        "subprocess:Popen._handle_exitstatus": _wrap_reap,
        "multiprocessing.popen_fork:Popen.poll": _wrap_reap,
        "multiprocessing.popen_forkserver:Popen.poll": _wrap_reap,
    }
_INSTRUMENTOR.wrappers["multiprocessing.spawn:get_preparation_data"] = _wrap_get_preparation_data
_INSTRUMENTOR.wrappers["multiprocessing.process:BaseProcess._bootstrap"] = _wrap_bootstrap
