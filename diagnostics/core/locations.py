"""`Location`, its immutable form, and `locate`, which finds the location of a host's object."""

__lazy_modules__ = ["inspect"]

import contextlib
import functools
import inspect
import itertools
import operator
import os
import re
import sys
import types
from collections.abc import Callable
from string.templatelib import Template
from typing import Any, NamedTuple

import attrs

from diagnostics.core.dispatch import (
    TypeDispatcher,
    evict_when_freed,
    format_type_name,
    get_display_name,
)
from diagnostics.core.notifications import (
    ExceptionGuard,
    Notify,
    create_bad_value_notification,
    ignore_notification,
)
from diagnostics.core.source_files import (
    get_source_line,
    get_source_lines,
    is_interactive_cell,
    is_internal_file,
    offset_to_column,
    resolve_code_path,
)
from diagnostics.core.text import to_text
from diagnostics.credentials import redact
from diagnostics.rules.builtin import BAD_VALUE, CALLBACK_FAILED

_MAX_CACHED_INSTRUCTIONS = 10_000


@attrs.define
class Location:
    """A location in a file, in the IR, or both. Every field is optional.

    `uri` is a URI or a path; a relative path starts at the source root. Lines and columns are
    1-based, columns count characters, and `end_column` is exclusive. `logical_name` names a node or
    a module, and `message` is a label that is displayed at the location.

    >>> Location("model.py", 12, start_column=16, end_column=30).line
    12
    """

    uri: str | os.PathLike[str] | None = None
    line: int | None = None
    message: str | Template | None = None
    start_column: int | None = None
    end_column: int | None = None
    snippet: str | None = None
    function: str | None = None
    end_line: int | None = attrs.field(default=None, kw_only=True)
    logical_name: str | None = attrs.field(default=None, kw_only=True)

    @staticmethod
    def from_offsets(
        uri: str | os.PathLike[str],
        start: int,
        end: int,
        message: str | Template | None = None,
        *,
        source: str | bytes | None = None,
    ) -> Location:
        r"""Return the location from the 0-based offset `start` up to, but excluding, `end`.

        The offsets count characters if `source` is a `str`, and bytes if it is `bytes`. Without
        `source`, they count bytes and the file is read. An explicit `source` is displayed even if
        the file does not exist.

        >>> span = Location.from_offsets("main.toy", 12, 13, source="a = 1\nb = a+oops\n")
        >>> span.line, span.start_column, span.end_column
        (2, 7, 8)
        """
        from diagnostics.core.offsets import find_span

        location = Location(uri, message=message)
        if (span := find_span(freeze_location(location).uri, start, end, source)) is not None:
            location.line, location.start_column, last_line, location.end_column, lines = span
            location.end_line = None if last_line == location.line else last_line
            location.snippet = None if lines is None else SourceLines(lines)
        return location


class SourceLines(str):
    """A snippet that has the complete lines of its location, and takes precedence over the file."""

    __slots__ = ()


class FrozenLocation(NamedTuple):
    """An immutable, hashable `Location` whose fields are normalized to valid values.

    Records store these, so that a second report from the same line allocates no location. Only the
    code that creates or saves records uses them; all other code uses `Location`.
    """

    uri: str | None = None
    line: int | None = None
    message: str | None = None
    start_column: int | None = None
    end_column: int | None = None
    snippet: str | None = None
    function: str | None = None
    end_line: int | None = None
    logical_name: str | None = None

    def redact_credentials(self) -> FrozenLocation:
        """Return the location without credentials in its text. Snippet columns are preserved."""
        if not (self.message or self.snippet or self.logical_name):
            uri = self.uri and redact(self.uri)
            return self if uri is self.uri else self._replace(uri=uri)
        snippet = self.snippet and type(self.snippet)(redact(self.snippet, preserve_columns=True))
        return self._replace(
            uri=self.uri and redact(self.uri),
            message=self.message and redact(self.message),
            snippet=snippet,
            logical_name=self.logical_name and redact(self.logical_name),
        )

    def to_location(self) -> Location:
        return Location(*self[:7], end_line=self.end_line, logical_name=self.logical_name)


EMPTY_LOCATION = FrozenLocation()


