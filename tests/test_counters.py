import numbers
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from diagnostics import LazyString, add_observer, record_pass
from diagnostics.counters import (
    AggregationType,
    Aggregator,
    add_stat_value,
    log_api_usage_once,
    record_duration_since,
    time_point,
)
from tests.support import needs
from tests.support.recorded import EventRecorder, Run, Spy, create_context, run_script


@pytest.fixture
def name():
    return uuid.uuid4().hex


def test_values_count_toward_the_open_pass_and_the_run():
    with create_context(observers=[aggregator := Aggregator()]) as context:
        add_stat_value("nodes")
        with record_pass("outer"):
            add_stat_value("nodes", 10)
            with record_pass("inner"):
                add_stat_value("nodes", 100)
    add_stat_value("nodes", 1000)
    run = Run(context)
    assert [entry["counters"] for entry in run.passes] == [{"nodes": 10}, {"nodes": 100}]
    assert run.bag["counters"] == aggregator.get_counters() == {"nodes": 111}


@pytest.mark.parametrize(
    ("aggregation", "expected"), [("SUM", 10), ("AVG", 2.5), ("MIN", -1), ("MAX", 6)]
)
def test_aggregation_covers_every_thread(aggregation, expected):
    with add_observer(aggregator := Aggregator()), ThreadPoolExecutor(1) as pool:
        for main_value, worker_value in (2, 6), (3, -1):
            add_stat_value("n", main_value)
            pool.submit(add_stat_value, "n", worker_value).result()
    aggregator.set_aggregation_type("n", AggregationType[aggregation])
    assert (aggregator.get_counter_value("n"), aggregator.get_counter_value("never")) == (
        expected,
        0,
    )


def test_non_integer_value_is_rejected_without_raising():
    with create_context(observers=[events := EventRecorder()]) as context:
        for value in 1.5, "3", None, True, 2.5:
            add_stat_value("n", value)
        record_duration_since("t", "yesterday")
    run = Run(context)
    assert (events.seen, run.bag["counters"], len(run.notification_texts)) == ([], {}, 5)


def test_any_integral_type_is_counted_and_sums_are_clamped():
    @numbers.Integral.register  # As NumPy's integers are.
    class CustomIntegral:
        def __int__(self):
            return 4

    with create_context() as context:
        add_stat_value("small", CustomIntegral())
        add_stat_value("huge \ud800", 10**30)
    assert Run(context).bag["counters"] == {"small": 4, "huge \\ud800": 2**63 - 1}


def test_duration_is_in_nanoseconds():
    with add_observer(aggregator := Aggregator()):
        start = time_point() - 5000
        record_duration_since("t", start)
        assert 5000 <= aggregator.get_counter_value("t") <= time_point() - start


def test_counts_from_finished_threads_are_not_lost():
    def add_values():
        with context:
            for _ in range(5000):
                add_stat_value("n")

    with create_context() as context, add_observer(aggregator := Aggregator()):
        for _ in range(2):
            threads = [threading.Thread(target=add_values) for _ in range(8)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
    assert Run(context).bag["counters"] == aggregator.get_counters() == {"n": 80_000}


def test_usage_is_dispatched_once_under_a_thread_race(name):
    def log_usage(index):
        barrier.wait()
        log_api_usage_once(LazyString(str, name) if index % 2 else name)

    barrier = threading.Barrier(16, timeout=10)
    with add_observer(events := EventRecorder()), ThreadPoolExecutor(16) as pool:
        list(pool.map(log_usage, range(16)))
    with add_observer(events):
        log_api_usage_once(name)
    assert events.seen == [("api", name)]


def test_unobserved_usage_is_not_formatted_and_can_be_dispatched_later(name):
    spy = Spy()
    log_api_usage_once(LazyString(spy))
    log_api_usage_once(name)
    with create_context(observers=[events := EventRecorder()]), ThreadPoolExecutor(1) as pool:
        pool.submit(log_api_usage_once, name).result()
        log_api_usage_once(name)
    assert (spy.calls, events.seen) == (0, [("api", name)])


def test_usage_is_printed_on_request_and_importing_prints_none(tmp_path):
    code = """
        from diagnostics.counters import log_api_usage_once
        for name in "export", "export", ["odd"]:
            log_api_usage_once(name)
    """
    process = run_script(tmp_path, code, DIAGNOSTICS_API_USAGE_STDERR="1")
    assert [line.rpartition(": ")[2] for line in process.stderr.splitlines()] == [
        "export",
        "['odd']",
    ]


@needs.posix
def test_forked_child_starts_from_zero(tmp_path):
    code = """
        from diagnostics.counters import *
        add_observer(aggregator := Aggregator())
        add_stat_value("n", 5)
        log_api_usage_once("api")
        if os.fork():
            os.wait()
        add_stat_value("n")
        log_api_usage_once("api")
        print(aggregator.get_counters())
    """
    process = run_script(tmp_path, code, DIAGNOSTICS_API_USAGE_STDERR="1")
    assert (process.stdout, process.stderr.count("api")) == ("{'n': 1}\n{'n': 6}\n", 2)
