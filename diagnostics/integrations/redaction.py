"""Which text of a log record may be stored, given the program's filters and formatters.

If any handler has a custom filter or formatter, the log stores only text that every such handler
wrote. Filters are never called from here, because many are stateful, so a record that has not
passed through a filter loses its text.
"""

import copy
import logging
import re
import sys
import threading
from collections.abc import Iterable, Iterator

WITHHELD_MESSAGE = (
    "A message was logged, but is omitted because the program's handlers might redact it."
)

_MESSAGE_PLACEHOLDER = r"%\(message\)s|\{message\}|\$message"
_TRACEBACK_START = r"(?m)^(?=(?:Traceback|Stack) \(most recent call last\):)"


def get_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """Return the handlers for `logger`'s records, as `Logger.callHandlers` finds them."""
    handlers = list(logger.handlers)
    while logger.propagate and logger.parent is not None:
        logger = logger.parent
        handlers += logger.handlers
    effective_handlers = handlers or filter(None, [logging.lastResort])
    return [
        handler for handler in effective_handlers if not isinstance(handler, logging.NullHandler)
    ]


def would_write_record(
    handler: logging.Handler, record: logging.LogRecord, respects_level: bool = True
) -> bool:
    """Return whether `handler`, or a handler behind its buffer or queue, would write `record`.

    Only levels and `logging.Filter` instances are considered.
    """
    name_filters = [filter_ for filter_ in handler.filters if type(filter_) is logging.Filter]
    if (respects_level and record.levelno < handler.level) or not all(
        name_filter.filter(record) for name_filter in name_filters
    ):
        return False
    targets = _get_target_handlers(handler)
    return not targets or any(
        would_write_record(target, record, target_respects_level)
        for target, target_respects_level in targets
    )


def iter_redacting_handlers(handlers: Iterable[logging.Handler]) -> Iterator[logging.Handler]:
    """Yield the `handlers`, and those behind their buffers and queues, that may remove text."""
    for handler in handlers:
        if has_custom_filter(handler) or _has_custom_format(handler) or _is_opaque_queue(handler):
            yield handler
        yield from iter_redacting_handlers(target for target, _ in _get_target_handlers(handler))


def has_custom_filter(filterer: logging.Filterer) -> bool:
    """Return whether `filterer` has a filter other than `logging.Filter`, which reads no text."""
    is_default = getattr(filterer.filter, "__func__", None) is logging.Filterer.filter
    return not is_default or any(
        type(filter_) is not logging.Filter for filter_ in filterer.filters
    )


def copy_with_message(record: logging.LogRecord, message: str) -> logging.LogRecord:
    """Return a copy of `record` whose only text is `message`."""
    new_record = object.__new__(logging.LogRecord)
    vars(new_record).update(vars(record), msg=message, args=(), exc_info=None, stack_info=None)
    new_record.original_msg = (
        record.msg
    )  # Never stored. It identifies a library's routine messages.
    return new_record


class TracedRecord:
    """A log record that the handlers are processing, and each handler's result."""

    def __init__(self, record: logging.LogRecord, handlers: list[logging.Handler]) -> None:
        self.record = record
        self._handlers = handlers
        self.handle_results: dict[int, object] = {}
        """The return value of `handle`, which may be a record, by the handler's id."""
        self.formatted_texts: dict[int, str] = {}

    def get_redacted_record(self) -> logging.LogRecord | None:
        """Return the record with only the text that was written, or None if filters dropped it."""
        record = self.record
        enabled_handlers = [
            handler for handler in self._handlers if record.levelno >= handler.level
        ]
        writing_handlers = [
            handler for handler in enabled_handlers if self.handle_results.get(id(handler), True)
        ]
        if enabled_handlers and not writing_handlers:
            return None
        # A filter that only routes records, such as errors to stderr, does not redact them: they
        # still reach the console.
        relevant_handlers = (
            writing_handlers
            if any(map(_is_console, writing_handlers))
            else enabled_handlers or self._handlers
        )
        texts = [
            self._get_written_text(handler)
            for handler in iter_redacting_handlers(relevant_handlers)
        ]
        if not texts:
            return record

        def was_written(text: str) -> bool:
            return all(line in output for output in texts for line in text.splitlines())

        split_texts = [re.split(_TRACEBACK_START, text, maxsplit=1) for text in texts if text]
        messages = [
            vars(record).get("message") or record.getMessage(),
            *(split_text[0] for split_text in split_texts),
        ]
        redacted = copy_with_message(record, next(filter(was_written, messages), WITHHELD_MESSAGE))
        traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if was_written(f"{traceback}\n{record.stack_info or ''}"):
            redacted.exc_info, redacted.stack_info = record.exc_info, record.stack_info
        else:
            redacted.stack_info = next(
                filter(was_written, (split_text[-1] for split_text in split_texts)), None
            )
        return redacted

    def _get_written_text(self, handler: logging.Handler) -> str:
        """Return the text that `handler` wrote. If it was not traced, format a copy."""
        handle_result = self.handle_results.get(id(handler))
        if (has_custom_filter(handler) and not handle_result) or _is_opaque_queue(handler):
            return ""
        record = copy.copy(
            handle_result if isinstance(handle_result, logging.LogRecord) else self.record
        )
        if _overrides_format(handler):
            return handler.format(record)
        formatter = handler.formatter or logging.Formatter()
        return self.formatted_texts.get(id(handler)) or copy.copy(formatter).format(record)


def _has_custom_format(handler: logging.Handler) -> bool:
    formatter = handler.formatter
    is_default = formatter is None or (
        type(formatter) is logging.Formatter
        and not any(map(callable, vars(formatter).values()))
        and re.search(_MESSAGE_PLACEHOLDER, formatter._fmt or "")
    )
    return not is_default or _overrides_format(handler)


def _overrides_format(handler: logging.Handler) -> bool:
    return getattr(handler.format, "__func__", None) is not logging.Handler.format


def _is_opaque_queue(handler: logging.Handler) -> bool:
    """Return whether `handler` is a queue with no known listener, which may redact anything.

    The listener may be in another process, or may not have started.
    """
    is_queue = isinstance(handler, getattr(sys.modules.get("logging.handlers"), "QueueHandler", ()))
    return is_queue and not _get_target_handlers(handler)


def _get_target_handlers(handler: logging.Handler) -> list[tuple[logging.Handler, bool]]:
    """Return the handlers that `handler` forwards to, each with whether its level is respected."""
    if (module := sys.modules.get("logging.handlers")) is None:
        return []
    if isinstance(handler, module.MemoryHandler):
        return [(handler.target, False)] if handler.target is not None else []
    if not isinstance(handler, module.QueueHandler):
        return []
    thread_targets = (getattr(thread, "_target", None) for thread in threading.enumerate())
    running_listeners = (getattr(method, "__self__", None) for method in thread_targets)
    return [
        (target, listener.respect_handler_level)
        for listener in (getattr(handler, "listener", None), *running_listeners)
        if isinstance(listener, module.QueueListener) and listener.queue is handler.queue
        for target in listener.handlers
    ]


def _is_console(handler: logging.Handler) -> bool:
    stream = getattr(handler, "stream", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
