"""Whether running a graph may call the user's Python code, which must not run again in the host."""

from typing import Any

import torch
from torch import fx

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.interpreter import get_operator_name

_BUILTIN_PACKAGES = {"torch", "math", "operator", "_operator", "builtins", "einops"}
_BUILTIN_NAMESPACES = {"aten", "prims", "quantized", "quantized_decomposed", "mkldnn", "onednn"}
_BUILTIN_NAMESPACES |= {"inductor", "profiler", "torchvision", "onnx", "onnx_symbolic"}
# These are torch's, but call the user's code or have a side effect.
_CALLBACK_OPERATORS = {"print", "_print", "call_torchbind", "with_effects", "save", "manual_seed"}
_CALLBACK_OPERATORS |= {"invoke_leaf_function", "flat_apply", "register_hook"}


def calls_user_code(module: torch.nn.Module) -> bool:
    """Return whether the graph of `module` has a custom operator, function, module or hook."""
    for submodule in module.modules():
        if isinstance(submodule, fx.GraphModule):
            for node in submodule.graph.nodes:
                if node.op == "call_function" and (
                    get_operator_name(node) in _CALLBACK_OPERATORS or not _is_builtin(node.target)
                ):
                    return True
        elif not _is_builtin(type(submodule)):
            return True
        if submodule is not module and _compat.has_forward_hooks(submodule):
            return True
    return False


def get_origin(target: Any) -> str:
    """Return the namespace of an operator, or the module of a function."""
    module = getattr(target, "__module__", None) or type(target).__module__
    return _compat.get_operator_namespace(target) or str(module)


def _is_builtin(target: object) -> bool:
    is_operator = _compat.get_operator_namespace(target) is not None
    builtin_origins = _BUILTIN_NAMESPACES if is_operator else _BUILTIN_PACKAGES
    return get_origin(target).partition(".")[0] in builtin_origins
