"""The full text of each message about journals, saving and crashes, in one test each."""

import pytest

from diagnostics.cli.main import main
from diagnostics.sarif.errors import UnreadableError
from diagnostics.storage.journal.reader import JournalFile
from tests.support import needs
from tests.support.recorded import Run, create_context, run_script

CONTEXT = 'with DiagnosticContext("tool", "1.0", output="log.sarif"):\n    '


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("os._exit(9)", "The process died outside any pass."),
        ("with record_pass('fold'): os._exit(9)", "The process died in pass 'fold'."),
        (
            "with record_pass('fold', verify=lambda: os._exit(9)): pass",
            "The process died in verify(), while checking pass 'fold'.",
        ),
    ],
)
def test_message_of_a_recovered_run(tmp_path, body, expected):
    run_script(tmp_path, CONTEXT + body)
    main(["recover", str(tmp_path), "-o", str(tmp_path / "recovered.sarif")])
    assert Run(tmp_path / "recovered.sarif").texts == [expected]


@needs.posix
@pytest.mark.parametrize(
    ("child", "expected"),
    [
        ("os._exit(9)", "A child process died in pass 'tune'."),
        ("os.kill(os.getpid(), signal.SIGTERM)", "A child process was stopped in pass 'tune'."),
        ("sys.exit(3)", "A child process exited with status 3."),
        (
            "os.kill(os.getpid(), signal.SIGSTOP)",
            "Child processes still running: 1. Their later records are not in this log, "
            "but in their journals: see `diagnostics recover`.",
        ),
    ],
)
def test_message_about_a_child(tmp_path, child, expected):
    code = f"""
        import multiprocessing
        def tune():
            with record_pass("tune"):
                {child}
        with DiagnosticContext("tool", "1.0", output="log.sarif"):
            worker = multiprocessing.get_context("fork").Process(target=tune)
            worker.start()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        worker.kill()
    """
    run_script(tmp_path, code)
    run = Run(tmp_path / "log.sarif")
    assert run.texts + run.notification_texts == [expected]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            b'{"kind":"jour',
            "the journal is empty: its process terminated before writing the header",
        ),
        (
            b'{"kind":"journal","format":2}',
            "expected journal format 1, got 2 (upgrade sarif-diagnostics)",
        ),
    ],
)
def test_unreadable_journal_message(tmp_path, content, expected):
    path = tmp_path / "a.journal"
    path.write_bytes(content)
    with pytest.raises(UnreadableError) as raised:
        JournalFile(str(path))
    assert str(raised.value) == f"{path}: {expected}"


@needs.posix
def test_unwritable_directory_messages(tmp_path):
    (tmp_path / "file").touch()
    path = tmp_path / "file/log.sarif"
    context = create_context(output=path)
    with pytest.raises(OSError, match="file") as raised, context:
        pass
    assert raised.value.__notes__ == [f"The diagnostics log {path} could not be saved"]
    [notification] = Run(context).notification_texts
    assert notification.partition(": NotADirectoryError")[0] == (
        "The journal could not be written, so a crash would lose records"
    )