def freeze_location(location: Location) -> FrozenLocation:
    """Convert `location` to a `FrozenLocation`. An invalid field becomes None."""
    uri: Any = location.uri
    if type(uri) is not str:
        uri = _normalize_text(os.fsdecode(uri) if isinstance(uri, bytes | os.PathLike) else uri)
    # Most fields are None, for which the call is skipped.
    fields = (
        uri or None,
        None if location.line is None else _normalize_position(location.line),
        None if location.message is None else _normalize_text(location.message),
        None if location.start_column is None else _normalize_position(location.start_column),
        None if location.end_column is None else _normalize_position(location.end_column),
        None if location.snippet is None else _normalize_text(location.snippet),
        None if location.function is None else _normalize_text(location.function),
        None if location.end_line is None else _normalize_position(location.end_line),
        None if location.logical_name is None else _normalize_text(location.logical_name),
    )
    return tuple.__new__(FrozenLocation, fields)  # The generated `__new__` is a Python function.


def _normalize_text(value: object) -> str | None:
    if value is None or type(value) is SourceLines:
        return value
    return to_text(value) or None


def _normalize_position(value: Any) -> int | None:
    if type(value) is not int:
        try:
            value = int(value if type(value) is str else operator.index(value))
        except TypeError, ValueError:
            return None
    # The SARIF SDK reads lines and columns as 32-bit integers.
    return value if 1 <= value < 2**31 else None


# Keyed by the code's id, because hashing code is slow. The value retains the code, so that its id
# is not reused.
_instruction_cache: dict[tuple[int, int], tuple[FrozenLocation, types.CodeType]] = {}
# The locations of functions and classes by id, each with `locate`'s generation when it was cached.
_definition_cache: dict[int, tuple[FrozenLocation, int, object]] = {}


def get_instruction_location(code: types.CodeType, offset: int) -> FrozenLocation:
    """Return the source location of the instruction at `offset` in `code`. No frame is retained."""
    if cached := _instruction_cache.get((id(code), offset)):
        return cached[0]
    if len(_instruction_cache) >= _MAX_CACHED_INSTRUCTIONS:
        _instruction_cache.clear()
    location = _compute_instruction_location(code, offset)
    _instruction_cache[id(code), offset] = location, code
    return location


def _compute_instruction_location(code: types.CodeType, offset: int) -> FrozenLocation:
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, start, end = next(positions, (None, None, None, None))
    if not line:
        return _get_definition_location(code)
    filename = code.co_filename
    first_line, last_line = (
        get_source_line(filename, line),
        get_source_line(filename, end_line or line),
    )
    # Only a pseudo-file, such as a notebook cell, needs a snippet: a file is read when the log is
    # saved.
    snippet = first_line.strip() if filename.startswith("<") else None
    if first_line and is_interactive_cell(filename):
        line_numbers = range(line, (end_line or line) + 1)
        snippet = SourceLines(
            "".join(get_source_line(filename, line_number) for line_number in line_numbers)
        )
    return _get_definition_location(code)._replace(
        line=line,
        end_line=end_line if end_line != line else None,
        start_column=offset_to_column(first_line, start),
        end_column=offset_to_column(last_line, end),
        snippet=snippet or None,
    )


def _get_definition_location(code: types.CodeType) -> FrozenLocation:
    name = code.co_qualname.rpartition("<locals>.")[2]
    return FrozenLocation(resolve_code_path(code.co_filename), code.co_firstlineno, function=name)


def get_frame_location(frame: types.FrameType) -> Location:
    """Return the location of the expression that `frame` is executing."""
    return get_instruction_location(frame.f_code, frame.f_lasti).to_location()


