import inspect
import sys

import pytest

from diagnostics.integrations.onnx import _compat, record_onnx
from diagnostics.integrations.onnx.versions import get_version_error
from tests.support import needs
from tests.support.onnx_models import create_session, get_rule_ids, parse_model, record_checks
from tests.support.recorded import Run, create_context
from tests.support.sample_logs import run_cli

onnx = needs.require_module("onnx")
ir = needs.require_module("onnx_ir")
optimizer = needs.require_module("onnxscript.optimizer")
ort = needs.require_module("onnxruntime")

GRAPH = """<ir_version: 10, opset_import: ["": 18]>
    g (float[N] x) => (float[N] y) <float eps = {%s}, float one = {1}, float[1] w = {2}>
    { k = Neg(w) m = Mul(x, one) n = Mul(m, k) s = Add(n, eps) y = Div(x, s) }"""


def optimize_model(epsilon):
    model = ir.from_proto(onnx.parser.parse_model(GRAPH % epsilon))
    optimizer.optimize(model)
    return ir.to_proto(model)


def record_optimize(epsilon, **settings):
    with create_context() as context, record_onnx(**settings):
        model = optimize_model(epsilon)
    assert model == optimize_model(epsilon)
    return Run(context)


@pytest.mark.parametrize(
    ("package", "version", "is_patched"),
    [
        ("onnx_ir", "1.1.9", False),
        ("onnx_ir", "1.2.0", True),
        ("onnxscript", "0.7.1", False),
        ("onnxscript", "0.7.2", True),
        ("onnxruntime", "1.31.1", False),
        ("onnxruntime", "10.0", True),
    ],
)
def test_version_decides_whether_a_library_is_patched(
    package, version, is_patched, monkeypatch, request
):
    owner, name = {
        "onnx_ir": (ir.passes.PassBase, "__call__"),
        "onnxscript": (
            needs.require_module(_compat.FOLD_NODE.partition(":")[0]).FoldConstantsPass,
            "process_node",
        ),
        "onnxruntime": (ort.InferenceSession, "run"),
    }[package]
    monkeypatch.setattr(
        "importlib.metadata.version", lambda key: version if key == package else "99"
    )
    get_version_error.cache_clear()
    request.addfinalizer(get_version_error.cache_clear)
    original = getattr(owner, name)
    with create_context() as context, record_onnx():
        assert (getattr(owner, name) is not original) == is_patched
    assert len(Run(context).notification_texts) == (not is_patched)


def test_python_without_an_onnxruntime_build_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("diagnostics.integrations.onnx.versions._MAX_ONNXRUNTIME_PYTHON", (3, 1))
    run = record_checks(lambda: optimize_model("0.5"))
    assert (get_rule_ids(run), "Python 3.1)" in run.texts[0]) == (["DIAG007", "DIAG009"], True)
    status, _, error = run_cli(capsys, "compare", "a.onnx", "b.onnx")
    assert (status, "Python 3.1)" in error) == (2, True)


def test_private_names_of_onnxscript_exist():
    passes = needs.require_module("tests.support.onnx_passes")
    rule = passes.drop_epsilon_rule
    assert _compat.get_replacement_function(rule) is passes.forward_operand
    assert all(_compat.is_same_rule(rule, commuted) for commuted in rule.commute())
    assert set(_compat.INTERCEPTED_ATTRIBUTES) <= vars(rule).keys()
    assert type(ir.passes.functionalize(passes.Edit(id))).__name__ == _compat.FUNCTIONAL_PASS_NAME
    model = parse_model("g (float x) => (float y) { a = Relu(x) y = Neg(a) }")
    with pytest.raises(ZeroDivisionError) as caught:
        passes.RAISE_ERROR.apply_to_model(model)
    assert _compat.find_raising_rule(caught.value) == (passes.RAISE_ERROR, model.graph.node(1))


def test_private_names_of_onnxruntime_exist():
    session = create_session("g (float x) => (float y, float z) { y = Neg(x) z = Abs(x) }")
    assert isinstance(_compat.get_model_source(session), bytes)
    binding = session.io_binding()
    for name in "zyz":
        binding.bind_output(name)
    assert _compat.get_bound_output_names(binding) == ["z", "y"]
    recorders = needs.require_module(
        "diagnostics.integrations.onnx.sessions.run_methods"
    ).BINDING_RECORDERS
    for target, recorder in recorders.items():
        method = getattr(ort.IOBinding, target.rpartition(".")[2])
        assert list(inspect.signature(method).parameters) == list(
            inspect.signature(recorder).parameters
        )


def test_every_patch_target_exists():
    for name in "float16", "onnx_model", "optimizer":
        needs.require_module(f"onnxruntime.transformers.{name}")
    for name in "matmul_bnb4_quantizer", "matmul_nbits_quantizer":
        needs.require_module(f"onnxruntime.quantization.{name}")
    assert record_optimize("0.5").notification_texts == []


@pytest.mark.parametrize(
    "target",
    [
        "calls.PassCall.record_change",
        "calls.PassCall.record_start",
        "calls.PassCall.record_end",
        "rewrites.describe_rule",
        "passes.describe_fold",
        "snapshots.clone_model",
        "verifier._run_checker",
    ],
)
def test_exception_in_a_hook_affects_neither_the_host_nor_the_verdict(target, monkeypatch):
    monkeypatch.setattr(f"diagnostics.integrations.onnx.{target}", lambda *arguments: 1 / 0)
    run = record_optimize("0.5", verify=True)
    assert (run.results, set(run.statuses.values())) == ([], {"ok"})
    assert "ZeroDivisionError" in run.notification_texts[0]
