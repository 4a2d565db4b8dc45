"""The verdict, and several runs on one page."""

import json
import sys
from pathlib import Path

import pytest

from diagnostics.cli.main import main
from tests.support import needs, programs
from tests.support.views import create_location, create_log, create_pass, create_result, create_run

expect = needs.require_module("playwright.sync_api").expect

RANK_SCRIPT = """
    import os
    from diagnostics import DiagnosticContext, Level, Rule

    LOST = Rule("EX003", "lost-peer", "Rank 1 closed the connection.", level=Level.ERROR)
    rank = os.environ["RANK"]
    with DiagnosticContext("trainer", "1", output=f"logs/{rank}.sarif") as context:
        with context.record_pass("export"), context.record_pass("all-reduce"):
            if rank == "1":
                os._exit(9)
            context.report(LOST)
"""


@pytest.fixture(scope="module")
def two_host_logs(tmp_path_factory):
    """The log directory of three ranks. Ranks 0 and 1 have the same process id; rank 1 crashed."""
    directory = tmp_path_factory.mktemp("hosts")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        programs.write_script(RANK_SCRIPT)
        for rank in "012":
            patch.setenv("RANK", rank)
            programs.run_command(sys.executable, "script.py")
        assert main(["recover", "logs/1.sarif", "-o", "logs/1.sarif"]) == 0
    for rank, host in enumerate(["node-a", "node-b", "node-a"]):
        path = directory / "logs" / f"{rank}.sarif"
        sarif_log = json.loads(path.read_bytes())
        (sarif_run,) = sarif_log["runs"]
        process_id = 41 + rank // 2
        sarif_run["invocations"][0] |= {"machine": host, "processId": process_id}
        sarif_run["properties"]["diagnostics"]["lanes"][0]["processId"] = process_id
        path.write_text(json.dumps(sarif_log))
    return directory / "logs"


@pytest.fixture(params=[[], ["--github"]], ids=["merged", "folded"])
def merged_page(request, open_page, two_host_logs):
    assert main(["merge", str(two_host_logs), *request.param, "-o", "all.sarif"]) == 0
    return open_page("all.sarif")


def test_crash_precedes_the_errors_that_it_caused(merged_page):
    causes = merged_page.locator("#verdict .cause")
    expect(causes.first).to_contain_text("died in pass 'export/all-reduce'")
    expect(causes.first).to_contain_text("rank 1")
    expect(causes.nth(1)).to_contain_text("Rank 1 closed the connection.")
    expect(merged_page.locator("#results .item").first).to_contain_text("died in pass")


def test_chart_scrolls_to_the_lane_of_the_crashed_rank(open_page):
    ranks = [create_run([], [create_pass("train")], rank=rank) for rank in range(20)]
    crash_result = create_result("Died.", rule="DIAG005")
    ranks.append(
        create_run(
            [crash_result],
            [create_pass("train", status="interrupted", result=0)],
            ok=False,
            rank=20,
        )
    )
    chart = open_page(create_log(*ranks)).locator("#flame")
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".bar.failed")).to_be_in_viewport(ratio=1)


def test_rows_lanes_and_tree_roots_show_their_rank(merged_page):
    rows = merged_page.locator("#results .item")
    assert sorted(text[:6] for text in rows.locator(".mono").all_inner_texts()) == [
        "rank 0",
        "rank 1",
        "rank 2",
    ]
    expect(merged_page.locator(".lane-name")).to_contain_text(
        ["rank 0 · node-a · pid 41", "rank 1 · node-b · pid 41", "rank 2 · node-a · pid 42"]
    )
    merged_page.get_by_role("tab", name="Passes").click()
    roots = merged_page.locator(".tree .item", has_text="export")
    expect(roots).to_contain_text(["rank 0", "rank 1", "rank 2"])


def test_slowest_passes_are_grouped_across_processes(open_page):
    runs = [create_run([], [create_pass("lower", 0, 10 + rank)], rank=rank) for rank in range(3)]
    runs[1]["properties"]["diagnostics"]["passes"].append(create_pass("save", 20, 5))
    rows = open_page(create_log(*runs)).locator("#overview .item")
    expect(rows).to_have_text(["lower ×3 3 processes 33.0 ms", "save rank 1 5.00 ms"])
    expect(rows.first).to_have_attribute("href", "#pass-3")


@pytest.mark.parametrize(
    ("end_time", "passes", "expected"),
    [
        ("2026-01-01T00:00:02.5Z", [create_pass("lower")], ["2.50 s"]),
        ("2026-01-01T00:00:02.5Z", [create_pass("lower", atLeast=True)], ["at least 2.50 s"]),
        (None, [create_pass("lower", 10, 30)], ["at least 40.0 ms"]),
        ("2025-01-01T00:00:00Z", [], []),
        (None, [], []),
    ],
)
def test_overview_shows_the_total_time(open_page, end_time, passes, expected):
    sarif_run = create_run([], passes)
    if end_time:
        sarif_run["invocations"][0]["endTimeUtc"] = end_time
    page = open_page(create_log(sarif_run))
    expect(page.locator("dt:text-is('Total time') + dd")).to_have_text(expected)


def test_search_and_filter_find_a_rank_a_host_or_a_process(merged_page):
    rows = merged_page.locator("#results .item")
    for query, ranks in (("rank 1", [1]), ("node-a", [0, 2]), ("pid 42 closed", [2])):
        merged_page.locator("#search").fill(query)
        expect(rows).to_have_count(len(ranks))
        expect(rows.locator(".mono")).to_contain_text([f"rank {rank}" for rank in ranks])
    merged_page.locator("#search").fill("")
    merged_page.get_by_label("Run", exact=True).select_option(label="rank 0")
    expect(rows).to_contain_text(["rank 0"])
    expect(rows).to_have_count(1)


