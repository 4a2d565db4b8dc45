import re

import pytest
from markdown_it import MarkdownIt

from tests.support.views import (
    create_failed_export_log,
    create_fix,
    create_log,
    create_log_filled_with,
    create_result,
    create_run,
    create_span,
    run_show,
)


def show_markdown(capsys, content, *options):
    return run_show(capsys, content, "--format", "markdown", *options)


def test_markdown_has_the_verdict_source_passes_and_counters(capsys):
    text = run_show(capsys, create_failed_export_log(), "--format", "markdown")
    assert text.startswith("## The run failed: 1 error, 1 warning\n")
    assert "12 |         return mylib.fancy(x)\n   |                ^^^^^^^^^^^^^^\n" in text
    assert "└─ lower" in text
    assert "folded  1,207" in text
    assert "```diff" not in text
    assert "```diff" in run_show(capsys, create_failed_export_log(), "--format", "markdown", "-v")


def test_labels_notes_and_fixes_match_the_terminal_output(capsys):
    source = "x = a + b"
    content = create_log(
        create_run(
            [
                create_result(
                    "Bad.",
                    at=create_span(source, "+", "here"),
                    relatedLocations=[
                        create_span(source, "a", "a number"),
                        {"message": {"text": "Why."}},
                    ],
                    fixes=[create_fix(source, "b", "int(b)")],
                )
            ]
        )
    )
    terminal_lines = run_show(capsys, content).split("\n\n")[0].splitlines()[1:]
    assert len(terminal_lines) > 8
    assert [
        line for line in show_markdown(capsys, content).splitlines() if line in terminal_lines
    ] == terminal_lines


@pytest.mark.parametrize("options", [(), ("-v",)])
def test_huge_log_is_truncated_to_the_size_limit_with_errors_first_and_omissions_counted(
    capsys, options
):
    warnings = [create_result("é" * 900, "warning", f"W{index // 5}") for index in range(1500)]
    text = show_markdown(
        capsys, create_log(create_run([*warnings, create_result("The one error.")])), *options
    )
    assert len(text.encode()) < 2**20
    assert text.index("The one error.") < text.index("é")
    omitted_count = int(re.search(r"Omitted.*: ([\d,]+) warnings", text)[1].replace(",", ""))
    summarized_count = sum(map(int, re.findall(r"… and (\d+) more", text)))
    assert text.count("#### é") + summarized_count + omitted_count == 1500


def test_huge_message_is_truncated_without_omitting_other_diagnostics(capsys):
    huge = create_result("Huge.", details="```\n" + "line of text\n" * 200_000 + "```")
    text = show_markdown(capsys, create_log(create_run([huge, create_result("Small.")])), "-v")
    assert len(text.encode()) < 2**20
    assert "… 199,000 more lines" in text
    assert "Small." in text


@pytest.mark.parametrize("text", ["@octocat", "cc @org/team, (@a_b)", "`@x` *@y* @a@b @c_"])
def test_mentions_are_escaped(capsys, text):
    tokens = MarkdownIt().parse(show_markdown(capsys, create_log_filled_with(text), "-v"))
    inline = [child for token in tokens for child in token.children or ()]
    assert not [
        child for child in inline if child.type == "text" and re.search(r"\B@\w", child.content)
    ]
    headline = next(tokens[index + 1] for index, token in enumerate(tokens) if token.tag == "h4")
    assert "".join(child.content for child in headline.children) == text
