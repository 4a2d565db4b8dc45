"""Reports and passes from a thread that has no context."""

from collections.abc import Mapping, Sequence
from logging import ERROR, Logger, LogRecord
from types import FrameType

from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record
from diagnostics.core.formatting import LOGGER, fill_template
from diagnostics.core.frames import get_caller_frame
from diagnostics.core.locations import (
    EMPTY_LOCATION,
    get_frame_location,
    get_instruction_location,
    locate_or_use_default,
)
from diagnostics.core.notifications import SUPPRESS_ERRORS, ignore_notification
from diagnostics.core.options import SILENT
from diagnostics.core.record import Record
from diagnostics.core.recorder import Recorder
from diagnostics.core.state import PROCESS, is_recording_suspended, uses_default_scope
from diagnostics.core.text import to_text
from diagnostics.credentials import redact
from diagnostics.rules.builtin import EXCEPTION, PASS, REPORT_LOST
from diagnostics.rules.rule import Level, Rule


def create_unobserved_report(
    rule: Rule,
    args: Sequence[object],
    fields: Mapping[str, object],
    level: Level | None,
    location: object,
    caller: FrameType,
) -> Diagnostic:
    """Create a diagnostic that nothing records. It is formatted only if it is read or rendered."""
    code, offset = caller.f_code, caller.f_lasti

    def initialize_record(record: Record) -> None:
        record.message = fill_template(rule, args, fields, ignore_notification)
        record.origin = locate_or_use_default(
            location, get_instruction_location(code, offset), ignore_notification
        )

    diagnostic = create_diagnostic(SILENT, rule, level)
    get_record(diagnostic).lazy_initializer = initialize_record
    return diagnostic


def log_error_without_context(diagnostic: Diagnostic) -> None:
    """Send an error that no context records to the `diagnostics` logger."""
    if is_recording_suspended() or not LOGGER.isEnabledFor(ERROR):
        return
    if get_record(diagnostic).is_sent_to_logging:  # By a `LoggingObserver`.
        return
    with SUPPRESS_ERRORS:
        record = get_record(diagnostic).ensure_initialized()
        rule, origin = record.rule, record.origin or EMPTY_LOCATION
        path, line = origin.uri or "", origin.line or 0
        prefix = f"{path}:{line}: " if path and line else ""
        text = f"{prefix}error[{rule.id}] {rule.name}: {to_text(record.message)}"
        LOGGER.handle(create_log_record(LOGGER, diagnostic, text))


def create_log_record(logger: Logger, diagnostic: Diagnostic, text: str) -> LogRecord:
    """Return a record with the level and location of `diagnostic`, and `text` as its message."""
    record = get_record(diagnostic)
    location = record.get_first_location()
    if location is None or location.uri is None:
        location = record.origin or EMPTY_LOCATION
    path, line = redact(location.uri or ""), location.line or 0
    log_record = logger.makeRecord(
        logger.name, int(record.level), path, line, redact(text), (), None, location.function
    )
    log_record.diagnostic = diagnostic
    return log_record


def warn_of_lost_report(rule: Rule, level: Level | None) -> None:
    """Add a `report-lost` result to each open context, if this thread's context is ambiguous.

    That is so if the thread is in no context and several are open. The report's text may belong to
    another request, so each context receives only its level.
    """
    recorders = list(PROCESS.open_scopes)
    if len(recorders) > 1 and uses_default_scope():
        for recorder in recorders:
            _add_lost_report_result(recorder, rule, level)


def warn_of_lost_run(recorder: Recorder) -> None:
    """Add a `report-lost` result to each context that `recorder` might have propagated into."""
    candidates = [other for other in list(PROCESS.open_scopes) if not other.propagates]
    levels = [
        diagnostic.level for diagnostic in recorder.diagnostics if not diagnostic.is_suppressed
    ]
    if len(candidates) > 1 and (max_level := max(levels, default=Level.NONE)) > Level.NONE:
        for candidate in candidates:
            _add_lost_report_result(candidate, PASS, max_level)


class OrphanPass:
    """A pass that no context records. If it raises, the open contexts get a `report-lost`."""

    __slots__ = ()

    def __enter__(self) -> Diagnostic:
        return create_diagnostic(SILENT, PASS)

    def __exit__(
        self, exception_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        if isinstance(exception, Exception):  # A warning, since its caller may handle it.
            warn_of_lost_report(EXCEPTION, Level.WARNING)


def _add_lost_report_result(recorder: Recorder, rule: Rule, level: Level | None) -> None:
    """Add `report-lost` to `recorder`, once per level, unless `rule` is disabled there."""
    verbosity = recorder.get_scope().verbosity
    lost = create_diagnostic(verbosity, rule, level)
    if not recorder.resolve_level(lost):
        return
    level = max(lost.level, Level.WARNING)
    result = create_diagnostic(verbosity, REPORT_LOST, level, REPORT_LOST.format_message())
    if recorder.unique_diagnostics.setdefault((REPORT_LOST.id, level), result) is result:
        get_record(result).set_origin(get_frame_location(get_caller_frame()))
        if recorder.resolve_level(result):
            recorder.add_diagnostic(result, None)
