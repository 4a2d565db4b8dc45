from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, Level, Location, Rule
from diagnostics.expectations import Expectations

RULE = Rule("E1", "message", "{text}", level=Level.ERROR)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify_source(source, *reports, uri="a.src", options=None):
    """Verify the comments in `source` against `reports`, each `(line, message[, level])`."""
    Path("a.src").write_bytes(source if isinstance(source, bytes) else source.encode())
    with DiagnosticContext("cc", "1", options) as context:
        for line, text, *level in reports:
            diagnostic = context.report(RULE, text=text, location=Location(uri, line))
            diagnostic.level = level[0] if level else Level.ERROR
    Expectations("a.src").verify_diagnostics(context.diagnostics)


def get_sections(error):
    """Return the indented entries under each heading of the failure message."""
    sections = []
    for line in str(error).splitlines()[1:]:
        if line.startswith("  "):
            sections[-1].append(line.strip())
        else:
            sections.append([])
    return sections


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("x // expected-error {{is odd}}", 1),
        ("/*expected-error{{is odd}}*/ x", 1),
        ("\n\n-- expected-error@-2 {{ is odd }}", 1),
        ("; expected-error @+1 {{{a} is odd}}\nx", 2),
        ("<!-- expected-error@2 {{odd {b}}} -->\n", 2),
        ("# expected-error @below {{}}\nx # unexpected-error", 2),
        ("\f\u2028x # expected-error {{odd}}", 1),
    ],
)
def test_directive_in_any_comment_syntax_matches_its_diagnostic(source, line):
    verify_source(source, (line, "{a} is odd {b}"))
    for mismatches in [], [(line + 1, "{a} is odd {b}")], [(line, "{a} is odd {b}", Level.WARNING)]:
        with pytest.raises(AssertionError) as caught:
            verify_source(source, *mismatches)
        missing, *unexpected = get_sections(caught.value)
        assert missing[0].startswith(f"a.src:{line}: error")
        assert len(unexpected) == len(mismatches)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_source_is_read_in_any_common_encoding_and_newline_style(encoding, newline):
    source = f"a{newline}b # expected-error {{{{Größe}}}}{newline}"
    verify_source(source.encode(encoding), (2, "Die Größe fehlt"))


def test_failure_lists_missing_and_unexpected_diagnostics():
    with pytest.raises(AssertionError) as caught:
        verify_source(
            "a\nb # expected-warning {{unused}}", (1, "Bad a."), (None, "Bad file.", Level.NOTE)
        )
    assert get_sections(caught.value) == [
        ["a.src:2: warning: 'unused'"],
        ["a.src: note: 'Bad file.'", "a.src:1: error: 'Bad a.'"],
    ]


def test_each_directive_matches_one_diagnostic_in_any_order():
    verify_source("expected-error {{x}} expected-error {{x and y}}", (1, "x and y"), (1, "x"))
    verify_source("expected-error 2 {{x}}", (1, "x"), (1, "x"))
    with pytest.raises(AssertionError) as caught:
        verify_source("expected-error {{x}}", (1, "x"), (1, "x y"))
    assert get_sections(caught.value) == [["a.src:1: error: 'x y'"]]


def test_file_matches_any_path_form_and_other_files_are_ignored(tmp_path):
    source = "expected-error {{x}}"
    for uri in tmp_path / "a.src", (tmp_path / "a.src").as_uri(), "./a.src":
        verify_source(source, (1, "x"), uri=uri)
    options = DiagnosticOptions(source_root=tmp_path.parent)
    verify_source(source, (1, "x"), uri=f"{tmp_path.name}/a.src", options=options)
    verify_source("clean", (1, "x"), uri="other/a.src")
    with pytest.raises(AssertionError) as caught:
        verify_source(source, (1, "x"), uri="other/a.src")
    assert get_sections(caught.value) == [["a.src:1: error: 'x'"], ["other/a.src:1: error: 'x'"]]


@pytest.mark.parametrize(
    "directive",
    [
        "expected-error {x}",
        "expected-error {{x}",
        "expected-eror {{x}}",
        "expected-error-re {{x.*}}",
        "expected-error@+x {{x}}",
        "expected-error@-2 {{x}}",
        "expected-note",
    ],
)
def test_malformed_directive_is_rejected_with_its_line_number(directive):
    with pytest.raises(ValueError, match=r"^a\.src:2: "):
        verify_source(f"a\n# {directive}")
