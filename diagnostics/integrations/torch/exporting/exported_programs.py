"""`torch.export.export` and `run_decompositions`, checked when the host runs `program.module()`."""

import functools
from collections.abc import Sequence
from typing import Any, override

import torch
from torch.export import ExportedProgram

from diagnostics.checking import (
    CheckSettings,
    CheckSkippedError,
    merge_settings,
    skip_on_error,
)
from diagnostics.instrumentation import (
    CallPlan,
    Function,
    Instrumentor,
    Pass,
    PatchedCall,
    drop_catching_frame,
    skip_in_stacklevel,
    wrap_with_recording,
)
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.current import OpenExport
from diagnostics.integrations.torch.exporting.monitors import CallMonitor
from diagnostics.integrations.torch.exporting.origins import Origins
from diagnostics.integrations.torch.exporting.programs import (
    Call,
    ExportedGraphProgram,
    clone_inputs,
    get_named_weights,
)
from diagnostics.integrations.torch.exporting.stages import (
    CaptureStage,
    GraphStage,
    TorchStage,
)

_MODULE_CALL_NAME = "ExportedProgram.module()"


class ProgramExport(OpenExport):
    """A call that makes an `ExportedProgram` from `source`, a module or another such program."""

    def __init__(self, call: PatchedCall, source: torch.nn.Module | ExportedProgram) -> None:
        super().__init__(call)
        self._source: torch.nn.Module | ExportedProgram | None = source
        self._origins = call.recorder.get_state(Origins)
        if isinstance(source, ExportedProgram):
            self.axis_trace.extend(self._origins.get_axis_trace(source))
        else:
            self.axis_trace.record_requests(
                source, *map(call.get_argument, ("args", "kwargs", "dynamic_shapes"))
            )

    @override
    def check_result(self, pass_: Pass, result: ExportedProgram) -> None:
        self._origins.set_axis_trace(result, self.axis_trace)
        if self.settings.check_outputs:
            with skip_on_error(pass_):
                self._add_stage(pass_, result)

    @override
    def release(self) -> None:
        self._source = None

    def _add_stage(self, pass_: Pass, result: ExportedProgram) -> None:
        """Add the stage from the source to `result` to the lineage."""
        graph, parent_key = ExportedGraphProgram(result), None
        stage: TorchStage
        if isinstance(self._source, ExportedProgram):
            parent_key, source_graph = self._origins.get_graph(self._source)
            stage = GraphStage(pass_, pass_.name, source_graph, graph)
        else:
            stage = CaptureStage(pass_, pass_.name, self._source, graph)
        self._origins.add_stage(stage, parent_key, graph, self.axis_trace, self._source)


class _UnliftedMonitor(CallMonitor):
    """Monitors `program.module()`. Its sources run on its current weights, so it may be trained."""

    exported: ExportedProgram
    """Keeps the sources alive for as long as the unlifted module is alive."""

    @override
    def create_call(self, artifact: Any, leaves: Sequence[Any]) -> Call:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise CheckSkippedError("the exported program is called under autocast")
        state = get_named_weights(artifact)
        shared = {
            name: value for name, value in state.items() if isinstance(value, torch.nn.Parameter)
        }
        state, leaves = clone_inputs(state, shared, leaves, None)
        return Call(leaves, state)


def monitor_unlifted_module(
    instrumentor: Instrumentor[CheckSettings], call: PatchedCall, module: torch.fx.GraphModule
) -> None:
    """Check the calls of `module`, which `call` of `ExportedProgram.module` has returned."""
    exported, origins = call.args[0], call.recorder.get_state(Origins)
    if not (stages := origins.get_chain(origins.get_graph(exported)[0])):
        return
    settings, input_spec = merge_settings(call.settings), exported.call_spec.in_spec
    monitor = _UnliftedMonitor(call.recorder, settings, _MODULE_CALL_NAME, stages, input_spec)
    monitor.exported = exported

    def plan_module_call(module_call: PatchedCall) -> CallPlan | None:
        return None if OpenExport.is_open() else monitor.plan_call(module_call)

    def wrap_module_call(original: Function) -> Function:
        checked = wrap_with_recording(original, instrumentor, _MODULE_CALL_NAME, plan_module_call)

        @skip_in_stacklevel
        @functools.wraps(original)
        def call_module(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # Dynamo must not trace the check.
                return original(*args, **kwargs)
            try:
                return checked(*args, **kwargs)
            except BaseException as exception:
                drop_catching_frame(exception)
                raise

        return call_module

    _compat.wrap_graph_module_call(module, wrap_module_call)
