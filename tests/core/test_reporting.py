"""A context as the error reporter of a compiler."""

import io
import os
import pickle
import subprocess
import sys

import pytest

from diagnostics import Diagnostic, Level, Location, current_diagnostic, diagnose_call, record_pass
from diagnostics.testing import assert_does_not_report
from tests.support.recorded import CALL, RULE, Run, create_context, get_markdown, run_script

SOURCE = 'print "width: " + 640\n'


def create_span(start, end, label=None):
    return Location.from_offsets("main.toy", start, end, label, source=SOURCE)


def report_type_error(context):
    error = context.report(RULE, what="a mix", level=Level.ERROR, location=create_span(16, 17))
    return error.with_related_location(create_span(6, 15, "text")).with_related_location(
        create_span(18, 21)
    )


def test_related_locations_are_written_once_each_and_named_in_the_markdown():
    with create_context() as context:
        report_type_error(context).with_related_location(create_span(6, 15, "text"))
    result = Run(context).only_result
    related = result["relatedLocations"]
    assert [location["physicalLocation"]["region"]["startColumn"] for location in related] == [
        7,
        19,
    ]
    assert related[0]["message"]["text"] == "text"
    assert get_markdown(result).endswith("- main.toy:1: text\n- main.toy:1")


def test_render_and_show_print_what_the_command_does(tmp_path, capsys):
    with create_context(output=tmp_path / "a.sarif") as context, record_pass("check"):
        error = report_type_error(context)
    command = [sys.executable, "-m", "diagnostics", "show", tmp_path / "a.sarif"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "--------- ^ ---" in error.render()
    assert error.render() in printed
    assert "\x1b[" in error.render(color=True)
    context.show()
    assert capsys.readouterr().err.startswith(error.render())
    context.show(file := io.StringIO())
    assert file.getvalue().startswith(error.render())


def test_show_prints_nothing_without_diagnostics_or_without_stderr(capsys, monkeypatch):
    with create_context() as context, record_pass("check"):
        context.show()
        assert capsys.readouterr() == ("", "")
        report_type_error(context)
        monkeypatch.setattr(sys, "stderr", None)
        context.show()
    assert capsys.readouterr().out == ""


def test_suppressed_error_is_logged_but_not_counted_or_raised(tmp_path):
    @diagnose_call(CALL, level=Level.ERROR)
    def lower():
        current_diagnostic().suppress()

    with create_context(output=tmp_path / "a.sarif") as context, assert_does_not_report():
        context.log_and_raise_if_error(Diagnostic(RULE, Level.ERROR).suppress("known {issue}"))
        lower()
    run = Run(context)
    assert [result["suppressions"] for result in run.results] == [
        [{"kind": "inSource", "justification": "known {issue}"}],
        [{"kind": "inSource"}],
    ]
    assert (context.error_count, run.statuses) == (0, {"lower": "ok"})
    command = [
        sys.executable,
        "-m",
        "diagnostics",
        "show",
        "--fail-on",
        "note",
        tmp_path / "a.sarif",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert pickle.loads(pickle.dumps(context.diagnostics[0])).is_suppressed


def test_suppressing_a_pass_does_not_hide_its_later_exception():
    with (
        pytest.raises(KeyError),
        create_context() as context,
        record_pass("lower") as pass_diagnostic,
    ):
        raise KeyError(pass_diagnostic.suppress())
    assert "suppressions" not in Run(context).only_result
    assert context.error_count == 1


def test_the_error_count_follows_every_change():
    with create_context() as context, create_context() as other_context:
        counts = []
        first, second = (context.report(RULE, what="it", level=Level.ERROR) for _ in range(2))
        other_context.log(second)
        counts.append((context.error_count, other_context.error_count))
        first.level = Level.WARNING
        counts.append((context.error_count, other_context.error_count))
        second.suppress()
        counts.append((context.error_count, other_context.error_count))
    assert counts == [(2, 1), (1, 1), (0, 0)]


def test_error_count_includes_promoted_warnings_but_not_handled_exceptions():
    with create_context(warnings_as_errors=True) as context, record_pass("outer"):
        context.report(RULE, what="it")
        with pytest.raises(KeyError), record_pass("inner"):
            raise KeyError
    assert context.error_count == Run(context).levels.count("error") == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_related_locations_and_suppressions_from_a_child_reach_the_log(tmp_path):
    process = run_script(
        tmp_path,
        """
        with DiagnosticContext("cc", "1", output="a.sarif") as context:
            if not os.fork():
                report(RULE, what="a", level=Level.ERROR).suppress("why")
                report(RULE, what="b", level=Level.ERROR).with_related_location("b.toy")
                os._exit(0)
            os.wait()
        print(context.error_count)
        """,
    )
    suppressed, related = Run(tmp_path / "a.sarif").results
    assert process.stdout == "1\n"
    assert suppressed["suppressions"][0]["justification"] == "why"
    assert len(related["relatedLocations"]) == 1
