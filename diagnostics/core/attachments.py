"""Stacks, code flows, graphs and fixes of a diagnostic. Imported lazily, as many runs use none."""

from collections.abc import Iterable, Mapping
from string.templatelib import Template
from typing import Self

import attrs

from diagnostics.core.frames import MAX_FRAMES
from diagnostics.core.locations import Location


@attrs.define
class StackFrame:
    """One frame of a `Stack`."""

    location: Location

    def __diagnostic_location__(self) -> Location:
        return self.location


@attrs.define
class Stack:
    """A call stack, innermost frame first."""

    frames: list[StackFrame] = attrs.Factory(list)
    message: str | None = None


@attrs.define
class ThreadFlowLocation:
    """One step of the code flow that leads to a diagnostic, with the `state` at that step."""

    location: Location
    state: Mapping[str, object]
    index: int
    stack: Stack | None = None


@attrs.define
class Graph:
    """A named graph, whose text is `graph`."""

    graph: str
    name: str
    description: str | None = None


@attrs.define
class Fix:
    """An edit that an editor can apply: `replacement` replaces the region of `location`."""

    description: str | Template
    location: Location
    replacement: str
    _additional_edits: tuple[tuple[Location, str], ...] = attrs.field(default=(), init=False)

    @classmethod
    def from_edits(cls, description: str | Template, edits: Iterable[tuple[Location, str]]) -> Self:
        """Create one fix from `(location, replacement)` pairs, which are applied together.

        Each location refers to the unedited source. They may be in several files, and must not
        overlap. `location` and `replacement` are those of the first edit.

        >>> first, second = Location("main.toy", 1), Location("main.toy", 7)
        >>> len(Fix.from_edits("Delete both lines.", [(first, ""), (second, "")]).edits)
        2
        """
        # With no edits it has no region, which the log reports in a notification.
        first, *remaining = [(location, text) for location, text in edits] or [(Location(), "")]
        fix = cls(description, *first)
        fix._additional_edits = tuple(remaining)
        return fix

    @property
    def edits(self) -> list[tuple[Location, str]]:
        """All of the fix's `(location, replacement)` pairs."""
        return [(self.location, self.replacement), *self._additional_edits]


def create_stack(locations: Iterable[Location], message: str) -> Stack:
    """Return a `Stack` of at most `MAX_FRAMES` of `locations`, omitting those in the middle."""
    retained = list(locations)
    if len(retained) > MAX_FRAMES:
        message += f" ({len(retained) - MAX_FRAMES} frames in the middle omitted)"
        retained[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = []
    return Stack([StackFrame(location) for location in retained], message)
