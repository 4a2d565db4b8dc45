"""The library inside a compiler, which is itself embedded in another program."""

import gc
import io
import os
import re
import weakref

import pytest

from diagnostics import (
    Diagnostic,
    DiagnosticContext,
    LazyString,
    Level,
    Location,
    Rule,
    RuleCollection,
    locate,
    record_pass,
    report,
)
from diagnostics.cli.main import main
from diagnostics.storage import propagated_runs
from tests.support import needs
from tests.support.recorded import (
    RULE,
    Run,
    Spy,
    create_context,
    get_pass_path,
    get_region,
    get_text,
    run_script,
)


def get_tool_names(source):
    return [run["tool"]["driver"]["name"] for run in Run(source, check=False).log["runs"]]


def compile_in_library(level=Level.WARNING, name="library", **kwargs):
    with DiagnosticContext(name, "2", **kwargs) as context:
        report(RULE, what="it", level=level)
    return context


def test_propagating_context_adds_a_run_to_its_parent_log(tmp_path):
    with create_context(output=tmp_path / "host.sarif") as host:
        with DiagnosticContext("middle", "1", propagate=True):
            library = compile_in_library(propagate=True)
        compile_in_library(name="private")
    assert (
        get_tool_names(tmp_path / "host.sarif")
        == get_tool_names(host)
        == ["tool", "middle", "library"]
    )
    assert Run(host, 2).texts == Run(library).texts == ["Found it."]
    assert (host.diagnostics, os.listdir(tmp_path)) == ([], ["host.sarif"])


def test_propagating_context_without_a_parent_saves_only_its_run():
    assert get_tool_names(compile_in_library(propagate=True)) == ["library"]


def test_crash_in_a_propagating_context_is_recovered_from_the_parent_log(tmp_path):
    code = """
        with DiagnosticContext("host", "1", output="log.sarif"):
            with DiagnosticContext("library", "2", propagate=True), record_pass("fuse"):
                os._exit(9)
    """
    run_script(tmp_path, code)
    main(
        [
            "recover",
            str(tmp_path / "log.sarif"),
            "-o",
            str(recovered_path := tmp_path / "recovered.sarif"),
        ]
    )
    crash = Run(recovered_path, 1).only_result
    assert (Run(recovered_path).results, crash["ruleId"], get_pass_path(crash)) == (
        [],
        "DIAG005",
        "fuse",
    )
    assert Run(recovered_path).invocation["executionSuccessful"] is False


@needs.posix
def test_context_that_a_forked_worker_propagates_reaches_the_parents_log(tmp_path):
    code = """
        with DiagnosticContext("host", "1", output="log.sarif"):
            if os.fork() == 0:
                with DiagnosticContext("library", "2", propagate=True):
                    report(RULE, what="it")
                os._exit(0)
            os.wait()
    """
    run_script(tmp_path, code)
    assert Run(tmp_path / "log.sarif", 1).texts == ["Found it."]
    assert list(tmp_path.glob("*.journal")) == []


def test_parent_of_many_runs_retains_every_error_and_counts_omitted_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(propagated_runs, "MAX_RUNS", 5)
    with create_context(output=tmp_path / "host.sarif"):
        for index in range(200):
            level = Level.ERROR if index % 10 == 0 else Level.WARNING
            compile_in_library(level, level.name, propagate=True)
    tools, [notification] = (
        get_tool_names(tmp_path / "host.sarif"),
        Run(tmp_path / "host.sarif", 0, False).notification_texts,
    )
    assert (tools.count("ERROR"), len(tools) < 100) == (20, True)
    assert str(180 - tools.count("WARNING")) in re.findall(r"\d+", notification)
    assert os.listdir(tmp_path) == ["host.sarif"]


def test_report_with_no_context_is_formatted_only_when_it_is_rendered():
    name = Spy("titel")
    location = Location.from_offsets("m.toy", 6, 11, source="print titel\n")
    diagnostic = report(RULE, what=LazyString(name), location=location)
    assert name.calls == 0
    assert "Found titel." in diagnostic.render()
    assert "print titel" in diagnostic.render()
    assert (diagnostic.message, diagnostic.locations[0].uri) == ("Found titel.", "m.toy")


@pytest.mark.parametrize(
    ("template", "value", "line"),
    [("%.2f", 1 / 3, "0.33"), ("%d", 7, "7"), ("%d", 7.5, "7"), ("%#x", 255, "0xff")],
)
def test_lazy_number_supports_numeric_formats(template, value, line):
    diagnostic, compute = Diagnostic(RULE), Spy(value)
    diagnostic.info(template, LazyString(compute))
    assert (diagnostic.additional_messages, compute.calls) == ([line], 1)
    assert f"{LazyString(float, 2):.1f}|{LazyString(list):>3}" == "2.0| []"


@pytest.mark.parametrize("field", ["level", "location", "location.line", "level!r:>5"])
def test_rule_with_a_reserved_field_name_is_rejected(field):
    with pytest.raises(ValueError, match=rf"'E1'.*\{{{re.match(r'\w+', field)[0]}"):
        Rule("E1", "e", f"At {{{field}}}.")
    assert Rule("E1", "e", "{{level}} and {levels}").format_message(levels=2) == "{level} and 2"


def test_stored_catalogue_with_a_reserved_field_name_still_loads(tmp_path):
    (path := tmp_path / "rules.yaml").write_text("- {id: E1, name: deep, message: 'At {level}.'}")
    assert RuleCollection.load(path).deep.format_message(level=3) == "At 3."


@pytest.mark.parametrize(("text", "line"), [("def f(:\n    pass\n", 2), ("def f(:", 1), ("", 1)])
def test_error_just_past_the_end_of_a_file_keeps_a_line(tmp_path, text, line):
    (tmp_path / "main.vy").write_text(text)
    line_after_end = len(text.splitlines()) + 1
    with create_context(source_root=tmp_path) as context:
        report(RULE, what="EOF", location=Location("main.vy", line_after_end, None, 1))
    assert get_region(Run(context).only_result)["startLine"] == line


def test_show_respects_limit_and_can_omit_the_summary():
    with create_context() as context:
        for index in range(5):
            report(RULE, what=index, level=Level.ERROR)
    context.show(output := io.StringIO(), limit=2, summary=False)
    assert [f"Found {index}." in output.getvalue() for index in range(3)] == [True, True, False]
    context.show(with_summary := io.StringIO(), limit=2)
    summary = with_summary.getvalue().splitlines()[-1]
    assert summary not in output.getvalue()


class First:
    class Inner:
        def run(self): ...


class Second:
    class Inner:
        def run(self): ...


def test_class_is_located_at_its_definition_among_homonyms():
    for cls in First.Inner, Second.Inner:
        assert locate(cls).line == cls.run.__code__.co_firstlineno - 1
        for _ in range(2):
            with create_context(), record_pass("p", location=cls) as pass_diagnostic:
                assert pass_diagnostic.pass_info.location.line == locate(cls).line


def test_pass_with_only_ir_calls_it_on_failure_and_then_releases_it():
    ir = Spy("the IR")
    with create_context() as context:
        with record_pass("fine", ir=ir):
            pass
        assert ir.calls == 0
        with pytest.raises(KeyError), record_pass("bad", ir=ir):
            raise KeyError
    reference = weakref.ref(ir)
    error = Run(context).only_result
    assert (ir.calls, error["ruleId"], get_pass_path(error)) == (1, "DIAG002", "bad")
    assert "KeyError" in get_text(error)
    del ir
    gc.collect()
    assert reference() is None
