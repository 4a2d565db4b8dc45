"""`diagnostics run`: record an unmodified Python program.

This module defines the arguments. `command` runs the program through the `runner` package.
"""

import argparse
import contextlib
import math

from diagnostics.cli.color import add_color_argument
from diagnostics.cli.gate import UNCHECKED_HELP
from diagnostics.runner.job import DEFAULT_OUTPUT

PROGRAM_USAGE = "(SCRIPT | -m MODULE | -c CODE) [ARG ...]"


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [OPTION ...] {PROGRAM_USAGE}"
    parser.epilog = (
        "Exit status: that of the program. If that is 0: 1 if --fail-on fails, 2 if the log "
        "cannot be written."
    )
    add_output_argument(parser)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="verify the IR before and after each pass, and report the pass that makes it invalid",
    )
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="record at DEBUG level, including IR diffs and debug log messages",
    )
    parser.add_argument(
        "--check-outputs",
        action="store_true",
        help="compare the outputs before and after each stage, and report the pass that "
        "changes them",
    )
    parser.add_argument(
        "--inputs",
        metavar="PATH",
        action="append",
        help="one set of inputs for --check-outputs: an .npz file or an ONNX test_data_set_N "
        "directory; can be repeated (default: the program's real and example inputs, and "
        "generated inputs)",
    )
    for flag, metavar, kind in ("--rtol", "R", "relative"), ("--atol", "A", "absolute"):
        help_text = (
            f"{kind} tolerance for the outputs (default: derived from the program's rounding "
            "error or the dtype)"
        )
        parser.add_argument(flag, metavar=metavar, type=parse_tolerance, help=help_text)
    parser.add_argument(
        "--check-calls",
        choices=("first", "sampled", "all"),
        help="which calls of a compiled function or session to check (default: sampled, which "
        "checks calls 1, 2, 4, 8, ... and the first call with new shapes, within a time budget)",
    )
    parser.add_argument(
        "--min-cosine",
        metavar="C",
        type=parse_cosine,
        help="minimum cosine similarity of an output row after a lossy stage, such as "
        "quantization (default: 0.9)",
    )
    parser.add_argument(
        "--no-generated-inputs",
        dest="generate_inputs",
        action="store_const",
        const=False,
        help="check only with real inputs, example inputs and --inputs",
    )
    parser.add_argument(
        "--reproducers",
        action="store_true",
        help="write a reproducer for each failed pass, including weights, to a directory next "
        "to the log",
    )
    parser.add_argument("--children", action="store_true", help="also record Python subprocesses")
    parser.add_argument(
        "--fail-on",
        type=str.lower,
        choices=("error", "unchecked", "warning", "note", "never"),
        metavar="LEVEL",
        help="exit with 1 if a diagnostic has this level or higher: error, warning, note or "
        "never (default: error with --check-outputs or --verify, otherwise never); "
        + UNCHECKED_HELP,
    )
    add_color_argument(parser)
    add_program_arguments(parser)


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"the SARIF log to write (default: {DEFAULT_OUTPUT}, or a unique name in "
        "DIAGNOSTICS_DIR if that is set)",
    )


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_mutually_exclusive_group()
    for flag, kind in ("-m", "module"), ("-c", "code string"):
        help_text = f"run a {kind}, as python {flag} does"
        flags.add_argument(
            flag, dest="python_flag", action="store_const", const=flag, help=help_text
        )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a script or the name of a console script; the remaining arguments are passed to it",
    )


def parse_tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number >= 0, such as 1e-4, got {text!r}")


def parse_cosine(text: str) -> float:
    with contextlib.suppress(ValueError):
        if -1 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from -1 to 1, such as 0.99, got {text!r}")


def run(args: argparse.Namespace) -> int:
    # Slow to import, and `compare` imports this module too.
    from diagnostics.cli.run import command

    return command.run(args)
