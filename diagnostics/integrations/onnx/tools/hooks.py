"""The hooks around one call of a tool: the verifier, and the check of its outputs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, override

from diagnostics.checking import (
    CheckHook,
    CheckSettings,
    CheckSkippedError,
    InputOrigin,
    Lineage,
    get_tally,
    merge_settings,
    run_and_report,
)
from diagnostics.instrumentation import (
    BROKEN_IR,
    CallPlan,
    Hook,
    Instrumentor,
    Pass,
    PatchedCall,
    ReproducerHook,
    Verifier,
    VerifierError,
    register_planner,
)
from diagnostics.integrations.onnx.deferred import defer_check, defer_warning
from diagnostics.integrations.onnx.execution import WORKER
from diagnostics.integrations.onnx.sessions.tool_runs import CURRENT_TOOL, ToolRun
from diagnostics.integrations.onnx.tools import PassList
from diagnostics.integrations.onnx.versions import require_packages

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.snapshots import Snapshot


class ToolCall(NamedTuple):
    """The description of one call of a tool. Each model is a `ModelProto` or a path."""

    name: str
    model: Any
    get_output_model: Callable[[Any], Any]
    """Returns the output model, given the tool's return value."""
    pass_list: PassList | None = None
    semantic_arguments: Sequence[str] = ()
    """The arguments that ask the tool for a model that computes something else."""
    is_lossy: bool = False
    needs_typical_inputs: bool = False
    """Whether edge cases may be invalid for the output model, so that real inputs are preferred."""
    args: tuple[Any, ...] | None = None
    """Positional arguments that replace those of the call."""


type ToolDescriber = Callable[[PatchedCall], ToolCall | None]


def register_tool(
    instrumentor: Instrumentor[CheckSettings], *targets: str, needs_typical_inputs: bool = False
) -> Callable[[ToolDescriber], None]:
    """Record each outermost call of `targets` as the `ToolCall` of the decorated function."""

    def register(describe: ToolDescriber) -> None:
        @register_planner(instrumentor, *targets)
        def plan_call(patched: PatchedCall) -> CallPlan | None:
            try:
                if CURRENT_TOOL.get() or (call := describe(patched)) is None:
                    return None
            except KeyError:  # A required argument is missing, for which the tool raises.
                return None
            return _plan_tool(patched, call._replace(needs_typical_inputs=needs_typical_inputs))

    return register


def _plan_tool(patched: PatchedCall, call: ToolCall) -> CallPlan:
    """Return the plan that records `patched` as the pass `call.name`, with its checks."""
    settings, models = merge_settings(patched.settings), [call.model]
    hooks: list[Hook] = []
    run = ToolRun()
    if settings.verify:
        hooks.append(Verifier(lambda: _verify_model(models[-1], settings)))
    if patched.recorder.options.reproducers:
        hooks.append(_InputWriter(models, settings))
    if settings.check_outputs:
        hooks.append(_OutputCheck(call._replace(model=None, args=None), run, models, settings))

    def on_call_end(result: Any, raised: BaseException | None) -> None:
        CURRENT_TOOL.set(None)
        if raised is None:
            models.append(call.get_output_model(result))

    CURRENT_TOOL.set(run)
    return CallPlan(call.name, hooks, on_call_end, call.args)


def _load_model(model: Any) -> Snapshot:
    """Return a snapshot of a `ModelProto` or a path. Raises `CheckSkippedError`."""
    require_packages("onnx_ir")
    from diagnostics.integrations.onnx.snapshots import load_snapshot

    return load_snapshot(model)


def _verify_model(model: Any, settings: CheckSettings) -> object:
    """Run the verifier on a `ModelProto` or a path. Raises `VerifierError` if it is unreadable."""
    try:
        snapshot = _load_model(model)
    except CheckSkippedError as error:
        raise VerifierError(str(error)) from None
    from diagnostics.integrations.onnx.verifier import verify_model

    return verify_model(snapshot.restore(), settings.verify)


