"""The directory of IR snapshots next to a log.

A `Path` is created only for a snapshot, since `pathlib` would take a sixth of the time of a small
save.
"""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from diagnostics.core.ir_diff import IrSnapshot, get_snapshot_file_name
from diagnostics.sarif.io import stat_or_none, suppress_system_errors, write_atomically
from diagnostics.sarif.uris import get_snapshot_directory_name


def get_snapshot_directory(log_path: str) -> str:
    log_directory, log_name = os.path.split(log_path)
    return os.path.join(log_directory or os.curdir, get_snapshot_directory_name(log_name))


def write_snapshots(
    directory: str, snapshots: Iterable[IrSnapshot], created_paths: list[Path]
) -> None:
    """Write the `snapshots` that `directory` lacks.

    New files are appended to `created_paths`, so that the caller can remove them after a failure.
    """
    for snapshot in snapshots:
        path = Path(directory, snapshot.file_name)
        if not _is_snapshot(path):
            if stat_or_none(path) is None:
                created_paths.append(path)
            write_atomically(path, [snapshot.decompress()])


def remove_stale_snapshots(directory: str, is_referenced: Callable[[str], bool]) -> None:
    """Remove each snapshot in `directory` for whose file name `is_referenced` returns False."""
    names: list[str] = []
    with suppress_system_errors():
        names = os.listdir(directory)
    candidates = (Path(directory, name) for name in names if not is_referenced(name))
    remove_snapshots(list(filter(_is_snapshot, candidates)), directory)


def remove_snapshots(paths: Sequence[Path], directory: str) -> None:
    """Remove `paths`, and then `directory` if that leaves it empty."""
    for path in paths:
        with suppress_system_errors():
            path.unlink()
    if paths:
        with suppress_system_errors():
            os.rmdir(directory)


def _is_snapshot(path: Path) -> bool:
    """Return whether `path` is an unmodified snapshot, whose name is the hash of its content."""
    with suppress_system_errors():
        is_candidate = path.suffix == ".ir" and stat.S_ISREG(path.lstat().st_mode)
        return is_candidate and path.name == get_snapshot_file_name(path.read_bytes())
    return False
