import contextlib
import logging
import random
import subprocess
import sys

import pytest

from diagnostics.integrations.onnx import record_onnx
from diagnostics.integrations.onnx.execution import WORKER, run_session
from tests.support import needs
from tests.support.onnx_models import (
    get_bundled_path,
    get_culprits,
    get_rule_ids,
    inject_kernel_fault,
    parse_model,
    record_checks,
)
from tests.support.onnx_passes import (
    BREAK_MODEL,
    DROP_RELU,
    EPSILON,
    RAISE_ERROR,
    Edit,
    drop_epsilon_rule,
    multiply_by_one_rule,
    rename_first_node,
    replace_relu,
)
from tests.support.recorded import create_context, get_markdown, get_pass_path

np = needs.require_module("numpy")
ir = needs.require_module("onnx_ir")
needs.require_module("onnxruntime")
common = needs.require_module("onnx_ir.passes.common")
optimizer = needs.require_module("onnxscript.optimizer")
folding = needs.require_module("onnxscript.optimizer._constant_folding")
rewriter = needs.require_module("onnxscript.rewriter")

NEGATED_RELU = "g (float[3] x) => (float[3] y) { a = Relu(x) [negate] y = Neg(a) }"
TWO_FAULTS = """g (float[3] x) => (float[3] y, float[3] z) <float eps = {1e-8}>
    { n = Abs(x) s = Add(n, eps) y = Div(x, s) a = Relu(x) z = Neg(a) }"""
SIMPLE_GRAPH = "g (float[3] x) => (float[3] y) { a = Relu(x) b = Identity(a) y = Neg(b) }"
FAULTY_PIPELINE = ir.passes.Sequential(
    common.NameFixPass(),
    rewriter.RewritePass([drop_epsilon_rule, DROP_RELU]),
    common.RemoveUnusedNodesPass(),
)


def check_passes(graph, transform=FAULTY_PIPELINE, output=None, **settings):
    """Return the `Run` of `transform` on `graph`. With `output`, reproducers are written."""
    model = parse_model(graph) if isinstance(graph, str) else graph
    options = {"output": output, "reproducers": output is not None}
    return record_checks(lambda: transform(model), options=options, **settings)


def replace_graph(graph):
    return Edit(lambda model: setattr(model, "graph", parse_model(graph).graph))


def inject_fold(monkeypatch, operator, function):
    evaluator = folding.PartialEvaluator(None, None, function)
    monkeypatch.setitem(folding.registry.op_evaluators, ("", operator), [evaluator])


@pytest.fixture
def loaded_models(monkeypatch):
    """The distinct models that the worker is asked to run."""
    models, original = set(), WORKER.call

    def call(function, *args, **kwargs):
        models.update([args[0].model] if function is run_session else ())
        return original(function, *args, **kwargs)

    monkeypatch.setattr(WORKER, "call", call)
    return models


@pytest.mark.parametrize(
    ("graph", "transform", "name", "pass_name"),
    [
        (EPSILON, FAULTY_PIPELINE, "drop_epsilon", "RewritePass"),
        (NEGATED_RELU, FAULTY_PIPELINE, "drop_relu", "RewritePass"),
        (SIMPLE_GRAPH, optimizer.optimize, "Relu", "FoldConstantsPass"),
    ],
)
def test_rule_or_fold_is_named_and_skipping_it_avoids_the_fault(
    graph, transform, name, pass_name, monkeypatch
):
    inject_fold(monkeypatch, "Relu", lambda node, op, state: op.Abs(node.inputs[0]))
    result = check_passes(graph, transform).only_result
    assert (result["ruleId"], result["properties"]["culprit"]) == ("DIAG006", name)
    assert get_pass_path(result).endswith(pass_name)
    assert f"DIAGNOSTICS_SKIP={name} " in get_markdown(result).replace("\\", "")
    monkeypatch.setenv("DIAGNOSTICS_SKIP", name)
    run = check_passes(graph, transform)
    assert run.results == []
    assert name in [pass_["name"] for pass_ in run.passes if pass_.get("skipped")]


def test_error_has_the_node_and_the_line_of_the_rule():
    run = check_passes(EPSILON)
    assert "guard" in str(run.only_result["locations"][0]["logicalLocations"])
    [rule] = run.only_result["relatedLocations"]
    assert "def drop_epsilon" in rule["physicalLocation"]["region"]["snippet"]["text"]
    assert run.bag["counters"]["rule.drop_epsilon"] == 1


