import logging

import pytest

from diagnostics import Rule, record_pass, report
from tests.support.recorded import RULE, Run, create_context

OTHER_RULE = Rule("T003", "other", "Something else.")


def run_pipeline():
    with create_context(logging.WARNING) as context:
        with record_pass("fold-constants"), record_pass("nested") as pass_:
            pass_.debug("folding")
        with record_pass("lower") as pass_:
            pass_.debug("lowering")
            report(RULE, what="[bold]\x1b[31mit").debug("detail")
            report(OTHER_RULE).debug("chatter")
    return context


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("1", {"folding", "lowering", "detail", "chatter"}),
        ("fold-*, T001", {"folding", "detail"}),
        ("other", {"chatter"}),
        ("0", set()),
        ("", set()),
    ],
)
def test_log_variable_selects_what_is_printed_at_debug(monkeypatch, capsys, setting, expected):
    monkeypatch.setenv("DIAGNOSTICS_LOG", setting)
    context = run_pipeline()
    stdout, stderr = capsys.readouterr()
    assert {
        line for diagnostic in context.diagnostics for line in diagnostic.additional_messages
    } == expected
    for message in "folding", "lowering", "detail", "chatter":
        assert sum(line.endswith(f" {message}") for line in stderr.splitlines()) == (
            message in expected
        )
    assert (stdout, Run(context).notification_texts) == ("", [])


def test_live_result_has_the_show_format_and_no_markup_is_interpreted(monkeypatch, capsys):
    monkeypatch.setenv("DIAGNOSTICS_LOG", "1")
    run_pipeline()
    stderr = capsys.readouterr().err
    assert "warning[T001] finding: Found [bold]" in stderr
    assert "test_live.py:17" in stderr
    assert "\x1b" not in stderr
