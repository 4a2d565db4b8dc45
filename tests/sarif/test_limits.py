"""Oversized logs are rejected or read within limits on memory and CPU time."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.sample_logs import (
    create_log,
    create_pass,
    create_result,
    create_run,
    create_timeline,
    write_json,
)

resource = needs.require_module("resource")


def run_with_resource_limits(*arguments):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "diagnostics", *map(str, arguments)]
    return subprocess.run(command, preexec_fn=set_limits, capture_output=True, text=True)


def assert_rejected(path, cause):
    output = path.with_name("merged.sarif")
    process = run_with_resource_limits("merge", path, "-o", output)
    assert process.returncode == 2
    assert process.stderr.startswith(f"{path}: ")
    assert cause in process.stderr
    assert process.stderr.count("\n") == 1
    assert not output.exists()


def test_gzip_file_that_decompresses_past_the_limit_is_rejected(tmp_path):
    (tmp_path / "a.sarif").write_bytes(gzip.compress(b" " * 2**24) * 65)
    assert_rejected(tmp_path / "a.sarif", "1 GiB")


def test_file_over_the_limit_is_rejected_without_being_read(tmp_path):
    with (tmp_path / "a.sarif").open("wb") as file:
        file.truncate(2**30 + 1)
    assert_rejected(tmp_path / "a.sarif", "1 GiB")


def test_file_that_exceeds_available_memory_is_rejected(tmp_path):
    with (tmp_path / "a.sarif").open("wb") as file:
        file.truncate(2**30 - 1)
    assert_rejected(tmp_path / "a.sarif", " memory")


@pytest.mark.parametrize("closed", [True, False])
def test_nesting_depth_of_a_million_is_rejected(tmp_path, closed):
    (tmp_path / "a.sarif").write_bytes(b'{"runs":' + b"[" * 10**6 + b"]" * 10**6 * closed + b"}")
    assert_rejected(tmp_path / "a.sarif", " 128 ")


def test_placeholders_pass_paths_and_occurrences_use_bounded_memory(tmp_path):
    templated = {"ruleId": "R1", "message": {"text": "{0}" * 10**5, "arguments": ["x" * 10**5]}}
    chain = [
        create_pass("p" * 100, parent=index - 1) if index else create_pass("p")
        for index in range(20_000)
    ]
    repeated = create_result(rule="a/" * 10**5, occurrenceCount=10**15)
    new = write_json(
        tmp_path / "new.sarif",
        create_log(create_run(templated, repeated, properties=create_timeline(*chain))),
    )
    process = run_with_resource_limits(
        "diff",
        write_json(tmp_path / "old.sarif", create_log(create_run())),
        new,
        "--format",
        "json",
    )
    assert sorted(change["count"] for change in json.loads(process.stdout)["new"]) == [1, 10**15]


def test_duplicate_artifact_is_found_in_subquadratic_time(tmp_path):
    artifacts = [{"location": {"uri": f"{index % 30_000}.py"}} for index in range(30_001)]
    process = run_with_resource_limits(
        "validate", write_json(tmp_path / "a.sarif", create_log(create_run(artifacts=artifacts)))
    )
    assert process.returncode == 1
    assert "runs[0].artifacts: " in process.stdout
    assert process.stdout.count("\n") == 1
    assert len(process.stdout) < 500
