import itertools
import runpy
from unittest import mock

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import compiling, needs
from tests.support.compiling import (
    aten,
    call_chain,
    compute_chain,
    get_failures,
    get_line_offset,
    get_skipped_steps,
    run_checked,
    torch,
)
from tests.support.recorded import Run, assert_mentions, create_context, get_text

needs.require_program("g++")
dynamo = needs.require_module("torch._dynamo")

pytestmark = pytest.mark.filterwarnings("ignore")

DECOMPOSED = "aot_eager_decomp_partition"
# By the name of the failing step: the fault, and the expected workaround.
FAULTS = {
    "decomposition:aten.tanh": (
        compiling.inject_tanh_decomposition,
        "DIAGNOSTICS_SKIP=decomposition:aten.tanh",
    ),
    "cheaper_tanh": (compiling.inject_pattern, "torch._inductor.config.pattern_matcher = False"),
    "post_grad_custom_post_pass": (
        compiling.inject_graph_pass,
        "TORCHINDUCTOR_DISABLED_PASSES=POST_GRAD_CUSTOM_POST_PASS",
    ),
    "lowering:aten.tanh": (compiling.inject_tanh_lowering, "DIAGNOSTICS_SKIP=lowering:aten.tanh"),
}


def raise_error(*args, **kwargs):
    raise NotImplementedError("not supported")


def get_attribution(result, function=compute_chain):
    return result["ruleId"], result["properties"].get("culprit"), get_line_offset(result, function)


@pytest.mark.parametrize("name", FAULTS)
def test_mismatch_names_its_step_its_line_and_a_workaround(name, monkeypatch):
    inject_fault, workaround = FAULTS[name]
    trial_type = needs.require_module("diagnostics.integrations.torch.compiling.trials").Trial
    spy = mock.patch.object(trial_type, "compile", autospec=True, side_effect=trial_type.compile)
    with inject_fault():
        with spy as compile_trial:
            [result] = get_failures(run_checked(call_chain))
        monkeypatch.setenv("DIAGNOSTICS_SKIP", name)
        skipping = run_checked(call_chain)
    assert get_attribution(result) == ("DIAG134", name, 2)
    assert result["properties"]["workaround"] == workaround
    trials = [call.args[0] for call in compile_trial.call_args_list]
    assert trials[0].session.create_trial() not in trials  # That would repeat the host's compile.
    assert (get_failures(skipping), get_skipped_steps(skipping)) == ([], [name])


def test_workaround_keeps_the_passes_that_the_user_has_disabled():
    with compiling.inject_graph_pass():
        run = run_checked(lambda: call_chain(options={"disabled_passes": "REMOVE_NOOP_OPS"}))
    expected = "TORCHINDUCTOR_DISABLED_PASSES=REMOVE_NOOP_OPS,POST_GRAD_CUSTOM_POST_PASS"
    assert run.only_result["properties"]["workaround"] == expected


@pytest.mark.smoke
def test_wrong_gradient_is_located_at_the_forward_operator():
    with compiling.inject_decomposition(aten.tanh_backward.default, lambda grad, y: grad * (1 - y)):
        result = run_checked(lambda: call_chain(True, backend=DECOMPOSED)).only_result
    assert get_attribution(result) == ("DIAG134", "decomposition:aten.tanh_backward", 2)
    assert_mentions(get_text(result), "weight")


def test_step_on_several_lines_is_located_where_it_first_fails():
    def apply_twice(x):
        zeros = (x * 0).tanh()
        return (zeros + x).tanh()

    with compiling.inject_decomposition(aten.tanh.default, lambda x: x * 1):
        run = run_checked(lambda: torch.compile(apply_twice, backend=DECOMPOSED)(torch.ones(2)))
    assert get_line_offset(run.only_result, apply_twice) == 2


def test_fault_in_the_partitioner_is_attributed_to_aot_autograd(monkeypatch):
    def fx_graph_cse(graph, **options):
        compiling.replace_tanh(graph)
        return graph

    monkeypatch.setattr("torch._functorch.partitioners.fx_graph_cse", fx_graph_cse)
    result = run_checked(lambda: call_chain(True, backend="aot_eager")).only_result
    assert get_attribution(result) == ("DIAG134", "fx_graph_cse", 2)
    assert result["properties"]["stage"] == "AOTAutograd"


