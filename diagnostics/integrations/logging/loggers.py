"""The patches that intercept the records of `logging`.

A handler is not sufficient. Adding one disables `logging.lastResort`, lowering a logger's level
floods the program's handlers, the program may undo either, and some loggers do not propagate.
"""

import functools
import logging
import os
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from diagnostics.core.diagnostic import Diagnostic
from diagnostics.instrumentation.patching import (
    Function,
    Patch,
    skip_dynamo_frame,
    skip_dynamo_recursively,
    skip_in_stacklevel,
)
from diagnostics.integrations.logging.blocks import LOGGING, dispatch_to_collector, should_capture
from diagnostics.integrations.logging.collector import Collector, to_diagnostic_level
from diagnostics.integrations.redaction import (
    WITHHELD_MESSAGE,
    TracedRecord,
    copy_with_message,
    get_handlers,
    has_custom_filter,
    iter_redacting_handlers,
    would_write_record,
)
from diagnostics.integrations.rules import LOG_RECORD
from diagnostics.interruptions import reraise_interruption

_DEFAULT_RECORD_FIELDS = vars(logging.LogRecord("", 0, "", 0, "", (), None))


class _HandlerState(threading.local):
    traced_record: TracedRecord | None = None
    captured_warnings: list[logging.LogRecord] | None = None
    """Receives the record that `logging.captureWarnings` creates for the current warning."""


handler_state = _HandlerState()


@skip_dynamo_recursively
def _dispatch_record(
    logger: logging.Logger,
    level: int,
    is_displayed: bool,
    get_log_record: Callable[[], logging.LogRecord | None],
) -> None:
    """Send a record to the open blocks. `get_log_record` is called only if a block accepts it."""

    def collect_record(collector: Collector, routine_prefixes: tuple[str, ...]) -> None:
        if (record := get_log_record()) is not None:
            collector.add_record(record, routine_prefixes)

    if (
        handler_state.captured_warnings is not None
        and logger.name == "py.warnings"
        and is_displayed
    ):
        handler_state.captured_warnings += filter(None, [get_log_record()])
    orphan_report = (LOG_RECORD, to_diagnostic_level(level)) if level >= logging.WARNING else None
    dispatch_to_collector(
        lambda selection: selection.accepts_record(logger.name, is_displayed),
        collect_record,
        orphan_report,
    )


def _get_safe_record(
    traced: TracedRecord, all_handlers_ran: bool = True
) -> logging.LogRecord | None:
    """Return the redacted record, or withhold its text if a handler did not run or finish."""
    try:
        if all_handlers_ran:
            return traced.get_redacted_record()
    except Exception as error:  # A formatter or an argument raised, as in the handler.
        reraise_interruption(error)
    return copy_with_message(traced.record, WITHHELD_MESSAGE)


@skip_dynamo_recursively
def _prepare_record(
    logger: logging.Logger, record: logging.LogRecord
) -> tuple[TracedRecord | None, bool]:
    """Return a `TracedRecord` if a handler may redact `record`, and whether any will write it.

    Any other record is dispatched immediately, because a handler may terminate the process.
    """
    try:
        handlers = get_handlers(logger)
        is_displayed = any(would_write_record(handler, record) for handler in handlers)
        if any(iter_redacting_handlers(handlers)):
            return TracedRecord(record, handlers), is_displayed
    except Exception as error:
        LOGGING.report_hook_failure("a record", error)
    else:
        _dispatch_record(logger, record.levelno, is_displayed, lambda: record)
    return None, False


def _wrap_call_handlers(patch: Patch) -> Function:
    @skip_dynamo_frame
    @skip_in_stacklevel
    def callHandlers(self: logging.Logger, record: logging.LogRecord) -> Any:
        # A record from `LoggingObserver` is already in the log.
        is_new = patch.is_active and not isinstance(getattr(record, "diagnostic", None), Diagnostic)
        traced, is_displayed = _prepare_record(self, record) if is_new else (None, False)
        if traced is None:
            return patch.original(self, record)
        previous, all_handlers_ran = handler_state.traced_record, False
        try:
            handler_state.traced_record = traced
            result = patch.original(self, record)
            all_handlers_ran = True
            return result
        finally:
            handler_state.traced_record = previous
            get_log_record = functools.partial(_get_safe_record, traced, all_handlers_ran)
            _dispatch_record(self, record.levelno, is_displayed, get_log_record)

    return callHandlers


