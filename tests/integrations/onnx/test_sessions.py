"""Checks of sessions. A fault cannot be injected into onnxruntime's optimizers.

So these tests use an optimizer that changes outputs by design, or are skipped once their bug is
fixed.
"""

import gc
import os
import platform
import threading
import warnings

import pytest

from diagnostics.core.recorder import get_recorder
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx import record_onnx
from diagnostics.integrations.onnx.execution import WORKER
from tests.support import needs, programs
from tests.support.onnx_models import (
    DOUBLE_QUANTIZED,
    DOUBLE_QUANTIZED_INPUT,
    add_weights,
    create_options,
    create_session,
    format_import_blocker,
    get_counts,
    get_culprits,
    get_rows,
    get_rule_ids,
    parse_proto,
    record_checks,
    set_source_line,
)
from tests.support.recorded import Run, create_context, get_region

np = needs.require_module("numpy")
onnx = needs.require_module("onnx")
ort = needs.require_module("onnxruntime")
snapshots = needs.require_module("diagnostics.integrations.onnx.snapshots")
optimizers = needs.require_module("diagnostics.integrations.onnx.sessions.optimizers")
default_session = needs.require_module("diagnostics.integrations.onnx.sessions.default_session")

SESSION, REMOVER = "onnxruntime.InferenceSession", "DoubleQDQPairsRemover"
SIMPLE_GRAPH = "g (float[N] x) => (float[N] y, float[N] z) { y = Relu(x) z = Neg(x) }"
NORM = """g (float[2,2] x) => (float[2,2] y) <float two = {2}, float e = {1e-5},
    float[2] w = {1, 2}, float[2] b = {3, 4}> {
    [mean] m = ReduceMean<axes = [-1], keepdims = 0>(x) c = Sub(x, m) p = Pow(c, two)
    v = ReduceMean<axes = [-1], keepdims = 0>(p) a = Add(v, e) s = Sqrt(a) n = Div(c, s)
    k = Mul(n, w) [shift] y = Add(k, b) }"""
FEED = {"x": np.float32(DOUBLE_QUANTIZED_INPUT)}


def require_upstream_bug(model, feed):
    """Skip the test unless the optimized session fails, or differs from the unoptimized one."""
    expected = create_session(model, create_options(0)).run(None, feed)
    try:
        actual = create_session(model).run(None, feed)
    except Exception:
        return
    if np.allclose(actual, expected):
        pytest.skip("onnxruntime has fixed this bug")


def check_session(model, feed=FEED, *args, **kwargs):
    return record_checks(lambda: create_session(model, *args, **kwargs).run(None, feed))


@pytest.mark.parametrize(("mode", "checked_count"), [("first", 1), ("sampled", 3), ("all", 7)])
def test_mode_selects_the_runs_and_all_are_counted(mode, checked_count):
    def run_session():
        session = create_session(SIMPLE_GRAPH)
        for _ in range(7):
            assert session.run(["z"], FEED)[0].tolist() == (-FEED["x"]).tolist()

    run = record_checks(run_session, check_calls=mode)
    row = get_rows(run)[SESSION]
    assert (run.results, row["checked"], row["total"]) == ([], checked_count, 7)


def test_each_model_has_its_own_coverage_row(tmp_path, monkeypatch):
    monkeypatch.setattr("diagnostics.integrations.onnx.sessions.names._MAX_NAMED_MODELS", 4)
    operators = "Neg", "Abs", "Sin", "Cos", "Exp"
    models = [parse_proto(SIMPLE_GRAPH.replace("Neg", operator)) for operator in operators]

    def run_sessions():
        for model in models[:2]:
            onnx.save(model, tmp_path / "net.onnx")
            ort.InferenceSession(tmp_path / "net.onnx").run(None, FEED)
        for model in models[1:]:
            create_session(model).run(None, FEED)

    rows = get_rows(record_checks(run_sessions))
    assert {name: row["checked"] for name, row in rows.items()} == {
        f"{SESSION} of net.onnx": 1,
        f"{SESSION} of net.onnx #2": 2,
        SESSION: 1,
        f"{SESSION} of model #2": 1,
        f"{SESSION} of other models": 1,
    }


