import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.onnx_models import get_bundled_path
from tests.support.recorded import Run, get_pass_path, get_text

needs.require_module("onnxscript")


def run_demo(directory, *arguments):
    command = [sys.executable, needs.ROOT / "examples/onnx_pipeline.py", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_demo_names_the_passes_that_changed_nine_models_and_broke_one(tmp_path):
    process = run_demo(tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.count("changed by ShapeInference") == 9
    assert "ONNX IR blames the CheckerPass" in process.stdout
    assert "error" not in Run(tmp_path / "out/healthy.sarif", check=False).levels
    broken_run = Run(tmp_path / "out/broken.sarif")
    (result,) = [result for result in broken_run.results if result["ruleId"] == "DIAG003"]
    assert get_pass_path(result).endswith("ConvertVersionPassRequiresInline")
    assert "ratio" in get_text(result)
    assert get_text(result).splitlines()[0] in process.stdout


def test_demo_accepts_a_model_path(tmp_path):
    process = run_demo(tmp_path, get_bundled_path("zfnet512"), "--out", "logs")
    assert "No pass broke a model." in process.stdout
    assert Run(tmp_path / "logs/healthy.sarif").statuses["zfnet512"] == "ok"


@pytest.mark.parametrize("content", [None, b"not a model"])
def test_invalid_path_prints_one_line_and_writes_nothing(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    process = run_demo(tmp_path, "bad.onnx")
    [line] = process.stderr.splitlines()
    assert (process.returncode, line[:10]) == (1, "bad.onnx: ")
    assert not (tmp_path / "out").exists()
