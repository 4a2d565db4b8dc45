import hashlib
import re
import unittest.mock

import pytest

from diagnostics.sarif.github import limits
from diagnostics.sarif.github.upload import make_uploadable
from diagnostics.sarif.merging import join_logs
from diagnostics.sarif.reader import RunReader, read_runs
from diagnostics.sarif.timeline import get_valid_timeline
from diagnostics.sarif.validation import check_log
from tests.support.sample_logs import (
    create_indexed_log,
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
    summarise_results,
)


def merge_for_github(*logs, checkout=None):
    """Merge `logs` for GitHub, and return the validated log and the counts of changes."""
    merged = join_logs(list(logs))
    changes = make_uploadable(merged, checkout)
    assert check_log(merged, github=True).errors == []
    return merged, changes


def count_changes(changes, *values):
    """Sum the counts of the `changes` whose description contains each of `values` as a word."""
    return sum(
        count
        for description, count in changes.items()
        if set(values) <= set(re.findall(r"[\w-]+", description))
    )


def get_messages(data):
    return [summary[2] for summary in summarise_results(data)]


def test_join_preserves_runs_and_updates_their_links():
    joined = join_logs([create_indexed_log("a"), create_indexed_log("b")])
    expected = create_indexed_log("b")["runs"][0]
    message = expected["results"][1]["message"]
    message["text"] = message["text"].replace("/runs/0", "/runs/1")
    assert joined["runs"] == [create_indexed_log("a")["runs"][0], expected]


def test_join_preserves_conflicting_log_properties():
    first = create_log(properties={"job": 1, "tags": ["a"]}, custom=1)
    second = create_log(properties={"job": 2, "tags": ["a", "b"], "host": "x"})
    joined = join_logs([first, second])
    assert joined["custom"] == 1
    assert joined["properties"] == {
        "job": 1,
        "tags": ["a", "b"],
        "host": "x",
        "mergedLogs": [{"properties": {"job": 2}}],
    }


@pytest.mark.parametrize(
    "failed", [{"runs": None}, create_log({"tool": {"driver": {"name": "tool"}}})]
)
def test_failed_run_stays_failed_after_merging(failed):
    merged = join_logs([create_log(create_run()), failed])
    assert any(reader.get_failures() for reader in read_runs(merged))
    make_uploadable(merged)
    assert any(reader.get_failures() for reader in read_runs(merged))


def test_merging_runs_preserves_the_target_of_each_index():
    (merged_run,) = merge_for_github(create_indexed_log("a"), create_indexed_log("b"))[0]["runs"]
    reader = RunReader(merged_run)
    for tag, level in (("a", "error"), ("b", "note")):
        (indexed_result,) = [
            candidate
            for candidate in merged_run["results"]
            if reader.get_text(candidate) == f"From {tag}: x."
        ]
        location = indexed_result["locations"][0]
        physical = location["physicalLocation"]
        function = merged_run["logicalLocations"][location["logicalLocations"][0]["index"]]
        flow_location = indexed_result["codeFlows"][0]["threadFlows"][0]["locations"][0]
        taxon = indexed_result["taxa"][0]
        assert indexed_result["level"] == level
        assert merged_run["tool"]["driver"]["rules"][indexed_result["ruleIndex"]]["id"] == "R1"
        assert reader.resolve_file(physical).resolved == f"/{tag}/{tag}.py"
        assert [
            merged_run["artifacts"][physical["artifactLocation"]["index"]]["location"]["uri"][0],
            merged_run["logicalLocations"][function["parentIndex"]]["name"],
            merged_run["addresses"][physical["address"]["index"]]["name"],
            merged_run["webRequests"][indexed_result["webRequest"]["index"]]["target"],
            flow_location["module"],
            merged_run["graphs"][indexed_result["graphTraversals"][0]["runGraphIndex"]]["nodes"][0][
                "id"
            ],
            merged_run["invocations"][indexed_result["provenance"]["invocationIndex"]]["machine"],
            merged_run["taxonomies"][taxon["toolComponent"]["index"]]["taxa"][taxon["index"]]["id"][
                -1
            ],
        ] == [tag] * 8
        link = f"(sarif:/runs/0/results/{merged_run['results'].index(indexed_result)}) in {tag}"
        (linking_result,) = [
            candidate for candidate in merged_run["results"] if link in candidate["message"]["text"]
        ]
        assert reader.get_rule(linking_result) == {"id": "X1"} | {
            key: {"text": "X1"} for key in limits.RULE_TEXT_KEYS
        }
    assert [artifact["location"]["uri"] for artifact in merged_run["artifacts"]] == [
        "shared.py",
        "a.py",
        "b.py",
    ]
    assert "From b: {0}." in str(merged_run["properties"]["foldedRuns"])


