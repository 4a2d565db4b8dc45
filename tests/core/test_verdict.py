"""The log's verdict is correct in programs that misuse or disrupt the recorder."""

import contextlib
import dataclasses
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from diagnostics import Diagnostic, diagnose_call, record_pass
from diagnostics.cli.main import main
from diagnostics.integrations.logging import record_logging
from tests.support import needs
from tests.support.recorded import CALL, RULE, Run, create_context, get_region, run_script


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    op: str


class IncomparableValue:
    def __eq__(self, other):
        raise ValueError("the truth value of an array is ambiguous")

    __bool__ = __hash__ = None


def recover_run(directory):
    assert (
        main(["recover", str(directory / "log.sarif"), "-o", str(directory / "recovered.sarif")])
        == 0
    )
    return Run(directory / "recovered.sarif")


@pytest.mark.parametrize(
    "raised",
    [
        FrozenError("gelu"),
        SystemExit(IncomparableValue()),
        SyntaxError("odd", ("a\0b", 1, 1, "text")),
        SyntaxError("odd", (7, "one", None, None)),
    ],
    ids=["frozen", "exit", "null", "types"],
)
def test_any_exception_propagates_through_every_block_as_the_same_object(tmp_path, raised):
    context, caught = create_context(output=tmp_path / "log.sarif"), None
    try:
        with context, record_logging(), context.add_inflight_diagnostic(Diagnostic(RULE)):
            with (
                record_pass("lower") as pass_diagnostic,
                pass_diagnostic.log_section(logging.INFO, "title"),
            ):
                raise raised
    except BaseException as exception:
        caught = exception
    assert caught is raised
    assert not Run(tmp_path / "log.sarif").invocation["executionSuccessful"]


@pytest.mark.parametrize("cleanup_code", ["", "import atexit; atexit.register(stack.close)"])
def test_context_left_open_records_the_uncaught_exception(tmp_path, cleanup_code):
    code = f"""
        import contextlib
        stack = contextlib.ExitStack()
        stack.enter_context(DiagnosticContext("tool", "1", output="log.sarif"))
        {cleanup_code}
        raise KeyError("Gelu")
    """
    assert run_script(tmp_path, code).returncode == 1
    run = Run(tmp_path / "log.sarif")
    assert (run.texts, run.invocation["executionSuccessful"]) == (["KeyError: 'Gelu'"], False)


@pytest.mark.parametrize(("is_handled", "level"), [(True, "warning"), (False, "error")])
def test_caller_determines_the_level_of_a_worker_exception(is_handled, level):
    context = create_context()

    def raise_in_worker():
        with context, record_pass("fast path"):
            raise KeyError("Gelu")

    with contextlib.suppress(KeyError), context, record_pass("outer"):
        with ThreadPoolExecutor(1) as pool, contextlib.suppress(*[KeyError] * is_handled):
            pool.submit(raise_in_worker).result()
    run = Run(context)
    assert (run.levels, run.invocation["executionSuccessful"]) == ([level], is_handled)


@needs.posix
def test_journal_does_not_write_to_a_reused_descriptor_and_continues(tmp_path):
    code = """
        with DiagnosticContext("tool", "1", output="log.sarif"):
            os.closerange(3, 64)
            weights = os.open("weights.bin", os.O_WRONLY | os.O_CREAT)
            report(RULE, what="it")
            os.write(weights, b"mine")
            os._exit(3)
    """
    assert run_script(tmp_path, code).returncode == 3
    assert (tmp_path / "weights.bin").read_bytes() == b"mine"
    assert recover_run(tmp_path).texts[0] == "Found it."


