"""Temporary patches of a library's functions, which are transparent to the program."""

__lazy_modules__ = ["inspect"]

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, override

from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder, get_current_recorder
from diagnostics.core.state import PROCESS, register_fork_hook
from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import CANNOT_HOOK

Function = Callable[..., Any]


def skip_in_stacklevel[F: Function](function: F) -> F:
    """Make `warnings` and `logging` skip the frame of `function` when they apply a `stacklevel`.

    Both skip a frame whose file name contains "importlib" and "_bootstrap".
    """
    function.__code__ = _mark_as_importlib(function.__code__)
    return function


@functools.cache
def _mark_as_importlib(code: CodeType) -> CodeType:
    return code.replace(co_filename=f"{code.co_filename} (skipped like importlib._bootstrap)")


def drop_catching_frame(exception: BaseException) -> None:
    """Remove the catching frame from `exception`'s traceback. A bare `raise` does not re-add it."""
    if (entry := exception.__traceback__) is not None:
        BaseException.with_traceback(exception, entry.tb_next)


# After a graph break, Dynamo compiles each Python function that receives a tensor, and a log
# record's arguments may contain one. This maps each code object that Dynamo must skip to whether it
# also skips the callees. Only this package's code is marked, so torch is not patched.
_DYNAMO_SKIPS: dict[CodeType, bool] = {}


def skip_dynamo_recursively[F: Function](function: F) -> F:
    """Prevent `torch.compile` from tracing `function` and its callees."""
    _DYNAMO_SKIPS[function.__code__] = True
    return function


def skip_dynamo_frame[F: Function](function: F) -> F:
    """Prevent `torch.compile` from tracing `function`, but not its callees."""
    _DYNAMO_SKIPS[function.__code__] = False
    return function


def _apply_dynamo_skips() -> None:
    """Register `_DYNAMO_SKIPS` with Dynamo. Call it once torch and the wrappers are loaded."""
    eval_frame = sys.modules.get("torch._C._dynamo.eval_frame")
    if eval_frame is not None and hasattr(eval_frame, "_FrameExecStrategy"):
        skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
        for code, skips_callees in list(_DYNAMO_SKIPS.items()):
            strategy = eval_frame._FrameExecStrategy(skip, skip if skips_callees else default)
            eval_frame.set_code_exec_strategy(code, strategy)


class Patch:
    """Replaces `target`, of the form `module:Owner.attribute`, with `wrap(patch)`.

    Other code may retain the wrapper or patch over it. Once `is_active` is false, the wrapper must
    therefore do nothing but call `original`.
    """

    def __init__(self, target: str, wrap: Callable[[Patch], Function]) -> None:
        module, _, path = target.partition(":")
        *owners, self._name = path.split(".")
        self._owner = functools.reduce(getattr, owners, sys.modules[module])
        getattr(self._owner, self._name, None)  # Resolve a lazy import (PEP 810) in `vars`.
        self._original_attribute = vars(self._owner)[self._name]
        is_classmethod = isinstance(self._original_attribute, classmethod)
        self.original: Function = (
            self._original_attribute.__func__ if is_classmethod else self._original_attribute
        )
        # The first test usually avoids importing `inspect`, which is slow.
        is_function = isinstance(self.original, FunctionType | BuiltinFunctionType)
        is_routine = is_function or inspect.isroutine(self.original)
        if not is_routine or isinstance(self.original, staticmethod):
            raise TypeError(f"{path}: expected a function, got {type(self.original).__name__}")
        self.is_active = True
        wrapper = functools.wraps(self.original)(wrap(self))
        self._patched_attribute = classmethod(wrapper) if is_classmethod else wrapper
        setattr(self._owner, self._name, self._patched_attribute)

    def undo(self) -> None:
        """Deactivate the patch, and restore the attribute unless other code has replaced it."""
        self.is_active = False
        if vars(self._owner).get(self._name) is self._patched_attribute:
            setattr(self._owner, self._name, self._original_attribute)


