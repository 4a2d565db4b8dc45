import os
import threading

import pytest

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.torch.compiling import switches
from tests.support import compiling, needs
from tests.support.compiling import (
    aten,
    create_backend,
    get_coverage,
    get_failure_ids,
    run_checked,
    torch,
)

interpreter = needs.require_module("diagnostics.integrations.torch.eager.interpreter")
random_replay = needs.require_module("diagnostics.integrations.torch.compiling.random_replay")

pytestmark = pytest.mark.filterwarnings("ignore")

DECOMPOSED = "aot_eager_decomp_partition"


def add_noise(x):
    hidden = torch.nn.functional.dropout(x.tanh(), 0.25)
    return hidden + torch.randn_like(x) * torch.rand(x.shape)


def train(backend, dtype=torch.float32, **options):
    """Return the output, the gradient and the next random number."""
    x = torch.linspace(-2, 2, 512, dtype=dtype).requires_grad_()
    output = torch.compile(add_noise, backend=backend, **options)(x)
    output.square().sum().backward()
    return output.tolist(), x.grad.tolist(), torch.rand(1).item()


def get_references(run):
    return {row["reference"] for row in run.bag["checks"]["stages"] if "compiled" in row["name"]}


@pytest.mark.parametrize(
    ("backend", "is_second_compile"),
    [pytest.param("aot_eager", False, marks=pytest.mark.smoke), (DECOMPOSED, True)],
)
def test_random_graph_is_checked_and_the_host_gets_the_same_random_numbers(
    backend, is_second_compile
):
    torch.compiler.reset(), torch.manual_seed(0)
    results = [train(backend)]
    run = run_checked(lambda: results.append(train(backend)))
    assert (run.results, results[1]) == ([], results[0])
    assert list(get_coverage(run).values()) == [(1, 1)] * 3
    [reference] = get_references(run)
    assert ("fallback_random" in reference) == is_second_compile


def test_inductor_with_fallback_random_is_compiled_once():
    needs.require_program("g++")
    options = {"fallback_random": True, "triton.cudagraphs": True}
    run = run_checked(lambda: train("inductor", torch.bfloat16, options=options))
    assert (get_failure_ids(run), get_references(run)) == ([], {"eager torch"})
    assert get_coverage(run)["compiled add_noise (backward)"] == (1, 1)


def test_fault_in_a_second_compile_is_attributed_and_marked():
    with compiling.inject_decomposition(aten.tanh.default, torch.sigmoid):
        table = needs.require_module("torch._inductor.decomposition").decompositions
        with compiling.inject_entries(table, {aten.tanh.default: torch.sigmoid}):
            properties = run_checked(lambda: train(DECOMPOSED)).only_result["properties"]
    assert (properties["culprit"], properties["fallbackRandom"]) == (
        "decomposition:aten.tanh",
        True,
    )


def test_float64_reference_has_the_same_random_values():
    """With other random values, the error of the reference would hide any mismatch."""
    backend = create_backend(lambda y: [y * 1.001])
    assert get_failure_ids(run_checked(lambda: train(backend))) == ["DIAG134"]


def test_backend_that_drops_the_dropout_is_a_mismatch():
    compiled = torch.compile(
        lambda x: torch.dropout(x, 0.5, True), backend=lambda *_: lambda x: [x * 1]
    )
    assert get_failure_ids(run_checked(lambda: compiled(torch.ones(64)))) == ["DIAG134"]


def test_backend_that_uses_other_random_numbers_is_not_checked():
    def consume_rng_first(module, examples):
        return lambda *inputs: (torch.rand(3), module(*inputs))[1]

    assert get_failure_ids(run_checked(lambda: train(consume_rng_first))) == ["DIAG007"]


