"""A session is checked against the passes and tools that produced its model."""

import functools
import logging

import pytest

from tests.support import needs
from tests.support.onnx_models import (
    add_weights,
    create_session,
    get_counts,
    get_culprits,
    get_rows,
    get_rule_ids,
    parse_model,
    parse_proto,
    record_checks,
    replace_operator,
)
from tests.support.onnx_passes import EPSILON, Edit, drop_epsilon_rule, rename_first_node
from tests.support.recorded import get_pass_path

np = needs.require_module("numpy")
onnx = needs.require_module("onnx")
ir = needs.require_module("onnx_ir")
ort = needs.require_module("onnxruntime")
onnxslim = needs.require_module("onnxslim")
rewriter = needs.require_module("onnxscript.rewriter")
quantization = needs.require_module("onnxruntime.quantization")
float16 = needs.require_module("onnxruntime.transformers.float16")
transformers = needs.require_module("onnxruntime.transformers.optimizer")

SESSION = "onnxruntime.InferenceSession"
LOSSY_SESSION = f"{SESSION} of lossy.onnx"
GENERATOR = np.random.default_rng(0)
WEIGHTS = {name: GENERATOR.standard_normal((32, 32), "float32") for name in ("w", "v")}
FEED = {"x": GENERATOR.standard_normal((4, 32), "float32")}


class CalibrationReader:
    def __init__(self, *feeds):
        self.get_next = functools.partial(next, iter(feeds), None)


@pytest.fixture(autouse=True)
def _save_model(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.ERROR)
    model = parse_proto("""g (float[N,32] x) => (float[N,32] y)
        { i = Identity(x) [first] h = MatMul(i, w) [act] r = Relu(h) [second] y = MatMul(r, v) }""")
    del model.opset_import[1:]
    onnx.save(add_weights(model, **WEIGHTS), "source.onnx")


def convert_by_method(source, target):
    model = transformers.OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(target)


