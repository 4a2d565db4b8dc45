"""Reads the user's input files: `.npz` archives and ONNX test data directories."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload, override

from diagnostics.interruptions import reraise_interruption

_NPZ_HINT = "write it with numpy.savez(FILE, name=array, ...)"


class OrderedInputs(dict[str, Any]):
    """Arrays in the order of the model's inputs, whose names may be missing or another model's."""


class InputFiles(Sequence[Mapping[str, Any]]):
    """One set of inputs for each path.

    Each is read at first use, since the program may have to set numpy up before it is imported.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._display_names = [os.fspath(path) for path in paths]
        self._paths = [Path(path).absolute() for path in self._display_names]
        self._sets: dict[int, Mapping[str, Any]] = {}

    def validate(self) -> None:
        """Read every file now. Raises `ValueError` with the path of an invalid one."""
        self[:]

    @override
    def __len__(self) -> int:
        return len(self._paths)

    @overload
    def __getitem__(self, index: int) -> Mapping[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[Mapping[str, Any]]: ...
    @override
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[item_index] for item_index in range(len(self))[index]]
        if index not in self._sets:
            self._sets[index] = _read_input_set(self._paths[index], self._display_names[index])
        return self._sets[index]


def _read_input_set(path: Path, name: str) -> Mapping[str, Any]:
    """Read the archive or directory at `path`, which error messages call `name`."""
    try:
        return _read_directory(path, name) if path.is_dir() else _read_archive(path, name)
    except ImportError as error:
        raise ValueError(
            f"{name}: reading it needs {error.name} (pip install {error.name})"
        ) from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise ValueError(f"{name}: {error.strerror}") from None


def _read_archive(path: Path, name: str) -> dict[str, Any]:
    with path.open("rb") as file:
        import numpy

        try:
            with numpy.lib.npyio.NpzFile(file) as archive:
                arrays = dict(archive)
        except Exception as error:  # zipfile, zlib and numpy raise unrelated types.
            reraise_interruption(error)
            raise ValueError(f"{name}: not an .npz file of arrays: {error} ({_NPZ_HINT})") from None
    non_array_keys = [key for key, array in arrays.items() if not hasattr(array, "dtype")]
    if non_array_keys or not arrays:
        cause = f"the entry '{non_array_keys[0]}'" if non_array_keys else "an empty archive"
        raise ValueError(f"{name}: expected arrays, got {cause} ({_NPZ_HINT})")
    return arrays


def _read_directory(directory: Path, name: str) -> OrderedInputs:
    """Read an ONNX test data directory, which has one tensor in each `input_N.pb`."""
    input_count = sum(
        bool(re.fullmatch(r"input_\d+\.pb", file_name)) for file_name in os.listdir(directory)
    )
    if not input_count:
        expected = "an ONNX test_data_set_N directory or an .npz file"
        raise ValueError(f"{name}: expected {expected}, got a directory without input_0.pb")
    import onnx

    inputs = OrderedInputs()
    for index in range(input_count):
        path = directory / f"input_{index}.pb"
        display_name = os.path.join(name, path.name)
        if not path.is_file():
            raise ValueError(
                f"{display_name}: file not found, although one with a higher index exists"
            )
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            array = onnx.numpy_helper.to_array(tensor, os.fspath(directory))
        except Exception as error:  # protobuf, onnx and numpy raise unrelated types.
            reraise_interruption(error)
            raise ValueError(f"{display_name}: not an ONNX tensor: {error}") from None
        inputs[tensor.name if tensor.name and tensor.name not in inputs else path.stem] = array
    return inputs
