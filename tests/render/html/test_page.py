"""Diagnostic one's way around the page, at any width, and what a log cannot make it do."""

from pathlib import Path

import pytest

from tests.support import needs
from tests.support.views import (
    AFTER,
    create_failed_export_log,
    create_location,
    create_log,
    create_log_filled_with,
    create_pass,
    create_result,
    create_run,
    save_snapshots,
)

expect = needs.require_module("playwright.sync_api").expect


def find_bar(page, name):
    return page.locator(f'.bar[title^="{name},"]')


def test_verdict_shows_the_root_cause_at_its_source_line(open_page):
    verdict = open_page(create_failed_export_log()).locator("#verdict")
    expect(verdict.locator("h1")).to_have_text("The run failed")
    expect(verdict).to_contain_text("No lowering for mylib.fancy.")
    expect(verdict).to_contain_text("export › lower")
    expect(verdict.locator("mark")).to_have_text("mylib.fancy(x)")
    expect(verdict.locator("mark")).to_be_in_viewport()


def test_click_on_a_pass_opens_its_diff_counters_and_ir(open_page):
    save_snapshots("logs")
    page = open_page(create_failed_export_log(), "logs/a.sarif")
    expect(find_bar(page, "lower")).to_have_text("✕ lower")
    expect(find_bar(page, "fold")).to_have_text("Δ fold")
    find_bar(page, "fold").click()
    pane = page.locator("#selection")
    expect(pane.locator(".added")).to_have_text("+y = Const(3)")
    expect(pane.locator("dt:text('folded') + dd")).to_have_text("7")
    page.get_by_role("tab", name="IR before").click()
    expect(pane.locator(".ir .removed")).to_have_text("y = Add(1, 2)")
    page.get_by_role("tab", name="IR after").click()
    expect(pane.locator(".ir .added")).to_have_text("y = Const(3)")


def test_result_shows_its_sections_stack_and_help(open_page):
    page = open_page(create_failed_export_log())
    page.locator("#results .item").first.click()
    pane = page.locator("#selection")
    expect(pane.get_by_role("heading", name="Closest matches")).to_be_visible()
    pane.get_by_text("Python call stack").click()
    expect(pane.get_by_text("lower(node)")).to_be_visible()
    expect(pane.locator("strong")).to_have_text("lowering")
    expect(pane.locator("a[target]")).to_have_attribute("href", "https://example.com/EX001")


def test_search_and_filters_restrict_the_results(open_page):
    page = open_page(create_failed_export_log())
    rows = page.locator("#results .item .truncated:first-child")
    expect(rows).to_have_count(3)
    page.keyboard.press("/")
    page.keyboard.type("MYLIB.plain")  # Only in the details.
    expect(rows).to_have_text(["No lowering for mylib.fancy."])
    page.locator("#search").fill("")
    page.get_by_label("Rule", exact=True).select_option(label="EX002 slow-op")
    expect(rows).to_have_text(["Gather is slow."])
    page.get_by_label("Pass", exact=True).select_option(label="export › fold")
    expect(page.get_by_text("No diagnostic matches.")).to_be_visible()
    page.get_by_label("Rule", exact=True).select_option("")
    expect(rows).to_have_text(["Pass 'fold' ran."])
    page.get_by_label("Pass", exact=True).select_option(label="export")
    page.get_by_role("button", name="Errors 1").click()
    expect(rows).to_have_text(["Gather is slow.", "Pass 'fold' ran."])


@pytest.mark.parametrize(
    ("target", "title"), [(".bar >> nth=2", "tune"), ("#results .item >> nth=1", "Gather is slow.")]
)
def test_selection_persists_after_a_reload(open_page, target, title):
    page = open_page(create_failed_export_log())
    page.locator(target).click()
    page.reload()
    expect(page.locator("#selection h2").first).to_have_text(title)


@pytest.mark.parametrize(("kind", "width"), [("result", 390), ("pass", 1280)])
def test_stale_link_reports_its_missing_target_and_shows_the_overview(open_page, kind, width):
    page = open_page(create_failed_export_log(), width=width)
    notice = page.locator("#missing-target")
    expect(notice).to_be_hidden()
    page.evaluate("hash => location.hash = hash", f"#{kind}-99")
    expect(notice).to_contain_text(f"{kind} 99, is missing")
    expect(notice).to_be_in_viewport(ratio=1)
    expect(page.locator("#overview")).to_contain_text("1,207")
    expect(page.locator("#overview")).to_be_visible()
    page.locator("#results .item").first.click()
    expect(notice).to_be_hidden()


