"""Resolution of a console script's name, and of the interpreter in its shebang."""

import os
import sys

import pytest

from diagnostics.cli.main import main
from tests.support.programs import read_saved_run, run_under_diagnostics, write_script

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs shebangs")

BODY = "import logging, sys; logging.warning(sys.argv[1])\n"


def install_script(path, shebang, monkeypatch):
    """Write an executable script with `shebang` at `path`, and add its directory to `PATH`."""
    write_script(f"{shebang}\n{BODY}", path)
    os.chmod(path, 0o755)
    monkeypatch.setenv("PATH", os.path.abspath(os.path.dirname(path)), prepend=os.pathsep)


@pytest.fixture
def other_python():
    os.makedirs("other env/bin")
    os.symlink("other env", "other")
    os.symlink(sys.executable, "other/bin/python")
    return os.path.abspath("other/bin/python")


@pytest.mark.parametrize(
    "shebang", [f"#!{sys.executable}", "#!/usr/bin/env python3"], ids=["own", "env"]
)
def test_console_script_runs_by_its_name(shebang, monkeypatch):
    install_script("bin/my-tool", shebang, monkeypatch)
    os.mkdir("my-tool")  # As in the tool's own checkout.
    assert run_under_diagnostics("my-tool", "said").returncode == 0
    assert read_saved_run().texts == ["said"]


def test_console_script_of_the_current_environment_is_found_without_path(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    assert run_under_diagnostics("pytest", "--version").stdout.startswith("pytest ")


@pytest.mark.parametrize("name", ["my-tool", "other/bin/my-tool"])
@pytest.mark.parametrize("has_space", [False, True])
def test_console_script_of_another_environment_is_rejected_with_a_command(
    name, has_space, other_python, monkeypatch, capsys
):
    python = os.path.abspath("other env/bin/python") if has_space else other_python
    shell_shebang = f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''"
    install_script(
        "other/bin/my-tool", shell_shebang if has_space else f"#!{python} -E", monkeypatch
    )
    assert main(["run", name, "said"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert python in line
    assert " -m diagnostics run " in line
    assert line.endswith("my-tool said)")


def test_script_with_a_foreign_shebang_runs_with_a_warning(other_python):
    write_script(f"#!{other_python}\n{BODY}")
    assert (
        f"{other_python} -m diagnostics run script.py"
        in run_under_diagnostics("script.py", "said").stderr
    )
    assert read_saved_run().texts == ["said"]


def test_non_python_command_is_rejected(monkeypatch, capsys):
    install_script("bin/my-tool", "#!/bin/bash", monkeypatch)
    assert main(["run", "my-tool"]) == 2
    assert "my-tool" in capsys.readouterr().err
