"""Bisection: which stage, and which step inside it, turned a passing program into a failing one.

It knows a program only through a predicate: passing, failing or inconclusive. It bisects the stages
by the programs that were stored as they ran, descends into the failing stage, and finally bisects
that stage's steps by rerunning it with a prefix of them. Inconclusive programs are skipped, so the
result may be a range of stages.

One fault may hide another. So the whole pipeline is rerun without each root cause, and the search
continues until a run passes. That run also verifies the workaround.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

# True for a passing program, False for a failing one, and None if the result is inconclusive.
type Predicate[Subject] = Callable[[Subject], bool | None]

_MAX_ROOT_CAUSES = 8
_MAX_INCONCLUSIVE = 32
_MIN_STEPS_TO_GUESS = 9  # Bisecting fewer costs less than a guess may.


class Bisectable(Protocol):
    """The part of `Stage` that the search uses. An unknown program is None."""

    name: str

    @property
    def before(self) -> Any: ...
    @property
    def after(self) -> Any: ...
    def get_substages(self) -> Sequence[Self]: ...
    def get_steps(self) -> Sequence[Self]: ...
    def guess_steps(self) -> Iterable[int]: ...
    def run_without(self, names: Collection[str]) -> Self | None: ...


class StageRange[S](NamedTuple):
    """`first.before` passes, `last.after` fails, and every program between is inconclusive."""

    first: S
    last: S

    @property
    def is_exact(self) -> bool:
        return self.first is self.last


class BisectionResult[S](NamedTuple):
    root_causes: list[StageRange[S]]
    skipped_names: list[str] | None
    """The steps without which the pipeline was seen to pass; None if it never passed."""


def find_root_causes[S: Bisectable](root: S, is_passing: Predicate[Any]) -> BisectionResult[S]:
    """Return every fault in `root`, which goes from a passing program to a failing one."""
    first_cause = find_root_cause(root, is_passing)
    causes, latest_cause = {first_cause.first.name: first_cause}, first_cause
    while latest_cause.is_exact and (rerun := root.run_without(causes.keys())) is not None:
        verdict = _evaluate_predicate(is_passing, rerun.after)
        if verdict:
            # The last one is necessary, or the search would have ended before it.
            for name in list(causes)[:-1]:
                reduced = root.run_without(causes.keys() - {name})
                if reduced is not None and _evaluate_predicate(is_passing, reduced.after):
                    del causes[name]
            return BisectionResult(list(causes.values()), list(causes))
        if verdict is None or len(causes) == _MAX_ROOT_CAUSES:
            break
        latest_cause = find_root_cause(rerun, is_passing)
        if latest_cause.first.name in causes or latest_cause.first is rerun:
            break
        causes[latest_cause.first.name] = latest_cause
    # Any later fault was seen only in a run that skipping steps may have invalidated.
    return BisectionResult([first_cause], None)


def find_root_cause[S: Bisectable](stage: S, is_passing: Predicate[Any]) -> StageRange[S]:
    """Return the innermost part of `stage` that makes the program fail, or else `stage` itself."""
    if (failing_range := _bisect_stages(stage.get_substages(), is_passing)) is not None:
        return (
            find_root_cause(failing_range.first, is_passing)
            if failing_range.is_exact
            else failing_range
        )
    return _bisect_steps(stage, is_passing) or StageRange(stage, stage)


def bisect_range(
    low: int, high: int, predicate: Predicate[int], guesses: Iterable[int] = ()
) -> tuple[int, int]:
    """Bisect between the passing index `low` and the failing index `high`; return the final pair.

    The endpoints are not evaluated. The indexes in `guesses` are tried first. Indexes for which
    `predicate` returns None are skipped, and the search stops at a long run of them.
    """
    remaining_guesses = iter(guesses)
    inconclusive: set[int] = set()
    while len(skipped := sorted(n for n in inconclusive if low < n < high)) < _MAX_INCONCLUSIVE:
        # Inconclusive indexes come in runs, so take the middle of the widest gap between them.
        gaps = itertools.pairwise([low, *skipped, high])
        start, end = max(gaps, key=lambda gap: gap[1] - gap[0])
        if end - start < 2:
            break
        untried = (n for n in remaining_guesses if low < n < high and n not in inconclusive)
        index = next(untried, (start + end + 1) // 2)
        match predicate(index):
            case True:
                low = index
            case False:
                high = index
            case None:
                inconclusive.add(index)
    return low, high


def minimize[T](
    items: Sequence[T], predicate: Callable[[list[T]], bool], max_attempts: int | None = None
) -> list[T]:
    """Return a small nonempty subset of `items` for which `predicate` is still true.

    This is delta debugging: it removes ever shorter runs of items. `predicate` is assumed to be
    true of all `items`. Unless `max_attempts` is reached, no item of the result is removable.
    """
    retained, attempt_count = list(items), 0
    run_length = len(retained) // 2
    while run_length:
        start, previous_count = 0, len(retained)
        while start < len(retained):
            if attempt_count == max_attempts:
                return retained
            candidate = retained[:start] + retained[start + run_length :]
            attempt_count += bool(candidate)
            if candidate and predicate(candidate):
                retained = candidate
            else:
                start += run_length
        needs_final_round = 1 < len(retained) < previous_count or run_length > 1
        run_length = min(run_length, len(retained)) // 2 or int(needs_final_round)
    return retained


def _bisect_stages[S: Bisectable](
    stages: Sequence[S], is_passing: Predicate[Any]
) -> StageRange[S] | None:
    """Return None if the fault was introduced before, between or after `stages`."""
    changing = [stage for stage in stages if stage.before is None or stage.before != stage.after]
    programs = [program for stage in changing for program in (stage.before, stage.after)]

    def is_passing_at(index: int) -> bool | None:
        return _evaluate_predicate(is_passing, programs[index])

    low = -1
    while True:
        low, high = bisect_range(low, len(programs), is_passing_at)
        # A later stage may undo the change, as when one transposes and the next compensates.
        later = (high + 2**power for power in range(len(programs).bit_length()))
        recovered = next((n for n in later if n < len(programs) and is_passing_at(n)), None)
        if recovered is None:
            break
        low = recovered
    # An even index is a stage's input, so these stages lie entirely between the two programs.
    candidates = changing[(low + 1) // 2 : (high + 1) // 2]
    if not candidates or low < 0 or high == len(programs):
        return None
    is_single_stage = low % 2 == 0 and high == low + 1
    if is_single_stage or len(candidates) > 1:
        return StageRange(candidates[0], candidates[-1])
    return None


def _bisect_steps[S: Bisectable](stage: S, is_passing: Predicate[Any]) -> StageRange[S] | None:
    """Bisect the steps of `stage`. Return None unless one step turns a passing program into a
    failing one.
    """
    steps = stage.get_steps()

    def is_prefix_passing(step_count: int) -> bool | None:
        return _evaluate_predicate(is_passing, steps[step_count].before)

    likely_indexes = stage.guess_steps() if len(steps) >= _MIN_STEPS_TO_GUESS else ()
    guesses = (count for index in likely_indexes for count in (index, index + 1))
    low, high = bisect_range(-1, len(steps), is_prefix_passing, guesses)
    # The upper endpoint was assumed to fail, but a stage need not behave the same when it is rerun.
    if low < 0 or high != low + 1 or _evaluate_predicate(is_passing, steps[low].after) is not False:
        return None
    return StageRange(steps[low], steps[low])


def _evaluate_predicate(is_passing: Predicate[Any], program: Any) -> bool | None:
    return None if program is None else is_passing(program)
