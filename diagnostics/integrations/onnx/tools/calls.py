"""Records each call of onnxoptimizer, onnxslim and onnxsim as a pass."""

import sys

from diagnostics import should_run
from diagnostics.checking import CheckSettings
from diagnostics.instrumentation import Instrumentor, PatchedCall
from diagnostics.integrations.onnx.tools import PassList
from diagnostics.integrations.onnx.tools.hooks import ToolCall, register_tool

INSTRUMENTORS = {
    name: Instrumentor[CheckSettings](name) for name in ("onnxoptimizer", "onnxslim", "onnxsim")
}


@register_tool(INSTRUMENTORS["onnxoptimizer"], "onnxoptimizer:optimize")
def _describe_optimize(patched: PatchedCall) -> ToolCall | None:
    """Describe `onnxoptimizer.optimize`, without the passes that `should_run` rejects."""
    if not hasattr(model := patched.get_argument("model"), "graph"):
        return None
    call = ToolCall("onnxoptimizer.optimize", model, lambda result: result)
    if (passes := patched.get_argument("passes")) is None:
        passes = sys.modules["onnxoptimizer"].get_fuse_and_elimination_passes()
    if not isinstance(passes, list | tuple):
        return call
    fixed_point = patched.get_argument("fixed_point")
    pass_list = PassList(tuple(filter(should_run, passes)), bool(fixed_point))
    if len(pass_list.passes) < len(passes):
        patched.kwargs.clear()
        call = call._replace(args=(model, list(pass_list.passes), fixed_point))
    return call._replace(pass_list=pass_list)


@register_tool(INSTRUMENTORS["onnxslim"], "onnxslim:slim", "onnxslim.cli._main:slim")
def _describe_slim(patched: PatchedCall) -> ToolCall | None:
    model, kwargs = patched.get_argument("model"), patched.kwargs
    if kwargs.get("inspect") or isinstance(model, list):  # It only prints.
        return None
    # Its signature is `(model, *args, **kwargs)`.
    path = next(iter(patched.args[1:]), kwargs.get("output_model"))
    names = [name for name in ("inputs", "outputs", "dtype") if kwargs.get(name)]
    return ToolCall("onnxslim.slim", model, lambda result: path or result, None, names)


@register_tool(INSTRUMENTORS["onnxsim"], "onnxsim:simplify", "onnxsim.onnx_simplifier:simplify")
def _describe_simplify(patched: PatchedCall) -> ToolCall | None:
    model, path = patched.get_argument("model"), patched.kwargs.get("output_path")
    names = ["unused_output"] if patched.kwargs.get("unused_output") else []
    return ToolCall("onnxsim.simplify", model, lambda result: path or result[0], None, names)
