"""Detects that a module has changed since its export, and is no longer a reference."""

import ctypes
import functools
import hashlib
import io
import os
import sys
import types
import zlib
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path

import torch

from diagnostics.instrumentation import is_user_file
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.modules import is_dense
from diagnostics.integrations.torch.references import iter_class_members, iter_variables

_MAX_DEPTH = 8  # Counted from the nearest submodule.
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.device)


class WeightHasher:
    """Hashes tensors by content, since a write through `.data` does not change their version.

    Each storage is read once, so use a new instance whenever the tensors may have changed.
    """

    def __init__(self) -> None:
        self._checksums: dict[int, int] = {}

    def hash_tensor(self, tensor: torch.Tensor) -> Hashable:
        if not is_dense(tensor):
            return id(tensor), _compat.get_version(tensor)
        if (key := _compat.get_storage_id(tensor)) not in self._checksums:
            storage = tensor.untyped_storage().cpu()  # type: ignore[no-untyped-call]
            data = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            self._checksums[key] = zlib.crc32(data)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._checksums[key], tensor.dtype, tensor.device, layout

    def hash_weights(self, weights: Mapping[str, object]) -> dict[str, Hashable]:
        tensors = {
            name: value for name, value in weights.items() if isinstance(value, torch.Tensor)
        }
        return {name: self.hash_tensor(tensor) for name, tensor in tensors.items()}


def get_file_path(source: object) -> Path | None:
    """Return the absolute path of a path or an open file, or None if it has none."""
    path = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return Path(path).absolute() if isinstance(path, str | os.PathLike) else None


def hash_file(source: object) -> bytes | None:
    """Return the digest of a path or an open file, or None if it cannot be read."""
    if isinstance(source, io.BytesIO):
        with source.getbuffer() as content:
            return hashlib.sha256(content).digest()
    if (path := get_file_path(source)) is None or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def hash_attributes(module: object) -> int:
    """Return a hash of the state of `module`, except its parameters, buffers and training flags.

    That covers its attributes and hooks, and the globals and closures of the user's functions.
    """
    return hash(tuple(_AttributeWalker().walk(module, 0)))


class _AttributeWalker:
    def __init__(self) -> None:
        self._hasher = WeightHasher()
        self._visited: dict[int, object] = {}

    def walk(self, value: object, depth: int) -> Iterator[Hashable]:
        """Yield a hashable summary of `value` and of each object that is reachable from it."""
        if isinstance(value, _SCALAR_TYPES):
            yield repr(value)
        elif isinstance(value, torch.nn.Parameter):
            yield value.shape
        elif isinstance(value, torch.Tensor):
            yield self._hasher.hash_tensor(value)
        elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            yield zlib.crc32(value.tobytes())
        else:
            yield id(value if isinstance(value, type | types.CodeType) else type(value))
            if id(value) not in self._visited and depth < _MAX_DEPTH:
                self._visited[id(value)] = value
                for child in _get_children(value):
                    is_submodule = isinstance(child, torch.nn.Module)
                    yield from self.walk(child, 0 if is_submodule else depth + 1)


def _get_children(value: object) -> list[object]:
    """Return the objects that `value` refers to and that may affect a module's outputs."""
    match value:
        case torch.nn.Module():
            attributes = _compat.get_module_attributes(value)
            return [type(value), *attributes, *attributes.values(), *value.children()]
        case dict():
            return [*value, *value.values()]
        case list() | tuple() | set() | frozenset():
            return list(value)
        case types.FunctionType():
            return _get_function_references(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.BuiltinFunctionType():
            return [value.__name__]
        case type():
            return [member for _, member in iter_class_members(value)]
        case types.ModuleType():
            return []
    package = type(value).__module__.partition(".")[0]
    # The standard library's objects, such as loggers, have state that changes no output.
    is_opaque = package in sys.stdlib_module_names - {"__main__", "argparse", "types", "enum"}
    return [] if is_opaque else [getattr(value, "__dict__", None)]


def _get_function_references(function: types.FunctionType) -> list[object]:
    """Return the code of `function`, and the defaults, closure and globals of a user's function."""
    code = function.__code__
    references: list[object] = [code, getattr(function, "__wrapped__", None)]
    if not is_user_file(code.co_filename):
        return references
    variables = (value for _, value in iter_variables(function, includes_assigned=False))
    return [*references, function.__defaults__, function.__kwdefaults__, *variables]
