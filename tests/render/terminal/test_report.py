import io
from pathlib import Path

import pytest
from rich.cells import cell_len

from diagnostics.cli.main import main
from tests.support.views import (
    create_failed_export_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    run_show,
    save_log,
)


def show_result_at(capsys, result_location):
    return run_show(capsys, create_log(create_run([create_result("Bad.", at=result_location)])))


def test_report_starts_with_the_error_its_location_and_its_pass(capsys):
    assert run_show(capsys, create_failed_export_log()).splitlines()[:8] == [
        "error[EX001] unsupported-op: No lowering for mylib.fancy.",
        "  --> model.py:12:16  in export › lower",
        "   |",
        "12 |         return mylib.fancy(x)",
        "   |                ^^^^^^^^^^^^^^",
        "   |",
        "   | Closest matches",
        "   |   mylib.plain",
    ]


def test_tree_has_durations_changes_failures_and_counters(capsys):
    rows = [
        " ".join(row.split()) for row in run_show(capsys, create_failed_export_log()).splitlines()
    ]
    assert "├─ fold 30.0 ms ━━━ changed IR folded=7" in rows
    assert "└─ lower 44.0 ms ━━━━╸ failed, 1 error" in rows
    assert "folded 1,207" in rows
    assert "The run failed: 1 error, 1 warning (exporter 1.0)" in rows


def test_diffs_require_verbose_and_are_colored(capsys, monkeypatch):
    assert "Const(3)" not in run_show(capsys, create_failed_export_log())
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = run_show(capsys, create_failed_export_log(), "-v")
    assert "\x1b[32m+y = Const(3)" in text
    assert "\x1b[31m-y = Add(1, 2)" in text


