"""The open `record_logging` blocks: the loggers that each selects, and dispatch to a collector."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable
from typing import override

from diagnostics.core.diagnostic import get_threshold
from diagnostics.core.options import DISABLED_LEVEL
from diagnostics.core.orphan_reports import warn_of_lost_report
from diagnostics.core.recorder import get_current_recorder
from diagnostics.core.stack_traces import is_user_file
from diagnostics.core.state import get_current_scope
from diagnostics.instrumentation.patching import Instrumentor, skip_dynamo_recursively
from diagnostics.integrations.logging.collector import Collector, CollectorRegistry
from diagnostics.rules.rule import Level, Rule


class LoggerSelection:
    """The loggers that one block records, and their minimum level.

    The loggers in `names` are recorded from `min_level` up, regardless of their levels. With
    `verbose`, so are all loggers except those of installed packages, some of which are very noisy.

    A `min_level` above 0 marks the loggers as a library's. The records that they would drop are
    then recorded only at the verbosity DEBUG, as is a warning that starts with one of
    `routine_prefixes`.
    """

    def __init__(
        self,
        names: Iterable[str],
        warnings: bool,
        min_level: int,
        routine_prefixes: tuple[str, ...],
        verbose: bool,
    ) -> None:
        self.routine_prefixes = routine_prefixes
        self.warnings = warnings
        self.is_library = min_level > 0
        self.collectors = CollectorRegistry()
        self._prefixes = tuple("" if name in ("", "root") else f"{name}." for name in names)
        self._min_level = min_level
        self._verbose = verbose
        self._capture_levels: dict[str, int] = {}

    def accepts_record(self, name: str, is_displayed: bool) -> bool:
        """Return whether to record what the logger `name` emitted, even if no handler wrote it."""
        return self._includes_logger(name) and (
            is_displayed or self.get_capture_level(name) < DISABLED_LEVEL
        )

    def get_capture_level(self, name: str) -> int:
        """Return the level from which the logger `name` is recorded regardless of its level."""
        if name not in self._capture_levels:
            is_requested = self._prefixes or (self._verbose and not _is_package_logger(name))
            is_captured = is_requested and self._includes_logger(name)
            self._capture_levels[name] = self._min_level if is_captured else DISABLED_LEVEL
        return self._capture_levels[name]

    def _includes_logger(self, name: str) -> bool:
        # The `diagnostics` logger would feed the log back into itself, and `py.warnings` duplicates
        # each warning.
        if f"{name}.".startswith("diagnostics.") or (name == "py.warnings" and self.warnings):
            return False
        return not self._prefixes or f"{name}.".startswith(self._prefixes)


def _is_package_logger(name: str) -> bool:
    """Return whether the logger `name` belongs to an installed package."""
    package = name.partition(".")[0]
    if package in ("__main__", logging.root.name):
        return False
    path = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return isinstance(path, str) and not is_user_file(path)


class _LoggingInstrumentor(Instrumentor[LoggerSelection]):
    min_levels: dict[str, int]
    """By logger name, the lowest level that a block of any thread captures. A fast rejection test.
    """

    def __init__(self) -> None:
        super().__init__("logging")
        self.min_levels = {}

    @override
    def on_block_opened(self) -> None:
        self.min_levels = {}


class _DispatchState(threading.local):
    is_dispatching = False  # Prevents recursion: formatters and observers may log.


LOGGING = _LoggingInstrumentor()
_dispatch_state = _DispatchState()


@skip_dynamo_recursively
def should_capture(logger: logging.Logger, level: int) -> bool:
    """Return whether a block records `logger` at `level`, which is below the logger's level."""
    if logger.name not in (min_levels := LOGGING.min_levels):
        levels = (
            selection.get_capture_level(logger.name) for selection in LOGGING.get_all_settings()
        )
        min_levels[logger.name] = min(levels, default=0)
    if (scope := get_current_scope()) is None:
        return False
    diagnostic = scope.diagnostic
    threshold = get_threshold(diagnostic) if diagnostic else scope.verbosity.level
    if level < logging.WARNING and level < threshold:
        return False
    if logger.disabled or level <= logger.manager.disable or _dispatch_state.is_dispatching:
        return False
    includes_libraries = level >= logging.WARNING or (
        diagnostic.isEnabledFor(logging.DEBUG) if diagnostic else threshold <= logging.DEBUG
    )
    return any(
        level >= selection.get_capture_level(logger.name)
        and (includes_libraries or not selection.is_library)
        for selection in LOGGING.get_settings(scope.recorder)
    )


@skip_dynamo_recursively
def dispatch_to_collector(
    predicate: Callable[[LoggerSelection], bool],
    collect: Callable[[Collector, tuple[str, ...]], None],
    orphan_report: tuple[Rule, Level] | None,
) -> None:
    """Call `collect(collector, routine_prefixes)` once if any open block satisfies `predicate`.

    `orphan_report` is the rule and the level to report if this thread's context is ambiguous.
    """
    if _dispatch_state.is_dispatching:
        return
    _dispatch_state.is_dispatching = True
    try:
        if (recorder := get_current_recorder()) is None:
            if orphan_report and any(map(predicate, LOGGING.get_all_settings())):
                warn_of_lost_report(*orphan_report)
        elif any(map(predicate, selections := LOGGING.get_settings(recorder))):
            routine_prefixes = tuple(
                text for selection in selections for text in selection.routine_prefixes
            )
            collect(selections[0].collectors.get_collector(recorder), routine_prefixes)
    except Exception as error:
        LOGGING.report_hook_failure("a record", error)
    finally:
        _dispatch_state.is_dispatching = False