def test_two_independent_faults_are_two_errors():
    assert sorted(get_culprits(check_passes(TWO_FAULTS))) == ["drop_epsilon", "drop_relu"]


@pytest.mark.parametrize(
    "transform",
    [DROP_RELU.apply_to_model, ir.passes.functionalize(rewriter.RewritePass([DROP_RELU]))],
    ids=["alone", "functional"],
)
def test_user_rule_is_named_in_a_rule_set_or_a_functional_pass(transform):
    assert get_culprits(check_passes(NEGATED_RELU, transform)) == ["drop_relu"]


@pytest.mark.parametrize("is_sequential", [True, False])
def test_one_faulty_pass_among_many_is_found_in_few_runs(is_sequential, loaded_models):
    class Faulty(Edit):
        pass

    def run_passes(model):
        for pass_ in [ir.passes.Sequential(*passes)] if is_sequential else passes:
            pass_(model)

    passes = [
        *[Edit(rename_first_node)] * 40,
        Faulty(replace_relu),
        *[Edit(rename_first_node)] * 23,
    ]
    assert get_culprits(check_passes(SIMPLE_GRAPH, run_passes)) == ["Faulty"]
    assert len(loaded_models) < 24


def test_one_faulty_application_among_many_is_found_without_bisecting_them(loaded_models):
    nodes = ["Mul(v{}, one)" if index % 2 else "Sin(v{})" for index in range(1200)]
    nodes[900:902] = "Add(v{}, eps)", "Div(v{0}, v{0})"
    body = " ".join(f"v{index + 1} = {node.format(index)}" for index, node in enumerate(nodes))
    header = "g (float[3] v0) => (float[3] v1200) <float one = {1}, float eps = {1e-8}>"
    rewrite = rewriter.RewritePass([multiply_by_one_rule, drop_epsilon_rule])
    run = check_passes(f"{header} {{ {body} }}", rewrite)
    assert (get_culprits(run), "%v901" in get_markdown(run.only_result)) == (["drop_epsilon"], True)
    assert len(loaded_models) < 20  # Bisecting 600 would take ten more.


def test_correct_pipeline_loads_three_models_regardless_of_pass_count(loaded_models):
    run = check_passes(
        SIMPLE_GRAPH, lambda model: [Edit(rename_first_node)(model) for _ in range(30)]
    )
    assert (run.results, len(loaded_models)) == ([], 3)


def test_host_edit_between_passes_is_not_attributed_to_a_pass():
    def transform(model):
        for _ in range(2):
            Edit(rename_first_node)(model)
        replace_relu(model)
        Edit(rename_first_node)(model)

    assert check_passes(SIMPLE_GRAPH, transform).results == []


def test_pass_on_another_model_inside_a_pass_is_not_compared_with_this_one():
    assert (
        check_passes(
            SIMPLE_GRAPH,
            Edit(
                lambda model: (
                    Edit(rename_first_node)(parse_model(EPSILON)),
                    rename_first_node(model),
                )
            ),
        ).results
        == []
    )


def test_deferred_pass_is_checked_when_the_context_is_read():
    with record_onnx(check_outputs=True), create_context() as context:
        model = parse_model(SIMPLE_GRAPH)
        Edit(rename_first_node)(model), Edit(replace_relu)(model)
        assert context.error_count == 1


@pytest.mark.parametrize(
    ("graph", "settings"),
    [
        ("g (float[3] x) => (float[3] y) { y = RandomUniformLike(x) }", {}),
        ("g (float[3] x) => (float[3] y) { y = other.Op(x) }", {}),
        (SIMPLE_GRAPH, {"inputs": {"z": np.zeros(3, "f")}}),
        (SIMPLE_GRAPH, {"inputs": {"x": np.zeros(3)}}),
        (SIMPLE_GRAPH, {"inputs": {"x": np.zeros(4, "f")}}),
        (SIMPLE_GRAPH, {"generate_inputs": False}),
    ],
)
def test_pass_that_cannot_be_compared_gets_a_warning(graph, settings):
    run = check_passes(graph, Edit(replace_relu if settings else rename_first_node), **settings)
    assert sorted(get_rule_ids(run)) == ["DIAG007", "DIAG009"]


