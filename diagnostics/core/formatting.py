"""Formatting of log messages, by the rules of `logging`, and of a rule's message template."""

import logging
import string
import sys
from collections.abc import Mapping, Sequence
from string.templatelib import Interpolation, Template
from typing import Any, TypedDict, override

from diagnostics.core.frames import get_caller_frame
from diagnostics.core.notifications import SUPPRESS_ERRORS, ExceptionGuard, Notify
from diagnostics.core.text import SAFE_TEXT_LENGTH, to_text, truncate_middle, truncate_text
from diagnostics.core.tracebacks import format_stack, format_traceback
from diagnostics.credentials import redact
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import CALLBACK_FAILED, FORMATTING_FAILED
from diagnostics.rules.rule import Rule
from diagnostics.templates import (
    format_fields,
    format_interpolation,
    render_template,
    resolve_template,
)

LOGGER = logging.getLogger("diagnostics")


class LineOptions(TypedDict, total=False):
    """The keyword arguments of `Diagnostic.log`, for `Unpack[LineOptions]` in a wrapper.

    They are `markdown`, and `logging`'s `exc_info`, `stack_info`, `stacklevel` and `extra`.
    """

    exc_info: object
    stack_info: bool
    stacklevel: int
    extra: Mapping[str, object] | None
    markdown: bool


# Internal keys of the options.
MESSAGE_TYPE = "_form"
HEADING_DEPTH = "_heading_depth"

# A log message of type `str` is rendered as plain text. These subclasses select other formats.


class Markdown(str):
    __slots__ = ()


class Heading(str):
    """`## Title`, where the title is plain text."""

    __slots__ = ()


class UnifiedDiff(str):
    __slots__ = ()


class CallSummary(str):
    """A message that `diagnose_call` generates. These alone do not make a pass a result."""

    __slots__ = ()


def redact_log_message(message: object) -> str:
    """Return `message` as redacted text of the same message type."""
    text = message if isinstance(message, str) else to_text(message)
    redacted = redact(text)
    is_message_type = type(text) in (Markdown, Heading, UnifiedDiff, CallSummary)
    return type(text)(redacted) if is_message_type and redacted is not text else redacted


def to_logging_level(level: object) -> int:
    """Convert an `int` subclass or a level name to an `int`. Return INFO for any other value."""
    if isinstance(level, int):
        return int(level)
    name = level.upper() if isinstance(level, str) else ""
    return logging.getLevelNamesMapping().get(name, logging.INFO)


def format_log_message(message: object, args: tuple[Any, ...], notify: Notify) -> str:
    """Return `message % args` as `logging` does. On failure, append `args` to `message`."""
    template = None
    try:
        if type(message) is str:
            template = message
        elif type(message) is Template:
            template = render_template(message, _escape_percent if args else format_interpolation)
        else:
            template = str.__str__(str(message))
        if not args:
            return template
        for argument in args:
            if type(argument) is Template:
                args = tuple(map(resolve_template, args))
                break
        if "%(" not in template or not _is_single_mapping(args):
            return template % args
        mapping = args[0]
        if type(mapping) is dict:
            mapping = {key: resolve_template(value) for key, value in mapping.items()}
        return str(template % mapping)
    except Exception as error:
        return _format_fallback(
            to_text(message) if template is None else template, args, error, notify
        )


def _escape_percent(interpolation: Interpolation[object]) -> str:
    return format_interpolation(interpolation).replace("%", "%%")


def _format_fallback(template: str, args: tuple[Any, ...], error: Exception, notify: Notify) -> str:
    """Return `template` followed by `args`, and add a notification that formatting raised."""
    reraise_interruption(error)
    if "%" not in template and _is_single_mapping(args):
        return template  # `logging` allows an unused mapping.
    ExceptionGuard(
        notify, FORMATTING_FAILED, f"Formatting {truncate_text(template, 100)!r}"
    ).report_error(error)
    return f"{template} [{', '.join(map(to_text, args))}]" if args else template


