"""The programs that repeat a call of a captured graph, and their reproducer scripts."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, override

import torch
from torch import fx

from diagnostics.checking import (
    CheckSkippedError,
    OutputStream,
    PreciseOutputs,
    Program,
    ProgramError,
    ScriptPart,
)
from diagnostics.instrumentation import summarize_exception
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.captured_graph import CapturedGraph, get_dynamic_axes
from diagnostics.integrations.torch.compiling.forked_autograd import install_backward
from diagnostics.integrations.torch.compiling.graph_call import (
    EagerInterpreter,
    GraphCall,
    Values,
)
from diagnostics.integrations.torch.compiling.random_replay import (
    CPU,
    RandomValueMode,
    substitute_random_values,
)
from diagnostics.integrations.torch.compiling.reproducers import (
    INPUTS_NAME,
    LOAD_INPUTS,
    SourceBuilder,
    format_modes,
    format_run_function,
)
from diagnostics.integrations.torch.compiling.segmented_run import SegmentedRun
from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.precision import Float64Mode
from diagnostics.integrations.torch.eager.program import EagerProgram, Mode
from diagnostics.integrations.torch.eager.tensors import Converter, clone_tensors


class EagerGraph(EagerProgram[GraphCall]):
    """The graph in eager torch, which is the source program of every graph check.

    `labels` selects some of the gradients of a graph that runs in segments.
    """

    def __init__(self, labels: Collection[str] | None = None) -> None:
        self._labels = labels

    @override
    def evaluate(self, inputs: GraphCall, convert: Converter | None, mode: Mode) -> Values:
        is_forward = inputs.output_gradients is None
        # Only an undivided run shows aliasing and mutations. Unconverted, it needs little memory.
        if (is_forward and convert is None) or len(inputs.segments) == 1:
            return self._evaluate_undivided(inputs, convert, mode)
        run = SegmentedRun(inputs, convert, mode)
        if is_forward:
            return run.compute_outputs()
        if (labels := self._labels) is None:
            return dict(run.iter_gradients())
        selected = (item for item in run.iter_gradients() if item[0] in labels)
        return dict(itertools.islice(selected, len(labels)))

    @override
    def stream_outputs(self, inputs: GraphCall) -> OutputStream[GraphCall] | None:
        if inputs.output_gradients is None or len(inputs.segments) == 1:
            return None

        def iter_gradients(convert: Converter | None, mode: Mode) -> Iterator[tuple[str, Any]]:
            with self.skip_on_exception():
                yield from SegmentedRun(inputs, convert, mode).iter_gradients()

        float64_mode = Float64Mode()
        # Unlike a generator expression, `starmap` does not retain the last gradient.
        precise_gradients = itertools.starmap(
            lambda label, value: (label, PreciseOutputs(value, float64_mode.has_narrow_floats)),
            iter_gradients(float64_mode.widen, float64_mode),
        )
        gradients = iter_gradients(None, contextlib.nullcontext())
        return OutputStream(gradients, precise_gradients, EagerGraph)

    def _evaluate_undivided(
        self, inputs: GraphCall, convert: Converter | None, mode: Mode
    ) -> Values:
        run_graph = EagerInterpreter(inputs.graph.module).run
        if convert is not None and inputs.random_state is not None:
            inputs.observe(run_graph, inputs.copied_indexes, None, recorder := RandomValueMode())
            mode = substitute_random_values(mode, recorder.recorded)
        return inputs.observe(run_graph, inputs.copied_indexes, convert, mode)

    @override
    def write_script(self, directory: Path, inputs: GraphCall, role: str) -> ScriptPart:
        return write_graph_call(directory, inputs, "Graph()")


class _EagerGraphInChild(EagerGraph):
    @override
    def evaluate(self, inputs: GraphCall, convert: Converter | None, mode: Mode) -> Values:
        install_backward()
        return super().evaluate(inputs, convert, mode)


class CompiledGraph(Program[GraphCall, Values]):
    """The function that a backend returned. It is not called again: `observed` is its result."""

    def __init__(
        self, function: Callable[..., Any] | None, observed: Values | ProgramError
    ) -> None:
        self._function = function
        self._observed = observed

    @override
    def run(self, inputs: GraphCall) -> Values:
        if isinstance(self._observed, ProgramError):
            raise self._observed
        return self._observed

    @override
    def write_script(self, directory: Path, inputs: GraphCall, role: str) -> ScriptPart:
        """Script the FX graph that the backend returned, because a backend cannot be scripted."""
        module = self._function and _compat.get_undecorated_function(self._function)
        module = getattr(module, "__self__", module)
        if not isinstance(module, fx.GraphModule):
            raise CheckSkippedError("the backend returned no FX graph")
        transformed = CapturedGraph(module)
        if transformed.lifted_tensors:
            raise CheckSkippedError("the graph that the backend returned holds tensors")
        classes = {"TransformedGraph": transformed.create_module(inputs.arguments)}
        return write_graph_call(directory, inputs, "TransformedGraph()", classes)


def create_source(call: GraphCall) -> Program[GraphCall, Any]:
    """Return the eager graph, which runs in a forked child if it calls the user's Python code."""
    if call.graph.calls_user_code:
        return ForkedProgram(_EagerGraphInChild(), "a custom operator or function", call.arguments)
    return EagerGraph()


