"""The entry point: runs the requested subcommand, and prints its errors as one line."""

import argparse
import contextlib
import errno
import gc
import importlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from diagnostics.cli.errors import COULD_NOT_RUN, CommandError, format_error, print_to_stderr
from diagnostics.sarif.errors import InvalidSarifError, UnreadableError

# Each key names a module of this package with `configure_parser(parser)` and `run(args) -> int`.
COMMANDS = {
    "validate": "check logs against the SARIF schema and specification",
    "show": "print logs in the terminal, or convert them to another format",
    "merge": "combine several logs into one",
    "diff": "list the diagnostics, passes and counters that differ between two logs",
    "compare": "run two ONNX models on the same inputs, and find the nodes that differ most",
    "run": "run an unmodified Python program and record a log",
    "bisect": "find the first should_run() step that makes a program fail",
    "recover": "write a log from the journals of a run that crashed or was killed",
    "rules": "check a rule catalogue, and print the rules of a catalogue or log as Markdown",
}

_SIGINT_EXIT_STATUS = 130  # 128 + SIGINT, as in a shell.
_SIGPIPE_EXIT_STATUS = 141  # 128 + SIGPIPE. Not 0, because the gate may not have run.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command `argv`, by default `sys.argv[1:]`, and return its exit status.

    That is 0 on success, 1 if a check failed, and 2 if the command could not run.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with _disable_garbage_collection():
            return _run_command(arguments)
    except KeyboardInterrupt:
        return _SIGINT_EXIT_STATUS
    except (CommandError, UnreadableError, InvalidSarifError, OSError) as error:
        if _is_broken_pipe(error):
            # Prevent a second `BrokenPipeError` when Python flushes standard output at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _SIGPIPE_EXIT_STATUS
        print_to_stderr(format_error(error))
    except (MemoryError, ImportError) as error:
        # Importing an extension module fails if there is no memory to map it.
        if isinstance(error, ImportError) and not re.search("to map|allocate memory", str(error)):
            raise
        print_to_stderr("diagnostics: out of memory (try fewer or smaller input files)")
    return COULD_NOT_RUN


def run_process() -> int:
    """Call `main` in a process that then exits, without a garbage collection of the whole heap."""
    gc.disable()  # Otherwise `main` enables the collector, which then visits every new object.
    # `importlib.metadata` imports `zipfile` to search a missing entry, such as `python315.zip`.
    sys.path[:] = [
        entry for entry in sys.path if not entry.endswith(".zip") or os.path.exists(entry)
    ]
    status = main()
    gc.freeze()  # Python collects at exit even if the collector is disabled.
    return status


def _run_command(arguments: list[str]) -> int:
    args = _create_parser(arguments[0] if arguments else None).parse_args(arguments)
    if args.version:
        return _print_version()
    # Under `run`, standard output belongs to the program, and may be closed.
    owns_output = args.command != "run"
    if owns_output and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The encoding may not be UTF-8.
    status = int(_import_command(args.command).run(args))
    if owns_output:
        sys.stdout.flush()
    return status


def _is_broken_pipe(error: Exception) -> bool:
    """Return whether `error` is from writing to a closed pipe, which is EINVAL on Windows."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _create_parser(first_argument: str | None) -> argparse.ArgumentParser:
    """Return the parser for a command line that starts with `first_argument`."""
    parser = argparse.ArgumentParser(
        prog="diagnostics",
        description="Record and inspect SARIF 2.1.0 logs, and find the cause of wrong outputs.",
        epilog="Exit status: 0 success, 1 a check failed, 2 the command could not run.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=first_argument != "--version"
    )
    # The other subparsers appear only in the top-level help and in the "invalid choice" error.
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        summary = COMMANDS[name]
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        if name == first_argument:  # Import only this command, to reduce startup time.
            _import_command(name).configure_parser(subparser)
    return parser


def _import_command(command: str) -> ModuleType:
    return importlib.import_module(f"diagnostics.cli.{command}")


def _print_version() -> int:
    from importlib import metadata  # Slow to import.

    from diagnostics.core.quiet import HAS_C_EXTENSION

    implementation = f"quiet path in {'C' if HAS_C_EXTENSION else 'Python'}"
    try:
        print(f"diagnostics {metadata.version('sarif-diagnostics')} ({implementation})")
    except metadata.PackageNotFoundError:
        print(f"diagnostics (a checkout that is not installed; {implementation})")
    return 0


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    # A parsed log has millions of containers and no cycles. Collection doubles the parsing time.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
