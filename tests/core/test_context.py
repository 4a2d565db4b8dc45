import asyncio
import gzip
import json
import logging
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

import diagnostics
from diagnostics import (
    Diagnostic,
    DiagnosticContext,
    DiagnosticOptions,
    LazyString,
    Level,
    RuntimeErrorWithDiagnostic,
    current_context,
    current_diagnostic,
)
from tests.support import needs
from tests.support.recorded import (
    CALL,
    RULE,
    Run,
    Spy,
    create_context,
    get_markdown,
    get_pass_path,
    get_region,
)


def test_report_is_located_at_its_caller_in_characters():
    with create_context() as context:
        _ = "é😀", context.report(RULE, what="x", rule="free", self="too")
        line = sys._getframe().f_lineno - 1
    region = get_region(Run(context).only_result)
    assert region["snippet"]["text"].startswith("context.report(")
    assert (region["startLine"], region["startColumn"]) == (line, 20)  # The emoji counts twice.
    assert context.diagnostics[0].locations[0].start_column == 19


@pytest.mark.parametrize(
    ("options", "explicit", "expected"),
    [
        ({}, None, Level.WARNING),
        ({}, Level.NOTE, Level.NOTE),
        ({"rule_levels": {"finding": Level.ERROR}}, Level.NOTE, Level.ERROR),
        ({"rule_levels": {"finding": None, "T001": Level.NOTE}}, None, Level.NOTE),
        ({"warnings_as_errors": True}, None, Level.ERROR),
        ({"warnings_as_errors": True}, Level.NOTE, Level.NOTE),
        ({"warnings_as_errors": True, "rule_levels": {"T001": Level.WARNING}}, 20, Level.ERROR),
    ],
)
def test_precedence_of_levels(options, explicit, expected):
    context = create_context(**options)
    assert context.report(RULE, what="x", level=explicit).level is expected
    context.log(Diagnostic(RULE, explicit))
    assert context.diagnostics[1].level is expected


def test_disabled_rule_formats_nothing_and_raises_nothing():
    spy = Spy()
    with create_context(rule_levels={"T001": None}) as context:
        context.report(RULE, what=LazyString(spy)).critical(LazyString(spy))
        diagnostic = Diagnostic(RULE, Level.ERROR, LazyString(spy))
        diagnostic.error(LazyString(spy))
        context.log_and_raise_if_error(diagnostic)
    assert (spy.calls, context.diagnostics) == (0, [])


def test_verbosity_drops_log_messages_but_never_diagnostics():
    with create_context(logging.CRITICAL) as context:
        context.report(RULE, what="x", level=Level.NONE).error("dropped")
    assert get_markdown(Run(context).only_result) == "Found x."


def test_contexts_have_separate_default_options():
    first, second = DiagnosticContext("first", "1"), DiagnosticContext("second", "1")
    first.options.rule_levels["T001"] = None
    assert second.options == DiagnosticOptions() != first.options
    with pytest.raises(TypeError, match="rtol"):
        second.options.rtol = "1e-4"


def test_verbosity_is_read_on_each_entry():
    context, enabled = create_context(), []
    for verbosity in logging.DEBUG, logging.INFO:
        context.options.verbosity_level = verbosity
        with context:
            enabled.append(context.report(RULE, what="x").isEnabledFor(logging.DEBUG))
    assert enabled == [True, False]


def test_logged_diagnostic_stays_mutable_and_is_logged_once():
    with create_context() as context:
        diagnostic = context.report(RULE, what="x")
        context.log(diagnostic)
        diagnostic.info("later")
        diagnostic.level = Level.ERROR
    result = Run(context).only_result
    assert (result["level"], get_markdown(result)) == ("error", "Found x.\n\nlater")
    assert "occurrenceCount" not in result


def test_diagnostic_can_be_logged_to_a_second_context():
    worker, combined = create_context(), create_context()
    with worker.record_pass("lower"):
        diagnostic = worker.report(RULE, what="x")
    for context in combined, combined, worker:
        context.log(diagnostic)
    assert Run(combined).results == Run(worker).results
    assert combined.diagnostics == [diagnostic]


def test_log_and_raise_raises_the_source_exception_or_a_wrapper():
    context, cause = create_context(), KeyError("k")
    context.log_and_raise_if_error(Diagnostic(RULE))
    with pytest.raises(KeyError) as raised:
        context.log_and_raise_if_error(Diagnostic(RULE, Level.ERROR, source_exception=cause))
    assert raised.value is cause
    with pytest.raises(RuntimeErrorWithDiagnostic, match="Bad") as raised:
        context.log_and_raise_if_error(Diagnostic(RULE, Level.ERROR, "Bad."))
    assert raised.value.diagnostic is context.diagnostics[2]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: create_context().log("text"),
        lambda: create_context().report("T001"),
        lambda: create_context("DEBUG"),
        lambda: create_context(rule_levels={"T001": "fatal"}),
        lambda: create_context(rule_levels={RULE: None}),
        lambda: create_context(observers=[print]),
        lambda: DiagnosticContext("tool", 1.0),
        lambda: DiagnosticContext("tool", "1.0", logging.DEBUG),
        lambda: setattr(DiagnosticOptions(), "warnings_as_errors", "no"),
    ],
)
def test_invalid_arguments_raise(misuse):
    with pytest.raises((TypeError, ValueError)):
        misuse()


