"""Registers torch's types with `locate` and `format_argument`. Imported once `torch` is."""

import re
from typing import Any

import torch
from torch import fx

from diagnostics import Location, format_argument, locate
from diagnostics.instrumentation import find_user_location, get_display_name

# Dynamo spells a module's path as the expression that reaches it: `L['self']._modules['a'].b`.
_ROOT = re.compile(r"^[LG]\['[^']*'\]\.?")
_CHILD = re.compile(r"\.?_modules\['([^']*)'\]")


def _locate_node(node: Any) -> Location:
    return find_user_location(node.meta.get("stack_trace"), _get_module_path(node) or node.name)


def _get_module_path(node: Any) -> str:
    """Return the dotted path of the innermost module that created `node`, or ""."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = str(modules[-1][0]) if modules else ""
    return _CHILD.sub(r".\1", _ROOT.sub("", path)).lstrip(".")


def _format_node(node: Any) -> str:
    target = node.target
    is_named = isinstance(target, str | torch._ops.OpOverload)
    return f"Node({node.name!r}, {node.op} {target if is_named else get_display_name(target)})"


def _format_tensor(tensor: Any) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"Tensor({dtype}[{','.join(map(str, tensor.shape))}])"


locate.register(fx.Node, _locate_node)
format_argument.register(fx.Node, _format_node)
format_argument.register(fx.Graph, lambda graph: f"Graph({len(graph.nodes)} nodes)")
format_argument.register(fx.GraphModule, lambda gm: f"GraphModule({len(gm.graph.nodes)} nodes)")
format_argument.register(torch.Tensor, _format_tensor)
format_argument.register(torch.dtype, str)
format_argument.register(torch.device, str)
