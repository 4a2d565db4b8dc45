"""The abridged form of long messages in the default text report."""

import contextlib

import pytest

from diagnostics import DiagnosticContext
from diagnostics.cli.main import main
from tests.support.views import create_log, create_result, create_run, run_show


def parse_detail_lines(text):
    """Return the lines of the report `text` between the source excerpt and the pass tree."""
    lines = text.split("\n\n")[0].splitlines()
    start = max(index for index, line in enumerate(lines) if line.strip() == "|" and index < 7)
    return [line.strip().removeprefix("|").removeprefix("   ") for line in lines[start + 1 :]]


def show_failed_pass(capsys, error, message_count=0):
    """Return the detail lines for a pass that logs `message_count` messages and raises `error`."""
    with (
        contextlib.suppress(Exception),
        DiagnosticContext("cc", "1", output="a.sarif") as context,
        context.record_pass("lower") as lower,
    ):
        for index in range(message_count):
            lower.info("visiting %d", index)
        raise error
    assert main(["show", "a.sarif"]) == 0
    return parse_detail_lines(capsys.readouterr().out)


def test_call_expression_in_markdown_is_not_parsed_as_a_link(capsys):
    sarif_result = create_result("Bad.", details="See [this](1) and handlers[4](0).")
    assert "See this and handlers[4](0)." in run_show(
        capsys, create_log(create_run([sarif_result]))
    )


def test_truncated_diff_lines_include_the_edit(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    line = "%y = add(" + "%x, " * 50 + "{}" + ", %z" * 50
    diff = f"```diff\n-{line.format('f32')}\n+{line.format('f16')}\n```"
    removed, added = parse_detail_lines(
        run_show(capsys, create_log(create_run([create_result("Bad.", details=diff)])))
    )
    assert ("-%y = add" in removed, "f32" in removed, "f16" in added) == (True, True, True)


def test_indented_lines_of_an_exception_are_preserved(capsys):
    note = "module {\n  func @f {\n    %0 = mul %a, %b\n    ^^^ here\n  }\n}"
    error = ValueError("bad op }")
    error.add_note(note)
    assert note in "\n".join(show_failed_pass(capsys, error))


def test_abridged_message_retains_the_caret_line_and_marks_each_omission(capsys):
    ops = [f"  op{index}" for index in range(100)]
    ops.insert(51, "  ^^^^ here")
    lines = show_failed_pass(capsys, ValueError("\n".join(["bad op", "module {", *ops, "}"])))
    assert lines[lines.index("module {") + 5 : -1] == [
        *("  op4", "…", "  op50", "  ^^^^ here", "…", "  op97", "  op98", "  op99", "}")
    ]
    assert lines[-1].endswith("more lines with -v")


def test_exception_has_priority_over_early_log_messages(capsys):
    lines = [line.strip() for line in show_failed_pass(capsys, KeyError("x"), message_count=50)]
    assert lines[:-1] == ["…", "visiting 47", "visiting 48", "visiting 49"]
    lines = [
        line.strip() for line in show_failed_pass(capsys, ValueError("bad\nwhy"), message_count=50)
    ]
    assert "why" in lines
    assert "visiting 0" not in lines


def test_exception_group_members_are_listed_without_frames(capsys):
    def attach_traceback(error):
        try:
            raise error
        except Exception:
            return error

    group = ExceptionGroup(
        "two", [attach_traceback(KeyError("a")), attach_traceback(TypeError("b\n  indented"))]
    )
    text = "\n".join(show_failed_pass(capsys, group))
    assert "TypeError: b" in text
    assert "  indented" in text
    assert "File" not in text


@pytest.mark.parametrize("level", ["error", "warning", "note"])
def test_omitted_lines_are_marked_and_counted_at_every_level(capsys, level):
    lines = [f"line {index}" for index in range(40)]
    displayed = parse_detail_lines(
        run_show(
            capsys, create_log(create_run([create_result("\n".join(["Bad.", *lines]), level)]))
        )
    )
    retained = [line.strip() for line in displayed if line.strip() in lines]
    assert " …" in displayed
    assert displayed[-1] == f"= {40 - len(retained)} more lines with -v"


def test_paragraph_resembling_the_location_footer_is_preserved(capsys):
    content = create_log(create_run([create_result("Bad.", details="*In case of doubt, retry.*")]))
    assert "In case of doubt, retry." in run_show(capsys, content)
