"""Dispatch on the type of a host's object, and the names of such types and of functions."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, overload


class TypeDispatcher[T]:
    """Single dispatch that also supports a special method on the value's type.

    The order is: a function registered for the exact type, `special_method`, a function registered
    for a base class, and the first matching entry of `builtin_handlers`, whose last is for
    `object`.
    """

    def __init__(
        self,
        special_method: str,
        builtin_handlers: Iterable[tuple[Any, Callable[[Any], T]]],
        common_types: Iterable[type] = (),
    ) -> None:
        self._special_method = special_method
        self._builtin_handlers = builtin_handlers
        self._dispatcher = functools.singledispatch(_default_handler)
        # Callers may skip the dispatch for these types. A registration removes those that it
        # affects.
        self._fast_path_types = set(common_types)
        self._generation = 0  # Counts registrations, each of which invalidates cached results.
        # Keyed by id, so that a class created at run time can be freed.
        self._handler_cache: dict[int, tuple[Callable[[Any], T], object]] = {}

    @overload
    def register[F: Callable[..., Any]](
        self, cls: type, function: None = None, /
    ) -> Callable[[F], F]: ...
    @overload
    def register[F: Callable[..., Any]](self, function: F, /) -> F: ...
    @overload
    def register[F: Callable[..., Any]](self, cls: type, function: F, /) -> F: ...
    def register(self, cls: Any, function: Any = None, /) -> Any:
        """Register a function for a type, in any form that `functools.singledispatch` accepts."""
        registered = self._dispatcher.register(cls, function)
        if function is None and registered is not cls:
            return functools.partial(self.register, cls)
        self._handler_cache.clear()
        self._generation += 1
        dispatch = self._dispatcher.dispatch
        self._fast_path_types -= {
            fast_path_type
            for fast_path_type in self._fast_path_types
            if dispatch(fast_path_type) is not _default_handler
        }
        return registered

    def _get_handler(self, cls: type) -> Callable[[Any], T]:
        if (cached := self._handler_cache.get(id(cls))) is None:
            cached = self._handler_cache[id(cls)] = (
                self._resolve_handler(cls),
                evict_when_freed(cls, self._handler_cache),
            )
        return cached[0]

    def _resolve_handler(self, cls: type) -> Callable[[Any], T]:
        function: Callable[[Any], T] = self._dispatcher.dispatch(cls)
        if function is _default_handler:
            function = next(
                handler for bases, handler in self._builtin_handlers if issubclass(cls, bases)
            )
        if cls in self._dispatcher.registry or getattr(cls, self._special_method, None) is None:
            return function

        def call_special_method(value: Any) -> T:
            result: T = getattr(type(value), self._special_method)(value)
            return function(value) if result is NotImplemented else result

        return call_special_method


def evict_when_freed(value: object, cache: dict[int, Any]) -> object:
    """Return a weak reference that removes `id(value)` from `cache` when `value` is freed.

    The caller must retain it. Its callback is not a Python function, in which an exception from a
    signal handler would be lost.
    """
    return weakref.ref(value, functools.partial(cache.pop, id(value)))


def _default_handler(value: Any) -> Any:
    """The sentinel that the registry returns for a type without a registered function."""


def format_type_name(value: object) -> str:
    """Return the type of `value` as `<package.Class>`, or `<Class>` for a builtin."""
    cls = type(value)
    package = str(cls.__module__).partition(".")[0]
    return (
        f"<{cls.__name__}>"
        if package in ("builtins", "__main__")
        else f"<{package}.{cls.__name__}>"
    )


def get_display_name(function: object) -> str:
    """Return the qualified name of `function` without enclosing functions: `Exporter.lower`."""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    return name.rpartition("<locals>.")[2] if isinstance(name, str) else type(function).__name__
