"""Passes on the page: the tree, their times, their diffs and their IR."""

import logging
import re
from pathlib import Path

import pytest

from diagnostics import DiagnosticContext, DiagnosticOptions, Rule
from tests.support import needs
from tests.support.views import (
    AFTER,
    BEFORE,
    MS,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    save_snapshots,
)

expect = needs.require_module("playwright.sync_api").expect


def open_pass_tree(page):
    page.get_by_role("tab", name="Passes").click()
    return page.locator(".tree")


def build_log_with_ir_error(line, text):
    """Build a log with one pass, whose error is at `line` of its output IR."""
    result_location = create_location(AFTER, startLine=line, snippet={"text": text})
    result_location["physicalLocation"]["artifactLocation"]["uriBaseId"] = "LOGDIR"
    failing_pass = create_pass(
        "break", status="failed", changed=True, result=0, irBefore=BEFORE, irAfter=AFTER
    )
    return create_log(
        create_run([create_result("It broke the IR.", at=result_location)], [failing_pass])
    )


@pytest.mark.parametrize("link", ["#verdict h2 a", "#verdict a[href='#pass-0']"])
def test_ir_after_opens_at_the_line_of_the_result_and_not_at_the_first_change(open_page, link):
    ir = [f"v{index} = add" for index in range(5000)]
    save_snapshots(after="\n".join(["v0 = fine", *ir[1:4000], "v4000 = wrong", *ir[4001:]]))
    Path(BEFORE).write_text("\n".join(ir))
    page = open_page(build_log_with_ir_error(4001, "v4000 = wrong"))
    page.locator(link).click()
    page.get_by_role("tab", name="IR after").click()
    highlighted_line = page.locator(".ir .highlighted")
    expect(highlighted_line).to_have_attribute("data-number", "4001")
    expect(highlighted_line).to_contain_text("broke the IR")
    expect(highlighted_line).to_be_in_viewport()
    page.get_by_role("button", name="Next change").click()
    expect(page.locator(".ir .added")).to_have_text("v0 = fine")
    expect(page.locator(".ir .added")).to_be_in_viewport()


def test_snapshot_over_the_size_limit_retains_the_lines_around_its_result(open_page, monkeypatch):
    monkeypatch.setattr("diagnostics.render.html.snapshots._MAX_TOTAL_BYTES", 100_000)
    save_snapshots(after="".join(f"v{index} = add\n" for index in range(1, 50_001)))
    page = open_page(build_log_with_ir_error(40_000, "v40000 = add"))
    assert Path("page.html").stat().st_size < 300_000
    page.locator("#verdict h2 a").click()
    page.get_by_role("tab", name="IR after").click()
    expect(page.locator(".ir .highlighted")).to_contain_text("v40000 = add")
    expect(page.locator(".ir .highlighted")).to_have_attribute("data-number", "40000")
    expect(page.locator(".ir .highlighted")).to_be_in_viewport()
    expect(page.locator("#selection")).to_contain_text("of 50,000. The others were omitted")


def test_line_past_the_end_of_a_snapshot_highlights_no_line(open_page):
    save_snapshots()
    page = open_page(build_log_with_ir_error(900, "z = Lost()"))
    page.locator("#verdict h2 a").click()
    page.get_by_role("tab", name="IR after").click()
    expect(page.locator(".ir .line")).to_have_count(2)
    expect(page.locator(".ir .highlighted")).to_have_count(0)
    expect(page.locator("#selection")).to_contain_text("The snapshot ends before line 900")


@pytest.mark.parametrize("width", [390, 1280])
def test_edit_at_the_end_of_a_long_line_is_visible(open_page, width):
    line = "y = Conv(" + "%input, " * 30
    diff = f"```diff\n@@ -1 +1 @@\n-{line}pad=1)\n+{line}pad=2)\n```"
    changed = create_result("It ran.", "none", details=diff)
    page = open_page(
        create_log(create_run([changed], [create_pass("fold", changed=True, result=0)])),
        width=width,
    )
    page.locator(".bar").click()
    for class_name, edit in (("removed", "1"), ("added", "2")):
        expect(page.locator(f"#selection .{class_name} b")).to_have_text(edit)
        expect(page.locator(f"#selection .{class_name} b")).to_be_in_viewport(ratio=1)


def test_tree_expands_only_the_ancestors_of_the_failing_pass(open_page):
    passes = [
        create_pass("all", 0, 900),
        create_pass("clean", parent=0),
        create_pass("hidden", parent=1),
    ]
    passes += [
        create_pass("outer", 2, 800, parent=0),
        *(create_pass(f"p{index}", 3 + index, parent=3) for index in range(500)),
    ]
    passes += [create_pass("failing", 450, parent=450)]
    instants = [{"result": 0, "parent": len(passes) - 1, "startNs": 450 * MS}]
    tree = open_pass_tree(
        open_page(create_log(create_run([create_result("Wrong.")], passes, instants=instants)))
    )
    expect(tree.get_by_text("failing")).to_be_visible()
    expect(tree.get_by_text("hidden")).to_have_count(0)
    tree.get_by_role("button", name="Show more").click()
    expect(tree.get_by_text("failing")).to_have_count(1)


