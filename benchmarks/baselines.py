"""The two `logging` baselines that most suites compare against."""

import io
import logging
from collections.abc import Callable

from benchmarks.harness import Row, compare_times, time_statement


def _create_memory_logger() -> logging.Logger:
    """Return a logger at INFO whose only handler writes to a string buffer."""
    logger = logging.Logger("benchmark", logging.INFO)
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return logger


def _time_disabled_logging() -> float:
    """Return the CPU seconds per disabled `Logger.debug` call."""
    return time_statement('logger.debug("node %s", 7)', 300_000, logger=_create_memory_logger())


def _time_enabled_logging() -> float:
    """Return the CPU seconds per enabled `Logger.info` call."""
    return time_statement('logger.info("node %s", 7)', 10_000, logger=_create_memory_logger())


def compare_with_debug(
    label: str, measure_subject: Callable[[], float], max_target: float | None = None
) -> Row:
    """Return a row with the subject's time relative to a disabled `Logger.debug` call."""
    unit = "× a disabled `Logger.debug`"
    return compare_times(
        label, measure_subject, _time_disabled_logging, unit, max_target=max_target
    )


def compare_with_info(
    label: str, measure_subject: Callable[[], float], max_target: float | None = None
) -> Row:
    """Return a row with the subject's time relative to an enabled `Logger.info` call."""
    unit = "× an enabled `Logger.info`"
    return compare_times(label, measure_subject, _time_enabled_logging, unit, max_target=max_target)
