"""The oracle and the error ratio, on toy programs whose rounding error is synthetic."""

import collections
import itertools
import math
import tracemalloc

import pytest

from diagnostics.checking import (
    Aspect,
    CheckSkippedError,
    Inconclusive,
    InputOrigin,
    Match,
    Mismatch,
    NoReferenceError,
    Oracle,
    PreciseOutputs,
    Program,
    ProgramError,
    Sample,
    Tolerance,
)
from tests.support import needs

np = needs.require_module("numpy")
EXACT = np.random.default_rng(0).standard_normal((64, 256))


class Function(Program):
    def __init__(self, function):
        self.function = function

    def run(self, inputs):
        return self.function(inputs)


class Noisy(Program):
    """Returns `exact` with an additive error of `noise`, which `seed` determines."""

    def __init__(self, exact, noise, seed=0, alternatives=(), has_precise=True):
        self.exact, self.noise, self.seed = np.asarray(exact), noise, seed
        self.alternatives, self.has_precise = alternatives, has_precise
        self.calls = collections.Counter()

    def add_noise(self, seed):
        errors = np.random.default_rng([1, self.seed, seed]).standard_normal(self.exact.shape)
        return (self.exact + self.noise * errors).astype("float32")

    def run(self, inputs):
        self.calls["run"] += 1
        return self.add_noise(0)

    def run_precise(self, inputs):
        self.calls["run_precise"] += 1
        return PreciseOutputs(self.exact, True) if self.has_precise else None

    def run_perturbed(self, inputs, seed):
        self.calls["run_perturbed"] += 1
        return self.add_noise(seed), self.exact

    def run_alternatives(self, inputs, actual):
        return self.alternatives


def create_oracle(source, *inputs, origin=InputOrigin.SUPPLIED, **keywords):
    return Oracle(source, [Sample(value, origin) for value in inputs or [None]], **keywords)


def evaluate_noisy(exact, noise, transformed_exact, seed=1):
    transformed = Noisy(transformed_exact, noise, seed, has_precise=False)
    return create_oracle(Noisy(exact, noise)).evaluate(transformed)


def create_raising(error):
    def raise_error(inputs):
        raise error

    return Function(raise_error)


def test_close_outputs_need_no_reference():
    source, transformed = Noisy(EXACT, 1e-7), Noisy(EXACT, 1e-7, seed=1)
    oracle = create_oracle(source, 1, 2)
    assert oracle.evaluate(transformed).sample_count == 2
    assert oracle.is_passing(transformed)
    assert source.calls == transformed.calls == {"run": 2}


def test_match_states_a_threshold_at_which_a_fault_is_reported():
    match = evaluate_noisy(EXACT, 0.01, EXACT)
    assert match.error == pytest.approx(0.01, rel=0.05)
    assert match.threshold == pytest.approx(0.0143, rel=0.05)
    assert isinstance(evaluate_noisy(EXACT, 0.01, EXACT * (1 + match.threshold)), Mismatch)
    assert isinstance(evaluate_noisy(EXACT, 0.01, EXACT * (1 + match.threshold / 2)), Match)


@pytest.mark.parametrize(
    ("index", "offset", "scope"),
    [
        (np.s_[:, 7], 0.08, "index 7 of axis 1"),
        (np.s_[5], 0.05, "index 5 of axis 0"),
        (np.s_[5, 7], 0.3, "this element"),
    ],
)
def test_error_in_one_channel_or_element_is_detected(index, offset, scope):
    faulty = EXACT.copy()
    faulty[index] += offset
    assert evaluate_noisy(EXACT, 0.01, faulty).violation.scope == scope


def test_noise_of_large_columns_hides_no_change_in_a_small_one():
    scales = np.where(np.arange(256) == 7, 1e-3, 1)
    exact = EXACT * scales
    assert isinstance(evaluate_noisy(exact, 0.01 * scales, exact), Match)
    faulty = np.where(scales < 1, 1.5 * exact, exact)
    assert evaluate_noisy(exact, 0.01 * scales, faulty).violation.scope == "index 7 of axis 1"


@pytest.mark.parametrize("depth", [-1e4, -1e9])
def test_noise_of_a_mask_widens_no_tolerance(depth):
    mask = np.where(np.arange(256) > 20, depth, 0)
    noise = 1e-3 * (1 + np.abs(mask))
    assert isinstance(evaluate_noisy(EXACT + mask, noise, EXACT + mask), Match)
    assert isinstance(evaluate_noisy(EXACT + mask, noise, 1.01 * EXACT + mask), Mismatch)


@pytest.mark.parametrize("size", [1, 2, 5, 30, 300])
def test_few_elements_give_no_false_positive_and_still_show_a_fault(size):
    exact = np.ones(size)
    for seed in range(60):
        oracle = create_oracle(Noisy(exact, 1e-3, 2 * seed))
        assert oracle.is_passing(Noisy(exact, 1e-3, 2 * seed + 1, has_precise=False))
        assert not oracle.is_passing(Noisy(exact * 1.05, 1e-3, 2 * seed + 1))


def test_source_that_is_exact_by_chance_gives_no_false_positive():
    source = Noisy([0.0], 1e-3)
    source.run = lambda inputs: np.float32([0])
    transformed = Noisy([0.0], 1e-3, seed=1, has_precise=False)
    assert not isinstance(create_oracle(source).evaluate(transformed), Mismatch)


def test_rounding_that_would_hide_a_large_error_is_inconclusive():
    assert isinstance(evaluate_noisy(EXACT, 0.2, EXACT), Inconclusive)