class ImportHook:
    """A `sys.meta_path` finder that calls `on_import(name)` after each module of `names` has run.

    `wrap(name, exec_module)` returns the function that executes the module.
    """

    def __init__(
        self,
        names: Collection[str],
        on_import: Callable[[str], None],
        wrap: Callable[[str, Function], Function] = lambda name, exec_module: exec_module,
    ) -> None:
        self._names = names
        self.wrap = wrap
        self.on_import = on_import

    def install(self) -> None:
        # Assign a new list, because another thread may be iterating over the old one.
        sys.meta_path = [self, *sys.meta_path]

    def uninstall(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path
        if name not in self._names or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _HookedLoader(spec, self)  # type: ignore[assignment]
                return spec
        return None


# Modules that have finished executing. Python marks them as initializing until `_HookedLoader`
# returns.
_EXECUTED_MODULES: set[str] = set()


class _HookedLoader:
    """A proxy for a module's loader. It restores the real loader before the module executes."""

    def __init__(self, spec: ModuleSpec, hook: ImportHook) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @skip_in_stacklevel
    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            self._hook.wrap(self._spec.name, self._loader.exec_module)(module)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise
        _EXECUTED_MODULES.add(self._spec.name)
        self._hook.on_import(self._spec.name)


def is_being_imported(name: str) -> bool:
    """Return whether the module `name` has started to execute and has not finished."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    return bool(getattr(spec, "_initializing", False)) and name not in _EXECUTED_MODULES


class _OpenBlock(NamedTuple):
    settings: Any
    recorder: Recorder | None
    key: object


_ENTERED_BLOCK_KEYS: ContextVar[frozenset[object]] = ContextVar(
    "integration blocks", default=frozenset()
)


class Instrumentor[S]:
    """Keeps one library patched while any thread has an `instrument` block open.

    `wrappers` maps `module:Owner.attribute` to a wrapper factory; a module is patched once it is
    imported. `import_wrappers` does the same for modules whose import is recorded. `adapters` maps
    a module of the library to the module that registers its types with `locate` and
    `format_argument`.
    """

    def __init__(self, library: str, adapters: Mapping[str, str] | None = None) -> None:
        self.wrappers: dict[str, Callable[[Patch], Function]] = {}
        self.import_wrappers: dict[str, Callable[[Function], Function]] = {}
        self._library = library
        self._adapters = adapters or {}
        self._blocks: tuple[_OpenBlock, ...] = ()
        self._patches: dict[str, Patch] = {}
        self._import_hook: ImportHook | None = None
        self._notification: Notification | None = None
        self._reset_lock()
        register_fork_hook(self._reset_lock)

    def instrument(self, settings: S) -> Instrumentation:
        """Return a context manager in which the library is recorded with `settings`."""
        return Instrumentation([(self, settings)])

    def get_settings(self, recorder: Recorder) -> list[S]:
        """Return the settings of the open blocks that apply to a call recorded by `recorder`.

        A block applies if this thread or task has entered it, or if it was opened in the context of
        `recorder` or of `diagnostics run`.
        """
        entered_keys, fallback_scope = _ENTERED_BLOCK_KEYS.get(), PROCESS.fallback_scope
        fallback_recorder = None if fallback_scope is None else fallback_scope.recorder
        return [
            block.settings
            for block in self._blocks
            if block.key in entered_keys
            or (block.recorder and block.recorder in (recorder, fallback_recorder))
        ]

    def get_all_settings(self) -> list[S]:
        return [block.settings for block in self._blocks]

    def report_hook_failure(self, target: str, error: Exception) -> None:
        """Add a notification, once per library, that `error` prevented recording `target`."""
        reraise_interruption(error)
        # Not `getattr`: standard library modules warn when `__version__` is read.
        version = getattr(sys.modules.get(self._library), "__dict__", {}).get("__version__", "")
        name = f"{self._library} {version}".strip()
        cause = summarize_exception(error)
        text = f"Could not record all of {name}: at {target.replace(':', '.')}, {cause}"
        self._notification = Notification(CANNOT_HOOK, self._library, text)
        self._send_notification()

    def _send_notification(self) -> None:
        if self._notification is not None and (recorder := get_current_recorder()) is not None:
            recorder.notify(self._notification)

    def on_block_opened(self) -> None:
        """Override this to invalidate state that is derived from `get_all_settings`."""

    def on_block_closing(self) -> None:
        """Override this to finish pending work while the patches are still installed."""

    def _open_block(self, block: _OpenBlock) -> None:
        _ENTERED_BLOCK_KEYS.set(_ENTERED_BLOCK_KEYS.get() | {block.key})
        modules = {target.partition(":")[0] for target in self.wrappers}
        modules |= {*self._adapters, *self.import_wrappers, "torch"}
        with self._lock:
            self._blocks += (block,)
            if self._import_hook is None and not modules <= sys.modules.keys():
                self._import_hook = ImportHook(modules, self._patch_module, self._wrap_import)
                self._import_hook.install()
        self.on_block_opened()
        for module in sorted(modules & sys.modules.keys()):
            if not is_being_imported(module):  # Otherwise the next block that opens patches it.
                self._patch_module(module)
        self._send_notification()

    def _wrap_import(self, module: str, exec_module: Function) -> Function:
        wrap = self.import_wrappers.get(module)
        return exec_module if wrap is None else wrap(exec_module)

    def _patch_module(self, module: str) -> None:
        if sys.modules.get(module) is None:
            return
        if module in self._adapters:
            try:  # Outside the lock: the import may wait for a thread that needs the lock.
                importlib.import_module(self._adapters[module])
            except Exception as error:
                self.report_hook_failure(module, error)
        with self._lock:
            for target, wrap in self.wrappers.items():
                if self._blocks and target.startswith(f"{module}:") and target not in self._patches:
                    try:
                        self._patches[target] = Patch(target, wrap)
                    except Exception as error:
                        self.report_hook_failure(target, error)
        with contextlib.suppress(Exception):
            _apply_dynamo_skips()

    def _close_block(self, block: _OpenBlock) -> None:
        try:
            self.on_block_closing()
        finally:
            self._remove_block(block)

    def _remove_block(self, block: _OpenBlock) -> None:
        """Remove `block`. If it was the last one, undo all patches."""
        _ENTERED_BLOCK_KEYS.set(_ENTERED_BLOCK_KEYS.get() - {block.key})
        self._send_notification()
        with self._lock:
            self._blocks = tuple(other for other in self._blocks if other is not block)
            if self._blocks:
                return
            if self._import_hook is not None:
                self._import_hook.uninstall()
            while self._patches:
                self._patches.popitem()[1].undo()
            self._import_hook = self._notification = None

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


# Not `contextlib.contextmanager`, which assigns to attributes of the host's exception.
class Instrumentation(contextlib.ContextDecorator):
    """A context manager and decorator that activates an integration. Combine several with `+`."""

    def __init__(self, instrumentors: Sequence[tuple[Instrumentor[Any], object]]) -> None:
        self._instrumentors = instrumentors
        self._open_blocks: list[tuple[Instrumentor[Any], _OpenBlock]] = []

    def __add__(self, other: Instrumentation) -> Instrumentation:
        return Instrumentation([*self._instrumentors, *other._instrumentors])

    def __enter__(self) -> None:
        try:
            for instrumentor, settings in self._instrumentors:
                block = _OpenBlock(settings, get_current_recorder(), object())
                self._open_blocks.append((instrumentor, block))
                instrumentor._open_block(block)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        while self._open_blocks:
            instrumentor, block = self._open_blocks.pop()
            instrumentor._close_block(block)

    @override
    def _recreate_cm(self) -> Instrumentation:
        """Return a new instance, so that each call of a decorated function has its own block."""
        return Instrumentation(self._instrumentors)
