"""Two ONNX files that should compute the same, as the stage that `diagnostics compare` checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import attrs
import numpy as np
from onnx import ValueInfoProto

from diagnostics.checking import (
    Explanation,
    Inconclusive,
    Mismatch,
    NamedOutputs,
    Oracle,
    Tolerance,
)
from diagnostics.integrations.onnx.contributions import ErrorNorms, measure_error
from diagnostics.integrations.onnx.feeds import (
    Feed,
    are_floats,
    convert_width,
    format_type,
    get_dtype,
    get_required_inputs,
)
from diagnostics.integrations.onnx.programs import OnnxProgram, StoredOutputs
from diagnostics.integrations.onnx.rules import MODELS_DIFFER
from diagnostics.integrations.onnx.samples import OnnxSample
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.stages import AnyStage, ModelStage, OnnxEvidence


class OutputError(NamedTuple):
    """The error of one output, which is a row of the table that `diagnostics compare` prints."""

    name: str
    norms: ErrorNorms | None
    """None unless both models return numbers of the same shape."""
    is_mismatch: bool


@attrs.frozen
class _RetypedProgram(OnnxProgram):
    """Converts its float outputs to `output_dtypes`, as if the model ended with a `Cast`."""

    output_dtypes: tuple[tuple[str, np.dtype[Any] | None], ...] = attrs.field(kw_only=True)

    @override
    def run(self, inputs: Feed, value_names: Sequence[str] = ()) -> NamedOutputs:
        outputs, dtypes = super().run(inputs, value_names), dict(self.output_dtypes)
        for name, positional_dtype in zip(outputs, dtypes.values(), strict=False):
            if are_floats(dtype := dtypes.get(name, positional_dtype)):
                outputs[name] = convert_width(outputs[name], dtype)
        return outputs


class ComparisonStage(ModelStage):
    """The unknown transformation from the model `first` to the model `second`."""

    rule = MODELS_DIFFER
    sides = "in A", "in B"
    reference_name = "model A"

    def __init__(self, first: Snapshot, second: Snapshot, min_cosine: float | None) -> None:
        dtypes = tuple((value.name, get_dtype(value)) for value in first.to_proto().graph.output)
        super().__init__(
            "compare", OnnxProgram(first), _RetypedProgram(second, output_dtypes=dtypes)
        )
        if min_cosine is not None:
            self.mark_lossy(min_cosine)

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        """Return `self`: any difference on onnxruntime counts, even if a kernel causes it."""
        return self

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        return self.rule.format_message(difference=self.format_difference(mismatch, variation))

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        return self.explain_contributions(evidence)

    def measure_outputs(
        self, samples: Sequence[OnnxSample], tolerance: Tolerance, is_mismatch: bool
    ) -> list[OutputError]:
        """Return the largest error of each output over `samples`. A renamed one is matched by
        index.

        `is_mismatch` is the overall verdict. If it is False, no output is marked as a mismatch.
        """
        assert self.before is not None
        assert self.after is not None
        rows: dict[str, OutputError] = {}
        for sample in samples:
            expected, actual = self.before.run(sample.inputs), self.after.run(sample.inputs)
            oracle = Oracle(self.before, [sample], tolerance, min_cosine=self.min_cosine)
            for index, (name, value) in enumerate(expected.items()):
                renamed = [key for key in list(actual)[index : index + 1] if key not in expected]
                counterpart = actual.get(name if name in actual or not renamed else renamed[0])
                isolated = StoredOutputs(NamedOutputs(expected | {name: counterpart}))
                differs = is_mismatch and isinstance(oracle.evaluate(isolated), Mismatch)
                norms = measure_error(value, counterpart)
                if (previous := rows.get(name)) is not None:
                    # Order by the absolute error, so that all-zero inputs do not determine the
                    # relative error.
                    norms = norms and previous.norms and max(norms, previous.norms)
                    differs = differs or previous.is_mismatch
                rows[name] = OutputError(name, norms, differs)
        return list(rows.values())


def find_input_conflict(first: Snapshot, second: Snapshot, names: tuple[str, str]) -> str | None:
    """Return a clause that describes why no feed matches both models, or None if one does.

    `names` are the models' names in the clause. The width of floats may differ.
    """
    first_inputs, second_inputs = (
        {value.name: value for value in get_required_inputs(model.to_proto().graph)}
        for model in (first, second)
    )
    if first_inputs.keys() != second_inputs.keys():
        lists = [", ".join(map(repr, inputs)) or "none" for inputs in (first_inputs, second_inputs)]
        return f"{names[0]} takes {lists[0]}, but {names[1]} takes {lists[1]}"
    for name, value in first_inputs.items():
        if not _are_compatible(value, second_inputs[name]):
            types = format_type(value), format_type(second_inputs[name])
            return f"'{name}' is {types[0]} in {names[0]}, but {types[1]} in {names[1]}"
    return None


def find_retyped_values(first: Snapshot, second: Snapshot) -> list[str]:
    """Return the inputs and outputs that are floats of another width in `second`."""
    first_dtypes, second_dtypes = (
        {value.name: get_dtype(value) for value in (*graph.input, *graph.output)}
        for graph in (first.to_proto().graph, second.to_proto().graph)
    )
    return [
        name
        for name in first_dtypes
        if are_floats(first_dtypes[name], second_dtypes.get(name))
        and first_dtypes[name] != second_dtypes[name]
    ]


def _are_compatible(first: ValueInfoProto, second: ValueInfoProto) -> bool:
    """Return whether one array can match both declarations, apart from the width of floats."""
    if not (first.type.HasField("tensor_type") and second.type.HasField("tensor_type")):
        return bool(first.type.WhichOneof("value") == second.type.WhichOneof("value"))
    dtypes = get_dtype(first), get_dtype(second)
    if dtypes[0] != dtypes[1] and not are_floats(*dtypes):
        return False
    types = first.type.tensor_type, second.type.tensor_type
    if not all(tensor_type.HasField("shape") for tensor_type in types):
        return True
    first_sizes, second_sizes = (
        [dimension.dim_value for dimension in type_.shape.dim] for type_ in types
    )
    return len(first_sizes) == len(second_sizes) and all(
        min(sizes) <= 0 or sizes[0] == sizes[1]
        for sizes in zip(first_sizes, second_sizes, strict=True)
    )
