"""Patches `PassBase.__call__`, which runs every pass, and onnxscript's rules and folds."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, override

from diagnostics import should_run
from diagnostics.checking import get_tally, merge_settings
from diagnostics.instrumentation import (
    CallPlan,
    IrPrinter,
    PatchedCall,
    get_current_recorder,
    register_planner,
)
from diagnostics.integrations.onnx._compat import APPLY_RULES, FOLD_NODE
from diagnostics.integrations.onnx.calls import OPEN_CALL, Application, PassCall, is_pure
from diagnostics.integrations.onnx.hooks import ObservedModel, create_hooks
from diagnostics.integrations.onnx.rewrites import InterceptedRules, describe_fold
from diagnostics.integrations.onnx.versions import VersionedInstrumentor


class _OnnxInstrumentor(VersionedInstrumentor):
    @override
    def on_block_opened(self) -> None:
        recorder = get_current_recorder()
        if recorder and any(settings.check_outputs for settings in self.get_settings(recorder)):
            get_tally(recorder).mark_requested()

    @override
    def on_block_closing(self) -> None:
        if (recorder := get_current_recorder()) is not None:
            recorder.run_deferred_checks()  # A search for the root cause needs the patches.


INSTRUMENTOR = _OnnxInstrumentor("onnx_ir", {"onnx_ir": "diagnostics.integrations.onnx.printing"})


# Set while only passes can modify the model, so that the output of one is the input of the next.
_SHARED_MODEL: ContextVar[ObservedModel | None] = ContextVar("onnx_ir subject", default=None)


def _plan_replayed_pass(runner: Any, model_or_result: Any) -> CallPlan | None:
    """Plan a pass that runs in no context. Only one inside a replay is intercepted."""
    if (parent := OPEN_CALL.get()) is None or parent.replay is None:
        return None
    return _plan_pass(runner, model_or_result, _plan_unrecorded_call)


def _plan_unrecorded_call(call: PassCall, model: Any) -> CallPlan:
    """Add `call` to the tree of calls, without a pass in the log."""
    call.record_start(model)
    OPEN_CALL.set(call)

    def on_call_end(result: Any, raised: object) -> None:
        OPEN_CALL.set(call.parent)
        if raised is None:
            call.record_end(getattr(result, "model", model))  # A rule set returns a count.

    return CallPlan(None, on_exit=on_call_end)


@register_planner(INSTRUMENTOR, "onnx_ir.passes:PassBase.__call__", unrecorded=_plan_replayed_pass)
def _plan_recorded_pass(patched: PatchedCall) -> CallPlan:
    runner, model_or_result = patched.args  # Both are positional-only.
    plan_call = functools.partial(_plan_recorded_call, patched=patched)
    return _plan_pass(runner, model_or_result, plan_call)


def _plan_pass(
    runner: Any, model_or_result: Any, plan_call: Callable[[PassCall, Any], CallPlan]
) -> CallPlan:
    """Return the plan of `plan_call`, or for a skipped pass one that returns its model as it is."""
    from onnx_ir.passes import PassResult

    model = model_or_result.model if isinstance(model_or_result, PassResult) else model_or_result
    if _should_run(call := PassCall(runner, model, OPEN_CALL.get())):
        return plan_call(call, model)
    result = PassResult(model if runner.in_place else model.clone(), False)
    return CallPlan(None, replacement=lambda *args: result)


def _plan_nested_rules(rule_set: Any, *extra_args: Any, **kwargs: Any) -> CallPlan | None:
    """Plan a call of `rule_set.apply_to_model` inside a pass or a replay."""
    if (call := OPEN_CALL.get()) is None or (
        call.replay is None and get_current_recorder() is None
    ):
        return None
    # The rule set gets a separate call if the enclosing pass cannot be replayed.
    if call.runner is not None and (call.weights is None or is_pure(call.runner)):
        return _intercept_rules(CallPlan(None), call, rule_set, extra_args)
    parent, model = call, extra_args[0] if extra_args else kwargs["model"]
    call = PassCall(rule_set, model, parent)
    call.pass_, call.counts = parent.pass_, parent.counts
    return _intercept_rules(_plan_unrecorded_call(call, model), call, rule_set, extra_args)


@register_planner(INSTRUMENTOR, APPLY_RULES, unrecorded=_plan_nested_rules)
def _plan_rules(patched: PatchedCall) -> CallPlan | None:
    if OPEN_CALL.get() is not None:
        return _plan_nested_rules(*patched.args, **patched.kwargs)
    rule_set, *extra_args = patched.args
    model = patched.get_argument("model")
    call = PassCall(rule_set, model, None)
    return _intercept_rules(
        _plan_recorded_call(call, model, patched), call, rule_set, tuple(extra_args)
    )


def _intercept_rules(
    plan: CallPlan, call: PassCall, rule_set: Any, extra_args: tuple[Any, ...]
) -> CallPlan:
    """Return `plan`, changed to run a copy of `rule_set` whose rules report to `call`."""
    rules = InterceptedRules(
        rule_set, call, functools.partial(INSTRUMENTOR.report_hook_failure, APPLY_RULES)
    )
    was_rewriting, call.is_rewriting = call.is_rewriting, True

    def on_call_end(result: Any, raised: BaseException | None) -> None:
        call.is_rewriting = was_rewriting
        rules.copy_state_back()
        if plan.on_exit is not None:
            plan.on_exit(result, raised)

    return plan._replace(args=(rules.rule_set, *extra_args), on_exit=on_call_end)


def _plan_recorded_call(call: PassCall, model: Any, patched: PatchedCall) -> CallPlan:
    """Return the plan that records `call` as a pass in the log."""
    from diagnostics.integrations.onnx.printing import find_mentioned_node_line

    settings, outer = merge_settings(patched.settings), _SHARED_MODEL.get()
    is_shared = outer is not None and outer.model is model
    observed = outer if outer and is_shared else ObservedModel(model, settings.verify)
    printer = IrPrinter(observed.get_text, find_mentioned_node_line)
    hooks = create_hooks(call, observed, settings, printer)
    OPEN_CALL.set(call)
    _SHARED_MODEL.set(observed if call.only_runs_passes else None)
    return CallPlan(
        call.name, hooks, functools.partial(_finish_recorded_call, call, outer, observed)
    )


def _finish_recorded_call(
    call: PassCall,
    outer: ObservedModel | None,
    observed: ObservedModel,
    result: Any,
    raised: object,
) -> None:
    """Restore the context variables, and invalidate the caches of `observed` if necessary."""
    OPEN_CALL.set(call.parent)
    _SHARED_MODEL.set(outer)
    if not call.only_runs_passes:  # A functional pass returns another model.
        observed.reset(getattr(result, "model", observed.model))


def _should_run(call: PassCall) -> bool:
    if call.is_container or call.is_cleanup:
        return True
    return should_run(call.name) if call.parent is None else call.parent.should_run(call.name)


def _plan_fold(constant_folder: Any, node: Any, *args: Any, **kwargs: Any) -> CallPlan | None:
    """Plan a call of `FoldConstantsPass.process_node`, so that it can be skipped and is counted."""
    if (call := OPEN_CALL.get()) is None:
        return None
    call.is_rewriting = True
    if (rewrite := describe_fold(constant_folder, node)) is None:
        return None
    if not call.should_apply(Application(rewrite, node, call.name)):
        return CallPlan(None, replacement=lambda *args, **kwargs: None)

    def on_call_end(replacement: Any, raised: object) -> None:
        if replacement is not None:
            call.record_change([node], replacement)

    return CallPlan(None, on_exit=on_call_end)


register_planner(INSTRUMENTOR, FOLD_NODE, unrecorded=_plan_fold)(
    lambda patched: _plan_fold(*patched.args, **patched.kwargs)
)
