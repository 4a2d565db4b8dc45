"""Conversion of log records and warnings to log messages, and to one diagnostic per call site."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import attrs

from diagnostics.core.diagnostic import (
    Diagnostic,
    create_diagnostic,
    get_record,
    log_exception,
)
from diagnostics.core.exceptions import get_cause_chain
from diagnostics.core.formatting import format_log_message, resolve_exc_info
from diagnostics.core.locations import Location, find_explicit_location
from diagnostics.core.notifications import Notification
from diagnostics.core.options import find_exception_rule
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder
from diagnostics.core.stack_traces import get_filename, get_user_call_site, is_user_file
from diagnostics.core.state import iter_open_scopes
from diagnostics.core.text import strip_colors, summarize_exception, to_text, truncate_text
from diagnostics.integrations.redaction import (
    WITHHELD_MESSAGE,
)
from diagnostics.integrations.rules import LINES_WITHHELD, LOG_RECORD, LOGGED_LINES, PYTHON_WARNING
from diagnostics.rules.rule import Level, Rule

_MAX_EXAMPLES = 5
# Later records from the same call site are counted without being formatted.
_MAX_FORMATTED_OCCURRENCES = 50
_MAX_MESSAGE_LENGTH = 400


class _Occurrence(NamedTuple):
    """One log record at WARNING or above, or one Python warning."""

    rule: Rule
    level: Level
    location: Location
    format_text: Callable[[], str]
    exception: BaseException | None = None
    stack: str | None = None
    has_explicit_location: bool = False
    """Whether it is a warning that specifies its location in the user's source."""

    def split_text(self, text: str) -> tuple[str, str]:
        """Split `text` into a one-line summary and the remaining details."""
        first_line, remaining = text, ""
        # A compiler may print a source excerpt below the first line.
        if self.rule is not LOG_RECORD:
            first_line, _, remaining = text.partition("\n")
        summary = truncate_text(
            " ".join(first_line[: 2 * _MAX_MESSAGE_LENGTH].split()), _MAX_MESSAGE_LENGTH
        )
        details = remaining.strip("\r\n") if first_line.strip() in summary else text
        if self.exception is None:
            return summary or "An empty message was logged.", details
        cause = summarize_exception(get_cause_chain(self.exception)[-1])
        return f"{summary} (caused by {cause})".lstrip(), details


