"""The hooks around an ONNX pass: snapshots, counters, and the attribution of errors to rules."""

import contextlib
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import attrs

from diagnostics.checking import (
    CheckSettings,
    CheckSkippedError,
    Verify,
    find_root_cause,
    format_skip_setting,
    get_tally,
    skip_on_error,
)
from diagnostics.counters import add_stat_value
from diagnostics.instrumentation import (
    BROKEN_IR,
    Hook,
    IrPrinter,
    Pass,
    ReproducerHook,
    Verifier,
    VerifierError,
    begin_cause_section,
    get_cause_chain,
    get_chain_locations,
    is_false,
    reraise_interruption,
    summarize_exception,
)
from diagnostics.integrations.onnx.calls import Application, PassCall, is_pure
from diagnostics.integrations.onnx.rewrites import find_raising_application
from diagnostics.integrations.onnx.versions import require_packages

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.pipeline import PipelineCheck
    from diagnostics.integrations.onnx.programs import OnnxProgram
    from diagnostics.integrations.onnx.snapshots import Snapshot

# The check of the export in progress, which compares all of its passes together.
EXPORT_PIPELINE_CHECK: ContextVar[PipelineCheck | None] = ContextVar(
    "ONNX pipeline check", default=None
)


class ObservedModel:
    """A model, with its text and its validity cached until the next pass runs."""

    def __init__(self, model: Any, verify: Verify) -> None:
        self._verify = verify
        self.reset(model)

    def reset(self, model: Any) -> None:
        self.model = model
        self._text: str | None = None
        self._is_valid = False

    def get_text(self) -> str:
        from diagnostics.integrations.onnx.printing import format_model

        if self._text is None:
            self._text = format_model(self.model)
        return self._text

    def verify(self) -> object:
        """Run the verifier and return its result, unless it has already accepted the model."""
        from diagnostics.integrations.onnx.verifier import verify_model

        verdict = None if self._is_valid else verify_model(self.model, self._verify)
        self._is_valid = not is_false(verdict)
        return verdict


def create_hooks(
    call: PassCall, observed: ObservedModel, settings: CheckSettings, printer: IrPrinter
) -> list[Hook]:
    """Return the hooks of the pass of `call`, in the order in which they must run."""
    tracing = _TracingHook(call, observed, settings)
    if call.is_container:  # Its passes have the diffs and the verdicts.
        return [tracing]
    if call.is_cleanup:
        return [printer]

    def write_input(directory: Path) -> None:
        from diagnostics.integrations.onnx import reproducers

        reproducers.write_input(directory, call, observed.model)

    # A pass inside this one may find the model mid-edit, which is not a fault of the input.
    verifier, input_writer = Verifier(observed.verify, builds_ir=True), ReproducerHook(write_input)
    attribution = _AttributionHook(call, observed, settings.verify, verifier, input_writer)
    return [*([verifier] if settings.verify else []), printer, tracing, input_writer, attribution]


class _TracingHook(Hook):
    """Adds the call to its tree, and passes the outermost call to the pipeline's check."""

    def __init__(self, call: PassCall, observed: ObservedModel, settings: CheckSettings) -> None:
        self._call, self._observed, self._settings = call, observed, settings
        self._pipeline: PipelineCheck | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        call, settings, model = self._call, self._settings, self._observed.model
        call.pass_ = pass_
        if settings.check_outputs and call.parent is None:
            get_tally(pass_.recorder).mark_requested()
            with skip_on_error(pass_):
                require_packages()
                from diagnostics.integrations.onnx.pipeline import PipelineCheck

                export_check = EXPORT_PIPELINE_CHECK.get()
                self._pipeline = export_check or PipelineCheck.get_or_create(
                    model, pass_.recorder, settings
                )
                call.weights = self._pipeline.weights
        elif pass_.recorder.options.reproducers and not (call.weights or call.is_container):
            from diagnostics.integrations.onnx.snapshots import Weights

            call.weights = Weights()
        if settings.verify or call.weights is not None:
            call.record_start(model)

    @override
    def after_pass(self, pass_: Pass) -> None:
        self._call.record_end(self._observed.model)
        self.after_pass_failed(pass_, None)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception | None) -> None:
        for name, count in self._call.counts.items():
            add_stat_value(name, count)
        if self._pipeline is not None:
            self._pipeline.add_call(self._call, self._observed.model, pass_)

    @override
    def handle_hook_error(self, pass_: Pass, error: Exception) -> None:
        if not self._settings.check_outputs:
            return super().handle_hook_error(pass_, error)
        with skip_on_error(pass_):
            raise error


