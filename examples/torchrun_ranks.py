"""Ranks that each trace their own shard of a model, and then sum their node counts.

    DIAGNOSTICS_DIR=out/ranks GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 \\
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \\
        examples/torchrun_ranks.py [--kill-rank 1]

--kill-rank sends SIGKILL to that rank during a pass, as the kernel's OOM killer would.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist

from diagnostics import DiagnosticContext, Level, Rule, counters, record_pass, report

SHARD = Rule("EX020", "shard-traced", "Rank {rank} traced {nodes} nodes.", level=Level.NOTE)


def compile_shard(rank, should_kill):
    with record_pass("trace"):
        layers = [torch.nn.Linear(4, 4) for _ in range(rank + 1)]
        graph = torch.fx.symbolic_trace(torch.nn.Sequential(*layers)).graph
        counters.add_stat_value("nodes", len(graph.nodes))
        report(SHARD, rank=rank, nodes=len(graph.nodes))
    dist.barrier()
    with record_pass("allocate") as pass_:
        pass_.info("Reserving buffers for %d layers.", len(layers))
        if should_kill:
            os.kill(os.getpid(), signal.SIGKILL)
    with record_pass("exchange") as pass_:
        total_nodes = torch.tensor(len(graph.nodes))
        dist.all_reduce(total_nodes)
        pass_.info("All ranks have %d nodes together.", total_nodes.item())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kill-rank", type=int, metavar="RANK")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.exit(2, __doc__)

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    # Without `output`, each rank saves its log in DIAGNOSTICS_DIR under a unique name.
    with DiagnosticContext("sharded-compiler", "1.0.0"), record_pass("compile"):
        compile_shard(rank, should_kill=rank == args.kill_rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
