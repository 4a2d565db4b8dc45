import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diagnostics import Fix, Location, sarif
from tests.support.recorded import RULE, Run, create_context, get_artifact, get_region


def get_endpoints(span):
    return span.line, span.start_column, span.end_line, span.end_column


def report_at(location, **options):
    with create_context(**options) as context:
        context.report(RULE, what="it", location=location)
    return context


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("source_kind", ["text", "bytes", "file"])
@pytest.mark.parametrize(("token", "line", "column"), [("größe", 1, 3), ("oops", 2, 7)])
def test_character_byte_and_file_offsets_give_the_same_span(
    tmp_path, line_break, byte_order_mark, source_kind, token, line, column
):
    text = f"{byte_order_mark}é größe{line_break}😀 = 1+oops{line_break}"
    (tmp_path / "a.toy").write_bytes(text.encode())
    source, encoded_token = (
        (text, token) if source_kind == "text" else (text.encode(), token.encode())
    )
    start = source.index(encoded_token)
    with create_context(source_root=tmp_path) as context:
        span = Location.from_offsets(
            "a.toy",
            start,
            start + len(encoded_token),
            source=None if source_kind == "file" else source,
        )
        context.report(RULE, what="it", location=span)
    assert get_endpoints(span) == (line, column, None, column + len(token))
    assert get_region(Run(context).only_result)["snippet"]["text"] == token


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (2, 3, (1, 2, None, 3)),  # Both inside the second character.
        (99, 200, (2, 3, None, 3)),
        (-5, 1, (1, 1, None, 2)),
        (7, 1, (1, 2, 2, 2)),
        (4, 6, (1, 3, 2, 1)),
        (5, 5, (1, 3, None, 3)),  # Between the two halves of the line break.
        (None, None, (None, None, None, None)),
    ],
)
def test_invalid_offsets_are_clamped_to_the_nearest_position(start, end, expected):
    span = Location.from_offsets("a.toy", start, end, source="a€\r\nbc\n".encode())
    assert get_endpoints(span) == expected


def test_invalid_utf8_byte_is_one_column():
    assert get_endpoints(Location.from_offsets("a.c", 4, 5, source=b"caf\xe9x"))[1] == 5


def test_a_missing_file_is_named_without_a_line():
    result = Run(report_at(Location.from_offsets("missing.toy", 3, 5))).only_result
    assert (get_artifact(result)["uri"], get_region(result)) == ("missing.toy", None)


def test_a_file_is_read_again_once_it_has_changed(tmp_path):
    for line, text in enumerate(["abc", "\nabc"], 1):
        (tmp_path / "a.toy").write_text(text)
        assert Location.from_offsets(tmp_path / "a.toy", 2, 3).line == line


@pytest.mark.parametrize("name", ["<query>", "unsaved.sql", "stale.sql"])
def test_source_in_memory_is_rendered_with_carets_and_its_fix(tmp_path, name):
    (tmp_path / "stale.sql").write_text("something\nelse altogether\n")
    span = Location.from_offsets(name, 16, 20, "here", source="SELECT a\n  FROM tabl\n")
    [diagnostic] = report_at(span, source_root=tmp_path).diagnostics
    output = diagnostic.with_fix(Fix("Spell it out.", span, "table")).render()
    assert f"{name}:2:8\n" in output
    assert "2 |   FROM tabl\n   |        ^^^^ here\n" in output
    assert "FROM table" in output


@pytest.mark.parametrize("name", ["<query>", "unsaved.sql"])
def test_location_with_a_full_line_snippet_is_rendered_with_carets(name):
    [diagnostic] = report_at(Location(name, 7, None, 8, 12, "  FROM tabl")).diagnostics
    assert "7 |   FROM tabl\n   |        ^^^^" in diagnostic.render()


def test_snippet_of_only_the_span_has_no_context_region():
    result = Run(report_at(Location("unsaved.sql", 7, None, 8, 12, "tabl"))).only_result
    assert "contextRegion" not in result["locations"][0]["physicalLocation"]
    assert get_region(result)["snippet"]["text"] == "tabl"


def test_a_long_span_in_memory_keeps_its_lines():
    source = "".join(f"line {line_number}\n" for line_number in range(1, 31))
    [diagnostic] = report_at(Location.from_offsets("a.toy", 9, 150, source=source)).diagnostics
    assert "line 2\n" in diagnostic.render()


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.text("a\t😀é\r\n\ufeff", max_size=12),
    st.integers(-1, 40),
    st.integers(-1, 40),
    st.booleans(),
)
def test_any_offsets_give_a_valid_log_that_renders(text, start, end, as_bytes):
    span = Location.from_offsets("a.toy", start, end, source=text.encode() if as_bytes else text)
    context = report_at(span)
    diagnostic = context.diagnostics[0].with_fix(Fix("Replace it.", span, "b"))
    assert sarif.validate(Run(context, check=False).log) == []
    assert diagnostic.render().startswith("warning[T001]")
