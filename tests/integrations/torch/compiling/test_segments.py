"""A graph that runs in segments computes what it does undivided, and in bounded memory."""

import weakref

import attrs
import pytest

from diagnostics.checking import flatten_arrays, streaming, take_snapshot
from tests.support import needs
from tests.support.compiling import get_failure_ids, get_failures, run_checked, torch

needs.require_module("numpy")

from diagnostics.integrations.torch.compiling import graph_call, segments  # noqa: E402
from diagnostics.integrations.torch.compiling.captured_graph import CapturedGraph  # noqa: E402
from diagnostics.integrations.torch.compiling.graph_programs import EagerGraph  # noqa: E402
from diagnostics.integrations.torch.compiling.random_replay import GeneratorState  # noqa: E402
from diagnostics.integrations.torch.eager.precision import Float64Mode  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


def split_everywhere(monkeypatch):
    monkeypatch.setattr(segments, "_MIN_SEGMENT_ELEMENTS", 0)
    monkeypatch.setattr(segments, "_MAX_SEGMENT_COUNT", 10**9)
    monkeypatch.setattr(segments, "_MAX_BOUNDARY_FRACTION", 10**9)


def share_weight(x, weight, state):
    hidden = (x @ weight).tanh()
    return (hidden @ weight).sin() + hidden, hidden, hidden


def write_activation(x, weight, state):
    hidden = x @ weight
    doubled = hidden * 2
    hidden.add_(x).relu_()
    return hidden * doubled


def write_through_view(x, weight, state):
    hidden = x @ weight
    row, scaled = hidden[0], x.cos()
    row.mul_(3)
    return hidden * scaled + row


def write_input(x, weight, state):
    hidden = (x + state).sin() - state
    state.mul_(2).add_(hidden.detach())
    return (hidden * state) @ weight


def normalize_batch(x, weight, state):
    hidden = functional.batch_norm(x @ weight, state[0], state[1], training=True)
    return hidden.tanh() @ weight


def disable_gradients(x, weight, state):
    with torch.no_grad():
        scale = (x @ weight).abs().sqrt()
    return (x * scale) @ weight


def use_autocast(x, weight, state):
    hidden = x.sin()
    with torch.autocast("cpu", torch.bfloat16):
        hidden = hidden @ weight
        with torch.autocast("cpu", enabled=False):
            hidden = hidden.float() @ weight
        hidden = hidden @ x
    return hidden.float().cos() * x


def drop_values(x, weight, state):
    hidden = functional.dropout(x @ weight, 0.5) + torch.randn_like(x)
    return functional.dropout(hidden.tanh(), 0.5) @ weight


def skip_singularity(x, weight, state):
    """No gradient reaches the root, whose derivative at 0 would turn zeros into NaNs."""
    root = (x - x).sqrt()
    return (x @ weight).sin() + root.detach()


def select_branch(x, weight, state):
    first, second = (x @ weight).chunk(2)
    hidden = torch.cond(first.sum() > 0, torch.sin, torch.cos, [first * second])
    return hidden @ weight, x


def map_rows(x, weight, state):
    hidden = torch.func.vmap(lambda row: row.sin().mul_(2) @ weight)(x.cos())
    return hidden.tanh() @ weight


def capture_call(function):
    calls = []

    def capture(module, examples):
        graph = CapturedGraph(module)

        def run(*arguments):
            call = graph_call.GraphCall.capture(graph, arguments)
            state = GeneratorState.capture(()) if graph.may_use_rng else None
            outputs = module(*arguments)
            gradients = graph_call.generate_gradients(outputs)
            calls.append(attrs.evolve(call, output_gradients=gradients, random_state=state))
            return outputs

        return run

    torch.compiler.reset()
    torch.manual_seed(0)
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    torch.compile(function, backend=capture, fullgraph=True)(x, weight, torch.rand(4, 4))
    return calls[0]