def test_first_run_with_new_shapes_is_checked():
    def run_session():
        session = create_session(SIMPLE_GRAPH)
        for size in 1, 1, 2:
            session.run(None, {"x": np.ones(size, "float32")})

    assert get_counts(record_checks(run_session)) == (3, 0, 0)


def test_fault_that_appears_after_a_warm_up_run_is_one_error():
    def run_session():
        session = create_session(DOUBLE_QUANTIZED)
        for scale in 0, 1, 1, 1:
            session.run(None, {"x": FEED["x"] * scale})

    assert get_culprits(record_checks(run_session)) == [REMOVER]


def test_session_is_not_recorded_without_check_outputs():
    run = record_checks(
        lambda: create_session(DOUBLE_QUANTIZED).run(None, FEED), check_outputs=False
    )
    assert (run.results, run.passes) == ([], [])


def test_session_from_before_the_block_is_checked_inside_it_and_not_after_it():
    session = create_session(DOUBLE_QUANTIZED)
    with create_context() as context, record_onnx():
        session.run(None, {"x": FEED["x"] * 0})
        with record_onnx(check_outputs=True):
            session.run(None, {"x": FEED["x"] * 0})
        session.run(None, FEED)
    assert (Run(context).results, get_rows(Run(context))[SESSION]["total"]) == ([], 1)


def test_mismatch_names_the_optimizer_and_the_line_and_the_outputs_are_unchanged():
    model, outputs = set_source_line(parse_proto(DOUBLE_QUANTIZED), "coarse", 7), []
    result = record_checks(
        lambda: outputs.extend(create_session(model).run(None, FEED))
    ).only_result
    assert outputs[0].tolist() == create_session(model).run(None, FEED)[0].tolist()
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG140", REMOVER)
    assert (get_region(result)["startLine"], result["properties"]["inputs"]) == (7, "call")


@pytest.mark.parametrize("is_entry", [False, True])
def test_both_workarounds_preserve_user_settings_and_avoid_the_fault(is_entry):
    key = "optimization.disable_specified_optimizers"
    options = create_options(**{key: "ConstantFolding;GeluFusionL1"}) if is_entry else None
    disabled = None if is_entry else iter(["ConstantFolding", "GeluFusionL1"])
    run = check_session(DOUBLE_QUANTIZED, FEED, options, disabled_optimizers=disabled)
    names, entries = map(
        run.only_result["properties"].get, ("disabledOptimizers", "sessionConfigEntries")
    )
    assert names == ["ConstantFolding", "GeluFusionL1", REMOVER]
    assert check_session(DOUBLE_QUANTIZED, disabled_optimizers=names).results == []
    assert check_session(DOUBLE_QUANTIZED, FEED, create_options(**entries)).results == []


def test_set_providers_enables_the_disabled_optimizers_again():
    def run_session():
        session = create_session(DOUBLE_QUANTIZED, disabled_optimizers=[REMOVER])
        session.run(None, FEED)
        session.set_providers(["CPUExecutionProvider"])
        session.run(None, FEED)

    assert get_culprits(record_checks(run_session)) == [REMOVER]


@pytest.mark.parametrize("tail", ["[shift] y = Add(k, b)", "t = Add(k, b) y = Round(t)"])
def test_optimizers_that_must_be_disabled_together_are_found(tail):
    model = set_source_line(parse_proto(NORM.replace("[shift] y = Add(k, b)", tail), 17), "mean", 3)
    require_upstream_bug(model, feed := {"x": np.float32([[1, 4], [9, 3]])})
    result = check_session(model, feed).only_result
    names = result["properties"]["disabledOptimizers"]
    assert (names[0], len(names) > 1) == ("LayerNormFusionL1", True)
    assert get_region(result)["startLine"] == 3
    assert get_counts(check_session(model, feed, disabled_optimizers=names)) == (1, 0, 0)


