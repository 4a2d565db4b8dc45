import asyncio
import contextlib
import dataclasses
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import RemoteTraceback

import pytest

from diagnostics import (
    Diagnostic,
    Level,
    Location,
    Rule,
    RuntimeErrorWithDiagnostic,
    diagnose_call,
    locate,
    record_pass,
)
from tests.support.recorded import (
    CALL,
    RULE,
    Run,
    assert_mentions,
    assert_result,
    create_context,
    get_artifact,
    get_markdown,
    get_pass_path,
    get_region,
    get_text,
)


class ExportError(Exception):
    pass


def raise_in_passes(*names, error=None):
    """Raise `error`, by default a `KeyError`, inside nested passes with these `names`."""
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(record_pass(name))
        raise error or KeyError("k")


def record_run(function, raises=None, **options):
    """Call `function` in a context with `options`, expect `raises`, and return the run."""
    expectation = pytest.raises(raises) if raises else contextlib.nullcontext()
    with expectation, create_context(**options) as context:
        function()
    return Run(context)


def test_exception_is_one_error_at_the_innermost_pass():
    run = record_run(lambda: raise_in_passes("export", "lower", "node"), KeyError)
    assert (run.levels, get_pass_path(run.only_result)) == (["error"], "export/lower/node")
    assert_result(run.only_result, "DIAG002", "export/lower/node", "KeyError: 'k'", "'node'")
    assert set(run.statuses.values()) == {"failed"}
    assert [entry.get("result") for entry in run.passes] == [None, None, 0]
    assert run.invocation["executionSuccessful"] is False


def test_exception_outside_any_pass_is_one_result():
    run = record_run(lambda: json.loads("{"), ValueError)
    assert get_text(run.only_result).startswith("JSONDecodeError")
    assert (
        get_region(run.only_result)["snippet"]["text"] == 'json.loads("{")'
    )  # Not in the json module.


def test_exception_reaches_the_host_unchanged():
    error = ExportError("boom")
    with pytest.raises(ExportError) as raised, create_context():
        raise_in_passes("a", "b", error=error)
    assert raised.value is error
    assert (error.args, vars(error), error.__context__) == (("boom",), {}, None)


@pytest.mark.parametrize("wrapper_kind", ["cause", "group"])
def test_wrapper_exceptions_merge_into_the_root_cause_result(wrapper_kind):
    def export():
        with record_pass("export"):
            try:
                raise_in_passes("lower")
            except KeyError as error:
                if wrapper_kind == "group":
                    raise ExceptionGroup("cannot export", [error]) from None
                raise ExportError("cannot export") from error

    run = record_run(export, Exception)
    assert (run.levels, get_pass_path(run.only_result)) == (["error"], "export/lower")
    assert get_text(run.only_result).startswith("KeyError")
    assert get_markdown(run.only_result).count(": cannot export") == 1


def test_root_cause_comes_first_when_wrapped_inside_the_pass():
    def export():
        with record_pass("export"):
            try:
                {}["op"]
            except KeyError as error:
                raise ExportError("no") from error

    result = record_run(export, ExportError).only_result
    assert get_text(result).startswith("KeyError: 'op'")
    assert_result(result, "DIAG002", "export", "ExportError: no")
    assert get_region(result)["snippet"]["text"] == '{}["op"]'


@pytest.mark.parametrize(
    "options", [{"warnings_as_errors": True}, {"rule_levels": {"exception": Level.ERROR}}]
)
def test_handled_exception_is_a_warning_that_is_never_promoted(options):
    def export():
        with record_pass("export"), contextlib.suppress(KeyError):
            raise_in_passes("try", "deep")

    run = record_run(export, **options)
    assert run.levels == ["warning"]
    assert run.statuses == {"export": "ok", "try": "failed", "deep": "failed"}
    assert run.invocation["executionSuccessful"] is True


@pytest.mark.parametrize("exception_type", [ValueError, ExportError])
def test_new_exception_that_reuses_an_id_is_a_new_result(exception_type):
    @diagnose_call(CALL)
    def descend(depth):
        if depth:
            with contextlib.suppress(exception_type):
                descend(depth - 1)
        raise exception_type("same")

    def export():
        with record_pass("export"):
            for _ in range(20):
                with contextlib.suppress(exception_type), record_pass("turn"):
                    raise exception_type("same")
            descend(5)

    run = record_run(export, exception_type)
    assert all("result" in entry for entry in run.passes[1:])
    assert run.levels == ["warning"] * 6 + ["error"]
    assert run.results[0]["occurrenceCount"] == 20


