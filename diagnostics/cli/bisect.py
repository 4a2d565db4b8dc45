"""`diagnostics bisect`: find the first `should_run` step that makes a program fail."""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import sys
import threading
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

from diagnostics.checking.bisection import bisect_range
from diagnostics.cli.errors import (
    CHECK_FAILED,
    SUCCESS,
    CommandError,
    print_to_stderr,
    sanitize_line,
)
from diagnostics.cli.run import PROGRAM_USAGE, add_output_argument, add_program_arguments
from diagnostics.cli.run.command import (
    create_job,
    create_job_directory,
    print_log_summary,
    record_program,
)
from diagnostics.context import DiagnosticContext
from diagnostics.core.locations import Location
from diagnostics.core.text import truncate_text
from diagnostics.integrations.rules import FIRST_BAD_STEP
from diagnostics.render.formatting import format_count
from diagnostics.runner.job import CommandLine, Job
from diagnostics.runner.supervisor import Supervisor, propagate_exit_status
from diagnostics.runner.transform_log import LoggedTransform, read_transforms
from diagnostics.sarif.api import dump
from diagnostics.sarif.merging import join_logs
from diagnostics.sarif.reader import read_log
from diagnostics.sarif.types import Json
from diagnostics.storage.terminations import describe_exit_status

TOOL_NAME = "diagnostics-bisect"

_ALL_STEPS = sys.maxsize  # `should_run` numbers steps only if a limit is set.
_SKIP_EXIT_STATUS = 125  # The same convention as `git bisect run`.


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [-o FILE] [--timeout SECONDS] {PROGRAM_USAGE}"
    parser.epilog = (
        "A run is good if it exits with 0, and bad if it fails in the same way as the run with all "
        "steps enabled. A run that fails differently or exits with 125 is skipped. Exit status: 0 "
        "the first bad step was found, 1 there is nothing to bisect, 2 bisection is inconclusive "
        "or could not run."
    )
    add_output_argument(parser)
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_parse_timeout,
        help="kill a run after this time; it is bad if the run with all steps also timed out, "
        "and is otherwise skipped (default: no timeout)",
    )
    add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    job = create_job(args)
    _check_module_exists(job.program)
    try:
        with Supervisor(is_quiet=True, timeout=args.timeout) as supervisor:
            return _Bisection(job, supervisor).run()
    except _SignalReceived as interruption:
        return propagate_exit_status(-interruption.signal_number)


