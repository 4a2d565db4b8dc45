"""`EagerProgram`: what the engine needs of a source program, given one way to evaluate it."""

import contextlib
from collections.abc import Iterator
from typing import Any, override

import torch

from diagnostics.checking import (
    CheckSkippedError,
    InsufficientMemoryError,
    NoReferenceError,
    PreciseOutputs,
    Program,
    TracedValue,
    flatten_arrays,
    take_snapshot,
)
from diagnostics.instrumentation import reraise_interruption, summarize_exception
from diagnostics.integrations.torch.eager.alternatives import (
    AlternativeMode,
    OperandRecorder,
    Selection,
)
from diagnostics.integrations.torch.eager.precision import Float64Mode, Perturbation
from diagnostics.integrations.torch.eager.tensors import Converter
from diagnostics.integrations.torch.eager.tracing import CallTracer

type Mode = contextlib.AbstractContextManager[object]


class EagerProgram[Inputs](Program[Inputs, Any]):
    """A computation in eager torch. A subclass implements `evaluate`."""

    subject = "eager torch"
    """Names the program in the reason why a check was skipped."""

    def evaluate(self, inputs: Inputs, convert: Converter | None, mode: Mode) -> Any:
        """Return the outputs, computed inside `mode`. The backward pass belongs inside it too.

        If there is a `convert`, pass it to `clone_tensors` for all inputs, weights and buffers, in
        the same order at each call. Otherwise copy only what the computation may modify. Where
        `mode` is not a dispatch mode, zero the result of `torch.empty`, so that runs are equal.
        """
        raise NotImplementedError

    @override
    def run(self, inputs: Inputs) -> Any:
        return self._evaluate(inputs, None, contextlib.nullcontext())

    @override
    def run_precise(self, inputs: Inputs) -> PreciseOutputs[Any]:
        mode = Float64Mode()
        try:
            outputs = self._evaluate_in_float64(inputs, mode)
        except CheckSkippedError as error:
            raise NoReferenceError(str(error), has_narrow_floats=mode.has_narrow_floats) from None
        return PreciseOutputs(outputs, mode.has_narrow_floats)

    @override
    def run_perturbed(self, inputs: Inputs, seed: int) -> tuple[Any, Any]:
        mode, perturb = Float64Mode(), Perturbation(seed)
        return (
            self._evaluate(inputs, Perturbation(seed), contextlib.nullcontext()),
            self._evaluate(inputs, lambda flat: mode.widen(perturb(flat)), mode),
        )

    @override
    def run_alternatives(self, inputs: Inputs, actual: Any) -> Iterator[Any]:
        precise = OperandRecorder()
        with contextlib.suppress(CheckSkippedError):  # Ties need no float64.
            self._evaluate(inputs, precise.widen, precise)
        for sign in 1, -1:
            mode = AlternativeMode(precise, sign)
            outputs = take_snapshot(self._evaluate(inputs, None, mode))
            for selection in mode.selections:
                _restore_invalid_rows(outputs, actual, selection)
            yield outputs

    @override
    def trace_values(self, inputs: Inputs) -> list[TracedValue]:
        tracer = CallTracer()
        self._evaluate(inputs, None, tracer)
        return tracer.values

    def _evaluate_in_float64(self, inputs: Inputs, mode: Float64Mode) -> Any:
        """Widen all weights at once if they fit in memory, and otherwise one operator's at a time.

        Without copies in float64, a value that is written to an input is rounded to its type.
        """
        with contextlib.suppress(InsufficientMemoryError):
            return self._evaluate(inputs, mode.widen, mode)
        return self._evaluate(inputs, None, mode)

    def _evaluate(self, inputs: Inputs, convert: Converter | None, mode: Mode) -> Any:
        with self.skip_on_exception():
            return self.evaluate(inputs, convert, mode)

    @contextlib.contextmanager
    def skip_on_exception(self) -> Iterator[None]:
        """Make an exception in the block skip the check, because the compiler did not cause it."""
        try:
            yield
        except CheckSkippedError:
            raise
        except Exception as error:
            reraise_interruption(error)
            raise CheckSkippedError(f"{self.subject} raises {summarize_exception(error)}") from None


def _restore_invalid_rows(outputs: Any, actual: Any, selection: Selection) -> None:
    """Where `outputs` holds the indices of `selection`, excuse only the rows that are real ties.

    A row in which the indices of `actual` select other values gets its original indices back.
    """
    indices = selection.indices.cpu().numpy()
    actual_arrays = flatten_arrays(take_snapshot(actual, copy=False))
    for path, array in flatten_arrays(outputs).items():
        other = actual_arrays.get(path)
        is_comparable = other is not None and other.shape == array.shape == indices.shape
        if is_comparable and array.dtype == indices.dtype and (array == indices).all():
            device = selection.indices.device
            is_valid = selection.find_valid_rows(torch.tensor(other, device=device))
            restored = torch.where(is_valid, selection.indices, selection.original_indices)
            array[...] = restored.cpu().numpy()
