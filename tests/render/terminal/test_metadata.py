"""Rendering of the metadata of runs, passes and results."""

import io
import json
from pathlib import Path

import pytest

from diagnostics.render.model import results
from diagnostics.render.terminal.report import print_diagnostics, print_summary, render_result
from diagnostics.rules import builtin
from tests.support.views import (
    MS,
    create_failed_export_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    run_show,
)

NOT_CHECKED = create_result("Outputs were not checked: it is random.", "note", results.NOT_CHECKED)


def create_note(text, **properties):
    return {"message": {"text": text}, "properties": properties}


def test_rule_ids_in_the_renderer_match_the_builtin_rules():
    assert builtin.PROCESS_DIED.id == results.PROCESS_DIED
    assert builtin.PASS.id == results.PASS
    assert {builtin.EXCEPTION.id, builtin.BROKEN_IR.id} <= set(results.PASS_FAILURES)


def test_render_result_matches_the_output_of_show(capsys):
    (sarif_run,) = create_failed_export_log()["runs"]
    text = render_result(sarif_run, sarif_run["results"][2])
    assert run_show(capsys, create_failed_export_log()).startswith(text + "\n\n")
    assert "\x1b[1;31merror[EX001]" in render_result(sarif_run, sarif_run["results"][2], color=True)


def test_host_output_omits_passes_and_is_empty_without_diagnostics():
    print_diagnostics(create_run(passes=[create_pass("fold")]), file := io.StringIO())
    assert file.getvalue() == ""
    print_diagnostics(create_failed_export_log()["runs"][0], file)
    assert "No lowering" in file.getvalue()
    assert "Passes" not in file.getvalue()


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_skipped_check_is_not_reported_as_success(capsys, format):
    text = run_show(capsys, create_log(create_run([NOT_CHECKED])), "--format", format)
    assert "it is random" in text
    assert "not fully checked" in text
    assert "succeeded" not in text


def test_summary_starts_with_the_error_and_includes_its_reproducer(capsys):
    result_location = create_location(inside="optimize/add_0", context="x + 1e-9", startLine=7)
    changed = create_result(
        "Changed.", at=result_location, properties={"reproducer": "a.sarif.reproducers/1"}
    )
    print_summary(create_log(create_run([NOT_CHECKED, changed])), Path("out/a.sarif").absolute())
    text = capsys.readouterr().err
    assert text.splitlines()[1:5] == [
        "error[EX001] unsupported-op: Changed.",
        "  --> model.py:7  in optimize › add_0",
        "   |",
        " 7 | x + 1e-9",
    ]
    assert f"= reproducer: {Path('out/a.sarif.reproducers/1')}" in text
    assert "it is random" in text


def test_tree_labels_skipped_passes_and_lower_bound_durations(capsys):
    passes = [
        create_pass("all", 0, 5, "interrupted", atLeast=True),
        create_pass("fuse", 1, 0, parent=0, skipped=True),
        create_pass("lower", 5, 0, "interrupted", parent=0, atLeast=True),
    ]
    text = run_show(capsys, create_log(create_run([], passes)))
    rows = [" ".join(row.replace("━", "").split()) for row in text.splitlines()[1:4]]
    assert rows == [
        "all at least 5.00 ms interrupted",
        "├─ fuse skipped",
        "└─ lower time unknown interrupted",
    ]


def test_slash_in_a_pass_name_is_not_a_path_separator(capsys):
    content = create_run(
        [create_result("Bad.", at=create_location(inside="a/b/c"))],
        [create_pass("a/b"), create_pass("c", parent=0)],
    )
    content["properties"]["diagnostics"]["instants"] = [{"result": 0, "parent": 1, "startNs": 0}]
    assert "in a/b › c" in run_show(capsys, create_log(content))


def test_crashed_rank_is_listed_before_the_errors_of_its_peers(capsys):
    peer_runs = [
        create_run([create_result("Connection lost.")], ok=False, rank=rank) for rank in (0, 1)
    ]
    crashed_run = create_run(
        [create_result("The process died.", rule=results.PROCESS_DIED)], ok=False, rank=2
    )
    lines = run_show(capsys, create_log(*peer_runs, crashed_run, create_run(rank=3))).splitlines()
    assert lines[0].endswith("The process died.")
    assert lines[-1] == "rank 2 died; 3 of 4 runs failed: 3 errors"


def test_runs_with_errors_are_counted_and_labelled_by_process_id(capsys):
    runs = create_run(), create_run([create_result("Bad.")])
    for process_id, sarif_run in enumerate(runs, 41):
        sarif_run["invocations"][0]["processId"] = process_id
    text = run_show(capsys, create_log(*runs))
    assert "1 of 2 runs finished with errors" in text
    assert "(pid 42)" in text


