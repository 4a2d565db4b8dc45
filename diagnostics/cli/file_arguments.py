"""Expansion of file, directory and glob arguments into the paths of logs and journals."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable

from diagnostics.cli.errors import CommandError
from diagnostics.cli.outputs import EMPTY_PATH_MESSAGE
from diagnostics.sarif.io import LOG_SUFFIXES
from diagnostics.sarif.uris import SNAPSHOT_DIRECTORY_SUFFIX, uri_to_path
from diagnostics.storage.journal.files import FIRST_BYTES, SUFFIX

STDIN = "-"

_SIDECAR_DIRECTORY_SUFFIXES = SNAPSHOT_DIRECTORY_SUFFIX, ".reproducers"


def expand_arguments(
    arguments: Iterable[str], *, output: str | None = None, include_journals: bool = False
) -> list[str]:
    """Return the paths that `arguments` refer to, without duplicates.

    `output` is excluded from the expansion of directories and globs. If `include_journals` is true,
    the result also has the journals of each log, even of a log that does not exist.
    """
    arguments = list(arguments)
    files: dict[str, str] = {}
    # A shell expands `logs/*` to the sidecar directories of each log too.
    for argument in [path for path in arguments if not _is_sidecar_directory(path)] or arguments:
        journals = find_journals(argument) if include_journals else []
        for name in _expand_argument(argument, output, journals):
            files.setdefault(name if name == STDIN else os.path.realpath(name), name)
    return list(files.values())


def to_local_path(argument: str) -> str:
    """Return `argument` as a local path. It can be a file URI or use Windows separators."""
    if os.path.exists(argument):
        return argument
    return uri_to_path(argument) if argument.startswith("file:") else argument.replace("\\", "/")


def is_glob_pattern(name: str) -> bool:
    return re.search(r"[*?[]", name) is not None


def expand_glob(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True, include_hidden=True))


def find_journals(argument: str) -> list[str]:
    """Return the journals that belong to `argument`.

    For a directory, these are the journals under it; for a log or a glob, those next to each log;
    and for a journal, those of its forked children.
    """
    if argument in ("", STDIN):
        return []
    name = to_local_path(argument)
    patterns = [name] if is_glob_pattern(name) and not os.path.exists(name) else []
    patterns.append(glob.escape(name))
    directories = [
        path for pattern in patterns for path in expand_glob(pattern) if os.path.isdir(path)
    ]
    stems = [f"{pattern}.*" for pattern in patterns]
    stems += [os.path.join(glob.escape(directory), "**", "*") for directory in directories]
    if name.endswith(SUFFIX):
        stems.append(f"{glob.escape(name.removesuffix(SUFFIX))}-*")
    return sorted(
        {
            path
            for stem in stems
            for path in expand_glob(stem + SUFFIX)
            if is_diagnostics_journal(path)
        }
    )


def is_diagnostics_journal(journal: str) -> bool:
    """Return whether `journal` can be a journal of this library; other programs use the suffix too.

    A process that crashes at startup leaves an empty file or a partial header, so those count, as
    does a file that cannot be opened.
    """
    if os.path.exists(journal) and not os.path.isfile(journal):
        return False
    with contextlib.suppress(PermissionError, FileNotFoundError), open(journal, "rb") as file:
        return FIRST_BYTES.startswith(file.read(len(FIRST_BYTES)))
    return True


def _expand_argument(argument: str, output: str | None, journals: list[str]) -> list[str]:
    """Return the logs that `argument` refers to, except `output`, followed by `journals`."""
    if not argument:
        raise CommandError(f"'': {EMPTY_PATH_MESSAGE}")
    if argument == STDIN:
        return [argument]
    name = to_local_path(argument)
    if os.path.isdir(name):
        log_paths = find_logs(name)
        empty_reason = f"directory contains no logs ({', '.join(LOG_SUFFIXES[:3])})"
    elif os.path.exists(name):
        return [name, *journals]
    elif is_glob_pattern(name):
        paths = expand_glob(name)
        log_paths = [
            log for path in paths for log in (find_logs(path) if os.path.isdir(path) else [path])
        ]
        empty_reason = "no file matches this pattern"
    else:
        return journals or [argument]  # The reader reports the missing file.
    if output is not None:
        log_paths = [
            path for path in log_paths if os.path.realpath(path) != os.path.realpath(output)
        ]
    if not log_paths and not journals:  # A gate must not pass because no log was written.
        raise CommandError(f"{argument}: {empty_reason}")
    return [*log_paths, *journals]


def _is_sidecar_directory(name: str) -> bool:
    return name.endswith(_SIDECAR_DIRECTORY_SUFFIXES) and os.path.isdir(name)


def find_logs(directory: str) -> list[str]:
    """Return the paths of the logs under `directory`. Raise if a subdirectory is unreadable."""

    def raise_error(error: OSError) -> None:
        raise error

    return sorted(
        os.path.join(parent, name)
        for parent, _, names in os.walk(directory, onerror=raise_error)
        for name in names
        if name.lower().endswith(LOG_SUFFIXES)
    )
