"""`ForkedProgram` runs the user's code without any effect on the host."""

import pytest

from diagnostics.checking import CheckSkippedError

pytest.importorskip("torch")

import torch

from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.program import EagerProgram
from diagnostics.integrations.torch.eager.tensors import clone_tensors

pytestmark = pytest.mark.smoke


class FunctionProgram(EagerProgram):
    def __init__(self, function):
        self.function = function

    def evaluate(self, inputs, convert, mode):
        inputs = clone_tensors(inputs, convert or torch.clone)
        with mode:
            return self.function(*inputs)


def fork(function, tensors=()):
    return ForkedProgram(FunctionProgram(function), "the function", tensors)


def test_every_method_returns_snapshots_and_leaves_the_host_unchanged():
    calls = []

    def function(x):
        calls.append(x)
        return x.sin() * 2

    program, inputs = fork(function), [torch.tensor([0.1, 0.2])]
    assert program.run(inputs).dtype == "float32"
    assert program.run_precise(inputs).outputs.dtype == "float64"
    assert [outputs.dtype for outputs in program.run_perturbed(inputs, 1)] == ["float32", "float64"]
    assert len(program.run_alternatives(inputs, program.run(inputs))) == 2
    sine, product = program.trace_values(inputs)
    assert (sine.name, product.name) == ("sin", "mul")
    assert function.__code__.co_firstlineno + 2 in [frame.line for frame in sine.frames]
    assert calls == []


def test_state_that_accumulates_in_one_child_is_not_measured_as_rounding():
    calls = []

    def scale_by_call_count(x):
        calls.append(x)
        return x * (1 + len(calls) / 100)

    program, inputs = fork(scale_by_call_count), [torch.tensor([0.1, 0.2])]
    assert program.run_alternatives(inputs, program.run(inputs)) == []
    with pytest.raises(CheckSkippedError, match="second call"):
        program.run_perturbed(inputs, 1)


def test_torch_save_is_rejected(tmp_path):
    with pytest.raises(CheckSkippedError, match="changes files"):
        fork(lambda: torch.save(torch.ones(1), tmp_path / "saved.pt")).run([])
    assert not list(tmp_path.iterdir())


def test_directory_that_exists_may_be_ensured(tmp_path):
    assert fork(lambda: tmp_path.mkdir(exist_ok=True)).run([]) is None
    with pytest.raises(CheckSkippedError, match="changes files"):
        fork(lambda: (tmp_path / "new").mkdir(exist_ok=True)).run([])


def test_accelerator_is_never_initialized():
    with pytest.raises(CheckSkippedError, match="uses an accelerator"):
        fork(torch.cuda.init).run([])


def test_tensor_on_another_device_skips_the_run():
    with pytest.raises(CheckSkippedError, match="'meta'"):
        fork(lambda: 1, [torch.ones(1, device="meta")]).run([])


def test_compiled_function_runs_eagerly():
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: (x - 1,))
    assert fork(compiled).run([torch.zeros(1)]).values.tolist() == [1]
