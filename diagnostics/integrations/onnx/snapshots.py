"""Immutable snapshots of a model, which no later pass can change.

`Model.clone` shares tensors and types, which passes edit in place. `ir.to_proto` renames the host's
tensors, copies every weight and is limited to 2 GB. So a snapshot is the serialized graph, and its
weights are external data in a temporary file, where each is written once for all snapshots.
"""

import collections
import gc
import hashlib
import mmap
import os
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from diagnostics.checking import CheckSkippedError, require_memory
from diagnostics.instrumentation import reraise_interruption, summarize_exception
from diagnostics.integrations.logging import suppress_logging
from diagnostics.integrations.onnx.execution import WEIGHTS_NAME, WORKER, release_sessions
from diagnostics.integrations.onnx.protos import (
    MAX_INLINE_BYTES,
    get_extent,
    iter_nodes,
    iter_tensors,
)

_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 24
_CHECKSUM_SAMPLE_COUNT = 4096
_MIN_BYTES_TO_COLLECT = 1 << 28


class Weights:
    """The file that holds the large tensors of related snapshots.

    The file is unlinked, so the system frees it however this process exits.
    """

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="diagnostics-onnx-")  # noqa: SIM115
        weakref.finalize(self, self.file.close).atexit = False
        self._key: Hashable = None
        self.size = 0
        self._offsets: dict[bytes, int] = {}
        self._checksums_and_offsets: weakref.WeakKeyDictionary[Any, tuple[object, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._writable_offsets: set[int] = set()

    def share_with_worker(self) -> Hashable:
        """Return the key of this file in the worker, which frees its sessions when this is
        collected.
        """
        if self._key is None:
            self._key = uuid.uuid4()
            weakref.finalize(self, WORKER.call_if_idle, release_sessions, self._key).atexit = False
        return self._key

    def get_digests(self) -> dict[int, bytes]:
        """Return the digest of the tensor at each offset."""
        return {offset: digest for digest, offset in self._offsets.items()}

    def store_tensor(self, tensor: Any) -> int:
        """Return the offset of the current contents of `tensor`, after writing them if they are
        new.
        """
        checksum = _compute_checksum(tensor)
        if (cached := self._checksums_and_offsets.get(tensor)) is None or cached[0] != checksum:
            cached = self._checksums_and_offsets[tensor] = checksum, self._write_tensor(tensor)
        if checksum is not None:
            self._writable_offsets.add(cached[1])
        return cached[1]

    def create_mapping(self) -> Any:
        """Return a copy-on-write mapping of the file, or None if the file is empty."""
        if self.size > _MIN_BYTES_TO_COLLECT:
            gc.collect()  # Frees the mappings of earlier models, which have reference cycles.
        if not self.size:
            return None
        return mmap.mmap(self.file.fileno(), self.size, access=mmap.ACCESS_COPY)

    def read(self, offset: int, length: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(length)

    def read_tensor(self, tensor: onnx.TensorProto) -> bytes:
        """Return the raw data of a snapshot's `tensor`, which is inline or in this file."""
        return self.read(*get_extent(tensor)) if tensor.external_data else tensor.raw_data

    def inline_tensors(self, tensors: Iterable[onnx.TensorProto]) -> None:
        """Copy the data of each of `tensors` that is in this file into that tensor."""
        for tensor in tensors:
            if tensor.external_data:
                tensor.raw_data = self.read_tensor(tensor)
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")

    def create_tensor(self, mapping: Any, stored: Any) -> Any:
        """Return an in-memory tensor that views the data of the external tensor `stored` in
        `mapping`.

        Passes would treat an external tensor differently from the host's original.
        """
        data = np.frombuffer(mapping, np.uint8, stored.length, stored.offset)
        data.flags.writeable = stored.offset in self._writable_offsets
        tensor: Any
        if stored.dtype.bitwidth < 8:
            tensor = ir.PackedTensor(data, stored.dtype, shape=stored.shape, name=stored.name)
        else:
            array = data.view(stored.dtype.numpy()).reshape(stored.shape.numpy())
            tensor = ir.Tensor(array, stored.dtype, name=stored.name)
        self._checksums_and_offsets[tensor] = _compute_checksum(tensor), stored.offset
        return tensor

    def _write_tensor(self, tensor: Any) -> int:
        """Append `tensor` to the file unless it is a duplicate, and return its offset."""
        start = self.file.seek(_align_offset(self.size))
        writer = _HashingWriter(self.file)
        tensor.tofile(writer)
        self.file.flush()
        offset = self._offsets.setdefault(writer.hash.digest(), start)
        if offset == start:  # Otherwise the next tensor overwrites this duplicate.
            self.size = self.file.tell()
        return offset


class Snapshot(NamedTuple):
    """A serialized model. Two snapshots with the same `Weights` are equal if their models were."""

    graph: bytes
    weights: Weights

    @classmethod
    def from_model(cls, model: Any, weights: Weights | None = None) -> Snapshot:
        """Take a snapshot of the `ir.Model`, and store its large tensors in `weights` or a new
        file.

        Raises `CheckSkippedError` if `model` is incomplete or its weights cannot be read.
        """
        try:
            weights = weights or Weights()
            return cls(_Serializer(weights).serialize_model(model).SerializeToString(), weights)
        except Exception as error:
            reraise_interruption(error)
            cause = summarize_exception(error.__cause__ or error)
            raise CheckSkippedError(f"the model could not be serialized: {cause}") from None

    def to_proto(self) -> Any:
        """Return a new `ModelProto`, whose large tensors are external data in `weights`."""
        return onnx.ModelProto.FromString(self.graph)

    def count_operators(self) -> collections.Counter[str]:
        """Return the number of nodes of each `op_type`, including subgraphs and functions."""
        return collections.Counter(node.op_type for node in iter_nodes(self.to_proto()))

    def with_proto(self, proto: Any) -> Snapshot:
        return Snapshot(proto.SerializeToString(), self.weights)

    def restore(self) -> Any:
        """Return a new `ir.Model` that shares no state with any other."""
        with suppress_logging("onnx_ir"):  # onnx-ir logs warnings for an invalid model.
            model = ir.serde.deserialize_model(self.to_proto())
        mapping = self.weights.create_mapping()

        def load_tensor(tensor: Any) -> Any:
            is_stored = isinstance(tensor, ir.ExternalTensor)
            return self.weights.create_tensor(mapping, tensor) if is_stored else tensor

        _replace_tensors(model, load_tensor)
        return model

    def save(self, path: Path) -> None:
        """Write the model to `path`, and its large tensors to `path` with the extension `.data`
        added.
        """
        proto = self.to_proto()
        external_tensors = [tensor for tensor in iter_tensors(proto) if tensor.external_data]
        if external_tensors:
            data_path = path.with_name(f"{path.name}.data")
            with data_path.open("wb") as data_file:
                for tensor in external_tensors:
                    offset, length = get_extent(tensor)
                    _set_external_data(
                        tensor,
                        data_path.name,
                        data_file.seek(_align_offset(data_file.tell())),
                        length,
                    )
                    for copied_size in range(0, length, _CHUNK_BYTES):
                        size = min(_CHUNK_BYTES, length - copied_size)
                        data_file.write(self.weights.read(offset + copied_size, size))
        path.write_bytes(proto.SerializeToString())


def load_snapshot(source: Any, weights: Weights | None = None, directory: str = "") -> Snapshot:
    """Return a snapshot of `source`: a `ModelProto`, its bytes or a path.

    `directory` holds the external data of a model that is not a file. Raises `CheckSkippedError`.
    """
    try:
        with suppress_logging("onnx_ir"):
            if isinstance(source, str | os.PathLike):
                require_memory(os.path.getsize(source))
                model = ir.load(source, "protobuf")
            else:
                if isinstance(source, bytes):
                    require_memory(len(source))
                    source = onnx.ModelProto.FromString(source)
                model = ir.serde.deserialize_model(source)
                ir.external_data.set_base_dir(model.graph, directory)
            model.graph.sort()  # onnxruntime accepts nodes in any order, and its tools rely on it.
            return Snapshot.from_model(model, weights)
    except CheckSkippedError:
        raise
    except Exception as error:
        reraise_interruption(error)
        raise CheckSkippedError(f"reading the model raised {summarize_exception(error)}") from None


def get_model_key(snapshot: Snapshot) -> bytes:
    """Return a digest of what the model computes, which does not depend on how it is saved.

    It covers the names of the inputs and outputs, and the nodes and weights that the outputs depend
    on. It ignores other names, the order of the nodes, declared shapes and metadata.
    """
    model, stored_digests = snapshot.to_proto(), snapshot.weights.get_digests()
    # onnxruntime's tools add the import of their own domain, at version 1, only when they save.
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    value_digests: dict[str, bytes] = {}

    def hash_fields(*fields: object) -> bytes:
        return hashlib.sha256(repr(fields).encode()).digest()

    def hash_tensor(tensor: onnx.TensorProto) -> bytes:
        content = stored_digests[get_extent(tensor)[0]] if tensor.external_data else tensor.raw_data
        return hash_fields(tensor.data_type, list(tensor.dims), content, list(tensor.string_data))

    def hash_attribute(attribute: onnx.AttributeProto) -> bytes:
        if attribute.HasField("t"):
            return hash_fields(attribute.name, hash_tensor(attribute.t))
        if attribute.HasField("g"):
            return hash_fields(attribute.name, hash_graph(attribute.g))
        return hash_fields(attribute.SerializeToString())

    def hash_outputs(nodes: Iterable[onnx.NodeProto], output_names: Iterable[str]) -> bytes:
        for node in nodes:
            digest = hash_fields(
                (node.op_type, node.domain, node.overload, opsets.get(node.domain, 1)),
                [value_digests.get(name, name) for name in node.input],
                sorted(map(hash_attribute, node.attribute)),
            )
            outputs = ((index, name) for index, name in enumerate(node.output) if name)
            value_digests.update((name, hash_fields(digest, index)) for index, name in outputs)
        return hash_fields([(name, value_digests.get(name)) for name in output_names])

    def hash_graph(graph: onnx.GraphProto) -> bytes:
        value_digests.update((tensor.name, hash_tensor(tensor)) for tensor in graph.initializer)
        inputs = [(value.name, value.type.tensor_type.elem_type) for value in graph.input]
        return hash_fields(inputs, hash_outputs(graph.node, (value.name for value in graph.output)))

    def hash_function(function: onnx.FunctionProto) -> bytes:
        value_digests.clear()
        defaults = sorted(map(hash_attribute, function.attribute_proto))
        outputs = hash_outputs(function.node, function.output)
        return hash_fields(function.domain, function.name, list(function.input), defaults, outputs)

    return hash_fields(hash_graph(model.graph), sorted(map(hash_function, model.functions)))


def clone_model(model: Any) -> Any:
    """Return a clone that passes can edit without renaming or retyping any value of `model`.

    The clone reads the original's weights lazily, so it is cheap, but it sees later edits of them.
    """
    clone = model.clone()
    for graph in _iter_graphs(clone):
        outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *outputs):
            if isinstance(value.type, ir.TensorType):
                value.type = ir.TensorType(value.type.dtype)
    _replace_tensors(
        clone,
        lambda tensor: ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, name=tensor.name),
    )
    return clone


class _Serializer:
    """Serializes an `ir.Model` without modifying it. Large tensors are stored in `weights`."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def serialize_model(self, model: Any) -> Any:
        proto = onnx.ModelProto(ir_version=model.ir_version, producer_name=model.producer_name)
        _add_opsets(proto, model.opset_imports)
        onnx.helper.set_model_props(proto, model.metadata_props)
        self._serialize_graph(proto.graph, model.graph)
        for function in model.functions.values():
            self._serialize_function(proto.functions.add(), function)
        return proto

    def _serialize_graph(self, proto: Any, graph: Any) -> None:
        proto.name = graph.name or "graph"
        for value in graph.inputs:
            ir.serde.serialize_value_into(proto.input.add(), value)
        for name, value in graph.initializers.items():
            if value.const_value is None:
                raise ValueError(f"the initializer '{name}' has no data")
            self._serialize_tensor(proto.initializer.add(), value.const_value, name)
        self._serialize_nodes(proto, graph)
        for value in graph.outputs:
            ir.serde.serialize_value_into(proto.output.add(), value)

    def _serialize_function(self, proto: Any, function: Any) -> None:
        proto.domain, proto.name = function.domain, function.name
        if function.overload:
            proto.overload = function.overload
        _add_opsets(proto, function.opset_imports)
        proto.input.extend(value.name for value in function.inputs)
        proto.output.extend(value.name for value in function.outputs)
        for attribute in function.attributes.values():
            if attribute.value is None:
                proto.attribute.append(attribute.name)
            else:
                self._serialize_attribute(proto.attribute_proto.add(), attribute)
        self._serialize_nodes(proto, function)

    def _serialize_nodes(self, proto: Any, graph: Any) -> None:
        for node in graph:
            node_proto = proto.node.add(op_type=node.op_type, domain=node.domain, name=node.name)
            if node.overload:
                node_proto.overload = node.overload
            node_proto.input.extend("" if value is None else value.name for value in node.inputs)
            node_proto.output.extend(value.name or "" for value in node.outputs)
            while node_proto.output and not node_proto.output[-1]:
                node_proto.output.pop()
            for key, text in node.metadata_props.items():
                node_proto.metadata_props.add(key=key, value=text)
            for attribute in node.attributes.values():
                self._serialize_attribute(node_proto.attribute.add(), attribute)
            for value in node.outputs:
                if value.name and value.type is not None and not value.is_graph_output():
                    ir.serde.serialize_value_into(proto.value_info.add(), value)

    def _serialize_attribute(self, proto: Any, attribute: Any) -> None:
        if attribute.is_ref():
            ir.serde.serialize_reference_attribute_into(proto, attribute)
            return
        proto.name, proto.type = attribute.name, attribute.type
        if attribute.type is ir.AttributeType.TENSOR:
            self._serialize_tensor(proto.t, attribute.value, "")
        elif attribute.type is ir.AttributeType.GRAPH:
            self._serialize_graph(proto.g, attribute.value)
        elif attribute.type is ir.AttributeType.GRAPHS:
            for graph in attribute.value:
                self._serialize_graph(proto.graphs.add(), graph)
        else:
            ir.serde.serialize_attribute_into(proto, attribute)

    def _serialize_tensor(self, proto: Any, tensor: Any, name: str) -> None:
        proto.name, proto.data_type = name, tensor.dtype
        proto.dims.extend(tensor.shape.numpy())
        if tensor.dtype is ir.DataType.STRING:
            texts = tensor.numpy().ravel().tolist()
            proto.string_data.extend(
                text.encode() if isinstance(text, str) else text for text in texts
            )
        elif tensor.nbytes <= MAX_INLINE_BYTES:
            proto.raw_data = bytes(tensor.tobytes())
        else:
            _set_external_data(
                proto, WEIGHTS_NAME, self._weights.store_tensor(tensor), tensor.nbytes
            )


class _HashingWriter:
    """A file-like object that writes to `file` and computes the SHA-256 digest of the data."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> int:
        data = np.frombuffer(data, np.uint8)  # Torch's tensors write a buffer of their own shape.
        self.hash.update(data)
        return self._file.write(data)


def _compute_checksum(tensor: Any) -> object:
    """Return a checksum that detects in-place edits of `tensor`, or None if it is read-only."""
    if not isinstance(tensor, ir.Tensor) or not (array := tensor.numpy()).flags.writeable:
        return None
    integers = array.ravel("K").view(f"u{min(array.itemsize, 8)}")
    sample = integers[:: integers.size // _CHECKSUM_SAMPLE_COUNT + 1]
    return int(integers.sum(dtype=integers.dtype)), zlib.crc32(sample.tobytes())


def _iter_graphs(model: Any) -> Iterator[Any]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.graph.subgraphs()


def _replace_tensors(model: Any, convert: Any) -> None:
    """Replace each initializer, constant value and tensor attribute with `convert(tensor)`."""
    for graph in _iter_graphs(model):
        outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.initializers.values(), *outputs):
            if value.const_value is not None:
                value.const_value = convert(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, convert(attribute.value))


def _set_external_data(tensor: Any, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def _add_opsets(proto: Any, imports: Any) -> None:
    for domain, version in imports.items():
        proto.opset_import.add(domain=domain, version=version)


def _align_offset(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
