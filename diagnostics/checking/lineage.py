"""Where each artifact of a run came from, so that it can be checked against its earliest source."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, override

import attrs

from diagnostics.checking.bisection import BisectionResult, StageRange, find_root_cause
from diagnostics.checking.comparison.verdicts import Inconclusive, Mismatch
from diagnostics.checking.driver import create_result, run_and_report, run_check
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.oracle import Oracle
from diagnostics.checking.programs import Sample
from diagnostics.checking.reporting import report_result, report_unchecked
from diagnostics.checking.results import CheckResult
from diagnostics.checking.stages import Stage, format_stage_range
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.storage.check_tally import get_tally

_MAX_ARTIFACTS = 32  # Each may retain a model.


class _Derivation(NamedTuple):
    stage: Stage[Any, Any]
    parent_key: Hashable
    pass_: Pass


class Lineage(RunState):
    """The stage and the parent of each artifact. The key of a file is a digest of its content."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._derivations: dict[Hashable, _Derivation] = {}

    def add(
        self, pass_: Pass, key: Hashable, stage: Stage[Any, Any], parent_key: Hashable = None
    ) -> None:
        """Record that `stage`, which ran as `pass_`, made the artifact `key` from `parent_key`.

        If `stage` has not been checked when the run ends, it gets a `not-checked` warning.
        """
        if key == parent_key:  # The stage changed nothing.
            return
        self._remove(key)
        self._derivations[key] = _Derivation(stage, parent_key, pass_)
        if len(self._derivations) > _MAX_ARTIFACTS:
            self._remove(next(iter(self._derivations)))

    def get_chain(self, key: Hashable) -> list[Stage[Any, Any]]:
        """Return the stages that led to the artifact `key`, earliest first."""
        stages: list[Stage[Any, Any]] = []
        while (derivation := self._derivations.get(key)) and derivation.stage not in stages:
            stages.insert(0, derivation.stage)
            key = derivation.parent_key
        return stages

    @override
    def finish_run(self) -> None:
        for derivation in self._derivations.values():
            self._report_if_unchecked(derivation)

    def _remove(self, key: Hashable) -> None:
        if (derivation := self._derivations.pop(key, None)) is not None:
            self._report_if_unchecked(derivation)

    def _report_if_unchecked(self, derivation: _Derivation) -> None:
        stage = derivation.stage
        if not stage.has_result:
            stage.has_result = True
            row = {"name": stage.name, "reference": stage.reference_name}
            get_tally(self.recorder).add_totals({"stages": [row]})
            reason = "the program never ran its result, so there were no real inputs"
            report_unchecked(derivation.pass_, reason, [stage.name])


class Chain[Inputs, Outputs](Stage[Inputs, Outputs]):
    """Consecutive substages, whose check can start from a later one if an earlier source fails."""

    def drop_source(self) -> Stage[Inputs, Outputs] | None:
        """Return the stage without its first substage, or None if no later source would help."""
        raise NotImplementedError

    def get_failing_names(self) -> Sequence[str]:
        """Return the rows of the coverage table that count a mismatch."""
        return [stage.name for stage in self.covered_stages]


