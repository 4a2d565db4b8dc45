"""Checked exports by either exporter. Most tests use the TorchScript one, which is much faster."""

import contextlib
import inspect
import io

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import needs
from tests.support.recorded import Run, create_context, get_region

torch = needs.require_module("torch")


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class UnaryModule(FunctionModule):
    def forward(self, x):
        return self.function(x)


def require_onnx():
    needs.require_module("onnxscript")
    return needs.require_module("onnxruntime")


def export(model, *args, dynamo=False, axes=None, **options):
    """Return the model's bytes. `axes` are the dynamic ones of each input: `x`, `y` and `z`."""
    model = UnaryModule(model).eval() if inspect.isfunction(model) else model
    args = args or (torch.linspace(-1, 2, 12).reshape(2, 6),)
    if axes is not None:
        names = options["input_names"] = ["x", "y", "z"][: len(axes)]
        if dynamo:
            options["dynamic_shapes"] = tuple(axes)
        else:
            options["dynamic_axes"] = dict(zip(names, axes, strict=True))
    target = None if dynamo else io.BytesIO()
    program = torch.onnx.export(model, args, target, dynamo=dynamo, verbose=False, **options)
    return program.model_proto.SerializeToString() if dynamo else target.getvalue()


def check_export(model, *args, inputs=None, check_outputs=True, **options):
    with create_context() as context, record_torch(check_outputs=check_outputs, inputs=inputs):
        export(model, *args, **options)
    return Run(context)


def run_model(serialized, *tensors):
    session = require_onnx().InferenceSession(serialized)
    names = (value.name for value in session.get_inputs())
    return session.run(
        None, {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
    )


def find_line(function, text):
    """Return the number of the first line of `function`, or of its `forward`, that has `text`."""
    lines, first_line = inspect.getsourcelines(getattr(function, "forward", function))
    return first_line + next(index for index, line in enumerate(lines) if text in line)


def get_line(result):
    return get_region(result)["startLine"]


def get_stage_rows(run):
    """Return the coverage table's rows by stage and reference."""
    return {(row["name"], row["reference"]): row for row in run.bag["checks"]["stages"]}


def create_wrong_translation():
    """Return a `custom_translation_table` that translates `relu` to `Abs`."""
    op = needs.require_module("onnxscript").opset18

    def wrong_relu(x):
        return op.Abs(x)

    return {torch.ops.aten.relu.default: wrong_relu}


@contextlib.contextmanager
def inject_faulty_rule():
    """Add the rule `drop_relu` to those with which an export is optimized."""
    rewriter = needs.require_module("onnxscript.rewriter")
    rule = rewriter.pattern.RewriteRule(
        lambda op, x: op.Relu(x), lambda op, x: op.Identity(x), name="drop_relu"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewriter, "_DEFAULT_REWRITE_RULES", (rule, *rewriter._DEFAULT_REWRITE_RULES))
        yield
