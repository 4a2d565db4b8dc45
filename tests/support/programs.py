"""Helpers that write a script to the working directory and run it under `diagnostics run`."""

import os
import subprocess
import sys
import textwrap

from tests.support.recorded import Run

DIAGNOSTICS = [sys.executable, "-P", "-m", "diagnostics"]


def write_script(code, name="script.py"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w", encoding="utf-8") as file:
        file.write(textwrap.dedent(code).lstrip("\n"))


def run_command(*command, stdin=""):
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)


def run_under_diagnostics(*arguments, stdin=""):
    return run_command(sys.executable, "-m", "diagnostics", "run", *arguments, stdin=stdin)


def read_saved_run(index=0):
    """Return run `index` of `diagnostics.sarif`, after asserting that no journal remains."""
    assert not [name for name in os.listdir() if name.endswith(".journal")]
    return Run("diagnostics.sarif", index)
