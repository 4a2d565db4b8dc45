"""A reproducer's directory: its name, and the manifest of the files that this library wrote."""

import itertools
import json
import re
from pathlib import Path

from diagnostics.core.notifications import SUPPRESS_ERRORS

DIRECTORY_SUFFIX = ".reproducers"

_MANIFEST = ".written-by-diagnostics"


def write_manifest(directory: Path) -> None:
    """List the files of `directory` in its manifest, so that a later run may delete them."""
    (directory / _MANIFEST).write_text(json.dumps(_stat_files(directory)), encoding="utf-8")


def create_numbered_directory(root: Path, name: str) -> Path:
    """Create and return `root/N-name`, with the lowest number `N` that is not in use."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    for index in itertools.count(1):
        if not any(root.glob(f"{index}-*")):
            root.mkdir(parents=True, exist_ok=True)
            try:
                (root / f"{index}-{name}").mkdir()
            except FileExistsError:  # Another thread or process created it first.
                continue
            break
    return root / f"{index}-{name}"


def _stat_files(directory: Path) -> dict[str, list[int]]:
    statuses = ((path.name, path.lstat()) for path in directory.iterdir() if path.name != _MANIFEST)
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses}


def remove_manifest_files(directory: Path) -> None:
    """Delete the unmodified files in the manifest, and `directory` if it is then empty."""
    with SUPPRESS_ERRORS:
        if directory.is_symlink():
            return
        written = json.loads((directory / _MANIFEST).read_bytes())
        for name, status in _stat_files(directory).items():
            if written.get(name) == status:
                (directory / name).unlink()
        (directory / _MANIFEST).unlink()
        directory.rmdir()
        directory.parent.rmdir()  # Succeeds only if this was the last reproducer.