def test_runs_with_no_rank_are_labelled_by_process_id(open_page):
    passing_run, failing = (
        create_run([], [create_pass("export")]),
        create_run([create_result("Wrong.")], [create_pass("export")]),
    )
    for process_id, sarif_run in ((7, passing_run), (77, failing)):
        sarif_run["invocations"][0]["processId"] = process_id
    page = open_page(create_log(passing_run, failing))
    expect(page.locator("h1")).to_have_text("1 of 2 runs finished with errors")
    expect(page.locator("#results .item")).to_contain_text("pid 77")
    page.locator("#search").fill("pid 7")
    expect(page.get_by_text("No diagnostic matches.")).to_be_visible()
    page.get_by_role("tab", name="Passes").click()
    expect(page.locator(".tree .item .muted")).to_have_text(["pid 7", "pid 77"])


def test_killed_run_shows_its_exit_code_signal_and_reason(open_page):
    killed_run = create_run(ok=False)
    killed_run["invocations"][0] |= {
        "exitCode": 137,
        "exitSignalName": "SIGKILL",
        "exitCodeDescription": "Out of memory",
    }
    verdict = open_page(create_log(killed_run)).locator("#verdict")
    for expected_text in ("The run failed", "137", "SIGKILL", "Out of memory"):
        expect(verdict).to_contain_text(expected_text)


def test_signal_precedes_the_errors_of_other_runs_and_omitted_errors_are_counted(open_page):
    killed_run = create_run(ok=False)
    killed_run["invocations"][0]["exitSignalName"] = "SIGKILL"
    verdict = open_page(
        create_log(create_run([create_result(f"Lost {index}.") for index in range(5)]), killed_run)
    ).locator("#verdict")
    expect(verdict.locator("h2")).to_have_text(["signal SIGKILL", "Lost 0.", "Lost 1.", "Lost 2."])
    expect(verdict).to_contain_text("2 more errors")


@pytest.mark.parametrize(("level", "selector"), [("error", "#verdict"), ("warning", "#overview")])
def test_notification_shows_its_location_and_its_exception(open_page, level, selector):
    notification = {
        "level": level,
        "message": {"text": "Cannot parse.\nGiving up."},
        "locations": [
            create_location("bad.js", context="let = 1", startLine=3, startColumn=5, endColumn=6)
        ],
        "exception": {"kind": "SyntaxError", "message": "Unexpected token"},
    }
    sarif_run = create_run()
    sarif_run["invocations"][0]["toolExecutionNotifications"] = [notification]
    section = open_page(create_log(sarif_run)).locator(selector)
    for expected_text in (
        "Cannot parse.",
        "Giving up.",
        "bad.js:3:5",
        "SyntaxError: Unexpected token",
    ):
        expect(section).to_contain_text(expected_text)
    expect(section.locator("mark")).to_have_text("=")


@pytest.mark.parametrize("errors", [[], [create_result("Wrong.")]], ids=["alone", "with an error"])
def test_not_checked_is_in_the_verdict_and_is_not_a_success(open_page, errors):
    reason = "The outputs were not checked: the model has a random operator."
    page = open_page(create_log(create_run([*errors, create_result(reason, "note", "DIAG007")])))
    expect(page.locator("#verdict").get_by_text(reason)).to_be_in_viewport()
    expect(page.locator("#verdict.good")).to_have_count(0)
    expect(page.locator("h1")).not_to_have_text("The run succeeded")


def test_reproducer_path_is_shown_and_its_contents_are_excluded(open_page):
    directory = Path("logs/a.sarif.reproducers/fold")
    directory.mkdir(parents=True)
    (directory / "input.ir").write_text("weights = 31337\n")
    properties = {"reproducer": "a.sarif.reproducers/fold"}
    changed = create_result("It changed the outputs.", properties=properties)
    passes = [create_pass("fold", status="failed", result=0)]
    page = open_page(create_log(create_run([changed], passes)), "logs/a.sarif")
    expect(page.locator("#verdict")).to_contain_text("a.sarif.reproducers/fold")
    page.locator("#verdict h2 a").click()
    expect(page.locator("#selection").get_by_text("a.sarif.reproducers/fold")).to_have_count(1)
    assert "31337" not in Path("page.html").read_text(encoding="utf-8")


def test_verdict_summarizes_the_output_checks(open_page):
    checks = {"agreed": 1, "differed": 0, "unchecked": 0, "outputs": 2, "inputSets": 2}
    page = open_page(
        create_log(create_run(checks=checks | {"passes": 14, "largestDifference": 1.42e-06}))
    )
    sentence = "Outputs agree: 2 outputs, 2 sets of inputs, 14 passes; largest difference 1.4e-06"
    expect(page.locator("#verdict").get_by_text(sentence)).to_be_in_viewport()


def test_stopped_run_is_not_reported_as_finished(open_page):
    page = open_page(
        create_log(
            create_run([create_result("Wrong.")], ok=False, rank=0),
            create_run(rank=1, stopped=True),
        )
    )
    expect(page.locator("h1")).to_contain_text("1 was stopped")
    expect(page.locator("#verdict")).to_contain_text("Stopped by a parent or launcher: rank 1")
    expect(page.locator("dt:text-is('Outcome') + dd")).to_have_text(["failed", "was stopped"])
