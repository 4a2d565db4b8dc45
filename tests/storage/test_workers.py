"""Workers that are started inside a context record into it, without `diagnostics run`."""

import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.support.programs import DIAGNOSTICS, run_command
from tests.support.recorded import Run, run_script

DEFINITIONS = """
import contextlib, glob, multiprocessing, time
from concurrent.futures import ProcessPoolExecutor
from diagnostics.core.state import suspend_recording

def lower(name):
    with record_pass("lower"):
        if name == "crash":
            os._exit(3)
        if name == "raise":
            raise ValueError(name)
        report(RULE, what=name)

def lower_after_save(name):
    while not os.path.exists("a.sarif") or len(glob.glob("*.journal")) > 1:
        time.sleep(0.01)
    lower(name)

def lower_after_close(name):
    while not os.path.exists("closed"):
        time.sleep(0.01)
    lower(name)

def start_and_join(target, *args):
    process = multiprocessing.Process(target=target, args=args)
    process.start()
    process.join()

def open_context(output="a.sarif", **options):
    return DiagnosticContext("tool", "1", DiagnosticOptions(**options), output=output)

if __name__ == "__main__":
    multiprocessing.set_start_method(os.environ["START_METHOD"])
"""


@pytest.fixture
def short_tmpdir():
    """The forkserver's socket is in `TMPDIR`, and `tmp_path` can exceed the limit on its path."""
    with tempfile.TemporaryDirectory() as directory:
        yield directory


@pytest.fixture
def run_main(tmp_path, short_tmpdir):
    """Return a function that runs code as a program's main block, and returns its log."""

    def run_code(code, start_method="forkserver"):
        source = DEFINITIONS + textwrap.indent(textwrap.dedent(code), "    ")
        process = run_script(tmp_path, source, START_METHOD=start_method, TMPDIR=short_tmpdir)
        assert (process.returncode, process.stderr) == (0, "")
        assert [*tmp_path.rglob("*.journal"), *Path(short_tmpdir).glob("diagnostics-*")] == []
        return Run(tmp_path / "a.sarif")

    return run_code


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("output", ["a.sarif", None])
def test_nested_workers_use_the_run_and_options_of_the_parent(run_main, start_method, output):
    code = f"""
        with open_context({output!r}, warnings_as_errors=True) as context:
            with multiprocessing.Pool(1) as pool:
                pool.map(lower, "ab")
            start_and_join(start_and_join, lower, "c")
        assert context.error_count == 3
        context.dump("a.sarif")
    """
    run = run_main(code, start_method)
    assert sorted(run.texts) == ["Found a.", "Found b.", "Found c."]


@pytest.mark.parametrize("output", ["a.sarif", None])
def test_running_worker_is_merged_once(run_main, output):
    code = f"""
        context = open_context({output!r})
        with ProcessPoolExecutor(1) as pool:
            with context:
                pool.submit(lower, "a").result()
                context.to_json()
                pool.submit(lower, "b").result()
            assert [diagnostic.message for diagnostic in context.diagnostics].count("Found a.") == 1
            with context:
                pool.submit(lower, "c").result()
            context.dump("a.sarif")
    """
    run = run_main(code)
    assert run.texts == ["Found a.", "Found b.", "Found c."]
    assert not any("occurrenceCount" in result for result in run.results)


def test_crash_of_a_worker_is_an_error(run_main):
    code = """
        class LocalError(Exception): ...
        with open_context(exception_rules={LocalError: RULE}):
            start_and_join(lower, "crash")
    """
    assert run_main(code).only_result["ruleId"] == "DIAG005"


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_internal_child_is_not_a_worker(run_main, start_method):
    code = """
        with open_context() as context, suspend_recording():
            if os.fork() == 0:
                context.report(RULE, what="internal")
                os._exit(0)
            os.wait()
            start_and_join(lower, "crash")
    """
    assert run_main(code, start_method).results == []


def test_error_of_a_worker_that_outlives_its_context_goes_to_the_logger(tmp_path):
    code = """
    with ProcessPoolExecutor(1) as pool:
        with open_context(warnings_as_errors=True):
            pool.submit(lower, "early").result()
            future = pool.submit(lower_after_save, "late")
        future.result()
    """
    process = run_script(tmp_path, DEFINITIONS + code, START_METHOD="forkserver")
    assert ("Found early." in process.stderr, "Found late." in process.stderr) == (False, True)
    assert Run(tmp_path / "a.sarif").texts == ["Found early."]


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize("is_pool_older", [False, True])
def test_error_after_a_context_without_output_closes_is_logged(
    tmp_path, short_tmpdir, start_method, is_pool_older
):
    code = f"""
    context = open_context(None, warnings_as_errors=True)
    with ProcessPoolExecutor(1) as pool:
        if {is_pool_older}:
            pool.submit(int).result()
        with context:
            pool.submit(lower, "early").result()
            future = pool.submit(lower_after_close, "late")
        open("closed", "w").close()
        future.result()
        with context:
            pool.submit(lower, "reopened").result()
    """
    source = DEFINITIONS + code
    process = run_script(tmp_path, source, START_METHOD=start_method, TMPDIR=short_tmpdir)
    assert process.returncode == 0
    [logged_error] = process.stderr.splitlines()
    assert logged_error.endswith("Found late.")
    assert list(Path(short_tmpdir).glob("diagnostics-*")) == []


