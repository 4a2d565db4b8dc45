import copy
import io
import json
import logging
import logging.handlers
import queue
import sys
import warnings

import pytest

from diagnostics.integrations.logging import record_logging
from diagnostics.integrations.redaction import WITHHELD_MESSAGE
from tests.support.recorded import Run, assert_mentions, create_context

SECRET = "-".join(["made", "up"])  # The log quotes this file's lines.


def redact_in_place(record):
    record.msg, record.args = record.getMessage().replace(SECRET, "***"), ()
    return True


def redact_arguments(record):
    record.args = ("***",)
    return True


def redact_get_message(record):
    text = record.getMessage().replace(SECRET, "***")
    record.getMessage = lambda: text
    return True


def redact_copy(record):
    redact_in_place(record := copy.copy(record))
    return record


def drop_secret_records(record):
    return SECRET not in record.getMessage()


def create_handler(*filters, level=0, stream=None):
    handler = logging.StreamHandler(stream or io.StringIO())
    handler.filters, handler.level = list(filters), level
    return handler


def create_logger(*handlers, level=logging.INFO):
    logger = logging.Logger("app", level)
    logger.handlers = list(handlers)
    return logger


def record_action(action, *names):
    """Call `action` under `record_logging(*names)`, and return the run, checked for `SECRET`."""
    with create_context() as context, record_logging(*names):
        action()
    run = Run(context)
    assert SECRET not in json.dumps(run.log)
    return run


def record_secret_error(logger):
    """Log an error that contains `SECRET` to `logger`, and return the recorded messages."""
    return record_action(lambda: logger.error("token %s", SECRET)).texts


@pytest.mark.parametrize(
    "redact",
    [redact_in_place, redact_arguments, redact_get_message, redact_copy],
)
@pytest.mark.parametrize("order", [1, -1])
def test_text_removed_by_any_handler_filter_is_not_recorded(redact, order):
    handlers = [create_handler(), create_handler(redact)][::order]
    assert record_secret_error(create_logger(*handlers)) == ["token ***"]


def test_overridden_filter_method_is_respected():
    class FilteringHandler(logging.StreamHandler):
        def filter(self, record):
            return redact_in_place(record)

    assert record_secret_error(create_logger(FilteringHandler(io.StringIO()))) == ["token ***"]


def test_text_of_a_dropped_record_is_recorded_only_if_the_console_displays_it():
    assert record_secret_error(create_logger(create_handler(drop_secret_records))) == []
    assert record_secret_error(
        create_logger(create_handler(drop_secret_records), create_handler())
    ) == [WITHHELD_MESSAGE]
    routed = create_logger(create_handler(lambda record: False), create_handler(stream=sys.stderr))
    assert record_action(lambda: routed.error("plain")).texts == ["plain"]


def test_a_traceback_that_a_filter_rewrites_is_recorded_as_rewritten():
    def redact(record):
        record.exc_text = "KeyError: ***"
        return True

    logger = create_logger(create_handler(redact))
    run = record_action(lambda: logger.error("failed", exc_info=KeyError(SECRET)))
    assert "KeyError: " in run.only_result["message"]["markdown"]


def test_a_filter_behind_a_buffer_or_a_queue_withholds_the_text():
    buffer = logging.handlers.MemoryHandler(9, logging.CRITICAL, create_handler(redact_in_place))
    assert record_secret_error(create_logger(buffer)) == [WITHHELD_MESSAGE]
    listener = logging.handlers.QueueListener(queue.Queue(), create_handler(redact_in_place))
    listener.start()
    try:
        queued = create_logger(logging.handlers.QueueHandler(listener.queue))
        assert record_secret_error(queued) == [WITHHELD_MESSAGE]
    finally:
        listener.stop()


@pytest.mark.parametrize("stopped_by", ["logger", "handler", "logger with the filter"])
def test_record_that_bypasses_filters_is_withheld_without_calling_them(stopped_by):
    calls = []
    if stopped_by == "handler":
        logger = create_logger(create_handler(calls.append, level=logging.ERROR))
    elif stopped_by == "logger":
        logger = create_logger(create_handler(calls.append), level=logging.ERROR)
    else:
        logger = create_logger(create_handler(), level=logging.ERROR)
        logger.addFilter(calls.append)
    run = record_action(lambda: (logger.info(SECRET), logger.warning(SECRET)), "app")
    assert (run.texts, calls) == ([WITHHELD_MESSAGE], [])
    assert run.notification_ids == ["DIAG150"]