def write_graph_call(
    directory: Path,
    call: GraphCall,
    expression: str,
    classes: Mapping[str, fx.GraphModule] | None = None,
    setup: str = "",
) -> ScriptPart:
    """Return a script part that runs `setup`, and then makes `call` on the value of `expression`.

    The script defines the class `Graph` for the graph of `call`, and each of `classes`.
    """
    graph, source = call.graph, SourceBuilder()
    for name, module in {"Graph": graph.create_module(call.arguments), **(classes or {})}.items():
        source.add_class(name, module)
    saved: dict[str, Any] = {
        "arguments": clone_tensors(call.arguments),
        "constants": source.constants,
        "output_gradients": dict(call.output_gradients or {}),
    }
    lines = [f"saved = {LOAD_INPUTS}", 'arguments = saved["arguments"]']
    if call.random_state is not None:
        states = call.random_state.states
        saved["random_states"] = {str(device): state for device, state in states.items()}
        for device in states:
            state = f'saved["random_states"]["{device}"]'
            lines.append(
                f"torch.set_rng_state({state})"
                if device == CPU
                else f'torch.{device.type}.set_rng_state({state}, "{device}")'
            )
    torch.save(saved, directory / INPUTS_NAME)
    for index, (node, value) in enumerate(zip(graph.inputs, call.arguments, strict=True)):
        if observation.requires_gradient(value) and not value.is_leaf:
            lines.append(f"arguments[{index}] = arguments[{index}].clone()")
        if axes := get_dynamic_axes(node):
            lines.append(f"torch._dynamo.maybe_mark_dynamic(arguments[{index}], {axes})")
    observer = observation.observe_forward.__name__
    parameters = f"{list(graph.written_indexes)}, range(len(arguments))"
    if call.output_gradients is not None:
        observer, parameters = observation.observe_backward.__name__, 'saved["output_gradients"]'
    lines += [
        f"names = {graph.input_names}",
        f"with {format_modes(call.modes)}:",
        "    mode = contextlib.nullcontext()",
        f"    return {observer}(function, arguments, names, {parameters}, mode)",
    ]
    source.definitions.append(format_run_function(lines))
    source.add_module_source(observation)
    return source.create_part(f"{setup}\nreturn run({expression})")


def convert_exception(error: Exception) -> CheckSkippedError:
    """Return a `ProgramError` for an exception of compiled code, unless it ran out of resources."""
    if isinstance(error, CheckSkippedError):
        return error
    is_exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError | RecursionError)
    if is_exhausted or "can't allocate memory" in summarize_exception(error):
        return CheckSkippedError(f"it raises {summarize_exception(error)}")
    return ProgramError(f"raises {summarize_exception(error)}", signature=type(error).__name__)
