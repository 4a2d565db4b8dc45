import asyncio
import inspect
import types
import weakref

import pytest

from diagnostics import diagnose_call, record_pass, report
from tests.support.recorded import CALL, RULE, Run, create_context, get_pass_path


@diagnose_call(CALL)
def nodes():
    with record_pass("walk"):
        try:
            sent = yield 1
        except KeyError:
            sent = "caught"
        report(RULE, what=sent)
        yield 2
    return "done"


@diagnose_call(CALL)
async def fetch(delay):
    await asyncio.sleep(delay)
    report(RULE, what="awaited")
    return delay


@diagnose_call(CALL)
async def stream():
    try:
        report(RULE, what=(yield 1))
        yield 2
    finally:
        await asyncio.sleep(0)


def test_wrappers_preserve_the_function_kind():
    assert inspect.isgeneratorfunction(nodes)
    assert inspect.iscoroutinefunction(fetch)
    assert inspect.isasyncgenfunction(stream)
    assert (list(nodes()), asyncio.run(fetch(0))) == ([1, 2], 0)


def test_generator_pass_is_current_only_while_it_runs():
    with create_context() as context:
        generator = nodes()
        next(generator)
        report(RULE, what="between")
        generator.send("sent")
        with pytest.raises(StopIteration, match="done"):
            next(generator)
    run = Run(context)
    assert [get_pass_path(result) for result in run.results] == [None, "nodes/walk"]
    assert (run.texts[1], run.statuses) == ("Found sent.", {"nodes": "ok", "walk": "ok"})


def test_generator_supports_throw_and_is_interrupted_by_close():
    with create_context() as context:
        generator = nodes()
        next(generator)
        assert generator.throw(KeyError()) == 2
        generator.close()
    run = Run(context)
    assert (run.texts, set(run.statuses.values())) == (["Found caught."], {"interrupted"})


def test_consuming_pass_determines_the_level_of_a_generator_exception():
    with create_context() as context:
        generator = nodes()
        next(generator)
        with record_pass("consumer"), pytest.raises(ValueError, match="thrown"):
            generator.throw(ValueError("thrown"))
    assert Run(context).levels == ["warning"]


def test_cancelled_coroutine_is_interrupted():
    async def main():
        slow = asyncio.create_task(fetch(60))
        assert await fetch(0) == 0
        slow.cancel()
        await asyncio.wait([slow])

    with create_context() as context:
        asyncio.run(main())
    run = Run(context)
    assert [entry["status"] for entry in run.passes] == ["ok", "interrupted"]
    assert get_pass_path(run.only_result) == "fetch"


def test_async_generator_left_open_is_closed_once_by_the_loop(caplog):
    async def main():
        retained.append(generator := stream())
        await anext(generator)
        report(RULE, what="between")
        assert await generator.asend("sent") == 2
        assert [item async for item in stream()] == [1, 2]

    retained = []
    with create_context() as context:
        asyncio.run(main())
    run = Run(context)
    assert [get_pass_path(result) for result in run.results] == [None, "stream", "stream"]
    assert [entry["status"] for entry in run.passes] == ["interrupted", "ok"]
    assert caplog.records == []


def test_generator_based_coroutine_can_still_be_awaited():
    @diagnose_call(CALL)
    @types.coroutine
    def pause():
        yield
        return 7

    async def main():
        return await pause()

    with create_context():
        assert asyncio.run(main()) == 7


def test_wrapper_does_not_extend_the_lifetime_of_an_argument():
    @diagnose_call(CALL)
    def consume(weights):
        reference = weakref.ref(weights)
        del weights
        yield
        yield reference()

    with create_context():
        items = list(consume({1}))
    assert items == [None, None]
