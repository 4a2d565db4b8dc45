"""`torch.compile`: each compile and its stages as passes, and its caches as counters.

All of this runs while Dynamo compiles, so recording adds nothing to a call of compiled code.
"""

import sys
from collections import Counter
from types import CodeType
from typing import Any

from diagnostics.checking import CheckSettings
from diagnostics.counters import add_stat_value
from diagnostics.instrumentation import (
    CallPlan,
    Instrumentor,
    Pass,
    PatchedCall,
    get_source_function_name,
    register_planner,
)
from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.compiling import patches
from diagnostics.integrations.torch.exporting.current import OPEN_EXPORT
from diagnostics.integrations.torch.graphs import GraphSubject
from diagnostics.integrations.torch.locations import ExceptionLocator

INSTRUMENTOR = Instrumentor[CheckSettings]("torch")

# The pass name of each `dynamo_timed` event that accounts for significant time.
_STAGE_NAMES = {
    "bytecode_tracing": "Dynamo tracing",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "AOTAutograd",
    "min_cut_rematerialization_partition": "partitioning",
    "inductor_compile": "Inductor",
    "_recursive_pre_grad_passes": "pre-grad passes",
    "_recursive_joint_graph_passes": "joint graph passes",
    "_recursive_post_grad_passes": "post-grad passes",
    "GraphLowering.run": "lowering",
    "Scheduler.__init__": "scheduling",
    "Scheduler.codegen": "code generation",
    "PyCodeCache.load_by_key_path": "building kernels",
    "build_guards": "guards",
}
_CACHE_EVENTS = ("cache_hit", "cache_miss", "cache_bypass")
_CACHE_NAMES = {
    "aot_autograd.autograd_cache_hit": "AOTAutograd cache",
    "inductor.fxgraph_cache_hit": "FX graph cache",
}


def _is_exporting() -> bool:
    """Return whether Dynamo runs for an export, where unsupported code is not a graph break."""
    return OPEN_EXPORT.get() is not None or bool(sys.modules["torch.compiler"].is_exporting())


@register_planner(INSTRUMENTOR, _targets.COMPILE_FRAME)
def _plan_compile(call: PatchedCall) -> CallPlan | None:
    if _is_exporting() or call.get_argument("export"):
        return None
    from diagnostics.integrations.torch.compiling import reporting

    code: CodeType = call.get_argument("code")
    location = reporting.locate_frame(code, call.get_argument("locals"))
    previous_counts = _get_cache_counts()
    frame_check = patches.begin_frame(call, location)

    def end_compile(result: Any, raised: BaseException | None) -> None:
        new_counts = _get_cache_counts() - previous_counts
        for name, count in new_counts.items():
            add_stat_value(name, count)
        diagnostics = []
        if (
            isinstance(raised, Exception)
            and (pass_ := call.recorder.get_scope().current_pass) is not None
        ):
            diagnostics = reporting.explain_exception(pass_, code, location, raised)
        if frame_check is not None:
            cache_names = (name for key, name in _CACHE_NAMES.items() if key in new_counts)
            global_variables = call.get_argument("globals")
            frame_check.end(global_variables, diagnostics, next(cache_names, None))
            frame_check.record_history(code, global_variables, call.get_argument("locals"))

    suffix = "" if get_source_function_name(code.co_name) == code.co_name else " (resumed)"
    name = f"compile {location.function}{suffix}"
    return CallPlan(name, [ExceptionLocator()], end_compile, location=location)


def _get_cache_counts() -> Counter[str]:
    from diagnostics.integrations.torch import _compat

    return Counter(
        {
            f"{group}.{name}": count
            for group, counts in _compat.get_dynamo_counters().items()
            for name, count in counts.items()
            if isinstance(name, str) and name.endswith(_CACHE_EVENTS)
        }
    )


def _defer_exception(pass_: Pass, raised: Exception) -> None:
    """Let the enclosing compile report `raised`, once it is known whether Dynamo handles it."""
    from diagnostics.integrations.torch import _compat
    from diagnostics.integrations.torch.compiling import reporting

    reporting.record_failing_node(raised)
    pass_.expect_exception(raised, not _compat.is_dynamo_control_flow(raised))


@register_planner(INSTRUMENTOR, _targets.START_COMPILE_EVENT)
def _start_stage(call: PatchedCall) -> None:
    name = _STAGE_NAMES.get(call.get_argument("event_name"))
    if name is not None and not _is_exporting():
        parent = call.recorder.get_scope().current_pass
        Pass.from_location(call.recorder, name, parent.location if parent else None).__enter__()


@register_planner(INSTRUMENTOR, _targets.END_COMPILE_EVENT)
def _end_stage(call: PatchedCall) -> None:
    pass_ = call.recorder.get_scope().current_pass
    if pass_ is None or pass_.name != _STAGE_NAMES.get(call.get_argument("event_name")):
        return
    # This runs in a `finally` of `dynamo_timed`. Any other exception is one that a caller handles.
    raised = sys.exception()
    traceback = raised and raised.__traceback__
    if raised is None or not traceback or traceback.tb_frame.f_code.co_name != "dynamo_timed":
        raised = None
    elif isinstance(raised, Exception):
        _defer_exception(pass_, raised)
    pass_.__exit__(None, raised, None)


@register_planner(INSTRUMENTOR, *_targets.APPLY_GRAPH_PASSES)
def _plan_graph_pass(call: PatchedCall) -> CallPlan:
    observer = call.get_argument("self")
    subject = GraphSubject(observer.gm)

    def end_pass(result: Any, raised: BaseException | None) -> None:
        subject.set_result(result, raised)
        if (
            isinstance(raised, Exception)
            and (pass_ := call.recorder.get_scope().current_pass) is not None
        ):
            _defer_exception(pass_, raised)

    # No verifier: Inductor leaves its graphs unsorted from one pass to a later one.
    hooks = subject.create_hooks(CheckSettings(), stores_input=False)
    return CallPlan(str(observer.passname), hooks, end_pass)


@register_planner(INSTRUMENTOR, _targets.LOG_GRAPH_BREAK)
def _record_graph_break(call: PatchedCall) -> None:
    from diagnostics.integrations.torch.compiling import reporting

    if not _is_exporting():
        reporting.report_graph_break(call.recorder, call.get_argument("exc"))


@register_planner(INSTRUMENTOR, _targets.GET_RECOMPILE_REASONS)
def _record_recompile(call: PatchedCall) -> CallPlan | None:
    from diagnostics.integrations.torch.compiling import reporting

    if _is_exporting() or call.kwargs.get("skip_logging"):
        return None
    frame = call.get_argument("frame")
    code, location = frame.f_code, reporting.locate_frame(frame.f_code, frame.f_locals)

    def report_reasons(reasons: list[str] | None, raised: BaseException | None) -> None:
        if reasons is not None:
            reporting.report_recompile(call.recorder, code, location, reasons)

    return CallPlan(None, on_exit=report_reasons)
