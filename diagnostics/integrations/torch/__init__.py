"""The passes of `torch.fx`, and the stages of `torch.onnx.export` and of `torch.compile`."""

import logging

from diagnostics.checking import CheckCalls, InputSets, Verify, create_settings
from diagnostics.instrumentation import Instrumentation
from diagnostics.integrations.logging import instrument_logging
from diagnostics.integrations.onnx import record_onnx
from diagnostics.integrations.torch import fx_passes
from diagnostics.integrations.torch.compiling import instrumentor, stages, switches
from diagnostics.integrations.torch.exporting import hooks as export_hooks

__all__ = ["CheckCalls", "InputSets", "Verify", "record_torch"]

_ROUTINE_MESSAGES = (
    # Every export logs these, whatever the model, and the user cannot act on them.
    "torchvision is not installed. Skipping",
    "`isinstance(treespec, LeafSpec)` is deprecated",
    "You are using the legacy TorchScript-based ONNX export",
    "The feature will be removed. Please remove usage of this function",
    # The exporter logs these for ordinary arguments and results. A failure has a separate message.
    "Setting ONNX exporter to use operator set version %s because ",
    "# 'dynamic_axes' is not recommended when dynamo=True",
    "from_dynamic_axes_to_dynamic_shapes is deprecated",
    "# The axis name: ",
    "Output node %s has None output.",
    "Skipping constant argument %s",
    "Exporting aten::index operator of advanced indexing in opset",
    # These describe the internals of torch.compile or the machine, and not the program.
    "Profiler record function ",
    "The .grad attribute of a Tensor that is not a leaf",
    "`torch._prims_common.check` is deprecated",
    "No CUDA runtime is found, using CUDA_HOME",
    "bf16 and fp16 are mixed in the scheduler node",
    "TensorFloat32 tensor cores for float32 matrix multiplication available but not enabled",
    # Autotuning logs an error for each candidate kernel that it discards, and raises if all fail.
    "Exception %s for benchmark choice",
    "CUDA compilation error during autotuning",
    "Runtime error during autotuning",
    "Runtime error for autotuning triton choices",
    # These are reported as separate diagnostics, at the user's line.
    "Exporting a model while it is in training mode",
    "Output '%s' has a large ",
    "torch._dynamo hit config.",
    "WON'T CONVERT ",
)
# Tracing warns of possible errors that the check detects. In the user's files they stay warnings.
_ROUTINE_MESSAGES_IF_CHECKED = (
    "Converting a tensor to a Python ",
    "torch.tensor results are registered as constants in the trace",
)


def record_torch(
    *,
    verify: Verify = False,
    check_outputs: bool = False,
    inputs: InputSets = None,
    check_calls: CheckCalls | None = None,
    min_cosine: float | None = None,
    generate_inputs: bool | None = None,
) -> Instrumentation:
    """Record FX passes, ONNX exports and `torch.compile` in the current context.

    Failures, fixed axes and graph breaks are diagnostics at the model's line. `locate` and
    `format_argument` accept FX nodes and tensors.

    It includes `record_onnx`, and takes the same arguments. With `verify`, FX graphs are linted
    too. With `check_outputs`, an export is also compared with torch, by default on its example
    inputs, and so are FX passes whose inputs are known. Calls of code from `torch.compile`,
    `torch.export` and AOTInductor are compared with eager torch.
    """
    checks = create_settings(
        "record_torch", verify, check_outputs, inputs, check_calls, min_cosine, generate_inputs
    )
    routine = _ROUTINE_MESSAGES + (_ROUTINE_MESSAGES_IF_CHECKED if check_outputs else ())
    return (
        fx_passes.INSTRUMENTOR.instrument(checks)
        + export_hooks.INSTRUMENTOR.instrument(checks)
        + stages.INSTRUMENTOR.instrument(checks)
        + switches.INSTRUMENTOR.instrument(checks)
        + instrumentor.INSTRUMENTOR.instrument(checks)
        + record_onnx(**checks._asdict())
        + instrument_logging(["torch.onnx"], min_level=logging.INFO, routine_prefixes=routine)
    )