def test_failing_fallback_has_a_separate_result():
    def export():
        with record_pass("export"):
            try:
                raise_in_passes("strict")
            except KeyError:
                raise_in_passes("lenient", error=ExportError("also"))

    run = record_run(export, ExportError)
    assert run.levels == ["warning", "error"]
    assert_mentions(run.texts[1], "ExportError: also", "'lenient'")
    assert "KeyError" not in run.texts[1]


def test_each_failed_task_of_a_group_is_an_error():
    async def raise_in_task(name):
        raise_in_passes(name)

    async def run_tasks():
        with record_pass("all"):
            async with asyncio.TaskGroup() as group:
                group.create_task(raise_in_task("a"))
                group.create_task(raise_in_task("b"))

    run = record_run(lambda: asyncio.run(run_tasks()), ExceptionGroup)
    assert [(get_pass_path(result), result["level"]) for result in run.results] == [
        ("all/a", "error"),
        ("all/b", "error"),
    ]


def test_exception_from_another_thread_is_one_result():
    def raise_in_worker():
        with context.record_pass("worker"):
            raise KeyError

    with pytest.raises(KeyError), create_context() as context, ThreadPoolExecutor() as pool:  # noqa: PT012
        future = pool.submit(raise_in_worker)
        future.exception()
        with context.record_pass("collect"):
            future.result()
    assert get_pass_path(Run(context).only_result) == "worker"


