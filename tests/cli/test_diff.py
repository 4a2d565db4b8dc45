import json
import re

import pytest

from diagnostics import Level, sarif
from tests.support.recorded import RULE, create_context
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

FAILED = create_run(invocations=[{"executionSuccessful": False}])


@pytest.fixture
def diff(capsys, tmp_path):
    def run_diff(old, new, *flags):
        paths = (
            write_json(tmp_path / "old", create_log(old)),
            write_json(tmp_path / "new", create_log(new)),
        )
        return run_cli(capsys, "diff", *paths, *flags)

    return run_diff


def parse_totals(stdout):
    """Return the counts of new and fixed results from the last line."""
    return [int(digits) for digits in re.findall(r"\d+", stdout.splitlines()[-1])]


def test_text_is_truncated_for_many_diagnostics_of_one_rule(diff):
    out = diff(
        create_run(),
        create_run(*(create_result(at=create_location(line=line + 1)) for line in range(300))),
    )[1]
    assert len(out.splitlines()) == 14
    assert "290" in out.splitlines()[11]


def test_json_lists_each_occurrence(diff):
    changes = json.loads(
        diff(
            create_run(create_result()),
            create_run(create_result(occurrenceCount=50)),
            "--format",
            "json",
        )[1]
    )
    entry = {"rule": "R1", "level": "warning", "message": "Bad.", "path": "a.py", "line": 1}
    assert changes["new"] == [entry | {"tool": "tool", "count": 1}] * 49
    assert changes["fixed"] == []


@pytest.mark.parametrize(
    ("old", "new", "level", "expected_status"),
    [
        (create_run(), create_run(create_result()), "warning", 1),
        (create_run(), create_run(create_result()), "error", 0),
        (
            create_run(create_result(level="error")),
            create_run(create_result(level="error")),
            "note",
            0,
        ),
        (create_run(create_result()), create_run(create_result(level="error")), "error", 1),
        (create_run(create_result()), FAILED, "error", 1),
        (FAILED, FAILED, "error", 1),
        (FAILED, create_run(), "error", 0),
    ],
)
def test_gate_fails_on_new_diagnostics_and_failed_runs(diff, old, new, level, expected_status):
    assert diff(old, new, "--fail-on", level)[0] == expected_status
    assert diff(old, new)[0] == 0


@pytest.mark.parametrize("format", ["text", "json"])
def test_text_from_a_log_is_sanitized(diff, format):
    malicious_text = "\x1b[2J\x9b\r::error::x ##[error]y"
    out = diff(
        create_run(),
        create_run(create_result(malicious_text, malicious_text, create_location(malicious_text))),
        "--format",
        format,
    )[1]
    assert all(
        line.isprintable() and not line.lstrip().startswith("::") for line in out.split("\n")
    )
    assert "##[" not in out


def diff_passes(capsys, tmp_path, old, new):
    logs = [
        write_json(
            tmp_path / f"{name}.sarif", create_log(create_run(properties=create_timeline(*passes)))
        )
        for name, passes in (("before", old), ("after", new))
    ]
    return run_cli(capsys, "diff", *logs)


def test_failed_pass_is_listed_before_new_passes(capsys, tmp_path):
    new = [
        *(create_pass(f"p{index}") for index in range(300)),
        create_pass("lower", status="failed"),
    ]
    lines = diff_passes(capsys, tmp_path, [create_pass("lower")], new)[1].splitlines()
    assert lines[1].split()[:2] == ["failed", "lower"]
    assert "290" in lines[12]


def test_malformed_timeline_warns_and_its_passes_are_not_reported_as_removed(capsys, tmp_path):
    _, out, err = diff_passes(capsys, tmp_path, [create_pass("a")], [create_pass("a", parent=9)])
    assert (len(out.splitlines()), parse_totals(out)) == (1, [0, 0])
    assert "after.sarif: warning: " in err
    assert "runs[0].properties.diagnostics.passes[0].parent" in err


def test_huge_duration_does_not_overflow(capsys, tmp_path):
    assert (
        "slowed"
        in diff_passes(capsys, tmp_path, [create_pass("a")], [create_pass("a", 10**400)])[1]
    )


def test_pass_with_only_log_messages_is_not_a_new_diagnostic():
    old, new = create_context(), create_context()
    with new.record_pass("fuse") as pass_:
        pass_.info("fused 3 nodes")
        new.report(RULE, what="it", level=Level.NONE)
    changes = sarif.diff(old.sarif_log(), new.sarif_log())
    assert [change.message for change in changes.new] == ["Found it."]
    assert [(entry.path, entry.change) for entry in changes.passes] == [("fuse", "appeared")]


@pytest.mark.parametrize(
    ("root", "uri"),
    [
        ("/ci/old job", "file:///ci/old%20job/src/a.c"),
        ("file:///ci/old/", "/ci/old/src/a.c"),
        ("c:\\CI\\old", "file:///C:/ci/old/src/a.c"),
        ("./old", "old/src/a.c"),
    ],
)
def test_paths_are_compared_relative_to_each_root(capsys, tmp_path, root, uri):
    old = write_json(
        tmp_path / "a.sarif",
        create_log(create_run(create_result("In src/a.h.", at=create_location(uri)))),
    )
    relocated_results = [
        create_result("In /new/src/a.h.", at=create_location(f"file:///new/src/{name}.c"))
        for name in "ab"
    ]
    new = write_json(tmp_path / "b.sarif", create_log(create_run(*relocated_results)))
    status, out, err = run_cli(capsys, "diff", old, new, "--old-root", root, "--new-root", "/new")
    assert (status, parse_totals(out), "b.c" in out, err) == (0, [1, 0], True, "")
    _, out, err = run_cli(capsys, "diff", old, new, "--old-root", root, "--new-root", "/ne")
    assert parse_totals(out) == [2, 1]
    assert re.fullmatch(r"--new-root: warning: .*'/ne'.*\n", err)
