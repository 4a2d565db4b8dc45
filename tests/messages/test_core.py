"""The full text of each message of the recording core, in one test each."""

import contextlib
import logging
import logging.handlers
import warnings

import pytest

from diagnostics import (
    DiagnosticOptions,
    Level,
    diagnose_call,
    record_pass,
    report,
    should_run,
)
from diagnostics.core import recorder
from diagnostics.core.text import to_text, truncate_middle
from diagnostics.instrumentation.patching import Instrumentor
from diagnostics.integrations.logging import record_logging
from diagnostics.rules.rule import create_stored_rule
from tests.support.recorded import CALL, RULE, Run, Unprintable, create_context


def record_call(function, verbosity=logging.INFO):
    """Call `function` in a context, and return the run even if it raises."""
    with contextlib.suppress(Exception, KeyboardInterrupt), create_context(verbosity) as context:
        function()
    return Run(context)


def raise_in_pass():
    with record_pass("lower"):
        raise KeyError("op")


def raise_wrapped():
    with record_pass("lower") as diagnostic:
        diagnostic.message = "Lowering n1"
        raise ValueError("no") from KeyError("op")


def log_in_pass():
    with record_pass("lower") as diagnostic:
        diagnostic.info("text")


def change_ir():
    with record_pass("fuse", ir=iter("ab").__next__):
        pass


def break_ir():
    with record_pass("prune", verify=iter([True, False]).__next__):
        pass


def break_ir_twice():
    errors = []

    def verify():
        if errors:
            raise ExceptionGroup("errors", errors)

    with record_pass("dce", verify=verify):
        errors += [ValueError("%17"), KeyError("%18")]


def start_with_broken_ir():
    with record_pass("prune", verify=lambda: False):
        pass


def log_with_cause():
    with record_logging():
        logging.getLogger("compiler").error("Not converted", exc_info=ValueError("opset"))


def warn_repeatedly():
    with warnings.catch_warnings(record=True, action="always"), record_logging():
        for _ in range(3):
            warnings.warn("old", FutureWarning, stacklevel=1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (raise_in_pass, "KeyError: 'op' (in pass 'lower')"),
        (raise_wrapped, "KeyError: 'op' (in pass 'lower': Lowering n1; raised as ValueError: no)"),
        (log_in_pass, "Pass 'lower' ran."),
        (change_ir, "Pass 'fuse' changed the IR."),
        (break_ir, "Pass 'prune' broke the IR: verify() returned False"),
        (break_ir_twice, "Pass 'dce' broke the IR: ValueError: %17 (and 1 more)"),
        (start_with_broken_ir, "The input IR is broken: verify() returned False"),
        (log_with_cause, "Not converted (caused by ValueError: opset)"),
        (warn_repeatedly, "FutureWarning: old (3 times from this line)"),
    ],
)
def test_result_message(function, expected):
    assert record_call(function, logging.DEBUG).texts == [expected]


def interrupt():
    raise KeyboardInterrupt


def pass_text_as_ir():
    with record_pass("a", ir="text"):
        pass


def report_level_field():
    report(create_stored_rule("T9", "t", "Level {level}."), level=3)


def patch_missing_function():
    instrumentor = Instrumentor("os")
    instrumentor.wrappers["os:missing"] = id
    with instrumentor.instrument(None):
        pass


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            interrupt,
            "The run was stopped by KeyboardInterrupt in interrupt, "
            f"line {interrupt.__code__.co_firstlineno + 1}.",
        ),
        (pass_text_as_ir, "record_pass: ir must be callable, not str."),
        (
            report_level_field,
            "Formatting the message of T9 raised KeyError: 'level' "
            "(that name is reserved for a parameter of report)",
        ),
        (patch_missing_function, "Could not record all of os: at os.missing, KeyError: 'missing'"),
    ],
)
def test_notification_message(function, expected):
    assert record_call(function).notification_texts == [expected]


def test_limit_message(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STORED", 0)
    assert record_call(lambda: report(RULE, what="x", level=Level.NONE)).notification_texts == [
        "The limit of 0 diagnostics was reached, so some were counted and not stored."
    ]


def test_invalid_step_limit_message(monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_LIMIT", "ten")
    assert record_call(lambda: should_run("fold")).notification_texts == [
        "DIAGNOSTICS_LIMIT is ignored: expected a non-negative integer, such as 17, got 'ten'."
    ]


def test_message_of_an_error_without_a_context(monkeypatch):
    handler = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(logging.getLogger("diagnostics"), "handlers", [handler])
    line = report(RULE, what="gelu", level=Level.ERROR).locations[0].line
    assert handler.buffer[0].getMessage() == f"{__file__}:{line}: error[T001] finding: Found gelu."


def test_placeholder_messages():
    assert to_text(Unprintable()) == "<Unprintable that raised ValueError: no repr>"
    assert truncate_middle("a" * 1000, 130) == "a\n[... 998 bytes omitted ...]\na"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            lambda: diagnose_call(len),
            "diagnose_call: rule must be a Rule, not <built-in function len> "
            "(write @diagnose_call(RULE))",
        ),
        (
            lambda: diagnose_call(CALL, expected=[7]),
            "expected= must contain only exception classes, not [7]",
        ),
        (
            lambda: create_context(exception_rules={KeyError: "E001"}),
            "DiagnosticOptions: exception_rules must map exception classes to rules, not <class "
            "'KeyError'> to 'E001'",
        ),
        (
            lambda: create_context().inflight_diagnostic(),
            "No inflight diagnostic in this thread or task",
        ),
        (
            lambda: DiagnosticOptions.from_flags("error", []),
            "from_flags: flags must be a list such as ['error'], not a string",
        ),
        (
            lambda: DiagnosticOptions.from_flags(["X*"], [RULE]),
            "unknown warning flag 'X*': no rule matches 'X*' (expected a rule's id, name or tag)",
        ),
        (lambda: record_logging(["a"]), "record_logging: expected a logger or its name, got ['a']"),
    ],
)
def test_misuse_message(function, expected):
    with pytest.raises((TypeError, ValueError, AssertionError)) as raised:
        function()
    assert str(raised.value) == expected
