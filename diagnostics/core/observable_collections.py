"""A list and a dict with a change callback, so that `diagnostic.tags.append()` is journaled."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, override

from diagnostics.core.text import to_text


def copy_to_list(value: Any) -> list[Any] | None:
    """Return a new list from `value`, a collection or a single item. None stays None."""
    if value is None:
        return None
    if isinstance(value, set | frozenset):
        return sorted(value, key=to_text)
    return list(value) if isinstance(value, list | tuple | Iterator) else [value]


def _wrap_mutator(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that calls `method`, and then the instance's `on_change`."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        self.on_change()
        return result

    return wrapper


class ObservableList(list[Any]):
    __slots__ = ("on_change",)

    def __init__(self, items: Iterable[Any] = (), on_change: Callable[[], object] = bool) -> None:
        super().__init__(items)
        self.on_change = on_change

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ObservableDict(dict[Any, Any]):
    __slots__ = ("on_change",)

    def __init__(self, items: Any = (), on_change: Callable[[], object] = bool) -> None:
        super().__init__(items)
        self.on_change = on_change

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_COMMON_MUTATORS = ("__setitem__", "__delitem__", "pop", "clear")
for _name in (
    *_COMMON_MUTATORS,
    "__iadd__",
    "append",
    "extend",
    "insert",
    "remove",
    "reverse",
    "sort",
):
    setattr(ObservableList, _name, _wrap_mutator(getattr(list, _name)))
for _name in (*_COMMON_MUTATORS, "__ior__", "popitem", "setdefault", "update"):
    setattr(ObservableDict, _name, _wrap_mutator(getattr(dict, _name)))
