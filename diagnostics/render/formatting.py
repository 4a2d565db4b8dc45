"""Formatting of counts, durations and pass paths, shared by all views."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from diagnostics.sarif.errors import Problem

MAX_DURATION_NS = 2**62  # Over a century. A duration in a log can overflow a float.
UNLIMITED_WIDTH = 1_000_000
"""The line width for a pipe or a file, where text is not wrapped."""

_UNITS = (("s", 1e9), ("ms", 1e6), ("µs", 1e3))

Line = list[tuple[str, str]]
"""A line as (text, style name) segments. The text is never parsed as markup."""


def strip_styles(line: Line) -> str:
    return "".join(text for text, _ in line)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1.

    >>> format_count(1, "error"), format_count(1200, "more pass")
    ('1 error', '1,200 more passes')
    """
    suffix = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{suffix}"


def format_duration(nanoseconds: int, at_least: bool = False) -> str:
    """Return `nanoseconds` with three significant digits. `at_least` marks a lower bound.

    >>> format_duration(12_345_678), format_duration(999_900), format_duration(7_200 * 10**9)
    ('12.3 ms', '1.00 ms', '7,200 s')
    >>> format_duration(5_000, at_least=True), format_duration(0, at_least=True)
    ('at least 5.00 µs', 'time unknown')
    """
    if at_least:
        return f"at least {format_duration(nanoseconds)}" if nanoseconds else "time unknown"
    for unit, unit_ns in _UNITS:
        value = min(nanoseconds, MAX_DURATION_NS) / unit_ns
        if value >= 0.9995:
            decimals = 2 if value < 9.995 else 1 if value < 99.95 else 0
            return f"{value:,.{decimals}f} {unit}"
    return f"{nanoseconds} ns"


def format_breadcrumbs(names: Iterable[str], *extra_names: str) -> str:
    """Join the pass `names`, outermost first, and `extra_names`, skipping empty ones.

    >>> format_breadcrumbs(["export", "lower"], "n61")
    'export › lower › n61'
    """
    return " › ".join(name for name in (*names, *extra_names) if name)


def format_relative_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, otherwise unchanged."""
    with contextlib.suppress(ValueError, OSError):  # Outside it, or it was deleted.
        path = path.relative_to(Path.cwd())
    return str(path)


def format_counters(counters: Mapping[str, int]) -> str:
    """Return `counters` as `name=value` pairs on one line."""
    return "  ".join(f"{name}={value:,}" for name, value in counters.items())


def get_level_label(level: str) -> str:
    """Return the label for a SARIF `level`, which is "info" for "none"."""
    return "info" if level == "none" else level


def format_timeline_problem(problem: Problem) -> str:
    """Return the warning that a run's passes and counters are ignored because of `problem`."""
    return f"the timeline is malformed, so its passes and counters are ignored: {problem}"
