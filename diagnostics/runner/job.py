"""The data that the processes of `diagnostics run` exchange through a private directory."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from diagnostics.storage.shared_directory import SharedDirectory, append_row, read_rows

DEFAULT_OUTPUT = "diagnostics.sarif"
TOOL_NAME = "diagnostics-run"


class CommandLine(NamedTuple):
    """The arguments that follow `python` to run the program."""

    flag: str
    """`-m`, `-c`, or "" for a script."""
    name: str
    """The script, the module or the code."""
    arguments: list[str]


class Job(NamedTuple):
    """The program to run, and the options for recording it."""

    program: CommandLine
    output: str
    version: str
    integrations: Sequence[Sequence[str]] = ()
    """The name and the value of each entry point in `diagnostics.integrations`."""
    verify: bool = False
    verbose: bool = False
    check_outputs: bool = False
    inputs: Sequence[str] = ()
    rtol: float | None = None
    atol: float | None = None
    check_calls: Literal["first", "sampled", "all"] | None = None
    min_cosine: float | None = None
    generate_inputs: bool | None = None
    reproducers: bool = False
    children: bool = False
    transform_limit: int | None = None
    """The `DIAGNOSTICS_LIMIT` of a `diagnostics bisect` trial, which writes a `TransformLog`."""
    records_skips: bool = True
    """Whether the timeline has the transforms beyond `transform_limit`."""


class TestStart(NamedTuple):
    unix_ns: int
    process_id: int
    name: str | None
    """The pytest node id, or None for the interval between two tests."""


class JobDirectory(SharedDirectory):
    """A `SharedDirectory` that also holds the job and the start times of pytest tests."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.site_directory = self.path / "site"
        """The directory that is added to the `PYTHONPATH` of child processes."""
        self.interrupt_marker = self.path / "interrupted"
        """A file that exists if `KeyboardInterrupt` terminated the program."""
        self._job_path = self.path / "job"
        self._tests_path = self.path / "tests"

    def write_job(self, job: Job) -> None:
        self._job_path.write_text(json.dumps(job), encoding="utf-8")

    def read_job(self) -> Job:
        program, *settings = json.loads(self._job_path.read_bytes())
        return Job(CommandLine(*program), *settings)

    def add_test(self, test: TestStart) -> None:
        append_row(self._tests_path, test)

    def read_tests(self) -> list[TestStart]:
        return [TestStart(*row) for row in read_rows(self._tests_path)]