def test_context_left_open_after_a_fork_leaves_no_temporary_directory(tmp_path):
    code = """
    open_context(None).__enter__()
    start_and_join(int)
    """
    process = run_script(tmp_path, DEFINITIONS + code, START_METHOD="fork", TMPDIR=str(tmp_path))
    assert (process.returncode, process.stderr) == (0, "")
    assert list(tmp_path.glob("diagnostics-*")) == []


EXECUTOR, POOL = "ProcessPoolExecutor(1)", "multiprocessing.Pool(1)"


@pytest.mark.parametrize(
    ("pool", "usage", "levels"),
    [
        (EXECUTOR, "pool.submit(lower, 'raise')", ["error"]),
        (EXECUTOR, "pool.submit(lower, 'raise').result()", ["warning"]),
        (EXECUTOR, "pool.submit(lower, 'raise').exception()", ["warning"]),
        (EXECUTOR, "f = pool.submit(lower, 'raise'); pool.shutdown(); f.exception()", ["warning"]),
        (EXECUTOR, "list(pool.map(lower, ['raise'] * 2))", ["warning"]),
        (EXECUTOR, "[pool.submit(lower, 'raise') for _ in 'ab'][0].result()", ["warning", "error"]),
        (POOL, "pool.apply_async(lower, ['raise']).wait()", ["error"]),
        (POOL, "pool.map(lower, ['raise'] * 2, 1)", ["warning"]),
        (POOL, "pool.apply_async(lower, ['raise'], error_callback=id).wait()", ["warning"]),
    ],
)
def test_pool_exception_is_an_error_unless_the_parent_handled_it(run_main, pool, usage, levels):
    code = f"""
        with open_context(), {pool} as pool, contextlib.suppress(ValueError):
            {usage}
    """
    assert run_main(code).levels == levels


def test_worker_is_recorded_once_under_the_run_command(tmp_path, run_main, monkeypatch):
    code = """
        with open_context():
            start_and_join(lower, "a")
    """
    run_main(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("START_METHOD", "forkserver")
    assert run_command(*DIAGNOSTICS, "run", "script.py").returncode == 0
    assert Run("a.sarif").texts == Run("diagnostics.sarif", 1).texts == ["Found a."]
    assert Run("diagnostics.sarif").results == []


SUBMITTERS = [
    (EXECUTOR, "pool.submit(lower, name).result()"),
    (EXECUTOR, "list(pool.map(lower, [name]))"),
    (POOL, "pool.apply_async(func=lower, args=[name]).get()"),
    (POOL, "pool.map(lower, [name])"),
    (POOL, "list(pool.imap_unordered(lower, [name]))"),
]


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize(("pool", "submit"), SUBMITTERS)
def test_task_of_a_shared_pool_records_into_the_submitting_context(
    run_main, start_method, pool, submit
):
    code = f"""
        def submit(name):
            {submit}
        def get_messages(context):
            return [entry.message for entry in context.diagnostics if entry.rule.id == RULE.id]

        with open_context(None) as first, {pool} as pool:
            submit("a")
            with open_context(warnings_as_errors=True) as second:
                submit("b")
                submit("c")
            submit("d")
        assert (get_messages(first), first.error_count) == (["Found a.", "Found d."], 0)
        assert (get_messages(second), second.error_count) == (["Found b.", "Found c."], 2)
    """
    run = run_main(code, start_method)
    assert run.levels == ["error", "error"]
    assert "toolExecutionNotifications" not in run.run["invocations"][0]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_pool_created_before_any_context_serves_concurrent_contexts(run_main, start_method):
    code = """
        import threading
        contexts = {name: open_context(f"{name}.sarif") for name in "ab"}
        barrier = threading.Barrier(2)
        def serve(name):
            with contexts[name]:
                barrier.wait()
                pool.map(lower, name * 3, chunksize=1)
                barrier.wait()

        with multiprocessing.Pool(2) as pool:
            threads = [threading.Thread(target=serve, args=[name]) for name in contexts]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            pool.apply(lower, ["no context"])
        for name, context in contexts.items():
            messages = [entry.message for entry in context.diagnostics if entry.rule.id == RULE.id]
            assert messages == [f"Found {name}."] * 3
    """
    assert set(run_main(code, start_method).texts) == {"Found a."}


@pytest.mark.parametrize(("name", "rule_id"), [("crash", "DIAG005"), ("raise", "DIAG002")])
def test_failure_in_a_shared_pool_affects_only_the_submitting_context(run_main, name, rule_id):
    code = f"""
        from concurrent.futures import wait
        with open_context(None) as first, ProcessPoolExecutor(1) as pool:
            pool.submit(lower, "a").result()
            with open_context():
                wait([future := pool.submit(lower, {name!r})])
                pool.shutdown()
        assert first.error_count == 0
        assert "run_task" not in str(future.exception().__cause__)
    """
    result = run_main(code).only_result
    assert (result["ruleId"], result["level"]) == (rule_id, "error")


def test_error_count_includes_running_workers(run_main):
    code = """
        with open_context(warnings_as_errors=True) as context, ProcessPoolExecutor(1) as pool:
            for expected_count, name in enumerate("ab", 1):
                pool.submit(lower, name).result()
                assert context.error_count == context.error_count == expected_count
    """
    assert run_main(code).levels == ["error", "error"]
