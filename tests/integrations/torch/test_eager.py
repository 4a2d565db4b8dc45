"""Eager torch as a source program: its float64 reference, its free choices and its copies."""

import pytest

from diagnostics.checking import (
    CheckSkippedError,
    InputOrigin,
    InsufficientMemoryError,
    Oracle,
    Program,
    Sample,
)
from diagnostics.checking.isolation import memory
from tests.support import needs

torch = needs.require_module("torch")
needs.require_module("numpy")
F = torch.nn.functional

from diagnostics.integrations.torch.eager.program import EagerProgram  # noqa: E402
from diagnostics.integrations.torch.eager.tensors import clone_tensors  # noqa: E402
from diagnostics.integrations.torch.eager.user_code import calls_user_code  # noqa: E402

pytestmark = pytest.mark.smoke


class Source(EagerProgram):
    def __init__(self, function):
        self.function = function

    def evaluate(self, inputs, convert, mode):
        arguments = clone_tensors(inputs, convert or torch.clone)
        with mode:
            return self.function(*arguments)


class Transformed(Program):
    def __init__(self, function):
        self.function = function

    def run(self, inputs):
        return self.function(*clone_tensors(inputs))


def is_passing(source, transformed, *inputs):
    oracle = Oracle(Source(source), [Sample(inputs, InputOrigin.CALL)])
    return oracle.is_passing(Transformed(transformed))


def create_random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def fuse(function):
    """Round once and not after each operator, as Inductor does."""
    return lambda *inputs: function(*(tensor.float() for tensor in inputs))


def test_copies_keep_strides_aliasing_and_gradient_state():
    table = create_random(4, 3).requires_grad_()
    column, row = table.detach()[:, 1], table.detach()[2]
    copies = clone_tensors([column, row, table * 2, 7], lambda flat: flat.double())
    copies[0][2] = 9
    assert (copies[0].stride(), copies[0].dtype) == ((3,), torch.float64)
    assert (copies[1][1], copies[2].is_leaf, copies[3]) == (9, False, 7)
    assert row[1] != 9


def test_reference_is_float64_through_casts_factories_and_autocast():
    def compute(x):
        with torch.autocast("cpu", torch.bfloat16):
            total = torch.zeros(8, 8).add_(x.half()) @ x
        return total.float()

    x = create_random(8, 8)
    precise = Source(compute).run_precise([x])
    assert precise.has_narrow_floats
    assert torch.equal(precise.outputs, x.double() @ x.double())
    assert not Source(torch.sin).run_precise([x]).has_narrow_floats


@pytest.mark.parametrize(
    "select",
    [
        torch.floor,
        lambda h: h.round().sum(1),
        lambda h: (h > 0.5).long(),
        lambda h: h.to(torch.int32),
        lambda h: h.argmax(1),
        lambda h: h.min(0)[1],
        lambda h: h.topk(5)[1],
        lambda h: h.sort()[1],
        lambda h: F.max_pool2d(h[None], 2, return_indices=True)[1],
    ],
)
def test_flip_within_rounding_passes_and_a_real_change_does_not(select):
    def compute(x, y):
        return select((x * y + x).sin() * 4)

    inputs = [create_random(64, 64, seed=seed, dtype=torch.bfloat16) for seed in range(2)]
    dtype = compute(*inputs).dtype
    assert not torch.equal(compute(*inputs), fuse(compute)(*inputs).to(dtype))
    assert is_passing(compute, lambda x, y: fuse(compute)(x, y).to(dtype), *inputs)
    assert not is_passing(compute, lambda x, y: compute(x, y + 0.25), *inputs)


def test_exact_operand_never_moves():
    halves = torch.arange(20.0)
    assert not is_passing(lambda x: (x / 2).round(), lambda x: (x / 2 + 0.5).floor(), halves)
    assert not is_passing(lambda x: x > 3, lambda x: x >= 3, halves)


def test_indices_of_ties_may_differ_only_among_equal_values():
    def is_valid(*indices):
        scores = torch.tensor([5.0, 1, 5, 5, 5, 0])
        return is_passing(lambda x: x.topk(2)[1], lambda x: torch.tensor(indices), scores)

    assert is_valid(4, 0)
    assert is_valid(3, 2)
    assert not is_valid(0, 1)
    assert not is_valid(2, 2)


def test_stable_sort_and_argmax_have_no_free_choice():
    ties = torch.zeros(4)
    assert not is_passing(lambda x: x.argsort(stable=True), lambda x: x.argsort().flip(0), ties)
    assert not is_passing(lambda x: x.argmax(), lambda x: x.argmax() + 1, ties)


def test_unwritten_memory_excuses_only_its_own_elements():
    def fill(x, scale=1, background=0.0):
        buffer = torch.empty(8)
        if not torch.utils._python_dispatch.is_in_torch_dispatch_mode():
            buffer.fill_(background)
        buffer[:4] = x * scale
        return buffer

    x = create_random(4)
    assert is_passing(fill, lambda x: fill(x, background=7.0), x)
    assert not is_passing(fill, lambda x: fill(x, 1.01, 7.0), x)


