"""What recording and checking add to `torch.compile`: compile time, call time and peak memory.

Each compile is a new process with an empty cache, and all share one core, as in `export`. The time
is that of Python's process and of the check's forked children. The C++ compiler, which would hide
our share, is left out.
"""

import contextlib
import gc
import itertools
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Row, compute_ratios, run_interleaved, time_statement
from diagnostics import DiagnosticContext
from diagnostics.checking import release_free_memory
from diagnostics.integrations.torch import record_torch

ROUND_COUNT = 3
MEMORY_SEED_COUNT = 4
CONTENDERS = ("plain", "recorded", "checked", "TORCH_TRACE")


class TrainingStep(NamedTuple):
    backend: str
    dtype: str
    depth: int
    input_shape: tuple[int, ...]
    is_transformer: bool = False


TRAINING_STEPS = {
    "256 MB of weights, aot_eager, float32": TrainingStep("aot_eager", "float32", 16, (2, 2048)),
    "128 MB of weights, Inductor, bfloat16": TrainingStep("inductor", "bfloat16", 16, (8, 2048)),
    "128 MB of activations, Inductor, bfloat16": TrainingStep(
        "inductor", "bfloat16", 16, (8192, 256)
    ),
    "a transformer with dropout, Inductor, bfloat16": TrainingStep(
        "inductor", "bfloat16", 8, (8, 128, 512), is_transformer=True
    ),
}


@contextlib.contextmanager
def instrument(contender: str) -> Iterator[None]:
    """Record or check the block, as `contender` requires."""
    with contextlib.ExitStack() as stack:
        if contender in ("recorded", "checked"):
            stack.enter_context(DiagnosticContext("compile", "1.0"))
            stack.enter_context(record_torch(check_outputs=contender == "checked"))
        yield


def measure_compile_seconds(contender: str) -> float:
    """Return the CPU time of one cold compile and call, with that of the check's forks."""
    import torch
    import torch._inductor.compile_fx

    from diagnostics.integrations.torch.eager import forked

    run_in_fork, child_seconds = forked.run_in_fork, []

    def run_timed_fork(*args):
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        try:
            return run_in_fork(*args)
        finally:
            child_seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start)

    forked.run_in_fork = run_timed_fork
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    model, example = torch.nn.TransformerEncoder(layer, 2), torch.randn(2, 8, 64)
    gc.collect()  # One full collection more or less would be a twentieth of the time.
    start = time.process_time()
    with instrument(contender):
        torch.compile(model)(example)
    return time.process_time() - start + sum(child_seconds)


def measure_memory_growth(contender: str, step_name: str, seed: str) -> float:
    """Return how much the training step `step_name` raises the peak resident size."""
    import torch

    step = TRAINING_STEPS[step_name]
    dtype = getattr(torch, step.dtype)

    def create_model(width: int, depth: int) -> torch.nn.Module:
        if step.is_transformer:
            layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
            return torch.nn.TransformerEncoder(layer, depth).to(dtype)
        layers = [(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(depth)]
        return torch.nn.Sequential(*itertools.chain(*layers)).to(dtype)

    def run_training_step(model: torch.nn.Module, *shape: int) -> None:
        compiled = torch.compile(lambda x: model(x) * x + x, backend=step.backend, dynamic=False)
        compiled(torch.randn(shape, dtype=dtype)).square().sum().backward()

    torch.manual_seed(int(seed))
    model = create_model(step.input_shape[-1], step.depth)
    with instrument(contender):
        run_training_step(create_model(8, 1), 2, 2, 8)  # Imports the compiler.
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current size.
        baseline = read_peak_kilobytes()
        run_training_step(model, *step.input_shape)
    return read_peak_kilobytes() - baseline


def read_peak_kilobytes() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_call_overhead() -> list[float]:
    """Return the microseconds that a call gains if it is not sampled, for each round."""
    import torch

    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=True)
    example = torch.ones(2)

    def time_calls(check_outputs: bool) -> float:
        with DiagnosticContext("calls", "1.0"), record_torch(check_outputs=check_outputs):
            # The last sampled call is number 2,048, and the next would be number 4,096.
            for _ in range(2100):
                compiled(example)
            return min(time_statement("f(x)", 100, f=compiled, x=example) for _ in range(19))

    samples = run_interleaved(
        {"checked": lambda: time_calls(True), "plain": lambda: time_calls(False)}, 7
    )
    return [1e6 * (checked - plain) for checked, plain in zip(*samples.values(), strict=True)]


def run_children(
    function_name: str, contenders: tuple[str, ...], *arguments: str
) -> dict[str, float]:
    """Call the function of this module for each of `contenders`, in concurrent processes."""
    with tempfile.TemporaryDirectory() as root:
        children = {}
        for name in contenders:
            directory = tempfile.mkdtemp(dir=root)
            variables = {"TORCHINDUCTOR_CACHE_DIR": directory, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            variables |= {name: directory} if name == "TORCH_TRACE" else {}
            command = [sys.executable, "-W", "ignore", "-m", __spec__.name, function_name, name]
            command += arguments
            children[name] = subprocess.Popen(
                command, env=os.environ | variables, stdout=subprocess.PIPE
            )
        return {name: float(child.communicate()[0]) for name, child in children.items()}


def measure() -> Iterator[Row]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rounds = [run_children("measure_compile_seconds", CONTENDERS) for _ in range(ROUND_COUNT)]
    plain, recorded, checked, traced = ([row[name] for row in rounds] for name in CONTENDERS)

    def get_percent_more(seconds: list[float]) -> list[float]:
        return [100 * (ratio - 1) for ratio in compute_ratios(seconds, plain)]

    yield Row("The compile, unrecorded", "s", plain, note="Python's CPU time")
    yield Row("With `TORCH_TRACE`", "% more", get_percent_more(traced))
    yield Row("Recorded at INFO", "% more", get_percent_more(recorded), max_target=3)
    yield Row("Recorded and checked", "% more", get_percent_more(checked), max_target=10)
    yield Row("A call that is not sampled", "µs more", measure_call_overhead(), max_target=2)
    for step_name in TRAINING_STEPS:
        # Some seeds give a gradient that needs more samples of the noise, and so more memory.
        rounds = [
            run_children("measure_memory_growth", ("plain", "checked"), step_name, str(seed))
            for seed in range(1 if TRAINING_STEPS[step_name].is_transformer else MEMORY_SEED_COUNT)
        ]
        growth = max(rounds, key=lambda row: row["checked"] / row["plain"])
        note = f"{growth['checked'] / 1024:.0f} MiB against {growth['plain'] / 1024:.0f} MiB"
        work = f"Largest growth of peak memory in a checked training step ({step_name})"
        yield Row(work, "× plain", [growth["checked"] / growth["plain"]], max_target=3, note=note)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
