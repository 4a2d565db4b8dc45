"""The `should_run` transforms that a program ran, stored in the job directory for `bisect`."""

import json
import time
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from diagnostics.core.locations import Location
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.state import register_fork_hook
from diagnostics.storage.journal.append_only import AppendOnlyFile
from diagnostics.storage.journal.files import generate_token
from diagnostics.storage.shared_directory import read_rows

_SUFFIX = ".steps"


class LoggedTransform(NamedTuple):
    """One call of `should_run` that returned True."""

    ordinal: int
    name: str
    location: dict[str, Any] | None
    """The fields of a `Location`, only for the last transform that the trial enables."""


class TransformLog:
    """The transforms of this process, which has its own file and its own numbering.

    Each transform is written before it runs, because it may crash the process.
    """

    def __init__(self, directory: Path, limit: int, records_skips: bool) -> None:
        """`limit` is the trial's `DIAGNOSTICS_LIMIT`."""
        self._directory = directory
        self._limit = limit
        self._records_skips = records_skips
        self._file: AppendOnlyFile | None = None
        register_fork_hook(self._close_inherited_file)

    def add_transform(self, ordinal: int, name: str, location: Location, is_enabled: bool) -> bool:
        """Append the transform if `is_enabled`. Return whether the timeline must record a skip."""
        if is_enabled:
            fields = "null"
            with SUPPRESS_ERRORS:
                if ordinal == self._limit:
                    fields = json.dumps(attrs.asdict(location, recurse=False))
                self._file = self._file or self._create_file()
                self._file.append_line(f"[{ordinal},{encode_basestring_ascii(name)},{fields}]\n")
        return self._records_skips

    def _create_file(self) -> AppendOnlyFile:
        name = f"{time.time_ns()}-{generate_token()}{_SUFFIX}"
        return AppendOnlyFile(str(self._directory / name))

    def _close_inherited_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.reset_lock()
            file.close()


def read_transforms(directory: Path) -> list[LoggedTransform]:
    """Return the transforms of all processes, starting with the process that ran one first."""
    paths = sorted(directory.glob(f"*{_SUFFIX}"))
    return [LoggedTransform._make(row) for path in paths for row in read_rows(path)]
