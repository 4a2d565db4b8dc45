"""`diagnostics validate`: check logs against the SARIF schema and the specification's rules."""

import argparse
import re
from collections import Counter

from diagnostics.cli.errors import (
    CHECK_FAILED,
    COULD_NOT_RUN,
    SUCCESS,
    format_error,
    print_to_stderr,
    sanitize_line,
)
from diagnostics.cli.file_arguments import expand_arguments
from diagnostics.cli.inputs import add_input_arguments, get_display_name, get_source
from diagnostics.sarif.errors import Problem, UnreadableError
from diagnostics.sarif.reader import read_document
from diagnostics.sarif.validation import check_document

_MAX_PROBLEMS_PER_KIND = 20


def configure_parser(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--github",
        action="store_true",
        help="also check GitHub code scanning's requirements and limits",
    )


def run(args: argparse.Namespace) -> int:
    return max(_validate_file(file, args) for file in expand_arguments(args.files))


def _validate_file(file: str, args: argparse.Namespace) -> int:
    """Print the problems of `file`, and return its exit status."""
    try:
        document = read_document(get_source(file), args.max_size)
    except (UnreadableError, OSError) as error:  # Continue with the other files.
        print_to_stderr(format_error(error))
        return COULD_NOT_RUN
    errors, warnings = check_document(document, github=args.github)
    name = get_display_name(file)
    _print_problems(errors, f"{name}: ")
    _print_problems(warnings, f"{name}: warning: ")
    if not errors:
        print(sanitize_line(f"{name}: valid"))
    return CHECK_FAILED if errors else SUCCESS


def _print_problems(problems: list[Problem], prefix: str) -> None:
    """Print `problems` after `prefix`, with a limit for those that differ only in array indexes.

    A producer usually repeats an error in every result, which would hide the other problems.
    """
    counts_by_kind: Counter[str] = Counter()
    for problem in problems:
        kind = re.sub(r"/[0-9]+(?=/|$)", "/*", problem.pointer)
        counts_by_kind[kind] += 1
        if counts_by_kind[kind] <= _MAX_PROBLEMS_PER_KIND:
            print(sanitize_line(f"{prefix}{problem}"))
    for kind, count in counts_by_kind.items():
        if count > _MAX_PROBLEMS_PER_KIND:
            summary = str(Problem(kind, f"and {count - _MAX_PROBLEMS_PER_KIND:,} more"))
            print(sanitize_line(prefix + summary.replace("['*']", "[*]")))
