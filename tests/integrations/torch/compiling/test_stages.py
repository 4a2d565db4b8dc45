import contextlib
import copy
import logging

import pytest

from diagnostics import LazyString, record_pass
from diagnostics.integrations.logging import record_logging
from diagnostics.integrations.torch import record_torch
from tests.support import needs, programs
from tests.support.compiling import get_line_offset
from tests.support.recorded import Run, create_context, get_markdown, get_pass_path

torch = needs.require_module("torch")
dynamo = needs.require_module("torch._dynamo")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def print_and_compute(x):
    print("a side effect")
    return x.cos()


def break_graph_twice(x):
    y = print_and_compute(x.sin())
    if y.sum() > 0:
        y = y + 1
    return y


def add_label_length(x, label):
    return x + len(label)


def compute_erfinv(x):
    y = x.sin()
    return y.erfinv()


def run_program():
    results = [torch.compile(break_graph_twice, backend="aot_eager")(torch.ones(4))]
    compiled = torch.compile(add_label_length, backend="eager")
    return [
        tensor.tolist()
        for tensor in results + [compiled(torch.ones(4), "a" * n) for n in range(12)]
    ]


@pytest.mark.smoke
def test_graph_breaks_recompiles_and_the_limit_are_each_reported_once():
    with create_context() as context, record_torch():
        run_program()
    run = Run(context)
    printing, branching, recompiled, limit = run.results
    assert (printing["ruleId"], get_line_offset(printing, print_and_compute)) == ("DIAG130", 1)
    assert (branching["ruleId"], get_line_offset(branching, break_graph_twice)) == ("DIAG130", 2)
    assert "Hint: " in get_markdown(printing)
    assert "Hint: " in get_markdown(branching)
    assert (recompiled["properties"]["count"], get_line_offset(recompiled, add_label_length)) == (
        8,
        0,
    )
    assert "label == 'aa'" in recompiled["properties"]["guards"]
    assert (limit["ruleId"], limit["level"]) == ("DIAG132", "warning")
    assert {"compile break_graph_twice", "Dynamo tracing", "AOTAutograd"} <= run.statuses.keys()
    assert ({pass_["status"] for pass_ in run.passes}, run.notification_texts) == ({"ok"}, [])


@pytest.mark.parametrize("verbosity", [logging.INFO, logging.DEBUG])
def test_recording_changes_no_result_counter_or_output_of_dynamo(verbosity, capfd):
    def observe_program():
        torch.compiler.reset(), dynamo.utils.counters.clear()
        results = run_program()
        counters = {group: dict(counts) for group, counts in dynamo.utils.counters.items()}
        return results, copy.deepcopy(counters), capfd.readouterr().out

    expected = observe_program()
    with create_context(verbosity), record_torch():
        assert observe_program() == expected


def test_filtered_log_message_in_compiled_code_causes_no_graph_break():
    def log_and_increment(x):
        pass_.debug("%s", LazyString(str, 3))
        return x + 1

    with create_context(), record_pass("train") as pass_:
        compiled = torch.compile(log_and_increment, backend="eager", fullgraph=True)
        assert compiled(torch.ones(1)).item() == 2


def test_graph_break_under_fullgraph_is_the_only_error():
    context = create_context()
    with pytest.raises(dynamo.exc.Unsupported), context, record_torch():
        torch.compile(break_graph_twice, backend="eager", fullgraph=True)(torch.ones(4))
    result = Run(context).only_result
    assert (result["ruleId"], result["level"], get_line_offset(result, print_and_compute)) == (
        "DIAG130",
        "error",
        1,
    )


def test_graph_break_at_backward_is_a_note_except_under_fullgraph():
    def run_backward(x):
        x.sin().sum().backward()

    for fullgraph, level in (False, "note"), (True, "error"):
        context = create_context()
        with contextlib.suppress(dynamo.exc.Unsupported), context, record_torch():
            torch.compiler.reset()
            compiled = torch.compile(run_backward, backend="eager", fullgraph=fullgraph)
            compiled(torch.ones(1, requires_grad=True))
        assert Run(context).levels == [level]


def test_error_in_user_code_is_located_at_its_line():
    def add_mismatched_shapes(x):
        return x + torch.ones(3)

    context = create_context()
    with pytest.raises(RuntimeError), context, record_torch():
        torch.compile(add_mismatched_shapes, backend="eager")(torch.ones(4))
    result = Run(context).only_result
    assert (result["level"], get_line_offset(result, add_mismatched_shapes)) == ("error", 1)


def reject_erfinv(module, inputs):
    class Lowering(torch.fx.Interpreter):
        def call_method(self, target, args, kwargs):
            if target == "erfinv":
                raise NotImplementedError("no erfinv")
            return super().call_method(target, args, kwargs)

    return Lowering(module).run(*inputs)


def test_backend_failure_is_an_error_at_the_line_of_the_node():
    context = create_context()
    with pytest.raises(dynamo.exc.BackendCompilerFailed), context, record_torch():
        torch.compile(compute_erfinv, backend=reject_erfinv)(torch.ones(4))
    result = Run(context).only_result
    assert (result["ruleId"], result["level"], get_line_offset(result, compute_erfinv)) == (
        "DIAG133",
        "error",
        2,
    )


def test_index_error_that_dynamo_does_not_wrap_is_a_backend_failure():
    context = create_context()
    with pytest.raises((IndexError, dynamo.exc.BackendCompilerFailed)), context, record_torch():
        torch.compile(compute_erfinv, backend=lambda module, inputs: [].pop())(torch.ones(4))
    assert Run(context).rule_ids == ["DIAG133"]


def test_suppressed_failure_is_a_warning():
    with create_context() as context, record_torch(), dynamo.config.patch(suppress_errors=True):
        torch.compile(compute_erfinv, backend=reject_erfinv)(torch.ones(4))
    assert Run(context).levels == ["warning"]


def test_failure_in_a_recorded_pass_of_the_backend_is_attributed_to_that_pass():
    def backend(module, inputs):
        with record_pass("fuse"):
            raise KeyError("Gelu")

    context = create_context()
    with pytest.raises(dynamo.exc.BackendCompilerFailed), context, record_torch():
        torch.compile(compute_erfinv, backend=backend)(torch.ones(4))
    run = Run(context)
    assert (get_pass_path(run.only_result), run.levels) == (
        "compile compute_erfinv/backend/fuse",
        ["error"],
    )


def test_inductor_passes_are_recorded_with_diffs_and_the_cache_key_is_unchanged(
    tmp_path, monkeypatch
):
    needs.require_program("g++")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    programs.write_script("""
        import torch
        torch.compile(lambda x: x.clone().sin())(torch.ones(4))
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    """)
    assert programs.run_under_diagnostics("-v", "script.py").returncode == 0
    run = programs.read_saved_run()
    assert run.bag["counters"]["inductor.fxgraph_cache_miss"] == 1
    assert {"Inductor", "post-grad passes"} <= run.statuses.keys()
    assert "```diff" in "".join(map(get_markdown, run.results))
    assert programs.run_command(programs.sys.executable, "script.py").stdout == "1\n"


@pytest.mark.parametrize(
    ("template", "error_count"),
    [("Exception %s for benchmark choice %s", 0), ("Cannot lower %s in %s", 1)],
)
def test_discarded_autotuning_candidate_is_not_an_error(template, error_count):
    logger_name = "torch._inductor.select_algorithm"
    with create_context() as context, record_torch(), record_logging(logger_name):
        logging.getLogger(logger_name).error(template, "out of resource", "triton_mm")
    assert context.error_count == error_count