def test_exception_from_a_filter_propagates_and_leaks_nothing():
    def log_secret():
        with pytest.raises(ZeroDivisionError):
            create_logger(create_handler(lambda record: 1 / 0)).error(SECRET)

    assert record_action(log_secret).texts == [WITHHELD_MESSAGE]


def test_captured_warning_is_recorded_after_filtering(monkeypatch):
    logger = logging.getLogger("py.warnings")
    monkeypatch.setattr(logger, "handlers", [create_handler(redact_in_place)])
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        logging.captureWarnings(True)
        try:
            run = record_action(lambda: warnings.warn(f"token {SECRET}", stacklevel=1))
        finally:
            logging.captureWarnings(False)
    assert run.texts == ["UserWarning: token ***"]


def test_record_factory_redacts_capture_only_records():
    def create_redacted_record(*arguments):
        record = logging.LogRecord(*arguments)
        record.msg = record.msg.replace("hunter2", "***")
        return record

    logging.setLogRecordFactory(create_redacted_record)
    try:
        with (
            create_context() as context,
            record_logging("factory"),
            context.record_pass("a") as pass_diagnostic,
        ):
            logging.getLogger("factory").info("The password is hunter2")
    finally:
        logging.setLogRecordFactory(logging.LogRecord)
    assert pass_diagnostic.additional_messages == ["The password is ***"]


class RedactingFormatter(logging.Formatter):
    calls = 0

    def format(self, record):
        self.calls += 1
        return super().format(record).replace(SECRET, "***")


class RedactingHandler(logging.StreamHandler):
    def format(self, record):
        return super().format(record).replace(SECRET, "***")


def create_formatted_handler(formatter, **options):
    handler = create_handler(**options)
    handler.setFormatter(formatter)
    return handler


@pytest.mark.parametrize(
    "handler",
    [
        create_formatted_handler(RedactingFormatter()),
        create_formatted_handler(logging.Formatter("%(message).6s***")),
        RedactingHandler(io.StringIO()),
        logging.handlers.MemoryHandler(
            9, logging.CRITICAL, create_formatted_handler(RedactingFormatter())
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_text_removed_by_any_handler_formatter_is_not_recorded(handler, order):
    assert record_secret_error(create_logger(*[create_handler(), handler][::order])) == [
        "token ***"
    ]


def test_formatters_with_different_output_withhold_the_text():
    first, second = (
        create_formatted_handler(RedactingFormatter(f"{prefix} %(message)s")) for prefix in "12"
    )
    assert record_secret_error(create_logger(first, second)) == [WITHHELD_MESSAGE]


def test_formatter_that_removes_nothing_preserves_the_text_and_is_called_once():
    formatter = RedactingFormatter("%(asctime)s %(message)s")
    logger = create_logger(create_formatted_handler(formatter))
    run = record_action(lambda: logger.error("No %s", "luck", exc_info=KeyError("k")))
    assert (len(run.results), formatter.calls) == (1, 1)
    assert run.texts[0].startswith("No luck")
    assert_mentions(run.texts[0], "KeyError: 'k'")


def test_traceback_is_recorded_as_the_formatter_wrote_it():
    def log_exception():
        try:
            raise KeyError(SECRET)
        except KeyError:
            create_logger(
                create_formatted_handler(RedactingFormatter("%(name)s: %(message)s"))
            ).exception("failed")

    run = record_action(log_exception)
    assert run.texts == ["failed"]
    assert "KeyError: '***'" in run.only_result["message"]["markdown"]


def test_formatter_redacts_capture_only_records():
    formatter = RedactingFormatter()
    logger = create_logger(create_formatted_handler(formatter), level=logging.CRITICAL)
    run = record_action(lambda: logger.error("token %s", SECRET), "app")
    assert (run.texts, formatter.calls) == (["token ***"], 0)
