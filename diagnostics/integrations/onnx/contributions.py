"""Ranks the nodes of a model by how much they contribute to the error of a related model's outputs.

A large error in a value may be harmless, like that of a clamped attention mask. So a contribution
is measured at the outputs. The source model computes the node on the other model's operands, which
isolates the node's own error. The source is then run with only that error added.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto

from diagnostics.checking import Array
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import Feed, are_floats, convert_width
from diagnostics.integrations.onnx.programs import MAX_VALUES_PER_RUN, REPLACED_SUFFIX, OnnxProgram
from diagnostics.integrations.onnx.protos import get_producers, get_used_names

# The candidates are the nodes with the largest local error. Each costs two runs.
_MAX_CANDIDATES = 32
_MAX_CONTRIBUTIONS = 5
_MIN_FRACTION_OF_LARGEST = 0.01


class ErrorNorms(NamedTuple):
    """The distance from the expected value, which is infinite if a NaN or infinity differs."""

    max: float
    mean: float
    relative: float
    """The norm of the difference over the norm of the expected value."""


class Contribution(NamedTuple):
    """The relative errors that one node causes."""

    value_name: str
    """The name of the node's output in the source model."""
    output_error: float
    """The error that the node adds to the model's outputs."""
    value_error: float
    """The error of the node's output, excluding the error that its operands propagate."""


def measure_error(expected: Any, actual: Any) -> ErrorNorms | None:
    """Return the error of `actual`, or None unless both are real arrays of the same shape."""
    if (
        not all(
            isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"
            for value in (expected, actual)
        )
        or expected.shape != actual.shape
    ):
        return None
    with np.errstate(all="ignore"):
        expected_values, actual_values = (
            expected.astype(float).ravel(),
            actual.astype(float).ravel(),
        )
        errors = np.abs(actual_values - expected_values)
        errors[
            (expected_values == actual_values)
            | (np.isnan(expected_values) & np.isnan(actual_values))
        ] = 0
        errors[np.isnan(errors)] = np.inf
        if not errors.any():
            return ErrorNorms(0.0, 0.0, 0.0)
        norm = float(np.linalg.norm(expected_values[np.isfinite(expected_values)]))
        relative = float(np.linalg.norm(errors)) / norm if norm else math.inf
        return ErrorNorms(float(errors.max()), float(errors.mean()), relative)


def rank_contributions(
    source: OnnxProgram, transformed: OnnxProgram, feed: Feed
) -> list[Contribution]:
    """Return the largest contributions, among the values that have the same name in both models."""
    pair = _ModelPair(source, transformed, feed)
    names = pair.find_comparable_values()
    operands = _find_measured_operands(source.snapshot.to_proto().graph, set(names))
    errors: dict[str, float] = {}
    for batch in itertools.batched(names, MAX_VALUES_PER_RUN, strict=False):
        for name, (actual, recomputed) in pair.recompute_values(batch, operands).items():
            norms = measure_error(recomputed, actual)
            errors[name] = norms.relative if norms else 0.0
    ranked = sorted(filter(errors.get, errors), key=errors.__getitem__, reverse=True)
    candidates = [name for name in names if name in ranked[:_MAX_CANDIDATES]]
    contributions = [
        Contribution(name, pair.measure_contribution(name, *values), errors[name])
        for name, values in pair.recompute_values(candidates, operands).items()
    ]
    contributions.sort(key=lambda contribution: contribution.output_error, reverse=True)
    return [
        contribution
        for contribution in contributions[:_MAX_CONTRIBUTIONS]
        if contribution.output_error > 0
        and contribution.output_error >= _MIN_FRACTION_OF_LARGEST * contributions[0].output_error
    ]


