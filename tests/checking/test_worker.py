import os
import signal
import sys
import tempfile
import time

import pytest

from diagnostics.checking import CheckSkippedError, Worker, limit_memory
from tests.support import needs
from tests.support.recorded import run_script


@pytest.fixture
def worker():
    yield (started := Worker("json", {"SWITCH": "on"}))
    started.stop()


def allocate(size):
    with limit_memory(2**26):
        return len(bytearray(size))


def read_first_bytes(file):
    return os.pread(file.fileno(), 3, 0)


def test_one_process_serves_every_call_whatever_it_prints_or_raises(worker):
    first = worker.call(os.getpid, timeout=30)
    assert worker.call(os.write, 1, b"noise", timeout=30) == 5
    with pytest.raises(CheckSkippedError, match="raised ValueError"):
        worker.call(int, "x", timeout=30)
    assert worker.call(os.getenv, "SWITCH", timeout=30) == "on"
    assert worker.call(os.getpid, timeout=30) == first != os.getpid()


@needs.posix
def test_crash_or_timeout_fails_only_one_request(worker):
    with pytest.raises(CheckSkippedError, match="json crashed with SIGSEGV"):
        worker.call(signal.raise_signal, signal.SIGSEGV, timeout=30)
    with pytest.raises(CheckSkippedError, match=r"json ran for more than 0\.1 s"):
        worker.call(time.sleep, 60, timeout=0.1)
    assert worker.call(abs, -1, timeout=30) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux alone")
def test_memory_is_limited_and_a_file_needs_no_name(worker):
    assert worker.call(allocate, 2**20, timeout=30) == 2**20
    with pytest.raises(CheckSkippedError, match="MemoryError"):
        worker.call(allocate, 2**28, timeout=30)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"abc")
        assert worker.call(read_first_bytes, timeout=30, file=file) == b"abc"


@needs.posix
def test_forked_child_has_a_separate_worker_and_none_outlives_a_killed_host(tmp_path):
    psutil = needs.require_module("psutil")
    code = """
        from diagnostics.checking import Worker
        worker = Worker("json", {})
        print(worker.call(os.getpid, timeout=30), flush=True)
        if not os.fork():
            print(worker.call(os.getpid, timeout=30), flush=True)
            os._exit(0)
        os.wait()
        print(worker.call(os.getpid, timeout=30), flush=True)
        threading.Timer(0.1, os.kill, [os.getpid(), 9]).start()
        worker.call(time.sleep, 60, timeout=90)
    """
    first, childs, again = map(int, run_script(tmp_path, code).stdout.split())
    assert first == again != childs

    def is_running(process_id):
        try:
            return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while is_running(first) or is_running(childs):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@needs.posix
def test_host_that_waits_for_all_its_children_does_not_wait_for_the_worker(tmp_path):
    code = """
        from diagnostics.checking import Worker
        worker = Worker("json", {})
        worker.call(os.getpid, timeout=30)
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no children", worker.call(abs, -1, timeout=30))
    """
    assert run_script(tmp_path, code).stdout == "no children 1\n"
