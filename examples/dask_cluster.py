"""Convert and check ONNX models on a Dask cluster, and merge the results into one log.

    python examples/dask_cluster.py [MODEL.onnx ...] [-o FILE] [--scheduler ADDRESS]

Without paths, it uses the models bundled with the onnx package. Without a scheduler, it starts two
local workers. Dask transfers the models and logs, so no shared file system is needed.
"""

import argparse
import contextlib
import logging
import sys
from pathlib import Path

import onnx
import onnx_ir as ir
from dask.distributed import Client, LocalCluster
from onnx_ir.passes import common
from onnxscript.version_converter import ConvertVersionPass

from diagnostics import DiagnosticContext, Level, Rule, sarif
from diagnostics.integrations.onnx import record_onnx

BUNDLED_MODEL_DIRECTORY = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
TOOL = "onnx-check", "1.0.0"
TASK_LOST = Rule("EX010", "task-lost", "No log came back for {model}: {cause}", level=Level.ERROR)


def check_model(name, data):
    """Convert and verify the serialized model `data` on a worker.

    Return the SARIF log, whether or not the conversion succeeds.
    """
    context = DiagnosticContext(*TOOL)
    # Suppress the exception outside the context, which has then recorded it and failed the run.
    with contextlib.suppress(Exception), context, record_onnx(verify=True):  # noqa: SIM117
        with context.record_pass(name):
            model = ir.from_proto(onnx.load_from_string(data))
            ir.passes.Sequential(ConvertVersionPass(18), common.CheckerPass())(model)
    return context.sarif_log()


def gather_logs(futures):
    """Yield the log of each future, or a `task-lost` log if its worker crashed."""
    for name, future in futures.items():
        try:
            yield future.result()
        except Exception as error:
            context = DiagnosticContext(*TOOL)
            context.report(TASK_LOST, model=name, cause=error)
            yield context.sarif_log()


def create_local_cluster():
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.ERROR,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL.onnx")
    parser.add_argument("-o", "--output", default="out/cluster.sarif", metavar="FILE")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="scheduler of a running cluster")
    args = parser.parse_args()
    paths = {str(path): path for path in args.models}
    if not paths:
        bundled_paths = sorted(BUNDLED_MODEL_DIRECTORY.glob("*.onnx"))
        paths = {path.stem.removeprefix("light_"): path for path in bundled_paths}
    try:
        models = {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")

    cluster = contextlib.nullcontext(args.scheduler) if args.scheduler else create_local_cluster()
    with cluster as address, Client(address) as client:
        futures = {name: client.submit(check_model, name, data) for name, data in models.items()}
        merged = sarif.merge(gather_logs(futures))
    sarif.dump(merged, args.output)

    for name, run in zip(models, merged.runs, strict=True):
        error_count = sum(result.level == "error" for result in run.results)
        worker = f"{run.invocations[0].machine}, process {run.invocations[0].process_id}"
        print(f"{name:14} {'failed' if error_count else 'ok':7} on {worker}")
    print(f"Read it with: diagnostics show {args.output}")


if __name__ == "__main__":
    main()
