"""`torch.onnx.export` as one stage, from the module to the final model, and its substages."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, override

import onnx
import torch

from diagnostics import format_argument, locate
from diagnostics.checking import (
    BisectionResult,
    Candidate,
    Chain,
    CheckSkippedError,
    Divergence,
    Explanation,
    Inconclusive,
    Mismatch,
    NamedOutputs,
    Oracle,
    Sample,
    Stage,
    StageRange,
    TracedValue,
    find_divergence_by_name,
    find_root_cause,
    get_tolerance,
)
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx.calls import PassCall
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import Feed
from diagnostics.integrations.onnx.kernels import find_kernel_fault
from diagnostics.integrations.onnx.locations import explain_nodes, find_named_nodes
from diagnostics.integrations.onnx.programs import OnnxProgram, StoredOutputs
from diagnostics.integrations.onnx.protos import find_ancestors
from diagnostics.integrations.onnx.stages import OnnxEvidence, OnnxOracle, PipelineStage
from diagnostics.integrations.onnx.subgraphs import (
    SubgraphExtractor,
    format_node_count,
)
from diagnostics.integrations.rules import EXPORT_DIFFERS, NARROWED_AXIS
from diagnostics.integrations.torch.exporting.axes import Narrowing
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher
from diagnostics.integrations.torch.exporting.onnx_signature import OnnxSignature, get_value_names
from diagnostics.integrations.torch.exporting.origins import drop_stale_stages
from diagnostics.integrations.torch.exporting.programs import (
    ExportedGraphProgram,
    ModuleProgram,
    TorchProgram,
    WeightHashes,
)
from diagnostics.integrations.torch.exporting.stages import (
    ONNX_HEADLINE,
    ONNX_SIDES,
    AnyStage,
    TorchStage,
)


class TranslationStage(TorchStage):
    """The stage from the last torch program to the first ONNX model."""

    headline, sides = ONNX_HEADLINE, ONNX_SIDES

    def __init__(
        self, pass_: Pass, source: TorchProgram, model: OnnxProgram, signature: OnnxSignature
    ) -> None:
        super().__init__(pass_, "translation", source)
        self.model = model
        self.signature: OnnxSignature = signature
        self._before = signature.wrap(source.isolate())
        self._divergence: tuple[Mismatch, Divergence | None] | None = None

    @property
    @override
    def after(self) -> OnnxProgram:
        return self.model

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        if (stage := super().confirm(evidence)) is not self:
            return stage
        divergence = self._get_divergence(evidence)
        return (
            find_kernel_fault(self.model.snapshot, evidence, divergence and divergence.name) or self
        )

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        explanation = self.create_explanation("translation")
        if isinstance(error := evidence.mismatch.actual, SessionError):
            located = explain_nodes(find_named_nodes(self.model.snapshot, error.node_name))
            return explanation._replace(frames=located.frames, logical_name=located.logical_name)
        if (divergence := self._get_divergence(evidence)) is None:
            return explanation
        return self.add_divergence(explanation, divergence)

    @override
    def minimize(self, evidence: OnnxEvidence) -> Iterator[Candidate[Any, Any]]:
        """Yield the translation of the first divergent FX node, and then the full programs."""
        if isinstance(self.source, ExportedGraphProgram) and (
            divergence := self._get_divergence(evidence)
        ):
            with contextlib.suppress(CheckSkippedError):
                yield self._extract_translation(evidence.sample.inputs, divergence.name)
        # The exporter gives the outputs their final names only later.
        signature = self.signature.with_graph(self.model.snapshot.to_proto().graph)
        yield Candidate(signature.wrap(self.source.isolate()), self.model, evidence.sample.inputs)

    def find_divergence(
        self, feed: Feed, value_names: Sequence[str], oracle: OnnxOracle
    ) -> Divergence | None:
        """Return the first of the model's `value_names` that differs from the source's value."""
        expected = self._trace_source(feed, value_names)
        actual = self.model.trace_values(feed, [traced.name for traced in expected])
        return find_divergence_by_name(expected, actual, oracle.tolerance)

    def add_divergence(self, explanation: Explanation, divergence: Divergence) -> Explanation:
        """Return `explanation`, located at the FX node that computes `divergence`."""
        node = next(node for node in self._get_nodes() if divergence.name in get_value_names(node))
        location = locate(node)
        return explanation._replace(
            frames=divergence.frames,
            logical_name=location.logical_name if location else None,
            divergence=divergence._replace(name=format_argument(node)),
            properties={**explanation.properties, "operator": str(node.target)},
        )

    def _trace_source(self, feed: Feed, value_names: Collection[str]) -> list[TracedValue]:
        """Return the source's values that correspond to the model's `value_names`, so named."""
        assert self.before is not None
        names_by_node = {
            node.name: name
            for node in self._get_nodes()
            for name in get_value_names(node)
            if name in value_names
        }
        return [
            traced._replace(name=names_by_node[traced.name])
            for traced in self.before.trace_values(feed)
            if traced.name in names_by_node
        ]

    def _extract_translation(self, feed: Feed, value_name: str) -> Candidate[Feed, NamedOutputs]:
        """Return torch's value of `value_name`, and the ONNX nodes that its FX node became."""
        snapshot = self.model.snapshot
        boundary = {name for node in self._get_nodes() for name in get_value_names(node)}
        indexes = find_ancestors(snapshot.to_proto().graph, [value_name], boundary - {value_name})
        model, subgraph_feed = SubgraphExtractor(snapshot, feed).extract(indexes, [value_name])
        traced_values = self._trace_source(feed, [value_name])
        source = StoredOutputs(NamedOutputs((name, value) for name, value, _ in traced_values))
        return Candidate(source, OnnxProgram(model), subgraph_feed, format_node_count(model))

    def _get_nodes(self) -> list[torch.fx.Node]:
        assert isinstance(self.source, ExportedGraphProgram)
        return list(self.source.exported.graph.nodes)

    def _get_divergence(self, evidence: OnnxEvidence) -> Divergence | None:
        """Return the first divergent ancestor of the differing output, cached per mismatch.

        Other values are ignored, because they may differ by rounding alone.
        """
        if self._divergence is None or self._divergence[0] is not evidence.mismatch:
            graph = self.model.snapshot.to_proto().graph
            ancestors = find_ancestors(graph, _get_differing_outputs(graph, evidence))
            names = [name for index in ancestors for name in graph.node[index].output]
            try:
                divergence = self.find_divergence(evidence.sample.inputs, names, evidence.oracle)
            except CheckSkippedError:
                divergence = None
            self._divergence = evidence.mismatch, divergence
        return self._divergence[1]


