"""The oracle: whether a program computes what a source program does, on a list of samples."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from diagnostics.checking.baseline import Baseline, RoundingSampler
from diagnostics.checking.comparison.similarity import combine_similarities
from diagnostics.checking.comparison.structure import compare, select_worst
from diagnostics.checking.comparison.tolerances import DEFAULT_TOLERANCE, Tolerance
from diagnostics.checking.comparison.verdicts import (
    MAX_THRESHOLD,
    Aspect,
    Inconclusive,
    Match,
    Mismatch,
    Verdict,
)
from diagnostics.checking.errors import CheckSkippedError, ProgramError
from diagnostics.checking.programs import InputOrigin, OutputStream, Program, Sample, run_or_fail
from diagnostics.checking.streaming import compare_stream

type Comparator = Callable[[Any, Any], Verdict]


class Oracle[Inputs, Outputs]:
    """Compares programs with `source`. The constructor raises `CheckSkippedError` if that fails.

    `min_cosine` selects the criterion of a lossy stage, and `comparator` replaces all criteria.
    """

    def __init__(
        self,
        source: Program[Inputs, Outputs],
        samples: Sequence[Sample[Inputs, Outputs]],
        tolerance: Tolerance = DEFAULT_TOLERANCE,
        *,
        min_cosine: float | None = None,
        comparator: Comparator | None = None,
        sample_weight_rounding: RoundingSampler = lambda inputs: (),
    ) -> None:
        self.source = source
        self.samples = samples
        self.tolerance = tolerance
        self.min_cosine = min_cosine
        self._comparator = comparator
        self._sample_weight_rounding = sample_weight_rounding
        self._verdicts: dict[Program[Inputs, Outputs], Verdict] = {}
        self._baselines: dict[int, Baseline[Inputs, Outputs]] = {}
        # Those of the streamed outputs that differed, by sample index and keys.
        self._partial_baselines: dict[object, Baseline[Inputs, Outputs]] = {}
        for index in range(len(samples)):
            if self._open_stream(index) is None:
                self._get_baseline(index)

    def get_expected(self, sample_index: int) -> Outputs:
        return self._get_baseline(sample_index).expected

    def evaluate(self, program: Program[Inputs, Outputs]) -> Verdict:
        """Run `program` on every sample, once, and return the combined verdict."""
        if program not in self._verdicts:
            self._verdicts[program] = self._evaluate_samples(program, uses_actual=False)
        return self._verdicts[program]

    def evaluate_observed(self, program: Program[Inputs, Outputs]) -> Verdict:
        """Like `evaluate`, but take the outputs from `Sample.actual` wherever the host has them."""
        if all(sample.actual is None for sample in self.samples):
            return self.evaluate(program)
        return self._evaluate_samples(program, uses_actual=True)

    def is_passing(self, program: Program[Inputs, Outputs]) -> bool | None:
        """The predicate for bisection: None if the verdict is inconclusive."""
        if program == self.source:
            return True
        verdict = self.evaluate(program)
        return None if isinstance(verdict, Inconclusive) else isinstance(verdict, Match)

    def _evaluate_samples(self, program: Program[Inputs, Outputs], uses_actual: bool) -> Verdict:
        verdicts = []
        for index, sample in enumerate(self.samples):
            is_observed = uses_actual and sample.actual is not None
            outputs = sample.actual if is_observed else run_or_fail(program, sample.inputs)
            verdict = self._evaluate_sample(index, outputs, program)
            if isinstance(verdict, Mismatch):
                verdict = verdict._replace(sample_index=index)
            elif isinstance(verdict, Match) and sample.origin is InputOrigin.CALL:
                # On the program's own inputs, an infinity or a NaN is a result like any other.
                verdict = verdict._replace(non_finite=frozenset())
            verdicts.append(verdict)
        return combine_verdicts(verdicts)

    def _get_baseline(self, index: int) -> Baseline[Inputs, Outputs]:
        if index not in self._baselines:
            sample = self.samples[index]
            self._baselines[index] = Baseline(
                self.source, sample.inputs, sample.expected, self._sample_weight_rounding
            )
        return self._baselines[index]

    def _open_stream(self, index: int) -> OutputStream[Inputs] | None:
        """Return None unless the source's outputs can be compared one at a time."""
        sample = self.samples[index]
        if sample.expected is not None or self.min_cosine is not None or self._comparator:
            return None
        return self.source.stream_outputs(sample.inputs)

    def _evaluate_sample(
        self, index: int, outputs: Any, program: Program[Inputs, Outputs]
    ) -> Verdict:
        try:
            if isinstance(outputs, Mapping) and (stream := self._open_stream(index)):
                return self._evaluate_stream(stream, index, outputs, program)
            baseline = self._get_baseline(index)
        except CheckSkippedError as error:
            return Inconclusive(str(error))
        return self._evaluate_outputs(baseline, outputs, program)

    def _evaluate_stream(
        self,
        stream: OutputStream[Inputs],
        index: int,
        outputs: Mapping[Any, Any],
        program: Program[Inputs, Outputs],
    ) -> Verdict:
        def evaluate_batch(keys: Collection[Any]) -> Verdict:
            cache_key = index, frozenset(keys)
            baseline = self._partial_baselines.get(cache_key) or Baseline(
                stream.select(keys), self.samples[index].inputs
            )
            selected = {key: outputs[key] for key in keys if key in outputs}
            if isinstance(verdict := self._evaluate_outputs(baseline, selected, program), Mismatch):
                self._partial_baselines[cache_key] = baseline
            return verdict

        return compare_stream(stream, outputs, self.tolerance, evaluate_batch)

    def _evaluate_outputs(
        self, baseline: Baseline[Inputs, Outputs], outputs: Any, program: Program[Inputs, Outputs]
    ) -> Verdict:
        if isinstance(outputs, ProgramError):
            return Mismatch(Aspect.FAILURE, actual=outputs)
        if isinstance(outputs, CheckSkippedError):
            return Inconclusive(str(outputs))
        if self._comparator is not None:
            return self._comparator(baseline.expected, outputs)
        try:
            if self.tolerance.is_explicit or self.min_cosine is not None:
                verdict = compare(
                    baseline.snapshot, outputs, self.tolerance, min_cosine=self.min_cosine
                )
            else:
                verdict = baseline.compare_by_ratio(outputs, program)
            if isinstance(verdict, Mismatch) and not baseline.is_repeatable(self.tolerance):
                return Inconclusive("the outputs differ from one run to the next")
        except CheckSkippedError as error:
            return Inconclusive(str(error))
        return verdict


