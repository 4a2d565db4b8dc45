"""The work of `diagnostics run` before the program starts and after it exits."""

import argparse
import contextlib
import itertools
import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from diagnostics.cli.color import get_color
from diagnostics.cli.errors import COULD_NOT_RUN, CommandError, format_error, print_to_stderr
from diagnostics.cli.gate import evaluate_gate
from diagnostics.cli.outputs import can_write_log, require_replaceable
from diagnostics.cli.run.lookup import find_program
from diagnostics.core import environment
from diagnostics.core.recorder import Recorder
from diagnostics.render.terminal.report import print_summary
from diagnostics.runner.heartbeat import record_heartbeats
from diagnostics.runner.job import DEFAULT_OUTPUT, CommandLine, Job, JobDirectory
from diagnostics.runner.log import collect_runs, remove_journals, write_log
from diagnostics.runner.supervisor import Supervisor, propagate_exit_status
from diagnostics.runner.verdict import apply_terminations, require_requested_checks
from diagnostics.sarif.errors import UnreadableError
from diagnostics.sarif.io import is_stream, stat_or_none
from diagnostics.sarif.reader import read_log, read_runs
from diagnostics.sarif.types import Json
from diagnostics.storage import reproducers
from diagnostics.storage.terminations import Termination, describe_exit_status

_SAVE_ERRORS = (CommandError, UnreadableError, OSError)


class Outcome(NamedTuple):
    status: int
    """The program's exit status, or the negated number of the signal that killed it."""
    error: Exception | None
    """The reason why no log was written."""
    log: Json | None = None
    output: str = ""
    """The path of the log."""


def run(args: argparse.Namespace) -> int:
    inputs = _validate_inputs(args.inputs or [], args.check_outputs)
    job = create_job(args, input_paths=inputs)._replace(
        verify=args.verify,
        verbose=args.verbose,
        check_outputs=args.check_outputs,
        inputs=inputs,
        rtol=args.rtol,
        atol=args.atol,
        check_calls=args.check_calls,
        min_cosine=args.min_cosine,
        generate_inputs=args.generate_inputs,
        reproducers=args.reproducers,
        children=args.children,
    )
    fail_on = args.fail_on or ("error" if args.check_outputs or args.verify else "never")
    with Supervisor() as supervisor, create_job_directory() as directory:
        status, error, log, output = record_program(job, directory, supervisor)
        if error is not None:
            print_to_stderr(format_error(error))
            status = status or COULD_NOT_RUN
        else:
            print_log_summary(output, log, get_color(args))
    if status == 0 and log is not None and fail_on != "never":
        status = evaluate_gate(fail_on, read_runs(log, None))
    return propagate_exit_status(status)


def create_job(args: argparse.Namespace, input_paths: Sequence[str] = ()) -> Job:
    """Return the job that `args` describes. Its log must not overwrite any of `input_paths`."""
    program = find_program(args)
    output = _choose_output(args.output, program, input_paths)
    entry_points = metadata.entry_points(group="diagnostics.integrations")
    integrations = sorted({(entry_point.name, entry_point.value) for entry_point in entry_points})
    return Job(program, output, _read_version(entry_points), integrations)


def _read_version(entry_points: metadata.EntryPoints) -> str:
    """Return this library's version. `metadata.version` imports `email`, which is slow."""
    for entry_point in entry_points:
        text = entry_point.dist and entry_point.dist.read_text("METADATA")
        if match := re.search(r"(?m)^Name: sarif.diagnostics\nVersion: (\S+)$", text or ""):
            return match[1]
    return metadata.version("sarif-diagnostics")


@contextlib.contextmanager
def create_job_directory() -> Iterator[JobDirectory]:
    # A child that outlives the program may still write there.
    with tempfile.TemporaryDirectory(prefix="diagnostics-", ignore_cleanup_errors=True) as path:
        yield JobDirectory(path)


def record_program(
    job: Job,
    directory: JobDirectory,
    supervisor: Supervisor,
    environment: dict[str, str] | None = None,
) -> Outcome:
    """Run `job` under `supervisor` with `environment`, and write its log."""
    directory.write_job(job)
    reproducers.reset_access_times(job.output)
    previous_version, start_unix_ns = _get_file_version(job.output), time.time_ns()
    with directory.reserve_main_journal(job.output), record_heartbeats(directory):
        process_id, status = supervisor.run_program(str(directory.path), environment)
    # Python exits with 1 instead of dying of SIGINT if an exit handler calls `exec`, which some
    # imports during the save do.
    if status == 1 and directory.interrupt_marker.exists():
        status = -signal.SIGINT
    directory.record_alive(process_id)  # The supervisor detects the exit immediately.
    directory.record_exit_status(process_id, status)
    try:
        runs = _collect_final_runs(job, directory, process_id)
        output = job.output
        if _get_file_version(output) not in (previous_version, None) and not _is_included_in(
            output, runs
        ):
            output = _find_alternative_path(output)
            print_to_stderr(
                f"{job.output}: not overwritten, because the program wrote it; the log is {output}"
            )
        arguments = [job.program.name, *job.program.arguments, *job.inputs]
        log = write_log(runs, output, arguments, start_unix_ns)
    except _SAVE_ERRORS as error:
        return Outcome(status, error)
    remove_journals(directory, job.output)
    return Outcome(status, None, log, output)


