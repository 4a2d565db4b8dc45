"""The time and memory to record, validate and save results, and how both scale."""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.baselines import compare_with_info
from benchmarks.harness import Row, compute_ratios, measure_process, run_interleaved
from diagnostics import DiagnosticContext, Location, Rule

RULE = Rule("B001", "unsupported-op", "No lowering for {op}.")


def record_and_save(count: int, path: str, *, journal: bool) -> None:
    with DiagnosticContext("benchmark", "1.0", output=path if journal else None) as context:
        for index in range(count):
            location = Location("model.py", index % 500 + 1)
            context.report(RULE, op=f"op{index}", location=location).info("node %s", index)
    if not journal:
        context.dump(path)


def save_with_sarif_om(count: int, path: str) -> None:
    """Build the same results with sarif-om, jschema-to-python and jsonschema, as a baseline."""
    import jsonschema
    import sarif_om as om
    from jschema_to_python.to_json import to_json

    results = []
    for index in range(count):
        text = f"No lowering for op{index}."
        physical = om.PhysicalLocation(
            artifact_location=om.ArtifactLocation(uri="model.py"),
            region=om.Region(start_line=index % 500 + 1),
        )
        message = om.Message(text=text, markdown=f"{text}\n\nnode {index}")
        locations = [om.Location(physical_location=physical)]
        results.append(om.Result(message=message, rule_id=RULE.id, locations=locations))
    run = om.Run(tool=om.Tool(driver=om.ToolComponent(name="benchmark")), results=results)
    encoded = to_json(om.SarifLog(runs=[run], version="2.1.0"))
    schema = json.loads((Path(__file__).parents[2] / "schemas/sarif-2.1.0.json").read_bytes())
    jsonschema.Draft4Validator(schema).validate(json.loads(encoded))
    Path(path).write_text(encoded)


def time_per_result(write: Callable[[int, str], None], count: int) -> float:
    gc.collect()
    with tempfile.TemporaryDirectory() as directory:
        start = time.process_time()
        write(count, f"{directory}/log.sarif")
        return (time.process_time() - start) / count


def measure() -> Iterator[Row]:
    dumped = partial(time_per_result, partial(record_and_save, journal=False), 10_000)
    journaled = partial(time_per_result, partial(record_and_save, journal=True), 10_000)
    dumped()  # The first save also imports and compiles the validator.
    yield compare_with_info("A diagnostic with a location and a log message, saved", dumped)
    yield compare_with_info("The same, also journaled", journaled, max_target=2.5)
    baseline = partial(time_per_result, save_with_sarif_om, 1000)
    times = run_interleaved({"subject": dumped, "baseline": baseline}, 5)
    speedups = compute_ratios(times["baseline"], times["subject"])
    yield Row("The same, compared with sarif-om", "× as fast", speedups, min_target=30)

    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", __name__, f"{directory}/log.sarif"]
        sizes = {
            count: partial(measure_process, [*command, count]) for count in ("100000", "1000000")
        }
        small, large = run_interleaved(sizes, 3).values()
    megabytes = [usage.peak_bytes / 1e6 for usage in small]
    yield Row("100,000 results, peak memory", "MB", megabytes, max_target=250)
    for resource, field in ("time", "cpu_seconds"), ("memory", "peak_bytes"):
        growth = compute_ratios(
            *([getattr(usage, field) for usage in runs] for runs in (large, small))
        )
        yield Row(f"Ten times the results, {resource}", "×", growth, max_target=12)


if __name__ == "__main__":
    record_and_save(int(sys.argv[2]), sys.argv[1], journal=True)
