"""Markdown that skips the parser is rendered exactly as the parser would render it."""

import string

from hypothesis import assume, given
from hypothesis import strategies as st

from diagnostics.render.html.markdown import convert_to_html
from diagnostics.render.model.messages import read_blocks, split_simple_blocks

FRAGMENTS = [*string.punctuation, *"a1 ", "a_b", "https://example.com/a", "\n\n## a", "\n\nb"]
# A link reference definition renders as nothing, but needs the parser.
DEFINITION = "\n\n[unused]: https://example.com"


@given(st.sampled_from(["a", "# a", "###### a"]), st.lists(st.sampled_from(FRAGMENTS), max_size=5))
def test_simple_blocks_are_rendered_as_by_the_parser(start, fragments):
    markdown = start + "".join(fragments)
    assume(split_simple_blocks(markdown) is not None)
    assert split_simple_blocks(markdown + DEFINITION) is None
    assert convert_to_html(markdown) == convert_to_html(markdown + DEFINITION)
    assert read_blocks(markdown) == read_blocks(markdown + DEFINITION)