class _SignalReceived(Exception):
    """This process received a signal, so the trial's exit status is meaningless."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class _Trial(NamedTuple):
    """The result of one run of the program with a `DIAGNOSTICS_LIMIT`."""

    status: int
    has_timed_out: bool
    error_signatures: list[str]
    steps: list[LoggedTransform]

    @property
    def exit_description(self) -> str:
        return "timed out" if self.has_timed_out else describe_exit_status(self.status, "exited")

    def is_good(self, full_run: _Trial) -> bool | None:
        """Return True if this trial succeeded, False if it failed like `full_run`, otherwise None.

        `full_run` is the trial with all steps enabled. None means that the trial is skipped.
        """
        if self.has_timed_out:
            return False if full_run.has_timed_out else None
        if self.status == 0:
            return True
        has_same_status = (
            self.status == full_run.status != _SKIP_EXIT_STATUS and not full_run.has_timed_out
        )
        # The last error is the one that terminated the program.
        has_same_error = (
            full_run.error_signatures[-1] in self.error_signatures
            if full_run.error_signatures
            else not self.error_signatures
        )
        return False if has_same_status and has_same_error else None


class _Bisection:
    """The search for the first bad step of one job."""

    def __init__(self, job: Job, supervisor: Supervisor) -> None:
        self._job = job
        self._supervisor = supervisor
        self._full_run: _Trial | None = None
        # The names of the full run's steps. Each process numbers its steps independently.
        self._names_by_number = collections.defaultdict[int, set[str]](set)

    def run(self) -> int:
        """Bisect the steps, report the result and return the command's exit status."""
        self._full_run = full_run = self._run_trial(_ALL_STEPS, saves_log=True)
        for step in full_run.steps:
            self._names_by_number[step.ordinal].add(step.name)
        step_count = max((step.ordinal for step in full_run.steps), default=0)
        if full_run.is_good(full_run):
            return self._report_nothing_to_bisect(
                f"the program succeeded with all steps ({step_count:,} in total)"
            )
        if full_run.is_good(full_run) is None:
            raise _create_inconclusive_error(
                "the run with all steps enabled exited with status 125",
                "125 means that a run is skipped",
            )
        if not step_count:
            return self._report_nothing_to_bisect(
                f"the program {full_run.exit_description} and never called should_run()"
            )
        good_limit, bad_limit = bisect_range(
            -1,
            step_count,
            lambda limit: self._run_trial(limit, records_skips=False).is_good(full_run),
            guesses=[0],
        )
        if bad_limit == 0:
            return self._report_nothing_to_bisect("the program also fails with all steps disabled")
        if bad_limit > good_limit + 1:
            names = dict.fromkeys(
                step.name for step in full_run.steps if good_limit < step.ordinal <= bad_limit
            )
            candidate_range = (
                f"the first bad step is between {max(good_limit + 1, 1)} and {bad_limit}"
            )
            cause = f"{candidate_range}, but the runs that would narrow this range were skipped"
            raise _create_inconclusive_error(
                cause, sanitize_line(truncate_text(", ".join(names), 500))
            )
        # Repeat both trials, because a flaky failure would be attributed to an arbitrary step.
        good_trial = self._run_trial(good_limit)
        bad_trial = self._run_trial(bad_limit, saves_log=True)
        steps = [step for step in bad_trial.steps if step.ordinal == bad_limit]
        verdicts = good_trial.is_good(full_run), bad_trial.is_good(full_run)
        if verdicts != (True, False) or not steps:
            cause = "the program's result differs between runs with the same steps enabled"
            raise _create_inconclusive_error(
                cause, "seed its random number generators and disable its caches"
            )
        self._report_bad_step(steps, bad_trial)
        return SUCCESS

    def _run_trial(self, limit: int, saves_log: bool = False, records_skips: bool = True) -> _Trial:
        """Run the program with the first `limit` steps enabled, and print its classification.

        The log goes to the job's output if `saves_log` is true, and is otherwise discarded.
        Recording the skipped steps in it takes most of a trial's time if there are thousands.
        """
        job = self._job._replace(transform_limit=limit, records_skips=records_skips)
        environment = {**os.environ, "DIAGNOSTICS_LIMIT": str(limit)}
        with create_job_directory() as job_directory:
            if not saves_log:
                job = job._replace(output=os.path.join(job_directory.path, "trial.sarif"))
                if environment.get("DIAGNOSTICS_DIR"):  # Keep trial logs out of a CI gate.
                    environment["DIAGNOSTICS_DIR"] = str(job_directory.path)
            outcome = record_program(job, job_directory, self._supervisor, environment)
            steps = read_transforms(job_directory.path)
        if self._supervisor.last_signal is not None:
            raise _SignalReceived(self._supervisor.last_signal)
        has_timed_out = self._supervisor.has_timed_out
        if outcome.error is not None:
            raise outcome.error
        if saves_log:  # The log is renamed if the program itself wrote to `job.output`.
            self._job = self._job._replace(output=outcome.output)
        error_signatures = _get_error_signatures(outcome.log, outcome.status) if outcome.log else []
        trial = _Trial(outcome.status, has_timed_out, error_signatures, steps)
        verdicts = {
            True: "good",
            False: f"bad ({trial.exit_description})",
            None: f"skipped ({trial.exit_description}, which is not the failure being bisected)",
        }
        enabled_steps = "all steps" if limit == _ALL_STEPS else format_count(limit, "step")
        print_to_stderr(f"With {enabled_steps}: {verdicts[trial.is_good(self._full_run or trial)]}")
        self._check_step_order(trial)
        return trial

    def _check_step_order(self, trial: _Trial) -> None:
        """Raise `CommandError` if `trial` and the full run have different names for a step number.

        A limit counts steps, so it selects the same steps only if their order is deterministic.
        """
        for number, name, _ in trial.steps:
            if (expected_names := self._names_by_number.get(number)) and name not in expected_names:
                cause = (
                    f"step {number} was {min(expected_names)!r} in one run and {name!r} in another"
                )
                raise _create_inconclusive_error(
                    cause, "make the step order deterministic, as with PYTHONHASHSEED=0"
                )

    def _report_nothing_to_bisect(self, reason: str) -> int:
        print(f"Nothing to bisect: {reason}.", flush=True)
        print_log_summary(self._job.output)
        return CHECK_FAILED

    def _report_bad_step(self, steps: list[LoggedTransform], trial: _Trial) -> None:
        """Add `first-bad-step` to the log of `trial`, and print the summary.

        `steps` has the steps with the bad number. There can be several, because each process
        numbers its steps independently.
        """
        number, name, location = steps[0]
        # The context is not entered, because it would then save a log in `DIAGNOSTICS_DIR`.
        context: DiagnosticContext[Any] = DiagnosticContext(TOOL_NAME, self._job.version)
        step_location = Location(**location or {})
        diagnostic = context.report(
            FIRST_BAD_STEP, number=number, name=name, location=step_location
        )
        diagnostic.properties.update(step=name, number=number)
        diagnostic.error("With DIAGNOSTICS_LIMIT=%d it succeeded.", number - 1)
        diagnostic.error("With DIAGNOSTICS_LIMIT=%d it %s.", number, trial.exit_description)
        if other_names := ", ".join(sorted({step.name for step in steps} - {name})):
            diagnostic.error("It may also be another process's step %d: %s", number, other_names)
        output = self._job.output
        log = read_log(output)
        for run in log["runs"]:  # List the step first in reports, before the failure it causes.
            run["properties"]["diagnostics"].pop("failure", None)
        dump(join_logs([json.loads(context.to_json()), log]), output)
        print(sanitize_line(str(diagnostic.message)), flush=True)
        print_log_summary(output)


