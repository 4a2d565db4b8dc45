"""Compares calls of a compiled graph with the same graph in eager torch.

The host's call runs first and unchanged, and its results are compared afterwards. Gradients are
compared when the host runs that call's backward pass. Comparing them earlier would compile a
backward graph that the host may never need, and with other settings than the host's.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from torch import fx

from diagnostics import Diagnostic, Location
from diagnostics.checking import (
    CallCounter,
    CallSampler,
    CheckResult,
    CheckSkippedError,
    InputOrigin,
    Mismatch,
    Program,
    ProgramError,
    Sample,
    get_tally,
    release_free_memory,
    report_unchecked,
    run_and_report,
    skip_on_error,
    take_snapshot,
)
from diagnostics.instrumentation import Pass, Recorder, reraise_interruption, summarize_exception
from diagnostics.integrations.rules import BACKEND_FAILED
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling import crashes, observation
from diagnostics.integrations.torch.compiling.attribution import (
    BackendStage,
    GraphProgram,
    SearchContext,
    get_reference_name,
)
from diagnostics.integrations.torch.compiling.captured_graph import CapturedGraph
from diagnostics.integrations.torch.compiling.compile_history import CompileHistory
from diagnostics.integrations.torch.compiling.gradients import (
    BackwardCallbacks,
    BackwardObserver,
    Gradients,
)
from diagnostics.integrations.torch.compiling.graph_call import GraphCall, Values
from diagnostics.integrations.torch.compiling.graph_programs import (
    CompiledGraph,
    convert_exception,
    create_source,
)
from diagnostics.integrations.torch.compiling.instrumentor import (
    create_sampler,
    get_checking_recorder,
    is_checking,
)
from diagnostics.integrations.torch.compiling.isolation import hide_operators, open_check
from diagnostics.integrations.torch.compiling.random_replay import (
    GeneratorState,
    replay_random_state,
)
from diagnostics.integrations.torch.compiling.reporting import format_cause, get_root_cause
from diagnostics.integrations.torch.compiling.trials import Backend, TrialSession
from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.thread_modes import is_capturing_stream

_STREAM_CAPTURE_REASON = "it was called while a CUDA graph was being captured"


class PendingCall(NamedTuple):
    """The state that is recorded before the host's call."""

    recorder: Recorder
    call: GraphCall
    checksums: Mapping[int, object]
    """The checksums of the inputs that the graph should not write, by index."""
    random_state: GeneratorState | None
    """None unless the graph may use random numbers."""


class _SecondCompile(NamedTuple):
    """The graph compiled with `fallback_random=True`, for the sizes and floats in `scalars`."""

    compiled: Callable[..., Any]
    scalars: Sequence[object]


