import json

import pytest

from diagnostics.render.terminal.report import print_summary
from diagnostics.sarif.timeline import extract_merged_timeline
from tests.support.sample_logs import run_cli
from tests.support.views import (
    create_location,
    create_log,
    create_result,
    create_run,
    run_show,
    save_log,
)

AGREED = {"agreed": 1, "differed": 0, "unchecked": 0}
EXTENT = {"outputs": 2, "inputSets": 2, "passes": 14, "largestDifference": 1.42e-06}
SENTENCE = "Outputs agree: 2 outputs, 2 sets of inputs, 14 passes; largest difference 1.4e-06"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_successful_run_reports_its_check_coverage(capsys, format):
    output = run_show(capsys, create_log(create_run(checks=AGREED | EXTENT)), "--format", format)
    assert SENTENCE in output.splitlines()


def test_run_summary_reports_the_check_coverage(capsys, tmp_path):
    print_summary(create_log(create_run(checks=AGREED | EXTENT)), tmp_path / "a.sarif")
    assert SENTENCE in capsys.readouterr().err


@pytest.mark.parametrize(
    ("counts", "sentence"),
    [
        ({"unchecked": 2}, "Only partly checked: 2 checks could not be made, 1 agreed"),
        ({"differed": 1}, "Outputs differ: 1 check found a difference, 1 agreed"),
        ({"agreed": 0}, "Nothing was checked"),
        ({"agreed": 0, "unchecked": 1}, "Nothing was checked: 1 check could not be made"),
    ],
)
def test_skipped_check_or_mismatch_is_never_reported_as_success(capsys, counts, sentence):
    output = run_show(capsys, create_log(create_run(checks=AGREED | counts)))
    assert sentence in output.splitlines()
    assert "succeeded" not in output


def test_match_in_one_run_does_not_mask_an_unchecked_run(capsys):
    unchecked = create_run([create_result("No inputs.", "warning", "DIAG007")])
    assert "Only partly checked" in run_show(
        capsys, create_log(create_run(checks=AGREED), unchecked)
    )


def test_check_totals_are_summed_over_separate_and_combined_runs(capsys):
    runs = [
        create_run(checks=AGREED | EXTENT | {"largestDifference": difference})
        for difference in (0.5, 0.25)
    ]
    expected = "Outputs agree: 4 outputs, 4 sets of inputs, 28 passes; largest difference 0.5"
    assert expected in run_show(capsys, create_log(*runs, create_run()))
    data = json.loads(run_show(capsys, create_log(*runs), "--format", "json"))
    assert data["checks"] == AGREED | {"agreed": 2, "stages": []}
    assert expected in run_show(capsys, create_log(create_run(**extract_merged_timeline(runs))))


def test_checks_are_omitted_unless_requested(capsys):
    assert "checks" not in json.loads(
        run_show(capsys, create_log(create_run()), "--format", "json")
    )
    assert "check" not in run_show(capsys, create_log(create_run()))


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_stopped_run_is_not_a_success_and_does_not_fail_the_gate(capsys, format):
    name = save_log(create_log(create_run(stopped=True)))
    status, out, _ = run_cli(capsys, "show", name, "--format", format, "--fail-on", "note")
    assert (status, "The run was stopped" in out, "succeeded" in out) == (0, True, False)


def test_first_failure_comes_first_and_stopped_ranks_are_listed(capsys):
    def create_failed_run(rank, errors, start):
        failure = {"result": len(errors) - 1, "startNs": 5}
        return create_run(errors, ok=False, rank=rank, start=start, failure=failure)

    crashed_run = create_failed_run(
        0, [create_result("The process died.", rule="DIAG005")], "2026-01-01T00:00:09Z"
    )
    raising_run = create_failed_run(
        2, [create_result("Handled."), create_result("The cause.")], "2026-01-01T00:00:01Z"
    )
    ranks = create_log(crashed_run, create_run(rank=1, stopped=True), raising_run)
    annotations = run_show(capsys, ranks, "--format", "github").splitlines()
    assert [index for index, line in enumerate(annotations) if "The cause." in line] == [0]
    output = run_show(capsys, ranks)
    assert "The cause." in output.splitlines()[0]
    assert output.splitlines()[-2:] == [
        "Stopped by a parent or launcher: rank 1",
        "rank 2 failed first; 2 of 3 runs failed and 1 was stopped: 3 errors",
    ]


def test_first_failure_comes_first_after_a_github_merge(capsys):
    ranks = [
        create_run(
            [create_result(f"Rank {rank} broke.", at=create_location(startLine=rank + 1))],
            failure={"result": 0, "startNs": 9 - rank},
            lanes=[{"processId": rank, "thread": "MainThread"}],
        )
        for rank in range(3)
    ]
    assert (
        run_cli(capsys, "merge", save_log(create_log(*ranks)), "--github", "-o", "b.sarif")[0] == 0
    )
    assert "Rank 2 broke." in run_cli(capsys, "show", "b.sarif")[1].splitlines()[0]