def test_inflight_diagnostics_form_a_stack():
    context, outer, inner = create_context(), Diagnostic(RULE), Diagnostic(CALL)
    with context.add_inflight_diagnostic(outer):
        context.push_inflight_diagnostic(inner)
        assert context.inflight_diagnostic() is current_diagnostic() is inner
        assert context.inflight_diagnostic(RULE) is outer
        assert context.pop_inflight_diagnostic() is inner
    assert context.diagnostics == []
    with pytest.raises(AssertionError):
        context.inflight_diagnostic()
    with pytest.raises(IndexError):
        context.pop_inflight_diagnostic()


def test_nothing_is_evaluated_outside_a_context():
    spy = Spy()
    assert current_context() is None
    diagnostics.report(RULE, what=LazyString(spy)).critical(LazyString(spy))
    with diagnostics.record_pass("p", ir=spy, verify=spy) as pass_diagnostic:
        pass_diagnostic.critical(LazyString(spy))
        current_diagnostic().critical(LazyString(spy))
    assert spy.calls == 0


def test_context_inside_another_is_separate():
    with create_context() as outer, diagnostics.record_pass("outer"):
        with create_context(logging.DEBUG) as inner, diagnostics.record_pass("inner"):
            assert current_context() is inner
            diagnostics.report(RULE, what="a")
            assert not outer.report(RULE, what="b").isEnabledFor(logging.DEBUG)
        assert current_context() is outer
    assert (get_pass_path(Run(inner).only_result), get_pass_path(Run(outer).only_result)) == (
        "inner",
        "outer",
    )


def test_threads_have_separate_verbosities():
    barrier = threading.Barrier(2, timeout=10)

    def is_debug_enabled(verbosity):
        with create_context(verbosity):
            barrier.wait()
            diagnostic = Diagnostic(RULE)
            barrier.wait()
        return diagnostic.isEnabledFor(logging.DEBUG)

    with create_context(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(is_debug_enabled, [logging.DEBUG, logging.INFO])) == [True, False]


def test_interleaved_tasks_have_separate_passes():
    async def report_in_pass(name):
        with diagnostics.record_pass(name):
            await asyncio.sleep(0)
            diagnostics.report(RULE, what=name)
            await asyncio.sleep(0)

    async def run_tasks():
        with diagnostics.record_pass("all"):
            await asyncio.gather(report_in_pass("a"), report_in_pass("b"))

    with create_context() as context:
        asyncio.run(run_tasks())
    assert [get_pass_path(result) for result in Run(context).results] == ["all/a", "all/b"]


def test_last_exit_saves_across_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context, log = create_context(output="new/log.sarif"), tmp_path / "new/log.sarif"
    monkeypatch.chdir("/")
    with ThreadPoolExecutor(1) as pool:
        with context:
            pool.submit(context.__enter__).result()
        assert not log.exists()
        pool.submit(diagnostics.report, RULE, what="late").result()
        pool.submit(context.__exit__, None, None, None).result()
    assert Run(log).texts == ["Found late."]
    assert list(log.parent.iterdir()) == [log]


def test_nothing_is_printed_or_written_by_default(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with create_context(logging.DEBUG) as context, context.record_pass("p", ir=Spy()):
        context.report(RULE, what="x", level=Level.ERROR).critical("line")
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


def test_directory_variable_gives_each_context_a_separate_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DIAGNOSTICS_DIR", str(tmp_path / "logs"))
    monkeypatch.setenv("RANK", "3")
    for output in None, None, tmp_path / "own.sarif":
        with DiagnosticContext("my/tool", "1.0", output=output):
            pass
    logs = list((tmp_path / "logs").iterdir())
    assert [Run(log).bag["rank"] for log in logs] == [3, 3]


def test_every_form_of_output_is_the_same_log(tmp_path):
    with create_context() as context:
        context.report(RULE, what="x")
    context.dump(tmp_path / "a.sarif", compress=True)
    context.dump(tmp_path / "b.sarif.gz")
    for name in "a.sarif", "b.sarif.gz":
        assert gzip.decompress((tmp_path / name).read_bytes()).decode() == context.to_json()
    assert context.sarif().results[0].message.text == "Found x."
    assert context.sarif_log().version == json.loads(context.to_json())["version"] == "2.1.0"


def test_subclass_may_customize_its_result_but_not_invalidate_the_log():
    @attrs.define
    class Ranked(Diagnostic):
        rank: float = 0

        def sarif(self):
            result = super().sarif()
            result.rank = self.rank
            return result

    context = create_context()
    context.log(Ranked(RULE, rank=50))
    assert Run(context).only_result["rank"] == 50
    context.log(Ranked(RULE, rank=500))
    run = Run(context)
    assert ("rank" in run.results[1], len(run.notification_texts)) == (False, 1)


@needs.posix
def test_log_is_saved_from_a_deleted_working_directory(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with create_context(output=tmp_path / "log.sarif") as context:
        context.report(RULE, what="x")
    assert Run(tmp_path / "log.sarif").texts == ["Found x."]


def test_lazily_imported_names_are_not_loaded_until_they_are_accessed():
    code = """
        import sys, diagnostics
        assert "diagnostics.core.calls" not in sys.modules
        assert all(hasattr(diagnostics, name) for name in diagnostics.__all__)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)
