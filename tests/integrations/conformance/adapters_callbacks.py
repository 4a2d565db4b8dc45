"""`record_pass(outputs=)` for the conformance suite."""

import contextlib

from diagnostics import record_pass
from tests.support import needs


class Callbacks:
    name = "outputs="
    rule_id = "DIAG006"
    culprit = None
    has_workaround = False
    has_script = False  # Only the compiler itself can run its IR.

    def record(self):
        return contextlib.nullcontext()

    def run(self, is_faulty, workaround=None):
        np = needs.require_module("numpy")
        factors = [2.0, 3.0]

        def evaluate():
            return np.arange(4, dtype="float32") * np.prod(factors)

        with record_pass("fold", outputs=evaluate):  # fault
            factors[:] = [sum(factors) if is_faulty else np.prod(factors)]
        return [evaluate()]


ADAPTERS = [Callbacks()]
