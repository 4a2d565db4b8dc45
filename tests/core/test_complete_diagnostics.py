"""Fixes, help, exception notes and the other parts of a compiler's diagnostic."""

import builtins
import contextlib
import io
import logging
import re
import types

import pytest

from diagnostics import (
    DiagnosticOptions,
    Fix,
    Level,
    Location,
    Observer,
    RuleCollection,
    format_argument,
    record_pass,
    report,
)
from diagnostics.cli.main import main
from diagnostics.testing import assert_expected
from tests.support.recorded import RULE, Run, create_context, run_script


@pytest.fixture
def context(tmp_path):
    (tmp_path / "main.toy").write_text("if x > 1\n    return x\n")
    (tmp_path / "other.toy").write_text("x\n")
    with create_context(source_root=tmp_path) as context:
        yield context


def create_span(line, start_column, end_column, uri="main.toy"):
    return Location(uri, line, start_column=start_column, end_column=end_column)


def get_show_output(context, **options):
    context.show(output := io.StringIO(), **options)
    return output.getvalue()


def test_fix_has_one_change_for_each_file(context):
    spans = [create_span(1, 4, 5), create_span(1, 1, 2, "other.toy"), create_span(2, 12, 13)]
    fix = Fix.from_edits("Rename x.", [(span, "y") for span in spans])
    diagnostic = report(RULE, what="x").with_fix(fix)
    (saved,) = Run(context).only_result["fixes"]
    assert [
        (change["artifactLocation"]["uri"], len(change["replacements"]))
        for change in saved["artifactChanges"]
    ] == [("main.toy", 2), ("other.toy", 1)]
    assert diagnostic.fixes == [fix]


@pytest.mark.parametrize(
    "spans",
    [[], [(1, 4, 5), (9, 1, 2)], [(1, 4, 7), (1, 6, 8)]],
    ids=["empty", "outside", "overlapping"],
)
def test_invalid_fix_is_omitted_completely(context, spans):
    edits = [(create_span(*span), "y") for span in spans]
    report(RULE, what="x").with_fix(Fix.from_edits("Rename x.", edits))
    run = Run(context)
    assert ("fixes" in run.only_result, len(run.notification_ids)) == (False, 1)


def test_help_and_fixes_are_recovered_from_the_journal(tmp_path):
    (tmp_path / "main.toy").write_text("a\nb\n")
    code = """
        from diagnostics import Fix, Location
        first, second = Location("main.toy", 1), Location("main.toy", 2)
        with DiagnosticContext("tool", "1", output="a.sarif") as context:
            diagnostic = report(RULE, what="x").with_help("Rename it.")
            diagnostic.with_fix(Fix.from_edits("Both.", [(first, "c"), (second, "d")]))
            diagnostic.with_fix(Fix("One.", first, "c"))
            context.dump("expected.sarif")
            os._exit(0)
    """
    run_script(tmp_path, code)
    (journal,) = tmp_path.glob("*.journal")
    main(["recover", str(journal), "-o", str(tmp_path / "actual.sarif")])
    expected = Run(tmp_path / "expected.sarif").only_result
    assert (len(expected["fixes"]), expected["properties"]) == (
        2,
        {"diagnostics/help": ["Rename it."]},
    )
    assert Run(tmp_path / "actual.sarif").results[0] == expected


@pytest.mark.parametrize("verbose", [False, True])
def test_help_is_printed_once_as_redacted_text(verbose):
    with create_context(logging.CRITICAL):
        diagnostic = report(RULE, what="x", location="a.toy")
    diagnostic.with_help("Use __init__ with password=hunter2secret")
    text = diagnostic.render(verbose=verbose)
    assert (text.count("help"), text.count("__init__"), text.count("hunter2")) == (1, 1, 0)


def test_related_locations_can_be_read(context):
    location = Location("main.toy", 2, "declared here")
    assert report(RULE, what="x").with_related_location(location).related_locations == [location]


@pytest.mark.parametrize("end_column", [None, 9, 10])
@pytest.mark.parametrize("snippet", [None, "if x > 1"])
def test_location_at_the_line_break_keeps_its_column(context, end_column, snippet):
    location = Location("main.toy", 1, start_column=9, end_column=end_column, snippet=snippet)
    text = report(RULE, what="x", location=location).render()
    assert (
        Run(context).only_result["locations"][0]["physicalLocation"]["region"]["startColumn"] == 9
    )
    source_line, caret_line = text.splitlines()[-2:]
    assert caret_line.index("^") == len(source_line)


