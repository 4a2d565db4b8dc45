"""Correct user code passes `mypy --strict`, and incorrect code does not."""

import os
import subprocess
import sys

from tests.support import needs

PROGRAM = """
import logging
from collections.abc import Iterator
from typing import assert_type

import attrs

from diagnostics import *
from diagnostics import counters, sarif


class Rules(RuleCollection):
    slow = Rule("EX1", "slow", "{op} is slow.", level=Level.NOTE, tags=["speed"])


@attrs.define
class NodeDiagnostic(Diagnostic):
    node: str = ""


@diagnose_call(Rules.slow, diagnostic_type=NodeDiagnostic)
def lower(op: str, *, opset: int = 18) -> list[str]:
    return [op]


@diagnose_call(Rules.slow)
async def fetch() -> int:
    return 1


@diagnose_call(Rules.slow)
def nodes() -> Iterator[int]:
    yield 1


@format_argument.register
def _(value: NodeDiagnostic) -> str:
    return value.node


@locate.register(complex)
def _(value: complex) -> Location:
    return Location("a.py", 1)


def pass_returns() -> int:
    with record_pass("p", ir=lambda: "", verify=lambda: None) as step:
        with step.log_section(logging.INFO, LazyString(lower, "a", opset=1)):
            return 1


async def main() -> None:
    plain = DiagnosticContext("tool", "1", DiagnosticOptions(rule_levels={"EX1": None}))
    assert_type(plain.diagnostics, list[Diagnostic])
    with DiagnosticContext[NodeDiagnostic]("tool", "1", output="a.sarif") as context:
        finding = NodeDiagnostic(Rules.slow, None, "m", "n1", tags=["a"])
        context.log(finding.with_location(Location()).with_graph(Graph("g", "name")))
        assert_type(context.inflight_diagnostic().node, str)
        assert_type(finding.level, Level)
        assert_type(finding.stacks, list[Stack])
        finding.info("%s", 1, exc_info=True, markdown=True)
        finding.level = Level.ERROR
    assert_type(lower("a"), list[str])
    assert_type(await fetch(), int)
    counters.add_stat_value("n", next(nodes()))
    assert_type(sarif.validate("a.sarif")[0].pointer, str)

    lower(1)  # type: ignore[arg-type]
    LazyString(lower, opset="x")  # type: ignore[call-arg, arg-type]
    finding.info("x", markdwn=True)  # type: ignore[call-arg]
    context.log(Diagnostic(Rules.slow))  # type: ignore[arg-type]
    counters.add_stat_value("n", 1.5)  # type: ignore[arg-type]
"""


def test_typical_program_type_checks(tmp_path):
    needs.require_module("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = {**os.environ, "MYPYPATH": str(needs.ROOT)}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
