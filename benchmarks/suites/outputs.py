"""The overhead of `run --check-outputs` on an export script, correct or miscompiled.

The model has the size of MiniLM. With an epsilon in its pooling, a rule of onnxscript 0.7.2
miscompiles it, so that the search runs too. Time is the CPU time of the host and the worker
together, and memory is the peak of their sum. A long graph shows how the search scales.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Row, Usage, compute_ratios, run_interleaved

SCRIPT = """
import logging, sys, torch
logging.disable()

class Embed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
        self.words = torch.nn.Embedding(30522, 384)
        self.encoder = torch.nn.TransformerEncoder(layer, 6)

    def forward(self, ids, mask):
        return (self.encoder(self.words(ids)) * mask).sum(1) / (mask.sum(1) + float(sys.argv[2]))

mask = torch.tensor([1.0, 0.0]).reshape(2, 1, 1).repeat(1, 7, 1)
inputs = torch.arange(14).reshape(2, 7), mask
torch.onnx.export(Embed().eval(), inputs, sys.argv[1], verbose=False)
"""


# A rule correctly removes every tenth node. The addition in the middle may trigger the bug. There
# are only two rules, since the full optimizer would take minutes and hide the check's overhead.
LONG_GRAPH = """
import sys, onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import rewriter
from onnxscript.rewriter.rules.common import add_0_rule, mul_by_1_rule
steps = ["Mul(v{}, one)" if n % 10 == 5 else "Sin(v{})" for n in range(20_000)]
steps[12_345:12_347] = "Add(v{}, epsilon)", "Div(v{0}, v{0})"
body = " ".join(f"v{n + 1} = {step.format(n)}" for n, step in enumerate(steps))
ir.passes.Sequential(
    rewriter.RewritePass([mul_by_1_rule, add_0_rule]),
    common.IdentityEliminationPass(),
    common.RemoveUnusedNodesPass(),
)(ir.from_onnx_text(
    '<ir_version: 10, opset_import: ["": 18]> g (float[4] v0) => (float[4] v20000) '
    f"<float one = {{1}}, float epsilon = {{{sys.argv[2]}}}> {{ {body} }}"
))
"""
PYTHON = [sys.executable, "-W", "ignore"]
ROUNDS = 3


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        variants = {
            "plain": partial(_run_script, directory, SCRIPT, "1", is_checked=False),
            "Correct": partial(_run_script, directory, SCRIPT, "1"),
            "Miscompiled": partial(_run_script, directory, SCRIPT, "1e-9"),
        }
        runs = run_interleaved(variants, ROUNDS)
        for variant, max_time_ratio in ("Correct", 1.4), ("Miscompiled", 2):
            for metric, field, max_ratio in (
                ("time", "cpu_seconds", max_time_ratio),
                ("memory", "peak_bytes", 2),
            ):
                samples = _compute_ratios(runs[variant], runs["plain"], field)
                yield Row(
                    f"{variant}, {metric}", "× the plain export", samples, max_target=max_ratio
                )
        runs = run_interleaved(
            {
                epsilon: partial(_run_script, directory, LONG_GRAPH, epsilon)
                for epsilon in ("1", "1e-9")
            },
            ROUNDS,
        )
        samples = _compute_ratios(runs["1e-9"], runs["1"], "cpu_seconds")
        yield Row("A bug among 20,000 nodes, time", "× the correct check", samples, max_target=3)


def _compute_ratios(measured: list[Usage], baselines: list[Usage], field: str) -> list[float]:
    return compute_ratios(
        *([getattr(run, field) for run in runs] for runs in (measured, baselines))
    )


def _run_script(directory: str, code: str, epsilon: str, is_checked: bool = True) -> Usage:
    """Run `code` with the argument `epsilon`, verify the verdict, and return the resource usage."""
    script, log = Path(directory, "export.py"), Path(directory, "log.sarif")
    script.write_text(code)
    check_arguments = [
        "-m",
        "diagnostics",
        "run",
        "--check-outputs",
        "--fail-on",
        "never",
        "-o",
        str(log),
    ]
    usage = _measure_process_tree(
        [*PYTHON, *check_arguments * is_checked, str(script), f"{script}.onnx", epsilon]
    )
    if is_checked:
        run = json.loads(log.read_bytes())["runs"][0]
        culprits = [result.get("properties", {}).get("culprit") for result in run["results"]]
        is_expected = ("add_0" in culprits) == (epsilon == "1e-9")
        if not is_expected or run["properties"]["diagnostics"]["checks"]["unchecked"]:
            raise RuntimeError(f"With {epsilon}, the log's verdict is not the one to be timed")
    return usage


def _get_memory_bytes(process: psutil.Process) -> int:
    """Return the proportional set size, so that the pages that a fork shares count only once."""
    sizes = process.memory_full_info()
    return int(getattr(sizes, "pss", sizes.rss))


def _measure_process_tree(command: list[str]) -> Usage:
    """Run `command`, and return the CPU time and the peak memory of all its processes.

    The system reports only the peak of a single process, so the sum is sampled.
    """
    peak_bytes, start_times = 0, os.times()
    null_device = subprocess.DEVNULL
    with psutil.Popen(command, stdout=null_device, stderr=null_device) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                processes = child, *child.children(recursive=True)
                peak_bytes = max(peak_bytes, sum(map(_get_memory_bytes, processes)))
            time.sleep(0.05)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return Usage(sum(os.times()[2:4]) - sum(start_times[2:4]), peak_bytes)
