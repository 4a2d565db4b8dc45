"""The overhead for compiles that take milliseconds, and for processes that report one error."""

import argparse
import contextlib
import gc
import inspect
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sqlglot.optimizer import RULES, optimize

from benchmarks.harness import Row, compare_times, measure_process, time_statement
from diagnostics import DiagnosticContext, record_pass

SCHEMA = {"orders": {"id": "INT", "total": "INT"}, "users": {"id": "INT", "name": "TEXT"}}
QUERIES = (
    "SELECT name, total FROM (SELECT * FROM orders) o JOIN users u USING (id) WHERE total > 2",
    "WITH big AS (SELECT id FROM orders WHERE total > 1 + 8)"
    " SELECT name FROM users WHERE id IN (SELECT id FROM big)",
)

LOGGING_SCRIPT = "import logging; logging.error('No lowering for Gelu.')"
REPORT_SCRIPT = """
from diagnostics import DiagnosticContext, Level, Rule
rule = Rule("B001", "unsupported-op", "No lowering for {op}.", level=Level.ERROR)
with DiagnosticContext("benchmark", "1.0", output=%r) as context:
    context.report(rule, op="Gelu")
"""


def time_pass(arguments: str, location: object = None) -> float:
    """Return the CPU seconds per empty pass, with the source text `arguments` added to the call."""
    gc.collect()  # The last round's records.
    statement = f'with record_pass("fold"{arguments}): pass'
    with DiagnosticContext("benchmark", "1.0"):
        return time_statement(statement, 10_000, record_pass=record_pass, target=location)


def wrap_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return the optimizer rule `rule`, wrapped so that each call is recorded as a pass."""

    def run_rule(expression: Any, **options: Any) -> Any:
        with record_pass(rule.__name__, ir=expression.sql, location=rule):
            return rule(expression, **options)

    run_rule.__signature__ = inspect.signature(rule)
    return run_rule


RECORDED_RULES = [wrap_rule(rule) for rule in RULES]


def time_optimizer(make_context: Callable[[], Any], compiles: int = 20) -> float:
    """Return the CPU seconds per compile of `QUERIES`, each in a new `make_context()`."""
    start = time.process_time()
    for _ in range(compiles):
        with make_context():
            for query in QUERIES:
                optimize(query, SCHEMA, rules=RECORDED_RULES)
    return (time.process_time() - start) / compiles


def create_script_timer(
    directory: str, name: str, code: str, *launcher: str
) -> Callable[[], float]:
    """Save `code` as a script, and return a function that runs it and returns its CPU seconds.

    The time includes child processes. `launcher` goes between `python` and the script's path.
    """
    (script := Path(directory, name)).write_text(code)
    command = [sys.executable, *launcher, str(script)]
    return lambda: measure_process(command).cpu_seconds


def measure() -> Iterator[Row]:
    empty = partial(time_pass, "")
    for kind, location in ("function", argparse.Action.__init__), ("class", argparse.Action):
        subject = partial(time_pass, ", ir=str, location=target", location)
        label = f"A pass with `ir=` and a {kind} as `location=`"
        yield compare_times(label, subject, empty, "× an empty pass", max_target=1.5)

    with tempfile.TemporaryDirectory() as directory:
        log, unrecorded = f"{directory}/log.sarif", partial(time_optimizer, contextlib.nullcontext)
        for label, output, max_target in (
            ("in memory", None, 1.03),
            ("journaled and saved", log, 1.12),
        ):
            subject = partial(
                time_optimizer, partial(DiagnosticContext, "sqlglot", "1", output=output)
            )
            subject()
            label = f"sqlglot's optimizer on two queries, {label}"
            yield compare_times(
                label, subject, unrecorded, "× no context", max_target=max_target, rounds=31
            )

        unit = "× a process that logs one message"
        time_logging = create_script_timer(directory, "logs.py", LOGGING_SCRIPT)
        time_save = create_script_timer(directory, "saves.py", REPORT_SCRIPT % log)
        time_show = create_script_timer(
            directory, "shows.py", f"{REPORT_SCRIPT % None}context.show()"
        )
        time_run = create_script_timer(
            directory, "logs.py", LOGGING_SCRIPT, "-m", "diagnostics", "run", "-o", log
        )
        yield compare_times(
            "A process that reports one error and saves",
            time_save,
            time_logging,
            unit,
            max_target=3.5,
        )
        yield compare_times(
            "The same with `context.show()`, unsaved", time_show, time_logging, unit, max_target=3.5
        )
        yield compare_times(
            "`diagnostics run` on the script that logs", time_run, time_logging, unit, max_target=7
        )
