"""The full text of the messages of `diagnostics.testing`. No other test matches their wording."""

from pathlib import Path

import pytest

from diagnostics import Level, Location, Rule, report
from diagnostics.testing import assert_does_not_report, assert_expected, assert_reports

SLOW = Rule("EX002", "slow-op", "{op} is slow.")


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {"rule": SLOW, "level": Level.NOTE, "match": "Relu"},
            "Expected at least 1 of EX002 slow-op at level note matching 'Relu', found 0. The"
            " block reported:\n"
            "  warning[EX002] slow-op: 'Gelu is slow.'",
        ),
        (
            {"rule": "EX002", "count": 2},
            "Expected 2 of EX002, found 1. The block reported:\n"
            "  warning[EX002] slow-op: 'Gelu is slow.'",
        ),
    ],
    ids=["filters", "count"],
)
def test_missing_diagnostic(arguments, expected):
    with pytest.raises(AssertionError) as caught, assert_reports(**arguments):
        report(SLOW, op="Gelu")
    assert str(caught.value) == expected


def test_block_without_diagnostics():
    with pytest.raises(AssertionError) as caught, assert_reports(SLOW):
        pass
    assert (
        str(caught.value)
        == "Expected at least 1 of EX002 slow-op, found 0. The block reported nothing."
    )


def test_unexpected_diagnostic():
    with pytest.raises(AssertionError) as caught, assert_does_not_report(SLOW):
        report(SLOW, op="Gelu")
    assert str(caught.value) == (
        "Expected none of EX002 slow-op. The block reported:\n"
        "  warning[EX002] slow-op: 'Gelu is slow.'"
    )


def test_block_without_a_comparison_of_outputs():
    with pytest.raises(AssertionError) as caught, assert_does_not_report("changed-outputs"):
        pass
    assert str(caught.value) == (
        "Expected none of changed-outputs, but no outputs were compared."
        " The block reported nothing."
    )


@pytest.mark.parametrize(
    ("arguments", "error_type", "expected"),
    [
        ({"rule": 7}, TypeError, "rule must be a Rule, or a rule's id or name, not 7"),
        (
            {"rule": SLOW, "level": "fatal"},
            ValueError,
            "level must be Level.NONE, NOTE, WARNING or ERROR, not 'fatal'",
        ),
        ({"rule": SLOW, "count": -1}, ValueError, "count must be a non-negative integer, not -1"),
    ],
    ids=["rule", "level", "count"],
)
def test_invalid_argument(arguments, error_type, expected):
    with pytest.raises(error_type) as caught:
        assert_reports(**arguments)
    assert str(caught.value) == expected


def test_diagnostics_that_differ_from_the_comments():
    def report_diagnostics():
        report(SLOW, op="Gelu", location=Location("a.src", 1))
        report(SLOW, op="Relu", location=Location("b.src", 1))

    Path("a.src").write_text("a\nb # expected-warning {{unused}}")
    with pytest.raises(AssertionError) as caught, assert_expected("a.src"):
        report_diagnostics()
    assert str(caught.value) == (
        "The diagnostics in a.src do not match its expected-* comments.\n"
        "Expected, but not reported:\n"
        "  a.src:2: warning: 'unused'\n"
        "Reported, but not expected:\n"
        "  a.src:1: warning: 'Gelu is slow.'\n"
        "Reported in other files:\n"
        "  b.src:1: warning: 'Relu is slow.'"
    )


def test_malformed_comment():
    Path("a.src").write_text("# expected-error {x}")
    with pytest.raises(ValueError, match=r"a\.src") as caught:
        assert_expected("a.src")
    assert str(caught.value) == (
        "a.src:1: malformed directive 'expected-error {x}' (write expected-error, -warning or"
        " -note, an optional offset such as @+1, and {{a substring of the message}})"
    )
