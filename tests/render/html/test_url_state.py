"""The URL stores the filters, and a link expands the list or the tree to its target."""

import html
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.views import (
    create_failed_export_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
)

expect = needs.require_module("playwright.sync_api").expect

SUPPRESSED = [{"kind": "inSource"}]


def load_fragment(page, fragment):
    """Load the page from scratch at `fragment`, as when following an external link."""
    url = page.url.partition("#")[0]
    page.goto("about:blank")
    page.goto(url + fragment)


def navigate_away_and_back(page):
    page.goto("about:blank")
    page.go_back()


def reload_from_link(page):
    load_fragment(page, "#" + page.url.partition("#")[2])


@pytest.mark.parametrize(
    "navigate", [navigate_away_and_back, reload_from_link, lambda page: page.reload()]
)
@pytest.mark.usefixtures("requires_chromium")
def test_filters_are_restored_from_the_url(open_page, navigate):
    page = open_page(create_failed_export_log())
    page.locator("#search").fill("slow export")
    page.get_by_label("Rule", exact=True).select_option(label="EX002 slow-op")
    page.get_by_label("Pass", exact=True).select_option(label="export › tune")
    page.get_by_role("button", name="Errors").click()
    page.locator("#results .item").click()
    navigate(page)
    expect(page.locator("#search")).to_have_value("slow export")
    expect(page.get_by_label("Rule", exact=True)).to_have_value("EX002")
    expect(page.get_by_label("Pass", exact=True)).to_have_value("export › tune")
    expect(page.get_by_role("button", name="Errors")).to_have_attribute("aria-pressed", "false")
    expect(page.get_by_role("status")).to_have_text("1 of 3")
    expect(page.locator("#selection h2")).to_have_text("Gather is slow.")


def test_closing_keeps_the_filter_and_back_restores_the_previous_one(open_page):
    page = open_page(create_failed_export_log())
    page.locator("#search").fill("gather")
    page.locator("#results .item").click()
    page.locator("#search").fill("fancy")
    page.get_by_role("button", name="Close").click()
    assert page.url.endswith("#?search=fancy")
    page.go_back()
    page.go_back()
    expect(page.locator("#search")).to_have_value("gather")
    expect(page.locator("#results .item")).to_contain_text(["Gather is slow."])


def test_link_of_a_row_has_the_current_filters(open_page):
    page = open_page(create_failed_export_log())
    page.locator("#search").fill('"is slow"')
    expect(page.locator(".bar").first).to_have_attribute("href", "#pass-0?search=%22is+slow%22")
    load_fragment(page, page.locator("#results .item").get_attribute("href"))
    expect(page.locator("#search")).to_have_value('"is slow"')
    expect(page.locator("#results [aria-current]")).to_contain_text("Gather is slow.")
    page.locator("#search").fill("")
    expect(page.locator("#results [aria-current]")).to_have_attribute("href", "#result-1")


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize(
    ("fragment", "text"), [("#result-35", "Diagnostic 35."), ("#pass-35", "pass 35")]
)
def test_closing_a_linked_target_focuses_its_row(open_page, width, fragment, text):
    results = [create_result(f"Diagnostic {index}.", rule=f"R{index // 4}") for index in range(40)]
    passes = [create_pass(f"pass {index}", index) for index in range(40)]
    page = open_page(create_log(create_run(results, passes)), width=width)
    load_fragment(page, fragment)
    page.keyboard.press("Escape")
    row = page.locator("#lists .item", has_text=text)
    expect(row).to_be_focused()
    expect(row).to_be_in_viewport()


def test_focus_returns_to_a_row_that_a_filter_has_rendered_again(open_page):
    page = open_page(create_failed_export_log())
    page.locator("#results .item", has_text="Gather").click()
    page.locator("#search").fill("gather")
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#results .item")).to_be_focused()


def test_rule_menu_is_sorted_and_shows_names(open_page):
    rule_ids = ["EX10", "EX002", "EX9", "EX001"]
    page = open_page(
        create_log(create_run([create_result("Wrong.", rule=rule_id) for rule_id in rule_ids]))
    )
    expect(page.get_by_label("Rule", exact=True).locator("option")).to_have_text(
        ["All rules", "EX001 unsupported-op", "EX002 slow-op", "EX9", "EX10"]
    )


