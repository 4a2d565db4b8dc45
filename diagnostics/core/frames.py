"""The host's call stack, and the selection of the user's frames."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType

from diagnostics.core.locations import Location, get_frame_location
from diagnostics.core.source_files import is_interactive_cell, is_internal_file
from diagnostics.interruptions import reraise_interruption

MAX_FRAMES = 64

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_installed(filename: str) -> bool:
    """Return whether `filename` belongs to an installed package or to the standard library."""
    components = filename.replace("\\", "/").split("/")
    return (
        "site-packages" in components
        or "dist-packages" in components
        or filename.startswith((_STANDARD_LIBRARY, "<frozen "))
        or is_internal_file(filename)
    )


def get_caller_frame(frames_to_skip: int = 0) -> FrameType:
    """Return the frame that called this library, or the one `frames_to_skip` further out."""
    frames = list(itertools.islice(_iter_host_frames(sys._getframe()), max(frames_to_skip, 0) + 1))
    return frames[-1] if frames else sys._getframe()


def get_stack_locations(frames_to_skip: int = 0) -> list[Location]:
    """Return the locations of the host's current stack, innermost first."""
    skip = max(frames_to_skip, 0)
    frames = itertools.islice(_iter_host_frames(sys._getframe()), skip, skip + MAX_FRAMES)
    return [get_frame_location(frame) for frame in frames]


def select_user_location(locations: Sequence[Location], source_root: str) -> Location | None:
    """Return the first of `locations` in the user's code, or else the best approximation.

    The preference is: under `source_root` or in a notebook cell, not installed, in any file, any.
    """
    with_uri = [(location, str(location.uri)) for location in locations if location.uri]
    in_files = [
        (location, uri)
        for location, uri in with_uri
        if not uri.startswith("<") or is_interactive_cell(uri)
    ]
    uninstalled = [(location, uri) for location, uri in in_files if not is_installed(uri)]
    root = os.path.join(_resolve_path(source_root), "")
    in_project = (
        pair
        for pair in uninstalled
        if is_interactive_cell(pair[1]) or _resolve_path(pair[1]).startswith(root)
    )
    best = next(itertools.chain(in_project, uninstalled, in_files), None)
    return best[0] if best else next(iter(locations), None)


def _resolve_path(path: str) -> str:
    try:
        return os.path.normcase(os.path.realpath(path, strict=True))
    except (OSError, ValueError) as error:  # The file does not exist.
        reraise_interruption(error)
        return path


def _iter_host_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not is_internal_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back
