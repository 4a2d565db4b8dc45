"""Patches torch's exporters. The modules that need torch are imported at the first export."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from diagnostics.checking import CheckSettings, merge_settings
from diagnostics.instrumentation import (
    CallPlan,
    Instrumentor,
    PatchedCall,
    Verifier,
    register_planner,
    wrap_with_recording,
)
from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.exporting.current import OPEN_EXPORT, OpenExport
from diagnostics.integrations.torch.graphs import GraphSubject
from diagnostics.integrations.torch.locations import ExceptionLocator

if TYPE_CHECKING:
    from diagnostics.integrations.torch.exporting.onnx_export import OnnxExport
    from diagnostics.integrations.torch.exporting.packages import LoadedPackages

INSTRUMENTOR = Instrumentor[CheckSettings]("torch")


# torch.onnx.export


def _get_onnx_export() -> OnnxExport | None:
    export = OPEN_EXPORT.get()
    return cast("OnnxExport", export) if export is not None and export.is_onnx else None


@register_planner(INSTRUMENTOR, *_targets.ONNX_EXPORTS)
def _plan_onnx_export(call: PatchedCall) -> CallPlan | None:
    if OpenExport.is_open():
        return None
    from diagnostics.integrations.torch.exporting.onnx_export import OnnxExport

    export = OnnxExport(call)
    # Until its version is converted, the model may hold operators that its opset lacks.
    verifiers = [Verifier(export.verify_result, builds_ir=True)] if export.settings.verify else []
    return export.open("torch.onnx.export", verifiers)


def _plan_import(call: PatchedCall) -> CallPlan | None:
    """Record the exporter's import, which takes a fifth of the first export of a process."""
    return CallPlan("import") if OpenExport.is_open() else None


INSTRUMENTOR.import_wrappers[_targets.ONNX_EXPORTER_MODULE] = lambda execute: wrap_with_recording(
    execute, INSTRUMENTOR, _targets.ONNX_EXPORTER_MODULE, _plan_import
)


def _plan_capture(name: str, call: PatchedCall) -> CallPlan:
    if (export := _get_onnx_export()) is None:
        return CallPlan(name, [ExceptionLocator()])
    export.set_module(call.get_argument("model"))
    arguments = map(call.get_argument, ("model", "args", "kwargs", "dynamic_shapes"))
    export.axis_trace.record_requests(*arguments)

    def explain_exception(program: Any, raised: BaseException | None) -> None:
        if isinstance(raised, Exception):
            export.axes.explain_exception(raised)

    return CallPlan(name, [ExceptionLocator()], explain_exception)


def _plan_timed_stage(name: str, call: PatchedCall) -> CallPlan:
    return CallPlan(name)


for _target, _name in _targets.ONNX_CAPTURES.items():
    register_planner(INSTRUMENTOR, _target)(functools.partial(_plan_capture, _name))
for _target, _name in _targets.ONNX_UNCHECKED_STAGES.items():
    register_planner(INSTRUMENTOR, _target)(functools.partial(_plan_timed_stage, _name))


@register_planner(INSTRUMENTOR, _targets.ONNX_DECOMPOSITION)
def _plan_decomposition(call: PatchedCall) -> CallPlan:
    program = call.get_argument("exported_program")
    if (export := _get_onnx_export()) is not None:
        export.set_captured(program)
    subject = GraphSubject(program.graph_module)
    hooks = subject.create_hooks(CheckSettings(merge_settings(call.settings).verify))
    return CallPlan("decomposition", [*hooks, ExceptionLocator()], subject.set_result)


@register_planner(INSTRUMENTOR, _targets.ONNX_TRANSLATION)
def _plan_translation(call: PatchedCall) -> CallPlan:
    from diagnostics.integrations.torch.exporting.translation import explain_failure

    program, registry = call.get_argument("exported_program"), call.get_argument("registry")
    if (export := _get_onnx_export()) is not None:
        export.axes.check_program(program)

    def on_call_end(result: Any, raised: BaseException | None) -> None:
        if isinstance(raised, Exception):
            explain_failure(call.recorder, program.graph_module, registry, raised)
        elif raised is None and export is not None:
            export.set_translated(program, result.model)

    return CallPlan("translation", on_exit=on_call_end)


@register_planner(INSTRUMENTOR, _targets.ONNX_VERIFICATION)
def _plan_verification(call: PatchedCall) -> CallPlan | None:
    if (export := _get_onnx_export()) is None:
        return None

    def on_call_end(verdicts: Any, raised: BaseException | None) -> None:
        export.verification = verdicts, raised
        if raised is not None and (pass_ := call.recorder.get_scope().current_pass) is not None:
            pass_.expect_exception(raised, is_failure=True)

    return CallPlan("verification", on_exit=on_call_end)


@register_planner(INSTRUMENTOR, _targets.TORCHSCRIPT_TRACING)
def _observe_tracing(call: PatchedCall) -> None:
    """Start the TorchScript trace. By default, the module is in evaluation mode at this point."""
    if (export := _get_onnx_export()) is not None:
        export.start_trace(call.get_argument("model"), call.get_argument("args"))


