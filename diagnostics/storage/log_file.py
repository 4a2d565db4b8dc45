"""Saving of a log file, with its IR snapshots and reproducers.

The files of the previous log are not modified until the new log has been written.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.recorder import Recorder
from diagnostics.core.sarif_locations import SidecarFiles
from diagnostics.rules.builtin import BAD_VALUE
from diagnostics.sarif.io import is_stream, write_atomically
from diagnostics.sarif.types import Json
from diagnostics.storage import reproducers
from diagnostics.storage.snapshots import (
    get_snapshot_directory,
    remove_snapshots,
    remove_stale_snapshots,
    write_snapshots,
)
from diagnostics.storage.to_sarif.run import encode_runs


def save_runs(
    recorders: Sequence[Recorder],
    path: str,
    *,
    compress: bool = False,
    other_runs: Sequence[Json] = (),
    shard_path: Path | None = None,
) -> None:
    """Write a log to `path` with `other_runs` and then one run for each of `recorders`.

    With `shard_path`, the unvalidated log is written there instead, and the supervisor later merges
    it into the log at `path`. Snapshots and reproducers are always written next to `path`.
    """
    snapshot_directory = get_snapshot_directory(path)
    snapshots = {
        name: snapshot
        for recorder in recorders
        for name, snapshot in recorder.snapshots.copy().items()
    }
    reproducer_paths: dict[str, str] = {}
    is_file = not is_stream(path)
    for recorder in recorders if is_file else ():
        reproducer_paths |= reproducers.copy_next_to_log(path, recorder)
    is_complete_log = not other_runs and shard_path is None
    previous_reproducers = reproducers.list_referenced(path) if is_complete_log else set()
    created_paths: list[Path] = []
    try:
        has_snapshots = is_file
        try:
            if has_snapshots:
                write_snapshots(snapshot_directory, snapshots.values(), created_paths)
        except OSError as error:  # Save the log without snapshots.
            ExceptionGuard(recorders[0].notify, BAD_VALUE, "Writing the IR snapshots").report_error(
                error
            )
            remove_snapshots(created_paths, snapshot_directory)
            has_snapshots = False
        log_directory, directory_name = os.path.split(snapshot_directory)
        sidecar_files = SidecarFiles(
            log_directory, directory_name if has_snapshots else None, reproducer_paths
        )
        chunks = encode_runs(
            recorders, sidecar_files, other_runs, should_validate=shard_path is None
        )
        write_atomically(shard_path or path, chunks, compress=compress)
    except BaseException:
        remove_snapshots(created_paths, snapshot_directory)
        raise
    for recorder in recorders:
        reproducers.remove_abandoned(recorder)
    if is_complete_log:
        remove_stale_snapshots(snapshot_directory, is_referenced=snapshots.__contains__)
        stale_reproducers = previous_reproducers - set(reproducer_paths.values())
        reproducers.remove_unused(path, stale_reproducers, sys.argv, recorders[0].start_unix_ns)
