"""Attribution of each result to the pytest test during which it was reported.

The test's name is added only when the run is saved, so the tests do not observe it.
"""

import bisect
import os
import time
from collections.abc import Iterable
from typing import Any

from diagnostics.core.diagnostic import get_record
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.record import Record
from diagnostics.core.recorder import Recorder
from diagnostics.core.sarif_result import is_result
from diagnostics.instrumentation.patching import Function, Instrumentation, Instrumentor, Patch
from diagnostics.runner.job import JobDirectory, TestStart

_INSTRUMENTOR = Instrumentor[JobDirectory]("pytest")


def record_tests(directory: JobDirectory) -> Instrumentation:
    """Return a context manager that writes each test's start and end to `directory`.

    The times are written to a file so that they survive a crash.
    """
    return _INSTRUMENTOR.instrument(directory)


def attribute_results(recorders: Iterable[Recorder], directory: JobDirectory) -> None:
    """Add to each result of `recorders` the name of the test that was running at its time."""
    all_tests = directory.read_tests()
    for recorder in recorders if all_tests else ():
        tests = [test for test in all_tests if test.process_id == recorder.process_id]
        for result in filter(is_result, map(get_record, recorder.diagnostics)):
            if (event_origin := result.get_event_origin()) is not None:
                unix_ns = recorder.start_unix_ns + event_origin[2] - recorder.start_ns
                started_count = bisect.bisect(tests, unix_ns, key=lambda test: test.unix_ns)
                if started_count and (name := tests[started_count - 1].name):
                    _add_test_name(result, name)


def _add_test_name(result: Record, test_name: str) -> None:
    if (result.properties or {}).get("test") == test_name:  # An earlier save added it.
        return
    result.properties = {**(result.properties or {}), "test": test_name}
    result.message = f"{result.message or result.rule.message_default_template} [{test_name}]"


def _record_test_start(name: str | None) -> None:
    for directory in _INSTRUMENTOR.get_all_settings():
        with SUPPRESS_ERRORS:
            directory.add_test(TestStart(time.time_ns(), os.getpid(), name))


def _wrap_runtestprotocol(patch: Patch) -> Function:
    def runtestprotocol(item: Any, *args: Any, **kwargs: Any) -> Any:
        _record_test_start(item.nodeid)
        try:
            return patch.original(item, *args, **kwargs)
        finally:
            _record_test_start(None)

    return runtestprotocol


_INSTRUMENTOR.wrappers["_pytest.runner:runtestprotocol"] = _wrap_runtestprotocol