def get_traceback_locations(exception: BaseException) -> list[Location]:
    """Return the host's frames in the traceback of `exception` alone, innermost first."""
    locations, entry = [], exception.__traceback__
    while entry is not None:
        if not is_internal_file(entry.tb_frame.f_code.co_filename):
            locations.append(get_instruction_location(entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    if isinstance(exception, SyntaxError):  # No frame executes the code that failed to compile.
        file, line = exception.filename, exception.lineno
        if (
            type(file) is str
            and "\0" not in file
            and type(line) is int
            and _normalize_position(line)
        ):
            locations.append(FrozenLocation(resolve_code_path(file), line))
    return [location.to_location() for location in reversed(locations)]


def _locate_function(function: Any) -> Location | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if isinstance(code := getattr(function, "__code__", None), types.CodeType):
        return _get_definition_location(code).to_location()
    return Location(function=get_display_name(function))


def _locate_class(cls: type) -> Location:
    """Find the `class` statement by a text search. `inspect` would slowly parse the whole file."""
    name = get_display_name(cls)
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__")
    methods = [member for member in vars(cls).values() if type(member) is types.FunctionType]
    codes = [
        method.__code__
        for method in methods
        if method.__code__.co_qualname.startswith(cls.__qualname__)
    ]
    file = file or next((code.co_filename for code in codes), None)
    if not isinstance(file, str):
        return Location(function=name)
    header = re.compile(rf"\s*class\s+{re.escape(cls.__name__)}\b")
    lines = enumerate(get_source_lines(file), 1)
    candidates = [
        line_number for line_number, line in lines if cls.__name__ in line and header.match(line)
    ]
    # The file may have several classes with this name. Select the last one above the methods of
    # `cls`.
    first_method_line = min((code.co_firstlineno for code in codes), default=0)
    line = max(
        (line_number for line_number in candidates if line_number < first_method_line),
        default=min(candidates, default=0),
    )
    return (
        Location(resolve_code_path(file), line, function=name) if line else Location(function=name)
    )


def _locate_exception(exception: BaseException) -> Location | None:
    return next(iter(get_traceback_locations(exception)), None)


def _locate_unsupported(value: object) -> None:
    return None


_FUNCTION_TYPES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    functools.partial,
)
_BUILTIN_LOCATORS: list[tuple[Any, Callable[[Any], Location | None]]] = [
    (Location, lambda location: location),
    (FrozenLocation, FrozenLocation.to_location),
    ((str, os.PathLike), Location),
    (_FUNCTION_TYPES, _locate_function),
    (type, _locate_class),
    (types.CodeType, lambda code: _get_definition_location(code).to_location()),
    (types.FrameType, get_frame_location),
    (BaseException, _locate_exception),
    (object, _locate_unsupported),
]


def find_location(value: object, notify: Notify) -> Location | None:
    """Like `locate`, but send a notification if `value` is unsupported or its locator raises."""
    if type(value) is Location or value is None:
        return value
    with ExceptionGuard(notify, CALLBACK_FAILED, f"Locating {format_type_name(value)}"):
        locator = locate._get_handler(type(value))
        location = locator(value)
        if locator is not _locate_unsupported and isinstance(location, Location | None):
            return location
        hint = "add a locator with locate.register"
        notify(
            create_bad_value_notification(
                f"locate() returned no Location for {format_type_name(value)} ({hint})"
            )
        )
    return None


def find_frozen_location(value: object, notify: Notify) -> FrozenLocation | None:
    """Like `find_location`, but return a `FrozenLocation`."""
    if type(value) is FrozenLocation:
        return value
    location = value if type(value) is Location else find_location(value, notify)
    try:
        return None if location is None else freeze_location(location)
    except Exception as error:
        ExceptionGuard(notify, BAD_VALUE, "Reading a Location").report_error(error)
        return None


def find_explicit_location(exception: BaseException, notify: Notify) -> Location | None:
    """Return the location that a custom locator gives `exception`, unless it is the raise site."""
    if locate._get_handler(type(exception)) is _locate_exception:
        return None
    frozen_location = find_frozen_location(exception, notify)
    location = None if frozen_location is None else frozen_location.to_location()
    return None if location in get_traceback_locations(exception)[:1] else location


def locate_or_use_caller(value: object, caller: types.FrameType, notify: Notify) -> FrozenLocation:
    """Return the location of `value` if it has a file, or else `caller`'s with `value`'s labels."""
    if type(value) is Location:
        value = explicit = find_frozen_location(value, notify)
        if explicit is not None and explicit.uri:
            return explicit
    elif (cached := _definition_cache.get(id(value))) is not None:
        location, generation, _ = cached
        if generation == locate._generation:
            return location
    return locate_or_use_default(
        value, get_instruction_location(caller.f_code, caller.f_lasti), notify
    )


def locate_or_use_default(value: object, default: FrozenLocation, notify: Notify) -> FrozenLocation:
    """Return the location of `value` if it has a file, or else `default` with `value`'s labels."""
    explicit = None if value is None else find_frozen_location(value, notify)
    if explicit is None:
        return default
    if not explicit.uri:
        return default._replace(message=explicit.message, logical_name=explicit.logical_name)
    if locate._get_handler(type(value)) in (_locate_function, _locate_class):
        with contextlib.suppress(TypeError):  # `value` does not support weak references.
            reference = evict_when_freed(value, _definition_cache)
            _definition_cache[id(value)] = explicit, locate._generation, reference
    return explicit


class _Locate(TypeDispatcher[Location | None]):
    """Return the `Location` of `value`, or None.

    It supports locations, paths, functions, classes, frames and exceptions. To support another
    type, use `@locate.register` or define a `__diagnostic_location__` method, which may return
    `NotImplemented` to fall back to the default.

    >>> locate("model.py").uri
    'model.py'
    """

    def __call__(self, value: object, /) -> Location | None:
        return find_location(value, ignore_notification)


locate: _Locate = _Locate("__diagnostic_location__", _BUILTIN_LOCATORS)