def combine_verdicts(verdicts: Sequence[Verdict]) -> Verdict:
    """Return one verdict for several samples. A mismatch outranks an inconclusive verdict."""
    if mismatch := select_worst(verdict for verdict in verdicts if isinstance(verdict, Mismatch)):
        return mismatch
    matches = [verdict for verdict in verdicts if isinstance(verdict, Match)]
    if len(matches) < len(verdicts):
        return next(verdict for verdict in verdicts if isinstance(verdict, Inconclusive))
    if not (output_count := max((match.output_count for match in matches), default=0)):
        return Inconclusive("the program has no outputs")
    non_finite = frozenset.intersection(*(match.non_finite for match in matches))
    if len(non_finite) == output_count:
        return Inconclusive("the outputs have no finite value, so any change would go unseen")
    undetermined = frozenset.intersection(
        *(match.non_finite | match.unresolved for match in matches)
    )
    if len(undetermined) == output_count:
        return Inconclusive(
            f"the program's own rounding would hide an error of more than {MAX_THRESHOLD:.0%}"
        )
    return Match.combine(matches)._replace(
        output_count=output_count,
        sample_count=len(matches),
        non_finite=non_finite,
        unresolved=undetermined - non_finite,
        similarity=combine_similarities(
            [match.similarity for match in matches if match.similarity]
        ),
    )