def test_exceptions_that_cause_each_other_do_not_loop():
    first, second = ValueError("first"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    assert record_run(lambda: raise_in_passes("a", "b", error=first), ValueError).levels == [
        "error"
    ]


@pytest.mark.parametrize("cause", [None, KeyError("k")])
def test_error_that_was_logged_and_raised_is_not_reported_again(cause):
    expected = pytest.raises(KeyError if cause else RuntimeErrorWithDiagnostic)
    with expected, create_context() as context, context.record_pass("lower"):
        context.log_and_raise_if_error(Diagnostic(RULE, Level.ERROR, "No.", source_exception=cause))
    run = Run(context)
    assert (run.texts, run.statuses) == (["No."], {"lower": "failed"})


def test_exception_logged_by_its_pass_has_one_traceback():
    def export():
        with record_pass("export") as pass_diagnostic:
            try:
                raise KeyError("k")
            except KeyError as error:
                pass_diagnostic.log_source_exception(logging.ERROR, error)
                raise

    result = record_run(export, KeyError).only_result
    assert (result["level"], get_markdown(result).count("Traceback")) == ("error", 1)


@pytest.mark.parametrize(
    "interruption", [KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit(), SystemExit(3)]
)
def test_interruption_is_a_located_notification_and_not_an_error(interruption):
    run = record_run(lambda: raise_in_passes("a", "b", error=interruption), type(interruption))
    assert (run.results, set(run.statuses.values())) == ([], {"interrupted"})
    assert run.invocation["executionSuccessful"] is False
    [notification] = run.notification_texts
    assert type(interruption).__name__ in notification
    assert (run.notification_ids, "raise_in_passes" in notification) == (["DIAG906"], True)


@pytest.mark.parametrize("code", [0, None])
def test_clean_exit_is_a_success(code):
    run = record_run(lambda: raise_in_passes("a", error=SystemExit(code)), SystemExit)
    assert (run.invocation["executionSuccessful"], run.notification_texts) == (True, [])


def test_exception_handled_inside_an_outer_entry_has_not_left_the_context():
    with create_context() as context, contextlib.suppress(KeyError), context:
        raise KeyError
    run = Run(context)
    assert (run.results, run.invocation["executionSuccessful"]) == ([], True)


def test_exception_whose_str_raises_is_still_recorded():
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    assert (
        record_run(lambda: raise_in_passes("a", error=UnprintableError()), UnprintableError)
        .texts[0]
        .startswith("UnprintableError")
    )


def test_exception_raised_from_none_is_a_separate_result():
    def export():
        with record_pass("export"):
            try:
                raise_in_passes("try")
            except KeyError:
                raise ExportError("real") from None

    run = record_run(export, ExportError)
    assert run.levels == ["warning", "error"]
    assert_result(run.results[1], "DIAG002", "export", "ExportError: real")
    assert "KeyError" not in run.texts[1]


def test_passes_inside_context_managers_yield_one_result():
    @contextlib.contextmanager
    def open_stage(name):
        with record_pass(name):
            yield

    def export():
        with open_stage("export"):
            for _ in range(3):
                with contextlib.suppress(KeyError), open_stage("turn"):
                    raise KeyError
            with open_stage("lower"), open_stage("node"):
                raise KeyError

    run = record_run(export, KeyError)
    assert [
        (get_pass_path(result), result["level"], result.get("occurrenceCount"))
        for result in run.results
    ] == [
        ("export/turn", "warning", 3),
        ("export/lower/node", "error", None),
    ]


def test_frozen_exception_propagates_unchanged():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        node: str

    context = create_context()
    in_flight = context.add_inflight_diagnostic(Diagnostic(RULE))
    with pytest.raises(FrozenError), context, in_flight, record_pass("p"):
        raise FrozenError("n1")
    assert Run(context).levels == ["error"]


def test_remote_traceback_is_not_the_root_cause():
    error = KeyError("k")
    error.__cause__ = RemoteTraceback("Traceback ...")
    assert (
        record_run(lambda: raise_in_passes("map", error=error), KeyError)
        .texts[0]
        .startswith("KeyError")
    )


def test_syntax_error_is_located_in_the_file_that_has_it(tmp_path):
    (path := tmp_path / "model.py").write_text("x = 1\ndef f(:\n")
    run = record_run(
        lambda: compile(path.read_text(), path, "exec"), SyntaxError, source_root=tmp_path
    )
    assert get_region(run.only_result) == {"startLine": 2, "snippet": {"text": "def f(:"}}


def test_error_in_a_handler_is_the_error_and_the_handled_exception_is_a_warning():
    def export():
        with record_pass("export"):
            try:
                raise_in_passes("lower")
            except KeyError:
                None.lower()

    run = record_run(export, AttributeError)
    assert run.levels == ["warning", "error"]
    assert run.texts[1].startswith("AttributeError")
    assert get_region(run.results[1])["snippet"]["text"] == "None.lower"
    assert "During handling of the above exception" in get_markdown(run.results[1])


class UndefinedError(Exception):
    def __diagnostic_location__(self):
        return self.args[0]


PROGRAM_LOCATION = Location("main.toy", 2, None, 9, 13)


@pytest.mark.parametrize("chain_kind", ["alone", "wrapped", "wrapping", "wrapping an inner pass's"])
def test_exception_with_an_explicit_location_is_located_there(chain_kind):
    def raise_located_error():
        with record_pass("check"):
            if chain_kind == "alone":
                raise UndefinedError(PROGRAM_LOCATION)
            if chain_kind == "wrapped":
                raise ExportError from UndefinedError(PROGRAM_LOCATION)
            try:
                raise_in_passes(*["look up"][: chain_kind != "wrapping"])
            except KeyError as error:
                raise UndefinedError(PROGRAM_LOCATION) from error

    result = record_run(raise_located_error, Exception).only_result
    assert (get_artifact(result)["uri"], get_region(result)["startColumn"]) == ("main.toy", 9)
    assert len(result["locations"]) == 1


def test_locator_can_be_registered_for_an_external_exception():
    class ExternalError(Exception):
        pass

    locate.register(ExternalError, lambda error: PROGRAM_LOCATION)
    assert (
        get_artifact(
            record_run(lambda: raise_in_passes(error=ExternalError()), ExternalError).only_result
        )["uri"]
        == "main.toy"
    )


@pytest.mark.parametrize("location", [None, NotImplemented, 7, Location(logical_name="add_1")])
def test_exception_whose_location_has_no_file_is_located_at_its_frame(location):
    result = record_run(
        lambda: raise_in_passes("check", error=UndefinedError(location)), UndefinedError
    ).only_result
    assert get_region(result)["snippet"]["text"] == 'raise error or KeyError("k")'


@pytest.mark.parametrize("expected", [ExportError, (KeyError, ExportError), [Exception]])
def test_expected_exception_is_control_flow_in_inner_passes_too(expected):
    error = ExportError()

    def run_pipeline():
        with pytest.raises(ExportError) as caught, record_pass("pipeline", expected=expected):
            raise_in_passes("typing", error=error)
        assert caught.value is error

    run = record_run(run_pipeline)
    assert (run.results, run.statuses) == ([], {"pipeline": "ok", "typing": "ok"})
    assert run.invocation["executionSuccessful"]


def test_expected_does_not_apply_to_other_exceptions_or_outer_passes():
    def raise_in_inner_pass(error):
        with record_pass("outer"), record_pass("inner", expected=ExportError):
            raise error

    assert (
        get_pass_path(record_run(lambda: raise_in_inner_pass(KeyError()), KeyError).only_result)
        == "outer/inner"
    )
    run = record_run(lambda: raise_in_inner_pass(ExportError()), ExportError)
    assert (get_pass_path(run.only_result), run.statuses) == (
        "outer",
        {"outer": "failed", "inner": "ok"},
    )


def test_pass_that_raises_an_expected_exception_is_not_verified():
    ir = []

    def verify():
        assert not ir

    def run_pass():
        with contextlib.suppress(KeyError), record_pass("a", verify=verify, expected=KeyError):
            ir.append("half done")
            raise KeyError

    assert record_run(run_pass).results == []


def test_diagnose_call_accepts_expected():
    @diagnose_call(CALL, expected=(ExportError,))
    def infer():
        raise ExportError

    with create_context() as context, pytest.raises(ExportError):
        infer()
    run = Run(context)
    assert (run.results, run.statuses) == ([], {"infer": "ok"})
    with pytest.raises(TypeError, match="ExportError"):
        diagnose_call(CALL, expected=[ExportError()])


def test_pass_with_an_invalid_expected_still_runs():
    def run_pass():
        with record_pass("a", expected="KeyError"):
            pass

    run = record_run(run_pass)
    assert run.statuses == {"a": "ok"}
    assert (run.notification_ids, "expected=" in run.notification_texts[0]) == (["DIAG903"], True)


UNDEFINED = Rule("E001", "undefined-name", "{name} is not defined.")
CUSTOM_RULE_OPTIONS = {"exception_rules": {UndefinedError: UNDEFINED}}


class UndefinedFunctionError(UndefinedError):
    def __str__(self):
        return f"{self.args[1]} is not defined\n  ---> the excerpt"


@pytest.mark.parametrize("passes", [(), ("check",), ("compile", "check")])
def test_exception_with_a_custom_rule_is_an_error_with_its_message(passes):
    error = UndefinedFunctionError(PROGRAM_LOCATION, "titel")
    result = record_run(
        lambda: raise_in_passes(*passes, error=error), UndefinedError, **CUSTOM_RULE_OPTIONS
    ).only_result
    assert (result["ruleId"], result["level"]) == ("E001", "error")
    assert (get_text(result), get_artifact(result)["uri"]) == ("titel is not defined", "main.toy")
    assert "the excerpt" in get_markdown(result)
    assert "Traceback" not in get_markdown(result)


def test_custom_rule_applies_in_a_decorated_call_and_to_a_later_wrapper():
    @diagnose_call(CALL)
    def look_up():
        raise UndefinedFunctionError(PROGRAM_LOCATION, "f")

    def raise_wrapper():
        with record_pass("check"):
            try:
                raise_in_passes("table")
            except KeyError as error:
                raise UndefinedFunctionError(PROGRAM_LOCATION, "f") from error

    for function in look_up, raise_wrapper:
        run = record_run(function, UndefinedError, **CUSTOM_RULE_OPTIONS)
        assert (run.only_result["ruleId"], run.texts) == ("E001", ["f is not defined"])


@pytest.mark.parametrize("passes", [(), ("compile", "check")])
def test_each_group_member_with_a_custom_rule_is_an_error(passes):
    group = ExceptionGroup(
        "errors", [UndefinedFunctionError(PROGRAM_LOCATION, name) for name in "fg"]
    )
    run = record_run(
        lambda: raise_in_passes(*passes, error=group), ExceptionGroup, **CUSTOM_RULE_OPTIONS
    )
    assert (run.texts, run.levels) == ([f"{name} is not defined" for name in "fg"], ["error"] * 2)


def test_every_member_of_a_large_group_is_in_the_log():
    group = ExceptionGroup("errors", [ValueError(f"fault {index}.") for index in range(40)])
    assert "fault 39." in get_markdown(
        record_run(lambda: raise_in_passes("a", error=group), Exception).only_result
    )


def test_first_line_of_a_multiline_message_is_the_summary():
    error = ExportError("enum is deprecated\n\n  ---> 1 enum Color:")
    result = record_run(lambda: raise_in_passes("parse", error=error), ExportError).only_result
    assert_result(result, "DIAG002", "parse", "ExportError: enum is deprecated")
    assert "Color" not in get_text(result)
    assert "1 enum Color:" in get_markdown(result)


def test_exception_rules_are_validated_at_construction():
    with pytest.raises(TypeError, match="exception_rules"):
        create_context(exception_rules={UndefinedError: "E001"})
