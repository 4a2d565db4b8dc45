import io
import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from diagnostics import DiagnosticContext, RuleCollection
from diagnostics.cli.main import main
from tests.support import needs
from tests.support.catalogues import TOML, YAML
from tests.support.sample_logs import create_log, create_result, create_run, run_cli, write_json


@pytest.fixture(autouse=True)
def _create_catalogue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ours").mkdir()
    Path("ours/rules.toml").write_text(TOML, encoding="utf-8")


@pytest.fixture
def rules(capsys):
    def run_rules(*arguments, expected_status=0):
        assert main(["rules", *arguments]) == expected_status
        out, err = capsys.readouterr()
        assert not (out and err)
        return out + err

    return run_rules


def render_rule_page(rules, **fields):
    Path("r.json").write_text(json.dumps([{"id": "E1", "message": "Odd."} | fields]))
    return rules("r.json")


def convert_to_html(page):
    return MarkdownIt("commonmark").enable("table").render(page)


def test_builtin_rules_page_is_up_to_date(rules):
    """To regenerate it: diagnostics rules builtin > docs/reference/builtin-rules.md"""
    page = rules("builtin")
    assert page == (needs.ROOT / "docs/reference/builtin-rules.md").read_text(encoding="utf-8")
    assert "## DIAG003 broken-ir" in page
    assert "## DIAG101 log-record" in page


def test_catalogue_table_links_to_a_section_for_each_rule(rules):
    page = rules("ours/rules.toml")
    assert "| [EX001 unsupported-op](#ex001-unsupported-op) | error | An operator has" in page
    assert "\n## EX002 slow-op\n" in page


@pytest.mark.parametrize("key", ["EX001", "unsupported-op", "ex001", "unsupported_op"])
def test_rule_is_selected_by_id_or_name(rules, key):
    assert rules("ours/rules.toml", key).splitlines() == [
        "# EX001 unsupported-op",
        "",
        "An operator has no lowering.",
        "",
        "| Level | error |",
        "|---|---|",
        "| Message | No lowering for {op}. |",
        "| Tags | lowering |",
        "| Help | <https://example.com/EX001> |",
        "",
        "Register **one**.",
    ]


def test_catalogue_is_read_from_every_argument_form(rules, monkeypatch):
    page = rules("ours/rules.toml")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(YAML.encode("utf-16"))))
    uris = [Path(name).absolute().as_uri() for name in ("ours", "ours/rules.toml")]
    for name in "-", "ours", "*/*.toml", "ours\\rules.toml", *uris:
        assert rules(name) == page


def test_each_invalid_rule_prints_one_line_and_exits_with_1(rules):
    Path("r.yaml").write_text("- id: A\n- id: B\n  message: b\n  level: bad\n")
    first_line, second_line = rules("r.yaml", expected_status=1).splitlines()
    assert re.match('r.yaml: .*"A".*message', first_line)
    assert re.match("r.yaml: .*\"B\".*'bad'", second_line)
    Path("r.yaml").write_text("- {id: a-b, message: x}\n- {id: a_b, message: x}")
    assert re.search("'a-b'.*'a_b'", rules("r.yaml", expected_status=1))


def test_command_error_prints_one_line_and_exits_with_2(rules):
    assert re.fullmatch(r"none\.toml: .+\n", rules("none.toml", expected_status=2))
    assert re.fullmatch(r".*\bslow-op\b.*\n", rules("ours", "slow-ops", expected_status=2))
    assert re.fullmatch(
        r".*\b10\b.*--max-size.*\n", rules("ours", "--max-size", "10", expected_status=2)
    )


def test_markup_in_plain_text_is_escaped(rules):
    text = "<b>x</b> | __init__ [a](b) {{op}} ##[group] \x1b[2J"
    page = render_rule_page(
        rules, name="<i>|", message=text, summary=text, description="::error::x", tags=text
    )
    assert not any(sequence in page for sequence in ("\x1b", "##[", "\n::"))
    assert not any(tag in convert_to_html(page) for tag in ("<b>", "<i>", "<strong>", 'href="b"'))
    assert convert_to_html(page).count("&lt;b&gt;x&lt;/b&gt; | __init__ [a](b)") == 4


def test_description_headings_are_nested_under_the_rule_heading(rules):
    page = render_rule_page(rules, full_description_markdown="Why\n===\n## How\n```\n# code\n```")
    assert "\n### Why\n#### How\n```\n# code\n```\n" in page


@pytest.mark.parametrize("markdown", ["```\nopen", "<script>x</script>", "![x](http://e.org/x)"])
def test_description_cannot_inject_html_or_an_unclosed_fence(rules, markdown):
    rendered = convert_to_html(
        render_rule_page(rules, full_description_markdown=markdown) + "\n# Next"
    )
    assert rendered.endswith("</code></pre>\n<h1>Next</h1>\n")


@pytest.mark.parametrize(
    ("name", "anchor"),
    [("opérateur-inconnu", "e1-opérateur-inconnu"), ("py/a.b", "e1-pyab"), ("fix 👩‍🔧", "e1-fix-")],
)
def test_name_with_special_characters_links_to_its_section(rules, name, anchor):
    page = render_rule_page(rules, name=name)
    assert f"| [E1 {name}](#{anchor}) |" in page
    assert f'<a id="{anchor}"></a>\n\n## E1 {name}\n' in page


@pytest.mark.parametrize("code_point", [0x0A, 0xA0, 0x200B, 0x202E])
def test_invisible_character_in_a_name_is_reported_by_code_point(rules, code_point):
    write_json(Path("r.json"), [{"id": "E1", "name": f"a{chr(code_point)}b", "message": "Odd."}])
    assert f"U+{code_point:04X}" in rules("r.json", expected_status=1)


def test_rule_page_is_the_same_from_a_log_and_a_catalogue(rules):
    rule = RuleCollection.load("ours").unsupported_op
    with DiagnosticContext("tool", "1", output="logs/a.sarif") as context:
        context.report(rule, op="Gelu")
    page = rules("ours", "EX001").replace("{op}", "{0}")
    assert rules("logs/a.sarif", "unsupported-op") == rules("logs", "EX001") == page


def test_rules_are_read_from_the_driver_extensions_and_results(rules, monkeypatch):
    descriptor = {"id": "CA1", "help": {"text": "Plain.", "markdown": "Use **this**."}}
    first_run = create_run(create_result(rule="X9", level="error"))
    first_run["tool"]["extensions"] = [{"name": "pack", "rules": [descriptor]}]
    other_run = create_run(
        tool="other", rules=[{"id": "CA1", "fullDescription": {"text": "Another."}}]
    )
    path = write_json(Path("report.json"), create_log(first_run, first_run, other_run))
    page = rules("report.json", "CA1/md5")
    assert (page.count("Use **this**."), page.count("Another."), "Plain." in page) == (1, 1, False)
    assert rules("report.json", "X9").startswith("# X9\n")
    assert "CA1" in rules("report.json", "CA2", expected_status=2)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert rules("-", "CA1") == page


def test_reserved_template_field_prints_a_warning(capsys, tmp_path):
    path = tmp_path / "rules.json"
    path.write_text('{"rules": [{"id": "E1", "name": "deep", "message": "At {level}."}]}')
    status, _, err = run_cli(capsys, "rules", path)
    assert (status, ": warning: " in err, "level" in err) == (0, True, True)


def test_builtin_rules_include_integration_rules(capsys):
    assert run_cli(capsys, "rules", "builtin", "DIAG134")[0] == 0
