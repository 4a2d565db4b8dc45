"""Parsing what `faulthandler` writes: a paragraph for each thread, innermost frame first."""

import itertools
import os
import re
from typing import NamedTuple

from diagnostics.core.locations import Location
from diagnostics.core.source_files import is_internal_file

_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_THREAD = re.compile(r"^(Current thread|Thread) 0x\w+(?: \[(.*)\])? \(most recent", re.MULTILINE)
_PYTHON_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_NATIVE_FRAME = re.compile(r'^  Binary file "(.*)"(?:, at (\S+))? \[', re.MULTILINE)
# The interpreter, which also runs the signal handler, and the C and C++ runtime libraries.
_RUNTIME_BINARY = re.compile(r"(?i)(?:lib)?python|lib(?:c|pthread|gcc_s|stdc\+\+|system\w*)[.-]")
_INTERPRETER_LOOP = "_PyEval_EvalFrame"


class ThreadStack(NamedTuple):
    name: str | None
    is_current: bool
    """Whether this thread received the signal."""
    frames: list[Location]


class NativeFrame(NamedTuple):
    binary: str
    """The file name of the executable or shared library."""
    symbol: str
    """`function+offset`, or the offset alone."""


def parse_threads(dump: str) -> list[ThreadStack]:
    """Return the Python stacks in `dump`, without this library's frames."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), dump)
    threads = []
    for paragraph in text.split("\n\n"):
        if frames := _PYTHON_FRAME.findall(paragraph):
            header = _THREAD.search(paragraph)
            locations = [
                Location(path, int(line) if line.isdecimal() else None, function=function)
                for path, line, function in frames
                if not is_internal_file(path)
            ]
            is_current = header is not None and header[1] == "Current thread"
            threads.append(ThreadStack(header and header[2], is_current, locations))
    return threads


def parse_native_stack(dump: str) -> list[NativeFrame]:
    """Return the C stack of the thread that crashed, which is empty if `dump` has none."""
    return [
        NativeFrame(os.path.basename(path), symbol) for path, symbol in _NATIVE_FRAME.findall(dump)
    ]


def drop_handler_frames(frames: list[NativeFrame]) -> list[NativeFrame]:
    """Return `frames` without the leading ones in the interpreter, which are `faulthandler`'s."""
    return list(itertools.dropwhile(lambda frame: frame.binary == frames[0].binary, frames))


def find_innermost_library(frames: list[NativeFrame]) -> str | None:
    """Return the innermost library that is not part of the runtime.

    Libraries further out than the running Python frame only called back into Python.
    """
    inner = itertools.takewhile(lambda frame: _INTERPRETER_LOOP not in frame.symbol, frames)
    interpreter = frames[0].binary if frames else None
    binaries = (frame.binary for frame in inner if frame.binary != interpreter)
    return next((binary for binary in binaries if not _RUNTIME_BINARY.match(binary)), None)
