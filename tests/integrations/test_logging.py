import gc
import logging
import sys
import threading
import warnings
import weakref

import pytest

from diagnostics import LazyString, Level, Location, Observer, Rule
from diagnostics.integrations.logging import instrument_logging, record_logging
from tests.support.recorded import (
    Run,
    Spy,
    Unprintable,
    assert_mentions,
    assert_result,
    create_context,
    get_markdown,
    get_pass_path,
    get_region,
    run_script,
)


class RecordingHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append((record.msg, record.funcName, record.lineno))


@pytest.fixture
def logger(request, monkeypatch):
    """A logger without a parent, because pytest's root handlers would format each record."""
    logger = logging.getLogger(f"compiler.{request.node.name}")
    monkeypatch.setattr(logger, "parent", None)
    logger.setLevel(logging.WARNING)
    logger.addHandler(RecordingHandler())
    return logger


def test_records_below_warning_are_messages_and_others_are_results(logger):
    logger.propagate = False  # Like the logger of torch.onnx.
    with (
        create_context() as context,
        record_logging("compiler"),
        context.record_pass("fold") as pass_diagnostic,
    ):
        logger.info("Folded %d of %s", 3, "100%")
        logger.info("%(count)d left", {"count": 2})
        logger.warning("Odd {shape}")
        line = sys._getframe().f_lineno - 1
        logger.critical("Lost")
    run = Run(context)
    assert pass_diagnostic.additional_messages == ["Folded 3 of 100%", "2 left"]
    assert list(zip(run.levels, run.texts, strict=True))[:2] == [
        ("warning", "Odd {shape}"),
        ("error", "Lost"),
    ]
    assert (get_pass_path(run.results[0]), get_region(run.results[0])["startLine"]) == (
        "fold",
        line,
    )


@pytest.mark.parametrize(("verbosity", "calls"), [(logging.INFO, 0), (logging.DEBUG, 1)])
def test_verbosity_decides_what_is_formatted(logger, verbosity, calls):
    spy = Spy()
    with create_context(verbosity) as context, record_logging(logger), context.record_pass("fold"):
        logger.debug("%s", LazyString(spy))
    assert spy.calls == calls


def test_dropped_records_are_logged_if_their_pass_fails(logger):
    context = create_context(failure_verbosity_level=logging.DEBUG)
    with (  # noqa: PT012
        context,
        record_logging(logger),
        pytest.raises(KeyError),
        context.record_pass("a") as pass_diagnostic,
    ):
        logger.debug("The last thing tried")
        raise KeyError
    assert pass_diagnostic.additional_messages[0] == "The last thing tried"


def test_host_handlers_receive_the_same_records(logger):
    def emit_records():
        logger.setLevel(logging.WARNING)
        logger.info("dropped")
        logger.warning("shown")
        logger.handle(logging.makeLogRecord({"msg": "from a queue", "levelno": logging.DEBUG}))
        logger.setLevel(logging.INFO)
        logger.debug("dropped")
        logger.info("now shown")

    emit_records()
    before, logger.handlers[0].records = logger.handlers[0].records, []
    with create_context(logging.DEBUG), record_logging(logger):
        emit_records()
    assert logger.handlers[0].records == before
    assert len(before) == 3
    assert not logger.isEnabledFor(logging.DEBUG)


def test_last_resort_and_warnings_print_as_before_and_are_recorded_once(tmp_path):
    code = """
        import contextlib, warnings
        from diagnostics.integrations.logging import record_logging
        block = record_logging() if os.environ["ON"] else contextlib.nullcontext()
        with DiagnosticContext("tool", "1.0", output="log.sarif"), block:
            logging.getLogger("a").warning("first")
            warnings.warn("second")
            warnings.warn_explicit("hidden", DeprecationWarning, "other.py", 1)
            logging.captureWarnings(True)
            logging.basicConfig()
            warnings.warn("third")
    """
    assert run_script(tmp_path, code, ON="").stderr == run_script(tmp_path, code, ON="1").stderr
    texts = Run(tmp_path / "log.sarif").texts
    assert texts == ["first", "UserWarning: second", "UserWarning: third"]


def test_one_call_site_is_one_result_with_a_count_and_examples(logger):
    spy = Spy()
    with create_context() as context, record_logging(logger), record_logging("compiler"):
        for index in range(848):
            logger.warning("Skipped w%d, %s", index, LazyString(spy))
    result = Run(context).only_result
    assert_mentions(result["message"]["text"], "Skipped w0, built", "848")
    assert result["properties"]["count"] == 848
    assert get_markdown(result).count("Skipped w") == 1 + 4
    assert spy.calls == 5


def test_exc_info_adds_the_cause_and_retains_no_objects(logger):
    class Model:
        pass

    def convert(model):
        raise ValueError("bad opset")

    with create_context() as context, record_logging(logger):
        model = Model()
        reference = weakref.ref(model)
        try:
            convert(model)
        except ValueError:
            logger.warning("Not converted", exc_info=True)
        del model
        gc.collect()
        assert reference() is None
    run = Run(context)
    assert_mentions(run.only_result["message"]["text"], "Not converted", "ValueError: bad opset")
    assert "in convert" in get_markdown(run.only_result)


def test_exception_that_is_logged_and_raised_again_is_one_error(logger):
    def lower():
        try:
            raise KeyError("Gelu")
        except KeyError:
            logger.exception("Cannot lower")
            raise

    context = create_context()
    with pytest.raises(KeyError), context, record_logging(logger), context.record_pass("lower"):
        lower()
    assert Run(context).levels == ["error"]


