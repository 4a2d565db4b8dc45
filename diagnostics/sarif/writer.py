"""Serialization of a log as UTF-8 JSON with one result per line, for `grep` and `diff`."""

import builtins
import enum
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from diagnostics.sarif.errors import Problem, create_problem, quote
from diagnostics.sarif.io import DEPTH_LIMIT_MESSAGE, MAX_DEPTH
from diagnostics.sarif.types import Json, JsonPath

_LINES_PER_CHUNK = 1000
_MAX_INTEGER = 2**63 - 1
_MAX_VALUE_DEPTH = 32
# The objects that contain the long arrays. Each of their members starts a new line.
_MULTILINE_KEYS = {"tool", "driver", "properties", "diagnostics"}
# Not every `Mapping`: `os.environ` is one, and custom mappings would run arbitrary code.
_MAPPING_TYPES: Any = dict | MappingProxyType | getattr(builtins, "frozendict", dict)
_SURROGATE = "[\ud800-\udfff]"

# The standard library's encoder, because the faster ones crash when memory runs out.
_create_encoder = functools.partial(
    json.JSONEncoder, ensure_ascii=False, check_circular=False, separators=(",", ":")
)
_ENCODER, _SORTING_ENCODER = _create_encoder(), _create_encoder(sort_keys=True)


class EncodedItems(list[bytes]):
    """An array whose items are already encoded as JSON. Only `encode_log` accepts it."""


def encode_log(log: Json) -> Iterator[bytes]:
    """Yield the JSON of `log` in chunks, so that no second copy of it is in memory.

    An array with one item per line, such as `results` or `passes`, may be an iterator or
    `EncodedItems`. Members are evaluated in order.
    """
    yield from _encode_members(log, b"\n")
    yield b"\n"


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Return `value` as single-line JSON, with lone surrogates escaped by `escape_surrogates`."""
    return encode_json_text(_SORTING_ENCODER.encode(value) if sort_keys else format_json(value))


def format_json(value: Any) -> str:
    """Return `value` as single-line JSON text, which may have lone surrogates."""
    return _ENCODER.encode(value)


def encode_json_text(text: str) -> bytes:
    """Return the JSON `text` as UTF-8, with lone surrogates escaped by `escape_surrogates`."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return re.sub(_SURROGATE, lambda match: "\\" + escape_surrogates(match[0]), text).encode()


def _encode_members(owner: Json, newline: bytes) -> Iterator[bytes]:
    inner_newline, is_log = newline + b"  ", newline == b"\n"
    yield b"{"
    for position, (key, value) in enumerate(owner.items()):
        yield b"," * bool(position) + inner_newline + encode_json(key) + b": "
        if key in _MULTILINE_KEYS and isinstance(value, dict) and value:
            yield from _encode_members(value, inner_newline)
        elif key == "runs" and is_log and value:
            for index, run in enumerate(value):
                yield b", " if index else b"["
                yield from _encode_members(run, inner_newline)
            yield b"]"
        elif isinstance(value, list | Iterator):
            yield from _encode_items(value, inner_newline)
        else:
            yield encode_json(value)
    yield newline + b"}"


def _encode_items(items: Iterable[Any], newline: bytes) -> Iterator[bytes]:
    lines = iter(items) if isinstance(items, EncodedItems) else map(encode_json, items)
    inner_newline, prefix = newline + b"  ", b"["
    while chunk := list(itertools.islice(lines, _LINES_PER_CHUNK)):
        yield prefix + inner_newline + (b"," + inner_newline).join(chunk)
        prefix = b","
    yield b"[]" if prefix == b"[" else newline + b"]"


def find_unencodable(container: Json | list[Any], json_path: JsonPath = ()) -> Iterator[Problem]:
    """Yield a problem for each key or value in `container` that is not JSON serializable."""
    if len(json_path) >= MAX_DEPTH:
        yield create_problem(json_path, DEPTH_LIMIT_MESSAGE)
        return
    is_object = isinstance(container, dict)
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if is_object and not (isinstance(key, str) and _is_valid_unicode(key)):
            yield create_problem(json_path, f"the key {quote(key)} is not a valid string")
        elif isinstance(value, dict | list):
            yield from find_unencodable(value, (*json_path, key))
        elif not _is_scalar(value):
            yield create_problem((*json_path, key), f"{quote(value)} is not JSON serializable")


def _is_scalar(value: Any) -> bool:
    if isinstance(value, str):
        return _is_valid_unicode(value)
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, int)


def _is_valid_unicode(text: str) -> bool:
    """Return whether `text` has no lone surrogate."""
    return escape_surrogates(text) == text


def escape_surrogates(text: str) -> str:
    """Replace the lone surrogates in `text`, which UTF-8 cannot encode, with backslash escapes."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def to_json_value(
    value: Any, describe: Callable[[object], str], _ancestor_ids: tuple[int, ...] = ()
) -> Any:
    """Return a JSON-serializable copy of `value`. `describe` converts unsupported types to text.

    Non-finite floats and large integers become strings; cycles and deep nesting become "...".
    """
    if isinstance(value, enum.Enum):
        return to_json_value(value.value, describe, _ancestor_ids)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return escape_surrogates(str.__str__(value))
    if isinstance(value, int):
        return int(value) if abs(value) <= _MAX_INTEGER else _format_integer(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else float.__repr__(value)
    if not isinstance(value, _MAPPING_TYPES | list | tuple | set | frozenset):
        return escape_surrogates(describe(value))
    if id(value) in _ancestor_ids or len(_ancestor_ids) >= _MAX_VALUE_DEPTH:
        return "..."
    _ancestor_ids += (id(value),)
    if isinstance(value, _MAPPING_TYPES):
        return {
            str(to_json_value(key, describe, _ancestor_ids)): to_json_value(
                item, describe, _ancestor_ids
            )
            for key, item in list(value.items())
        }
    items = [to_json_value(item, describe, _ancestor_ids) for item in list(value)]
    return sorted(items, key=str) if isinstance(value, set | frozenset) else items


def escape_nested_surrogates(value: Any) -> Any:
    """Return a copy of the JSON `value` with `escape_surrogates` applied to every string."""
    if isinstance(value, str):
        return escape_surrogates(value)
    if isinstance(value, dict):
        return {
            escape_surrogates(key): escape_nested_surrogates(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [escape_nested_surrogates(item) for item in value]
    return value


def _format_integer(number: int) -> str:
    try:
        return int.__repr__(number)
    except ValueError:  # Python does not convert more than 4,300 decimal digits.
        return hex(number)
