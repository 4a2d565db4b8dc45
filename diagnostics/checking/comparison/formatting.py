"""Formats a mismatch as text. Nothing parses this text."""

from collections.abc import Sequence
from typing import Any

from diagnostics.checking.comparison.values import ArraySnapshot, ObjectSnapshot
from diagnostics.checking.comparison.verdicts import (
    Aspect,
    Criterion,
    Field,
    Mismatch,
    Position,
    ValuePath,
)
from diagnostics.core.dispatch import format_type_name
from diagnostics.core.text import truncate_text
from diagnostics.core.values import MAX_SUMMARY_LENGTH, format_argument
from diagnostics.interruptions import reraise_interruption

type Sides = tuple[str, str]

# How much of a long text is shown before and after its first differing index.
_LEADING_CONTEXT, _TRAILING_CONTEXT = 20, 40
_MAX_UNTRUNCATED_BYTES = 32
_MAX_DISPLAYED_KEYS = 5
_MAX_DISPLAYED_NAMES = 10


def format_mismatch(
    mismatch: Mismatch, subject: str | None = "output", sides: Sides | None = None
) -> str:
    """Return a clause such as `output['y'][0, 3] was 1.0 and is now 3.0 (off by 2)`.

    If `subject` is None, the first component of the path is the name of the value. `sides` names
    two programs that are not one program before and after a pass. With `("in torch", "in ONNX")`
    the clause is `output[0] is 1.0 in torch, but 3.0 in ONNX`.
    """
    if mismatch.aspect is Aspect.FAILURE:
        return f"the program {'now' if sides is None else sides[1]} {mismatch.actual.symptom}"
    expected, actual, details = _format_values(mismatch)
    if (error := mismatch.absolute_error) is not None:
        details.append(f"off by {format_argument(error) if type(error) is int else f'{error:.3g}'}")
    if mismatch.element_count > 1:
        details.append(f"{mismatch.mismatch_count:,} of {mismatch.element_count:,} values differ")
    name = format_path(mismatch.path, subject)
    if mismatch.aspect is Aspect.ORDER:
        name = f"the order of {name if mismatch.path else 'the outputs'}"
    text = f"{name} was {expected} and is now {actual}"
    if sides is not None:
        text = f"{name} is {expected} {sides[0]}, but {actual} {sides[1]}"
    return f"{text} ({'; '.join(details)})" if details else text


def format_criterion(mismatch: Mismatch) -> str | None:
    """Return a sentence with the measured error and the tolerance that it exceeds."""
    if (violation := mismatch.violation) is None:
        if mismatch.tolerance is not None:
            return f"Tolerance: {mismatch.tolerance:.3g} for this element."
        if mismatch.aspect is not Aspect.VALUE:
            return None
        return "Tolerance: none, because integers, text, NaN and infinity must match exactly."
    error, tolerance, scope = violation.error, violation.tolerance, violation.scope
    match violation.criterion:
        case Criterion.COSINE:
            return f"The cosine similarity of {scope} is {error:.3g}; the limit is {tolerance:g}."
        case Criterion.ERROR_RATIO:
            kind, unit = ("relative", violation.scale) if violation.scale else ("absolute", 1.0)
            return (
                f"Against a run in higher precision, the {kind} error of {scope} is "
                f"{error / unit:.3g}; the source's own rounding allows {tolerance / unit:.3g}."
            )
        case Criterion.USER_TOLERANCE:
            return f"Tolerance: {tolerance:.3g} for {scope}, from rtol and atol."
        case Criterion.DTYPE_TOLERANCE:
            return f"Tolerance: {tolerance:.3g} for {scope}, the default for its type."


def format_path(path: ValuePath, subject: str | None = "output") -> str:
    """Return `path` as Python would index the outputs: `output['logits'][0, 3]`."""

    def format_component(component: Any) -> str:
        if isinstance(component, Field):
            return f".{component.name}"
        if isinstance(component, Position):
            return str(list(component.indexes))
        return f"[{_format_value(component)}]"

    if subject is None:
        subject, path = (str(path[0]), path[1:]) if path else ("the result", path)
    return subject + "".join(map(format_component, path))


def format_list(names: Sequence[str], limit: int = _MAX_DISPLAYED_NAMES) -> str:
    """Return `a, b and c`, or `a, b and 7 more` if there are more than `limit` names."""
    *leading, last = names[:limit]
    if omitted_count := len(names) - len(leading) - 1:
        leading, last = [*leading, last], f"{omitted_count:,} more"
    return f"{', '.join(leading)} and {last}" if leading else last


