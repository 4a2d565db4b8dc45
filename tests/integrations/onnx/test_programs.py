import gc
import os
import re

import pytest

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.execution import DEFAULT_SESSION, WORKER
from tests.support import needs
from tests.support.onnx_models import add_weights, parse_model, parse_proto

np = needs.require_module("numpy")
ir = needs.require_module("onnx_ir")
needs.require_module("onnxruntime")
feeds = needs.require_module("diagnostics.integrations.onnx.feeds")
programs = needs.require_module("diagnostics.integrations.onnx.programs")
samples = needs.require_module("diagnostics.integrations.onnx.samples")
snapshots = needs.require_module("diagnostics.integrations.onnx.snapshots")

DOUBLED = "g (float[N,2] x) => (float[N,2] y) { r = Relu(x) y = Add(r, r) }"


def run_model(model, inputs, value_names=(), **settings):
    snapshot = snapshots.Snapshot.from_model(model)
    feed = feeds.create_feed(snapshot.to_proto().graph, inputs)
    return programs.OnnxProgram(snapshot, **settings).run(feed, value_names)


def create_weighted_model(size=1000):
    model = parse_model(
        f"g (float[{size}] x) => (float[{size}] y) <float w = {{0}}> {{ y = Add(x, w) }}"
    )
    weight = model.graph.initializers["w"]
    weight.const_value, weight.shape = ir.tensor(np.ones(size, "float32"), name="original"), None
    return model, weight.const_value


def test_outputs_precede_the_requested_intermediate_values():
    values = run_model(parse_model(DOUBLED), [[[-1, 2]]], value_names=["r", "y"])
    assert [(name, value.tolist()) for name, value in values.items()] == [
        ("y", [[0, 4]]),
        ("r", [[0, 2]]),
    ]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"z": 1}, "'z'"),
        ({}, "'x' (float32[N,2])"),
        ({"x": np.ones((1, 2))}, "float64[1,2]"),
        ({"x": np.ones(2, "float32")}, "float32[2]"),
        ({"x": np.ones((2, 3), "float32")}, "float32[2,3]"),
        ({"x": "text"}, "str"),
        ([1, 2], "2 inputs"),
    ],
)
def test_invalid_input_error_names_the_expected_and_actual_input(inputs, reason):
    with pytest.raises(CheckSkippedError, match=re.escape(reason)):
        run_model(parse_model(DOUBLED), inputs)


def test_session_error_names_the_node_and_prints_nothing(capfd):
    model = parse_model("g (double[1] x) => (double[1] y) { [erf_3] y = Erf(x) }")
    with pytest.raises(SessionError) as caught:
        run_model(model, {"x": [1.0]})
    assert (caught.value.node_name, caught.value.is_unsupported) == ("erf_3", True)
    assert capfd.readouterr() == ("", "")


def test_worker_disables_telemetry_and_reports_an_import_error(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(
        "import os; raise ImportError('switch=' + os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    WORKER.stop()
    try:
        with pytest.raises(CheckSkippedError, match=r"switch=1 \(pip install onnxruntime"):
            run_model(parse_model(DOUBLED), {"x": [[1, 2]]})
    finally:
        WORKER.stop()


def test_float16_overflows_as_onnx_defines_except_in_a_default_session():
    model = parse_model("g (float16[1] x) => (float16[1] y) { s = Mul(x, x) y = Sqrt(s) }")
    assert run_model(model, [[300.0]])["y"] == np.inf
    assert run_model(model, [[300.0]], config=DEFAULT_SESSION)["y"] == 300


def test_ml_dtypes_are_supported_as_inputs_and_outputs():
    graph = "g (bfloat16[2] x) => (float8e4m3fn[2] y) { y = Cast<to=17>(x) }"
    converted = run_model(parse_model(graph, opset=21), [np.array([1.5, -2], "bfloat16")])["y"]
    assert (converted.dtype.name, converted.tolist()) == ("float8_e4m3fn", [1.5, -2])


def test_large_constant_in_a_branch_is_loaded():
    model = parse_model(
        "g (bool c) => (float[N] y) { y = If(c) <then_branch = t () => (float[N] a) "
        "{ a = Constant<value = float[1] {1}>() }, else_branch = e () => (float[N] b) "
        "{ b = Constant<value = float[1] {2}>() }> }"
    )
    constant = model.graph.node(0).attributes["then_branch"].value.node(0)
    constant.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.ones(999, "float32")))
    assert run_model(model, [True])["y"].sum() == 999


