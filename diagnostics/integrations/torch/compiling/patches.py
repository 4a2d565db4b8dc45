"""The patches that capture each graph and install the interceptors of the checks."""

import sys
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from diagnostics import Diagnostic, Location
from diagnostics.checking import get_tally, merge_settings
from diagnostics.instrumentation import (
    CallPlan,
    Function,
    Patch,
    PatchedCall,
    drop_catching_frame,
    get_source_function_name,
    register_planner,
    skip_in_stacklevel,
    wrap_with_recording,
)
from diagnostics.integrations.rules import BACKEND_FAILED
from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.compiling.function_interceptor import (
    FunctionInterceptor,
    intercept_function,
)
from diagnostics.integrations.torch.compiling.instrumentor import (
    INSTRUMENTOR,
    is_checking,
    report_unchecked_artifact,
)
from diagnostics.integrations.torch.compiling.interceptors import (
    RETAINED_CHECKS,
    GraphInterceptor,
    UncheckedGraphInterceptor,
)

if TYPE_CHECKING:
    from diagnostics.integrations.torch.compiling.gradients import BackwardObserver
    from diagnostics.integrations.torch.compiling.graph_check import GraphCheck


_FRAME_CHECK: ContextVar[FrameCheck | None] = ContextVar("frame check", default=None)


class FrameCheck:
    """Collects the inputs of a `GraphCheck` while Dynamo compiles one frame."""

    def __init__(self, call: PatchedCall, location: Location) -> None:
        self.location = location
        self.graph_check: GraphCheck | None = None
        self.backend: object = None
        """The backend, if Dynamo does not call it itself."""
        self.graph_name = ""
        """The global variable that will hold the compiled graph."""
        self.crash: tuple[Sequence[Any], Exception] | None = None
        """The example inputs and the exception, if the backend raised."""
        self._call = call
        self._token = _FRAME_CHECK.set(self)

    def end(
        self,
        scope: dict[str, Any],
        diagnostics: Sequence[Diagnostic] = (),
        cache_name: str | None = None,
    ) -> None:
        """Intercept the compiled graph, which is in `scope` if the compile has succeeded.

        `diagnostics` report the compile's exception, and `cache_name` names a cache hit.
        """
        _FRAME_CHECK.reset(self._token)
        if (check := self.graph_check) is None:
            return
        check.cache_name = cache_name
        if self.crash is not None:
            for diagnostic in diagnostics:
                if diagnostic.rule is BACKEND_FAILED:
                    check.explain_crash(self._call.recorder, diagnostic, *self.crash)
        elif self.graph_name in scope:
            GraphInterceptor(scope, self.graph_name, check)

    def record_history(
        self, code: CodeType, global_variables: dict[str, Any], local_variables: dict[str, Any]
    ) -> None:
        """After `end`, copy the frame's arguments if a reproducer of a cache may need them."""
        recorder, check = self._call.recorder, self.graph_check
        if check is not None and recorder.options.reproducers:
            from diagnostics.integrations.torch.compiling.compile_history import record_compile

            history = record_compile(recorder, code, global_variables, local_variables)
            check.history = history if check.cache_name else None


def begin_frame(call: PatchedCall, location: Location) -> FrameCheck | None:
    """Return the `FrameCheck` for the compile in `call`, or None unless checks are on."""
    if not merge_settings(call.settings).check_outputs:
        return None
    get_tally(call.recorder).mark_requested()
    return FrameCheck(call, location)


def _intercept_existing_code() -> None:
    """Intercept the functions and graphs that were compiled before the block was opened."""
    if _targets.DECORATE_FUNCTION.partition(":")[0] in sys.modules:
        from diagnostics.integrations.torch import _compat

        for wrapper in _compat.find_compile_wrappers():
            intercept_function(wrapper)
        for scope, name, code in _compat.find_compiled_graphs():
            if (check := RETAINED_CHECKS.get(scope[name])) is not None:
                GraphInterceptor(scope, name, check)
            else:
                reason = "it was compiled before the checks began"
                UncheckedGraphInterceptor(
                    scope, name, get_source_function_name(code.co_name), reason
                )