class Collector:
    """Creates the log messages and diagnostics of one context, one diagnostic per call site."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._call_sites: dict[Hashable, _CallSite] = {}
        self._fallback_diagnostic: Diagnostic | None = None

    def add_record(self, record: logging.LogRecord, routine_prefixes: tuple[str, ...]) -> None:
        """Add `record` as a diagnostic if it is at WARNING or above, and otherwise as a log
        message.
        """
        args = record.args if isinstance(record.args, tuple) else (record.args,)
        args = args if record.args else ()
        exception = resolve_exc_info(record.exc_info)
        location = Location(record.pathname, record.lineno or None, function=record.funcName)
        template = getattr(record, "original_msg", record.msg)
        is_routine = isinstance(template, str) and template.startswith(routine_prefixes)
        effective_level = logging.DEBUG if is_routine else record.levelno
        if effective_level >= logging.WARNING:

            def format_text() -> str:
                return format_log_message(record.msg, args, self._recorder.notify)

            level = to_diagnostic_level(record.levelno)
            occurrence = _Occurrence(
                LOG_RECORD, level, location, format_text, exception, record.stack_info
            )
            self._add_occurrence(
                (get_filename(location), location.line, level), occurrence, {"logger": record.name}
            )
        elif record.msg is WITHHELD_MESSAGE:
            if record.levelno >= self._recorder.get_scope().verbosity.level:
                self._recorder.notify(
                    Notification(LINES_WITHHELD, "", LINES_WITHHELD.format_message())
                )
        elif type(record.msg) is str and not (record.msg or exception):
            return  # Structured logs, such as torch's, have their content in `extra`.
        elif (target := self._get_message_target(effective_level, location)) is not None:
            target.log(effective_level, record.msg, *args, exc_info=exception)
            if record.stack_info:
                target.log(effective_level, record.stack_info)

    def add_warning(
        self,
        warning: warnings.WarningMessage,
        routine_prefixes: tuple[str, ...],
        logged_text: str | None,
        is_displayed: bool,
    ) -> None:
        """Add `warning`. `logged_text` is its text after `logging` processed it, if it did.

        A warning with an explicit location or a rule is a compiler's diagnostic, and is recorded
        even if the program does not display it.
        """
        category, warning_object, recorder = (
            warning.category.__name__,
            warning.message,
            self._recorder,
        )
        explicit_location = (
            find_explicit_location(warning_object, recorder.notify)
            if isinstance(warning_object, Warning)
            else None
        )
        rule = find_exception_rule(recorder.options, warning.category)
        is_compiler_warning = explicit_location is not None or rule is not None
        if not (is_displayed or is_compiler_warning):
            return
        location = Location(warning.filename, warning.lineno or None)
        location = explicit_location if explicit_location and explicit_location.uri else location
        text = to_text(warning_object) if logged_text is None else logged_text
        if (
            is_compiler_warning
            or not text.startswith(routine_prefixes)
            or self._is_about_user_code(warning)
        ):
            full_text = text if rule else f"{category}: {text.lstrip()}"
            rule = rule or PYTHON_WARNING
            occurrence = _Occurrence(
                rule,
                rule.level,
                location,
                lambda: full_text,
                has_explicit_location=bool(explicit_location),
            )
            key = (
                get_filename(location),
                location.line,
                location.start_column,
                category,
                is_compiler_warning and text,
            )
            self._add_occurrence(key, occurrence, {"category": category})
        elif (target := self._get_message_target(logging.DEBUG, location)) is not None:
            target.debug("%s: %s", category, text)

    def _is_about_user_code(self, warning: warnings.WarningMessage) -> bool:
        """Return whether `warning` is in the user's code, but not at the call that began the pass.

        A library attributes warnings about itself to that call.
        """
        current_pass = self._recorder.get_scope().current_pass
        call_site = None if current_pass is None else current_pass.location
        line = warning.filename, warning.lineno
        is_at_call_site = call_site is not None and (call_site.uri, call_site.line) == line
        return is_user_file(warning.filename) and not is_at_call_site

    def _add_occurrence(
        self, key: Hashable, occurrence: _Occurrence, properties: dict[str, str]
    ) -> None:
        call_site = self._call_sites.get(key) or self._call_sites.setdefault(
            key, _CallSite(self._recorder)
        )
        call_site.add_occurrence(occurrence, properties)

    def _get_message_target(self, level: int, location: Location) -> Diagnostic | None:
        """Return the diagnostic for a log message: the innermost open one, or a fallback."""
        recorder = self._recorder
        for scope in iter_open_scopes(recorder):
            if scope.diagnostic is not None:
                return scope.diagnostic
        if self._fallback_diagnostic is None and level >= recorder.get_scope().verbosity.level:
            self._fallback_diagnostic = diagnostic = create_diagnostic(
                recorder.get_scope().verbosity, LOGGED_LINES
            )
            if recorder.resolve_level(diagnostic):
                diagnostic.message = LOGGED_LINES.format_message()
                _add_diagnostic(recorder, diagnostic, location)
        return self._fallback_diagnostic


class _CallSite:
    """The diagnostic of one call site. It belongs to the pass in which the site first logged."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.RLock()
        self._diagnostic: Diagnostic | None = None
        self._is_disabled = False
        self._occurrence_count = 0
        self._summary = ""
        self._first_pass: Pass | None = None
        self._examples: set[str] = set()

    def add_occurrence(self, occurrence: _Occurrence, properties: dict[str, str]) -> None:
        with self._lock:
            self._occurrence_count += 1
            if self._diagnostic is None:
                self._create_diagnostic(occurrence, properties)
            elif not self._is_disabled:
                self._add_repetition(self._diagnostic, occurrence)

    def _create_diagnostic(self, occurrence: _Occurrence, properties: dict[str, str]) -> None:
        recorder, scope = self._recorder, self._recorder.get_scope()
        self._diagnostic = diagnostic = create_diagnostic(
            scope.verbosity, occurrence.rule, occurrence.level
        )
        self._is_disabled = not recorder.resolve_level(diagnostic)
        if self._is_disabled:
            return
        self._summary, details = occurrence.split_text(
            strip_colors(occurrence.format_text()).strip()
        )
        diagnostic.message = self._summary
        diagnostic.properties.update(properties, count=1)
        self._first_pass = scope.current_pass
        self._examples.add(self._summary)
        if details:
            diagnostic.warning(details)
        if occurrence.stack:
            diagnostic.warning(occurrence.stack)
        if occurrence.exception is not None:
            log_exception(diagnostic, logging.WARNING, occurrence.exception)
            if diagnostic.level is Level.ERROR:  # A re-raise must not add a second error.
                recorder.failures.register_results(occurrence.exception, [diagnostic])
        diagnostic.with_location(occurrence.location)
        is_in_library = not (
            occurrence.has_explicit_location or is_user_file(get_filename(occurrence.location))
        )
        if is_in_library and is_user_file(get_filename(call_site := get_user_call_site())):
            diagnostic.with_location(attrs.evolve(call_site, message="Reached from here"))
        _add_diagnostic(recorder, diagnostic, occurrence.location)

    def _add_repetition(self, diagnostic: Diagnostic, occurrence: _Occurrence) -> None:
        """Update the count in `diagnostic`'s message, and log the first few distinct texts."""
        count = diagnostic.properties["count"] = self._occurrence_count
        message = f"{self._summary} ({count:,} times from this line)"
        if count & (count - 1):
            get_record(diagnostic).message = message  # Only powers of two are journaled.
        else:
            diagnostic.message = message
        has_capacity = len(self._examples) < _MAX_EXAMPLES and count <= _MAX_FORMATTED_OCCURRENCES
        if not (has_capacity and diagnostic.isEnabledFor(logging.WARNING)):
            return
        text = strip_colors(occurrence.format_text()).strip()
        if (summary := occurrence.split_text(text)[0]) not in self._examples:
            self._examples.add(summary)
            current_pass = self._recorder.get_scope().current_pass
            pass_suffix = (
                f" in {current_pass.path}"
                if current_pass and current_pass is not self._first_pass
                else ""
            )
            diagnostic.warning("Also%s: %s", pass_suffix, text, exc_info=occurrence.exception)


class CollectorRegistry:
    """One collector for each open context and process, so that a forked child gets new ones."""

    def __init__(self) -> None:
        self._collectors: dict[tuple[Recorder, int], Collector] = {}

    def get_collector(self, recorder: Recorder) -> Collector:
        key = recorder, os.getpid()
        if (collector := self._collectors.get(key)) is None:
            for other_key in list(self._collectors):
                if other_key[0].end_ns is not None:
                    self._collectors.pop(other_key, None)
            collector = self._collectors.setdefault(key, Collector(recorder))
        return collector


def to_diagnostic_level(record_level: int) -> Level:
    return Level.ERROR if record_level >= logging.ERROR else Level.WARNING


def _add_diagnostic(recorder: Recorder, diagnostic: Diagnostic, location: Location) -> None:
    get_record(diagnostic).set_origin(location)
    recorder.add_diagnostic(diagnostic, recorder.get_scope().current_pass)
