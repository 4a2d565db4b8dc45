from hypothesis import given, settings
from hypothesis import strategies as st

from diagnostics.sarif import markdown, messages
from tests.support.recorded import parse_blocks

SYNTAX_TEXT = st.text("ab1é _*`[]()<>&#;!|~\\-+=.:$\n\t", min_size=1).filter(str.strip)


@settings(max_examples=1500)
@given(SYNTAX_TEXT | SYNTAX_TEXT.map("a{}".format))
def test_block_renders_any_text_literally(text):
    [(tag, rendered)] = parse_blocks(markdown.format_block(text))
    assert rendered == (text.removesuffix("\n") if tag == "code" else text.rstrip())


@settings(max_examples=500)
@given(SYNTAX_TEXT)
def test_heading_renders_any_title_on_one_line(title):
    assert parse_blocks(markdown.format_heading(2, title)) == [("h2", " ".join(title.split()))]


def test_ordinary_names_are_not_escaped():
    assert markdown.escape("conv_1 (3x3), 50% a-b") == "conv_1 (3x3), 50% a-b"
    assert markdown.format_block("x_1: f32[1, 3] | a * b < 2") == "x_1: f32[1, 3] | a * b < 2"


def test_template_fields_are_numbered():
    assert messages.convert_template("{op!r} {{x}} {n:d} {op}.") == {"text": "{0} {{x}} {1} {0}."}
    assert messages.convert_template("{1} {0} {}") == {"text": "{1} {0} {2}"}
