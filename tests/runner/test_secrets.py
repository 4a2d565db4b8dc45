"""Under `diagnostics run`, the log holds no logged text that the program does not show."""

from pathlib import Path

import pytest

from tests.support.programs import run_under_diagnostics, write_script

PRELUDE = """
import logging, logging.handlers, os, queue, warnings
secret = os.environ["MADE_UP"]
class Redacting(logging.Formatter):
    def format(self, record):
        return super().format(record).replace(secret, "***")
handler, records = logging.StreamHandler(), queue.Queue()
listener = logging.handlers.QueueListener(records, handler, respect_handler_level=True)
"""
QUEUE_SETUP = "logging.basicConfig(level=10, handlers=[logging.handlers.QueueHandler(records)])\n"
PROGRAMS = {
    "a filter by name": "handler.addFilter(logging.Filter('app'))\n"
    "logging.root.addHandler(handler); logging.getLogger('other').warning(secret)",
    "a level behind a queue": f"{QUEUE_SETUP}handler.setLevel(30); listener.start()\n"
    "logging.info(secret); listener.stop()",
    "a listener that starts later": f"{QUEUE_SETUP}handler.setFormatter(Redacting())\n"
    "logging.warning(secret); listener.start(); listener.stop()",
    "formatwarning": "warnings.formatwarning = lambda text, *_: str(text).replace(secret, '***')\n"
    "warnings.warn(secret)",
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_text_that_the_program_filters_out_is_not_in_the_log(case, monkeypatch):
    monkeypatch.setenv("MADE_UP", "made-up-0123456789")
    write_script(PRELUDE + PROGRAMS[case])
    process = run_under_diagnostics("script.py")
    assert process.returncode == 0
    assert "made-up" not in process.stderr + Path("diagnostics.sarif").read_text()
