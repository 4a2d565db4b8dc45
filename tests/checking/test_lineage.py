"""Chains of toy stages, and the sampling of calls."""

import time

import attrs
import pytest

from diagnostics.checking import (
    CallSampler,
    CheckSkippedError,
    InputOrigin,
    Lineage,
    Program,
    Sample,
    Stage,
    check_chain,
)
from diagnostics.core.recorder import get_recorder
from diagnostics.instrumentation import Pass
from tests.support import needs
from tests.support.recorded import Run, create_context

np = needs.require_module("numpy")
INPUTS = np.float32([[1, 2, 3, 4]])


@attrs.frozen
class Shift(Program):
    offset: float | None

    def run(self, inputs):
        if self.offset is None:
            raise CheckSkippedError("it cannot be run")
        return inputs + np.float32(self.offset)


def run_chain(*offsets, lossy_name=None, run_count=1):
    """Return the log of stages 'a', 'b', ... between programs with these `offsets`."""
    with (
        create_context() as context,
        (pass_ := Pass.from_location(get_recorder(context), "run", None)),
    ):
        lineage = pass_.recorder.get_state(Lineage)
        for index, name in enumerate("abc"[: len(offsets) - 1]):
            stage = Stage(name, Shift(offsets[index]), Shift(offsets[index + 1]))
            stage.is_step, stage.min_cosine = True, 0.9 if name == lossy_name else None
            lineage.add(pass_, index + 1, stage, index)
        for _ in range(run_count):
            sample = Sample(INPUTS, InputOrigin.CALL, actual=Shift(offsets[-1]).run(INPUTS))
            check_chain(pass_, lineage.get_chain(len(offsets) - 1), sample)
    return Run(context)


def get_rows(run):
    return {row["name"]: row for row in run.bag["checks"]["stages"]}


def test_stage_that_has_lost_its_source_is_left_out_of_the_chain():
    stages = [Stage("a", Shift(0), Shift(1)), Stage("b", Shift(1), Shift(1))]
    stages[0].refresh = lambda: False
    with (
        create_context() as context,
        (pass_ := Pass.from_location(get_recorder(context), "run", None)),
    ):
        check_chain(pass_, stages, Sample(INPUTS, InputOrigin.CALL, actual=INPUTS + 1))
    run = Run(context)
    assert (run.results, list(get_rows(run))) == ([], ["b"])


def test_one_comparison_covers_every_stage_of_a_correct_chain():
    run = run_chain(0, 0, 0, 0)
    assert (run.results, run.bag["checks"]["agreed"]) == ([], 1)
    assert [row["checked"] for row in get_rows(run).values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("offsets", "name"), [((0, 1, 1, 1), "a"), ((0, 0, 1, 1), "b"), ((0, 0, 0, 1), "c")]
)
def test_fault_is_attributed_to_its_stage_once(offsets, name):
    run = run_chain(*offsets, run_count=2)
    assert run.only_result["properties"]["culprit"] == name
    assert [key for key, row in get_rows(run).items() if row.get("differed")] == [name]


def test_loss_of_a_lossy_stage_is_measured_and_hides_no_other_fault():
    assert 0.99 < get_rows(run_chain(0, 0, 0.5, 0.5, lossy_name="b"))["b"]["cosine"] < 1
    assert run_chain(0, 0, 0.5, 0.51, lossy_name="b").only_result["properties"]["culprit"] == "c"
    assert run_chain(0, 0, -3, -3, lossy_name="b").only_result["properties"]["minCosine"] == 0.9


def test_ancestor_that_cannot_be_run_is_named_and_the_rest_is_checked():
    run = run_chain(None, 0, 0, 0)
    assert run.only_result["properties"]["passes"] == ["a"]
    assert {name: row["checked"] for name, row in get_rows(run).items()} == {"a": 0, "b": 1, "c": 1}


def test_stage_whose_result_never_ran_is_named():
    [warning] = [r for r in run_chain(0, 0, run_count=0).results if r["ruleId"] == "DIAG007"]
    assert warning["properties"]["passes"] == ["a"]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("first", [1]), ("sampled", [1, 2, 4, 8, 11, 16]), ("all", list(range(1, 21)))],
)
def test_mode_selects_the_calls_and_the_rest_are_counted(mode, expected):
    with create_context() as context:
        sampler = CallSampler(get_recorder(context), "f", "eager", mode)
        selected = [count for count in range(1, 21) if sampler.should_check(count > 10)]
        rows = Run(context).bag.get("checks", {}).get("stages", [])
    assert selected == expected
    assert sum(row["total"] for row in rows) == 20 - len(expected)


def test_check_is_deferred_until_the_time_budget_allows_it(monkeypatch):
    with create_context() as context:
        now_ns = time.perf_counter_ns()
        monkeypatch.setattr("diagnostics.checking.sampling.perf_counter_ns", lambda: now_ns)
        sampler, selected = CallSampler(get_recorder(context), "f", "eager", "sampled"), []
        for count in range(1, 200):
            now_ns += 10**9
            if sampler.should_check():
                with sampler.measure_check():
                    now_ns += 5 * 10**9
                selected.append(count)
    assert selected == [1, 2, 4, 50, 100, 150]
