import re

from hypothesis import given
from hypothesis import strategies as st

from diagnostics.core import ir_diff

texts = st.lists(st.sampled_from("abcdefg"), max_size=40)


def apply_diff(old, diff):
    new, position = [], 0
    for line in diff.splitlines():
        if header := re.fullmatch(r"@@ -(\d+),(\d+) \+(\d+),(\d+) @@", line):
            start = int(header[1]) - (header[2] != "0")
            new += old[position:start]
            position = start
            assert len(new) == int(header[3]) - (header[4] != "0")
            continue
        if line[0] in " -":
            assert old[position] == line[1:]
            position += 1
        if line[0] in " +":
            new.append(line[1:])
    return new + old[position:]


@given(texts, texts)
def test_diff_turns_the_old_text_into_the_new(old, new):
    assert (
        apply_diff(old, ir_diff.format_unified_diff(old, new, ir_diff.find_changes(old, new)))
        == new
    )


def test_moved_line_is_one_removal_and_one_addition():
    old = [str(index) for index in range(500)]
    new = [*old[:10], *old[11:400], "10", *old[400:]]
    assert ir_diff.find_changes(old, new) == [(10, 11, 10, 10), (400, 400, 399, 400)]
    assert ir_diff.find_changes(new, old) == [(10, 10, 10, 11), (399, 400, 400, 400)]


def test_repeated_lines_yield_a_minimal_change():
    old = ["{", "load", "store", "}"] * 100
    new = [*old[:41], "store", *old[42:]]
    assert ir_diff.find_changes(old, new) == [(41, 42, 41, 42)]


def test_long_diff_is_truncated_with_a_count_of_omitted_lines():
    old, new = ([f"{prefix}{index}" for index in range(5000)] for prefix in "ab")
    lines = ir_diff.format_unified_diff(old, new, ir_diff.find_changes(old, new)).splitlines()
    assert (len(lines), lines[-1]) == (1002, "... 9,000 more changed lines")