class _InputWriter(ReproducerHook):
    """Saves the input of a tool that raises, crashes or breaks the model, and its broken output."""

    def __init__(self, models: list[Any], settings: CheckSettings) -> None:
        super().__init__(functools.partial(_write_input, models))
        self._models, self._verify = models, settings.verify

    @override
    def after_pass(self, pass_: Pass) -> None:
        super().after_pass(pass_)
        directory = self.get_attached_directory(pass_.diagnostic)
        if directory is not None and pass_.diagnostic.rule is BROKEN_IR:
            from diagnostics.integrations.onnx.reproducers import write_invalid_model_reproducer

            model = _load_model(self._models[-1])
            write_invalid_model_reproducer(pass_.diagnostic, directory, model, self._verify)


def _write_input(models: list[Any], directory: Path) -> None:
    with contextlib.suppress(CheckSkippedError):  # The tool itself reports an unreadable input.
        model = _load_model(models[0])
        from diagnostics.integrations.onnx.scripts import INPUT_NAME

        model.save(directory / INPUT_NAME)


class _OutputCheck(CheckHook):
    """Checks a tool's outputs. `models` has its input, and its output once it has returned."""

    def __init__(
        self, call: ToolCall, run: ToolRun, models: list[Any], settings: CheckSettings
    ) -> None:
        self._call, self._run = call, run
        self._models, self._settings = models, settings
        self._before: Snapshot | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        """Take the input's snapshot now, because the tool may edit it or overwrite its file."""
        for name in self._call.semantic_arguments:
            raise CheckSkippedError(f"{name}= requests a model with different outputs")
        require_packages()
        WORKER.start()
        self._before = _load_model(self._models[0])

    @override
    def after_pass(self, pass_: Pass) -> None:
        before, model = self._before, self._models[-1]
        self._before = None
        self._models.clear()
        if pass_.error_message is not None:  # A model that the tool broke has its error already.
            get_tally(pass_.recorder).record_mismatch()
        elif before is not None:
            self._check_output_model(pass_, before, model)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        self._before = None
        self._models.clear()

    def _check_output_model(self, pass_: Pass, before: Snapshot, model: Any) -> None:
        """Add `model` to the lineage, and compare it with `before` now or when the log is read."""
        from diagnostics.integrations.onnx.programs import OnnxProgram
        from diagnostics.integrations.onnx.samples import (
            can_create_samples,
            create_sample,
            create_samples,
            restrict_inputs,
        )
        from diagnostics.integrations.onnx.snapshots import get_model_key, load_snapshot
        from diagnostics.integrations.onnx.stages import report_unchanged
        from diagnostics.integrations.onnx.tools.stages import OptimizerStage, ToolStage

        settings, first_feed = self._settings, self._run.first_feed
        is_typical, is_lossy = self._call.needs_typical_inputs, self._call.is_lossy
        after = load_snapshot(model, before.weights)
        stage = ToolStage(pass_, before, after)
        if self._call.pass_list is not None:
            stage = OptimizerStage(pass_, before, after, self._call.pass_list)
        if is_lossy:
            stage.mark_lossy(settings.get_min_cosine())
        key, parent_key = get_model_key(after), get_model_key(before)
        pass_.recorder.get_state(Lineage).add(pass_, key, stage, parent_key)

        def compare_outputs() -> None:
            stage.has_result = True
            graph = restrict_inputs(before, after)
            # A calibrated quantizer is valid only for inputs like its calibration data.
            if is_lossy and first_feed is not None and not settings.inputs:
                samples = [create_sample(graph, first_feed, InputOrigin.EXAMPLE)]
            else:
                source = OnnxProgram(before)
                samples = create_samples(pass_, source, settings, graph, is_typical=is_typical)
            run_and_report(pass_, stage, samples)

        has_inputs = can_create_samples(settings)
        if key == parent_key and (is_typical or not has_inputs):
            report_unchanged(pass_, stage)
        elif has_inputs and (settings.inputs or not is_typical):
            try:
                compare_outputs()
            except CheckSkippedError as error:
                if settings.inputs:
                    raise
                defer_warning(pass_, stage, str(error))
        else:
            defer_check(pass_, stage, stage.name, compare_outputs)
