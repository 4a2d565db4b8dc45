import gc
import logging
import weakref

import pytest

from diagnostics import format_argument, locate
from diagnostics.integrations.onnx import record_onnx
from tests.support import needs
from tests.support.onnx_models import load_bundled_model, parse_model
from tests.support.recorded import Run, create_context, get_artifact, get_pass_path, get_region

numpy = needs.require_module("numpy")
ir = needs.require_module("onnx_ir")
common = needs.require_module("onnx_ir.passes.common")
optimizer = needs.require_module("onnxscript.optimizer")
format_model = needs.require_module("diagnostics.integrations.onnx.printing").format_model

BRANCHING = """
<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
main (bool c, float[N] x) => (float[N] y) <float[1] w = {1234.5}> {
    [choose] y = If (c) <
        then_branch = yes () => (float[N] a) { [call] a = local.leak <slope = 0.5> (x) },
        else_branch = no () => (float[N] b) { [add] b = Add (x, w) }
    >
}
<domain: "local", opset_import: ["" : 18]>
leak <slope> (x) => (y) { [inner] y = LeakyRelu <alpha: float = @slope> (x) }
"""


class Edit(ir.passes.InPlacePass):
    def __init__(self, edit=lambda model: None, modified_flag=False):
        self.edit, self.modified_flag = edit, modified_flag

    def call(self, model):
        self.edit(model)
        return ir.passes.PassResult(model, self.modified_flag)


def rename_first_node(model):
    model.graph.node(0).name += "x"


def break_node(model):
    model.graph.node("n61").attributes["nonsense"] = ir.AttrInt64("nonsense", 1)


def get_located_line(result, directory):
    lines = (directory / get_artifact(result)["uri"]).read_text().splitlines()
    return lines[get_region(result)["startLine"] - 1]


def test_recording_does_not_change_the_optimized_model():
    def optimize_model():
        model = load_bundled_model("squeezenet")
        common.RemoveInitializersFromInputsPass()(model)
        optimizer.optimize(model)
        return ir.to_proto(model).SerializeToString()

    with create_context(logging.DEBUG) as context, record_onnx(verify=True):
        recorded = optimize_model()
    assert recorded == optimize_model()
    assert {"FoldConstantsPass", "RewritePass"} <= Run(context).statuses.keys()


def test_verifier_does_not_modify_or_reorder_initializers():
    model = ir.from_onnx_text(BRANCHING)
    for name, size in ("big", 1000), ("small", 1):
        tensor = ir.tensor(numpy.zeros(size, "float32"), name="shared")
        model.graph.initializers[name] = ir.Value(name=name, const_value=tensor)
    with create_context() as context, record_onnx(verify=True):
        Edit()(model)
    assert Run(context).results == []
    assert list(model.graph.initializers) == ["w", "big", "small"]
    assert (tensor.name, model.graph.initializers["big"].shape) == ("shared", None)


def test_change_is_detected_from_the_model_and_not_from_the_modified_flag():
    passes = (
        Edit(rename_first_node),
        Edit(modified_flag=True),
        ir.passes.functionalize(Edit(rename_first_node)),
        Edit(),
    )
    with create_context(logging.DEBUG) as context, record_onnx():
        ir.passes.Sequential(*passes)(load_bundled_model("zfnet512"))
    outer = [pass_["changed"] for pass_ in Run(context).passes if pass_.get("parent") == 0]
    assert outer == [True, False, True, False]


def test_change_between_two_passes_is_attributed_to_neither():
    class OuterPass(Edit):
        def call(self, model):
            Edit()(model)
            rename_first_node(model)
            return Edit()(model)

    with create_context(logging.DEBUG) as context, record_onnx():
        ir.passes.Sequential(OuterPass())(load_bundled_model("zfnet512"))
    assert [pass_.get("changed") for pass_ in Run(context).passes] == [None, True, False, False]


def test_model_is_not_printed_at_info(monkeypatch):
    monkeypatch.setattr("diagnostics.integrations.onnx.printing.format_model", None)
    with create_context() as context, record_onnx():
        Edit(rename_first_node)(load_bundled_model("zfnet512"))
    run = Run(context)
    assert (run.statuses, run.notification_texts) == ({"Edit": "ok"}, [])


