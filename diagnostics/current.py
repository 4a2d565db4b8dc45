"""Recording into the current context, so that library code needs no context argument."""

import contextlib
import sys
from collections.abc import Callable
from string.templatelib import Template
from typing import Any, cast

from diagnostics.context import DiagnosticContext
from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record
from diagnostics.core.observers import select_subscriptions
from diagnostics.core.options import SILENT
from diagnostics.core.orphan_reports import (
    OrphanPass,
    create_unobserved_report,
    log_error_without_context,
    warn_of_lost_report,
)
from diagnostics.core.passes import ExceptionTypes, create_pass
from diagnostics.core.recorder import NULL_RECORDER
from diagnostics.core.state import (
    PROCESS,
    get_current_scope,
    is_recording_suspended,
    iter_open_scopes,
)
from diagnostics.pass_block import PassBlock
from diagnostics.rules.builtin import PASS
from diagnostics.rules.rule import Level, Rule

_ERROR = Level.ERROR


def current_context() -> DiagnosticContext[Any] | None:
    """Return the context of this thread or task, or else the only open context, or None."""
    scope = get_current_scope()
    return (
        None
        if scope is None
        else cast("DiagnosticContext[Any] | None", scope.recorder.find_context())
    )


def current_diagnostic() -> Diagnostic:
    """Return the innermost open pass or in-flight diagnostic.

    If there is none, return a diagnostic that drops every log message.
    """
    if (innermost_scope := get_current_scope()) is not None:
        for scope in iter_open_scopes(innermost_scope.recorder):
            if scope.diagnostic is not None:
                return scope.diagnostic
    return _create_silent_diagnostic()


def report(
    rule: Rule,
    /,
    *args: object,
    level: Level | None = None,
    location: object = None,
    **fields: object,
) -> Diagnostic:
    """Call `DiagnosticContext.report` on the current context.

    Without a context, an error goes to the `diagnostics` logger, and a lower level is not
    formatted.

    >>> rule = Rule("EX001", "unsupported-op", "No lowering for {op}.")
    >>> with DiagnosticContext("my-exporter", "1.0"):
    ...     report(rule, op="Gelu").message
    'No lowering for Gelu.'
    """
    scope = get_current_scope()
    if scope is PROCESS.default_scope and len(PROCESS.open_scopes) > 1:
        warn_of_lost_report(rule, level)
    if scope is not None and scope.recorder is not NULL_RECORDER:
        diagnostic = scope.recorder.report(rule, args, fields, level, location, sys._getframe(1))
        output = scope.recorder.output
        if output is None or not output.is_child:
            return diagnostic
    else:
        is_observed = scope is not None or (PROCESS.subscriptions and not is_recording_suspended())
        create_report = NULL_RECORDER.report if is_observed else create_unobserved_report
        diagnostic = create_report(rule, args, fields, level, location, sys._getframe(1))
        output = None
    # A worker that outlives its context writes to a journal that no log will include.
    if get_record(diagnostic).level is _ERROR and (output is None or output.has_parent_saved()):
        log_error_without_context(diagnostic)
    return diagnostic


def record_pass(
    name: str | Template,
    *,
    ir: Callable[[], str] | None = None,
    verify: Callable[[], object] | None = None,
    outputs: Callable[[], object] | None = None,
    same: Callable[[Any, Any], object] | None = None,
    expected: ExceptionTypes = (),
    location: object = None,
) -> contextlib.AbstractContextManager[Diagnostic, None]:
    """Call `DiagnosticContext.record_pass` on the current context.

    Without a context, `ir`, `verify` and `outputs` are never called.
    """
    scope = get_current_scope()
    if scope is not None and scope.recorder is not NULL_RECORDER:
        pass_ = create_pass(scope.recorder, name, sys._getframe(1), location, expected)
        has_no_hooks = ir is None and verify is None and outputs is None
        return pass_ if has_no_hooks else PassBlock(pass_, ir, verify, outputs, same)
    if verify is not None or outputs is not None:  # These checks will not run.
        warn_of_lost_report(PASS, Level.WARNING)
    if (
        PROCESS.subscriptions
        and not is_recording_suspended()
        and (sampled := select_subscriptions(PROCESS.sample_random()))
    ):
        pass_ = create_pass(NULL_RECORDER, name, sys._getframe(1), location, expected)
        pass_.subscriptions = sampled
        return pass_
    return OrphanPass()


def _create_silent_diagnostic() -> Diagnostic:
    """Return a new diagnostic that drops every message. A shared one would leak attachments."""
    return create_diagnostic(SILENT, PASS)