@pytest.mark.parametrize("format", ["text", "markdown", "github"])
def test_failed_run_includes_its_exit_status(capsys, format):
    killed_run = create_run(ok=False)
    exit_fields = {"exitCode": 137, "exitSignalName": "SIGKILL", "exitCodeDescription": "No memory"}
    killed_run["invocations"][0] |= exit_fields
    assert "exit code 137, signal SIGKILL: No memory" in run_show(
        capsys, create_log(killed_run), "--format", format
    )


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize("level", ["error", "warning"])
def test_notification_has_its_location_and_exception(capsys, format, level):
    exception = {"kind": "IOError", "message": "gone", "innerExceptions": [{"kind": "ENOENT"}]}
    notification = create_note("Cannot parse.") | {"level": level, "exception": exception}
    notification["locations"] = [create_location("bad.js", startLine=3)]
    content = create_run()
    content["invocations"][0]["toolExecutionNotifications"] = [notification]
    text = run_show(capsys, create_log(content), "--format", format)
    assert all(expected in text for expected in ("bad.js:3", "IOError: gone", "caused by ENOENT"))


def test_all_errors_of_a_short_log_are_displayed(capsys):
    errors = [create_result(f"No name n{index}.") for index in range(9)]
    assert run_show(capsys, create_log(create_run(errors))).count("error[EX001]") == 9


def test_notes_are_displayed_by_default_and_nested(capsys):
    notes = [create_note("candidate", nestingLevel=0), create_note("differs", nestingLevel=1)]
    text = run_show(
        capsys, create_log(create_run([create_result("No overload.", relatedLocations=notes)]))
    )
    assert "\n   = note: candidate\n     = note: differs\n" in text


def test_code_flow_steps_have_numbers_and_state(capsys):
    shared = [
        {"location": create_note(f"step {index}"), "state": {"n": {"text": f"{index}"}}}
        for index in range(20)
    ]
    flows = [{"threadFlows": [{"locations": [{"index": index} for index in range(20)]}]}]
    content = create_log(
        create_run([create_result("Tainted.", codeFlows=flows)]) | {"threadFlowLocations": shared}
    )
    assert "(4) step 3  n=3\n       … 12 more steps with -v\n       (17) " in run_show(
        capsys, content
    )
    assert "(9) step 8  n=8" in run_show(capsys, content, "-v")


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_verbose_shows_suppressions_baselines_kinds_tags_and_taxa(capsys, format):
    suppressions = [{"kind": "inSource", "justification": "It is an enum."}]
    taxa = [{"id": "89", "toolComponent": {"name": "CWE"}}]
    sarif_results = [
        create_result(
            "SQL.", suppressions=suppressions, taxa=taxa, properties={"tags": ["security"]}
        ),
        create_result("Old.", "note", baselineState="absent"),
        create_result("Look.", "none", kind="review"),
    ]
    text = run_show(capsys, create_log(create_run(sarif_results)), "-v", "--format", format)
    assert "suppressed in the source: It is an enum." in text
    assert all(expected in text for expected in ("security, CWE-89", "baseline: absent", "review"))


def test_markdown_in_plain_help_text_is_rendered(capsys):
    text = "## What it does\nChecks **defaults**.\n\n```python\ndef f(x=[]): ...\n```"
    tool = {"driver": {"name": "ruff", "rules": [{"id": "B006", "help": {"text": text}}]}}
    output = run_show(
        capsys, create_log(create_run([create_result("Bad.", rule="B006")]) | {"tool": tool}), "-v"
    )
    assert "About B006\n  What it does\n    Checks defaults.\n    def f(x=[]): ...\n" in output


def test_durations_exclude_overhead_at_any_depth(capsys):
    passes = [
        create_pass("all", 0, 100, overheadNs=30 * MS),
        create_pass("group", 15, 60, parent=0, overheadNs=50 * MS),
        create_pass("fold", 40, 4, parent=1),
    ]
    rows = run_show(capsys, create_log(create_run([], passes))).splitlines()[1:4]
    assert [row.partition(" ms")[0].split()[-1] for row in rows] == ["20.0", "10.0", "4.00"]
    events = json.loads(run_show(capsys, create_log(create_run([], passes)), "--format", "trace"))[
        "traceEvents"
    ]
    self_times = [event["args"].get("ownNs") for event in events if event["ph"] == "X"]
    assert self_times == [10 * MS, 6 * MS, None]
