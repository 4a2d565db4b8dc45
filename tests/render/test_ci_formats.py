import json

from tests.support.views import (
    create_failed_export_log,
    create_location,
    create_log,
    create_result,
    create_run,
    run_show,
)


def test_annotations_list_errors_first_with_their_locations(capsys):
    failure, error, warning = run_show(
        capsys, create_failed_export_log(), "--format", "github"
    ).splitlines()
    assert failure.startswith("::error title=exporter 1.0 failed::")
    assert error == (
        "::error file=model.py,line=12,col=16,endColumn=30,title=EX001 unsupported-op"
        "::No lowering for mylib.fancy.%0AIn export › lower%0AClosest matches%0Amylib.plain"
    )
    assert warning.startswith("::warning ")


def test_annotations_use_the_runners_escape_sequences(capsys):
    note = create_result(
        "100%0A", "note", "a,b", at=create_location("x,y.py", startLine=1, endLine=3)
    )
    assert run_show(capsys, create_log(create_run([note])), "--format", "github") == (
        "::notice file=x%2Cy.py,line=1,endLine=3,title=a%2Cb::100%250A\n"
    )


def test_inactive_result_is_counted_but_not_annotated(capsys):
    content = create_log(create_run([create_result("Old.", baselineState="absent")]))
    assert run_show(capsys, content, "--format", "github") == ""
    assert "1 absent" in run_show(capsys, content)
    assert (
        json.loads(run_show(capsys, content, "--format", "json"))["results"][0]["inactive"] is True
    )


def test_suppressed_and_absent_diagnostics_are_counted_separately(capsys):
    suppressed = create_result("Accepted.", suppressions=[{"kind": "inSource"}])
    content = create_log(
        create_run([suppressed, create_result("Old.", baselineState="absent"), suppressed])
    )
    assert "2 suppressed diagnostics, 1 absent diagnostic" in run_show(capsys, content)
    markdown = run_show(capsys, content, "--format", "markdown", "-v")
    suppressed_section, _, absent_section = markdown.partition("### 1 absent diagnostic\n")
    assert suppressed_section.count("Accepted.") == 2
    assert ("Old." in suppressed_section, "Old." in absent_section) == (False, True)


def test_json_has_counts_results_and_counters(capsys):
    data = json.loads(run_show(capsys, create_failed_export_log(), "--format", "json"))
    assert [data[key] for key in ("errors", "warnings", "notes", "inactive")] == [1, 1, 0, 0]
    assert data["runs"][0]["counters"] == {"folded": 1207}
    assert data["results"][2] == {
        "rule": "EX001",
        "level": "error",
        "message": "No lowering for mylib.fancy.",
        "path": "model.py",
        "line": 12,
    }


def test_json_is_complete_across_chunks_and_runs(capsys):
    results = [create_result(f'}},{{"rule":{index}') for index in range(2001)]
    data = json.loads(
        run_show(
            capsys,
            create_log(create_run(results), create_run(), create_run(results)),
            "--format",
            "json",
        )
    )
    assert [entry["message"] for entry in data["results"]] == [
        raw["message"]["text"] for raw in results
    ] * 2


def test_error_in_the_ir_is_annotated_at_the_call_site_of_the_pass(capsys):
    ir_location = create_location("a.sarif.snapshots/00000000000000aa.ir", startLine=208)
    ir_location["physicalLocation"]["artifactLocation"]["uriBaseId"] = "LOGDIR"
    error = create_result(
        "Broken.", at=ir_location, relatedLocations=[create_location("convert.py", startLine=35)]
    )
    out = run_show(capsys, create_log(create_run([error])), "--format", "github")
    assert out.startswith("::error file=convert.py,line=35,")