@pytest.mark.parametrize(
    ("graph", "feed", "culprit"),
    [
        (
            """g (double[2] x, double[2] d) => (double[2] y) <double one = {1}>
            { c = Cast<to = 11>(x) r = Div(one, d) [fault] y = Mul(r, c) }""",
            {"x": np.ones(2), "d": np.ones(2)},
            "DivMulFusion",
        ),
        (
            """g (double[2] x) => (double[2] y) <double low = {-1}, double high = {1}>
            { a = Neg(x) r = Relu(a) [fault] c = Clip(r, low, high) n = Neg(c) y = Abs(n) }""",
            {"x": np.ones(2)},
            "FuseReluClip",
        ),
        (
            """g (float[B,N,2] x, float[B,N,2] z) => (float[B,N,2] y) <float[2] w = {1, 2}>
            { [fault] a = Add(x, z) y = LayerNormalization(a, w, w) }""",
            {"x": np.ones((1, 1, 2), "float32"), "z": np.ones((1, 3, 2), "float32")},
            "SkipLayerNormFusion",
        ),
    ],
    ids=["invalid-graph", "optimizer-throws", "fused-node-fails"],
)
def test_failure_that_an_optimizer_causes_is_located_and_still_raised(
    graph, feed, culprit, tmp_path
):
    require_upstream_bug(model := set_source_line(parse_proto(graph), "fault", 6), feed)

    def run_session():
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            create_session(model).run(None, feed)

    options = {"reproducers": True, "output": tmp_path / "log.sarif"}
    result = record_checks(run_session, options=options).only_result
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG141", culprit)
    assert get_region(result)["startLine"] == 6
    assert (tmp_path / result["properties"]["reproducer"] / "reproduce.py").exists()


def test_invalid_arguments_are_not_reported_and_the_next_run_is_checked():
    def run_session():
        for source in "missing.onnx", b"no model", 7:
            with pytest.raises(Exception, match=r"NO_SUCHFILE|PROTOBUF|Unable to load"):
                ort.InferenceSession(source)
        session = create_session(SIMPLE_GRAPH)
        for feed in {}, {"x": np.int64([1])}, None:
            with pytest.raises(Exception, match=r"missing|INVALID_ARGUMENT|keys"):
                session.run(None, feed)
        session.run(output_names=None, input_feed={"x": [1.0, 2.0, 3.0]})

    run = record_checks(run_session, check_calls="first")
    assert (run.results, run.notification_texts, get_counts(run)) == ([], [], (1, 0, 0))


def test_session_is_checked_at_its_configured_optimization_level():
    assert get_counts(check_session(DOUBLE_QUANTIZED, FEED, create_options(0))) == (1, 0, 0)


def test_difference_that_no_optimizer_causes_is_not_attributed_to_one():
    options, weight = create_options(), ort.OrtValue.ortvalue_from_numpy(np.float32([9] * 4))
    options.add_initializer("w", weight)
    graph = "g (float[4] x) => (float[4] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }"
    assert get_rule_ids(check_session(graph, FEED, options)) == ["DIAG007", "DIAG009"]


def test_random_model_is_not_checked():
    graph = "g (float[4] x) => (float[4] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    assert get_rule_ids(check_session(graph)) == ["DIAG007", "DIAG009"]


def test_infinite_output_on_real_inputs_counts_as_checked():
    graph = "g (float[1] x) => (float[1] y) { y = Log(x) }"
    assert get_counts(check_session(graph, {"x": np.float32([0])})) == (1, 0, 0)


def test_float16_overflow_that_onnxruntime_avoids_is_not_a_mismatch():
    graph = "g (float16[2] x) => (float16[2] y) { s = Mul(x, x) y = Sqrt(s) }"
    assert check_session(graph, {"x": np.float16([300, 2])}).results == []


@pytest.mark.parametrize("is_bytes", [False, True])
def test_files_are_checked_as_they_were_when_the_session_loaded_them(is_bytes, tmp_path):
    model = parse_proto("g (float[1] x) => (float[999] y) { y = Add(x, w) }")
    path = tmp_path / "model.onnx"
    onnx.save(add_weights(model, w=np.ones(999, "float32")), path, save_as_external_data=True)
    entries = {"session.model_external_initializers_file_folder_path": str(tmp_path)}

    def run_session():
        arguments = (path.read_bytes(), create_options(**entries)) if is_bytes else (path,)
        session = ort.InferenceSession(*arguments)
        onnx.save(parse_proto(SIMPLE_GRAPH), path)
        session.run(None, {"x": np.float32([1])})

    assert get_counts(record_checks(run_session)) == (1, 0, 0)


def run_with_values(session, array):
    value = ort.OrtValue.ortvalue_from_numpy(array)
    return session.run_with_ort_values(None, {"x": value})[0].numpy()


