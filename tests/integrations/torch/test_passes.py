import gc
import logging
import sys
import weakref

import pytest

from diagnostics import format_argument, locate
from diagnostics.integrations.logging import record_logging
from diagnostics.integrations.torch import record_torch
from tests.support import needs
from tests.support.recorded import Run, create_context, get_pass_path, get_region

torch = needs.require_module("torch")
needs.require_module("onnxscript")
infra = needs.require_module("torch.fx.passes.infra.pass_manager")
base = needs.require_module("torch.fx.passes.infra.pass_base")
legacy = needs.require_module("torch.fx.passes.pass_manager")

pytestmark = pytest.mark.filterwarnings("default::FutureWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.inner = torch.nn.Sequential(torch.nn.Linear(4, 4))
        self.finish = activation

    def forward(self, x):
        return self.finish(self.inner(x))


FORWARD_LINE = Model.forward.__code__.co_firstlineno + 1


def trace_model():
    return torch.fx.symbolic_trace(Model())


def replace_relu(module):
    [node] = module.graph.find_nodes(op="call_function", target=torch.relu)
    node.target = torch.sigmoid
    return base.PassResult(module, False)


def do_nothing(module):
    return base.PassResult(module, True)


class Reorder(base.PassBase):
    def call(self, graph_module):
        first, second, *_ = graph_module.graph.nodes
        second.append(first)


def export_model(model, **options):
    return torch.onnx.export(model.eval(), (torch.ones(2, 4),), verbose=False, **options)


def test_recording_preserves_the_order_from_constraints():
    constraint = infra.this_before_that_pass_constraint(replace_relu, do_nothing)
    manager = infra.PassManager([do_nothing, replace_relu], [constraint])
    with create_context(logging.DEBUG) as context, record_torch():
        result = manager(trace_model())
    passes = [(pass_["name"], pass_.get("changed")) for pass_ in Run(context).passes]
    assert passes == [("PassManager", None), ("replace_relu", True), ("do_nothing", False)]
    assert (manager.passes, result.modified) == ([replace_relu, do_nothing], True)


def test_legacy_manager_is_recorded_and_still_rejects_an_invalid_order():
    def first(module):
        return module

    def second(module):
        return module

    constraint = legacy.this_before_that_pass_constraint(first, second)
    with create_context() as context, record_torch():
        assert legacy.PassManager([first, second], [constraint])("no graph") == "no graph"
        assert list(Run(context).statuses) == ["PassManager", "first", "second"]
        with pytest.raises(RuntimeError, match="constraint violated"):
            legacy.PassManager([second, first], [constraint])(trace_model())


def test_failure_has_the_same_message_and_is_one_error():
    class Callable:
        def __call__(self, module):
            raise KeyError("Gelu")

    def get_error_message():
        with pytest.raises(Exception, match="'Callable' pass") as raised:
            infra.PassManager([do_nothing, Callable()])(trace_model())
        return str(raised.value), repr(raised.value.__cause__)

    with create_context() as context, record_torch():
        recorded = get_error_message()
    assert recorded == get_error_message()
    assert get_pass_path(Run(context).only_result) == "PassManager/Callable"


def test_pass_base_is_recorded_once_and_a_lint_failure_is_attributed_to_it(tmp_path):
    with create_context(output=tmp_path / "log.sarif"), record_torch(verify=True):
        legacy.PassManager([Reorder()])(trace_model())
    run = Run(tmp_path / "log.sarif")
    assert [pass_["name"] for pass_ in run.passes] == ["PassManager", "Reorder"]
    assert run.texts[0].startswith("Pass 'Reorder' broke the IR: RuntimeError: Argument 'x'")
    assert get_region(run.only_result)["startLine"] == 2


def test_symbolically_traced_node_has_a_name_and_no_file():
    _, linear, relu, _ = trace_model().graph.nodes
    with record_torch():
        assert (locate(linear).uri, locate(linear).logical_name) == (None, "inner.0")
        summary = format_argument([relu, torch.ones(2, 3)])
    assert summary.startswith("[Node('relu', call_function ")
    assert summary.endswith("Tensor(float32[2,3])]")


def test_dynamo_node_is_located_at_its_source_expression():
    locations = []

    def backend(module, inputs):
        locations.extend(locate(node) for node in module.graph.nodes if node.op == "call_function")
        return module.forward

    with create_context() as context, record_torch():
        torch.compile(Model(), backend=backend, fullgraph=True)(torch.ones(2, 4))
    linear = locations[0]
    assert (linear.uri, linear.line, linear.logical_name) == (__file__, FORWARD_LINE, "inner.0")
    assert (linear.start_column, linear.end_column) == (28, 41)
    assert Run(context).notification_texts == []


def test_logging_in_compiled_code_changes_neither_graphs_nor_results():
    def compute_and_log(x):
        y = x.sin()
        logging.getLogger("compiled").warning("Between %s", y)
        logging.getLogger("compiled").info("Recorded only: %s", y)
        return y.cos()

    def compile_and_run():
        graphs = []
        torch.compiler.reset()
        backend = lambda module, inputs: graphs.append(module.code) or module.forward  # noqa: E731
        return torch.compile(compute_and_log, backend=backend)(torch.ones(2)).tolist(), graphs

    with create_context() as context, record_torch(), record_logging("compiled"):
        recorded = compile_and_run()
    assert "Recorded only" in context.to_json()
    assert recorded == compile_and_run()


def test_exported_bytes_are_unchanged_and_the_model_is_released():
    def export_seeded_model():
        torch.manual_seed(0)
        model = Model()
        program = export_model(model)
        node = program.model.graph.node(0)
        return program.model_proto.SerializeToString(), locate(node), weakref.ref(model)

    with create_context(logging.DEBUG) as context, record_torch(verify=True):
        recorded, location, reference = export_seeded_model()
        gc.collect()
        assert reference() is None
    assert recorded == export_seeded_model()[0]
    assert (location.line, location.logical_name) == (FORWARD_LINE, "inner.0")
    run = Run(context)
    assert {"capture", "decomposition", "translation", "optimization"} <= run.statuses.keys()
    assert (set(run.levels), run.notification_texts) == ({"none"}, [])


def test_translation_that_raises_is_one_error_at_the_models_line():
    def raise_for_relu(x):
        raise ValueError("no kernel")

    context = create_context()
    with pytest.raises(torch.onnx.OnnxExporterError), context, record_torch():
        export_model(
            Model(), custom_translation_table={torch.ops.aten.relu.default: raise_for_relu}
        )
    run = Run(context)
    assert run.levels.count("error") == 1
    error = run.results[run.levels.index("error")]
    assert error["message"]["text"] == (
        "Translating aten::relu to ONNX failed: 'ValueError: no kernel'."
    )
    assert get_region(error)["startLine"] == FORWARD_LINE


def test_failed_capture_is_one_error_at_the_models_line():
    def branch_on_data(x):
        return x if x.sum() > 0 else -x

    line = sys._getframe().f_lineno - 2
    context = create_context()
    with pytest.raises(torch.onnx.OnnxExporterError), context, record_torch():
        export_model(Model(branch_on_data))
    errors = [result for result in Run(context).results if result["level"] == "error"]
    locations = [(get_pass_path(error), get_region(error)["startLine"]) for error in errors]
    assert locations == [("torch.onnx.export/capture", line)]


def test_operator_of_a_later_opset_passes_verification():
    with create_context() as context, record_torch(verify=True):
        export_model(Model(torch.nn.functional.gelu))
    assert set(Run(context).levels) <= {"none"}


def check_passes(passes, module, inputs=None):
    with create_context() as context, record_torch(check_outputs=True, inputs=inputs):
        legacy.PassManager(passes)(module)
    return Run(context)


def create_in_place_pass(edit):
    """Return a pass for the legacy manager, which forwards the result of each pass."""

    def edit_graph(module):
        edit(module)
        return module

    return edit_graph


INPUTS = {"x": torch.linspace(-1, 1, 8).reshape(2, 4)}


@pytest.mark.smoke
def test_fx_pass_that_changes_the_outputs_is_reported_where_inputs_are_known():
    def get_properties(module, inputs=None):
        with create_context() as context, record_torch(check_outputs=True, inputs=inputs):
            infra.PassManager([do_nothing, replace_relu])(module)
        result = Run(context).results[0]
        return result["ruleId"], *map(result["properties"].get, ("culprit", "inputs"))

    assert get_properties(trace_model()) == ("DIAG007", None, None)
    assert get_properties(trace_model(), INPUTS) == ("DIAG006", "replace_relu", "supplied")
    shaped = trace_model()
    needs.require_module("torch.fx.passes.shape_prop").ShapeProp(shaped).propagate(torch.ones(4))
    assert get_properties(shaped) == ("DIAG006", "replace_relu", "generated")


@pytest.mark.parametrize(("scale", "rule_ids"), [(1, []), (1.05, ["DIAG006"])])
def test_fx_pass_that_edits_bfloat16_weights_is_judged_by_the_error_ratio(scale, rule_ids):
    torch.manual_seed(0)
    module = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(64, 64)).bfloat16())
    rescale = create_in_place_pass(lambda module: getattr(module, "0").weight.data.mul_(scale))
    run = check_passes([rescale], module, {"input": torch.randn(16, 64).bfloat16()})
    assert run.rule_ids == rule_ids


def test_fx_pass_that_leaves_an_unrunnable_graph_is_reported():
    assert check_passes([Reorder()], trace_model(), INPUTS).only_result["ruleId"] == "DIAG006"


def test_only_the_innermost_fx_pass_is_reported():
    class Outer(base.PassBase):
        def call(self, graph_module):
            return infra.PassManager([replace_relu])(graph_module)

    assert (
        check_passes([Outer()], trace_model(), INPUTS).only_result["properties"]["culprit"]
        == "replace_relu"
    )


def test_users_function_in_a_graph_runs_only_in_a_forked_child():
    calls, module = [], trace_model()

    def count_call(x):
        calls.append(x)
        return x

    [node] = module.graph.find_nodes(op="call_function", target=torch.relu)
    node.target = count_call
    run = check_passes([create_in_place_pass(lambda module: None)], module, INPUTS)
    assert (run.results, run.bag["checks"]["agreed"], calls) == ([], 1, [])
