"""`should_run`, with which a user disables optional transforms by name or beyond a count."""

import itertools
import sys
from string.templatelib import Template
from types import FrameType

from diagnostics.core.environment import RAW_ENVIRON, EnvironmentVariable, parse_patterns
from diagnostics.core.locations import locate_or_use_caller
from diagnostics.core.notifications import create_bad_value_notification, ignore_notification
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import get_current_recorder
from diagnostics.core.state import PROCESS, is_recording_suspended
from diagnostics.core.text import matches_any_pattern, to_text


class _TransformLimit:
    """The value of `DIAGNOSTICS_LIMIT`, and the number of transforms counted against it."""

    def __init__(self, setting: str) -> None:
        self.setting = setting
        self.max_count = int(setting) if setting.isdecimal() and len(setting) < 20 else None
        self.is_reached = self.max_count == 0
        self._counter = itertools.count(1)

    def take_next_index(self) -> int:
        """Count one transform, and return its 1-based index."""
        if (index := next(self._counter)) == self.max_count:
            self.is_reached = True
        return index


SKIP = EnvironmentVariable("DIAGNOSTICS_SKIP", parse_patterns)
LIMIT = EnvironmentVariable("DIAGNOSTICS_LIMIT", _TransformLimit)
_SKIP_KEY, _LIMIT_KEY = SKIP.key, LIMIT.key


def should_run(name: str | Template, *, location: object = None) -> bool:
    """Return whether to run the optional pass or rewrite `name`. The default is True.

    `DIAGNOSTICS_SKIP=fuse-*,add_0` makes it False for those names, and `DIAGNOSTICS_LIMIT=17` after
    it has been True 17 times. A skip is recorded in the timeline of the current context, if any.
    `diagnostics bisect` reports the step at the caller's line, or at `location`.

    >>> should_run("fuse-gelu")
    True
    """
    if _SKIP_KEY in RAW_ENVIRON or _LIMIT_KEY in RAW_ENVIRON:
        return _evaluate_filters(to_text(name), location, sys._getframe(1))
    return True


def _evaluate_filters(name: str, location: object, caller: FrameType) -> bool:
    """Return whether the transform `name` runs, and record a skip or a bisection step."""
    is_enabled, index, limit = not matches_any_pattern(SKIP.get(), name), None, LIMIT.get()
    # A check is rerunning the program. That does not count toward the limit, but the filters apply,
    # because a JIT may cache what it compiles.
    if is_recording_suspended():
        return is_enabled and not limit.is_reached
    recorder = get_current_recorder()
    if limit.max_count is not None:
        index = limit.take_next_index() if is_enabled else None
        is_enabled = index is not None and index <= limit.max_count
    elif limit.setting and recorder is not None:
        hint = "expected a non-negative integer, such as 17"
        recorder.notify(
            create_bad_value_notification(
                f"DIAGNOSTICS_LIMIT is ignored: {hint}, got {limit.setting!r}."
            )
        )
    listener = PROCESS.transform_listener if index is not None else None
    if listener is None and (is_enabled or recorder is None):
        return is_enabled
    origin = locate_or_use_caller(
        location, caller, ignore_notification if recorder is None else recorder.notify
    )
    if listener is not None and index is not None:
        should_record_skip = listener(index, name, origin.to_location(), is_enabled)
        if not should_record_skip:  # The log of this bisection trial is discarded.
            return is_enabled
    if recorder is not None and not is_enabled:
        Pass(recorder, name, origin).skip()
    return is_enabled
