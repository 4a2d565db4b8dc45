import importlib.util
import json
import os
import subprocess
import sys

import pytest

from diagnostics import sarif
from diagnostics.cli.main import main
from tests.support import needs
from tests.support.recorded import get_pass_path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
LOOPBACK_OPTIONS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    if importlib.util.find_spec("torch") is None:  # Avoid importing torch in this process.
        needs.require_module("torch")
    monkeypatch.chdir(tmp_path)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"DIAGNOSTICS_DIR": "logs", "GLOO_SOCKET_IFNAME": loopback}

    def run_example(*arguments):
        example = needs.ROOT / "examples" / "torchrun_ranks.py"
        command = [*TORCHRUN, *LOOPBACK_OPTIONS, example, *arguments]
        return subprocess.run(command, env=os.environ | settings, timeout=300).returncode

    return run_example


def merge_rank_logs(directory):
    """Merge and validate the logs in `directory`, and return their runs in rank order."""
    assert main(["merge", "logs", "-o", "all.sarif"]) == 0
    assert sarif.validate("all.sarif") == []
    runs = json.loads((directory / "all.sarif").read_bytes())["runs"]
    runs.sort(key=lambda run: run["properties"]["diagnostics"]["rank"])
    assert [run["properties"]["diagnostics"]["rank"] for run in runs] == [0, 1]
    assert len({run["invocations"][0]["processId"] for run in runs}) == 2
    assert all(run["invocations"][0]["machine"] for run in runs)
    return runs


def get_messages(run, level):
    return [result["message"]["text"] for result in run["results"] if result["level"] == level]


def test_each_rank_saves_a_separate_log(torchrun, tmp_path):
    assert torchrun() == 0
    assert [path.suffix for path in (tmp_path / "logs").iterdir()] == [".sarif", ".sarif"]
    runs = merge_rank_logs(tmp_path)
    assert [run["properties"]["diagnostics"]["counters"] for run in runs] == [
        {"nodes": 3},
        {"nodes": 4},
    ]
    assert main(["show", "all.sarif", "--fail-on", "warning"]) == 0


def test_a_killed_rank_is_recovered_and_merged_with_the_other(torchrun, tmp_path):
    assert torchrun("--kill-rank", "1") != 0
    assert main(["recover", "logs", "-o", "logs/recovered.sarif"]) == 0
    peer, killed = merge_rank_logs(tmp_path)

    (crash,) = [result for result in killed["results"] if result["level"] == "error"]
    assert (crash["ruleId"], get_pass_path(crash)) == ("DIAG005", "compile/allocate")
    assert get_messages(killed, "note") == ["Rank 1 traced 4 nodes."]
    assert "Reserving buffers for 2 layers." in json.dumps(killed["results"])
    passes = killed["properties"]["diagnostics"]["passes"]
    assert {pass_["name"]: pass_["status"] for pass_ in passes} == {
        "compile": "interrupted",
        "trace": "ok",
        "allocate": "interrupted",
    }
    # The other rank either sees gloo fail and saves, or is stopped by torchrun first.
    assert get_messages(peer, "note")[0] == "Rank 0 traced 3 nodes."
    was_stopped = peer["properties"]["diagnostics"].get("stopped", False)
    assert was_stopped or get_messages(peer, "error")
    assert peer["invocations"][0]["executionSuccessful"] == was_stopped
    assert killed["invocations"][0]["executionSuccessful"] is False
    assert main(["show", "all.sarif", "--fail-on", "error"]) == 1
