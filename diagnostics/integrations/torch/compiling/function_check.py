"""Compares Dynamo's bytecode for a function with the function itself, in forked children.

That covers tracing, guards, graph breaks, hooks and side effects. The backend is covered by
`graph_check`, so a function that cannot be compared gets only a note.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, override

import attrs

from diagnostics import Location
from diagnostics.checking import (
    Candidate,
    CheckResult,
    CheckSkippedError,
    Evidence,
    Explanation,
    Inconclusive,
    InputOrigin,
    Match,
    Mismatch,
    Sample,
    Stage,
    Workaround,
    find_divergence_by_content,
    get_tally,
    report_result,
    run_check,
    skip_on_error,
)
from diagnostics.instrumentation import Pass, Recorder, RunState
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling.function_programs import (
    EagerFunction,
    FunctionCall,
    StaleFunction,
    TracedFunction,
)
from diagnostics.integrations.torch.compiling.graph_call import Values
from diagnostics.integrations.torch.compiling.instrumentor import create_sampler, get_interceptors
from diagnostics.integrations.torch.compiling.interceptors import GraphInterceptor
from diagnostics.integrations.torch.compiling.reporting import locate_function
from diagnostics.integrations.torch.compiling.reproducers import RESULT_LABEL
from diagnostics.integrations.torch.compiling.rules import TRACING_NOT_COMPARED, CompileStage
from diagnostics.integrations.torch.eager.forked import ForkedProgram

type _Evidence = Evidence[FunctionCall, Values]

_SUBJECT = "the function"
_REFERENCE_NAME = "the function itself"
_TRACING, _GUARDS = "Dynamo's tracing", "Dynamo's guards"


class _DynamoStage(CompileStage[FunctionCall]):
    reference_name = _REFERENCE_NAME

    def __init__(self, name: str, function_name: str, source: EagerFunction) -> None:
        self._source = source
        self._forked_source = ForkedProgram(source, _SUBJECT)
        self._traced = ForkedProgram(TracedFunction(), _SUBJECT)
        super().__init__(name, function_name, self._forked_source, self._traced)

    @property
    @override
    def subject(self) -> str:
        return self.name if self.name in (_TRACING, _GUARDS) else "Dynamo"

    def create_sample(self, call: FunctionCall) -> Sample[FunctionCall, Values]:
        """Run both programs on `call`. If they change different values, rerun with all labels."""
        expected, actual = self._forked_source.run(call), self._traced.run(call)
        if expected.keys() != actual.keys():
            call = attrs.evolve(call, labels=expected.keys() | actual.keys())
            expected, actual = self._forked_source.run(call), self._traced.run(call)
        return Sample(call, InputOrigin.CALL, expected=expected, actual=actual)

    @override
    def confirm(self, evidence: _Evidence) -> Stage[FunctionCall, Values] | Inconclusive:
        if not evidence.is_reproduced:
            return Inconclusive("the outputs differ from one run to the next")
        is_stale = _is_passing(evidence, TracedFunction(is_retraced=True))
        return _DynamoStage(_GUARDS if is_stale else _TRACING, self.function_name, self._source)

    @override
    def explain(self, evidence: _Evidence) -> Explanation:
        details = ['The backend is not the cause: it differs with backend="eager" too.']
        if self.name == _GUARDS:
            details = ["Dynamo reused code that is out of date. A fresh trace is correct."]
        explanation = Explanation(details=details, properties={"stage": self.name})
        with contextlib.suppress(CheckSkippedError):
            return self._locate_failure(evidence, explanation)
        return explanation

    @override
    def find_workaround(self, evidence: _Evidence) -> Workaround | None:
        if self.name != _GUARDS:
            return None
        setting = "Calling torch.compiler.reset() before this call"
        if _has_unguarded_hooks(evidence):
            setting = "torch._dynamo.config.skip_nnmodule_hook_guards = False"
        return Workaround([f"{setting} avoids it."], {"workaround": setting})

    @override
    def minimize(self, evidence: _Evidence) -> Iterator[Candidate[Any, Any]]:
        labels = evidence.oracle.get_expected(0).keys()
        call, transformed = attrs.evolve(evidence.sample.inputs, labels=labels), self._traced
        if self.name == _GUARDS:
            stale = StaleFunction(has_unguarded_hooks=_has_unguarded_hooks(evidence))
            transformed = ForkedProgram(stale, _SUBJECT)
        yield Candidate(self._forked_source, transformed, call)

    def _locate_failure(self, evidence: _Evidence, explanation: Explanation) -> Explanation:
        """Return `explanation` with the line of the first wrong value or side effect."""
        call, label = evidence.sample.inputs, str(next(iter(evidence.mismatch.path), RESULT_LABEL))
        expected, actual = self._forked_source.trace_values(call), self._traced.trace_values(call)
        if (divergence := find_divergence_by_content(expected, actual)) is not None:
            # Both programs run the same kernels, so an earlier value without a counterpart is a
            # divergence too, and not a temporary.
            index = [traced.name for traced in actual].index(divergence.name)
            divergence = find_divergence_by_content(expected, actual[:index]) or divergence
            divergence = divergence._replace(name=f"'{divergence.name}'")
            return explanation._replace(frames=divergence.frames, divergence=divergence)
        if not label.startswith(RESULT_LABEL):
            frames = self._forked_source.run_in_child(
                lambda: self._source.locate_change(call, label)
            )
            return explanation._replace(frames=frames)
        omitted = find_divergence_by_content(actual, expected)
        return explanation._replace(frames=omitted.frames if omitted else ())


class FunctionCheck:
    """The checks of one function or module, however often it is passed to `torch.compile`."""

    def __init__(self, recorder: Recorder, location: Location) -> None:
        self.has_run = False
        self._location = location
        self._name = f"traced {location.function}"
        self.sampler = create_sampler(recorder, self._name, _REFERENCE_NAME)

    def check_call(
        self,
        recorder: Recorder,
        function: Callable[..., Any],
        compiled: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Compare `function` with its wrapper `compiled`. Sampling stops unless they match."""
        self.has_run = True
        function_name, is_match = str(self._location.function), False
        pass_ = Pass.from_location(recorder, self._name, self._location)
        activity = pass_.track_callback("the comparison with the function itself")
        with self.sampler.measure_check(), pass_, skip_on_error(pass_), activity:
            try:
                call = FunctionCall(function, compiled, args, kwargs, _has_traced_backward())
                report_result(pass_, result := _run_check(pass_, function_name, call))
                is_match = isinstance(result.verdict, Match)
            except CheckSkippedError as error:
                _report_skipped(pass_, function_name, str(error))
        if not is_match:
            self.sampler.stop()


