import json
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from tests.support.views import (
    create_failed_export_log,
    create_log,
    create_pass,
    create_run,
    run_show,
)


def get_trace_events(capsys, content, phase):
    trace = json.loads(run_show(capsys, content, "--format", "trace"))
    return [event for event in trace["traceEvents"] if event["ph"] == phase]


def test_passes_are_slices_in_microseconds(capsys):
    fold = get_trace_events(capsys, create_failed_export_log(), "X")[1]
    assert (fold["name"], fold["ts"], fold["dur"]) == ("fold", 1000, 30_000)
    assert fold["args"] == {"status": "ok", "changed": True, "counters": {"folded": 7}}


def test_diagnostics_are_instants_on_their_thread(capsys):
    (error,) = [
        event
        for event in get_trace_events(capsys, create_failed_export_log(), "i")
        if event["name"] == "error EX001"
    ]
    assert (error["ts"], error["s"]) == (90_000, "t")
    assert error["tid"] == get_trace_events(capsys, create_failed_export_log(), "X")[-1]["tid"]
    assert error["args"]["location"] == "model.py:12:16"


def test_counter_track_accumulates_to_the_run_total(capsys):
    points = [
        (event["ts"], event["args"]["total"])
        for event in get_trace_events(capsys, create_failed_export_log(), "C")
    ]
    assert points == [(0, 0), (31_000, 7), (100_000, 1207)]


def test_ranks_share_one_clock_and_are_distinct_despite_equal_process_ids(capsys):
    lanes = [{"processId": 7, "thread": "MainThread"}]
    late = create_run(
        [], [create_pass("late", 1)], start="2026-01-01T00:00:02.5Z", rank=1, lanes=lanes
    )
    content = create_log(late, create_run([], [create_pass("early", 1)], rank=0, lanes=lanes))
    slices = {event["name"]: event for event in get_trace_events(capsys, content, "X")}
    assert slices["late"]["ts"] - slices["early"]["ts"] == 2_500_000
    metadata = get_trace_events(capsys, content, "M")
    names = {
        event["pid"]: event["args"]["name"] for event in metadata if event["name"] == "process_name"
    }
    assert names[slices["late"]["pid"]] == "rank 1 · pid 7"
    assert names[slices["early"]["pid"]] == "rank 0 · pid 7"


def test_names_are_utf8_because_perfetto_does_not_decode_escapes(capsys):
    assert "größe" in run_show(
        capsys, create_log(create_run([], [create_pass("größe")])), "--format", "trace"
    )


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, 9)), max_size=10))
def test_slices_of_a_thread_nest_for_arbitrarily_overlapping_passes(capsys, spans):
    passes = [
        create_pass("p", start, length, **({"parent": parent} if parent < index else {}))
        for index, (start, length, parent) in enumerate(spans)
    ]
    slices = get_trace_events(capsys, create_log(create_run([], passes)), "X")
    assert len(slices) == len(passes)
    for first, second in combinations(slices, 2):
        first_end, second_end = first["ts"] + first["dur"], second["ts"] + second["dur"]
        assert (
            first["tid"] != second["tid"] or not first["ts"] < second["ts"] < first_end < second_end
        )
