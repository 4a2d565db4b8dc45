"""Intercepts the creation of the host's sessions, and every method that runs one.

A run that is not sampled must have minimal overhead, so these wrappers do not use `plans`.
"""

import contextvars
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, override

from diagnostics.checking import merge_settings
from diagnostics.instrumentation import (
    CallPlan,
    Function,
    Patch,
    PatchedCall,
    drop_catching_frame,
    get_current_recorder,
    register_planner,
    skip_in_stacklevel,
)
from diagnostics.integrations.onnx import _compat
from diagnostics.integrations.onnx.sessions import run_methods
from diagnostics.integrations.onnx.sessions.monitor import SampledRun, SessionMonitor
from diagnostics.integrations.onnx.sessions.run_methods import RunMethod
from diagnostics.integrations.onnx.sessions.tool_runs import CURRENT_TOOL
from diagnostics.integrations.onnx.versions import VersionedInstrumentor


class _SessionInstrumentor(VersionedInstrumentor):
    generation = 0
    """Incremented whenever the settings may have changed, so that a run can cache them."""

    @override
    def on_block_opened(self) -> None:
        self.generation += 1

    @override
    def on_block_closing(self) -> None:
        self.generation += 1


INSTRUMENTOR = _SessionInstrumentor("onnxruntime")

# Keyed by the id of the session, which is faster than a `WeakKeyDictionary`.
_MONITORS: dict[int, SessionMonitor] = {}


@register_planner(INSTRUMENTOR, _compat.CREATE_SESSION)
def _plan_load(patched: PatchedCall) -> CallPlan | None:
    """Create the monitor of a session that is being loaded, unless a tool is loading it."""
    if CURRENT_TOOL.get():
        return None
    session, disabled = patched.get_argument("self"), patched.get_argument("disabled_optimizers")
    disabled = disabled and list(disabled)  # It may be an iterator.
    # After a failure, onnxruntime tries again on the CPU.
    has_failed = (previous := _MONITORS.get(id(session))) is not None and previous.has_failed_load
    monitor = _create_monitor(session, disabled)
    monitor.configure(patched.recorder, merge_settings(patched.settings), INSTRUMENTOR.generation)

    def on_call_end(result: Any, raised: BaseException | None) -> None:
        if raised is None:
            monitor.finish_load(session)
        elif isinstance(raised, Exception) and not has_failed:
            monitor.check_failed_load(session)

    providers = map(patched.get_argument, ("providers", "provider_options"))
    patched.kwargs.pop("disabled_optimizers", None)
    return CallPlan(None, on_exit=on_call_end, args=(session, *providers, disabled))


def _create_monitor(session: Any, disabled_optimizers: list[str] | None = None) -> SessionMonitor:
    """Register a new monitor for `session`, which is removed when `session` is collected."""
    if id(session) not in _MONITORS:
        weakref.finalize(session, _MONITORS.pop, id(session), None).atexit = False
    monitor = _MONITORS[id(session)] = SessionMonitor(session, disabled_optimizers)
    return monitor


def _update_monitor(
    session: Any, read_feed: Callable[[], Mapping[str, Any]]
) -> SessionMonitor | None:
    """Return the monitor of `session` for the current context, or None if it is not checked.

    A session that was created before the recording began gets its monitor now.
    """
    monitor = _MONITORS.get(id(session))
    if monitor is None and (tool := CURRENT_TOOL.get()) is not None:
        if tool.first_feed is None:
            tool.first_feed = run_methods.copy_feed(read_feed())
        return None
    if (recorder := get_current_recorder() or (monitor.recorder if monitor else None)) is None:
        return None
    monitor = monitor or _create_monitor(session)
    settings = INSTRUMENTOR.get_settings(recorder)
    monitor.configure(
        recorder, merge_settings(settings) if settings else None, INSTRUMENTOR.generation
    )
    return monitor


