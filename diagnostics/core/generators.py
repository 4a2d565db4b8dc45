"""Wrappers for generators and coroutines, whose pass is current only while they run."""

__lazy_modules__ = ["inspect"]

import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

from diagnostics.core.callee import Callee
from diagnostics.core.state import CURRENT_SCOPE, PROCESS


class _ResumableCall:
    """A context manager around one call, which restores the call's scopes at each resumption."""

    def __init__(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._callee = callee
        previous_scope = CURRENT_SCOPE.get()
        self.pass_ = callee.start_pass(
            callee.find_scope(args, kwargs), args, kwargs, PROCESS.sample_random()
        )
        self.inner_scope = CURRENT_SCOPE.get()
        CURRENT_SCOPE.set(previous_scope)
        self.result: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exception_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        if self.pass_ is None:
            return
        if exception is None:
            self._callee.finish_with_result(self.pass_, self.result)
        else:
            self._callee.finish_with_exception(self.pass_, exception)

    def wrap_iterator(self, iterator: Any) -> Any:
        """Return a proxy that runs the generator `iterator` inside the pass."""
        return iterator if self.pass_ is None else _ScopedIterator(self, iterator)

    def run_in_scope(self, method: Callable[..., Any], *args: Any) -> Any:
        previous_scope = CURRENT_SCOPE.get()
        CURRENT_SCOPE.set(self.inner_scope)
        try:
            return method(*args)
        finally:
            self.inner_scope = CURRENT_SCOPE.get()
            CURRENT_SCOPE.set(previous_scope)

    def wrap_awaitable(self, awaitable: Any) -> Any:
        return awaitable if self.pass_ is None else _ScopedIterator(self, awaitable.__await__())


class _ScopedIterator:
    """Runs each resumption inside a call's scope. `yield from` and `await` can delegate to it."""

    def __init__(self, call: _ResumableCall, iterator: Generator[Any, Any, Any]) -> None:
        self._call = call
        self._iterator = iterator

    def __iter__(self) -> Self:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self._call.run_in_scope(self._iterator.send, None)

    def send(self, value: Any) -> Any:
        return self._call.run_in_scope(self._iterator.send, value)

    def throw(self, *exception: Any) -> Any:
        return self._call.run_in_scope(self._iterator.throw, *exception)

    def close(self) -> None:
        self._call.run_in_scope(self._iterator.close)


def wrap_generator(function: Callable[..., Any], callee: Callee) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _ResumableCall(callee, args, kwargs) as call:
            iterator = call.wrap_iterator(function(*args, **kwargs))
            del args, kwargs  # Do not keep the arguments alive longer than the function does.
            call.result = yield from iterator
        return call.result

    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    is_awaitable = flags & inspect.CO_ITERABLE_COROUTINE
    return types.coroutine(wrapper) if is_awaitable else wrapper


def wrap_coroutine(function: Callable[..., Any], callee: Callee) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _ResumableCall(callee, args, kwargs) as call:
            iterator = call.wrap_awaitable(function(*args, **kwargs))
            del args, kwargs
            call.result = await iterator
        return call.result

    return wrapper


def wrap_async_generator(function: Callable[..., Any], callee: Callee) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _ResumableCall(callee, args, kwargs) as call:
            inner = function(*args, **kwargs)
            del args, kwargs
            next_item = _start_without_hooks(inner)
            while True:
                try:
                    item = await call.wrap_awaitable(next_item)
                except StopAsyncIteration:
                    return
                try:
                    next_item = inner.asend((yield item))
                except GeneratorExit:
                    await call.wrap_awaitable(inner.aclose())
                    raise
                except BaseException as thrown:
                    next_item = inner.athrow(thrown)

    return wrapper


def _start_without_hooks(inner: AsyncGenerator[Any, Any]) -> Any:
    """Return `inner.asend(None)` without registering `inner` with the event loop.

    At shutdown, the loop would otherwise close `inner` concurrently with its wrapper.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
