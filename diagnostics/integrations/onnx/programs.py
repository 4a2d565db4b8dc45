"""An ONNX model as a program of the checking engine. It runs on onnxruntime, in the worker."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, override

import attrs
import numpy as np
import onnx

from diagnostics.checking import (
    Array,
    CheckSkippedError,
    NamedOutputs,
    PreciseOutputs,
    Program,
    ScriptPart,
    TracedValue,
    WorkerCrashedError,
)
from diagnostics.integrations.onnx import alternatives, precision, scripts, verifier
from diagnostics.integrations.onnx.errors import ModelError, SessionError
from diagnostics.integrations.onnx.execution import (
    WORKER,
    SessionConfig,
    SessionFailure,
    SessionSpec,
    run_session,
)
from diagnostics.integrations.onnx.feeds import Feed, GeneratedFeed, adapt_feed
from diagnostics.integrations.onnx.locations import get_frames
from diagnostics.integrations.onnx.padding import clear_padding
from diagnostics.integrations.onnx.protos import (
    add_outputs,
    create_value_info,
    get_producers,
    iter_nested_tensors,
    iter_nodes,
    iter_tensors,
)
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.versions import require_packages

TIMEOUT_SECONDS = 600
# All values of a large model would not fit in memory together.
MAX_VALUES_PER_RUN = 256
REPLACED_SUFFIX = "/replaced"

_RANDOM_OPERATORS = {
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike"),
}
# A miscompiled loop may never end, and nor may a correct one on generated inputs.
_LOOP_TIMEOUT_SECONDS = 60
_GENERATED_LOOP_TIMEOUT_SECONDS = 10
_MAX_GENERATED_LOOP_BYTES = 2**30
_FAILED_OPERATOR = re.compile(r"while running (\w+) node")


@attrs.frozen
class OnnxProgram(Program[Feed, NamedOutputs]):
    """A model in a session with `config`, by default unoptimized and with float16 rounding.

    The inputs may be those of an ancestor or a descendant of the model: see `adapt_feed`.
    """

    snapshot: Snapshot
    config: SessionConfig = SessionConfig()  # noqa: RUF009
    file_name: str = attrs.field(default=scripts.MODEL_NAME, eq=False, kw_only=True)
    """The name of the model's file in a reproducer."""
    ignores_padding: bool = attrs.field(default=False, kw_only=True)
    """Whether `run` clears the outputs at padded tokens, as the programs of a lossy stage do."""

    @property
    def interface(self) -> onnx.GraphProto:
        """A shared graph with only the inputs, the outputs and the names of the initializers."""
        return _get_traits(self.snapshot.graph).interface

    @override
    def run(self, inputs: Feed, value_names: Sequence[str] = ()) -> NamedOutputs:
        """Return the outputs, followed by the values of the main graph in `value_names`.

        Raises `ModelError`, `SessionError` or another `CheckSkippedError`.
        """
        outputs = self._run_spec(self.create_spec(value_names), inputs)
        if self.ignores_padding:
            names = (value.name for value in self.interface.output)
            outputs |= clear_padding(inputs, NamedOutputs((name, outputs[name]) for name in names))
        return outputs

    def run_with_values(
        self, inputs: Feed, values: Mapping[str, Array], value_names: Sequence[str] = ()
    ) -> NamedOutputs:
        """Run the model with `values` substituted for the same-named values of its main graph.

        The original output of a replaced node is renamed with `REPLACED_SUFFIX`.
        """
        model = self.snapshot.to_proto()
        graph, feed = model.graph, adapt_feed(model.graph, inputs)
        for node in graph.node:
            node.output[:] = [
                name + REPLACED_SUFFIX if name in values else name for name in node.output
            ]
        graph.input.extend(create_value_info(*item) for item in values.items())
        program = attrs.evolve(self, snapshot=self.snapshot.with_proto(model))
        return program.run({**feed, **values}, value_names)

    def load(self) -> None:
        """Load the model without running it. Raises the same exceptions as `run`."""
        self._run_spec(self.create_spec(), None)

    def can_load(self) -> bool:
        try:
            self.load()
        except CheckSkippedError:
            return False
        return True

    @override
    def run_precise(self, inputs: Feed) -> PreciseOutputs[NamedOutputs] | None:
        if self.config.level:  # The optimizers would treat the float64 model differently.
            return None
        outputs = self._run_promoted(self.create_spec(), inputs)
        return PreciseOutputs(outputs, _get_traits(self.snapshot.graph).has_narrow_floats)

    @override
    def run_perturbed(self, inputs: Feed, seed: int) -> tuple[NamedOutputs, NamedOutputs] | None:
        if self.config.level:
            return None
        generator = np.random.default_rng(seed)
        feed = GeneratedFeed() if isinstance(inputs, GeneratedFeed) else {}
        for name, value in adapt_feed(self.interface, inputs).items():
            feed[name] = precision.perturb_array(value, generator)
        spec = self.create_spec()._replace(perturbation_seed=seed)
        return self._run_spec(spec, feed), self._run_promoted(spec, feed)

    def sample_weight_rounding(
        self, source: Snapshot, inputs: Feed
    ) -> Iterator[tuple[NamedOutputs, NamedOutputs]]:
        """Yield the float64 outputs with and without a random last bit in each new 16-bit weight.

        A weight is new if `source` does not have it. Nothing is yielded if there is none.
        """
        source_checksums, checksums = (
            precision.compute_weight_checksums(model.to_proto(), model.weights.read_tensor)
            for model in (source, self.snapshot)
        )
        existing = set(source_checksums.values())
        if indexes := frozenset(index for index in checksums if checksums[index] not in existing):
            spec = self.create_spec()
            perturbed = spec._replace(perturbation_seed=1, perturbed_indexes=indexes)
            yield self._run_promoted(spec, inputs), self._run_promoted(perturbed, inputs)

    @override
    def run_alternatives(self, inputs: Feed, actual: NamedOutputs) -> Iterator[NamedOutputs]:
        if self.config.level:
            return
        if (spec := self.create_spec()).config.rounds_float16:
            yield self._run_without_overflow(spec, inputs)
        model = self.snapshot.to_proto()
        if not (names := alternatives.get_sensitive_names(model.graph)):
            return
        spec, feed = self.create_spec(names), adapt_feed(model.graph, inputs)
        values = self._run_spec(spec, inputs), self._run_promoted(spec, inputs)
        for variant, offsets in alternatives.create_variants(model, *values):
            program = OnnxProgram(self.snapshot.with_proto(variant), self.config)
            try:
                yield program.run(feed | offsets)
            except SessionError:  # A shape depends on a discontinuous operator.
                continue

    @override
    def trace_values(
        self, inputs: Feed, value_names: Sequence[str] | None = None
    ) -> Iterator[TracedValue]:
        """Yield the values in `value_names`, by default those of all nodes except constants."""
        producers = get_producers(self.snapshot.to_proto().graph)
        names = (name for name, node in producers.items() if node.op_type != "Constant")
        batches = itertools.batched(names, MAX_VALUES_PER_RUN, strict=False)
        for batch in batches if value_names is None else [value_names]:
            values = self.run(inputs, batch)
            for name in batch:
                yield TracedValue(name, values[name], get_frames(producers[name]))

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        snapshot = self.snapshot
        if self.create_spec().config.rounds_float16:
            snapshot = snapshot.with_proto(precision.add_float16_rounding(snapshot.to_proto()))
        snapshot.save(directory / self.file_name)
        inputs_name = self.write_inputs(directory, inputs)
        return scripts.create_session_part(
            repr(self.file_name), self.interface, inputs_name, self.config
        )

    def write_inputs(self, directory: Path, inputs: Feed) -> str:
        """Save `inputs` for this model in `directory`, and return the file's name."""
        return scripts.write_inputs(directory, self.file_name, adapt_feed(self.interface, inputs))

    def create_spec(self, value_names: Sequence[str] = ()) -> SessionSpec:
        """Return the description of a session that has `value_names` as further outputs."""
        require_packages()
        traits, model = _get_traits(self.snapshot.graph), self.snapshot.graph
        if value_names or traits.has_nested_weights:
            proto = self.snapshot.to_proto()
            add_outputs(proto.graph, value_names)
            # onnxruntime reads only the main graph's initializers from a file in memory.
            self.snapshot.weights.inline_tensors(iter_nested_tensors(proto))
            model = proto.SerializeToString()
        rounds_float16 = self.config.rounds_float16 and traits.has_float16
        config = self.config._replace(rounds_float16=rounds_float16)
        return SessionSpec(model, self.snapshot.weights.share_with_worker(), config)

    def _run_promoted(self, spec: SessionSpec, inputs: Feed) -> NamedOutputs:
        """Run `spec` in float64. An operator whose float64 kernel fails is retried in float32."""
        spec = spec._replace(is_precise=True)
        while True:
            try:
                return self._run_spec(spec, inputs)
            except SessionError as error:
                match = _FAILED_OPERATOR.search(error.cause)
                if match is None or match[1] in spec.float32_operators:
                    raise
                spec = spec._replace(float32_operators=spec.float32_operators | {match[1]})

    def _run_without_overflow(self, spec: SessionSpec, inputs: Feed) -> NamedOutputs:
        """Return the outputs, with each non-finite one taken from a run without float16 rounding.

        A runtime may keep float16 values in float32, where they do not overflow.
        """
        outputs = self._run_spec(spec, inputs)
        config = spec.config._replace(rounds_float16=False)
        for name, unrounded in self._run_spec(spec._replace(config=config), inputs).items():
            value = outputs[name]
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if is_float and value.shape == unrounded.shape:
                outputs[name] = np.where(np.isfinite(value), value, unrounded)
        return outputs

    def _run_spec(self, spec: SessionSpec, inputs: Feed | None) -> NamedOutputs:
        """Run `spec` in the worker, or only load it if `inputs` is None."""
        traits, weights = _get_traits(self.snapshot.graph), self.snapshot.weights
        if inputs is not None and traits.random_operator is not None:
            raise CheckSkippedError(f"the model has the random operator {traits.random_operator}")
        timeout, max_bytes = TIMEOUT_SECONDS, None
        if traits.has_loop:
            timeout = _LOOP_TIMEOUT_SECONDS
            if isinstance(inputs, GeneratedFeed):
                timeout = _GENERATED_LOOP_TIMEOUT_SECONDS
                max_bytes = _MAX_GENERATED_LOOP_BYTES + weights.size
        feed = None if inputs is None else adapt_feed(traits.interface, inputs)

        def call_worker(feed: Feed | None) -> dict[str, Any] | SessionFailure:
            arguments = spec, feed, max_bytes
            return WORKER.call(run_session, *arguments, timeout=timeout, file=weights.file)

        try:
            response = call_worker(feed)
        except WorkerCrashedError:
            if not spec.config.level:
                raise
            # A crash that does not recur would be attributed to an arbitrary optimizer.
            has_loaded = False
            try:
                response, has_loaded = call_worker(None), True
                response = call_worker(feed)
            except WorkerCrashedError as crash:
                response = SessionFailure(str(crash), has_loaded)
        if isinstance(response, SessionFailure):
            raise self._create_error(response)
        return NamedOutputs(response)

    def _create_error(self, failure: SessionFailure) -> SessionError:
        """Return a `ModelError` if the model is at fault, and otherwise a `SessionError`.

        A pass may produce a valid model for another runtime, which onnxruntime does not support.
        """
        error = SessionError(failure.message, has_loaded=failure.has_loaded)
        is_faulty = self.config.level or (
            not error.is_unsupported
            and (failure.has_loaded or verifier.find_violation(self.snapshot.restore()))
        )
        return ModelError(failure.message, has_loaded=failure.has_loaded) if is_faulty else error


