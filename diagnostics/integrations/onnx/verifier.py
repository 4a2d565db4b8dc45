"""Runs `onnx.checker` on an `ir.Model`, without modifying it or copying its large weights.

`CheckerPass` is unsuitable, because it reorders the initializers and fills in their shapes.
"""

from typing import Any

import onnx
import onnx_ir as ir

from diagnostics.checking import Verify
from diagnostics.instrumentation import (
    VerifierError,
    reraise_interruption,
    summarize_exception,
    suspend_recording,
)
from diagnostics.integrations.onnx.protos import MAX_INLINE_BYTES

# The exceptions that `_run_checker` raises for an invalid model.
_INVALID_MODEL_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ir.serde.SerdeError,
)


def verify_model(model: Any, verifier: Verify) -> object:
    """Return the result of `verifier(model)` if it is callable, and otherwise run `onnx.checker`.

    Passes that the verifier runs are not recorded. Raises `VerifierError` if the checker cannot
    run.
    """
    with suspend_recording():
        if callable(verifier):
            return verifier(model)
        try:
            _run_checker(model)
        except _INVALID_MODEL_ERRORS:
            raise
        except Exception as error:
            reraise_interruption(error)
            raise VerifierError(
                f"onnx.checker could not be run: {summarize_exception(error)}"
            ) from None
        return None


def find_violation(model: Any) -> str | None:
    """Return the first line of what `onnx.checker` raises for `model`, or None if it is valid."""
    try:
        _run_checker(model)
    except _INVALID_MODEL_ERRORS as error:
        return summarize_exception(error)
    return None


def _run_checker(model: Any) -> None:
    """Run `onnx.checker` on a view of `model` in which large initializers are graph inputs."""
    graph = model.graph
    view: Any = ir.GraphView(graph.inputs, graph.outputs, nodes=graph, name=graph.name or "graph")
    view.opset_imports = graph.opset_imports
    weightless = ir.Model(
        view, ir_version=model.ir_version, functions=list(model.functions.values())
    )
    proto = ir.serde.serialize_model(weightless)
    input_names = {value.name for value in graph.inputs}
    for name, value in graph.initializers.items():
        if (tensor := _serialize_if_small(value.const_value)) is not None:
            tensor.name = name
            proto.graph.initializer.append(tensor)
        elif name not in input_names:
            proto.graph.input.append(ir.serde.serialize_value(_create_input_value(value)))
    onnx.checker.check_model(proto, full_check=True)


def _serialize_if_small(tensor: Any) -> Any:
    """Return the `TensorProto` of a small in-memory `tensor`, and otherwise None."""
    if tensor is None or isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
        return None
    try:
        return ir.serde.serialize_tensor(tensor) if tensor.nbytes <= MAX_INLINE_BYTES else None
    except Exception as error:  # A fake tensor has no data, which does not make the model invalid.
        reraise_interruption(error)
        return None


def _create_input_value(value: Any) -> Any:
    tensor = value.const_value
    if tensor is None:
        return value
    return ir.Value(name=value.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape)
