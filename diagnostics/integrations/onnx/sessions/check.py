"""Checks a session against the chain of stages that produced its model, on the host's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from diagnostics.checking import (
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    Lineage,
    Mismatch,
    NamedOutputs,
    ProgramError,
    Sample,
    check_chain,
    get_coverage_rows,
    get_tolerance,
    run_or_fail,
)
from diagnostics.instrumentation import Pass, Recorder
from diagnostics.integrations.onnx.deferred import cancel_check, defer_check
from diagnostics.integrations.onnx.execution import SessionConfig
from diagnostics.integrations.onnx.padding import clear_padding
from diagnostics.integrations.onnx.pipeline import check_pending_passes
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.samples import OnnxSample, create_sample, create_samples
from diagnostics.integrations.onnx.sessions.default_session import cancel_default_session
from diagnostics.integrations.onnx.sessions.names import SessionNames
from diagnostics.integrations.onnx.sessions.stages import (
    LoadingProgram,
    SessionStage,
    create_session_stages,
)
from diagnostics.integrations.onnx.snapshots import Snapshot, get_model_key, load_snapshot
from diagnostics.integrations.onnx.stages import AnyStage


class SessionCheck:
    """The checks of one session, whose stages are named after `name` and `file_name`."""

    def __init__(self, name: str, file_name: str, model: Snapshot, config: SessionConfig) -> None:
        self._name, self._file_name = name, file_name
        self._model, self._session = model, OnnxProgram(model, config)
        self._model_key = get_model_key(model)
        self._min_cosine = CheckSettings().get_min_cosine()
        self._stages: list[SessionStage] = []
        self._chain: list[AnyStage] = []  # The model's lineage, followed by `_stages`.

    def prepare_chain(self, recorder: Recorder, settings: CheckSettings) -> list[tuple[str, str]]:
        """Look up the model's lineage. Return the coverage rows that count its runs."""
        check_pending_passes(recorder)
        self._min_cosine = settings.get_min_cosine()
        name = self._get_stage_name(recorder)
        self._stages = create_session_stages(name, self._session, self._min_cosine)
        self._chain = [*recorder.get_state(Lineage).get_chain(self._model_key), *self._stages]
        return get_coverage_rows(self._chain)

    def check_run(self, pass_: Pass, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> bool:
        """Check a run that returned `outputs` for `inputs`. Return False after a mismatch."""
        sample = self._create_sample(inputs)
        names = [value.name for value in self._session.interface.output]
        if not outputs.keys() >= set(names):  # The host has requested only some of them.
            outputs = {**self._session.run(sample.inputs), **outputs}
        actual = NamedOutputs((name, outputs[name]) for name in names)
        if self._stages[0].is_unresolvable(sample, get_tolerance(pass_)):
            self._stages[0].mark_lossy(self._min_cosine)
        if self._chain[-1].is_lossy:
            actual = clear_padding(inputs, actual)
        self._cancel_deferred_checks(pass_.recorder, self._chain)
        results = check_chain(pass_, self._chain, attrs.evolve(sample, actual=actual))
        return not any(isinstance(result.verdict, Mismatch) for result in results)

    def find_failing_chain(self, inputs: Mapping[str, Any]) -> list[AnyStage]:
        """Return the stages up to the one after which the model fails on `inputs`.

        The list is empty if no stage is at fault, as for invalid inputs.
        """
        feed = self._create_sample(inputs).inputs
        for index, stage in reversed(list(enumerate(self._chain))):
            if stage.has_failed or stage.after is None:
                break
            if not isinstance(run_or_fail(stage.after, feed), ProgramError):
                break
            source = stage.before if stage.refresh() else None
            if source and not isinstance(run_or_fail(source, feed), CheckSkippedError):
                return self._chain[: index + 1]
        return []

    def check_failure(
        self, pass_: Pass, stages: Sequence[AnyStage], inputs: Mapping[str, Any]
    ) -> None:
        """Report the failure on `inputs` of the `stages` that `find_failing_chain` returned."""
        self._cancel_deferred_checks(pass_.recorder, stages)
        check_chain(pass_, stages, self._create_sample(inputs))

    def fails_only_when_optimized(self) -> bool:
        return not self._session.can_load() and OnnxProgram(self._model).can_load()

    def check_load(self, pass_: Pass) -> None:
        """Report the optimizer that makes the model fail to load."""
        programs = LoadingProgram(self._model), LoadingProgram(self._model, self._session.config)
        self._cancel_deferred_checks(pass_.recorder, ())
        sample: OnnxSample = Sample({}, InputOrigin.CALL)
        check_chain(pass_, [SessionStage(self._get_stage_name(pass_.recorder), *programs)], sample)

    def add_optimized_model(self, pass_: Pass, path: str, settings: CheckSettings) -> None:
        """Add the optimized model that the session has written to `path` to the lineage."""
        if path.endswith(".ort"):
            raise CheckSkippedError("the optimized model is in onnxruntime's own format")
        optimized = load_snapshot(path)
        if (key := get_model_key(optimized)) == self._model_key:
            return
        stages = create_session_stages(
            pass_.name, self._session, settings.get_min_cosine(), OnnxProgram(optimized)
        )
        lineage, keys = pass_.recorder.get_state(Lineage), [self._model_key, *stages[:-1], key]
        for index, stage in enumerate(stages):
            lineage.add(pass_, keys[index + 1], stage, keys[index])

        def check_stages() -> None:
            for stage in stages:
                stage.has_result = True
            for sample in create_samples(pass_, stages[0].baseline, settings, is_typical=True):
                check_chain(pass_, stages, Sample(sample.inputs, sample.origin))

        defer_check(pass_, stages[-1], pass_.name, check_stages)

    def _create_sample(self, inputs: Mapping[str, Any]) -> OnnxSample:
        return create_sample(self._session.interface, inputs, InputOrigin.CALL)

    def _get_stage_name(self, recorder: Recorder) -> str:
        names = recorder.get_state(SessionNames)
        return names.get_stage_name(self._name, self._model_key, self._file_name)

    def _cancel_deferred_checks(self, recorder: Recorder, stages: Sequence[AnyStage]) -> None:
        cancel_default_session(recorder, self._model_key)
        for stage in stages:
            cancel_check(recorder, stage)
