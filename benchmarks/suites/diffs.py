"""Diffing two IRs of 100,000 lines, compared with hashing their lines."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Row, compare_times
from diagnostics.core import ir_diff

LINE_COUNT = 100_000


def generate_ir(prefix: str) -> list[str]:
    return [f"%{prefix}{n} = Conv(%{prefix}{n - 1}, %w{n}) {{group=1}}" for n in range(LINE_COUNT)]


def diff_lines(old: list[str], new: list[str]) -> None:
    ir_diff.format_unified_diff(old, new, ir_diff.find_changes(old, new))


def hash_lines(old: list[str], new: list[str]) -> None:
    list(map(hash, old + new))


def time_on_lines(function: Callable[[list[str], list[str]], None], old: str, new: str) -> float:
    """Time `function` on the lines of `old` and `new`, split anew because strings cache hashes."""
    start = time.process_time()
    function(old.split("\n"), new.split("\n"))
    return time.process_time() - start


def measure() -> Iterator[Row]:
    old, edited, shuffled = generate_ir("v"), generate_ir("v"), generate_ir("v")
    for index in random.Random(0).sample(range(LINE_COUNT), LINE_COUNT // 100):
        edited[index] = edited[index].replace("Conv", "FusedConv")
    random.Random(0).shuffle(shuffled)
    for label, new in (
        ("1% changed", edited),
        ("All renamed", generate_ir("x")),
        ("All moved", shuffled),
    ):
        subject, baseline = (
            partial(time_on_lines, function, "\n".join(old), "\n".join(new))
            for function in (diff_lines, hash_lines)
        )
        yield compare_times(label, subject, baseline, "× hashing", max_target=20, rounds=7)
