"""Compares an FX graph after a pass with a copy that was taken before it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, override

import torch
from torch import fx

from diagnostics.checking import (
    CheckHook,
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    Mismatch,
    Program,
    ProgramError,
    Sample,
    ScriptPart,
    Stage,
    TracedValue,
    get_tally,
    preserve_random_state,
    run_and_report,
)
from diagnostics.instrumentation import (
    Pass,
    reraise_interruption,
    summarize_exception,
    suspend_recording,
)
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.interpreter import (
    GraphInterpreter,
    NodeObserver,
    NodeTracer,
)
from diagnostics.integrations.torch.eager.modules import (
    clone_dense_tensors,
    get_module_tensors,
    replace_tensors,
)
from diagnostics.integrations.torch.eager.program import EagerProgram, Mode
from diagnostics.integrations.torch.eager.tensors import Converter
from diagnostics.integrations.torch.eager.user_code import calls_user_code

type Arguments = Sequence[Any]

# All passes share one row of the coverage table.
_COVERAGE_STAGE = Stage[Arguments, Any]("FX passes")


class GraphModuleProgram(EagerProgram[Arguments]):
    """A copy of `module`, which takes one argument for each placeholder.

    An exception raises `ProgramError` if the program `is_transformed`, and otherwise skips the
    check.
    """

    subject = "the graph"

    def __init__(self, module: fx.GraphModule, is_transformed: bool) -> None:
        self._is_transformed = is_transformed
        tensors = list(get_module_tensors(module).values())
        memo = dict(zip(map(id, tensors), clone_dense_tensors(tensors), strict=True))
        with suspend_recording(), self._convert_errors():
            self._module = copy.deepcopy(module, memo)

    def isolate(self, samples: Sequence[Sample[Arguments, Any]]) -> Program[Arguments, Any]:
        """Return the program to run, which forks if the graph calls the user's Python code."""
        if not calls_user_code(self._module):
            return self
        tensors = *get_module_tensors(self._module).values(), *samples[0].inputs
        return ForkedProgram(self, self.subject, tensors)

    @override
    def evaluate(
        self,
        inputs: Arguments,
        convert: Converter | None,
        mode: Mode,
        observe: NodeObserver | None = None,
    ) -> Any:
        state = get_module_tensors(self._module)
        copies = clone_dense_tensors([*state.values(), *inputs], convert)
        with (
            replace_tensors(self._module, dict(zip(state, copies, strict=False))),
            preserve_random_state() as random_state,
        ):
            with suspend_recording(), torch.no_grad(), self._convert_errors(), mode:
                interpreter = GraphInterpreter(self._module, observe=observe)
                outputs = interpreter.run_flat(copies[len(state) :])
            if not self._is_transformed and random_state.has_changed():
                raise CheckSkippedError("the graph has random operators")
        return outputs

    @override
    def trace_values(self, inputs: Arguments) -> list[TracedValue]:
        tracer = NodeTracer()
        with contextlib.suppress(ProgramError):
            self.evaluate(inputs, None, contextlib.nullcontext(), tracer)
        return tracer.values

    @override
    def write_script(self, directory: Path, inputs: Arguments, role: str) -> ScriptPart | None:
        self._module.graph.set_codegen(fx.graph.CodeGen())  # The inputs are flat.
        try:
            (directory / f"{role}.txt").write_text(self._module.recompile().src, encoding="utf-8")
            torch.save((self._module, list(inputs)), directory / f"{role}.pt")
        except Exception as error:  # Pickling raises whatever the objects do.
            reraise_interruption(error)
            return None
        return ScriptPart(
            f'module, inputs = torch.load(DIRECTORY / "{role}.pt", weights_only=False)\n'
            "return module(*inputs)",
            ["import torch"],
        )

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Convert an exception of the block to `ProgramError` or `CheckSkippedError`."""
        try:
            yield
        except CheckSkippedError, MemoryError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            reraise_interruption(error)
            if self._is_transformed:
                symptom = f"raises {summarize_exception(error)}"
                raise ProgramError(symptom, signature=type(error).__name__) from None
            raise CheckSkippedError(f"the graph raises {summarize_exception(error)}") from None


class _PassStage(Stage[Arguments, Any]):
    is_step = True

    @property
    @override
    def covered_stages(self) -> Sequence[Stage[Arguments, Any]]:
        return [_COVERAGE_STAGE]


class PassCheck(CheckHook):
    """Checks `get_module()` around a pass. Only the innermost failing pass is reported."""

    def __init__(self, get_module: Callable[[], fx.GraphModule], settings: CheckSettings) -> None:
        self._get_module = get_module
        self._settings = settings
        self._samples: list[Sample[Arguments, Any]] = []
        self._before: Program[Arguments, Any] | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        get_tally(pass_.recorder).mark_requested()
        with _compat.disable_profiler(), _compat.disable_modes():
            self._samples = _create_samples(self._get_module(), self._settings)
            self._before = GraphModuleProgram(self._get_module(), False).isolate(self._samples)

    @override
    def after_pass(self, pass_: Pass) -> None:
        before, samples = self._before, self._samples
        self._release_snapshot()
        if before is not None and (
            pass_.error_message or self._has_changed_outputs(pass_, before, samples)
        ):
            for outer in pass_.iter_outer_passes():
                for hook in outer.hooks:
                    if isinstance(hook, PassCheck):
                        hook._release_snapshot()

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        self._release_snapshot()

    def _has_changed_outputs(
        self,
        pass_: Pass,
        before: Program[Arguments, Any],
        samples: Sequence[Sample[Arguments, Any]],
    ) -> bool:
        """Compare the current graph with `before`, report it, and return True for a mismatch."""
        module = self._get_module()
        if len(module.graph.find_nodes(op="placeholder")) != len(samples[0].inputs):
            raise CheckSkippedError("the pass changed the graph's inputs")
        with _compat.disable_profiler(), _compat.disable_modes():
            try:
                after = GraphModuleProgram(module, True).isolate(samples)
            except ProgramError as error:
                after = _UnbuildableProgram(error)
            result = run_and_report(pass_, _PassStage(pass_.name, before, after), samples)
        return isinstance(result.verdict, Mismatch)

    def _release_snapshot(self) -> None:
        self._before, self._samples = None, []


class _UnbuildableProgram(Program[Arguments, Any]):
    """A graph that cannot be copied, as when it uses a node before its definition."""

    def __init__(self, error: ProgramError) -> None:
        self._error = error

    @override
    def run(self, inputs: Arguments) -> Any:
        raise self._error


def _create_samples(
    module: fx.GraphModule, settings: CheckSettings
) -> list[Sample[Arguments, Any]]:
    """Return the user's sets that name every placeholder, or else one set of seeded values."""
    nodes = module.graph.find_nodes(op="placeholder")
    supplied = [arrays for arrays in settings.inputs if _has_all_inputs(arrays, nodes)]
    if supplied:
        return [
            Sample([torch.as_tensor(arrays[node.target]) for node in nodes], InputOrigin.SUPPLIED)
            for arrays in supplied
        ]
    if not settings.may_generate_inputs():
        raise CheckSkippedError("no inputs were supplied, and generated inputs are turned off")
    generator = torch.Generator().manual_seed(0)
    return [Sample([_generate_input(node, generator) for node in nodes], InputOrigin.GENERATED)]


def _has_all_inputs(arrays: Mapping[str, Any], placeholders: Sequence[fx.Node]) -> bool:
    return all(node.target in arrays for node in placeholders)


def _generate_input(node: fx.Node, generator: torch.Generator) -> Any:
    """Return a random value with the shape and dtype in the metadata of the placeholder `node`."""
    examples = (node.meta.get(key) for key in ("val", "example_value", "tensor_meta"))
    example: Any = next((example for example in examples if example is not None), None)
    if isinstance(example, int | float | torch.SymInt):
        return _compat.get_hint(example)
    if not hasattr(example, "shape"):
        raise CheckSkippedError(f"input '{node.target}' has no value or shape (pass inputs=)")
    shape = [_compat.get_hint(size) for size in example.shape]
    values = torch.randn(shape, generator=generator, device="cpu")
    values.view(-1)[2::7] = 0
    values = values if example.dtype.is_floating_point else values > 0
    return values.to(getattr(example, "device", None), example.dtype)
