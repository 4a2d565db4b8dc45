"""The ONNX parts of a reproducer script. They import library passes and rules by name."""

import ast
import inspect
import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto

from diagnostics.checking import ScriptPart, save_arrays
from diagnostics.integrations.onnx import _compat, ort_values
from diagnostics.integrations.onnx.calls import Application, PassCall
from diagnostics.integrations.onnx.execution import SessionConfig
from diagnostics.integrations.onnx.feeds import Feed, get_dtype

INPUT_NAME, MODEL_NAME, AFTER_NAME = "input.onnx", "model.onnx", "after.onnx"
BROKEN_MODEL_TEXT = "The model is now broken"

_RUN_MODEL = """\
def run_model(name, inputs_name, level=0, disabled_optimizers=(), entries=(), run=None):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    for key, value in entries:
        options.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(
        DIRECTORY / name, options, ["CPUExecutionProvider"], disabled_optimizers=disabled_optimizers
    )
    if inputs_name is None:
        return {}
    names = [output.name for output in session.get_outputs()]
    feed = dict(np.load(DIRECTORY / inputs_name, allow_pickle=inputs_name.endswith(".pkl")))
    return dict(zip(names, run(session, feed) if run else session.run(names, feed)))"""
_RUN_TRANSFORMED = """\
with tempfile.TemporaryDirectory() as directory:
    path = Path(directory, "model.onnx")
    ir.save(transform(), path, external_data="weights")
    {statement}"""
_VERIFY_TRANSFORMED = f"""\
model = transform()
try:
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
except Exception as error:
    raise AssertionError(f"{BROKEN_MODEL_TEXT}: {{error}}") from None"""


def write_inputs(directory: Path, model_name: str, feed: Feed) -> str:
    """Save `feed` for the model `model_name`, and return the file's name.

    It is a pickle if `.npz` cannot store an input: a sequence, a map or a type that numpy lacks.
    """
    stem = "inputs" if model_name == MODEL_NAME else f"{Path(model_name).stem}-inputs"
    if any(
        not isinstance(value, np.ndarray) or ort_values.is_narrow_type(value.dtype.name)
        for value in feed.values()
    ):
        (directory / f"{stem}.pkl").write_bytes(pickle.dumps(dict(feed)))
        return f"{stem}.pkl"
    arrays = {
        key: array.astype(str) if array.dtype.hasobject else array for key, array in feed.items()
    }
    save_arrays(directory / f"{stem}.npz", arrays)
    return f"{stem}.npz"


def create_session_part(
    path_expression: str, interface: GraphProto, inputs_name: str | None, config: SessionConfig
) -> ScriptPart:
    """Return the code that runs a model on `inputs_name`, or only loads it if that is None.

    `interface` declares the inputs and outputs of the model at `path_expression`.
    """
    arguments, imports, definitions = [path_expression, repr(inputs_name)], ["import os"], []
    for name in "level", "disabled_optimizers", "entries":
        if value := getattr(config, name):
            arguments.append(f"{name}={value!r}")
    values = *interface.input, *interface.output
    if any(ort_values.is_narrow_type(str(get_dtype(value))) for value in values):
        arguments.append("run=run_with_any_types")
        imports += [
            "import ctypes",
            "from collections.abc import Mapping",
            "from typing import Any",
        ]
        functions = inspect.getmembers(ort_values, inspect.isfunction)
        definitions.append("CheckSkippedError = RuntimeError")
        definitions += [inspect.getsource(function).rstrip() for _, function in functions]
    body = f"return run_model({', '.join(arguments)})"
    return ScriptPart(body, imports, [*definitions, _RUN_MODEL])


def create_transform_part(
    call: PassCall, application: Application | None, model_name: str = MODEL_NAME
) -> ScriptPart | None:
    """Return the code that applies the rule of `application`, or else `call`, to `model_name`.

    Return None for a user's pass or rule, because the user's code is never copied.
    """
    imports: list[str] = []
    rule = application.rewrite.rule if application else None
    try:
        if rule is None:
            expression = _format_pass(call.runner, imports)
        else:
            imports.append("from onnxscript.rewriter import RewritePass")
            expression = f"RewritePass({_format_rules(rule, imports)})"
    except LookupError:
        return None
    return create_loading_part(model_name, f"{expression}(model).model", imports)


def create_loading_part(
    model_name: str = MODEL_NAME, expression: str = "model", imports: Sequence[str] = ()
) -> ScriptPart:
    """Return the code that loads `model_name` as `model`, and returns `expression`."""
    definition = (
        "def transform():\n"
        f"    model = ir.external_data.load_to_model(ir.load(DIRECTORY / {model_name!r}))\n"
        f"    return {expression}"
    )
    return ScriptPart("transform()", ["import onnx_ir as ir", *imports], [definition])


def add_session(transform: ScriptPart, interface: GraphProto, inputs_name: str) -> ScriptPart:
    """Return `transform`, followed by a run of its result, whose graph has `interface`."""
    session = create_session_part("path", interface, inputs_name, SessionConfig())
    return ScriptPart(
        _RUN_TRANSFORMED.format(statement=session.body),
        [*transform.imports, *session.imports, "import tempfile"],
        [*transform.definitions, *session.definitions],
    )


def add_checker(transform: ScriptPart) -> ScriptPart:
    """Return `transform`, followed by `onnx.checker` on its result."""
    return transform._replace(body=_VERIFY_TRANSFORMED, imports=[*transform.imports, "import onnx"])


def _format_rules(rule: Any, imports: list[str]) -> str:
    """Return an expression for a list that contains `rule`. Raises `LookupError`."""
    for module_name, name, candidate in _iter_library_variables("onnxscript.rewriter"):
        if _compat.is_same_rule(candidate, rule):
            imports.append(f"from {module_name} import {name}")
            return f"[{name}]" if candidate is rule else f"{name}.commute()"
    raise LookupError(rule)


def _format_pass(runner: Any, imports: list[str]) -> str:
    """Return the constructor call for `runner`. Raises `LookupError` if there is none."""
    pass_type = type(runner)
    package = pass_type.__module__.partition(".")[0]
    if package not in ("onnx_ir", "onnxscript") or not callable(runner):
        raise LookupError(runner)
    arguments = []
    for name, parameter in inspect.signature(pass_type).parameters.items():
        value = getattr(runner, name, getattr(runner, f"_{name}", parameter.default))
        is_required = parameter.default is parameter.empty
        if _is_literal(value) and (is_required or value != parameter.default):
            arguments.append(f"{name}={value!r}")
        elif is_required and parameter.kind not in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            raise LookupError(name)
    for module_name, name, candidate in _iter_library_variables(package):
        if candidate is pass_type:
            imports.append(f"from {module_name} import {name}")
            return f"{name}({', '.join(arguments)})"
    raise LookupError(runner)


def _iter_library_variables(package: str) -> Iterator[tuple[str, str, object]]:
    """Yield the module, name and value of each global variable, public modules first."""
    module_names = [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]
    for module_name in sorted(module_names, key=lambda name: ("._" in name, len(name))):
        for name, value in list(getattr(sys.modules[module_name], "__dict__", {}).items()):
            yield module_name, name, value


def _is_literal(value: object) -> bool:
    try:
        ast.literal_eval(repr(value))
    except SyntaxError, ValueError:
        return False
    return True
