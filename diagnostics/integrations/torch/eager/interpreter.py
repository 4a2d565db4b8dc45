"""The interpreter with which every torch adapter runs an FX graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, override

import torch
from torch import fx

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.precision import UNINITIALIZED_OPERATORS
from diagnostics.integrations.torch.eager.tracing import TraceBuffer
from diagnostics.integrations.torch.locations import get_node_frames

type NodeObserver = Callable[[fx.Node, Any], object]


class GraphInterpreter(fx.Interpreter):
    """Runs the graph of `module`, whose generated code may be out of date.

    `attributes` replaces the targets of `get_attr` nodes, by name. `observe` is called with each
    node and its value, which a later node may modify in place.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        attributes: Mapping[str, Any] | None = None,
        observe: NodeObserver | None = None,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._attributes = attributes or {}
        self._observe = observe

    def run_flat(self, arguments: Sequence[Any]) -> Any:
        """Return the argument of the output node, given one value for each placeholder."""
        return self.run(*arguments, enable_io_processing=False)

    @override
    def run(self, *args: Any, initial_env: Any = None, enable_io_processing: bool = True) -> Any:
        """The base class makes a progress bar, which starts a thread and locks shared memory."""
        self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
        outputs = self.run_nodes(self.graph.nodes, initial_env or {})[self.graph.output_node()]
        return self.graph.process_outputs(outputs) if enable_io_processing else outputs

    def run_nodes(self, nodes: Iterable[fx.Node], values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Run `nodes` on `values`, and return those that have not yet had their last use."""
        self.env = values
        for node in nodes:
            if node not in values:
                values[node] = self.run_node(node)
            for unused_node in self.user_to_last_uses.get(node, ()):
                del values[unused_node]
        self.env = {}
        return values

    @override
    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in self._attributes:
            return self._attributes[target]
        return super().get_attr(target, args, kwargs)

    @override
    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        # Uninitialized memory must be repeatable. `AlternativeMode` fills it with other values.
        is_uninitialized = get_operator_name(n) in UNINITIALIZED_OPERATORS
        if is_uninitialized and not _compat.is_dispatch_mode_active():
            value.detach().zero_()
        if self._observe is not None:
            self._observe(n, value)
        return value


class NodeTracer(TraceBuffer):
    """A `NodeObserver` that collects a copy of each tensor that a node computes."""

    def __call__(self, node: fx.Node, value: Any) -> None:
        if node.op.startswith("call_") and isinstance(value, torch.Tensor):
            self.add(node.name, value, get_node_frames(node))


def get_operator_name(node: fx.Node) -> str:
    """Return `topk` for a call of `aten.topk.default`, `torch.topk` or `Tensor.topk`, else ""."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return str(name).partition(".")[0]
