"""The samples for an ONNX export: the supplied or example inputs, and resized versions of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from diagnostics.checking import (
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    NamedOutputs,
    ProgramError,
    Sample,
    skip_on_error,
)
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx.feeds import (
    Feed,
    GeneratedFeed,
    get_required_inputs,
)
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.samples import OnnxSample, create_sample, create_samples
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.axes import AxisReport, Narrowing
from diagnostics.integrations.torch.exporting.onnx_stages import ExportStage
from diagnostics.integrations.torch.exporting.programs import (
    ExportedGraphProgram,
    GraphError,
    InputsRejectedError,
)
from diagnostics.integrations.torch.exporting.resizing import DynamicAxis, InputResizer


def create_base_samples(
    pass_: Pass, model: OnnxProgram, settings: CheckSettings, example: Sequence[Any] | None
) -> list[OnnxSample]:
    """Return the supplied inputs, or else `example`, with the outputs of `model` as `actual`."""
    if settings.inputs or example is None:
        samples = create_samples(pass_, model, settings)
    else:
        samples = [create_sample(model.interface, example, InputOrigin.EXAMPLE)]
    return [
        attrs.evolve(sample, expected=None, actual=_run_model(model, sample.inputs))
        for sample in samples
    ]


class ResizedSamples:
    """Samples of `stage` with each dynamic axis at other sizes that its source accepts."""

    def __init__(self, stage: ExportStage, example: OnnxSample, axes: AxisReport) -> None:
        self._stage = stage
        self._source = stage.torch_stages[0].source
        declared_inputs = get_required_inputs(stage.model.interface)
        feed = stage.signature.order_feed(example.inputs)
        self._resizer = InputResizer(declared_inputs, feed, axes.requested_sizes)
        self.samples: list[OnnxSample] = []
        self.tried_narrowings: list[Narrowing] = []
        """The narrowings whose first excluded size is among `samples`, or is rejected by the
        source.
        """
        if not self._resizer.axes:
            return
        weight_count = sum(weight.numel() for weight in self._source.get_weights().values())
        outputs = (example.expected or {}).values()
        element_count = sum(np.size(getattr(output, "values", 0)) for output in outputs)
        for axis in self._resizer.axes:
            narrowings = [
                narrowing
                for narrowing in axes.narrowings
                if narrowing.input_axis in axis.occurrences
                and self._resizer.is_allowed(axis, narrowing.first_excluded_size)
            ]
            size_groups = [[narrowing.first_excluded_size] for narrowing in narrowings]
            if all(
                axis.occurrences[0].get_size(sample.inputs) == axis.size for sample in self.samples
            ):
                size_groups += self._resizer.choose_sizes(axis, weight_count, element_count)
            with skip_on_error(stage.pass_):
                self.samples.extend(self._create_samples(axis, size_groups))
                self.tried_narrowings += narrowings
        for narrowing in self.tried_narrowings:
            self._prefer_nearest_failure(narrowing)

    def _prefer_nearest_failure(self, narrowing: Narrowing) -> None:
        """If the first size that `narrowing` excludes fails, drop the samples beyond it."""
        excluded = [sample for sample in self.samples if narrowing.excludes(sample.inputs)]
        size = narrowing.first_excluded_size
        nearest = [
            sample for sample in excluded if narrowing.input_axis.get_size(sample.inputs) == size
        ]
        if nearest and len(excluded) > len(nearest) and self._stage.is_failing(nearest):
            self.samples = [
                sample for sample in self.samples if sample in nearest or sample not in excluded
            ]

    def _create_samples(
        self, axis: DynamicAxis, size_groups: Sequence[Sequence[int]]
    ) -> Iterator[OnnxSample]:
        """Yield a sample at the first size of each group that the source accepts."""
        rejections: dict[int, str] = {}
        accepted_sizes: set[int] = set()
        for sizes in size_groups:
            for size in (size for size in sizes if size not in rejections):
                try:
                    if size not in accepted_sizes:
                        yield self._create_sample(axis, size)
                except InputsRejectedError as error:
                    rejections[size] = str(error)
                else:
                    accepted_sizes.add(size)
                    break
        if rejections and not accepted_sizes:
            size, reason = next(iter(rejections.items()))
            raise CheckSkippedError(
                f"no other size of {axis.label} could be tried: at {size}, {reason}"
            )

    def _create_sample(self, axis: DynamicAxis, size: int) -> OnnxSample:
        """Return a sample with `axis` at `size`. Raises `InputsRejectedError` if the source has
        none.
        """
        variation, reasons = f"{axis.label} at size {size}", []
        for feed in map(GeneratedFeed, self._resizer.resize(axis, size)):
            try:
                expected = self._run_source(feed)
                actual = _run_model(self._stage.model, feed)
            except (InputsRejectedError, GraphError) as error:
                reasons.append(str(error))
            except CheckSkippedError as error:
                raise CheckSkippedError(f"with {variation}, {error}") from None
            else:
                return Sample(feed, InputOrigin.GENERATED, variation, expected, actual)
        raise InputsRejectedError(reasons[0] if reasons else "no valid inputs could be generated")

    def _run_source(self, feed: Feed) -> NamedOutputs:
        assert self._stage.before is not None
        if isinstance(self._source, ExportedGraphProgram):
            leaves = self._stage.signature.create_call(feed).leaves
            if violation := _compat.check_inputs(self._source.exported, leaves):
                raise InputsRejectedError(violation)
        return self._stage.before.run(feed)


def _run_model(model: OnnxProgram, feed: Feed) -> NamedOutputs | ProgramError:
    """Return the outputs of `model` on `feed`, or the `ProgramError` that it raises."""
    try:
        return model.run(feed)
    except ProgramError as error:
        return error.with_traceback(None)
