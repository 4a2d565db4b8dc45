"""The ONNX checks, for the conformance suite."""

import inspect

import pytest

from diagnostics.integrations.onnx import record_onnx
from tests.support import needs
from tests.support.onnx_models import (
    DOUBLE_QUANTIZED,
    DOUBLE_QUANTIZED_INPUT,
    create_options,
    create_session,
    parse_model,
    parse_proto,
    replace_operator,
)

np = needs.require_module("numpy")

_GRAPH = "g (float[4] x) => (float[4] y) { a = Relu(x) y = Neg(a) }"
_FEED = {"x": np.float32([-1, 2, -3, 4])}


class _OnnxAdapter:
    rule_id = "DIAG006"
    has_workaround = True

    def record(self):
        return record_onnx(check_outputs=True)


class PassAdapter(_OnnxAdapter):
    name, culprit = "onnx-pass", "drop_relu"

    def run(self, is_faulty, workaround=None):
        passes = needs.require_module("tests.support.onnx_passes")
        rewriter = needs.require_module("onnxscript.rewriter")
        model = parse_model(_GRAPH)
        rule = passes.DROP_RELU if is_faulty else passes.drop_epsilon_rule
        with pytest.MonkeyPatch.context() as monkeypatch:
            if workaround:
                monkeypatch.setenv("DIAGNOSTICS_SKIP", workaround["properties"]["culprit"])
            rewriter.RewritePass([rule])(model)  # fault
        return create_session(passes.ir.to_proto(model)).run(None, _FEED)


class ToolAdapter(_OnnxAdapter):
    """The fault is injected into a function that the tool calls."""

    name, culprit, has_workaround = "onnx-tool", "onnxslim.slim", False

    def run(self, is_faulty, workaround=None):
        onnxslim = needs.require_module("onnxslim")
        module = inspect.getmodule(inspect.unwrap(onnxslim.slim))
        with pytest.MonkeyPatch.context() as monkeypatch:
            if is_faulty:
                monkeypatch.setattr(module, "_slim", replace_operator)
            model = onnxslim.slim(parse_proto(_GRAPH))  # fault
        return create_session(model).run(None, _FEED)


class QuantizerAdapter(_OnnxAdapter):
    name, culprit = "onnx-lossy-tool", "onnxruntime.convert_float_to_float16"
    has_workaround = False

    def run(self, is_faulty, workaround=None):
        float16 = needs.require_module("onnxruntime.transformers.float16")
        model = parse_proto("g (float[4] x) => (float[4] y) { s = Mul(x, x) y = Sqrt(s) }")
        model = float16.convert_float_to_float16(model, keep_io_types=True)  # fault
        # The square of 300 overflows.
        return create_session(model).run(None, {"x": _FEED["x"] * (300 if is_faulty else 1)})


class SessionAdapter(_OnnxAdapter):
    name, rule_id, culprit = "onnx-session", "DIAG140", "DoubleQDQPairsRemover"

    def run(self, is_faulty, workaround=None):
        options = create_options(99 if is_faulty else 0)
        entries = workaround["properties"]["sessionConfigEntries"] if workaround else {}
        for entry in entries.items():
            options.add_session_config_entry(*entry)
        feed = {"x": np.float32(DOUBLE_QUANTIZED_INPUT)}
        return create_session(DOUBLE_QUANTIZED, options).run(None, feed)  # fault


ADAPTERS = [PassAdapter(), ToolAdapter(), QuantizerAdapter(), SessionAdapter()]
