"""Reproducers of faults that depend on earlier calls. Each script runs once, in a new process."""

import pytest

from tests.support import needs
from tests.support.compiling import get_failures, run_checked, torch
from tests.support.recorded import assert_mentions, get_markdown

pytestmark = pytest.mark.filterwarnings("ignore")


def run_with_reproducers(function, directory):
    """Return the only failure of `function`, and the paths of its reproducer scripts."""
    run = run_checked(function, output=directory / "log.sarif", reproducers=True)
    [result] = get_failures(run)
    return result, list(directory.glob("*.reproducers/*/reproduce.py"))


def compute_loss(prediction, target, temperature):
    scaled = prediction * temperature
    return torch.nn.functional.huber_loss(scaled, target, delta=temperature / 2)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x).tanh()


def test_wrong_cache_hit_is_reproduced_by_the_earlier_compiles(tmp_path):
    """The key of torch's AOTAutograd cache omits a specialized float."""
    needs.require_program("g++")

    def run_schedule():
        compiled = torch.compile(compute_loss)
        for temperature in 1.0, 2.0, 3.0:
            compiled(torch.tensor([4.0, -6.0, 9.0]), torch.zeros(3), temperature)

    result, [script] = run_with_reproducers(run_schedule, tmp_path)
    assert result["properties"]["stage"] == "AOTAutograd cache"
    assert "def compute_loss" in script.read_text()


@pytest.mark.parametrize(
    "create_model", [Block, lambda: torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())]
)
def test_unguarded_hook_is_reproduced_with_the_source_of_the_hook(create_model, tmp_path):
    def serve():
        compiled = torch.compile(model := create_model(), backend="eager")
        compiled(torch.ones(2))
        next(model.children()).register_forward_hook(lambda module, inputs, output: output * 0.5)
        compiled(torch.ones(2))

    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        result, [script] = run_with_reproducers(serve, tmp_path)
    assert result["properties"]["stage"] == "Dynamo's guards"
    assert "output * 0.5" in script.read_text()


def test_guard_fault_that_needs_unrecorded_state_gets_no_script(tmp_path):
    factor = 2

    def scale(x):
        return x * factor

    def serve():
        nonlocal factor
        options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        compiled = torch.compile(scale, backend="eager", options=options)
        compiled(torch.ones(2))
        factor = 3
        compiled(torch.ones(2))

    result, scripts = run_with_reproducers(serve, tmp_path)
    assert (result["properties"]["stage"], scripts) == ("Dynamo's guards", [])
    assert_mentions(get_markdown(result), "was not recorded")
