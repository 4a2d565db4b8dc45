"""A torch.compile backend that reports diagnostics at the line in the user's model.

python examples/torch_compile_backend.py
diagnostics show compile.sarif
"""

import torch

from diagnostics import DiagnosticContext, Rule, format_argument, record_pass, report
from diagnostics.integrations.torch import record_torch

SLOW_OPERATOR = Rule("EX001", "slow-operator", "{operator} has no fast kernel, and runs eagerly.")
SLOW_FUNCTIONS = {torch.erfinv, torch.lgamma}


def compile_graph(graph_module, example_inputs):
    with record_pass("choose-kernels"):
        for node in graph_module.graph.nodes:
            if node.target in SLOW_FUNCTIONS:
                diagnostic = report(SLOW_OPERATOR, operator=node.target.__name__, location=node)
                diagnostic.info("Output: %s", format_argument(node.meta["example_value"]))
    return graph_module.forward


@torch.compile(backend=compile_graph)
def activation(x):
    scaled = torch.tanh(x) / 2
    return scaled + torch.erfinv(scaled)


if __name__ == "__main__":
    with DiagnosticContext("my-backend", "1.0", output="compile.sarif"), record_torch():
        activation(torch.ones(4, 8))
