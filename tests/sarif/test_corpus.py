"""Tests on the corpus of logs from other tools."""

import json
from collections import Counter

import pytest

from diagnostics import sarif
from diagnostics.sarif.github.upload import make_uploadable
from diagnostics.sarif.merging import join_logs
from diagnostics.sarif.reader import read_log, read_runs
from diagnostics.sarif.uris import is_url
from diagnostics.sarif.validation import check_log
from tests.support.sample_logs import read_manifest, summarise_results

ROWS = read_manifest()
VALID_ROWS = [row for row in ROWS if "_Invalid" not in row["file"]]


def parametrize_rows(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row["file"])


@parametrize_rows(ROWS)
def test_result_counts_match_the_manifest(row):
    resolved_results = [
        resolved
        for reader in read_runs(read_log(row["path"]))
        for resolved in map(reader.resolve_result, reader.results)
    ]
    counts = Counter(
        "inactive" if resolved.inactive else f"{resolved.level}s" for resolved in resolved_results
    )
    counts["results"] = len(resolved_results)
    keys = "results", "errors", "warnings", "notes", "inactive"
    assert [counts[key] for key in keys] == [int(row[key]) for key in keys]


@parametrize_rows([row for row in ROWS if row["schema_valid"] == "true"])
def test_load_then_dump_changes_nothing(row, tmp_path):
    sarif.dump(sarif.load(row["path"]), tmp_path / "a.sarif")
    assert json.loads((tmp_path / "a.sarif").read_bytes()) == json.loads(row["path"].read_bytes())
    changes = sarif.diff(row["path"], tmp_path / "a.sarif")
    assert changes.new == changes.fixed == []


@parametrize_rows([row for row in ROWS if row["file"].startswith(("sdk/", "tools/"))])
def test_only_invalid_files_fail_validation(row):
    is_invalid = "_Invalid" in row["file"]
    only_warns = is_invalid and row["file"].startswith(("sdk/SARIF1001", "sdk/SARIF1011"))
    assert bool(sarif.validate(row["path"])) == (is_invalid and not only_warns)
    assert not only_warns or check_log(read_log(row["path"])).warnings


def test_merging_the_corpus_into_one_run_preserves_levels_messages_and_locations():
    merged = join_logs([read_log(row["path"]) for row in VALID_ROWS])
    for run in merged["runs"]:
        run["tool"]["driver"]["name"] = "tool"
        run.pop("automationDetails", None)

    def count_results():
        return Counter(
            (
                resolved.level,
                resolved.message,
                reader.resolve_file(physical).resolved,
                resolved.line,
                resolved.inactive,
            )
            for reader in read_runs(merged)
            for resolved in map(reader.resolve_result, reader.results)
            for location in resolved.result.get("locations", [])[:1]
            if reader.resolve_file(physical := location.get("physicalLocation", {}))
            and not is_url(physical["artifactLocation"].get("uri", ""))
        )

    before, total = count_results(), len(summarise_results(merged))
    changes = make_uploadable(merged)
    assert len(merged["runs"]) == 1
    assert check_log(merged, github=True).errors == []
    assert before - count_results() == Counter()
    removed_count = sum(
        count for description, count in changes.items() if "--fallback-file" in description
    )
    assert len(summarise_results(merged)) + removed_count == total
