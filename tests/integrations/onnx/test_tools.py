import contextlib
import functools

import pytest

from tests.support import needs
from tests.support.onnx_models import (
    create_options,
    create_session,
    get_counts,
    get_culprits,
    get_rule_ids,
    parse_proto,
    record_checks,
    replace_operator,
    run_reproducer,
    set_source_line,
)
from tests.support.recorded import get_region

np = needs.require_module("numpy")
onnx = needs.require_module("onnx")
needs.require_module("onnxruntime")
onnxoptimizer = needs.require_module("onnxoptimizer")

SIMPLE_GRAPH = "g (float[N,3] x) => (float[N,3] y) { a = Identity(x) b = Relu(a) y = Neg(b) }"
# onnxoptimizer 0.4.2 moves the zeros into MaxPool, which pads with minus infinity.
POOL = """g (float[1,1,4,4] x) => (float[1,1,3,3] y) <int64[8] p = {0, 0, 1, 1, 0, 0, 1, 1}> {
    a = Abs(x) n = Neg(a) [pad] b = Pad(n, p)
    [pool] y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b) }"""


@pytest.fixture
def _require_pool_bug():
    """onnxoptimizer's passes are native code, into which no fault can be injected."""
    session = create_session(onnxoptimizer.optimize(parse_proto(POOL)), create_options(0))
    if session.run(None, {"x": np.ones((1, 1, 4, 4), "float32")})[0][0, 0, 0, 0] == 0:
        pytest.skip("onnxoptimizer has fixed this bug")


@pytest.mark.usefixtures("_require_pool_bug")
@pytest.mark.parametrize("fixed_point", [False, True])
def test_onnxoptimizer_fault_is_attributed_to_its_pass_and_source_line(fixed_point):
    model, outputs = set_source_line(parse_proto(POOL), "pad", 9), []
    run = record_checks(lambda: outputs.append(onnxoptimizer.optimize(model, None, fixed_point)))
    assert (get_culprits(run), get_region(run.only_result)["startLine"]) == (
        ["fuse_pad_into_pool"],
        9,
    )
    assert outputs == [onnxoptimizer.optimize(model, None, fixed_point)]


def test_skip_setting_applies_to_the_passes_of_onnxoptimizer(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_SKIP", "eliminate_identity")
    passes, outputs = ["eliminate_identity", "eliminate_deadend"], []
    record_checks(
        lambda: outputs.append(
            onnxoptimizer.optimize(model=parse_proto(SIMPLE_GRAPH), passes=passes)
        )
    )
    assert outputs[0].graph.node[0].op_type == "Identity"


def test_without_a_check_a_tool_is_only_timed():
    run = record_checks(lambda: onnxoptimizer.optimize(parse_proto(POOL)), check_outputs=False)
    assert (run.results, run.statuses) == ([], {"onnxoptimizer.optimize": "ok"})


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize(("package", "function"), [("onnxslim", "slim"), ("onnxsim", "simplify")])
def test_tool_is_checked_as_one_pass_even_if_it_edits_its_input(
    package, function, is_faulty, monkeypatch
):
    module = needs.require_module(package)
    original = getattr(module, function)
    if is_faulty:
        monkeypatch.setattr(module, function, lambda model: original(replace_operator(model)))
    run = record_checks(lambda: getattr(module, function)(parse_proto(SIMPLE_GRAPH)))
    assert list(run.statuses) == [f"{package}.{function}"]
    assert get_counts(run) == ((0, 1, 0) if is_faulty else (1, 0, 0))


def test_slimming_a_file_in_place_to_fixed_shapes_is_checked(tmp_path):
    onnxslim = needs.require_module("onnxslim")
    onnx.save(parse_proto(SIMPLE_GRAPH), path := str(tmp_path / "model.onnx"))
    run = record_checks(lambda: onnxslim.slim(path, path, input_shapes=["x:7,3"]))
    assert (run.results, get_counts(run)) == ([], (1, 0, 0))


def test_requested_semantic_change_is_reported_as_unchecked():
    onnxslim = needs.require_module("onnxslim")
    run = record_checks(lambda: onnxslim.slim(parse_proto(SIMPLE_GRAPH), outputs=["b"]))
    assert get_counts(run) == (0, 0, 1)


def test_verify_reports_a_tool_that_breaks_the_model(monkeypatch):
    def optimize(model, passes=None, fixed_point=False):
        return replace_operator(model, new="NoSuchOperator")

    monkeypatch.setattr(onnxoptimizer, "optimize", optimize)
    run = record_checks(lambda: onnxoptimizer.optimize(parse_proto(SIMPLE_GRAPH)), verify=True)
    assert get_rule_ids(run) == ["DIAG003"]


def record_faulty_optimizer(edit, graph, monkeypatch, tmp_path, **settings):
    """Return the reproducer's directory of an optimizer that calls `edit(model)`."""
    monkeypatch.setattr(
        onnxoptimizer, "optimize", lambda model, passes=None, fixed_point=False: edit(model)
    )

    def optimize():
        with contextlib.suppress(ZeroDivisionError):
            onnxoptimizer.optimize(parse_proto(graph))

    options = {"reproducers": True, "output": tmp_path / "log.sarif"}
    result = record_checks(optimize, options=options, **settings).only_result
    [directory] = (tmp_path / "log.sarif.reproducers").iterdir()
    assert directory == tmp_path / result["properties"]["reproducer"]
    return directory


def test_tool_that_breaks_the_model_has_a_minimized_reproducer(monkeypatch, tmp_path):
    edit = functools.partial(replace_operator, new="NoSuchOperator")
    directory = record_faulty_optimizer(edit, SIMPLE_GRAPH, monkeypatch, tmp_path, verify=True)
    assert onnx.load(directory / "input.onnx").graph.node[1].op_type == "Relu"
    assert len(onnx.load(directory / "model.onnx").graph.node) < 3
    assert "NoSuchOperator" in run_reproducer(directory)


def test_input_of_a_tool_that_raises_is_saved(monkeypatch, tmp_path):
    directory = record_faulty_optimizer(lambda model: 1 / 0, SIMPLE_GRAPH, monkeypatch, tmp_path)
    assert len(onnx.load(directory / "input.onnx").graph.node) == 3


@pytest.mark.parametrize("kind", ["sequence", "bfloat16"])
def test_reproducer_supports_inputs_that_npz_cannot_store(kind, monkeypatch, tmp_path):
    values = np.float32([-1, 2, -3])
    graph, inputs = {
        "sequence": (
            "g (seq(float[3]) x) => (float[3] y) { a = ConcatFromSequence<axis=0>(x) y = Relu(a) }",
            [values],
        ),
        "bfloat16": (
            "g (bfloat16[3] x) => (bfloat16[3] y) "
            "{ a = Cast<to=1>(x) b = Relu(a) y = Cast<to=16>(b) }",
            values.astype("bfloat16"),
        ),
    }[kind]
    # Without the candidate of only the changed node, the script has the model's own interface.
    monkeypatch.setattr("diagnostics.integrations.onnx.differences.ModelDiff.value_name", None)
    directory = record_faulty_optimizer(
        replace_operator, graph, monkeypatch, tmp_path, inputs={"x": inputs}
    )
    assert (directory / "inputs.pkl").exists()
    assert "The outputs differ" in run_reproducer(directory)
