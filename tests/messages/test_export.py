"""The full text of the messages of the export checks. No other test matches their wording."""

import re

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support.exporting import (
    UnaryModule,
    check_export,
    create_wrong_translation,
    require_onnx,
    torch,
)
from tests.support.recorded import Run, create_context, get_markdown

require_onnx()
pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.tensor([-1.0, 2.0])


def get_text(run, rule_id):
    """Return the headline and the adapter's lines of "Cause", without the engine's later lines."""
    [result] = [result for result in run.results if result["ruleId"] == rule_id]
    text = get_markdown(result).replace("\\", "").replace("\n\n", "\n").replace("## Cause\n", "")
    return re.split(r"\n(?:Against a run|Tolerance|The inputs were|\*In pass|- )", text)[0]


def test_message_of_a_wrong_translation():
    table = create_wrong_translation()
    run = check_export(lambda x: x.relu(), X, dynamo=True, custom_translation_table=table)
    assert get_text(run, "DIAG121") == (
        "The ONNX model does not compute what torch does: output['relu'][0] is 0.0 in torch, but "
        "1.0 in ONNX (off by 1; 1 of 2 values differ).\n"
        "The first value that differs: Node('relu', call_function aten.relu.default)[0] is 0.0 in "
        "torch, but 1.0 in ONNX (off by 1; 1 of 2 values differ)"
    )


def test_message_of_a_narrowed_axis():
    def forward(x):
        return (x[:4] if x.shape[0] > 4 else x).sum(0, keepdim=True)

    run = check_export(forward, torch.ones(3), axes=[{0: "seq"}], dynamo=True)
    assert get_text(run, "DIAG123") == (
        "Axis 0 of 'x' was declared dynamic, but the export holds only for sizes up to 4.\n"
        "It is wrong outside that range: with axis 0 ('seq') of 'x' at size 5, output['sum_1'][0] "
        "is 4.0 in torch, but 5.0 in ONNX (off by 1)"
    )


def test_message_of_an_export_in_training_mode():
    run = check_export(torch.nn.BatchNorm1d(1), X[:, None], dynamo=True)
    assert get_text(run, "DIAG124") == (
        "The module was exported in training mode, which changes what is computed by BatchNorm1d. "
        "Call its eval() first."
    )
    assert get_text(run, "DIAG121").endswith(
        "\nThe module was exported in training mode. Call its eval() first."
    )


def test_message_of_a_fixed_axis():
    axes = [{0: torch.export.Dim.AUTO}]
    run = check_export(lambda x: x + torch.ones(2), X, axes=axes, dynamo=True, check_outputs=False)
    assert get_text(run, "DIAG120") == "Axis 0 of 'x' was declared dynamic, but is fixed to 2."


def test_message_of_rejected_sizes():
    def forward(x):
        if len(x) != 2:
            raise ValueError("not a pair")
        return x + 1

    assert get_text(check_export(forward, X, axes=[{0: "seq"}]), "DIAG007") == (
        "The outputs were not checked around pass 'torch.onnx.export': no other size of axis 0 "
        "('seq') of 'x' could be tried: at 3, the module itself raises ValueError: not a pair."
    )


def test_message_of_merged_inputs():
    class Difference(torch.nn.Module):
        def forward(self, first, second):
            return first - second

    with create_context() as context, record_torch(check_outputs=True):
        torch.export.export(Difference(), (X, X)).module()(X, X.abs())
    assert get_text(Run(context), "DIAG121") == (
        "The exported program does not compute what the module does: output[0][0] is -2.0 in the "
        "module, but 0.0 in the exported program (off by 2; 1 of 2 values differ).\n"
        "The graph that torch.export captured already differs from the module.\n"
        "One tensor was the example for 'first' and 'second', so the graph reads 'second' for "
        "both. Export with a separate tensor for each."
    )


def test_message_of_a_changed_module():
    with create_context() as context, record_torch(check_outputs=True):
        program = torch.export.export(module := UnaryModule(torch.relu), (X,))
        module.function = torch.abs
        program.module()(X)
    assert get_text(Run(context), "DIAG007") == (
        "The outputs were not checked around passes 'torch.export.export' and "
        "'ExportedProgram.module()': the module has changed since it was exported."
    )