def apply_attention(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("function", "backend"),
    [(apply_attention, "eager"), (add_noise, "aot_eager"), (add_noise, DECOMPOSED)],
)
def test_another_thread_never_gets_repeated_numbers(function, backend, monkeypatch):
    """The thread samples at each node of each eager run, and in each compile of the check."""
    samples, host_id = [], os.getpid()

    def sample_in_thread():
        if os.getpid() != host_id:
            return
        thread = threading.Thread(target=lambda: samples.append(torch.rand(4).tolist()))
        thread.start(), thread.join()

    def sample_before(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: sample_in_thread() or original(*a, **k))

    def train_twice():
        compiled = torch.compile(function, backend=backend)
        x = torch.ones(1, 2, 8, 4, requires_grad=True)
        for _ in range(2):
            compiled(x).sum().backward()
            sample_in_thread()

    sample_before(interpreter.GraphInterpreter, "run_node")
    # Dynamo restores the generator after the host's own compile, so that one must not sample.
    partitioners = needs.require_module("torch._functorch.partitioners")
    original_cse = partitioners.fx_graph_cse

    def run_cse(*args, **kwargs):
        if switches.TRIAL_PREDICATE.get() is not None:
            sample_in_thread()
        return original_cse(*args, **kwargs)

    monkeypatch.setattr(partitioners, "fx_graph_cse", run_cse)
    # A thread that starts and ends inside a check is invisible to the engine's own restore.
    monkeypatch.setattr("diagnostics.checking.RandomState.restore", lambda state: None)
    run = run_checked(train_twice, check_calls="all")
    assert (get_failure_ids(run), set(get_coverage(run).values())) == ([], {(2, 2)})
    assert len({*map(tuple, samples)}) == len(samples) > 2


def use_every_factory(x):
    indices = torch.randperm(4) + torch.randint(3, (4,)) + torch.randint(1, 9, (4,))
    return x.bernoulli() + torch.normal(x, 1.0) + torch.randint_like(x, 5) + indices


def use_random_branch(x):
    return torch.cond(x.sum() > 0, lambda y: y * torch.rand(4), lambda y: y.cos(), [x])


def use_random_checkpoint(x):
    def apply_dropout(y):
        return torch.nn.functional.dropout(y.repeat(16), 0.5).sin()

    return torch.utils.checkpoint.checkpoint(apply_dropout, x, use_reentrant=False)


def use_attention_dropout(x):
    y = x.reshape(1, 1, 2, 2)
    return torch.nn.functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "function",
    [use_every_factory, use_random_branch, use_random_checkpoint, use_attention_dropout],
)
def test_replay_never_uses_the_default_generator(function, is_inference, monkeypatch):
    needs.require_module("torch.utils.checkpoint")
    monkeypatch.setattr("diagnostics.checking.RandomState.restore", lambda state: None)
    results = []

    def run_program():
        with torch.inference_mode(is_inference):
            x = torch.full([4], 0.5, requires_grad=not is_inference)
            output = torch.compile(function, backend="aot_eager")(x)
        if not is_inference:
            output.sum().backward()
        results.append((output.tolist(), torch.rand(1).item()))

    torch.compiler.reset(), torch.manual_seed(0)
    run_program()
    run = run_checked(run_program)
    assert ("error" in run.levels, results[1]) == (False, results[0]), run.texts
    assert get_coverage(run)[f"compiled {function.__name__}"] == (1, 1), run.texts


def test_operator_without_a_generator_parameter_is_not_replayed():
    state = random_replay.GeneratorState.capture([])
    x = torch.ones(1, 1, 2, 2)
    with pytest.raises(CheckSkippedError), random_replay.replay_random_state(state):
        aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0.5)


def test_autotuning_inputs_do_not_use_the_default_generator():
    state = random_replay.GeneratorState.capture([])
    with random_replay.isolate_compiler_generators(may_benchmark=True):
        torch.randn_like(torch.randn(2)), torch.randint(3, (2,))
        torch.set_rng_state(torch.Generator().manual_seed(1).get_state())
    assert state.matches(random_replay.GeneratorState.capture([]))
