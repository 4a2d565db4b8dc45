import gzip
import json
import os
import random
from pathlib import Path

import pytest

from diagnostics.cli.outputs import can_write_log
from diagnostics.sarif.schema import SCHEMA_URI
from diagnostics.sarif.writer import encode_log
from tests.support import needs
from tests.support.sample_logs import run_cli
from tests.support.views import (
    FORMATS,
    create_failed_export_log,
    create_log,
    create_result,
    create_run,
    save_log,
)

ENCODED_LOG = b"".join(encode_log({"$schema": SCHEMA_URI} | create_failed_export_log()))
JOURNALS = Path(__file__).parents[1] / "compatibility" / "format-1" / "killed"
UNRELATED_FILES = {
    "model.onnx": b"\x08\x0aweights",
    "model.sarif": b"\x08\x0aweights",
    "zeros.bin": bytes(100),
    "export.py": b'LOG = {"version": "2.1.0", "runs": []}\n',
    "README.md": b"## How the run works\n",
    "notes.txt": b"Yesterday the run failed.\n",
    "index.html": b"<!doctype html><title>Home</title>",
    "package.json": b'{"name": "x", "version": "2.1.0"}',
    "timings.json": b'{"runs": [1.5, 1.7]}',
    "weights.gz": gzip.compress(b"weights"),
    "a.sarif.0a1b2c3d.journal": b'{"kind":"journal"}\n',
}
WRITING_COMMANDS = [["merge", "in.sarif"], ["recover", JOURNALS]]
WRITING_COMMANDS += [["show", "in.sarif", "--format", form] for form in FORMATS]


@pytest.fixture(autouse=True)
def _create_input_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_log(create_failed_export_log(), "in.sarif")


@pytest.mark.parametrize("arguments", WRITING_COMMANDS)
def test_no_command_overwrites_a_file_of_another_kind(capsys, arguments):
    for name, data in UNRELATED_FILES.items():
        Path(name).write_bytes(data)
        status, _, err = run_cli(capsys, *arguments, "-o", name)
        assert (status, Path(name).read_bytes()) == (2, data), name
        assert err.startswith(f"{name}: ")


@pytest.mark.parametrize("name", ["out", "out.gz"])
@pytest.mark.parametrize("arguments", WRITING_COMMANDS)
def test_each_command_overwrites_an_empty_file_and_its_previous_output(capsys, arguments, name):
    Path(name).touch()
    assert [run_cli(capsys, *arguments, "-o", name)[0] for _ in range(2)] == [0, 0]
    assert Path(name).stat().st_size


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["out", "out.gz"])
def test_report_is_recognized_for_any_verdict_and_size(capsys, format, name):
    rng = random.Random(0)
    large_run = create_run([create_result(rng.randbytes(500).hex()) for _ in range(200)])
    for content in (
        create_log(),
        create_log(create_run()),
        create_log(create_run(stopped=True), create_run(ok=False)),
        create_log(large_run),
        create_log(),
    ):
        assert (
            run_cli(capsys, "show", save_log(content), "-v", "--format", format, "-o", name)[0] == 0
        )


@pytest.mark.parametrize("format", FORMATS)
def test_report_and_log_never_overwrite_each_other(capsys, format):
    assert (
        run_cli(
            capsys, "show", "in.sarif", "--format", format, "-o", save_log(create_log(create_run()))
        )[0]
        == 2
    )
    run_cli(capsys, "show", "in.sarif", "--format", format, "-o", "report")
    assert run_cli(capsys, "merge", "in.sarif", "-o", "report")[0] == 2


@needs.posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_input_is_not_overwritten_through_a_link(capsys, link):
    link("in.sarif", "alias.sarif")
    status, _, err = run_cli(capsys, "merge", "in.sarif", "-o", "alias.sarif")
    assert (status, err.startswith("alias.sarif: ")) == (2, True)
    assert json.loads(Path("alias.sarif").read_bytes()) == create_failed_export_log()


def test_file_redirected_to_standard_input_is_not_overwritten(capsys, monkeypatch):
    with open("in.sarif") as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert run_cli(capsys, "merge", "-", "-o", "in.sarif")[0] == 2


@pytest.mark.parametrize(
    "data",
    [
        ENCODED_LOG,
        ENCODED_LOG[:9],
        ENCODED_LOG[:300],
        gzip.compress(ENCODED_LOG),
        gzip.compress(ENCODED_LOG)[:-200],
        gzip.compress(ENCODED_LOG)[:-8] + bytes(8),
        ENCODED_LOG.decode().encode("utf-16"),
        json.dumps(create_log(create_run([create_result("x" * 10**5)])), sort_keys=True).encode(),
    ],
    ids=range(8),
)
def test_corrupt_or_compressed_log_is_recognized(data):
    Path("earlier").write_bytes(data)
    assert can_write_log("earlier")


def test_log_can_be_written_to_a_stream_or_new_path_but_not_a_directory():
    assert [can_write_log(name) for name in (os.devnull, "new", ".")] == [True, True, False]
