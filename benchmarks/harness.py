"""Timing helpers that interleave measurements, and the rows of the benchmark report."""

import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_TIME_UNITS = ((1, "s"), (1e3, "ms"), (1e6, "µs"), (1e9, "ns"))


@dataclass(frozen=True)
class Row:
    """One measurement in the report, with a sample per round and optional target bounds."""

    label: str
    unit: str
    samples: Sequence[float]
    max_target: float | None = None
    min_target: float | None = None
    note: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def misses_target(self) -> bool:
        too_high = self.max_target is not None and self.median > self.max_target
        too_low = self.min_target is not None and self.median < self.min_target
        return too_high or too_low


@dataclass(frozen=True)
class Usage:
    """The CPU time and peak memory of a child process."""

    cpu_seconds: float
    peak_bytes: int


def run_interleaved[T](
    benchmarks: Mapping[str, Callable[[], T]], rounds: int
) -> dict[str, list[T]]:
    """Call each of `benchmarks` once per round, and return their samples by name.

    The order rotates between rounds, so that drift in the machine's speed affects all equally.
    """
    samples: dict[str, list[T]] = {name: [] for name in benchmarks}
    names = list(benchmarks)
    for round_index in range(rounds):
        start_index = round_index % len(names)
        for name in names[start_index:] + names[:start_index]:
            samples[name].append(benchmarks[name]())
    return samples


def compute_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """Divide each of `numerators` by the sample of the same round in `denominators`."""
    return [
        numerator / denominator
        for numerator, denominator in zip(numerators, denominators, strict=True)
    ]


def time_statement(statement: str, iterations: int, **names: Any) -> float:
    """Return the CPU seconds per execution of `statement`, with `names` as its globals.

    Unlike in `timeit`, the garbage collector is enabled, as it is in real programs.
    """
    timer = timeit.Timer(statement, "import gc; gc.enable()", time.process_time, names)
    return timer.timeit(iterations) / iterations


def measure_process(command: Sequence[str], expected_status: int = 0) -> Usage:
    """Run `command` and return its resource usage.

    Raise `CalledProcessError` and print its stderr if it does not exit with `expected_status`.
    """
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        stderr = child.stderr.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != expected_status:
        sys.stderr.write(stderr)
        raise subprocess.CalledProcessError(child.returncode, command)
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def compare_times(
    label: str,
    measure_subject: Callable[[], float],
    measure_baseline: Callable[[], float],
    unit: str,
    *,
    max_target: float | None = None,
    rounds: int = 15,
) -> Row:
    """Return a row with the ratio of the subject's time to the baseline's in each round.

    The row's note has both median times.
    """
    samples = run_interleaved({"subject": measure_subject, "baseline": measure_baseline}, rounds)
    note = " against ".join(
        _format_duration(statistics.median(times)) for times in samples.values()
    )
    return Row(
        label, unit, compute_ratios(samples["subject"], samples["baseline"]), max_target, note=note
    )


def _format_duration(seconds: float) -> str:
    scale, unit = next(pair for pair in _TIME_UNITS if seconds * pair[0] >= 1 or pair[1] == "ns")
    return f"{seconds * scale:.3g} {unit}"
