"""`diagnostics recover`: write a log from the journals of unsaved runs."""

import argparse
import glob
import os

from diagnostics.cli.errors import SUCCESS, CommandError, format_error, print_to_stderr
from diagnostics.cli.file_arguments import expand_glob
from diagnostics.cli.inputs import add_max_size_argument
from diagnostics.cli.outputs import require_replaceable
from diagnostics.sarif.errors import UnreadableError
from diagnostics.storage.journal import files
from diagnostics.storage.journal.reader import JournalFile
from diagnostics.storage.journal.recovery import recover_runs
from diagnostics.storage.log_file import save_runs


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a journal, a directory of journals, a glob, or the path of the unsaved log",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the SARIF log to write"
    )
    add_max_size_argument(parser)


def run(args: argparse.Namespace) -> int:
    paths = {
        os.path.realpath(path): path for argument in args.paths for path in _find_journals(argument)
    }
    require_replaceable(args.output, input_paths=paths)
    runs = recover_runs(_open_journals(list(paths.values()), args.max_size))
    save_runs([run.recorder for run in runs], os.path.abspath(args.output))
    for recovered in runs:
        for warning in recovered.warnings:
            print_to_stderr(warning)
        exit_description = (
            recovered.crash_result.message if recovered.crash_result else "It had finished."
        )
        print_to_stderr(f"Recovered a run of {recovered.recorder.name}. {exit_description}")
    print_to_stderr(f"Wrote {args.output}. The journals were not modified.")
    return SUCCESS


def _find_journals(path: str) -> list[str]:
    """Return the journals for `path`, which is a directory, a log, a journal or a glob."""
    if os.path.isdir(path):
        pattern = os.path.join(glob.escape(path), "**", f"*{files.SUFFIX}")
        journals, empty_reason = expand_glob(pattern), "directory contains no journals"
    elif adjacent_journals := expand_glob(f"{glob.escape(path)}.*{files.SUFFIX}"):
        return adjacent_journals
    elif os.path.exists(path):
        stem = glob.escape(path.removesuffix(files.SUFFIX))
        return [path, *expand_glob(f"{stem}-*{files.SUFFIX}")]  # Include forked children.
    else:
        journals, empty_reason = expand_glob(path), "no journal found for this path"
    if not journals:
        raise CommandError(f"{path}: {empty_reason} (a run that saves its log removes its journal)")
    return journals


def _open_journals(paths: list[str], max_size: int) -> list[JournalFile]:
    """Open `paths`, and skip unreadable ones with a warning. Raise if all are unreadable."""
    journals, errors = [], []
    for path in paths:
        try:
            journals.append(JournalFile(path, max_size))
        except UnreadableError as error:
            errors.append(error)
    if not journals:
        raise errors[0]
    for read_error in errors:
        print_to_stderr(f"{format_error(read_error)}; skipped")
    return journals
