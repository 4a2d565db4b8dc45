"""One context with an output, shared by many threads and forked processes."""

import threading

import pytest

from diagnostics import record_pass, report
from diagnostics.cli.main import main
from tests.support import needs
from tests.support.recorded import (
    RULE,
    Run,
    assert_result,
    create_context,
    get_markdown,
    get_pass_path,
    get_text,
    run_script,
)


def run_and_read_log(directory, code):
    """Run `code` in `directory`, assert that it succeeds silently, and return its log."""
    process = run_script(directory, code)
    assert (process.returncode, process.stderr) == (0, "")
    return Run(directory / "log.sarif", check=False)


@pytest.mark.parametrize("max_tasks_per_child", [None, 2])
@needs.posix
def test_records_of_a_forked_pool_are_in_the_parent_log_exactly_once(tmp_path, max_tasks_per_child):
    code = f"""
        import multiprocessing
        from diagnostics.counters import add_stat_value
        fork = multiprocessing.get_context("fork")
        def run_task(index):
            add_stat_value("tasks")
            with record_pass("task"):
                report(RULE, what=index).info("line %d", index)
        with DiagnosticContext("tool", "1.0", output="log.sarif") as context:
            report(RULE, what="before")
            add_stat_value("tasks", 100)
            with record_pass("all"):
                with fork.Pool(3, None, (), {max_tasks_per_child}) as pool:
                    pool.map(run_task, range(12), 1)
            context.dump("early.sarif")
    """
    run = run_and_read_log(tmp_path, code)
    assert sorted(run.texts) == sorted(f"Found {value}." for value in [*range(12), "before"])
    assert not any("occurrenceCount" in result for result in run.results)
    # The pool's thread that replaces workers is outside any pass.
    expected_paths = {"all/task", "task"} if max_tasks_per_child else {"all/task"}
    assert {get_pass_path(result) for result in run.results[1:]} == expected_paths
    assert all("line" in get_markdown(result) for result in run.results[1:])
    assert (len(run.passes), run.bag["counters"], run.notification_texts) == (
        13,
        {"tasks": 112},
        [],
    )
    assert len({lane["processId"] for lane in run.bag["lanes"]}) > 1
    assert list(tmp_path.glob("*.journal")) == []


@needs.posix
def test_child_that_exits_the_context_never_writes_the_output(tmp_path):
    code = """
        with DiagnosticContext("tool", "1.0", output="log.sarif") as context:
            with record_pass("shared") as pass_:
                report(RULE, what="parent")
                if os.fork() == 0:
                    assert context.diagnostics == []
                    pass_.info("from the child")
                    if os.fork() == 0:
                        report(RULE, what="grandchild")
                    else:
                        os.wait()
                    sys.exit(0)
                os.wait()
                assert not os.path.exists("log.sarif")
    """
    run = run_and_read_log(tmp_path, code)
    assert run.texts == ["Found parent.", "Pass 'shared' ran.", "Found grandchild."]
    assert "from the child" in get_markdown(run.results[1])
    assert (run.statuses, len(run.passes)) == ({"shared": "ok"}, 1)


@needs.posix
def test_child_killed_in_a_pass_is_an_error_in_the_parent_log(tmp_path):
    code = """
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            if os.fork() == 0:
                with record_pass("risky"):
                    os.kill(os.getpid(), signal.SIGKILL)
            os.wait()
    """
    assert_result(run_and_read_log(tmp_path, code).only_result, "DIAG005", "risky")


@needs.posix
def test_child_that_outlives_the_save_keeps_its_journal(tmp_path):
    code = """
        ready, release = os.pipe(), os.pipe()
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            if os.fork() == 0:
                report(RULE, what="early")
                os.write(ready[1], b"x")
                os.close(release[1])
                os.read(release[0], 1)
                report(RULE, what="late")
                os._exit(0)
            os.read(ready[0], 1)
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.texts, run.notification_ids) == (["Found early."], ["DIAG905"])
    assert main(["recover", str(tmp_path), "-o", str(tmp_path / "late.sarif")]) == 0
    assert Run(tmp_path / "late.sarif").texts == ["Found early.", "Found late."]


@needs.posix
def test_fork_while_another_thread_records_and_saves_loses_no_record(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def record_until_stopped():
            while not stop.is_set():
                with context, record_pass("chatter"):
                    counts.append(report(RULE, what=f"thread {len(counts)}"))
                if len(counts) % 100 == 0:
                    context.dump("busy.sarif")
        stop, counts = threading.Event(), []
        with DiagnosticContext("tool", "1.0", output="log.sarif") as context:
            context.dump("busy.sarif")
            (thread := threading.Thread(target=record_until_stopped)).start()
            for index in range(20):
                if os.fork() == 0:
                    signal.alarm(20)
                    with context:
                        report(RULE, what=f"child {index}")
                    os._exit(0)
                assert os.wait()[1] == 0
            stop.set()
            thread.join()
        open("count", "w").write(str(len(counts)))
    """
    texts = run_and_read_log(tmp_path, code).texts
    expected = [f"Found thread {index}." for index in range(int((tmp_path / "count").read_text()))]
    assert sorted(texts) == sorted(expected + [f"Found child {index}." for index in range(20)])


