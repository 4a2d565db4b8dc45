"""Short summaries of the host's values, which never call the `repr` of an unknown type."""

import builtins
import enum
import itertools
import os
import types
from collections.abc import Callable, Iterable
from typing import Any

from diagnostics.core.dispatch import TypeDispatcher, format_type_name, get_display_name
from diagnostics.core.text import truncate_text
from diagnostics.credentials import (
    REDACTED,
    is_secret_key,
    may_be_secret,
    redact_prefix,
)
from diagnostics.interruptions import reraise_interruption

MAX_ITEMS = 10
MAX_DEPTH = 3
MAX_SUMMARY_LENGTH = 200

_MAX_SORTED_SET_SIZE = 100
_DICT_TYPES = dict, getattr(builtins, "frozendict", dict)
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}"}
_BRACKETS |= dict.fromkeys(_DICT_TYPES, "{}")


def _summarize_integer(value: int) -> str:
    bits = int.bit_length(value)
    return int.__repr__(value) if bits <= 256 else f"<int of {bits} bits>"


def _summarize_string(value: str) -> str:
    return repr(redact_prefix(str.__str__(value), MAX_SUMMARY_LENGTH))


def _summarize_container(value: Any, depth: int = 1, is_secret: bool = False) -> str:
    """Summarize a builtin container at nesting `depth`. With `is_secret`, redact its strings."""
    # Call the base class's methods, because a subclass may override them with arbitrary code.
    base: Any = next(base for base in _BRACKETS if isinstance(value, base))
    opening, closing = tuple(_BRACKETS[base])
    size = base.__len__(value)
    if not size:
        return repr(base())
    if depth > MAX_DEPTH:
        return f"{opening}...{closing}"
    items: Iterable[Any] = base.items(value) if base in _DICT_TYPES else base.__iter__(value)
    if base in (set, frozenset):  # Their order changes from run to run.
        if size > _MAX_SORTED_SET_SIZE:
            return f"{{... {size} items}}"
        items = sorted(items, key=lambda item: _summarize_item(item, depth, is_secret))
    fields = getattr(type(value), "_fields", ()) if base is tuple else ()  # Of a named tuple.
    summaries: list[str] = []
    remaining_length = MAX_SUMMARY_LENGTH
    for item in itertools.islice(items, MAX_ITEMS):
        if base in _DICT_TYPES:
            key, content = item
            content_summary = _summarize_item(content, depth, is_secret or is_secret_key(key))
            summaries.append(f"{_summarize_item(key, depth, False)}: {content_summary}")
        else:
            has_secret_name = len(summaries) < len(fields) and is_secret_key(fields[len(summaries)])
            summaries.append(_summarize_item(item, depth, is_secret or has_secret_name))
            # A header as a pair, or a command-line option followed by its value.
            is_secret = is_secret or (is_secret_key(item) and (size == 2 or item[:1] == "-"))
        remaining_length -= len(summaries[-1])
        if remaining_length < 0:
            break
    if size > len(summaries):
        summaries.append(f"... {size - len(summaries)} more")
    comma = "," if base is tuple and size == 1 else ""
    return f"{opening}{', '.join(summaries)}{comma}{closing}"


def _summarize_item(value: object, depth: int, is_secret: bool) -> str:
    if format_argument._get_handler(type(value)) is _summarize_container:
        return _summarize_container(value, depth + 1, is_secret)
    return REDACTED if is_secret and may_be_secret(value) else summarize_value(value)


def summarize_secret(value: object, fallback: Callable[[Any], str]) -> str:
    """Summarize `value`, whose name denotes a secret, with its strings redacted."""
    if may_be_secret(value):
        return REDACTED
    if issubclass(type(value), tuple(_BRACKETS)):
        return truncate_text(_summarize_container(value, is_secret=True), MAX_SUMMARY_LENGTH)
    return fallback(value)


_BUILTIN_SUMMARIZERS: list[tuple[Any, Callable[[Any], str]]] = [
    (enum.Enum, lambda member: f"{type(member).__name__}.{member.name}"),
    ((bool, types.NoneType, types.EllipsisType, range), repr),
    (int, _summarize_integer),
    (float, float.__repr__),
    (complex, complex.__repr__),
    (str, _summarize_string),
    ((bytes, bytearray), lambda data: f"<{len(data)} bytes>"),
    (tuple(_BRACKETS), _summarize_container),
    (os.PathLike, lambda path: _summarize_string(os.fsdecode(path))),
    (type, lambda cls: f"<class {get_display_name(cls)}>"),
    (
        (types.FunctionType, types.BuiltinFunctionType, types.MethodType),
        lambda function: f"<function {get_display_name(function)}>",
    ),
    (object, format_type_name),
]


def summarize_value(value: Any) -> str:
    """Like `format_argument`, but propagate an exception from a user's formatter."""
    cls = type(value)
    if cls in _fast_path_types and (
        len(value) < 12 or (len(value) < 40 and value.isidentifier())
        if cls is str
        else cls is not int or -(2**29) < value < 2**29
    ):
        return f"{value!r}"  # It is short, and its type has no registered formatter.
    text = format_argument._get_handler(cls)(value)
    if type(text) is str and len(text) <= MAX_SUMMARY_LENGTH:
        return text
    return truncate_text(str(text), MAX_SUMMARY_LENGTH)


class _FormatArgument(TypeDispatcher[str]):
    """Summarize `value` in at most 10 items, 3 nesting levels and 200 characters.

    It never calls the `repr` of an unknown type. To support a type, use `@format_argument.register`
    or define a `__diagnostic_repr__` method, which may return `NotImplemented` to fall back to the
    default. A string of 8 or more characters is redacted under a key such as `password` or
    `Authorization`.

    >>> format_argument({"shape": (1, 3), "weights": object()})
    "{'shape': (1, 3), 'weights': <object>}"
    """

    def __call__(self, value: object, /) -> str:
        try:
            return summarize_value(value)
        except Exception as error:
            reraise_interruption(error)
            return format_type_name(value)


format_argument = _FormatArgument(
    "__diagnostic_repr__", _BUILTIN_SUMMARIZERS, {str, int, float, bool, types.NoneType}
)

_fast_path_types = format_argument._fast_path_types


def format_named_value(name: object, value: object) -> str:
    """Return `value` if it is a string, or else its summary. A secret `name` redacts either."""

    def format_value(value: object) -> str:
        return value if isinstance(value, str) else format_argument(value)

    return summarize_secret(value, format_value) if is_secret_key(name) else format_value(value)
