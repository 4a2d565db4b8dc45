import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, record_pass
from diagnostics.cli.file_arguments import expand_arguments
from diagnostics.cli.inputs import read_inputs
from diagnostics.render.safe_text import format_shell_command
from diagnostics.rules.builtin import PROCESS_DIED
from diagnostics.sarif import validate
from tests.support.sample_logs import create_log, create_run, run_cli, write_json
from tests.support.views import FORMATS

LOG = Path("out/.sarif/a[1].sarif")
CRASHING_PROGRAM = f"""
import os, diagnostics
context = diagnostics.DiagnosticContext("tool", "1", output="{LOG.as_posix()}")
with context, diagnostics.record_pass("fuse"):
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def _create_successful_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(LOG, create_log(create_run()))
    os.utime(LOG, (1000, 1000))


def write_journal(name=f"{LOG}.0a1b2c3d.journal", text='{"kind":"jou', mtime=2000):
    Path(name).write_text(text)
    os.utime(name, (mtime, mtime))


@pytest.fixture(scope="module")
def original_journal(tmp_path_factory):
    """The journal of a process that exited inside the pass "fuse". Tests must not modify it."""
    directory = tmp_path_factory.mktemp("killed")
    subprocess.run([sys.executable, "-c", CRASHING_PROGRAM], check=True, cwd=directory)
    (journal_path,) = directory.rglob("*.journal")
    return journal_path


@pytest.fixture
def crash_journal(original_journal):
    """A copy of `original_journal` next to `LOG`."""
    return Path(shutil.copy(original_journal, LOG.parent))


def get_crash_messages(results):
    """Return the message of each `process-died` in the results of a JSON report."""
    return [entry["message"] for entry in results if entry["rule"] == PROCESS_DIED.id]


def show_as_json(capsys, *arguments):
    status, stdout, _ = run_cli(capsys, "show", *arguments, "--format", "json")
    return status, json.loads(stdout)


@pytest.mark.parametrize("has_log", [True, False])
@pytest.mark.parametrize(
    "argument", [str(LOG), ".", "out", "o*", "**/*.sarif", "out/.sarif/*", "file:", "journal"]
)
def test_crashed_run_is_shown_once_for_every_argument_form(
    capsys, crash_journal, argument, has_log
):
    if not has_log:
        LOG.unlink()
    argument = {"file:": LOG.absolute().as_uri(), "journal": crash_journal}.get(argument, argument)
    status, report = show_as_json(capsys, argument, "--fail-on", "error")
    (message,) = get_crash_messages(report["results"])
    assert (status, "'fuse'" in message) == (1, True)
    assert list(LOG.parent.glob("*.journal")) == [crash_journal]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_the_merged_log_include_the_crashed_run(capsys, crash_journal, format):
    assert run_cli(capsys, "merge", "out", "-o", "all.sarif")[0] == 0
    assert validate("all.sarif") == []
    (message,) = get_crash_messages(show_as_json(capsys, "out")[1]["results"])
    unescaped_prefix = message.partition("'")[0]
    for argument in "out", "all.sarif":
        assert unescaped_prefix in run_cli(capsys, "show", argument, "--format", format)[1]


def test_recovered_log_supersedes_its_journal(capsys, crash_journal):
    assert run_cli(capsys, "recover", crash_journal, "-o", "out/recovered.sarif")[0] == 0
    assert len(get_crash_messages(show_as_json(capsys, "out")[1]["results"])) == 1


def test_diff_reports_the_crash_as_new_or_fixed(capsys, crash_journal):
    other = write_json(Path("other.sarif"), create_log(create_run()))
    for sides, key, expected_status in ((other, "out"), "new", 1), (("out", other), "fixed", 0):
        status, out, _ = run_cli(capsys, "diff", *sides, "--fail-on", "error", "--format", "json")
        (message,) = get_crash_messages(json.loads(out)[key])
        assert (status, "'fuse'" in message) == (expected_status, True)


@pytest.mark.parametrize("text", ["", '{"kind":"jou', '{"kind":"journal"}'])
def test_unreadable_journal_is_a_failed_run(capsys, text):
    write_journal(text=text)
    status, report = show_as_json(capsys, "out", "--fail-on", "error")
    assert (status, sorted(bool(entry["failures"]) for entry in report["runs"])) == (
        1,
        [False, True],
    )


@pytest.mark.parametrize("journal_options", [{"mtime": 500}, {"text": "2024-01-01 groceries"}])
def test_stale_or_foreign_journal_is_ignored(capsys, journal_options):
    write_journal(**journal_options)
    assert run_cli(capsys, "show", "out", "--fail-on", "error")[::2] == (0, "")


def test_running_process_fails_the_gate_even_after_another_saves(capsys, original_journal):
    with DiagnosticContext("tool", "1", output=LOG), record_pass("fuse"):
        subprocess.run(
            [sys.executable, "-c", CRASHING_PROGRAM.replace("os._exit(0)", "pass")], check=True
        )
        status, report = show_as_json(capsys, "out", "--fail-on", "error")
    (message,) = get_crash_messages(report["results"])
    assert (status, "'fuse'" in message) == (1, True)
    assert [message] != get_crash_messages(show_as_json(capsys, original_journal)[1]["results"])


def test_run_that_saves_after_expansion_is_read_from_its_log():
    with DiagnosticContext("tool", "1", output="logs/a.sarif"):
        names = expand_arguments(["logs"], include_journals=True)
    assert [Path(input_log.name) for input_log in read_inputs(names, 10**6)] == [
        Path("logs/a.sarif")
    ]


@pytest.mark.parametrize("crashes_last", [True, False])
def test_recorded_timestamps_take_precedence_over_mtimes(capsys, crashes_last):
    programs = [CRASHING_PROGRAM.replace("os._exit(0)", "pass"), CRASHING_PROGRAM]
    for program in programs if crashes_last else reversed(programs):
        subprocess.run([sys.executable, "-c", program], check=True)
    (journal_path,) = LOG.parent.glob("*.journal")
    os.utime(journal_path if crashes_last else LOG, (1000, 1000))
    assert run_cli(capsys, "show", "out", "--fail-on", "error")[0] == crashes_last


def test_run_that_crashes_after_another_saved_fails_the_gate(capsys):
    successful_program = CRASHING_PROGRAM.replace("os._exit(0)", "pass")
    run_child = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {successful_program!r}])"
    )
    crash_in_pass = "with diagnostics.record_pass('later'): os._exit(0)"
    program = CRASHING_PROGRAM.replace("os._exit(0)", f"{run_child}\n    {crash_in_pass}")
    subprocess.run([sys.executable, "-c", program], check=True)
    os.utime(next(LOG.parent.glob("*.journal")), (1000, 1000))
    assert run_cli(capsys, "show", "out", "--fail-on", "error")[0] == 1


def test_shell_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    arguments = ["show", "C:\\a.sarif", "R&D.sarif", "my logs\\", ""]
    assert format_shell_command(arguments) == r'''show C:\a.sarif "R&D.sarif" "my logs\\" ""'''


def test_foreign_journal_is_rejected_as_an_explicit_argument(capsys):
    write_journal("diary.journal", "2024-01-01 groceries")
    status, _, err = run_cli(capsys, "show", "diary.journal")
    assert (status, err.startswith("diary.journal: ")) == (2, True)
