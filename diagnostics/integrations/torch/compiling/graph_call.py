"""One call of a captured graph, and how to repeat it on copies of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, override

import attrs
import torch
from torch import fx

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.captured_graph import CapturedGraph
from diagnostics.integrations.torch.compiling.random_replay import (
    GeneratorState,
    replay_random_state,
)
from diagnostics.integrations.torch.compiling.segments import Segment, split_graph
from diagnostics.integrations.torch.eager.interpreter import GraphInterpreter
from diagnostics.integrations.torch.eager.modules import is_dense
from diagnostics.integrations.torch.eager.program import Mode
from diagnostics.integrations.torch.eager.tensors import Converter, clone_tensors
from diagnostics.integrations.torch.eager.thread_modes import ThreadModes

# Values by their label in messages: "output", "input 'x'", "the gradient of 'w'".
type Values = dict[str, Any]

_IMMUTABLE_TYPES = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_MAX_ALWAYS_COPIED_BYTES = 2**16


@attrs.frozen(eq=False)
class GraphCall:
    """The inputs of every program that runs a captured graph."""

    graph: CapturedGraph
    arguments: Sequence[Any]
    """Those at `copied_indexes` are copies. The others share memory with the host's tensors."""
    copied_indexes: Sequence[int]
    modes: ThreadModes
    output_gradients: Mapping[int, torch.Tensor] | None = None
    """Keyed by output index. If set, the results are the inputs' gradients."""
    random_state: GeneratorState | None = None
    """For a graph with random operators: the state from which each run starts."""

    @classmethod
    def capture(cls, graph: CapturedGraph, arguments: Sequence[Any]) -> Self:
        """Copy the `arguments` that are small or may be written. Raises `CheckSkippedError`."""
        for name, value in zip(graph.input_names, arguments, strict=True):
            if not (is_copyable_tensor(value) or isinstance(value, _IMMUTABLE_TYPES)):
                kind = type(value).__name__
                if type(value) is torch.Tensor:
                    kind = "sparse, nested, quantized, meta or functorch tensor"
                raise CheckSkippedError(f"its input '{name}' is a {kind}, which cannot be copied")
        tensors = {
            index: value for index, value in enumerate(arguments) if is_copyable_tensor(value)
        }
        storage_ids = {
            _compat.get_storage_id(tensor)
            for index, tensor in tensors.items()
            if index in graph.written_indexes
            or tensor.untyped_storage().nbytes() <= _MAX_ALWAYS_COPIED_BYTES
        }
        copied_indexes = [
            index
            for index, tensor in tensors.items()
            if _compat.get_storage_id(tensor) in storage_ids
        ]
        copies = copy_arguments(arguments, copied_indexes)
        return cls(graph, copies, copied_indexes, ThreadModes.capture())

    @functools.cached_property
    def segments(self) -> list[Segment]:
        return split_graph(self.graph, self.arguments)

    def observe(
        self,
        function: Callable[..., Any],
        copied_indexes: Sequence[int],
        convert: Converter | None = None,
        mode: Mode | None = None,
    ) -> Values:
        """Return the results of `function`, which must write only to `copied_indexes`.

        If there is a `convert`, all arguments are copied with it. `function` runs inside `mode`.
        """
        graph, mode = self.graph, mode or contextlib.nullcontext()
        with self.modes.apply(), replay_random_state(self.random_state):
            arguments = copy_arguments(self.arguments, copied_indexes, convert)
            if self.output_gradients is None:
                with discard_saved_tensors(graph):
                    return observation.observe_forward(
                        function,
                        arguments,
                        graph.input_names,
                        graph.written_indexes,
                        copied_indexes,
                        mode,
                    )
            backward_mode = self.modes.get_backward_modes().apply()
            with mode:
                return observation.observe_backward(
                    function, arguments, graph.input_names, self.output_gradients, backward_mode
                )

    def extract_subgraph(self, start: int, stop: int, outputs: Sequence[fx.Node]) -> GraphCall:
        """Return the call of a subgraph on the values that eager torch has before `start`."""
        subgraph = self.graph.extract_subgraph(start, stop, outputs)
        names = [str(node.target) for node in subgraph.inputs]
        retained_names = {*names, *(node.name for node in outputs)}
        values: dict[str, Any] = {}
        arguments: list[Any] = []
        previous_node = self.graph.operations[start].prev

        def retain_value(node: fx.Node, value: Any) -> None:
            if node.name in retained_names:
                values[node.name] = value
            if node is previous_node:
                arguments.extend(clone_tensors([values[name] for name in names]))

        interpreter = GraphInterpreter(self.graph.module, observe=retain_value)
        attrs.evolve(self, output_gradients=None).observe(interpreter.run, self.copied_indexes)
        gradients = None
        if self.output_gradients is not None:
            gradients = generate_gradients([values[node.name] for node in outputs])
        return attrs.evolve(
            self,
            graph=subgraph,
            arguments=arguments,
            copied_indexes=range(len(arguments)),
            output_gradients=gradients,
        )


class EagerInterpreter(GraphInterpreter):
    """Runs a graph inside `ThreadModes.apply`, which restores the modes wherever it stops.

    An autocast block only sets modes here, so a segment may end inside one. A checkpointed subgraph
    is called directly: torch's eager implementation would recompute it with other random numbers,
    because it leaves the generator's state to the compiler.
    """

    @override
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if _compat.is_checkpoint_operator(target):
            subgraph, *operands = args
            return EagerInterpreter(subgraph).run(*operands)
        if _compat.is_autocast_entry(target):
            with torch.autocast(*args):
                inner_modes = ThreadModes.capture()
            outer_modes = ThreadModes.capture()
            inner_modes.set_autocast()
            return outer_modes
        if _compat.is_autocast_exit(target):
            return args[0].set_autocast()
        return super().call_function(target, args, kwargs)


def is_copyable_tensor(value: Any) -> bool:
    """Return whether `value` is a dense tensor that `clone_tensors` can copy."""
    return is_dense(value) and not _compat.is_functorch_wrapper(value)


def copy_arguments(
    arguments: Sequence[Any], copied_indexes: Sequence[int], convert: Converter | None = None
) -> list[Any]:
    """Return copies at `copied_indexes`, and elsewhere aliases without hooks or a history.

    If there is a `convert`, all `arguments` are copied with it.
    """
    if convert is not None:
        return clone_tensors(arguments, convert)
    copies = clone_tensors([arguments[index] for index in copied_indexes])
    copies_by_index = dict(zip(copied_indexes, copies, strict=True))
    aliases: dict[int, torch.Tensor] = {}
    for index, value in enumerate(arguments):
        if isinstance(value, torch.Tensor) and index not in copies_by_index:
            with torch.inference_mode(value.is_inference()):
                aliases[id(value)] = value.detach().requires_grad_(value.requires_grad)
    return [
        copies_by_index.get(index, aliases.get(id(value), value))
        for index, value in enumerate(arguments)
    ]


def generate_gradients(outputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """Return a seeded random gradient for each of `outputs` that requires one, by index.

    A gradient of all ones would give zeros for a softmax or a normalization.
    """
    generator = torch.Generator().manual_seed(0)
    return {
        index: torch.randn(value.shape, generator=generator, device="cpu").to(value.detach())
        for index, value in enumerate(outputs)
        if observation.requires_gradient(value)
    }


def discard_saved_tensors(graph: CapturedGraph) -> Mode:
    """Return a context for a run of `graph` that has no backward pass to save tensors for."""
    if graph.differentiates_internally:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_discard_tensor, _discard_tensor)


def _discard_tensor(tensor: Any) -> Any:
    return None