def compute_results(call):
    """Return the gradients, and the gradients and outputs in float64, for a new copy of `call`."""
    program, call = EagerGraph(), attrs.evolve(call)
    forward = program.run_precise(attrs.evolve(call, output_gradients=None))
    results = program.run(call), program.run_precise(call).outputs, forward.outputs
    return flatten_arrays(take_snapshot(results)), len(call.segments)


@pytest.mark.parametrize(
    "function",
    [
        share_weight,
        write_activation,
        write_through_view,
        write_input,
        normalize_batch,
        disable_gradients,
        use_autocast,
        drop_values,
        skip_singularity,
        select_branch,
        map_rows,
    ],
)
def test_segments_compute_what_the_undivided_graph_does(monkeypatch, function):
    call = capture_call(function)
    expected, undivided_count = compute_results(call)
    split_everywhere(monkeypatch)
    actual, segment_count = compute_results(call)
    assert undivided_count == 1 < segment_count
    assert actual.keys() == expected.keys()
    for path, values in expected.items():
        tolerance = 1e-12 if values.dtype == "float64" else 1e-5
        torch.testing.assert_close(actual[path], values, rtol=tolerance, atol=tolerance)


def test_segment_may_end_inside_autocast(monkeypatch):
    call = capture_call(use_autocast)
    expected = use_autocast(*call.arguments, None)
    split_everywhere(monkeypatch)
    assert len(call.segments) == len(call.graph.operations)
    assert EagerGraph().run(attrs.evolve(call, output_gradients=None))["output"].equal(expected)
    EagerGraph().run(call)
    assert not torch.is_autocast_enabled("cpu")
    assert torch.autocast_increment_nesting() == 1
    torch.autocast_decrement_nesting()


def create_model():
    layers = [(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(8)]
    return torch.nn.Sequential(*(layer for pair in layers for layer in pair)).bfloat16()


def compute_in_float32(module, examples, scale_index=None):
    """A backend that rounds less than eager torch, and may scale one input's gradient."""

    def run(*inputs):
        widened = [value.float() for value in inputs]
        if scale_index is not None:
            widened[scale_index].register_hook(lambda gradient: gradient * 1.05)
        return [output.bfloat16() for output in module(*widened)]

    return run


def train(backend):
    model = create_model()
    compiled = torch.compile(lambda x: model(x), backend=backend)
    compiled(torch.randn(16, 32).bfloat16()).square().sum().backward()


def test_streamed_gradients_get_the_coverage_of_an_undivided_check(monkeypatch):
    def get_backward_row():
        run = run_checked(lambda: train(compute_in_float32))
        assert get_failures(run) == []
        return next(row for row in run.bag["checks"]["stages"] if "backward" in row["name"])

    expected = get_backward_row()
    split_everywhere(monkeypatch)
    assert get_backward_row() == expected
    assert expected["checked"] == 1
    assert expected["error"] > 0


@pytest.mark.parametrize("scale_index", [0, 9, 16])
def test_fault_in_one_streamed_gradient_is_an_error(monkeypatch, scale_index):
    split_everywhere(monkeypatch)
    monkeypatch.setattr(streaming, "_FIRST_BATCH_ELEMENTS", 1)
    run = run_checked(lambda: train(lambda *args: compute_in_float32(*args, scale_index)))
    assert get_failure_ids(run) == ["DIAG134"]
    assert "the gradient of" in get_failures(run)[0]["message"]["text"]


def test_reference_holds_one_weight_in_float64_at_a_time(monkeypatch):
    storages, live_counts, widen = weakref.WeakSet(), [], Float64Mode.widen

    def track_weights(mode, tensor):
        widened = widen(mode, tensor)
        if tensor.shape == (32 * 32,):
            storages.add(widened.untyped_storage())
            live_counts.append(len(storages))
        return widened

    monkeypatch.setattr(Float64Mode, "widen", track_weights)
    run_checked(lambda: train(compute_in_float32))
    assert max(live_counts) >= 8
    live_counts.clear()
    storages.clear()
    split_everywhere(monkeypatch)
    run_checked(lambda: train(compute_in_float32))
    assert max(live_counts) == 1
