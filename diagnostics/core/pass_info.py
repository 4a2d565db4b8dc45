"""`PassInfo`: the public, read-only view of a pass."""

from typing import TYPE_CHECKING, override

from diagnostics.core.locations import Location
from diagnostics.core.recorder import sum_counts

if TYPE_CHECKING:
    from diagnostics.core.passes import Pass


class PassInfo:
    """A live, read-only view of a pass, from a diagnostic's `pass_info`.

    Two views are equal if they describe the same pass.

    >>> from diagnostics import DiagnosticContext, record_pass
    >>> with DiagnosticContext("demo", "1.0"), record_pass("export"), record_pass("fold") as fold:
    ...     pass
    >>> fold.pass_info
    <PassInfo 'export/fold' ok>
    """

    __slots__ = ("_pass",)

    def __init__(self, pass_: "Pass") -> None:
        self._pass = pass_

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, PassInfo) and other._pass is self._pass

    @override
    def __hash__(self) -> int:
        return id(self._pass)

    @override
    def __repr__(self) -> str:
        return f"<PassInfo {self.path!r} {self.status}>"

    @property
    def name(self) -> str:
        """The pass's name."""
        return self._pass.name

    @property
    def path(self) -> str:
        """The names from the outermost pass down to this one, such as `export/fold`."""
        return self._pass.path

    @property
    def parent(self) -> PassInfo | None:
        """The enclosing pass, or None."""
        return None if self._pass.parent is None else PassInfo(self._pass.parent)

    @property
    def status(self) -> str:
        """`running` while the pass is open, and then `ok`, `failed` or `interrupted`."""
        return "running" if self._pass.is_open else self._pass.status

    @property
    def counters(self) -> dict[str, int]:
        """A copy of the pass's counters, excluding those of nested passes."""
        return sum_counts(self._pass.counts)

    @property
    def location(self) -> Location | None:
        """The `location` argument of the pass, or else the call that opened it."""
        return self._pass.location

    @property
    def changed(self) -> bool | None:
        """Whether the pass changed the IR, or None if the IR was not compared."""
        return self._pass.ir and self._pass.ir.changed