def _format_values(mismatch: Mismatch) -> tuple[str, str, list[str]]:
    """Return the expected value, the actual value, and any details to show in parentheses."""
    expected_value, actual_value = mismatch.expected, mismatch.actual
    if mismatch.aspect is Aspect.TYPE:
        return _format_type(expected_value), _format_type(actual_value), []
    if mismatch.aspect is Aspect.KEYS:
        common = set(expected_value) & set(actual_value)
        if len(common) > _MAX_DISPLAYED_KEYS:  # A summary would be cut before the differing keys.
            expected_value, actual_value = (
                [key for key in keys if key not in common]
                for keys in (expected_value, actual_value)
            )
            details = ["other keys agree"]
            return (
                f"a dict with {_format_keys(expected_value)}",
                f"one with {_format_keys(actual_value)}",
                details,
            )
        return (
            f"a dict of {_format_keys(expected_value)}",
            f"a dict of {_format_keys(actual_value)}",
            [],
        )
    if mismatch.aspect is Aspect.EQUIVALENCE:
        return (
            _format_value(expected_value),
            _format_value(actual_value),
            ["same() says that they differ"],
        )
    if mismatch.aspect is Aspect.ORDER:
        return _format_keys(expected_value), _format_keys(actual_value), []
    if isinstance(expected_value, str | bytes) and type(expected_value) is type(actual_value):
        pairs = enumerate(zip(expected_value, actual_value, strict=False))
        index = next(
            (index for index, (a, b) in pairs if a != b),
            min(len(expected_value), len(actual_value)),
        )
        unit = "character" if isinstance(expected_value, str) else "byte"
        return (
            _format_excerpt(expected_value, index),
            _format_excerpt(actual_value, index),
            [f"from {unit} {index:,}"],
        )
    are_sets = isinstance(expected_value, set | frozenset) and isinstance(
        actual_value, set | frozenset
    )
    if are_sets and len(expected_value) > _MAX_DISPLAYED_KEYS:
        return (
            f"a set with {_format_value(expected_value - actual_value)}",
            f"one with {_format_value(actual_value - expected_value)}",
            [],
        )
    return _format_value(expected_value), _format_value(actual_value), []


def _format_keys(keys: Sequence[Any]) -> str:
    return format_argument([key.name if isinstance(key, Field) else key for key in keys])


def _format_excerpt(text: str | bytes, index: int) -> str:
    """Return the part of `text` around `index`, in hexadecimal if it is binary."""
    is_short = isinstance(text, bytes) and len(text) <= _MAX_UNTRUNCATED_BYTES
    start, end = 0 if is_short else max(index - _LEADING_CONTEXT, 0), index + _TRAILING_CONTEXT
    excerpt = text[start:end]
    formatted = repr(excerpt)
    if isinstance(excerpt, bytes) and not (excerpt.isascii() and excerpt.decode().isprintable()):
        formatted = f"0x{excerpt.hex()}"
    return "..." * bool(start) + formatted + "..." * (len(text) > end)


def _format_type(value: Any) -> str:
    if isinstance(value, ArraySnapshot):
        masked = "" if value.mask is None else "masked "
        return f"{masked}{value.dtype}{list(value.values.shape)}"
    if isinstance(value, ObjectSnapshot):
        return f"a {value.type_name}"
    if isinstance(value, list | tuple | dict):
        kind = next(cls.__name__ for cls in (list, tuple, dict) if isinstance(value, cls))
        return f"a {kind} of {len(value):,}"
    return "None" if value is None else f"{_format_value(value)} ({type(value).__name__})"


def _format_value(value: Any) -> str:
    """Format `value` for a mismatch. Unlike an argument summary, this may call its `repr`."""
    if isinstance(value, float | complex) or hasattr(value, "dtype"):
        return truncate_text(" ".join(str(value).split()).replace("nan", "NaN"), MAX_SUMMARY_LENGTH)
    if isinstance(value, bytes):
        return _format_excerpt(value, 0)
    summary = format_argument(value)
    cls: Any = type(value)
    if "<" not in summary or isinstance(value, str) or cls.__repr__ is object.__repr__:
        return summary
    try:
        text = hex(value) if isinstance(value, int) else repr(value)
    except Exception as error:
        reraise_interruption(error)
        return format_type_name(value)
    return truncate_text(" ".join(text.split()), MAX_SUMMARY_LENGTH)
