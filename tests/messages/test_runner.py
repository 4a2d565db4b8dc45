"""The full text of each message of `diagnostics run`, in one test each."""

import os
import re
import sys

import pytest

from diagnostics.cli.main import main
from tests.support import needs
from tests.support.programs import read_saved_run, run_command, run_under_diagnostics, write_script


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@needs.posix
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-c", "import os; os._exit(7)"], "The process ended abruptly with status 7."),
        (["-c", "import os; os.kill(os.getpid(), 9)"], "The process died of SIGKILL (Killed)."),
        (
            ["-c", "import sys; sys.stdout = open('/dev/full', 'w'); print(1)"],
            "The process exited with status 120.",
        ),
        (
            ["-c", "from threading import *; Thread(None, {}.pop, 'worker', ['x']).start()"],
            "KeyError: 'x' (it ended the thread worker)",
        ),
        (["--verify", "-c", "pass"], "--verify was given, but no verifier ran on any pass."),
        (
            ["-c", "from concurrent import interpreters; interpreters.create()"],
            "Could not record a subinterpreter that the program created. "
            "To record it, open a DiagnosticContext with an output inside it.",
        ),
    ],
)
def test_message_in_the_log(arguments, expected):
    run_under_diagnostics(*arguments)
    assert read_saved_run().texts + read_saved_run().notification_texts == [expected]


def test_failed_plugin_message():
    write_script("def record(**options): raise KeyError('x')", "toy_plugin.py")
    write_script("Metadata-Version: 2.1\nName: toy\nVersion: 1\n", "toy-1.dist-info/METADATA")
    write_script(
        "[diagnostics.integrations]\ntoycc = toy_plugin:record\n",
        "toy-1.dist-info/entry_points.txt",
    )
    write_script("", "toycc.py")
    run_command(sys.executable, "-m", "diagnostics", "run", "-c", "import toycc")
    assert read_saved_run().notification_texts == [
        "Could not record toycc: its integration toy_plugin:record raised KeyError: 'x'"
    ]


@needs.posix
def test_verdict_names_the_process_that_failed_first():
    write_script("""
        import multiprocessing, os
        worker = multiprocessing.get_context("fork").Process(target=os.abort)
        worker.start(), worker.join()
        raise KeyError
    """)
    verdict = re.search(
        r"^Worker pid \d+ (.*)  \(", run_under_diagnostics("script.py").stderr, re.MULTILINE
    )
    assert verdict[1] == "died first; the run failed: 2 errors"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "diagnostics run: expected a script, -m MODULE or -c CODE"),
        (["missing.py"], "missing.py: no such script (to run a module, pass -m)"),
        (
            ["python", "script.py"],
            "python: no such script (omit the interpreter: diagnostics run SCRIPT)",
        ),
        (
            ["--inputs", "in.npz", "script.py"],
            "--inputs requires --check-outputs",
        ),
        (["-o", ".", "script.py"], ".: not a regular file (pass a file path to -o)"),
        (
            ["-o", "script.py", "script.py"],
            "script.py: cannot overwrite a Python program (pass another path to -o)",
        ),
        (
            ["-o", "script.py/log.sarif", "script.py"],
            "script.py/log.sarif: cannot write the log: File exists (pass another path to -o)",
        ),
    ],
)
def test_invalid_arguments_give_a_one_line_error_before_the_program_starts(
    arguments, expected, capsys
):
    write_script("open('ran', 'w')")
    assert main(["run", *arguments]) == 2
    assert capsys.readouterr().err.splitlines() == [expected]
    assert os.listdir() == ["script.py"]


def test_invalid_tolerance_message(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--rtol=tight", "-c", ""])
    assert capsys.readouterr().err.splitlines()[-1].partition("--rtol: ")[2] == (
        "expected a finite number >= 0, such as 1e-4, got 'tight'"
    )
