"""Checks a finished ONNX export, and registers it for the checks of the host's later runs."""

import sys
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from torch.export import ExportedProgram

from diagnostics.checking import (
    CheckSettings,
    Inconclusive,
    Lineage,
    Match,
    Mismatch,
    Verdict,
    check_earliest_source,
    get_tally,
    run_and_report,
)
from diagnostics.instrumentation import Pass
from diagnostics.integrations.onnx.calls import PassCall
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.locations import explain_nodes, find_named_nodes
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.samples import OnnxSample
from diagnostics.integrations.onnx.sessions.default_session import defer_default_session
from diagnostics.integrations.onnx.snapshots import Snapshot, get_model_key
from diagnostics.integrations.onnx.stages import PipelineStage
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.axes import AxisReport
from diagnostics.integrations.torch.exporting.fingerprints import WeightHasher
from diagnostics.integrations.torch.exporting.onnx_samples import (
    ResizedSamples,
    create_base_samples,
)
from diagnostics.integrations.torch.exporting.onnx_signature import (
    OnnxSignature,
    find_symbolic_nodes,
)
from diagnostics.integrations.torch.exporting.onnx_stages import (
    ExportStage,
    TranslationStage,
    find_first_loadable,
)
from diagnostics.integrations.torch.exporting.origins import Origins, drop_stale_stages
from diagnostics.integrations.torch.exporting.programs import ExportedGraphProgram
from diagnostics.integrations.torch.exporting.retention import Retention
from diagnostics.integrations.torch.exporting.runtime_errors import report_session_error
from diagnostics.integrations.torch.exporting.stages import (
    CaptureStage,
    GraphStage,
    TorchStage,
)

_MAX_RETAINED_SAMPLE_BYTES = 2**22


def create_export_stage(
    pass_: Pass,
    module: object,
    captured: ExportedProgram,
    decomposed: ExportedProgram,
    snapshots: tuple[Snapshot, Snapshot],
    calls: Sequence[PassCall],
) -> tuple[ExportStage, list[Any] | None]:
    """Return the stage of an export with `dynamo=True`, and its example inputs.

    `module` is None if the host passed `captured` itself. `snapshots` are the translated and the
    final model, and `calls` are the ONNX passes between them.
    """
    recorder, hasher = pass_.recorder, WeightHasher()
    translated, final = map(OnnxProgram, snapshots)
    if find_symbolic_nodes(decomposed):
        translated, calls = find_first_loadable(translated, calls)
    signature = OnnxSignature.from_exported(final.snapshot.to_proto().graph, decomposed, translated)
    origins, decomposed_graph = recorder.get_state(Origins), ExportedGraphProgram(decomposed)
    key, captured_graph = origins.get_graph(captured)
    weight_hashes = hasher.hash_weights(captured_graph.get_weights())
    earlier_stages, _ = drop_stale_stages(origins.get_chain(key), weight_hashes, hasher)
    stages: list[TorchStage] = list(earlier_stages)
    if module is not None:
        stages.append(CaptureStage(pass_, "capture", module, captured_graph))
    stages.append(GraphStage(pass_, "decomposition", captured_graph, decomposed_graph))
    stages = [stage.wrap(signature) for stage in stages]
    stages.append(TranslationStage(pass_, decomposed_graph, translated, signature))
    pipeline = PipelineStage(calls) if calls else None
    stage = ExportStage(pass_, stages, pipeline, final, earlier_stages)
    stage.weight_hashes = weight_hashes

    leaves, _ = _compat.flatten_example_inputs(captured)
    owner, *dependents = (source for source in (module, captured, decomposed) if source is not None)
    retention = recorder.get_state(Retention)
    retention.attach(owner, dependents)
    retention.retain([owner, *dependents], captured_graph.get_tensors())
    return stage, None if captured.example_inputs is None else signature.select_inputs(leaves)


def check_export(
    stage: ExportStage, settings: CheckSettings, example: Sequence[Any] | None, axes: AxisReport
) -> None:
    """Compare the model with the earliest source that runs. Raises `CheckSkippedError`."""
    pass_ = stage.pass_
    stage.narrowings = axes.narrowings
    try:
        samples = create_base_samples(pass_, stage.model, settings, example)
        _require_running_translation(stage, samples)
    except SessionError as error:
        get_tally(pass_.recorder).record_unchecked()
        frames = explain_nodes(find_named_nodes(stage.model.snapshot, error.node_name)).frames
        report_session_error(pass_, error, frames)
        return
    if stage.pipeline is not None and stage.pipeline.has_broken_ir:
        get_tally(pass_.recorder).record_mismatch()  # The pass that broke the model has its error.
        return
    verdict = _compare_with_source(stage, samples, settings, axes)
    if stage.has_failing_pass or not isinstance(verdict, Inconclusive):
        pass_.recorder.get_state(Lineage).add(pass_, get_model_key(stage.model.snapshot), stage)
        byte_count = sum(map(_count_bytes, samples[0].inputs.values()))
        if isinstance(verdict, Match) and byte_count <= _MAX_RETAINED_SAMPLE_BYTES:
            stage.passing_sample = attrs.evolve(samples[0], actual=None)
    if stage.has_failed and stage.pipeline is not None and not stage.has_failing_pass:
        # A fault before the passes must not hide one in them.
        unobserved = [attrs.evolve(sample, actual=None) for sample in samples]
        verdict = run_and_report(pass_, stage.pipeline, unobserved).verdict
        stage.has_failing_pass = isinstance(verdict, Mismatch)
    # A default session adds no information if a pass has corrupted the model, perhaps to all NaN.
    has_session_error = any(isinstance(sample.actual, SessionError) for sample in samples)
    if not stage.has_failing_pass and not has_session_error:
        defer_default_session(pass_, stage.model.snapshot, samples[0].inputs, samples[0].origin)


def _compare_with_source(
    stage: ExportStage, samples: Sequence[OnnxSample], settings: CheckSettings, axes: AxisReport
) -> Verdict:
    """Check `stage` on `samples` and their resized versions, and return the final verdict."""
    resized: ResizedSamples | None = None

    def create_samples() -> list[OnnxSample]:
        nonlocal resized
        assert stage.before is not None
        resized, run = None, stage.before.run
        base_samples = [attrs.evolve(sample, expected=run(sample.inputs)) for sample in samples]
        if stage.torch_stages and settings.may_generate_inputs():
            resized = ResizedSamples(stage, base_samples[0], axes)
        return [*base_samples, *(resized.samples if resized else ())]

    verdict = check_earliest_source(stage.pass_, stage, create_samples)[-1].verdict
    for narrowing in resized.tried_narrowings if resized else ():
        narrowing.is_harmless |= isinstance(verdict, Match)
    return verdict


def _require_running_translation(stage: ExportStage, samples: Sequence[OnnxSample]) -> None:
    """Raise the model's `SessionError` unless an ONNX pass introduced it.

    A translation that onnxruntime rejects may be valid for another runtime.
    """
    for sample in samples:
        if isinstance(sample.actual, SessionError):
            stage.skip_unloadable_models()
            if stage.pipeline is None or stage.pipeline.before is None:
                raise sample.actual
            try:
                stage.pipeline.before.run(sample.inputs)
            except SessionError:
                raise sample.actual from None


def _count_bytes(value: object) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else sys.maxsize
