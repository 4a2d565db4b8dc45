"""Shared state: the open scopes of each thread or task, and the process-wide variables."""

import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, Token
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diagnostics.core.diagnostic import Diagnostic
    from diagnostics.core.locations import Location
    from diagnostics.core.observers import Subscription
    from diagnostics.core.options import Verbosity
    from diagnostics.core.passes import Pass
    from diagnostics.core.recorder import Recorder, RecorderOwner

Lane = tuple[int, str]  # A process id and a thread's name.

_RESERVE_BYTES = 24 * 2**20


class Scope:
    """A `with context` block, an open pass or an in-flight diagnostic, linked to its `outer` scope.

    Scopes may close in any order and from any thread, so `close` only sets a flag, and readers of
    the chain skip closed scopes.
    """

    __slots__ = ("current_pass", "diagnostic", "is_open", "outer", "recorder", "verbosity")

    def __init__(
        self,
        recorder: Recorder,
        verbosity: Verbosity,
        current_pass: Pass | None = None,
        diagnostic: Diagnostic | None = None,
    ) -> None:
        self.recorder = recorder
        self.verbosity = verbosity
        self.current_pass = current_pass
        self.diagnostic = diagnostic
        self.outer: Scope | None = None
        self.is_open = False

    def open(self) -> None:
        outer = get_scope_chain()
        if outer is not None and not outer.is_open:
            if (enclosing := outer.outer) is not None and enclosing.is_open:
                outer = enclosing  # The common case: the previous sibling has just closed.
            else:
                outer = _find_open_scope(outer) or (_DETACHED if _is_detached(outer) else None)
        self.outer, self.is_open = outer, True
        CURRENT_SCOPE.set(self)

    def close(self) -> None:
        self.is_open = False
        if (current := get_scope_chain()) is None or current.is_open:
            return
        outer = _find_open_scope(current)
        if outer is None and _get_root(current) is not self and _is_detached(current):
            outer = _DETACHED
        CURRENT_SCOPE.set(outer)


CURRENT_SCOPE: ContextVar[Scope | None] = ContextVar("diagnostics", default=None)


def _get_uninherited_chain() -> Scope | None:
    """Return `CURRENT_SCOPE`, unless this thread only inherited it from its parent thread.

    A pool's thread runs the jobs of every request, not only those of the one that started it.
    """
    scope, thread = CURRENT_SCOPE.get(), PROCESS.thread
    if scope is None or scope is not thread.inherited_scope:
        return scope
    token = CURRENT_SCOPE.set(None)
    if thread.base_context.get(CURRENT_SCOPE) is None:
        thread.inherited_scope = None
        return None
    CURRENT_SCOPE.reset(
        token
    )  # The job runs in a copy of its submitter's context, as `to_thread` does.
    return scope


get_scope_chain: Callable[[], Scope | None] = (
    _get_uninherited_chain if sys.flags.thread_inherit_context else CURRENT_SCOPE.get
)
"""Return the innermost scope of this thread or task, which may be closed."""


def get_current_scope() -> Scope | None:
    """Return the innermost open scope of this thread or task, or else the process's default."""
    if (scope := get_scope_chain()) is None:
        return PROCESS.default_scope
    while not scope.is_open:
        if scope.outer is None:
            if _is_detached(scope):
                return PROCESS.fallback_scope
            return PROCESS.open_scopes.get(scope.recorder, PROCESS.default_scope)
        scope = scope.outer
    return None if scope is _SUSPENDED else scope


def uses_default_scope() -> bool:
    """Return whether this thread or task belongs to no particular context."""
    if (scope := get_scope_chain()) is None:
        return True
    if _find_open_scope(scope) is not None or _is_detached(scope):
        return False
    return _get_root(scope).recorder not in PROCESS.open_scopes


def _get_root(scope: Scope) -> Scope:
    while scope.outer is not None:
        scope = scope.outer
    return scope


def _is_detached(scope: Scope) -> bool:
    """Return whether the chain of closed scopes from `scope` began in a context that has closed.

    A task that outlives its context must not report into the context of another request.
    """
    root = _get_root(scope)
    return root is _DETACHED or root.recorder.end_ns is not None


def iter_open_scopes(recorder: Recorder) -> Iterator[Scope]:
    """Yield the open scopes of `recorder` in this thread or task, innermost first."""
    scope = get_scope_chain()
    while scope is not None:
        if scope.is_open and scope.recorder is recorder:
            yield scope
        scope = scope.outer


def _find_open_scope(scope: Scope | None) -> Scope | None:
    while scope is not None and not scope.is_open:
        scope = scope.outer
    return scope


_SUSPENDED = Scope(None, None)  # type: ignore[arg-type]
_SUSPENDED.is_open = True
# The root of the chain in a task that has outlived its context. It is never open.
_DETACHED = Scope(None, None)  # type: ignore[arg-type]


def suspend_recording() -> Token[Scope | None]:
    """Return a context manager in which no context is current, for the library's internal work."""
    get_scope_chain()  # Discard an inherited chain, which the token would restore.
    return CURRENT_SCOPE.set(_SUSPENDED)


def is_recording_suspended() -> bool:
    return _find_open_scope(get_scope_chain()) is _SUSPENDED


