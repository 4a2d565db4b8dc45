"""Edits a model to round float16 as ONNX defines it, or to have slightly different weights."""

import mmap
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto

from diagnostics.checking import WIDE_FLOATS
from diagnostics.integrations.onnx.protos import (
    get_extent,
    iter_subgraphs,
    iter_tensors,
    replace_nodes,
)

NARROW_FLOAT_TYPES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
_CHUNK_ELEMENTS = 1 << 20
_MAX_SETTING_ELEMENTS = 8


def add_float16_rounding(model: ModelProto) -> ModelProto:
    """Return `model` with each float16 value rounded, so that an overflow is not hidden.

    onnxruntime computes a chain of float16 nodes in float32. It has a float16 kernel for
    `Identity`, and does not remove two of those in a row.
    """
    model = onnx.shape_inference.infer_shapes(model)
    _round_after_each_node(model.graph)
    return model


def compute_weight_checksums(
    model: ModelProto, read_tensor: Callable[[TensorProto], bytes]
) -> dict[int, tuple[int, int]]:
    """Return a checksum of each 16-bit weight, by its index in `iter_tensors`.

    It ignores the order of the elements, because transposing a weight does not round it again.
    """
    checksums = {}
    for index, tensor in enumerate(iter_tensors(model)):
        if tensor.data_type in NARROW_FLOAT_TYPES and _is_weight(tensor):
            data = read_tensor(tensor)
            checksums[index] = len(data), int(np.frombuffer(data, np.uint16).sum(dtype=np.uint64))
    return checksums


def perturb_weights(
    model: ModelProto, weights: mmap.mmap | None, seed: int, indexes: Collection[int] | None
) -> None:
    """Randomize the last bit of the float weights, by editing `model` and `weights` in place.

    `indexes` selects tensors by their position in `iter_tensors`. None selects all.
    """
    generator, perturbed_extents = np.random.default_rng(seed), set()
    for index, tensor in enumerate(iter_tensors(model)):
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        is_selected = indexes is None or index in indexes
        if not (is_selected and dtype.name in WIDE_FLOATS and _is_weight(tensor)):
            continue
        if weights is None or not tensor.external_data:
            tensor.raw_data = perturb_array(
                np.frombuffer(tensor.raw_data, dtype), generator
            ).tobytes()
        elif (extent := get_extent(tensor)) not in perturbed_extents:
            perturbed_extents.add(extent)
            array = np.frombuffer(weights, dtype, extent[1] // dtype.itemsize, extent[0])
            for start in range(0, array.size, _CHUNK_ELEMENTS):
                chunk = array[start : start + _CHUNK_ELEMENTS]
                chunk[:] = perturb_array(chunk, generator)


def perturb_array(value: Any, generator: np.random.Generator) -> Any:
    """Return `value` with a random last bit in each finite nonzero float. Other types are
    unchanged.
    """
    if not isinstance(value, np.ndarray) or value.dtype.name not in WIDE_FLOATS:
        return value
    bits = value.view(f"u{value.itemsize}")
    flips = generator.integers(0, 2, value.shape, np.uint8) & np.isfinite(value) & (value != 0)
    return np.asarray(bits ^ flips).view(value.dtype)


def _is_weight(tensor: TensorProto) -> bool:
    """Return False for a scalar or a short list, which is a setting such as an epsilon."""
    return len(tensor.dims) > 1 or sum(tensor.dims) > _MAX_SETTING_ELEMENTS


def _round_after_each_node(graph: GraphProto) -> None:
    """Insert two `Identity` nodes after each float16 value of `graph` and its subgraphs."""
    float16_names = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    nodes = []
    for node in graph.node:
        for subgraph in iter_subgraphs(node):
            _round_after_each_node(subgraph)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in float16_names and node.op_type != "Constant":
                node.output[index] = computed = f"{name}/computed"
                nodes.append(onnx.helper.make_node("Identity", [computed], [f"{name}/rounded"]))
                nodes.append(onnx.helper.make_node("Identity", [f"{name}/rounded"], [name]))
    replace_nodes(graph, nodes)
