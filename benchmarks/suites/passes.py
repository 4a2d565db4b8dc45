"""An empty pass, `report` and `should_run`, compared with `logging` and an OpenTelemetry span."""

import gc
import tempfile
from collections.abc import Iterator
from functools import partial

from opentelemetry.sdk.trace import TracerProvider

from benchmarks.baselines import compare_with_info
from benchmarks.harness import Row, compare_times, time_statement
from diagnostics import DiagnosticContext, Rule, should_run

RULE = Rule("B001", "unsupported-op", "No lowering for {op}.")
EMPTY_PASS = 'with context.record_pass("fold"): pass'


def time_in_context(statement: str, *, journal: bool = False) -> float:
    """Return the CPU seconds per `statement` inside a context, which may have a journal."""
    gc.collect()  # The last round's records.
    with tempfile.TemporaryDirectory() as directory:
        output = f"{directory}/log.sarif" if journal else None
        with DiagnosticContext("benchmark", "1.0", output=output) as context:
            return time_statement(statement, 10_000, context=context, RULE=RULE)


def time_span() -> float:
    """Return the CPU seconds per SDK span. It has no processor, so nothing is stored or sent."""
    tracer = TracerProvider().get_tracer("benchmark")
    return time_statement('with tracer.start_as_current_span("fold"): pass', 3000, tracer=tracer)


def return_true(name: str, *, location: object = None) -> bool:
    return True


def measure() -> Iterator[Row]:
    in_memory = partial(time_in_context, EMPTY_PASS)
    yield compare_with_info("An empty pass", in_memory)
    yield compare_times("An empty pass", in_memory, time_span, "× an OpenTelemetry span")
    journaled = partial(time_in_context, EMPTY_PASS, journal=True)
    yield compare_with_info("An empty pass, journaled", journaled, max_target=1.1)
    report = partial(time_in_context, 'context.report(RULE, op="Gelu")')
    yield compare_with_info("`report`", report, max_target=0.3)
    subject = partial(time_statement, 'function("fold")', 500_000, function=should_run)
    baseline = partial(subject, function=return_true)
    yield compare_times("`should_run`", subject, baseline, "× an empty function", max_target=2.5)