def test_pass_name_is_not_truncated_on_a_narrow_screen(open_page):
    name = "_ConvertVersionPassRequiresInline"
    passes = [
        create_pass("all", 0, 9),
        *(create_pass("Sequential", 0, 9, parent=index) for index in range(3)),
    ]
    passes += [create_pass(name, 1, 1, "failed", parent=3, changed=True, result=0)]
    page = open_page(create_log(create_run([create_result("Wrong.")], passes)), width=390)
    name_label = open_pass_tree(page).get_by_text(name)
    name_label.scroll_into_view_if_needed()
    expect(name_label).to_be_in_viewport(ratio=1)
    assert name_label.evaluate("name => name.scrollWidth <= name.clientWidth")
    assert name_label.bounding_box()["width"] > 200


def test_slash_in_a_pass_name_is_not_a_path_separator(open_page):
    with (
        DiagnosticContext("tool", "1", output="a.sarif") as context,
        context.record_pass("export"),
        context.record_pass("/encoder/Add"),
    ):
        context.report(Rule("EX002", "slow-op", "It is slow."))
    page = open_page("a.sarif")
    options = page.get_by_label("Pass", exact=True).locator("option")
    expect(options).to_have_text(["All passes", "export", "export › /encoder/Add"])
    page.locator("#search").fill("export › /encoder/Add")
    expect(page.locator("#results .item")).to_contain_text("export › /encoder/Add")


def test_skipped_pass_is_labelled_and_has_no_duration(open_page):
    page = open_page(
        create_log(
            create_run(
                [], [create_pass("all", 0, 9), create_pass("fuse", 1, 0, parent=0, skipped=True)]
            )
        )
    )
    expect(page.locator(".legend")).to_contain_text("skipped")
    expect(page.locator(".bar.skipped")).to_have_attribute("title", "fuse, skipped")
    expect(page.locator("#verdict")).to_contain_text("1 pass was skipped")
    expect(page.locator("#overview .item")).to_have_count(1)
    row = open_pass_tree(page).locator(".item", has_text="fuse")
    expect(row).to_have_text("fuseskipped")
    row.click()
    expect(page.locator("#selection")).to_contain_text("it did not run")


def test_self_time_excludes_instrumentation_overhead(open_page):
    passes = [
        create_pass("Sequential", 0, 100, overheadNs=89 * MS),
        create_pass("fold", 40, 10, parent=0),
    ]
    page = open_page(create_log(create_run([], passes)))
    expect(page.locator("#overview .item .time")).to_have_text(["10.0 ms", "1.00 ms"])
    page.locator("#overview .item").last.click()
    expect(page.locator("dt:text-is('Self time') + dd")).to_have_text("1.00 ms")
    expect(page.locator("dt:text-is('Instrumentation overhead') + dd")).to_have_text("89.0 ms")


@pytest.mark.parametrize(
    ("duration_ms", "expected_time"), [(1500, "at least 1.50 s"), (0, "time unknown")]
)
def test_duration_of_an_interrupted_pass_is_a_lower_bound(open_page, duration_ms, expected_time):
    page = open_page(
        create_log(
            create_run(
                [], [create_pass("lower", 0, duration_ms, "interrupted", atLeast=True)], ok=False
            )
        )
    )
    expect(page.locator(".bar")).to_have_attribute("title", f"lower, {expected_time}, interrupted")
    expect(page.locator("#overview .item .time")).to_have_text(expected_time)
    expect(open_pass_tree(page).locator(".time")).to_have_text(expected_time)
    page.locator(".bar").click()
    expect(page.locator("dt:text-is('Time') + dd")).to_have_text(expected_time)


def record_ir_change(edit):
    """Record a pass that applies `edit` to an IR of repeated lines, and return the log's path."""
    ir = ["load", "\tadd", "mul", "return"] * 400
    options = DiagnosticOptions(logging.DEBUG)
    with (
        DiagnosticContext("tool", "1", options, output="a.sarif") as context,
        context.record_pass("edit", ir=lambda: "\n".join(ir)),
    ):
        edit(ir)
    return "a.sarif"


def get_marked_line_numbers(page, side):
    page.get_by_role("tab", name=f"IR {side}").click()
    lines = page.locator(".ir:visible").locator(".added, .removed")
    return lines.evaluate_all("lines => lines.map((line) => Number(line.dataset.number))")