def test_lowering_to_an_operator_of_another_runtime_is_not_an_error():
    def lower(model):
        model.graph.node(0).domain = "other"

    assert get_rule_ids(check_passes(SIMPLE_GRAPH, Edit(lower))) == ["DIAG007", "DIAG009"]


def test_match_records_its_output_input_and_pass_counts():
    checks = check_passes(
        SIMPLE_GRAPH, lambda model: [Edit(rename_first_node)(model) for _ in range(5)]
    ).bag["checks"]
    assert (checks["outputs"], checks["inputSets"], checks["passes"]) == (1, 2, 5)
    assert check_passes(SIMPLE_GRAPH, Edit(id)).bag["checks"]["agreed"] == 1


def test_handled_exception_of_an_inner_pass_does_not_disable_the_check():
    def transform(model):
        with pytest.raises(ZeroDivisionError):
            Edit(lambda model: 1 / 0)(model)
        FAULTY_PIPELINE(model)

    assert get_culprits(check_passes(EPSILON, Edit(transform))) == ["drop_epsilon"]


@pytest.mark.parametrize("has_reproducers", [False, True])
def test_user_pass_is_not_rerun_but_its_rule_is_named(has_reproducers, tmp_path):
    calls = []
    pipeline = ir.passes.Sequential(
        common.NameFixPass(), Edit(lambda model: calls.append(DROP_RELU.apply_to_model(model)))
    )
    run = check_passes(NEGATED_RELU, pipeline, tmp_path / "log.sarif" if has_reproducers else None)
    assert (get_culprits(run), get_pass_path(run.only_result), calls) == (
        ["drop_relu"],
        "Sequential/Edit",
        [1],
    )
    assert "DIAGNOSTICS" in get_markdown(run.only_result)


def test_reordered_outputs_are_a_mismatch():
    graph = "g (float[3] x) => (float[3] a, float[3] b) { a = Relu(x) b = Neg(x) }"
    run = check_passes(graph, Edit(lambda model: model.graph.outputs.reverse()))
    assert get_culprits(run) == ["Edit"]


def test_generated_inputs_that_give_only_nan_are_supplemented():
    graph = "g (float[4] x) => (float y) { l = Log(x) s = ReduceSum<keepdims=0>(l) y = Relu(s) }"
    graph = graph.replace("y = Relu(s)", "n = Sub(s, s) m = Add(n, s) y = Relu(m)")
    assert get_culprits(check_passes(graph, Edit(replace_relu))) == ["Edit"]
    assert (
        get_rule_ids(check_passes(graph, Edit(rename_first_node), inputs={"x": -np.ones(4, "f")}))[
            0
        ]
        == "DIAG007"
    )


@pytest.mark.parametrize(("tail", "expected"), [("Identity", []), ("Neg", ["DIAG006"])])
def test_rounding_at_a_discontinuity_is_tolerated_and_hides_no_fault(tail, expected):
    head = "g (float[4096] x) => (float[4096] y) <float k = {49}>"
    before = head + "{ d = Div(x, k) m = Mul(d, k) r = Floor(m) y = Identity(r) }"
    after = head + f"{{ m = Identity(x) r = Floor(m) y = {tail}(r) }}"
    inputs = {"x": np.arange(4096, dtype="f")}
    assert (np.floor(inputs["x"] / 49 * 49) != inputs["x"]).any()
    assert get_rule_ids(check_passes(before, replace_graph(after), inputs=inputs)) == expected


def test_rounding_amplified_by_cancellation_is_not_a_mismatch():
    head = "g (float[64] x, float[64] z) => (float[64] y) <float k = {3}>"
    before = head + "{ a = Mul(x, k) b = Mul(z, k) y = Sub(a, b) }"
    after = head + "{ d = Sub(x, z) y = Mul(d, k) }"
    x = np.linspace(100.1, 200.1, 64, dtype="f")
    inputs = {"x": x, "z": x + np.float32(0.01)}
    assert check_passes(before, replace_graph(after), inputs=inputs).results == []
    assert get_culprits(
        check_passes(before, replace_graph(after.replace("{3}", "{3.5}")), inputs=inputs)
    )


