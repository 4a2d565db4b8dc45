"""Resolution of the program on the command line: a script, module, code or console script."""

__lazy_modules__ = ["zipfile"]

import argparse
import os
import re
import shlex
import shutil
import sys
import sysconfig
import zipfile

from diagnostics.cli.errors import CommandError, print_to_stderr
from diagnostics.runner.job import CommandLine

_PYTHON_NAME = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
_SHEBANGS = (
    # Installers write this if the interpreter's path is too long for a shebang or has a space.
    re.compile(rb"\A#!/bin/sh\r?\n'''exec' ['\"]?(.+?)['\"]? (?:-\w+ )*\"\$0\""),
    re.compile(rb"\A#! *(?:\S*/env +(?:-S +)?)?(\S+)"),
    # On Windows a console script is a launcher, a shebang and a zip file, one after the other.
    re.compile(rb"(?s)\AMZ.*#!\"?([^\r\n\"]+?\.exe)\"?[^\r\n]*[\r\n]+PK\x03\x04"),
)
_MAX_LAUNCHER_BYTES = 2**20


def find_program(args: argparse.Namespace) -> CommandLine:
    """Return the command line for the program in `args`. Raise `CommandError` if it cannot run."""
    tokens = args.program[1:] if args.program[:1] == ["--"] else args.program
    command = f"diagnostics {args.command}"
    if not tokens:
        raise CommandError(f"{command}: expected a script, -m MODULE or -c CODE")
    name, *arguments = tokens
    if args.python_flag:
        return CommandLine(args.python_flag, name, arguments)
    if _PYTHON_NAME.fullmatch(name) and not os.path.exists(name):
        raise CommandError(f"{name}: no such script (omit the interpreter: {command} SCRIPT)")
    path = _find_script(name)
    interpreter = _read_interpreter(path)
    if path != name and not _PYTHON_NAME.fullmatch(os.path.basename(interpreter)):
        raise CommandError(f"{path}: not a Python script (pass the Python script that it starts)")
    if _is_in_other_environment(interpreter):
        other_command = shlex.join(
            [interpreter, "-m", "diagnostics", args.command, path, *arguments]
        )
        hint = f"install sarif-diagnostics there, then run: {other_command}"
        if path != name or _is_in_same_directory(path, interpreter):
            raise CommandError(f"{path}: installed in another Python environment ({hint})")
        # Continue, as `python SCRIPT` does: many scripts name an interpreter that they do not need.
        print_to_stderr(
            f"{path}: ignoring its shebang, which names another Python (to use that, {hint})"
        )
    return CommandLine("", path, arguments)


def _find_script(name: str) -> str:
    """Return the path of the script `name`, searching the executable path if it does not exist."""
    is_directory_without_main = os.path.isdir(name) and not os.path.exists(
        os.path.join(name, "__main__.py")
    )
    if os.path.exists(name) and not is_directory_without_main:
        return name
    # Search this environment first, because it may not be activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if not os.path.dirname(name) and (script_path := shutil.which(name, path=search_path)):
        return script_path
    if is_directory_without_main:
        return name  # Python reports this error itself.
    raise CommandError(f"{name}: no such script (to run a module, pass -m)")


def _read_interpreter(path: str) -> str:
    """Return the interpreter that the shebang of `path` names, or "" if there is none."""
    if not os.path.isfile(path):  # Reading a pipe would consume the program's source.
        return ""
    with open(path, "rb") as file:
        is_executable = file.peek().startswith(b"MZ") and zipfile.is_zipfile(path)
        prefix = file.read(_MAX_LAUNCHER_BYTES if is_executable else 4096)
    matches = (match for shebang in _SHEBANGS if (match := shebang.match(prefix)))
    return next((os.fsdecode(match[1]) for match in matches), "")


def _is_in_other_environment(interpreter: str) -> bool:
    # Compare directories, because a virtual environment's Python is a link to a shared one.
    return (
        os.path.isabs(interpreter)
        and bool(_PYTHON_NAME.fullmatch(os.path.basename(interpreter)))
        and os.path.exists(interpreter)
        and not _is_in_same_directory(interpreter, sys.executable)
    )


def _is_in_same_directory(first: str, second: str) -> bool:
    return os.path.samefile(os.path.dirname(first) or ".", os.path.dirname(second) or ".")
