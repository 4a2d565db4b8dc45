"""The conformance adapters of FX passes and of exports."""

import contextlib
import re
import shlex

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import needs
from tests.support.exporting import (
    create_wrong_translation,
    export,
    inject_faulty_rule,
    require_onnx,
    run_model,
    torch,
)
from tests.support.recorded import get_markdown

require_onnx()

X = torch.linspace(-1, 2, 12).reshape(2, 6)


class Rectifier(torch.nn.Module):
    def forward(self, x):
        hidden = x.relu()  # fault
        return hidden + 1


class Adapter:
    rule_id, culprit, has_workaround = "DIAG121", None, False

    def record(self):
        return record_torch(check_outputs=True)


class FxPassAdapter(Adapter):
    name, rule_id, culprit = "FX pass", "DIAG006", "replace_relu"

    def run(self, is_faulty, workaround=None):
        def replace_relu(module):
            [node] = module.graph.find_nodes(op="call_method", target="relu")
            node.target = "abs" if is_faulty else "relu"
            module.recompile()
            return module

        tracer = torch.fx.Tracer()
        tracer.record_stack_traces = True
        module = torch.fx.GraphModule(torch.nn.Module(), tracer.trace(Rectifier()))
        needs.require_module("torch.fx.passes.shape_prop").ShapeProp(module).propagate(X)
        manager = needs.require_module("torch.fx.passes.pass_manager").PassManager([replace_relu])
        return [manager(module)(X).numpy()]


class DecompositionAdapter(Adapter):
    name, rule_id = "run_decompositions", "DIAG006"

    def run(self, is_faulty, workaround=None):
        table = {torch.ops.aten.relu.default: torch.abs} if is_faulty else {}
        program = torch.export.export(Rectifier(), (X,)).run_decompositions(table)
        return [program.module()(X).numpy()]


class CaptureAdapter(Adapter):
    name = "torch.export.export"

    def run(self, is_faulty, workaround=None):
        class Branching(torch.nn.Module):
            def forward(self, x):
                if is_faulty and torch.compiler.is_exporting():
                    return x.abs()  # fault
                return x.relu()

        return [torch.export.export(Branching(), (X,)).module()(X).numpy()]


class TranslationAdapter(Adapter):
    name = "torch.onnx.export translation"

    def run(self, is_faulty, workaround=None):
        table = create_wrong_translation() if is_faulty else None
        model = export(Rectifier().eval(), X, dynamo=True, custom_translation_table=table)
        return run_model(model, X)


class ExportPassAdapter(Adapter):
    name, rule_id, culprit, has_workaround = "torch.onnx.export pass", "DIAG006", "drop_relu", True

    def run(self, is_faulty, workaround=None):
        fault = inject_faulty_rule() if is_faulty else contextlib.nullcontext()
        with fault, pytest.MonkeyPatch.context() as patch:
            if workaround is not None:
                text = get_markdown(workaround).replace("\\", "")
                patch.setenv("DIAGNOSTICS_SKIP", *shlex.split(re.search(r"SKIP=(\S+)", text)[1]))
            return run_model(export(Rectifier().eval(), X, dynamo=True), X)


class TorchScriptAdapter(Adapter):
    name = "torch.onnx.export(dynamo=False)"

    def run(self, is_faulty, workaround=None):
        operator = "Abs" if is_faulty else "Relu"
        torch.onnx.register_custom_op_symbolic("aten::relu", lambda g, x: g.op(operator, x), 20)
        try:
            return run_model(export(Rectifier().eval(), X, opset_version=20), X)
        finally:
            torch.onnx.unregister_custom_op_symbolic("aten::relu", 20)


ADAPTERS = [
    FxPassAdapter(),
    CaptureAdapter(),
    DecompositionAdapter(),
    TranslationAdapter(),
    ExportPassAdapter(),
    TorchScriptAdapter(),
]