class _AttributionHook(Hook):
    """Adds the rule and a minimized reproducer to the error of a pass that fails."""

    def __init__(
        self,
        call: PassCall,
        observed: ObservedModel,
        verify: Verify,
        verifier: Verifier,
        input_writer: ReproducerHook,
    ) -> None:
        self._call, self._observed, self._verify = call, observed, verify
        self._verifier, self._input_writer = verifier, input_writer
        self._before: Snapshot | None = None
        self._input_model: Any = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        self._before = self._call.before
        if self._verify and self._before is None and is_pure(self._call.runner):
            from diagnostics.integrations.onnx.snapshots import clone_model

            with contextlib.suppress(ValueError, RuntimeError):  # The model is already invalid.
                self._input_model = clone_model(self._observed.model)

    @override
    def after_pass(self, pass_: Pass) -> None:
        if pass_.error_message is not None and pass_.diagnostic.rule is BROKEN_IR:
            with contextlib.suppress(CheckSkippedError):  # Its weights cannot be read.
                self._explain_broken_ir(pass_)
        self._before = self._input_model = None

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        if pass_.results and pass_.results[0] is pass_.diagnostic:
            self._explain_exception(pass_, exception)

    def _explain_broken_ir(self, pass_: Pass) -> None:
        """Bisect the rules of `pass_` for the one after which the verifier fails."""
        from diagnostics.integrations.onnx import reproducers, stages
        from diagnostics.integrations.onnx.snapshots import Snapshot

        call, diagnostic, violation = self._call, pass_.diagnostic, self._verifier.last_violation
        if violation is None or (self._before is None and self._input_model is None):
            return
        call.before = self._before or Snapshot.from_model(self._input_model)
        root: stages.AnyStage = stages.PassStage(call)
        stage = find_root_cause(root, self._is_valid).first
        assert isinstance(stage, stages.PassStage)
        if stage.application is not None:
            rerun = stages.PipelineStage([stage.call]).run_without([stage.name])
            is_avoided = rerun is not None and self._is_valid(rerun.after)
            effect = "avoids it" if is_avoided else None
            _attribute_to_rule(pass_, stage.application, f"broke the IR: {violation.cause}", effect)
        if (directory := self._input_writer.get_attached_directory(diagnostic)) is not None:
            is_valid = None if callable(self._verify) else self._is_valid
            reproducers.write_broken_ir_reproducer(diagnostic, directory, stage, is_valid)

    def _explain_exception(self, pass_: Pass, exception: Exception) -> None:
        """Attribute `exception` to the rule that raised it, and minimize the reproducer."""
        call, diagnostic, chain = self._call, pass_.diagnostic, get_cause_chain(exception)
        if (application := find_raising_application(call, exception)) is not None:
            application.record_nodes([node := application.node])
            node_text = f"node '{node.name}'" if node.name else f"a {node.op_type} node"
            predicate = f"raised at {node_text}: {summarize_exception(chain[-1])}"
            _attribute_to_rule(pass_, application, predicate, "skips it")
            for location in get_chain_locations(chain)[:1]:
                diagnostic.with_related_location(
                    attrs.evolve(location, message="The exception was raised here")
                )
        directory = self._input_writer.get_attached_directory(diagnostic)
        if directory is not None and self._before is not None:
            from diagnostics.integrations.onnx import reproducers

            call.before = self._before  # `PipelineCheck` has released the call's snapshots.
            reproducers.write_exception_reproducer(
                diagnostic, directory, call, application, chain[-1]
            )

    def _is_valid(self, program: OnnxProgram | Any) -> bool | None:
        """Return whether the verifier accepts `program`, or None if the verifier itself fails."""
        from diagnostics.integrations.onnx.verifier import verify_model

        try:
            return not is_false(verify_model(program.snapshot.restore(), self._verify))
        except VerifierError:
            return None
        except Exception as error:
            reraise_interruption(error)
            return False


def _attribute_to_rule(
    pass_: Pass, application: Application, predicate: str, skip_effect: str | None
) -> None:
    """Rewrite the error of `pass_` as `application` followed by `predicate`.

    `skip_effect` is the clause that describes the effect of skipping the rule, if that is known.
    """
    diagnostic, name = pass_.diagnostic, application.rewrite.name
    if application.location is not None and application.location.uri:
        diagnostic.locations.insert(0, application.location)
        pass_.ir = pass_.ir and pass_.ir._replace(is_main_location=False)
    diagnostic.message = f"{application} {predicate}"
    diagnostic.properties["culprit"] = name
    begin_cause_section(diagnostic)
    if skip_effect is not None:
        diagnostic.error("%s %s.", format_skip_setting([name]), skip_effect)
    for detail in application.format_change():
        diagnostic.error("%s", detail)
    for location in application.locate_definition():
        diagnostic.with_related_location(location)
