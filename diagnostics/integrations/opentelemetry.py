"""Passes as OpenTelemetry spans, diagnostics as their events, and counters as metrics."""

import contextlib
import functools
import inspect
import os
import re
import sys
from types import FrameType
from typing import Any, override

try:
    from opentelemetry import context, metrics, trace
except ModuleNotFoundError as error:
    error.add_note("Install opentelemetry-api, or this package with its [opentelemetry] extra.")
    raise

import diagnostics
from diagnostics import Diagnostic, Level, Location, Observer, PassInfo, locate
from diagnostics.credentials import redact_prefix

__all__ = ["OpenTelemetryObserver"]

_PACKAGE_DIRECTORY = os.path.join(os.path.dirname(diagnostics.__file__), "")
_INSTRUMENTATION_SCOPE = "diagnostics"
_MAX_TEXT_LENGTH = 4096
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_PASS_KEY = context.create_key("diagnostics-pass")


class OpenTelemetryObserver(Observer):
    """Sends passes, diagnostics and counters to OpenTelemetry providers, by default the global
    ones.

    Pass it to `add_observer` or in a context's `observers`. It configures no exporter, so no data
    leaves the process unless the host has configured one.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._tracer = trace.get_tracer(_INSTRUMENTATION_SCOPE, tracer_provider=tracer_provider)
        self._meter = metrics.get_meter(_INSTRUMENTATION_SCOPE, meter_provider=meter_provider)
        self._open_spans: dict[PassInfo, _PassSpan] = {}
        self._instruments: dict[str, tuple[metrics.UpDownCounter, dict[str, str]]] = {}
        # Older SDKs warn if the same instrument is created twice.
        self._get_counter = functools.cache(self._meter.create_up_down_counter)
        self._usage_counter = self._meter.create_counter(
            "diagnostics.api_used", description="The processes that used an API."
        )

    @override
    def pass_started(self, diagnostic: Diagnostic) -> None:
        """Start a span for the pass."""
        pass_info = diagnostic.pass_info
        assert pass_info is not None
        enclosing_span = self._find_open_span(pass_info.parent)
        # If the enclosing span was made current, the current span is that one or a span of the host
        # inside it, and is the correct parent.
        parent = None
        if enclosing_span is not None and enclosing_span.previous_context is None:
            parent = trace.set_span_in_context(enclosing_span.span)
        span = self._tracer.start_span(_sanitize_text(pass_info.name), parent)
        if span.is_recording():
            span.set_attributes(_get_location_attributes(pass_info, pass_info.location))
        self._open_spans[pass_info] = pass_span = _PassSpan(span)
        if not _is_called_from_generator(sys._getframe()):
            pass_span.make_current()

    @override
    def pass_ended(self, diagnostic: Diagnostic, duration_ns: int) -> None:
        """End the span of the pass."""
        pass_info = diagnostic.pass_info
        assert pass_info is not None
        pass_span = self._open_spans.pop(pass_info)
        try:
            if pass_span.span.is_recording():
                _set_end_attributes(pass_span.span, pass_info, diagnostic, duration_ns)
        finally:
            pass_span.end()

    @override
    def diagnostic_logged(self, diagnostic: Diagnostic) -> None:
        """Add an event to the span of the innermost pass that is still open."""
        if diagnostic.pass_info is not None and diagnostic.level is Level.NONE:
            return  # The span of the pass already has this information.
        self._add_event(diagnostic, {})

    @override
    def diagnostic_updated(self, diagnostic: Diagnostic) -> None:
        """Add another event, with the attribute `diagnostics.updated`."""
        self._add_event(diagnostic, {"diagnostics.updated": True})

    def _add_event(self, diagnostic: Diagnostic, attributes: dict[str, bool]) -> None:
        if diagnostic.is_suppressed:
            attributes = attributes | {"diagnostics.suppressed": True}
        pass_info = diagnostic.pass_info or diagnostic.enclosing_pass
        enclosing_span = self._find_open_span(pass_info)
        span = enclosing_span.span if enclosing_span else trace.get_current_span()
        needs_span = not span.get_span_context().is_valid
        if needs_span:  # An event cannot exist without a span.
            span = self._tracer.start_span(_get_event_name(diagnostic))
        if span.is_recording():
            span.add_event(
                _get_event_name(diagnostic),
                _get_event_attributes(diagnostic, pass_info) | attributes,
            )
        if needs_span:
            span.end()

    @override
    def stat_added(self, name: str, value: int) -> None:
        """Add `value` to the metric `name`."""
        if name not in self._instruments:
            # OpenTelemetry rejects other characters, and its names are case-insensitive.
            metric_name = re.sub(r"[^a-z0-9_./-]", "_", _sanitize_text(name).lower())
            metric_name = (metric_name if metric_name[:1].isalpha() else f"counter_{metric_name}")[
                :255
            ]
            attributes = (
                {} if metric_name == name else {"diagnostics.counter": _sanitize_text(name)}
            )
            # A monotonic Counter would drop negative values, and disagree with the log.
            self._instruments[name] = self._get_counter(metric_name), attributes
        instrument, attributes = self._instruments[name]
        instrument.add(value if -(2**63) <= value < 2**63 else float(value), attributes)

    @override
    def api_used(self, name: str) -> None:
        """Add 1 to `diagnostics.api_used`."""
        self._usage_counter.add(1, {"diagnostics.api": _sanitize_text(name)})

    def _find_open_span(self, pass_info: PassInfo | None) -> _PassSpan | None:
        """Return the open span of `pass_info` or of its nearest ancestor that has one.

        A pass has no open span if it was not sampled or has ended.
        """
        while pass_info is not None:
            if (pass_span := self._open_spans.get(pass_info)) is not None:
                return pass_span
            pass_info = pass_info.parent
        return None


class _PassSpan:
    """The span of a pass and its entry in OpenTelemetry's context. Spans may end in any order."""

    __slots__ = ("has_ended", "previous_context", "span")

    def __init__(self, span: trace.Span) -> None:
        self.span = span
        self.has_ended = False
        self.previous_context: context.Context | None = (
            None  # None unless the span was made current.
        )

    def make_current(self) -> None:
        self.previous_context = context.get_current()
        context.attach(context.set_value(_PASS_KEY, self, trace.set_span_in_context(self.span)))

    def end(self) -> None:
        self.has_ended = True
        # `detach` would also undo later attachments, and fails in another thread or task.
        while isinstance(top := context.get_value(_PASS_KEY), _PassSpan) and top.has_ended:
            if top.previous_context is None or top.span is not trace.get_current_span():
                break
            context.attach(top.previous_context)
        self.span.end()


