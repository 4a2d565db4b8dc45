"""The implementation of pytest's `--diagnostics-dir`: a log for each test that fails."""

from __future__ import annotations  # pytest 7 lacks some of the annotated types.

import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from diagnostics.core.recorder import Recorder, get_current_recorder
from diagnostics.core.state import PROCESS
from diagnostics.core.text import summarize_exception

_LOG_PROPERTY = "diagnostics_log"


class FailedTestLogWriter:
    """Tracks the contexts that a test uses, and saves them as one log if the test fails."""

    def __init__(self, output_directory: Path) -> None:
        self.exception: BaseException | None = None
        self._output_directory = output_directory
        # Recorders and not contexts, because a test may expect its contexts to be freed.
        self._recorders: dict[Recorder, None] = {}
        self._has_failed = False
        self._summary_lines: list[str] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        PROCESS.context_open_hooks.append(self._track_recorder)
        yield
        PROCESS.context_open_hooks.remove(self._track_recorder)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)  # Outermost, to run after xfail.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any]:
        report: pytest.TestReport = (yield).get_result()
        if report.failed:
            self._has_failed = True
            if call.excinfo is not None:
                self.exception = call.excinfo.value
        # A fixture with a wider scope may have opened its context in an earlier test.
        if recorder := get_current_recorder():
            self._track_recorder(recorder)
        if report.when == "teardown":
            if self._has_failed and self._recorders:
                # Store it on the report: under pytest-xdist, another process writes the summary.
                report.user_properties.append((_LOG_PROPERTY, self._save_log(item.nodeid)))
            self.exception, self._recorders, self._has_failed = None, {}, False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._summary_lines += [
            str(value) for key, value in report.user_properties if key == _LOG_PROPERTY
        ]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary_lines:
            terminalreporter.section("diagnostics of failed tests")
        for line in self._summary_lines:
            terminalreporter.line(line)

    def _track_recorder(self, recorder: Recorder) -> None:
        self._recorders[recorder] = None

    def _save_log(self, node_id: str) -> str:
        """Save the log of the test `node_id`. Return its path, or an error message."""
        from diagnostics.storage.log_file import save_runs

        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", node_id)[-120:].strip(".-")
        path = self._output_directory / f"{stem}-{zlib.crc32(ascii(node_id).encode()):08x}.sarif"
        try:
            save_runs(list(self._recorders), str(path))
        except Exception as error:  # A failed save must not abort the test session.
            return f"{path}: not saved: {summarize_exception(error)}"
        return str(path)
