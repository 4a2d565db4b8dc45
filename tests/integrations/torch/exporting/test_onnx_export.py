"""The stages of `torch.onnx.export(dynamo=True)`, and which of them a fault is attributed to."""

import random

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import needs
from tests.support.exporting import (
    check_export,
    create_wrong_translation,
    export,
    find_line,
    get_line,
    inject_faulty_rule,
    require_onnx,
    run_model,
    torch,
)
from tests.support.onnx_models import run_reproducer
from tests.support.recorded import Run, assert_mentions, create_context, get_artifact, get_text

onnxruntime = require_onnx()
np = needs.require_module("numpy")
op = needs.require_module("onnxscript").opset18

pytestmark = pytest.mark.filterwarnings("ignore")


def check_dynamo_export(model, *args, **options):
    return check_export(model, *args, dynamo=True, **options)


class Rectifier(torch.nn.Module):
    def forward(self, x):
        hidden = x.relu()
        return hidden + torch.ones(6)


class Erf(torch.nn.Module):
    def forward(self, x):
        return torch.erf(x.double())


def test_correct_export_is_one_comparison_with_the_module():
    run = check_dynamo_export(torch.nn.Linear(6, 3).eval())
    [row] = [row for row in run.bag["checks"]["stages"] if row["name"] == "torch.onnx.export"]
    assert (run.results, row["reference"], row["checked"]) == ([], "the module", 1)


def test_faulty_rule_is_reported_at_the_models_line():
    with inject_faulty_rule():
        result = check_dynamo_export(Rectifier().eval()).only_result
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG006", "drop_relu")
    assert result["properties"]["inputs"] == "example"
    assert get_line(result) == find_line(Rectifier, "relu")


def test_supplied_inputs_have_the_final_names():
    def check_with_input_name(name):
        inputs = {name: -np.ones((2, 6), "f")}
        with inject_faulty_rule():
            return check_dynamo_export(
                Rectifier().eval(), torch.ones(2, 6), inputs=inputs, input_names=["rows"]
            )

    assert check_with_input_name("rows").only_result["properties"]["inputs"] == "supplied"
    run = check_with_input_name("x")
    assert run.rule_ids == ["DIAG007", "DIAG009"]
    assert_mentions(run.texts[0], "'x'", "'rows'")


def test_wrong_translation_is_reported_at_the_node_that_leads_to_the_differing_output():
    def forward(x):
        drift = (x - x.mean()).sum()
        return drift, x.relu()

    table, x = create_wrong_translation(), torch.linspace(-3, 4, 9999)
    result = check_dynamo_export(
        forward, x, custom_translation_table=table, output_names=["a", "b"]
    ).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG121", "translation")
    assert result["properties"]["operator"] == "aten.relu.default"
    assert get_line(result) == find_line(forward, "relu")


def test_reproducer_of_a_wrong_translation_has_only_the_nodes_of_that_operator(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), Rectifier(), torch.nn.Linear(6, 2)).eval()
    log_path = tmp_path / "log.sarif"
    with create_context(output=log_path, reproducers=True), record_torch(check_outputs=True):
        export(model, dynamo=True, custom_translation_table=create_wrong_translation())
    directory = tmp_path / Run(log_path).only_result["properties"]["reproducer"]
    graph = needs.require_module("onnx").load(directory / "model.onnx").graph
    assert [node.op_type for node in graph.node] == ["Abs"]
    assert "torch" not in (directory / "reproduce.py").read_text()


def test_wrong_translation_does_not_hide_a_faulty_rule():
    def forward(x):
        return x.sin(), x.relu()

    def wrong_sin(x):
        return op.Cos(x)

    with inject_faulty_rule():
        run = check_dynamo_export(
            forward, custom_translation_table={torch.ops.aten.sin.default: wrong_sin}
        )
    assert sorted(run.rule_ids) == ["DIAG006", "DIAG121"]


