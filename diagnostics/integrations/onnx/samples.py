"""The samples on which a model is checked when the program has not run it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, TensorShapeProto

from diagnostics.checking import (
    Array,
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    Match,
    NamedOutputs,
    Sample,
    compare,
    report_unchecked,
)
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import (
    Feed,
    GeneratedFeed,
    Inputs,
    create_feed,
    format_type,
    get_dtype,
    get_required_inputs,
)
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.snapshots import Snapshot

type OnnxSample = Sample[Feed, NamedOutputs]

_DEFAULT_SIZE = 3


def can_create_samples(settings: CheckSettings) -> bool:
    """Return whether `settings` supply inputs or allow generated ones."""
    return bool(settings.inputs) or settings.may_generate_inputs()


def create_samples(
    pass_: Pass,
    program: OnnxProgram,
    settings: CheckSettings,
    graph: GraphProto | None = None,
    *,
    is_typical: bool = False,
) -> list[OnnxSample]:
    """Return the samples that `settings` supply, or else those of `generate_samples`.

    Raises `CheckSkippedError` if there are none, or if a supplied one does not match the model.
    """
    if settings.inputs:
        graph = program.interface
        return [create_sample(graph, inputs, InputOrigin.SUPPLIED) for inputs in settings.inputs]
    if not settings.may_generate_inputs():
        raise CheckSkippedError("no inputs were supplied, and generated inputs are disabled")
    return generate_samples(pass_, program, graph, is_typical=is_typical)


def create_sample(graph: GraphProto, inputs: Inputs, origin: InputOrigin) -> OnnxSample:
    """Return a sample of `inputs`. Raises `CheckSkippedError` unless they match `graph`."""
    return Sample(create_feed(graph, inputs), origin)


def restrict_inputs(first: Snapshot, second: Snapshot) -> GraphProto:
    """Return the graph of `first`, with each input dimension fixed that is fixed in `second`."""
    graph: GraphProto = first.to_proto().graph
    shapes = {value.name: value.type.tensor_type.shape for value in second.to_proto().graph.input}
    for value in (value for value in get_required_inputs(graph) if value.name in shapes):
        pairs = zip(value.type.tensor_type.shape.dim, shapes[value.name].dim, strict=False)
        for dimension, restriction in pairs:
            if restriction.dim_value > 0 and not _is_fixed(dimension):
                dimension.dim_value = restriction.dim_value
    return graph


def generate_samples(
    pass_: Pass, program: OnnxProgram, graph: GraphProto | None = None, *, is_typical: bool = False
) -> list[OnnxSample]:
    """Return the generated samples on which `program` runs, with its outputs as `expected`.

    `graph` declares the inputs, if their sizes are more restricted than those of `program`. Raises
    `CheckSkippedError` if it runs on none. With `is_typical` there are no edge cases, for a stage
    that is lossy or assumes a valid attention mask.
    """
    feeds, positive_feed = generate_feeds(graph or program.interface)
    if is_typical:
        feeds = [_generate_typical_feed(feeds[0])]
    samples: list[OnnxSample] = []
    errors: list[CheckSkippedError] = []
    for feed in (*feeds, positive_feed):
        # A model may reject mixed values, as indexes out of range, or return NaN, as Log does.
        has_mixed_sample = bool(samples) and samples[0].inputs is feeds[0]
        if feed is positive_feed and has_mixed_sample and _have_finite_values(samples[0].expected):
            break
        try:
            samples.append(Sample(feed, InputOrigin.GENERATED, expected=program.run(feed)))
        except CheckSkippedError as error:
            if isinstance(error, SessionError) and not error.has_loaded:
                raise
            errors.append(error)
    if not samples:
        raise errors[0]
    for skipped in (error for error in errors if not isinstance(error, SessionError)):
        report_unchecked(pass_, f"on one set of generated inputs, {skipped}")
    return samples


def generate_feeds(graph: GraphProto) -> tuple[list[GeneratedFeed], GeneratedFeed]:
    """Return feeds of mixed values and of zeros, and a fallback of small positive values."""
    generator = np.random.default_rng(0)  # The host's global generator is not used.
    mixed, zeros, positive = GeneratedFeed(), GeneratedFeed(), GeneratedFeed()
    sizes: dict[str, int] = {}
    for value in get_required_inputs(graph):
        tensor_type, dtype = value.type.tensor_type, get_dtype(value)
        if not tensor_type.HasField("shape") or dtype is None or dtype.hasobject:
            raise CheckSkippedError(
                f"input '{value.name}' ({format_type(value)}) cannot be generated (supply inputs)"
            )
        shape = [_select_size(dimension, sizes) for dimension in tensor_type.shape.dim]
        mixed[value.name] = _generate_mixed_array(generator, dtype, shape)
        zeros[value.name] = np.zeros(shape, dtype)
        shape = [
            size if _is_fixed(dimension) else 1
            for dimension, size in zip(tensor_type.shape.dim, shape, strict=True)
        ]
        values = generator.uniform(0.1, 0.9, shape) if "float" in dtype.name else np.ones(shape)
        positive[value.name] = np.asarray(values).astype(dtype)
    return [mixed, zeros] if mixed else [mixed], positive


def find_symbols(dimension: str) -> list[str]:
    """Return the variables in the name of a symbolic `dimension`, such as `past + seq`."""
    return re.findall(r"\b[^\W\d]\w*\b(?!\()", dimension)


def evaluate_dimension(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """Return the size of a symbolic `dimension`, or None unless `sizes` give a positive one."""
    if dimension in sizes:
        return sizes[dimension]
    try:
        size = ir.SymbolicDim(dimension or None).evaluate(sizes)
    except AttributeError, TypeError, ValueError:  # It is free text, and not an expression.
        return None
    return size if isinstance(size, int) and size > 0 else None


def _generate_typical_feed(template: Feed) -> GeneratedFeed:
    """Return a feed like `template` of normal floats, the indexes 0 and 1, and all-ones masks."""
    generator, feed = np.random.default_rng(0), GeneratedFeed()
    for name, array in template.items():
        if "float" in array.dtype.name and "mask" not in name.lower():
            values = generator.standard_normal(array.shape)
        else:
            values = generator.integers("mask" in name.lower(), 2, array.shape)
        feed[name] = np.asarray(values).astype(array.dtype)
    return feed


def _have_finite_values(outputs: NamedOutputs | None) -> bool:
    """Return whether each of `outputs` has a finite value."""
    verdict = compare(outputs, outputs)
    return not (isinstance(verdict, Match) and verdict.non_finite)


def _is_fixed(dimension: TensorShapeProto.Dimension) -> bool:
    return dimension.HasField("dim_value") and dimension.dim_value >= 0


def _select_size(dimension: TensorShapeProto.Dimension, sizes: dict[str, int]) -> int:
    """Return a size for `dimension`, and store its symbols in `sizes`.

    Different symbols get different sizes, so that a swap of two axes is detected.
    """
    if _is_fixed(dimension):
        return dimension.dim_value
    name = dimension.dim_param
    for symbol in find_symbols(name):
        sizes.setdefault(symbol, _DEFAULT_SIZE + len(sizes) % 4)
    return evaluate_dimension(name, sizes) or _DEFAULT_SIZE


def _generate_mixed_array(
    generator: np.random.Generator, dtype: np.dtype[Any], shape: list[int]
) -> Array:
    """Return a random array that has a negative value, a positive one and zeros, if it can."""
    is_signed = not dtype.name.startswith(("uint", "bool", "float8_e8m0"))
    values: Array
    if "float" in dtype.name:
        values = generator.standard_normal(shape, np.float32) * (3 if dtype.itemsize > 2 else 1)
    else:  # Small, since most integers are indexes.
        values = generator.integers(-2 if is_signed else 0, 2 + ("int" in dtype.name), shape)
    flat = np.array(values).reshape(-1)
    flat[:1], flat[1:2] = -abs(flat[:1]) if is_signed else flat[:1], abs(flat[1:2])
    flat[2::7] = 0
    return flat.reshape(shape).astype(dtype)
