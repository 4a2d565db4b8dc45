"""Exceptions for invalid or unreadable logs, and helpers that format their messages."""

import reprlib
from collections.abc import Iterable
from typing import Any, override

import attrs

_short_repr = reprlib.Repr()
_short_repr.maxlevel, _short_repr.maxstring, _short_repr.maxother = 1, 100, 100


@attrs.frozen
class Problem:
    """One problem in a log: `pointer` is its JSON pointer (RFC 6901), and `message` its cause.

    >>> print(Problem("/runs/0/results/3/level", "unknown level 'fatal'"))
    runs[0].results[3].level: unknown level 'fatal'
    """

    pointer: str
    message: str

    @override
    def __str__(self) -> str:
        path = "".join(map(_format_accessor, self.pointer.split("/")[1:])).removeprefix(".")
        return f"{path}: {self.message}" if path else self.message


class InvalidSarifError(ValueError):
    """A log violates the SARIF schema. `problems` lists each violation."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    @override
    def __str__(self) -> str:
        return summarise_problems(self.problems)


class UnreadableError(ValueError):
    """A file cannot be read as SARIF 2.1.0. The message names the file and the cause."""


class SizeLimitError(UnreadableError):
    """A file exceeds the size limit. A caller that lets the user set the limit adds a hint."""


def create_problem(json_path: Iterable[str | int], message: str) -> Problem:
    """Return a `Problem` whose pointer is `json_path`, a sequence of keys and indexes."""
    escaped = (str(token).replace("~", "~0").replace("/", "~1") for token in json_path)
    return Problem("".join(f"/{token}" for token in escaped), message)


def summarise_problems(problems: list[Problem]) -> str:
    """Return the first of `problems` as a string, followed by the number of remaining ones."""
    first = str(problems[0]) if problems else "invalid SARIF"
    return f"{first} (and {len(problems) - 1:,} more)" if len(problems) > 1 else first


def quote(value: Any) -> str:
    """Return a truncated, single-line `repr` of `value` for an error message."""
    return _short_repr.repr(value)


def _format_accessor(token: str) -> str:
    """Format a JSON pointer `token` as `[0]`, `.key` or `['other key']`."""
    key = token.replace("~1", "/").replace("~0", "~")
    if key.isascii() and key.isdigit():
        return f"[{key}]"
    return f".{key}" if key.removeprefix("$").isidentifier() else f"[{quote(key)}]"
