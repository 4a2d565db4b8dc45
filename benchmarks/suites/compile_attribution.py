"""The time to find the failing step of `torch.compile`, compared with `CompilerBisector`.

Each contender is a process with the same four injected faults: in a decomposition, a pattern, a
graph pass and a lowering. The figure is the CPU time from the end of the faulty compile, with
that of the C++ compiler. The bisector stops when it has named the step. Our check then verifies a
workaround with a full compile and finds the line, so it has two figures. Each round runs once with
an empty kernel cache, and then again with that cache.
"""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks.harness import Row, compute_ratios
from diagnostics import DiagnosticContext
from diagnostics.integrations.torch import record_torch

ROUND_COUNT = 2
GRAPHS = ("five operators", "a two-layer transformer")

type Seconds = dict[str, dict[str, float]]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def create_call(graph: str) -> tuple[Callable[..., Any], list[Any]]:
    """Return a function that calls `tanh`, and its arguments."""
    import torch

    from tests.support.compiling import compute_chain

    torch.manual_seed(0)
    if graph == GRAPHS[0]:
        return compute_chain, [torch.randn(3, 4), torch.randn(4, 4)]
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, 0, torch.tanh, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2).requires_grad_(False), [torch.randn(2, 8, 64)]


def time_check(function: Callable[..., Any], inputs: list[Any]) -> dict[str, float]:
    """Return the seconds from the start of a call's check to the named step, and to its end."""
    import torch

    from diagnostics.integrations.torch.compiling.attribution import BackendStage
    from diagnostics.integrations.torch.compiling.graph_check import GraphCheck

    times: dict[str, float] = {}

    def record_first_call(owner: type, name: str) -> contextlib.AbstractContextManager[object]:
        original = getattr(owner, name)

        def record_time(*args: Any) -> Any:
            times.setdefault(name, get_cpu_seconds())
            return original(*args)

        return mock.patch.object(owner, name, record_time)

    with (
        record_first_call(GraphCheck, "check_outputs"),
        record_first_call(BackendStage, "run_without"),  # It receives the name of the step.
        DiagnosticContext("attribution", "1.0") as context,
        record_torch(check_outputs=True),
    ):
        torch.compile(function)(*inputs)
        end = get_cpu_seconds()
    if not any("workaround" in diagnostic.properties for diagnostic in context.diagnostics):
        raise RuntimeError("the search verified no workaround")
    start = times["check_outputs"]
    return {"step": times["run_without"] - start, "total": end - start}


def time_bisector(function: Callable[..., Any], inputs: list[Any]) -> dict[str, float]:
    """Return the seconds that `CompilerBisector` takes for one miscompiled call."""
    import torch
    from torch._inductor.compiler_bisector import CompilerBisector

    def is_correct() -> bool:
        torch.compiler.reset()
        return torch.allclose(torch.compile(function)(*inputs), function(*inputs), atol=1e-4)

    if is_correct():
        raise RuntimeError("the fault does not show")
    start = get_cpu_seconds()
    with contextlib.redirect_stdout(io.StringIO()):
        CompilerBisector.do_bisect(is_correct)
    return {"step": get_cpu_seconds() - start}


def print_search_times(contender: str) -> None:
    """Print the seconds for each fault in each graph."""
    import torch

    from tests.support import compiling

    faults = {
        "a decomposition": compiling.inject_tanh_decomposition,
        "a pattern": compiling.inject_pattern,
        "a graph pass": compiling.inject_graph_pass,
        "a lowering": compiling.inject_tanh_lowering,
    }
    time_search = {"ours": time_check, "bisector": time_bisector}[contender]
    seconds: Seconds = {}
    for graph in GRAPHS:
        for name, inject_fault in faults.items():
            torch.compiler.reset()
            with inject_fault():
                seconds[f"{name} in {graph}"] = time_search(*create_call(graph))
    print(json.dumps(seconds))


def run_contender(contender: str, directory: str) -> Seconds:
    """Run `contender` in a new process with its caches in `directory`."""
    variables = {"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": os.path.join(directory, contender)}
    command = [sys.executable, "-W", "ignore", "-m", __name__, contender]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return json.loads(output.splitlines()[-1])


def measure() -> Iterator[Row]:
    rounds: dict[str, list[tuple[Seconds, Seconds]]] = {"cold": [], "warm": []}
    for _ in range(ROUND_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            run = functools.partial(run_contender, directory=directory)
            for pairs in rounds.values():
                pairs.append((run("ours"), run("bisector")))
    for cache, pairs in rounds.items():
        for fault in pairs[0][0]:
            baseline = [bisector[fault]["step"] for _, bisector in pairs]
            for key, work in ("step", "Naming"), ("total", "Naming, locating and avoiding"):
                actual = [ours[fault][key] for ours, _ in pairs]
                yield Row(
                    f"{work} {fault}, C++ cache {cache}",
                    "× CompilerBisector",
                    compute_ratios(actual, baseline),
                    max_target=1,
                    note=f"{min(actual):.1f} s against {min(baseline):.1f} s",
                )


if __name__ == "__main__":
    print_search_times(sys.argv[1])
