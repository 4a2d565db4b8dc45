"""The values that the user's functions and classes refer to, each with its name."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from diagnostics.instrumentation import is_user_file

_READING_OPCODES = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_ASSIGNING_OPCODES = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})


def is_user_class(cls: type) -> bool:
    return cls.__module__ == "__main__" or _is_user_module(sys.modules.get(cls.__module__))


def iter_class_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the functions and attributes that the user's classes among `cls` and its bases define.

    Python caches data under special names, as when an instance is first copied, so that is omitted.
    """
    for base in filter(is_user_class, cls.__mro__):
        for name, member in vars(base).items():
            if inspect.isroutine(member) or not name.startswith("__"):
                yield f"{base.__name__}.{name}", getattr(member, "__func__", member)


def get_closure_variables(function: FunctionType) -> dict[str, Any]:
    """Return the closure variables of `function` that are bound, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            variables[name] = cell.cell_contents
    return variables


def iter_variables(function: FunctionType, includes_assigned: bool) -> Iterator[tuple[str, Any]]:
    """Yield the closure variables of `function`, and the globals and module attributes it reads.

    With `includes_assigned`, the globals that it only assigns are yielded too.
    """
    yield from get_closure_variables(function).items()
    opcodes = _READING_OPCODES | _ASSIGNING_OPCODES if includes_assigned else _READING_OPCODES
    uses = _get_name_uses(function.__code__)
    for name in dict.fromkeys(name for name, opcode in uses if opcode in opcodes):
        if name in function.__globals__:
            yield name, (value := function.__globals__[name])
            if _is_user_module(value):
                keys = dict.fromkeys(key for key, _ in uses if key in vars(value))
                yield from ((f"{name}.{key}", vars(value)[key]) for key in keys)


def _is_user_module(value: object) -> bool:
    if not isinstance(value, ModuleType):
        return False
    path = vars(value).get("__file__")
    return value is sys.modules.get("__main__") or (isinstance(path, str) and is_user_file(path))


@functools.lru_cache(maxsize=1024)
def _get_name_uses(code: CodeType) -> list[tuple[str, str]]:
    """Return each global or attribute name in `code` and its nested functions, with its opcode."""
    instructions = dis.get_instructions(code)
    uses = [(use.argval, use.opname) for use in instructions if use.opcode in dis.hasname]
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return uses + [use for constant in nested for use in _get_name_uses(constant)]
