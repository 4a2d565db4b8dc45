import json
import subprocess
import sys

import pytest

from diagnostics import sarif
from tests.support import needs
from tests.support.onnx_models import get_bundled_path
from tests.support.recorded import get_pass_path

EXAMPLE = needs.ROOT / "examples" / "dask_cluster.py"

# Runs the example against a cluster that is already up, with a task that kills its worker.
RUNNING_CLUSTER_SCRIPT = """
import os, sys
import dask, dask_cluster, cloudpickle

def check_or_crash(name, data, check=dask_cluster.check_model):
    return os._exit(1) if name == "fatal.onnx" else check(name, data)

cloudpickle.register_pickle_by_value(dask_cluster)
dask_cluster.check_model = check_or_crash
dask.config.set({"distributed.scheduler.allowed-failures": 0})
with dask_cluster.create_local_cluster() as cluster:
    for name in "garbage", "fatal":
        sys.argv[1:] = [f"{name}.onnx", "-o", f"{name}.sarif", "--scheduler"]
        sys.argv.append(cluster.scheduler_address)
        dask_cluster.main()
"""

# Runs the example with a pass that makes the model invalid in place of the version converter.
BUGGY_PASS_SCRIPT = """
import cloudpickle, dask_cluster, onnx_ir as ir

class AddUnknownAttribute(ir.passes.InPlacePass):
    def call(self, model):
        model.graph[-1].attributes.add(ir.AttrInt64("injected_attribute", 1))
        return ir.passes.PassResult(model, modified=True)

def check_with_buggy_pass(name, data, check=dask_cluster.check_model):
    check.__globals__["ConvertVersionPass"] = lambda target_version: AddUnknownAttribute()
    return check(name, data)

cloudpickle.register_pickle_by_value(dask_cluster)
dask_cluster.check_model = check_with_buggy_pass
dask_cluster.main()
"""


@pytest.fixture(autouse=True)
def _dask_and_onnx():
    needs.require_module("distributed")
    needs.require_module("onnxscript")


def read_valid_runs(path):
    assert sarif.validate(path) == []
    return json.loads(path.read_bytes())["runs"]


def get_error_messages(run):
    return [result["message"]["text"] for result in run["results"] if result["level"] == "error"]


def test_logs_of_nine_models_are_merged_from_the_workers(tmp_path):
    with subprocess.Popen([sys.executable, EXAMPLE, "-o", "all.sarif"], cwd=tmp_path) as client:
        assert client.wait(timeout=300) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["all.sarif"]

    runs = read_valid_runs(tmp_path / "all.sarif")
    by_model = {run["properties"]["diagnostics"]["passes"][0]["name"]: run for run in runs}
    assert len(runs) == len(by_model) == 9
    worker_pids = {run["invocations"][0]["processId"] for run in runs}
    assert len(worker_pids) == 2
    assert client.pid not in worker_pids

    assert get_error_messages(by_model["resnet50"]) == []
    assert by_model["resnet50"]["invocations"][0]["executionSuccessful"] is True


def test_a_pass_that_breaks_a_model_on_a_worker_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parent))
    command = [sys.executable, "-B", "-c", BUGGY_PASS_SCRIPT, get_bundled_path("resnet50")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    (run,) = read_valid_runs(tmp_path / "out/cluster.sarif")
    (result,) = [result for result in run["results"] if result["ruleId"] == "DIAG003"]
    assert get_pass_path(result).endswith("/AddUnknownAttribute")
    assert "injected_attribute" in result["message"]["text"]
    assert run["invocations"][0]["executionSuccessful"] is False


def test_a_task_that_raises_or_crashes_its_worker_reports_an_error(tmp_path, monkeypatch):
    for name in "garbage", "fatal":
        (tmp_path / f"{name}.onnx").write_text("no model")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parent))
    command = [sys.executable, "-B", "-c", RUNNING_CLUSTER_SCRIPT]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    (garbage,), (fatal,) = (
        read_valid_runs(tmp_path / f"{name}.sarif") for name in ("garbage", "fatal")
    )
    assert get_error_messages(garbage)[0].startswith("DecodeError")
    assert get_error_messages(fatal)[0].startswith("No log came back for fatal.onnx: ")
