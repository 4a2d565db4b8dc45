import json
import re

import pytest

from tests.support.sample_logs import (
    create_location,
    create_log,
    create_result,
    create_run,
    run_cli,
    write_json,
)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_file_is_validated_and_the_highest_status_is_returned(capsys, tmp_path):
    write_json(tmp_path / "good", create_log(create_run()))
    write_json(tmp_path / "bad", create_log(create_run(create_result(ruleIndex=0))))
    (tmp_path / "empty").touch()
    assert run_cli(capsys, "validate", "good")[0] == 0
    assert run_cli(capsys, "validate", "bad", "good")[0] == 1
    status, out, err = run_cli(capsys, "validate", "empty", "bad", "good")
    bad_line, good_line = out.splitlines()
    assert status == 2
    assert bad_line.startswith("bad: runs[0].results[0].ruleIndex: ")
    assert good_line.startswith("good: ")
    assert re.fullmatch(r"empty: .+\n", err)


@pytest.mark.parametrize(
    ("encoding", "expected_status", "pattern"),
    [("utf-16", 1, "a: .*UTF-16"), ("utf-8-sig", 0, "a: warning: ")],
)
def test_invalid_encoding_is_reported(capsys, tmp_path, encoding, expected_status, pattern):
    (tmp_path / "a").write_text(json.dumps(create_log(create_run())), encoding=encoding)
    status, out, _ = run_cli(capsys, "validate", "a")
    assert status == expected_status
    assert re.match(pattern, out)


def test_repeated_problem_is_truncated_and_others_are_printed(capsys, tmp_path):
    write_json(
        tmp_path / "a",
        create_log(
            create_run(*[create_result(at=create_location(line=0))] * 500, create_result("{0}"))
        ),
    )
    lines = run_cli(capsys, "validate", "a")[1].splitlines()
    assert len(lines) == 22
    assert lines[20].startswith("a: runs[0].results[500].message: ")
    _, path, summary = lines[21].split(": ")
    assert path == "runs[*].results[*].locations[*].physicalLocation.region.startLine"
    assert "480" in summary


def test_github_requirements_apply_only_with_the_flag(capsys, tmp_path):
    write_json(tmp_path / "a", create_log(create_run(), create_run()))
    assert run_cli(capsys, "validate", "a")[0] == 0
    assert run_cli(capsys, "validate", "a", "--github")[0] == 1