def test_fault_that_needs_dynamic_shapes_is_attributed():
    def decompose(x):
        return x.sigmoid() if isinstance(x.shape[0], torch.SymInt) else NotImplemented

    with compiling.inject_decomposition(aten.tanh.default, decompose):
        run = run_checked(lambda: call_chain(backend=DECOMPOSED, dynamic=True))
    assert run.only_result["properties"]["culprit"] == "decomposition:aten.tanh"


def test_fault_that_does_not_reproduce_names_no_step():
    faults = [torch.sigmoid]

    def decompose(x):
        return faults.pop()(x) if faults else NotImplemented

    with compiling.inject_decomposition(aten.tanh.default, decompose):
        result = run_checked(lambda: call_chain(backend=DECOMPOSED)).only_result
    assert result["ruleId"] == "DIAG134"
    assert not result["properties"].keys() & {"culprit", "stage", "workaround"}


def test_stale_cache_entry_is_attributed_to_the_cache(tmp_path, monkeypatch):
    from torch._inductor.lowering import lowerings

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setitem(lowerings, aten.tanh.default, lowerings[aten.sigmoid.default])
        torch.compiler.reset()
        call_chain()
    result = run_checked(call_chain).only_result
    assert result["properties"]["stage"] == "AOTAutograd cache"
    assert "TORCHINDUCTOR_FX_GRAPH_CACHE=0" in result["properties"]["workaround"]


def test_crash_in_the_check_of_a_pattern_names_the_pattern():
    with compiling.inject_pattern(raise_error):
        [result] = get_failures(run_checked(call_chain, dynamo.exc.BackendCompilerFailed))
    assert get_attribution(result) == ("DIAG133", "cheaper_tanh", 2)
    assert "workaround" in result["properties"]


def test_crash_of_the_backward_compile_is_the_only_error():
    with compiling.inject_lowering(aten.cos.default, raise_error):
        run = run_checked(lambda: call_chain(True), dynamo.exc.BackendCompilerFailed)
    [result] = get_failures(run)
    assert get_attribution(result) == ("DIAG133", "lowering:aten.cos", 1)


def test_backend_of_the_user_is_not_called_again_and_gets_a_reproducer(tmp_path):
    modules = []

    def compile_graph(module, examples):
        modules.append(module)
        return compiling.replace_tanh_backend(module, examples)

    options = {"output": tmp_path / "log.sarif", "reproducers": True}
    result = run_checked(lambda: call_chain(backend=compile_graph), **options).only_result
    assert (result["ruleId"], len(modules)) == ("DIAG134", 1)
    assert_mentions(get_text(result), "compile_graph")
    [script] = tmp_path.glob("*.reproducers/*/reproduce.py")
    with pytest.raises(AssertionError):
        runpy.run_path(str(script))


def test_reproducer_is_minimal_and_keeps_the_settings(tmp_path):
    def call_with_fault():
        with torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
            torch.compile(lambda x: x.sin().relu())(torch.ones(3))

    run_checked(call_with_fault, output=tmp_path / "log.sarif", reproducers=True)
    [script] = tmp_path.glob("*.reproducers/*/reproduce.py")
    source = script.read_text()
    assert (".relu(" in source, ".sin(" in source, "diagnostics" in source) == (True, False, False)
    script.write_text(source.replace("'accuracy'", "None"))
    torch.compiler.reset()
    runpy.run_path(str(script))


def test_limit_separates_the_passing_steps_from_the_failing_one(monkeypatch):
    def run_with_limit(limit):
        monkeypatch.setenv("DIAGNOSTICS_LIMIT", str(limit))
        torch.compiler.reset(), torch.manual_seed(0)
        with create_context() as context, record_torch(), compiling.inject_pattern():
            output, _ = call_chain()
        return output, get_skipped_steps(Run(context))

    expected, steps = run_with_limit(0)
    # A pass that runs may contain further steps.
    limits = itertools.count(steps.index("cheaper_tanh") + 1)
    step_number = next(limit for limit in limits if "cheaper_tanh" not in run_with_limit(limit)[1])
    torch.manual_seed(0)
    weight = torch.randn(4, 4)
    assert torch.allclose(expected, compute_chain(torch.randn(3, 4), weight))
    assert torch.allclose(run_with_limit(step_number - 1)[0], expected)
    assert not torch.allclose(run_with_limit(step_number)[0], expected)