def run_with_vector(session, array):
    native = ort.capi.onnxruntime_pybind11_state
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    device = ort.OrtDevice.make("cpu", 0)._get_c_device()
    session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [device])
    return fetches[0].numpy()


def run_async(session, array):
    outputs, is_done = [], threading.Event()

    def receive(results, user_data, error):
        outputs.append(results[0].copy())
        user_data.set()

    session.run_async(None, {"x": array}, receive, is_done)
    assert is_done.wait(60)
    return outputs[0]


def run_with_bound_array(session, array):
    binding = session.io_binding()
    binding.bind_cpu_input("x", array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def run_in_place_with_bound_value(session, array):
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(array)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    return array


def run_with_bound_address(session, array):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(iobinding=binding)
    return binding.copy_outputs_to_cpu()[0]


@pytest.mark.parametrize("level", [0, 99])
@pytest.mark.parametrize(
    "run_method",
    [
        run_with_values,
        run_with_vector,
        run_async,
        run_with_bound_array,
        run_in_place_with_bound_value,
        run_with_bound_address,
    ],
)
def test_every_run_method_is_checked(run_method, level):
    options, outputs = create_options(level), []
    options.intra_op_num_threads = 2  # `run_async` needs a thread pool.

    def run_session():
        outputs.append(run_method(create_session(DOUBLE_QUANTIZED, options), FEED["x"].copy()))

    run = record_checks(run_session)
    assert (get_culprits(run), get_counts(run)[2], run.notification_texts) == (
        [REMOVER] * bool(level),
        0,
        [],
    )
    assert (
        outputs[0].tolist() == create_session(DOUBLE_QUANTIZED, options).run(None, FEED)[0].tolist()
    )


def test_integer_kernels_are_a_lossy_stage_with_a_reported_cosine():
    model = parse_proto("""g (float[256,64] x) => (float[256,64] y)
        <float s = {0.05}, float t = {0.01}, float u = {0.1}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) v = DequantizeLinear(w, t, z)
        m = MatMul(a, v) r = QuantizeLinear(m, u, z) y = DequantizeLinear(r, u, z) }""")
    generator = np.random.default_rng(0)
    add_weights(model, w=generator.integers(100, 156, (64, 64), "uint8"))
    feed = {"x": generator.integers(-40, 40, (256, 64)).astype("float32") * 0.05}
    run = check_session(model, feed)
    assert (run.results, get_rows(run)[SESSION]["error"]) == ([], 0)
    assert 0.999 < get_rows(run)[f"{SESSION} (approximate kernels)"]["cosine"] < 1
    strict = record_checks(lambda: create_session(model).run(None, feed), min_cosine=1)
    assert get_culprits(strict) == ["QDQSelectorActionTransformer"]


def test_users_tolerance_replaces_the_default():
    run = record_checks(
        lambda: create_session(DOUBLE_QUANTIZED).run(None, FEED), options={"atol": 9}
    )
    assert run.results == []


@pytest.mark.parametrize("is_run", [False, True])
def test_offline_optimization_is_a_stage(is_run, tmp_path):
    options = create_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")

    def optimize():
        create_session(DOUBLE_QUANTIZED, options)
        if is_run:
            ort.InferenceSession(tmp_path / "optimized.onnx").run(None, FEED)

    result = record_checks(optimize).only_result
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG140", REMOVER)
    assert result["properties"]["inputs"] == ("call" if is_run else "generated")


@pytest.mark.skipif(platform.system() != "Linux", reason="memory is returned on Linux only")
def test_worker_releases_the_model_of_a_deleted_session():
    worker = needs.require_module("psutil").Process(WORKER.call(os.getpid, timeout=60))
    model = parse_proto("g (float[1,4000] x) => (float[1,4000] y) { y = MatMul(x, w) }")
    add_weights(model, w=(weight := np.ones((4000, 4000), "float32")))
    with create_context(), record_onnx(check_outputs=True):
        session = create_session(model)
        session.run(None, {"x": weight[:1]})
        resident_bytes = worker.memory_info().rss
        del session
        gc.collect()
        assert resident_bytes - worker.memory_info().rss > 0.9 * weight.nbytes


def test_each_listed_rule_is_a_name_in_onnxruntimes_library():
    with open(ort.capi.onnxruntime_pybind11_state.__file__, "rb") as file:
        library = file.read()
    names = [name for rules in optimizers.RULES_BY_TRANSFORMER.values() for name in rules]
    assert [name for name in names if name.encode() not in library] == []


@pytest.mark.parametrize("is_loaded", [False, True])
def test_export_is_tried_in_a_default_session_unless_the_program_runs_it(is_loaded):
    with create_context() as context, record_onnx(check_outputs=True):
        with (pass_ := Pass.from_location(get_recorder(context), "export", None)):
            default_session.defer_default_session(
                pass_, snapshots.load_snapshot(parse_proto(DOUBLE_QUANTIZED)), FEED
            )
        if is_loaded:
            create_session(DOUBLE_QUANTIZED, disabled_optimizers=[REMOVER]).run(None, FEED)
    assert get_culprits(Run(context)) == ([] if is_loaded else [REMOVER])


def test_program_with_only_onnxruntime_runs_and_gets_an_install_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_proto(SIMPLE_GRAPH), "model.onnx")
    programs.write_script(
        format_import_blocker("onnx", "onnx_ir", "onnxscript", "torch")
        + "import onnxruntime\n"
        + "print(onnxruntime.InferenceSession('model.onnx').run(None, {'x': [8.0]})[0][0])\n"
    )
    assert programs.run_under_diagnostics("--check-outputs", "script.py").stdout == "8.0\n"
    run = programs.read_saved_run()
    assert (get_rule_ids(run), run.notification_texts) == (["DIAG007", "DIAG009"], [])
    assert "sarif-diagnostics[onnxruntime]" in run.texts[0].replace("\\", "")