def _create_inconclusive_error(cause: str, hint: str) -> CommandError:
    return CommandError(f"diagnostics bisect: {cause} ({hint})")


def _parse_timeout(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) <= threading.TIMEOUT_MAX:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a number of seconds > 0, got {text!r}")


def _get_error_signatures(log: Json, status: int) -> list[str]:
    """Return a signature for each error in `log`: its rule, exception class and location.

    Messages are excluded, because they can depend on the enabled steps. If `log` has no error,
    return the signatures of its `sys.exit` calls.
    """

    def get_signature(result: Json) -> str:
        stacks = result.get("stacks", [])[:1] if status > 0 else []  # A crash's stack varies.
        exception_origins = [(stack.get("message"), stack["frames"][:1]) for stack in stacks]
        return json.dumps([result.get("ruleId"), exception_origins], sort_keys=True)

    results = (result for run in log["runs"] for result in run.get("results", ()))
    signatures = [get_signature(result) for result in results if result.get("level") == "error"]
    return signatures or _get_exit_signatures(log)


def _get_exit_signatures(log: Json) -> list[str]:
    """Return the locations of the `sys.exit` calls that failed the runs of `log`, as JSON.

    Exits with the same status from different locations are different failures.
    """
    return [
        json.dumps(notification["locations"], sort_keys=True)
        for run in log["runs"]
        for invocation in run.get("invocations", ())
        for notification in invocation.get("toolExecutionNotifications", ())
        if notification.get("level") == "error" and "locations" in notification
    ]


def _check_module_exists(program: CommandLine) -> None:
    """Raise `CommandError` if `program` is `-m MODULE` and its top-level package is missing.

    Python's exit status for a missing module would otherwise be classified as a bad run.
    """
    if program.flag != "-m":
        return
    package = program.name.partition(".")[0]
    is_in_working_directory = not sys.flags.safe_path and PathFinder.find_spec(
        package, [os.getcwd()]
    )
    if not package or not (is_in_working_directory or importlib.util.find_spec(package)):
        raise CommandError(f"{program.name}: no such module")
