"""The `--fail-on` option, which sets the exit status for CI."""

import argparse
from collections.abc import Iterable

from diagnostics.cli.errors import CHECK_FAILED, SUCCESS, print_to_stderr
from diagnostics.render.formatting import format_count
from diagnostics.rules.builtin import NOT_CHECKED
from diagnostics.sarif.reader import SEVERITY, RunReader, is_inactive

UNCHECKED_HELP = "unchecked fails only on errors and not-checked warnings"


def add_fail_on_argument(
    parser: argparse.ArgumentParser,
    subject: str = "an unsuppressed diagnostic",
    has_unchecked: bool = True,
) -> None:
    """Add `--fail-on LEVEL` as `args.fail_on`, which defaults to None.

    `subject` describes the counted diagnostics in the help. `has_unchecked` adds the choice
    `unchecked`.
    """
    parser.add_argument(
        "--fail-on",
        type=str.lower,
        choices=("error", *["unchecked"] * has_unchecked, "warning", "note"),
        metavar="LEVEL",
        help=f"exit with 1 if {subject} has this level or higher (error, warning or note),"
        " or if a run failed or crashed" + f"; {UNCHECKED_HELP}" * has_unchecked,
    )


def evaluate_gate(
    fail_on: str | None,
    runs: list[RunReader],
    levels: Iterable[str] | None = None,
) -> int:
    """Return the exit status for `fail_on`, and print each reason for a failure to stderr.

    A run that failed or crashed always fails the gate. `levels` has the level of each diagnostic
    that counts, and defaults to those of the active results of `runs`.
    """
    if fail_on is None:
        return SUCCESS
    if levels is None:
        levels = (
            run.get_level(result)
            for run in runs
            for result in run.results
            if not is_inactive(result)
        )
    reasons = [
        f"{run.tool_name} failed: {failures[0]}" for run in runs if (failures := run.get_failures())
    ]
    if fail_on == "unchecked":
        if error_count := sum(level == "error" for level in levels):
            reasons.append(format_count(error_count, "error"))
        if unchecked_count := sum(map(_count_unchecked, runs)):
            reasons.append(format_count(unchecked_count, "not-checked warning"))
    elif count := sum(SEVERITY[level] >= SEVERITY[fail_on] for level in levels):
        reasons.append(f"{format_count(count, 'diagnostic')} at that level or above")
    for reason in reasons:
        print_to_stderr(f"--fail-on {fail_on}: {reason}")
    return CHECK_FAILED if reasons else SUCCESS


def _count_unchecked(run: RunReader) -> int:
    """Count the active `not-checked` results of `run` that are not errors already."""
    return sum(
        run.get_rule_id(result) == NOT_CHECKED.id and run.get_level(result) != "error"
        for result in run.results
        if run.timeline is not None and not is_inactive(result)
    )
