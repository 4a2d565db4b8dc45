"""Reading the input logs and journals of a command."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from diagnostics.cli.errors import CommandError, print_to_stderr
from diagnostics.cli.file_arguments import STDIN
from diagnostics.render.formatting import format_timeline_problem
from diagnostics.render.terminal.progress import Progress
from diagnostics.sarif.errors import Problem, UnreadableError
from diagnostics.sarif.io import MAX_SIZE, Source
from diagnostics.sarif.reader import RunReader, read_log, read_runs
from diagnostics.sarif.tolerance import Repair, iter_repair_warnings
from diagnostics.sarif.types import Json
from diagnostics.storage.journal.files import SUFFIX as JOURNAL_SUFFIX

_LARGE_FILE_BYTES = 20 * 2**20


class InputLog(NamedTuple):
    """A parsed input log, with the repairs that the reader applied to it."""

    name: str
    directory: Path | None
    """The base directory of its IR snapshots, or None for standard input."""
    log: Json
    runs: list[RunReader]
    repairs: list[Repair]


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `FILE...` as `args.files`, and `--max-size`."""
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a SARIF log (may be gzipped), a directory of logs, a glob, or - for standard input",
    )
    add_max_size_argument(parser)


def add_max_size_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-size",
        type=_parse_size,
        default=MAX_SIZE,
        metavar="SIZE",
        help="maximum uncompressed size of an input file, such as 500M or 4G (default: 1G)",
    )


def read_inputs(names: Iterable[str], max_size: int) -> list[InputLog]:
    """Read the paths from `expand_arguments`, and print a warning for each defect.

    Raise for the first unreadable log. The journals of an unsaved run are converted to the log that
    `recover` would write.
    """
    names = list(names)
    journals = [name for name in names if name.endswith(JOURNAL_SUFFIX)]
    with Progress() as progress:
        inputs = [_read_input(name, max_size, progress) for name in names if name not in journals]
        if journals:
            inputs = _add_unsaved_runs(inputs, journals, max_size, progress)
    inputs = _mark_terminated_peers(inputs)
    for input_log in inputs:
        for warning in iter_repair_warnings(input_log.repairs):
            print_to_stderr(f"{input_log.name}: warning: {warning}")
        for index, run in enumerate(input_log.runs):
            for warning in run.iter_warnings():
                problem = Problem(f"/runs/{index}{warning.pointer}", warning.message)
                print_to_stderr(f"{input_log.name}: warning: {problem}")
            if timeline_problem := run.timeline_damage:
                problem = Problem(
                    f"/runs/{index}{timeline_problem.pointer}", timeline_problem.message
                )
                print_to_stderr(f"{input_log.name}: warning: {format_timeline_problem(problem)}")
    return inputs


def get_source(name: str) -> Source:
    """Return the path or the standard input stream for `name`. Raise if it is a journal."""
    if name.endswith(JOURNAL_SUFFIX):
        raise UnreadableError(f"{name}: expected a log, got a journal (use `diagnostics recover`)")
    if name != STDIN:
        return name
    if sys.stdin is None:
        raise CommandError("<stdin>: standard input is closed")
    return sys.stdin.buffer


def get_display_name(name: str) -> str:
    return "<stdin>" if name == STDIN else name


def _read_input(name: str, max_size: int, progress: Progress) -> InputLog:
    is_large = os.path.isfile(name) and os.path.getsize(name) > _LARGE_FILE_BYTES
    progress.set_status(f"Reading {get_display_name(name)}...", is_long=is_large)
    directory = None if name == STDIN else Path(name).absolute().parent
    repairs: list[Repair] = []
    log = read_log(get_source(name), max_size, repairs)
    return InputLog(get_display_name(name), directory, log, read_runs(log, directory), repairs)


def _add_unsaved_runs(
    logs: list[InputLog], journals: list[str], max_size: int, progress: Progress
) -> list[InputLog]:
    """Return `logs` followed by a recovered log for each process that left `journals`."""
    from diagnostics.cli.unsaved_runs import (  # Recovery is slow to import.
        group_journals,
        recover_unsaved_logs,
    )

    saved_logs = {os.path.realpath(input_log.name): input_log for input_log in logs}
    try:
        recovered_logs = recover_unsaved_logs(
            journals, {path: input_log.log for path, input_log in saved_logs.items()}, max_size
        )
    except FileNotFoundError:
        # A run may have saved its log and removed its journal after the files were listed.
        remaining_journals = list(filter(os.path.exists, journals))
        new_logs = [group.log_path for group in group_journals({*journals} - {*remaining_journals})]
        if not new_logs or not all(map(os.path.exists, new_logs)):
            raise
        saved_logs |= {
            os.path.realpath(name): _read_input(name, max_size, progress) for name in new_logs
        }
        return _add_unsaved_runs(list(saved_logs.values()), remaining_journals, max_size, progress)
    progress.clear()
    inputs = list(logs)
    for name, log in recovered_logs.items():
        print_to_stderr(f"{name}: the run has not saved a log; reading its journal instead")
        directory = Path(name).absolute().parent
        inputs.append(InputLog(name, directory, log, read_runs(log, directory), []))
    return inputs


def _mark_terminated_peers(inputs: list[InputLog]) -> list[InputLog]:
    """Return `inputs` with each run that was terminated after a peer's failure marked as stopped.

    This needs the runs of all ranks, so it cannot be done for each log separately.
    """
    runs = [run for input_log in inputs for run in input_log.runs]
    if len(runs) < 2 or not any(run.get_failures() for run in runs):
        return inputs
    from diagnostics.storage.terminated_peers import mark_terminated_peers  # Slow to import.

    mark_terminated_peers([run.run for run in runs])
    return [
        input_log._replace(runs=read_runs(input_log.log, input_log.directory))
        for input_log in inputs
    ]


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"expected a size such as 500M or 4G, got {text!r}")
    return size