@attrs.frozen(eq=False)
class StoredOutputs(Program[Feed, NamedOutputs]):
    """A program that returns `outputs`, which were computed earlier, whatever its inputs."""

    outputs: NamedOutputs

    @override
    def run(self, inputs: Feed) -> NamedOutputs:
        return self.outputs


class _ModelTraits(NamedTuple):
    """The properties of a model that determine how it is run."""

    interface: onnx.GraphProto
    random_operator: str | None
    has_loop: bool
    has_float16: bool
    has_narrow_floats: bool
    has_nested_weights: bool


@functools.lru_cache(maxsize=8)
def _get_traits(serialized: bytes) -> _ModelTraits:
    model = onnx.ModelProto.FromString(serialized)
    nodes = list(iter_nodes(model))
    types = {value.type.tensor_type.elem_type for value in model.graph.input}
    types.update(tensor.data_type for tensor in iter_tensors(model))
    casts = (node for node in nodes if node.op_type == "Cast")
    types.update(attribute.i for node in casts for attribute in node.attribute)
    defaults = [onnx.TensorProto(name=tensor.name) for tensor in model.graph.initializer]
    return _ModelTraits(
        onnx.GraphProto(input=model.graph.input, output=model.graph.output, initializer=defaults),
        _find_random_operator(model, nodes),
        any(node.op_type == "Loop" for node in nodes),
        onnx.TensorProto.FLOAT16 in types,
        bool(types & precision.NARROW_FLOAT_TYPES),
        any(tensor.external_data for tensor in iter_nested_tensors(model)),
    )


def _find_random_operator(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> str | None:
    """Return the type of the first random node. `Dropout` counts only in training mode."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        is_random = node.op_type in _RANDOM_OPERATORS
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            ratio_and_mode = (constants.get(name) for name in node.input[1:3])
            is_random = all(tensor is None or any(tensor.raw_data) for tensor in ratio_and_mode)
        if is_random:
            return node.op_type
    return None
