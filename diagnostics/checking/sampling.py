"""Selects the calls of a compiled function or a session that are checked."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter_ns
from typing import Literal

from diagnostics.core.recorder import Recorder, RunState
from diagnostics.storage.check_tally import get_tally

type CheckCalls = Literal["first", "sampled", "all"]

# Calls 1, 2 and 4 are checked whatever that costs, because a warm-up and a stale guard show there.
_MAX_EXEMPT_CHECKS = 3
_MAX_TIME_FRACTION = 0.1
_MAX_SIGNATURES = 1000


class _TimeBudget(RunState):
    """The time that all samplers of one run have spent on checks."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.exempt_ns = 0
        self.budgeted_ns = 0

    def can_afford(self, cost_ns: int) -> bool:
        elapsed_ns = perf_counter_ns() - self.recorder.start_ns
        program_ns = elapsed_ns - self.exempt_ns - self.budgeted_ns
        return self.budgeted_ns + cost_ns <= _MAX_TIME_FRACTION * program_ns


class CallSampler:
    """Counts the calls of one artifact in the coverage row of `stage_name` and `reference_name`.

    In the mode "sampled", calls 1, 2, 4, 8, ... are due, and so is the first with a new signature.
    A call that the time budget cannot afford is skipped, and the next one that it can is checked.
    The calls also count in `earlier_rows`, those of the stages that produced the artifact.
    """

    def __init__(
        self,
        recorder: Recorder,
        stage_name: str,
        reference_name: str,
        mode: CheckCalls,
        earlier_rows: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._budget = recorder.get_state(_TimeBudget)
        self._skipped_calls = get_tally(recorder).get_skipped_calls(
            stage_name, reference_name, *earlier_rows
        )
        self._mode = mode
        self._call_count = self._check_count = self._last_cost_ns = 0
        self._next_due_count = 1
        self._signatures: set[Hashable] = set()
        self._is_stopped = False

    def should_check(self, signature: Hashable = None) -> bool:
        """Count a call, and return whether to check it. If so, report a result for that call.

        `signature` holds the shapes, strides and aliasing of the inputs.
        """
        self._call_count += 1
        is_due = self._call_count >= self._next_due_count or signature not in self._signatures
        if not is_due or self._is_stopped or not self._is_affordable():
            self._skipped_calls.count += 1
            return False
        self._check_count += 1
        if len(self._signatures) == _MAX_SIGNATURES:
            self._signatures.clear()
        self._signatures.add(signature)
        if self._mode == "sampled":
            self._next_due_count = 1 << self._call_count.bit_length()
        self._is_stopped = self._mode == "first"
        return True

    def move_row(self, recorder: Recorder, stage_name: str, reference_name: str) -> None:
        """Count the calls that are skipped from now on in another row of the coverage table."""
        self._skipped_calls = get_tally(recorder).get_skipped_calls(stage_name, reference_name)

    def stop(self) -> None:
        """Check no further calls, as after a mismatch or a permanent reason to skip."""
        self._is_stopped = True

    @contextlib.contextmanager
    def measure_check(self) -> Iterator[None]:
        """Charge the block, which checks the latest selected call, to the time budget."""
        start_ns = perf_counter_ns()
        try:
            yield
        finally:
            self._last_cost_ns = perf_counter_ns() - start_ns
            if self._is_exempt(self._check_count):
                self._budget.exempt_ns += self._last_cost_ns
            else:
                self._budget.budgeted_ns += self._last_cost_ns

    def _is_affordable(self) -> bool:
        return self._is_exempt(self._check_count + 1) or self._budget.can_afford(self._last_cost_ns)

    def _is_exempt(self, check_count: int) -> bool:
        """Return whether check number `check_count` is exempt from the time budget.

        Call 3 is exempt too, because its signature may be new.
        """
        is_early = check_count <= _MAX_EXEMPT_CHECKS or self._call_count <= _MAX_EXEMPT_CHECKS + 1
        return is_early or self._mode == "all"
