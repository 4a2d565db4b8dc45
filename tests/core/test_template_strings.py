"""A template string is rendered like the f-string, and only if it is admitted."""

import logging
import pickle

import pytest

from diagnostics import Diagnostic, Fix, LazyString, Level, Location, Rule, record_pass, report
from tests.support.recorded import RULE, Run, Unprintable, create_context


class FormatCounter:
    def __init__(self):
        self.count = 0

    def __format__(self, specification):
        self.count += 1
        return "value"


NAME, RATIO, WIDTH = "é%s", 1.2345, 8


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            (t"{NAME!a} {RATIO:>{WIDTH}.2f} {NAME=} {{}} 5%",),
            f"{NAME!a} {RATIO:>{WIDTH}.2f} {NAME=} {{}} 5%",
        ),
        ((t"outer {t'inner {RATIO:.1f}':>10}",), "outer  inner 1.2"),
        ((t"{LazyString(max, 1, RATIO):.1f}",), "1.2"),
        ((LazyString(lambda: t"{RATIO:.1f}"),), "1.2"),
        (("%s, %d", t"{RATIO:.1f}", 2), "1.2, 2"),
        (("%(ratio)s", {"ratio": t"{RATIO:.1f}"}), "1.2"),
        ((t"{NAME} %d", 2), "é%s 2"),
    ],
)
def test_log_message_equals_the_f_string(arguments, expected):
    with create_context() as context, record_pass("lower") as diagnostic:
        diagnostic.info(*arguments)
    assert diagnostic.additional_messages == [expected]
    assert Run(context).notification_ids == []


def test_template_is_rendered_in_every_text_of_a_diagnostic(tmp_path):
    (tmp_path / "main.toy").write_text("print x\n")
    text, location = t"ratio {RATIO:.1f}", Location("main.toy", 1, t"label {RATIO:.0f}")
    with create_context(source_root=tmp_path) as context, record_pass(text):
        reported = report(RULE, what=text, location=location).with_help(text).suppress(text)
        reported.with_fix(Fix(text, location, "")).properties["key"] = text
        with reported.log_section(logging.INFO, text):
            pass
        context.log(constructed := Diagnostic(RULE, message=text))
        report(Rule("T003", "positional", "{}"), text)
    assert Run(context).texts == ["Found ratio 1.2.", "ratio 1.2", "ratio 1.2"]
    assert RULE.format_message(what=text) == "Found ratio 1.2."
    assert pickle.loads(pickle.dumps(constructed)).message == "ratio 1.2"
    assert "Template" not in context.to_json()


def test_dropped_template_is_never_formatted():
    value = FormatCounter()
    report(RULE, what=t"{value}").with_help(t"{value}").error(t"{value}")
    with create_context(rule_levels={RULE.id: None}, failure_verbosity_level=logging.DEBUG):
        report(RULE, what=t"{value}").with_help(t"{value}")
        with record_pass("lower") as diagnostic, diagnostic.log_section(logging.DEBUG, t"{value}"):
            diagnostic.debug(t"{value}")
    assert value.count == 0


def test_admitted_template_is_formatted_once():
    value = FormatCounter()
    with create_context() as context:
        report(RULE, what=t"{value}", level=Level.ERROR).with_help(t"{value}").info(t"{value}")
    context.to_json()
    assert value.count == 3


def test_failing_interpolation_keeps_the_remaining_text():
    text = t"{NAME:d} and {RATIO:.1f} {Unprintable()}"
    with create_context() as context:
        diagnostic = report(RULE, what=text)
        diagnostic.info(text)
    assert diagnostic.additional_messages[0].startswith("é%s and 1.2 <Unprintable")
    assert diagnostic.message.startswith("Found é%s and 1.2 <Unprintable")
    assert len(Run(context).notification_ids) == 2
