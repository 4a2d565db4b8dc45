"""The private names of torch that the export adapter relies on."""

import functools
import importlib
import inspect

import pytest

from diagnostics.integrations.torch import _targets
from tests.support import needs

torch = needs.require_module("torch")
needs.require_module("onnxscript")
_compat = needs.require_module("diagnostics.integrations.torch._compat")

pytestmark = pytest.mark.smoke

# The parameters that are read from each patched function.
PARAMETERS = {
    _targets.FX_PASS: ["graph_module"],
    **dict.fromkeys((*_targets.FX_PASS_MANAGERS, *_targets.ONNX_UNCHECKED_STAGES), ()),
    **dict.fromkeys((*_targets.ONNX_EXPORTS, _targets.ONNX_VERIFICATION), ()),
    **dict.fromkeys(_targets.ONNX_CAPTURES, ("model", "args", "kwargs", "dynamic_shapes")),
    _targets.ONNX_DECOMPOSITION: ["exported_program"],
    _targets.ONNX_TRANSLATION: ["exported_program", "registry"],
    _targets.TORCHSCRIPT_TRACING: ["model", "args"],
    _targets.TORCHSCRIPT_NAMING: ["graph"],
    _targets.TORCHSCRIPT_SAVING: ["model_bytes", "f"],
    _targets.SYMBOL_REPLACEMENT: ["a", "tgt"],
    _targets.SYMBOL_RANGE_UPDATE: ["symbol", "vr"],
    _targets.EXPORT: ["mod", "args", "kwargs", "dynamic_shapes"],
    _targets.RUN_DECOMPOSITIONS: ["self"],
    _targets.SAVE_PROGRAM: ["ep", "f"],
    _targets.LOAD_PROGRAM: ["f"],
    _targets.PACKAGE_COMPILATION: ["exported_program"],
    _targets.PACKAGE_LOADING: ["path"],
    **dict.fromkeys((_targets.UNLIFT, _targets.PACKAGE_CALL, _targets.PACKAGE_CONSTANTS), ()),
}


@pytest.mark.parametrize("target", PARAMETERS)
def test_patched_function_has_the_parameters_that_are_read(target):
    module_name, _, path = target.partition(":")
    function = functools.reduce(getattr, path.split("."), importlib.import_module(module_name))
    assert set(PARAMETERS[target]) <= inspect.signature(function).parameters.keys()


def test_translation_loop_has_its_node_in_a_local_variable():
    core = importlib.import_module(_targets.ONNX_TRANSLATION.partition(":")[0])
    assert "node" in getattr(core, _compat.TRANSLATION_FUNCTION_NAME).__code__.co_varnames


def test_arguments_are_flattened_and_checked_as_the_export_does():
    class Sum(torch.nn.Module):
        def forward(self, x, *, a, b):
            return x + a + b

    x, a, b = torch.ones(3), torch.ones(3), torch.ones(3)
    shapes = {"x": {0: torch.export.Dim.AUTO}, "a": None, "b": None}
    exported = torch.export.export(Sum(), (x,), {"a": a, "b": b})
    leaves, spec = _compat.flatten_example_inputs(exported)
    reordered = _compat.flatten_arguments([x], {"b": b, "a": a}, spec)
    assert list(map(id, leaves)) == list(map(id, reordered)) == [id(x), id(a), id(b)]
    assert _compat.flatten_arguments([x, a], {"b": b}, spec) is None
    assert _compat.check_inputs(exported, leaves) is None
    assert _compat.check_inputs(exported, [torch.ones(4), a, b]) is not None
    path, value, axes = _compat.match_dynamic_shapes(Sum(), (x,), {"a": a, "b": b}, shapes)[0]
    assert (path, value is x, axes) == ("['x']", True, shapes["x"])
