"""Reads the inputs and outputs of each method that runs a session."""

import copy
import ctypes
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.onnx import _compat
from diagnostics.integrations.onnx.ort_values import read_ort_value

type Arguments = Mapping[str, Any]


class RunMethod(NamedTuple):
    """A method of `Session`, with the functions that read its inputs and outputs."""

    name: str
    inputs_name: str
    """The name of the parameter that holds the inputs."""
    get_values: Callable[[Any], Iterable[Any]]
    """Returns the input values, given the argument for `inputs_name`."""
    get_feed: Callable[[Arguments], Mapping[str, Any]]
    get_outputs: Callable[[Arguments, Any], Iterable[tuple[str, Any]]]
    """Returns the outputs by name, given the arguments and the method's or callback's result."""
    is_async: bool = False

    @property
    def target(self) -> str:
        return f"{_compat.SESSION_MODULE}:Session.{self.name}"


class _Buffer(NamedTuple):
    """An input that is bound by its address."""

    device_type: str
    element_type: Any
    shape: Sequence[int]
    address: int


# `IOBinding` has no way to read its inputs back.
_BOUND_INPUTS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def get_shape(value: Any) -> Hashable:
    """Return the shape of an `OrtValue` or a bound buffer, or the length of a list."""
    if isinstance(value, list | dict):
        return len(value)
    shape = getattr(value, "shape", ())
    if callable(shape):
        shape = shape() if value.is_tensor() else ()
    return tuple(shape)


def copy_feed(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `feed`, because a kernel or a bound output may overwrite an input."""
    return {name: copy_value(value) for name, value in feed.items()}


def copy_value(value: Any) -> Any:
    """Return a deep copy of `value`. An `OrtValue` or a bound buffer becomes an array."""
    if isinstance(value, _Buffer):
        return _read_buffer(value)
    return read_ort_value(value) if type(value).__name__ == "OrtValue" else copy.deepcopy(value)


def _read_buffer(buffer: _Buffer) -> Any:
    import numpy
    import onnx

    if buffer.device_type != "cpu":
        raise CheckSkippedError(f"an input is bound by its address on {buffer.device_type!r}")
    element_type = buffer.element_type
    if isinstance(element_type, int):
        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype = numpy.dtype(element_type)
    if dtype.name.endswith(("int4", "int2", "e2m1fn")):  # They are packed.
        raise CheckSkippedError(f"an input of type {dtype} is bound by its address")
    data = ctypes.string_at(buffer.address, math.prod(buffer.shape) * dtype.itemsize)
    return numpy.frombuffer(data, dtype).reshape(buffer.shape)


def _get_returned_outputs(arguments: Arguments, result: Any) -> Iterable[tuple[str, Any]]:
    names = arguments["output_names"] or [value.name for value in arguments["self"].get_outputs()]
    return zip(names, result, strict=True)


def _get_bound_feed(arguments: Arguments) -> Mapping[str, Any]:
    return _BOUND_INPUTS.get(arguments["iobinding"], {})


def _get_bound_outputs(arguments: Arguments, result: None) -> Iterable[tuple[str, Any]]:
    binding = arguments["iobinding"]
    return zip(_compat.get_bound_output_names(binding), binding.get_outputs(), strict=True)


def _unpack_vector(vector: Any) -> list[Any]:
    return [vector[index] for index in range(len(vector))]


def _create_dict_method(name: str, inputs_name: str, is_async: bool = False) -> RunMethod:
    """Return the description of a method whose parameter `inputs_name` is a dict of inputs."""
    return RunMethod(
        name,
        inputs_name,
        lambda feed: feed.values(),
        lambda arguments: arguments[inputs_name],
        _get_returned_outputs,
        is_async,
    )


RUN_METHODS = (
    _create_dict_method("run", "input_feed"),
    _create_dict_method("run_async", "input_feed", is_async=True),
    _create_dict_method("run_with_ort_values", "input_dict_ort_values"),
    RunMethod(
        "run_with_iobinding",
        "iobinding",
        lambda binding: _BOUND_INPUTS.get(binding, {}).values(),
        _get_bound_feed,
        _get_bound_outputs,
    ),
    RunMethod(
        "run_with_ortvaluevector",
        "feeds",
        _unpack_vector,
        lambda arguments: dict(
            zip(arguments["feed_names"], _unpack_vector(arguments["feeds"]), strict=True)
        ),
        lambda arguments, _: zip(
            arguments["fetch_names"], _unpack_vector(arguments["fetches"]), strict=True
        ),
    ),
)


def _record_array(self: Any, name: str, arr_on_cpu: Any) -> None:
    _BOUND_INPUTS.setdefault(self, {})[name] = arr_on_cpu


def _record_ort_value(self: Any, name: str, ortvalue: Any) -> None:
    _BOUND_INPUTS.setdefault(self, {})[name] = ortvalue


def _record_buffer(
    self: Any,
    name: str,
    device_type: str,
    device_id: int,
    element_type: Any,
    shape: Sequence[int],
    buffer_ptr: int,
) -> None:
    buffer = _Buffer(device_type, element_type, tuple(shape), buffer_ptr)
    _BOUND_INPUTS.setdefault(self, {})[name] = buffer


def _clear_inputs(self: Any) -> None:
    _BOUND_INPUTS.pop(self, None)


# Each function has the same parameter names as its method.
BINDING_RECORDERS: dict[str, Callable[..., None]] = {
    f"{_compat.SESSION_MODULE}:IOBinding.bind_cpu_input": _record_array,
    f"{_compat.SESSION_MODULE}:IOBinding.bind_ortvalue_input": _record_ort_value,
    f"{_compat.SESSION_MODULE}:IOBinding.bind_input": _record_buffer,
    f"{_compat.SESSION_MODULE}:IOBinding.clear_binding_inputs": _clear_inputs,
}
