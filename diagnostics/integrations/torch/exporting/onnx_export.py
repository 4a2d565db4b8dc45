"""Collects the artifacts of one call of `torch.onnx.export`, and checks them when it returns."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from torch.export import ExportedProgram

from diagnostics.checking import CheckSkippedError, skip_on_error
from diagnostics.instrumentation import (
    BROKEN_IR,
    Pass,
    PatchedCall,
    attach_reproducer,
    write_reproducer,
)
from diagnostics.integrations.onnx.hooks import EXPORT_PIPELINE_CHECK
from diagnostics.integrations.onnx.versions import require_packages
from diagnostics.integrations.torch.exporting.axes import AxisReport
from diagnostics.integrations.torch.exporting.current import OpenExport
from diagnostics.integrations.torch.exporting.origins import Origins
from diagnostics.integrations.torch.exporting.runtime_errors import (
    register_node_locations,
    report_verification,
)
from diagnostics.integrations.torch.exporting.training import warn_of_training_mode

if TYPE_CHECKING:  # These need onnx, which an export with `dynamo=False` may lack.
    from diagnostics.integrations.onnx.pipeline import PipelineCheck
    from diagnostics.integrations.onnx.snapshots import Snapshot
    from diagnostics.integrations.torch.exporting.torchscript import Trace


class OnnxExport(OpenExport):
    is_onnx, expects_exceptions = True, False

    def __init__(self, call: PatchedCall) -> None:
        super().__init__(call)
        self.axes = AxisReport(call.recorder, self.axis_trace)
        self.trace: Trace | None = None
        self.verification: tuple[Any, BaseException | None] | None = None
        """The result and the exception of torch's `verify=True`."""
        self._recorder = call.recorder
        self._module: object = None
        self._is_training = False
        self._captured: ExportedProgram | None = None
        self._translation: tuple[ExportedProgram, Snapshot, PipelineCheck] | None = None
        self._skip_reason = "the exporter of this version of torch is not supported"
        self._can_check = False

    def set_module(self, module: object) -> None:
        """Store the `module` that is about to be traced. A retry of the capture is ignored."""
        if self._module is None:
            self._module, self._is_training = module, warn_of_training_mode(self._recorder, module)

    def start_trace(self, module: object, args: Any) -> None:
        """Begin the `Trace` of an export with `dynamo=False`."""
        self.set_module(module)
        if self._can_check:
            from diagnostics.integrations.torch.exporting.torchscript import Trace

            self.trace = Trace(module, args)

    def set_captured(self, captured: ExportedProgram) -> None:
        self._captured = captured
        if self._module is None:
            self.axis_trace.extend(self._recorder.get_state(Origins).get_axis_trace(captured))

    def set_translated(self, decomposed: ExportedProgram, model: Any) -> None:
        """Take a snapshot of the translated `model`, and collect the later ONNX passes for the
        check.
        """
        if not self._can_check:
            return
        from diagnostics.integrations.onnx.pipeline import PipelineCheck
        from diagnostics.integrations.onnx.snapshots import Snapshot

        pipeline = PipelineCheck(self.settings, is_in_export=True)
        try:
            self._translation = decomposed, Snapshot.from_model(model, pipeline.weights), pipeline
        except CheckSkippedError as error:
            self._skip_reason = str(error)
        else:
            EXPORT_PIPELINE_CHECK.set(pipeline)

    def verify_result(self) -> object:
        if (model := getattr(self._result, "model", None)) is None:
            return None
        from diagnostics.integrations.onnx.verifier import verify_model

        return verify_model(model, self.settings.verify)

    @override
    def before_pass(self, pass_: Pass) -> None:
        super().before_pass(pass_)
        if not self.settings.check_outputs:
            return
        try:
            require_packages()
        except CheckSkippedError as error:
            self._skip_reason = str(error)
        else:
            from diagnostics.integrations.onnx.execution import WORKER

            WORKER.start()
            self._can_check = True

    @override
    def set_result(self, result: Any, raised: BaseException | None) -> None:
        super().set_result(result, raised)
        EXPORT_PIPELINE_CHECK.set(None)

    @override
    def check_result(self, pass_: Pass, result: Any) -> None:
        model, is_checked = getattr(result, "model", None), False
        if self.settings.check_outputs:
            with skip_on_error(pass_):
                self._check_outputs(pass_, model)
                is_checked = True
        self.axes.report_narrowings()
        if model is not None:
            register_node_locations(pass_.recorder, model)
            if pass_.diagnostic.rule is BROKEN_IR and pass_.recorder.options.reproducers:
                self._write_invalid_model(pass_, model)
        if self.verification is not None and not is_checked:
            report_verification(pass_, *self.verification)

    @override
    def release(self) -> None:
        if self._translation is not None:
            for call in self._translation[2].take_calls():
                call.release()
        self._module = self._captured = self._translation = self.trace = self.verification = None

    def _write_invalid_model(self, pass_: Pass, model: Any) -> None:
        """Attach a reproducer to the error of `pass_`, whose `model` the verifier has rejected."""
        from diagnostics.integrations.onnx.reproducers import write_invalid_model_reproducer
        from diagnostics.integrations.onnx.snapshots import Snapshot

        def write_files(directory: Path) -> None:
            snapshot, verify = Snapshot.from_model(model), self.settings.verify
            write_invalid_model_reproducer(pass_.diagnostic, directory, snapshot, verify)

        directory = write_reproducer(pass_.recorder, pass_.name, write_files)
        attach_reproducer(pass_.diagnostic, directory)

    def _check_outputs(self, pass_: Pass, model: Any) -> None:
        """Compare the final `model` with its source. Raises `CheckSkippedError`."""
        if self.trace is None and self._translation is None:
            raise CheckSkippedError(self._skip_reason)
        from diagnostics.integrations.onnx.snapshots import Snapshot
        from diagnostics.integrations.torch.exporting.onnx_check import (
            check_export,
            create_export_stage,
        )

        example: list[Any] | None
        if self._translation is not None:
            decomposed, translated, pipeline = self._translation
            snapshots = translated, Snapshot.from_model(model, pipeline.weights)
            captured, calls = self._captured or decomposed, pipeline.take_calls()
            stage, example = create_export_stage(
                pass_, self._module, captured, decomposed, snapshots, calls
            )
        else:
            assert self.trace is not None
            stage, example = self.trace.create_stage(pass_)
        stage.is_training = self._is_training
        check_export(stage, self.settings, example, self.axes)