def test_wrong_decomposition_is_attributed_to_that_stage(monkeypatch):
    passes = needs.require_module("torch.onnx._internal.exporter._fx_passes")

    def replace_relu(module):
        [node] = module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
        node.target = torch.ops.aten.abs.default

    monkeypatch.setattr(passes, "insert_type_promotion_nodes", replace_relu)
    result = check_dynamo_export(Rectifier().eval()).only_result
    assert (result["ruleId"], result["properties"]["stage"]) == ("DIAG006", "decomposition")
    assert get_line(result) == find_line(Rectifier, "relu")


def test_inaccurate_kernel_is_attributed_to_onnxruntime():
    def forward(x):
        return x.sum()

    x = torch.full((2048, 2048), 0.1)
    session = onnxruntime.InferenceSession(export(forward, x))
    [total] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    if abs(total / x.sum().item() - 1) < 1e-3:
        pytest.skip("onnxruntime's ReduceSum no longer accumulates its rounding errors")
    result = check_dynamo_export(forward, x).only_result
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG143", "ReduceSum")
    assert "in the module" in get_text(result)
    assert get_line(result) == find_line(forward, "x.sum")


def test_model_that_onnxruntime_rejects_is_a_warning_at_its_node():
    result = check_dynamo_export(Erf().eval()).results[0]
    assert (result["ruleId"], result["level"]) == ("DIAG122", "warning")
    assert get_line(result) == find_line(Erf, "torch.erf")


def test_operator_of_a_later_opset_does_not_misdirect_the_search():
    def forward(x):
        return torch.nn.functional.gelu(x).relu()

    with inject_faulty_rule():
        assert (
            check_dynamo_export(forward, opset_version=21).only_result["properties"]["culprit"]
            == "drop_relu"
        )


def test_unspecified_results_and_narrow_floats_are_not_a_mismatch():
    def forward(x):
        wide = x.float()
        ties, unsorted = (wide * 0).topk(3)[1], wide.topk(5, sorted=False)[0]
        gelu = torch.onnx.ops.symbolic(
            "com.microsoft::Gelu", (wide,), dtype=wide.dtype, shape=wide.shape, version=1
        )
        narrow = wide.to(torch.float8_e4m3fn), wide.bfloat16()
        return ties, unsorted, gelu + 1, torch.empty(9, 50) + wide, *narrow

    run = check_dynamo_export(forward, torch.linspace(-3, 3, 50).bfloat16(), opset_version=21)
    assert (run.texts, run.bag["checks"]["outputs"]) == ([], 6)


def test_complex_values_and_sizes_are_compared():
    class Square(torch.nn.Module):
        def forward(self, x, y):
            return x * x, y.shape[0] + 1

    inputs = torch.randn(3, 2, dtype=torch.complex64), torch.ones(4)
    run = check_dynamo_export(Square().eval(), *inputs, axes=[{}, {0: "batch"}])
    assert (run.texts, run.bag["checks"]["outputs"]) == ([], 2)


def test_rounding_at_a_discontinuity_is_not_a_mismatch():
    weights = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))

    def forward(x):
        return torch.sigmoid(x - 15), (x @ weights * 1e4).round(), (x - x.mean()).sum()

    assert "error" not in check_dynamo_export(forward, weights[:64].clone()).levels


def test_wrong_topk_is_not_excused_as_a_tie():
    def select_smallest(x, k: int, dim: int = -1, largest: bool = True, sorted: bool = True):
        return op.TopK(x, op.Constant(value_ints=[k]), axis=dim, largest=0)

    table = {torch.ops.aten.topk.default: select_smallest}
    assert (
        check_dynamo_export(lambda x: x.topk(2)[1], custom_translation_table=table).only_result[
            "ruleId"
        ]
        == "DIAG121"
    )


@pytest.mark.parametrize(("channel_count", "optimize"), [(8, True), (16, True), (16, False)])
def test_float16_fusion_that_changes_only_the_rounding_passes(channel_count, optimize):
    """With 16 channels, the rounding of the fused weights alone exceeds the module's tolerance.

    Without `optimize`, the session does the fusion.
    """
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential()
    for _ in range(4):
        convolution = nn.Conv2d(channel_count, channel_count, 3)
        model.extend([convolution, nn.BatchNorm2d(channel_count, momentum=1.0), nn.ReLU()])
    model(x := torch.randn(2, channel_count, 24, 24))
    with create_context() as context, record_torch(check_outputs=True):
        run_model(export(model.eval().half(), x.half(), dynamo=True, optimize=optimize), x.half())
    assert Run(context).texts == []


