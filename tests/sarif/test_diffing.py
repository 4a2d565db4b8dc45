import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diagnostics.sarif import diff
from diagnostics.sarif.diffing import CounterChange, ResultChange
from tests.support.sample_logs import (
    create_location,
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
)


def create_snippet_location(text, uri="a.py", line=1):
    return create_location(uri, line, snippet={"text": text})


def count_changes(old, new):
    """Return the numbers of new and fixed results between the result lists `old` and `new`."""
    changes = diff(create_log(create_run(*old)), create_log(create_run(*new)))
    return len(changes.new), len(changes.fixed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (create_result(at=create_location(line=1)), create_result(at=create_location(line=90))),
        (
            create_result(at=create_snippet_location("x = 1")),
            create_result(at=create_snippet_location("    x = 1", "moved.py", 7)),
        ),
        (create_result("Redefines x from line 3."), create_result("Redefines x from line 9.")),
        (
            create_result("<Node at 0x7f01> in a.py:3:1"),
            create_result("<Node at 0x7f99> in a.py:8:1"),
        ),
        (create_result(at=create_snippet_location("x = 1")), create_result()),
        (create_result(), create_result(at=create_snippet_location("x = 1"))),
        (
            create_result("Old.", partialFingerprints={"v1": "1"}),
            create_result("New.", partialFingerprints={"v1": "1"}),
        ),
        (
            create_result(fingerprints={"v1": "1"}),
            create_result(at=create_location("b.py"), fingerprints={"v1": "1", "v2": "2"}),
        ),
        (
            create_result(at=create_location("a.snapshots/1.ir", 1, "LOGDIR")),
            create_result(at=create_location("b.snapshots/2.ir", 5, "LOGDIR")),
        ),
        (create_result(level="error"), create_result(level="warning")),
    ],
)
def test_equivalent_results_are_matched(old, new):
    assert count_changes([old], [new]) == (0, 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (create_result(), create_result(rule="R2")),
        (create_result("Takes 1."), create_result("Takes 2.")),
        (create_result("No lowering for cuda:0."), create_result("No lowering for cuda:1.")),
        (create_result(), create_result(at=create_location("b.py"))),
        (
            create_result(at=create_snippet_location("f(x)")),
            create_result(at=create_snippet_location("g(y)")),
        ),
        (
            create_result(at={"logicalLocations": [{"name": "a"}]}),
            create_result(at={"logicalLocations": [{"name": "b"}]}),
        ),
        (create_result(level="warning"), create_result(level="error")),
    ],
)
def test_different_results_count_as_one_new_and_one_fixed(old, new):
    assert count_changes([old], [new]) == (1, 1)


def test_occurrence_count_is_equivalent_to_repeated_results():
    assert count_changes([create_result()], [create_result()] * 50) == (49, 0)
    assert count_changes([create_result()], [create_result(occurrenceCount=50)]) == (49, 0)
    assert count_changes([create_result(occurrenceCount=50)], [create_result()] * 48) == (0, 2)


def test_duplicate_at_a_new_line_is_the_new_result():
    old, new = (
        [create_result(at=create_location(line=9))],
        [create_result(at=create_location(line=2)), create_result(at=create_location(line=9))],
    )
    assert diff(create_log(create_run(*old)), create_log(create_run(*new))).new == [
        ResultChange("R1", "warning", "Bad.", "a.py", 2, "tool")
    ]


def test_checkout_root_does_not_affect_matching():
    def create_checkout_log(root):
        results = (
            create_result(at=create_location(base="SRC")),
            create_result(at=create_location(f"{root}a%20b.py")),
        )
        return create_log(create_run(*results, originalUriBaseIds={"SRC": {"uri": root}}))

    assert (
        diff(create_checkout_log("file:///ci/1/"), create_checkout_log("file:///C:/work/")).new
        == []
    )


def test_suppressed_result_is_not_new_and_matches_nothing():
    suppressed = create_result(suppressions=[{"kind": "inSource"}])
    assert count_changes([], [suppressed]) == (0, 0)
    assert count_changes([suppressed], [create_result()]) == (1, 0)


RESULTS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3), st.integers(1, 3)))