def test_gradient_through_a_relu_at_its_boundary_may_flip():
    def get_gradient(x, y, offset=0.0, scale=1.0):
        hidden = x * y - 1 + offset
        return torch.autograd.grad(hidden.relu().sum() * scale, x)[0]

    x = (create_random(100).abs() + 1).requires_grad_()
    y = torch.cat([1 / x.detach()[:10], create_random(90)])
    assert is_passing(get_gradient, lambda x, y: get_gradient(x, y, offset=1e-7), x, y)
    assert not is_passing(get_gradient, lambda x, y: get_gradient(x, y, 1e-7, 1.01), x, y)


@pytest.mark.parametrize("seed", range(20))
def test_scalar_that_cancels_gets_no_false_positive(seed):
    def compute(x, y):
        return (x * y).sum() - (x * y + 0.01).sum()

    inputs = [create_random(256, seed=2 * seed + n, dtype=torch.float16) for n in range(2)]
    assert (
        is_passing(compute, lambda x, y: compute(x.flip(0) * 3, y.flip(0) / 3), *inputs)
        is not False
    )


def apply_deep_function(x):
    for _ in range(12):
        x = x * 1.3 + torch.sin(x * 3.1) * 0.1 - x.roll(1, 0) * 0.3
    return x


def clear_sign_bit(x):
    return (x.view(torch.int16) & 0x7FFF).view(torch.bfloat16)


@pytest.mark.parametrize("output_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("scale", "expected"), [(1, None), (1.5, False)])
def test_rounding_is_inconclusive_if_the_reference_fails(output_dtype, scale, expected):
    def source(x):
        return apply_deep_function(clear_sign_bit(x)).to(output_dtype)

    def transformed(x):
        return (scale * apply_deep_function(clear_sign_bit(x).float())).to(output_dtype)

    x = create_random(64, 64, dtype=torch.bfloat16) / 64
    assert is_passing(source, transformed, x) is expected


def test_small_float32_fault_is_detected_if_the_reference_fails():
    def source(x):
        return (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32)

    assert is_passing(source, lambda x: source(x) * 1.002, create_random(64)) is False


@torch.library.custom_op("diagnostics_tests::double_bfloat16", mutates_args=())
def double_bfloat16(x: torch.Tensor) -> torch.Tensor:
    if x.dtype is not torch.bfloat16:
        raise TypeError(f"expected bfloat16, got {x.dtype}")
    return x * 2


@pytest.mark.parametrize(("scale", "expected"), [(1, True), (1.02, False)])
def test_operator_without_float64_kernel_runs_in_the_programs_dtype(scale, expected):
    def transformed(x):
        return (scale * torch.tanh(double_bfloat16(x).float() * 0.7)).bfloat16()

    x = create_random(64, 64, dtype=torch.bfloat16)
    assert is_passing(lambda x: torch.tanh(double_bfloat16(x) * 0.7), transformed, x) is expected


def test_memory_requirement_counts_the_float64_copies(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 2**26)
    weights = torch.zeros(2**22, dtype=torch.bfloat16)
    assert clone_tensors([weights])[0].shape == weights.shape
    with pytest.raises(CheckSkippedError, match="34 MB"):
        Source(torch.sum).run_precise([weights])


@pytest.mark.parametrize(("scale", "expected"), [(1, True), (1.02, False)])
def test_weights_that_do_not_fit_in_float64_are_widened_per_operator(monkeypatch, scale, expected):
    def apply_layers(x, *weights):
        for weight in weights:
            x = torch.tanh(x @ weight.T)
        return x

    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 2**24)
    weights = [create_random(256, 256, seed=seed, dtype=torch.bfloat16) / 16 for seed in range(12)]
    x = create_random(16, 256, dtype=torch.bfloat16)
    with pytest.raises(InsufficientMemoryError):
        clone_tensors(weights, torch.Tensor.double)
    transformed = fuse(lambda *inputs: (scale * apply_layers(*inputs)).bfloat16())
    assert is_passing(apply_layers, transformed, x, *weights) is expected


def test_float64_activation_that_does_not_fit_stops_the_reference(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 2**24)
    with pytest.raises(CheckSkippedError, match="8 MB"):
        Source(lambda x: x.outer(x).sum()).run_precise([create_random(1024)])


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (torch.sin, False),
        (torch.ops.aten.sin.default, False),
        (print, True),
        (torch.save, True),
        (double_bfloat16._opoverload, True),
        (create_random, True),
    ],
)
def test_graph_with_a_side_effect_or_a_custom_function_counts_as_user_code(target, expected):
    graph = torch.fx.Graph()
    graph.output(graph.call_function(target, (graph.placeholder("x"),)))
    assert calls_user_code(torch.fx.GraphModule({}, graph)) is expected
