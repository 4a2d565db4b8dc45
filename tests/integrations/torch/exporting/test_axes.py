"""Dynamic axes are tried at other sizes, and one that torch narrowed is reported at its line."""

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support.exporting import check_export, export, find_line, get_line, require_onnx, torch
from tests.support.recorded import Run, assert_mentions, create_context, get_markdown, get_text

Dim = torch.export.Dim
require_onnx()
pytestmark = pytest.mark.filterwarnings("ignore")


def pool_by_length(x):
    if x.shape[1] > 700:
        return x.mean(1)
    return x.sum(1)


@pytest.mark.parametrize(("check_outputs", "level"), [(False, "warning"), (True, "error")])
def test_narrowed_axis_is_one_result_at_the_branch(check_outputs, level):
    result = check_export(
        pool_by_length, axes=[{1: Dim("seq")}], dynamo=True, check_outputs=check_outputs
    ).only_result
    assert (result["ruleId"], result["level"]) == ("DIAG123", level)
    assert_mentions(get_text(result), "'seq'", "700")
    assert get_line(result) == find_line(pool_by_length, "700")
    assert ("701" in get_markdown(result)) == check_outputs


def test_sizes_outside_the_declared_range_are_not_tried():
    run = check_export(pool_by_length, axes=[{1: Dim("seq", max=700)}], dynamo=True)
    assert (run.results, run.bag["checks"]["inputSets"]) == ([], 4)


def test_limits_that_the_module_also_enforces_are_notes():
    def function(x):
        assert x.shape[1] <= 64
        return torch.nn.functional.conv1d(x, torch.ones(1, 2, 4))

    assert check_export(function, axes=[{1: "seq"}], dynamo=True).levels == ["note", "note"]


def test_fault_that_needs_a_much_larger_size_is_found():
    result = check_export(pool_by_length, axes=[{1: "seq"}]).only_result
    assert_mentions(get_text(result), "'seq'", "1104")
    assert result["properties"]["inputs"] == "generated"
    assert get_line(result) == find_line(pool_by_length, "sum")


@pytest.mark.parametrize("dynamo", [False, True])
def test_branch_on_the_parity_of_a_size_is_detected(dynamo):
    def forward(x):
        if x.shape[1] % 2:
            return x.mean(1)
        return x.sum(1)

    result = check_export(forward, axes=[{1: "seq"}], dynamo=dynamo).only_result
    assert result["ruleId"] == "DIAG121"
    assert get_line(result) == find_line(forward, "sum")


@pytest.mark.parametrize(("last", "symptom"), [(-1, "float32[2, 9]"), (6, "Reshape")])
def test_size_that_tracing_specialized_is_reported_at_its_line(last, symptom):
    def function(x):
        flat = x.reshape(len(x), last)
        return flat + 1

    result = check_export(function, axes=[{0: "batch"}]).only_result
    assert symptom in get_text(result)
    assert get_line(result) == find_line(function, "reshape")


def test_equal_axes_with_different_names_are_resized_together():
    class Lookup(torch.nn.Module):
        def forward(self, x, y):
            return torch.stack([torch.arange(5.0)[x], y])

    run = check_export(Lookup().eval(), torch.tensor([4, 0, 2]), torch.rand(3), axes=[[0], [0]])
    assert run.results == []
    assert run.bag["checks"]["inputSets"] > 3


def test_axis_that_is_a_sum_is_resized_with_its_term():
    class Masked(torch.nn.Module):
        def forward(self, x, y):
            return torch.stack([torch.cat([torch.ones(4), x]), y])

    run = check_export(Masked().eval(), torch.rand(3), torch.rand(7), axes=[{0: "new"}, {0: "all"}])
    assert (run.results, run.bag["checks"]["inputSets"]) == ([], 4)


def test_axis_that_the_module_accepts_at_one_size_is_reported_as_unchecked():
    result = check_export(lambda x: x @ torch.ones(6), axes=[{1: "seq"}]).only_result
    assert result["ruleId"] == "DIAG007"
    assert_mentions(get_text(result), "'seq'", "RuntimeError")


def test_exported_program_is_tried_at_other_sizes():
    example = (torch.randn(2, 6),)
    shapes = ({0: Dim("batch", max=50)},)
    program = torch.export.export(torch.nn.Linear(6, 2), example, dynamic_shapes=shapes)
    run = check_export(program, dynamo=True)
    assert run.results == []
    assert run.bag["checks"]["inputSets"] > 2


class Positioned(torch.nn.Module):
    def forward(self, x):
        hidden = x.relu()
        return hidden + torch.ones(6)


class Scaled(torch.nn.Module):
    def forward(self, x):
        hidden = x.relu()
        return hidden * int(x.shape[1])


def get_export_errors(model, axes):
    context = create_context()
    with pytest.raises(torch.onnx.OnnxExporterError), context, record_torch():
        export(model, axes=[axes], dynamo=True)
    errors = (result for result in Run(context).results if result["level"] == "error")
    return [error for error in errors if error["ruleId"] != "DIAG101"]


@pytest.mark.parametrize(
    ("model", "dimension", "level", "code"),
    [(Positioned, Dim("seq"), "warning", "ones(6)"), (Scaled, Dim.AUTO, "note", "int(")],
)
def test_silently_fixed_axis_is_at_the_line_that_fixed_it(model, dimension, level, code):
    axes = [{0: Dim("batch"), 1: dimension}]
    result = check_export(model().eval(), axes=axes, dynamo=True, check_outputs=False).only_result
    assert (result["ruleId"], result["level"]) == ("DIAG120", level)
    assert get_line(result) == find_line(model, code)


def test_specialization_that_torch_rejects_is_the_only_error():
    [error] = get_export_errors(Positioned().eval(), {0: "batch", 1: "seq"})
    assert (error["ruleId"], get_line(error)) == ("DIAG120", find_line(Positioned, "ones(6)"))


def test_range_that_torch_rejects_is_an_error_at_the_branch():
    def forward(x):
        return x.mean(1) if x.shape[1] > 4 else x.sum(1)

    [error] = get_export_errors(forward, {0: "batch", 1: Dim("seq", max=100)})
    assert (error["ruleId"], get_line(error)) == ("DIAG123", find_line(forward, "> 4"))
