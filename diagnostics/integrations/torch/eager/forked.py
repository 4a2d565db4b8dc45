"""`ForkedProgram`: the user's Python code as a program, which runs only in a forked child."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

import torch

from diagnostics.checking import (
    CHANGES_FILES,
    CheckSkippedError,
    ForkedChild,
    Match,
    PreciseOutputs,
    Program,
    ScriptPart,
    Tolerance,
    TracedValue,
    compare,
    run_in_fork,
    take_snapshot,
)
from diagnostics.integrations.torch import _compat


class ForkedProgram[Inputs](Program[Inputs, Any]):
    """Runs each method of `program` in a new forked child, and returns snapshots of the outputs.

    `subject` names the code in messages, such as "the module". `tensors` are those that it is known
    to use: unless all are on the CPU, every method raises `CheckSkippedError`. `write_script` runs
    in the host, so that of `program` must not call the user's code.
    """

    def __init__(
        self, program: Program[Inputs, Any], subject: str, tensors: Iterable[object] = ()
    ) -> None:
        self.program = program
        self._subject = subject
        self._devices = {
            str(tensor.device)
            for tensor in tensors
            if isinstance(tensor, torch.Tensor) and not tensor.is_cpu
        }

    def run_in_child[T](self, function: Callable[[], T]) -> T:
        """Return the picklable result of `function`, which may use `self.program` freely."""
        if self._devices:
            raise CheckSkippedError(
                f"{self._subject} uses the device '{min(self._devices)}', which a forked process "
                "cannot use"
            )
        return run_in_fork(function, self._subject, _prepare_child)

    @override
    def run(self, inputs: Inputs) -> Any:
        return self.run_in_child(lambda: _take_shallow_snapshot(self.program.run(inputs)))

    @override
    def run_precise(self, inputs: Inputs) -> PreciseOutputs[Any] | None:
        def run() -> PreciseOutputs[Any] | None:
            precise = self.program.run_precise(inputs)
            return precise and precise._replace(outputs=_take_shallow_snapshot(precise.outputs))

        return self.run_in_child(run)

    @override
    def run_perturbed(self, inputs: Inputs, seed: int) -> tuple[Any, Any] | None:
        def run() -> tuple[Any, Any] | None:
            self._require_stateless(inputs)
            pair = self.program.run_perturbed(inputs, seed)
            return pair and (_take_shallow_snapshot(pair[0]), _take_shallow_snapshot(pair[1]))

        return self.run_in_child(run)

    @override
    def run_alternatives(self, inputs: Inputs, actual: Any) -> list[Any]:
        def run() -> list[Any]:
            alternatives = []
            with contextlib.suppress(CheckSkippedError):
                self._require_stateless(inputs)
                for outputs in self.program.run_alternatives(inputs, actual):
                    alternatives.append(take_snapshot(outputs))
            return alternatives

        return self.run_in_child(run)

    @override
    def trace_values(self, inputs: Inputs) -> list[TracedValue]:
        return self.run_in_child(
            lambda: [
                traced._replace(value=_take_shallow_snapshot(traced.value))
                for traced in self.program.trace_values(inputs)
            ]
        )

    @override
    def write_script(self, directory: Path, inputs: Inputs, role: str) -> ScriptPart | None:
        return self.program.write_script(directory, inputs, role)

    def _require_stateless(self, inputs: Inputs) -> None:
        """Raise `CheckSkippedError` if a second run on `inputs` gives other outputs.

        One child evaluates several times, so a change of state would be measured as rounding.
        """
        first, second = (take_snapshot(self.program.run(inputs)) for _ in range(2))
        if not isinstance(compare(first, second, Tolerance(rtol=0, atol=0)), Match):
            raise CheckSkippedError(f"{self._subject} gives other outputs on its second call")


def _take_shallow_snapshot(outputs: object) -> Any:
    return take_snapshot(outputs, copy=False)


def _prepare_child(child: ForkedChild) -> None:
    torch.set_num_threads(1)  # A fork has none of OpenMP's threads.
    _compat.replace_file_writer(lambda *_: child.reject_effect(CHANGES_FILES))
    _compat.replace_accelerator_initializers(lambda: child.reject_effect("uses an accelerator"))
    if (tqdm := sys.modules.get("tqdm.std")) is not None:
        # FX creates progress bars, whose default lock is in shared memory.
        tqdm.tqdm.set_lock(threading.RLock())
    if "torch._dynamo" in sys.modules:
        _compat.force_eager_stance()
    else:
        _compat.detach_dispatch_modes_from_dynamo()
    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        setattr(owner, name, _wrap_with_zero_fill(getattr(owner, name)))


def _wrap_with_zero_fill(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make uninitialized memory repeatable. `AlternativeMode` fills it with other values."""

    @functools.wraps(allocate)
    def allocate_zeros(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = allocate(*args, **kwargs)
        if not _compat.is_dispatch_mode_active():
            tensor.detach().zero_()
        return tensor

    return allocate_zeros
