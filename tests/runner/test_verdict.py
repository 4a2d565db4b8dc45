"""The verdict and exit status of `diagnostics run`, across all processes of the program."""

import json
import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.programs import (
    DIAGNOSTICS,
    read_saved_run,
    run_command,
    run_under_diagnostics,
    write_script,
)
from tests.support.recorded import Run, assert_result, get_markdown, get_pass_path, get_text

START_METHODS = multiprocessing.get_all_start_methods()
TORCHRUN = "-m torch.distributed.run --nproc-per-node 3 --rdzv-backend c10d"
TORCHRUN += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def run_show(*arguments):
    return run_command(
        *DIAGNOSTICS, "show", *(arguments or ["diagnostics.sarif"]), "--fail-on", "error"
    )


def find_error_headlines(process):
    """Return the headline of each error in the output of `process`. A headline may be wrapped."""
    return re.findall(r"(?ms)^error\[.*?(?=-->|\n\n)", process.stdout)


@needs.posix
@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize(
    ("crash_statement", "signal_name"),
    [("ctypes.string_at(0)", "SIGSEGV"), ("os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_crashed_worker_is_listed_first_and_its_terminated_peers_are_stopped(
    start_method, crash_statement, signal_name
):
    write_script(f"""
        import ctypes, glob, multiprocessing, os, time, concurrent.futures as futures, diagnostics
        def lower(op):
            with diagnostics.record_pass(op):
                open(op + ".started", "w").close()
                while op != "Mish" or len(glob.glob("*.started")) < 3:
                    time.sleep(0.02)
                {crash_statement}
        if __name__ == "__main__":
            mp_context = multiprocessing.get_context({start_method!r})
            with futures.ProcessPoolExecutor(3, mp_context) as pool:
                # Python's pool monitors its newest worker only from the next task on.
                list(pool.map(lower, ["Gelu", "Erf", "Mish", "never begun"]))
    """)
    assert run_under_diagnostics("script.py").returncode == 1
    [crash_result] = [
        result for result in read_saved_run().results if result["ruleId"] == "DIAG005"
    ]
    assert signal_name in get_text(crash_result)
    assert ("in lower" in get_markdown(crash_result)) == (signal_name == "SIGSEGV")
    stop_results = [result for result in read_saved_run().results if result["ruleId"] == "DIAG010"]
    assert sum(bool(get_pass_path(result)) for result in stop_results) == 2
    assert "'Mish'" in find_error_headlines(run_show())[0]


@needs.posix
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize("exit_statement", ["worker.terminate()", "worker.kill()", "pass"])
def test_deliberately_terminated_worker_passes_fail_on_warning(start_method, exit_statement):
    write_script(f"""
        import multiprocessing, time, diagnostics
        def tune(started):
            with diagnostics.record_pass("tune"):
                started.set()
                time.sleep(60)
        if __name__ == "__main__":
            mp_context = multiprocessing.get_context({start_method!r})
            started = mp_context.Event()
            worker = mp_context.Process(target=tune, args=[started], daemon=True)
            worker.start(), started.wait()
            {exit_statement}
    """)
    assert run_under_diagnostics("--fail-on", "warning", "script.py").returncode == 0
    assert_result(read_saved_run().only_result, "DIAG010", "tune")


@needs.posix
def test_crash_of_an_idle_worker_is_an_error():
    write_script("""
        import multiprocessing, os
        worker = multiprocessing.get_context("fork").Process(target=os.abort)
        worker.start(), worker.join()
    """)
    assert run_under_diagnostics("--fail-on", "error", "script.py").returncode == 1
    assert_result(read_saved_run().only_result, "DIAG005", None, "SIGABRT")


RANKS = """
    import ctypes, glob, os, time, diagnostics
    rank = os.environ["RANK"]
    with diagnostics.DiagnosticContext("ranks", "1"), diagnostics.record_pass("shard" + rank):
        open(rank + ".started", "w").close()
        while rank != "2" or len(glob.glob("*.started")) < 3:
            time.sleep(0.02)
        %s
"""


@needs.posix
@pytest.mark.parametrize("is_supervised", [True, False], ids=["run", "DIAGNOSTICS_DIR"])
@pytest.mark.parametrize("failure", ["ctypes.string_at(0)", "raise KeyError('Gelu')"])
def test_torchrun_rank_that_fails_first_is_listed_first(monkeypatch, is_supervised, failure):
    needs.require_module("torch")
    write_script(RANKS % failure)
    if is_supervised:
        run_under_diagnostics("--children", *TORCHRUN.split(), "script.py")
    else:
        monkeypatch.setenv("DIAGNOSTICS_DIR", "logs")
        run_command(DIAGNOSTICS[0], *TORCHRUN.split(), "script.py")
    log_path = "diagnostics.sarif" if is_supervised else "logs"
    process = run_show(log_path)
    assert (process.returncode, "'shard2'" in find_error_headlines(process)[0]) == (1, True)
    run_command(*DIAGNOSTICS, "merge", log_path, "-o", "all.sarif")
    results = [
        result for sarif_run in Run("all.sarif").log["runs"] for result in sarif_run["results"]
    ]
    peer_levels = [
        result["level"]
        for result in results
        if "shard0" in get_text(result) or "shard1" in get_text(result)
    ]
    assert peer_levels == ["note", "note"]


@pytest.mark.parametrize(
    "exit_statement", ["raise SystemExit('bad model')", "import sys; sys.exit(3)"]
)
def test_subprocess_with_a_nonzero_exit_status_is_unsuccessful(exit_statement):
    write_script(
        f"import diagnostics\nwith diagnostics.record_pass('a'): pass\n{exit_statement}", "child.py"
    )
    write_script("import subprocess, sys; subprocess.run([sys.executable, 'child.py'])")
    assert run_under_diagnostics("--children", "script.py").returncode == 0
    assert (read_saved_run(1).invocation["executionSuccessful"], run_show().returncode) == (
        False,
        1,
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_program_whose_output_cannot_be_flushed_is_unsuccessful():
    assert (
        run_under_diagnostics(
            "-c", "import sys; sys.stdout = open('/dev/full', 'w'); print(1)"
        ).returncode
        == 120
    )
    [notification] = read_saved_run().notification_texts
    assert (read_saved_run().invocation["executionSuccessful"], "120" in notification) == (
        False,
        True,
    )


CHECKED_PROGRAM = """
    import diagnostics
    output = 1
    with diagnostics.DiagnosticContext("own", "1"):
        with diagnostics.record_pass("fold", outputs=lambda: output):
            output = %d
"""


@pytest.mark.parametrize(
    ("flags", "code", "status", "rule_ids"),
    [
        ("--check-outputs", "pass", 1, ["DIAG009"]),
        ("--check-outputs", CHECKED_PROGRAM % 1, 0, []),
        ("--check-outputs", CHECKED_PROGRAM % 2, 1, ["DIAG006"]),
        ("--check-outputs --fail-on never", CHECKED_PROGRAM % 2, 0, ["DIAG006"]),
        ("--verify", CHECKED_PROGRAM % 2, 1, ["DIAG006"]),
        ("", CHECKED_PROGRAM % 2, 0, ["DIAG006"]),
        ("--fail-on warning", "import logging; logging.warning('x')", 1, ["DIAG101"]),
        ("--check-outputs", "raise SystemExit(5)", 5, []),
    ],
)
def test_errors_fail_the_command_by_default_only_if_a_check_was_requested(
    flags, code, status, rule_ids
):
    write_script(code)
    assert run_under_diagnostics(*flags.split(), "script.py").returncode == status
    assert [
        result["ruleId"]
        for sarif_run in read_saved_run().log["runs"]
        for result in sarif_run["results"]
    ] == rule_ids


@pytest.mark.parametrize("name", ["model.onnx", "earlier.sarif"])
def test_log_overwrites_neither_a_model_nor_a_program_argument(name):
    run_under_diagnostics("-o", "earlier.sarif", "-c", "pass")
    Path("model.onnx").write_bytes(b"\x08\x0aweights")
    before, arguments = Path(name).read_bytes(), [f"--log={name}"] * name.endswith(".sarif")
    process = run_under_diagnostics("-o", name, "-c", "open('ran', 'w')", *arguments)
    assert (process.returncode, name in process.stderr) == (2, True)
    assert (Path(name).read_bytes(), os.path.exists("ran")) == (before, False)


def test_file_that_the_program_creates_at_the_log_path_is_preserved():
    process = run_under_diagnostics(
        "-o", "model.onnx", "-c", "open('model.onnx', 'w').write('weights')"
    )
    assert (process.returncode, Path("model.onnx").read_text()) == (0, "weights")
    assert "diagnostics show model.onnx.sarif" in process.stderr
    assert Run("model.onnx.sarif").results == []


@needs.posix
def test_old_contexts_are_freed_and_a_late_crash_still_names_its_pass():
    write_script("""
        import gc, os
        from diagnostics import *
        from diagnostics.core.recorder import Recorder
        for index in range(300):
            with DiagnosticContext("server", "1"), record_pass(f"compile {index}"):
                if index == 3:
                    report(Rule("E1", "early", "Early.", level=Level.ERROR))
                if index == 299:
                    gc.collect()
                    print(sum(type(value) is Recorder for value in gc.get_objects()), flush=True)
                    os.abort()
    """)
    assert int(run_under_diagnostics("script.py").stdout) < 100
    runs = json.loads(Path("diagnostics.sarif").read_text())["runs"]
    early_text, crash_text = (
        get_text(result) for sarif_run in runs for result in sarif_run["results"]
    )
    assert (len(runs), early_text, crash_text.endswith("pass 'compile 299'.")) == (
        301,
        "Early.",
        True,
    )
    assert sorted(os.listdir()) == ["diagnostics.sarif", "script.py"]


@pytest.mark.parametrize("exit_statement", ["sys.exit(0)", "sys.exit(main())", "raise SystemExit"])
def test_program_that_saves_its_own_log_and_exits_with_0_is_successful(exit_statement):
    write_script(f"""
        import sys, diagnostics
        def main():
            with diagnostics.DiagnosticContext("own", "1", output="own.sarif"):
                pass
        main()
        {exit_statement}
    """)
    assert (
        run_under_diagnostics("--fail-on", "error", "script.py").returncode,
        read_saved_run().notification_texts,
    ) == (0, [])


def test_program_log_at_the_same_path_is_replaced_by_the_combined_log():
    write_script("""
        import diagnostics
        with diagnostics.DiagnosticContext("own", "1", output="diagnostics.sarif"):
            pass
        raise KeyError("later")
    """)
    assert (run_under_diagnostics("script.py").returncode, run_show().returncode) == (1, 1)
    assert sorted(os.listdir()) == ["diagnostics.sarif", "script.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("exit_statement", ["os._exit(1)", "sys.exit(143)"])
@pytest.mark.parametrize("context_expression", ["nullcontext()", "DiagnosticContext('own', '1')"])
def test_worker_that_exits_from_its_sigterm_handler_is_reported_as_stopped(
    exit_statement, context_expression
):
    write_script(f"""
        import multiprocessing, os, signal, sys, time
        from contextlib import nullcontext
        from diagnostics import DiagnosticContext, record_pass
        def tune():
            signal.signal(signal.SIGTERM, lambda *_: {exit_statement})
            with {context_expression}, record_pass("tune"):
                started.set()
                time.sleep(60)
        fork = multiprocessing.get_context("fork")
        started, worker = fork.Event(), fork.Process(target=tune)
        worker.start(), started.wait(), worker.terminate(), worker.join()
    """)
    assert run_under_diagnostics("--fail-on", "error", "script.py").returncode == 0
