"""What the check of a graph compares, and which differences it tolerates."""

import functools

import pytest

from tests.support import compiling
from tests.support.compiling import (
    call_chain,
    create_backend,
    get_coverage,
    get_failure_ids,
    run_checked,
    torch,
)
from tests.support.recorded import assert_mentions, get_artifact, get_text

pytestmark = pytest.mark.filterwarnings("ignore")

LARGE_SIZE = 2**16  # An input of this size is not copied.


def check_call(function, backend, *inputs):
    return run_checked(lambda: torch.compile(function, backend=backend)(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize(
    ("indices", "is_valid"),
    [([1, 2], True), ([3, 1], True), ([2, 3], True), ([0, 4], False), ([2, 2], False)],
)
def test_tie_allows_only_indices_that_select_the_same_values(dtype, indices, is_valid):
    backend = create_backend(lambda _: [torch.tensor(indices)])
    scores = torch.tensor([1, 3, 3, 3, 0], dtype=dtype)
    run = check_call(lambda x: x.topk(2).indices, backend, scores)
    assert get_failure_ids(run) == ([] if is_valid else ["DIAG134"])


@pytest.mark.parametrize(("order", "is_valid"), [([1, 0, 3, 2], True), ([2, 3, 0, 1], False)])
def test_ties_do_not_allow_an_unsorted_order(order, is_valid):
    backend = create_backend(lambda _: [torch.tensor(order)])
    run = check_call(lambda x: x.argsort(), backend, torch.tensor([0.0, 0, 1, 1]))
    assert get_failure_ids(run) == ([] if is_valid else ["DIAG134"])


@pytest.mark.parametrize(("index", "expected"), [(1, []), (0, ["DIAG134"])])
def test_only_uninitialized_elements_of_an_empty_tensor_may_differ(index, expected):
    def fill_first(x):
        output = torch.empty(2)
        output[0] = x
        return output

    backend = create_backend(lambda y: [y.index_fill(0, torch.tensor(index), torch.nan)])
    assert get_failure_ids(check_call(fill_first, backend, torch.tensor(3.0))) == expected


def test_rounding_of_an_exact_half_is_checked():
    def round_half_up(module, examples):
        return lambda x: [(x * 0.5 + 0.5).floor()]

    run = check_call(lambda x: (x * 0.5).round(), round_half_up, torch.arange(4.0))
    assert get_failure_ids(run) == ["DIAG134"]


@pytest.mark.smoke
def test_output_that_aliases_an_input_is_a_mismatch():
    run = check_call(lambda x: x * 1, lambda module, examples: lambda x: [x], torch.ones(2))
    assert get_failure_ids(run) == ["DIAG134"]


def test_output_that_no_longer_aliases_an_input_is_a_mismatch():
    run = check_call(lambda x: x[1:], create_backend(lambda y: [y.clone()]), torch.ones(3))
    assert get_failure_ids(run) == ["DIAG134"]


@pytest.mark.parametrize("size", [2, LARGE_SIZE])
def test_unexpected_write_to_an_input_is_a_mismatch(size):
    def double_in_place(module, examples):
        return lambda x: [x.mul_(2).clone()]

    samples = torch.ones(size)
    run = check_call(lambda samples: samples * 2, double_in_place, samples)
    assert (get_failure_ids(run), samples[0].item()) == (["DIAG134"], 2)


@pytest.mark.parametrize("size", [2, LARGE_SIZE])
def test_wrong_write_to_an_input_is_a_mismatch(size):
    def accumulate(x, total):
        total.data.add_(x.tanh())
        return x * 2

    total = torch.zeros(size)
    run = check_call(accumulate, compiling.replace_tanh_backend, torch.ones(size), total)
    assert_mentions(get_text(run.only_result), "total")
    assert total[0] == torch.ones(()).sigmoid()


def test_exception_of_compiled_code_is_the_only_error():
    def raise_error(*inputs):
        raise NotImplementedError("no kernel")

    run = run_checked(lambda: call_chain(backend=lambda *_: raise_error), NotImplementedError)
    assert run.only_result["ruleId"] == "DIAG134"


def test_output_without_a_gradient_is_not_checked():
    backend = create_backend(lambda y: [y.detach()])
    run = check_call(lambda x: x.sin(), backend, torch.ones(2, requires_grad=True))
    assert get_failure_ids(run) == ["DIAG007"]


@pytest.mark.smoke
def test_wrong_gradient_of_a_backend_without_aot_autograd_is_a_mismatch():
    backend = create_backend(lambda y: [y + (y - y.detach()) * 0.1])
    run = run_checked(lambda: call_chain(True, backend=backend))
    assert get_failure_ids(run) == ["DIAG134"]
    assert_mentions(get_text(run.only_result), "weight")


def test_input_that_changes_before_the_backward_pass_is_no_mismatch():
    def train():
        weight, offsets = torch.ones(LARGE_SIZE, requires_grad=True), torch.ones(LARGE_SIZE)
        loss = torch.compile(lambda: (weight + offsets).exp(), backend="aot_eager")().sum()
        offsets.zero_()
        loss.backward()

    run = run_checked(train)
    assert (get_failure_ids(run), get_coverage(run)["compiled <lambda> (backward)"]) == ([], (1, 1))


def test_gradient_of_some_inputs_alone_is_no_mismatch():
    def differentiate():
        x, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        output = torch.compile(lambda: x @ weight, backend="eager")()
        torch.autograd.grad(output.sum(), [x])

    assert get_failure_ids(run_checked(differentiate)) == []


def test_builtin_module_is_located_at_the_call_of_the_user():
    backend = create_backend(lambda y: [y + 1])
    result = check_call(torch.nn.Sequential(torch.nn.ReLU()), backend, torch.ones(2)).only_result
    assert get_artifact(result)["uri"].endswith("test_graph_check.py")


def test_module_with_a_decorated_forward_is_named_after_its_class():
    def decorate(function):
        @functools.wraps(function)
        def wrapped_function(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapped_function

    class Encoder(torch.nn.Module):
        @decorate
        def forward(self, x):
            return x.sin()

    run = run_checked(lambda: torch.compile(Encoder(), backend="eager")(torch.ones(2)))
    assert set(get_coverage(run)) == {"compiled Encoder", "traced Encoder"}


weight = torch.ones(3, requires_grad=True)


def scale_by_global_weight(x):
    return x * weight


@pytest.mark.parametrize("wrong_index", [0, 1])
def test_gradients_of_a_local_and_a_global_with_one_name_are_both_compared(wrong_index):
    def backend(module, examples):
        def run(*inputs):
            views = [value.view_as(value) for value in inputs]
            views[wrong_index].register_hook(lambda gradient: gradient * 2)
            return module(*views)

        return run

    compiled = torch.compile(lambda weight: scale_by_global_weight(weight.sin()), backend=backend)
    run = run_checked(lambda: compiled(torch.ones(3, requires_grad=True)).sum().backward())
    assert get_failure_ids(run) == ["DIAG134"]
