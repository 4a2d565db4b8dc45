"""`run_check` on a toy adapter, whose program multiplies its input by a factor."""

import subprocess
import sys

import attrs
import pytest

from diagnostics.checking import (
    CheckSkippedError,
    Inconclusive,
    InputOrigin,
    Program,
    Sample,
    ScriptPart,
    Stage,
    run_and_report,
)
from diagnostics.core.recorder import get_recorder
from diagnostics.instrumentation import Pass
from tests.support import needs
from tests.support.recorded import Run, create_context, get_markdown

np = needs.require_module("numpy")
SAMPLES = [Sample(np.float32([1, 2, 3]), InputOrigin.GENERATED)]


@attrs.frozen
class Scale(Program):
    expression: str
    scripted_expression: str | None = None

    def run(self, inputs):
        return {"y": eval(self.expression, {"x": inputs, "np": np})}

    def write_script(self, directory, inputs, role):
        expression = self.scripted_expression or self.expression
        return ScriptPart(f"x = np.float32({inputs.tolist()})\nreturn {{'y': {expression}}}")


class Pipeline(Stage):
    def __init__(self, factors):
        self.factors = factors
        substages, program = [], Scale("x")
        for name, factor in factors.items():
            substages.append(Stage(name, program, Scale(f"{program.expression} * {factor}")))
            substages[-1].is_step, program = True, substages[-1].after
        super().__init__("all", Scale("x"), program, substages)

    def run_without(self, names):
        return Pipeline({name: value for name, value in self.factors.items() if name not in names})


def check_stage(stage, **options):
    with create_context(**options) as context:
        with (pass_ := Pass.from_location(get_recorder(context), "check", None)):
            run_and_report(pass_, stage, SAMPLES)
    return Run(context)


def test_each_fault_is_one_error_with_its_inputs_tolerance_and_workaround():
    run = check_stage(Pipeline({"a": 1, "b": 2, "c": 1, "d": 3}))
    assert [result["properties"]["culprit"] for result in run.results] == ["b", "d"]
    assert run.results[0]["properties"]["inputs"] == "generated"
    assert run.results[0]["properties"]["tolerance"] == pytest.approx(3e-4)
    assert "DIAGNOSTICS_SKIP=b,d" in get_markdown(run.results[0])
    assert run.bag["checks"]["differed"] == 1


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, ZeroDivisionError])
def test_mismatch_stands_if_the_search_is_interrupted_or_fails(exception_type, tmp_path):
    class Interrupted(Pipeline):
        def get_substages(self):
            raise exception_type

    try:
        check_stage(Interrupted({"a": 2}), output=tmp_path / "log.sarif")
    except KeyboardInterrupt:
        assert exception_type is KeyboardInterrupt
    run = Run(tmp_path / "log.sarif")
    assert [result["ruleId"] for result in run.results].count("DIAG006") == 1
    assert run.bag["checks"]["differed"] == 1


@needs.posix
def test_mismatch_is_in_the_journal_if_the_search_kills_the_process(tmp_path):
    code = f"""
import os, sys
sys.path.insert(0, {str(needs.ROOT)!r})
from tests.checking.test_driver import Pipeline, check_stage
Pipeline.get_substages = lambda self: os.kill(os.getpid(), 9)
check_stage(Pipeline({{"a": 2}}), output="log.sarif")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False)
    [journal] = tmp_path.glob("*.journal")
    command = [sys.executable, "-m", "diagnostics", "recover", journal, "-o", "log.sarif"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "DIAG006" in [result["ruleId"] for result in Run(tmp_path / "log.sarif").results]


def test_unconfirmed_mismatch_becomes_a_warning():
    stage = Stage("fold", Scale("x"), Scale("x * 2"))
    stage.confirm = lambda evidence: Inconclusive("the runtime may be wrong")
    run = check_stage(stage)
    assert [result["ruleId"] for result in run.results] == ["DIAG007", "DIAG009"]
    assert run.bag["checks"]["differed"] == 0


@pytest.mark.parametrize(
    ("source", "transformed"),
    [
        ("x", "x * 1.001"),
        ("x", "x * np.nan"),
        ("x * np.inf", "x"),
        ("x", "x[:2]"),
        ("x", "x.astype('float64')"),
        ("x.astype(int)", "x.astype(int) + 1"),
        ("float(x[0])", "1.001"),
        ("[x, x]", "[x]"),
    ],
)
def test_reproducer_fails_by_the_criterion_of_the_check_until_the_fault_is_fixed(
    source, transformed, tmp_path
):
    stage = Stage("fold", Scale(source), Scale(transformed))
    result = check_stage(stage, reproducers=True, output=tmp_path / "log.sarif").only_result
    script = tmp_path / result["properties"]["reproducer"] / "reproduce.py"
    assert "diagnostics" not in script.read_text()
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    script.write_text(script.read_text().replace(f"{{'y': {transformed}}}", f"{{'y': {source}}}"))
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0


@pytest.mark.parametrize("scripted_expression", ["x", "undefined_name"])
def test_script_that_passes_or_fails_for_another_reason_is_not_offered(
    scripted_expression, tmp_path
):
    stage = Stage("fold", Scale("x"), Scale("x * 2", scripted_expression))
    result = check_stage(stage, reproducers=True, output=tmp_path / "log.sarif").only_result
    assert "reproducer" not in result["properties"]
    assert not list(tmp_path.rglob("reproduce.py"))


def test_error_states_why_no_script_can_be_written(monkeypatch, tmp_path):
    def reject_script(self, directory, inputs, role):
        raise CheckSkippedError("the input is a socket")

    monkeypatch.setattr(Scale, "write_script", reject_script)
    run = check_stage(Pipeline({"a": 2}), output=tmp_path / "log.sarif", reproducers=True)
    assert "No reproducer script was written: the input is a socket." in get_markdown(
        run.only_result
    )
    assert "reproducer" not in run.only_result["properties"]


def test_range_of_stages_gets_a_reproducer(tmp_path):
    source, doubled = Scale("x"), Scale("x * 2")
    stage = Stage("all", source, doubled, [Stage("a", source, None), Stage("b", None, doubled)])
    run = check_stage(stage, reproducers=True, output=tmp_path / "log.sarif")
    assert run.texts[0].startswith("A pass from 'a' to 'b'")
    [script] = tmp_path.glob("*.reproducers/*/reproduce.py")
    completed = subprocess.run([sys.executable, script], capture_output=True, check=False)
    assert b"The outputs differ" in completed.stderr
