"""What the user's `outputs()` returned at one moment, as a program of the engine."""

import copy
import pprint
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, override

import attrs

from diagnostics.checking.comparison.values import (
    ArraySnapshot,
    TupleSnapshot,
    get_children,
    take_snapshot,
)
from diagnostics.checking.comparison.verdicts import (
    Aspect,
    Field,
    Inconclusive,
    Match,
    Mismatch,
    Verdict,
)
from diagnostics.checking.errors import CheckSkippedError, ProgramError
from diagnostics.checking.programs import Program
from diagnostics.core.dispatch import format_type_name
from diagnostics.core.hooks import create_violation
from diagnostics.core.state import suspend_recording
from diagnostics.core.text import summarize_exception
from diagnostics.interruptions import reraise_interruption

type Same = Callable[[Any, Any], object]

# These are true whatever they hold, as `[False]` and `(False, "why")` are.
_ALWAYS_TRUE_TYPES = (list, tuple, dict, set, str, Iterator, Awaitable)


@attrs.frozen(eq=False)
class Evaluation(Program[None, Any]):
    """A copy of the outputs, or the reason why there are none. The IR itself is not retained."""

    outputs: Any = None
    error: CheckSkippedError | None = None

    @override
    def run(self, inputs: None) -> Any:
        if self.error is not None:
            raise copy.copy(self.error)
        return self.outputs

    def save(self, path: Path) -> None:
        """Write every value, or the error, as text."""
        text = pprint.pformat(_to_builtins(self.outputs), sort_dicts=False)
        if self.error is not None:
            text = getattr(self.error, "details", "") or str(self.error)
        path.write_text(f"{text}\n", "utf-8", "backslashreplace")


def evaluate_outputs(function: Callable[[], object], *, preserves_types: bool) -> Evaluation:
    """Call `function` and copy its result. With `preserves_types`, for the user's `same`, the copy
    has the original types.
    """
    try:
        with suspend_recording():
            outputs = function()
    except (RecursionError, MemoryError) as error:  # These say nothing about the program.
        return Evaluation(error=CheckSkippedError(f"outputs() raised {summarize_exception(error)}"))
    except Exception as error:
        cause, details = create_violation(error)
        return Evaluation(error=ProgramError(f"raises {cause}", details=details))
    try:
        return Evaluation(_copy_with_types(outputs) if preserves_types else take_snapshot(outputs))
    except CheckSkippedError as error:
        return Evaluation(error=error.with_traceback(None))
    except Exception as error:
        reraise_interruption(error)
        reason = f"the outputs cannot be copied: {summarize_exception(error)}"
        return Evaluation(error=CheckSkippedError(reason))


def call_same(same: Same, expected: Any, actual: Any) -> Verdict:
    """Return the verdict of the user's `same`."""
    try:
        with suspend_recording():  # It gets copies, because it may sort them in place.
            is_same = same(_copy_with_types(expected), _copy_with_types(actual))
        if is_same is None or is_same is NotImplemented or isinstance(is_same, _ALWAYS_TRUE_TYPES):
            if isinstance(is_same, Coroutine):
                is_same.close()  # Otherwise Python warns the host that it was never awaited.
            description = None if is_same is None else format_type_name(is_same)
            return Inconclusive(f"same() returned {description}, and not True or False")
        if is_same:
            return Match(max_difference=None, error=None, threshold=None)
    except Exception as error:
        reraise_interruption(error)
        return Inconclusive(f"same() raised {summarize_exception(error)}")
    return Mismatch(Aspect.EQUIVALENCE, (), expected, actual)


def _copy_with_types(outputs: Any) -> Any:
    if type(outputs) in (list, tuple):
        return type(outputs)(map(_copy_with_types, outputs))
    if type(outputs) is dict:
        return {key: _copy_with_types(value) for key, value in outputs.items()}
    if (torch := sys.modules.get("torch")) is not None and isinstance(outputs, torch.Tensor):
        return outputs.detach().clone()  # `deepcopy` rejects a tensor with a gradient function.
    return copy.deepcopy(outputs)


def _to_builtins(snapshot: Any) -> Any:
    if isinstance(snapshot, ArraySnapshot):
        values = snapshot.values.astype(object)
        if snapshot.mask is not None:
            values[snapshot.mask] = None
        return values.tolist()
    if isinstance(snapshot, TupleSnapshot):
        return dict(zip(snapshot.fields, map(_to_builtins, snapshot), strict=False))
    if type(snapshot) in (list, tuple):
        return type(snapshot)(map(_to_builtins, snapshot))
    if isinstance(snapshot, list | tuple) or (children := get_children(snapshot)) is None:
        return snapshot
    return {
        key.name if isinstance(key, Field) else key: _to_builtins(value)
        for key, value in children.items()
    }
