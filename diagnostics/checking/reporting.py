"""Records the result of a check: as diagnostics, and in the run's tally."""

import contextlib
from collections.abc import Iterable, Iterator
from time import perf_counter_ns
from typing import override

import attrs

from diagnostics.checking.comparison.formatting import (
    format_criterion,
    format_list,
    format_mismatch,
    format_path,
)
from diagnostics.checking.comparison.tolerances import Tolerance
from diagnostics.checking.comparison.verdicts import (
    MAX_THRESHOLD,
    Criterion,
    Inconclusive,
    Match,
    Mismatch,
    ValuePath,
)
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.programs import InputOrigin
from diagnostics.checking.results import CheckResult, RootCauseReport
from diagnostics.core import reproducers
from diagnostics.core.diagnostic import (
    Diagnostic,
    begin_cause_section,
    create_diagnostic,
    get_record,
)
from diagnostics.core.hooks import Hook
from diagnostics.core.locations import Location
from diagnostics.core.passes import Pass
from diagnostics.core.stack_traces import find_user_call, select_user_frame
from diagnostics.core.state import PROCESS
from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import NOT_CHECKED
from diagnostics.rules.rule import Level
from diagnostics.storage.check_tally import get_tally

_MAX_STORED_NAMES = 1000


def get_tolerance(pass_: Pass) -> Tolerance:
    return Tolerance(pass_.recorder.options.rtol, pass_.recorder.options.atol)


def report_result(pass_: Pass, result: CheckResult) -> None:
    """Record `result` inside `pass_`, in place of its provisional error."""
    verdict, tally = result.verdict, get_tally(pass_.recorder)
    if isinstance(verdict, Match):
        _report_match(pass_, verdict, result)
    elif isinstance(verdict, Inconclusive):
        report_unchecked(pass_, verdict.reason, result.pass_names)
    else:
        result.diagnostics = [_report_root_cause(pass_, cause) for cause in result.root_causes]
    # `record_provisional` has counted a mismatch already.
    mismatch_count = isinstance(verdict, Mismatch) - (result.provisional is not None)
    tally.add_totals({"differed": mismatch_count, "stages": _create_stage_rows(result)})
    if result.provisional is not None:
        pass_.recorder.remove_result(result.provisional)
        result.provisional = None


def record_provisional(pass_: Pass, result: CheckResult) -> Diagnostic:
    """Put the mismatch of `result` in the log and the journal, without notifying observers."""
    recorder, cause = pass_.recorder, result.root_causes[0]
    get_tally(recorder).record_mismatch()
    diagnostic = create_diagnostic(
        pass_.verbosity, cause.rule, Level.ERROR, cause.message, pass_.origin
    )
    if recorder.resolve_level(diagnostic):
        record = get_record(diagnostic)
        record.event_origin = pass_, PROCESS.thread.lane, perf_counter_ns()
        recorder.attach_diagnostic(diagnostic)
        recorder.store_diagnostic(diagnostic, record)
    return diagnostic


def report_unchecked(pass_: Pass, reason: str, names: Iterable[str] = ()) -> None:
    """Warn that `pass_`, or the passes in `names`, went unchecked. Each `reason` is one warning."""
    recorder, key = pass_.recorder, (NOT_CHECKED.id, reason)
    get_tally(recorder).record_unchecked()
    warning = recorder.unique_diagnostics.get(key)
    old_names = [] if warning is None else warning.properties["passes"]
    new_names = list(dict.fromkeys([*old_names, *(list(names) or [pass_.name])]))
    if (new_names := new_names[:_MAX_STORED_NAMES]) == old_names:
        return
    noun = "pass" if len(new_names) == 1 else "passes"
    passes = f"{noun} {format_list([repr(name) for name in new_names])}"
    message = f"The outputs were not checked around {passes}: {reason.removesuffix('.')}."
    if warning is None:
        warning = recorder.unique_diagnostics[key] = pass_.add_result(NOT_CHECKED, message)
    else:
        warning.message = message
    warning.properties["passes"] = new_names


@contextlib.contextmanager
def skip_on_error(pass_: Pass, names: Iterable[str] = ()) -> Iterator[None]:
    """Run a check. If the block raises, warn that `pass_`, or each of `names`, went unchecked."""
    try:
        yield
    except CheckSkippedError as error:
        report_unchecked(pass_, str(error), names)
    except MemoryError:
        report_unchecked(pass_, "the check ran out of memory", names)
    except Exception as error:
        reraise_interruption(error)
        report_unchecked(pass_, f"the check itself raised {summarize_exception(error)}", names)