def _wrap_run(method: RunMethod, patch: Patch) -> Function:
    """Return the wrapper of the run `method`, which samples and checks its calls."""
    original, signature = patch.original, inspect.signature(patch.original)
    inputs_name, get_values = method.inputs_name, method.get_values
    inputs_index = list(signature.parameters).index(inputs_name)
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    get_shape = run_methods.get_shape

    def bind_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name. onnxruntime itself raises for a missing or unknown one."""
        return dict(zip(signature.parameters, args, strict=False)) | kwargs

    def sample_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> SampledRun | None:
        """Count the call, and return its `SampledRun` if it is to be checked."""
        try:
            monitor, recorder = _MONITORS.get(id(args[0])), get_current_recorder()
            if (
                monitor is None
                or monitor.generation != INSTRUMENTOR.generation
                or (recorder is not monitor.recorder and recorder is not None)
            ):
                monitor = _update_monitor(
                    args[0], lambda: method.get_feed(bind_arguments(args, kwargs))
                )
            if monitor is None or not monitor.is_enabled:
                return None
            try:
                inputs = args[inputs_index] if inputs_index < len(args) else kwargs[inputs_name]
                shapes = [
                    value.shape if type(value) is array_type else get_shape(value)
                    for value in get_values(inputs)
                ]
            except AttributeError, KeyError, TypeError:  # onnxruntime rejects these arguments too.
                return None
            if not (monitor.sampler or monitor.create_sampler(args[0])).should_check(tuple(shapes)):
                return None
            return SampledRun(monitor, method, bind_arguments(args, kwargs))
        except Exception as error:
            INSTRUMENTOR.report_hook_failure(method.target, error)
            return None

    def check_failure(
        run: SampledRun | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Check a run that has raised. `run` is None if the call was not sampled."""
        try:
            if run is None and (monitor := _MONITORS.get(id(args[0]))) and monitor.is_enabled:
                SampledRun(monitor, method, bind_arguments(args, kwargs)).check_failure(
                    is_sampled=False
                )
            elif run is not None:
                run.check_failure(is_sampled=True)
        except Exception as error:
            INSTRUMENTOR.report_hook_failure(method.target, error)

    @skip_in_stacklevel
    def run_session(*args: Any, **kwargs: Any) -> Any:
        run = sample_run(args, kwargs) if patch.is_active else None
        if run is not None and method.is_async and "callback" in run.arguments:
            args, kwargs = _intercept_callback(run, args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            if patch.is_active and isinstance(exception, Exception):
                check_failure(run, args, kwargs)
            raise
        if run is not None and not method.is_async:
            run.check_result(result)
        return result

    return run_session


def _intercept_callback(
    run: SampledRun, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of `run_async`, with a callback that checks before it calls the user's.

    The user's callback may let the program exit, or modify the outputs.
    """
    callback, context = run.arguments["callback"], contextvars.copy_context()

    def check_and_call(outputs: Any, user_data: Any, error: str) -> Any:
        try:
            if error:
                context.run(run.check_failure, is_sampled=True)
            else:
                context.run(run.check_result, outputs)
        finally:
            result = callback(outputs, user_data, error)
        return result

    if "callback" in kwargs:
        return args, {**kwargs, "callback": check_and_call}
    index = list(run.arguments).index("callback")
    return (*args[:index], check_and_call, *args[index + 1 :]), kwargs


def _wrap_binding(record: Function, patch: Patch) -> Function:
    """Wrap a method of `IOBinding`, to call `record` with the same arguments after it."""

    @skip_in_stacklevel
    def bind_and_record(*args: Any, **kwargs: Any) -> Any:
        try:
            result = patch.original(*args, **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            raise
        try:
            record(*args, **kwargs)
        except Exception as error:
            INSTRUMENTOR.report_hook_failure(record.__name__, error)
        return result

    return bind_and_record


for _method in run_methods.RUN_METHODS:
    INSTRUMENTOR.wrappers[_method.target] = functools.partial(_wrap_run, _method)
for _target, _record in run_methods.BINDING_RECORDERS.items():
    INSTRUMENTOR.wrappers[_target] = functools.partial(_wrap_binding, _record)
