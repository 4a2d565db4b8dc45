"""An exception from a signal handler, and a `MemoryError`, always reach the host."""

import contextlib
import gc
import logging
import multiprocessing  # noqa: F401 (with it, making a `LogRecord` swallows exceptions)
import random
import signal
import sys
import tokenize
from concurrent.futures import ThreadPoolExecutor

import pytest

from diagnostics import LazyString, Observer, diagnose_call, record_pass, report
from diagnostics.integrations.logging import record_logging
from tests.support import needs
from tests.support.recorded import CALL, RULE, Run, create_context, run_script

pytestmark = needs.posix


@contextlib.contextmanager
def raise_on_alarm(exception_type):
    """Raise `exception_type` on SIGALRM inside the block. Yield the list of interrupted lines."""
    alarm_sites = []

    def handle_alarm(signal_number, frame):
        alarm_sites.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        raise exception_type("too slow")

    previous = signal.signal(signal.SIGALRM, handle_alarm)
    try:
        yield alarm_sites
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def trigger_alarm(*arguments):
    signal.raise_signal(signal.SIGALRM)


class AlarmTrigger(Observer):
    __str__ = __diagnostic_repr__ = __diagnostic_location__ = pass_started = trigger_alarm


def run_pass(**callbacks):
    with record_pass("slow", **callbacks):
        pass


CALLBACKS = {
    "argument": lambda: report(RULE, what="x").info("%s", AlarmTrigger()),
    "lazy": lambda: report(RULE, what="x").info(LazyString(trigger_alarm)),
    "field": lambda: report(RULE, what=AlarmTrigger()),
    "location": lambda: report(RULE, what="x", location=AlarmTrigger()),
    "summary": lambda: diagnose_call(CALL)(id)(AlarmTrigger()),
    "record": lambda: logging.getLogger("app").info("%s", AlarmTrigger()),
    "ir": lambda: run_pass(ir=trigger_alarm),
    "verify": lambda: run_pass(verify=trigger_alarm),
    "outputs": lambda: run_pass(outputs=trigger_alarm),
}


@pytest.mark.parametrize("callback_name", [*CALLBACKS, "observer"])
def test_timeout_inside_a_user_callback_reaches_the_host(callback_name):
    context = create_context(
        logging.DEBUG, observers=[AlarmTrigger()] * (callback_name == "observer")
    )
    with context, record_logging("app"), raise_on_alarm(TimeoutError):
        with pytest.raises(TimeoutError, match="too slow"):
            CALLBACKS.get(callback_name, run_pass)()
    assert Run(context).notification_texts == []


def test_timeout_signaled_from_another_thread_during_a_source_read_propagates(
    tmp_path, monkeypatch
):
    code = compile("report(RULE, what='x')", tmp_path / "new.py", "exec")
    (tmp_path / "new.py").write_text("report(RULE, what='x')")
    with ThreadPoolExecutor(1) as pool, create_context(), raise_on_alarm(TimeoutError):
        pool.submit(int).result()
        monkeypatch.setattr(tokenize, "open", lambda path: pool.submit(trigger_alarm).result())
        with pytest.raises(TimeoutError, match="too slow"):
            exec(code)
        monkeypatch.undo()


@pytest.fixture
def no_gc_callbacks():
    """Python discards exceptions from finalizers and GC callbacks. Hypothesis adds a callback."""
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    gc.collect()
    yield
    gc.callbacks[:] = callbacks


@pytest.mark.parametrize("exception_type", [TimeoutError, RuntimeError])
def test_timeout_at_a_random_time_is_never_swallowed(tmp_path, exception_type, no_gc_callbacks):
    generator, call, swallowed = random.Random(0), diagnose_call(CALL)(abs), []
    with create_context(output=tmp_path / "log.sarif"), record_logging("app"):
        for _ in range(150):
            with raise_on_alarm(exception_type) as alarm_sites, contextlib.suppress(exception_type):
                signal.setitimer(signal.ITIMER_REAL, generator.uniform(0.0001, 0.0005))
                while not alarm_sites:
                    with record_pass("lower"):
                        report(RULE, what=call(-1)).info("node %d", 7)
                        logging.getLogger("app").info("step")
                swallowed += alarm_sites
    assert (swallowed, Run(tmp_path / "log.sarif", check=False).notification_texts) == ([], [])


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("megabytes", [170, 260])
def test_memory_error_reaches_the_host_and_the_log(tmp_path, megabytes):
    code = f"""
        import resource
        context, allocations = DiagnosticContext("tool", "1", output="log.sarif"), []
        resource.setrlimit(resource.RLIMIT_AS, ({megabytes} << 20, -1))
        try:
            with context, record_pass("unroll"):
                while True:
                    allocations.append(bytes(100))
        except MemoryError:
            allocations.clear()
            sys.exit(7)
    """
    assert run_script(tmp_path, code).returncode == 7
    assert b"MemoryError" in b"".join(map(type(tmp_path).read_bytes, tmp_path.glob("log.sarif*")))