@pytest.mark.parametrize("exception_rules", [{}, {KeyError: RULE}])
@pytest.mark.parametrize("verbosity", [logging.INFO, logging.DEBUG])
def test_each_exception_note_is_logged_once(exception_rules, verbosity):
    def lower():
        try:
            with record_pass("inner"):
                error = KeyError("x")
                error.add_note("-".join(["early", "note"]))
                raise error
        except KeyError as error:
            error.add_note("-".join(["late", "note"]))
            raise

    context = create_context(verbosity, exception_rules=exception_rules)
    with contextlib.suppress(KeyError), context, record_pass("outer"):
        lower()
    assert re.findall(r"(\w+)-note", get_show_output(context)) == ["early", "late"]


@pytest.mark.parametrize(
    "mapping_type", [types.MappingProxyType, getattr(builtins, "frozendict", dict)]
)
def test_immutable_mapping_is_saved_like_a_dict(context, mapping_type):
    value = mapping_type({"opset": 18, "nested": mapping_type({"token": "hunter2secret"})})
    report(RULE, what="x").properties["options"] = value
    expected = {"opset": 18, "nested": {"token": "<hidden>"}}
    assert Run(context).only_result["properties"]["options"] == expected


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="needs Python 3.15")
def test_frozendict_is_summarized_like_a_dict():
    assert format_argument(builtins.frozendict(opset=18)) == format_argument({"opset": 18})


@pytest.mark.parametrize("format", ["text", "concise"])
def test_summary_agrees_with_error_count(context, format):
    for what in "aaabb":
        report(RULE, what=what, level=Level.ERROR)
    report(RULE, what="c", level=Level.ERROR).suppress()
    text = get_show_output(context, format=format, limit=1)
    assert context.error_count == 5
    assert re.findall(r"(\d+) (?:more )?errors", text) == ["2", "5"]


def test_render_truncates_only_without_verbose_and_names_no_flag(context):
    diagnostic = report(RULE, what="x", level=Level.ERROR)
    for index in range(30):
        diagnostic.info("candidate %d", index)
    assert diagnostic.render(verbose=True).count("candidate") == 30
    assert diagnostic.render().count("candidate") < 30
    assert "-v" not in diagnostic.render() + get_show_output(context)


def test_from_flags_accepts_a_collection_class():
    class Rules(RuleCollection):
        diagnostic = RULE

    assert DiagnosticOptions.from_flags(["no-finding"], Rules).rule_levels == {RULE.id: None}


def test_expected_note_matches_a_related_location(context, tmp_path):
    path = tmp_path / "notes.toy"
    path.write_text("a # expected-note {{declared}}\nb # expected-warning {{Found}}\nc\n")

    def report_with_label(line):
        diagnostic = report(RULE, what="x", location=Location(path, 2))
        diagnostic.with_related_location(Location(path, line, "declared here"))
        diagnostic.with_related_location(Location(path, 3, "needs no comment"))

    with assert_expected(path):
        report_with_label(1)
    with pytest.raises(AssertionError, match="declared"), assert_expected(path):
        report_with_label(2)


class UpdateRecorder(Observer):
    def __init__(self):
        self.events = []

    def diagnostic_logged(self, diagnostic):
        self.events.append("logged")

    def diagnostic_updated(self, diagnostic):
        self.events.append((diagnostic.level, diagnostic.message, diagnostic.is_suppressed))


def test_observer_receives_each_change_after_the_report():
    observer = UpdateRecorder()
    with create_context(observers=[observer]):
        diagnostic = report(RULE, what="x").with_help("No update.")
        diagnostic.level = diagnostic.level
        diagnostic.level = Level.ERROR
        diagnostic.message = "Changed."
        diagnostic.suppress()
        with record_pass("lower") as pass_diagnostic:
            pass_diagnostic.level = Level.NOTE
    assert observer.events == [
        "logged",
        (Level.ERROR, "Found x.", False),
        (Level.ERROR, "Changed.", False),
        (Level.ERROR, "Changed.", True),
        "logged",
    ]


def test_change_by_an_observer_reaches_the_others_after_the_report():
    class Suppressor(Observer):
        def diagnostic_logged(self, diagnostic):
            diagnostic.suppress()

    before, after = UpdateRecorder(), UpdateRecorder()
    with create_context(observers=[before, Suppressor(), after]):
        report(RULE, what="x")
    assert before.events == after.events == ["logged", (Level.WARNING, "Found x.", True)]


def test_render_rereads_a_file_after_an_edit_of_the_same_size(context, tmp_path):
    diagnostic = report(RULE, what="x", location=Location("other.toy", 1))
    assert diagnostic.render().splitlines()[3].endswith("| x")
    (tmp_path / "other.toy").write_text("y\n")
    assert diagnostic.render().splitlines()[3].endswith("| y")