def test_tolerance_of_a_mathematically_zero_output_is_its_noise():
    assert isinstance(evaluate_noisy(0 * EXACT, 1e-3, 0 * EXACT), Match)
    assert isinstance(evaluate_noisy(0 * EXACT, 1e-3, 0.1 * EXACT), Mismatch)


def test_more_rounding_passes_only_if_the_program_is_correct_in_higher_precision():
    oracle = create_oracle(Noisy(EXACT, 1e-3))
    assert oracle.is_passing(Noisy(EXACT, 4e-3, 1))
    assert not oracle.is_passing(Noisy(EXACT, 4e-3, 1, has_precise=False))
    assert not oracle.is_passing(Noisy(EXACT * 1.003, 1e-3, 1))
    assert not oracle.is_passing(Noisy(EXACT, 5e-2, 1))


def test_ambiguity_widens_only_the_tolerance_of_dependent_elements():
    flipped, other = EXACT.copy(), EXACT.copy()
    flipped[0, 0] += 1
    other[0, 1] += 1
    oracle = create_oracle(Noisy(EXACT, 0, alternatives=[flipped.astype("float32")]))
    assert oracle.is_passing(Noisy(flipped, 0))
    assert not oracle.is_passing(Noisy(other, 0))
    assert not oracle.is_passing(Noisy(flipped * 1.001, 0))


def test_explicit_tolerance_replaces_the_error_ratio():
    source, transformed = Noisy(EXACT, 0.01), Noisy(EXACT, 0.01, 1)
    assert not create_oracle(source, tolerance=Tolerance(atol=0.01)).is_passing(transformed)
    assert create_oracle(source, tolerance=Tolerance(atol=0.1)).is_passing(transformed)
    assert not source.calls["run_precise"]


def test_mismatch_is_the_worst_of_all_samples():
    mismatch = create_oracle(Function(float), 1, 5, 2).evaluate(Function(lambda x: x * 2.0))
    assert (mismatch.sample_index, mismatch.absolute_error) == (1, 5)


def test_failure_of_the_program_is_a_mismatch_and_any_other_is_inconclusive():
    oracle = create_oracle(Function(float), 1)
    assert oracle.evaluate(create_raising(ProgramError("hangs"))).aspect is Aspect.FAILURE
    assert oracle.evaluate(create_raising(CheckSkippedError("no GPU"))) == Inconclusive("no GPU")


def test_nondeterministic_source_is_inconclusive():
    counter = itertools.count()
    oracle = create_oracle(Function(lambda x: next(counter)))
    assert oracle.is_passing(Function(lambda x: -1)) is None


def test_non_finite_outputs_prove_nothing_unless_the_inputs_are_real():
    assert create_oracle(Function(float), math.nan).is_passing(Function(float)) is None
    assert create_oracle(Function(float), math.nan, 1).is_passing(Function(float))
    oracle = create_oracle(Function(float), math.nan, origin=InputOrigin.CALL)
    assert oracle.is_passing(Function(float))


def test_output_too_large_to_compare_is_inconclusive(monkeypatch):
    monkeypatch.setattr("diagnostics.checking.isolation.memory._get_available_bytes", lambda: 2**22)
    exact = np.ones(2**19)
    verdict = create_oracle(Noisy(exact, 1e-3)).evaluate(Noisy(exact, 1e-3, seed=1))
    assert "of the free memory" in verdict.reason


@pytest.mark.parametrize(("outlier", "verdict_type"), [(0, Inconclusive), (3, Mismatch)])
def test_tail_of_a_large_rounding_error_is_no_mismatch_without_a_reference(outlier, verdict_type):
    class WithoutReference(Noisy):
        def run_precise(self, inputs):
            raise NoReferenceError("no memory", has_narrow_floats=True)

    changed = EXACT.copy()
    changed.flat[np.abs(EXACT).argmin()] += outlier
    verdict = create_oracle(WithoutReference(EXACT, 0.07)).evaluate(Noisy(changed, 0.07, seed=1))
    assert type(verdict) is verdict_type


@pytest.mark.parametrize("fault", [np.s_[:0], np.s_[:], np.s_[:, 200], np.s_[40], np.s_[50, 130]])
def test_verdict_does_not_depend_on_the_block_size(monkeypatch, fault):
    def summarize_verdict():
        verdict = evaluate_noisy(EXACT, 1e-3, changed)
        if isinstance(verdict, Match):
            return [verdict.error, verdict.threshold, verdict.max_difference]
        violation = verdict.violation
        return [repr(verdict.path), violation.scope, violation.error, violation.tolerance]

    changed = EXACT.copy()
    changed[fault] += 0.05 if changed[fault].size == 1 else 0.007
    expected = summarize_verdict()
    monkeypatch.setattr("diagnostics.checking.comparison.blocks._MAX_BLOCK_ELEMENTS", 100)
    assert summarize_verdict() == pytest.approx(expected)
    assert isinstance(expected[0], str) == bool(changed[fault].size)


def test_error_ratio_needs_few_bytes_per_element():
    exact = np.random.default_rng(0).standard_normal((2048, 1024))
    source, actual = Noisy(exact, 1e-3), Noisy(exact, 1e-3, seed=1).run(None)
    oracle = create_oracle(source)
    tracemalloc.start()
    try:
        verdict = oracle.evaluate(Function(lambda inputs: actual))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(verdict, Match)
    assert peak_bytes < 10 * exact.size