def print_log_summary(output: str, log: Json | None = None, color: bool | None = None) -> None:
    """Print the summary of `log`, or of the file at `output` if `log` is None."""
    with contextlib.suppress(OSError):  # Standard error may be closed.
        print_summary(log or read_log(output), Path(output), color)


def _collect_final_runs(job: Job, directory: JobDirectory, process_id: int) -> list[Json]:
    """Return the runs for the log, updated with exit statuses and missing checks."""
    get_recorded_termination = directory.read_terminations()

    def get_termination(other_process_id: int) -> Termination:
        termination = get_recorded_termination(
            other_process_id
        )  # A signal to the main process is never a deliberate stop of a worker.
        return (
            termination._replace(signals_sent=(), was_running_at_sigterm=False)
            if other_process_id == process_id
            else termination
        )

    if not (runs := collect_runs(directory, job.output, process_id, get_termination)):
        outcome = describe_exit_status(get_termination(process_id).status or 0)
        raise CommandError(
            f"{job.output}: not written: the program {outcome} before it recorded anything"
        )
    apply_terminations(runs, get_termination)
    require_requested_checks(runs, job)
    return runs


def _get_file_version(path: str) -> tuple[int, int, int] | None:
    """Return the inode, modification time and size of `path`, or None if it does not exist."""
    status = stat_or_none(path)
    return None if status is None else (status.st_ino, status.st_mtime_ns, status.st_size)


def _is_included_in(path: str, runs: list[Json]) -> bool:
    """Return whether `path` is a log of the program's own contexts, all of which are in `runs`."""

    def get_identity(run: Json) -> tuple[object, ...]:
        invocation = run["invocations"][0]
        return run["tool"]["driver"]["name"], invocation["processId"], invocation["startTimeUtc"]

    with contextlib.suppress(UnreadableError, OSError, LookupError, TypeError):
        if can_write_log(path):
            file_identities = set(map(get_identity, read_log(path)["runs"]))
            return bool(file_identities) and file_identities <= set(map(get_identity, runs))
    return False


def _find_alternative_path(path: str) -> str:
    """Return the first usable path among `model.onnx.sarif`, `model.onnx.2.sarif` and so on."""
    names = (f"{path}{f'.{index}' if index > 1 else ''}.sarif" for index in itertools.count(1))
    return next(name for name in names if can_write_log(name))


def _validate_inputs(paths: list[str], check_outputs: bool) -> list[str]:
    """Return the absolute `paths` of `--inputs`. Raise `CommandError` if one cannot be used."""
    if not paths:
        return []
    if not check_outputs:
        raise CommandError("--inputs requires --check-outputs")
    from diagnostics.checking.inputs import InputFiles

    try:
        InputFiles(paths).validate()
    except ValueError as error:
        raise CommandError(str(error)) from None
    return [os.path.abspath(path) for path in paths]


def _choose_output(
    requested_path: str | None, program: CommandLine, input_paths: Sequence[str]
) -> str:
    """Return the absolute path of the log, for the value `requested_path` of `-o`.

    Raise `CommandError` for an unusable path now, rather than after the program has run.
    """
    script = "code" if program.flag == "-c" else program.name
    name = requested_path
    if name is None and environment.DIR.get():
        from diagnostics.storage.output import generate_default_path

        name = generate_default_path(Recorder(Path(script).stem, "", None, ""))
    name = DEFAULT_OUTPUT if name is None else name
    output = os.path.abspath(name)
    if name and (os.path.isdir(output) or name.endswith(os.sep) or is_stream(output)):
        raise CommandError(f"{name}: not a regular file (pass a file path to -o)")
    if output.endswith(".py") or os.path.realpath(output) == os.path.realpath(script):
        raise CommandError(f"{name}: cannot overwrite a Python program (pass another path to -o)")
    # An argument may be `--model=FILE`.
    arguments = [
        argument.partition("=")[2] or argument for argument in program.arguments if argument != "-"
    ]
    require_replaceable(name, input_paths=[*input_paths, *arguments])
    try:
        os.makedirs(os.path.dirname(output), exist_ok=True)
        tempfile.TemporaryFile(dir=os.path.dirname(output)).close()
    except OSError as error:
        raise CommandError(
            f"{name}: cannot write the log: {error.strerror} (pass another path to -o)"
        ) from None
    return output
