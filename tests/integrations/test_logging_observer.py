"""`LoggingObserver` sends diagnostics to the application's handlers."""

import logging
import logging.handlers

import pytest

from diagnostics import Diagnostic, Level, Location, add_observer, record_pass, report
from diagnostics.integrations.logging import LoggingObserver, record_logging
from tests.support.recorded import RULE, Run, create_context


@pytest.fixture
def logger(request):
    logger = logging.getLogger(request.node.name)
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.handlers.BufferingHandler(capacity=100))
    return logger


def get_records(logger):
    return logger.handlers[0].buffer


def test_record_has_the_level_location_and_diagnostic(logger):
    with create_context(observers=[LoggingObserver(logger.name)]), record_pass("quiet"):
        diagnostic = report(RULE, what="100%s", level=Level.NOTE, location=Location("a.toy", 3))
        diagnostic.level = Level.ERROR
    (record,) = get_records(logger)
    assert (record.levelname, record.pathname, record.lineno) == ("INFO", "a.toy", 3)
    assert (record.getMessage(), record.diagnostic) == ("Found 100%s.", diagnostic)


def test_level_of_the_logger_applies_until_the_diagnostic_reaches_it(logger):
    logger.setLevel(logging.ERROR)
    with create_context(observers=[LoggingObserver(logger)]) as context, record_logging(logger):
        diagnostic = report(RULE, what="password=hunter2secret")
        context.log(Diagnostic(RULE, Level.ERROR).suppress())
        assert get_records(logger) == []
        diagnostic.level = Level.ERROR
    assert [record.getMessage() for record in get_records(logger)] == ["Found password=<hidden>."]


def test_record_logging_and_the_observer_emit_no_duplicates(logger):
    with create_context(observers=[LoggingObserver(logger)]) as context, record_logging(logger):
        report(RULE, what="x")
        logger.warning("From logging.")
        logger.info("Outside any pass.")
    messages = [record.getMessage() for record in get_records(logger)]
    assert messages == ["Found x.", "From logging.", "Outside any pass."]
    assert Run(context).rule_ids == [RULE.id, "DIAG101", "DIAG105"]


def test_error_outside_a_context_is_emitted_once(logger, caplog):
    with add_observer(LoggingObserver(logger)):
        report(RULE, what="x", level=Level.ERROR)
    assert [record.name for record in caplog.records] == [logger.name]


def test_later_changes_emit_no_second_record_and_are_visible_in_the_first(logger):
    with create_context(observers=[LoggingObserver(logger)]):
        diagnostic = report(RULE, what="x")
        diagnostic.message = "Changed."
        diagnostic.suppress()
    (record,) = get_records(logger)
    assert record.getMessage() == "Found x."
    assert (record.diagnostic.message, record.diagnostic.is_suppressed) == ("Changed.", True)


def test_diagnostic_suppressed_below_the_level_of_the_logger_is_never_emitted(logger):
    logger.setLevel(logging.ERROR)
    with create_context(observers=[LoggingObserver(logger)]):
        diagnostic = report(RULE, what="x", level=Level.NOTE)
        diagnostic.suppress()
        diagnostic.level = Level.ERROR
    assert get_records(logger) == []
