"""Runs one model through one kind of check, with or without a fault, and asks both detectors."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import onnx_ir as ir
import onnxruntime
import torch
from torch._dynamo.utils import same
from torch._inductor.compile_fx import compile_fx

from benchmarks.fault_injection.faults import Fault
from benchmarks.fault_injection.models import Architecture
from diagnostics import DiagnosticContext
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.torch import record_torch

type Tensors = Sequence[torch.Tensor]


class Trial(NamedTuple):
    architecture: Architecture
    dtype: torch.dtype
    fault: Fault | None = None
    seed: int = 0


class Outcome(NamedTuple):
    is_detected: bool
    """Whether the log has an error."""
    is_detected_by_same: bool
    is_fully_checked: bool


class _Active:
    """The fault that the operator below applies. One compile thus serves every fault."""

    forward: Fault | None = None
    backward: Fault | None = None


@torch.library.custom_op("fault_injection::inject", mutates_args=())
def _inject(values: torch.Tensor, is_backward: bool) -> torch.Tensor:
    fault = _Active.backward if is_backward else _Active.forward
    return torch.empty_like(values).copy_(values if fault is None else fault.apply(values))


_inject.register_fake(lambda values, is_backward: torch.empty_like(values))
_inject.register_autograd(lambda context, gradient: (_inject(gradient, True), None))


_COMPILED_GRAPHS: dict[object, Callable[..., Any]] = {}


def _compile_with_fault(key: object, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend: Inductor, with the active fault applied to the probe. It compiles `key` once."""
    if key not in _COMPILED_GRAPHS:
        [probe] = module.graph.find_nodes(op="call_function", target=torch.tanh)
        with module.graph.inserting_after(probe):
            injected = module.graph.call_function(torch.ops.fault_injection.inject, (probe, False))
        probe.replace_all_uses_with(injected, lambda user: user is not injected)
        module.recompile()
        _COMPILED_GRAPHS[key] = compile_fx(module, inputs)
    return _COMPILED_GRAPHS[key]


def try_compile(trial: Trial, is_backward: bool = False) -> Outcome:
    """With `is_backward`, the fault changes only the gradients, and `same` gets those."""
    model, inputs = trial.architecture.build(trial.dtype, trial.seed)

    def run(function: Callable[..., Any], module: torch.nn.Module, x: torch.Tensor) -> Tensors:
        with torch.set_grad_enabled(is_backward):
            output = function(x)
        if not is_backward:
            return [output]
        module.zero_grad()
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        output.backward(weights.to(trial.dtype).to(output.dtype))
        return [parameter.grad for parameter in module.parameters()]

    torch.compiler.reset()
    backend = functools.partial(_compile_with_fault, (trial.architecture, trial.dtype, is_backward))
    compiled = torch.compile(model, backend=backend if trial.fault else "inductor")
    direction = "backward" if is_backward else "forward"
    with mock.patch.object(_Active, direction, trial.fault), _check() as context:
        actual = run(compiled, model, inputs)
    precise = copy.deepcopy(model).double()
    reference = run(precise, precise, inputs.double())
    return _get_outcome(context, run(model, model, inputs), actual, reference)


def try_pass(trial: Trial) -> Outcome:
    """A correct pass is onnxscript's optimizer, which then has an unoptimized export to work on."""
    import onnxscript.optimizer

    class InjectFault(ir.passes.InPlacePass):
        def call(self, model: ir.Model) -> ir.passes.PassResult:
            _inject_fault(trial, model)
            return ir.passes.PassResult(model, True)

    module, inputs = trial.architecture.build(trial.dtype, trial.seed)
    model = _load_export(trial, is_optimized=False)
    expected = _run_unoptimized(model, inputs)
    with _check(inputs={"hidden": inputs.numpy()}) as context:
        InjectFault()(model) if trial.fault else onnxscript.optimizer.optimize(model)
    actual = _run_unoptimized(model, inputs)
    return _get_outcome(context, expected, actual, _run_eagerly(module, inputs, torch.float64))


