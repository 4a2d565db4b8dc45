"""Counters and usage events, compared with an empty function and the OpenTelemetry SDK."""

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from benchmarks.harness import Row, compare_times
from diagnostics import DiagnosticContext, add_observer
from diagnostics.counters import Aggregator, add_stat_value, log_api_usage_once

BlockFactory = Callable[[], contextlib.AbstractContextManager[Any]]


def ignore_stat_value(name: str, value: int = 1) -> None:
    pass


def ignore_api_usage(name: str) -> None:
    pass


def time_in_threads(
    statement: str,
    target: object,
    calls: int,
    threads: int,
    open_block: BlockFactory = contextlib.nullcontext,
) -> float:
    """Return the CPU seconds per `statement`, with `calls` divided among `threads` threads.

    Each thread runs inside `open_block()`.
    """

    def run_loop(_: int) -> None:
        with open_block():
            timeit.Timer(statement, globals={"target": target}).timeit(calls // threads)

    start = time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run_loop, range(threads)))
    return (time.process_time() - start) / calls


def time_with_aggregator(threads: int) -> float:
    with add_observer(Aggregator()):
        return time_in_threads('target("nodes", 3)', add_stat_value, 80_000, threads)


def time_in_pass(threads: int) -> float:
    open_block = partial(DiagnosticContext("benchmark", "1.0").record_pass, "pass")
    return time_in_threads('target("nodes", 3)', add_stat_value, 80_000, threads, open_block)


def measure() -> Iterator[Row]:
    meter = MeterProvider([InMemoryMetricReader()]).get_meter("benchmark")
    counter = meter.create_counter("nodes")
    for threads in 1, 8:
        label = f"{threads} thread{'s' * (threads > 1)}"
        for description, statement, function, empty_function in (
            (
                "`add_stat_value`, no context or observer",
                'target("nodes", 3)',
                add_stat_value,
                ignore_stat_value,
            ),
            (
                "`log_api_usage_once`, repeated",
                'target("export")',
                log_api_usage_once,
                ignore_api_usage,
            ),
        ):
            subject, baseline = (
                partial(time_in_threads, statement, target, 800_000, threads)
                for target in (function, empty_function)
            )
            yield compare_times(
                f"{description}, {label}", subject, baseline, "× an empty function", max_target=2.5
            )
        baseline = partial(time_in_threads, "target.add(3)", counter, 16_000, threads)
        for description, time_counting in (
            ("by an `Aggregator`", time_with_aggregator),
            ("in a pass", time_in_pass),
        ):
            subject = partial(time_counting, threads)
            yield compare_times(
                f"Counted {description}, {label}",
                subject,
                baseline,
                "× `Counter.add`",
                max_target=1 / 3,
            )
