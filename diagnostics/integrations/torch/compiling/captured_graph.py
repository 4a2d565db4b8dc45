"""A graph that Dynamo captured: its mutations, its isolation requirements and its subgraphs."""

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.interpreter import get_operator_name
from diagnostics.integrations.torch.eager.user_code import calls_user_code, get_origin

_STATE_CHANGE = re.compile(r"^_(enter|exit|set)_|_nesting$|_layer_stack|_hooks_(en|dis)able|^_sdpa")
# These may write to any argument without incrementing its version counter.
_UNVERSIONED_WRITE = re.compile(r"(batch|instance)_norm|fused|^_amp_|triton_kernel|fake_quant")
_RANDOM_OPERATOR = re.compile(
    r"rand|bernoulli|nomial|normal(?!ize)|uniform|exponential|poisson|gumbel|rrelu|cauchy|_gamma"
    r"|geometric|dirichlet|fractional|(?<!flex_)attention|lstm|gru|rnn"
)
_SOURCE_COMPONENT = re.compile(r"\b[LG]\['(\w+)'\]|\._(?:modules|parameters|buffers)\['(\w+)'\]")


class CapturedGraph:
    """A copy of a graph, because a backend may modify the one that it receives.

    Each tensor attribute of the module becomes a trailing input, whose value is in
    `lifted_tensors`.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = _copy_module(module)
        self.lifted_tensors = _lift_tensors(self.module)
        nodes = list(self.module.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.operations = [node for node in nodes if node.op.startswith("call_")]
        self.outputs: Sequence[Any] = nodes[-1].args[0]
        self.input_names = _get_input_names(self.inputs)
        self.written_storage_ids = frozenset(_find_written_storages(self.get_all_nodes()))
        self.written_indexes = [
            index for index, node in enumerate(self.inputs) if self.is_written(node)
        ]
        """The inputs that the graph may write to, according to Dynamo's fake tensors."""

    def create_module(self, arguments: Sequence[Any]) -> fx.GraphModule:
        """Return a copy for a backend to compile, specialized to the floats in `arguments`.

        Dynamo passes a dynamic Python float as a tensor, which only its own compile can trace.
        """
        module = _copy_module(self.module)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            for user in list(node.users) if node.meta.get("is_python_float") else ():
                if get_operator_name(user) == "item":
                    user.op, user.target, user.args = "call_function", float, (value.item(),)
        return module

    def is_written(self, node: fx.Node) -> bool:
        """Return whether the graph may write to the memory of the value of `node`."""
        storage_ids = map(_compat.get_storage_id, get_example_tensors(node))
        return not self.written_storage_ids.isdisjoint(storage_ids)

    def get_all_nodes(self) -> list[fx.Node]:
        """Return the nodes of the graph and of its subgraphs, such as `torch.cond` branches."""
        modules = (child for child in self.module.modules() if isinstance(child, fx.GraphModule))
        return [node for module in modules for node in module.graph.nodes]

    @functools.cached_property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in get_example_tensors(self.get_all_nodes())}

    @property
    def uses_accelerator(self) -> bool:
        return any(device.type != "cpu" for device in self.devices)

    @functools.cached_property
    def may_use_rng(self) -> bool:
        """Whether the graph may consume random numbers."""
        return self.calls_user_code or any(map(_may_use_rng, self.get_all_nodes()))

    @functools.cached_property
    def size_indexes(self) -> list[int]:
        """The inputs that are integers, which include every dynamic size and stride."""
        examples = (node.meta.get("example_value") for node in self.inputs)
        return [index for index, value in enumerate(examples) if isinstance(value, torch.SymInt)]

    @functools.cached_property
    def has_traced_backward(self) -> bool:
        """Whether the graph contains an `autograd.Function`, whose backward Dynamo traced."""
        return "autograd_function_apply" in map(get_operator_name, self.get_all_nodes())

    @functools.cached_property
    def skip_reason(self) -> str | None:
        """Why the graph cannot be run again in any process, as a clause."""
        for node in self.get_all_nodes():
            origin = get_origin(node.target) if node.op == "call_function" else ""
            if node.op == "call_module" or re.search(r"c10d|^torch\.distributed", origin):
                return f"it calls '{node.target}', whose effects a check must not repeat"
        return None

    @functools.cached_property
    def calls_user_code(self) -> bool:
        """Whether it has a custom operator or an `allow_in_graph` function."""
        return calls_user_code(self.module)

    @functools.cached_property
    def calls_autograd(self) -> bool:
        """Whether a forward run computes gradients."""
        names = ("grad", "backward", "_saved_tensors_hooks_disable")
        return any(get_operator_name(node) in names for node in self.get_all_nodes())

    @functools.cached_property
    def differentiates_internally(self) -> bool:
        """Whether a forward run may use saved tensors, as a higher-order operator may."""
        origins = (get_origin(node.target) for node in self.get_all_nodes())
        return self.calls_autograd or any("higher_order" in origin for origin in origins)

    def get_live_nodes(self, operation_count: int) -> list[fx.Node]:
        """Return the tensors from the first `operation_count` operations that a later node uses."""
        prefix = set(self.operations[:operation_count])
        return [
            node
            for node in self.operations[:operation_count]
            if is_tensor_node(node) and any(user not in prefix for user in node.users)
        ]

    def can_split_at(self, index: int, *, allows_autocast: bool = False) -> bool:
        """Return False if `index` may be inside a `with` block, such as autocast or vmap.

        A subgraph that ends there would leave the block open.
        """
        indexes = [
            change_index
            for change_index, target in self._state_changes.items()
            if not (allows_autocast and _is_autocast(target))
        ]
        return not indexes or index <= indexes[0] or index > indexes[-1]

    @functools.cached_property
    def _state_changes(self) -> dict[int, object]:
        """The target of each operation that changes a mode, by index."""
        operations = enumerate(self.operations)
        return {index: node.target for index, node in operations if _changes_state(node)}

    def extract_subgraph(self, start: int, stop: int, outputs: Sequence[fx.Node]) -> CapturedGraph:
        """Return the operations from `start` to `stop`, with earlier values as inputs.

        The target of each input is the name of its node in this graph.
        """
        graph, copies = fx.Graph(), {}
        retained_nodes = _find_required_nodes(self.operations[start:stop], outputs)
        used_nodes = {operand for node in retained_nodes for operand in node.all_input_nodes} | set(
            outputs
        )
        for node in self.module.graph.nodes:
            if node in used_nodes and node not in retained_nodes and node.op != "get_attr":
                copies[node] = graph.placeholder(node.name)
                copies[node].meta = dict(node.meta)
        for node in self.module.graph.nodes:
            if node in retained_nodes or (node in used_nodes and node.op == "get_attr"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        return CapturedGraph(fx.GraphModule(self.module, graph))


def is_tensor_node(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)


def get_dynamic_axes(node: fx.Node) -> list[int]:
    """Return the axes of a tensor whose sizes Dynamo left symbolic."""
    shape = getattr(node.meta.get("example_value"), "shape", ())
    return [axis for axis, size in enumerate(shape) if _compat.has_free_symbols(size)]


def get_example_tensors(*nodes: Any) -> list[torch.Tensor]:
    """Return the dense fake tensors of the FX nodes in `nodes`, which may be nested."""
    leaves = (leaf for leaf in _compat.get_leaves(nodes) if isinstance(leaf, fx.Node))
    values = _compat.get_leaves([leaf.meta.get("example_value") for leaf in leaves])
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    # The wrappers of `vmap` and `grad` have no storage of their own.
    return [torch.func.debug_unwrap(tensor) for tensor in tensors if tensor.layout is torch.strided]


def _get_input_names(inputs: Sequence[fx.Node]) -> list[str]:
    """Return a distinct name for each of `inputs`, although a local may shadow a global."""
    names: dict[str, None] = {}
    for node in inputs:
        name = str(node.meta.get("source_name", node.name))
        names[f"{name} ({node.name})" if name in names else name] = None
    return list(names)


def _find_written_storages(nodes: Sequence[fx.Node]) -> Iterator[int]:
    """Yield the id of each fake storage that one of `nodes` may write to."""
    for node in nodes:
        tensors = list(filter(_compat.may_have_been_written, get_example_tensors(node)))
        if _UNVERSIONED_WRITE.search(name := get_operator_name(node)):
            tensors += get_example_tensors(node.all_input_nodes)
        elif name.endswith("_") and not name.endswith("__"):
            tensors += get_example_tensors(node.args[:1])
        yield from map(_compat.get_storage_id, tensors)


def _find_required_nodes(operations: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> set[fx.Node]:
    """Return the `operations` that `outputs` depend on, and those that may have a side effect."""
    required = set(outputs)
    for node in reversed(operations):
        if node in required or _may_have_side_effect(node):
            required.update([node, *node.all_input_nodes])
    return required.intersection(operations)


def _may_use_rng(node: fx.Node) -> bool:
    def get_argument(name: str, index: int, default: object) -> object:
        return node.kwargs.get(name, node.args[index] if index < len(node.args) else default)

    if "dropout" in (name := get_operator_name(node)):
        return bool(get_argument("p", 1, 0.5) and get_argument("training", 2, True))
    if name == "scaled_dot_product_attention":
        return bool(get_argument("dropout_p", 4, 0))
    return _RANDOM_OPERATOR.search(name) is not None


def _changes_state(node: fx.Node) -> bool:
    """Return whether `node` changes a mode. `ThreadModes` restores the grad mode itself."""
    name = get_operator_name(node)
    return name != "_set_grad_enabled" and _STATE_CHANGE.search(name) is not None


def _is_autocast(target: object) -> bool:
    return _compat.is_autocast_entry(target) or _compat.is_autocast_exit(target)


def _may_have_side_effect(node: fx.Node) -> bool:
    is_statement = node.meta.get("example_value") is None or _changes_state(node)
    operands = get_example_tensors(node.all_input_nodes)
    return is_statement or any(map(_compat.may_have_been_written, operands))


def _copy_module(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `module` and its subgraphs, which shares its tensors."""
    graph = copy.deepcopy(module.graph)
    attributes = {}
    for original, node in zip(module.graph.nodes, graph.nodes, strict=True):
        if (argument := _compat.get_graph_argument(original)) is not None:
            source_name, node.meta["is_python_float"] = argument
            node.meta["source_name"] = _SOURCE_COMPONENT.sub(_format_component, source_name)
        _compat.remove_compile_metadata(node)
        if node.op in ("get_attr", "call_module"):
            value = _compat.get_module_attribute(module, node.target)
            is_graph = isinstance(value, fx.GraphModule)
            attributes[node.target] = _copy_module(value) if is_graph else value
    return _compat.create_lazy_module(attributes, graph)


def _format_component(match: re.Match[str]) -> str:
    """Convert one component of a Dynamo source name to Python syntax: `self.fc.weight`."""
    return match[1] or f".{match[2]}"


def _lift_tensors(module: fx.GraphModule) -> list[torch.Tensor]:
    """Replace each tensor attribute of `module` with a trailing input, and return the tensors."""
    graph, tensors = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := _compat.get_module_attribute(module, node.target), torch.Tensor):
            first_operation = next(other for other in graph.nodes if other.op != "placeholder")
            with graph.inserting_before(first_operation):
                placeholder = graph.placeholder(f"{node.name}_input")
            placeholder.meta = {**node.meta, "source_name": node.name}
            node.replace_all_uses_with(placeholder)
            graph.erase_node(node)
            tensors.append(value)
    return tensors
