"""Hooks that run around a pass: their interface, verifying, and the attribution of failures."""

from collections.abc import Callable
from logging import ERROR
from typing import Any, ClassVar, NamedTuple, override

from diagnostics.core.diagnostic import Diagnostic, create_diagnostic
from diagnostics.core.exceptions import flatten_group
from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.core.text import (
    strip_colors,
    summarize_exception,
    to_text,
)
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import BROKEN_INPUT, BROKEN_IR, CALLBACK_FAILED
from diagnostics.rules.rule import Rule


class Hook:
    """Runs before and after a pass, outside its measured time and before its status is final.

    Hooks run in list order, both before and after. Checks therefore come first, followed by the
    hooks that read the pass's `error_message`.
    """

    def before_pass(self, pass_: Pass) -> None:
        """Called when `pass_` is current and its block is about to run."""

    def after_pass(self, pass_: Pass) -> None:
        """Called when the block of `pass_` has returned."""

    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        """Called when the block has raised `exception`, and a result describes it."""

    def after_pass_left_early(self, pass_: Pass) -> None:
        """Called when the block has raised an `expected` exception."""
        self.after_pass(pass_)

    def handle_hook_error(self, pass_: Pass, error: Exception) -> None:
        """Record that a method of this hook raised `error`. The pass does not fail."""
        ExceptionGuard(pass_.recorder.notify, CALLBACK_FAILED, "A pass hook").report_error(error)


class CheckFailure(NamedTuple):
    """A failed check: a one-line `cause`, and the full `details`."""

    cause: str
    details: str


class Check(Hook):
    """An invariant that a pass must preserve, and the attribution of its violations.

    A violation is attributed to the innermost pass whose input satisfied the invariant and whose
    output does not. If that pass raised, it is named by the outer pass that continues with its
    output.
    """

    rule: ClassVar[Rule]
    violation_phrase: ClassVar[str]  # As in "Pass 'fold' broke the IR".
    title: ClassVar[str]  # The title of the section with a violation's details.

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._outer_checks: list[Any] = []  # The checks of this type on the enclosing passes.
        self._is_attributed = self._was_input_valid = False
        self._failing_pass_name: str | None = None

    def check_input(self, pass_: Pass) -> bool:
        """Return whether the input of `pass_` satisfies the invariant."""
        raise NotImplementedError

    def find_violation(self, pass_: Pass) -> CheckFailure | None:
        """Return the violation in the current output of `pass_`, or None."""
        raise NotImplementedError

    def attribute_to_inner(self, inner: Any, pass_: Pass) -> None:
        """Record that the check `inner` found a violation in `pass_`, which is inside this pass."""
        self._is_attributed = True

    @override
    def before_pass(self, pass_: Pass) -> None:
        hooks = (hook for outer in pass_.iter_outer_passes() for hook in outer.hooks)
        self._outer_checks = [hook for hook in hooks if isinstance(hook, type(self))]
        self._was_input_valid = self.check_input(pass_)

    @override
    def after_pass(self, pass_: Pass) -> None:
        # An earlier check failed, which explains any violation of this one.
        if pass_.error_message is not None:
            for check in self._outer_checks:
                check._is_attributed = True
            return
        violation = self.find_violation(pass_)
        if violation is None or not self._was_input_valid or self._is_attributed:
            return
        for check in self._outer_checks:
            check.attribute_to_inner(self, pass_)
        pass_name = self._failing_pass_name or pass_.name
        message = f"Pass '{pass_name}' {self.violation_phrase}: {violation.cause}"
        if pass_.mark_failed(self.rule, message, violation.details or violation.cause):
            self._log_details(pass_.diagnostic, violation)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        Check.after_pass_left_early(self, pass_)

    @override
    def after_pass_left_early(self, pass_: Pass) -> None:
        """Report nothing, as the IR may be discarded, but record the pass for the outer checks."""
        if self._was_input_valid and self._outer_checks and self.find_violation(pass_) is not None:
            for check in self._outer_checks:
                check._failing_pass_name = check._failing_pass_name or pass_.name

    def _reset_attribution(self) -> None:
        """Clear the attribution state of this check and of outer checks with the same function.

        The next pass that violates the invariant is then reported.
        """
        for check in (self, *self._outer_checks):
            # Another function may check a different part of the IR.
            if check._function == self._function:
                check._is_attributed, check._failing_pass_name = False, None

    def _log_details(self, diagnostic: Diagnostic, violation: CheckFailure) -> None:
        if violation.details:
            with diagnostic.log_section(ERROR, self.title):
                diagnostic.error(violation.details)


class VerifierError(Exception):
    """A built-in verifier could not run, so the validity of the IR is unknown."""


class _KnownViolations(RunState):
    """The distinct causes that the verifiers of one run have reported."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.causes: set[str] = set()


class Verifier(Check):
    """Checks the IR with `verify()`, which raises or returns False if the IR is invalid.

    With `builds_ir`, the pass constructs the IR, so invalid input of an inner pass is not reported.
    """

    rule, violation_phrase, title = BROKEN_IR, "broke the IR", "Verifier"

    def __init__(self, verify: Callable[[], object], *, builds_ir: bool = False) -> None:
        super().__init__(verify)
        self._builds_ir = builds_ir
        self.last_violation: CheckFailure | None = None
        self._is_broken = False  # The latest result of this verifier or an inner one.

    @override
    def check_input(self, pass_: Pass) -> bool:
        recorder = pass_.recorder
        is_expected = any(check._is_broken or check._builds_ir for check in self._outer_checks)
        causes = recorder.get_state(_KnownViolations).causes
        cause_count = len(causes)
        violation = self.find_violation(pass_)
        if violation is not None and len(causes) > cause_count and not is_expected:
            message = f"The input IR is broken: {violation.cause}"
            result = create_diagnostic(pass_.verbosity, BROKEN_INPUT, None, message, pass_.origin)
            if recorder.resolve_level(result):
                self._log_details(result, violation)
                recorder.add_diagnostic(result, pass_.parent)
        return violation is None

    @override
    def find_violation(self, pass_: Pass) -> CheckFailure | None:
        violation = None
        try:
            with pass_.track_callback("verify()"):
                return_value = self._function()
            if is_false(return_value):
                violation = CheckFailure("verify() returned False", "")
        except RecursionError, MemoryError:  # These do not show that the IR is invalid.
            return None
        except VerifierError:
            raise
        except Exception as error:
            violation = create_violation(error)
        self.last_violation = violation
        pass_.recorder.record_verification()
        if violation is None:
            self._reset_attribution()
        else:
            pass_.recorder.get_state(_KnownViolations).causes.add(violation.cause)
        for check in (self, *self._outer_checks):
            check._is_broken = violation is not None
        return violation


def is_false(value: object) -> bool:
    """Return whether `value` is Python's or numpy's False. None and `[]` mean success."""
    return type(value).__name__ in ("bool", "bool_") and not value


def create_violation(error: Exception) -> CheckFailure:
    """Convert `error` to a violation. For a group, the cause is its first member."""
    reraise_interruption(error)
    members = flatten_group(error)
    exceptions = [error] if members[0] is error else [error, *members]
    details = (
        f"{type(exception).__name__}: {strip_colors(to_text(exception))}"
        for exception in exceptions
    )
    suffix = f" (and {len(members) - 1:,} more)" if len(members) > 1 else ""
    return CheckFailure(
        summarize_exception(members[0]) + suffix,
        "\n".join(detail.rstrip(": \n") for detail in details),
    )
