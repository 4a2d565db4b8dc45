"""The overhead of checking an onnxruntime session's load and runs, and the time of a search.

Time is the CPU time of the host and the worker together. The worker is started before the rounds,
because a program starts it only once. The baseline is the same work without the check.
"""

import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from benchmarks.harness import Row, run_interleaved
from diagnostics import DiagnosticContext
from diagnostics.integrations.onnx import record_onnx
from diagnostics.integrations.onnx.execution import WORKER

ROUNDS = 7
CALL_COUNT = 20_000
# With `keepdims = 0`, two optimizers of onnxruntime 1.32 fuse this normalization wrongly.
LAYER = """
    m{n} = ReduceMean<axes = [-1], keepdims = {keepdims}>(v{n})
    c{n} = Sub(v{n}, m{n})
    p{n} = Pow(c{n}, two) s{n} = ReduceMean<axes = [-1], keepdims = {keepdims}>(p{n})
    e{n} = Add(s{n}, epsilon) r{n} = Sqrt(e{n}) d{n} = Div(c{n}, r{n}) g{n} = Mul(d{n}, gain)
    h{n} = Add(g{n}, gain) k{n} = MatMul(h{n}, w{n}) a{n} = Add(k{n}, gain) v{next} = Tanh(a{n})
"""


def measure() -> Iterator[Row]:
    correct_model, faulty_model = (
        _create_model(768, 24, is_faulty=False),
        _create_model(32, 4, is_faulty=True),
    )
    WORKER.stop()
    first_check = partial(_load_and_check, faulty_model, 32, error_count=1)
    first_check_seconds = _measure_seconds(first_check, is_worker_running=False)
    variants = {
        "plain": partial(_load_and_run, correct_model, 768),
        "checked": partial(_load_and_check, correct_model, 768),
    }
    runs = run_interleaved(
        {name: partial(_measure_seconds, variant) for name, variant in variants.items()}, ROUNDS
    )
    overheads = [
        checked / plain - 1 for checked, plain in zip(runs["checked"], runs["plain"], strict=True)
    ]
    yield Row("The check of a 57 MB model", "more loads and runs", overheads, max_target=1)
    searches = [
        _measure_seconds(partial(_load_and_check, faulty_model, 32, error_count=1))
        for _ in range(ROUNDS)
    ]
    yield Row("A search for two optimizers among 48 nodes", "s", searches, max_target=2)
    yield Row(
        "The same as a program's first check, with the worker's start",
        "s",
        [first_check_seconds],
        2,
    )
    yield Row("A run that is not sampled", "µs more", _measure_unsampled_runs(), max_target=2)


def _measure_unsampled_runs() -> list[float]:
    """Return what the wrapper adds to one run of a session with three inputs, in each round."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "g (float[1,8] a, float[1,8] b, float[1,8] c) => (float[1,8] y) { y = Sum(a, b, c) }"
    )
    feed = {name: np.ones((1, 8), "float32") for name in "abc"}
    plain_run = onnxruntime.InferenceSession.run
    with DiagnosticContext("benchmark", "1"), record_onnx(check_outputs=True):
        session = onnxruntime.InferenceSession(model.SerializeToString())

        def measure_microseconds(run: Callable[..., object]) -> float:
            # The median of the batches leaves out the few that contain a sampled run.
            batches = timeit.repeat(
                lambda: run(session, None, feed), number=100, repeat=CALL_COUNT // 100
            )
            return statistics.median(batches) / 100 * 1e6

        variants = {"plain": plain_run, "checked": onnxruntime.InferenceSession.run}
        times = run_interleaved(
            {name: partial(measure_microseconds, run) for name, run in variants.items()}, ROUNDS
        )
    return [
        checked - plain for checked, plain in zip(times["checked"], times["plain"], strict=True)
    ]


def _create_model(width: int, depth: int, *, is_faulty: bool) -> bytes:
    layers = (
        LAYER.format(n=n, next=n + 1, keepdims=int(not (is_faulty and n == 1)))
        for n in range(depth)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> g (float[{width},{width}] v0) '
        f"=> (float[{width},{width}] v{depth}) <float two = {{2}}, float epsilon = {{1e-5}}> "
        f"{{ {''.join(layers)} }}"
    )
    generator = np.random.default_rng(0)
    weights = {f"w{n}": generator.normal(0, 1 / width, (width, width)) for n in range(depth)}
    for name, array in {"gain": generator.normal(0, 1, width), **weights}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("float32"), name))
    return model.SerializeToString()


def _load_and_run(model: bytes, width: int) -> None:
    options = onnxruntime.SessionOptions()
    # Spinning threads would inflate the baseline's CPU time.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    feed = {"v0": np.random.default_rng(1).standard_normal((width, width), "float32")}
    onnxruntime.InferenceSession(model, options).run(None, feed)


def _load_and_check(model: bytes, width: int, error_count: int = 0) -> None:
    with DiagnosticContext("benchmark", "1") as context, record_onnx(check_outputs=True):
        _load_and_run(model, width)
    errors = [diagnostic for diagnostic in context.diagnostics if diagnostic.rule.id != "DIAG001"]
    if [error.properties.get("culprit") for error in errors] != ["LayerNormFusionL1"] * error_count:
        raise RuntimeError(f"expected {error_count} errors for LayerNormFusionL1, got {errors}")


def _measure_seconds(function: Callable[[], None], is_worker_running: bool = True) -> float:
    """Return the CPU seconds of `function` in the host and in the worker."""

    def get_worker_seconds() -> float:
        return WORKER.call(time.process_time, timeout=60)

    start = (get_worker_seconds() if is_worker_running else 0) + time.process_time()
    function()
    return time.process_time() + get_worker_seconds() - start
