import os
import subprocess
import sys

import pytest

from diagnostics.cli import validate
from diagnostics.cli.main import COMMANDS, main
from tests.support import needs
from tests.support.sample_logs import create_log, create_result, create_run, run_cli, write_json

PROGRAM = [sys.executable, "-m", "diagnostics"]


def test_version_is_printed(capsys):
    status, out, _ = run_cli(capsys, "--version")
    assert (status, out[:14]) == (0, "diagnostics 0.")


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    first_tokens = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert first_tokens >= COMMANDS.keys()


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate"],
        ["validate"],
        ["diff", "a", "b", "--fail-on", "x"],
        ["validate", "a", "--max-size", "0"],
    ],
)
def test_usage_error_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@needs.posix
def test_filename_cannot_inject_a_ci_command_or_an_escape_sequence(capsys):
    status, _, err = run_cli(capsys, "diff", "::error::\x1bc\nx", "b")
    assert (status, err.rpartition(": ")[0], err.count("\n")) == (2, "\\::error::\\x1bc x", 1)


def test_keyboard_interrupt_exits_with_130_without_output(monkeypatch, capsys):
    def raise_keyboard_interrupt(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(validate, "run", raise_keyboard_interrupt)
    assert run_cli(capsys, "validate", "a") == (130, "", "")


def test_broken_pipe_exits_with_141_without_output(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    path = write_json(tmp_path / "a.sarif", create_log(create_run()))
    process = subprocess.run([*PROGRAM, "validate", path], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


def test_unencodable_characters_are_escaped(tmp_path):
    paths = (
        write_json(tmp_path / "a", create_log(create_run())),
        write_json(tmp_path / "b", create_log(create_run(create_result("\u4e2d")))),
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"\\u4e2d" in subprocess.check_output([*PROGRAM, "diff", *paths], env=environment)
