import os
import re
import signal

import pytest

from diagnostics.cli.main import main
from diagnostics.integrations.rules import FIRST_BAD_STEP
from tests.support import needs
from tests.support.bisection import VARYING_STEPS, run_bisect
from tests.support.programs import read_saved_run
from tests.support.recorded import Run, get_artifact, get_markdown, get_region


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_reported_step(process):
    """Return the number and name of the step in the log of a bisection that succeeded."""
    assert process.returncode == 0
    properties = read_saved_run().only_result["properties"]
    return properties["number"], properties["step"]


@pytest.mark.parametrize("bad_step", [1, 13, 20])
def test_first_bad_step_is_reported_at_its_line_in_logarithmic_trials(bad_step):
    process = run_bisect(f"assert {bad_step} not in ran")
    assert get_reported_step(process) == (bad_step, f"rule-{bad_step}")
    assert (read_saved_run().only_result["ruleId"], read_saved_run(1).texts) == (
        FIRST_BAD_STEP.id,
        ["AssertionError"],
    )
    assert process.stdout.splitlines() == read_saved_run().texts
    assert (
        get_artifact(read_saved_run().only_result)["uri"],
        get_region(read_saved_run().only_result)["startLine"],
    ) == ("script.py", 6)
    assert os.path.getsize("trials") <= 9


@needs.posix
def test_crash_is_bad_and_trials_leave_no_logs(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_DIR", "logs")
    assert run_bisect("7 in ran and os.abort()").returncode == 0
    [name] = os.listdir("logs")
    assert "SIGABRT" in get_markdown(Run(f"logs/{name}").only_result)
    assert Run(f"logs/{name}").only_result["properties"] == {"step": "rule-7", "number": 7}


def test_skip_variable_applies_and_inherited_limit_is_ignored(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_SKIP", "rule-2")
    monkeypatch.setenv("DIAGNOSTICS_LIMIT", "1")
    assert get_reported_step(run_bisect("assert not {2, 5} & set(ran)")) == (4, "rule-5")


@pytest.mark.parametrize(("last_line", "is_successful"), [("pass", True), ("1 / 0", False)])
def test_no_step_is_reported_if_the_result_is_independent_of_the_steps(last_line, is_successful):
    process = run_bisect(last_line, "-o", "whole.sarif")
    assert (process.returncode, len(process.stdout.splitlines())) == (1, 1)
    assert Run("whole.sarif").invocation["executionSuccessful"] is is_successful
    assert "first-bad-step" not in str(Run("whole.sarif").log)


def test_no_step_is_reported_if_the_failure_does_not_reproduce():
    process = run_bisect("sys.exit(os.path.getsize('trials') == 1)")
    assert (process.returncode, process.stdout) == (2, "")
    assert FIRST_BAD_STEP.id not in str(read_saved_run().log)


@pytest.mark.parametrize("other_failure", ["1 / 0", "sys.exit(125)", "sys.exit(1)"])
def test_trial_with_a_different_failure_is_skipped(other_failure):
    process = run_bisect(f"len(ran) < 12 and {other_failure}; assert 15 not in ran")
    assert get_reported_step(process) == (15, "rule-15")


def test_exit_from_a_different_location_is_a_different_failure():
    process = run_bisect("ran or sys.exit('too deep'); 15 in ran and sys.exit('wrong')")
    assert get_reported_step(process) == (15, "rule-15")


def test_timeout_is_skipped_if_the_full_run_fails_differently():
    process = run_bisect(
        "ran or __import__('time').sleep(600); assert 15 not in ran", "--timeout", "4"
    )
    assert get_reported_step(process) == (15, "rule-15")


def test_no_step_is_reported_if_the_preceding_trial_is_skipped():
    process = run_bisect("len(ran) == 14 and sys.exit(125); assert 15 not in ran")
    assert (process.returncode, process.stdout) == (2, "")
    assert re.findall(r"rule-\d+", process.stderr.splitlines()[-1]) == ["rule-14", "rule-15"]


def test_no_step_is_reported_if_the_step_order_varies():
    process = run_bisect("assert not ran", steps=VARYING_STEPS)
    assert (process.returncode, process.stdout) == (2, "")
    assert len(set(re.findall(r"rule-\d+", process.stderr.splitlines()[-1]))) == 2


def test_timeout_is_bad_if_the_full_run_times_out():
    process = run_bisect("20 in ran and __import__('time').sleep(600)", "--timeout", "4")
    assert get_reported_step(process) == (20, "rule-20")
    assert read_saved_run(1).invocation["executionSuccessful"] is False


@needs.posix
def test_sigterm_terminates_bisection_without_reporting_a_step():
    process = run_bisect("os.kill(os.getppid(), 15); __import__('time').sleep(60)")
    assert (process.returncode, process.stdout) == (-signal.SIGTERM, "")
    assert os.path.getsize("trials") == 1


@pytest.mark.parametrize("arguments", [[], ["missing.py"], ["-m", "missing"], ["-m", ".relative"]])
def test_missing_program_exits_with_2(arguments, capsys):
    assert main(["bisect", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
