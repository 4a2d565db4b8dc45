"""The page renders every part of a result, from any tool."""

from pathlib import Path

import pytest

from tests.support import needs
from tests.support.views import create_location, create_log, create_result, create_run, run_show

expect = needs.require_module("playwright.sync_api").expect


def open_result(page, row=0):
    page.locator("#results .item").nth(row).click()
    return page.locator("#selection")


def build_labelled_location(text, line, line_number, start, end):
    result_location = create_location(
        "<input>", context=line, startLine=line_number, startColumn=start, endColumn=end
    )
    return result_location | {"message": {"text": text}}


def build_mismatch_result(line='let total = count + "one";'):
    """Build an error with two labelled spans and a fix, whose source is only in the log."""
    count_column, literal_column = line.index("count") + 1, line.index('"one"') + 1
    edit = {
        "deletedRegion": {
            "startLine": 2,
            "startColumn": literal_column,
            "endColumn": literal_column + 5,
        },
        "insertedContent": {"text": "1"},
    }
    change = {"artifactLocation": {"uri": "<input>"}, "replacements": [edit]}
    return create_result(
        "Cannot add text to a number.",
        at=build_labelled_location("this is text", line, 2, literal_column, literal_column + 5),
        relatedLocations=[
            build_labelled_location("this is a number", line, 2, count_column, count_column + 5)
        ],
        fixes=[{"description": {"text": "Use a number."}, "artifactChanges": [change]}],
    )


def test_labelled_spans_and_fixes_match_the_terminal_view(open_page, capsys):
    sarif_log = create_log(create_run([build_mismatch_result()]))
    terminal_output = run_show(capsys, sarif_log)
    page = open_page(sarif_log)
    for container in (page.locator("#verdict"), open_result(page)):
        rows = container.locator(".line").all_text_contents()
        assert rows == [
            'let total = count + "one";',
            "            -----   ^^^^^ this is text",
            "            |",
            "            this is a number",
            'let total = count + "one";',
            "let total = count + 1;",
        ]
        assert all(row in terminal_output for row in rows)
        expect(container.locator(".line.added")).to_have_text("let total = count + 1;")
        expect(container.locator(".line.added b")).to_have_text("1")
        expect(container).to_contain_text("Use a number.")


@pytest.mark.parametrize("width", [390, 1280])
def test_carets_align_with_their_span_after_tabs_and_wide_characters(open_page, width):
    line = '\tlet 合計の値 = "' + "x" * 40 + '" + count + "one";'
    pane = open_result(
        open_page(create_log(create_run([build_mismatch_result(line)])), width=width)
    )
    carets = pane.locator(".line .primary", has_text="^^^^^")
    assert pane.locator("mark").bounding_box()["x"] == pytest.approx(
        carets.bounding_box()["x"], abs=1
    )
    expect(pane.locator("mark")).to_be_in_viewport(ratio=1)


def test_suppression_kind_and_baseline_state_show_beside_the_level(open_page):
    accepted = {"kind": "inSource", "justification": "The input is an enum."}
    rejected = {"kind": "external", "status": "rejected", "justification": "Not so."}
    page = open_page(
        create_log(
            create_run(
                [
                    create_result("Suppressed.", suppressions=[accepted]),
                    create_result("Gone.", "note", baselineState="absent"),
                    create_result(
                        "Disputed.", "warning", baselineState="new", suppressions=[rejected]
                    ),
                    create_result("Look.", "none", kind="review"),
                ]
            )
        )
    )
    expect(page.locator("#results .item")).to_have_count(2)
    page.get_by_role("button", name="Suppressed or absent 2").click()
    for message, badges, expected_texts in (
        ("Suppressed.", ["error", "suppressed"], ["The input is an enum."]),
        ("Gone.", ["note", "absent"], []),
        ("Disputed.", ["warning", "new"], ["rejected", "Not so."]),
        ("Look.", ["review"], []),
    ):
        row = page.locator("#results .item", has_text=message)
        expect(row.locator(".badge").last).to_have_text(badges[-1])
        row.click()
        expect(page.locator(".pane-header .badge")).to_have_text(badges)
        for expected_text in expected_texts:
            expect(page.locator("#selection")).to_contain_text(expected_text)


def test_tags_and_taxa_are_shown_and_searched(open_page):
    taxon = {"id": "89", "toolComponent": {"name": "CWE"}}
    tagged = create_result("Injected.", taxa=[taxon], properties={"tags": ["security"]})
    page = open_page(create_log(create_run([create_result("Plain."), tagged])))
    for query in ("cwe-89", "security"):
        page.locator("#search").fill(query)
        expect(page.locator("#results .item")).to_have_text(["Injected."])
    expect(open_result(page).locator("dt:text-is('Tags') + dd")).to_have_text("security, CWE-89")


