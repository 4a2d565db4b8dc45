"""ONNX models and sessions for tests, and the results of their checks."""

import subprocess
import sys
from pathlib import Path

from diagnostics.integrations.onnx import record_onnx
from tests.support import needs
from tests.support.recorded import Run, create_context


def get_bundled_path(name):
    """Return the path of the model `name` in onnx's test data."""
    return (
        Path(needs.require_module("onnx").__file__).parent
        / f"backend/test/data/light/light_{name}.onnx"
    )


def load_bundled_model(name):
    return needs.require_module("onnx_ir").load(get_bundled_path(name))


def parse_model(graph, opset=18):
    """Return the `ir.Model` of `graph`, which is in ONNX's text format."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1]> '
    return needs.require_module("onnx_ir").from_onnx_text(header + graph)


def parse_proto(graph, opset=18):
    """Return the `ModelProto` of `graph`, which is in ONNX's text format."""
    return needs.require_module("onnx_ir").to_proto(parse_model(graph, opset))


def set_source_line(model, node_name, line, path="net.py"):
    """Add a stack trace in the format of torch's exporter to a node of the proto `model`."""
    [node] = (candidate for candidate in model.graph.node if candidate.name == node_name)
    trace = f'File "{path}", line {line}, in forward\n    return x'
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    return model


def format_import_blocker(*names):
    """Return Python source that makes importing `names` fail, as if they were not installed."""
    return f"import sys; sys.modules.update(dict.fromkeys({names!r}))\n"


def add_weights(model, **arrays):
    """Add `arrays` to the proto `model` as initializers, and return it."""
    from_array = needs.require_module("onnx").numpy_helper.from_array
    model.graph.initializer.extend(from_array(array, name) for name, array in arrays.items())
    return model


def create_session(model, *args, **kwargs):
    """Return an `InferenceSession` of a proto, or of a graph in ONNX's text format."""
    model = parse_proto(model) if isinstance(model, str) else model
    return needs.require_module("onnxruntime").InferenceSession(
        model.SerializeToString(), *args, **kwargs
    )


def create_options(level=99, **entries):
    """Return `SessionOptions`. Each `__` in a key of `entries` stands for a dot."""
    onnxruntime = needs.require_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    for key, value in entries.items():
        options.add_session_config_entry(key.replace("__", "."), value)
    return options


def record_checks(program, *, options=None, **settings):
    """Call `program` with its outputs checked, and return the `Run` of a context with `options`."""
    context = create_context(**(options or {}))
    with context, record_onnx(**{"check_outputs": True, **settings}):
        program()
    return Run((options or {}).get("output") or context)


def get_counts(run):
    """Return the numbers of matching, mismatching and skipped checks."""
    return tuple(run.bag["checks"][key] for key in ("agreed", "differed", "unchecked"))


def get_rows(run):
    """Return the coverage rows by the stage's name."""
    return {row["name"]: row for row in run.bag["checks"]["stages"]}


def get_rule_ids(run):
    return [result["ruleId"] for result in run.results]


def get_culprits(run):
    """Return the property `culprit` of each error."""
    errors = (result for result in run.results if result["level"] == "error")
    return [result["properties"].get("culprit") for result in errors]


def run_reproducer(directory):
    """Return the standard error of the script in `directory`, which must fail."""
    command = [sys.executable, directory / "reproduce.py"]
    completed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert completed.returncode
    return completed.stderr


def replace_operator(model, old="Relu", new="Abs"):
    """Inject a fault into the proto `model`, and return it."""
    for node in model.graph.node:
        node.op_type = new if node.op_type == old else node.op_type
    return model


def inject_kernel_fault(monkeypatch, operator, replacement, min_level=0):
    """Make the check's sessions, from `min_level` up, compute `replacement` for `operator`."""
    program_type = needs.require_module("diagnostics.integrations.onnx.programs").OnnxProgram
    create_spec = program_type.create_spec

    def create_faulty_spec(*args):
        if (spec := create_spec(*args)).config.level < min_level:
            return spec
        return spec._replace(model=spec.model.replace(operator.encode(), replacement.encode()))

    monkeypatch.setattr(program_type, "create_spec", create_faulty_spec)


# onnxruntime merges two quantizers into one by design, which changes the outputs if the first is
# coarser. Unlike a bug, that is a fault of an optimizer on which tests can rely.
DOUBLE_QUANTIZED = """g (float[4] x) => (float[4] y)
    <float s1 = {12}, float s2 = {0.5}, uint8 z1 = {0}, uint8 z2 = {0}> {
    a = Abs(x) [coarse] q1 = QuantizeLinear(a, s1, z1) d1 = DequantizeLinear(q1, s1, z1)
    q2 = QuantizeLinear(d1, s2, z2) d2 = DequantizeLinear(q2, s2, z2) y = Neg(d2) }"""
DOUBLE_QUANTIZED_INPUT = [5.0, 4.0, 7.0, 120.0]
