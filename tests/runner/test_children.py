"""`diagnostics run` records workers, subprocesses, pytest tests and IPython cells."""

import multiprocessing
import os

import pytest

from tests.support import needs
from tests.support.programs import read_saved_run, run_under_diagnostics, write_script
from tests.support.recorded import Run, get_artifact, get_region

START_METHODS = multiprocessing.get_all_start_methods()


def read_all_runs():
    return [read_saved_run(index) for index in range(len(read_saved_run().log["runs"]))]


@pytest.mark.parametrize("start_method", START_METHODS)
def test_exception_reraised_by_a_pool_is_one_error(start_method):
    write_script(f"""
        import multiprocessing, concurrent.futures as futures
        def lower(op):
            raise KeyError(op)
        if __name__ == "__main__":
            mp_context = multiprocessing.get_context({start_method!r})
            with futures.ProcessPoolExecutor(1, mp_context) as pool:
                pool.submit(lower, "Gelu").result()
    """)
    assert run_under_diagnostics("script.py").returncode == 1
    assert (read_saved_run().levels, read_saved_run().texts) == (["error"], ["KeyError: 'Gelu'"])


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize(
    ("failing_statement", "expected_text"), [("1 / 0", "ZeroDivision"), ("os._exit(9)", "'lower'")]
)
def test_worker_failure_that_the_parent_ignores_is_an_error(
    start_method, failing_statement, expected_text
):
    write_script(f"""
        import multiprocessing, os, diagnostics
        def run_task():
            with diagnostics.record_pass("lower"):
                {failing_statement}
        if __name__ == "__main__":
            worker = multiprocessing.get_context({start_method!r}).Process(target=run_task)
            worker.start()
            worker.join()
    """)
    assert run_under_diagnostics("script.py").returncode == 0
    assert read_saved_run().levels == ["error"]
    assert expected_text in read_saved_run().texts[0]


@pytest.mark.parametrize("start_method", START_METHODS)
def test_context_opened_by_a_worker_is_a_separate_run(start_method):
    write_script(f"""
        import logging, multiprocessing, diagnostics
        def run_task():
            with diagnostics.DiagnosticContext("inner", "1"):
                logging.warning("inside")
        if __name__ == "__main__":
            with multiprocessing.get_context({start_method!r}).Pool(1) as pool:
                pool.apply(run_task)
    """)
    run_under_diagnostics("script.py")
    assert [recorded_run.texts for recorded_run in read_all_runs()] == [[], ["inside"]]


@pytest.mark.parametrize(
    ("flags", "expected_texts"), [([], []), (["--children"], ["from the child"])]
)
def test_subprocess_is_recorded_on_request_and_imports_its_own_modules(flags, expected_texts):
    write_script("print('own site')", "site/sitecustomize.py")
    write_script("NAME = 'own module'", "app/diagnostics.py")
    write_script(
        "import diagnostics, logging; print(diagnostics.NAME); logging.error('from the child')",
        "app/child.py",
    )
    write_script("""
        import os, subprocess, sys
        paths = filter(None, [os.environ.get("PYTHONPATH"), "site"])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        subprocess.run([sys.executable, "app/child.py"], check=True)
    """)
    process = run_under_diagnostics(*flags, "script.py")
    assert (process.returncode, process.stdout) == (0, "own site\nown module\n")
    assert [
        text for recorded_run in read_all_runs() for text in recorded_run.texts
    ] == expected_texts


@needs.posix
def test_every_rank_of_torchrun_is_in_one_log(monkeypatch):
    needs.require_module("torch")
    write_script("""
        import ctypes, logging, os, pathlib, time
        logging.warning("rank %s", os.environ["RANK"])
        if os.environ["RANK"] == "0":
            pathlib.Path("logged").touch()
        else:
            while not os.path.exists("logged"):
                time.sleep(0.05)
            ctypes.string_at(0)
    """)
    launcher_arguments = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback_arguments = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    assert (
        run_under_diagnostics(
            "--children", *launcher_arguments.split(), *loopback_arguments.split(), "script.py"
        ).returncode
        == 1
    )
    texts_by_rank = {
        recorded_run.bag.get("rank"): recorded_run.texts for recorded_run in read_all_runs()
    }
    assert (texts_by_rank[0][0], texts_by_rank[1][0]) == ("rank 0", "rank 1")
    assert "Segmentation fault" in texts_by_rank[1][1]


@needs.posix
@pytest.mark.parametrize("temporary_directory", ["", "/dev/shm"], ids=["one file system", "two"])
def test_crash_leaves_a_log_after_the_program_removed_the_log_directory(
    monkeypatch, temporary_directory
):
    if os.path.isdir(temporary_directory):
        monkeypatch.setenv("TMPDIR", temporary_directory)
    write_script("""
        import logging, os, shutil
        logging.warning("before")
        shutil.rmtree("build")
        os.abort()
    """)
    run_under_diagnostics("-o", "build/log.sarif", "script.py")
    warning_text, crash_text = Run("build/log.sarif").texts
    assert (warning_text, "SIGABRT" in crash_text) == ("before", True)


def test_crash_in_a_pass_names_its_reproducer():
    write_script("""
        import os, diagnostics
        with diagnostics.record_pass("fuse", ir=lambda: "the input"):
            os.abort()
    """)
    run_under_diagnostics("--reproducers", "script.py")
    with open(
        os.path.join(read_saved_run().only_result["properties"]["reproducer"], "input.ir")
    ) as file:
        assert file.read() == "the input"


def test_result_names_its_test():
    tests = """
        import logging
        def test_quiet(): pass
        def test_loud(): logging.warning("slow kernel")
    """
    write_script(tests, "test_model.py")
    assert run_under_diagnostics("-m", "pytest", "-q", "test_model.py").returncode == 0
    assert read_saved_run().texts == ["slow kernel [test_model.py::test_loud]"]
    assert read_saved_run().only_result["properties"]["test"] == "test_model.py::test_loud"


def test_ipython_error_is_located_in_its_cell_and_displayed_by_the_context(monkeypatch):
    needs.require_module("IPython")
    monkeypatch.setenv("IPYTHONDIR", "settings")
    write_script("""
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import diagnostics, json")
        shell.run_cell("context = diagnostics.DiagnosticContext('tool', '1')")
        shell.run_cell("with context:\\n    json.loads('oops')")
        shell.run_cell("context.dump('cell.sarif')\\ncontext")
    """)
    stdout = run_under_diagnostics("script.py").stdout
    result = Run("cell.sarif").only_result
    assert ("input-" in get_artifact(result)["uri"], get_region(result)["startLine"]) == (True, 2)
    assert "2 |     json.loads('oops')\n   |     ^^^^^^^^^^^^^^^^^^" in stdout
