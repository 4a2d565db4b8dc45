"""The guarantees that every adapter of the checking engine gives.

An adapter here has a `name`, the `rule_id` and `culprit` of its error, the flags `has_workaround`
and `has_line`, a `record()` block, and `run(is_faulty, workaround=None)`, which runs a small
program and returns its outputs. Its faulty line is marked with the comment `# fault`.
"""

import inspect
import linecache
import os
import random
import subprocess
import sys
import warnings

import pytest

from tests.integrations.conformance import (
    adapters_callbacks,
    adapters_compile,
    adapters_export,
    adapters_onnx,
)
from tests.support import needs
from tests.support.recorded import Run, create_context, get_artifact, get_region

np, torch = needs.require_module("numpy"), needs.require_module("torch")

MODULES = adapters_callbacks, adapters_onnx, adapters_export, adapters_compile
ADAPTERS = [adapter for module in MODULES for adapter in module.ADAPTERS]

for_each_adapter = pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: adapter.name)


def run_checked(adapter, is_faulty, workaround=None, **options):
    """Return the log and the outputs of the adapter's program."""
    with create_context(**options) as context, adapter.record():
        outputs = adapter.run(is_faulty, workaround)
    return Run(options.get("output", context)), outputs


def get_errors(run):
    return [result for result in run.results if result.get("level") == "error"]


def get_host_state():
    return {
        "random": random.getstate(),
        "numpy.random": np.random.get_state()[1].tolist(),
        "torch.random": torch.get_rng_state().tolist(),
        "grad": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "threads": torch.get_num_threads(),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "files": sorted(os.listdir()),
    }


def seed_generators():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@for_each_adapter
def test_correct_program_passes_as_fully_checked(adapter):
    run, _ = run_checked(adapter, is_faulty=False)
    checks = run.bag["checks"]
    assert get_errors(run) == []
    assert (checks["agreed"] > 0, checks["differed"], checks["unchecked"]) == (True, 0, 0)
    assert all(row["checked"] for row in checks["stages"])


@for_each_adapter
def test_fault_is_attributed_with_a_workaround_and_a_reproducer(adapter, tmp_path):
    run, _ = run_checked(adapter, is_faulty=True, reproducers=True, output=tmp_path / "log.sarif")
    [error] = get_errors(run)
    assert (error["ruleId"], error["properties"].get("culprit")) == (
        adapter.rule_id,
        adapter.culprit,
    )
    if getattr(adapter, "has_line", True):
        path = inspect.getfile(type(adapter))
        assert get_artifact(error)["uri"].endswith(os.path.basename(path))
        assert "# fault" in linecache.getline(path, get_region(error)["startLine"])

    directory = tmp_path / error["properties"]["reproducer"]
    if getattr(adapter, "has_script", True):
        assert "import diagnostics" not in (directory / "reproduce.py").read_text()
        command = [sys.executable, directory / "reproduce.py"]
        completed = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "AssertionError" in completed.stderr
    assert any(directory.iterdir())

    if adapter.has_workaround:
        run, outputs = run_checked(adapter, is_faulty=True, workaround=error)
        assert get_errors(run) == []
        for actual, expected in zip(outputs, adapter.run(False), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@for_each_adapter
def test_check_leaves_the_outputs_and_the_state_of_the_host_unchanged(
    adapter, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    seed_generators()
    expected_outputs = adapter.run(True)
    expected_state = get_host_state()
    seed_generators()
    _, outputs = run_checked(adapter, is_faulty=True)
    assert get_host_state() == expected_state
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_array_equal(actual, expected)
