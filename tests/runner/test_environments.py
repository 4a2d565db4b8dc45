"""`diagnostics run` under unusual interpreter options, and where it cannot record or verify."""

import shutil
import sys

import pytest

from tests.support.programs import (
    DIAGNOSTICS,
    read_saved_run,
    run_command,
    run_under_diagnostics,
    write_script,
)

PROGRAM = """
import multiprocessing, warnings

if __name__ == "__main__":
    warnings.simplefilter("always", UserWarning)
    warnings.warn("deprecated operator")
    worker = multiprocessing.Process(target=int)
    worker.start()
    worker.join()
"""


@pytest.mark.parametrize(
    "variables",
    [{"PYTHON_LAZY_IMPORTS": "all"}, {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "error"}],
)
def test_interpreter_options_do_not_change_the_log(monkeypatch, variables):
    write_script(PROGRAM)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert run_under_diagnostics("--children", "script.py").returncode == 0
    assert (read_saved_run().only_result["ruleId"], read_saved_run().notification_texts) == (
        "DIAG102",
        [],
    )


def test_full_temporary_directory_loses_no_record(tmp_path):
    if not shutil.which("unshare") or run_command("unshare", "-rm", "true").returncode:
        pytest.skip("cannot mount a tmpfs")
    write_script("""
        import contextlib, logging, multiprocessing, os
        with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/cache", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        logging.error("parent")
        worker = multiprocessing.get_context("fork").Process(target=logging.error, args=["worker"])
        worker.start()
        worker.join()
    """)
    (tmp_path / "tmpfs").mkdir()
    script = 'mount -t tmpfs -o size=1m none tmpfs && TMPDIR="$PWD/tmpfs" exec "$@"'
    output = f"{'long' * 40}.sarif"  # A symbolic link to it needs a block of its own.
    command = [*DIAGNOSTICS, "run", "-o", output, "script.py"]
    assert run_command("unshare", "-rm", "sh", "-c", script, "sh", *command).returncode == 0
    (tmp_path / output).rename("diagnostics.sarif")
    assert (read_saved_run().texts, read_saved_run().invocation["executionSuccessful"]) == (
        ["parent", "worker"],
        True,
    )


def test_subinterpreter_is_reported_as_unrecorded():
    assert (
        run_under_diagnostics(
            "-c", "from concurrent import interpreters; interpreters.create()"
        ).returncode
        == 0
    )
    [notification] = read_saved_run().invocation["toolExecutionNotifications"]
    assert notification["descriptor"]["id"] == "DIAG951"


@pytest.mark.parametrize(
    ("verifier", "status", "rule_ids"), [("None", 1, ["DIAG009"]), ("lambda: True", 0, [])]
)
@pytest.mark.parametrize("caller", ["main()", "worker.start()"])
def test_verify_fails_unless_a_verifier_ran(verifier, status, rule_ids, caller):
    write_script(f"""
        import diagnostics, multiprocessing
        def main():
            with diagnostics.record_pass("fold", verify={verifier}):
                pass
        worker = multiprocessing.get_context("fork").Process(target=main)
        {caller}
    """)
    assert run_under_diagnostics("--verify", "script.py").returncode == status
    assert [result["ruleId"] for result in read_saved_run().results] == rule_ids


def test_plugin_of_a_submodule_is_entered_after_its_package_is_imported():
    write_script("from toycc import codegen\nVERSION = 7\n", "toycc/__init__.py")
    write_script("", "toycc/codegen.py")
    plugin = """
        import contextlib
        from toycc import VERSION
        def record(**options):
            print(VERSION)
            return contextlib.nullcontext()
    """
    write_script(plugin, "toy_plugin.py")
    write_script("Metadata-Version: 2.1\nName: toy\nVersion: 1\n", "toy-1.dist-info/METADATA")
    entry_points = "[diagnostics.integrations]\ntoycc.codegen = toy_plugin:record\n"
    write_script(entry_points, "toy-1.dist-info/entry_points.txt")
    process = run_command(
        sys.executable, "-m", "diagnostics", "run", "-c", "import toycc; print('done')"
    )
    assert (process.stdout, read_saved_run().notification_texts) == ("7\ndone\n", [])
