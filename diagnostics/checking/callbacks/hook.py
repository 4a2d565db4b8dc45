"""The hook behind `record_pass(outputs=)`: a pass must not change what the program computes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, override

from diagnostics.checking import reporting
from diagnostics.checking.callbacks.evaluations import Evaluation, Same, call_same, evaluate_outputs
from diagnostics.checking.callbacks.history import get_history
from diagnostics.checking.comparison.formatting import format_mismatch
from diagnostics.checking.comparison.verdicts import (
    Aspect,
    Inconclusive,
    Match,
    Mismatch,
    Verdict,
)
from diagnostics.checking.driver import run_check
from diagnostics.checking.errors import ProgramError
from diagnostics.checking.isolation.random_state import preserve_random_state
from diagnostics.checking.programs import InputOrigin, Sample
from diagnostics.checking.results import CheckResult
from diagnostics.checking.stages import Stage, format_stage_range
from diagnostics.core import reproducers
from diagnostics.core.diagnostic import Diagnostic, begin_cause_section, get_record
from diagnostics.core.hooks import Check, CheckFailure
from diagnostics.core.passes import Pass
from diagnostics.rules.builtin import CHANGED_OUTPUTS

# All passes share one row of the coverage table, since a compiler may have thousands.
_STAGE_NAME = "record_pass(outputs=)"
_SAMPLES: Sequence[Sample[None, Any]] = [Sample(None, InputOrigin.SUPPLIED)]


class OutputCheck(Check, reporting.CheckHook):
    """Calls `outputs()` before and after the pass, and once more before it reports a mismatch."""

    rule, violation_phrase, title = CHANGED_OUTPUTS, "changed the outputs", "Outputs"

    def __init__(self, outputs: Callable[[], object], same: Same | None = None) -> None:
        super().__init__(outputs)
        self._same = same
        self._before = self._after = Evaluation()
        self._result: CheckResult | None = None

    @override
    def check_input(self, pass_: Pass) -> bool:
        self._history = get_history(pass_, self._function)
        self._before = self._evaluate(pass_)
        if self._before.error is None:
            self._check_postponed(pass_, self._before, includes_pass=False)
            self._history.store(pass_, self._before)
        return self._before.error is None

    @override
    def find_violation(self, pass_: Pass) -> CheckFailure | None:
        if not self._was_input_valid:
            return None
        self._after = self._evaluate(pass_)
        self._result = self._check_twice(pass_, self._before, self._after)
        if not isinstance(mismatch := self._result.verdict, Mismatch):
            return None
        details = mismatch.actual.details if mismatch.aspect is Aspect.FAILURE else ""
        return CheckFailure(format_mismatch(mismatch), details)

    @override
    def after_pass(self, pass_: Pass) -> None:
        has_other_error = pass_.error_message is not None
        super().after_pass(pass_)
        if has_other_error:
            self._history.clear()
        elif self._was_input_valid:
            self._report(pass_)
        # Its parent may be in the middle of an edit, and then checks this pass's changes too.
        elif not any(check._was_input_valid for check in self._outer_checks):
            self._postpone(pass_)

    @override
    def attribute_to_inner(self, inner: Any, pass_: Pass) -> None:
        """Limit this check to what its pass changes beyond the failing inner pass `pass_`."""
        if isinstance(self._compare_evaluations(pass_, self._before, inner._before).verdict, Match):
            self._before = inner._after
        elif self._function != inner._function:
            super().attribute_to_inner(inner, pass_)

    def _report(self, pass_: Pass) -> None:
        """Report the result of the check. After a mismatch, the base class has already failed
        `pass_`.
        """
        if self._after.error is None:
            self._history.store(pass_, self._after)
        if self._result is None:
            return
        verdict = self._result.verdict
        if self._before.error is None or not isinstance(verdict, Inconclusive):
            reporting.report_result(pass_, self._result)
        if isinstance(verdict, Mismatch) and pass_.error_message is not None:
            _add_evidence(pass_, pass_.diagnostic, verdict, self._before, self._after)

    def _postpone(self, pass_: Pass) -> None:
        """Defer the check of `pass_`, before which the program could not run, as is usual during
        lowering.
        """
        history, error = self._history, self._before.error
        if not isinstance(error, ProgramError):
            reporting.report_unchecked(pass_, str(error))
            return
        reason = f"before the pass, outputs() {error}"
        if history.evaluation is None:
            reporting.report_unchecked(pass_, reason)
        else:
            history.postpone(pass_, reason)
        if (after := self._evaluate(pass_)).error is None:
            self._check_postponed(pass_, after, includes_pass=True)
            history.store(pass_, after)

    def _check_postponed(self, pass_: Pass, after: Evaluation, *, includes_pass: bool) -> None:
        """Check the passes since the last evaluation as one range, if any of them was postponed."""
        before = self._history.evaluation
        if before is None or not self._history.has_postponed:
            return
        passes = self._history.consume_range(pass_, includes_pass=includes_pass)
        result = self._check_twice(pass_, before, after)
        result.pass_names = names = [other.name for other in passes]
        reporting.report_result(pass_, result)
        if isinstance(mismatch := result.verdict, Mismatch):
            subject = format_stage_range(names[0], names[-1])
            diagnostic = passes[-1].add_result(
                self.rule, f"{subject} {self.violation_phrase}: {format_mismatch(mismatch)}"
            )
            begin_cause_section(diagnostic)
            diagnostic.error("The program could not be run between these: %s", ", ".join(names))
            _add_evidence(pass_, diagnostic, mismatch, before, after)

    def _check_twice(self, pass_: Pass, before: Evaluation, after: Evaluation) -> CheckResult:
        """Compare `before` with `after`, and confirm a mismatch by evaluating the outputs again.

        The IR of `before` no longer exists, so only `after` can be tested for nondeterminism.
        """
        result = self._compare_evaluations(pass_, before, after)
        if isinstance(result.verdict, Mismatch):
            repeated = self._evaluate(pass_)
            if after.error is None:
                is_repeated = not isinstance(
                    self._compare_evaluations(pass_, after, repeated).verdict, Mismatch
                )
            else:
                is_repeated = repeated.error is not None
            if not is_repeated:
                result.verdict = Inconclusive("the outputs differ from one call to the next")
        return result

    def _compare_evaluations(
        self, pass_: Pass, before: Evaluation, after: Evaluation
    ) -> CheckResult:
        stage = Stage(_STAGE_NAME, before, after)
        if (same := self._same) is not None:

            def compare_by_same(expected: Any, actual: Any) -> Verdict:
                with preserve_random_state(), pass_.track_callback("same()"):
                    return call_same(same, expected, actual)

            stage.comparator = compare_by_same
        elif before.outputs is after.outputs is before.error is after.error is None:
            reason = "outputs() returned None, so there is nothing to compare"
            stage.comparator = lambda expected, actual: Inconclusive(reason)
        result = run_check(pass_, stage, _SAMPLES, searches=False)
        result.pass_names = [pass_.name]
        return result

    def _evaluate(self, pass_: Pass) -> Evaluation:
        with preserve_random_state(), pass_.track_callback("outputs()"):
            return evaluate_outputs(self._function, preserves_types=self._same is not None)


def _add_evidence(
    pass_: Pass, diagnostic: Diagnostic, mismatch: Mismatch, before: Evaluation, after: Evaluation
) -> None:
    """Add the tolerance to `diagnostic`, and both sets of outputs to its reproducer."""

    def write(directory: Path) -> None:
        before.save(directory / "outputs-before.txt")
        after.save(directory / "outputs-after.txt")

    if mismatch.tolerance is not None or mismatch.violation is not None:
        reporting.log_criterion(diagnostic, mismatch)
    if (directory := get_record(diagnostic).reproducer) is not None:
        reproducers.add_to_reproducer(Path(directory), write)
    elif pass_.recorder.options.reproducers:
        reproducers.attach_reproducer(
            diagnostic, reproducers.write_reproducer(pass_.recorder, pass_.name, write)
        )