def test_random_model_is_not_checked():
    assert check_dynamo_export(lambda x: x + torch.rand_like(x)).rule_ids == ["DIAG007", "DIAG009"]


def test_check_leaves_buffers_bytes_and_random_state_unchanged():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = torch.nn.BatchNorm1d(7), torch.nn.Buffer(torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return self.norm(x.mul_(2)) + self.calls

    def observe():
        torch.manual_seed(0), random.seed(0)
        model, x = Counting().eval(), torch.randn(2, 7)
        serialized = export(model, x, dynamo=True)
        return serialized, model.calls.item(), x.tolist(), torch.rand(1).item(), random.random()

    with create_context() as context, record_torch(check_outputs=True):
        observed = observe()
    assert observed == observe()
    assert "error" not in Run(context).levels


@pytest.mark.parametrize("name", ["GPT2", "ViT"])
def test_tiny_transformer_passes_at_every_size(name):
    transformers = needs.require_module("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 32} if name == "ViT" else {"vocab_size": 99, "use_cache": False}
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes))
    example = torch.randn(2, 3, 32, 32) if name == "ViT" else torch.randint(3, 90, (2, 8))
    axes = {0: "batch"} if name == "ViT" else {0: "batch", 1: "seq"}
    run = check_dynamo_export(model.eval(), example, dynamic_shapes=(axes,))
    assert (run.texts, run.bag["checks"]["inputSets"]) == ([], 1 + 3 * len(axes))


@pytest.mark.parametrize(("model", "rule_id"), [(Erf, "DIAG122"), (Rectifier, "DIAG121")])
def test_failure_of_torch_verify_is_one_result_at_the_call(model, rule_id):
    options = {"verify": True, "custom_translation_table": create_wrong_translation()}
    result = check_dynamo_export(model().eval(), check_outputs=False, **options).only_result
    assert (result["ruleId"], get_line(result)) == (rule_id, find_line(export, "onnx.export"))


def test_uncaught_error_of_onnxruntime_is_at_the_nodes_line():
    context = create_context()
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"), context, record_torch():
        onnxruntime.InferenceSession(export(Erf().eval(), dynamo=True))
    assert get_line(Run(context).only_result) == find_line(Erf, "torch.erf")


def test_failure_in_an_installed_model_is_at_its_line_with_the_users_call(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages").mkdir()
    (directory / "zoo.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x):\n        return x.reshape(5, 5)\n"
    )
    monkeypatch.syspath_prepend(directory)
    context = create_context()
    with pytest.raises(torch.onnx.OnnxExporterError), context, record_torch():
        export(needs.require_module("zoo").Net().eval(), dynamo=True)
    [error] = [result for result in Run(context).results if result["level"] == "error"]
    assert (get_artifact(error)["uri"][-6:], get_line(error)) == ("zoo.py", 4)
    assert_mentions(get_text(error), "RuntimeError", "[5, 5]")
    [call] = error["relatedLocations"]
    assert call["physicalLocation"]["region"]["startLine"] == find_line(export, "onnx.export")


def test_export_that_the_verifier_rejects_has_a_reproducer(tmp_path):
    def forward(x):
        attributes = {"no_such_attribute": 1}
        return torch.onnx.ops.symbolic("Relu", [x], attributes, dtype=x.dtype, shape=x.shape) + 1

    log_path = tmp_path / "log.sarif"
    with create_context(output=log_path, reproducers=True), record_torch(verify=True):
        export(forward, dynamo=True)
    [error] = (result for result in Run(log_path).results if result["level"] == "error")
    assert "no_such_attribute" in run_reproducer(tmp_path / error["properties"]["reproducer"])
