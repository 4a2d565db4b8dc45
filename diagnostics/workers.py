"""Recording of the worker processes that a program starts inside a context.

A forked worker inherits the context. For `spawn` and `forkserver`, `multiprocessing` pickles each
`Process` with a copy of its parent's `_config`, so a value stored there reaches the worker without
any patch. Either kind writes a journal, which the parent merges into its run.

A pool may serve several contexts, so each of its tasks also carries the context that submitted it.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, override

import attrs

from diagnostics.context import DiagnosticContext, abandon_context
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.options import DiagnosticOptions
from diagnostics.core.recorder import Recorder, get_current_recorder, get_recorder
from diagnostics.core.state import PROCESS, is_recording_suspended, iter_open_scopes

if TYPE_CHECKING:
    from diagnostics.storage.output import WorkerSettings

# Runs in the worker, which must work even if its Python cannot import this library.
_LOAD_SOURCE = """
try:
    import pickle
    from diagnostics import workers
    value = getattr(workers, loader)(pickle.loads(payload), value)
except Exception:
    pass
"""

# By module and class: the methods that enqueue tasks, with the name and index of the callable.
_SUBMIT_METHODS = {
    ("concurrent.futures.process", "ProcessPoolExecutor"): [("submit", "fn", 0)],
    ("joblib.externals.loky.process_executor", "ProcessPoolExecutor"): [("submit", "fn", 0)],
    ("multiprocessing.pool", "Pool"): [
        ("apply_async", "func", 0),
        ("_guarded_task_generation", "func", 1),
    ],
}


class _ParentContext(NamedTuple):
    name: str
    version: str
    pickled_options: list[bytes]
    """Alternatives, of which the worker uses the first that it can unpickle."""
    settings: "WorkerSettings"  # noqa: UP037 (an undefined name is slow to evaluate)


class _WorkerBootstrap:
    """When unpickled, joins the context that was current when it was pickled."""

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        _patch_imported_pools()
        with SUPPRESS_ERRORS:
            if (parent := _describe_current_context()) is not None:
                return _reduce_to_loader(join_context, parent, None)
        return tuple, ()


class _Task:
    """A pool's task. When unpickled, it is `function` bound to the context that submitted it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parent = _describe_current_context()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a subclass of a pool that runs its tasks without pickling them."""
        return self._function(*args, **kwargs)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_to_loader(bind_task, self._parent, self._function)


def _reduce_to_loader(
    loader: Callable[..., object], parent: _ParentContext | None, value: object
) -> tuple[Any, ...]:
    """Return what unpickles as `loader(parent, value)`, or as `value` if that fails."""
    import pickle

    namespace = {
        "source": _LOAD_SOURCE,
        "loader": loader.__name__,
        "payload": pickle.dumps(parent),
        "value": value,
    }
    return eval, ("exec(source) or value", namespace)


def enable_worker_recording() -> None:
    """Register the hooks that extend each context to the workers started inside it."""
    PROCESS.context_open_hooks.append(_prepare_spawn)
    PROCESS.context_open_hooks.append(lambda recorder: _patch_imported_pools())
    if "multiprocessing.process" in sys.modules:  # A `Process` may be created before any context.
        _install_bootstrap()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_prepare_fork)


def join_context(parent: _ParentContext, default: None) -> _WorkerBootstrap:
    """In a worker, enter a copy of `parent` until the worker runs a task of another context."""
    _copy_context(parent).__enter__()
    return _WorkerBootstrap()  # For the worker's own workers.


