import copy
import functools
import gc
import random
import sys
import weakref

import pytest

from diagnostics.core.source_files import is_internal_file
from diagnostics.integrations.torch import record_torch
from tests.support import compiling, needs
from tests.support.compiling import (
    call_chain,
    compute_chain,
    get_failure_ids,
    get_failures,
    get_skipped_steps,
    get_tally,
    run_checked,
    torch,
)
from tests.support.recorded import create_context

dynamo = needs.require_module("torch._dynamo")
metrics = needs.require_module("torch._inductor.metrics")
checkpoint = needs.require_module("torch.utils.checkpoint").checkpoint
FlopCounterMode = needs.require_module("torch.utils.flop_counter").FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore")

calls = []


@torch.library.custom_op("diagnostics_tests::count_call", mutates_args=())
def count_call(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x + 1


count_call.register_fake(torch.empty_like)
count_call.register_autograd(lambda ctx, gradient: gradient)


def compare_with_unchecked_run(run_program):
    """Assert that the check changes no result, no random state and none of torch's counters."""
    observations = []

    def observe():
        random.seed(0), dynamo.utils.counters.clear(), metrics.reset()
        result = run_program()
        counters = {group: dict(counts) for group, counts in dynamo.utils.counters.items()}
        states = torch.get_rng_state().tolist(), random.getstate()
        observations.append(
            (result, states, copy.deepcopy(counters), metrics.generated_kernel_count)
        )

    torch.compiler.reset(), torch.manual_seed(0)
    observe()
    run = run_checked(observe)
    assert observations[0] == observations[1]
    return run


def test_training_keeps_its_buffers_gradients_and_hooks():
    def train():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        recorded_calls = []
        model[0].weight.register_hook(lambda gradient: recorded_calls.append(gradient.tolist()))
        loss = torch.compile(model, backend="aot_eager")(torch.randn(4, 3)).square().sum()
        loss.backward(retain_graph=True), loss.backward()
        tensors = [loss, *model.buffers(), *(tensor.grad for tensor in model.parameters())]
        return recorded_calls, [(tensor.tolist(), tensor._version) for tensor in tensors]

    assert get_tally(compare_with_unchecked_run(train)) == (3, 0, 0)


def test_search_changes_neither_the_counters_nor_the_cache(tmp_path, monkeypatch):
    needs.require_program("g++")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def run_program():
        before = set(tmp_path.rglob("*.*"))
        return call_chain()[0].tolist(), len(set(tmp_path.rglob("*.*")) - before)

    with compiling.inject_tanh_lowering():
        (
            torch.compiler.reset(),
            run_program(),
        )  # The first compile of a process also probes the machine.
        assert (
            compare_with_unchecked_run(run_program).only_result["properties"]["culprit"]
            == "lowering:aten.tanh"
        )


def test_search_writes_no_native_warning_to_stderr(capfd, monkeypatch):
    def fx_graph_cse(graph, **options):
        torch._C._jit_nvfuser_enabled()  # This binding warns, and installs no handler.
        compiling.replace_tanh(graph)
        return graph

    def count_warnings():
        call_chain(True, backend="aot_eager")
        return capfd.readouterr().err.count("nvfuser is no longer supported")

    monkeypatch.setattr("torch._functorch.partitioners.fx_graph_cse", fx_graph_cse)
    run = compare_with_unchecked_run(count_warnings)
    assert run.only_result["properties"]["culprit"] == "fx_graph_cse"


def test_cache_hit_is_checked_and_a_skipped_step_bypasses_the_cache(monkeypatch):
    needs.require_program("g++")
    run_checked(call_chain)
    warm = run_checked(call_chain)
    assert (warm.bag["counters"]["inductor.fxgraph_cache_hit"], get_tally(warm)) == (1, (2, 0, 0))
    monkeypatch.setenv("DIAGNOSTICS_SKIP", "lowering:aten.tanh")
    assert get_skipped_steps(run_checked(call_chain)) == ["lowering:aten.tanh"]


def test_checkpointing_and_dispatch_modes_do_not_see_the_check():
    def run_program():
        compiled = torch.compile(compute_chain, backend="aot_eager")
        weight = torch.randn(4, 4, requires_grad=True)
        loss = checkpoint(compiled, torch.randn(3, 4), weight, use_reentrant=False).sum()
        other = compiled(torch.randn(5, 4), weight).sum()
        loss.backward()
        with FlopCounterMode(display=False) as flops:
            other.backward()
        return weight.grad.tolist(), flops.get_total_flops()

    assert get_tally(compare_with_unchecked_run(run_program))[1:] == (0, 0)


def test_compiled_autograd_does_not_trace_the_hooks_of_the_check():
    def run_program():
        x = torch.ones(2, requires_grad=True)
        loss = torch.compile(lambda x: x.sin(), backend="aot_eager")(x).sum()
        with dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()

    run = run_checked(run_program)
    assert set(get_failure_ids(run)) == {"DIAG007"}


def test_inputs_that_share_memory_share_it_in_their_copies():
    def shift(base, view):
        base.add_(1)
        return view * 2

    def run_program():
        base = torch.arange(4.0)
        return torch.compile(shift, backend="aot_eager")(base, base[1:]).tolist(), base.tolist()

    assert get_failures(compare_with_unchecked_run(run_program)) == []


def test_calls_run_none_of_the_library_after_the_block():
    torch.compiler.reset()
    files = []
    compiled = torch.compile(compute_chain, backend="aot_eager")
    inputs = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    with create_context(), record_torch(check_outputs=True):
        compiled(*inputs).sum().backward()
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    compiled(*inputs).sum().backward()
    sys.setprofile(None)
    assert files
    assert not [*filter(is_internal_file, files)]


def test_custom_operator_is_run_again_only_in_a_forked_child():
    calls.clear()
    backend = compiling.create_backend(lambda y: [y + 1])
    run = run_checked(
        lambda: torch.compile(lambda x: count_call(x), backend=backend)(torch.ones(1))
    )
    assert (calls, get_failure_ids(run)) == ([1], ["DIAG134"])


def test_gradient_of_a_custom_operator_is_checked_without_calling_it_again():
    def train():
        x = torch.ones(2, requires_grad=True)
        torch.compile(lambda: count_call(x).sin(), backend="aot_eager")().sum().backward()

    calls.clear()
    assert (get_tally(run_checked(train)), calls) == ((3, 0, 0), [1])


@pytest.mark.smoke
def test_autocast_cache_gets_no_entry():
    def run_program():
        linear, inputs = torch.nn.Linear(2, 1), torch.ones(1, 2)
        with torch.autocast("cpu", torch.bfloat16):
            torch.compile(lambda x: linear(x), backend="aot_eager")(inputs)
            with torch.no_grad():
                linear.weight.mul_(10)
            return linear(inputs).item()

    assert get_tally(compare_with_unchecked_run(run_program)) == (2, 0, 0)


def test_profiler_sees_no_operator_of_the_check():
    def run_program():
        compiled = torch.compile(lambda x: x @ x, backend="eager")
        with torch.profiler.profile() as profile:
            compiled(torch.ones(2, 2, requires_grad=True)).sum().backward()
            torch.ones(1).erf()
        names = [event.name for event in profile.events()]
        return names.count("aten::mm"), names.count("aten::erf")

    assert get_tally(compare_with_unchecked_run(run_program)) == (3, 0, 0)


def test_large_input_is_copied_only_if_the_graph_writes_it(monkeypatch):
    monkeypatch.setattr("diagnostics.checking.isolation.memory._get_available_bytes", lambda: 0)
    weights = torch.ones(2**21)
    unchecked_ids = ["DIAG007", "DIAG009"]
    for function, expected in (lambda x: x.sum(), []), (lambda x: x.add_(1).sum(), unchecked_ids):
        run = run_checked(lambda f=function: torch.compile(f, backend="eager")(weights))
        assert get_failure_ids(run) == expected
    assert weights[0] == 2


def test_call_during_stream_capture_is_not_checked(monkeypatch):
    module = "diagnostics.integrations.torch.compiling.graph_check"
    monkeypatch.setattr(f"{module}.is_capturing_stream", lambda: True)
    run = run_checked(lambda: call_chain(backend="eager"))
    assert (get_failure_ids(run), get_tally(run)[2]) == (["DIAG007"], 1)


def test_deleted_model_is_freed_without_a_garbage_collection():
    def run_program():
        model = torch.nn.Linear(2, 2)
        reference = weakref.ref(model)
        with torch.compiler.set_stance("force_eager"):
            torch.compile(model)(torch.ones(2))
        gc.disable()
        try:
            del model
            return reference() is None
        finally:
            gc.enable()

    torch.compiler.reset()
    with create_context(), record_torch(check_outputs=True):
        assert run_program()


def append_item(x, state):
    state["list"].append(1)
    return x + 1


def print_text(x, state):
    print("once")
    return x + 1


def write_tensor(x, state):
    state["module"].total.add_(x)
    return x + 1


def advance_iterator(x, state):
    return x + next(state["iterator"])


def fill_cache(x, state):
    return x + state["cached"](2)


def append_unless_compiling(x, state):
    if not torch.compiler.is_compiling():
        state["list"].append(1)
    return x + 1


def call_constant(x, state):
    return x + state["constant"]()


def add_python_random(x, state):
    return x + random.random()


@pytest.mark.parametrize(
    "function",
    [
        append_item,
        print_text,
        write_tensor,
        advance_iterator,
        fill_cache,
        append_unless_compiling,
        call_constant,
        add_python_random,
    ],
)
def test_side_effect_of_a_function_is_never_repeated(function, capsys):
    def run_program():
        module, recorded_calls = torch.nn.Module(), []
        module.total = torch.zeros(1)
        state = {
            "list": recorded_calls,
            "module": module,
            "iterator": iter([1, 2, 3, 4, 5]),
            "cached": functools.lru_cache(lambda n: n * n),
            "constant": torch.compiler.assume_constant_result(
                lambda: recorded_calls.append(1) or 1
            ),
        }
        result = torch.compile(function, backend="eager")(torch.ones(1), state)
        effects = (
            recorded_calls,
            module.total.item(),
            [*state["iterator"]],
            state["cached"].cache_info(),
        )
        return result.item(), effects, capsys.readouterr().out

    run = compare_with_unchecked_run(run_program)
    assert "error" not in run.levels
    assert "DIAG135" not in run.rule_ids
