"""Starts recording in a child process, as `sitecustomize` or as a worker's first code.

The child may be any version of Python, with or without this library, and must behave as it would
without this script.
"""

import contextlib
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every child.
if TYPE_CHECKING:
    from typing import Any


def _start_session(
    job_directory: str,
    settings: "tuple[Any, ...] | None",  # noqa: UP037
    program_directory: str,
) -> None:
    """Record this process into the job at `job_directory`, ignoring any failure.

    `settings` holds the fields of `WorkerSettings` for a `multiprocessing` worker, and is None for
    another subprocess.
    """
    startup_modules, original_path = set(sys.modules), sys.path[:]
    # The program may have its own `diagnostics.py`.
    sys.path[:] = [entry for entry in original_path if entry not in ("", program_directory)]
    try:
        with contextlib.suppress(Exception):
            from importlib.util import find_spec

            if find_spec("diagnostics") is None:  # The program is in this library's checkout.
                sys.path.append(program_directory)
            from diagnostics.runner import job, program, session
            from diagnostics.storage.output import WorkerSettings

            session.Session(job.JobDirectory(job_directory)).start_as_child(
                None if settings is None else WorkerSettings(*settings)
            )
            program.unload_shadowed_modules(program_directory, startup_modules)
    finally:
        sys.path[:] = original_path


def _run_as_sitecustomize() -> None:
    """Import the `sitecustomize` that this module shadows, and then start recording."""
    site_directory = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != site_directory]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The shadowed `sitecustomize`, if there is one.
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)
    command = " ".join(getattr(sys, "orig_argv", ()))
    is_recorded_otherwise = "from multiprocessing." in command or _LAUNCH_SCRIPT in command
    if not is_recorded_otherwise:
        is_script = os.path.isfile(sys.argv[0])
        program_directory = (
            os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
        )
        _start_session(os.path.dirname(site_directory), None, program_directory)


_LAUNCH_SCRIPT = os.path.join("diagnostics", "runner", "launch.py")

if __name__ == "sitecustomize":
    _run_as_sitecustomize()
elif "WORKER" in globals():
    _start_session(*globals()["WORKER"])
