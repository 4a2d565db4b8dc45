import contextlib
import re
import threading

import pytest

from diagnostics import (
    DiagnosticContext,
    DiagnosticOptions,
    Level,
    Rule,
    current_context,
    record_pass,
    report,
)
from diagnostics.core.state import PROCESS
from diagnostics.testing import assert_does_not_report, assert_reports

SLOW = Rule("EX002", "slow-op", "{op} is slow.")
OTHER = Rule("EX003", "other", "Other.")


@pytest.mark.parametrize("rule", [SLOW, "EX002", "slow-op"])
def test_rule_matches_by_object_id_or_name(rule):
    with assert_reports(rule, Level.WARNING, match="^Gelu", count=1) as reported:
        expected = report(SLOW, op="Gelu")
        report(SLOW, op="Relu")
        report(OTHER)
    assert reported == [expected]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"rule": OTHER}, r"\b1\b.*EX003 other.*\b0\b"),
        ({"rule": SLOW, "level": Level.NOTE}, r"\b1\b.*EX002 slow-op.*note.*\b0\b"),
        ({"rule": "EX002", "match": "Relu"}, r"\b1\b.*EX002.*'Relu'.*\b0\b"),
        ({"rule": SLOW, "count": 2}, r"\b2\b.*EX002 slow-op.*\b1\b"),
        ({"rule": SLOW, "count": 0}, r"\b0\b.*EX002 slow-op.*\b1\b"),
    ],
)
def test_failure_message_lists_expected_and_reported_diagnostics(arguments, expected):
    with pytest.raises(AssertionError, match=expected) as caught, assert_reports(**arguments):
        report(SLOW, op="Gelu")
    (reported_line,) = str(caught.value).splitlines()[1:]
    assert re.search(r"warning.*EX002.*Gelu is slow", reported_line)


@pytest.mark.parametrize("arguments", [(), (SLOW,), ("slow-op", Level.WARNING), (None, "warning")])
def test_unexpected_report_fails(arguments):
    with pytest.raises(AssertionError, match="Gelu is slow"), assert_does_not_report(*arguments):
        report(SLOW, op="Gelu")


def test_other_rules_other_levels_and_passes_do_not_match():
    with assert_does_not_report(OTHER), assert_does_not_report(SLOW, Level.ERROR):
        report(SLOW, op="Gelu")
    with assert_does_not_report(), record_pass("fold") as pass_diagnostic:
        pass_diagnostic.info("Folded.")
    assert pass_diagnostic.additional_messages == ["Folded."]


def test_only_the_block_is_checked_and_the_open_context_stores_everything():
    with DiagnosticContext("tool", "1.0") as context:
        report(SLOW, op="Gelu")
        with pytest.raises(AssertionError, match=r"\A.*EX002.*\b0\b.*\Z"), assert_reports(SLOW):
            assert current_context() is context
        with assert_reports(OTHER):
            report(OTHER)
    assert [diagnostic.rule for diagnostic in context.diagnostics] == [SLOW, OTHER]
    assert PROCESS.subscriptions == ()


def test_context_opened_inside_the_block_is_observed_with_its_options():
    def compile_():
        options = DiagnosticOptions(warnings_as_errors=True, rule_levels={"other": None})
        with DiagnosticContext("tool", "1.0", options):
            report(SLOW, op="Gelu")
            report(OTHER)

    with assert_reports(SLOW, Level.ERROR), assert_does_not_report(OTHER):
        thread = threading.Thread(target=compile_)
        thread.start()
        thread.join()


def test_verifier_runs_without_an_explicit_context():
    graph = [1]
    with assert_reports("broken-ir", match="'drop'"), record_pass("drop", verify=lambda: graph[0]):
        graph.clear()


def test_assertion_is_checked_even_if_the_block_raises():
    def raise_in_pass():
        with record_pass("lower"):
            raise KeyError("Gelu")

    with pytest.raises(KeyError), assert_reports("exception", Level.ERROR, count=1):
        raise_in_pass()
    with pytest.raises(AssertionError, match="EX002") as caught, assert_reports(SLOW):
        raise_in_pass()
    assert isinstance(caught.value.__context__, KeyError)
    with DiagnosticContext("tool", "1.0"), record_pass("outer"):
        with pytest.raises(KeyError), assert_reports("exception", count=1):
            raise_in_pass()


@pytest.mark.parametrize(
    "exception_type", [AssertionError, KeyboardInterrupt, pytest.skip.Exception]
)
def test_a_failed_assertion_or_a_skip_in_the_block_is_not_hidden(exception_type):
    with pytest.raises(exception_type, match=r"^own$"), assert_reports(SLOW):
        raise exception_type("own")


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match=r"Level\.ERROR"):
        assert_does_not_report(Level.ERROR)
    with pytest.raises(ValueError, match=r"level.*'fatal'"):
        assert_does_not_report(SLOW, "fatal")
    with pytest.raises(ValueError, match=r"count.*-1"):
        assert_reports(SLOW, count=-1)


@pytest.mark.parametrize("has_context", [False, True])
def test_asserting_no_changed_outputs_requires_a_comparison(has_context):
    with DiagnosticContext("tool", "1") if has_context else contextlib.nullcontext():
        with assert_does_not_report("changed-outputs"), record_pass("fine", outputs=lambda: 1):
            pass
        for outputs in None, lambda: 1 / 0:
            with pytest.raises(AssertionError, match=r"\A.*changed-outputs"):
                with assert_does_not_report("changed-outputs"), record_pass("p", outputs=outputs):
                    pass
