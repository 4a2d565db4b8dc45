"""The commands on logs recorded by two ranks, combined with other tools' logs."""

import json
import logging

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, Rule
from tests.support import needs
from tests.support.sample_logs import run_cli

SLOW = Rule("EX002", "slow-op", "{op} is slow.")


@pytest.fixture(autouse=True)
def _record_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = DiagnosticOptions(verbosity_level=logging.DEBUG)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        states = iter(["before", f"after {rank}"])
        with (
            DiagnosticContext("tool", "1", options, output=f"logs/{rank}.sarif") as context,
            context.record_pass("lower", ir=states.__next__),
        ):
            context.report(SLOW, op=f"op{rank}")


@pytest.mark.parametrize("tool", ["bandit", "ruff", "ruff-syntax-error", "eslint-syntax-error"])
def test_github_merge_with_another_tools_log_is_valid_and_complete(capsys, tool):
    other_log = needs.require_corpus() / "tools" / f"{tool}.sarif"
    assert run_cli(capsys, "merge", "logs", other_log, "--github", "-o", "up.sarif")[0] == 0
    assert run_cli(capsys, "validate", "--github", "up.sarif")[0] == 0
    before, after = (
        json.loads(run_cli(capsys, "show", *logs, "--format", "json")[1])
        for logs in (["logs", other_log], ["up.sarif"])
    )
    assert len(after["runs"]) == 2
    assert sorted(entry["message"] for entry in after["results"]) == sorted(
        entry["message"] for entry in before["results"]
    )


def test_combined_ranks_are_separate_processes_in_the_trace(capsys):
    run_cli(capsys, "merge", "logs", "--github", "-o", "up.sarif")
    events = json.loads(run_cli(capsys, "show", "up.sarif", "--format", "trace")[1])["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert [name.split(" · ")[1] for name in names] == ["rank 0", "rank 1"]
