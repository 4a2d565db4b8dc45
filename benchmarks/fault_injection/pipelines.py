"""Runs an example of `examples/real_models` under the checks, with a fault in one stage.

Each fault wraps a library function before the checks wrap it, so that it is part of that stage.
"""

import contextlib
import functools
import os
import pkgutil
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

type Patch = contextlib.AbstractContextManager[object]

_EXAMPLES = Path(__file__).parents[2] / "examples" / "real_models"


def _edit_result(target: str, edit: Callable[..., None]) -> Patch:
    """Return a patch that calls `edit(result, *args)` after each call of the function `target`."""
    original = pkgutil.resolve_name(target)

    @functools.wraps(original)
    def call_and_edit(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        edit(result, *args)
        return result

    return mock.patch(target, call_and_edit)


def _break_translation() -> Patch:
    def use_wrong_axis(program: Any, *args: Any) -> None:
        import onnx_ir as ir

        softmax = [node for node in program.model.graph if node.op_type == "Softmax"][-1]
        softmax.attributes["axis"] = ir.AttrInt64("axis", -2)

    target = "torch.onnx._internal.exporter._core._exported_program_to_onnx_program"
    return _edit_result(target, use_wrong_axis)


def _break_fusion() -> Patch:
    def use_wrong_epsilon(fused: Any, *args: Any) -> None:
        nodes = fused.model.graph.node
        normalization = next(node for node in nodes if "LayerNormalization" in node.op_type)
        next(field for field in normalization.attribute if field.name == "epsilon").f = 1e-3

    return _edit_result("onnxruntime.transformers.optimizer.optimize_model", use_wrong_epsilon)


def _break_quantization() -> Patch:
    def negate_scales(result: None, source_path: str, target_path: str) -> None:
        import onnx

        model = onnx.load(target_path)
        for tensor in model.graph.initializer:
            if tensor.name.endswith("_scale") and list(tensor.dims) == [384]:
                scales = -onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(scales, tensor.name))
        onnx.save(model, target_path)

    return _edit_result("onnxruntime.quantization.quantize_dynamic", negate_scales)


def _break_capture() -> Patch:
    def replace_relu(program: Any, *args: Any) -> None:
        import torch

        nodes = [node for node in program.graph.nodes if "relu" in str(node.target)]
        nodes[-1].target = torch.ops.aten.abs.default
        program.graph_module.recompile()

    return _edit_result("torch.export.export", replace_relu)


def _break_inductor(old_name: str, new_name: str) -> Patch:
    """Return a post-grad pass that replaces the last call of one operator in each graph."""
    import torch._inductor.config

    old, new = (getattr(torch.ops.aten, name).default for name in (old_name, new_name))

    def replace_operator(graph: Any) -> None:
        for node in graph.find_nodes(op="call_function", target=old)[-1:]:
            node.target = new

    return torch._inductor.config.patch(post_grad_custom_post_pass=replace_operator)


# By example, and by a part of the name that the faulty stage has in the coverage table.
FAULTS: dict[str, dict[str, Callable[[], Patch]]] = {
    "minilm_int8": {
        "torch.onnx.export": _break_translation,
        "optimize_model": _break_fusion,
        "quantize_dynamic": _break_quantization,
    },
    "distilgpt2_cache": {"torch.onnx.export": _break_translation},
    "resnet18_aoti": {
        "torch.export": _break_capture,
        "aoti": functools.partial(_break_inductor, "relu", "abs"),
    },
    "training_dropout": {"compile": functools.partial(_break_inductor, "erf", "tanh")},
}


def run(example: str, stage_name: str) -> None:
    """Run `example`, with the fault of `stage_name` if there is one, and write `log.sarif`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from diagnostics import DiagnosticContext
    from diagnostics.integrations.torch import record_torch

    with (
        FAULTS[example].get(stage_name, contextlib.nullcontext)(),
        DiagnosticContext("benchmark", "1", output="log.sarif"),
        record_torch(check_outputs=True),
    ):
        runpy.run_path(str(_EXAMPLES / f"{example}.py"), run_name="__main__")