def quantize_to_int4(source, target):
    module = needs.require_module("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = module.MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(target, True)


TOOLS = {
    "quantize_dynamic": lambda *paths: quantization.quantize_dynamic(*paths, reduce_range=True),
    "quantize_static": lambda *paths: quantization.quantize_static(*paths, CalibrationReader(FEED)),
    "MatMulNBitsQuantizer": quantize_to_int4,
    "convert_float_to_float16": convert_by_method,
}


def run_file(path, feed=FEED):
    return ort.InferenceSession(path).run(None, feed)


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.parametrize("name", TOOLS)
def test_lossy_tool_reports_its_cosine_and_fails_below_min_cosine(name, is_run):
    def deploy():
        TOOLS[name]("source.onnx", "lossy.onnx")
        if is_run:
            run_file("lossy.onnx")

    run = record_checks(deploy)
    rows = get_rows(run)
    assert (get_culprits(run), get_counts(run)[2]) == ([], 0)
    assert 0.9 < rows[f"onnxruntime.{name}"]["cosine"] < 1
    # A calibration run does not count.
    totals = {key: row["total"] for key, row in rows.items() if key.startswith(SESSION)}
    totals.pop(f"{LOSSY_SESSION} (approximate kernels)", None)
    assert totals == ({LOSSY_SESSION: 1} if is_run else {})
    [error] = [
        result
        for result in record_checks(deploy, min_cosine=1).results
        if get_pass_path(result) != SESSION
    ]
    origin = "call" if is_run else "example" if name == "quantize_static" else "generated"
    assert (get_pass_path(error), error["properties"]["inputs"]) == (f"onnxruntime.{name}", origin)


def test_lossy_tool_names_the_largest_contributor_and_not_the_clamped_mask():
    model = parse_proto("""g (float[1,4] x, float[1,4] padding) => (float[1,4] y)
        <float lowest = {-3e38}, float scale = {1024}> {
        [mask] bias = Mul(padding, lowest) masked = Add(x, bias) weights = Softmax(masked)
        hidden = Mul(weights, scale) [square] squared = Mul(hidden, hidden)
        variance = ReduceMean(squared) deviation = Sqrt(variance) y = Div(hidden, deviation) }""")
    feed = {"x": np.float16([[2, 0, 1, 0]]), "padding": np.float16([[0, 0, 0, 1]])}
    run = record_checks(
        lambda: create_session(float16.convert_float_to_float16(model)).run(None, feed)
    )
    assert run.results[0]["properties"]["nodes"] == ["square"]


def test_tool_that_makes_the_model_fail_to_run_is_named_with_the_node(monkeypatch):
    def transpose_input(model_input, model_output):
        model = onnx.load(model_input)
        model.graph.node[0].op_type = "Transpose"
        onnx.save(model, model_output)

    def deploy():
        quantization.quantize_dynamic("source.onnx", "lossy.onnx")
        with pytest.raises(Exception, match="MatMul"):
            run_file("lossy.onnx")

    transpose_input.__name__ = "quantize_dynamic"
    monkeypatch.setattr(quantization, "quantize_dynamic", transpose_input)
    result = record_checks(deploy).only_result
    assert result["properties"]["culprit"] == "onnxruntime.quantize_dynamic"
    assert "first" in str(result["locations"][0]["logicalLocations"])


@pytest.mark.parametrize("faulty_name", [None, "onnxslim.slim", "onnxruntime.optimize_model"])
def test_fault_in_a_chain_is_attributed_to_its_stage(faulty_name, monkeypatch):
    def inject_fault(owner, attribute):
        """The fault is too small for the cosine of the lossy stage after it."""
        original = getattr(owner, attribute)

        def run_faulty(model, *args):
            return original(replace_operator(model, new="LeakyRelu"), *args)

        monkeypatch.setattr(owner, attribute, run_faulty)

    def deploy():
        fused = transformers.optimize_model(onnxslim.slim(onnx.load("source.onnx")), opt_level=1)
        fused.save_model_to_file("fused.onnx", use_external_data_format=True)
        TOOLS["quantize_dynamic"]("fused.onnx", "lossy.onnx")
        run_file("lossy.onnx")

    if faulty_name == "onnxslim.slim":
        inject_fault(onnxslim, "slim")
    elif faulty_name is not None:
        inject_fault(transformers, "optimize_by_fusion")
    run = record_checks(deploy, generate_inputs=False)
    assert (get_culprits(run), get_counts(run)[2]) == ([faulty_name] * bool(faulty_name), 0)
    if faulty_name is None:
        assert {"onnxslim.slim", "onnxruntime.quantize_dynamic", LOSSY_SESSION} <= get_rows(
            run
        ).keys()


@pytest.mark.parametrize(
    "settings", [{"inputs": {"x": np.ones(3, "f")}}, {"generate_inputs": False}]
)
def test_real_inputs_find_the_rule_that_the_first_check_missed(settings):
    def deploy():
        model = parse_model(EPSILON)
        for pass_ in (
            Edit(rename_first_node),
            rewriter.RewritePass([drop_epsilon_rule]),
            Edit(rename_first_node),
        ):
            pass_(model)
        create_session(ir.to_proto(model)).run(None, {"x": np.float32([1, 0, 2])})

    result = record_checks(deploy, **settings).only_result
    assert (result["properties"]["culprit"], result["properties"]["inputs"]) == (
        "drop_epsilon",
        "call",
    )


def test_tool_whose_result_never_runs_is_unchecked_without_generated_inputs():
    run = record_checks(
        lambda: TOOLS["quantize_dynamic"]("source.onnx", "lossy.onnx"), generate_inputs=False
    )
    assert get_rule_ids(run) == ["DIAG007", "DIAG009"]
    assert run.results[0]["properties"]["passes"] == ["onnxruntime.quantize_dynamic"]


@pytest.mark.parametrize(
    ("mask_name", "is_run", "rule_ids"),
    [
        ("attention_mask", True, []),
        ("signs", True, ["DIAG006"]),
        ("signs", False, ["DIAG007", "DIAG009"]),
    ],
)
def test_lossy_stage_does_not_fail_on_padded_or_generated_tokens(
    mask_name, is_run, rule_ids, monkeypatch
):
    graph = f"""g (float[1,8,4] x, int64[1,8] {mask_name}) => (float[1,8,4] y)
        <int64[1] axes = {{2}}, float half = {{0.5}}> {{
        u = Unsqueeze({mask_name}, axes) c = Cast<to = 1>(u) d = Sub(c, half) s = Sign(d)
        a = Abs(x) y = Sqrt(a) }}"""
    model = parse_proto(graph)
    onnx.save(model, "source.onnx")
    model.graph.node[-1].output[0] = "root"
    model.graph.node.append(onnx.helper.make_node("Mul", ["root", "s"], ["y"]))
    feed = {"x": np.ones((1, 8, 4), "float32"), mask_name: np.int64([[1] + [0] * 7])}

    def quantize_dynamic(model_input, model_output):
        """The result is negated wherever the integer input is 0."""
        onnx.save(model, model_output)

    def deploy():
        quantization.quantize_dynamic("source.onnx", "lossy.onnx")
        if is_run:
            run_file("lossy.onnx", feed)

    monkeypatch.setattr(quantization, "quantize_dynamic", quantize_dynamic)
    assert get_rule_ids(record_checks(deploy)) == rule_ids


@pytest.mark.parametrize("is_run", [False, True])
@pytest.mark.parametrize("is_tool", [False, True])
def test_stage_that_rejects_generated_inputs_is_checked_by_a_session(is_tool, is_run):
    graph = """g (float[N] x) => (float[7] y) <int64[1] size = {7}>
        { i = Identity(x) y = Reshape(i, size) }"""

    def deploy():
        if is_tool:
            model = needs.require_module("onnxoptimizer").optimize(parse_proto(graph))
        else:
            model = ir.to_proto(
                ir.passes.common.IdentityEliminationPass()(parse_model(graph)).model
            )
        session = create_session(model)
        for _ in range(3 * is_run):
            session.run(None, {"x": np.ones(7, "float32")})

    run = record_checks(deploy)
    assert get_rule_ids(run) == ([] if is_run else ["DIAG007", "DIAG009"])
    if is_run:
        assert [(row["checked"], row["total"]) for row in get_rows(run).values()] == [(2, 3)] * 2


def test_fused_model_is_recognized_after_its_save_adds_an_opset_import(monkeypatch):
    def fuse(model, *args):
        model.graph.node[2].op_type, model.graph.node[2].domain = "Gelu", "com.microsoft"
        return transformers.OnnxModel(model)

    def deploy():
        transformers.optimize_model("source.onnx", opt_level=0).save_model_to_file("fused.onnx")
        run_file("fused.onnx")

    monkeypatch.setattr(transformers, "optimize_by_fusion", fuse)
    properties = record_checks(deploy).only_result["properties"]
    assert (properties["culprit"], properties["inputs"]) == ("onnxruntime.optimize_model", "call")
