"""Observes the host's backward pass through the outputs of one call."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling.graph_call import is_copyable_tensor
from diagnostics.integrations.torch.compiling.isolation import hide_operators
from diagnostics.integrations.torch.compiling.observation import requires_gradient

type Gradients = Mapping[int, torch.Tensor]

# Only its hooks keep an observer alive, so it is freed with the autograd graph.
OBSERVERS: weakref.WeakSet[BackwardObserver] = weakref.WeakSet()


class BackwardCallbacks(NamedTuple):
    """The callbacks of a `BackwardObserver`. Gradients are keyed by output or input index."""

    on_finish: Callable[[Gradients, Gradients | None], None]
    """Receives the gradients of the outputs, and those of the inputs if they were observed."""
    on_compile_error: Callable[[Gradients, Exception], None]
    on_cancel: Callable[[str], None]
    """Receives the reason, as a clause."""


class BackwardObserver:
    """Calls one of `callbacks`, at most once.

    AOTAutograd makes one autograd node of a whole graph. A hook on that node sees the inputs'
    gradients before they are accumulated, so the compiled code need not run a second time.
    """

    def __init__(self, compile_id: object, callbacks: BackwardCallbacks) -> None:
        self.compile_id = compile_id
        self._callbacks = callbacks
        self._output_gradients: dict[int, torch.Tensor] = {}
        self._handles: list[Any] = []
        self._has_unknown_gradient = False

    def start(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> None:
        """Register hooks on the autograd nodes of `outputs`, which were computed from `arguments`.

        A hook on a tensor would be visible to the host, and be saved with the tensor.
        """
        indexes_by_node: dict[Any, dict[int, int]] = {}
        for index, output in enumerate(outputs):
            is_input = any(output is argument for argument in arguments)
            if requires_gradient(output) and output.grad_fn is not None and not is_input:
                indexes_by_node.setdefault(output.grad_fn, {}).setdefault(output.output_nr, index)
        for node, output_indexes in indexes_by_node.items():
            self._handles.append(node.register_prehook(self._create_prehook(output_indexes)))
            if len(indexes_by_node) == 1 and (inputs := _match_inputs(node, arguments)):
                self._handles.append(node.register_hook(self._create_hook(inputs)))
        OBSERVERS.add(self)
        if _compat.is_compiled_autograd_enabled():
            self.cancel("the program uses compiled autograd")

    def cancel(self, reason: str) -> None:
        if self._remove_hooks():
            self._callbacks.on_cancel(reason)

    def report_compile_error(self, error: Exception) -> None:
        if self._output_gradients and self._remove_hooks():
            self._callbacks.on_compile_error(self._output_gradients, error)

    def _create_prehook(self, output_indexes: Mapping[int, int]) -> Callable[..., None]:
        """Return a hook that copies incoming gradients. `output_indexes` maps slots to outputs."""

        def copy_gradients(gradients: Sequence[Any]) -> None:
            if not self._output_gradients:
                _compat.queue_backward_callback(_compat.disable_dynamo(self._finish))
            try:
                with hide_operators():
                    for slot, gradient in enumerate(gradients):
                        if slot in output_indexes and is_copyable_tensor(gradient):
                            self._output_gradients[output_indexes[slot]] = gradient.detach().clone()
                        elif gradient is not None:
                            self._has_unknown_gradient = True
            except RuntimeError:
                self.cancel("the gradients of its outputs could not be copied")

        return _compat.disable_dynamo(copy_gradients)

    def _create_hook(self, input_indexes: Mapping[int, int]) -> Callable[..., None]:
        """Return a hook that reports input gradients. `input_indexes` maps slots to inputs."""

        def observe_gradients(gradients: Sequence[Any], output_gradients: object) -> None:
            observed = {index: gradients[slot] for slot, index in input_indexes.items()}
            # Autograd omits a gradient that this backward pass does not need.
            if not self._has_unknown_gradient and all(map(is_copyable_tensor, observed.values())):
                self._finish(observed)

        return _compat.disable_dynamo(observe_gradients)

    def _finish(self, input_gradients: Gradients | None = None) -> None:
        if self._output_gradients and self._remove_hooks():
            self._callbacks.on_finish(self._output_gradients, input_gradients)

    def _remove_hooks(self) -> bool:
        """Remove the hooks, and return whether any were still registered."""
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        return bool(handles)


def _match_inputs(node: Any, arguments: Sequence[Any]) -> dict[int, int] | None:
    """Return the index in `arguments` of each edge of `node`, or None unless that is one to one."""
    indexes_by_edge = {
        id(value) if value.is_leaf else (value.grad_fn, value.output_nr): index
        for index, value in enumerate(arguments)
        if requires_gradient(value)
    }
    if len(indexes_by_edge) < sum(map(requires_gradient, arguments)):
        return None
    indexes = {}
    for slot, (child, output_index) in enumerate(node.next_functions):
        if child is not None:
            edge = id(child.variable) if hasattr(child, "variable") else (child, output_index)
            if edge not in indexes_by_edge:
                return None
            indexes[slot] = indexes_by_edge.pop(edge)
    return indexes
