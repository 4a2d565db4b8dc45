import logging
import sys
from collections import ChainMap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics import Diagnostic, LazyString, Level, Rule, diagnose_call
from diagnostics.core import text
from diagnostics.rules.rule import create_stored_rule
from tests.support.recorded import (
    CALL,
    RULE,
    Run,
    Unprintable,
    assert_mentions,
    create_context,
)

UNPRINTABLE_TEXT = text.to_text(Unprintable())


def log_message(*args, **options):
    """Call `info(*args, **options)`, and return the log message and the notifications."""
    with create_context() as context:
        diagnostic = context.report(RULE, what="x")
        diagnostic.info(*args, **options)
    [message] = diagnostic.additional_messages
    return message, Run(context).notification_texts


@pytest.mark.parametrize(
    "arguments",
    [
        ("100%",),
        ("100%%",),
        ("%d%%", 5),
        ("%(op)s of %(n)d", {"op": "Add", "n": 2}),
        ("%(op)s", ChainMap({"op": "Add"})),
        ("%s", {"op": "Add"}),
        ("%s", {}),
        ("unused", {"op": "Add"}),
        ("%s", (1, 2)),
        (ValueError("not %s"), "text"),
        (None,),
    ],
)
def test_percent_formatting_matches_logging(arguments):
    expected = logging.LogRecord("", 20, "", 0, arguments[0], arguments[1:], None).getMessage()
    assert log_message(*arguments) == (expected, [])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("%s and %s", "one"), "%s and %s [one]"),
        (("%d", "seven"), "%d [seven]"),
        (("none", 1, 2), "none [1, 2]"),
        (("%(a)s", {"b": 1}), "%(a)s [{'b': 1}]"),
        (("%s %r", 1, Unprintable()), f"%s %r [1, {UNPRINTABLE_TEXT}]"),
        ((Unprintable(),), UNPRINTABLE_TEXT),
    ],
)
def test_unformattable_message_falls_back_to_its_template_and_arguments(arguments, expected):
    actual, notifications = log_message(*arguments)
    assert (actual, len(notifications)) == (expected, 1)


def test_one_notification_for_each_cause():
    diagnostic = Diagnostic(RULE)
    diagnostic.info("%d", "before it is logged")
    with create_context() as context:
        context.log(diagnostic)
        for index in range(50):
            diagnostic.info("%d", f"text {index}")
            diagnostic.info("%s %s", index)
    assert len(Run(context).notification_texts) == 2


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit])
def test_interrupt_propagates_through_formatting(exception_type):
    def interrupt():
        raise exception_type

    with pytest.raises(exception_type):
        Diagnostic(RULE).info("%s", LazyString(interrupt))


def test_exc_info_in_each_of_its_forms():
    diagnostic = Diagnostic(RULE)
    try:
        raise KeyError("k")
    except KeyError as error:
        diagnostic.exception("a")
        for exc_info in True, error, sys.exc_info():
            diagnostic.info("a", exc_info=exc_info)
    assert len(set(diagnostic.additional_messages)) == 1
    assert diagnostic.additional_messages[0].startswith("a\nTraceback")
    assert diagnostic.additional_messages[0].endswith("KeyError: 'k'")
    assert log_message("a", exc_info=True) == ("a", [])


def test_stack_info_ends_at_the_caller():
    line, _ = log_message("a", stack_info=True)
    assert line.splitlines()[-1].strip() == "diagnostic.info(*args, **options)"


def test_cyclic_cause_is_formatted_once():
    first, second = ValueError("first"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    assert log_message("a", exc_info=first)[0].count("ValueError: first") == 1


def test_invalid_level_or_keyword_does_not_raise():
    diagnostic = Diagnostic(RULE)
    diagnostic.log("warning", "named")
    diagnostic.log("debug", "dropped")
    diagnostic.log(None, "nonsense")
    diagnostic.info("kept", stack_info=True, stacklevel="x", unknown=1)
    assert diagnostic.additional_messages == ["named", "nonsense", "kept"]


def test_lazy_string_is_called_for_each_conversion():
    calls = []
    lazy = LazyString(lambda function: calls.append(function) or 7, function="f")
    assert calls == []
    assert (f"{lazy:>3}", f"{lazy!r}", str(lazy)) == ("  7", "7", "7")
    assert calls == ["f"] * 3


@pytest.mark.parametrize(
    ("template", "fields", "message"),
    [
        ("{a} and {b}.", {"a": 1}, "1 and {b}."),
        ("{op}.", {"opp": "Add"}, "{op}. [opp=Add]"),
        ("{n:d}.", {"n": "x"}, "x."),
        ("{v!r}.", {"v": Unprintable()}, f"{UNPRINTABLE_TEXT}."),
        ("Open {", {"a": 1}, "Open { [a=1]"),
    ],
)
def test_invalid_rule_template_is_filled_as_far_as_possible(template, fields, message):
    with create_context() as context:
        context.report(Rule("T9", "t", template), **fields)
    run = Run(context)
    assert (run.texts, len(run.notification_texts)) == ([message], 1)


@pytest.mark.parametrize("verbosity", [logging.DEBUG, logging.WARNING])
@pytest.mark.parametrize("extra_frames", range(4))
def test_stack_exhaustion_preserves_the_host_recursion_error(extra_frames, verbosity):
    @diagnose_call(CALL)
    def descend():
        with context.record_pass("deeper", verify=lambda: None) as pass_diagnostic:
            pass_diagnostic.info("%s", LazyString(str, 1))
            descend()

    def call_with_extra_frames(frames):
        return call_with_extra_frames(frames - 1) if frames else descend()

    with pytest.raises(RecursionError), create_context(verbosity) as context:
        call_with_extra_frames(extra_frames)
    [error] = [
        diagnostic for diagnostic in context.diagnostics if diagnostic.level is not Level.NONE
    ]
    assert (error.level, error.message[:14]) == (Level.ERROR, "RecursionError")


values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(st.characters()) | st.builds(Unprintable),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.text("%sdr(){}a0. \n"), st.lists(values, max_size=3))
def test_no_format_or_argument_raises(template, args):
    line, notifications = log_message(template, *args)
    try:
        expected = logging.LogRecord("", 20, "", 0, template, tuple(args), None).getMessage()
    except Exception:
        assert line.startswith(template)
        assert len(notifications) == 1
    else:
        assert (line, notifications) == (expected, [])


def test_field_named_level_does_not_drop_the_diagnostic():
    with create_context() as context:
        context.report(create_stored_rule("T9", "t", "Level {level} is unsupported."), level=3)
    run = Run(context)
    assert (run.levels, run.notification_ids) == (["warning"], ["DIAG901"])
    assert_mentions(run.notification_texts[0], "T9", "'level'")
