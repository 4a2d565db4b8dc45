"""`validate --github` detects what GitHub rejects, and `merge --github` repairs and counts it."""

import json
import re
from pathlib import Path

import pytest

from tests.support.github_runs import NODE, REJECTED_RUNS, create_code_flows, create_run_with_rule
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_result,
    create_run,
    run_cli,
    summarise_results,
    write_json,
)


@pytest.fixture(autouse=True)
def _use_temporary_checkout(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepare_upload(capsys):
    """A function that runs `merge --github`, and returns the validated log and repair counts."""

    def merge_for_github(data, *flags):
        write_json(Path("in.sarif"), data)
        status, _, stderr = run_cli(
            capsys, "merge", "in.sarif", "--github", "-o", "up.sarif", *flags
        )
        assert status == 0, stderr
        status, stdout, _ = run_cli(capsys, "validate", "--github", "up.sarif")
        assert status == 0, stdout
        counts = [line for line in stderr.splitlines() if line.startswith("up.sarif: ")]
        return json.loads(Path("up.sarif").read_bytes()), "\n".join(counts)

    return merge_for_github


@pytest.mark.parametrize(
    "rejected_run",
    [pytest.param(data, id=case) for case, runs in REJECTED_RUNS.items() for data in runs],
)
def test_each_violation_is_detected_repaired_and_counted(capsys, prepare_upload, rejected_run):
    _, baseline_counts = prepare_upload(
        create_log(create_run(create_result(), rules=[{"id": "R1"}]))
    )
    merged, counts = prepare_upload(create_log(rejected_run))
    assert run_cli(capsys, "validate", "--github", "in.sarif")[0] == 1
    assert counts not in ("", baseline_counts)
    assert [summary[0] for summary in summarise_results(merged)] == ["R1"]


def test_acceptable_log_is_unchanged(prepare_upload):
    valid_run = create_run_with_rule(name="n" * 255, properties={"security-severity": "10.0"})
    valid_run["results"][0] |= {"level": "note", "ruleIndex": 0}
    valid_run["originalUriBaseIds"] = {"WEB": {"uri": "https://e.org/"}}
    merged, counts = prepare_upload(create_log(valid_run))
    assert (merged["runs"], counts) == ([valid_run], "")


def test_repairing_stale_indexes_preserves_ids_and_levels(prepare_upload):
    rules = [{"id": "A"}, {"id": "B", "defaultConfiguration": {"level": "error"}}]
    merged, _ = prepare_upload(
        create_log(
            create_run(*(create_result(rule=rule_id, ruleIndex=0) for rule_id in "AB"), rules=rules)
        )
    )
    results = merged["runs"][0]["results"]
    assert [(item["ruleId"], item["ruleIndex"], item["level"]) for item in results] == [
        ("B", 1, "error"),
        ("A", 0, "warning"),
    ]


def test_substituting_arguments_preserves_the_message(capsys, prepare_upload):
    rules = [{"id": "R1", "messageStrings": {"m": {"text": "{{{0}}} in {1}."}}}]
    data = create_log(
        create_run(create_result(message={"id": "m", "arguments": ["{1}", "f[0](1)"]}), rules=rules)
    )
    merged, counts = prepare_upload(data)
    assert "arguments" not in merged["runs"][0]["results"][0]["message"]
    assert summarise_results(merged)[0][2] == summarise_results(data)[0][2] == "{{1}} in f[0](1)."
    assert re.search(r"arguments.*: 1$", counts, re.MULTILINE)
    assert (
        "results[0].message.arguments: " in run_cli(capsys, "validate", "--github", "in.sarif")[1]
    )


@pytest.mark.parametrize(
    "failure",
    [
        {"results": None},
        {"invocations": [{"executionSuccessful": False}]},
        {"invocations": [{"toolExecutionNotifications": [{"level": "error"}]}]},
    ],
)
def test_failed_run_stays_failed_and_each_change_is_reported(capsys, prepare_upload, failure):
    merged, counts = prepare_upload(create_log(create_run() | failure))
    assert merged["runs"][0]["invocations"][0]["executionSuccessful"] is False
    assert ("executionSuccessful set to false" in counts) == (
        "executionSuccessful" not in str(failure)
    )
    problems = run_cli(capsys, "validate", "--github", "up.sarif")[1]
    assert "runs[0].invocations[0].executionSuccessful: " in problems


def test_moved_location_has_its_original_name_as_message(prepare_upload):
    code_flows = create_code_flows({"location": create_location("b.py", 7)}, {"location": NODE})
    merged, _ = prepare_upload(
        create_log(
            create_run(
                create_result(relatedLocations=[create_location("s3://b/m")], codeFlows=code_flows)
            )
        )
    )
    (merged_result,) = merged["runs"][0]["results"]
    (related,) = merged_result["relatedLocations"]
    moved = merged_result["codeFlows"][0]["threadFlows"][0]["locations"][1]["location"]
    assert related["physicalLocation"] == create_location()["physicalLocation"]
    assert related["message"] == {"text": "s3://b/m"}
    assert moved == NODE | create_location("b.py", 7) | {"message": {"text": "conv_7"}}


@pytest.mark.parametrize("locations", [[], [NODE], [create_location("s3://bucket/model.onnx", 9)]])
def test_result_without_a_file_moves_to_the_fallback_file(capsys, prepare_upload, locations):
    data = create_log(create_run(create_result(locations=locations)))
    merged, counts = prepare_upload(data)
    assert (summarise_results(merged), "--fallback-file" in counts) == ([], True)
    assert "--fallback-file" in run_cli(capsys, "validate", "--github", "in.sarif")[1]
    merged, counts = prepare_upload(data, "--fallback-file", "my app.toml")
    assert summarise_results(merged) == [("R1", "warning", "Bad.", "my app.toml", 1)]
    assert re.search(r" fallback\b.*: 1$", counts, re.MULTILINE)


def test_fallback_file_is_relative_to_the_repository_root(prepare_upload, tmp_path, monkeypatch):
    write_json(tmp_path / "web/package.json", {})
    monkeypatch.chdir("web")
    for name in (
        "package.json",
        "web/package.json",
        "web\\package.json",
        tmp_path / "web/package.json",
    ):
        merged, _ = prepare_upload(
            create_log(create_run(create_result(locations=[]))), "--fallback-file", name
        )
        assert merged["runs"][0]["results"][0]["locations"] == [create_location("web/package.json")]


@pytest.mark.parametrize("flags", [["a"], ["", "--github"], ["../a", "--github"]])
def test_invalid_fallback_file_is_rejected(capsys, flags):
    path = write_json(Path("in.sarif"), create_log(create_run()))
    status, _, stderr = run_cli(capsys, "merge", path, "-o", "up.sarif", "--fallback-file", *flags)
    assert (status, stderr.startswith("--fallback-file")) == (2, True)


@pytest.mark.parametrize(
    ("uri", "escaped"),
    [
        ("C#/Main.cs", "C%23/Main.cs"),
        ("docs/why?.md", "docs/why%3F.md"),
        ("my%20C#/Main.cs", "my%20C%23/Main.cs"),
        ("C%23/Main.cs", "C%23/Main.cs"),
        ("file:///elsewhere/F#/a.fs", "file:///elsewhere/F%23/a.fs"),
    ],
)
def test_file_with_a_hash_or_question_mark_in_its_path_is_escaped(prepare_upload, uri, escaped):
    input_location = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}
    }
    merged, _ = prepare_upload(
        create_log(create_run(create_result() | {"locations": [input_location]}))
    )
    (location,) = merged["runs"][0]["results"][0]["locations"]
    assert location["physicalLocation"]["artifactLocation"]["uri"] == escaped
