"""Recording of `logging` records and Python warnings in the open pass.

`loggers.py` and `python_warnings.py` patch the standard library, `blocks.py` selects the open block
that receives each record, and `collector.py` converts records to log messages and diagnostics.
`observer.py` converts in the other direction, from diagnostics to log records.
"""

import logging
import threading
from collections.abc import Iterable

from diagnostics.instrumentation.patching import Instrumentation
from diagnostics.integrations.logging import loggers as _loggers
from diagnostics.integrations.logging import python_warnings as _python_warnings
from diagnostics.integrations.logging.blocks import LOGGING, LoggerSelection
from diagnostics.integrations.logging.observer import LoggingObserver

__all__ = ["Instrumentation", "LoggingObserver", "record_logging"]

LOGGING.wrappers |= _loggers.WRAPPERS | _python_warnings.WRAPPERS


def record_logging(*loggers: str | logging.Logger, warnings: bool = True) -> Instrumentation:
    """Record `loggers` and their children, and Python's warnings, in the current context.

    Without `loggers`, the records that the program's handlers write are recorded, from every
    logger. A named logger is recorded regardless of its level. A record below WARNING becomes a log
    message of the open pass, if the verbosity admits it. From WARNING up, each call site yields one
    diagnostic.

    The program's handlers receive the same records as before. Text that their filters and
    formatters remove is not recorded.

    >>> import logging
    >>> from diagnostics import DiagnosticContext
    >>> with DiagnosticContext("my-exporter", "1.0") as context, record_logging("folding"):
    ...     with context.record_pass("fold") as fold_pass:
    ...         logging.getLogger("folding.constants").info("Folded %d nodes", 3)
    >>> fold_pass.additional_messages
    ['Folded 3 nodes']
    """
    for logger in loggers:
        if not isinstance(logger, str | logging.Logger):
            raise TypeError(f"record_logging: expected a logger or its name, got {logger!r}")
    names = [logger if isinstance(logger, str) else logger.name for logger in loggers]
    return instrument_logging(names, warnings=warnings)


def instrument_logging(
    names: Iterable[str],
    *,
    warnings: bool = True,
    min_level: int = 0,
    routine_prefixes: tuple[str, ...] = (),
    verbose: bool = False,
) -> Instrumentation:
    """Like `record_logging`, for `run` and other integrations. See `LoggerSelection`."""
    return LOGGING.instrument(
        LoggerSelection(names, warnings, min_level, routine_prefixes, verbose)
    )


class suppress_logging:
    """A context manager that drops this thread's records from `libraries`, for internal work."""

    def __init__(self, *libraries: str) -> None:
        self._thread_id = threading.get_ident()
        self._loggers = [
            logger
            for name, logger in list(logging.root.manager.loggerDict.items())
            if name.startswith(libraries) and isinstance(logger, logging.Logger)
        ]

    def __enter__(self) -> None:
        for logger in self._loggers:
            logger.addFilter(self)

    def __exit__(self, *exception: object) -> None:
        for logger in self._loggers:
            logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() != self._thread_id
