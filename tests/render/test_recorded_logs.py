"""The views of logs that the recorder wrote, as opposed to handwritten ones."""

import json
import logging
import re
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, Level, Location, Rule
from diagnostics.cli.main import main

RULE = Rule("EX001", "typed", "{text}", level=Level.ERROR)


def show_log(capsys, *options):
    assert main(["show", "a.sarif", *options]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["__init__ of <module>", "f[0](1) {x} `y` &amp;", "1. *a* | $b$ \\", "# ~~no~~", "-> é"]
)
def test_text_is_displayed_once_and_verbatim(capsys, text):
    with DiagnosticContext("c", "1", output="a.sarif") as context, context.record_pass("p_1*"):
        context.report(RULE, text=text).info("%s!", text)
    lines = show_log(capsys, "-v").splitlines()
    assert lines[0] == f"error[EX001] typed: {text}"
    assert [line for line in lines[1:] if text in line] == [f"   | {text}!"]
    assert sum("p_1*" in line for line in lines) == 2  # The location and the pass tree.


def test_pass_that_invalidated_the_ir_comes_first_in_text_and_html(capsys):
    program = ["x = 1", "return x"]

    def verify():
        if program[0] != "x = 1":
            raise NameError("x is undefined")

    options = DiagnosticOptions(logging.DEBUG)
    with (
        DiagnosticContext("c", "1", options, output="a.sarif") as context,
        context.record_pass("rename", ir=lambda: "\n".join(program), verify=verify),
    ):
        program[0] = "y = 1"
    text = show_log(capsys)
    assert re.match(r"error\[DIAG003].*'rename'.*NameError: x is undefined", text)
    assert " 1 | y = 1\n   | ^^^^^" in text
    assert "-x = 1" in text
    verdict, _, data = show_log(capsys, "--format", "html").partition('id="flame"')
    assert "test_recorded_logs.py" in verdict
    assert '"irLines":["y = 1","return x","x = 1"]' in data


@pytest.mark.parametrize("options", [[], ["-v"], ["--format", "markdown"]])
@pytest.mark.parametrize(
    ("writes_reproducers", "expected"),
    [(True, "= reproducer: a.sarif.reproducers"), (False, "= help: ")],
)
def test_reproducer_path_or_hint_is_printed_once(capsys, options, writes_reproducers, expected):
    program = [1]
    recording_options = DiagnosticOptions(reproducers=writes_reproducers)
    with (
        DiagnosticContext("c", "1", recording_options, output="a.sarif") as context,
        context.record_pass("fold", ir=program.__repr__, outputs=program.copy),
    ):
        program[0] = 2
    (line,) = [
        candidate
        for candidate in show_log(capsys, *options).splitlines()
        if "reproducer" in candidate
    ]
    assert expected in line


def test_compile_pass_has_its_function_location_in_the_timeline():
    location = Location(str(Path("models/net.py").absolute()), line=12)
    with DiagnosticContext("tool", "1", output="a.sarif") as context:
        for name in ("compile forward", "fold"):
            with context.record_pass(name, location=location):
                pass
    (run,) = json.loads(Path("a.sarif").read_bytes())["runs"]
    locations = [entry.get("place") for entry in run["properties"]["diagnostics"]["passes"]]
    assert locations == ["models/net.py:12", None]