def test_dropout_is_random_only_in_training():
    graph = "g (float[1] x) => (float[1] y) <float r = {0.5}, bool t = {?}> { y = Dropout(x,r,t) }"
    assert run_model(parse_model(graph.replace("?", "0")), [[3]])["y"] == 3
    with pytest.raises(CheckSkippedError, match="random operator Dropout"):
        run_model(parse_model(graph.replace("?", "1")), [[3]])


def test_infinite_loop_times_out(monkeypatch):
    monkeypatch.setattr(programs, "_LOOP_TIMEOUT_SECONDS", 0.5)
    model = parse_model(
        'g (bool c, float x) => (float y) { y = Loop("", c, x) <body = b (int64 i, bool go, '
        "float a) => (bool on, float z) { on = Identity(go) z = Neg(a) }> }"
    )
    with pytest.raises(CheckSkippedError, match="ran for more than"):
        run_model(model, [True, 1.0])


def test_generated_inputs_have_zeros_and_negatives_and_respect_related_sizes():
    model = parse_model('g (float[N] a, int64["2*N",M] b) => (float[N] y) { y = Relu(a) }')
    (mixed, zeros), _ = samples.generate_feeds(ir.to_proto(model).graph)
    assert (mixed["a"].shape, mixed["b"].shape) == ((3,), (6, 4))
    assert all(set(np.sign(array).ravel()) == {-1, 0, 1} for array in mixed.values())
    assert not any(array.any() for array in zeros.values())


def test_snapshot_is_unaffected_by_a_later_in_place_edit_of_weights():
    model, tensor = create_weighted_model()
    first = snapshots.Snapshot.from_model(model)
    assert snapshots.Snapshot.from_model(model, first.weights) == first
    tensor.numpy()[777] = 5
    second = snapshots.Snapshot.from_model(model, first.weights)
    feed = {"x": np.zeros(1000, "float32")}
    assert [programs.OnnxProgram(snapshot).run(feed)["y"][777] for snapshot in (first, second)] == [
        1,
        5,
    ]
    assert tensor.name == "original"


def test_restored_model_can_be_edited_without_changing_the_snapshot(tmp_path):
    snapshot = snapshots.Snapshot.from_model(create_weighted_model()[0])
    assert snapshots.Snapshot.from_model(snapshot.restore(), snapshot.weights) == snapshot
    snapshot.restore().graph.initializers["w"].const_value.numpy()[:] = 9
    snapshot.save(tmp_path / "m.onnx")
    assert ir.load(tmp_path / "m.onnx").graph.initializers["w"].const_value.numpy().max() == 1


@needs.posix
def test_weights_are_written_once_to_an_unlinked_file():
    snapshot = snapshots.Snapshot.from_model(create_weighted_model()[0])
    snapshots.Snapshot.from_model(create_weighted_model()[0], snapshot.weights)
    file = snapshot.weights.file
    assert (snapshot.weights.size, os.fstat(file.fileno()).st_nlink) == (4000, 0)
    del snapshot
    gc.collect()
    assert file.closed


def create_program(model):
    return programs.OnnxProgram(snapshots.load_snapshot(model))


@pytest.mark.parametrize(
    "body",
    [
        "s = Add(x, one) y = Sub(s, one)",
        "c = Constant<value = float {1}>() s = Add(x, c) y = Sub(s, c)",
        "i = Cast<to = 7>(one) c = Cast<to = 1>(i) s = Add(x, c) y = Sub(s, c)",
        """t = Greater(one, x) y = If(t) <
            then_branch = a () => (float[1] r) { s = Add(x, one) r = Sub(s, one) },
            else_branch = b () => (float[1] n) { n = Neg(x) }>""",
    ],
    ids=["initializer", "constant", "cast", "subgraph"],
)
def test_precise_run_preserves_a_value_that_float32_absorbs(body):
    program = create_program(
        parse_proto(f"g (float[1] x) => (float[1] y) <float one = {{1}}> {{ {body} }}")
    )
    feed = {"x": np.float32([1e-9])}
    assert program.run(feed)["y"] == 0
    assert program.run_precise(feed).outputs["y"] == pytest.approx(1e-9, rel=1e-6)