def test_nested_pass_that_breaks_the_model_is_located_at_the_line_of_the_node(tmp_path):
    pipeline = ir.passes.Sequential(
        ir.passes.Sequential(Edit(break_node)), common.CheckerPass(True)
    )
    context = create_context(output=tmp_path / "log.sarif")
    with pytest.raises(ir.passes.PassError), context, record_onnx(verify=True):
        pipeline(load_bundled_model("squeezenet"))
    run = Run(tmp_path / "log.sarif")
    [error] = [result for result in run.results if result["ruleId"] == "DIAG003"]
    assert get_pass_path(error) == "Sequential/Sequential/Edit"
    assert get_located_line(error, tmp_path).startswith("  n61: Dropout(%r60, ratio=0.5")
    assert run.levels.count("error") == 2


def test_error_is_located_at_the_named_node_and_not_the_first_change(tmp_path):
    with create_context(logging.DEBUG, output=tmp_path / "log.sarif"), record_onnx(verify=True):
        Edit(lambda model: (break_node(model), setattr(model.graph, "name", "g")))(
            load_bundled_model("squeezenet")
        )
    assert "nonsense=1" in get_located_line(Run(tmp_path / "log.sarif").only_result, tmp_path)


def test_repeated_warnings_from_one_line_are_one_result():
    with create_context() as context, record_onnx():
        common.DeduplicateInitializersPass()(load_bundled_model("densenet121"))
    [text] = Run(context).texts
    assert text.endswith("(848 times from this line)")


def test_recording_retains_no_reference_to_the_model():
    class Weights(numpy.ndarray):
        pass

    with create_context(logging.DEBUG), record_onnx(verify=True):
        model, weights = load_bundled_model("squeezenet"), numpy.zeros(4, "float32").view(Weights)
        model.graph.initializers["w"] = ir.Value(name="w", const_value=ir.Tensor(weights))
        reference = weakref.ref(weights)
        with pytest.raises(ir.passes.PassError):
            ir.passes.Sequential(Edit(break_node), Edit(lambda model: 1 / 0))(model)
        del model, weights
        gc.collect()
        assert reference() is None


def test_text_has_one_line_per_node_and_no_weights():
    assert format_model(ir.from_onnx_text(BRANCHING)).splitlines() == [
        "model ir_version=10 opsets=[ai.onnx:18,local:1]",
        "graph main {",
        "  input %c: BOOL[]",
        "  input %x: FLOAT[N]",
        "  initializer %w: FLOAT[1]",
        "  choose: If(%c, then_branch=<graph>, else_branch=<graph>) -> %y: FLOAT[N]",
        "    then_branch {",
        "      call: local::leak(%x, slope=0.5) -> %a: FLOAT[N]",
        "      output %a: FLOAT[N]",
        "    }",
        "    else_branch {",
        "      add: Add(%x, %w) -> %b: FLOAT[N]",
        "      output %b: FLOAT[N]",
        "    }",
        "  output %y: FLOAT[N]",
        "}",
        "function local::leak opsets=[ai.onnx:18] {",
        "  input %x",
        "  inner: LeakyRelu(%x, alpha=@slope) -> %y",
        "  output %y",
        "}",
    ]


def test_summaries_give_shape_and_type_and_never_data():
    model = ir.from_onnx_text(BRANCHING)
    weight = model.graph.initializers["w"]
    with record_onnx():
        summary = format_argument([model.graph.node(0), weight, weight.const_value])
    assert summary == "[Node('choose', If), Value('w', FLOAT[1]), Tensor('w', FLOAT[1])]"


def test_node_is_located_in_the_users_frame_with_its_module_path():
    node = ir.node("Relu", [], name="relu")
    with record_onnx():
        assert (locate(node).uri, locate(node).logical_name) == (None, "relu")
        node.metadata_props["pkg.torch.onnx.name_scopes"] = "['', 'encoder', 'encoder.0', 'relu']"
        node.metadata_props["pkg.torch.onnx.stack_trace"] = (
            'File "/src/outer.py", line 3, in forward\n    return self.encoder(x)\n'
            '  File "/src/model.py", line 12, in forward\n    return self.act(x)\n'
            '  File "/lib/site-packages/torch/nn/act.py", line 9, in forward\n    return relu(x)'
        )
        location = locate(node.outputs[0])
    assert (location.uri, location.line, location.logical_name) == (
        "/src/model.py",
        12,
        "encoder.0",
    )


def test_text_shows_scalar_constants_at_their_definitions_and_uses():
    model = parse_model(
        "g (float x) => (float y) <float eps = {1e-9}>"
        " { [two] c = Constant<value = float {2}>() [clip] y = Clip(x, eps, c) }"
    )
    assert format_model(model).splitlines()[3:6] == [
        "  initializer %eps: FLOAT[] 1e-09",
        "  two: Constant(value=FLOAT[] 2.0) -> %c",
        "  clip: Clip(%x, %eps=1e-09, %c=2.0) -> %y: FLOAT[]",
    ]
