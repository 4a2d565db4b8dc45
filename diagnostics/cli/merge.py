"""`diagnostics merge`: combine several logs into one."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

from diagnostics.cli.errors import SUCCESS, CommandError, print_to_stderr
from diagnostics.cli.file_arguments import expand_arguments, to_local_path
from diagnostics.cli.inputs import InputLog, add_input_arguments, read_inputs
from diagnostics.cli.outputs import require_replaceable
from diagnostics.render.formatting import format_count
from diagnostics.render.safe_text import sanitize_json
from diagnostics.sarif.errors import quote, summarise_problems
from diagnostics.sarif.github.upload import make_uploadable
from diagnostics.sarif.io import is_stream, write_atomically
from diagnostics.sarif.merging import (
    SnapshotMover,
    join_logs,
    relink_reproducers,
    set_log_directory,
)
from diagnostics.sarif.reader import read_log
from diagnostics.sarif.schema import find_violations
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import get_path_from_root, path_to_uri, to_resolved_path
from diagnostics.sarif.validation import check_log
from diagnostics.sarif.writer import encode_log

_STDOUT = "-"


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the log to write (gzipped if it ends in .gz), or - for standard output",
    )
    parser.add_argument(
        "--github",
        action="store_true",
        help="combine each tool's runs, and make the log acceptable to GitHub code scanning",
    )
    parser.add_argument(
        "--fallback-file",
        metavar="PATH",
        help="with --github, the repository file for diagnostics that have no location",
    )


def run(args: argparse.Namespace) -> int:
    repository_root = _find_repository_root()
    fallback_uri = _get_fallback_uri(args, repository_root)
    names = expand_arguments(args.files, output=args.output, include_journals=True)
    if args.output != _STDOUT:
        require_replaceable(args.output, input_paths=names)
    inputs = read_inputs(names, args.max_size)
    if args.output != _STDOUT:
        _check_output_has_no_unique_runs(args, inputs)
    has_output_directory = args.output != _STDOUT and not is_stream(args.output)
    mover = SnapshotMover(Path(args.output)) if has_output_directory else None
    for input_log in inputs:
        _relocate_snapshots(input_log, mover)
        if input_log.directory:
            relink_reproducers(
                input_log.log, input_log.directory, Path(args.output).parent if mover else None
            )
        if not args.github and (
            schema_violations := find_violations({"version": "2.1.0", "runs": None} | input_log.log)
        ):
            problems = [violation.problem for violation in schema_violations]
            print_to_stderr(
                f"{input_log.name}: warning: merged an invalid log: {summarise_problems(problems)}"
            )

    merged = join_logs([input_log.log for input_log in inputs])
    if args.github:
        change_counts = Counter[str]()
        for repair in (repair for input_log in inputs for repair in input_log.repairs):
            change_counts[repair.kind] += repair.total
        change_counts += make_uploadable(merged, repository_root, fallback_uri)
        _report_github_changes(
            merged, change_counts, "<stdout>" if args.output == _STDOUT else args.output
        )
    if mover:
        mover.copy_snapshots(merged)
    if args.output == _STDOUT:
        sys.stdout.buffer.writelines(map(sanitize_json, encode_log(merged)))
    else:
        write_atomically(args.output, encode_log(merged))
    return SUCCESS


def _check_output_has_no_unique_runs(args: argparse.Namespace, inputs: list[InputLog]) -> None:
    """Raise `CommandError` if overwriting the output would lose a run.

    The output is excluded when an input directory or glob is expanded. That is safe only if all its
    runs are in other inputs, as they are in the output of an earlier merge.
    """
    output = os.path.realpath(args.output)
    if not os.path.isfile(output) or not os.path.getsize(output):
        return
    if output not in map(os.path.realpath, expand_arguments(args.files, include_journals=True)):
        return
    merged_keys = [
        _get_run_key(run) for input_log in inputs for run in input_log.log.get("runs") or ()
    ]
    existing_runs = read_log(output, args.max_size).get("runs") or ()
    if any(_get_run_key(run) not in merged_keys for run in existing_runs):
        raise CommandError(
            f"{args.output}: cannot overwrite an input that contains a run that no other input has"
            " (pass another path to -o, or delete the file)"
        )


def _get_run_key(run: Json) -> tuple[object, ...]:
    """Return a key for `run` that excludes paths, because merging can change them."""
    messages = [result.get("message", {}).get("text") for result in run.get("results") or ()]
    start_times = [invocation.get("startTimeUtc") for invocation in run.get("invocations", ())]
    return run.get("tool", {}).get("driver", {}).get("name"), start_times, messages


def _relocate_snapshots(source: InputLog, mover: SnapshotMover | None) -> None:
    """Register the IR snapshots of `source` with `mover`, or link to them if `mover` is None."""
    if mover is None:
        if source.directory:
            set_log_directory(source.log, source.directory)
    elif missing_count := mover.add_log(source.log, source.directory):
        snapshots = format_count(missing_count, "IR snapshot")
        print_to_stderr(f"{source.name}: warning: {snapshots} not found, so not copied")


def _get_fallback_uri(args: argparse.Namespace, repository_root: str | None) -> str | None:
    """Return the URI of `--fallback-file` relative to `repository_root`, or None if it is unset.

    A path that does not exist relative to the working directory is resolved against the root.
    """
    if args.fallback_file is None:
        return None
    if not args.github:
        raise CommandError("--fallback-file requires --github")
    root, name = repository_root or to_resolved_path(os.curdir), to_local_path(args.fallback_file)
    path = to_resolved_path(name if os.path.exists(name) else os.path.join(root, name))
    relative = get_path_from_root(root, path)
    if relative is None or os.path.isdir(path):
        raise CommandError(f"--fallback-file: expected a file under {root}, got {quote(name)}")
    return path_to_uri(relative)


def _report_github_changes(log: Json, change_counts: Counter[str], output: str) -> None:
    """Print `change_counts`, or raise `CommandError` if GitHub would still reject `log`."""
    if problems := check_log(log, github=True, specification=False).errors:
        raise CommandError(
            f"{output}: not written, because GitHub would reject it: {summarise_problems(problems)}"
            " (`diagnostics validate` shows which input is invalid)"
        )
    for change, count in change_counts.items():
        print_to_stderr(f"{output}: {change}: {count:,}")


def _find_repository_root() -> str | None:
    """Return the root of the Git repository that contains the working directory, or None."""
    directories = (Path.cwd(), *Path.cwd().parents)
    return next(
        (to_resolved_path(path) for path in directories if os.path.exists(path / ".git")), None
    )
