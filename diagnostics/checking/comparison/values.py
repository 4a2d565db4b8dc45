"""Snapshots: a program's outputs, converted to the few forms that the comparison handles."""

import array
import collections
import dataclasses
import functools
import math
import sys
import types
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import attrs

from diagnostics.checking.comparison.verdicts import Field
from diagnostics.checking.errors import CheckSkippedError
from diagnostics.checking.isolation.memory import require_memory
from diagnostics.core.dispatch import format_type_name

_IMMUTABLE = (bool, int, float, complex, str, bytes, types.NoneType)
_BUILTIN_DTYPES = ("bool", "int64", "float64", "complex128")
# The measured peak of a comparison's temporary arrays. They are freed before the host continues, so
# they may take more of the free memory than a retained copy.
_BLOCKWISE_BYTES_PER_ELEMENT, _WHOLE_ARRAY_BYTES_PER_ELEMENT = 16, 56
_MAX_MEMORY_FRACTION = 0.75


@attrs.frozen(eq=False)
class ArraySnapshot:
    values: Any
    """A numpy array, of a wider type if numpy lacks `dtype`."""
    dtype: str
    mask: Any = None
    """For a masked array: true where there is no value."""


@attrs.frozen(eq=False)
class ObjectSnapshot:
    """A dataclass, a data frame or a similar object, as its fields."""

    type_name: str
    children: dict[Any, Any]
    """By `Field`, or for a table's columns by their labels."""


class TupleSnapshot(tuple[Any, ...]):
    """A named tuple. It may stand for a plain one, but not for one with other fields."""

    fields: tuple[str, ...]

    def __new__(cls, values: Iterable[Any], fields: Iterable[str] = ()) -> TupleSnapshot:
        snapshot = super().__new__(cls, values)
        snapshot.fields = tuple(fields)
        return snapshot


class NamedOutputs(dict[str, Any]):
    """The outputs of a graph. Callers take them by position too, so their order counts.

    A pass may rename them, or add further ones at the end.
    """


def take_snapshot(outputs: Any, *, copy: bool = True) -> Any:
    """Return `outputs` in the forms that `compare` takes. Raises `CheckSkippedError`.

    With `copy=False` the arrays may share memory with `outputs`, which must then stay unchanged.
    """
    if type(outputs) in _IMMUTABLE or isinstance(outputs, ArraySnapshot | ObjectSnapshot):
        return outputs
    convert = functools.partial(take_snapshot, copy=copy)
    if isinstance(outputs, Mapping):
        ordered = (NamedOutputs, collections.OrderedDict)
        mapping = next((cls for cls in ordered if isinstance(outputs, cls)), dict)
        return mapping((_normalize_key(key), convert(value)) for key, value in outputs.items())
    if isinstance(outputs, TupleSnapshot):
        return outputs
    if isinstance(outputs, tuple) and hasattr(outputs, "_fields"):
        return TupleSnapshot(map(convert, outputs), outputs._fields)
    if isinstance(outputs, list | tuple | array.array | collections.deque):
        return (tuple if isinstance(outputs, tuple) else list)(map(convert, outputs))
    if isinstance(outputs, bytearray | memoryview):
        return bytes(outputs)
    if (fields := _get_fields(outputs)) is not None:
        children = {Field(name): value for name, value in fields.items()} | _get_columns(outputs)
        children = {key: convert(value) for key, value in children.items()}
        return ObjectSnapshot(type(outputs).__name__, children)
    if _is_instance(outputs, "torch", "Tensor"):
        return _convert_tensor(outputs, copy)
    if _is_instance(outputs, "scipy.sparse", "sparray", "spmatrix"):
        return _convert_array(outputs.toarray(), copy)
    if _is_nullable(outputs):
        return _convert_nullable(outputs)
    if hasattr(outputs, "__array__"):
        return _convert_array(outputs, copy)
    duplicate = deepcopy(outputs)
    cls: Any = type(outputs)
    if cls.__eq__ is object.__eq__ and duplicate is not outputs:
        raise CheckSkippedError(
            f"outputs of type {format_type_name(outputs)} do not define __eq__ "
            "(pass same= to record_pass)"
        )
    return duplicate


def require_comparison_memory(element_count: int, *, is_blockwise: bool = True) -> None:
    """Raise `CheckSkippedError` unless the host can spare the memory to compare one array.

    The error ratio `is_blockwise`, and the other criteria are not.
    """
    item_size = _BLOCKWISE_BYTES_PER_ELEMENT if is_blockwise else _WHOLE_ARRAY_BYTES_PER_ELEMENT
    require_memory(item_size * element_count, None, _MAX_MEMORY_FRACTION)


