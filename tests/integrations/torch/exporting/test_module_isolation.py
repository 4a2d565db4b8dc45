"""Running the user's module leaves the host unchanged, or else the check is reported as skipped."""

import concurrent.futures
import os
import random

import numpy as np
import pytest

from tests.support.exporting import check_export, export, get_stage_rows, require_onnx, torch

require_onnx()
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
]


def test_side_effects_of_the_module_do_not_reach_the_host(tmp_path, capfd):
    def observe(run):
        torch.manual_seed(0), random.seed(0)
        features, generator = [], random.Random(0)

        class Busy(torch.nn.Linear):
            calls = 0

            def forward(self, x):
                Busy.calls += 1
                self.latest = generator.random()
                self.steps += 1
                print("forward")
                print("forward", file=file, flush=True)
                return super().forward(x.mul_(2))

        model, x = Busy(6, 2).eval(), torch.randn(2, 6)
        model.steps = torch.nn.Buffer(torch.zeros(()))
        model.register_forward_hook(lambda *_: features.append(1))
        model.weight.grad = torch.ones(2, 6)
        with (tmp_path / "lines").open("w") as file:
            result = run(model, x, axes=[{0: "batch"}])
        return result, [
            *(tensor.tolist() for tensor in (x, model.steps, model.weight, model.weight.grad)),
            *(Busy.calls, model.latest, features, model.weight.requires_grad),
            *(torch.rand(1).item(), random.random(), torch.get_num_threads()),
            *(capfd.readouterr().out, (tmp_path / "lines").read_text()),
        ]

    run, observed = observe(check_export)
    assert observed == observe(export)[1]
    assert (run.results, run.bag["checks"]["inputSets"]) == ([], 4)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_text(str(value))])
def test_module_is_stopped_before_it_writes_a_file(save, tmp_path):
    calls = []

    def function(x):
        calls.append(1)
        save(len(calls), tmp_path / f"call{len(calls)}")
        return x + 1

    assert "the module changes files" in check_export(function).texts[0]
    assert os.listdir(tmp_path) == ["call1"]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_shared_memory_is_not_written():
    counter = torch.zeros(1).share_memory_().numpy()

    def function(x):
        counter[0] += 1
        return x + 1

    assert "shared memory" in check_export(function).texts[0]
    assert counter[0] == 1


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs Linux")
def test_module_that_waits_for_a_thread_does_not_hang_the_check(monkeypatch):
    monkeypatch.setattr("diagnostics.checking.isolation.fork._MAX_IDLE_SECONDS", 0.3)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = check_export(lambda x: x + pool.submit(int).result())
    assert "another thread" in run.texts[0]


def test_module_with_random_or_changing_outputs_is_not_checked():
    calls = []
    stateful_run = check_export(lambda x: x + (calls.append(1) or len(calls)))
    assert stateful_run.rule_ids == ["DIAG007"]
    random_run = check_export(lambda x: x + np.random.rand())
    assert "draws random numbers" in random_run.texts[0]


def test_without_fork_the_captured_graph_is_still_compared(monkeypatch):
    monkeypatch.delattr(os, "fork")
    run = check_export(lambda x: x + 1, dynamo=True)
    assert "cannot fork" in run.texts[0]
    assert run.levels == ["warning"]
    assert get_stage_rows(run)["torch.onnx.export", "the exported program"]["checked"] == 1