def test_node_without_a_float64_kernel_still_shows_its_rounding_error():
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((4, 64, 3, 3), "float32")
    graph = "g (float[1,64,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }"
    program = create_program(add_weights(parse_proto(graph), w=weight))
    feed = {"x": generator.standard_normal((1, 64, 8, 8), "float32")}
    errors = abs(program.run(feed)["y"] - program.run_precise(feed).outputs["y"])
    assert 1e-7 < errors.mean() < 1e-4


def test_float16_model_has_a_precise_run_without_overflow_and_an_optimized_session_has_none():
    program = create_program(
        parse_proto("g (float16[1] x) => (float16[1] y) { s = Mul(x, x) y = Sqrt(s) }")
    )
    feed = {"x": np.float16([300])}
    assert program.run_precise(feed) == ({"y": 300}, True)
    assert programs.OnnxProgram(program.snapshot, DEFAULT_SESSION).run_precise(feed) is None


@pytest.mark.parametrize(
    ("tail", "output_type", "x", "expected"),
    [
        ("Floor(m)", "float", [[1, 1.5, 0]], [True, False, False]),
        ("ArgMax<axis = 1, keepdims = 0>(m)", "int64", [[1, 1, 0], [1, 2, 0]], [True, False]),
    ],
)
def test_alternatives_change_only_the_elements_at_a_boundary(tail, output_type, x, expected):
    model = parse_proto(f"""g (float[N,3] x) => ({output_type}[] y) <float k = {{41}}>
        {{ d = Div(x, k) m = Mul(d, k) y = {tail} }}""")
    program, feed = create_program(model), {"x": np.float32(x)}
    outputs = program.run(feed)
    changes = [other["y"] != outputs["y"] for other in program.run_alternatives(feed, outputs)]
    assert np.any(changes, axis=0).ravel().tolist() == expected


@pytest.mark.parametrize("size", [4, 32], ids=["inline", "external"])
def test_weight_rounding_is_sampled_only_for_recomputed_16_bit_weights(size):
    def count_samples(transform, dtype, type_name):
        weight = np.random.default_rng(0).standard_normal((size, size)).astype(dtype)
        graph = f"g ({type_name}[{size}] x) => ({type_name}[{size}] y) {{ y = MatMul(x, w) }}"
        before = create_program(add_weights(parse_proto(graph), w=weight))
        after = create_program(add_weights(parse_proto(graph), w=transform(weight)))
        pairs = after.sample_weight_rounding(before.snapshot, {"x": weight[0]})
        return sum((first["y"] != second["y"]).any() for first, second in pairs)

    assert count_samples(np.square, "float16", "float16") == 1
    assert count_samples(np.transpose, "float16", "float16") == 0
    assert count_samples(np.square, "float32", "float") == 0


def test_model_key_depends_on_the_computation_and_not_the_serialization(tmp_path):
    def create_model(body="a = Relu(x) b = Neg(x) c = Add(a, b) y = Add(c, w)", value=1):
        model = parse_proto(f"g (float[999] x) => (float[999] y) {{ {body} }}")
        return add_weights(model, w=np.full(999, value, "float32"))

    def get_key(source):
        return snapshots.get_model_key(snapshots.load_snapshot(source))

    key = get_key(create_model())
    needs.require_module("onnx").save(
        create_model(), tmp_path / "m.onnx", save_as_external_data=True
    )
    assert get_key(tmp_path / "m.onnx") == key
    assert get_key(create_model("n = Neg(x) r = Relu(x) s = Add(r, n) y = Add(s, w)")) == key
    assert get_key(create_model("a = Relu(x) b = Neg(x) c = Add(a, a) y = Add(c, w)")) != key
    assert get_key(create_model(value=2)) != key