@needs.posix
def test_full_disk_is_not_attributed_to_a_pass(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        with DiagnosticContext("tool", "1", output="log.sarif"), record_pass("lower"):
            for number in range(500):
                report(RULE, what=number)
    """
    run_script(tmp_path, code)
    run = recover_run(tmp_path)
    assert "DIAG008" in run.rule_ids
    assert "DIAG005" not in run.rule_ids


@needs.posix
def test_running_child_is_not_reported_as_crashed_without_file_locks(tmp_path):
    code = """
        import errno, fcntl, glob
        def fail_to_lock(*arguments):
            raise OSError(errno.ENOLCK, "No locks available")
        fcntl.flock = fail_to_lock
        (started_read, started_write), (wait, release) = os.pipe(), os.pipe()
        with DiagnosticContext("tool", "1", output="log.sarif"):
            if not os.fork():
                with record_pass("slow"):
                    os.write(started_write, b".")
                    os.read(wait, 1)
                os._exit(0)
            os.read(started_read, 1)
        print(len(glob.glob("*.journal")))
        os.write(release, b".")
    """
    assert run_script(tmp_path, code).stdout == "1\n"
    assert "error" not in Run(tmp_path / "log.sarif").levels


@needs.posix
def test_context_that_only_a_child_enters_is_saved(tmp_path):
    code = """
        context = DiagnosticContext("tool", "1", output="log.sarif")
        if not os.fork():
            with context:
                report(RULE, what="it")
            os._exit(0)
        os.wait()
    """
    run_script(tmp_path, code)
    assert Run(tmp_path / "log.sarif").texts == ["Found it."]


def test_relative_directory_variable_is_unaffected_by_chdir(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    code = """
        os.chdir("elsewhere")
        with DiagnosticContext("tool", "1"):
            pass
    """
    run_script(tmp_path, code, DIAGNOSTICS_DIR="logs")
    assert [path.parent.name for path in tmp_path.rglob("*.sarif")] == ["logs"]


def test_save_does_not_list_the_log_directory(tmp_path, monkeypatch):
    listed_paths = []
    for name in "listdir", "scandir":
        original = getattr(os, name)
        monkeypatch.setattr(
            os,
            name,
            lambda path, list_directory=original: (
                listed_paths.append(str(path)) or list_directory(path)
            ),
        )
    monkeypatch.setenv("DIAGNOSTICS_DIR", str(tmp_path))
    with create_context():
        pass
    assert str(tmp_path) not in listed_paths
    assert len(os.listdir(tmp_path)) == 1


def test_result_in_a_truncated_ir_points_at_the_changed_line(tmp_path):
    lines = [f"%{index} = {'op ' * 300}" for index in range(25_000)]
    with create_context(logging.DEBUG, output=tmp_path / "log.sarif"):
        with record_pass("edit", ir=lambda: "\n".join(lines)):
            lines[13_000] = "changed"
    run = Run(tmp_path / "log.sarif")
    snapshot = (tmp_path / run.passes[0]["irAfter"]).read_text().split("\n")
    assert len(snapshot) < len(lines)
    assert snapshot[get_region(run.only_result)["startLine"] - 1] == "changed"


def test_time_of_checks_is_overhead_of_the_parent_pass():
    with create_context() as context, record_pass("outer"):
        with record_pass("inner", verify=lambda: time.sleep(0.02)):
            pass
    outer, inner = Run(context).passes
    assert 39_000_000 < outer["overheadNs"] <= outer["durationNs"] - inner["durationNs"]


def test_crashed_pass_lasts_at_least_until_its_last_record(tmp_path):
    code = """
        with DiagnosticContext("tool", "1", output="log.sarif"), record_pass("lower"):
            time.sleep(0.02)
            report(RULE, what="it")
            os._exit(3)
    """
    run_script(tmp_path, code)
    [entry] = recover_run(tmp_path).passes
    assert entry["atLeast"]
    assert entry["durationNs"] > 15_000_000


def test_decorating_evaluates_no_annotation():
    @diagnose_call(CALL)
    def fold(module: OnlyForTypeCheckers):  # noqa: F821
        return module

    with create_context() as context:
        fold(3)
    assert context.diagnostics[0].additional_messages[0].endswith("fold(module=3)")