@pytest.mark.parametrize("node_count", [0, 250])
def test_faulty_kernel_is_named_in_place_of_the_pass_that_uses_it(node_count, monkeypatch):
    inject_kernel_fault(monkeypatch, "Neg", "Abs")
    padding = " ".join(f"p{index + 1} = Identity(p{index})" for index in range(node_count))
    header = f"g (float[3] p0) => (float[3] y) <float k = {{-1}}> {{ {padding}"
    graphs = [
        f"{header} y = {node} }}" for node in (f"Mul(p{node_count}, k)", f"Neg(p{node_count})")
    ]
    run = check_passes(graphs[0], replace_graph(graphs[1]))
    assert (get_rule_ids(run), get_culprits(run)) == (["DIAG143"], ["Neg"])


def test_pass_that_removes_a_faulty_kernel_is_inconclusive(monkeypatch):
    inject_kernel_fault(monkeypatch, "Neg", "Abs")
    header = "g (float[3] x) => (float[3] y) <float k = {-1}>"
    run = check_passes(f"{header} {{ y = Neg(x) }}", replace_graph(f"{header} {{ y = Mul(x, k) }}"))
    assert get_rule_ids(run) == ["DIAG007", "DIAG009"]


def test_match_on_onnx_reference_does_not_excuse_the_constant_folder(monkeypatch):
    inject_kernel_fault(monkeypatch, "Neg", "Abs")
    graph = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { n = Neg(w) y = Mul(x, n) }"
    run = check_passes(graph, optimizer.optimize)
    assert (get_rule_ids(run), get_pass_path(run.only_result).split("/")[-1]) == (
        ["DIAG006"],
        "FoldConstantsPass",
    )


def test_reproducer_supports_an_input_named_file(tmp_path):
    run = check_passes(EPSILON.replace("x", "file"), output=tmp_path / "log.sarif")
    assert (tmp_path / run.only_result["properties"]["reproducer"] / "reproduce.py").exists()


def test_supplied_inputs_replace_generated_ones():
    assert check_passes(EPSILON, inputs={"x": np.ones(3, "f")}).results == []
    sets = [{"x": np.ones(3, "f")}, {"x": np.zeros(3, "f")}]
    assert get_culprits(check_passes(EPSILON, inputs=sets)) == ["drop_epsilon"]
    with pytest.raises(TypeError, match="dict of arrays"):
        record_onnx(inputs=np.ones(3))


def test_check_leaves_the_model_random_state_and_logs_unchanged(tmp_path, caplog):
    def observe(transform):
        random.seed(1), np.random.seed(1), caplog.clear()
        model = parse_model(TWO_FAULTS)
        with caplog.at_level(logging.INFO):
            transform(model)
        texts = [record.getMessage() for record in caplog.records]
        return ir.to_proto(model).SerializeToString(), random.random(), np.random.rand(), texts

    expected = observe(optimizer.optimize)
    assert observe(lambda model: check_passes(model, optimizer.optimize, verify=True)) == expected


def test_verify_takes_a_function_of_the_model():
    def reject_abs(model):
        assert all(node.op_type != "Abs" for node in model.graph)

    run = check_passes(SIMPLE_GRAPH, Edit(replace_relu), check_outputs=False, verify=reject_abs)
    assert get_rule_ids(run) == ["DIAG003"]


def test_cleanup_pass_inside_a_rewrite_is_not_verified():
    graph = "g (float[3] x) => (float[3] y) { r = Relu(x) y = Cast<to=1>(r) }"
    assert check_passes(graph, optimizer.optimize, verify=True).results == []


def test_rule_that_breaks_the_model_is_one_error():
    run = check_passes(NEGATED_RELU, rewriter.RewritePass([BREAK_MODEL]), verify=True)
    assert (get_rule_ids(run), get_culprits(run)) == (["DIAG003"], ["add_invalid_attribute"])


def ignore_error(transform):
    def run(model):
        with pytest.raises((ir.passes.PassError, ZeroDivisionError)):
            transform(model)

    return run


def test_rule_that_raises_is_named_without_any_check():
    transform = ignore_error(rewriter.RewritePass([RAISE_ERROR]))
    assert get_culprits(check_passes(NEGATED_RELU, transform, check_outputs=False)) == [
        "raise_error"
    ]


def add_padding(graph):
    """Return `graph` preceded by twenty nodes that are unrelated to the fault."""
    header, _, body = graph.rpartition("{ ")
    padding = " ".join(f"p{index + 1} = Sin(p{index})" for index in range(19))
    body = body.replace("(x", "(p19").replace(" x", " p19")
    return f"{header}{{ p0 = Sin(x) {padding} {body}"


