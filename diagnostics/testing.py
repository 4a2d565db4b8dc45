"""Assertions on the diagnostics that a block reports, for pytest, unittest or any test runner.

Each observes every context and thread of the process while its block runs. A suppressed diagnostic
does not count as reported.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, override

from diagnostics.context import DiagnosticContext
from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.observers import Observer, add_observer
from diagnostics.core.recorder import get_recorder
from diagnostics.current import current_context
from diagnostics.expectations import Expectations
from diagnostics.rules.builtin import CHANGED_OUTPUTS
from diagnostics.rules.rule import Level, Rule
from diagnostics.storage.check_tally import CheckTally

__all__ = ["assert_does_not_report", "assert_expected", "assert_reports"]

# pytest and unittest omit this module's frames from their tracebacks.
__tracebackhide__ = __unittest = True

_MAX_LISTED_DIAGNOSTICS = 20


def assert_reports(
    rule: Rule | str,
    level: Level | None = None,
    *,
    match: str | re.Pattern[str] | None = None,
    count: int | None = None,
) -> contextlib.AbstractContextManager[list[Diagnostic]]:
    """Assert that a `with` block reports `rule`, which is a `Rule`, an id or a name.

    `level` is the exact level, and `match` a regular expression to search the message for. `count`
    is the exact number of matching diagnostics; the default is at least one. The `with` statement
    yields a list, which holds them after the block ends.

    >>> from diagnostics import report
    >>> SLOW = Rule("EX002", "slow-op", "{op} is slow.")
    >>> with assert_reports(SLOW, Level.WARNING, match="Gelu") as reported:
    ...     _ = report(SLOW, op="Gelu")
    >>> reported
    [<Diagnostic warning[EX002] 'Gelu is slow.'>]
    """
    matcher = _DiagnosticMatcher(rule, level, match)
    if count is not None and (type(count) is not int or count < 0):
        raise ValueError(f"count must be a non-negative integer, not {count!r}")

    def check_matches(matched: list[Diagnostic], observed: list[Diagnostic]) -> None:
        if len(matched) != count and (count is not None or not matched):
            expected = f"{'at least 1' if count is None else count} of {matcher}"
            raise AssertionError(
                f"Expected {expected}, found {len(matched)}. {_format_diagnostics(observed)}"
            )

    return _AssertionBlock(matcher, check_matches)


def assert_does_not_report(
    rule: Rule | str | None = None,
    level: Level | None = None,
    *,
    match: str | re.Pattern[str] | None = None,
) -> contextlib.AbstractContextManager[object]:
    """Assert that a `with` block reports no diagnostic that `assert_reports` would match.

    Without `rule`, every rule matches; without `level` too, every note, warning and error does. For
    `changed-outputs`, the assertion also fails if the block compared no outputs.

    >>> from diagnostics import record_pass
    >>> with assert_does_not_report(level=Level.ERROR), record_pass("fold"):
    ...     pass
    """
    matcher = _DiagnosticMatcher(rule, level, match)
    names = (rule.id, rule.name) if isinstance(rule, Rule) else (rule,)
    requires_comparison = CHANGED_OUTPUTS.id in names or CHANGED_OUTPUTS.name in names

    def check_matches(matched: list[Diagnostic], observed: list[Diagnostic]) -> None:
        if matched:
            raise AssertionError(f"Expected none of {matcher}. {_format_diagnostics(matched)}")
        if requires_comparison and not block.has_compared_outputs():
            cause = "but no outputs were compared"
            raise AssertionError(
                f"Expected none of {matcher}, {cause}. {_format_diagnostics(observed)}"
            )

    block = _AssertionBlock(matcher, check_matches)
    return block


def assert_expected(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[object]:
    """Assert that a `with` block reports exactly the diagnostics that comments in `path` expect.

    A comment is `expected-error {{substring of the message}}`, or `-warning`, or `-note`. It
    applies to its own line, or to an offset such as `@+1` or `@-2` before the braces. A malformed
    comment raises `ValueError`.
    """
    expectations = Expectations(path)
    return _AssertionBlock(
        _DiagnosticMatcher(None, None, None),
        lambda matched, observed: expectations.verify_diagnostics(matched),
    )


class _DiagnosticMatcher:
    """Selects diagnostics by rule, level and message. A criterion that is None matches all."""

    def __init__(
        self, rule: Rule | str | None, level: Level | None, match: str | re.Pattern[str] | None
    ) -> None:
        if not isinstance(rule, Rule | str | None):
            raise TypeError(f"rule must be a Rule, or a rule's id or name, not {rule!r}")
        self._rule = rule
        self._level = None if level is None else _parse_level(level)
        self._pattern = None if match is None else re.compile(match)

    @override
    def __str__(self) -> str:
        rule = f"{self._rule.id} {self._rule.name}" if isinstance(self._rule, Rule) else self._rule
        level = "" if self._level is None else f" at level {self._level.name.lower()}"
        pattern = "" if self._pattern is None else f" matching {self._pattern.pattern!r}"
        return f"{'any rule' if rule is None else rule}{level}{pattern}"

    def matches_diagnostic(self, diagnostic: Diagnostic) -> bool:
        if diagnostic.is_suppressed or self._level not in (None, diagnostic.level):
            return False
        if self._pattern is not None and not self._pattern.search(_get_message(diagnostic)):
            return False
        if isinstance(self._rule, Rule):
            return (self._rule.id, self._rule.name) == (diagnostic.rule.id, diagnostic.rule.name)
        if self._rule is not None:
            return self._rule in (diagnostic.rule.id, diagnostic.rule.name)
        return self._level is not None or diagnostic.level is not Level.NONE


class _AssertionBlock(Observer):
    """Collects diagnostics during a `with` block, and then calls `check(matched, observed)`.

    With `contextlib.contextmanager`, each failure's traceback would end in a frame of `contextlib`.
    """

    def __init__(
        self,
        matcher: _DiagnosticMatcher,
        check: Callable[[list[Diagnostic], list[Diagnostic]], None],
    ) -> None:
        self._matcher = matcher
        self._check = check
        self._observed: dict[Diagnostic, None] = {}
        self._matched: list[Diagnostic] = []
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> list[Diagnostic]:
        self._observed, self._matched = {}, []
        self._initial_comparison_count = CheckTally.process_comparison_count
        self._exit_stack.enter_context(add_observer(self))
        if current_context() is None:  # Verifiers run only inside a context.
            self._exit_stack.enter_context(DiagnosticContext("test", "0"))
        return self._matched

    def __exit__(
        self, exception_type: Any, exception: BaseException | None, traceback: Any
    ) -> None:
        if (context := current_context()) is not None:
            get_recorder(
                context
            ).run_deferred_checks()  # Some checks are deferred to a pipeline's end.
        self._exit_stack.__exit__(exception_type, exception, traceback)
        # Check after an exception too, or an enclosing `pytest.raises` would skip the assertion.
        if isinstance(exception, Exception | None) and not isinstance(exception, AssertionError):
            observed = list(self._observed)
            self._matched.extend(filter(self._matcher.matches_diagnostic, observed))
            self._check(self._matched, observed)

    def has_compared_outputs(self) -> bool:
        return CheckTally.process_comparison_count != self._initial_comparison_count

    @override
    def diagnostic_logged(self, diagnostic: Diagnostic) -> None:
        self._observed[diagnostic] = None

    @override
    def pass_ended(self, diagnostic: Diagnostic, duration_ns: int) -> None:
        # `diagnostic_logged` is called for a pass that raised only when its parent ends, which may
        # be after this block.
        has_failed = diagnostic.pass_info is not None and diagnostic.pass_info.status == "failed"
        if has_failed and diagnostic.level is not Level.NONE:
            self._observed[diagnostic] = None


def _format_diagnostics(diagnostics: Sequence[Diagnostic]) -> str:
    if not diagnostics:
        return "The block reported nothing."
    by_severity = sorted(diagnostics, key=lambda diagnostic: -diagnostic.level)
    lines = [
        f"{diagnostic.level.name.lower()}[{diagnostic.rule.id}] {diagnostic.rule.name}: "
        f"{_get_message(diagnostic, 200)!r}"
        for diagnostic in by_severity[:_MAX_LISTED_DIAGNOSTICS]
    ]
    if omitted_count := len(diagnostics) - len(lines):
        lines.append(f"and {omitted_count:,} more")
    return "\n  ".join(["The block reported:", *lines])


def _get_message(diagnostic: Diagnostic, max_length: int = sys.maxsize) -> str:
    text = str(diagnostic.message or diagnostic.rule.message_default_template)
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def _parse_level(value: Level | str) -> Level:
    for level in Level:
        if level == value or level.name == str(value).upper():
            return level
    raise ValueError(f"level must be Level.NONE, NOTE, WARNING or ERROR, not {value!r}")