def bind_task(parent: _ParentContext | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """In a pool's worker, return a function that calls `function` in a copy of `parent`."""
    if is_recording_suspended():
        return function
    if (recorder := _get_user_recorder()) is not None:
        output = recorder.output
        if output is None or not output.is_child:  # The worker has opened this context itself.
            return function
        if parent is not None and parent.settings.run == output.run:
            return function
    _leave_inherited_contexts()
    if parent is None:
        return function
    context = _copy_context(parent)

    def run_task(*args: Any, **kwargs: Any) -> Any:
        exit_stack = contextlib.ExitStack()
        with SUPPRESS_ERRORS:
            exit_stack.enter_context(context)
        try:
            return function(*args, **kwargs)
        except BaseException as exception:
            # The traceback that the pool sends to the parent must not have this frame.
            traceback = exception.__traceback__
            BaseException.with_traceback(exception, traceback and traceback.tb_next)
            raise
        finally:
            # The parent decides whether an exception is a failure of its run.
            with SUPPRESS_ERRORS:
                exit_stack.close()

    return run_task


def _leave_inherited_contexts() -> None:
    """Close the contexts inherited from the parent, so that a later crash is not added to them."""
    for recorder in list(PROCESS.open_scopes):
        if recorder.is_worker_process() and (context := recorder.find_context()) is not None:
            for scope in list(iter_open_scopes(recorder)):
                scope.close()
            abandon_context(context)


def _copy_context(parent: _ParentContext) -> DiagnosticContext[Any]:
    from diagnostics.storage.output import create_worker_output

    context: DiagnosticContext[Any] = DiagnosticContext(
        parent.name, parent.version, _unpickle_options(parent.pickled_options)
    )
    create_worker_output(get_recorder(context), parent.settings)
    return context


def _patch_imported_pools() -> None:
    """Wrap the submit methods of each pool class that has been imported, once.

    This is called when a context opens and when a worker starts, so that it imports no pool.
    """
    for (module_name, class_name), methods in list(_SUBMIT_METHODS.items()):
        pool_type = getattr(sys.modules.get(module_name), class_name, None)
        if pool_type is not None and _SUBMIT_METHODS.pop((module_name, class_name), []):
            for name, parameter, index in methods:
                with SUPPRESS_ERRORS:
                    method = _wrap_submit(getattr(pool_type, name), parameter, index)
                    setattr(pool_type, name, method)


def _wrap_submit(method: Callable[..., Any], parameter: str, index: int) -> Callable[..., Any]:
    """Return `method` with its callable, named `parameter` and at `index`, wrapped in a `_Task`."""

    @functools.wraps(method)
    def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        thread_pool_type = getattr(sys.modules.get("multiprocessing.pool"), "ThreadPool", ())
        if not (is_recording_suspended() or isinstance(pool, thread_pool_type)):
            with SUPPRESS_ERRORS:
                if len(args) > index:
                    args = (*args[:index], _Task(args[index]), *args[index + 1 :])
                else:
                    kwargs[parameter] = _Task(kwargs[parameter])
        return method(pool, *args, **kwargs)

    return submit


def _prepare_spawn(recorder: Recorder) -> None:
    if not _is_fallback(recorder):  # `diagnostics run` instruments workers itself.
        _install_bootstrap()


def _is_fallback(recorder: Recorder | None) -> bool:
    """Return whether `recorder` is the one that `diagnostics run` keeps open around the program."""
    return PROCESS.fallback_scope is not None and recorder is PROCESS.fallback_scope.recorder


def _install_bootstrap() -> None:
    """Store a `_WorkerBootstrap` in the configuration that each new `Process` copies."""
    with SUPPRESS_ERRORS:  # The import fails while Python is shutting down.
        current_process = _import_current_process()
        current_process()._config["diagnostics"] = _WorkerBootstrap()


@functools.cache  # An import statement is slow even if the module is loaded.
def _import_current_process() -> Callable[[], Any]:
    from multiprocessing.process import current_process

    return current_process


def _prepare_fork() -> None:
    """Before a fork, give each open context a destination for the journals of its workers."""
    if PROCESS.open_scopes:
        _patch_imported_pools()
    for recorder in () if is_recording_suspended() else list(PROCESS.open_scopes):
        if recorder.output is None:
            with SUPPRESS_ERRORS:
                from diagnostics.storage.output import ensure_worker_destination

                ensure_worker_destination(recorder)


def _get_user_recorder() -> Recorder | None:
    """Return the current recorder, unless it is `diagnostics run`'s, which every worker has."""
    recorder = get_current_recorder()
    return None if _is_fallback(recorder) else recorder


def _describe_current_context() -> _ParentContext | None:
    if (recorder := _get_user_recorder()) is None:
        return None
    from diagnostics.storage.output import ensure_worker_destination

    settings = ensure_worker_destination(recorder).register_worker()
    return _ParentContext(recorder.name, recorder.version, _pickle_options(recorder), settings)


def _pickle_options(recorder: Recorder) -> list[bytes]:
    """Return the pickled options of `recorder`, with and without `exception_rules`.

    `exception_rules` may name a class that cannot be pickled, or that the worker cannot import.
    """
    import pickle

    alternatives = []
    for options in recorder.options, attrs.evolve(recorder.options, exception_rules={}):
        with SUPPRESS_ERRORS:
            alternatives.append(pickle.dumps(options))
    return alternatives


def _unpickle_options(alternatives: list[bytes]) -> DiagnosticOptions:
    import pickle

    for data in alternatives:
        with SUPPRESS_ERRORS:
            options: DiagnosticOptions = pickle.loads(data)
            return options
    return DiagnosticOptions()
