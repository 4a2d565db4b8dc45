"""`show --format concise` and `--color`."""

import contextlib
import io

import pytest

from diagnostics import Level, Location, report, sarif
from diagnostics.cli.main import main
from tests.support.programs import run_under_diagnostics
from tests.support.recorded import RULE, create_context


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with create_context(output="a.sarif") as context:
        report(RULE, what="long " * 30 + "\x1b[2J\nsecond line", location=Location("a.toy", 1))
        report(RULE, what="x", level=Level.ERROR, location=Location("::error::b.toy", 2))
        report(RULE, what="y").suppress()
    return context


def test_each_active_diagnostic_is_one_sanitized_line(context, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert main(["show", "a.sarif", "--format", "concise", "--fail-on", "error"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith(" [T001]") for line in lines] == [True, True]
    assert not any("\x1b" in line or line.startswith("::") for line in lines)
    context.show(output := io.StringIO(), format="concise", summary=False)
    assert output.getvalue().splitlines() == lines[::-1]


def test_failed_run_without_errors_has_a_line(tmp_path, capsys):
    with contextlib.suppress(SystemExit), create_context(output=tmp_path / "a.sarif"):
        raise SystemExit(3)
    main(["show", str(tmp_path / "a.sarif"), "--format", "concise"])
    assert capsys.readouterr().out.startswith("tool: error: ")


@pytest.mark.parametrize("format", ["text", "concise"])
@pytest.mark.parametrize(("choice", "variable"), [("always", "NO_COLOR"), ("never", "FORCE_COLOR")])
def test_color_overrides_the_environment(
    context, capsys, monkeypatch, tmp_path, format, choice, variable
):
    monkeypatch.setenv(variable, "1")
    arguments = ["show", "a.sarif", "--format", format, "--color", choice]
    main(arguments)
    assert [main([*arguments, "-o", "report.txt"]) for _ in range(2)] == [0, 0]
    context.show(output := io.StringIO(), format=format, color=choice == "always")
    for text in capsys.readouterr().out, (tmp_path / "report.txt").read_text(), output.getvalue():
        assert ("\x1b[" in text) == (choice == "always")


def test_concise_report_does_not_overwrite_another_compilers_output(context, tmp_path):
    (tmp_path / "notes.txt").write_text("main.c:1:3: warning: unused [-Wunused]\n")
    assert main(["show", "a.sarif", "--format", "concise", "-o", "notes.txt"]) == 2


def test_run_colors_its_summary(tmp_path):
    process = run_under_diagnostics("--color", "always", "-o", tmp_path / "a.sarif", "-c", "pass")
    assert "\x1b[" in process.stderr


def test_warning_notification_has_a_line(tmp_path):
    log_path, report_path = tmp_path / "a.sarif", tmp_path / "report.txt"
    notification = {"level": "warning", "message": {"text": "Line 7 is corrupt."}}
    invocation = {"executionSuccessful": True, "toolExecutionNotifications": [notification]}
    run = {"tool": {"driver": {"name": "tool"}}, "invocations": [invocation], "results": []}
    sarif.dump({"version": "2.1.0", "runs": [run]}, log_path)
    arguments = ["show", str(log_path), "--format", "concise", "-o", str(report_path)]
    assert [main(arguments) for _ in range(2)] == [0, 0]
    assert report_path.read_text() == "tool: warning: Line 7 is corrupt.\n"
