"""Selection of the user's frame, in the current stack or in a textual stack trace from torch."""

import ast
import functools
import re
import sys
from collections.abc import Iterable, Sequence
from traceback import FrameSummary
from types import FrameType

import attrs

from diagnostics.core.frames import get_caller_frame, is_installed
from diagnostics.core.locations import Location, get_frame_location
from diagnostics.core.source_files import get_source_line, offset_to_column

_FRAME = (
    r'(?m)^ *File "(?P<path>.+)", line (?P<line>\d+), in (?P<function>.+)'
    r'(?:\n(?! *File ")(?P<code>.+)(?:\n(?P<carets> *[~^]+) *$)?)?'
)
_PACKAGE = r".*(?:site|dist)-packages[\\/]([^\\/]+)"
_RESUME_FUNCTION = r"torch_dynamo_resume_in_(.+)_at_\d+"


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    """Return whether `filename` is neither an installed package's file nor generated code."""
    return not (filename.startswith("<") or is_installed(filename))


def get_filename(frame: Location) -> str:
    return str(frame.uri or "<unknown>")


def get_user_call_site() -> Location:
    """Return the innermost frame in the user's code, or else the caller of this library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or get_caller_frame()
    return get_frame_location(frame)


def find_user_location(trace: object, logical_name: str | None) -> Location:
    """Return the innermost frame of `trace` in the user's code, the model's, or any file."""
    frames = parse_stack_trace(trace)
    in_files = [frame for frame in frames if not str(frame.uri).startswith("<")]
    user_frames = [frame for frame in in_files if is_user_file(get_filename(frame))]
    candidates = user_frames or get_model_frames(in_files) or in_files or frames
    return attrs.evolve(candidates[0] if candidates else Location(), logical_name=logical_name)


def select_user_frame(frames: Sequence[Location]) -> Location | None:
    """Return the innermost of `frames` that is in the user's code or in the model's package."""
    return next(iter(get_model_frames(frames)), None)


def find_user_call(location: Location, frames: Sequence[Location]) -> Location | None:
    """Return the user's line that leads to `location`, if `location` is in a package."""
    if is_user_file(get_filename(location)):
        return None
    call = (
        next((frame for frame in frames if is_user_file(get_filename(frame))), None)
        or get_user_call_site()
    )
    return (
        attrs.evolve(call, message="Reached from here")
        if is_user_file(get_filename(call))
        else None
    )


def get_model_frames(frames: Sequence[Location]) -> list[Location]:
    """Return the `frames` in user code or in a non-torch package with a `forward` frame."""
    in_files = [frame for frame in frames if not get_filename(frame).startswith("<")]
    forwards = (frame for frame in in_files if str(frame.function).rpartition(".")[2] == "forward")
    packages = {_get_package_name(str(frame.uri)) for frame in forwards} - {"torch", None}
    return [
        frame
        for frame in in_files
        if is_user_file(get_filename(frame)) or _get_package_name(str(frame.uri)) in packages
    ]


def convert_frame_summaries(stack: Iterable[FrameSummary] | None) -> list[Location]:
    """Return the locations of `stack`, which Dynamo records while tracing, innermost first."""
    locations = []
    for frame in stack or ():
        line = get_source_line(frame.filename, frame.lineno or 0)
        is_one_line = frame.end_lineno == frame.lineno
        start, end = frame.colno, frame.end_colno if is_one_line else None
        columns = offset_to_column(line, start), offset_to_column(line, end)
        location = Location(frame.filename, frame.lineno, None, *columns)
        locations.append(attrs.evolve(location, function=get_source_function_name(frame.name)))
    return locations[::-1]


def get_source_function_name(function: str) -> str:
    """Return the original name of `function`, which Dynamo renames after a graph break."""
    while match := re.fullmatch(_RESUME_FUNCTION, function):
        function = match[1]
    return function


def _get_package_name(filename: str) -> str | None:
    match = re.search(_PACKAGE, filename)
    return match[1] if match else None


def parse_stack_trace(trace: object) -> list[Location]:
    """Return the locations in the textual stack `trace`, innermost first."""
    return [*map(_parse_frame, re.finditer(_FRAME, trace))][::-1] if isinstance(trace, str) else []


def _parse_frame(frame: re.Match[str]) -> Location:
    start, end = _parse_columns(frame)
    return Location(
        frame["path"],
        int(frame["line"]) or None,
        start_column=start,
        end_column=end,
        snippet=(frame["code"] or "").strip() or None if frame["path"].startswith("<") else None,
        function=frame["function"].strip(),
    )


def _parse_columns(frame: re.Match[str]) -> tuple[int | None, int | None]:
    """Return the source columns of the carets in `frame`. Dynamo reindents the marked line."""
    code, carets = frame["code"], frame["carets"]
    source = get_source_line(frame["path"], int(frame["line"]))
    if not carets or source.strip() != code.strip() or len(carets) > len(code):
        return None, None
    shift = _get_indentation(source) - _get_indentation(code) + 1
    start, end = _get_indentation(carets), len(carets)
    if not _is_expression(code[start:end]) and _is_expression(code[start : end - 1]):
        end -= 1  # Dynamo marks one extra character if the line has one.
    return start + shift, end + shift


def _is_expression(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError, ValueError:
        return False
    return not text.endswith((" ", ","))


def _get_indentation(text: str) -> int:
    return len(text) - len(text.lstrip())
