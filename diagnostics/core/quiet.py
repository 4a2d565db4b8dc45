"""The fast path of a dropped log message. The optional extension `_quiet.c` accelerates it."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, override

from diagnostics.templates import resolve_template

_quiet: Any = None
if not TYPE_CHECKING:
    try:
        import diagnostics.core._quiet as _quiet
    except ImportError:
        _quiet = None

HAS_C_EXTENSION = _quiet is not None
_NUMERIC_METHODS = ("__float__", "__int__", "__index__")


class LazyString:
    """Calls `function(*args, **kwargs)` each time it is converted to text, and never before.

    It can be a log message or an argument of one, a section's title, or a diagnostic's message. If
    `function` returns a number, formats such as `%.2f` and `%d` work.

    >>> shapes = LazyString(" × ".join, ["1", "3", "224"])
    >>> "Input: %s" % shapes
    'Input: 1 × 3 × 224'
    """

    __slots__ = ("_arguments", "_keywords")

    def __init__[**P](
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._arguments: tuple[Any, ...] = (function,) + args  # noqa: RUF005 (faster)
        self._keywords: dict[str, Any] | None = kwargs

    @override
    def __str__(self) -> str:
        return str(_evaluate(self))

    __repr__ = __str__

    @override
    def __format__(self, specification: str) -> str:
        value: object = _evaluate(self)
        has_default_format = type(value).__format__ is object.__format__
        return format(
            str(value) if has_default_format or not specification else value, specification
        )

    def __float__(self) -> float:
        return float(_evaluate(self))

    def __int__(self) -> int:
        return int(_evaluate(self))

    def __index__(self) -> int:
        return operator.index(_evaluate(self))


def _evaluate(lazy: LazyString) -> Any:
    function, *args = lazy._arguments
    return resolve_template(function(*args, **lazy._keywords or {}))


if HAS_C_EXTENSION and not TYPE_CHECKING:
    # Not a subclass, whose instances are slower to free. `pickle` and attrs read `__slots__`.
    for _name in "__doc__", "__slots__", "__str__", "__repr__", "__format__", *_NUMERIC_METHODS:
        setattr(_quiet.LazyString, _name, vars(LazyString)[_name])
    _quiet.describe_init(LazyString.__init__)
    LazyString = _quiet.LazyString


class _DroppedSection:
    """A no-op context manager. Its methods are builtins: Python ones would double its cost."""

    __slots__ = ()
    # A tuple's `__init__` accepts any arguments and returns None. `with` omits the instance when it
    # calls a builtin, but `ExitStack` passes it.
    __enter__: Any = _quiet.do_nothing if HAS_C_EXTENSION else ().__init__  # type: ignore[misc]
    __exit__: Any = __enter__


DROPPED_SECTION = _DroppedSection()


def guard_methods(cls: type, threshold_slot: str, **levels: int) -> None:
    """Wrap `log`, `log_section` and the methods in `levels` with a level check in C.

    A call returns early if its level is below the value in the instance's slot `threshold_slot`.
    """
    if HAS_C_EXTENSION:
        members = vars(cls)
        for name, level in {**levels, "log": 0, "log_section": 0}.items():
            dropped_result = DROPPED_SECTION if name == "log_section" else None
            guarded = _quiet.GuardedMethod(
                members[name], members[threshold_slot], level, dropped_result
            )
            setattr(cls, name, guarded)