def test_sixteen_threads_lose_no_record_in_the_log_or_the_journal(tmp_path):
    def report_diagnostics(thread_index):
        with context, record_pass(f"t{thread_index}"):
            for index in range(200):
                report(RULE, what=f"t{thread_index}").info("%d", index)

    with create_context(output=tmp_path / "log.sarif") as context:
        threads = [
            threading.Thread(target=report_diagnostics, args=[thread_index])
            for thread_index in range(16)
        ]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        main(["recover", str(tmp_path), "-o", str(tmp_path / "recovered.sarif")])
    for name in "log.sarif", "recovered.sarif":
        run = Run(tmp_path / name, check=False)
        results = [result for result in run.results if result["ruleId"] == RULE.id]
        assert len(results) == 3200
        for result in results:
            assert get_markdown(result).startswith(f"Found {get_pass_path(result)}.\n\n")


@pytest.mark.parametrize("inner_block", ["record_pass('task')", "contextlib.nullcontext()"])
@needs.posix
def test_exception_that_terminates_a_child_is_one_error(tmp_path, inner_block):
    code = f"""
        import contextlib
        with DiagnosticContext("tool", "1.0", output="log.sarif"), record_pass("all"):
            if os.fork() == 0:
                sys.stderr = None
                with {inner_block}:
                    raise KeyError("k")
            os.wait()
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.levels, run.texts[0][:8], run.statuses["all"]) == (["error"], "KeyError", "ok")


def test_context_still_open_at_interpreter_exit_is_saved(tmp_path):
    code = """
        def generate_stages():
            with DiagnosticContext("tool", "1.0", output="log.sarif"), record_pass("open"):
                yield report(RULE, what="x")
        next(suspended := generate_stages())
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.texts, run.statuses) == (["Found x."], {"open": "interrupted"})
    assert list(tmp_path.glob("*.journal")) == []


@needs.posix
def test_diagnostic_of_a_forked_worker_keeps_all_attachments(tmp_path):
    code = """
        import multiprocessing
        def report_diagnostic(_):
            diagnostic = report(RULE, what="it").with_location(Location("script.py", 1))
            diagnostic.with_fix(Fix("Drop it", Location("script.py", 1, None, 1, 7), ""))
            diagnostic.with_graph(Graph("a -> b", "flow"))
            diagnostic.record_python_call(report_diagnostic, {"op": "Gelu"})
            diagnostic.with_stack(Stack([StackFrame(Location("script.py", 2))], "Traced"))
            diagnostic.tags.append("slow")
            diagnostic.properties["cost"] = {"flops": 7}
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(report_diagnostic, [0])
            report_diagnostic(0)
    """
    parent_result, worker_result = run_and_read_log(tmp_path, code).results
    assert worker_result["properties"] == {"cost": {"flops": 7}, "tags": ["slow"]}
    for result in parent_result, worker_result:  # Their call stacks differ.
        del result["codeFlows"][0]["threadFlows"][0]["locations"][0]["stack"]
    assert worker_result == parent_result


@needs.posix
@pytest.mark.parametrize(("is_handled", "level"), [(True, "warning"), (False, "error")])
def test_level_of_a_pool_exception_depends_on_whether_the_parent_handles_it(
    tmp_path, is_handled, level
):
    code = f"""
        import contextlib, multiprocessing
        def lower():
            with record_pass("lower"):
                raise KeyError("Gelu")
        with contextlib.suppress(KeyError), DiagnosticContext("tool", "1.0", output="log.sarif"):
            with contextlib.suppress(*[KeyError] * {is_handled}):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.apply(lower)
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.levels, get_pass_path(run.only_result)) == ([level], "lower")


@needs.posix
def test_worker_terminated_by_its_parent_is_reported_as_stopped(tmp_path):
    code = """
        import multiprocessing
        fork = multiprocessing.get_context("fork")
        def tune():
            with record_pass("tune"):
                started.set()
                time.sleep(60)
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            started, worker = fork.Event(), fork.Process(target=tune)
            worker.start(), started.wait(), worker.terminate(), worker.join()
        assert worker.exitcode == -signal.SIGTERM
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.rule_ids, run.levels, get_pass_path(run.only_result)) == (
        ["DIAG010"],
        ["note"],
        "tune",
    )
    assert (run.notification_texts, run.statuses) == ([], {"tune": "interrupted"})


