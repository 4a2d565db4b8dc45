"""Variants of a model that are as valid as the model itself, within its rounding error.

The output of `Round`, `ArgMax` or a comparison jumps when rounding moves an operand across a
boundary. A variant adds the measured rounding error to those operands, so only the elements near a
boundary change. onnxruntime's approximations of some activations may be off by one float32 epsilon.
Only the main graph is edited.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from diagnostics.checking import WIDE_FLOATS, Array
from diagnostics.integrations.onnx.protos import (
    create_value_info,
    get_int_attribute,
    replace_nodes,
)

_ROUNDING_OPERATORS = {
    *("Round", "Floor", "Ceil", "Sign", "Mod", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("NonZero", "ThresholdedRelu", "Shrink"),
}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Maps each operator to the default of its attribute `axis`.
_RANKING_OPERATORS = {"ArgMax": 0, "ArgMin": 0, "Hardmax": -1, "TopK": -1, "NonMaxSuppression": -1}
_CONTINUOUS_TYPES = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.FLOAT16,
    TensorProto.BFLOAT16,
)
# These have an absolute error of one epsilon, however small the result is.
_ABSOLUTE_APPROXIMATIONS = {"Sigmoid", "Softplus", "Elu", "Selu", "Celu"}
_RELATIVE_APPROXIMATIONS = {"Tanh", "Erf"}
_EPSILON = np.finfo(np.float32).eps
# The other program has an independent error, and a maximum over many elements exceeds the median.
_ERROR_FACTOR, _MEDIAN_FACTOR = 2, 8
# 1 and -1 move every operand in one direction. None selects a random direction per element.
_DIRECTIONS = (1, -1, None, None)


def is_discontinuous(node: NodeProto) -> bool:
    """Return whether an arbitrarily small change of an operand can make `node`'s output jump."""
    if node.op_type == "Cast":
        return get_int_attribute(node, "to", 0) not in _CONTINUOUS_TYPES
    return node.op_type in _ROUNDING_OPERATORS | _COMPARISONS | _RANKING_OPERATORS.keys()


def get_sensitive_names(graph: GraphProto) -> list[str]:
    """Return the names of the values of `graph` whose contents `create_variants` needs."""
    names = []
    for node in graph.node:
        names += [node.input[index] for index in _get_operand_indexes(node)]
        if node.op_type in _ABSOLUTE_APPROXIMATIONS | _RELATIVE_APPROXIMATIONS:
            names.append(node.output[0])
    return names


def create_variants(
    model: ModelProto, values: Mapping[str, Any], precise_values: Mapping[str, Any]
) -> Iterator[tuple[ModelProto, dict[str, Array]]]:
    """Yield each variant of `model`, with the arrays for its additional inputs.

    `values` and `precise_values` hold the values of `get_sensitive_names`, from a normal run and
    from a float64 run.
    """
    generator = np.random.default_rng(0)
    for direction in _DIRECTIONS:
        variant = ModelProto()
        variant.CopyFrom(model)
        nodes, offsets = [], {}
        for node in variant.graph.node:
            for index in _get_operand_indexes(node):
                name = node.input[index]
                if (error := _measure_error(values[name], precise_values[name])) is not None:
                    signs = _get_signs(node, index, values[name], direction, generator)
                    offset_name = f"{node.output[0]}/offset{index}"
                    offsets[offset_name] = np.asarray(signs * error).astype(values[name].dtype)
                    node.input[index] = f"{offset_name}/added"
                    nodes.append(helper.make_node("Add", [name, offset_name], [node.input[index]]))
            nodes.append(node)
            if direction and (error := _get_approximation_error(node, values)) is not None:
                name = node.output[0]
                offsets[offset_name := f"{name}/offset"] = np.asarray(direction * error)
                node.output[0] = f"{name}/computed"
                nodes.append(helper.make_node("Add", [node.output[0], offset_name], [name]))
        if not offsets:
            return
        replace_nodes(variant.graph, nodes)
        variant.graph.input.extend(create_value_info(*item) for item in offsets.items())
        yield variant, offsets


def _get_operand_indexes(node: NodeProto) -> tuple[int, ...]:
    """Return the indexes of the inputs in which `node` is discontinuous."""
    if not is_discontinuous(node):
        return ()
    return (0, 1) if node.op_type in _COMPARISONS | {"NonMaxSuppression"} else (0,)


def _measure_error(value: Any, precise: Any) -> Array | None:
    """Return how far rounding may move each element of `value`, or None if it is exact."""
    if value.dtype.name not in WIDE_FLOATS or value.shape != precise.shape:
        return None
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(value.astype(float) - precise.astype(float)), posinf=0)
        if not errors.any():
            return None
        typical_error = _MEDIAN_FACTOR * np.median(errors[errors > 0])
        # A smaller offset would be rounded away.
        spacings = np.nan_to_num(np.abs(np.spacing(value)).astype(float), posinf=0)
    bounds = np.maximum(_ERROR_FACTOR * errors, np.maximum(typical_error, spacings))
    # A zero in both precisions is structural, like that of a `Relu` or a mask.
    return np.asarray(np.where((value == 0) & (errors == 0), 0, bounds))


def _get_signs(
    node: NodeProto, index: int, value: Array, direction: int | None, generator: np.random.Generator
) -> Any:
    """Return the direction, 1 or -1, in which to move each element of `node`'s input `index`."""
    if direction is None:
        return generator.choice([-1, 1], value.shape)
    if node.op_type in _RANKING_OPERATORS and value.ndim:
        # Neighbours in the ranking move towards each other in one of the two directions.
        axis = get_int_attribute(node, "axis", _RANKING_OPERATORS[node.op_type])
        ranks = value.astype(float).argsort(axis).argsort(axis)
        return direction * (-1) ** ranks
    return -direction if index else direction


def _get_approximation_error(node: NodeProto, values: Mapping[str, Any]) -> Any:
    """Return the error of onnxruntime's approximation of `node`, or None if it has none."""
    is_absolute = node.op_type in _ABSOLUTE_APPROXIMATIONS
    if not (is_absolute or node.op_type in _RELATIVE_APPROXIMATIONS):
        return None
    if (value := values[node.output[0]]).dtype != np.float32:
        return None
    return _EPSILON if is_absolute else _EPSILON * np.abs(value)
