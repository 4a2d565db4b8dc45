"""Recording a library's call as a pass. If recording fails, the call still runs unchanged."""

import annotationlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from diagnostics.core.hooks import Hook
from diagnostics.core.locations import Location
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder, get_current_recorder
from diagnostics.core.stack_traces import get_user_call_site
from diagnostics.instrumentation.patching import (
    Function,
    Instrumentor,
    Patch,
    drop_catching_frame,
    skip_in_stacklevel,
)


class CallPlan(NamedTuple):
    """How to record one call."""

    name: str | None
    """The name of the pass, or None to observe the call without recording a pass."""
    hooks: Sequence[Hook] = ()
    on_exit: Callable[[Any, BaseException | None], None] | None = None
    """Called with the result and the exception, while the pass is still open."""
    args: tuple[Any, ...] | None = None
    """Positional arguments that replace those of the call."""
    location: Location | None = None
    """The location of the pass. The default is the user's call site."""
    replacement: Function | None = None
    """A function to call instead of the original."""


class PatchedCall(NamedTuple):
    """One call of a patched function, as a planner receives it."""

    recorder: Recorder
    settings: list[Any]
    """The settings of each open `instrument` block that covers the call, outermost first."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Function

    def get_argument(self, name: str) -> Any:
        """Return the value of the parameter `name`, or its default. Raises `KeyError`."""
        if name in self.kwargs:
            return self.kwargs[name]
        index, parameter = _get_parameters(self.function)[name]
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and index < len(self.args):
            return self.args[index]
        if parameter.default is parameter.empty:
            raise KeyError(name)
        return parameter.default


@functools.lru_cache(maxsize=256)
def _get_parameters(function: Function) -> dict[str, tuple[int, inspect.Parameter]]:
    """Return the index and the `Parameter` of each parameter of `function`, by name."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return {
        parameter.name: (index, parameter)
        for index, parameter in enumerate(signature.parameters.values())
    }


Planner = Callable[[PatchedCall], CallPlan | None]


def register_planner[P: Planner](
    instrumentor: Instrumentor[Any], *targets: str, unrecorded: Function | None = None
) -> Callable[[P], P]:
    """Return a decorator that registers a function as the planner for the calls of `targets`.

    For a call outside any context, `unrecorded` is called instead, with the call's arguments.
    """

    def register(planner: P) -> P:
        def create_wrapper(target: str, patch: Patch) -> Function:
            def plan_if_active(call: PatchedCall) -> CallPlan | None:
                return planner(call) if patch.is_active else None

            return wrap_with_recording(
                patch.original, instrumentor, target, plan_if_active, unrecorded
            )

        for target in targets:
            instrumentor.wrappers[target] = functools.partial(create_wrapper, target)
        return planner

    return register


def wrap_with_recording(
    original: Function,
    instrumentor: Instrumentor[Any],
    target: str,
    planner: Planner,
    unrecorded: Function | None = None,
) -> Function:
    """Return a wrapper that records each call of `original` as `planner` specifies.

    A call for which `planner` returns None is not recorded.
    """

    def begin_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallPlan, Pass | None]:
        try:
            recorder = get_current_recorder()
            if recorder is None:
                return (unrecorded and unrecorded(*args, **kwargs)) or _EMPTY_PLAN, None
            if not (settings := instrumentor.get_settings(recorder)):
                return _EMPTY_PLAN, None
            call_plan: CallPlan = (
                planner(PatchedCall(recorder, settings, args, kwargs, original)) or _EMPTY_PLAN
            )
            if call_plan.name is None:
                return call_plan, None
            location = call_plan.location or get_user_call_site()
            pass_ = Pass.from_location(recorder, call_plan.name, location, call_plan.hooks)
            pass_.__enter__()
        except Exception as error:
            instrumentor.report_hook_failure(target, error)
            return _EMPTY_PLAN, None
        return call_plan, pass_

    def end_call(
        call_plan: CallPlan, pass_: Pass | None, result: Any, exception: BaseException | None
    ) -> None:
        try:
            if call_plan.on_exit is not None:
                call_plan.on_exit(result, exception)
        except Exception as error:
            instrumentor.report_hook_failure(target, error)
        finally:
            if pass_ is not None:
                pass_.__exit__(None, exception, None)

    @skip_in_stacklevel
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call_plan, pass_ = begin_call(args, kwargs)
        try:
            result = (call_plan.replacement or original)(*(call_plan.args or args), **kwargs)
        except BaseException as exception:
            drop_catching_frame(exception)
            end_call(call_plan, pass_, None, exception)
            raise
        end_call(call_plan, pass_, result, None)
        return result

    return wrapper


_EMPTY_PLAN = CallPlan(None)