def _is_called_from_generator(frame: FrameType | None) -> bool:
    """Return whether a generator opens the pass, whose span would leak to its caller at a yield."""
    while frame is not None:
        code = frame.f_code
        if code.co_flags & _GENERATOR_FLAGS:
            return True
        if not code.co_filename.startswith((_PACKAGE_DIRECTORY, contextlib.__file__)):
            break
        frame = frame.f_back
    return False


def _set_end_attributes(
    span: trace.Span, pass_info: PassInfo, diagnostic: Diagnostic, duration_ns: int
) -> None:
    span.set_attributes(
        {"diagnostics.status": pass_info.status, "diagnostics.duration_ns": duration_ns}
    )
    if pass_info.changed is not None:
        span.set_attribute("diagnostics.ir_changed", pass_info.changed)
    for name, value in pass_info.counters.items():
        span.set_attribute(f"diagnostics.counter.{_sanitize_text(name)}", value)
    if pass_info.status == "failed":
        cause = None if diagnostic.level is Level.NONE else _get_message(diagnostic)
        span.set_status(trace.StatusCode.ERROR, cause)
        # The semantic conventions require a low-cardinality name, or `_OTHER`.
        error_type = _get_event_name(diagnostic) if cause else "_OTHER"
        span.set_attribute(
            "error.type", _sanitize_text(diagnostic.raised[0]) if diagnostic.raised else error_type
        )


def _get_event_name(diagnostic: Diagnostic) -> str:
    return _sanitize_text(diagnostic.rule.name or diagnostic.rule.id)


def _get_event_attributes(diagnostic: Diagnostic, pass_info: PassInfo | None) -> dict[str, Any]:
    associated_pass = diagnostic.pass_info
    location = next(
        filter(None, map(locate, diagnostic.locations)),
        associated_pass.location if associated_pass else None,
    )
    raised = zip(("exception.type", "exception.message"), diagnostic.raised or (), strict=False)
    return {
        **{key: _sanitize_text(text) for key, text in raised},
        "diagnostics.rule": _sanitize_text(diagnostic.rule.id),
        "diagnostics.level": diagnostic.level.name.lower(),
        "diagnostics.message": _get_message(diagnostic),
        **_get_location_attributes(pass_info, location),
    }


def _get_location_attributes(
    pass_info: PassInfo | None, location: Location | None
) -> dict[str, Any]:
    location = location or Location()
    texts = {
        "diagnostics.pass": pass_info and pass_info.path,
        "diagnostics.node": location.logical_name,
        "code.file.path": location.uri,
        "code.function.name": location.function,
    }
    line = {"code.line.number": location.line} if location.line else {}
    return {**{key: _sanitize_text(text) for key, text in texts.items() if text}, **line}


def _get_message(diagnostic: Diagnostic) -> str:
    return _sanitize_text(diagnostic.message or diagnostic.rule.message_default_template)


def _sanitize_text(value: object) -> str:
    """Redact and truncate `value`. A lone surrogate or a huge string would fail the export."""
    text = redact_prefix(str(value), _MAX_TEXT_LENGTH + 1)
    text = text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 3]}..."
    return text.encode(errors="backslashreplace").decode()
