"""`torch.export.export` and `run_decompositions`, checked when the host runs `program.module()`."""

import copy

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support.exporting import FunctionModule, find_line, get_line, get_stage_rows, torch
from tests.support.recorded import Run, create_context

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 2, 12).reshape(2, 6)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 3)

    def forward(self, x, *, scale, offset):
        hidden = torch.nn.functional.hardswish(self.linear(x))
        return {"y": hidden * scale + offset}


def export_model():
    return torch.export.export(Model(), (X,), {"scale": 2, "offset": torch.ones(3)})


def call_module(module):
    return module(X * 3, offset=torch.zeros(3), scale=2)["y"]


def record_checks(program):
    with create_context() as context, record_torch(check_outputs=True):
        program()
    return Run(context)


@pytest.mark.smoke
def test_sampled_calls_of_a_correct_chain_cover_every_stage():
    def program():
        module = export_model().run_decompositions().module()
        for _ in range(3):
            call_module(module)

    run = record_checks(program)
    rows = {name: (row["checked"], row["total"]) for (name, _), row in get_stage_rows(run).items()}
    assert run.texts == []
    assert rows == {"torch.export.export": (2, 2), "run_decompositions": (2, 3)}


@pytest.mark.smoke
def test_inputs_that_one_example_tensor_merged_are_reported_at_the_export():
    def program():
        exported = torch.export.export(FunctionModule(lambda a, b: a - b), (X, X))
        exported.module()(X, X * 2)

    result = record_checks(program).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG121", "capture")
    assert get_line(result) == find_line(program, "export.export")


def test_wrong_decomposition_is_reported_at_the_models_line():
    table = {torch.ops.aten.hardswish.default: torch.relu}
    result = record_checks(
        lambda: call_module(export_model().run_decompositions(table).module())
    ).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG006", "decomposition")
    assert get_line(result) == find_line(Model, "hardswish")


def test_loaded_program_is_compared_with_the_source_of_the_saved_one(tmp_path):
    def program():
        exported = torch.export.export(Branching(), (X,))
        torch.export.save(exported, tmp_path / "program.pt2")
        torch.export.load(tmp_path / "program.pt2").module()(X)

    class Branching(torch.nn.Linear):
        def __init__(self):
            super().__init__(6, 3)

        def forward(self, x):
            return super().forward(x.abs() if torch.compiler.is_exporting() else x)

    result = record_checks(program).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG121", "capture")


def test_module_with_control_flow_is_checked():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    run = record_checks(lambda: torch.export.export(FunctionModule(forward), (X,)).module()(-X))
    assert (run.texts, run.bag["checks"]["agreed"]) == ([], 1)


def test_program_that_never_runs_is_not_checked():
    run = record_checks(export_model)
    [warning] = [result for result in run.results if result["ruleId"] == "DIAG007"]
    assert warning["properties"]["passes"] == ["torch.export.export"]


def test_training_the_unlifted_module_is_not_a_mismatch():
    def program():
        module = export_model().module()
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(2):
            call_module(module).sum().backward()
            optimizer.step()

    run = record_checks(program)
    assert (run.texts, run.bag["checks"]["agreed"]) == ([], 2)


def test_call_that_modifies_buffers_and_inputs_is_compared_on_their_earlier_values():
    class Accumulator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(2, 6))

        def forward(self, x):
            return self.total.add_(x.mul_(2)) + 1

    def program():
        module = torch.export.export(Accumulator(), (X.clone(),)).module()
        module(X.clone())
        assert torch.equal(module(X.clone()), X * 4 + 1)

    run = record_checks(program)
    assert (run.texts, run.bag["checks"]["agreed"]) == ([], 2)


@pytest.mark.parametrize("edits_unlifted", [False, True])
def test_host_edit_of_the_graph_is_not_attributed_to_the_export(edits_unlifted):
    def program():
        exported = export_model()
        edited = exported.module() if edits_unlifted else exported.graph_module
        [node] = edited.graph.find_nodes(
            op="call_function", target=torch.ops.aten.hardswish.default
        )
        node.target = torch.ops.aten.relu.default
        edited.recompile()
        call_module(edited if edits_unlifted else exported.module())

    assert record_checks(program).rule_ids == ["DIAG007", "DIAG009"]


def test_unlifted_module_still_rejects_inputs_and_can_be_copied_compiled_and_exported():
    def program():
        module = export_model().module()
        with pytest.raises(Exception, match=r"Guard failed|Expected input"):
            module(X[:1], offset=torch.zeros(3), scale=2)
        expected = call_module(module)
        compiled = torch.compile(module, backend="eager", fullgraph=True)
        assert torch.equal(call_module(copy.deepcopy(module)), expected)
        assert torch.equal(call_module(compiled), expected)
        exported = torch.export.export(module, (X,), {"scale": 2, "offset": torch.ones(3)})
        assert torch.equal(call_module(exported.module()), expected)

    run = record_checks(program)
    assert (run.texts, run.notification_texts) == ([], [])


def test_failed_export_that_the_host_handles_is_not_an_error():
    with (
        create_context() as context,
        record_torch(),
        pytest.raises(Exception, match="data-dependent"),
    ):
        torch.export.export(FunctionModule(lambda x: x if x.sum() > 0 else -x), (X,))
    assert "error" not in Run(context).levels
