"""Runs the segments of a graph in eager torch, and recomputes each for its backward pass."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from diagnostics.checking import release_free_memory
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.graph_call import (
    EagerInterpreter,
    GraphCall,
    Values,
    copy_arguments,
    discard_saved_tensors,
)
from diagnostics.integrations.torch.compiling.random_replay import (
    GeneratorState,
    RandomValueMode,
    RandomValues,
    replay_random_state,
    substitute_random_values,
)
from diagnostics.integrations.torch.compiling.segments import Segment
from diagnostics.integrations.torch.eager.program import Mode
from diagnostics.integrations.torch.eager.tensors import Converter
from diagnostics.integrations.torch.eager.thread_modes import ThreadModes


class _Checkpoint(NamedTuple):
    """The state of a run between two segments."""

    values: Mapping[fx.Node, Any]
    """The results that are still needed, and the inputs that were written."""
    modes: ThreadModes
    random_state: GeneratorState | None


class SegmentedRun:
    """One run of `call` inside `mode`. `convert` copies the inputs of one segment at a time."""

    def __init__(self, call: GraphCall, convert: Converter | None, mode: Mode) -> None:
        self._call = call
        self._segments = call.segments
        self._convert = convert
        self._mode = mode
        self._interpreter = EagerInterpreter(call.graph.module)
        self._input_indexes = {node: index for index, node in enumerate(call.graph.inputs)}
        self._initial = _Checkpoint({}, call.modes, call.random_state)
        self._random_values: list[tuple[GeneratorState | None, RandomValues]] = []
        if convert is not None and call.random_state is not None:
            self._record_random_values()

    def compute_outputs(self) -> Values:
        """Return the outputs and the written inputs. Aliasing and other writes are not observed."""
        graph, checkpoint = self._call.graph, self._initial
        for index in range(len(self._segments)):
            checkpoint = self._run_forward(index, checkpoint)
        values = {**dict(zip(graph.inputs, self._call.arguments, strict=True)), **checkpoint.values}
        outputs = fx.map_arg(tuple(graph.outputs), values.__getitem__)
        arguments = [values[node] for node in graph.inputs]
        return observation.label_results(
            outputs, arguments, graph.input_names, graph.written_indexes, ()
        )

    def iter_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the label and the gradient of each input, as soon as that is complete."""
        graph, checkpoints = self._call.graph, [self._initial]
        for index in range(len(self._segments) - 1):
            checkpoints.append(self._run_forward(index, checkpoints[-1]))
        gradients: dict[fx.Node, torch.Tensor] = {}
        for output_index, gradient in (self._call.output_gradients or {}).items():
            _accumulate(gradients, graph.outputs[output_index], gradient)
        first_uses = dict.fromkeys(graph.inputs, 0)
        for index, segment in reversed([*enumerate(self._segments)]):
            first_uses |= dict.fromkeys(segment.inputs, index)
        for index in reversed(range(len(self._segments))):
            self._run_backward(index, checkpoints.pop(), gradients)
            for node, argument, name in zip(
                graph.inputs, self._call.arguments, graph.input_names, strict=True
            ):
                if first_uses[node] == index and observation.requires_gradient(argument):
                    # No local variable may retain the gradient while this generator is suspended.
                    yield observation.label_gradients(
                        {0: gradients.pop(node, None)}, [argument], [name]
                    ).popitem()

    def _record_random_values(self) -> None:
        """Run the graph without conversion, because a converted run must use the same numbers."""
        checkpoint = self._initial
        for index in range(len(self._segments)):
            state, recorder = checkpoint.random_state, RandomValueMode()
            plain_run = SegmentedRun(self._call, None, recorder)
            checkpoint = plain_run._run_forward(index, checkpoint)
            self._random_values.append((state, recorder.recorded))

    def _run_forward(self, index: int, start: _Checkpoint) -> _Checkpoint:
        segment, graph = self._segments[index], self._call.graph
        with (
            start.modes.apply(),
            replay_random_state(self._get_random_state(index, start)) as generators,
            discard_saved_tensors(graph),
        ):
            arguments = self._copy_arguments(segment, start)
            with self._get_mode(index):
                results = self._run_nodes(segment, arguments)
            modes = ThreadModes.capture()
        values = {node: value for node, value in start.values.items() if node not in arguments}
        values |= {node: arguments[node] for node in segment.inputs if graph.is_written(node)}
        values |= dict(zip(segment.results, map(_detach, results), strict=True))
        return _Checkpoint(values, modes, start.random_state and generators.get_state())

    def _run_backward(
        self, index: int, start: _Checkpoint, gradients: dict[fx.Node, torch.Tensor]
    ) -> None:
        """Replace the `gradients` of the segment's results with those of its arguments."""
        segment = self._segments[index]
        result_gradients = {
            result_index: gradients.pop(node)
            for result_index, node in enumerate(segment.results)
            if node in gradients
        }
        if not result_gradients:
            return
        with start.modes.apply(), replay_random_state(self._get_random_state(index, start)):
            arguments = self._copy_arguments(segment, start)
            with self._get_mode(index):
                argument_gradients = observation.compute_gradients(
                    lambda *values: self._run_nodes(segment, arguments),
                    [*arguments.values()],
                    result_gradients,
                    self._call.modes.get_backward_modes().apply(),
                )
        for argument_index, node in enumerate(arguments):
            if (gradient := argument_gradients.get(argument_index)) is not None:
                _accumulate(gradients, node, gradient)

    def _copy_arguments(self, segment: Segment, start: _Checkpoint) -> dict[fx.Node, Any]:
        """Return the values of the segment's inputs and operands, which it may write to."""
        release_free_memory()  # That of the previous segment.
        call = self._call
        indexes = [self._input_indexes[node] for node in segment.inputs]
        inputs = copy_arguments(
            [call.arguments[index] for index in indexes],
            [offset for offset, index in enumerate(indexes) if index in call.copied_indexes],
            self._convert,
        )
        operands = copy_arguments(
            [start.values[node] for node in segment.operands],
            [index for index, node in enumerate(segment.operands) if call.graph.is_written(node)],
        )
        return dict(zip([*segment.inputs, *segment.operands], [*inputs, *operands], strict=True))

    def _run_nodes(self, segment: Segment, arguments: Mapping[fx.Node, Any]) -> list[Any]:
        values = self._interpreter.run_nodes(segment.nodes, dict(arguments))
        return [values[node] for node in segment.results]

    def _get_random_state(self, index: int, start: _Checkpoint) -> GeneratorState | None:
        return self._random_values[index][0] if self._random_values else start.random_state

    def _get_mode(self, index: int) -> Mode:
        """Return the mode for one run of the segment at `index`."""
        if not self._random_values:
            return self._mode
        return substitute_random_values(self._mode, self._random_values[index][1])


def _accumulate(
    gradients: dict[fx.Node, torch.Tensor], node: fx.Node, gradient: torch.Tensor
) -> None:
    gradients[node] = gradients[node] + gradient if node in gradients else gradient


def _detach(value: Any) -> Any:
    """Return `value` without its autograd graph. It is no leaf, so a copy may be written to."""
    if not observation.requires_gradient(value):
        return value
    with torch.enable_grad():
        return value.detach().requires_grad_().view_as(value)
