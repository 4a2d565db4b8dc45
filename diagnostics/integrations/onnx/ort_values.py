"""Passes arrays to and from onnxruntime, including the types that numpy lacks.

A reproducer contains the source of these functions, so they use no global but the imports.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

from diagnostics.checking import CheckSkippedError


def is_narrow_type(name: str) -> bool:
    """Return whether `InferenceSession.run` rejects the type `name`, because numpy lacks it."""
    return any(narrow in name for narrow in ("bfloat16", "float8", "float4", "int4", "int2"))


def run_with_any_types(session: Any, feed: Mapping[str, Any]) -> list[Any]:
    """Return all outputs, with `ml_dtypes` for the types that numpy lacks."""
    values = (*session.get_inputs(), *session.get_overridable_initializers())
    values += tuple(session.get_outputs())
    if not any(is_narrow_type(value.type) for value in values):
        return list(session.run(None, dict(feed)))
    ort_values = {name: create_ort_value(array) for name, array in feed.items()}
    return [read_ort_value(value) for value in session.run_with_ort_values(None, ort_values)]


def create_ort_value(array: Any) -> Any:
    import onnx
    import onnxruntime

    tensor = onnx.numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(tensor.dims), tensor.data_type)
    if value.tensor_size_in_bytes() != len(tensor.raw_data):
        raise CheckSkippedError("the check cannot pass strings along with types that numpy lacks")
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def read_ort_value(value: Any) -> Any:
    """Return a copy of the `OrtValue` as an array, also for a type that numpy lacks."""
    import onnx

    if not value.is_tensor():
        raise CheckSkippedError(f"the check cannot read an OrtValue of type {value.data_type()}")
    if not is_narrow_type(value.data_type()) or value.device_name().lower() != "cpu":
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor)