def try_export(trial: Trial) -> Outcome:
    """The fault is in the translation."""
    from torch.onnx._internal.exporter import _core

    translate = _core._exported_program_to_onnx_program

    @functools.wraps(translate)
    def translate_with_fault(*args: Any, **kwargs: Any) -> Any:
        program = translate(*args, **kwargs)
        _inject_fault(trial, program.model)
        return program

    module, inputs = trial.architecture.build(trial.dtype, trial.seed)
    with mock.patch.object(_core, translate.__name__, translate_with_fault), _check() as context:
        model = torch.onnx.export(module, (inputs,), verbose=False).model
    expected = _run_eagerly(module, inputs, trial.dtype)
    reference = _run_eagerly(module, inputs, torch.float64)
    return _get_outcome(context, expected, _run_unoptimized(model, inputs), reference)


def try_session(trial: Trial) -> Outcome:
    """A faulty optimizer is simulated: every optimized session runs the model with the fault."""
    module, inputs = trial.architecture.build(trial.dtype, trial.seed)
    model, faulty_model = _load_export(trial), _load_export(trial)
    _inject_fault(trial, faulty_model)
    faulty_session, faulty_snapshot = (
        _create_session(faulty_model),
        Snapshot.from_model(faulty_model),
    )
    run = OnnxProgram.run

    def run_with_fault(program: OnnxProgram, *arguments: Any) -> Any:
        if trial.fault and program.config.level:
            program = OnnxProgram(faulty_snapshot, program.config)
        return run(program, *arguments)

    with mock.patch.object(OnnxProgram, "run", run_with_fault), _check() as context:
        session = _create_session(model)
        if trial.fault:
            session._sess = faulty_session._sess
        actual = [torch.from_numpy(session.run(None, {"hidden": inputs.numpy()})[0])]
    reference = _run_eagerly(module, inputs, torch.float64)
    return _get_outcome(context, _run_unoptimized(model, inputs), actual, reference)


CHECKS: dict[str, Callable[[Trial], Outcome]] = {
    "torch.compile, forward": try_compile,
    "torch.compile, backward": functools.partial(try_compile, is_backward=True),
    "ONNX pass": try_pass,
    "ONNX export": try_export,
    "onnxruntime session": try_session,
}


@contextlib.contextmanager
def _check(**settings: Any) -> Iterator[DiagnosticContext]:
    with (
        DiagnosticContext("benchmark", "1") as context,
        record_torch(check_outputs=True, **settings),
    ):
        yield context


def _inject_fault(trial: Trial, model: ir.Model) -> None:
    if trial.fault is not None:
        trial.fault.inject(model, trial.architecture.input_shape, trial.dtype)


def _load_export(trial: Trial, is_optimized: bool = True) -> ir.Model:
    return ir.from_proto(copy.deepcopy(_export(trial._replace(fault=None), is_optimized)))


@functools.cache
def _export(trial: Trial, is_optimized: bool) -> Any:
    module, inputs = trial.architecture.build(trial.dtype, trial.seed)
    return torch.onnx.export(module, (inputs,), optimize=is_optimized, verbose=False).model_proto


def _create_session(model: ir.Model) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def _run_unoptimized(model: ir.Model, inputs: torch.Tensor) -> Tensors:
    """Run `model` as the check does: float16 is rounded after each node, as ONNX defines it."""
    outputs = OnnxProgram(Snapshot.from_model(model)).run({"hidden": inputs.numpy()})
    return [torch.tensor(output) for output in outputs.values()]


def _run_eagerly(module: torch.nn.Module, inputs: torch.Tensor, dtype: torch.dtype) -> Tensors:
    with torch.no_grad():
        return [copy.deepcopy(module).to(dtype)(inputs.to(dtype))]


def _get_outcome(
    context: DiagnosticContext, expected: Tensors, actual: Tensors, reference: Tensors
) -> Outcome:
    rule_names = {diagnostic.rule.name for diagnostic in context.diagnostics}
    return Outcome(
        context.error_count > 0 and "nothing-checked" not in rule_names,
        not same(expected, actual, reference, log_error=lambda *arguments: None),
        "not-checked" not in rule_names,
    )
