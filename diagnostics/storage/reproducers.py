"""The reproducers next to a log: copying those of this run, and removing those of earlier runs."""

import json
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from diagnostics.core.notifications import SUPPRESS_ERRORS, ExceptionGuard
from diagnostics.core.recorder import Recorder
from diagnostics.core.reproducer_directories import (
    DIRECTORY_SUFFIX,
    create_numbered_directory,
    remove_manifest_files,
)
from diagnostics.core.source_files import to_absolute_path
from diagnostics.rules.builtin import CALLBACK_FAILED
from diagnostics.sarif.io import read_source, stat_or_none, suppress_system_errors

_REPRODUCER = rb'"reproducer":\s*("(?:[^"\\]|\\.)*")'
_CLOCK_TICK_NS = 20_000_000  # File timestamps lag the system clock by up to this much.


def copy_next_to_log(log_path: str, recorder: Recorder) -> dict[str, str]:
    """Return each reproducer's path relative to the log's directory, keyed by its absolute path.

    Reproducers in the temporary directory of `recorder` are first copied next to `log_path`.
    """
    paths = {}
    for name in recorder.reproducers.copy():
        directory = Path(name)
        with ExceptionGuard(recorder.notify, CALLBACK_FAILED, "Writing a reproducer"):
            if str(directory.parent) == recorder.temporary_directory:
                import shutil

                destination = create_numbered_directory(
                    Path(_get_root_directory(log_path)), directory.name.partition("-")[2]
                )
                directory = Path(shutil.copytree(directory, destination, dirs_exist_ok=True))
            log_directory = Path(log_path).parent
            is_same_drive = directory.drive == log_directory.drive
            paths[name] = Path(
                os.path.relpath(directory, log_directory) if is_same_drive else directory
            ).as_posix()
    return paths


def list_referenced(log_path: str) -> set[str]:
    """Return the relative paths in its reproducer directory that the log references."""
    root = _get_root_directory(log_path)
    with SUPPRESS_ERRORS:  # If the log is unreadable, none of its reproducers is removed.
        if stat_or_none(root) is not None:
            paths = map(json.loads, re.findall(_REPRODUCER, read_source(log_path)))
            root_name = os.path.basename(root)
            return {path for path in paths if posixpath.dirname(path) == root_name}
    return set()


def reset_access_times(log_path: str) -> None:
    """Before a program runs, reset access times so that `remove_unused` can detect reads.

    With `relatime`, the usual mount option, a read updates the access time only if that is not
    later than the modification time.
    """
    root = _get_root_directory(log_path)
    for path in Path(root).glob("*/*") if stat_or_none(root) else ():
        with suppress_system_errors():
            modified_ns = path.stat().st_mtime_ns
            os.utime(path, ns=(modified_ns, modified_ns))


def remove_unused(log_path: str, paths: set[str], arguments: Sequence[str], since_ns: int) -> None:
    """Remove the reproducers at `paths`, unless `arguments` name them or they were read.

    Only reads since the Unix time `since_ns` count.
    """
    for path in paths:
        with SUPPRESS_ERRORS:
            directory = Path(log_path).parent / path
            if not _is_in_use(directory, arguments, since_ns):
                remove_manifest_files(directory)


def remove_abandoned(recorder: Recorder) -> None:
    """Remove the saved inputs of passes that were open at a crash but did not cause it."""
    for directory in recorder.abandoned_reproducers - recorder.reproducers:
        remove_manifest_files(Path(directory))


def _is_in_use(directory: Path, arguments: Sequence[str], since_ns: int) -> bool:
    relative_path = f"{directory.parent.name}/{directory.name}/"
    argument_paths = (
        f"{to_absolute_path(argument)}/".replace(os.sep, "/")
        for argument in (os.curdir, *arguments)
    )
    if any(relative_path in argument for argument in argument_paths):
        return True
    statuses = (path.stat() for path in directory.iterdir() if not path.name.startswith("."))
    return any(
        status.st_atime_ns > max(status.st_mtime_ns, since_ns - _CLOCK_TICK_NS)
        for status in statuses
    )


def _get_root_directory(log_path: str) -> str:
    return log_path + DIRECTORY_SUFFIX
