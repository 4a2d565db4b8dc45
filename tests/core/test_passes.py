import gc
import logging
import weakref

import pytest

from diagnostics import LazyString, Level, diagnose_call
from tests.support.recorded import CALL, RULE, Run, Spy, create_context, get_markdown, get_pass_path


def test_every_pass_is_in_the_timeline_and_only_some_are_results():
    with create_context() as context, context.record_pass("export"):
        with context.record_pass("silent") as pass_diagnostic:
            pass_diagnostic.debug("dropped")
        with context.record_pass("talks") as pass_diagnostic:
            pass_diagnostic.info("a line")
        with context.record_pass("warns") as pass_diagnostic:
            pass_diagnostic.level = Level.WARNING
    run = Run(context)
    assert [get_pass_path(result) for result in run.results] == ["export/talks", "export/warns"]
    assert [(entry["name"], entry.get("parent"), entry.get("result")) for entry in run.passes] == [
        ("export", None, None),
        ("silent", 0, None),
        ("talks", 0, 0),
        ("warns", 0, 1),
    ]
    outer, *inner = run.passes
    for entry in inner:
        assert 0 <= entry["startNs"] - outer["startNs"] <= outer["durationNs"] - entry["durationNs"]


def test_passes_may_end_in_any_order():
    with create_context() as context:
        first, second = context.record_pass("first"), context.record_pass("second")
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        context.report(RULE, what="inside")
        second.__exit__(None, None, None)
        context.report(RULE, what="outside")
    run = Run(context)
    assert [get_pass_path(result) for result in run.results] == ["first/second", None]
    assert run.statuses == {"first": "ok", "second": "ok"}


def test_save_inside_a_pass_includes_its_messages_so_far():
    with create_context() as context, context.record_pass("open") as pass_diagnostic:
        pass_diagnostic.info("so far")
        run = Run(context)
    assert "so far" in get_markdown(run.only_result)
    assert (run.statuses, Run(context).statuses) == ({"open": "interrupted"}, {"open": "ok"})


class Model:
    def format_ir(self):
        return "ir"

    def verify_ir(self):
        pass


@pytest.mark.parametrize("verbosity", [logging.DEBUG, logging.INFO])
def test_no_host_object_is_retained(verbosity):
    @diagnose_call(CALL)
    def lower(model):
        with context.record_pass(
            "p", ir=model.format_ir, verify=model.verify_ir
        ) as pass_diagnostic:
            pass_diagnostic.debug("%s", model)
            context.report(RULE, what=model)
            raise KeyError(model)

    gc.disable()
    try:
        with create_context(verbosity, failure_verbosity_level=logging.DEBUG) as context:
            model = Model()
            reference = weakref.ref(model)
            with pytest.raises(KeyError):
                lower(model)
            del model
            assert reference() is None
    finally:
        gc.enable()


def test_buffered_messages_are_formatted_only_if_the_pass_fails():
    spy, shape = Spy(), [1]
    with create_context(failure_verbosity_level=logging.DEBUG) as context:
        with context.record_pass("fine") as passing:
            passing.debug(LazyString(spy))
            assert not passing.isEnabledFor(logging.DEBUG)
        with pytest.raises(KeyError), context.record_pass("fails") as failing:  # noqa: PT012
            failing.debug("first %s", shape)
            failing.log(logging.DEBUG - 1, "too low")
            failing.info("second")
            with failing.log_section(logging.DEBUG, "Third"):
                failing.debug("fourth")
            shape.append(2)
            raise KeyError
    passing.debug(LazyString(spy))
    assert (spy.calls, passing.additional_messages) == (0, [])
    assert failing.additional_messages[:-1] == [
        "first [1, 2]",
        "second",
        "## Third",
        "fourth",
        "## Exception log",
    ]


def test_only_the_last_thousand_messages_are_buffered():
    def fail_after_pass():
        if has_run:
            raise ValueError

    has_run = []
    context = create_context(failure_verbosity_level=logging.DEBUG)
    with context.record_pass("breaks", verify=fail_after_pass) as pass_diagnostic:
        has_run.append(True)
        for index in range(1500):
            pass_diagnostic.debug("%d", index)
    assert pass_diagnostic.additional_messages[:1001] == [
        *map(str, range(500, 1500)),
        "## Verifier",
    ]
