"""Records onnxruntime's quantizers, float16 conversion and transformer optimizer as passes."""

import functools
from typing import Any

from diagnostics.instrumentation import PatchedCall
from diagnostics.integrations.onnx.sessions.calls import INSTRUMENTOR
from diagnostics.integrations.onnx.tools.hooks import ToolCall, register_tool

_QUANTIZATION, _TRANSFORMERS = "onnxruntime.quantization", "onnxruntime.transformers"
# The output of these tools may be invalid for edge cases, such as an empty attention mask.
_register_tool = functools.partial(register_tool, INSTRUMENTOR, needs_typical_inputs=True)


@_register_tool(
    *(
        f"{module}:{name}"
        for module in (_QUANTIZATION, f"{_QUANTIZATION}.quantize")
        for name in ("quantize", "quantize_dynamic", "quantize_static")
    )
)
def _describe_quantize(patched: PatchedCall) -> ToolCall:
    model, path = map(patched.get_argument, ("model_input", "model_output"))
    return ToolCall(
        f"onnxruntime.{patched.function.__name__}", model, lambda _: path, is_lossy=True
    )


@_register_tool(
    f"{_QUANTIZATION}.matmul_nbits_quantizer:MatMulNBitsQuantizer.process",
    f"{_QUANTIZATION}.matmul_bnb4_quantizer:MatMulBnb4Quantizer.process",
)
def _describe_weight_quantizer(patched: PatchedCall) -> ToolCall:
    quantizer = patched.get_argument("self")
    name, model = f"onnxruntime.{type(quantizer).__name__}", _unwrap_model(quantizer.model)
    return ToolCall(name, model, lambda _: _unwrap_model(quantizer.model), is_lossy=True)


@_register_tool(
    f"{_QUANTIZATION}:quant_pre_process", f"{_QUANTIZATION}.shape_inference:quant_pre_process"
)
def _describe_pre_process(patched: PatchedCall) -> ToolCall:
    model = patched.get_argument("input_model") or patched.kwargs["input_model_path"]
    path = patched.get_argument("output_model_path")
    return ToolCall("onnxruntime.quant_pre_process", model, lambda _: path)


@_register_tool(f"{_TRANSFORMERS}.float16:convert_float_to_float16")
def _describe_float16_function(patched: PatchedCall) -> ToolCall:
    model = patched.get_argument("model")
    return ToolCall("onnxruntime.convert_float_to_float16", model, _unwrap_model, is_lossy=True)


# The optimizer imports its `OnnxModel` from a top-level module, so there are two such classes.
@_register_tool(
    f"{_TRANSFORMERS}.optimizer:OnnxModel.convert_float_to_float16",
    f"{_TRANSFORMERS}.onnx_model:OnnxModel.convert_float_to_float16",
)
def _describe_float16_method(patched: PatchedCall) -> ToolCall:
    wrapper, name = patched.get_argument("self"), "onnxruntime.convert_float_to_float16"
    return ToolCall(name, wrapper.model, lambda _: wrapper.model, is_lossy=True)


@_register_tool(f"{_TRANSFORMERS}.optimizer:optimize_model")
def _describe_optimize_model(patched: PatchedCall) -> ToolCall:
    return _describe_fusion(patched, patched.get_argument("input"))


@_register_tool(f"{_TRANSFORMERS}.optimizer:optimize_by_fusion")
def _describe_optimize_by_fusion(patched: PatchedCall) -> ToolCall:
    return _describe_fusion(patched, patched.get_argument("model"))


def _describe_fusion(patched: PatchedCall, model: Any) -> ToolCall:
    options = patched.get_argument("optimization_options")
    is_lossy = bool(getattr(options, "enable_gelu_approximation", False))
    return ToolCall(
        f"onnxruntime.{patched.function.__name__}", model, _unwrap_model, is_lossy=is_lossy
    )


def _unwrap_model(model: Any) -> Any:
    """Return the `ModelProto` of one of onnxruntime's wrappers, or `model` if it is one."""
    return getattr(model, "model", model)