class ExportStage(Chain[Feed, NamedOutputs]):
    """An ONNX export: `torch_stages`, which end with the translation, and then `pipeline`.

    `earlier_stages` are the host's calls of `torch.export`, with which `torch_stages` begin.
    """

    rule = EXPORT_DIFFERS
    sides = ONNX_SIDES

    def __init__(
        self,
        pass_: Pass,
        torch_stages: Sequence[TorchStage],
        pipeline: PipelineStage | None,
        model: OnnxProgram,
        earlier_stages: Sequence[TorchStage] = (),
    ) -> None:
        super().__init__(pass_.name, None, model)
        translation = torch_stages[-1]
        assert isinstance(translation, TranslationStage)
        self.pass_ = pass_
        self.model = model
        self.signature = translation.signature
        self.torch_stages = list(torch_stages)
        self.pipeline = pipeline
        self.earlier_stages = list(earlier_stages)
        self.weight_hashes: WeightHashes = {}
        """The hashes of the weights from which the model was exported."""
        self.narrowings: Sequence[Narrowing] = ()
        self.is_training = False
        """Whether the module had a layer that computes something else in its training mode."""
        self.passing_sample: Sample[Feed, NamedOutputs] | None = None
        """A sample on which the module and the model matched at the time of the export."""
        self.has_failing_pass = False
        for stage in torch_stages:  # The check of this stage covers them.
            stage.has_result = True
        self._link_substages()

    @override
    def drop_source(self) -> ExportStage | None:
        """Drop the source for later checks too. No other helps once a pass is known to fail."""
        if self.has_failing_pass or not self.torch_stages:
            return None
        self._drop_stages(1)
        return self if self._substages else None

    def _drop_stages(self, count: int) -> None:
        """Start from a later source, without the first `count` of `torch_stages`."""
        if 0 < count == len(self.torch_stages):
            self.skip_unloadable_models()
        del self.torch_stages[:count], self.earlier_stages[:count]
        self._link_substages()

    def skip_unloadable_models(self) -> None:
        """Merge into the translation the passes that the model needs before it can be loaded."""
        if self.pipeline is not None and self.torch_stages:
            translation = self.torch_stages[-1]
            assert isinstance(translation, TranslationStage)
            translation.model, calls = find_first_loadable(translation.model, self.pipeline.calls)
            self.pipeline = PipelineStage(calls) if calls else None
            self._link_substages()

    def _link_substages(self) -> None:
        """Update the substages, and `before`, after `torch_stages` or `pipeline` has changed."""
        self._substages = [*self.torch_stages, *filter(None, [self.pipeline])]
        if self._substages:
            self._before = self._substages[0].before
            self.reference_name = self._substages[0].reference_name

    @override
    def sample_weight_rounding(self, inputs: Feed) -> Iterator[tuple[NamedOutputs, NamedOutputs]]:
        """Run the final model, because only its outputs have the names of the source's."""
        if self.pipeline is not None:
            yield from self.model.sample_weight_rounding(self.pipeline.get_snapshots()[0], inputs)

    @override
    def refresh(self) -> bool:
        current, _ = drop_stale_stages(self.torch_stages, self.weight_hashes, WeightHasher())
        self._drop_stages(len(self.torch_stages) - len(current))
        return bool(self._substages)

    @property
    @override
    def pass_names(self) -> Sequence[str]:
        return [name for stage in self._substages for name in stage.pass_names]

    @property
    @override
    def covered_stages(self) -> Sequence[AnyStage]:
        return [*self.earlier_stages, self]

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        return f"{ONNX_HEADLINE}: {self.format_difference(mismatch, variation)}."

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        details = ["The module was exported in training mode. Call its eval() first."]
        if not self.is_training:
            return Explanation(pass_=self.pass_)
        return Explanation(details=details, properties={"stage": "training mode"}, pass_=self.pass_)

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        if self._has_module_changed():
            return Inconclusive("the module has changed since it was exported")
        return self

    @override
    def find_root_causes(self, oracle: OnnxOracle) -> BisectionResult[AnyStage]:
        self.skip_unloadable_models()
        pipeline = self.pipeline
        if pipeline is not None and pipeline.before and oracle.is_passing(pipeline.before):
            self.has_failing_pass = True
            return pipeline.find_root_causes(oracle)
        cause: StageRange[AnyStage]
        if self._has_module_changed():
            cause = StageRange(self, self)
        elif (narrowing := self._find_narrowing(oracle)) is not None:
            stage = _NarrowingStage(self, narrowing)
            cause = StageRange(stage, stage)
        elif self.is_training:
            cause = StageRange(self, self)
        else:
            cause = find_root_cause(self, oracle.is_passing)
        return BisectionResult([cause], None)

    def is_failing(self, samples: Sequence[Sample[Feed, NamedOutputs]]) -> bool:
        """Return whether the model differs from the source on `samples`, without a report."""
        assert self.before is not None
        try:
            oracle = Oracle(self.before, samples, get_tolerance(self.pass_))
        except CheckSkippedError:
            return False
        return isinstance(oracle.evaluate_observed(self.model), Mismatch)

    def _has_module_changed(self) -> bool:
        """Detect a change that no fingerprint covers, such as that of an environment variable."""
        if self.passing_sample is None or not self.torch_stages or self.before is None:
            return False
        if not isinstance(self.torch_stages[0].source, ModuleProgram):
            return False
        return self.is_failing([self.passing_sample])

    def _find_narrowing(self, oracle: OnnxOracle) -> Narrowing | None:
        """Return the narrowing that the failing sample violates, if all in-range samples pass."""
        if not self.narrowings or not isinstance(mismatch := oracle.evaluate(self.model), Mismatch):
            return None
        violated = [
            next((narrowing for narrowing in self.narrowings if narrowing.excludes(feed)), None)
            for feed in (self.signature.order_feed(sample.inputs) for sample in oracle.samples)
        ]
        in_range_samples = [
            sample
            for sample, narrowing in zip(oracle.samples, violated, strict=True)
            if not narrowing
        ]
        narrowing = violated[mismatch.sample_index]
        return None if narrowing is None or self.is_failing(in_range_samples) else narrowing


