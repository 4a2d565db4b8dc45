import sys
from pathlib import Path

import pytest

from tests.support import needs, programs
from tests.support.onnx_models import parse_proto, set_source_line
from tests.support.recorded import Run
from tests.support.sample_logs import run_cli

np = needs.require_module("numpy")
onnx = needs.require_module("onnx")
needs.require_module("onnxruntime")

MODEL = """g (float[N,4] x) => (float[N,4] y, float[N,4] z) <float k = {2}, float j = {3}> {
    [first] a = Relu(x) [slight] b = Mul(a, k) [gross] c = Mul(b, j) [last] y = Neg(c)
    z = Abs(x) }"""
SCALED = MODEL.replace("{2}", "{2.01}").replace("{3}", "{3.3}")


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(second, *flags, first=MODEL):
        for name, model in ("a.onnx", first), ("b.onnx", second):
            model = parse_proto(model) if isinstance(model, str) else model
            Path(name).write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return run_cli(capsys, "compare", "a.onnx", "b.onnx", *flags)

    return compare


def test_equivalent_models_match(compare):
    status, out, _ = compare(MODEL.replace("Mul(a, k)", "Add(a, a)"), "-o", "log.sarif")
    assert (status, out.splitlines()[-1]) == (0, "The models agree.")
    assert Run("log.sarif").bag["checks"]["agreed"] == 1


def get_reported_nodes():
    return Run("log.sarif").only_result["properties"]["nodes"]


def test_output_errors_and_node_contributions_are_printed(compare):
    np.savez("x.npz", x=np.ones((1, 4), "float32"))
    status, out, _ = compare(SCALED, "--inputs", "x.npz", "-o", "log.sarif")
    rows = [line.split() for line in out.splitlines()]
    assert (status, get_reported_nodes()) == (1, ["gross", "slight"])
    assert ["y", "0.633", "0.633", "0.105", "differs"] in rows
    assert ["z", "0", "0", "0", "agrees"] in rows
    assert ["'gross'", "(Mul)", "0.101", "0.1"] in rows
    assert ["'slight'", "(Mul)", "0.005", "0.005"] in rows


def test_diagnostic_is_located_at_the_node_with_the_largest_contribution(compare):
    assert (
        compare(SCALED, "-o", "log.sarif", first=set_source_line(parse_proto(MODEL), "gross", 4))[0]
        == 1
    )
    result = Run("log.sarif").only_result
    assert result["ruleId"] == "DIAG142"
    assert result["locations"][0]["physicalLocation"]["region"]["startLine"] == 4


def test_min_cosine_accepts_precision_loss_but_not_a_different_function(compare):
    assert compare(SCALED, "--min-cosine", "0.99")[0] == 0
    assert compare(MODEL.replace("Relu", "Abs"), "--min-cosine", "0.99")[0] == 1


def test_rtol_determines_the_exit_status(compare):
    assert [compare(SCALED, "--rtol", rtol)[0] for rtol in ("0.2", "0.05")] == [0, 1]


def test_inputs_are_cast_for_a_float16_model(compare):
    float16_model = parse_proto("g (float16[N,4] x) => (float16[N,4] y) { y = Tanh(x) }")
    float32_model = "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }"
    assert compare(float16_model, first=float32_model)[0] == 1
    status, out, _ = compare(float16_model, "--atol", "0.002", first=float32_model)
    assert (status, "floating-point type: x, y" in out) == (0, True)


def test_float16_overflow_outranks_earlier_rounding_error(compare):
    float32_model = (
        """g (float[9] x) => (float[9] y) { t = Exp(x) [grow] e = Exp(t) y = Sqrt(e) }"""
    )
    np.savez("x.npz", x=np.linspace(0.1, 2.5, 9, dtype="float32"))
    compare(
        float32_model.replace("float", "float16"),
        "--inputs",
        "x.npz",
        "-o",
        "log.sarif",
        first=float32_model,
    )
    assert get_reported_nodes()[0] == "grow"


