import io
import logging
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from diagnostics.render.terminal.live import LivePrinter
from diagnostics.render.terminal.report import print_summary
from tests.support import needs
from tests.support.views import (
    RULES,
    create_failed_export_log,
    create_log,
    create_pass,
    create_result,
    create_run,
    run_show,
)

RUN_WITHOUT_RESULTS = {"tool": {"driver": {"name": "exporter", "rules": RULES}}}


def test_live_result_matches_verbose_show(capsys):
    error = create_failed_export_log()["runs"][0]["results"][2]
    LivePrinter().print_result(RUN_WITHOUT_RESULTS, error)
    live = capsys.readouterr().err
    assert "^^^" in live
    assert run_show(capsys, create_failed_export_log(), "-v").startswith(live)


def test_live_events_include_their_pass(capsys):
    printer = LivePrinter()
    printer.print_pass_start("export/fold")
    printer.print_log_message("export/fold", logging.DEBUG, r"saw \_\_init\_\_")
    printer.print_pass_end(
        "export/fold", create_pass("fold", 0, 3, changed=True, counters={"n": 2})
    )
    assert capsys.readouterr().err.splitlines() == [
        "begin export › fold",
        "      fold | saw __init__",
        "  end export › fold  3.00 ms  changed IR  n=2",
    ]


def test_concurrent_events_are_not_interleaved(capsys):
    printer = LivePrinter()
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda index: printer.print_log_message(
                    f"t{index}", 10, "```\n" + "x\n" * 600 + "```"
                ),
                range(16),
            )
        )
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 16 * 600
    assert all(len(set(lines[start : start + 600])) == 1 for start in range(0, len(lines), 600))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@needs.posix
def test_child_forked_while_a_thread_prints_does_not_deadlock(monkeypatch):
    printer, parent = LivePrinter(), os.getpid()
    writing, done = threading.Event(), threading.Event()

    class SlowInParent(io.StringIO):
        def write(self, text):
            writing.set()
            return os.getpid() == parent and done.wait(20)

    monkeypatch.setattr("sys.stderr", SlowInParent())
    with ThreadPoolExecutor() as pool:
        pool.submit(printer.print_pass_start, "parent")
        assert writing.wait(10)
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=printer.print_pass_start, args=("child",), daemon=True)
        child.start()
        child.join(10)
        done.set()
    assert child.exitcode == 0


def test_summary_has_three_errors_the_counts_and_the_show_command(capsys):
    errors = [
        *(create_result(f"Bad {index}.") for index in range(50)),
        create_result("Fatal.", rule="EX002"),
    ]
    print_summary(create_log(create_run(errors, ok=False)), Path("my log.sarif").absolute())
    text = capsys.readouterr().err
    assert text.count("error[") == 3
    assert "Fatal." in text
    assert "The run failed: 51 errors" in text
    quote = '"' if os.name == "nt" else "'"
    assert text.endswith(f"diagnostics show {quote}my log.sarif{quote}\n")
