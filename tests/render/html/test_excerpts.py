"""The fast path for source excerpts renders exactly what the general layout renders."""

from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from diagnostics.render.html import excerpts
from diagnostics.render.model.locations import ResolvedLocation, SourceSpan, SpanEdge

SOURCE_LINES = st.lists(
    st.sampled_from(["x", " ", "<'a'>", "f(y) ", " " * 13, "\t", "合", "long" * 59]), max_size=4
).map("".join)


@st.composite
def generate_locations(draw):
    lines = tuple(enumerate(draw(st.lists(SOURCE_LINES, min_size=1, max_size=8)), 1))
    line_number, text = draw(st.sampled_from(lines))
    offsets = st.integers(0, len(text))
    start, end = sorted(draw(st.tuples(offsets, offsets) | st.just((0, len(text)))))
    context = range(draw(st.integers(1, 3)), draw(st.integers(0, len(lines) + 2)))
    span = SourceSpan(SpanEdge(line_number, start), SpanEdge(line_number, end), lines, context)
    return ResolvedLocation(message=draw(st.sampled_from(["", " ", "a\n<b>"])), span=span)


@given(generate_locations())
def test_fast_path_matches_the_general_layout(location):
    with mock.patch.object(excerpts, "find_verbatim_lines", return_value=None):
        expected = excerpts.render_span(location)
    assert excerpts.render_span(location) == expected
