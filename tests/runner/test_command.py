"""`diagnostics run` runs a program as `python` does, and writes a log however it exits."""

import os
import signal
import subprocess
import sys
import textwrap
import time
import zipapp

import pytest

from diagnostics.cli.main import main
from tests.support import needs
from tests.support.onnx_models import get_bundled_path
from tests.support.programs import (
    DIAGNOSTICS,
    read_saved_run,
    run_command,
    run_under_diagnostics,
    write_script,
)
from tests.support.recorded import (
    Run,
    assert_mentions,
    assert_result,
    get_markdown,
    get_pass_path,
    get_region,
)


def read_show_prefix(line_count):
    """Return the first `line_count` lines of `diagnostics show`, with normalized whitespace."""
    stdout = run_command(*DIAGNOSTICS, "show", "diagnostics.sarif").stdout
    return " ".join(" ".join(stdout.splitlines()[:line_count]).split())


INTROSPECTION = """
    import atexit, pickle, sys
    class UserClass: pass
    print(sys.argv, sys.orig_argv[-len(sys.argv):], sys.path, input())
    print(__name__, __file__, __package__)
    print(sorted(globals()), __spec__ and __spec__.name, type(__loader__), type(__builtins__))
    atexit.register(lambda: print(pickle.dumps(UserClass()), sys.argv[0]))
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "program", [["app/__main__.py"], ["-m", "app"], ["app"], ["app.pyz"]], ids=" ".join
)
def test_program_sees_the_same_interpreter_state_as_under_python(program):
    write_script(INTROSPECTION, "app/__main__.py")
    zipapp.create_archive("app")
    arguments = [*program, "-v", "--", "-o", "two words", "--help"]
    expected, actual = (
        run_command(sys.executable, *arguments, stdin="typed"),
        run_under_diagnostics(*arguments, stdin="typed"),
    )
    assert (actual.returncode, actual.stdout) == (3, expected.stdout)
    assert "typed" in actual.stdout
    assert read_saved_run().invocation["executionSuccessful"] is False


def test_code_string_sees_the_same_interpreter_state_as_under_python():
    arguments = ["-c", textwrap.dedent(INTROSPECTION).replace("__file__, ", ""), "-v", "x"]
    expected, actual = (
        run_command(sys.executable, *arguments, stdin="typed"),
        run_under_diagnostics(*arguments, stdin="typed"),
    )
    assert (actual.returncode, actual.stdout) == (3, expected.stdout)


def test_traceback_of_a_code_string_is_unchanged():
    assert run_under_diagnostics("-c", "1 / 0").stderr.startswith(
        run_command(sys.executable, "-c", "1 / 0").stderr
    )
    assert read_saved_run().texts == ["ZeroDivisionError: division by zero"]


@pytest.mark.parametrize("code", ["def f():\n    1 / 0\nf()", "def (:"])
def test_traceback_is_unchanged_and_followed_by_the_summary(code):
    write_script(code)
    expected, actual = run_command(sys.executable, "script.py"), run_under_diagnostics("script.py")
    assert actual.returncode == 1
    assert actual.stderr.startswith(expected.stderr)
    assert actual.stderr.endswith("diagnostics show diagnostics.sarif\n")
    assert read_saved_run().levels == ["error"]


def test_program_modules_shadow_those_that_the_runner_imported():
    for name in "diagnostics", "jsonschema_rs":
        write_script("IS_USER_MODULE = True", f"app/{name}.py")
    write_script(
        """
        import diagnostics, logging, jsonschema_rs
        logging.warning("%s", diagnostics.IS_USER_MODULE and jsonschema_rs.IS_USER_MODULE)
        """,
        "app/script.py",
    )
    assert run_under_diagnostics("app/script.py").returncode == 0
    assert read_saved_run().texts == ["True"]


def test_no_library_is_imported_and_no_variable_is_set_for_the_program():
    write_script("import os, sys; print(os.environ, {'torch', 'onnx', 'numpy'} & set(sys.modules))")
    assert (
        run_under_diagnostics("script.py").stdout == run_command(sys.executable, "script.py").stdout
    )


def test_threads_and_exit_handlers_are_recorded():
    write_script("""
        import atexit, logging, os, threading, time
        def fail_later():
            time.sleep(0.2)
            logging.warning("late")
            raise KeyError("x")
        threading.Thread(target=fail_later, name="worker").start()
        atexit.register(logging.warning, "last")
        os.chdir("/")
    """)
    assert run_under_diagnostics("script.py").returncode == 0
    thread_text, exception_text, exit_handler_text = read_saved_run().texts
    assert (thread_text, exit_handler_text, read_saved_run().rule_ids[1]) == (
        "late",
        "last",
        "DIAG002",
    )
    assert_mentions(exception_text, "KeyError: 'x'", "worker")


@needs.posix
def test_workers_of_every_start_method_are_recorded():
    write_script("""
        import logging, multiprocessing
        def run_task(method):
            logging.warning(method)
            return method
        if __name__ == "__main__":
            for method in "fork", "spawn", "forkserver":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(run_task, [method]))
    """)
    assert run_under_diagnostics("script.py").stdout == "fork\nspawn\nforkserver\n"
    assert read_saved_run().texts == ["fork", "spawn", "forkserver"]


def test_contexts_of_the_program_become_separate_runs():
    write_script("""
        import logging, diagnostics
        with diagnostics.DiagnosticContext("first", "1", output="own.sarif"):
            logging.warning("inside")
        with diagnostics.DiagnosticContext("second", "1"):
            pass
        logging.warning("outside")
    """)
    run_under_diagnostics("script.py")
    names = [sarif_run["tool"]["driver"]["name"] for sarif_run in read_saved_run().log["runs"]]
    assert names == ["diagnostics-run", "first", "second"]
    assert (read_saved_run(0).texts, read_saved_run(1).texts) == (["outside"], ["inside"])
    assert Run("own.sarif").texts == ["inside"]


@needs.posix
def test_native_crash_gives_the_signal_the_pass_and_the_stack():
    write_script(
        """
        import ctypes, logging, diagnostics
        def kernel():
            ctypes.string_at(0)
        logging.warning("before")
        with diagnostics.DiagnosticContext("own", "1"), diagnostics.record_pass("lower"):
            kernel()
        """,
        "modèle.py",
    )
    assert run_under_diagnostics("modèle.py").returncode == -signal.SIGSEGV
    crash = read_saved_run(1).only_result
    assert read_saved_run(0).texts == ["before"]
    assert_result(crash, "DIAG005", "lower", "SIGSEGV")
    assert (get_pass_path(crash), get_region(crash)["startLine"]) == ("lower", 3)
    assert 'File "modèle.py", line 3, in kernel' in get_markdown(crash)
    assert len(crash["stacks"][0]["frames"]) == 3


@needs.posix
@pytest.mark.parametrize(
    ("exit_statement", "status", "causes"),
    [
        ("os._exit(0)", 0, []),
        ("os._exit(7)", 7, ["7"]),
        ("os.kill(os.getpid(), 9)", -9, ["SIGKILL"]),
    ],
)
def test_abrupt_exit_leaves_a_log(exit_statement, status, causes):
    write_script(f"import os; {exit_statement}")
    assert run_under_diagnostics("script.py").returncode == status
    assert read_saved_run().invocation["executionSuccessful"] == (status == 0)
    for result, cause in zip(read_saved_run().results, causes, strict=True):
        assert_result(result, "DIAG005", None, cause)


@needs.posix
def test_crash_during_interpreter_shutdown_fails_the_run():
    write_script("""
        import os
        class Native:
            def __del__(self, abort=os.abort):
                abort()
        library = Native()
    """)
    assert run_under_diagnostics("script.py").returncode == -signal.SIGABRT
    assert "SIGABRT" in read_saved_run().notification_texts[0]
    assert read_saved_run().invocation["executionSuccessful"] is False


def start_program(code):
    """Start `code` in a new process group, as a shell does. Return once it has printed "ready"."""
    write_script(code)
    process = subprocess.Popen(
        [*DIAGNOSTICS, "run", "script.py"],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "ready\n"
    time.sleep(0.1)
    return process


SLEEPING_PROGRAM = """
    import time
    print("ready", flush=True)
    time.sleep(60)