def _is_single_mapping(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and isinstance(args[0], Mapping) and bool(args[0])


def resolve_exc_info(exc_info: object) -> BaseException | None:
    """Return the exception that `exc_info` denotes in `logging`, or None."""
    if isinstance(exc_info, tuple) and len(exc_info) == 3:
        return exc_info[1] if isinstance(exc_info[1], BaseException) else None
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exception() if exc_info else None


def capture_exc_info(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `options` for a buffered message: with the current exception, and no stack."""
    exc_info = sys.exception() if options.get("exc_info") is True else options.get("exc_info")
    return {**options, "exc_info": exc_info, "stack_info": False}


def apply_options(text: str, options: Mapping[str, Any], notify: Notify) -> str:
    """Append the traceback and the stack that `options` request, and apply the message type."""
    message_type: type[str] = options.get(MESSAGE_TYPE, str)
    with ExceptionGuard(notify, FORMATTING_FAILED, "Applying the options of a log message"):
        if message_type is Heading:
            return Heading(truncate_middle(f"{'#' * options[HEADING_DEPTH]} {text}"))
        appendices = _format_appendices(options)
        if not options.get("markdown"):
            return message_type(truncate_middle("\n".join([text, *appendices])))
        from diagnostics.sarif.markdown import format_code_block

        return Markdown(truncate_middle("\n\n".join([text, *map(format_code_block, appendices)])))
    return truncate_middle(text)


def _format_appendices(options: Mapping[str, Any]) -> list[str]:
    appendices = []
    if (exception := resolve_exc_info(options.get("exc_info"))) is not None:
        appendices.append(format_traceback(exception))
    if options.get("stack_info"):
        frames = format_stack(get_caller_frame(options.get("stacklevel", 1) - 1))
        appendices.append(f"Stack (most recent call last):\n{frames}")
    return appendices


def forward_to_logger(level: int, message: str, options: Mapping[str, Any], notify: Notify) -> None:
    """Send `message` to the `diagnostics` logger. An inherited logger level is ignored."""
    if level < LOGGER.level or level <= LOGGER.manager.disable:
        return
    with ExceptionGuard(notify, CALLBACK_FAILED, "The 'diagnostics' logger"):
        frame = get_caller_frame(options.get("stacklevel", 1) - 1)
        path, function, extra = frame.f_code.co_filename, frame.f_code.co_name, options.get("extra")
        record = LOGGER.makeRecord(
            LOGGER.name, level, path, frame.f_lineno, str(message), (), None, function, extra
        )
        LOGGER.handle(record)


def format_main_message(message: object, notify: Notify) -> str:
    """Convert a diagnostic's `message`, which may be lazy or a t-string, to a `str`."""
    with ExceptionGuard(notify, FORMATTING_FAILED, "Formatting a diagnostic's message"):
        return truncate_middle(str.__str__(str(resolve_template(message))))
    return to_text(message)


def fill_template(
    rule: Rule, args: Sequence[object], fields: Mapping[str, object], notify: Notify
) -> str:
    """Return the message of `rule` with `args` and `fields`. On failure, fill what is possible."""
    template = rule.message_default_template
    try:
        if type(rule) is Rule:  # Only a subclass can override `format_message`.
            text = format_fields(template, args, fields)
        else:
            text = to_text(rule.format_message(*args, **fields))
        return text if len(text) <= SAFE_TEXT_LENGTH else truncate_middle(text)
    except Exception as error:
        is_reserved = isinstance(error, KeyError) and error.args in (("level",), ("location",))
        hint = " (that name is reserved for a parameter of report)" if is_reserved else ""
        description = f"Formatting the message of {rule.id}"
        ExceptionGuard(notify, FORMATTING_FAILED, description).report_error(error, hint)
    try:
        text = _LenientFormatter().vformat(template, args, fields)
        unused = [name for name in fields if f"{{{name}" not in template]
    except ValueError:  # The template itself is malformed.
        text, unused = template, list(fields)
    unused_fields = [f"{name}={to_text(fields[name])}" for name in unused]
    return truncate_middle(f"{text} [{', '.join(unused_fields)}]" if unused_fields else text)


class _LenientFormatter(string.Formatter):
    """Fills the fields that it can, and leaves the other placeholders unchanged."""

    @override
    def get_field(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with SUPPRESS_ERRORS:
            value, key = super().get_field(name, args, kwargs)
            return to_text(value) if type(value) is Template else value, key
        return f"{{{name}}}", name

    @override
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        with SUPPRESS_ERRORS:
            return super().convert_field(value, conversion)
        return to_text(value)

    @override
    def format_field(self, value: Any, specification: str) -> Any:
        with SUPPRESS_ERRORS:
            return format(value, specification)
        return to_text(value)