class _FunctionChecks(RunState):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.checks: dict[int, FunctionCheck] = {}
        """Keyed by the `id` of a module, or of a function's code."""


def get_function_check(recorder: Recorder, function: Callable[..., Any]) -> FunctionCheck:
    """Return the run's check of `function`, which Dynamo is about to call."""
    target, checks = (
        _compat.get_wrapped_target(function),
        recorder.get_state(_FunctionChecks).checks,
    )
    code = getattr(inspect.unwrap(target), "__code__", None)
    if id(key_object := code or target) not in checks:
        checks[id(key_object)] = FunctionCheck(recorder, locate_function(target))
        weakref.finalize(key_object, checks.pop, id(key_object), None)
    return checks[id(key_object)]


def _has_traced_backward() -> bool:
    """Return whether to compare gradients. Raises `CheckSkippedError` if a fork cannot run graphs.

    Dynamo traces a backward pass only for an `autograd.Function`.
    """
    graphs = [interceptor.check.graph for interceptor in get_interceptors(GraphInterceptor)]
    if any(graph.uses_accelerator for graph in graphs):
        raise CheckSkippedError("the program uses an accelerator, which a forked process cannot")
    if any(graph.skip_reason for graph in graphs):
        raise CheckSkippedError("the program has a graph that cannot be run again")
    return any(graph.has_traced_backward for graph in graphs)


def _run_check(pass_: Pass, function_name: str, call: FunctionCall) -> CheckResult:
    """Check `call`. Raises `CheckSkippedError` if the result is inconclusive.

    After a mismatch, it is checked again with `torch.compiler.is_compiling()` true, because a
    function may branch on that deliberately.
    """
    stage = _DynamoStage(pass_.name, function_name, EagerFunction())
    sample = stage.create_sample(call)
    result = run_check(pass_, stage, [sample], searches=False)
    if isinstance(result.verdict, Mismatch):
        stage = _DynamoStage(pass_.name, function_name, EagerFunction(simulates_compiling=True))
        result = run_check(pass_, stage, [stage.create_sample(call)])
    if isinstance(result.verdict, Inconclusive) and result.provisional is None:
        raise CheckSkippedError(result.verdict.reason)
    return result


def _is_passing(evidence: _Evidence, program: TracedFunction) -> bool:
    return evidence.oracle.is_passing(ForkedProgram(program, _SUBJECT)) is True


def _has_unguarded_hooks(evidence: _Evidence) -> bool:
    """Return whether the function has module hooks, and passes if Dynamo guards on them."""
    has_hooks = _compat.has_module_hooks(evidence.sample.inputs.get_state().modules)
    return has_hooks and _is_passing(evidence, TracedFunction(is_retraced=True, guards_hooks=True))


def _report_skipped(pass_: Pass, function_name: str, reason: str) -> None:
    """Add one note for all the calls that are skipped for `reason`."""
    recorder = pass_.recorder
    get_tally(recorder).get_skipped_calls(pass_.name, _REFERENCE_NAME).count += 1
    reason = reason.removesuffix(".")
    message = TRACING_NOT_COMPARED.format_message(function=function_name, reason=reason)
    if (key := (TRACING_NOT_COMPARED.id, message)) not in recorder.unique_diagnostics:
        recorder.unique_diagnostics[key] = pass_.add_result(TRACING_NOT_COMPARED, message)
