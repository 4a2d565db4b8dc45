"""A report reaches its context or the `diagnostics` logger, and never another context."""

import asyncio
import logging
import logging.handlers

import pytest

from diagnostics import LazyString, Level, record_pass, report
from diagnostics.core import recorder
from diagnostics.core.state import suspend_recording
from tests.support.recorded import RULE, Run, Spy, create_context, run_script

LOGGER = logging.getLogger("diagnostics")


@pytest.fixture
def log_records():
    handler = logging.handlers.BufferingHandler(100)
    LOGGER.addHandler(handler)
    yield handler.buffer
    LOGGER.removeHandler(handler)
    LOGGER.setLevel(logging.NOTSET)


def test_error_without_a_context_goes_to_the_logger(log_records):
    report(RULE, what="gelu", level=Level.ERROR)
    [record] = log_records
    assert (record.name, record.levelno, record.pathname) == (
        "diagnostics",
        logging.ERROR,
        __file__,
    )
    assert "Found gelu." in record.getMessage()


def test_report_without_a_context_is_not_formatted_unless_the_logger_admits_it(log_records):
    spy = Spy()
    report(RULE, what=LazyString(spy))
    with suspend_recording():
        report(RULE, what=LazyString(spy), level=Level.ERROR)
    LOGGER.setLevel(logging.CRITICAL)
    report(RULE, what=LazyString(spy), level=Level.ERROR)
    assert (spy.calls, log_records) == (0, [])


@pytest.mark.parametrize("other_count", [1, 2])
def test_task_that_outlives_its_context_reaches_no_other(log_records, other_count):
    async def report_later(event):
        with record_pass("spans the close"):
            await event.wait()
        report(RULE, what="first", level=Level.ERROR)
        with create_context():
            pass
        report(RULE, what="second", level=Level.ERROR)

    async def start_task(event):
        with create_context():
            task = asyncio.create_task(report_later(event))
            await asyncio.sleep(0)
        return task

    async def wait_in_context(task):
        with create_context() as context:
            await task
        return context.diagnostics

    async def serve():
        event = asyncio.Event()
        task = await start_task(event)
        other_contexts = asyncio.gather(*(wait_in_context(task) for _ in range(other_count)))
        event.set()
        return await other_contexts

    assert asyncio.run(serve()) == [[]] * other_count
    assert len(log_records) == 2


def test_inherited_context_is_ignored_but_a_copied_one_is_used(tmp_path):
    code = """
        import contextvars
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        with DiagnosticContext("a", "1") as first:
            pool.submit(int).result()
            copied = contextvars.copy_context()
            with DiagnosticContext("b", "1") as second:
                pool.submit(copied.run, report, RULE, what="copied").result()
                pool.submit(report, RULE, what="inherited").result()
        for context in first, second:
            print(*(diagnostic.rule.id for diagnostic in context.diagnostics))
    """
    process = run_script(tmp_path, code, PYTHON_THREAD_INHERIT_CONTEXT="1")
    assert process.stdout.splitlines() == ["T001 DIAG011", "DIAG011"]


def test_each_level_keeps_an_active_result_past_the_limit(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STORED", 1)
    monkeypatch.setattr(recorder, "MAX_OVERFLOW_PER_LEVEL", 1)
    with create_context() as context:
        for index in range(3):
            report(RULE, what=index, level=Level.NOTE)
        report(RULE, what="suppressed").suppress()
        report(RULE, what="raised", level=Level.NOTE).level = Level.WARNING
        report(RULE, what="dropped")
    run = Run(context)
    assert run.texts == ["Found 0.", "Found 1.", "Found suppressed.", "Found raised."]
    assert run.bag["dropped"] == {"diagnostics": 2}


def test_context_saves_its_log_in_a_subinterpreter(tmp_path):
    code = """
        from concurrent.futures import InterpreterPoolExecutor
        source = '''if True:
            from diagnostics import *
            with DiagnosticContext("a", "1", output="a.sarif") as context:
                with record_pass("lower", ir=str, verify=lambda: True):
                    report(Rule("T001", "finding", "Found."))
                context.show()
        '''
        with InterpreterPoolExecutor(1) as pool:
            pool.submit(exec, source, {}).result()
    """
    process = run_script(tmp_path, code, RANK="0")
    assert process.returncode == 0, process.stderr
    assert Run(tmp_path / "a.sarif").only_result["ruleId"] == "T001"