def get_children(snapshot: Any) -> dict[Any, Any] | None:
    """Return the values in a container by path component, or None if `snapshot` is a leaf."""
    if isinstance(snapshot, ObjectSnapshot):
        return snapshot.children
    if isinstance(snapshot, list | tuple):
        return dict(enumerate(snapshot))
    return snapshot if isinstance(snapshot, dict) else None


def _normalize_key(key: object) -> Any:
    """Map every NaN `key` to one object, because a dict finds a NaN only by identity."""
    return math.nan if isinstance(key, float) and math.isnan(key) else key


def _is_instance(value: object, module: str, *classes: str) -> bool:
    """Like `isinstance` for `classes` of `module`, which is not imported for the test."""
    loaded_module = sys.modules.get(module)
    return isinstance(
        value,
        tuple(getattr(loaded_module, name) for name in classes if hasattr(loaded_module, name)),
    )


def _get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, attrs instance, namespace or table, or None for any other
    `value`.
    """
    if dataclasses.is_dataclass(type(value)):
        return {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.compare
        }
    if attrs.has(type(value)):
        return {
            field.name: getattr(value, field.name)
            for field in attrs.fields(type(value))
            if field.eq
        }
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    # One array of a whole table would drop the labels, and make floats of its integers.
    if _is_instance(value, "pandas", "Series"):
        return {"name": value.name, "index": value.index, "values": value.array}
    if _is_instance(value, "pandas", "DataFrame"):
        return {"columns": list(value.columns), "index": value.index}
    if _is_instance(value, "polars", "DataFrame"):
        return {"columns": value.columns, "to_dict()": value.to_dict(as_series=False)}
    if _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return {"column_names": value.column_names, "to_pydict()": value.to_pydict()}
    if _is_instance(value, "xarray", "DataArray"):
        coordinates = {name: coordinate.values for name, coordinate in value.coords.items()}
        return {"dims": value.dims, "coords": coordinates, "values": value.values}
    return None


def _get_columns(value: Any) -> dict[Any, Any]:
    if not _is_instance(value, "pandas", "DataFrame"):
        return {}
    labels = value.columns if value.columns.is_unique else range(len(value.columns))
    return {_normalize_key(label): value.iloc[:, index].array for index, label in enumerate(labels)}


def _is_nullable(value: Any) -> bool:
    """Return whether `value` is a nullable pandas integer column, which numpy makes floats of."""
    is_column = _is_instance(value, "pandas.arrays", "IntegerArray", "ArrowExtensionArray")
    is_column = is_column or _is_instance(value, "pandas", "Index")
    return is_column and hasattr(value.dtype, "na_value") and value.dtype.kind in "iu"


def _convert_nullable(column: Any) -> ArraySnapshot:
    values = column.to_numpy(f"{column.dtype.kind}8", copy=True, na_value=0)
    return ArraySnapshot(values, str(column.dtype), column.isna().copy())


def _convert_tensor(tensor: Any, copy: bool) -> Any:
    require_comparison_memory(tensor.numel())
    dtype = str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        return ArraySnapshot(tensor.dequantize().numpy(), dtype)
    tensor = tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return _wrap_array(tensor.numpy().copy() if copy else tensor.numpy(), dtype)


def _convert_array(source: Any, copy: bool) -> Any:
    import numpy

    is_masked = _is_instance(source, "numpy.ma", "MaskedArray")
    values = numpy.asarray(source).copy() if copy or is_masked else numpy.asarray(source)
    if values.dtype.names:
        return {name: _convert_array(source[name], copy) for name in values.dtype.names}
    if values.dtype.kind in "OSUT":
        return take_snapshot((source if is_masked else values).tolist())
    dtype = values.dtype.name
    if values.dtype.type.__module__ == "ml_dtypes":
        values = values.astype("float32" if "float" in dtype else "int8")
    if is_masked:
        mask = numpy.ma.getmaskarray(source).copy()
        values[mask] = 0
        return ArraySnapshot(values, dtype, mask)
    return _wrap_array(values, dtype)


def _wrap_array(values: Any, dtype: str) -> Any:
    is_builtin_number = not values.ndim and dtype in _BUILTIN_DTYPES
    return values.item() if is_builtin_number else ArraySnapshot(values, dtype)