class _ModelPair:
    """A source model and a transformed one, whose intermediate values are compared on `feed`."""

    def __init__(self, source: OnnxProgram, transformed: OnnxProgram, feed: Feed) -> None:
        self._source, self._transformed = source, transformed
        self._feed = feed
        self._expected = self._source.run(feed)
        self._source_names = _get_observable_names(source.snapshot.to_proto().graph)
        self._transformed_names = _get_observable_names(transformed.snapshot.to_proto().graph)
        self._dtypes: dict[str, np.dtype[Any]] = {}

    def find_comparable_values(self) -> list[str]:
        """Return the values with the same name, shape and kind of type, in the source's order."""
        shared = [name for name in self._source_names if name in self._transformed_names]
        comparable = []
        for names in itertools.batched(shared, MAX_VALUES_PER_RUN, strict=False):
            values = self._source.run(self._feed, [self._source_names[name] for name in names])
            expected = {name: values[self._source_names[name]] for name in names}
            arrays = {
                name: value for name, value in expected.items() if isinstance(value, np.ndarray)
            }
            self._dtypes.update((name, array.dtype) for name, array in arrays.items())
            for name, actual in self._read_transformed(arrays).items():
                # A quantized model may have integers under the name of a float.
                if measure_error(arrays[name], actual) and actual.dtype == self._dtypes[name]:
                    comparable.append(name)
        return comparable

    def recompute_values(
        self, names: Sequence[str], operands: Mapping[str, set[str]]
    ) -> dict[str, tuple[Array, Array]]:
        """Return each transformed value in `names`, paired with the source node's result.

        The source node runs on the transformed model's values of its `operands`.
        """
        values = self._read_transformed(set(names).union(*(operands[name] for name in names)))
        aliased = {self._source_names[name]: value for name, value in values.items()}
        replaced = {name: self._source_names[name] + REPLACED_SUFFIX for name in names}
        recomputed = self._source.run_with_values(self._feed, aliased, list(replaced.values()))
        return {name: (values[name], recomputed[replaced[name]]) for name in names}

    def _read_transformed(self, names: Collection[str]) -> dict[str, Array]:
        """Return the transformed model's values of `names`, in the float types of the source."""
        aliases = {name: self._transformed_names[name] for name in names}
        values = self._transformed.run(self._feed, list(aliases.values()))
        return {name: convert_width(values[aliases[name]], self._dtypes[name]) for name in names}

    def measure_contribution(self, name: str, actual: Array, recomputed: Array) -> float:
        """Return the outputs' error if the value `name` is off by `actual - recomputed`."""
        source, feed, alias = self._source, self._feed, self._source_names[name]
        try:
            expected = source.run(feed, [alias])[alias]
            with np.errstate(all="ignore"):
                is_same = (actual == recomputed) | ((actual != actual) & (recomputed != recomputed))
                # In this order, a mask of -3e38 does not absorb the clamped one.
                changed = actual + (expected - recomputed) if are_floats(actual.dtype) else actual
            outputs = source.run_with_values(feed, {alias: np.where(is_same, expected, changed)})
        except SessionError:
            return math.inf
        errors = (measure_error(value, outputs[key]) for key, value in self._expected.items())
        return max((norms.relative for norms in errors if norms), default=math.inf)


def _find_measured_operands(graph: GraphProto, measured: Collection[str]) -> dict[str, set[str]]:
    """Return the nearest ancestors in `measured` of each computed value."""
    operands: dict[str, set[str]] = {}
    for name, node in get_producers(graph).items():
        operands[name] = set().union(
            *(
                {used} if used in measured else operands.get(used, ())
                for used in get_used_names(node)
            )
        )
    return operands


def _get_observable_names(graph: GraphProto) -> dict[str, str]:
    """Map each computed value to the value to read: itself, or its dequantized counterpart.

    A quantizer removes a `Relu` or `Clip` that quantization makes redundant, and reuses its name.
    """
    nodes: Sequence[Any] = [node for node in graph.node if node.op_type != "Constant"]
    quantized, dequantized = (
        {node.input[0]: node.output[0] for node in nodes if node.op_type == operator}
        for operator in ("QuantizeLinear", "DequantizeLinear")
    )
    names = (name for node in nodes for name in node.output if name)
    return {name: dequantized.get(quantized.get(name), name) for name in names}