@given(RESULTS, RESULTS)
def test_only_additional_occurrences_are_new(old, new):
    def count_occurrences(rows, text):
        return sum(count for message, _, count in rows if message == text)

    old_results, new_results = (
        [
            create_result(text, at=create_location(line=line), occurrenceCount=count)
            for text, line, count in rows
        ]
        for rows in (old, new)
    )
    deltas = [count_occurrences(new, text) - count_occurrences(old, text) for text in "ab"]
    expected = sum(max(delta, 0) for delta in deltas), sum(max(-delta, 0) for delta in deltas)
    assert count_changes(old_results, new_results) == expected


def test_only_significant_pass_and_counter_changes_are_listed():
    def create_pipeline_log(counters, **passes):
        children = [create_pass(name, *arguments, parent=0) for name, arguments in passes.items()]
        return create_log(
            create_run(
                properties=create_timeline(create_pass("export"), *children, counters=counters)
            )
        )

    old = create_pipeline_log(
        {"a": 1, "same": 1},
        gone=[1],
        slow=[100],
        noise=[1],
        near=[100],
        failing=[1],
        repaired=[1, "failed"],
    )
    new = create_pipeline_log(
        {"a": 5, "same": 1, "b": 2},
        added=[1],
        slow=[200],
        noise=[5],
        near=[115],
        failing=[1, "failed"],
        repaired=[1],
    )
    changes = diff(old, new)
    assert {change.path: change.change for change in changes.passes} == {
        "export/added": "appeared",
        "export/slow": "slowed",
        "export/failing": "failed",
        "export/repaired": "recovered",
        "export/gone": "disappeared",
    }
    assert changes.counters == [
        CounterChange("tool", "a", 1, 5),
        CounterChange("tool", "b", None, 2),
    ]


@pytest.mark.parametrize("kind", ["fingerprints", "partialFingerprints"])
@pytest.mark.parametrize(
    "value",
    ["requires login", "", "N/A", "00000000", "<redacted>", "R1", hashlib.sha256().hexdigest()],
)
def test_placeholder_fingerprint_matches_nothing(kind, value):
    old, new = (
        create_result(text, at=create_snippet_location(text), **{kind: {"v1": value}})
        for text in ("f(a)", "g(b)")
    )
    assert count_changes([old], [new]) == (1, 1)


@pytest.mark.parametrize("kind", ["fingerprints", "partialFingerprints"])
def test_fingerprint_shared_by_distinct_results_matches_nothing(kind):
    a, b, c = (create_result(text, **{kind: {"v1": "e3b0c442"}}) for text in "abc")
    assert count_changes([a], [b, c]) == (2, 1)
    assert count_changes([a, b], [c]) == (1, 2)


def test_unique_fingerprint_matches_even_if_another_is_shared():
    old = create_result("Old.", fingerprints={"shared": "e3b0c442", "unique": "1"})
    new = create_result("New.", fingerprints={"shared": "e3b0c442", "unique": "1"})
    added = create_result("Added.", fingerprints={"shared": "e3b0c442", "unique": "2"})
    assert count_changes([old], [added, new]) == (1, 0)


def test_fingerprint_does_not_match_if_file_code_and_message_all_differ():
    old, new = (
        create_result(
            text, at=create_snippet_location(text, f"{text}.py"), fingerprints={"v1": "e3b0c442"}
        )
        for text in "ab"
    )
    assert count_changes([old], [new]) == (1, 1)


def test_redacted_snippet_does_not_match_across_files():
    old, new = (
        create_log(
            create_run(
                create_result(at=create_snippet_location("requires login", uri)), tool="Semgrep OSS"
            )
        )
        for uri in "ab"
    )
    assert len(diff(old, new).new) == 1


def test_only_windows_paths_match_case_insensitively():
    assert count_changes(
        [create_result(at=create_location("C:\\Src\\A.c"))],
        [create_result(at=create_location("file:///c:/src/a.c"))],
    ) == (
        0,
        0,
    )
    assert count_changes(
        [create_result(at=create_location("/src/A.c"))],
        [create_result(at=create_location("/src/a.c"))],
    ) == (1, 1)