def test_unknown_filter_value_is_ignored(open_page):
    page = open_page(create_failed_export_log())
    load_fragment(page, "#?rule=GONE&pass=%E0%A4&hide=constructor")
    expect(page.get_by_label("Rule", exact=True)).to_have_value("")
    expect(page.get_by_role("status")).to_have_text("3 of 3")


def test_level_buttons_count_matches_and_a_button_shows_hidden_matches(open_page):
    results = [
        create_result("Leak."),
        create_result("Leak again."),
        create_result("Password.", suppressions=SUPPRESSED),
    ]
    page = open_page(create_log(create_run(results)))
    page.locator("#search").fill("password")
    expect(page.locator(".levels button")).to_have_text(["Errors 0", "Suppressed 1"])
    expect(page.locator("#results")).to_contain_text("1 suppressed diagnostic matches.")
    page.get_by_role("button", name="Show it").click()
    expect(page.locator("#results .item")).to_contain_text(["Password."])
    page.locator("#search").fill("nowhere")
    expect(page.locator("#results")).to_have_text("No diagnostic matches.")


@pytest.mark.parametrize("query", ["unsupported-op", '"operator has no"'])
def test_search_covers_a_rules_name_and_summary(open_page, query):
    page = open_page(create_failed_export_log())
    page.locator("#search").fill(query)
    expect(page.locator("#results .item")).to_contain_text(["mylib.fancy"])
    expect(page.get_by_role("status")).to_have_text("1 of 3")


def test_link_expands_the_list_to_an_unrendered_or_suppressed_result(open_page):
    results = [create_result(f"Early {index}.", rule=f"R{index}") for index in range(250)]
    results += [create_result(f"Late {index}.", rule="LAST") for index in range(300)]
    page = open_page(
        create_log(create_run([*results, create_result("Accepted.", suppressions=SUPPRESSED)]))
    )
    for fragment, text in (("#result-540", "Late 290."), ("#result-550", "Accepted.")):
        load_fragment(page, fragment)
        row = page.locator("#results [aria-current]")
        expect(row).to_contain_text(text)
        expect(row).to_be_in_viewport()


def test_link_expands_the_tree_to_its_pass(open_page):
    passes = [create_pass(f"outer {index}", index) for index in range(300)]
    passes += [create_pass(f"inner {index}", 250, parent=250) for index in range(300)]
    page = open_page(create_log(create_run([], [*passes, create_pass("target", 250, parent=590)])))
    load_fragment(page, "#pass-600")
    expect(page.locator(".tree [aria-current]")).to_contain_text("target")
    expect(page.locator(".tree [aria-current]")).to_be_in_viewport()


def test_pass_selected_in_the_chart_is_current_in_the_tree(open_page):
    page = open_page(
        create_log(
            create_run(
                [],
                [create_pass("a", 0, 5), create_pass("b", 5, 5), create_pass("c", 6, 3, parent=1)],
            )
        )
    )
    page.locator('.bar[title^="c,"]').click()
    page.get_by_role("tab", name="Passes").click()
    expect(page.locator(".tree [aria-current] .name")).to_have_text("c")


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("directory_count", [8, 80])
def test_row_never_truncates_its_line_number(open_page, width, directory_count):
    result_location = create_location(
        "very_long/" * directory_count + "a.py", inside="export/lower", startLine=1234
    )
    sarif_result = create_result(
        "Long. " * 40, at=result_location, baselineState="unchanged", occurrenceCount=12
    )
    page = open_page(create_log(create_run([sarif_result])), width=width)
    line_number = page.locator("#results .item").get_by_text(":1234")
    line_number.scroll_into_view_if_needed()
    expect(line_number).to_be_in_viewport(ratio=1)
    assert line_number.bounding_box()["height"] < 20
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_filters_and_links_work_in_a_sandboxed_frame(open_page):
    page = open_page(create_failed_export_log())
    page.goto("about:blank")
    source = html.escape(Path("page.html").read_text(encoding="utf-8"))
    page.set_content(f'<iframe sandbox="allow-scripts" width=1200 height=700 srcdoc="{source}">')
    frame = page.frame_locator("iframe")
    frame.locator("#search").fill("gather")
    frame.locator("#results .item").click()
    expect(frame.locator("#selection h2")).to_have_text("Gather is slow.")
