import json
import random
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from diagnostics.render.safe_text import sanitize_text
from tests.support.views import (
    FORMATS,
    create_failed_export_log,
    create_location,
    create_log,
    create_log_filled_with,
    create_result,
    create_run,
    run_show,
)

UNSAFE_FRAGMENTS = [
    *(
        "\x1b[2J",
        "\x9b31m",
        "\r",
        "\n",
        "\x07",
        "\x7f",
        "\u202e",
        "\u2028",
        "\x85",
        "\t",
        " ",
        "\xa0",
    ),
    *("::error::x", "##[error]", "##vso[task.x]", "#", "#[", ":", "&#27;", "&#58;&#58;a::"),
    *("[bold red]", "[/]", "```", "<img src=x>", "![a](https://example.com/a)", "word " * 5),
]
unsafe_texts = st.lists(st.sampled_from(UNSAFE_FRAGMENTS), min_size=1, max_size=8).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.sampled_from([1.0, 1e300, 2**63, "", "ok"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


def assert_sanitized(output, format):
    assert {char for char in output if unicodedata.category(char) in ("Cc", "Zl", "Cs")} <= {"\n"}
    assert "\u202e" not in output
    assert not re.search(r"##(vso)?\[", output)
    commands = [line for line in output.split("\n") if line.lstrip().startswith("::")]
    assert len(commands) == (2 if format == "github" else 0)  # The failure and the result.


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=30)
@given(text=unsafe_texts, options=st.sampled_from([(), ("-v",)]))
def test_text_cannot_inject_escape_sequences_or_ci_commands(
    capsys, monkeypatch, format, text, options
):
    monkeypatch.setenv("COLUMNS", "40")
    assert_sanitized(
        run_show(capsys, create_log_filled_with(text + "."), "--format", format, *options), format
    )


def test_wrapping_cannot_move_a_ci_command_to_the_start_of_a_line(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert_sanitized(
        run_show(capsys, create_log(create_run([create_result("x" * 36 + " ::add-mask::y")]))),
        "text",
    )


@given(st.text() | unsafe_texts)
def test_sanitized_text_is_one_line_without_controls(text):
    assert_sanitized(sanitize_text(text), "text")
    assert len(sanitize_text(text).splitlines()) <= 1


def test_rich_markup_and_emoji_codes_are_not_interpreted(capsys):
    text = "[bold red]x[/] [/oops] :smile:"
    assert text in run_show(capsys, create_log(create_run([create_result(text)])))


@settings(max_examples=30)
@given(unsafe_texts)
def test_json_escaping_preserves_the_value(capsys, text):
    output = run_show(capsys, create_log(create_run([create_result(text)])), "--format", "json")
    assert json.loads(output)["results"][0]["message"] == text


@settings(max_examples=60)
@given(unsafe_texts)
def test_markdown_cannot_inject_html_an_image_or_a_link(capsys, text):
    output = run_show(capsys, create_log_filled_with(text), "--format", "markdown", "-v")
    tokens = MarkdownIt().parse(output)
    kinds = {nested.type for token in tokens for nested in [token, *(token.children or ())]}
    assert not kinds & {"html_block", "html_inline", "image", "link_open"}
    assert "Counters" in [token.content for token in tokens]  # No fence was left open.


@settings(max_examples=60)
@given(data=st.data(), value=json_values, format=st.sampled_from(FORMATS))
def test_malformed_timeline_never_hides_the_results(capsys, data, value, format):
    content = create_failed_export_log()
    parent, key = content["runs"][0]["properties"], "diagnostics"
    while isinstance(parent[key], dict | list) and data.draw(st.integers(0, 5)):
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent if isinstance(parent, dict) else range(2))))
    parent[key] = value
    assert "No lowering" in run_show(capsys, content, "--format", format, "-v")


def iter_containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_containers(child)


@pytest.mark.parametrize("format", FORMATS)
def test_log_with_arbitrary_missing_fields_renders(capsys, format):
    rng = random.Random(format)
    for _ in range(40):
        content = create_log_filled_with("text")
        for container in rng.sample(list(iter_containers(content["runs"][0])), 8):
            keys = list(container) if isinstance(container, dict) else range(len(container))
            if keys:
                del container[rng.choice(keys)]
        assert run_show(capsys, content, "--format", format, "-v") or format == "github"


@given(
    region=st.dictionaries(
        st.sampled_from(["startLine", "endLine", "startColumn", "endColumn"]),
        st.integers(-1, 4) | st.just(2**62),
    ),
    snippet=st.sampled_from(["", "a", "😀b\n\tc\n"]),
)
def test_arbitrary_region_renders(capsys, region, snippet):
    result_location = create_location(snippet={"text": snippet}, **region)
    assert "Odd." in run_show(
        capsys, create_log(create_run([create_result("Odd.", at=result_location)]))
    )