def test_keyboard_navigates_the_chart_and_opens_a_pass(open_page):
    page = open_page(create_failed_export_log())
    page.locator("#zoom-reset").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#selection h2")).to_have_text("tune")
    page.keyboard.press("Escape")
    expect(page.locator("#selection")).to_be_hidden()
    expect(find_bar(page, "tune")).to_be_focused()


def test_zoom_shows_a_pass_narrower_than_a_pixel(open_page):
    page = open_page(
        create_log(
            create_run(
                [], [create_pass("all", 0, 1000), create_pass("blink", 500, 0.001, parent=0)]
            )
        )
    )
    page.get_by_role("tab", name="Passes").click()
    page.locator(".tree").get_by_text("blink").click()
    page.get_by_role("button", name="Zoom to pass").click()
    assert find_bar(page, "blink").bounding_box()["width"] > 400
    page.get_by_role("button", name="Fit").click()
    assert find_bar(page, "blink").bounding_box()["width"] < 5


def test_each_thread_has_a_lane_and_concurrent_passes_do_not_overlap(open_page):
    lanes = [{"processId": 1, "thread": "main"}, {"processId": 2, "thread": "worker"}]
    passes = [create_pass("a", 0, 10), create_pass("b", 5, 10), create_pass("c", 0, 10, lane=1)]
    page = open_page(create_log(create_run([], passes, lanes=lanes)))
    expect(page.locator(".lane-name")).to_contain_text(["pid 1 · main", "pid 2 · worker"])
    assert len({find_bar(page, name).bounding_box()["y"] for name in "abc"}) == 3


@pytest.mark.usefixtures("requires_chromium")
def test_theme_follows_the_system_until_toggled_and_then_persists(open_page, request):
    page = open_page(create_failed_export_log())
    request.addfinalizer(lambda: page.emulate_media(color_scheme="light"))
    request.addfinalizer(lambda: page.evaluate("localStorage.clear()"))

    def get_brightness():
        return int(
            page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
        )

    assert get_brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert get_brightness() < 50
    page.locator("#theme").click()
    assert get_brightness() > 200
    page.reload()
    assert get_brightness() > 200


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("tab", ["Diagnostics", "Passes"])
def test_closing_the_inspector_restores_the_focus_and_the_scroll_position(open_page, width, tab):
    results = [
        create_result(f"Diagnostic {index}.", "warning", f"R{index // 4}") for index in range(40)
    ]
    page = open_page(
        create_log(
            create_run(results, [create_pass(f"pass {index}", index) for index in range(40)])
        ),
        width=width,
    )
    page.get_by_role("tab", name=tab).click()
    row = page.locator("#lists .item:visible").nth(35)
    row.scroll_into_view_if_needed()
    scroll_top = page.evaluate("scrollY")
    row.click()
    # In Firefox, `click()` would first scroll the button to the middle of the window.
    page.get_by_role("button", name="Close").press("Enter")
    expect(row).to_be_focused()
    assert page.evaluate("scrollY") == scroll_top > 300


def test_inspector_is_resized_by_its_button_the_divider_or_the_keyboard(open_page):
    page = open_page(create_failed_export_log())
    find_bar(page, "fold").click()

    def get_width():
        """Return the inspector's width as a percentage of the page's."""
        width = page.locator("#inspector").bounding_box()["width"]
        return round(100 * width / page.evaluate("document.body.clientWidth"))

    assert get_width() == 40
    page.get_by_role("button", name="Widen").click()
    assert get_width() == 70
    page.get_by_role("separator").hover()
    page.mouse.down()
    page.mouse.move(page.evaluate("document.body.clientWidth") / 2, 400)
    page.mouse.up()
    assert get_width() == 50
    page.get_by_role("separator").press("ArrowLeft")
    assert get_width() == 55


def test_narrow_screen_has_no_horizontal_overflow(open_page):
    page = open_page(create_log_filled_with("wide" * 100))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("#results .item").click()
    expect(page.get_by_role("button", name="Close")).to_be_in_viewport()
    assert page.evaluate("document.getElementById('inspector').scrollWidth") <= 360
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#results .item")).to_be_focused()


