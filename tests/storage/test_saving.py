"""Saving a log and its snapshots never damages other files or interrupts the program."""

import logging
import os

import pytest

from diagnostics import record_pass
from tests.support import needs
from tests.support.recorded import RULE, Run, create_context, get_artifact, run_script


def save_log_with_snapshots(log_path, *texts):
    """Save a log with one pass, whose IR is `texts[0]` before it and `texts[1]` after it."""
    texts = iter(texts)
    with create_context(logging.DEBUG, output=log_path), record_pass("p", ir=texts.__next__):
        pass


def read_files(directory):
    """Return the content of each file under `directory` except scripts, by relative path."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in files
        if path.suffix != ".py"
    }


def test_save_removes_only_stale_snapshots(tmp_path):
    log_path, directory = tmp_path / "log.sarif", tmp_path / "log.sarif.snapshots"
    save_log_with_snapshots(log_path, "a", "b")
    save_log_with_snapshots(tmp_path / "log.json", "a", "other log's")
    (directory / "notes.txt").write_text("mine")
    (directory / "0123456789abcdef.ir").write_text("mine too")
    save_log_with_snapshots(log_path, "b", "c")
    assert sorted(read_files(directory).values()) == [b"b", b"c", b"mine", b"mine too"]
    assert len(read_files(tmp_path / "log.json.snapshots")) == 2


def test_logs_with_non_ascii_names_have_separate_snapshot_directories(tmp_path):
    for name in "é 1", "è 1":
        save_log_with_snapshots(tmp_path / name, "", name)
    for name in "é 1", "è 1":
        uri = get_artifact(Run(tmp_path / name).only_result)["uri"]
        assert (tmp_path / uri).read_text(encoding="utf-8") == name


def test_log_is_saved_if_its_snapshots_cannot_be_written(tmp_path):
    (tmp_path / "log.sarif.snapshots").write_text("in the way")
    save_log_with_snapshots(tmp_path / "log.sarif", "a", "b")
    run = Run(tmp_path / "log.sarif")
    assert ("irAfter" in run.passes[0], len(run.notification_texts)) == (False, 1)


@needs.posix
def test_full_disk_neither_interrupts_the_program_nor_damages_the_previous_log(tmp_path):
    save_log_with_snapshots(tmp_path / "log.sarif", "a", "b")
    before = read_files(tmp_path)
    process = run_script(
        tmp_path,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        options, texts = DiagnosticOptions(logging.DEBUG), iter("bc")
        with DiagnosticContext("tool", "1.0", options, output="log.sarif"):
            with record_pass("p", ir=texts.__next__):
                for index in range(500):
                    report(RULE, what=index)
            print("work done")
        """,
    )
    assert process.stdout == "work done\n"
    assert "File too large" in process.stderr
    assert "diagnostics recover" in process.stderr
    after = read_files(tmp_path)
    [journal] = after.keys() - before.keys()
    assert journal.endswith(".journal")
    assert before.items() <= after.items()


def test_unwritable_directory_fails_only_the_save_and_masks_no_exception(tmp_path):
    (tmp_path / "file").touch()
    context = create_context(output=tmp_path / "file/log.sarif")
    with pytest.raises(OSError, match="file"), context:
        context.report(RULE, what="x")
    with pytest.raises(KeyError) as raised, context:
        raise KeyError
    assert str(tmp_path / "file/log.sarif") in raised.value.__notes__[0]
    run = Run(context)
    assert (len(run.results), run.notification_ids) == (2, ["DIAG905"])


def test_interrupted_dump_leaves_the_previous_file_intact(tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    save_log_with_snapshots(tmp_path / "log.sarif", "a", "b")
    before = read_files(tmp_path)
    monkeypatch.setattr(os, "replace", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        create_context().dump(tmp_path / "log.sarif")
    assert read_files(tmp_path) == before
