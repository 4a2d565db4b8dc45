"""The functions of torch that the adapters patch, as `module:Owner.attribute`.

This module does not import torch. The contract tests check each target.
"""

# torch.compile: recording

COMPILE_FRAME = "torch._dynamo.convert_frame:_compile"
GET_RECOMPILE_REASONS = "torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons"
LOG_GRAPH_BREAK = "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break"
START_COMPILE_EVENT = "torch._dynamo.utils:ChromiumEventLogger.log_event_start"
END_COMPILE_EVENT = "torch._dynamo.utils:ChromiumEventLogger.log_event_end"
_TRANSFORM_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
APPLY_GRAPH_PASSES = (
    f"{_TRANSFORM_OBSERVER}.apply_gm_pass",
    f"{_TRANSFORM_OBSERVER}.apply_graph_pass",
)

# torch.compile: checks

DECORATE_FUNCTION = "torch._dynamo.eval_frame:_TorchDynamoContext.__call__"
COMPILE_AHEAD_OF_TIME = "torch._dynamo.aot_compile:aot_compile_fullgraph"
LOAD_AHEAD_OF_TIME_FUNCTION = "torch._dynamo.aot_compile:AOTCompiledFunction.__post_init__"
REPLAY_CUDA_GRAPH = "torch.cuda.graphs:CUDAGraph.replay"
CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph._call_user_compiler"
COMPILE_BACKWARD = "torch._inductor.compile_fx:compile_fx_backward"
ENABLE_COMPILED_AUTOGRAD = "torch._dynamo.compiled_autograd:_enable"

# torch.compile: switches

VALIDATE_INDUCTOR_CACHE = "torch._inductor.codecache:CacheabilityValidator.validate"
VALIDATE_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache:check_cacheable"
RUN_GRAPH_PASSES = tuple(
    f"torch._inductor.compile_fx:_recursive_{phase}_passes"
    for phase in ("pre_grad", "joint_graph", "post_grad")
)
DECOMPOSE_OPERATOR = "torch.fx.experimental.proxy_tensor:maybe_handle_decomp"
IS_PASS_DISABLED = f"{_TRANSFORM_OBSERVER}._check_disable_pass"
UNOBSERVED_GRAPH_PASSES = (
    "torch._inductor.fx_passes.pre_grad:sink_cat_after_pointwise",
    "torch._inductor.fx_passes.joint_graph:remove_no_ops",
    "torch._functorch.partitioners:fx_graph_cse",
)
APPLY_PATTERNS = "torch._inductor.pattern_matcher:PatternMatcherPass.apply"
LOWER_OPERATOR = "torch._inductor.graph:GraphLowering.call_function"

# FX passes

FX_PASS = "torch.fx.passes.infra.pass_base:PassBase.__call__"
FX_PASS_MANAGERS = (
    "torch.fx.passes.infra.pass_manager:PassManager.__call__",
    "torch.fx.passes.pass_manager:PassManager.__call__",
)

# torch.onnx.export

_EXPORTER = "torch.onnx._internal.exporter"
_TORCHSCRIPT_EXPORTER = "torch.onnx._internal.torchscript_exporter"
_SHAPE_ENV = "torch.fx.experimental.symbolic_shapes:ShapeEnv"
ONNX_EXPORTER_MODULE = f"{_EXPORTER}._compat"
# The second covers a caller that imported `export` before the patch was applied.
ONNX_EXPORTS = "torch.onnx:export", f"{ONNX_EXPORTER_MODULE}:export_compat"
# These two map each target to the name of its pass.
ONNX_CAPTURES = {
    f"{_EXPORTER}._capture_strategies:TorchExportNonStrictStrategy._capture": "capture",
    f"{_EXPORTER}._capture_strategies:TorchExportStrictStrategy._capture": "strict capture",
}
ONNX_UNCHECKED_STAGES = {
    f"{_EXPORTER}._registration:ONNXRegistry.from_torchlib": "registry",
    f"{_EXPORTER}._onnx_program:ONNXProgram.optimize": "optimization",
    f"{_EXPORTER}._onnx_program:ONNXProgram.save": "save",
}
ONNX_DECOMPOSITION = f"{_EXPORTER}._core:_prepare_exported_program_for_export"
ONNX_TRANSLATION = f"{_EXPORTER}._core:_exported_program_to_onnx_program"
ONNX_VERIFICATION = f"{_EXPORTER}._verification:verify_onnx_program"
TORCHSCRIPT_TRACING = f"{_TORCHSCRIPT_EXPORTER}.utils:_model_to_graph"
TORCHSCRIPT_NAMING = f"{_TORCHSCRIPT_EXPORTER}.utils:_set_input_and_output_names"
TORCHSCRIPT_SAVING = f"{_TORCHSCRIPT_EXPORTER}.onnx_proto_utils:_export_file"
SYMBOL_REPLACEMENT = f"{_SHAPE_ENV}._set_replacement"
SYMBOL_RANGE_UPDATE = f"{_SHAPE_ENV}._update_var_to_range"

# torch.export and AOTInductor

EXPORT = "torch.export:export"
RUN_DECOMPOSITIONS = "torch.export.exported_program:ExportedProgram.run_decompositions"
SAVE_PROGRAM = "torch.export:save"
LOAD_PROGRAM = "torch.export:load"
UNLIFT = "torch.export.exported_program:ExportedProgram.module"
PACKAGE_COMPILATION = "torch._inductor:aoti_compile_and_package"
PACKAGE_LOADING = "torch._inductor.package:load_package"
PACKAGE_CALL = "torch.export.pt2_archive._package:AOTICompiledModel.__call__"
PACKAGE_CONSTANTS = "torch.export.pt2_archive._package:AOTICompiledModel.load_constants"