def test_warning_is_a_result_at_its_source_line():
    with create_context() as context, record_logging(), warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        for index in range(3):
            warnings.warn(f"old {index}", FutureWarning, stacklevel=1)
        line = sys._getframe().f_lineno - 1
    run = Run(context)
    assert_result(run.only_result, "DIAG102", None, "FutureWarning: old 0")
    assert run.only_result["properties"]["count"] == 3
    assert get_region(run.only_result)["startLine"] == line


def test_unselected_loggers_and_warnings_are_not_recorded(logger):
    block = record_logging(logger.name[:-1], warnings=False)
    with create_context() as context, block, warnings.catch_warnings(record=True):
        logger.error("Its name only starts the same")
        warnings.warn("unasked", stacklevel=1)
    assert Run(context).results == []


def test_only_displayed_records_are_recorded_without_logger_names(logger):
    with create_context(logging.DEBUG) as context, record_logging():
        logger.info("below the logger's level")
        logger.setLevel(logging.DEBUG)
        logger.handlers[0].setLevel(logging.INFO)
        logger.debug("below the handler's level")
        logger.info("shown")
        logger.handlers = [logging.NullHandler()]
        logger.error("written nowhere")
    assert [diagnostic.additional_messages for diagnostic in context.diagnostics] == [["shown"]]


def test_verbose_captures_user_loggers_but_not_package_loggers(logger):
    with create_context() as context, instrument_logging([], verbose=True):
        logging.getLogger("pytest.inner").info("a package's")
        logger.info("the program's")
    assert [diagnostic.additional_messages for diagnostic in context.diagnostics] == [
        ["the program's"]
    ]


def test_warning_is_recorded_only_if_a_custom_showwarning_displays_it():
    with create_context() as context, record_logging(), warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        original_showwarning = warnings.showwarning

        def show_selectively(message, *args):
            if "printed" in str(message):
                print(message)
            elif "hidden" not in str(message):
                original_showwarning(message, *args)

        warnings.showwarning = show_selectively
        warnings.warn("hidden", stacklevel=1)
        warnings.warn("printed", stacklevel=1)
        warnings.warn("passed on", stacklevel=1)
    assert Run(context).texts == ["UserWarning: printed", "UserWarning: passed on"]
    assert sys.getprofile() is None


def test_warning_with_an_explicit_location_is_reported_there_with_its_first_line():
    class Deprecated(Warning):
        def __diagnostic_location__(self):
            return Location.from_offsets("main.vy", self.args[1], 9, source="enum A:\nB\n")

        def __str__(self):
            return self.args[0]

    with create_context() as context, record_logging(), warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        for offset in 0, 8:
            warnings.warn(Deprecated("enum is old\n\n  1 enum A:\n  --^", offset), stacklevel=1)
    run = Run(context)
    assert run.texts == ["Deprecated: enum is old"] * 2
    assert [get_region(result)["startLine"] for result in run.results] == [1, 2]
    assert "  1 enum A:\n  --^" in get_markdown(run.results[0])


def test_log_messages_are_not_recorded_recursively(logger):
    class ReentrantObserver(Observer):
        def line_logged(self, diagnostic, level, text):
            logger.info("heard")

    library_logger, handler = logging.getLogger("diagnostics"), RecordingHandler()
    library_logger.addHandler(handler)
    try:
        context = create_context(observers=[ReentrantObserver()])
        with context, record_logging(""), context.record_pass("fold") as pass_diagnostic:
            pass_diagnostic.warning("own")
    finally:
        library_logger.removeHandler(handler)
    assert pass_diagnostic.additional_messages == ["own", "heard"]
    assert Run(context).levels == ["none"]


def test_invalid_records_do_not_raise(logger):
    with create_context() as context, record_logging(logger):
        logger.warning("%d", "text")
        logger.warning(Unprintable())
        logger.warning("")
        logger.info("%s %s", 1)
        logger.info("Refused only if it is admitted", extra={"name": "taken"})
        logger.warning("two\nlines \ud800", stack_info=True, exc_info=True)
    assert Run(context).levels.count("warning") == 4


def test_disabled_rule_formats_nothing(logger):
    spy = Spy()
    with create_context(rule_levels={"log-record": None}) as context, record_logging(logger):
        for _ in range(2):
            logger.warning("%s", LazyString(spy))
    assert (Run(context).results, spy.calls) == ([], 0)


def test_list_of_logger_names_is_rejected():
    with pytest.raises(TypeError, match="record_logging"):
        record_logging(["a", "b"])


def test_warning_class_with_a_rule_is_reported_under_that_rule():
    rules = {FutureWarning: Rule("C1", "deprecated", "Deprecated.", level=Level.NOTE)}
    context = create_context(exception_rules=rules)
    with context, record_logging(), warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        for name in "ab":
            warnings.warn(f"{name} is old\nUse c.", FutureWarning, stacklevel=1)
    run = Run(context)
    assert (run.texts, run.levels) == (["a is old", "b is old"], ["note", "note"])
    assert run.results[0]["ruleId"] == "C1"


def test_error_from_a_thread_with_an_ambiguous_context_is_reported_without_text(logger):
    opened, done, other_context = threading.Event(), threading.Event(), create_context()

    def hold_context_open():
        with other_context:
            opened.set()
            done.wait(30)

    server_thread = threading.Thread(target=hold_context_open)
    with create_context() as context, record_logging():
        server_thread.start()
        opened.wait(30)
        orphan_thread = threading.Thread(target=logger.error, args=["private"])
        orphan_thread.start()
        orphan_thread.join()
        done.set()
        server_thread.join()
    for run in Run(context), Run(other_context):
        assert run.levels == ["error"]
        assert "private" not in run.texts[0]
