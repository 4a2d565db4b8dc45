"""`check_outputs`: compares a model's outputs before and after a series of passes.

The first pass that changes the model is checked immediately. Later passes on the same model are
checked together, in one run, when a pass gets another model or the log is read.
"""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

from diagnostics.checking import (
    CheckSettings,
    CheckSkippedError,
    Lineage,
    Match,
    Mismatch,
    get_tally,
    report_result,
    report_unchecked,
    run_check,
    skip_on_error,
)
from diagnostics.instrumentation import Pass, Recorder
from diagnostics.integrations.onnx.calls import PassCall, iter_recorded_calls
from diagnostics.integrations.onnx.deferred import defer_warning
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.samples import OnnxSample, can_create_samples, create_samples
from diagnostics.integrations.onnx.snapshots import Snapshot, Weights, get_model_key
from diagnostics.integrations.onnx.stages import PipelineStage, report_unchanged


class PipelineCheck:
    """Collects pass calls, and is queued in its recorder's `deferred` unless `is_in_export`.

    An export sets `hooks.EXPORT_PIPELINE_CHECK`, takes its snapshots with `weights`, and checks
    `PipelineStage(check.take_calls())` as one of its substages.
    """

    def __init__(self, settings: CheckSettings, is_in_export: bool = False) -> None:
        self.settings = settings
        self.weights = Weights()
        self.calls: list[PassCall] = []
        self._is_in_export = is_in_export
        self._has_compared = False
        self._model_id = 0
        # After a match, later passes are compared with the same source on the same samples.
        self._passing_calls: Sequence[PassCall] = ()
        self._last_passing: Snapshot | None = None
        self._samples: Sequence[OnnxSample] = ()

    @classmethod
    def get_or_create(
        cls, model: Any, recorder: Recorder, settings: CheckSettings
    ) -> PipelineCheck:
        """Return this thread's pending check if it is of `model`, or else a new one."""
        check = recorder.deferred_checks.pop((cls, get_ident()), None)
        if isinstance(check, cls):
            has_same_inputs = check.settings.inputs is settings.inputs
            if check._model_id == id(model) and has_same_inputs:
                return check
            check.flush()
        return cls(settings)

    def add_call(self, call: PassCall, model: Any, pass_: Pass) -> None:
        """Add `call`, which has returned `model`. If it raised, its `after` is None."""
        recorder = pass_.recorder
        if not self._is_in_export and self.calls and call.before != self.calls[-1].after:
            self.flush()  # The host has edited the model between two passes.
        if call.before is None or call.after is None:
            if pass_.error_message is None:
                report_unchecked(pass_, call.skip_reason)
            if not self._is_in_export:
                self.flush()
            call.release()
            return
        self.calls.append(call)
        get_tally(recorder).add_pending_check((self, call.name), call.name)
        if not self._is_in_export:
            self._model_id, recorder.deferred_checks[type(self), get_ident()] = id(model), self
            # A worker process may be terminated before its log is saved.
            is_first_change = not self._has_compared and call.before != call.after
            if recorder.is_worker_process() or (
                is_first_change and can_create_samples(self.settings)
            ):
                self._has_compared = True
                self.flush()

    def take_calls(self) -> list[PassCall]:
        """Remove and return the pending calls. The caller must then report their verdict."""
        calls, self.calls = self.calls, []
        for call in calls:
            if call.pass_ is not None:
                get_tally(call.pass_.recorder).remove_pending_check((self, call.name))
        return calls

    def __call__(self) -> None:
        """Check the pending calls, because the log is being read."""
        self.flush(is_final=True)

    def flush(self, is_final: bool = False) -> None:
        """Check the pending calls. Unless `is_final`, a later session may supply missing inputs."""
        if not self.calls:
            return
        modifying_calls = [call for call in self.calls if call.before != call.after]
        pass_ = (modifying_calls or self.calls)[0].pass_
        assert pass_ is not None
        with skip_on_error(pass_, (call.name for call in iter_recorded_calls(modifying_calls))):
            if modifying_calls:
                self._compare_outputs(pass_, is_final)
            else:
                report_unchanged(pass_, PipelineStage(self.calls))
        calls = self.take_calls()
        for call in () if modifying_calls else calls:
            call.release()

    def _compare_outputs(self, pass_: Pass, is_final: bool) -> None:
        """Add the pending calls to the lineage, and compare their output model with the source."""
        start, end = PipelineStage(self.calls).get_snapshots()
        if start != self._last_passing:
            self._passing_calls, self._samples = [], ()
        # The lineage gets one stage for all consecutive calls, so that it is one coverage row.
        full_stage = PipelineStage([*self._passing_calls, *self.calls])
        source = full_stage.get_snapshots()[0]
        lineage = pass_.recorder.get_state(Lineage)
        lineage.add(pass_, get_model_key(end), full_stage, get_model_key(source))
        if not can_create_samples(self.settings):
            return  # A session may run the model later.
        full_stage.has_result = True
        try:
            self._samples = self._samples or create_samples(
                pass_, OnnxProgram(source), self.settings
            )
        except CheckSkippedError as error:
            if is_final or self.settings.inputs:
                raise
            defer_warning(pass_, full_stage, str(error))
            return
        stage = PipelineStage(self.calls, source)
        result = run_check(pass_, stage, self._samples, searches=not stage.has_broken_ir)
        report_result(pass_, result)
        full_stage.has_failed = isinstance(result.verdict, Mismatch)
        if isinstance(result.verdict, Match):
            self._last_passing, self._passing_calls = end, full_stage.calls


def check_pending_passes(recorder: Recorder) -> None:
    """Check the deferred passes of every thread, which adds them to the lineage."""
    for key, check in list(recorder.deferred_checks.items()):
        if isinstance(check, PipelineCheck) and recorder.deferred_checks.pop(key, None) is not None:
            check.flush()
