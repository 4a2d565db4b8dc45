import runpy
from unittest import mock

import pytest

from tests.support import needs
from tests.support.compiling import (
    get_coverage,
    get_line_offset,
    inject_tracing_fault,
    run_checked,
    torch,
)
from tests.support.recorded import assert_mentions, get_text

pytestmark = pytest.mark.filterwarnings("ignore")


def compute_buckets(x, width):
    scaled = x / width
    buckets = scaled.floor()
    return {"sum": buckets.sum(), "width": width}


def check_call(function, *args, **kwargs):
    return run_checked(lambda: torch.compile(function, backend="eager")(*args, **kwargs))


def get_errors(run):
    return [result for result in run.results if result["level"] == "error"]


def test_tracing_fault_has_its_line_and_a_reproducer(tmp_path, monkeypatch):
    # The fault exists only in this process, so the script cannot be verified in another.
    monkeypatch.setattr("diagnostics.checking.reproducers._verify_script", lambda *_: True)
    compiled = torch.compile(compute_buckets, backend="aot_eager")
    options = {"output": tmp_path / "log.sarif", "reproducers": True}
    with inject_tracing_fault():
        result = run_checked(lambda: compiled(torch.tensor([1.0, 3.0]), 2), **options).only_result
        [script] = tmp_path.glob("*.reproducers/*/reproduce.py")
        with pytest.raises(AssertionError):
            runpy.run_path(str(script))
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG134", "Dynamo's tracing")
    assert get_line_offset(result, compute_buckets) == 2
    torch.compiler.reset()
    runpy.run_path(str(script))


@pytest.mark.smoke
def test_tracing_fault_after_a_graph_break_is_detected():
    def log_and_round(x):
        print(end="")
        return x.floor()

    with inject_tracing_fault():
        [result] = get_errors(check_call(log_and_round, torch.tensor([0.5])))
    assert get_line_offset(result, log_and_round) == 2


def test_wrongly_traced_write_to_an_argument_is_detected():
    def store(x, *, targets):
        targets[0].copy_(x.floor())

    with inject_tracing_fault():
        run = check_call(store, torch.tensor([0.5]), targets=[torch.zeros(1)])
    assert_mentions(get_text(run.only_result), "targets[0]")


def test_wrongly_traced_backward_of_an_autograd_function_is_detected():
    class RoundGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.floor()

    with inject_tracing_fault():
        run = check_call(lambda x: RoundGradient.apply(x), torch.ones(2, requires_grad=True))
    assert run.rule_ids == ["DIAG134"], run.texts


def test_dropped_side_effect_is_located_at_its_line():
    side_effects = needs.require_module("torch._dynamo.side_effects")
    counts = {"calls": 0}

    def count_call(x):
        output = x + 1
        counts["calls"] += 1
        return output

    with mock.patch.object(side_effects.SideEffects, "codegen_update_mutated"):
        result = check_call(count_call, torch.ones(1)).only_result
    assert (get_line_offset(result, count_call), counts) == (2, {"calls": 0})


def test_function_that_tests_the_identity_of_its_argument_passes():
    special = torch.ones(1)
    assert check_call(lambda x: x + 1 if x is special else x - 1, special).results == []


def test_function_that_branches_on_is_compiling_passes():
    run = check_call(lambda x: x + torch.compiler.is_compiling(), torch.ones(2))
    assert (run.results, get_coverage(run)["traced <lambda>"]) == ([], (1, 1))


def test_fast_path_of_torch_is_not_a_tracing_mismatch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False, False, True]])
    with torch.no_grad():
        assert (
            get_errors(check_call(model, torch.randn(1, 3, 8), src_key_padding_mask=padding)) == []
        )


def test_function_that_writes_a_file_gets_a_note_and_its_graph_is_checked(tmp_path):
    def append_line(x):
        y = x + 1
        with open(tmp_path / "log.txt", "a") as file:
            file.write("line")
        return y

    run = check_call(append_line, torch.ones(1))
    assert ("DIAG135" in run.rule_ids, (tmp_path / "log.txt").read_text()) == (True, "line")
    assert get_coverage(run) == {"compiled append_line": (1, 1), "traced append_line": (0, 1)}


def test_numpy_random_is_not_a_tracing_mismatch():
    np = needs.require_module("numpy")
    run = check_call(lambda x: x + torch.from_numpy(np.random.rand(2)), torch.ones(2))
    assert "DIAG134" not in run.rule_ids


def test_nested_compiled_function_is_not_compiled_for_the_check():
    modules = []
    inner = torch.compile(lambda x: x.sin(), backend=lambda module, _: modules.append(1) or module)
    run = check_call(lambda x: inner(x) + 1, torch.ones(1))
    assert (modules, run.results) == ([], [])
