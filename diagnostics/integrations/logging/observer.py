"""`LoggingObserver`: diagnostics as records of the standard `logging` module."""

import logging
import weakref
from typing import override

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.observers import Observer
from diagnostics.core.orphan_reports import create_log_record
from diagnostics.core.sarif_result import get_message, is_result
from diagnostics.integrations.rules import LOG_RECORD, LOGGED_LINES, PYTHON_WARNING

# `record_logging` creates these from output that the program's handlers have already received.
_ECHO_RULE_IDS = frozenset(rule.id for rule in (LOG_RECORD, LOGGED_LINES, PYTHON_WARNING))


class LoggingObserver(Observer):
    """Emits one `LogRecord` for each diagnostic to `logger`, which is a logger or its name.

    The record has the diagnostic's level and message, its first location as `pathname` and
    `lineno`, and the diagnostic itself as `record.diagnostic`. `record_logging` ignores it.

    >>> import sys
    >>> from diagnostics import DiagnosticContext, Rule
    >>> logger = logging.Logger("my-exporter")
    >>> logger.addHandler(logging.StreamHandler(sys.stdout))
    >>> with DiagnosticContext("demo", "1.0", observers=[LoggingObserver(logger)]) as context:
    ...     _ = context.report(Rule("EX002", "slow-op", "{op} is slow."), op="Gelu")
    Gelu is slow.
    """

    def __init__(self, logger: logging.Logger | str) -> None:
        if not isinstance(logger, str | logging.Logger):
            raise TypeError(f"LoggingObserver: expected a logger or its name, got {logger!r}")
        self._logger = logging.getLogger(logger) if isinstance(logger, str) else logger
        self._emitted: weakref.WeakSet[Diagnostic] = weakref.WeakSet()

    @override
    def diagnostic_logged(self, diagnostic: Diagnostic) -> None:
        """Emit a record, unless the diagnostic is suppressed or the logger drops its level."""
        record, logger = get_record(diagnostic), self._logger
        # Inside `record_logging`, `isEnabledFor` is also true below the logger's level.
        if record.level < logger.getEffectiveLevel() or not logger.isEnabledFor(record.level):
            return
        if diagnostic.is_suppressed or record.rule.id in _ECHO_RULE_IDS or not is_result(record):
            return
        self._emitted.add(diagnostic)
        record.is_sent_to_logging = True
        logger.handle(create_log_record(logger, diagnostic, get_message(record)))

    @override
    def diagnostic_updated(self, diagnostic: Diagnostic) -> None:
        """Emit a record if none has been emitted yet, as when a note becomes an error."""
        if diagnostic not in self._emitted:
            self.diagnostic_logged(diagnostic)