def test_merging_runs_offsets_timeline_indexes_and_timestamps():
    (merged_run,) = merge_for_github(create_indexed_log("b"), create_indexed_log("a"))[0]["runs"]
    passes, lanes = (get_valid_timeline(merged_run)[key] for key in ("passes", "lanes"))
    messages = get_messages(create_log(merged_run))
    assert [
        (
            entry["name"],
            entry.get("parent"),
            messages[entry["result"]],
            lanes[entry["lane"]]["thread"],
            entry["startNs"],
        )
        for entry in passes
    ] == [
        ("outer-a", None, "Overridden in a.", "a", 0),
        ("inner", 0, "From a: x.", "a", 0),
        ("outer-b", None, "Overridden in b.", "b", 10**9),
        ("inner", 2, "From b: x.", "b", 10**9),
    ]
    instants = get_valid_timeline(merged_run)["instants"]
    assert [(messages[entry["result"]][-2], entry["parent"]) for entry in instants] == [
        ("a", 1),
        ("b", 3),
    ]
    assert get_valid_timeline(merged_run)["counters"] == {"nodes": 4}


def test_dangling_index_stays_unresolved():
    dangling = create_result(
        "Dangling.", "R9", ruleIndex=1, analysisTarget={"uri": "x", "index": 1}
    )
    merged, _ = merge_for_github(create_indexed_log(), create_log(create_run(dangling)))
    assert "ruleIndex" not in dangling
    assert dangling["analysisTarget"]["index"] == -1
    assert ("R9", "warning", "Dangling.", "a.py", 1) in summarise_results(merged)


def test_only_runs_with_the_same_tool_and_category_are_merged():
    linux = {"id": "linux/"}
    runs = [
        create_run(),
        create_run(tool="other"),
        create_run(),
        create_run(automationDetails=linux),
    ]
    assert len(merge_for_github(create_log(*runs))[0]["runs"]) == 3


