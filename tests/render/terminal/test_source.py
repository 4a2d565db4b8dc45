"""Source excerpts, labels and fixes. The expected rows match rustc's for the same spans."""

import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from diagnostics.render.terminal.report import render_result
from tests.support.views import (
    create_fix,
    create_location,
    create_result,
    create_run,
    create_span,
    find_region,
)


def render_excerpt(primary_location, *related, width=None, tool=None, **fields):
    """Render a result at `primary_location`, and return the lines after the first empty gutter."""
    sarif_run = create_run() | ({"tool": {"driver": {"name": tool}}} if tool else {})
    content = create_result("Bad.", at=primary_location, relatedLocations=list(related), **fields)
    return render_result(sarif_run, content, width=width).splitlines()[3:]


def split_rows(text):
    return [" " + line for line in textwrap.dedent(text).strip("\n").splitlines()]


def test_labels_on_one_line_are_aligned_under_their_spans():
    source = '\tlet 名前: i32 = "漢字" + 😀;'
    primary_location = create_span(source, '"漢字"', "a string")
    assert render_excerpt(
        primary_location,
        create_span(source, "i32", "declared"),
        create_span(source, "😀", "a smile"),
    ) == split_rows("""
        1 |     let 名前: i32 = "漢字" + 😀;
          |               ---   ^^^^^^   -- a smile
          |               |     |
          |               |     a string
          |               declared
    """)


def test_multiline_span_is_marked_in_the_margin():
    source = "x = if c (\n    1\n) else (\n    'a'\n);"
    multiline_span = create_span(source, source[4:-1], "these differ")
    assert render_excerpt(
        create_span(source, "'a'", "text"), create_span(source, "1", "a number"), multiline_span
    ) == split_rows("""
        1 |   x = if c (
          |  _____-
        2 | |     1
          | |     - a number
        3 | | ) else (
        4 | |     'a'
          | |     ^^^ text
        5 | | );
          | |_- these differ
    """)


def test_annotations_of_a_location_are_labels():
    source = 'printf("%s", 1);'
    labels = {"%s": "char *", "1": "int"}
    annotations = [
        find_region(source, token) | {"message": {"text": label}} for token, label in labels.items()
    ]
    span = create_span(source, "%s") | {"annotations": annotations}
    assert render_excerpt(span) == split_rows("""
        1 | printf("%s", 1);
          |         ^^   - int
          |         |
          |         char *
    """)


def test_nested_note_omits_its_excerpt_if_the_previous_note_has_the_same_location():
    source = "void f(int);\nf();"
    notes = [create_span(source, "f(int)", text) for text in ("candidate", "too few")]
    nested = [note | {"properties": {"nestingLevel": level}} for level, note in enumerate(notes, 1)]
    assert render_excerpt(create_span(source, "f()"), *nested)[2:] == [
        "   = note: a.toy:1:6: candidate",
        "      1 | void f(int);",
        "        |      ------",
        "     = note: too few",
    ]


def test_omitted_lines_are_marked():
    source = "\n".join(f"line{index}." for index in range(1, 31))
    assert render_excerpt(
        create_span(source, "line20."), create_span(source, "line1.", "first")
    ) == [
        " 1 | line1.",
        "   | ------ first",
        "...",
        "20 | line20.",
        "   | ^^^^^^^",
    ]
    assert "...  |" in render_excerpt(create_span(source, source))


def test_label_in_another_file_has_a_separate_excerpt():
    assert render_excerpt(
        create_span("f(1)", "1"), create_span("def f()", "f()", "declared", "b.toy")
    )[2:] == [
        "   |",
        "  +-> b.toy:1:5",
        "   |",
        " 1 | def f()",
        "   |     --- declared",
    ]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("cuont", "count", [" 1 - x = cuont + 1", " 1 + x = count + 1"]),
        ("1", "1.0", [" 1 | x = cuont + 1.0", "   |              ++"]),
        (" + 1", "", [" 1 - x = cuont + 1", " 1 + x = cuont"]),
        ("x", "import y\nx", [" 1 + import y"]),
        ("x = cuont + 1\n", "", [" 1 - x = cuont + 1"]),
    ],
)
def test_fix_displays_the_edited_line(old_text, new_text, expected):
    source = "x = cuont + 1\ny = 2"
    lines = render_excerpt(
        create_span(source, "cuont"), fixes=[create_fix(source, old_text, new_text)]
    )
    assert lines[2:] == ["   = fix: Edit it.", "   |", *expected]


def test_fix_without_source_lists_its_range_and_replacement():
    content = create_result("Bad.", fixes=[create_fix("x = a", "a", "b")])
    assert "a.toy:1:5-1:6: replace with 'b'" in render_result(create_run(), content)


@pytest.mark.parametrize(
    ("snippet", "expected"),
    [
        ("b = a + oops", [" 2 | b = a + oops", "   |         ^^^^"]),
        ("oops", [" 2 | … oops", "   |   ^^^^"]),
    ],
)
def test_snippet_has_carets_without_a_source_file(snippet, expected):
    primary_location = create_location(
        startLine=2, startColumn=9, endColumn=13, snippet={"text": snippet}
    )
    assert render_excerpt(primary_location) == expected


def test_gcc_columns_are_display_columns():
    primary_location = create_location(
        context="\t漢 = b.hieght;", startLine=1, startColumn=16, endColumn=22
    )
    assert render_excerpt(primary_location, tool="GNU C17") == [
        " 1 |     漢 = b.hieght;",
        "   |            ^^^^^^",
    ]


@pytest.mark.parametrize(
    "region", [{"charOffset": 9, "charLength": 4}, {"byteOffset": 10, "byteLength": 4}]
)
def test_region_by_offset_has_a_line_and_carets(region):
    Path("model.py").write_bytes("é;\r\n\tint beta;\r\n".encode())
    assert render_result(
        create_run(), create_result("Bad.", at=create_location(**region))
    ).splitlines()[1:] == [
        "  --> model.py:2:6",
        "   |",
        " 2 |     int beta;",
        "   |         ^^^^",
    ]


def test_out_of_range_offset_is_printed_in_the_location():
    Path("model.py").write_text("short\n")
    text = render_result(create_run(), create_result("Bad.", at=create_location(byteOffset=99)))
    assert "model.py (byte offset 99)" in text


regions = st.dictionaries(
    st.sampled_from(
        [f"{edge}{unit}" for edge in ("start", "end") for unit in ("Line", "Column")]
        + [f"{unit}{field}" for unit in ("char", "byte") for field in ("Offset", "Length")]
    ),
    st.integers(-1, 9) | st.just(2**62),
)


@given(
    source=st.text("ab \t\n\r😀漢\u0301\x1b", max_size=40),
    regions=st.lists(regions, min_size=1, max_size=4),
    label=st.sampled_from(["", "short", "a long label " * 9, "two\nlines"]),
)
def test_arbitrary_spans_and_edits_render_within_the_width(source, regions, label):
    Path("a").write_bytes(source.encode())
    spans = [create_location("a", **region) | {"message": {"text": label}} for region in regions]
    edits = [{"deletedRegion": region, "insertedContent": {"text": label}} for region in regions]
    fixes = [{"artifactChanges": [{"artifactLocation": {"uri": "a"}, "replacements": edits}]}]
    assert max(map(cell_len, render_excerpt(*spans, width=80, fixes=fixes)), default=0) <= 80
