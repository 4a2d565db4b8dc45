"""The code that saves a log is safe to run inside a host program, on any platform."""

import errno
import itertools
import os
import subprocess
import sys

import pytest

from diagnostics.sarif import regions, uris
from diagnostics.sarif.io import write_atomically
from tests.support import needs
from tests.support.sample_logs import create_log, create_result, create_run, write_json

# `limit_memory` limits the address space to the current size plus `megabytes`.
MEMORY_LIMIT_PRELUDE = """
import resource, sys
def limit_memory(megabytes):
    with open("/proc/self/statm") as file:
        size = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (megabytes << 20), resource.RLIM_INFINITY))
"""


@needs.posix
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_host_timeout_propagates_from_every_system_call(tmp_path):
    (tmp_path / "source.py").write_text("x = 1\n")

    def save_files(directory):
        write_atomically(f"{directory}/link", [b"{}"])
        write_atomically(f"{directory}/new.sarif", [b"{}"])
        regions.read_lines(f"{tmp_path}/source.py")
        uris.build_artifact_location(f"{directory}/../source.py", directory)

    def raise_timeout(signal_number, frame):
        raise timeout

    def interrupt_system_call(frame, event, function):
        if (
            event == "c_call"
            and function.__module__ in ("posix", "io", "_io")
            and not next(countdown)
        ):
            raise_timeout(14, sys._getframe())

    for call_index in itertools.count():
        directory = tmp_path / str(call_index)
        directory.mkdir()
        (directory / "link").symlink_to("log.sarif")
        (directory / "log.sarif").touch()
        timeout, caught = TimeoutError(errno.ETIMEDOUT, "Too slow"), None
        countdown = itertools.count(call_index, -1)
        sys.setprofile(interrupt_system_call)
        try:
            save_files(str(directory))
        except TimeoutError as error:
            caught = error
        finally:
            sys.setprofile(None)
        if next(countdown) >= 0:
            break
        assert caught is timeout
    assert call_index > 20
    assert (directory / "log.sarif").read_text() == "{}"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_validation_and_encoding_raise_memory_error_instead_of_crashing():
    program = f"""{MEMORY_LIMIT_PRELUDE}
from diagnostics.sarif.schema import require_valid
from diagnostics.sarif.writer import encode_log
results = [{{"message": {{"text": "é" * 2000}}, "level": "fatal"}} for _ in range(300)]
log = dict(version="2.1.0", runs=[dict(tool=dict(driver=dict(name="t")), results=results)])
unlimited = resource.getrlimit(resource.RLIMIT_AS)
for megabytes in 0, 1, 2, 4, 8, 12, 17, 20, 32, 64, 500:
    limit_memory(megabytes)
    try:
        list(encode_log(log))
        require_valid(log)
    except (MemoryError, ValueError) as error:
        resource.setrlimit(resource.RLIMIT_AS, unlimited)  # `limit_memory` itself allocates.
        print(type(error).__name__)
"""
    outcomes = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (outcomes[0], outcomes[-1]) == ("MemoryError", "InvalidSarifError")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    "command_line", [["validate"], ["show"], ["merge", "--github", "-o", "b.sarif"]]
)
def test_command_reports_memory_exhaustion_and_exits_with_2(tmp_path, command_line):
    write_json(tmp_path / "a.sarif", create_log(create_run(*[create_result()] * 30_000)))
    program = f"""{MEMORY_LIMIT_PRELUDE}
from diagnostics.cli.main import main
import diagnostics.cli.{command_line[0]}
limit_memory(30)
sys.exit(main(sys.argv[1:]))
"""
    arguments = [sys.executable, "-c", program, *command_line, "a.sarif"]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n"), "memory" in process.stderr) == (
        2,
        1,
        True,
    )


def test_log_is_replaced_while_a_reader_has_it_open(tmp_path):
    path = tmp_path / "a.sarif"
    path.write_bytes(b"an earlier, longer log")
    with path.open("rb"):
        write_atomically(path, [b"new"])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


@needs.posix
def test_parent_segment_is_resolved_from_the_symlink_target(tmp_path):
    (tmp_path / "real/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/deep")
    assert uris.build_artifact_location("link/../a.py", str(tmp_path))["uri"] == "real/a.py"
    assert uris.build_artifact_location("real/../link/a.py", str(tmp_path))["uri"] == "link/a.py"


def test_only_windows_paths_are_case_insensitive():
    assert uris.get_relative_path("C:/Work", "c:/work/A.py") == "A.py"
    assert uris.get_relative_path("/Work", "/work/A.py") is None


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_source_root_is_case_insensitive_on_windows(tmp_path):
    location = uris.build_artifact_location(str(tmp_path).lower() + "\\A.py", str(tmp_path).upper())
    assert location == {"uri": "A.py", "uriBaseId": "SRCROOT"}
