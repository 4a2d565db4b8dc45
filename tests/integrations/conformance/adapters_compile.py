"""The check of a graph from `torch.compile`, for the conformance suite."""

import pytest

from diagnostics.integrations.torch import record_torch
from tests.support import needs


def rectify(x):
    shifted = x - 1
    return shifted.relu()  # fault


class CompiledGraphAdapter:
    """Inductor's own setting for tests injects the fault, so a reproducer has it too."""

    name = "torch.compile"
    rule_id = "DIAG134"
    culprit = "lowering:aten.relu"
    has_workaround = True
    has_line = True

    def record(self):
        return record_torch(check_outputs=True)

    def run(self, is_faulty, workaround=None):
        torch, config = (
            needs.require_module("torch"),
            needs.require_module("torch._inductor.config"),
        )
        needs.require_program("g++")
        torch.compiler.reset()
        settings = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"} if is_faulty else {}
        with pytest.MonkeyPatch.context() as patch, config.patch(settings):
            if workaround is not None:
                patch.setenv(*workaround["properties"]["workaround"].split("=", 1))
            return [torch.compile(rectify)(torch.arange(4.0)).numpy()]


ADAPTERS = [CompiledGraphAdapter()]