FLATTEN = """g (float[2,3,4] x) => (float[2,12] y, float[6,4] z)
    { y = Flatten<axis=1>(x) z = Flatten<axis=2>(x) }"""
SCATTER = """g (float[N] x, float[N] u) => (float[N] y) <int64[3,1] i = {0, 1, 2}>
    { r = Relu(x) y = ScatterND(r, i, u) }"""


def optimize_despite_errors(model):
    with contextlib.suppress(ir.passes.PassError):
        optimizer.optimize(model)


@pytest.mark.parametrize(
    ("graph", "transform", "is_upstream_bug"),
    [
        (EPSILON, FAULTY_PIPELINE, False),
        (SIMPLE_GRAPH, Edit(replace_relu), False),
        # A script imports a library's rule by name, so these faults cannot be injected.
        (EPSILON, optimize_despite_errors, True),
        (FLATTEN, optimize_despite_errors, True),
        (SCATTER, optimize_despite_errors, True),
    ],
    ids=["rule", "pass", "library-rule", "library-breaks", "library-raises"],
)
def test_reproducer_is_minimized_and_fails_standalone(graph, transform, is_upstream_bug, tmp_path):
    if is_upstream_bug and not has_upstream_bug(graph):
        pytest.skip("onnxscript has fixed this bug")
    run = check_passes(add_padding(graph), transform, tmp_path / "log.sarif", verify=True)
    [directory] = (tmp_path / "log.sarif.reproducers").iterdir()
    assert directory == tmp_path / run.results[0]["properties"]["reproducer"]
    sizes = [len(ir.load(directory / name).graph) for name in ("model.onnx", "input.onnx")]
    assert sizes[0] <= 3 < sizes[1]
    script = (directory / "reproduce.py").read_text()
    assert ("diagnostics" in script, "onnxscript" in script) == (False, is_upstream_bug)
    assert subprocess.run(
        [sys.executable, directory / "reproduce.py"], capture_output=True
    ).returncode


def has_upstream_bug(graph):
    """Return whether onnxscript raises for `graph`, breaks it, or removes its epsilon."""
    onnx, model = needs.require_module("onnx"), parse_model(graph)
    try:
        optimizer.optimize(model)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except ir.passes.PassError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return True
    return graph == EPSILON and all(node.op_type != "Add" for node in model.graph)


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "resnet50"])
def test_real_models_pass(name):
    assert "error" not in check_passes(ir.load(get_bundled_path(name)), optimizer.optimize).levels


@pytest.mark.filterwarnings("ignore")
def test_onnx_operator_tests_mismatch_only_for_a_dropped_epsilon():
    mismatching_names, compared_count = [], 0
    for case in needs.require_module("onnx.backend.test.case.node").collect_testcases(None):
        names = [value.name for value in case.model.graph.input]
        inputs = [dict(zip(names, arrays, strict=False)) for arrays, _ in case.data_sets]
        with create_context() as context, record_onnx(check_outputs=True, inputs=inputs):
            try:
                optimizer.optimize(ir.from_proto(case.model))
            except ir.passes.PassError:
                continue
        rules = {diagnostic.rule.name for diagnostic in context.diagnostics}
        compared_count += "not-checked" not in rules
        mismatching_names += [case.name] * ("changed-outputs" in rules)
    assert compared_count > 1600
    assert [
        name for name in mismatching_names if not name.startswith("test_mvn_zero_variance")
    ] == []


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux alone")
def test_infinite_loop_on_generated_zeros_gives_one_warning(monkeypatch):
    monkeypatch.setattr("diagnostics.integrations.onnx.programs._MAX_GENERATED_LOOP_BYTES", 2**26)
    graph = """g (float[4096] x, float step) => (float[4096] last, float[N,4096] all)
        <bool go = {1}, float top = {100}> { last, all = Loop("", go, x) <body =
        b (int64 i, bool c, float[4096] v) => (bool more, float[4096] w, float[4096] kept) {
            s = Abs(step) w = Add(v, s) kept = Neg(w)
            m = ReduceMax<keepdims=0>(w) more = Less(m, top) }> }"""
    run = check_passes(graph, Edit(rename_first_node))
    assert get_rule_ids(run) == ["DIAG007"]
    assert run.bag["checks"]["agreed"] == 1