def test_relu_replaced_by_quantization_has_a_small_error(compare):
    first = "g (float[64] x) => (float[64] y) { t = Tanh(x) [relu] r = Relu(t) y = Neg(r) }"
    second = """g (float[64] x) => (float[64] y) <float s = {0.004}, uint8 z = {0}>
        { r = Tanh(x) q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z) y = Neg(d) }"""
    lines = compare(second, first=first)[1].splitlines()
    [row] = [line.split() for line in lines if line.startswith("'relu'")]
    assert float(row[-1]) < 0.01


def test_generated_inputs_match_the_model_with_static_shapes(compare):
    assert compare(MODEL.replace("N", "9").replace("9eg", "Neg"))[0] == 0


def test_different_output_shape_or_count_is_a_mismatch(compare):
    first = "g (float[2] x) => (float[2] y, float[2] z) { y = Relu(x) z = Neg(x) }"
    assert compare("g (float[2] x) => (float[2] y) { y = Relu(x) }", first=first)[0] == 1
    longer = "g (float[2] x) => (float[4] y, float[2] z) { y = Concat<axis=0>(x, x) z = Neg(x) }"
    assert compare(longer, first=first)[0] == 1


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (b"", "b.onnx: not an ONNX model (it is empty)"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (parse_proto(MODEL).SerializeToString()[:60], "b.onnx: not an ONNX model (it is truncated"),
        (MODEL.replace("x", "w"), "a.onnx takes 'x', but b.onnx takes 'w'"),
        (MODEL.replace("4] x", "5] x"), "'x' is float32[N,4] in a.onnx, but float32[N,5] in b"),
        (MODEL.replace("Relu", "other.Relu"), "b.onnx: cannot be compared: onnxruntime cannot"),
        (MODEL.replace("Relu", "RandomNormalLike"), "the random operator RandomNormalLike"),
    ],
    ids=["empty", "pointer", "truncated", "names", "shapes", "operator", "random"],
)
def test_inconclusive_comparison_names_the_cause(compare, second, cause):
    status, out, err = compare(second, "-o", "log.sarif")
    assert (status, out, cause in err) == (2, "", True), err
    assert Run("log.sarif").bag["checks"]["unchecked"] == 1


def test_error_for_incompatible_inputs_names_their_file(compare):
    np.savez("x.npz", other=np.ones(4))
    status, _, err = compare(MODEL, "--inputs", "x.npz")
    assert (status, err.startswith("x.npz: the model has no input 'other'")) == (2, True)


def test_error_names_the_missing_external_data_file(compare):
    model = parse_proto(MODEL)
    model.graph.initializer[0].external_data.add(key="location", value="b.onnx.data")
    status, _, err = compare(model)
    assert (status, "b.onnx.data" in err) == (2, True)


def test_log_never_overwrites_a_model(compare):
    assert compare(MODEL, "-o", "b.onnx")[0] == 2
    assert onnx.load("b.onnx") == parse_proto(MODEL)


def test_diff_of_models_suggests_compare(capsys):
    status, _, err = run_cli(capsys, "diff", "a.onnx", "b.onnx")
    assert (status, "diagnostics compare a.onnx b.onnx" in err) == (2, True)


def test_help_imports_neither_onnx_nor_numpy():
    process = programs.run_command(
        sys.executable, "-X", "importtime", "-m", "diagnostics", "compare", "-h"
    )
    assert (process.returncode, "onnx" in process.stderr, "numpy" in process.stderr) == (
        0,
        False,
        False,
    )


def test_reproducer_is_written_next_to_the_log(compare):
    assert compare(SCALED, "--reproducers")[0::2] == (2, "--reproducers requires -o\n")
    assert compare(SCALED, "--reproducers", "-o", "log.sarif")[0] == 1
    directory = Path(Run("log.sarif").only_result["properties"]["reproducer"])
    assert directory.parent.name == "log.sarif.reproducers"
    assert list(directory.glob("*.py"))
