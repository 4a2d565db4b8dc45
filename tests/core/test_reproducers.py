import contextlib
import os
import shutil
import sys
import time

import pytest

from diagnostics import record_pass
from diagnostics.cli.main import main
from tests.support.recorded import Run, Spy, create_context, get_markdown, run_script


def compile_and_fail(context, failure_mode="raise"):
    ir = ["one"]

    def record_checked_pass(name):
        def verify():
            assert ir[-1] != "verify"

        return record_pass(name, ir=lambda: ir[-1], verify=verify, outputs=lambda: ir[-1] == "run")

    with contextlib.suppress(KeyError), context, record_checked_pass("all"):
        with record_checked_pass("fine"):
            ir.append("two")
        with record_checked_pass("fuse/gelu"):
            ir.append(failure_mode)
            if failure_mode == "raise":
                raise KeyError("x")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


@pytest.mark.parametrize("failure_mode", ["raise", "verify", "run"])
def test_only_the_input_of_the_failing_pass_is_saved_and_linked(tmp_path, failure_mode):
    compile_and_fail(create_context(output=tmp_path / "o.sarif", reproducers=True), failure_mode)
    result = Run(tmp_path / "o.sarif").only_result
    assert result["properties"]["reproducer"] == "o.sarif.reproducers/2-fuse_gelu"
    assert "o.sarif.reproducers/2-fuse_gelu" in get_markdown(result)
    files = read_files(tmp_path / "o.sarif.reproducers")
    assert {name: content for name, content in files.items() if "/outputs-" not in name} == {
        "2-fuse_gelu/input.ir": "two"
    }


def test_result_has_a_hint_and_nothing_is_written_without_the_option(tmp_path):
    compile_and_fail(create_context(output=tmp_path / "o.sarif"))
    assert get_markdown(Run(tmp_path / "o.sarif").only_result).count("--reproducers") == 1
    assert not (tmp_path / "o.sarif.reproducers").exists()
    ir = Spy()
    with create_context(), record_pass("p", ir=ir):
        pass
    assert ir.calls == 0


def test_context_without_output_saves_reproducers_beside_its_dump(tmp_path):
    compile_and_fail(context := create_context(reproducers=True))
    for _ in range(2):
        context.dump(tmp_path / "o.sarif")
    directory = tmp_path / Run(tmp_path / "o.sarif").only_result["properties"]["reproducer"]
    assert read_files(directory.parent) == {f"{directory.name}/input.ir": "two"}


def test_new_run_deletes_only_unmodified_manifest_files(tmp_path):
    root = tmp_path / "o.sarif.reproducers"
    compile_and_fail(create_context(output=tmp_path / "o.sarif", reproducers=True))
    with create_context(output=tmp_path / "o.sarif"):
        pass
    assert os.listdir(tmp_path) == ["o.sarif"]
    compile_and_fail(create_context(output=tmp_path / "o.sarif", reproducers=True))
    (root / "2-fuse_gelu/notes.txt").write_text("mine")
    (root / "9-own").mkdir()
    (root / "9-own/input.ir").write_text("mine")
    compile_and_fail(create_context(output=tmp_path / "o.sarif", reproducers=True))
    (root / "3-fuse_gelu/input.ir").write_text("edited")
    with create_context(output=tmp_path / "o.sarif"):
        pass
    assert read_files(root) == {
        "2-fuse_gelu/notes.txt": "mine",
        "3-fuse_gelu/input.ir": "edited",
        "9-own/input.ir": "mine",
    }


def test_reproducer_input_survives_a_crash(tmp_path):
    code = """
        options = DiagnosticOptions(reproducers=True)
        with DiagnosticContext("t", "1", options, output="o.sarif"):
            with record_pass("all", ir=lambda: "whole"), record_pass("fold", ir=lambda: "part"):
                with record_pass("no-ir"):
                    os._exit(139)
    """
    run_script(tmp_path, code)
    log = tmp_path / "o.sarif"
    assert main(["recover", str(log), "-o", str(log)]) == 0
    assert Run(log).only_result["properties"]["reproducer"] == "o.sarif.reproducers/2-fold"
    assert read_files(tmp_path / "o.sarif.reproducers") == {"2-fold/input.ir": "part"}


def test_directory_creation_error_adds_a_notification(tmp_path):
    (tmp_path / "o.sarif.reproducers").write_text("a file")
    compile_and_fail(create_context(output=tmp_path / "o.sarif", reproducers=True))
    run = Run(tmp_path / "o.sarif")
    assert run.levels == ["error"]
    assert "Writing a reproducer raised" in run.notification_texts[0]


@pytest.mark.parametrize("usage", ["renamed", "copied", "an argument", "working directory", "read"])
def test_renamed_or_used_reproducer_survives_the_next_run(tmp_path, monkeypatch, usage):
    log, root = tmp_path / "o.sarif", tmp_path / "o.sarif.reproducers"
    compile_and_fail(create_context(output=log, reproducers=True))
    retained = directory = root / "2-fuse_gelu"
    if usage in ("renamed", "copied"):
        retained = (shutil.move if usage == "renamed" else shutil.copytree)(
            directory, root / "7-keep"
        )
    elif usage == "an argument":
        monkeypatch.setattr(sys, "argv", ["debug.py", f"--ir={directory / 'input.ir'}"])
    elif usage == "working directory":
        monkeypatch.chdir(directory)
    with create_context(output=log):
        if usage == "read":
            time.sleep(0.02)
            (directory / "input.ir").read_text()
            if (status := (directory / "input.ir").stat()).st_atime_ns == status.st_mtime_ns:
                pytest.skip("this file system does not update access times")
    assert read_files(root) == {f"{retained.name}/input.ir": "two"}
