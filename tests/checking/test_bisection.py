"""Bisection of toy stages. A program is the set of the names of the stages applied to it."""

from hypothesis import given
from hypothesis import strategies as st

from diagnostics.checking import Stage, bisect_range, find_root_cause, find_root_causes, minimize

PASSING = frozenset()


def is_passing(program):
    return None if "opaque" in program else not any(n.startswith("bad") for n in program)


class Pipeline(Stage):
    """Each of `names` is added to the program, and `-name` removes that name again."""

    def __init__(self, names, as_steps=False, guesses=()):
        self.names, self.as_steps, self.guesses = names, as_steps, guesses
        program, self.stages = PASSING, []
        for name in names:
            changed = program - {name[1:]} if name[0] == "-" else program | {name}
            self.stages.append(Stage(name, program, changed))
            program = changed
        super().__init__("all", PASSING, program, () if as_steps else self.stages)

    def get_steps(self):
        return self.stages if self.as_steps else ()

    def guess_steps(self):
        return self.guesses

    def run_without(self, names):
        return Pipeline([name for name in self.names if name not in names], self.as_steps)


def get_names(cause):
    return cause.first.name, cause.last.name


@given(st.integers(1, 300), st.data())
def test_bisect_range_finds_the_boundary_in_logarithmic_time(size, data):
    first_failing, evaluated = data.draw(st.integers(1, size)), []
    assert bisect_range(0, size, lambda n: evaluated.append(n) or n < first_failing) == (
        first_failing - 1,
        first_failing,
    )
    assert len(evaluated) <= size.bit_length()


@given(st.integers(1, 30), st.sets(st.integers(1, 29)), st.lists(st.integers(-5, 40)))
def test_bisect_range_skips_inconclusive_indexes_with_any_guesses(
    first_failing, inconclusive, guesses
):
    low, high = bisect_range(
        0, 30, lambda n: None if n in inconclusive else n < first_failing, guesses
    )
    assert low < first_failing <= high
    assert set(range(low + 1, high)) <= inconclusive
    assert not {low, high} & inconclusive


def test_bisect_range_skips_a_long_inconclusive_run():
    evaluated = []
    result = bisect_range(
        0, 10_000, lambda n: evaluated.append(n) or (None if n < 8000 else n < 9000)
    )
    assert (result, len(evaluated) < 25) == ((8999, 9000), True)


@given(st.lists(st.booleans(), min_size=1, max_size=7).filter(any), st.booleans())
def test_root_causes_are_exactly_the_failing_stages(is_bad_flags, as_steps):
    names = [f"{'bad' if is_bad else 'good'}{n}" for n, is_bad in enumerate(is_bad_flags)]
    result = find_root_causes(Pipeline(names, as_steps), is_passing)
    bad = [name for name in names if name.startswith("bad")]
    assert [get_names(cause) for cause in result.root_causes] == [(name, name) for name in bad]
    assert result.skipped_names == bad


@given(st.integers(0, 20))
def test_change_that_the_next_stage_reverts_is_not_a_root_cause(index):
    names = [f"good{n}" for n in range(20)]
    names[index:index] = "bad-layout", "-bad-layout"
    assert find_root_cause(Pipeline([*names, "bad"]), is_passing).first.name == "bad"


def test_inconclusive_stages_are_reported_as_a_range():
    result = find_root_causes(Pipeline(["a", "opaque", "bad", "-opaque", "z"]), is_passing)
    assert ([*map(get_names, result.root_causes)], result.skipped_names) == (
        [("opaque", "-opaque")],
        None,
    )


def test_regression_between_substages_is_attributed_to_their_parent():
    a, bad = frozenset("a"), frozenset(["a", "bad"])
    inner = [Stage("first", PASSING, a), Stage("second", bad, bad | {"z"})]
    for substages in inner, inner[:1], inner[1:]:
        assert (
            find_root_cause(Stage("outer", PASSING, bad, substages), is_passing).first.name
            == "outer"
        )


def test_regression_before_a_substage_without_input_is_attributed_to_the_parent():
    a, bad = frozenset("a"), frozenset(["bad"])
    inner = [Stage("first", PASSING, a), Stage("second", None, bad)]
    assert find_root_cause(Stage("outer", PASSING, bad, inner), is_passing).first.name == "outer"


def test_step_next_to_an_inconclusive_step_is_not_reported():
    stage = Pipeline(["a", "bad", "z"], as_steps=True)
    stage.stages[2] = Stage("z", frozenset(["opaque"]), stage.after)
    assert find_root_cause(stage, is_passing).first is stage


def test_innermost_stage_is_reported_without_an_unverified_workaround():
    middle = Pipeline(["a", "bad", "c"])
    result = find_root_causes(Stage("outer", PASSING, middle.after, [middle]), is_passing)
    assert (get_names(result.root_causes[0]), result.skipped_names) == (("bad", "bad"), None)


def test_first_root_cause_is_dropped_if_it_passes_without_the_second():
    def is_pair_passing(program):
        return not ({"x", "y"} <= program or {"x", "z"} <= program)

    class Reordering(Pipeline):
        def run_without(self, names):
            return Pipeline([name for name in ("z", "x", "y") if name not in names])

    result = find_root_causes(Reordering(["x", "y", "z"]), is_pair_passing)
    assert result.skipped_names == ["x"]


def test_steps_of_a_nondeterministic_stage_are_not_reported():
    stage = Pipeline(["a", "b"], as_steps=True)
    assert find_root_cause(stage, lambda program: True).first is stage


def test_correct_guess_avoids_bisection():
    names, evaluated = [f"good{n}" for n in range(1000)], []
    names[123] = "bad"
    result = find_root_cause(
        Pipeline(names, True, [123]), lambda p: evaluated.append(p) or is_passing(p)
    )
    assert (result.first.name, len(evaluated)) == ("bad", 3)


@given(st.integers(1, 60), st.sets(st.integers(0, 59), min_size=1, max_size=4))
def test_minimize_returns_exactly_the_required_items(size, required):
    items = sorted({*range(size), *required})
    assert minimize(items, lambda subset: required <= set(subset)) == sorted(required)


def test_minimize_stops_at_max_attempts():
    candidates = []
    assert len(minimize(range(100), candidates.append, max_attempts=7)) == 100
    assert len(candidates) == 7
