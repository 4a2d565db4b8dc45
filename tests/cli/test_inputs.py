import gzip
import io
import json
from pathlib import Path

import pytest

from diagnostics.cli.file_arguments import expand_arguments
from tests.support.sample_logs import create_log, create_run, run_cli, write_json


@pytest.fixture(autouse=True)
def _create_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("out/b.sarif", "out/.sarif/a.SARIF.gz", "out/package.json", "x[1].sarif"):
        write_json(tmp_path / name, create_log(create_run()))


@pytest.mark.parametrize(
    ("arguments", "expected_paths"),
    [
        (["out"], ["out/.sarif/a.SARIF.gz", "out/b.sarif"]),
        (["**/b.*"], ["out/b.sarif"]),
        (["out\\*.json"], ["out/package.json"]),
        (["out\\b.sarif", "./out/b.sarif"], ["out/b.sarif"]),
        (["x[1].sarif"], ["x[1].sarif"]),
    ],
)
def test_directories_globs_and_windows_paths_expand_without_duplicates(arguments, expected_paths):
    assert list(map(Path, expand_arguments(arguments))) == list(map(Path, expected_paths))


def test_file_uri_expands_to_its_path(tmp_path):
    (name,) = expand_arguments([(tmp_path / "x[1].sarif").as_uri()])
    assert Path(name) == tmp_path / "x[1].sarif"


@pytest.mark.parametrize("argument", ["empty", "*.nothing", "missing.sarif"])
def test_argument_without_logs_is_an_error(capsys, tmp_path, argument):
    (tmp_path / "empty").mkdir()
    status, out, err = run_cli(capsys, "validate", argument)
    assert (status, out) == (2, "")
    assert err.startswith(f"{argument}: ")


def test_dash_reads_standard_input(capsys, monkeypatch):
    data = gzip.compress(json.dumps(create_log(create_run())).encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    status, out, err = run_cli(capsys, "validate", "-")
    assert (status, out.partition(": ")[0], err) == (0, "<stdin>", "")


def test_max_size_sets_the_size_limit(capsys, tmp_path):
    write_json(tmp_path / "a.sarif", create_log(properties={"padding": "x" * 1500}))
    assert "1 KiB" in run_cli(capsys, "validate", "a.sarif", "--max-size", "1k")[2]
    assert run_cli(capsys, "validate", "a.sarif", "--max-size", "0.5MiB")[0] == 0


def test_snapshot_directory_is_ignored_unless_it_is_the_only_argument(capsys, tmp_path):
    (tmp_path / "out/b.sarif.snapshots").mkdir()
    assert expand_arguments(["out/b.sarif", "out/b.sarif.snapshots"]) == ["out/b.sarif"]
    assert run_cli(capsys, "show", "out/b.sarif.snapshots")[0] == 2


def test_validating_a_journal_suggests_recover(capsys, tmp_path):
    (tmp_path / "a.sarif.0a1b2c3d.journal").write_text('{"kind":"journal"}\n{}')
    status, _, err = run_cli(capsys, "validate", "a.sarif.0a1b2c3d.journal")
    assert (status, "diagnostics recover" in err) == (2, True)


@pytest.mark.parametrize("command_name", ["show", "merge"])
@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [
        (["out/b.sarif", "-o", "new/"], "new/: "),
        (["out/b.sarif", "-o", "out"], "out: "),
        (["out/b.sarif", "-o", ""], "-o: "),
        (["", "-o", "new"], "'': "),
    ],
)
def test_empty_or_directory_path_is_rejected(capsys, tmp_path, command_name, arguments, prefix):
    status, _, err = run_cli(capsys, command_name, *arguments)
    assert (status, err.startswith(prefix)) == (2, True)
    assert not (tmp_path / "new").exists()
