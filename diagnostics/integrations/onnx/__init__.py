"""Records every ONNX IR pass, including those inside `onnxscript` and `torch.onnx.export`."""

import logging

from diagnostics.checking import CheckCalls, InputSets, Verify, create_settings
from diagnostics.instrumentation import Instrumentation
from diagnostics.integrations.logging import instrument_logging
from diagnostics.integrations.onnx.passes import INSTRUMENTOR
from diagnostics.integrations.onnx.sessions import calls as session_calls
from diagnostics.integrations.onnx.tools import calls as tool_calls
from diagnostics.integrations.onnx.tools import runtime_tools  # noqa: F401 (registers its patches)

__all__ = ["CheckCalls", "InputSets", "Verify", "record_onnx"]

# This warning only announces the requested fallback. If that fails, another record has the cause.
_ROUTINE_MESSAGES = (
    "The model version conversion is not supported by the onnxscript version converter and "
    "fallback is enabled",
)


def record_onnx(
    *,
    verify: Verify = False,
    check_outputs: bool = False,
    inputs: InputSets = None,
    check_calls: CheckCalls | None = None,
    min_cosine: float | None = None,
    generate_inputs: bool | None = None,
) -> Instrumentation:
    """Record each ONNX IR pass in the current context, with what the libraries log and warn.

    At DEBUG, a pass that changes the model gets a diff. `locate` and `format_argument` learn
    nodes, values and tensors.

    With `verify`, `onnx.checker` runs around each pass, and the pass or rule that breaks the model
    gets an error. It may also be a function of the model, which raises if that is broken.

    With `check_outputs`, the model runs on onnxruntime, and the pass or rule that changes its
    outputs gets an error. `inputs` maps names to arrays, or is a list of such sets; the default is
    generated values.

    Calls of onnxoptimizer, onnxslim, onnxsim and of onnxruntime's quantizers and other tools are
    passes too. `check_outputs` also compares runs of each onnxruntime session
    with the model's source, on the inputs of those runs.

    `check_calls` selects the runs: `"first"`, `"sampled"` or `"all"`. `min_cosine` is the lowest
    cosine similarity of an output row after a lossy stage, such as quantization. With
    `generate_inputs=False`, only real, example and supplied inputs are used. Each of the three
    defaults to the value of an enclosing block or of `diagnostics run`, and otherwise to
    `"sampled"`, 0.9 and True.
    """
    checks = create_settings(
        "record_onnx", verify, check_outputs, inputs, check_calls, min_cosine, generate_inputs
    )
    loggers = instrument_logging(
        ["onnx_ir", "onnxscript"], min_level=logging.INFO, routine_prefixes=_ROUTINE_MESSAGES
    )
    instrumentors = INSTRUMENTOR, session_calls.INSTRUMENTOR, *tool_calls.INSTRUMENTORS.values()
    return Instrumentation([(instrumentor, checks) for instrumentor in instrumentors]) + loggers
