"""`run_check`: the one driver behind every check of outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from diagnostics.checking import reporting
from diagnostics.checking.bisection import BisectionResult, StageRange
from diagnostics.checking.comparison.verdicts import Inconclusive, Mismatch, Verdict
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.oracle import Oracle
from diagnostics.checking.programs import Sample
from diagnostics.checking.reproducers import write_reproducer
from diagnostics.checking.results import CheckResult, RootCauseReport
from diagnostics.checking.stages import Evidence, Stage, format_stage_range
from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.passes import Pass
from diagnostics.rules.builtin import CALLBACK_FAILED


def run_and_report[Inputs, Outputs](
    pass_: Pass, stage: Stage[Inputs, Outputs], samples: Sequence[Sample[Inputs, Outputs]]
) -> CheckResult:
    """Check `stage` on `samples`, and record the result inside `pass_`."""
    result = run_check(pass_, stage, samples)
    reporting.report_result(pass_, result)
    return result


def run_check[Inputs, Outputs](
    pass_: Pass,
    stage: Stage[Inputs, Outputs],
    samples: Sequence[Sample[Inputs, Outputs]],
    *,
    searches: bool = True,
) -> CheckResult:
    """Compare `stage.after` with `stage.before` on `samples`, and explain any mismatch.

    A mismatch is recorded in `pass_` before the search starts, so that neither Ctrl-C nor a crash
    of the search can turn it into a success. With `searches=False`, only the verdict is returned
    and nothing is recorded.
    """
    result = create_result(stage, Inconclusive(""))
    assert stage.before is not None
    assert stage.after is not None
    try:
        oracle = Oracle(
            stage.before,
            samples,
            reporting.get_tolerance(pass_),
            min_cosine=stage.min_cosine,
            comparator=stage.comparator,
            sample_weight_rounding=stage.sample_weight_rounding,
        )
    except CheckSkippedError as error:
        return attrs.evolve(result, verdict=Inconclusive(str(error)))
    result.verdict = mismatch = oracle.evaluate_observed(stage.after)
    if not isinstance(mismatch, Mismatch) or not searches:
        return result
    sample = samples[mismatch.sample_index]
    message = stage.format_message(stage.subject, mismatch, sample.variation)
    result.root_causes = [
        RootCauseReport(stage.rule, message, mismatch, sample.origin, stage.sides)
    ]
    result.provisional = reporting.record_provisional(pass_, result)
    try:
        with _continue_on_error(pass_, "The search for the failing stage"):
            _search_root_causes(pass_, stage, oracle, mismatch, result)
    except BaseException:
        reporting.report_result(pass_, result)
        raise
    stage.has_failed = isinstance(result.verdict, Mismatch)
    return result


def create_result(stage: Stage[Any, Any], verdict: Verdict) -> CheckResult:
    """Return `verdict` as the result of `stage`, and mark the stages that it covers as checked."""
    for covered in stage.covered_stages:
        covered.has_result = True
    names = [covered.name for covered in stage.covered_stages]
    return CheckResult(names, stage.reference_name, stage.pass_names, stage.output_name, verdict)


def _search_root_causes[Inputs, Outputs](
    pass_: Pass,
    root: Stage[Inputs, Outputs],
    oracle: Oracle[Inputs, Outputs],
    observed: Mismatch,
    result: CheckResult,
) -> None:
    """Replace `result.root_causes` with a report on each root cause of `observed`."""
    bisection = root.find_root_causes(oracle)
    last_program = bisection.root_causes[0].last.after
    is_reproduced = last_program is None or oracle.is_passing(last_program) is False
    if not is_reproduced:
        bisection = BisectionResult([StageRange(root, root)], None)
    reports, inconclusive_verdicts = [], []
    for cause in bisection.root_causes:
        verdict = oracle.evaluate(cause.last.after) if is_reproduced and cause.last.after else None
        mismatch = verdict if isinstance(verdict, Mismatch) else observed
        evidence = Evidence(root, oracle, mismatch, is_reproduced, bisection.skipped_names)
        # A single fault is described by the final outputs, which are those that the user sees.
        headline_mismatch = observed if len(bisection.root_causes) == 1 else mismatch
        if not cause.is_exact:
            reports.append(_describe_range(pass_, cause, evidence, headline_mismatch))
        elif isinstance(stage := cause.first.confirm(evidence), Inconclusive):
            inconclusive_verdicts.append(stage)
        else:
            reports.append(_describe_stage(pass_, stage, evidence, headline_mismatch))
    result.root_causes = reports
    if not reports:
        result.verdict = inconclusive_verdicts[0]


def _describe_range[Inputs, Outputs](
    pass_: Pass,
    cause: StageRange[Stage[Inputs, Outputs]],
    evidence: Evidence[Inputs, Outputs],
    mismatch: Mismatch,
) -> RootCauseReport:
    root, sample = evidence.root, evidence.oracle.samples[mismatch.sample_index]
    subject = format_stage_range(cause.first.name, cause.last.name)
    message = root.format_message(subject, mismatch, sample.variation)
    report = RootCauseReport(root.rule, message, mismatch, sample.origin, root.sides)
    if pass_.recorder.options.reproducers:
        stage = Stage(root.name, root.before, cause.last.after)
        report = report._replace(reproducer=write_reproducer(pass_.recorder, stage, evidence))
    detail = "No single pass is named, because the programs between these could not be compared."
    return report._replace(explanation=report.explanation._replace(details=[detail]))


def _describe_stage[Inputs, Outputs](
    pass_: Pass,
    stage: Stage[Inputs, Outputs],
    evidence: Evidence[Inputs, Outputs],
    mismatch: Mismatch,
) -> RootCauseReport:
    """Gather the location, the workaround and the reproducer. Each may fail without the others."""
    sample = evidence.oracle.samples[mismatch.sample_index]
    explanation = workaround = reproducer = None
    with _continue_on_error(pass_, "Locating a mismatch"):
        explanation = stage.explain(evidence)
    with _continue_on_error(pass_, "Verifying a workaround"):
        workaround = stage.find_workaround(evidence)
    if pass_.recorder.options.reproducers:
        reproducer = write_reproducer(pass_.recorder, stage, evidence)
    report = RootCauseReport(
        stage.rule,
        stage.format_message(stage.subject, mismatch, sample.variation),
        mismatch,
        sample.origin,
        stage.sides,
        stage.name if stage.is_step else None,
        workaround=workaround,
        reproducer=reproducer,
    )
    return report if explanation is None else report._replace(explanation=explanation)


@contextlib.contextmanager
def _continue_on_error(pass_: Pass, activity: str) -> Iterator[None]:
    """Contain errors in the block, because a mismatch is valid even if one of its details is
    missing.

    An internal error becomes a notification that names `activity`.
    """
    with (
        ExceptionGuard(pass_.recorder.notify, CALLBACK_FAILED, activity),
        contextlib.suppress(CheckSkippedError),
    ):
        yield