def test_result_limit_retains_errors_first(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESULTS", 2)
    suppressed = create_result("off", level="error", suppressions=[{"kind": "inSource"}])
    results = [
        create_result("n", level="note"),
        suppressed,
        create_result("w"),
        create_result("e", level="error"),
    ]
    passes = create_timeline(
        create_pass("a", result=0),
        create_pass("b", result=3),
        instants=[{"result": 1, "startNs": 0}],
    )
    merged, changes = merge_for_github(create_log(create_run(*results, properties=passes)))
    assert get_messages(merged) == ["e", "w"]
    assert count_changes(changes, "note", "2") == 1
    assert [entry.get("result") for entry in get_valid_timeline(merged["runs"][0])["passes"]] == [
        None,
        0,
    ]


def test_size_limit_removes_the_least_severe_results(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GZIPPED_BYTES", 3000)
    noise = [create_result(hashlib.sha256(bytes(size)).hexdigest()) for size in range(300)]
    merged, changes = merge_for_github(
        create_log(create_run(*noise), create_run(create_result("e", level="error"), tool="other"))
    )
    assert "e" in get_messages(merged)
    assert len(get_messages(merged)) + count_changes(changes, "warning", "MB") == 301
    assert len(get_messages(merged)) > 30


def test_run_limit_retains_runs_with_errors():
    runs = [create_run(create_result(), tool=str(index)) for index in range(20)]
    merged, changes = merge_for_github(
        create_log(*runs, create_run(create_result("e", level="error")))
    )
    assert get_messages(merged)[0] == "e"
    assert count_changes(changes, "19", "20") == 1


def test_rule_and_extension_limits_retain_used_rules(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RULES", 4)
    monkeypatch.setattr(limits, "MAX_EXTENSIONS", 1)
    merged, _ = merge_for_github(create_indexed_log("a"), create_indexed_log("b"))
    reader = RunReader(merged["runs"][0])
    assert [reader.get_rule(merged_result)["id"] for merged_result in reader.results] == [
        merged_result["ruleId"] for merged_result in reader.results
    ]


def test_result_without_a_file_uses_a_related_location_or_is_counted_as_removed():
    node = {"logicalLocations": [{"name": "n61"}]}
    related = create_result("related", at=node, relatedLocations=[create_location("b.py", 5)])
    merged, changes = merge_for_github(
        create_log(create_run(related, create_result("none", locations=[], level="error")))
    )
    assert summarise_results(merged) == [("R1", "warning", "related", "b.py", 5)]
    assert count_changes(changes, "error", "--fallback-file") == 1


def test_common_errors_of_tools_are_repaired():
    code_flow = {"threadFlows": [{"locations": [{} for _ in range(6000)]} for _ in range(3)]}
    results = [
        create_result(at=create_location("src\\a b.py", 0, startColumn=0)),
        create_result(
            at=create_location("/abs/100%.py", 3, "SRC", endLine=2), properties={"tags": ["a", "a"]}
        ),
        create_result(
            custom=1,
            codeFlows=[code_flow],
            locations=[create_location(line=1 + index) for index in range(1001)],
        ),
    ]
    rules = [
        {"id": "R1", "properties": {"tags": list(map(str, range(30)))}},
        {"id": "R1", "helpUri": ""},
    ]
    merged, _ = merge_for_github(create_log(create_run(*results, rules=rules)))
    assert [summary[3:] for summary in summarise_results(merged)] == [
        ("src/a b.py", 1),
        ("/abs/100%.py", 3),
        ("a.py", 1),
    ]
    assert results[2]["properties"] == {"custom": 1}


def test_uris_in_the_checkout_become_relative_to_its_root():
    relative, absolute = (
        create_location("a.py", base="SRC"),
        create_location("file:///repo/b%20c.py"),
    )
    bases = {"SRC": {"uri": "file:///repo/pkg/"}}
    merge_for_github(
        create_log(
            create_run(
                create_result(at=relative), create_result(at=absolute), originalUriBaseIds=bases
            )
        ),
        checkout="/repo",
    )
    uris = [
        location["physicalLocation"]["artifactLocation"]["uri"] for location in (relative, absolute)
    ]
    assert uris == ["pkg/a.py", "b%20c.py"]


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(10**7, 0), (5000, 1)])
def test_log_is_compressed_at_most_once_to_repair_and_validate_it(
    monkeypatch, max_bytes, expected_count
):
    compress_chunks = unittest.mock.Mock(wraps=limits.compress_chunks)
    monkeypatch.setattr(limits, "compress_chunks", compress_chunks)
    monkeypatch.setattr(limits, "MAX_GZIPPED_BYTES", max_bytes)
    run = {"tool": {"driver": {"name": "tool"}}, "results": [], "properties": {"a": "a" * 9000}}
    log = {"version": "2.1.0", "runs": [run]}
    make_uploadable(log)
    assert list(limits.check_upload(log)) == []
    assert compress_chunks.call_count == expected_count
