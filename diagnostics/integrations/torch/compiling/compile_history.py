"""The calls that made Dynamo compile a function, from which a script can refill torch's caches.

A wrong cache hit needs the compile that stored the entry, so one graph cannot reproduce it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from diagnostics.checking import CheckSkippedError, ScriptPart
from diagnostics.instrumentation import Recorder, RunState
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.function_scripts import (
    LITERAL_TYPES,
    UserSourceBuilder,
)
from diagnostics.integrations.torch.compiling.graph_call import GraphCall, is_copyable_tensor
from diagnostics.integrations.torch.compiling.isolation import hide_operators
from diagnostics.integrations.torch.compiling.reproducers import format_modes
from diagnostics.integrations.torch.compiling.trials import Backend
from diagnostics.integrations.torch.eager.tensors import clone_tensors

_CALLS_FILE_NAME = "calls.pt"
_SCRIPT_BODY = """\
{settings}
graph_calls = []

def backend(module, example_inputs):
    compiled_graph = {compile_function}(module, example_inputs, {options})

    def run_graph(*arguments):
        outputs = compiled_graph(*arguments)
        graph_calls.append((list(outputs), arguments))
        return outputs

    return run_graph

# Each call compiles again. The last one gets a wrong hit on an entry from an earlier one.
with {empty_cache}, {modes}:
    compiled = torch.compile({function_name}, backend=backend)
    for kwargs in torch.load(DIRECTORY / "{calls_file}", weights_only=True):
        graph_calls.clear()
        compiled(**kwargs)
outputs, arguments = graph_calls[0]
names = {names}
return {label_results}(outputs, arguments, names, {written_indexes}, [])"""


class CompileHistory(NamedTuple):
    """The compiles of the function with `code` in this run, up to and including one of them."""

    code: CodeType
    namespace: Mapping[str, Any]
    """The function's global and closure variables."""
    calls: Sequence[Mapping[str, Any]]
    """Copies of the arguments of each compile, by parameter name."""
    skip_reason: str | None
    """Why `calls` is incomplete, as a clause."""

    def write_script(self, directory: Path, call: GraphCall, backend: Backend) -> ScriptPart:
        """Return a script part that repeats `calls` with empty caches.

        It returns the results of the last graph, whose first call is `call`. Raises
        `CheckSkippedError` if that cannot be scripted.
        """
        if self.skip_reason is not None:
            raise CheckSkippedError(self.skip_reason)
        if len(self.calls) == 1:
            raise CheckSkippedError(
                "the cache entry was stored by another process or for another function"
            )
        source = UserSourceBuilder()
        source.add_module_source(observation)
        source.imports.add("import torch._inductor.utils")
        body = _SCRIPT_BODY.format(
            function_name=source.add_code(self.code, self.namespace, is_entry=True),
            settings=backend.format_configs(),
            compile_function=_compat.INDUCTOR_COMPILE_FUNCTION,
            options=dict(backend.options),
            empty_cache=_compat.EMPTY_CACHE_CONTEXT,
            modes=format_modes(call.modes),
            calls_file=_CALLS_FILE_NAME,
            names=call.graph.input_names,
            label_results=observation.label_results.__name__,
            written_indexes=list(call.graph.written_indexes),
        )
        torch.save(list(self.calls), directory / _CALLS_FILE_NAME)
        return source.create_part(body)


class _CompileHistories(RunState):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.latest_by_code: dict[CodeType, CompileHistory] = {}


def record_compile(
    recorder: Recorder,
    code: CodeType,
    global_variables: Mapping[str, Any],
    local_variables: Mapping[str, Any],
) -> CompileHistory:
    """Add the frame that Dynamo has just compiled, and has not yet run, to its `code`'s history."""
    histories = recorder.get_state(_CompileHistories).latest_by_code
    _, _, calls, skip_reason = histories.get(code) or CompileHistory(code, {}, [], None)
    arguments = dict(local_variables)
    closure = {name: arguments.pop(name) for name in code.co_freevars if name in arguments}
    if skip_reason is None:
        try:
            calls = [*calls, _copy_arguments(arguments)]
        except CheckSkippedError as error:
            calls, skip_reason = [], str(error)
    histories[code] = CompileHistory(code, {}, calls, skip_reason)
    return histories[code]._replace(namespace={**global_variables, **closure})


def _copy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Copy `arguments`. Raises `CheckSkippedError` except for tensors, literals and containers."""

    def require_copyable(name: str, value: Any) -> None:
        if type(value) in (list, tuple, dict):
            for child in value.values() if isinstance(value, dict) else value:
                require_copyable(name, child)
        elif not (is_copyable_tensor(value) or type(value) in LITERAL_TYPES):
            type_name = type(value).__name__
            raise CheckSkippedError(f"it would need earlier values of '{name}', a {type_name}")

    for name, value in arguments.items():
        require_copyable(name, value)
    leaves, spec = _compat.flatten(arguments)
    with hide_operators():
        copies: dict[str, Any] = _compat.unflatten(clone_tensors(leaves), spec)
    return copies
