"""The pre-commit hooks, and the workflow in docs/ci-and-tests.md, run as in CI."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from diagnostics import DiagnosticContext
from diagnostics.cli.main import main
from tests.support import needs
from tests.support.catalogues import TOML

HOOKS = yaml.safe_load((needs.ROOT / ".pre-commit-hooks.yaml").read_bytes())


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_hook(name):
    """Run the hook `name` on the working directory as pre-commit would, and return its status."""
    (hook,) = (hook for hook in HOOKS if hook["id"] == name)
    files = [file for file in os.listdir() if re.search(hook["files"], file)]
    program, *arguments = shlex.split(hook["entry"]) + hook.get("args", [])
    assert (program, bool(files)) == ("diagnostics", True)
    return main(arguments + files * hook.get("pass_filenames", True))


def test_hooks_reject_an_invalid_log_and_an_invalid_catalogue():
    DiagnosticContext("tool", "1.0").dump("good.sarif.gz")
    Path("rules.toml").write_text(TOML, encoding="utf-8")
    Path("other.json").write_text("[]")
    assert run_hook("validate-sarif") == run_hook("check-rules") == 0
    Path("bad.SARIF").write_text('{"version": "2.1.0", "runs": [{}]}')
    Path("rules.toml").write_text('[[rules]]\nid = "EX001"')
    assert run_hook("validate-sarif") == run_hook("check-rules") == 1


def read_code_block(title):
    page = (needs.ROOT / "docs" / "ci-and-tests.md").read_text(encoding="utf-8")
    return re.search(rf'title="{title}"\n(.*?)```', page, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("script_suffix", "expected_statuses", "expected_text"),
    [
        ("", [0, 0, 0], "Gelu is slow."),
        ("    import os; os._exit(9)\n", [9, 1, 0], "DIAG005"),
    ],
    ids=["succeeded", "killed"],
)
def test_workflow_gates_and_uploads_even_after_a_kill(
    script_suffix, expected_statuses, expected_text
):
    Path("export.py").write_text(read_code_block("export.py") + script_suffix)
    steps = yaml.safe_load(read_code_block("export.yml"))["jobs"]["export"]["steps"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    processes = [
        subprocess.run([needs.require_program("bash"), "-ec", step["run"]], env=environment)
        for step in steps
        if "name" in step
    ]
    assert [process.returncode for process in processes] == expected_statuses
    assert expected_text in Path("summary.md").read_text(encoding="utf-8")
    assert expected_text in Path("upload.sarif").read_text(encoding="utf-8")
    assert main(["validate", "--github", "upload.sarif"]) == 0
