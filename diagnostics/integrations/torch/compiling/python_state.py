"""The values that Python code can reach, each labelled with an expression that reads it."""

import collections
import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from diagnostics.instrumentation import is_user_file
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling.graph_call import is_copyable_tensor
from diagnostics.integrations.torch.compiling.observation import compute_checksums
from diagnostics.integrations.torch.references import (
    is_user_class,
    iter_class_members,
    iter_variables,
)

ABSENT = "<absent>"

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None))
_MAX_VALUES = 50_000
_MAX_CONTAINER_LENGTH = 2000
_MAX_CHECKSUM_BYTES = 2**16
_OPAQUE_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "diagnostics"}

type _Children = Iterator[tuple[str, Any]]


class PythonState:
    """The tensors, arrays and scalars that are reachable from `roots`, by label.

    An opaque object is represented by its type name. With `follows_code`, the traversal includes
    modules, and the variables of the user's functions.
    """

    def __init__(self, roots: Mapping[str, Any], follows_code: bool = True) -> None:
        self.values: dict[str, Any] = {}
        self.has_omitted_calls = False
        """Whether it has a function that Dynamo, by design, calls more or less often."""
        self.modules: list[torch.nn.Module] = []
        self._follows_code = follows_code
        visited: dict[int, object] = {}
        queue = collections.deque(roots.items())
        while queue and len(self.values) + len(visited) < _MAX_VALUES:
            label, value = queue.popleft()
            if type(value) in _SCALAR_TYPES or _is_array(value):
                self.values.setdefault(label, value)
                if follows_code and is_copyable_tensor(value) and value.is_leaf:
                    queue.extend([(f"{label}.grad", value.grad)] * (value.grad is not None))
            elif id(value) not in visited:
                visited[id(value)] = value
                queue.extend(self._get_children(label, value))

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {label: value for label, value in self.values.items() if is_copyable_tensor(value)}

    def compute_fingerprints(self) -> dict[str, object]:
        """Return the fingerprint of each value, by label."""
        return {label: get_fingerprint(value) for label, value in self.values.items()}

    def _get_children(self, label: str, value: Any) -> _Children:
        if isinstance(value, Mapping):
            for key, child in itertools.islice(value.items(), _MAX_CONTAINER_LENGTH):
                if type(key) in _SCALAR_TYPES:
                    yield f"{label}[{key!r}]", child
        elif isinstance(value, list | tuple | collections.deque):
            yield from [(f"len({label})", len(value))] * self._follows_code
            for index, child in enumerate(itertools.islice(value, _MAX_CONTAINER_LENGTH)):
                yield f"{label}[{index}]", child
        elif isinstance(value, set | frozenset):
            yield label, repr(sorted(repr(item) for item in value if type(item) in _SCALAR_TYPES))
        elif isinstance(value, torch.nn.Module | type) or inspect.isroutine(value):
            if self._follows_code:
                if isinstance(value, torch.nn.Module):
                    self.modules.append(value)
                else:
                    self.has_omitted_calls |= _is_call_omitted(value)
                yield from _get_code_children(label, value)
        elif isinstance(value, torch.optim.Optimizer):  # Dynamo changes the form of its state.
            for index, group in enumerate(value.param_groups):
                yield f"{label}.param_groups[{index}]['params']", group["params"]
        elif isinstance(value, functools.partial):
            yield from {f"{label}.func": value.func, f"{label}.args": value.args}.items()
        else:
            yield from _get_attributes(label, value)


def get_fingerprint(value: Any) -> object:
    """Return a comparable object that changes when `value` is replaced or modified."""
    if is_copyable_tensor(value):
        is_small = value.is_cpu and value.nbytes <= _MAX_CHECKSUM_BYTES
        checksums = compute_checksums([value], [0] * is_small)
        return id(value), _compat.get_version(value), checksums
    if _is_array(value):
        return id(value), value.tobytes() if value.nbytes <= _MAX_CHECKSUM_BYTES else None
    return type(value), value if value == value else "NaN"


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return value.dtype.kind in "biufc"
    return is_copyable_tensor(value)


def _is_call_omitted(function: Any) -> bool:
    """Return whether compiled code skips calls of the user's `function` by design.

    Dynamo traces through `lru_cache`, and calls a constant function only while it traces.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType) or not is_user_file(code.co_filename):
        return False
    return hasattr(function, "cache_info") or _compat.is_call_omitted(function)


def _get_attributes(label: str, value: Any) -> _Children:
    """Yield the attributes of `value` with their labels.

    The private attributes of a library's object are omitted: they are caches, which Dynamo may not
    fill.
    """
    cls = type(value)
    is_user_defined = is_user_class(cls)
    is_record = dataclasses.is_dataclass(cls) or isinstance(value, SimpleNamespace)
    is_opaque = cls.__module__.partition(".")[0] in _OPAQUE_PACKAGES and not is_user_defined
    if isinstance(value, ModuleType | torch.Tensor) or (
        is_opaque and not is_record and not isinstance(value, torch.nn.Module)
    ):
        yield label, f"<{cls.__name__}>"
        return
    attributes = dict(vars(value)) if cls.__dictoffset__ else {}
    if dataclasses.is_dataclass(cls):
        attributes |= {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)
        }
    for name, child in attributes.items():
        is_internal = "dynamo" in name or name in _compat.get_module_internals()
        if not is_internal and (is_user_defined or not name.startswith("_")):
            yield f"{label}.{name}", child
    if is_user_defined:
        yield cls.__name__, cls


def _get_code_children(label: str, value: Any) -> _Children:
    """Yield the labelled values that the module, class or function `value` refers to."""
    if isinstance(value, torch.nn.Module):
        yield from _get_attributes(label, value)
        for name, child in _compat.get_module_members(value).items():
            yield f"{label}.{name}", child
    elif isinstance(value, type):
        yield from iter_class_members(value)
    elif isinstance(value, MethodType):
        yield from {"self": value.__self__, label: value.__func__}.items()
    elif isinstance(value, FunctionType) and is_user_file(value.__code__.co_filename):
        yield from iter_variables(value, includes_assigned=True)
    elif (wrapped := getattr(value, "__wrapped__", None)) is not None:
        yield label, wrapped