class _NarrowingStage(Stage[Feed, NamedOutputs]):
    """A range of sizes that tracing assumed, as the root cause of a mismatch."""

    rule = NARROWED_AXIS
    sides = ONNX_SIDES

    def __init__(self, export: ExportStage, narrowing: Narrowing) -> None:
        super().__init__(export.name, export.before, export.after)
        self._pass, self._narrowing = export.pass_, narrowing

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        return self.rule.format_message(**self._narrowing.message_fields)

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        self._narrowing.has_error = True
        difference = self.format_difference(evidence.mismatch, evidence.sample.variation)
        return Explanation(
            self._narrowing.cause.frames,
            details=[f"It is wrong outside that range: {difference}"],
            properties={"stage": "capture"},
            pass_=self._pass,
        )


def find_first_loadable(
    model: OnnxProgram, calls: Sequence[PassCall]
) -> tuple[OnnxProgram, Sequence[PassCall]]:
    """Return the first loadable model among `model` and the outputs of `calls`, and the later
    calls.

    Until its version is converted, a model may hold operators that its opset lacks.
    """
    models = [model, *(OnnxProgram(call.after) if call.after else model for call in calls)]
    for candidate in dict.fromkeys(models):
        if candidate.can_load():
            return candidate, calls[models.index(candidate) :]
    return model, calls


def _get_differing_outputs(graph: onnx.GraphProto, evidence: OnnxEvidence) -> list[str]:
    """Return the name in `graph` of the output that the mismatch is in, or else those of all."""
    names = [value.name for value in graph.output]
    final_names = list(evidence.oracle.get_expected(evidence.mismatch.sample_index))
    path = evidence.mismatch.path
    is_identified = path and path[0] in final_names and len(names) == len(final_names)
    return [names[final_names.index(path[0])]] if is_identified else names
