"""Converts inputs to the names and types that an ONNX graph declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ValueInfoProto
from onnx_ir.tensor_adapters import TorchTensor

from diagnostics.checking import WIDE_FLOATS, Array, CheckSkippedError, OrderedInputs

# Arrays by name, or in the order of the model's inputs.
type Inputs = Mapping[str, Any] | Sequence[Any]
# Arrays by name and in order, of the types that the model declares.
type Feed = Mapping[str, Any]


class GeneratedFeed(dict[str, Any]):
    """Inputs that the check generated, which may not be valid for the model."""


def get_required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs of `graph` that have no default."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def get_dtype(value: ValueInfoProto) -> np.dtype[Any] | None:
    """Return the dtype of `value`, or None if it is not a tensor of a known type."""
    element_type = value.type.tensor_type.elem_type
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if element_type else None


def create_feed(graph: GraphProto, inputs: Inputs) -> dict[str, Any]:
    """Return a copy of `inputs` for `graph`. Raises `CheckSkippedError` if one does not match."""
    required = get_required_inputs(graph)
    declared = {value.name: value for value in graph.input}

    def create_error(problem: str) -> CheckSkippedError:
        expected = ", ".join(f"'{value.name}' ({format_type(value)})" for value in required)
        return CheckSkippedError(f"{problem}; expected {expected or 'none'}")

    if isinstance(inputs, OrderedInputs) and not inputs.keys() <= declared.keys():
        inputs = list(inputs.values())
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(required):
            raise create_error(f"got {len(inputs)} inputs")
        inputs = {value.name: array for value, array in zip(required, inputs, strict=True)}
    for name in inputs:
        if name not in declared:
            raise create_error(f"the model has no input {name!r}")
    for value in required:
        if value.name not in inputs and not value.type.HasField("optional_type"):
            raise create_error(f"input '{value.name}' is missing")
    return {
        name: _convert_input(declared[name], inputs[name]) for name in declared if name in inputs
    }


def adapt_feed(graph: GraphProto, feed: Feed) -> dict[str, Any]:
    """Convert the `feed` of an ancestor or a descendant of `graph` into a feed for `graph`.

    A stage may have renamed the inputs, removed some, or changed the width of their numbers.
    """
    names = [value.name for value in get_required_inputs(graph)]
    if not set(names) <= feed.keys() and len(names) == len(feed):
        feed = dict(zip(names, feed.values(), strict=True))
    dtypes = {value.name: get_dtype(value) for value in graph.input}
    retained = (name for name in feed if name in dtypes)
    return create_feed(graph, {name: convert_width(feed[name], dtypes[name]) for name in retained})


def convert_width(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """Return `value` as `dtype` if both are floats, or integers and no element changes."""
    if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
        return value
    if are_floats(value.dtype, dtype):
        with np.errstate(over="ignore"):
            return value.astype(dtype)
    if value.dtype.kind == dtype.kind == "i" and np.array_equal(value.astype(dtype), value):
        return value.astype(dtype)
    return value


def are_floats(*dtypes: np.dtype[Any] | None) -> bool:
    return all(dtype is not None and dtype.name in WIDE_FLOATS for dtype in dtypes)


def format_type(value: ValueInfoProto) -> str:
    """Return the declared type of `value` in numpy's terms, such as `float32[batch,3]`."""
    if not value.type.HasField("tensor_type"):
        return f"{value.type.WhichOneof('value') or 'unknown_type'}".replace("_", " ")
    tensor_type, dtype = value.type.tensor_type, get_dtype(value)
    name = "undefined" if dtype is None else "string" if dtype.hasobject else str(dtype)
    if not tensor_type.HasField("shape"):
        return f"{name} of any shape"
    sizes = (
        dimension.dim_value if dimension.HasField("dim_value") else dimension.dim_param or "?"
        for dimension in tensor_type.shape.dim
    )
    return f"{name}[{','.join(map(str, sizes))}]"


def _convert_input(value: ValueInfoProto, supplied: Any) -> Any:
    """Return `supplied` as an array of the type of `value`. Raises `CheckSkippedError`."""
    if (dtype := get_dtype(value)) is None:
        return supplied
    try:
        array = np.array(TorchTensor(supplied).numpy() if hasattr(supplied, "detach") else supplied)
        if not hasattr(supplied, "dtype") and not dtype.hasobject:  # Python numbers have no width.
            array = array.astype(dtype, casting="same_kind")
    except RuntimeError, TypeError, ValueError:
        actual = type(supplied).__name__
    else:
        if dtype.hasobject and array.dtype.kind in "OSU":
            array = array.astype(str).astype(object)
        elif not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if array.dtype == dtype and _has_declared_shape(array, value):
            return array
        actual = f"{array.dtype}[{','.join(map(str, array.shape))}]"
    raise CheckSkippedError(f"input '{value.name}': expected {format_type(value)}, got {actual}")


def _has_declared_shape(array: Array, value: ValueInfoProto) -> bool:
    tensor_type = value.type.tensor_type
    if not tensor_type.HasField("shape"):
        return True
    return array.ndim == len(tensor_type.shape.dim) and all(
        dimension.dim_value == size or dimension.dim_value < 0
        for dimension, size in zip(tensor_type.shape.dim, array.shape, strict=True)
        if dimension.HasField("dim_value")
    )