class CheckHook(Hook):
    """A hook that checks outputs. An error in one of its methods leaves the pass unchecked."""

    @override
    def handle_hook_error(self, pass_: Pass, error: Exception) -> None:
        with skip_on_error(pass_):
            raise error


def log_criterion(diagnostic: Diagnostic, mismatch: Mismatch) -> None:
    """Add the measured error and the tolerance of `mismatch` to `diagnostic`."""
    if (text := format_criterion(mismatch)) is not None:
        diagnostic.error("%s", text)
    if (violation := mismatch.violation) is None:
        return
    if violation.criterion is Criterion.COSINE:
        diagnostic.properties.update(cosine=violation.error, minCosine=violation.tolerance)
    else:
        diagnostic.properties["tolerance"] = violation.tolerance


def _create_stage_rows(result: CheckResult) -> list[dict[str, object]]:
    """Return what `result` adds to the coverage table."""
    verdict = result.verdict
    statistics: dict[str, object] = {
        "total": 1,
        "checked": int(not isinstance(verdict, Inconclusive)),
    }
    if isinstance(verdict, Mismatch):
        statistics |= {"differed": 1, "error": verdict.relative_error}
    elif isinstance(verdict, Match):
        threshold = None if verdict.similarity else verdict.threshold
        statistics |= {"error": verdict.error, "threshold": threshold}
    if not isinstance(verdict, Inconclusive) and verdict.similarity is not None:
        cosine, top1_agreement = verdict.similarity
        statistics |= {"cosine": cosine, "top1Agreement": top1_agreement}
    return [
        {"name": name, "reference": result.reference_name, **statistics}
        for name in result.stage_names
    ]


def _report_match(pass_: Pass, match: Match, result: CheckResult) -> None:
    get_tally(pass_.recorder).record_match(
        outputs=match.output_count - len(match.non_finite | match.unresolved),
        input_sets=match.sample_count,
        passes=len(result.pass_names),
        largest_difference=None if match.similarity else match.max_difference,
        threshold=None if match.similarity else match.threshold,
    )

    def format_paths(paths: Iterable[ValuePath]) -> str:
        return format_list(sorted(format_path(path, result.output_name) for path in paths))

    if match.non_finite:
        report_unchecked(pass_, f"there is no finite value in {format_paths(match.non_finite)}")
    if match.unresolved:
        report_unchecked(
            pass_,
            f"the program's own rounding would hide an error of more than {MAX_THRESHOLD:.0%} in "
            f"{format_paths(match.unresolved)}",
        )


def _report_root_cause(pass_: Pass, cause: RootCauseReport) -> Diagnostic:
    """Record `cause` as an error in the pass that it names, or else in `pass_`, and return that
    error.
    """
    explanation = cause.explanation
    pass_ = explanation.pass_ or pass_
    location = select_user_frame(explanation.frames) or pass_.location or Location()
    if explanation.logical_name is not None:
        location = attrs.evolve(location, logical_name=explanation.logical_name)
    diagnostic = pass_.add_result(cause.rule, cause.message, location, Level.ERROR)
    if cause.step_name is not None:
        diagnostic.properties["culprit"] = cause.step_name
    diagnostic.properties.update(explanation.properties)
    begin_cause_section(diagnostic)
    if (divergence := explanation.divergence) is not None:
        text = f"the source program never computes {divergence.name}."
        if divergence.mismatch is not None:
            text = format_mismatch(divergence.mismatch, divergence.name, cause.sides)
        diagnostic.error("The first value that differs: %s", text)
    if cause.workaround is not None:
        diagnostic.properties.update(cause.workaround.properties)
    for line in (*(cause.workaround.lines if cause.workaround else ()), *explanation.details):
        diagnostic.error("%s", line)
    log_criterion(diagnostic, cause.mismatch)
    _log_inputs(diagnostic, cause.origin)
    for related in (*explanation.related_locations, find_user_call(location, explanation.frames)):
        if related is not None:
            diagnostic.with_related_location(related)
    if cause.reproducer is not None:
        reproducers.attach_reproducer(diagnostic, cause.reproducer.directory)
        diagnostic.error("%s", cause.reproducer.summary)
    elif not pass_.recorder.options.reproducers:
        reproducers.log_reproducer_hint(diagnostic)
    return diagnostic


def _log_inputs(diagnostic: Diagnostic, origin: InputOrigin) -> None:
    diagnostic.properties["inputs"] = origin.name.lower()
    diagnostic.error("The inputs were %s.", origin.value)
    if origin is InputOrigin.GENERATED:
        diagnostic.error(
            "If they are not valid for the model, pass generate_inputs=False "
            "(`diagnostics run --no-generated-inputs`)."
        )
