"""Files written by a released version load completely. Never edit the stored fixtures."""

import json
from pathlib import Path

import pytest

from diagnostics import Level, Rule, RuleCollection, sarif
from diagnostics.cli.main import main
from tests.support.recorded import Run, get_markdown, get_pass_path

FIXTURES = Path(__file__).parent / "format-1"
LOG = FIXTURES / "export.sarif"


def test_log_is_valid_and_survives_load_then_dump(tmp_path):
    assert sarif.validate(LOG) == []
    sarif.dump(sarif.load(LOG), tmp_path / "copy.sarif")
    assert json.loads((tmp_path / "copy.sarif").read_bytes()) == json.loads(LOG.read_bytes())


def test_log_shows_its_results_timeline_and_counters(capsys):
    assert main(["show", str(LOG), "-v"]) == 0
    text = capsys.readouterr().out
    for expected in "No lowering for {gelu}.", "+b = fused a", "broke the IR", "KeyError", "folded":
        assert expected in text
    assert main(["show", str(LOG), "--format", "json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["errors"], summary["warnings"]) == (3, 1)
    assert main(["show", str(LOG), "--format", "trace"]) == 0
    names = {event["name"] for event in json.loads(capsys.readouterr().out)["traceEvents"]}
    assert {"export", "fuse", "prune", "lower", "in-child"} <= names


def test_snapshots_are_found_next_to_the_log(tmp_path):
    assert main(["merge", str(LOG), "-o", str(tmp_path / "merged.sarif")]) == 0
    assert len(list((tmp_path / "merged.sarif.snapshots").iterdir())) == 3


def test_journals_are_recovered_completely(tmp_path):
    assert main(["recover", str(FIXTURES / "killed"), "-o", str(tmp_path / "log.sarif")]) == 0
    run, saved = Run(tmp_path / "log.sarif"), Run(LOG)
    assert run.statuses == saved.statuses | {"export": "interrupted", "lower": "interrupted"}
    assert run.bag["counters"] == {"folded": 3, "tasks": 1}
    assert run.notification_texts == saved.notification_texts
    (crash,) = [result for result in run.results if result["ruleId"] == "DIAG005"]
    assert get_pass_path(crash) == "export/lower"
    expected_markdown = {
        get_markdown(result) for result in saved.results if result["ruleId"] != "DIAG002"
    }
    assert expected_markdown <= set(map(get_markdown, run.results))


@pytest.mark.parametrize("name", ["rules.toml", "rules.yaml"])
def test_catalogue_loads_the_same_rule(name):
    expected = Rule(
        "EX001",
        "unsupported-op",
        "No lowering for {op}.",
        "An operator has no lowering.",
        "Register one.",
        help_uri="https://example.com/EX001",
        level=Level.ERROR,
        tags=["lowering"],
    )
    assert list(RuleCollection.load(FIXTURES / name)) == [expected]


@pytest.mark.parametrize("is_recovered", [False, True])
def test_spans_suppressions_skips_and_reproducers_are_read(is_recovered, tmp_path, capsys):
    log = FIXTURES / "spans" / "toy.sarif"
    if is_recovered:
        assert main(["recover", str(log.parent / "killed"), "-o", str(tmp_path / "log.sarif")]) == 0
        log = tmp_path / "log.sarif"
    run = Run(log)
    assert [pass_["name"] for pass_ in run.passes if pass_.get("skipped")] == ["fuse"]
    assert run.passes[0]["overheadNs"] > 0 if not is_recovered else run.passes[0]["atLeast"]
    assert main(["show", str(log), "-v"]) == 0
    text = capsys.readouterr().out
    for expected in "--------- ^", "kept for later", "output[0] was 1 and is now 0":
        assert expected in text
    assert is_recovered or "reproducer: " in text