class _ThreadState(threading.local):
    def __init__(self) -> None:
        thread = threading.current_thread()
        self.lane: Lane = os.getpid(), thread.name
        self.base_context: Context = getattr(thread, "_context", None) or Context()
        self.inherited_scope = self.base_context.get(CURRENT_SCOPE)
        self.active_subscriptions: list[Subscription] = []


class _ProcessState:
    """Process-wide state. Readers take no lock, because each update is a single assignment."""

    __slots__ = (
        "context_open_hooks",
        "contexts",
        "default_scope",
        "dispatched_api_names",
        "fallback_scope",
        "fork_count",
        "fork_hooks",
        "journal_ids",
        "lock",
        "max_sample_rate",
        "memory_reserve",
        "open_scopes",
        "sample_random",
        "seen_api_names",
        "subscriptions",
        "thread",
        "transform_listener",
    )

    def __init__(self) -> None:
        # A builtin dict, because every decorated call tests whether it is empty.
        self.contexts: dict[int, weakref.ref[RecorderOwner]] = {}
        # Each is called with a context's recorder when the context opens.
        self.context_open_hooks: list[Callable[[Recorder], None]] = []
        # For each open context, the scope of a thread that has not entered it.
        self.open_scopes: dict[Recorder, Scope] = {}
        # The scope of the context that `diagnostics run` opens around the program.
        self.fallback_scope: Scope | None = None
        # The scope of the threads that have entered no context. See `_update_default_scope`.
        self.default_scope: Scope | None = None
        self.subscriptions: tuple[Subscription, ...] = ()
        self.max_sample_rate = 0.0
        self.sample_random: Callable[[], float] = float  # Returns 0.0 until an observer samples.
        self.dispatched_api_names: dict[str, object] = {}
        # Names for which `log_api_usage_once` returns early. Cleared when an observer is added.
        self.seen_api_names: set[object] = set()
        self.journal_ids = itertools.count(1)  # The ids of diagnostics in journals.
        # For `diagnostics bisect`: receives each transform's index, name and location, and whether
        # it runs. It returns whether to record a skip.
        self.transform_listener: Callable[[int, str, Location, bool], bool] | None = None
        self.thread = _ThreadState()
        self.lock = threading.RLock()
        self.fork_hooks: list[Callable[[], None]] = []
        self.fork_count = 0
        # Untouched memory, which is released so that a `MemoryError` can be recorded.
        self.memory_reserve: object = None

    def add_context(self, context: RecorderOwner) -> Callable[[], Any]:
        """Register `context` until it is freed, and return a weak reference to it."""
        unregister = functools.partial(self.contexts.pop, id(context))
        self.contexts[id(context)] = reference = weakref.ref(context, unregister)
        return reference

    def context_opened(self, scope: Scope) -> None:
        with self.lock:
            if self.fallback_scope is None or scope.recorder is not self.fallback_scope.recorder:
                self.open_scopes[scope.recorder] = scope
            self._update_default_scope()

    def context_closed(self, recorder: Recorder) -> None:
        with self.lock:
            self.open_scopes.pop(recorder, None)
            self._update_default_scope()

    def set_fallback_scope(self, scope: Scope | None) -> None:
        with self.lock:
            self.fallback_scope = scope
            self._update_default_scope()

    def _update_default_scope(self) -> None:
        """Use the only open context as the default, or else the fallback scope."""
        candidates = list(self.open_scopes.values()) if len(self.open_scopes) == 1 else ()
        self.default_scope = candidates[0] if candidates else self.fallback_scope

    def get_live_contexts(self) -> list[RecorderOwner]:
        contexts = (reference() for reference in list(self.contexts.values()))
        return [context for context in contexts if context is not None]

    def start_sampling(self) -> None:
        import random

        # A private generator, so that the host's random sequence is unaffected.
        self.sample_random = random.Random().random

    def allocate_memory_reserve(self) -> None:
        import mmap

        from diagnostics.sarif.io import suppress_system_errors

        with suppress_system_errors():
            self.memory_reserve = self.memory_reserve or mmap.mmap(
                -1, _RESERVE_BYTES, access=mmap.ACCESS_COPY
            )

    def count_fork(self) -> None:
        self.fork_count += 1

    def use_child_journal_ids(self) -> None:
        """Switch to a range of journal ids that is unique to this process, if not yet done."""
        if next(self.journal_ids) >> 31 != os.getpid():
            self.journal_ids = itertools.count(os.getpid() << 31)

    def reset_after_fork(self) -> None:
        self.lock = threading.RLock()  # Another thread may have held the lock at the fork.
        self.thread = _ThreadState()
        self.thread.inherited_scope = None  # The forking thread keeps the scopes that it opened.
        self.use_child_journal_ids()
        self.dispatched_api_names.clear()
        self.seen_api_names.clear()
        if self.sample_random is not float:
            self.start_sampling()
        for hook in self.fork_hooks:
            hook()


PROCESS = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=PROCESS.count_fork, after_in_child=PROCESS.reset_after_fork)


def get_host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.getenv("COMPUTERNAME", "")


def get_parent_process_id() -> int | None:
    """Return the id of the process that started this one through `multiprocessing`, or None."""
    module = sys.modules.get("multiprocessing.process")
    parent = None if module is None else module.parent_process()
    return None if parent is None else int(parent.pid)


def register_fork_hook(hook: Callable[[], None]) -> Callable[[], None]:
    """Register `hook` to be called in a child process immediately after a fork."""
    PROCESS.fork_hooks.append(hook)
    return hook
