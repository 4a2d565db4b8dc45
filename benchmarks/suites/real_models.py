"""The pipelines in `examples/real_models`: each passes, and a fault in each stage is attributed.

It downloads the models by name. Each run is a process of its own, in a temporary directory.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.fault_injection.pipelines import FAULTS
from benchmarks.harness import Row

_ROOT = Path(__file__).parents[2]


def measure() -> Iterator[Row]:
    for example, faults in FAULTS.items():
        summary = _run_example(example)
        checks = summary["checks"]
        yield Row(
            f"{example}, correct",
            "errors and unchecked",
            [summary["errors"] + checks["unchecked"]],
            max_target=0,
            note="; ".join(map(_format_stage, checks["stages"])),
        )
        for stage_name in faults:
            summary = _run_example(example, stage_name)
            failing = [stage["name"] for stage in summary["checks"]["stages"] if stage["differed"]]
            errors = [result for result in summary["results"] if result["level"] == "error"]
            is_attributed = bool(errors and failing) and all(stage_name in name for name in failing)
            note = errors[0]["message"].partition(":")[0] if errors else "no error"
            label = f"{example}, fault in {stage_name}"
            yield Row(label, "attributed", [is_attributed], min_target=1, note=note)


def _run_example(example: str, stage_name: str = "") -> dict[str, Any]:
    """Return the output of `show --format json` for one run."""
    script = f"import sys; sys.path.append({str(_ROOT)!r}); "
    script += (
        f"from benchmarks.fault_injection.pipelines import run; run({example!r}, {stage_name!r})"
    )
    show = [sys.executable, "-m", "diagnostics", "show", "log.sarif", "--format", "json"]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-c", script], cwd=directory, check=True, stdout=sys.stderr)
        return json.loads(subprocess.check_output(show, cwd=directory))


def _format_stage(stage: dict[str, Any]) -> str:
    if stage["cosine"] is not None:
        return f"{stage['name']}: cosine {stage['cosine']:.3f}"
    return f"{stage['name']}: {stage['error'] or 0:.1e}"
