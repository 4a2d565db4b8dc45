"""Each test runs pytest in a subprocess, which discovers the plugin as it would for a user."""

import json
import os
import subprocess
import sys

import pytest

from diagnostics import sarif

SUITE = """
import pytest
from diagnostics import DiagnosticContext, Rule, current_context, report

SLOW = Rule("EX002", "slow-op", "{op} is slow.")

def test_passes(diagnostic_context):
    assert current_context() is diagnostic_context and not diagnostic_context.diagnostics
    report(SLOW, op="Relu")

def test_has_no_context():
    assert current_context() is None

@pytest.mark.parametrize("op", ["a/b", "a:b"])
def test_fails(diagnostic_context, op):
    report(SLOW, op=op)
    assert op == "Gelu"

def test_opens_contexts():
    for name in "first", "second":
        with DiagnosticContext(name, "1.0"):
            report(SLOW, op=name)
    pytest.fail("no")

@pytest.mark.xfail
def test_fails_as_expected(diagnostic_context):
    raise KeyError

def test_fails_without_a_context():
    raise KeyError

@pytest.fixture
def failing_teardown(diagnostic_context):
    yield
    raise KeyError

def test_teardown(failing_teardown):
    report(SLOW, op="late")
"""
EXPECTED_SUMMARY = "4 failed, 3 passed, 1 xfailed, 1 error"


@pytest.fixture
def run_pytest(tmp_path):
    def run(*arguments, suite=SUITE, ini="", plugins=("diagnostics",)):
        (tmp_path / "test_it.py").write_text(suite)
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{ini}")
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *(f"-p{name}" for name in plugins), *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
        )
        return process.stdout + process.stderr

    return run


def get_messages(run):
    return [result["message"]["text"] for result in run["results"]]


def test_only_failed_tests_save_a_log_with_their_failure(run_pytest, tmp_path):
    output = run_pytest("--diagnostics-dir=output/logs")
    assert EXPECTED_SUMMARY in output
    paths = sorted((tmp_path / "output" / "logs").iterdir())
    assert [path.name.rpartition("-")[0] for path in paths] == [
        "test_it.py-test_fails-a-b",
        "test_it.py-test_fails-a-b",
        "test_it.py-test_opens_contexts",
        "test_it.py-test_teardown",
    ]
    for path in paths:
        assert sarif.validate(path) == []
        assert f"\n{path}\n" in output

    (run,), _, explicit_runs, (teardown_run,) = (
        json.loads(path.read_bytes())["runs"] for path in paths
    )
    slow, failure = get_messages(run)
    assert slow in ("a/b is slow.", "a:b is slow.")
    assert failure.startswith("AssertionError: assert 'a")
    location = run["results"][1]["locations"][0]["physicalLocation"]
    assert (location["artifactLocation"]["uri"], location["region"]["startLine"]) == (
        "test_it.py",
        17,
    )
    assert run["invocations"][0]["executionSuccessful"] is False
    assert list(map(get_messages, explicit_runs)) == [["first is slow."], ["second is slow."]]
    assert get_messages(teardown_run) == ["late is slow."]


def test_save_error_is_printed_and_changes_no_test_outcome(run_pytest, tmp_path):
    (tmp_path / "file").touch()
    output = run_pytest(ini="diagnostics_dir = file/logs")
    assert EXPECTED_SUMMARY in output
    assert output.count(".sarif: not saved: ") == 4
    rejected = run_pytest("--diagnostics-dir=file")
    assert (EXPECTED_SUMMARY in rejected, "--diagnostics-dir" in rejected) == (False, True)


def test_plugin_writes_and_prints_nothing_without_the_option(run_pytest, tmp_path):
    suite = SUITE + (
        "def test_is_light(diagnostic_context):\n"
        "    import sys\n"
        "    assert not {'rich', 'yaml', 'jsonschema', 'sarif_om'} & set(sys.modules)\n"
    )
    output = run_pytest(suite=suite)
    assert EXPECTED_SUMMARY.replace("3 passed", "4 passed") in output
    assert "diagnostics of failed tests" not in output
    assert not list(tmp_path.rglob("*.sarif*"))


def test_unused_plugin_does_not_import_the_package(run_pytest):
    suite = "import sys\ndef test_it(): assert 'diagnostics' not in sys.modules"
    assert "1 passed" in run_pytest(suite=suite)


def test_project_may_have_a_module_named_diagnostics(run_pytest, tmp_path):
    (tmp_path / "diagnostics.py").write_text("OWN = True")
    suite = "import diagnostics\ndef test_it(): assert diagnostics.OWN"
    assert "1 passed" in run_pytest(suite=suite)
