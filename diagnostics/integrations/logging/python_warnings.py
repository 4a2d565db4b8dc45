"""The patch that intercepts Python's warnings, and detects whether the program displays each."""

import logging
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

from diagnostics.core.formatting import format_log_message
from diagnostics.core.notifications import ignore_notification
from diagnostics.core.source_files import get_source_line
from diagnostics.instrumentation.patching import (
    Function,
    Patch,
    skip_dynamo_frame,
    skip_dynamo_recursively,
    skip_in_stacklevel,
)
from diagnostics.integrations.logging.blocks import dispatch_to_collector
from diagnostics.integrations.logging.collector import Collector
from diagnostics.integrations.logging.loggers import handler_state
from diagnostics.integrations.rules import PYTHON_WARNING

_STDLIB_MODULES = ("warnings", "_py_warnings")
_WRITE_FUNCTION_NAMES = {"write", "writelines", "print"}


class _WriteDetector:
    """Detects whether a replacement for `warnings.showwarning` writes any output.

    torch installs one to hide its warnings, and other programs install one to print theirs. A
    profile function distinguishes them by the calls that they make. If a profiler is already
    installed, the replacement is assumed to write.
    """

    @skip_dynamo_recursively
    def __init__(self) -> None:
        self.has_written = sys.getprofile() is not None
        self._profile_function = None if self.has_written else self._on_call

    @skip_dynamo_recursively
    def start(self) -> None:
        if self._profile_function is not None:
            sys.setprofile(self._profile_function)

    @skip_dynamo_recursively
    def stop(self) -> None:
        if self._profile_function is not None and sys.getprofile() is self._profile_function:
            sys.setprofile(None)
        self._profile_function = None

    @skip_dynamo_recursively
    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        name = function.__name__ if event == "c_call" else frame.f_code.co_name
        # The default `showwarning` counts even if `catch_warnings` makes it append to a list.
        is_default = name == "showwarning" and "_showwarnmsg_impl" in frame.f_code.co_names
        if name in _WRITE_FUNCTION_NAMES or is_default:
            self.has_written = True
            self.stop()


@skip_dynamo_recursively
def _dispatch_warning(
    warning: warnings.WarningMessage,
    record: logging.LogRecord | None = None,
    is_displayed: bool = True,
) -> None:
    """Send `warning` to the open blocks. `record` is from `logging.captureWarnings`, if active."""

    def collect_warning(collector: Collector, routine_prefixes: tuple[str, ...]) -> None:
        text = (
            _get_custom_formatted_text(warning)
            if record is None
            else _extract_warning_text(record, warning)
        )
        collector.add_warning(warning, routine_prefixes, text, is_displayed)

    orphan_report = (PYTHON_WARNING, PYTHON_WARNING.level) if is_displayed else None
    dispatch_to_collector(lambda selection: selection.warnings, collect_warning, orphan_report)


def _get_custom_formatted_text(warning: warnings.WarningMessage) -> str | None:
    """Return the output of a custom `formatwarning` if it omits some of `warning`'s text."""
    if getattr(warnings.formatwarning, "__module__", None) in _STDLIB_MODULES:
        return None
    arguments = warning.category, warning.filename, warning.lineno, warning.line
    formatted = warnings.formatwarning(warning.message, *arguments)
    return None if str(warning.message) in formatted else formatted.strip()


def _extract_warning_text(record: logging.LogRecord, warning: warnings.WarningMessage) -> str:
    """Return the text of `warning` in `record`, without what `formatwarning` added."""
    text = format_log_message(record.msg, tuple(record.args or ()), ignore_notification)
    prefix = f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: "
    source = get_source_line(warning.filename, warning.lineno).strip()
    return text.split(prefix, 1)[-1].rstrip().removesuffix(f"\n  {source}")


def _wrap_show_warning(patch: Patch) -> Function:
    @skip_dynamo_frame
    @skip_in_stacklevel
    def show_warning(warning: warnings.WarningMessage) -> Any:
        if not patch.is_active:
            return patch.original(warning)
        module = getattr(getattr(warnings, "showwarning", None), "__module__", None)
        if module in _STDLIB_MODULES:
            _dispatch_warning(warning)
            return patch.original(warning)
        previous, detector = handler_state.captured_warnings, _WriteDetector()
        records: list[logging.LogRecord] = []
        try:
            handler_state.captured_warnings = records
            if module != "logging":
                detector.start()
            return patch.original(warning)
        finally:
            detector.stop()
            handler_state.captured_warnings = previous
            for record in records:
                _dispatch_warning(warning, record)
            if not records and module != "logging":
                _dispatch_warning(warning, is_displayed=detector.has_written)

    return show_warning


# Unlike `showwarning`, `_showwarnmsg` is not replaced by `catch_warnings` or `captureWarnings`.
WRAPPERS: dict[str, Callable[[Patch], Function]] = {"warnings:_showwarnmsg": _wrap_show_warning}