def _wrap_decorator(patch: Patch) -> Function:
    """Intercept each compiled function, also one that is decorated outside any context."""

    @skip_in_stacklevel
    def decorate(context: object, *args: Any, **kwargs: Any) -> Any:
        try:
            wrapper = patch.original(context, *args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            raise
        if patch.is_active and isinstance(wrapper, FunctionType) and is_checking():
            try:
                from diagnostics.integrations.torch import _compat

                if _compat.is_compiling_context(context):
                    intercept_function(wrapper)
            except Exception as error:
                INSTRUMENTOR.report_hook_failure(_targets.DECORATE_FUNCTION, error)
        return wrapper

    return decorate


def _plan_ahead_of_time_compile(call: PatchedCall) -> CallPlan | None:
    """Check the graph of `aot_compile`, which calls the backend after Dynamo has returned."""
    from diagnostics.integrations.torch import _compat
    from diagnostics.integrations.torch.compiling.reporting import locate_function

    location = locate_function(_compat.get_wrapped_target(call.get_argument("model")))
    backend = call.get_argument("backend")
    if (frame := begin_frame(call, location)) is None:
        return None
    frame.backend = backend

    def end_compile(result: Any, raised: BaseException | None) -> None:
        frame.end({} if raised else _compat.locate_aot_graph(result)[0])

    return CallPlan(None, on_exit=end_compile)


@register_planner(INSTRUMENTOR, _targets.LOAD_AHEAD_OF_TIME_FUNCTION)
def _plan_ahead_of_time_load(call: PatchedCall) -> CallPlan | None:
    from diagnostics.integrations.torch import _compat

    def intercept_graph(result: None, raised: BaseException | None) -> None:
        if raised is None:
            scope, name, code = _compat.locate_aot_graph(call.get_argument("self"))
            reason = "it was loaded from a file, which does not hold its graph"
            UncheckedGraphInterceptor(scope, name, code.co_name, reason)

    is_loaded = _FRAME_CHECK.get() is None and merge_settings(call.settings).check_outputs
    return CallPlan(None, on_exit=intercept_graph) if is_loaded else None


def _wrap_cuda_graph_replay(patch: Patch) -> Function:
    """Warn once for each CUDA graph that the user replays.

    Inductor's replays are inside a call of a compiled graph, which is sampled.
    """
    reported: weakref.WeakSet[object] = weakref.WeakSet()

    @skip_in_stacklevel
    def replay(graph: object) -> Any:
        if graph not in reported and patch.is_active:
            from diagnostics.integrations.torch import _compat

            reported.add(graph)
            if not _compat.is_inductor_frame(sys._getframe(1)):
                reason = "a CUDA graph replays its kernels without calling any Python code"
                report_unchecked_artifact("CUDA graph replay", reason)
        try:
            return patch.original(graph)
        except BaseException as error:
            drop_catching_frame(error)
            raise

    return replay


def _wrap_ahead_of_time_compile(patch: Patch) -> Function:
    """Unwrap the `FunctionInterceptor`, which `aot_compile` reads in place of the function."""
    original = wrap_with_recording(
        patch.original, INSTRUMENTOR, _targets.COMPILE_AHEAD_OF_TIME, _plan_ahead_of_time_compile
    )

    @skip_in_stacklevel
    def compile_function(model: Any, *args: Any, **kwargs: Any) -> Any:

        function = model.function if isinstance(model, FunctionInterceptor) else model
        try:
            return original(function, *args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            raise

    return compile_function


INSTRUMENTOR.wrappers[_targets.REPLAY_CUDA_GRAPH] = _wrap_cuda_graph_replay
INSTRUMENTOR.on_first_check = _intercept_existing_code
INSTRUMENTOR.wrappers[_targets.DECORATE_FUNCTION] = _wrap_decorator
INSTRUMENTOR.wrappers[_targets.COMPILE_AHEAD_OF_TIME] = _wrap_ahead_of_time_compile


@register_planner(INSTRUMENTOR, _targets.CALL_BACKEND)
def _capture_graph(call: PatchedCall) -> CallPlan | None:
    output, module = call.get_argument("self"), call.get_argument("gm")
    if (frame := _FRAME_CHECK.get()) is None:
        return None
    from diagnostics.integrations.torch.compiling.graph_check import GraphCheck

    # Dynamo may restart a frame, so a later graph replaces an earlier one.
    frame.graph_check = GraphCheck(frame.location, module, frame.backend or output.compiler_fn)
    frame.graph_name = module.meta["backend_id"]
    examples = call.get_argument("example_inputs")

    def record_crash(result: Any, raised: BaseException | None) -> None:
        frame.crash = (examples, raised) if isinstance(raised, Exception) else None

    return CallPlan(None, on_exit=record_crash)


@register_planner(INSTRUMENTOR, _targets.COMPILE_BACKWARD)
def _observe_backward_compile(call: PatchedCall) -> CallPlan | None:
    """Report an exception from the backward compile, which runs when the host first needs it."""
    from diagnostics.integrations.torch import _compat

    compile_id = _compat.get_compile_id()

    def report_crash(result: Any, raised: BaseException | None) -> None:
        for observer in _get_backward_observers() if isinstance(raised, Exception) else ():
            if observer.compile_id == compile_id and isinstance(raised, Exception):
                observer.report_compile_error(raised)

    return CallPlan(None, on_exit=report_crash)


@register_planner(INSTRUMENTOR, _targets.ENABLE_COMPILED_AUTOGRAD)
def _cancel_backward_observers(call: PatchedCall) -> None:
    """Remove the observers' hooks, which compiled autograd would trace."""
    for observer in _get_backward_observers():
        observer.cancel("the program uses compiled autograd")


def _get_backward_observers() -> list[BackwardObserver]:
    """Return the live observers. There are none until a check has imported their module."""
    return list(getattr(sys.modules.get(f"{__package__}.gradients"), "OBSERVERS", ()))
