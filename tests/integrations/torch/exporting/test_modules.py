"""An export is compared with the module itself."""

import warnings

import pytest

from tests.support.exporting import (
    check_export,
    find_line,
    get_line,
    get_stage_rows,
    require_onnx,
    torch,
)
from tests.support.recorded import assert_mentions, get_text

nn = torch.nn
require_onnx()
pytestmark = pytest.mark.filterwarnings("ignore")
for_each_exporter = pytest.mark.parametrize("dynamo", [False, True])


@for_each_exporter
def test_wrong_export_only_branch_is_reported_at_its_line(dynamo):
    def forward(x):
        hidden = x.tanh()
        if torch.onnx.is_in_onnx_export():
            return hidden.cumsum(0) + 1
        return hidden.cumsum(1) + 1

    result = check_export(forward, dynamo=dynamo).only_result
    assert (result["ruleId"], result["level"]) == ("DIAG121", "error")
    assert get_line(result) == find_line(forward, "cumsum(0)")
    assert result["properties"]["stage"] == ("capture" if dynamo else "translation")


def test_supplied_inputs_expose_a_branch_that_tracing_specialized():
    def function(x):
        return x * 2 if x.sum() > 0 else x

    assert check_export(function).results == []
    run = check_export(function, inputs={"x": -torch.ones(2, 6).numpy()}, input_names=["x"])
    assert run.only_result["ruleId"] == "DIAG121"


def test_wrong_torchscript_translation_is_found_past_a_folded_batch_norm():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2, eps=3.0)

        def forward(self, x):
            hidden = self.conv(x)
            hidden = self.norm(hidden)
            hidden = hidden.sin()
            return hidden + 1

    torch.onnx.register_custom_op_symbolic("aten::sin", lambda g, x: g.op("Cos", x), 20)
    try:
        result = check_export(Model().eval(), torch.randn(3, 2, 5), opset_version=20).only_result
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::sin", 20)
    assert get_line(result) == find_line(Model, "sin()")


@for_each_exporter
def test_unused_constant_and_keyword_arguments_are_mapped_to_inputs(dynamo):
    class Model(nn.Module):
        def forward(self, unused, x, count, bias=None, scale=None):
            return {"sum": x * count + bias, "rest": (x / scale, None)}

    x = torch.randn(3)
    kwargs = {"scale": x.abs() + 1, "bias": x * 3}
    run = check_export(Model().eval(), x + 5, x, 2, kwargs=kwargs, dynamo=dynamo)
    assert (run.results, run.bag["checks"]["outputs"]) == ([], 2)


@for_each_exporter
def test_ties_rounding_and_uninitialized_memory_match_at_every_size(dynamo):
    def function(x):
        ties, steps = (x * 0).topk(2)[1], (x.softmax(1) * 1e6).round()
        return ties, steps, torch.empty(60) + x

    x = torch.randn(4, 60, generator=torch.Generator().manual_seed(0))
    run = check_export(function, x, axes=[{0: "batch"}], dynamo=dynamo)
    assert (run.texts, run.bag["checks"]["inputSets"]) == ([], 4)


def test_scripted_module_is_checked():
    # Torch 2.16 exports scripted modules, but has removed the public name `torch.jit.script`.
    run = check_export(torch.jit._script.script(nn.Linear(6, 2).eval()))
    assert (run.texts, get_stage_rows(run)["torch.onnx.export", "the module"]["checked"]) == ([], 1)


def test_model_without_its_weights_is_not_checked():
    run = check_export(nn.Linear(6, 2).eval(), export_params=False)
    assert run.rule_ids == ["DIAG007", "DIAG009"]


def test_training_mode_is_named_in_place_of_a_node():
    run = check_export(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)), dynamo=True)
    by_rule = {result["ruleId"]: result for result in run.results}
    assert_mentions(get_text(by_rule["DIAG124"]), "'1'", "BatchNorm1d")
    assert by_rule["DIAG121"]["properties"]["stage"] == "training mode"


def test_one_layer_in_training_mode_is_named_without_a_check():
    model = nn.Sequential(nn.Linear(6, 4), nn.Dropout()).eval()
    model[1].train()
    preserve = torch.onnx.TrainingMode.PRESERVE
    assert "'1' (Dropout)" in get_text(
        check_export(model, check_outputs=False, training=preserve).only_result
    )


def test_module_that_the_exporter_put_into_evaluation_mode_is_compared_in_that_mode():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout())
    run = check_export(model)
    assert (run.results, run.bag["checks"]["unchecked"], model.training) == ([], 0, True)


def test_only_the_exporters_warnings_about_the_users_lines_are_recorded():
    def function(x):
        return x * 2 if x.sum() > 0 else x

    with warnings.catch_warnings(action="always"):
        assert check_export(nn.Linear(6, 2).eval()).texts == []
        result = check_export(function).only_result
    assert result["ruleId"] == "DIAG102"
    assert get_line(result) == find_line(function, "x.sum()")
