"""The pytest plugin: the `diagnostic_context` fixture, and `--diagnostics-dir`.

pytest loads it wherever the package is installed. A project may have its own module named
`diagnostics`, so the plugin is a separate package, and imports `diagnostics` only on demand.

PYTEST_DONT_REWRITE: otherwise pytest warns if this module was imported before it.
"""

from __future__ import annotations  # pytest 7 lacks some of the annotated types.

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from diagnostics import DiagnosticContext

_LOG_WRITER_PLUGIN = "diagnostics-log-keeper"
_HELP = "save the diagnostics of each failed test as a SARIF log in this directory"


@pytest.fixture
def diagnostic_context(request: pytest.FixtureRequest) -> Iterator[DiagnosticContext]:
    """A new `DiagnosticContext`, which is open and current for the whole test."""
    from diagnostics import DiagnosticContext, DiagnosticOptions

    options = DiagnosticOptions(source_root=request.config.rootpath)
    context: DiagnosticContext = DiagnosticContext(request.node.nodeid, pytest.__version__, options)
    log_writer = request.config.pluginmanager.get_plugin(_LOG_WRITER_PLUGIN)
    context.__enter__()
    try:
        yield context
    finally:
        # pytest does not raise a test's exception in its fixtures, but the log must record it.
        context.__exit__(None, log_writer.exception if log_writer else None, None)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("diagnostics").addoption("--diagnostics-dir", metavar="DIR", help=_HELP)
    parser.addini("diagnostics_dir", _HELP)


def pytest_configure(config: pytest.Config) -> None:
    if setting := config.getoption("diagnostics_dir"):
        output_directory = config.invocation_params.dir / Path(setting).expanduser()
    elif setting := config.getini("diagnostics_dir"):
        output_directory = config.rootpath / Path(setting).expanduser()
    else:
        return
    if output_directory.exists() and not output_directory.is_dir():
        raise pytest.UsageError(
            f"--diagnostics-dir: expected a directory, got the file {output_directory}"
        )
    from diagnostics.integrations.pytest_logs import FailedTestLogWriter

    config.pluginmanager.register(FailedTestLogWriter(output_directory), _LOG_WRITER_PLUGIN)
