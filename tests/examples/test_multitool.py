"""Microsoft's SARIF validator finds no error and no warning in the demo's logs."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import needs

# Disables the rule that requests every URL in a log.
OFFLINE_CONFIG = """<Properties><Properties Key="SARIF2006.UrisShouldBeReachable.Options">
<Property Key="RuleEnabled" Value="Disabled" Type="Driver.RuleEnabledState" />
</Properties></Properties>"""


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    needs.require_program("Sarif.Multitool")
    needs.require_module("onnxscript")
    directory = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "examples/onnx_pipeline.py", "--out", directory]
    subprocess.run(command, cwd=needs.ROOT, check=True, capture_output=True)
    (directory / "offline.xml").write_text(OFFLINE_CONFIG)
    return directory


def validate_with_multitool(log):
    """Return the violations in `log`, from the validator's report: its exit status is always 0."""
    options = ["--config", "offline.xml", "--rule-kind", "Sarif;Ghas", "--log", "ForceOverwrite"]
    command = ["Sarif.Multitool", "validate", log.name, "-o", "report.sarif", *options]
    environment = {**os.environ, "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    subprocess.run(command, cwd=log.parent, env=environment, check=True, capture_output=True)
    [run] = json.loads((log.parent / "report.sarif").read_text(encoding="utf-8-sig"))["runs"]
    assert run["invocations"][0]["executionSuccessful"]
    return [(result["ruleId"], result["message"].get("arguments")) for result in run["results"]]


@pytest.mark.parametrize("name", ["healthy.sarif", "broken.sarif"])
def test_demo_log_has_no_violations(demo_directory, name):
    assert validate_with_multitool(demo_directory / name) == []


def test_validator_detects_an_invalid_rule_index(demo_directory):
    log = json.loads((demo_directory / "broken.sarif").read_bytes())
    log["runs"][0]["results"][0]["ruleIndex"] = 99
    (demo_directory / "damaged.sarif").write_text(json.dumps(log))
    assert validate_with_multitool(demo_directory / "damaged.sarif") != []
