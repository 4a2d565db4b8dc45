"""The page shows every property of another tool's log."""

import json
import re
from itertools import count

import pytest

from tests.support import needs
from tests.support.views import create_location, create_log, create_result, run_show

expect = needs.require_module("playwright.sync_api").expect


def build_scan_run(*results, rules=(), version="1", **fields):
    driver = {"name": "scan", "version": version, "rules": list(rules)}
    return {"tool": {"driver": driver}, "results": list(results), **fields}


def open_result(page, row=0):
    page.locator("#results .item").nth(row).click()
    return page.locator("#selection")


def read_other_properties(pane):
    pane.get_by_text("Other properties").click()
    rows = pane.locator(".other-properties dl").all_inner_texts()
    return dict(row.split("\n", 1) for row in rows)


def test_other_properties_lists_only_unrendered_properties(open_page):
    result_location = create_location(context="x = eval(y)", startLine=3) | {
        "message": {"text": "Here."}
    }
    sarif_result = create_result(
        "Unsafe.", rule="R", at=result_location, rank=93.5, webRequest={"target": "<b>/q</b>"}
    )
    rule = {"id": "R", "name": "eval", "properties": {"tags": ["cwe"], "precision": "high"}}
    page = open_page(
        create_log(build_scan_run(sarif_result, rules=[rule], automationDetails={"id": "nightly/"}))
    )
    assert read_other_properties(page.locator("#overview")) == {"automationDetails.id": "nightly/"}
    assert read_other_properties(open_result(page)) == {
        "rank": "93.5",
        "webRequest.target": "<b>/q</b>",
        "rule.properties.precision": "high",
    }


def test_every_text_of_a_result_a_rule_and_a_run_is_somewhere_in_the_page(capsys):
    counter = count()

    def generate_word():
        return f"word{next(counter)}end"

    def build_message():
        return {"text": generate_word(), "properties": {"unheard-of": generate_word()}}

    def build_location():
        physical = {
            "artifactLocation": {"uri": generate_word(), "description": build_message()},
            "region": {"startLine": 9, "snippet": build_message(), "message": build_message()},
            "contextRegion": {"charOffset": 0, "snippet": build_message()},
            "address": {"name": generate_word()},
        }
        names = [
            {
                "name": generate_word(),
                "fullyQualifiedName": generate_word(),
                "kind": generate_word(),
            }
            for _ in "ab"
        ]
        return {"physicalLocation": physical, "logicalLocations": names, "message": build_message()}

    def build_steps():
        return [
            {
                "location": build_location(),
                "module": generate_word(),
                "kinds": [generate_word()],
                "state": {"x": build_message()},
            }
        ]

    edit = {"deletedRegion": {"startLine": 9}, "insertedContent": build_message()}
    change = {"artifactLocation": {"uri": generate_word()}, "replacements": [edit]}
    sarif_result = {
        "ruleId": "R",
        "message": {
            "text": f"{generate_word()}\n{generate_word()}",
            "markdown": generate_word(),
            "arguments": [generate_word()],
        },
        "locations": [build_location(), build_location()],
        "relatedLocations": [build_location()],
        "analysisTarget": {"uri": generate_word()},
        "stacks": [{"message": build_message(), "frames": build_steps()}],
        "codeFlows": [
            {
                "message": build_message(),
                "threadFlows": [{"message": build_message(), "locations": build_steps()}],
            }
        ],
        "fixes": [{"description": build_message(), "artifactChanges": [change]}],
        "suppressions": [
            {"kind": "external", "justification": generate_word(), "location": build_location()}
        ],
        "properties": {"deep": [{"er": generate_word()}]},
    }
    rules = [
        {
            "id": name,
            "shortDescription": build_message(),
            "help": build_message() | {"markdown": generate_word()},
        }
        for name in ("R", "UNUSED")
    ]
    exception = {
        "message": generate_word(),
        "stack": {"message": build_message(), "frames": build_steps()},
    }
    notification = {
        "message": build_message(),
        "locations": [build_location()],
        "exception": exception,
    }
    invocations = [
        {
            "executionSuccessful": True,
            "machine": generate_word(),
            "exitCodeDescription": generate_word(),
        }
        | {"toolExecutionNotifications": [notification]}
        for _ in "ab"
    ]
    sarif_log = create_log(build_scan_run(sarif_result, rules=rules, invocations=invocations))
    page = run_show(capsys, sarif_log, "--format", "html")
    assert [
        word for word in re.findall(r"word\d+end", json.dumps(sarif_log)) if word not in page
    ] == []


def test_search_finds_other_properties_but_no_part_of_a_fingerprint(open_page):
    sarif_result = create_result(
        "One.", workItemUris=["https://example.com/77"], fingerprints={"v1": "9face9"}
    )
    page = open_page(create_log(build_scan_run(sarif_result, create_result("Two."))))
    for query, match_count in (("com/77", 1), ("face", 0), ("9face9", 1)):
        page.locator("#search").fill(query)
        expect(page.get_by_role("status")).to_have_text(f"{match_count} of 2")


@pytest.mark.parametrize("query", ["very-high", "8.8", '"severity 8.8"'])
def test_search_covers_the_properties_and_severity_of_a_rule(open_page, query):
    rule = {"id": "R", "properties": {"precision": "very-high", "security-severity": "8.8"}}
    page = open_page(
        create_log(
            build_scan_run(create_result("One.", rule="R"), create_result("Two."), rules=[rule])
        )
    )
    page.locator("#search").fill(query)
    expect(page.locator("#results .item")).to_have_text(["One."])


