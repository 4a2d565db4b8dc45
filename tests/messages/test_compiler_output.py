"""The full text of what a compiler prints through the library."""

import io

import pytest

from diagnostics import Fix, Level, Location, record_pass, report
from diagnostics.integrations.logging import LoggingObserver
from tests.support.recorded import RULE, Run, create_context


def create_span(start, end):
    return Location.from_offsets("main.toy", start, end, source="f(a, b)\n")


def test_help_and_a_fix_with_two_edits():
    with create_context():
        diagnostic = report(RULE, what="a call", location=create_span(0, 1))
    diagnostic.with_help("Calls take brackets.")
    edits = [(create_span(1, 2), "["), (create_span(6, 7), "]")]
    assert diagnostic.with_fix(Fix.from_edits("Use brackets.", edits)).render().splitlines() == [
        "warning[T001] finding: Found a call.",
        "  --> main.toy:1:1",
        "   |",
        " 1 | f(a, b)",
        "   | ^",
        "   = help: Calls take brackets.",
        "   = fix: Use brackets.",
        "   |",
        " 1 - f(a, b)",
        " 1 + f[a, b]",
    ]


def test_concise_format():
    with create_context() as context:
        for what in "aab":
            report(RULE, what=what, level=Level.ERROR, location=create_span(2, 3))
        report(RULE, what="c", location=Location("main.toy", 1))
    context.show(output := io.StringIO(), format="concise", limit=1)
    assert output.getvalue().splitlines() == [
        "main.toy:1:3: error: Found a. (×2) [T001]",
        "… and 1 more error",
        "main.toy:1: warning: Found c. [T001]",
        "The run finished with 3 errors, 1 warning  (tool 1.0)",
    ]


def test_live_update(monkeypatch, capsys):
    monkeypatch.setenv("DIAGNOSTICS_LOG", "1")
    with create_context():
        diagnostic = report(RULE, what="x", location=create_span(2, 3))
        diagnostic.level = Level.ERROR
        diagnostic.suppress()
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "updated main.toy:1:3: error: Found x. [T001]",
        "updated main.toy:1:3: suppressed: Found x. [T001]",
    ]


def test_exception_note():
    error = KeyError("x")
    error.add_note("while lowering f")
    context = create_context(exception_rules={KeyError: RULE})
    with pytest.raises(KeyError), context, record_pass("lower") as diagnostic:
        raise error
    assert diagnostic.additional_messages == ["note: while lowering f"]


def test_overlapping_edits():
    with create_context() as context:
        edits = [(create_span(0, 3), ""), (create_span(2, 4), "")]
        report(RULE, what="x").with_fix(Fix.from_edits("Delete it.", edits))
    assert Run(context).notification_texts == [
        "The fix 'Delete it.' was left out: its edits overlap."
    ]


def test_invalid_arguments():
    with pytest.raises(ValueError, match=r"^format: expected 'text' or 'concise', got 'json'$"):
        create_context().show(format="json")
    with pytest.raises(TypeError, match=r"^LoggingObserver: expected a logger or its name, got 3$"):
        LoggingObserver(3)
