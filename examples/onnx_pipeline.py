"""Record real ONNX passes on real models, and find the pass that broke one.

    python examples/onnx_pipeline.py [MODEL.onnx ...] [--out DIR]

Without paths, it uses the models bundled with the onnx package.
"""

import argparse
import collections
import json
import logging
import sys
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common
from onnxscript.version_converter import ConvertVersionPass

from diagnostics import DiagnosticContext, DiagnosticOptions, Level
from diagnostics.integrations.onnx import record_onnx

BUNDLED_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def optimize_model(model):
    """Run a correct pipeline on `model`. Neither pipeline calls this library."""
    common.ShapeInferencePass()(model)
    onnxscript.optimizer.optimize(model)


def convert_model(model):
    """Convert `model` to opset 18. On squeezenet, a converter bug makes `CheckerPass` raise."""
    ir.passes.Sequential(ConvertVersionPass(18), common.CheckerPass(full_check=True))(model)


def record_pipeline(pipeline, paths, output, *, verify):
    """Run `pipeline` on each model in `paths`, save one log to `output`, and return the context."""
    context = DiagnosticContext(
        "onnx-pipeline",
        "1.0.0",
        DiagnosticOptions(verbosity_level=logging.DEBUG),
        output=output,
        information_uri="https://onnx.ai/ir-py/",
    )
    with context, record_onnx(verify=verify):
        for path in paths:
            model = load_model(path)
            try:
                with context.record_pass(path.stem.removeprefix("light_")):
                    pipeline(model)
            except ir.passes.PassError as error:  # Already recorded; continue with the next model.
                print(f"  {path.name}: ONNX IR blames the {get_failed_pass_name(error)}")
    return context


def load_model(path):
    """Load the ONNX model at `path`, or exit with a one-line error."""
    try:
        model = ir.load(path)
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except Exception as error:
        sys.exit(f"{path}: not an ONNX model ({type(error).__name__})")
    if not model.ir_version:
        sys.exit(f"{path}: not an ONNX model (it has no IR version)")
    return model


def get_failed_pass_name(error):
    """Extract the pass's class name from the `<....CheckerPass object at 0x...>` in `error`."""
    return str(error).partition(" object at ")[0].rpartition(".")[2]


def print_changes(log_path):
    """Print the passes that changed each model, from the timeline in the file `log_path`."""
    passes = json.loads(log_path.read_bytes())["runs"][0]["properties"]["diagnostics"]["passes"]
    changes_by_model = collections.defaultdict(list)
    for pass_ in passes:
        if "parent" not in pass_:
            names = changes_by_model[pass_["name"], pass_["durationNs"]]
        elif pass_.get("changed"):
            names.append(pass_["name"].removesuffix("Pass"))
    for (model, duration_ns), names in changes_by_model.items():
        pass_list = ", ".join(dict.fromkeys(names)) or "no pass"
        print(f"  {model:14}{duration_ns / 1e6:6.0f} ms  changed by {pass_list}")


def print_errors(context):
    """Print the `broken-ir` errors of `context`, or all errors if there are none."""
    errors = [diagnostic for diagnostic in context.diagnostics if diagnostic.level is Level.ERROR]
    for diagnostic in [
        diagnostic for diagnostic in errors if diagnostic.rule.name == "broken-ir"
    ] or errors:
        print(f"  The log says: {diagnostic.message}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR")
    args = parser.parse_args()
    for path in args.models:
        load_model(path)  # Reject an invalid path before anything is written.
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"{args.out}: {error.strerror} (--out must be a writable directory)")
    # The libraries' warnings go to the logs. Without a handler, Python would print each as well.
    logging.getLogger().addHandler(logging.NullHandler())

    healthy_log, broken_log = args.out / "healthy.sarif", args.out / "broken.sarif"
    print(f"Optimizing, into {healthy_log}")
    models = args.models or sorted(BUNDLED_MODEL_DIRECTORY.glob("*.onnx"))
    context = record_pipeline(optimize_model, models, healthy_log, verify=bool(args.models))
    print_changes(healthy_log)
    print_errors(context)

    print(f"\nConverting to opset 18, with each pass verified, into {broken_log}")
    models = args.models or [BUNDLED_MODEL_DIRECTORY / "light_squeezenet.onnx"]
    context = record_pipeline(convert_model, models, broken_log, verify=True)
    print_errors(context)
    if not any(diagnostic.level is Level.ERROR for diagnostic in context.diagnostics):
        print("  No pass broke a model.")


if __name__ == "__main__":
    main()