class _Segment[Inputs, Outputs](Chain[Inputs, Outputs]):
    """Consecutive exact stages, which are compared end to end."""

    def __init__(self, stages: Sequence[Stage[Inputs, Outputs]]) -> None:
        super().__init__(stages[-1].name, stages[0].before, stages[-1].after, stages)
        self.reference_name = stages[0].reference_name
        self.output_name = stages[0].output_name

    @property
    @override
    def subject(self) -> str:
        return format_stage_range(self._substages[0].name, self._substages[-1].name)

    @property
    @override
    def pass_names(self) -> Sequence[str]:
        return [stage.name for stage in self._substages]

    @property
    @override
    def covered_stages(self) -> Sequence[Stage[Inputs, Outputs]]:
        return self._substages

    @override
    def drop_source(self) -> Stage[Inputs, Outputs]:
        remaining = self._substages[1:]
        return _Segment(remaining) if len(remaining) > 1 else remaining[0]

    @override
    def get_failing_names(self) -> Sequence[str]:
        failing_names = [stage.name for stage in self._substages if stage.has_failed]
        return failing_names or super().get_failing_names()

    @override
    def sample_weight_rounding(self, inputs: Inputs) -> Iterator[tuple[Outputs, Outputs]]:
        for stage in self._substages:
            yield from stage.sample_weight_rounding(inputs)

    @override
    def find_root_causes(
        self, oracle: Oracle[Inputs, Outputs]
    ) -> BisectionResult[Stage[Inputs, Outputs]]:
        """Find the failing link, and leave the search inside it to that stage."""
        links = [Stage(stage.name, stage.before, stage.after) for stage in self._substages]
        cause = find_root_cause(Stage(self.name, self.before, self.after, links), oracle.is_passing)
        first, last = self._substages[0], self._substages[-1]
        if cause.first in links:
            first, last = (self._substages[links.index(link)] for link in cause)
        elif self.after is not None and oracle.is_passing(self.after):
            first = last  # Only the host's own run was wrong.
        last.has_failed = True
        if first is last:
            return first.find_root_causes(oracle)
        return BisectionResult([StageRange(first, last)], None)

    @override
    def confirm(self, evidence: Any) -> Stage[Inputs, Outputs] | Inconclusive:
        return self._substages[-1].confirm(evidence)


def check_chain[Inputs, Outputs](
    pass_: Pass, stages: Sequence[Stage[Inputs, Outputs]], sample: Sample[Inputs, Outputs]
) -> list[CheckResult]:
    """Check `stages`, which led to the artifact that the host has run on `sample`, and report.

    Consecutive exact stages are compared end to end, and each lossy stage with its own input, so
    that its loss hides no fault of another stage. A stage that already has an error, or has lost
    its source, ends the comparison of what precedes it. All programs must accept the inputs of
    `sample`.
    """
    results = []
    for segment in _split_chain(stages):
        is_observed = segment[-1] is stages[-1]
        samples = [sample if is_observed else attrs.evolve(sample, actual=None)]
        if len(segment) == 1:
            results.append(run_and_report(pass_, segment[0], samples))
        else:
            results += check_earliest_source(pass_, _Segment(segment), samples.copy)
    return results


def check_earliest_source[Inputs, Outputs](
    pass_: Pass,
    stage: Stage[Inputs, Outputs],
    create_samples: Callable[[], Sequence[Sample[Inputs, Outputs]]],
) -> list[CheckResult]:
    """Check a `Chain` against its earliest source that gives a verdict, and report each attempt.

    The substages before that source are reported as unchecked. `create_samples` is called for each
    source, and raises `CheckSkippedError` if that cannot run.
    """
    try:
        result = run_check(pass_, stage, create_samples())
    except CheckSkippedError as error:
        result = create_result(stage, Inconclusive(str(error)))
    remainder = None
    if isinstance(stage, Chain) and isinstance(result.verdict, Mismatch):
        result.stage_names = stage.get_failing_names()
    elif isinstance(stage, Chain) and isinstance(result.verdict, Inconclusive):
        remainder = stage.drop_source()
    if remainder is not None:
        result.stage_names, result.pass_names = result.stage_names[:1], result.pass_names[:1]
    report_result(pass_, result)
    return [result, *(check_earliest_source(pass_, remainder, create_samples) if remainder else ())]


def get_coverage_rows(stages: Sequence[Stage[Any, Any]]) -> list[tuple[str, str]]:
    """Return the name and the reference of each row in which `check_chain` counts a call."""
    segments = _split_chain(stages)
    return [(stage.name, segment[0].reference_name) for segment in segments for stage in segment]


def _split_chain[Inputs, Outputs](
    stages: Sequence[Stage[Inputs, Outputs]],
) -> list[list[Stage[Inputs, Outputs]]]:
    segments: list[list[Stage[Inputs, Outputs]]] = []
    skipped = [stage for stage in stages if stage.has_failed or not stage.refresh()]
    groups = itertools.groupby(stages, lambda stage: stage in skipped or stage.is_lossy)
    for is_separate, group in groups:
        if is_separate:
            segments += [[stage] for stage in group if stage not in skipped]
        else:
            segments.append(list(group))
    return segments
