"""The overhead of recording the export of a six-layer `nn.TransformerEncoder`.

The machine's speed varies between exports by more than that overhead. So the variants run
concurrently on one core, under the same conditions.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks.harness import Row, compute_ratios
from diagnostics import DiagnosticContext, DiagnosticOptions
from diagnostics.integrations.torch import record_torch

ROUNDS = 9


def time_export(model, example, directory: Path, verbosity: int | None) -> float:
    """Return the CPU seconds of an export, including any patching, journal and validated save."""
    import torch

    directory = Path(tempfile.mkdtemp(dir=directory))
    gc.collect()
    start = time.process_time()
    with contextlib.ExitStack() as stack:
        if verbosity is not None:
            options = DiagnosticOptions(verbosity)
            log = directory / "export.sarif"
            stack.enter_context(DiagnosticContext("export", "1.0", options, output=log))
            stack.enter_context(record_torch())
        torch.onnx.export(model, (example,), directory / "encoder.onnx", dynamo=True, verbose=False)
    return time.process_time() - start


def run_concurrently(variants: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Return the timings of each of `variants`, which run in forks of the same warm heap."""
    fork_context = multiprocessing.get_context("fork")
    barrier, result_queue = fork_context.Barrier(len(variants)), fork_context.SimpleQueue()

    def run_rounds(name: str) -> None:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        seconds = []
        for _ in range(ROUNDS + 1):
            barrier.wait(timeout=600)
            seconds.append(variants[name]())
        result_queue.put(
            (name, seconds[1:])
        )  # The first round pays for copying the parent's pages.

    children = [fork_context.Process(target=run_rounds, args=[name]) for name in variants]
    for child in children:
        child.start()
    for child in children:
        child.join()
    if any(child.exitcode for child in children):
        raise RuntimeError("an export failed")
    return dict(result_queue.get() for _ in children)


def compute_overhead_percentages(measured, baseline) -> list[float]:
    return [100 * (ratio - 1) for ratio in compute_ratios(measured, baseline)]


def measure() -> Iterator[Row]:
    import torch

    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("torch.onnx").handlers = [logging.NullHandler()]
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    model, example = torch.nn.TransformerEncoder(layer, 6).eval(), torch.ones(2, 16, 256)
    with tempfile.TemporaryDirectory() as directory:
        run = functools.partial(time_export, model, example, Path(directory))
        run(logging.DEBUG)  # Imports and caches.
        verbosities = {"plain": None, "INFO": logging.INFO, "DEBUG": logging.DEBUG}
        variants = {name: functools.partial(run, level) for name, level in verbosities.items()}
        seconds = run_concurrently(variants)
        yield Row("The export, unrecorded", "s", seconds["plain"], note="CPU time, warm")
        for name, label, max_percent in ("INFO", "At INFO", 1), ("DEBUG", "With IR diffs", 10):
            overheads = compute_overhead_percentages(seconds[name], seconds["plain"])
            yield Row(label, "% more", overheads, max_target=max_percent)