def test_onnx_operator_tests_have_no_false_positive():
    """Use the cases that are expanded into many nodes, which exercise the optimizers most."""
    with warnings.catch_warnings(action="ignore"):
        cases = needs.require_module("onnx.backend.test.case.node").collect_testcases(None)
    outputs = []

    def run_sessions():
        for case in [case for case in cases if case.name.endswith("_expanded")][::5]:
            names = [value.name for value in case.model.graph.input]
            feed = dict(zip(names, case.data_sets[0][0], strict=True))
            try:
                outputs.append(create_session(case.model).run(None, feed))
            except Exception:  # onnxruntime lacks the newest operators, and some types.
                continue

    run = record_checks(run_sessions)
    assert get_culprits(run) == []
    assert get_counts(run)[0] > 0.9 * len(outputs) > 20


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on this division")
def test_optimizer_that_crashes_a_default_session_is_named():
    model = parse_proto("""g (bool c, int64[1] x) => (int64[1] y) { y = If(c) <
        then_branch = never () => (int64[1] q) <int64[1] a = {-9223372036854775808},
            int64[1] b = {-1}> { q = Div(a, b) },
        else_branch = always () => (int64[1] r) { r = Neg(x) }> }""")
    load = f"import onnxruntime; onnxruntime.InferenceSession({model.SerializeToString()!r})"
    if programs.run_command(programs.DIAGNOSTICS[0], "-c", load).returncode >= 0:
        pytest.skip("onnxruntime has fixed this bug")
    with (
        create_context() as context,
        (pass_ := Pass.from_location(get_recorder(context), "export", None)),
    ):
        feed = {"c": np.array(False), "x": np.int64([1])}
        default_session.defer_default_session(pass_, snapshots.load_snapshot(model), feed)
    run = Run(context)
    assert (get_rule_ids(run), get_culprits(run)) == (["DIAG141"], ["ConstantFolding"])


def test_session_whose_quantizers_amplify_rounding_is_compared_by_cosine():
    """`DivMulFusion` moves each value across a boundary of a quantizer with a large step."""
    graph = """g (float[1,64] x, float k) => (float[1,64] y)
        <float one = {1}, float s = {2}, uint8 z = {0}> {
        r = Div(one, k) m = Mul(r, x) q = QuantizeLinear(m, s, z) y = Cast<to = 1>(q) }"""
    feed = {"x": np.float32([[3, 7] * 32]) * 61, "k": np.array(61, "float32")}
    run = check_session(graph, feed)
    assert (run.results, get_rows(run)[SESSION]["cosine"]) == ([], pytest.approx(0.99, abs=0.001))