"""


@needs.posix
def test_ctrl_c_gives_the_same_exit_status_as_under_python():
    with start_program(SLEEPING_PROGRAM) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in read_saved_run().notification_texts[0]


@needs.posix
@pytest.mark.parametrize("kill_function", ["kill", "killpg"])
def test_signal_reaches_the_program_exactly_once(kill_function):
    code = """
        import signal, time
        received = []
        signal.signal(signal.SIGINT, lambda *_: received.append(1))
        print("ready", flush=True)
        while not received:
            time.sleep(0.01)
        time.sleep(0.5)
        print(len(received))
    """
    with start_program(code) as process:
        getattr(os, kill_function)(process.pid, signal.SIGINT)
        assert process.stdout.read() == "1\n"
    assert process.returncode == 0


@needs.posix
def test_sigterm_is_located_at_the_running_line():
    with start_program(SLEEPING_PROGRAM) as process:
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert_result(read_saved_run().only_result, "DIAG005", None, "SIGTERM")
    assert get_region(read_saved_run().only_result)["startLine"] == 3


@needs.posix
def test_killing_the_supervisor_kills_the_program_and_leaves_its_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start_program(SLEEPING_PROGRAM) as process:
        process.kill()
        process.communicate(timeout=20)  # The pipe stays open until the program exits.
    assert main(["recover", "diagnostics.sarif", "-o", "recovered.sarif"]) == 0


@pytest.mark.parametrize(
    "write_inputs",
    [
        lambda numpy, file: file.write(b"text"),
        lambda numpy, file: None,
        lambda numpy, file: numpy.save(file, [1]),
        lambda numpy, file: numpy.savez(file, x=numpy.array([{}])),
        lambda numpy, file: numpy.savez(file),
        lambda numpy, file: (numpy.savez(file, x=[1]), file.truncate(200)),
    ],
)
def test_unreadable_inputs_are_rejected_before_the_program_starts(write_inputs, capsys):
    with open("in.npz", "wb") as file:
        write_inputs(needs.require_module("numpy"), file)
    assert main(["run", "--check-outputs", "--inputs", "in.npz", "-c", "open('ran', 'w')"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("in.npz: ")
    assert os.listdir() == ["in.npz"]


@pytest.mark.parametrize("value", ["nan", "inf", "-1", "tight"])
def test_tolerance_must_be_finite_and_non_negative(value, capsys):
    with pytest.raises(SystemExit):
        main(["run", f"--rtol={value}", "-c", ""])
    assert_mentions(capsys.readouterr().err.splitlines()[-1], "--rtol", repr(value))


def test_diagnostics_dir_gets_one_log_named_after_the_script(monkeypatch):
    write_script("import diagnostics; diagnostics.DiagnosticContext('inner', '1').__enter__()")
    monkeypatch.setenv("DIAGNOSTICS_DIR", "logs")
    run_under_diagnostics("script.py")
    [name] = os.listdir("logs")
    assert name.startswith("script-")


# End-to-end cases with unmodified scripts.

SQUEEZENET = """
    import sys, onnx_ir as ir
    from onnx_ir.passes.common import *
    from onnxscript.version_converter import ConvertVersionPass, convert_version
    model = ir.load(sys.argv[1])
