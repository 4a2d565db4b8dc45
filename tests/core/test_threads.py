"""Threads that have entered no context."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from diagnostics import (
    DiagnosticContext,
    Level,
    current_context,
    diagnose_call,
    record_pass,
    report,
)
from tests.support.recorded import CALL, RULE, Run, create_context, get_pass_path


def call_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def lower():
    with record_pass("lower"):
        report(RULE, what="gelu", level=Level.ERROR)


def test_thread_records_into_the_only_open_context():
    closed = create_context()
    with create_context() as context:
        call_in_thread(lower)
    assert (Run(context).texts, get_pass_path(Run(context).only_result)) == (
        ["Found gelu."],
        "lower",
    )
    assert (context.error_count, closed.diagnostics) == (1, [])
    assert call_in_thread(current_context) is None


@pytest.mark.parametrize(
    ("level", "expected_level"),
    [(Level.ERROR, "error"), (Level.WARNING, "warning"), (Level.NOTE, "warning")],
)
def test_ambiguous_report_adds_report_lost_to_each_open_context(level, expected_level):
    contexts, all_open = [create_context(), create_context()], threading.Barrier(3)

    def hold_context_open(context):
        with context:
            all_open.wait()
            all_open.wait()

    with ThreadPoolExecutor(2) as pool:
        pool.map(hold_context_open, contexts)
        all_open.wait()
        for _ in range(3):
            report(RULE, what="another request's query", level=level)
        all_open.wait()
    for context in contexts:
        assert (Run(context).only_result["ruleId"], Run(context).levels) == (
            "DIAG011",
            [expected_level],
        )
        assert "Found" not in Run(context).texts[0]


def test_context_is_unambiguous_after_the_second_one_closes():
    with create_context() as first:
        with create_context() as second:
            pass
        call_in_thread(lower)
    assert (Run(first).texts, Run(second).texts) == (["Found gelu."], [])


def test_ambiguous_report_of_a_disabled_rule_is_ignored():
    with (
        create_context(rule_levels={RULE.id: None}) as disabled_context,
        create_context() as enabled_context,
    ):
        call_in_thread(lower)
    assert (disabled_context.error_count, enabled_context.error_count) == (0, 1)


def test_worker_exception_that_a_later_pass_handles_is_a_warning():
    def raise_in_pass():
        with record_pass("fast path"):
            raise KeyError("Gelu")

    with create_context() as context, ThreadPoolExecutor(1) as pool:
        with record_pass("submit"):
            (future := pool.submit(raise_in_pass)).exception()
        with record_pass("collect"), contextlib.suppress(KeyError):
            future.result()
    assert Run(context).levels == ["warning"]


@pytest.mark.parametrize("as_call", [False, True])
def test_exception_in_an_orphan_pass_adds_report_lost_to_each_open_context(as_call):
    def raise_in_pass():
        with contextlib.nullcontext() if as_call else record_pass("lower"):
            raise KeyError("another request's key")

    with create_context() as outer, create_context() as inner, ThreadPoolExecutor(1) as pool:
        pool.submit(diagnose_call(CALL)(raise_in_pass) if as_call else raise_in_pass)
    assert Run(outer).only_result["ruleId"] == Run(inner).only_result["ruleId"] == "DIAG011"


def test_concurrent_propagating_contexts_all_reach_their_parent():
    all_open = threading.Barrier(3)

    def compile_in_library(index):
        with DiagnosticContext("library", "1", propagate=True):
            all_open.wait()
            report(RULE, what=index)

    with create_context() as host, ThreadPoolExecutor(3) as pool:
        list(pool.map(compile_in_library, range(3)))
    assert sorted(Run(host, index).texts[0] for index in (1, 2, 3)) == [
        f"Found {index}." for index in range(3)
    ]