def test_ruff_rule_is_found_and_listed_by_its_name(open_page):
    page = open_page(needs.require_corpus() / "tools/ruff.sarif")
    page.locator("#search").fill("unused-import")
    expect(page.locator(".group strong")).to_have_text(["F401 unused-import"])
    expect(page.locator("option[value=F401]")).to_have_text("F401 unused-import")


@pytest.mark.parametrize("has_notification", [False, True])
def test_failure_is_shown_with_the_exit_code_of_its_invocation(open_page, has_notification):
    passing = {"executionSuccessful": True, "exitCode": 0}
    failing = {"executionSuccessful": False, "exitCode": 3}
    if has_notification:
        failing["toolExecutionNotifications"] = [{"level": "error", "message": {"text": "Crash."}}]
    page = open_page(create_log(build_scan_run(invocations=[passing, failing])))
    expect(page.locator("#verdict .cause").first).to_contain_text("invocation 2")
    expect(page.locator("#verdict .cause").first).to_contain_text("exit code 3")
    expect(page.locator("#verdict")).not_to_contain_text("exit code 0")
    exit_codes = page.locator("dt:text-is('Exit code') + dd")
    expect(exit_codes).to_have_text("0 (invocation 1); 3 (invocation 2)")


def test_failure_with_no_exit_code_is_not_given_that_of_another_invocation(open_page):
    invocations = [{"executionSuccessful": True, "exitCode": 0}, {"executionSuccessful": False}]
    verdict = open_page(create_log(build_scan_run(invocations=invocations))).locator("#verdict")
    expect(verdict).to_contain_text("invocation 2")
    expect(verdict).not_to_contain_text("exit code")


def test_rules_of_tool_versions_are_merged_only_if_equal(open_page):
    def build_run(version, description):
        rule = {"id": "E1", "shortDescription": {"text": description}}
        return build_scan_run(
            create_result(f"By {version}.", rule="E1"), rules=[rule], version=version
        )

    page = open_page(
        create_log(build_run("1", "Old."), build_run("2", "New."), build_run("3", "New."))
    )
    expect(page.locator(".group summary")).to_have_text(["E1scan 1Old.1", "E1scan 2New.2"])
    expect(open_result(page, 1).locator(".prose")).to_have_text("New.")


@pytest.mark.parametrize(
    ("snippet", "expected_line"),
    [("a BAD word", "… a BAD word"), ("//  a BAD word", "//  a BAD word")],
)
def test_context_region_may_start_within_a_line(open_page, snippet, expected_line):
    result_location = create_location(
        startLine=4, startColumn=7, endColumn=10, snippet={"text": "BAD"}
    )
    context = {"startLine": 4, "startColumn": 5, "snippet": {"text": f"{snippet}\nnext"}}
    result_location["physicalLocation"]["contextRegion"] = context
    pane = open_result(
        open_page(create_log(build_scan_run(create_result("Bad.", at=result_location))))
    )
    expect(pane.locator(".line")).to_have_text([expected_line, "next"])
    expect(pane.locator("mark")).to_have_text("BAD")


def test_module_flow_message_severity_and_analysis_target_are_rendered(open_page):
    thread = {
        "message": {"text": "Worker"},
        "locations": [{"location": create_location(startLine=1)}],
    }
    sarif_result = create_result(
        "Unprotected.",
        rule="R",
        analysisTarget={"uri": "bin/server.exe"},
        stacks=[{"frames": [{"module": "libc.so.6"}]}],
        codeFlows=[{"message": {"text": "A race."}, "threadFlows": [thread]}],
    )
    page = open_page(
        create_log(
            build_scan_run(
                sarif_result, rules=[{"id": "R", "properties": {"security-severity": "8.8"}}]
            )
        )
    )
    expect(page.locator("#results .item .mono")).to_have_text("bin/server.exe")
    pane = open_result(page)
    expect(pane.locator("dt:text-is('Security severity') + dd")).to_have_text("8.8")
    for expected_text in ("bin/server.exe", "module libc.so.6", "A race: Worker"):
        expect(pane).to_contain_text(expected_text)
    expect(pane.locator(".other-properties")).to_have_count(0)


@pytest.mark.parametrize("claims_success", [False, True])
def test_failed_run_shows_its_exit_code_and_the_rule_that_crashed(open_page, claims_success):
    crash = {"level": "error", "message": {"text": "Crashed."}, "associatedRule": {"id": "R77"}}
    invocation = {"executionSuccessful": claims_success, "exitCode": 3}
    invocation["toolExecutionNotifications"] = [crash] * 5
    cause = (
        open_page(create_log(build_scan_run(invocations=[invocation])))
        .locator("#verdict .cause")
        .first
    )
    expect(cause.get_by_text("exit code 3")).to_be_in_viewport()
    expect(cause.get_by_text("R77")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("message", "label"),
    [
        ({"text": "See [it](https://example.com/a_(1))."}, "it"),
        ({"text": "Weak.\nKind: hash\nLink: [it](https://example.com/a_(1))"}, "it"),
        ({"text": "See it.", "markdown": "See [it](https://example.com/a_(1))."}, "it"),
        ({"text": "Weak (see https://example.com/a_(1))."}, "https://example.com/a_(1)"),
        (
            {"text": "Weak.", "markdown": "At https://example.com/a_(1)."},
            "https://example.com/a_(1)",
        ),
        # The recorder marks literal text with a word joiner.
        ({"text": "See [it]\u2060(https://example.com/a_(1))."}, "https://example.com/a_(1)"),
    ],
)
def test_url_in_a_message_becomes_a_link(open_page, message, label):
    link = open_result(open_page(create_log(build_scan_run({"message": message})))).locator(
        "a[target]"
    )
    expect(link).to_have_text(label)
    expect(link).to_have_attribute("href", "https://example.com/a_(1)")