class GraphCheck:
    """The checks of one graph. No method raises an `Exception`, other than the constructor."""

    def __init__(self, location: Location, module: fx.GraphModule, compiler: object) -> None:
        self.graph = CapturedGraph(module)
        self.name = f"compiled {location.function}"
        self.cache_name: str | None = None
        """The cache from which the compile was served."""
        self.history: CompileHistory | None = None
        """Set after a cache hit if reproducers are on, until the first call has been checked."""
        self.sampler: CallSampler | None = None
        """None until the first call in a context."""
        self.skipped_backward_calls: CallCounter | None = None
        """Set once the host has differentiated a call."""
        self._location = location
        self._backend = Backend.capture(compiler)
        self._compile_id = _compat.get_compile_id()
        self._second_compile: _SecondCompile | None = None

    def begin_call(self, arguments: Sequence[Any], signature: Hashable) -> PendingCall | None:
        """Return None if the sampled call that is about to be made will not be checked."""
        if (recorder := get_checking_recorder()) is None:
            return None
        try:
            if self.sampler is None:
                self.sampler = create_sampler(recorder, self.name, self._get_reference_name())
                self.sampler.should_check(signature)
            arguments = [*arguments, *self.graph.lifted_tensors]
            with self.sampler.measure_check(), hide_operators():
                call = self._capture_call(arguments)
                if self._second_compile and self._second_compile.scalars != _get_scalars(call):
                    self._get_skipped_calls(recorder, self.name).count += 1
                    return None
                indexes = sorted({*range(len(arguments))} - {*self.graph.written_indexes})
                checksums = observation.compute_checksums(arguments, indexes)
                state = (
                    GeneratorState.capture(self.graph.devices) if self.graph.may_use_rng else None
                )
                return PendingCall(recorder, call, checksums, state)
        except Exception as error:
            reraise_interruption(error)
            self.report_skipped(recorder, error)
        return None

    def check_outputs(
        self,
        pending: PendingCall,
        compiled: Callable[..., Any],
        arguments: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        """Compare the host's `outputs` with eager torch, and observe their backward pass."""
        recorder, graph = pending.recorder, self.graph
        with self._open_check(recorder) as pass_:
            arguments = [*arguments, *graph.lifted_tensors]
            mutated_indexes = observation.find_mutated_indexes(arguments, pending.checksums)
            actual = observation.label_results(
                outputs, arguments, graph.input_names, graph.written_indexes, mutated_indexes
            )
            # The original values of these are unavailable, but later runs must not write to them
            # again.
            overwritten_indexes = sorted({*mutated_indexes} - {*pending.call.copied_indexes})
            copied_indexes = [*pending.call.copied_indexes, *overwritten_indexes]
            call = attrs.evolve(pending.call, copied_indexes=copied_indexes)
            if (state := pending.random_state) is not None:
                call, expected, actual = self._replay_random_call(recorder, call, state, actual)
            else:
                expected = create_source(call).run(call)
            _require_original_inputs(call, overwritten_indexes, expected, actual)
            if isinstance(self._compare(pass_, call, compiled, actual, expected).verdict, Mismatch):
                return
            _report_missing_gradient(pass_, expected, actual)
            checksums = {
                index: checksum
                for index, checksum in pending.checksums.items()
                if index not in call.copied_indexes
            }
            callbacks = BackwardCallbacks(
                functools.partial(self._check_gradients, recorder, call, checksums, compiled),
                functools.partial(self._explain_backward_crash, recorder, call),
                lambda reason: self.report_skipped(recorder, CheckSkippedError(reason), True),
            )
            BackwardObserver(self._compile_id, callbacks).start(outputs, arguments)

    def check_exception(
        self, pending: PendingCall, compiled: Callable[..., Any], error: Exception
    ) -> None:
        """Report the `error` that the compiled code raised, unless eager torch raises too."""
        # Activation checkpointing ends a recomputation with an exception from such a hook.
        if _compat.has_saved_tensors_hooks():
            self._get_skipped_calls(pending.recorder, self.name).count += 1
            return
        with self._open_check(pending.recorder) as pass_:
            if not isinstance(failure := convert_exception(error), ProgramError):
                raise failure
            call = attrs.evolve(pending.call, random_state=pending.random_state)
            if diagnostics := self._compare(pass_, call, compiled, failure).diagnostics:
                pending.recorder.failures.register_results(error, diagnostics)

    def explain_crash(
        self, recorder: Recorder, diagnostic: Diagnostic, examples: Sequence[Any], error: Exception
    ) -> None:
        """Add the failing step to the `diagnostic` that reports the backend's exception."""
        if self._is_searchable():
            with open_check(recorder, self.name, self._location) as pass_:
                arguments = [*map(_compat.get_hint, examples), *self.graph.lifted_tensors]
                get_tally(recorder).record_unchecked()
                search = self._create_search(self._capture_call(arguments))
                crashes.explain_crash(pass_, diagnostic, search, error)

    def report_skipped(
        self, recorder: Recorder, error: Exception, is_backward: bool = False
    ) -> None:
        """Record a `not-checked` warning for `error`, without accessing any device or generator."""
        pass_ = Pass.from_location(recorder, self._get_name(is_backward), self._location)
        with pass_, skip_on_error(pass_):
            raise error
        self._get_skipped_calls(recorder, pass_.name).count += 1

    @contextlib.contextmanager
    def _open_check(self, recorder: Recorder, is_backward: bool = False) -> Iterator[Pass]:
        """Charge the block to the sampler, and list the call as skipped if the block raises."""
        timer = self.sampler.measure_check() if self.sampler else contextlib.nullcontext()
        with timer, open_check(recorder, self._get_name(is_backward), self._location) as pass_:
            try:
                yield pass_
            except Exception:
                self._get_skipped_calls(recorder, pass_.name).count += 1
                raise
            finally:
                self.history = None

    def _get_name(self, is_backward: bool) -> str:
        return self.name + " (backward)" * is_backward

    def _get_reference_name(self) -> str:
        return get_reference_name(self._second_compile is not None)

    def _get_skipped_calls(self, recorder: Recorder, stage_name: str) -> CallCounter:
        return get_tally(recorder).get_skipped_calls(stage_name, self._get_reference_name())

    def _replay_random_call(
        self, recorder: Recorder, call: GraphCall, initial_state: GeneratorState, actual: Values
    ) -> tuple[GraphCall, Values, Values]:
        """Return `call`, the eager results, and the compiled results to compare them with.

        The returned call has `initial_state` only if the eager graph consumed random numbers.
        Compiled code gets the same numbers only if both leave the generators in the same state.
        That is also false if another thread used a default generator during the host's call.
        """
        final_state = GeneratorState.capture(self.graph.devices)
        expected, eager_state = _replay_eager_graph(call, initial_state)
        if eager_state.matches(initial_state):
            return call, expected, actual
        # Compiled code that consumed nothing has dropped a random operator, which is a mismatch.
        if not final_state.matches(initial_state):
            if self._second_compile or self._backend.replaces_random_operators:
                compiled = self._compile_with_fallback_random(recorder, call)
                with replay_random_state(initial_state) as generators:
                    actual = _observe_again(call, compiled)
                final_state = generators.get_state()
            # On an accelerator, equal Philox offsets do not imply an equal use of the numbers.
            is_trusted = self._backend.is_builtin or not self.graph.uses_accelerator
            if not (is_trusted and eager_state.matches(final_state)):
                raise CheckSkippedError(
                    "it uses other random numbers than eager torch does, or another thread used "
                    "the same generator during the call"
                )
        return attrs.evolve(call, random_state=initial_state), expected, actual

    def _compile_with_fallback_random(
        self, recorder: Recorder, call: GraphCall
    ) -> Callable[..., Any]:
        """Return the graph compiled with `fallback_random=True`. It is compiled only once."""
        if self._second_compile is None:
            if not self._is_searchable():
                raise CheckSkippedError("it has both random operators and a custom operator")
            backend = self._backend.enable_fallback_random()
            has_backward = any(map(observation.requires_gradient, call.arguments))
            compiled = TrialSession(backend).create_trial().compile(call, has_backward)
            self._second_compile = _SecondCompile(compiled, _get_scalars(call))
            self._backend, self.cache_name = backend, None
            if self.sampler is not None:
                self.sampler.move_row(recorder, self.name, self._get_reference_name())
        return self._second_compile.compiled

    def _is_searchable(self) -> bool:
        """Return whether trials may run. They run in the host, so not with the user's code."""
        return self._backend.is_searchable and not self.graph.calls_user_code

    def _create_search(self, call: GraphCall) -> SearchContext:
        function_name, is_second = str(self._location.function), self._second_compile is not None
        return SearchContext(
            function_name, self._backend, call, self.cache_name, is_second, self.history
        )

    def _capture_call(self, arguments: Sequence[Any]) -> GraphCall:
        if is_capturing_stream():
            raise CheckSkippedError(_STREAM_CAPTURE_REASON)
        if reason := self.graph.skip_reason:
            raise CheckSkippedError(reason)
        return GraphCall.capture(self.graph, arguments)

    def _compare(
        self,
        pass_: Pass,
        call: GraphCall,
        compiled: Callable[..., Any],
        actual: Values | ProgramError,
        expected: Values | None = None,
    ) -> CheckResult:
        """Check and report `actual`, the result of `compiled`. A mismatch stops the sampling."""
        after: GraphProgram = CompiledGraph(compiled, actual)
        if self._is_searchable():
            raises = isinstance(actual, ProgramError)
            after = TrialSession(self._backend, raises=raises).create_trial()
        stage = BackendStage(pass_.name, self._create_search(call), create_source(call), after)
        sample = Sample(call, InputOrigin.CALL, expected=expected, actual=actual)
        result = run_and_report(pass_, stage, [sample])
        if isinstance(result.verdict, Mismatch) and self.sampler is not None:
            self.sampler.stop()
        return result

    def _check_gradients(
        self,
        recorder: Recorder,
        call: GraphCall,
        checksums: Mapping[int, object],
        compiled: Callable[..., Any],
        output_gradients: Gradients,
        input_gradients: Gradients | None,
    ) -> None:
        """Compare the inputs' gradients for the host's `output_gradients` with eager torch's.

        `input_gradients` is None if they could not be observed. `checksums` are those of the inputs
        that were not copied, which the host may have modified.
        """
        if not is_checking():
            return
        if is_capturing_stream():
            self.report_skipped(recorder, CheckSkippedError(_STREAM_CAPTURE_REASON), True)
            return
        self.skipped_backward_calls = self._get_skipped_calls(recorder, self._get_name(True))
        with self._open_check(recorder, is_backward=True) as pass_:
            call = attrs.evolve(call, output_gradients=output_gradients)
            is_modified = bool(observation.find_mutated_indexes(call.arguments, checksums))
            if self._second_compile is not None and call.random_state is not None:
                actual = _observe_again(call, self._second_compile.compiled)
            elif input_gradients is not None and not is_modified:
                names = self.graph.input_names
                actual = observation.label_gradients(input_gradients, call.arguments, names)
            else:
                actual = self._repeat_call(call, compiled)
            self._compare(pass_, call, compiled, actual)

    def _repeat_call(self, call: GraphCall, compiled: Callable[..., Any]) -> Values:
        """Return the gradients from a second call of `compiled`."""
        if self.graph.uses_accelerator and self._backend.may_use_cuda_graphs():
            raise CheckSkippedError("a second call of a CUDA graph would overwrite its outputs")
        if self.graph.lifted_tensors:
            raise CheckSkippedError("a second call could write to tensors that the graph holds")
        if self.graph.calls_user_code:
            raise CheckSkippedError("a second call would run a custom operator or function again")
        return _observe_again(call, compiled)

    def _explain_backward_crash(
        self, recorder: Recorder, call: GraphCall, output_gradients: Gradients, error: Exception
    ) -> None:
        """Report the `error` from compiling the backward graph, and attribute it to a step."""
        with open_check(recorder, self._get_name(True), self._location) as pass_:
            message = BACKEND_FAILED.format_message(
                backend=self._backend.name,
                function=self._location.function,
                cause=format_cause(get_root_cause(error)),
            )
            diagnostic = pass_.add_result(BACKEND_FAILED, message)
            recorder.failures.register_results(error, [diagnostic])
            get_tally(recorder).record_unchecked()
            if self._is_searchable():
                search = self._create_search(attrs.evolve(call, output_gradients=output_gradients))
                crashes.explain_crash(pass_, diagnostic, search, error)


def _replay_eager_graph(call: GraphCall, state: GeneratorState) -> tuple[Values, GeneratorState]:
    """Run the eager graph from `state`. Return its results and the generators' final state."""

    def run(program: Program[GraphCall, Any]) -> tuple[Values, GeneratorState]:
        with replay_random_state(state) as generators:
            values = program.run(call)
        return values, generators.get_state()

    if not isinstance(source := create_source(call), ForkedProgram):
        return run(source)

    def run_and_snapshot() -> tuple[Values, GeneratorState]:
        values, final_state = run(source.program)
        return take_snapshot(values, copy=False), final_state

    return source.run_in_child(run_and_snapshot)


def _observe_again(call: GraphCall, compiled: Callable[..., Any]) -> Values:
    """Return the results of a second call of `compiled`.

    The host's call has succeeded, so an exception here only raises `CheckSkippedError`.
    """
    release_free_memory()  # This call allocates all its activations, as the host's did.
    try:
        return _compat.call_with_warning_handler(
            lambda: call.observe(compiled, call.copied_indexes)
        )
    except CheckSkippedError:
        raise
    except Exception as error:
        reraise_interruption(error)
        raise CheckSkippedError(f"a second call raises {summarize_exception(error)}") from None


def _get_scalars(call: GraphCall) -> list[object]:
    """Return the arguments to which a trial compile is specialized."""
    return [
        value.item() if node.meta.get("is_python_float") else value
        for node, value in zip(call.graph.inputs, call.arguments, strict=True)
        if isinstance(value, int) or node.meta.get("is_python_float")
    ]


def _require_original_inputs(
    call: GraphCall, overwritten_indexes: Sequence[int], expected: Values, actual: Values
) -> None:
    """Raise `CheckSkippedError` if an uncopied input changed for a legitimate reason.

    That is the case if eager torch writes it too, or if it is in shared memory.
    """
    is_expected = expected[observation.MUTATED_INPUTS] == actual[observation.MUTATED_INPUTS]
    for index in overwritten_indexes:
        tensor = call.arguments[index]
        if is_expected or (tensor.is_cpu and tensor.is_shared()):
            name = call.graph.input_names[index]
            raise CheckSkippedError(f"its input '{name}' changed, and no copy of it was made")


def _report_missing_gradient(pass_: Pass, expected: Values, actual: Values) -> None:
    """Warn about an output that requires a gradient in `expected` but not in `actual`.

    No backward pass goes through that output, so no comparison would fail.
    """
    for label, value in expected.items():
        if observation.requires_gradient(value) and not observation.requires_gradient(
            actual[label]
        ):
            reason = f"its {label} has a gradient in eager torch, but none when compiled"
            report_unchecked(pass_, reason)
            return