@needs.posix
def test_runs_of_sibling_processes_are_all_saved_in_a_locked_directory(
    tmp_path,
):
    code = """
        import fcntl
        fcntl.flock(os.open(".", os.O_RDONLY), fcntl.LOCK_EX)
        context = DiagnosticContext("tool", "1.0", output="log.sarif")
        for index in range(6):
            if os.fork() == 0:
                with context:
                    report(RULE, what=index)
                os._exit(0)
        for _ in range(6):
            os.wait()
    """
    runs = run_and_read_log(tmp_path, code).log["runs"]
    assert sorted(get_text(run["results"][0]) for run in runs) == [
        f"Found {index}." for index in range(6)
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.sarif", "script.py"]


@pytest.mark.parametrize(
    ("exit_statement", "is_successful"),
    [
        ("", True),
        ("sys.exit()", True),
        ("sys.exit(0)", True),
        ("try: sys.exit(3)\nexcept SystemExit: pass", True),
        ("sys.exit(3)", False),
        ("sys.exit('bad model')", False),
        ("raise SystemExit(3)", False),
    ],
)
def test_unclosed_context_succeeds_only_if_the_program_does(
    tmp_path, exit_statement, is_successful
):
    code = f'DiagnosticContext("tool", "1.0", output="log.sarif").__enter__()\n{exit_statement}\n'
    assert (run_script(tmp_path, code).returncode == 0) == is_successful
    assert Run(tmp_path / "log.sarif").invocation["executionSuccessful"] == is_successful


def test_with_statement_does_not_wrap_sys_exit(tmp_path):
    code = """
        original_exit = sys.exit
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            assert sys.exit is original_exit
    """
    assert run_and_read_log(tmp_path, code).results == []


@pytest.mark.parametrize("check", ["verify", "outputs"])
def test_crash_in_a_check_is_attributed_to_the_callback(tmp_path, check):
    code = f"""
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            with record_pass("fold", {check}=lambda: os._exit(9)):
                pass
    """
    run_script(tmp_path, code)
    main(["recover", str(tmp_path), "-o", str(tmp_path / "found.sarif")])
    assert_result(Run(tmp_path / "found.sarif").only_result, "DIAG005", "fold", f"{check}()")


@needs.posix
def test_only_the_unhandled_of_two_equal_exceptions_is_an_error(tmp_path):
    code = """
        import contextlib, multiprocessing
        def lower(name):
            with record_pass(name):
                raise KeyError("Gelu")
        with contextlib.suppress(KeyError), DiagnosticContext("tool", "1.0", output="log.sarif"):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                with contextlib.suppress(KeyError):
                    pool.apply(lower, ["handled"])
                pool.apply(lower, ["fatal"])
    """
    levels = {
        get_pass_path(result): result["level"]
        for result in run_and_read_log(tmp_path, code).results
    }
    assert levels == {"handled": "warning", "fatal": "error"}


@needs.posix
@pytest.mark.parametrize("propagate", [False, True])
def test_terminated_worker_with_its_own_context_passes_fail_on_warning(tmp_path, propagate):
    code = f"""
        import multiprocessing
        def tune(started):
            with DiagnosticContext("worker", "1", propagate={propagate}), record_pass("tune"):
                started.set()
                time.sleep(60)
        if __name__ == "__main__":
            mp_context = multiprocessing.get_context("fork" if {propagate} else "spawn")
            with DiagnosticContext("parent", "1"):
                worker = mp_context.Process(target=tune, args=[started := mp_context.Event()])
                worker.start(), started.wait(), worker.terminate(), worker.join()
    """
    run_script(tmp_path, code, DIAGNOSTICS_DIR="logs")
    merged_path = tmp_path / "all.sarif"
    assert main(["merge", str(tmp_path / "logs"), "-o", str(merged_path)]) == 0
    [stop_result] = [result for run in Run(merged_path).log["runs"] for result in run["results"]]
    assert_result(stop_result, "DIAG010", "tune")
    assert main(["show", str(merged_path), "--fail-on", "warning"]) == 0


@needs.posix
def test_nonzero_exit_status_of_a_worker_is_reported(tmp_path):
    code = """
        import multiprocessing
        def run_task():
            with record_pass("lower"):
                sys.exit(3)
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            worker = multiprocessing.get_context("fork").Process(target=run_task)
            worker.start(), worker.join()
    """
    run = run_and_read_log(tmp_path, code)
    assert (run.notification_ids, "3" in run.notification_texts[0]) == (["DIAG907"], True)
