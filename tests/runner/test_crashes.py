"""The time of a crash, and the native library in which it happened."""

import sys

import pytest

from diagnostics.storage.journal.stack_dump_parser import NativeFrame, find_innermost_library
from tests.support.programs import read_saved_run, run_under_diagnostics, write_script
from tests.support.recorded import get_markdown, get_pass_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a C stack")

WORKERS = """
import ctypes, multiprocessing, os, sys, time
from concurrent.futures import ProcessPoolExecutor
from diagnostics import record_pass

def fail(kind, delay):
    with record_pass(kind):
        barrier.wait()
        time.sleep(delay)
        if kind == "exception":
            raise ValueError(kind)
        os.kill(os.getpid(), 9) if kind == "sigkill" else ctypes.string_at(0)

multiprocessing.set_start_method("fork")
barrier, kinds, delays = multiprocessing.Barrier(2), sys.argv[1:], [0.5, 1.5]
if "exception" in kinds:
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(fail, kinds, delays))
workers = [multiprocessing.Process(target=fail, args=task) for task in zip(kinds, delays)]
for worker in workers:
    worker.start()
for worker in reversed(workers):
    worker.join()
"""


@pytest.mark.parametrize(
    "kinds", [("segfault", "sigkill"), ("sigkill", "segfault"), ("exception", "segfault")]
)
def test_earliest_failure_is_primary_and_ends_its_pass(kinds):
    write_script(WORKERS)
    stderr = run_under_diagnostics("script.py", *kinds).stderr
    recorded_run = read_saved_run()
    assert get_pass_path(recorded_run.results[recorded_run.bag["failure"]["result"]]) == kinds[0]
    first, second = (
        next(pass_ for pass_ in recorded_run.passes if pass_["name"] == kind) for kind in kinds
    )
    end_difference_ns = (
        second["startNs"] + second["durationNs"] - first["startNs"] - first["durationNs"]
    )
    assert 0.6e9 < end_difference_ns < 1.6e9
    assert f"pid {recorded_run.bag['lanes'][first.get('lane', 0)]['processId']}" in stderr


def test_crash_has_the_native_library_and_thread_names():
    write_script("""
        import ctypes, threading, time
        threading.Thread(target=time.sleep, args=[9], name="loader").start()
        ctypes.string_at(0)
    """)
    stderr = run_under_diagnostics("script.py").stderr
    library = read_saved_run().only_result["properties"]["nativeLibrary"]
    assert library.startswith("_ctypes.")
    assert library in stderr
    assert "ffi_call" in get_markdown(read_saved_run().only_result)
    assert "(loader)" in get_markdown(read_saved_run().only_result)


def test_library_that_only_called_back_into_python_is_not_named():
    frames = [("app", "+0x1"), ("libc.so.6", "abort"), ("app", "_PyEval_EvalFrameDefault+0x1")]
    assert (
        find_innermost_library([NativeFrame(*frame) for frame in [*frames, ("libx.so", "f")]])
        is None
    )