@register_planner(INSTRUMENTOR, _targets.TORCHSCRIPT_NAMING)
def _observe_traced_graph(call: PatchedCall) -> None:
    if (export := _get_onnx_export()) is not None and export.trace is not None:
        export.trace.set_graph(call.get_argument("graph"))


@register_planner(INSTRUMENTOR, _targets.TORCHSCRIPT_SAVING)
def _observe_traced_model(call: PatchedCall) -> None:
    if (export := _get_onnx_export()) is not None and export.trace is not None:
        export.trace.set_model(call.get_argument("model_bytes"), call.get_argument("f"))


# Dynamic axes, in every export


@register_planner(INSTRUMENTOR, _targets.SYMBOL_REPLACEMENT)
def _observe_replacement(call: PatchedCall) -> None:
    if (export := OPEN_EXPORT.get()) is not None and (size := call.get_argument("tgt")).is_Integer:
        export.axis_trace.record_constraint(call.args[0], call.get_argument("a"), size, size)


@register_planner(INSTRUMENTOR, _targets.SYMBOL_RANGE_UPDATE)
def _observe_range_update(call: PatchedCall) -> None:
    if (export := OPEN_EXPORT.get()) is not None and (sizes := call.get_argument("vr")).is_int:
        symbol = call.get_argument("symbol")
        export.axis_trace.record_constraint(call.args[0], symbol, sizes.lower, sizes.upper)


# torch.export and AOTInductor


def _plan_program_export(name: str, parameter: str, call: PatchedCall) -> CallPlan | None:
    if OpenExport.is_open():
        return None
    from diagnostics.integrations.torch.exporting.exported_programs import ProgramExport

    return ProgramExport(call, call.get_argument(parameter)).open(name)


register_planner(INSTRUMENTOR, _targets.EXPORT)(
    functools.partial(_plan_program_export, "torch.export.export", "mod")
)
register_planner(INSTRUMENTOR, _targets.RUN_DECOMPOSITIONS)(
    functools.partial(_plan_program_export, "run_decompositions", "self")
)


def _is_checked(call: PatchedCall) -> bool:
    """Return whether the host made `call` directly, in a block that checks outputs."""
    return not OpenExport.is_open() and any(settings.check_outputs for settings in call.settings)


def _observe_result(callback: Callable[[Any], object]) -> CallPlan:
    """Return a plan without a pass, which calls `callback` with the result if the call returns."""

    def on_call_end(result: Any, raised: BaseException | None) -> None:
        if raised is None:
            callback(result)

    return CallPlan(None, on_exit=on_call_end)


@register_planner(INSTRUMENTOR, _targets.SAVE_PROGRAM)
def _plan_save(call: PatchedCall) -> CallPlan | None:
    if not _is_checked(call):
        return None
    from diagnostics.integrations.torch.exporting.serialization import SavedPrograms

    saved_programs = call.recorder.get_state(SavedPrograms)
    return _observe_result(lambda _: saved_programs.add(*map(call.get_argument, ("ep", "f"))))


@register_planner(INSTRUMENTOR, _targets.LOAD_PROGRAM)
def _plan_load(call: PatchedCall) -> CallPlan | None:
    if not _is_checked(call):
        return None
    from diagnostics.integrations.torch.exporting.serialization import ProgramLoad

    return ProgramLoad(call).open("torch.export.load")


@register_planner(INSTRUMENTOR, _targets.UNLIFT)
def _plan_unlift(call: PatchedCall) -> CallPlan | None:
    if not _is_checked(call):
        return None
    from diagnostics.integrations.torch.exporting.exported_programs import monitor_unlifted_module

    return _observe_result(functools.partial(monitor_unlifted_module, INSTRUMENTOR, call))


@register_planner(INSTRUMENTOR, _targets.PACKAGE_COMPILATION)
def _plan_package_compilation(call: PatchedCall) -> CallPlan | None:
    if OpenExport.is_open():
        return None
    from diagnostics.integrations.torch.exporting.packages import PackageCompilation

    return PackageCompilation(call).open("aoti_compile_and_package")


def _get_packages(call: PatchedCall) -> LoadedPackages | None:
    if not _is_checked(call):
        return None
    from diagnostics.integrations.torch.exporting.packages import LoadedPackages

    return call.recorder.get_state(LoadedPackages)


@register_planner(INSTRUMENTOR, _targets.PACKAGE_LOADING)
def _plan_package_loading(call: PatchedCall) -> CallPlan | None:
    if (packages := _get_packages(call)) is None:
        return None
    return _observe_result(functools.partial(packages.add_package, call))


@register_planner(INSTRUMENTOR, _targets.PACKAGE_CALL)
def _plan_package_call(call: PatchedCall) -> CallPlan | None:
    packages = _get_packages(call)
    return None if packages is None else packages.plan_call(call)


@register_planner(INSTRUMENTOR, _targets.PACKAGE_CONSTANTS)
def _observe_package_constants(call: PatchedCall) -> None:
    if (packages := _get_packages(call)) is not None:
        packages.skip_package(call.args[0], "load_constants() has replaced the package's weights")
