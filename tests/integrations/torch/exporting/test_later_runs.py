"""A session's runs are compared with the module that its model was exported from."""

import gc
import weakref

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support.exporting import (
    export,
    find_line,
    get_line,
    get_stage_rows,
    inject_faulty_rule,
    require_onnx,
    run_model,
    torch,
)
from tests.support.recorded import Run, create_context

require_onnx()
pytestmark = pytest.mark.filterwarnings("ignore")

POSITIVE = torch.linspace(1, 2, 12).reshape(2, 6)
SETTINGS = {"offset": 0}


class Branching(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(6, 6), torch.nn.Dropout()
        self.limit = 100

    def forward(self, x):
        return self.dropout(self.linear(x.clamp(min=-self.limit))) + SETTINGS["offset"]


def test_faulty_rule_that_the_example_misses_is_found_on_real_inputs():
    def forward(x):
        return x.relu() + 1

    with create_context() as context, record_torch(check_outputs=True), inject_faulty_rule():
        serialized = export(forward, POSITIVE, dynamo=True, input_names=["a"], output_names=["b"])
        run_model(serialized, -POSITIVE)
    result = Run(context).only_result
    assert (result["properties"]["culprit"], result["properties"]["inputs"]) == (
        "drop_relu",
        "call",
    )
    assert get_line(result) == find_line(forward, "relu")


def test_specialized_branch_is_detected_after_the_module_is_deleted():
    with create_context() as context, record_torch(check_outputs=True):
        serialized = export(module := Branching().eval(), POSITIVE)
        module.train()
        del module
        gc.collect()
        run_model(serialized, -POSITIVE)
    result = Run(context).only_result
    assert (result["ruleId"], result["properties"]["inputs"]) == ("DIAG121", "call")


CHANGES = {
    "trained": lambda model, patch: model.linear.weight.data.add_(1),
    "moved": lambda model, patch: model.double(),
    "mode": lambda model, patch: model.train(),
    "attribute": lambda model, patch: setattr(model, "limit", 0),
    "global": lambda model, patch: patch.setitem(SETTINGS, "offset", 1),
    "hook": lambda model, patch: model.linear.register_forward_hook(
        lambda m, x, y: y.clamp(min=-1e3) * 2
    ),
    "submodule": lambda model, patch: setattr(model, "dropout", torch.nn.Tanh()),
}


@pytest.mark.parametrize(
    ("change", "dynamo"),
    [*((name, False) for name in CHANGES), ("trained", True), ("attribute", True)],
)
def test_change_of_the_module_after_its_export_is_not_a_mismatch(change, dynamo, monkeypatch):
    with create_context() as context, record_torch(check_outputs=True):
        serialized = export(model := Model().eval(), POSITIVE, dynamo=dynamo)
        CHANGES[change](model, monkeypatch)
        run_model(serialized, -POSITIVE)
    run = Run(context)
    assert run.texts == []
    checked_count = get_stage_rows(run)["torch.onnx.export", "the module"]["checked"]
    assert checked_count == (2 if change == "mode" else 1)


def test_change_that_no_fingerprint_covers_is_inconclusive(monkeypatch):
    def forward(x):
        import os

        return x * float(os.environ.get("EXPORT_TEST_SCALE", "1"))

    with create_context() as context, record_torch(check_outputs=True):
        serialized = export(forward, POSITIVE)
        monkeypatch.setenv("EXPORT_TEST_SCALE", "2")
        run_model(serialized, -POSITIVE)
    assert Run(context).rule_ids == ["DIAG007"]


def test_session_under_autocast_is_compared_with_the_module_without_it():
    with create_context() as context, record_torch(check_outputs=True):
        serialized = export(Model().eval(), POSITIVE)
        with torch.autocast("cpu"):
            run_model(serialized, -POSITIVE)
    assert Run(context).texts == []


@pytest.mark.parametrize("dynamo", [False, True])
def test_deleted_modules_weights_are_freed_beyond_the_limit(dynamo, monkeypatch):
    monkeypatch.setattr("diagnostics.integrations.torch.exporting.retention._MAX_BYTES", 100)
    with create_context() as context, record_torch(check_outputs=True):
        serialized = export(model := Model().eval(), POSITIVE, dynamo=dynamo)
        weight = weakref.ref(model.linear.weight)
        run_model(serialized, POSITIVE)
        del model
        export(lambda x: x.relu(), dynamo=dynamo)  # onnxscript's rules retain the latest graph.
        gc.collect(), gc.collect()  # The first frees the module, and with it its graphs.
        assert weight() is None
        run_model(serialized, -POSITIVE)
    run = Run(context)
    assert (run.texts, get_stage_rows(run)["torch.onnx.export", "the module"]["checked"]) == ([], 3)


def test_generate_inputs_false_disables_resizing():
    with create_context() as context, record_torch(check_outputs=True, generate_inputs=False):
        export(lambda x: x.reshape(len(x), 6), axes=[{0: "batch"}])
    run = Run(context)
    assert (run.texts, run.bag["checks"]["inputSets"]) == ([], 1)


def test_narrowed_axis_of_an_exported_program_is_an_error_in_its_onnx_export():
    class Window(torch.nn.Module):
        def forward(self, x):
            return (x[:, -8:] if x.shape[1] > 8 else x).sum(1)

    with create_context() as context, record_torch(check_outputs=True):
        shapes = ({1: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(Window().eval(), (POSITIVE,), dynamic_shapes=shapes)
        export(program.run_decompositions(), dynamo=True)
    result = Run(context).only_result
    assert (result["ruleId"], result["level"]) == ("DIAG123", "error")
    assert get_line(result) == find_line(Window, "> 8")
