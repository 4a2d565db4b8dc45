"""The private directory through which processes under `diagnostics run` reach the supervisor.

It holds a link to each journal, a shard for each saved run, and what is known about each process's
termination. These survive if the program empties the log's directory.
"""

import contextlib
import json
import os
import signal
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from diagnostics.sarif.io import stat_or_none, suppress_system_errors
from diagnostics.storage.journal import files
from diagnostics.storage.journal.append_only import AppendOnlyFile
from diagnostics.storage.terminations import Termination


class SharedDirectory:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.journal_prefix = os.path.join(path, "log")
        self.main_run = f"{zlib.crc32(os.fsencode(path)):08x}"
        """The run id of the program's main process, derived from the directory's random name."""
        self._terminations_path = self.path / "ends"
        self._unwritten_rows: list[list[Any]] = []  # Rows for which the disk had no space.

    @contextlib.contextmanager
    def reserve_main_journal(self, log_path: str) -> Iterator[None]:
        """In the supervisor, create the main process's journal and keep it open during the block.

        If `log_path` is on another file system, there is no hard link, so only this open file
        preserves the journal if the program deletes the log's directory.
        """
        if sys.platform == "win32":
            yield
            return
        suffix = files.format_suffix(self.main_run)
        with open(log_path + suffix, "x+b") as journal:
            yield
            if not os.fstat(journal.fileno()).st_nlink:
                files.remove_file(self.journal_prefix + suffix)
                with open(self.journal_prefix + suffix, "wb") as copy:
                    copy.writelines(journal)
            elif not os.fstat(journal.fileno()).st_size:  # The program never started.
                files.remove_file(log_path + suffix)

    def create_journal(self, log_path: str, suffix: str) -> AppendOnlyFile:
        """Create the journal with this `suffix`, next to `log_path` if possible.

        There it can be found even if the supervisor is killed.
        """
        # On Windows, an open file would prevent the program from emptying the log's directory.
        if sys.platform != "win32":
            with suppress_system_errors():
                file = AppendOnlyFile(
                    log_path + suffix, is_reserved=suffix == files.format_suffix(self.main_run)
                )
                self.link_journal(file.path, suffix)
                return file
        return AppendOnlyFile(self.journal_prefix + suffix)

    def link_journal(self, path: str, suffix: str) -> None:
        """Link to the journal at `path` from this directory, or create an empty placeholder."""
        link = self.journal_prefix + suffix
        files.remove_file(link)
        # A hard link outlives the other name, but cannot cross file systems.
        for make_link in (os.symlink,) if sys.platform == "win32" else (os.link, os.symlink):
            with suppress_system_errors():
                make_link(path, link)
                return
        with suppress_system_errors():  # An empty file needs no block on a full disk.
            Path(link).touch()

    def resolve_link(self, link: str, log_path: str) -> str:
        """Return `link`, or the journal next to `log_path` if `link` is an empty placeholder."""
        status = stat_or_none(link)
        is_placeholder = status is not None and not status.st_size
        return log_path + link.removeprefix(self.journal_prefix) if is_placeholder else link

    def list_journals(self) -> list[Path]:
        return sorted(
            path for path in self._list_files(files.SUFFIX) if path.name.startswith("log.")
        )

    def get_shard_path(self, run: str) -> Path:
        """Return the path of the log that holds only `run`. It exists once that run is saved."""
        return self.path / f"{run}.part"

    def list_shards(self) -> list[Path]:
        return self._list_files(".part")

    def get_stack_dump_path(self, process_id: int) -> Path:
        """Return the file to which `faulthandler` writes in the process `process_id`."""
        return self.path / f"{process_id}.stacks"

    def record_signal(self, process_id: int, signal_number: int, was_running: bool) -> None:
        """Record that the program sent `signal_number` to the process `process_id`."""
        self._append_termination_row([process_id, "signal", signal_number, was_running])

    def record_exit_status(self, process_id: int, status: int) -> None:
        self._append_termination_row([process_id, "status", status, None])

    def list_processes(self) -> set[int]:
        """Return the ids of the processes that have been recorded so far."""
        return {int(path.stem) for path in self._list_files(".stacks")}

    def record_alive(self, process_id: int) -> None:
        """Record that the process is running now, as the modification time of an empty file."""
        with suppress_system_errors():
            self._get_heartbeat_path(process_id).touch()

    def _list_files(self, suffix: str) -> list[Path]:
        """Like `glob(f"*{suffix}")`, which would import a module and compile a pattern."""
        with suppress_system_errors():
            return [self.path / name for name in os.listdir(self.path) if name.endswith(suffix)]
        return []

    def _get_heartbeat_path(self, process_id: int) -> Path:
        return self.path / f"{process_id}.alive"

    def _append_termination_row(self, row: list[Any]) -> None:
        with suppress_system_errors():
            append_row(self._terminations_path, row)
            return
        self._unwritten_rows.append(row)

    def read_terminations(self) -> Callable[[int], Termination]:
        """Return a function that maps a process id to the termination recorded for it so far."""
        terminations: dict[int, Termination] = defaultdict(Termination)
        for process_id, kind, value, was_running in (
            read_rows(self._terminations_path) + self._unwritten_rows
        ):
            termination = terminations[process_id]
            if kind == "signal":
                was_alive = termination.was_running_at_sigterm or (
                    was_running and value == signal.SIGTERM
                )
                signals_sent = *termination.signals_sent, value
                terminations[process_id] = termination._replace(
                    signals_sent=signals_sent, was_running_at_sigterm=was_alive
                )
            elif termination.status is None:
                terminations[process_id] = termination._replace(status=value)

        def get_termination(process_id: int) -> Termination:
            termination, path = terminations[process_id], self.get_stack_dump_path(process_id)
            if (heartbeat := stat_or_none(self._get_heartbeat_path(process_id))) is not None:
                termination = termination._replace(alive_unix_ns=heartbeat.st_mtime_ns)
            if (status := stat_or_none(path)) is None or not status.st_size:
                return termination
            dump = path.read_text(encoding="utf-8", errors="replace")
            return termination._replace(stack_dump=dump, dumped_unix_ns=status.st_mtime_ns)

        return get_termination


def append_row(path: Path, row: object) -> None:
    """Add a line of JSON to a file that several processes write."""
    with open(path, "ab") as file:
        file.write(f"{json.dumps(row)}\n".encode())


def read_rows(path: Path) -> list[Any]:
    """Return the rows that `append_row` has written, except those that a full disk truncated."""
    lines = path.read_bytes().splitlines() if stat_or_none(path) else []
    with contextlib.suppress(ValueError):  # One call is faster, but fails if any row is truncated.
        return list(json.loads(b"[%b]" % b",".join(lines)))
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows
