import gzip
import json
import os
import stat
import subprocess
import sys

import pytest

from diagnostics import Diagnostic, DiagnosticContext, Rule
from diagnostics.sarif.io import write_atomically
from diagnostics.sarif.messages import fill_placeholders
from tests.support import needs


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError, ValueError])
def test_failed_write_preserves_the_file_and_leaves_no_temporary_file(tmp_path, error):
    def generate_chunks():
        yield b"new" * 10_000
        raise error

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(error):
        write_atomically(tmp_path / "a", generate_chunks())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_new_file_gets_parent_directories_and_default_permissions(tmp_path):
    (tmp_path / "default").touch()
    path = tmp_path / "x" / "y" / ("long" * 60)
    write_atomically(path, [b"a", b"b"])
    assert path.read_bytes() == b"ab"
    assert path.stat().st_mode == (tmp_path / "default").stat().st_mode


@needs.posix
def test_symlink_and_target_permissions_are_preserved(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_atomically(tmp_path / "link", [b"new"])
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


def test_gzip_header_has_no_timestamp_or_file_name(tmp_path):
    write_atomically(tmp_path / "a.gz", [b"text"])
    write_atomically(tmp_path / "b", [b"text"], compress=True)
    data = (tmp_path / "a.gz").read_bytes()
    assert gzip.decompress(data) == b"text"
    assert data == (tmp_path / "b").read_bytes()
    assert data[3:8] == bytes(5)


@needs.posix
def test_pipe_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(tmp_path / "pipe", [b"text"])
    assert os.read(reader, 10) == b"text"
    os.close(reader)


@needs.posix
def test_redirected_stdout_is_appended_to(tmp_path):
    code = (
        "from diagnostics.sarif.io import write_atomically; print('a', flush=True);"
        "write_atomically('/dev/stdout', [b'b'])"
    )
    with (tmp_path / "out").open("w") as out:
        subprocess.run([sys.executable, "-c", code], stdout=out, check=True)
    assert (tmp_path / "out").read_text() == "a\nb"


def test_os_error_names_the_target_path(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises((IsADirectoryError, PermissionError)) as caught:
        write_atomically(tmp_path / "directory", [b""])
    assert caught.value.filename == str(tmp_path / "directory")
    assert os.listdir(tmp_path) == ["directory"]


def test_braces_in_code_flow_state_round_trip():
    with DiagnosticContext("tool", "1") as context:
        diagnostic = Diagnostic(Rule("R1", "odd", "Odd."))
        diagnostic.record_python_call(len, {"shapes": "{'a': {'b': {0}}} {{"})
        context.log(diagnostic)
    (result,) = json.loads(context.to_json())["runs"][0]["results"]
    (flow_location,) = result["codeFlows"][0]["threadFlows"][0]["locations"]
    assert fill_placeholders(flow_location["state"]["shapes"]["text"], []) == "{'a': {'b': {0}}} {{"
