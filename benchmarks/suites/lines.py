"""One log message (disabled, buffered, enabled or journaled), compared with other loggers."""

import importlib.util
import io
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import loguru
import structlog

from benchmarks.baselines import compare_with_debug, compare_with_info
from benchmarks.harness import Row, compare_times, time_statement
from diagnostics import Diagnostic, DiagnosticContext, DiagnosticOptions, LazyString, Rule
from diagnostics.core.quiet import HAS_C_EXTENSION

DISABLED_CALL = 'logger.debug("node %s", 7)'
ENABLED_CALL = 'logger.info("node %s", 7)'
LAZY_CALL = 'logger.debug("node %s", LazyString(str, 7))'
TEMPLATE = 't"node {logger}"'
SECTION = 'with logger.log_section(10, "node %s", 7): pass'


class EmptyLogger:
    """An empty method, which is the lower bound for a call in pure Python."""

    def debug(self, message: object, *args: object, **options: object) -> None:
        pass


@attrs.define
class NodeDiagnostic(Diagnostic):
    node: str = ""


def time_pass_statement(
    statement: str, iterations: int, *, journal: bool = False, buffer: bool = False
) -> float:
    """Return the CPU seconds per `statement`, in which `logger` is a running pass.

    `journal` enables the journal, and `buffer` enables `failure_verbosity_level`.
    """
    options = DiagnosticOptions(failure_verbosity_level=logging.DEBUG if buffer else None)
    with tempfile.TemporaryDirectory() as directory:
        output = f"{directory}/log.sarif" if journal else None
        context = DiagnosticContext("benchmark", "1.0", options, output=output)
        with context, context.record_pass("pass") as pass_:
            return time_statement(statement, iterations, logger=pass_, LazyString=LazyString)


def time_logger_statement(
    create_logger: Callable[[], Any], statement: str, iterations: int
) -> float:
    """Return the CPU seconds per `statement`, in which `logger` is `create_logger()`."""
    return time_statement(statement, iterations, logger=create_logger())


def create_structlog_logger() -> Any:
    filtering = structlog.make_filtering_bound_logger(logging.INFO)
    processors = [lambda logger, method, event: event["event"]]
    return structlog.wrap_logger(structlog.WriteLogger(io.StringIO()), processors, filtering).bind()


def create_loguru_logger() -> Any:
    loguru.logger.remove()
    loguru.logger.add(io.StringIO(), level="INFO", format="{message}")
    return loguru.logger


def create_logxide_logger() -> Any:
    import logxide

    logger = logxide.logxide.logging.getLogger("benchmark")
    logger.setLevel(logging.INFO)
    return logger


def select_target(in_c: float | None, in_python: float | None) -> float | None:
    """Return the target for the implementation of disabled calls that is in use."""
    return in_c if HAS_C_EXTENSION else in_python


def measure() -> Iterator[Row]:
    yield from compare_with_logging()
    yield from compare_with_other_loggers()


def compare_with_logging() -> Iterator[Row]:
    implementation = f"in {'C' if HAS_C_EXTENSION else 'Python'}"
    create_subclass = partial(NodeDiagnostic, Rule("B001", "b", "B."))
    disabled = partial(time_pass_statement, DISABLED_CALL, 300_000)
    subclass = partial(time_logger_statement, create_subclass, DISABLED_CALL, 300_000)
    lazy = partial(time_pass_statement, LAZY_CALL, 100_000)
    section = partial(time_pass_statement, SECTION, 100_000)
    buffered = partial(time_pass_statement, DISABLED_CALL, 100_000, buffer=True)
    for label, subject, max_target in (
        ("A disabled message", disabled, select_target(0.25, 0.8)),
        ("A disabled message of a subclass", subclass, select_target(0.25, 0.8)),
        ("A disabled message with a `LazyString`", lazy, select_target(0.8, 2.5)),
        ("A disabled section", section, select_target(0.6, 2)),
        ("A message buffered until a failure", buffered, 3),
    ):
        yield compare_with_debug(f"{label}, {implementation}", subject, max_target)
    yield compare_times(
        f"A disabled t-string, {implementation}",
        partial(time_pass_statement, f"logger.debug({TEMPLATE})", 200_000),
        partial(time_pass_statement, TEMPLATE, 200_000),
        "× building the t-string",
        max_target=select_target(1.5, None),
    )
    enabled = partial(time_pass_statement, ENABLED_CALL, 50_000)
    yield compare_with_info("An enabled message", enabled, max_target=0.1)
    journaled = partial(time_pass_statement, ENABLED_CALL, 20_000, journal=True)
    yield compare_with_info("A journaled message", journaled, max_target=0.3)


def compare_with_other_loggers() -> Iterator[Row]:
    disabled = partial(time_pass_statement, DISABLED_CALL, 300_000)
    enabled = partial(time_pass_statement, ENABLED_CALL, 50_000)
    compare_disabled = partial(compare_times, "A disabled message", disabled)

    baseline = partial(time_logger_statement, EmptyLogger, DISABLED_CALL, 300_000)
    yield compare_disabled(baseline, "× an empty method", max_target=1.1)
    for name, create_logger, placeholder in (
        ("structlog", create_structlog_logger, "%s"),
        ("loguru", create_loguru_logger, "{}"),
    ):
        time_logger = partial(time_logger_statement, create_logger)
        baseline = partial(time_logger, DISABLED_CALL.replace("%s", placeholder), 300_000)
        yield compare_disabled(baseline, f"× {name}", max_target=select_target(1, None))
        baseline = partial(time_logger, ENABLED_CALL.replace("%s", placeholder), 10_000)
        yield compare_times("An enabled message", enabled, baseline, f"× {name}", max_target=1)
    if importlib.util.find_spec("logxide") is None:
        return
    # logxide comes last because importing it patches `logging`. Only its disabled call is compared,
    # because it writes enabled messages in another thread.
    baseline = partial(time_logger_statement, create_logxide_logger, DISABLED_CALL, 300_000)
    yield compare_disabled(baseline, "× logxide", max_target=select_target(1, None))
