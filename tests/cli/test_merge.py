import json
import re
import shutil
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, record_pass
from diagnostics.cli.main import main
from diagnostics.sarif import validate
from tests.support import needs
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
    run_cli,
    write_json,
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_relocated_log(path, digit):
    """Write a log at `path` with a stale base directory, and return its snapshot's path."""
    name = f"old.sarif.snapshots/{digit * 16}.ir"
    (path.parent / name).parent.mkdir(parents=True)
    (path.parent / name).write_text(f"IR {digit}\n")
    recorded_run = create_run(
        create_result(at=create_location(name, base="LOGDIR")),
        originalUriBaseIds={"LOGDIR": {"uri": "file:///gone/"}},
        properties=create_timeline(create_pass("lower", result=0, irAfter=name)),
    )
    write_json(path, create_log(recorded_run))
    return path.parent / name


@pytest.mark.parametrize("flags", [[], ["--github"]])
def test_merged_log_is_self_contained_with_its_snapshots(capsys, tmp_path, flags):
    write_relocated_log(tmp_path / "in/1/a.sarif", "1")
    write_relocated_log(tmp_path / "in/2/a.sarif", "2")
    output = tmp_path / "new folder" / "all logs.sarif"
    status, out, err = run_cli(capsys, "merge", "in", "-o", output, *flags)
    assert (status, out, "snapshots" in err) == (0, "", False)
    shutil.rmtree(tmp_path / "in")
    assert validate(output) == []
    texts = []
    for merged_run in json.loads(output.read_bytes())["runs"]:
        assert merged_run["originalUriBaseIds"] == {"LOGDIR": {"uri": f"{output.parent.as_uri()}/"}}
        for entry in merged_run["properties"]["diagnostics"]["passes"]:
            location = create_location(entry["irAfter"], base="LOGDIR")
            assert merged_run["results"][entry["result"]]["locations"] == [location]
            texts.append((output.parent / entry["irAfter"]).read_text())
    assert texts == ["IR 1\n", "IR 2\n"]


@needs.posix
def test_snapshot_symlinked_outside_the_log_directory_is_not_copied(capsys, tmp_path):
    snapshot = write_relocated_log(tmp_path / "in/a.sarif", "1")
    snapshot.rename(tmp_path / "private")
    snapshot.symlink_to(tmp_path / "private")
    status, _, err = run_cli(capsys, "merge", "in", "-o", "out/all.sarif")
    assert status == 0
    assert re.fullmatch(r"in/a\.sarif: warning: \D*1\D*\n", err)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["all.sarif"]


def test_unreadable_input_leaves_no_output(capsys, tmp_path):
    write_relocated_log(tmp_path / "a.sarif", "1")
    (tmp_path / "b.sarif").write_text('{"runs": [')
    status, _, err = run_cli(capsys, "merge", "a.sarif", "b.sarif", "-o", "out/all.sarif")
    assert (status, err.count("\n"), err[:9]) == (2, 1, "b.sarif: ")
    assert not (tmp_path / "out").exists()


def test_repeated_merge_of_a_directory_excludes_the_output(capsys, tmp_path):
    write_json(tmp_path / "a.sarif", create_log(create_run()))
    for _ in range(2):
        run_cli(capsys, "merge", ".", "-o", "all.sarif")
    assert len(json.loads((tmp_path / "all.sarif").read_bytes())["runs"]) == 1


def test_unknown_properties_are_preserved_with_a_warning(capsys, tmp_path):
    write_json(tmp_path / "a.sarif", create_log(create_run(create_result(mine=1))))
    status, out, err = run_cli(capsys, "merge", "a.sarif", "-o", "-")
    assert (status, json.loads(out)["runs"]) == (0, [create_run(create_result(mine=1))])
    assert err.startswith("a.sarif: warning: ")
    assert "runs[0].results[0]" in err


def test_github_merge_reports_omitted_results(capsys, tmp_path):
    write_json(
        tmp_path / "a.sarif",
        create_log(create_run(create_result()), create_run(create_result(locations=[]))),
    )
    status, _, err = run_cli(capsys, "merge", "a.sarif", "--github", "-o", "b.sarif")
    combined_line, omitted_line = err.splitlines()
    assert status == 0
    assert re.fullmatch(r"b\.sarif: .*: 1", combined_line)
    assert re.fullmatch(r"b\.sarif: .*warning.*--fallback-file.*: 1", omitted_line)
    assert run_cli(capsys, "validate", "--github", "b.sarif")[0] == 0


def test_log_that_github_would_reject_is_not_written(capsys, tmp_path):
    write_json(tmp_path / "a.sarif", create_log())
    status, _, err = run_cli(capsys, "merge", "a.sarif", "--github", "-o", "b.sarif")
    assert status == 2
    assert re.match(r"b\.sarif: .*: runs: ", err)
    assert not (tmp_path / "b.sarif").exists()


@pytest.mark.parametrize("output", ["all.sarif", "deep/er/all.sarif", "-"])
def test_reproducer_path_resolves_after_merging(capsys, tmp_path, output):
    options = DiagnosticOptions(reproducers=True)
    context = DiagnosticContext("tool", "1", options, output=tmp_path / "in {0}" / "a.sarif")
    with pytest.raises(KeyError), context, record_pass("fold", ir=lambda: "x = 1"):
        raise KeyError("{}")
    out = run_cli(capsys, "merge", "in {0}", "-o", output)[1]
    merged = tmp_path / (output if output != "-" else "elsewhere/piped.sarif")
    if output == "-":
        write_json(merged, json.loads(out))
    (merged_result,) = json.loads(merged.read_bytes())["runs"][0]["results"]
    assert (
        merged.parent / merged_result["properties"]["reproducer"] / "input.ir"
    ).read_text() == "x = 1"
    report_text = run_cli(capsys, "show", merged, "-v")[1]
    assert report_text.count("a.sarif.reproducers") == 1


def test_output_with_a_unique_run_in_the_input_directory_is_not_overwritten(capsys):
    for name in "ab":
        DiagnosticContext(name, "1").dump(f"logs/{name}.sarif")
    before = Path("logs/a.sarif").read_bytes()
    assert main(["merge", "logs", "-o", "logs/a.sarif"]) == 2
    assert capsys.readouterr().err.startswith("logs/a.sarif: ")
    assert Path("logs/a.sarif").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("notes.txt", "The last run failed with 3 errors\n"),
        ("notes.md", "## Nightly run: 3 errors\n"),
    ],
)
def test_text_that_resembles_a_verdict_is_not_overwritten(name, text):
    DiagnosticContext("tool", "1").dump("a.sarif")
    Path(name).write_text(text)
    assert (main(["show", "a.sarif", "-o", name]), Path(name).read_text()) == (2, text)
