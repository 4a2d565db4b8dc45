"""The coverage table in each view, and the gate `--fail-on unchecked`."""

import json

import pytest

from tests.support.sample_logs import run_cli
from tests.support.views import create_log, create_result, create_run, run_show, save_log

SESSION = {"name": "session", "reference": "the module", "checked": 3, "total": 5}
SESSION |= {"error": 1.2e-7, "threshold": 1.5e-5}
INT8 = {"name": "int8 | <b>", "reference": "its input", "checked": 1, "total": 1}
INT8 |= {"error": 0.05, "cosine": 0.99871, "top1Agreement": 0.75}
CHECKS = {"agreed": 4, "differed": 0, "unchecked": 0, "stages": [SESSION, INT8]}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_terminal_has_one_row_for_each_stage_and_counts_unchecked_calls(capsys):
    lines = run_show(capsys, create_log(create_run(checks=CHECKS))).splitlines()
    assert lines[-6:-1] == [
        "Stage       Compared with  Calls checked  Error                           Threshold",
        "session     the module     3 of 5         1.2e-07                         1.5e-05",
        "int8 | <b>  its input      1 of 1         0.05, cosine 0.9987, top-1 75%  -",
        "",
        "Outputs agree: 4 of 6 calls over 2 stages; lowest cosine of a lossy stage 0.9987",
    ]


def test_stage_name_is_escaped_in_markdown_and_html(capsys):
    assert r"| int8 \| \<b> | its input | 1 of 1 |" in run_show(
        capsys, create_log(create_run(checks=CHECKS)), "--format", "markdown"
    )
    page = run_show(capsys, create_log(create_run(checks=CHECKS)), "--format", "html")
    assert "<td>int8 | &lt;b&gt;</td><td>its input</td><td>1 of 1</td>" in page


def test_rows_of_several_runs_are_combined_in_json(capsys):
    other = CHECKS | {"stages": [SESSION | {"error": 3e-7, "threshold": 1e-5}]}
    output = run_show(
        capsys, create_log(create_run(checks=CHECKS), create_run(checks=other)), "--format", "json"
    )
    session, _ = json.loads(output)["checks"]["stages"]
    expected = SESSION | {"checked": 6, "total": 10, "error": 3e-7, "differed": 0}
    assert session == expected | {"cosine": None, "top1Agreement": None}


@pytest.mark.parametrize(
    ("level", "rule_id", "expected_status"),
    [("warning", "DIAG101", 0), ("warning", "DIAG007", 1), ("error", "DIAG101", 1)],
)
def test_unchecked_gate_fails_only_on_errors_and_not_checked(
    capsys, level, rule_id, expected_status
):
    path = save_log(create_log(create_run([create_result("Text.", level, rule_id)], checks=CHECKS)))
    assert run_cli(capsys, "show", path, "--fail-on", "unchecked")[0] == expected_status
