"""The commands that read logs, compared with sarif-tools and jsonschema on 100,000 results."""

import compileall
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jsonschema

import diagnostics
from benchmarks.harness import Row, Usage, compute_ratios, measure_process, run_interleaved
from diagnostics.sarif.schema import load_schema
from diagnostics.sarif.types import Json

RESULT_COUNT = 100_000
ROUNDS = 3
# jsonschema takes a minute for the full log. Its cost is linear, so it is timed on a log that is
# smaller by this factor.
JSONSCHEMA_SCALE = 20


def measure() -> Iterator[Row]:
    # Compile bytecode, as pip has done for the baseline tools.
    compileall.compile_dir(Path(diagnostics.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        logs = {
            "large": _write_log(Path(directory, "large.sarif"), RESULT_COUNT),
            "invalid line": _write_log(
                Path(directory, "invalid-line.sarif"), RESULT_COUNT, invalid_line=True
            ),
            "wrong index": _write_log(
                Path(directory, "wrong-index.sarif"), RESULT_COUNT, wrong_rule_index=True
            ),
            "small": _write_log(Path(directory, "small.sarif"), RESULT_COUNT // 10),
            "large, moved": _write_log(Path(directory, "large-moved.sarif"), RESULT_COUNT, shift=7),
            "small, moved": _write_log(
                Path(directory, "small-moved.sarif"), RESULT_COUNT // 10, shift=7
            ),
        }
        samples = run_interleaved(_create_benchmarks(logs, f"{directory}/merged.sarif"), ROUNDS)
        megabytes = Path(logs["large"]).stat().st_size / 1e6
    seconds = {name: [usage.cpu_seconds for usage in usages] for name, usages in samples.items()}
    memory = {name: [usage.peak_bytes for usage in usages] for name, usages in samples.items()}

    yield Row(
        "sarif summary",
        "s",
        seconds["sarif-tools"],
        note=f"{RESULT_COUNT:,} results, {megabytes:.0f} MB",
    )
    for command in ("show --format json", "validate"):
        speed = compute_ratios(seconds["sarif-tools"], seconds[f"{command}, large"])
        yield Row(f"{command}: speed", "× sarif summary", speed, min_target=2)
        memory_ratios = compute_ratios(memory[f"{command}, large"], memory["sarif-tools"])
        yield Row(f"{command}: memory", "× sarif summary", memory_ratios, max_target=1.25)
    for log, baseline_log, description in (
        ("large", "large", "a valid log"),
        ("invalid line", "invalid line", "a log with one schema error"),
        ("wrong index", "large", "a log with one error outside the schema"),
    ):
        speed = compute_ratios(seconds[f"jsonschema, {baseline_log}"], seconds[f"validate, {log}"])
        note = f"jsonschema timed on 1/{JSONSCHEMA_SCALE} of the results, without reading the file"
        yield Row(
            f"validate, {description}: speed", "× jsonschema", speed, min_target=25, note=note
        )
    for command in ("show --format json", "validate", "merge", "merge --github", "diff"):
        growth = compute_ratios(seconds[f"{command}, large"], seconds[f"{command}, small"])
        yield Row(f"{command}: ten times the results", "× the time", growth, max_target=12)


def _create_benchmarks(logs: dict[str, str], output: str) -> dict[str, Callable[[], Usage]]:
    """Return a function per command and log size that runs it and returns its resource usage."""

    def create_command(*arguments: str, status: int = 0) -> Callable[[], Usage]:
        return partial(measure_process, [sys.executable, "-m", "diagnostics", *arguments], status)

    sarif_tools = shutil.which("sarif", path=Path(sys.executable).parent) or "sarif"
    benchmarks = {
        "sarif-tools": partial(measure_process, [sarif_tools, "summary", logs["large"]]),
        "jsonschema, large": partial(_measure_jsonschema, invalid_line=False),
        "jsonschema, invalid line": partial(_measure_jsonschema, invalid_line=True),
        "validate, invalid line": create_command("validate", logs["invalid line"], status=1),
        "validate, wrong index": create_command("validate", logs["wrong index"], status=1),
    }
    for size in ("large", "small"):
        pair = logs[size], logs[f"{size}, moved"]
        benchmarks |= {
            f"show --format json, {size}": create_command("show", "--format", "json", logs[size]),
            f"validate, {size}": create_command("validate", logs[size]),
            f"merge, {size}": create_command("merge", *pair, "-o", output),
            f"merge --github, {size}": create_command("merge", "--github", *pair, "-o", output),
            f"diff, {size}": create_command("diff", *pair),
        }
    return benchmarks


def _measure_jsonschema(invalid_line: bool) -> Usage:
    """Return jsonschema's CPU time, extrapolated to `RESULT_COUNT` results."""
    count = RESULT_COUNT // JSONSCHEMA_SCALE
    log = _make_log(
        [
            _make_result(index, line=0 if invalid_line and index == count // 2 else 1)
            for index in range(count)
        ]
    )
    start = time.process_time()
    errors = list(jsonschema.Draft4Validator(load_schema()).iter_errors(log))
    assert len(errors) == invalid_line
    return Usage((time.process_time() - start) * JSONSCHEMA_SCALE, 0)


def _write_log(
    path: Path,
    count: int,
    shift: int = 0,
    invalid_line: bool = False,
    wrong_rule_index: bool = False,
) -> str:
    """Write a log with `count` results to `path`, with their lines shifted by `shift`.

    `invalid_line` and `wrong_rule_index` each make one result invalid. Results are written one at a
    time, because a child's reported peak memory is never below that of this process.
    """
    head, tail = json.dumps(_make_log([])).split('"results": []')
    with path.open("w") as file:
        file.write(head + '"results": [')
        for index in range(count):
            is_invalid_result = index == count * 9 // 10
            result = _make_result(
                index, 0 if invalid_line and is_invalid_result else index % 900 + 1 + shift
            )
            if wrong_rule_index and is_invalid_result:
                result["ruleIndex"] += 1
            file.write("," * (index > 0) + json.dumps(result, separators=(",", ":")))
        file.write("]" + tail)
    return str(path)


def _make_log(results: list[Json]) -> Json:
    rules = [{"id": f"EX{index:03}", "name": f"rule-{index}"} for index in range(50)]
    run = {"tool": {"driver": {"name": "exporter", "rules": rules}}, "results": results}
    return {"version": "2.1.0", "runs": [run]}


def _make_result(index: int, line: int) -> Json:
    file = {"uri": f"src/layers/block_{index % 997}.py"}
    physical = {"artifactLocation": file, "region": {"startLine": line, "startColumn": 9}}
    return {
        "ruleId": f"EX{index % 50:03}",
        "ruleIndex": index % 50,
        "level": ("error", "warning", "note")[index % 3],
        "message": {"text": f"No lowering for the operator of node n{index}."},
        "locations": [{"physicalLocation": physical}],
    }