"""


def test_each_unsupported_torch_operator_is_an_error_at_its_source_line():
    needs.require_module("torch")
    needs.require_module("onnxscript")
    assert run_under_diagnostics(str(needs.ROOT / "examples/torch_export.py")).returncode == 1
    errors = [result for result in read_saved_run().results if result["level"] != "none"]
    assert [
        (error["message"]["text"], get_region(error)["snippet"]["text"].strip()) for error in errors
    ] == [
        ("No ONNX translation for the operator mylib::fancy.", "return fancy(self.linear(x))"),
        (
            "No ONNX translation for the operator mylib::shiny.",
            "return shiny(self.blocks(x)).relu()",
        ),
    ]
    output = read_show_prefix(8)
    assert "mylib::fancy" in output
    assert "return fancy(self.linear(x))" in output


def test_verify_names_the_converter():
    needs.require_module("onnxscript")
    pipeline = "ir.passes.Sequential(ConvertVersionPass(18), CheckerPass(full_check=True))(model)"
    write_script(f"{SQUEEZENET}    {pipeline}")
    assert (
        run_under_diagnostics(
            "--verify", "script.py", str(get_bundled_path("squeezenet"))
        ).returncode
        == 1
    )
    assert "ConvertVersionPass" in read_show_prefix(1)
    assert "n61: Dropout(%r60, ratio=0.5)" in read_show_prefix(8)


def test_cause_of_a_silent_failure_is_shown_under_its_pass():
    needs.require_module("onnxscript")
    passes = "RemoveInitializersFromInputsPass()(model); ShapeInferencePass()(model)"
    write_script(f"{SQUEEZENET}    {passes}; convert_version(model, 18, fallback=True)")
    assert run_under_diagnostics("script.py", str(get_bundled_path("squeezenet"))).returncode == 0
    [cause] = [
        result
        for result in read_saved_run().results
        if "caused by ConvertError" in result["message"]["text"]
    ]
    assert get_pass_path(cause).startswith("ConvertVersionPass/")
    assert "Inferred elem type differs" in read_show_prefix(8)


def test_successful_torch_export_has_no_results_and_its_stages_cover_its_time():
    needs.require_module("torch")
    needs.require_module("onnxscript")
    write_script("""
        import time, torch
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 6).eval()
        start = time.perf_counter_ns()
        torch.onnx.export(model, (torch.ones(2, 8, 32),), "encoder.onnx", verbose=False)
        print(time.perf_counter_ns() - start)
    """)
    process = run_under_diagnostics("script.py")
    assert (
        process.returncode,
        set(read_saved_run().levels),
        read_saved_run().notification_texts,
    ) == (
        0,
        set(),
        [],
    )
    stage_durations = [
        pass_["durationNs"] for pass_ in read_saved_run().passes if pass_.get("parent") == 0
    ]
    assert sum(stage_durations) >= 0.9 * int(process.stdout)


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_native_crash_on_windows_keeps_its_stack():
    write_script("""
        import faulthandler, diagnostics
        with diagnostics.record_pass("lower"):
            faulthandler._read_null()
    """)
    assert run_under_diagnostics("script.py").returncode == 0xC0000005
    assert "access violation" in read_saved_run().texts[0].lower()
    assert (
        get_pass_path(read_saved_run().only_result),
        get_region(read_saved_run().only_result)["startLine"],
    ) == ("lower", 3)


def test_syntax_error_does_not_corrupt_interpreter_memory(monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    write_script("def (:")
    assert (run_under_diagnostics("script.py").returncode, read_saved_run().notification_texts) == (
        1,
        [],
    )
