"""`diagnostics diff`: list the diagnostics, passes and counters that differ between logs."""

import argparse
import os
import shlex
import sys

from diagnostics.cli.errors import CommandError, print_to_stderr
from diagnostics.cli.file_arguments import STDIN, expand_arguments
from diagnostics.cli.gate import add_fail_on_argument, evaluate_gate
from diagnostics.cli.inputs import add_max_size_argument, read_inputs
from diagnostics.render.diff import render_diff_json, render_diff_text
from diagnostics.sarif.diffing import compare_runs, is_root_unused
from diagnostics.sarif.errors import quote
from diagnostics.sarif.reader import RunReader


def configure_parser(parser: argparse.ArgumentParser) -> None:
    input_forms = "a file, a directory of logs, a glob, or - for standard input"
    parser.add_argument("old", metavar="OLD", help=f"the baseline: {input_forms}")
    parser.add_argument(
        "new", metavar="NEW", help="the logs to compare with OLD, in any of the same forms"
    )
    parser.add_argument(
        "--format", choices=("text", "json"), default="text", help="output format (default: text)"
    )
    for side in "old", "new":
        parser.add_argument(
            f"--{side}-root",
            metavar="DIR",
            help=f"the checkout directory in {side.upper()}; paths are compared relative to it",
        )
    add_fail_on_argument(parser, "a new diagnostic", has_unchecked=False)
    add_max_size_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.old == args.new == STDIN:
        raise CommandError("<stdin>: only one of OLD and NEW can be read from standard input")
    for name in args.old, args.new:
        if name.lower().endswith(".onnx") and not os.path.isdir(name):
            command = shlex.join(["diagnostics", "compare", args.old, args.new])
            raise CommandError(f"{name}: diff compares logs, not models (use `{command}`)")
    old = _read_argument_runs(args.old, args.max_size)
    new = _read_argument_runs(args.new, args.max_size)
    for option, root, runs in (
        ("--old-root", args.old_root, old),
        ("--new-root", args.new_root, new),
    ):
        if root is not None and is_root_unused(runs, root):
            print_to_stderr(f"{option}: warning: no diagnostic has a path under {quote(root)}")
    changes = compare_runs(old, new, args.old_root, args.new_root)
    if args.format == "json":
        sys.stdout.buffer.write(render_diff_json(changes))
    else:
        sys.stdout.writelines(f"{line}\n" for line in render_diff_text(changes))
    sys.stdout.flush()
    return evaluate_gate(args.fail_on, new, (change.level for change in changes.new))


def _read_argument_runs(argument: str, max_size: int) -> list[RunReader]:
    """Return the runs of all logs and journals that the command-line `argument` refers to."""
    inputs = read_inputs(expand_arguments([argument], include_journals=True), max_size)
    return [run for log in inputs for run in log.runs]
