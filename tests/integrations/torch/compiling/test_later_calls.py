"""Which calls are checked, and the warnings about compiled code that is not."""

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import compiling, needs, programs
from tests.support.compiling import (
    compute_chain,
    get_coverage,
    get_failure_ids,
    get_line_offset,
    run_checked,
    torch,
)
from tests.support.recorded import Run, create_context

pytestmark = pytest.mark.filterwarnings("ignore")


def run_without_reset(function):
    """Like `run_checked`, but keep the code that has been compiled."""
    with create_context() as context, record_torch(check_outputs=True):
        function()
    return Run(context)


@pytest.mark.parametrize(("mode", "checked_count"), [("first", 1), ("sampled", 3), ("all", 5)])
def test_mode_selects_the_calls(mode, checked_count):
    def train():
        compiled = torch.compile(compute_chain, backend="aot_eager")
        for _ in range(5):
            compiled(torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)).sum().backward()

    names = "compiled compute_chain", "compiled compute_chain (backward)", "traced compute_chain"
    coverage = get_coverage(run_checked(train, check_calls=mode))
    assert coverage == dict.fromkeys(names, (checked_count, 5))


@pytest.mark.smoke
def test_fault_that_a_warm_up_on_zeros_hides_is_reported_once():
    def serve():
        backend = compiling.create_backend(lambda y: [y * 2])
        compiled = torch.compile(lambda x: x.sin(), backend=backend)
        for value in range(5):
            compiled(torch.full([2], float(value)))

    assert get_failure_ids(run_checked(serve)) == ["DIAG134"]


def test_first_call_with_a_new_size_is_checked():
    def serve():
        backend = compiling.create_backend(lambda y: [y + (len(y) == 7)])
        compiled = torch.compile(lambda x: x.sin(), backend=backend, dynamic=True)
        for size in 3, 3, 7:
            compiled(torch.ones(size))

    assert get_failure_ids(run_checked(serve)) == ["DIAG134"]


def test_hook_that_the_guards_miss_is_attributed_to_them():
    def halve(module, inputs, output):
        return output * 0.5

    def serve():
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
        compiled = torch.compile(model, backend="eager")
        compiled(torch.ones(2))
        model[0].register_forward_hook(halve)
        compiled(torch.ones(2))

    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        result = run_checked(serve).only_result
    assert (result["properties"]["stage"], get_line_offset(result, halve)) == ("Dynamo's guards", 1)
    assert "skip_nnmodule_hook_guards" in result["properties"]["workaround"]


def test_stale_constant_is_attributed_to_the_guards():
    settings = {"scale": 2}

    def scale(x):
        return x * settings["scale"]

    def serve():
        options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        compiled = torch.compile(scale, backend="eager", options=options)
        compiled(torch.ones(2))
        settings["scale"] = 3
        compiled(torch.ones(2))

    result = run_checked(serve).only_result
    assert (result["properties"]["stage"], get_line_offset(result, scale)) == ("Dynamo's guards", 1)


def test_decoder_with_a_growing_cache_passes():
    transformers = needs.require_module("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=20)
    model = transformers.GPT2LMHeadModel(config).eval()

    def decode():
        compiled, cache = torch.compile(model, backend="eager"), transformers.DynamicCache()
        for length in 3, 1:
            compiled(torch.randint(20, (1, length)), past_key_values=cache)
        assert cache.get_seq_length() == 4

    with torch.no_grad():
        run = run_checked(decode)
    assert (get_failure_ids(run), get_coverage(run)["traced GPT2LMHeadModel"]) == ([], (2, 2))


def test_dynamo_does_not_trace_the_interceptors_in_a_new_process(tmp_path, monkeypatch):
    """In this process, earlier blocks have already registered the code that Dynamo must skip."""
    monkeypatch.chdir(tmp_path)
    programs.write_script("""
        import torch
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
    """)
    assert programs.run_under_diagnostics("--check-outputs", "script.py").returncode == 0
    run = programs.read_saved_run()
    assert (run.results, set(get_coverage(run))) == ([], {"compiled <lambda>", "traced <lambda>"})


def test_graph_from_an_earlier_block_is_checked_again():
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    run_checked(lambda: compiled(torch.ones(2)))
    run = run_without_reset(lambda: compiled(torch.ones(2)))
    assert (run.results, list(get_coverage(run).values())) == ([], [(1, 1), (1, 1)])


def test_graph_that_was_compiled_before_the_block_gets_a_warning():
    torch.compiler.reset()
    compiled, inputs = torch.compile(compute_chain, backend="eager"), torch.ones(2, 4, 4)
    compiled(*inputs)
    [warning] = [
        r for r in run_without_reset(lambda: compiled(*inputs)).results if r["ruleId"] == "DIAG007"
    ]
    assert warning["properties"]["passes"] == ["compiled compute_chain"]


def test_ahead_of_time_compile_is_checked_and_a_loaded_one_gets_a_warning(tmp_path):
    needs.require_program("g++")
    inputs, path = (torch.randn(3, 4), torch.randn(4, 4)), tmp_path / "compute_chain.bin"

    def compile_and_call():
        compiled = torch.compile(compute_chain, fullgraph=True).aot_compile((inputs, {}))
        compiled(*inputs)
        compiled.save_compiled_function(str(path))

    def load_and_call():
        with path.open("rb") as file:
            torch.compiler.load_compiled_function(file)(*inputs)

    with compiling.inject_tanh_lowering(), torch._dynamo.config.patch(enable_aot_compile=True):
        assert (
            run_checked(compile_and_call).only_result["properties"]["culprit"]
            == "lowering:aten.tanh"
        )
        assert get_failure_ids(run_checked(load_and_call)) == ["DIAG007", "DIAG009"]


def test_replay_of_a_cuda_graph_gets_a_warning(monkeypatch):
    def replay(graph):
        replays.append(graph)

    class Graph:
        pass

    replays, graph = [], Graph()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    run = run_checked(lambda: [torch.cuda.CUDAGraph.replay(graph) for _ in range(2)])
    assert (run.results[0]["properties"]["passes"], len(replays)) == (["CUDA graph replay"], 2)
