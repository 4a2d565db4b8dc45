"""The private names of torch that the checks of `torch.compile` rely on still exist."""

import ast
import functools
import graphlib
import importlib
import inspect
from pathlib import Path

import pytest

from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.compiling import instrumentor, stages, switches
from tests.support import needs

torch = needs.require_module("torch")
compat = needs.require_module("diagnostics.integrations.torch._compat")

pytestmark = pytest.mark.smoke

TARGETS = {
    target for module in (instrumentor, stages, switches) for target in module.INSTRUMENTOR.wrappers
}
# The arguments that are bound by name.
PARAMETERS = {
    _targets.COMPILE_FRAME: {"code", "globals", "locals", "export"},
    _targets.GET_RECOMPILE_REASONS: {"frame", "skip_logging"},
    _targets.LOG_GRAPH_BREAK: {"exc"},
    _targets.START_COMPILE_EVENT: {"event_name"},
    _targets.END_COMPILE_EVENT: {"event_name"},
    _targets.CALL_BACKEND: {"self", "gm", "example_inputs"},
    _targets.COMPILE_AHEAD_OF_TIME: {"model", "backend"},
}


@pytest.mark.parametrize("target", sorted(TARGETS))
def test_target_is_a_function_with_the_expected_parameters(target):
    module, _, path = target.partition(":")
    function = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    assert inspect.isroutine(function)
    assert PARAMETERS.get(target, set()) <= set(function.__code__.co_varnames)


def test_compiled_function_and_its_graph_are_found():
    module = torch.nn.ReLU()
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager")
    compiled(torch.ones(1))
    assert compiled.forward in compat.find_compile_wrappers()
    function = compat.get_closure_cell(compiled.forward).cell_contents
    assert compat.get_wrapped_target(function) is module
    assert any(callable(scope[name]) for scope, name, _ in compat.find_compiled_graphs())


def test_settings_are_restored_and_scripted():
    config = needs.require_module("torch._inductor.config")
    with config.patch(pattern_matcher=False):
        configs = compat.get_compiler_configs()
    with compat.apply_compiler_configs(configs):
        assert "config.pattern_matcher = False" in compat.format_compiler_configs()
    assert config.pattern_matcher


def test_modules_have_no_import_cycle_even_under_type_checking():
    package = Path(stages.__file__).parent
    imports = {path.stem: set() for path in package.glob("*.py")}
    for name, imported in imports.items():
        for node in ast.walk(ast.parse((package / f"{name}.py").read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(stages.__package__):
                submodule = node.module.removeprefix(stages.__package__).lstrip(".")
                imported.update([submodule] if submodule else [alias.name for alias in node.names])
    graphlib.TopologicalSorter(imports).prepare()
