"""The private names of onnxscript and onnxruntime on which the integration depends.

This module imports neither library. A contract test fails when one of these names changes.
"""

import copy
import sys
import traceback
from collections.abc import Sequence
from typing import Any

# onnx-ir and onnxscript

_FOLDING_MODULE = "onnxscript.optimizer._constant_folding"
APPLY_RULES = "onnxscript.rewriter._rewrite_rule:RewriteRuleSet.apply_to_model"
FOLD_NODE = f"{_FOLDING_MODULE}:FoldConstantsPass.process_node"
FUNCTIONAL_PASS_NAME = "_FunctionalPassWrapper"
# The attributes that `intercept_rule` replaces.
INTERCEPTED_ATTRIBUTES = ("_replacement_pattern", "_condition_function")


def get_replacement(rule: Any) -> Any:
    """Return the object with the method `get_replacement`, or None for another kind of rule."""
    return getattr(rule, "__dict__", {}).get("_replacement_pattern")


def get_replacement_function(rule: Any) -> Any:
    """Return the user's function that builds the replacement of `rule`."""
    return getattr(rule._replacement_pattern, "_function", rule._replacement_pattern)


def get_condition(rule: Any) -> Any:
    return rule._condition_function


def is_same_rule(candidate: object, rule: Any) -> bool:
    """Return whether `rule` is `candidate`, or one of the rules of `candidate.commute()`."""
    return type(candidate) is type(rule) and get_replacement(candidate) is get_replacement(rule)


def intercept_rule(rule: Any, replacement: Any, condition: Any) -> Any:
    """Return a copy of `rule` that uses `replacement` and `condition`."""
    copied = copy.copy(rule)
    copied._replacement_pattern, copied._condition_function = replacement, condition
    return copied


def get_fold_functions(constant_folder: Any, node: Any) -> Sequence[Any]:
    """Return the functions with which the `FoldConstantsPass` may replace `node`."""
    version = constant_folder._opset_imports.get(node.domain)
    if version is None or node.op_type == "Constant":
        return ()

    def is_constant(value: Any) -> bool:
        """Return whether `value` is constant. The pass follows `Identity` nodes to their source."""
        source = constant_folder._state.get_sym_value(value)
        return getattr(source, "const_value", value.const_value) is not None

    registry = sys.modules[_FOLDING_MODULE].registry
    functions: Sequence[Any] = registry.lookup_evaluators(node.domain, node.op_type, version)
    if not functions and all(value is None or is_constant(value) for value in node.inputs):
        return [type(constant_folder).process_node]
    return functions


def find_raising_rule(exception: BaseException) -> tuple[Any, Any]:
    """Return the rule and the node at which `exception` was raised. A fold has no rule."""
    rule = node = None
    for frame, _ in traceback.walk_tb(exception.__traceback__):
        if frame.f_code.co_qualname == "RewriteRuleSet._apply_to_graph_or_function":
            rule, node = frame.f_locals.get("rule"), frame.f_locals.get("node")
        elif frame.f_code.co_qualname == "FoldConstantsPass.visit_node":
            rule, node = None, frame.f_locals["node"]
    return rule, node


# onnxruntime

SESSION_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"
# The constructor, its fallback to the CPU and `set_providers` all create the native session here.
CREATE_SESSION = f"{SESSION_MODULE}:InferenceSession._create_inference_session"


def get_bound_output_names(binding: Any) -> list[str]:
    """Return the names of the values of `binding.get_outputs()`."""
    return list(binding._bound_outputs)


def get_model_source(session: Any) -> str | bytes | None:
    """Return the path or the bytes from which `session` is created."""
    source: str | bytes | None = session._model_path or session._model_bytes
    return source