def test_bandit_result_shows_its_cwe_tag_and_context_lines(open_page):
    page = open_page(needs.require_corpus() / "tools/bandit.sarif")
    page.locator("#search").fill("CWE-78 B404")
    pane = open_result(page)
    expect(pane).to_contain_text("external/cwe/cwe-78")
    expect(pane.locator(".line")).to_have_text(["import os", "import subprocess", "import hashlib"])


def test_markdown_in_the_help_text_of_ruff_is_rendered(open_page):
    page = open_page(needs.require_corpus() / "tools/ruff.sarif")
    page.locator("#search").fill("B006")
    pane = open_result(page)
    expect(pane.get_by_role("heading", name="Why is this bad?")).to_be_visible()
    expect(pane).not_to_contain_text("```")


def test_indexed_flow_steps_are_numbered_with_their_state_and_elision_is_marked(open_page):
    snippet = {"text": "\n".join(f"line{index}" for index in range(1, 13))}
    flow = {"threadFlows": [{"locations": [{"index": 1}, {"index": 0}]}]}
    result_location = create_location(startLine=1, endLine=12, snippet=snippet)
    sarif_run = create_run([create_result("Tainted.", at=result_location, codeFlows=[flow])])
    sarif_run["threadFlowLocations"] = [
        {"location": create_location(startLine=9) | {"message": {"text": "sink"}}},
        {"location": {"message": {"text": "source"}}, "state": {"x": {"text": "tainted"}}},
    ]
    pane = open_result(open_page(create_log(sarif_run)))
    expect(pane.locator(".line.elided")).to_have_count(1)
    expect(pane).to_contain_text("line12")
    steps = pane.get_by_role("listitem")
    expect(steps).to_contain_text(["(1) source", "(2) sink"], use_inner_text=False)
    expect(steps.first.get_by_text("x = tainted")).to_be_visible()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("max=10", ["x = 1"]),
        ("loop (x=12)", ["x = 1"]),
        ("if x=1 held, y would be 2", ["x = 1"]),
        ("x=1", []),
        ("loop (y=2, x=1)", []),
        ("loop (x=1, y=2)", []),
    ],
)
def test_state_is_omitted_only_if_the_message_lists_it(open_page, message, expected):
    flow_step = {"location": {"message": {"text": message}}, "state": {"x": {"text": "1"}}}
    flow = {"threadFlows": [{"locations": [flow_step]}]}
    pane = open_result(
        open_page(create_log(create_run([create_result("Tainted.", codeFlows=[flow])])))
    )
    expect(pane.get_by_role("listitem")).to_contain_text(message)
    expect(pane.locator("li p.mono")).to_have_text(expected)


def test_location_link_shows_its_label_and_a_call_is_not_a_link(open_page):
    details = "From [the source](1), [again](sarif:/runs/0/results/0), to handlers[4](0)."
    related = [create_location(startLine=3) | {"id": 1}]
    pane = open_result(
        open_page(
            create_log(
                create_run([create_result("Tainted.", details=details, relatedLocations=related)])
            )
        )
    )
    expect(pane.locator(".prose").first).to_have_text("From the source, again, to handlers[4](0).")


def test_nested_notes_are_indented(open_page):
    notes = [
        {"message": {"text": f"depth {depth}"}, "properties": {"nestingLevel": depth}}
        for depth in (0, 1, 2)
    ]
    pane = open_result(
        open_page(create_log(create_run([create_result("No match.", relatedLocations=notes)])))
    )
    left_edges = [pane.get_by_text(f"depth {index}").bounding_box()["x"] for index in range(3)]
    assert left_edges[0] < left_edges[1] < left_edges[2]


def test_rules_of_two_tools_with_the_same_id_are_separate(open_page):
    runs = [
        create_run([create_result(f"Long, says {name}.", rule="E501")])
        for name in ("ruff", "flake8")
    ]
    for sarif_run, name in zip(runs, ("ruff", "flake8"), strict=True):
        sarif_run["tool"] = {"driver": {"name": name}}
    page = open_page(create_log(*runs))
    expect(page.locator(".group summary")).to_have_text(["E501ruff1", "E501flake81"])
    page.get_by_label("Rule", exact=True).select_option(label="E501 (flake8)")
    expect(page.locator("#results .item")).to_contain_text(["Long, says flake8."])
    expect(page.locator("#results .item")).to_have_count(1)


def test_search_matches_a_location_as_it_is_displayed(open_page):
    result_location = create_location(
        Path("my models/é.py").absolute().as_uri(), inside="export/lower", startLine=3
    )
    page = open_page(
        create_log(
            create_run([create_result("Other."), create_result("Here.", at=result_location)])
        )
    )
    location_text = page.locator("#results .item .mono").last.inner_text()
    assert location_text == "export › lower · my models/é.py:3"
    page.locator("#search").fill(location_text)
    expect(page.locator("#results .item")).to_contain_text(["Here."])
    expect(page.locator("#results .item")).to_have_count(1)
