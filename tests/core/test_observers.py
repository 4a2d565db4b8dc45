import contextlib
import logging
import random
import threading

import pytest

from diagnostics import (
    Diagnostic,
    Level,
    Observer,
    add_observer,
    current_context,
    diagnose_call,
    record_pass,
    report,
)
from tests.support.recorded import (
    CALL,
    RULE,
    EventRecorder,
    Run,
    Spy,
    assert_mentions,
    create_context,
)


def test_each_event_is_dispatched_once_and_in_order():
    events = EventRecorder()
    with create_context(observers=[events]) as context, context.record_pass("p") as pass_diagnostic:
        pass_diagnostic.info("open")
        pass_diagnostic.debug("dropped")
        diagnostic = Diagnostic(RULE, message="m")
        diagnostic.info("early")
        context.log(diagnostic)
        context.log(diagnostic)
        diagnostic.warning("late")
    assert events.seen == [
        ("started", "p"),
        ("line", logging.INFO, "open"),
        ("logged", "m", "early"),
        ("line", logging.WARNING, "late"),
        ("logged", "p", "open"),
        ("ended", "p"),
    ]


@pytest.mark.parametrize(("handled", "level"), [((KeyError,), Level.WARNING), ((), Level.ERROR)])
def test_exception_is_dispatched_once_at_its_final_level(handled, level):
    class LevelRecorder(Observer):
        def diagnostic_logged(self, diagnostic):
            levels.append(diagnostic.level)

    levels = []
    with (
        contextlib.suppress(KeyError),
        create_context(observers=[LevelRecorder()]),
        record_pass("outer"),
        contextlib.suppress(*handled),
        record_pass("middle"),
        record_pass("inner"),
    ):
        raise KeyError
    assert [logged_level for logged_level in levels if logged_level is not Level.NONE] == [level]


def test_observer_that_raises_affects_neither_the_host_nor_other_observers():
    class FailingObserver(Observer):
        def pass_started(self, diagnostic):
            raise ValueError(diagnostic.message)

    events = EventRecorder()
    with create_context(observers=[FailingObserver(), events]) as context:
        for name in "ab":
            with record_pass(name):
                pass
    assert len(events.seen) == 6
    run = Run(context)
    assert run.notification_ids == ["DIAG902"]
    assert_mentions(run.notification_texts[0], "FailingObserver.pass_started", "ValueError: a")


def test_observers_that_report_do_not_recurse_forever():
    class ReportingObserver(Observer):
        def diagnostic_logged(self, diagnostic):
            report(RULE, what="echo")

    events = EventRecorder()
    with create_context(observers=[ReportingObserver(), ReportingObserver(), events]) as context:
        report(RULE, what="x")
    assert len(events.seen) == len(context.diagnostics) == 5


def test_process_observer_receives_events_with_and_without_a_context():
    spy = Spy()
    with add_observer(events := EventRecorder()):
        with record_pass("bare", ir=spy, verify=spy):
            assert current_context() is None
            diagnose_call(CALL, level=Level.ERROR)(abs)(1)  # With no context it does not raise.
        with create_context(), record_pass("inside"):
            pass
    with record_pass("after"):
        pass
    assert [event[1] for event in events.seen if event[0] == "ended"] == ["abs", "bare", "inside"]
    assert spy.calls == 0


@pytest.mark.parametrize("create_context", [contextlib.nullcontext, create_context])
def test_sampling_selects_complete_passes_and_preserves_the_global_random_state(create_context):
    state, sampled, unsampled = random.getstate(), EventRecorder(), EventRecorder()
    call = diagnose_call(CALL)(abs)
    with add_observer(sampled, sample_rate=0.25), add_observer(unsampled), create_context():
        for index in range(1000):
            call(index)
            with record_pass("block"):
                pass
    event_kinds = [event[0] for event in sampled.seen]
    assert (
        300
        < event_kinds.count("started")
        == event_kinds.count("ended")
        == event_kinds.count("logged")
        < 700
    )
    assert [event[0] for event in unsampled.seen].count("ended") == 2000
    assert random.getstate() == state


def test_unsampled_call_formats_nothing():
    call = diagnose_call(
        CALL, format_argument=pytest.fail, diagnostic_message_formatter=pytest.fail
    )
    with add_observer(events := EventRecorder(), sample_rate=0):
        assert call(abs)(-1) == 1
    assert events.seen == []


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan"), "all"])
def test_invalid_sample_rate_is_rejected(rate):
    with pytest.raises(ValueError, match="sample_rate"):
        add_observer(Observer(), sample_rate=rate)


def test_observers_can_be_added_and_removed_while_threads_record():
    def record_passes():
        while not stop.is_set():
            with record_pass("p"):
                started.set()

    stop, started, observers = threading.Event(), threading.Event(), []
    threads = [threading.Thread(target=record_passes) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(20):
        observers.append(EventRecorder())
        with add_observer(observers[-1]):
            started.clear()
            started.wait(10)
    stop.set()
    for thread in threads:
        thread.join()
    assert any(observer.seen for observer in observers)
    for observer in observers:
        assert observer.seen.count(("started", "p")) == observer.seen.count(("ended", "p"))