def test_long_rule_ids_are_fully_visible_on_a_narrow_screen(open_page):
    prefix = "python.lang.security.audit.dangerous-subprocess-use.dangerous-subprocess-use-"
    results = [create_result("Unsafe.", rule=prefix + suffix) for suffix in ("audit", "tainted")]
    page = open_page(create_log(create_run(results)), width=390)
    labels = page.get_by_text(prefix).filter(visible=True).all()
    assert len(labels) == 4  # Each rule is in the verdict and in the list.
    for label in labels:
        label.scroll_into_view_if_needed()
        expect(label).to_be_in_viewport(ratio=0.99)
        assert label.evaluate("label => label.scrollWidth <= label.clientWidth")


def test_log_content_runs_no_script_and_fetches_no_resource(open_page):
    text = (
        "javascript:alert(1)//</script><!--<script>alert(2)</script><img src=x onerror=alert(3)>"
        "\"'><style>*{display:none}</style> ![i](https://example.com/i.png)"
        " [j](javascript:alert(4)) [d](data:text/html,x) [r](page.html) <file:///x> {{{{7*7}}}}"
    )
    save_snapshots(after=text)
    sarif_log = create_log_filled_with(text)
    sarif_log["runs"][0]["results"][0]["message"]["markdown"] += "\n\n| a |\n|:-:|\n| b |"
    page = open_page(sarif_log)
    for link in ("#result-0", "#pass-0", "#pass-1"):
        page.evaluate("hash => location.hash = hash", link)
        expect(page.locator(f'[aria-current][href="{link}"]').first).to_be_attached()
        page.get_by_role("tab").last.click()
        expect(page.locator("#selection h2").first).to_contain_text("<script>alert(2)</script>")
        expect(page.locator("img, body style, iframe")).to_have_count(0)
        expect(page.locator("script")).to_have_count(2)
        targets = page.eval_on_selector_all(
            "a[href]", "links => links.map(link => link.getAttribute('href'))"
        )
        assert {target for target in targets if not target.startswith("#")} <= {
            "https://example.com/i.png"
        }


@pytest.mark.usefixtures("requires_chromium")
def test_content_security_policy_blocks_an_inline_handler(open_page, browser_errors):
    page = open_page(create_failed_export_log())
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate("document.body.innerHTML = '<b onclick=\"window.ran = true\">x</b>'")
        page.locator("b").click()
    assert page.evaluate("window.ran") is None
    browser_errors.clear()


def test_snapshot_outside_the_log_directory_is_not_read(open_page):
    save_snapshots("logs")
    Path("secret").write_text("hunter2")
    Path("logs", AFTER).unlink()
    Path("logs", AFTER).symlink_to(Path("secret").absolute())
    page = open_page(create_failed_export_log(), "logs/a.sarif")
    assert "hunter2" not in Path("page.html").read_text(encoding="utf-8")
    find_bar(page, "fold").click()
    page.get_by_role("tab", name="IR after").click()
    expect(page.locator("#selection")).to_contain_text("missing from the log's directory")


@pytest.mark.parametrize(
    ("sarif_log", "verdict"),
    [
        (create_log(), "The log has no runs"),
        (create_log(create_run()), "The run succeeded"),
        (create_log({}), "The run failed"),
    ],
)
def test_empty_log_has_a_verdict_and_no_chart(open_page, sarif_log, verdict):
    page = open_page(sarif_log)
    expect(page.locator("h1")).to_have_text(verdict)
    expect(page.get_by_text("This log has no diagnostics.")).to_be_visible()
    expect(page.locator("#flame")).to_have_count(0)


def test_every_result_of_other_tools_opens(open_page):
    page = open_page(needs.require_corpus())
    total = int(page.get_by_role("status").inner_text().split()[-1])
    opened_count = page.evaluate(
        """async (total) => {
          let openedCount = 0;
          for (let index = 0; index < total; index++) {
            location.hash = `result-${index}`;
            await new Promise((resolve) => addEventListener("hashchange", resolve, { once: true }));
            openedCount += Boolean(document.querySelector("#selection h2"));
          }
          return openedCount;
        }""",
        total,
    )
    assert opened_count == total > 100


def test_large_log_renders_few_elements_and_is_fully_searchable(open_page):
    results = [
        create_result(f"Node n{index}.", at=create_location(startLine=index + 1))
        for index in range(20_000)
    ]
    page = open_page(
        create_log(create_run(results, [create_pass("p", index) for index in range(20_000)]))
    )
    assert page.locator("*").count() < 1000
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#results .item")).to_have_count(208)
    page.locator("#search").fill("n19999")
    expect(page.locator("#results .item")).to_have_count(1)