def test_no_color_overrides_force_color(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run_show(capsys, create_failed_export_log(), "-v")


def test_many_diagnostics_of_one_rule_are_summarized(capsys):
    warnings = [
        create_result(f"Slow {index}.", "warning", at=create_location(f"{index % 9}.py"))
        for index in range(848)
    ]
    text = run_show(capsys, create_log(create_run(warnings)))
    assert len(text.splitlines()) < 12
    assert "846 more warnings from EX001 in 9 files" in text
    assert run_show(capsys, create_log(create_run(warnings)), "-v").count("warning[EX001]") == 848


def test_repeated_sibling_passes_are_grouped_with_a_count(capsys):
    children = [create_pass("visit", index, parent=0, changed=index < 3) for index in range(5000)]
    text = run_show(capsys, create_log(create_run([], [create_pass("walk", 0, 5000), *children])))
    assert "visit ×5,000" in text
    assert "changed IR 3 of 5,000" in text


def test_short_pass_list_preserves_its_order(capsys):
    text = run_show(
        capsys,
        create_log(create_run([], [create_pass(name) for name in ("dce", "fold", "dce", "dce")])),
    )
    assert [row.split("  ")[0] for row in text.splitlines()[1:4]] == ["dce", "fold", "dce ×2"]


def test_pruned_tree_lists_passes_that_changed_the_ir(capsys):
    roots = [create_pass(f"model-{index}", index) for index in range(30)]
    text = run_show(
        capsys, create_log(create_run([], [*roots, create_pass("fold", parent=0, changed=True)]))
    )
    assert "1 pass inside, IR changed by fold" in text


def test_pruned_tree_retains_a_short_failed_pass(capsys):
    children = [create_pass(f"pass-{index}", index, parent=0) for index in range(3000)]
    passes = [
        create_pass("all", 0, 3001),
        *children,
        create_pass("culprit", 3000, 0.001, "failed", parent=0),
    ]
    text = run_show(capsys, create_log(create_run([], passes)))
    assert len(text.splitlines()) < 32
    assert "culprit" in text
    assert "… 2,978 more" in text


@pytest.mark.parametrize("format", ["text", "html", "trace"])
def test_passes_can_nest_deeper_than_the_recursion_limit(capsys, format):
    passes = [
        create_pass("f"),
        *(create_pass("f", parent=index) for index in range(2000)),
        create_pass("leaf", parent=2000),
    ]
    assert "leaf" in run_show(capsys, create_log(create_run([], passes)), "-v", "--format", format)


@pytest.mark.parametrize("columns", [40, 60, 100])
def test_lines_never_exceed_the_terminal_width(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    line = "x" * 200 + "TARGET" + "漢" * 100
    result_location = create_location(
        inside="a/" * 40, context=line, startLine=1, startColumn=201, endColumn=207
    )
    long_result = create_result(
        "word " * 60, details="text " * 60 + "\n\n```\n" + "c" * 200 + "\n```", at=result_location
    )
    passes = [create_pass("long-name-" * 12, changed=True, counters={"counter" * 4: 1})]
    lines = run_show(
        capsys, create_log(create_run([long_result], passes, counters={"c" * 200: 1}))
    ).splitlines()
    assert max(map(cell_len, lines)) <= columns
    index = next(index for index, text in enumerate(lines) if "TARGET" in text)
    assert lines[index].index("TARGET") == lines[index + 1].index("^^^^^^")


def test_pipe_is_not_wrapped(capsys):
    assert "word " * 50 in run_show(capsys, create_log(create_run([create_result("word " * 60)])))


def test_carets_align_with_tabs_wide_characters_and_utf16_columns(capsys):
    result_location = create_location(
        context="\t😀 = bad()", startLine=1, startColumn=7, endColumn=10
    )
    assert " 1 |     😀 = bad()\n   |          ^^^\n" in show_result_at(capsys, result_location)


def test_brief_error_has_the_exception_and_log_message_but_no_frames(capsys):
    frames = '  File "a.py", line 1, in f\n    g()\n' * 20
    trace = f"```\nTraceback (most recent call last):\n{frames}KeyError: 'op'\n```"
    text = run_show(
        capsys, create_log(create_run([create_result("Bad.", details=f"{trace}\n\nTry opset 18.")]))
    )
    assert "Try opset 18." in text
    assert "KeyError: 'op'" in text
    assert "a.py" not in text
    assert "41 more lines with -v" in text


def test_source_is_read_from_the_working_directory(capsys):
    Path("model.py").write_text("first\nsecond\n")
    assert " 2 | second" in show_result_at(capsys, create_location(startLine=2))


def test_snippet_takes_precedence_over_a_modified_file(capsys):
    Path("model.py").write_text("edited since\n")
    text = show_result_at(
        capsys, create_location(startLine=1, startColumn=3, snippet={"text": "as it ran"})
    )
    assert "as it ran" in text
    assert "edited since" not in text


@pytest.mark.parametrize(
    "uri",
    ["../secret.py", "%2e%2e/secret.py", "link.py", "up/secret.py", "../work2/secret.py", None],
)
def test_no_file_outside_the_working_directory_is_printed(capsys, tmp_path, uri):
    (tmp_path / "work2").mkdir()
    for secret in (tmp_path / "work2" / "secret.py", tmp_path / "secret.py"):
        secret.write_text("hunter2\n")
    Path("link.py").symlink_to(secret)
    Path("up").symlink_to(tmp_path)
    assert "hunter2" not in show_result_at(
        capsys, create_location(uri or secret.as_uri(), startLine=1)
    )


def test_ascii_stream_gets_ascii_replacements(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", stream)
    assert main(["show", save_log(create_failed_export_log())]) == 0
    assert b"in export > lower" in stream.buffer.getvalue()
    assert b"`- lower" in stream.buffer.getvalue()


def test_diagnostics_of_several_ranks_are_labelled_by_rank(capsys):
    text = run_show(
        capsys,
        create_log(create_run(rank=0), create_run([create_result("Lost.")], ok=False, rank=1)),
    )
    assert "(rank 1)" in text
    assert "1 of 2 runs failed" in text


def test_only_embedded_location_links_lose_their_brackets(capsys):
    templated_result = create_result("f[0{0}(1)")
    templated_result["message"]["arguments"] = ["]"]
    text = run_show(
        capsys,
        create_log(
            create_run(
                [templated_result, create_result("See [here](1).", relatedLocations=[{"id": 1}])]
            )
        ),
    )
    assert "f[0](1)" in text
    assert "See here." in text


@pytest.mark.parametrize("columns", [30, 40, 80])
@pytest.mark.parametrize("name", ["p", "p" * 60])
def test_child_pass_is_indented_more_than_its_parent(capsys, monkeypatch, columns, name):
    monkeypatch.setenv("COLUMNS", str(columns))
    chain = [create_pass(name), *(create_pass(name, parent=index) for index in range(5))]
    rows = run_show(capsys, create_log(create_run(passes=chain))).split("\n\n")[0].splitlines()[1:]
    indents = [row.index("p") for row in rows]
    assert indents == sorted(set(indents))
    assert len(rows) == 6
    assert max(map(len, rows)) <= columns