def _trace_result_in(field: str) -> Callable[[Patch], Function]:
    """Return a wrapper factory for a `Handler` method that stores its result in the traced record.

    `field` names the attribute of `TracedRecord` that receives the result.
    """

    def create_wrapper(patch: Patch) -> Function:
        @skip_dynamo_frame
        @skip_in_stacklevel
        def traced_method(self: logging.Handler, record: logging.LogRecord) -> Any:
            result = patch.original(self, record)
            if (traced := handler_state.traced_record) is not None and traced.record is record:
                getattr(traced, field)[id(self)] = result
            return result

        return traced_method

    return create_wrapper


def _wrap_is_enabled_for(patch: Patch) -> Function:
    original = patch.original

    @skip_dynamo_frame
    def isEnabledFor(self: logging.Logger, level: int) -> Any:
        return original(self, level) or (
            level >= LOGGING.min_levels.get(self.name, 0)
            and patch.is_active
            and should_capture(self, level)
        )

    return isEnabledFor


def _wrap_log(patch: Patch) -> Function:
    @skip_dynamo_frame
    @skip_in_stacklevel
    def log(self: logging.Logger, level: int, *args: Any, **kwargs: Any) -> Any:
        if patch.is_active and _is_capture_only(self, level):
            return _log_without_handlers(patch.original, self, (level, *args), kwargs)
        return patch.original(self, level, *args, **kwargs)

    return log


@skip_dynamo_recursively
def _is_capture_only(logger: logging.Logger, level: int) -> bool:
    """Return whether `logger` drops `level` and an open block records it."""
    return level < logger.getEffectiveLevel() and should_capture(logger, level)


@skip_dynamo_recursively
@skip_in_stacklevel
def _log_without_handlers(
    log: Function, logger: logging.Logger, args: Any, kwargs: dict[str, Any]
) -> None:
    """Call `log` on a proxy of `logger` that bypasses its filters and handlers."""
    try:
        handlers = list(iter_redacting_handlers(get_handlers(logger)))

        def redact_record(record: logging.LogRecord) -> logging.LogRecord | None:
            return _get_safe_record(TracedRecord(record, handlers), not has_custom_filter(logger))

        # A custom record factory or `makeRecord` may redact records.
        is_default = getattr(logger.makeRecord, "__module__", None) == "logging"
        can_use_minimal_record = is_default and logging.getLogRecordFactory() is logging.LogRecord
        proxy = types.SimpleNamespace(
            name=logger.name,
            findCaller=logger.findCaller,
            makeRecord=_create_minimal_record if can_use_minimal_record else logger.makeRecord,
            handle=lambda record: _dispatch_record(
                logger, record.levelno, False, functools.partial(redact_record, record)
            ),
        )
        log(proxy, *args, **kwargs)
    except Exception as error:  # Unpatched, this call would have done nothing.
        LOGGING.report_hook_failure("a record", error)


def _create_minimal_record(
    name: str,
    level: int,
    path: str,
    line: int,
    message: object,
    args: Any,
    exc_info: Any,
    function: str,
    extra: Any = None,
    stack_info: str | None = None,
) -> logging.LogRecord:
    """Create a record from the arguments of `makeRecord`, without `LogRecord.__init__`.

    That constructor would swallow a timeout that is raised while it looks up the process name.
    """
    record = object.__new__(logging.LogRecord)
    vars(record).update(_DEFAULT_RECORD_FIELDS | dict(extra or ()), created=time.time())
    record.levelname, record.filename = logging.getLevelName(level), os.path.basename(path)
    record.name, record.levelno, record.msg, record.args = name, level, message, args
    record.pathname, record.lineno, record.funcName = path, line, function
    record.exc_info, record.stack_info = exc_info, stack_info
    return record


WRAPPERS: dict[str, Callable[[Patch], Function]] = {
    "logging:Logger._log": _wrap_log,
    "logging:Handler.handle": _trace_result_in("handle_results"),
    "logging:Handler.format": _trace_result_in("formatted_texts"),
    "logging:Logger.callHandlers": _wrap_call_handlers,
    # Installed after `_log` and removed before it, so that capture-only records skip handlers.
    "logging:Logger.isEnabledFor": _wrap_is_enabled_for,
}