@pytest.mark.parametrize(
    ("start", "end", "new", "before", "after"),
    [
        (821, 822, ["shl"], [822], [822]),
        (821, 822, ["return"], [822], [822]),
        (821, 821, ["nop", "nop"], [], [822, 823]),
        (821, 823, [], [822, 823], []),
    ],
)
def test_changed_lines_are_marked_at_their_positions_in_the_diff(
    open_page, start, end, new, before, after
):
    page = open_page(record_ir_change(lambda ir: ir.__setitem__(slice(start, end), new)))
    page.locator(".bar").click()
    for side, expected in (("before", before), ("after", after)):
        assert get_marked_line_numbers(page, side) == expected
        expect(page.locator(".ir:visible [data-number='822']")).to_be_in_viewport()
    expect(page.locator("#selection")).not_to_contain_text("may not be marked")


@pytest.mark.parametrize("inserted_count", [0, 3])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_large_diff_shows_each_removed_line_above_its_replacement(
    open_page, inserted_count, is_reversed
):
    before = [f"v{index} = add f32" for index in range(400)]
    after = [line.replace("f32", "f16") for line in before]
    after[100:100] = [f"cast{index} = cast f16" for index in range(inserted_count)]
    if is_reversed:
        before, after = after, before
    snapshots = iter(("\n".join(before), "\n".join(after)))
    with (
        DiagnosticContext(
            "tool", "1", DiagnosticOptions(logging.DEBUG), output="a.sarif"
        ) as context,
        context.record_pass("convert", ir=lambda: next(snapshots)),
    ):
        pass
    page = open_page("a.sarif")
    page.locator(".bar").click()
    lines = page.locator(".diff").locator(".removed, .added").all_text_contents()
    assert [line[1:-1] for line in lines if line[0] == "-"] == before
    assert [line[1:-1] for line in lines if line[0] == "+"] == after
    names = [line.split()[0] for line in lines if "cast" not in line]
    assert names == [f"{sign}v{index}" for index in range(400) for sign in "-+"]
    assert set(page.locator(".diff b").all_text_contents()) == {"f32", "f16"}
    assert get_marked_line_numbers(page, "after") == list(range(1, len(after) + 1))
    expect(page.locator("#selection")).not_to_contain_text("may not be marked")


def test_truncated_diff_has_a_warning_and_marks_no_unchanged_line(open_page):
    def edit_ir(ir):
        ir[::2] = (f"new {index}" for index in range(800))

    page = open_page(record_ir_change(edit_ir))
    page.locator(".bar").click()
    assert get_marked_line_numbers(page, "after") == list(range(1, 1600, 2))
    expect(page.locator("#selection")).to_contain_text("may not be marked")


def test_self_time_subtracts_concurrent_children_only_once(open_page):
    lanes = [{"processId": 1, "thread": f"t{index}"} for index in range(4)]
    workers = [create_pass("worker", 0, 300, parent=0, lane=index) for index in (1, 2, 3)]
    page = open_page(
        create_log(
            create_run([], [create_pass("all", 0, 900, overheadNs=300 * MS), *workers], lanes=lanes)
        )
    )
    page.locator('.bar[title^="all,"]').click()
    expect(page.locator("dt:text-is('Self time') + dd")).to_have_text("500 ms")


def test_pass_interrupted_at_its_start_is_rendered_within_its_parent(open_page):
    interrupted_pass = create_pass("lower", 50, 1e-6, "interrupted", parent=0, atLeast=True)
    page = open_page(
        create_log(
            create_run(
                [],
                [create_pass("export", 0, 50, "interrupted", atLeast=True), interrupted_pass],
                ok=False,
            )
        )
    )
    expect(page.locator(".bar").last).to_have_attribute("title", "lower, time unknown, interrupted")
    expect(page.locator(".bar").last).to_contain_text("lower")
    outer, inner = (bar.bounding_box() for bar in page.locator(".bar").all())
    assert outer["x"] < inner["x"] < inner["x"] + inner["width"] < outer["x"] + outer["width"] + 0.5
    assert inner["y"] - outer["y"] == 22


def test_slowest_passes_sum_the_executions_of_a_pass(open_page):
    passes = [create_pass(f"once {index}", 20 * index, 20) for index in range(10)]
    passes += [create_pass("visit", 200 + index, 1 if index == 7 else 0.5) for index in range(3000)]
    page = open_page(create_log(create_run([], passes)))
    first_row = page.locator("#overview .item").first
    expect(first_row).to_have_text(re.compile(r"visit\s+×3,000\s+1.50 s"))
    expect(first_row).to_have_attribute("href", "#pass-17")


def test_compile_pass_shows_the_source_location_of_its_function(open_page):
    passes = [
        create_pass("compile forward", index, place=source)
        for index, source in enumerate(["a.py:12", "b.py:7"])
    ]
    page = open_page(create_log(create_run([], passes)))
    for rows in (page.locator("#overview"), open_pass_tree(page)):
        expect(rows.locator(".item .mono")).to_have_text(["a.py:12", "b.py:7"])
