"""Every private name of torch that the adapters use. The contract tests check them.

This module imports torch, so the modules that patch torch before it is imported name their targets
in `_targets.py` instead.
"""

import contextlib
import copy
import functools
import gc
import importlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode


# Tensors and operators


def disable_torch_function() -> contextlib.AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()


def get_storage_id(tensor: torch.Tensor) -> int:
    """Return an integer that identifies the storage of `tensor`, even an empty or fake one."""
    return int(tensor.untyped_storage()._cdata)


def copy_lazy_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give `target` the lazy conjugation and negation of `source`."""
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def get_schema(operator: object) -> Any:
    """Return the schema of `operator`, or None for a higher-order operator or a function."""
    return getattr(operator, "_schema", None)


def bind_arguments(
    operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of a call of `operator` by name, with the schema's defaults."""
    parameters = get_schema(operator).arguments
    defaults = {
        parameter.name: parameter.default_value
        for parameter in parameters
        if parameter.has_default_value()
    }
    names = (parameter.name for parameter in parameters)
    return defaults | dict(zip(names, args, strict=False)) | dict(kwargs)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def get_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def is_dispatch_mode_active() -> bool:
    """Return whether a dispatch mode is active, not counting those with `is_transparent` set."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return not all(getattr(mode, "is_transparent", False) for mode in modes)


# Random number generators


def get_default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch._C._accelerator_getDefaultGenerator(device.index or 0)


def get_composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """Return the C++ kernel that decomposes `operator` into other operators, if it has one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    return functools.partial(operator._op_dk, key) if has_kernel else None


def get_cpu_kernel(operator: Any) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, torch._C.DispatchKey.CPU)


def call_fused_dropout(
    tensor: torch.Tensor, keep_probability: float, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the CUDA kernel of `native_dropout` with `generator`. The mask has the dtype uint8."""
    return torch._fused_dropout(tensor, keep_probability, generator)


def sets_default_generator(operator: Any) -> bool:
    """Return whether a higher-order `operator` sets a generator other than by `set_rng_state`."""
    return bool(operator.__name__ == "graphsafe_run_with_rng_state")


def is_fake_mode_active() -> bool:
    """Return whether a factory function would now create a fake tensor."""
    has_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return has_mode and not is_excluded


@contextlib.contextmanager
def redirect_rng_state(get_generator: Callable[[torch.device], torch.Generator]) -> Iterator[None]:
    """Make this thread's `get_rng_state` and `set_rng_state` use `get_generator(device)`.

    Other threads reach the original functions. Dynamo's lock keeps them from tracing the wrappers.
    """
    from torch._dynamo.convert_frame import compile_lock

    thread_ids = {threading.get_ident()}

    def wrap(original: Callable[..., Any], device_type: str) -> Callable[..., Any]:
        @functools.wraps(original)
        def access_state(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() not in thread_ids:
                return original(*args, **kwargs)
            arguments = inspect.signature(original).bind(*args, **kwargs).arguments
            device = arguments.get("device", device_type)
            device = f"{device_type}:{device}" if isinstance(device, int) else device
            generator = get_generator(torch.device(device))
            if "new_state" not in arguments:
                return generator.get_state()
            generator.set_state(arguments["new_state"])
            return None

        return access_state

    device_types = {torch: "cpu", torch.random: "cpu", torch.cuda: "cuda", torch.xpu: "xpu"}
    with compile_lock, contextlib.ExitStack() as stack:
        stack.callback(thread_ids.clear)  # A module may have imported a wrapper by name.
        for module, device_type in device_types.items():
            for name in "get_rng_state", "set_rng_state":
                original = getattr(module, name)
                stack.callback(setattr, module, name, original)
                setattr(module, name, wrap(original, device_type))
        yield


# The forked child. These change torch for the rest of the process.


def replace_file_writer(replacement: Callable[..., object]) -> None:
    """Replace the writer of `torch.save`, which opens its file in C++ with no audit event."""
    vars(torch._C)["PyTorchFileWriter"] = replacement


def replace_accelerator_initializers(replacement: Callable[[], object]) -> None:
    """Replace the functions that torch calls before a process first uses a device."""
    for backend in torch.cuda, torch.xpu, torch.mtia:
        vars(backend)["_lazy_init"] = replacement


def force_eager_stance() -> None:
    """Like `torch.compiler.set_stance`, which raises inside a call of a compiled function."""
    from torch._dynamo import eval_frame

    torch._C._dynamo.eval_frame.set_eval_frame(None)
    eval_frame._set_stance(eval_frame.DynamoStance("force_eager"))


def detach_dispatch_modes_from_dynamo(base: Any = DispatchMode) -> None:
    """Keep the subclasses of `base` from importing Dynamo, which creates a directory."""
    for subclass in base.__subclasses__():
        if hasattr(method := vars(subclass).get("__torch_dispatch__"), "__wrapped__") and method:
            subclass.__torch_dispatch__ = method.__wrapped__
        detach_dispatch_modes_from_dynamo(subclass)


# Modules

DropoutBase = torch.nn.modules.dropout._DropoutNd
NormalizationBase = torch.nn.modules.batchnorm._NormBase


def get_tensor_slots(module: object) -> Iterator[tuple[str, Any, str]]:
    """Yield the qualified name, the table and the key of each tensor that `module` holds."""
    submodules = module.named_modules() if isinstance(module, torch.nn.Module) else ()
    for prefix, submodule in submodules:
        for table in submodule._parameters, submodule._buffers, vars(submodule):
            for key, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.{key}".removeprefix("."), table, key


def get_module_attributes(module: torch.nn.Module) -> dict[str, object]:
    """Return the attributes of `module`, with only the names of its weights and submodules."""
    attributes = {name: value for name, value in vars(module).items() if name != "training"}
    for name in attributes.keys() & {"_parameters", "_buffers", "_modules"}:
        attributes[name] = list(attributes[name].keys())
    return attributes


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wrap_graph_module_call(
    module: torch.fx.GraphModule, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> None:
    """Wrap the calls of `module`. It has a class of its own, which copies do not inherit."""
    type(module)._call_impl = wrap(torch.nn.Module._call_impl)  # type: ignore[method-assign]


def get_version(tensor: torch.Tensor) -> int:
    """Return the version counter of `tensor`, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version


def is_tracing() -> bool:
    return bool(torch._C._get_tracing_state()) or torch._C._are_functorch_transforms_active()


# Exports

TRANSLATION_FUNCTION_NAME = "_translate_fx_graph"
PACKAGE_SCRIPT = """\
package = torch._inductor.aoti_load_package(str(DIRECTORY / "package.pt2"))
return package.loader.boxed_run(torch.load(DIRECTORY / "inputs.pt"))"""


def flatten(tree: Any) -> tuple[list[Any], Any]:
    return _pytree.tree_flatten(tree)


def unflatten(leaves: Sequence[Any], spec: Any) -> Any:
    return _pytree.tree_unflatten(leaves, spec)


def flatten_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], spec: Any
) -> list[Any] | None:
    """Return the leaves in the order of an export's input `spec`, or None if they do not fit it."""
    names = spec.child(1).context
    if kwargs.keys() != set(names):
        return None
    leaves, actual_spec = flatten((tuple(args), {name: kwargs[name] for name in names}))
    return leaves if actual_spec == spec else None


def flatten_example_inputs(exported: Any) -> tuple[list[Any], Any]:
    """Return the leaves of the example inputs, if `exported` has any, and its input spec."""
    spec = exported.call_spec.in_spec
    if exported.example_inputs is None:
        return [], spec
    args, kwargs = exported.example_inputs
    return get_leaves((args, [kwargs[name] for name in spec.child(1).context])), spec


def check_inputs(exported: Any, leaves: Sequence[Any]) -> str | None:
    """Return the shape constraint of `exported` that `leaves` violate, or None."""
    try:
        exported._get_flat_args_with_check(*unflatten(leaves, exported.call_spec.in_spec))
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def match_dynamic_shapes(
    module: Any, args: Any, kwargs: Any, dynamic_shapes: Any
) -> list[tuple[str, Any, Any]]:
    """Return the path, the value and the entry of `dynamic_shapes` for each argument leaf."""
    from torch.export import dynamic_shapes as shapes

    arguments = shapes._combine_args(module, args, kwargs)
    if isinstance(dynamic_shapes, shapes.AdditionalInputs | shapes.ShapesCollection):
        collection: Any = dynamic_shapes
        dynamic_shapes = collection.dynamic_shapes(module, args, kwargs)
    if not isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
    entries = []

    def add_entry(path: Any, value: Any, axes: Any) -> None:
        entries.append((_pytree.keystr(path), value, axes))

    shapes._tree_map_with_path(add_entry, arguments, dynamic_shapes)
    return entries


def get_symbol_source_names(shape_env: Any, symbol: Any) -> list[str]:
    return [source.name for source in shape_env.var_to_sources.get(symbol, ())]


def get_traced_stack() -> Any:
    """Return the stack of the code that Dynamo is tracing, which is empty if it is not."""
    from torch._guards import TracingContext

    return TracingContext.extract_stack()


def is_symbolic_operator(target: object) -> bool:
    return get_operator_namespace(target) == "onnx_symbolic"


def has_translation(node: torch.fx.Node, registry: Any) -> bool:
    from torch.onnx._internal.exporter import _core, _dispatching

    return _core._is_onnx_op(node.target) or _dispatching.dispatch(node, registry)[0] is not None


# torch.compile: graphs. Dynamo and Inductor are imported on first use, because that takes seconds.


def get_operator_namespace(target: object) -> str | None:
    """Return `aten` for `aten.add` or one of its overloads, and None for a Python function."""
    target = target.overloadpacket if isinstance(target, torch._ops.OpOverload) else target
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return None
    return str(target._qualified_op_name).partition("::")[0]


def is_checkpoint_operator(target: object) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def is_autocast_entry(target: object) -> bool:
    return target is torch.amp.autocast_mode._enter_autocast


def is_autocast_exit(target: object) -> bool:
    return target is torch.amp.autocast_mode._exit_autocast


def may_have_been_written(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` was modified, or is an inference tensor with no version counter."""
    return tensor.is_inference() or tensor._version > 0


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def has_free_symbols(size: Any) -> bool:
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.has_free_symbols(size)


def get_hint(value: Any) -> Any:
    """Return the concrete value of a `SymInt`, because `int(value)` would add a guard."""
    return value.node.hint if isinstance(value, torch.SymInt) else value


def get_graph_argument(node: torch.fx.Node) -> tuple[str, bool] | None:
    """Return the source of an input of Dynamo's, and whether it is a Python float in a tensor."""
    argument = node.meta.get("grapharg")
    if argument is None or argument.source is None:
        return None
    return argument.source.name, bool(argument.pass_arg_as_tensor)


def remove_compile_metadata(node: torch.fx.Node) -> None:
    """Remove the keys that tie `node` to the compile that created it, and would break another."""
    node.meta.pop("grapharg", None)
    node.meta.pop("unbacked_bindings", None)


def get_module_attribute(module: torch.nn.Module, target: str) -> Any:
    return torch.fx.graph_module._get_attr(module, target)


def create_lazy_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a module that generates its code only when it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(attributes, graph)


def get_compile_id() -> object:
    return torch._guards.CompileContext.current_compile_id()


def get_undecorated_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` without the wrappers of `torch.compile` and `torch.compiler.disable`."""
    return torch._dynamo.eval_frame.innermost_fn(function)


def disable_dynamo[T](function: Callable[..., T]) -> Callable[..., T]:
    disabled: Callable[..., T] = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return disabled


# torch.compile: the state of the host


@contextlib.contextmanager
def disable_profiler() -> Iterator[None]:
    """Hide the block from the profiler. Torch's flag has no getter, so nesting is tracked here."""
    is_outermost = not _IS_PROFILER_DISABLED.get()
    try:
        with _IS_PROFILER_DISABLED.set(True):
            torch._C._autograd._enable_record_function(False)
            yield
    finally:
        torch._C._autograd._enable_record_function(is_outermost)


_IS_PROFILER_DISABLED = ContextVar("is profiler disabled", default=False)


@contextlib.contextmanager
def disable_modes() -> Iterator[None]:
    """Remove the dispatch modes and the torch function modes. The block may enter new ones."""
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with _python_dispatch._disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def disable_global_module_hooks() -> Iterator[None]:
    namespace = vars(torch.nn.modules.module)
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    names = (f"_global_{kind}_hooks" for kind in kinds)
    hooks = {name: namespace[name] for name in names if namespace[name]}
    try:
        namespace.update({name: {} for name in hooks})
        yield
    finally:
        namespace.update(hooks)


def call_with_warning_handler[T](function: Callable[[], T]) -> T:
    """Call `function`, and pass the warnings of torch's C++ code to `warnings`, not to stderr.

    Torch installs that handler only during a call of certain Python bindings, which the compiler
    and C++ wrapper code may bypass. `Tensor.apply_` is such a binding that takes a callback.
    """
    results: list[T] = []

    def call_function(element: float) -> float:
        results.append(function())
        return element

    torch.zeros(1, dtype=torch.float32, device="cpu").apply_(call_function)
    return results[0]


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_autocast_in_backward() -> bool:
    from torch._functorch import config

    return bool(config.backward_pass_autocast == "same_as_forward")


def queue_backward_callback(callback: Callable[[], object]) -> None:
    """Call `callback` when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def is_compiled_autograd_enabled() -> bool:
    from torch._dynamo import compiled_autograd, config

    return bool(compiled_autograd.compiled_autograd_enabled or config.compiled_autograd)


def get_logger_names() -> list[str]:
    return list(torch._logging._internal.log_registry.get_log_qnames())


# torch.compile: backends and their settings

INDUCTOR_CONFIG = "torch._inductor.config"
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
EMPTY_CACHE_CONTEXT = "torch._inductor.utils.fresh_cache()"
INDUCTOR_COMPILE_FUNCTION = "torch._inductor.compile"
_COMPILER_CONFIGS = (INDUCTOR_CONFIG, "torch._functorch.config", "torch._dynamo.config")


def describe_backend(compiler: Any) -> tuple[str, bool, dict[str, Any]]:
    """Return the name of Dynamo's `compiler`, whether it is built in, and Inductor's options."""
    from torch._dynamo.backends import debugging, inductor

    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    if isinstance(compiler, torch._TorchCompileInductorWrapper):
        return "inductor", True, dict(compiler.config)
    is_wrapper = isinstance(compiler, torch._TorchCompileWrapper)
    function = compiler.compiler_fn if is_wrapper else compiler
    builtins = debugging.eager, debugging.aot_eager, debugging.aot_eager_decomp_partition
    if any(function is builtin for builtin in (*builtins, inductor.inductor)):
        return function.__name__, True, {}
    name = getattr(compiler, "compiler_name", None) or getattr(compiler, "__name__", None)
    return str(name or type(compiler).__name__), False, {}


def get_compiler_configs() -> dict[str, dict[str, Any]]:
    """Return every setting of the compiler, by module. Reading a deprecated one would warn."""
    modules = {name: importlib.import_module(name) for name in _COMPILER_CONFIGS}
    return {
        name: {
            key: getattr(module, key)
            for key, entry in module._config.items()
            if not (entry.alias or entry.hide or getattr(entry, "deprecated", False))
        }
        for name, module in modules.items()
    }


@contextlib.contextmanager
def apply_compiler_configs(configs: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, values in configs.items():
            module = sys.modules[name]
            changes = {key: value for key, value in values.items() if getattr(module, key) != value}
            stack.enter_context(module.patch(changes))
        yield


def format_compiler_configs() -> str:
    """Return the statements that set each current setting that is not the default."""
    imports = [f"import {name}" for name in _COMPILER_CONFIGS]
    settings = (sys.modules[name].codegen_config() for name in _COMPILER_CONFIGS)
    return "\n".join(filter(None, [*imports, *settings]))


@contextlib.contextmanager
def isolate_compile() -> Iterator[None]:
    """Disable the graph caches, build kernels in a separate directory, and restore the counters."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.utils import counters
    from torch._functorch import config as autograd_config
    from torch._inductor import config, metrics
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    with (
        compile_lock,
        config.patch(fx_graph_cache=False),
        autograd_config.patch(enable_autograd_cache=False, strict_autograd_cache=False),
    ):
        host_directory = os.environ.get(_CACHE_VARIABLE)
        host_counters = {group: counts.copy() for group, counts in counters.items()}
        host_metrics = {
            name: copy.copy(value)
            for name, value in vars(metrics).items()
            if type(value) in (int, list, dict) and not name.startswith("_")
        }
        try:
            os.environ[_CACHE_VARIABLE] = os.path.join(default_cache_dir(), "diagnostics")
            yield
        finally:
            del os.environ[_CACHE_VARIABLE]
            os.environ.update({} if host_directory is None else {_CACHE_VARIABLE: host_directory})
            counters.clear()
            counters.update(host_counters)
            vars(metrics).update(host_metrics)


@contextlib.contextmanager
def trace_with_fake_inputs(
    arguments: Sequence[Any], dynamic_axes: Sequence[Sequence[int]], has_backward: bool
) -> Iterator[list[Any]]:
    """Yield fake `arguments` for a backend, in a new shape environment.

    Equal dynamic sizes get the same symbol. With `has_backward`, that graph is compiled at once.
    """
    from torch._dynamo.source import LocalSource
    from torch._functorch import config
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)

    def create_fake(index: int, value: Any) -> Any:
        source = LocalSource(f"argument_{index}")
        if type(value) is int:
            symbol = shapes.create_symbol(value, source, DimDynamic.DUCK, positive=None)
            return shapes.create_symintnode(symbol, hint=value, source=source)
        if not isinstance(value, torch.Tensor):
            return value
        sizes = [
            DimDynamic.DUCK if axis in dynamic_axes[index] else DimDynamic.STATIC
            for axis in range(value.ndim)
        ]
        context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(value, source=source, symbolic_context=context)

    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        config.patch(force_non_lazy_backward_lowering=has_backward),
    ):
        yield [create_fake(index, value) for index, value in enumerate(arguments)]


def compile_with_aot_autograd(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile `module` with functionalization and autograd alone, for eager kernels."""
    from torch._dynamo.backends import debugging

    return debugging.aot_eager(module, inputs)


def compile_with_decompositions(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile `module` with AOTAutograd and Inductor's decompositions, for eager kernels."""
    from torch._dynamo.backends import common, debugging
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    backend = common.aot_autograd(
        fw_compiler=debugging.boxed_nop,
        decompositions=select_decomp_table(),
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )
    return backend(module, inputs)


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: list[Any], options: Mapping[str, Any]
) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches={**options, "triton.cudagraphs": False})


# torch.compile: recording and switches

BACKEND_CALLER_NAME = "_call_user_compiler"


def get_dynamo_counters() -> dict[str, dict[Any, int]]:
    from torch._dynamo.utils import counters

    return {group: dict(counts) for group, counts in list(counters.items())}


def get_dynamo_setting(name: str) -> Any:
    return getattr(torch._dynamo.config, name)


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


def is_dynamo_control_flow(error: BaseException) -> bool:
    is_restart = isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)
    return is_restart or is_graph_break(error)


def unwrap_backend_error(error: Exception) -> tuple[str, Exception] | None:
    """Return the backend's name and its own exception, or None if `error` is not from a backend."""
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        return getattr(error, "backend_name", "?"), error.inner_exception
    # Dynamo re-raises this type unwrapped.
    for frame, _ in traceback.walk_tb(error.__traceback__) if isinstance(error, IndexError) else ():
        if frame.f_code.co_name == BACKEND_CALLER_NAME:
            return describe_backend(frame.f_locals["self"].compiler_fn)[0], error
    return None


def is_dynamo_wrapper(code: CodeType) -> bool:
    """Return whether `code` is the wrapper through which Dynamo compiles torch's callables."""
    return code.co_filename == torch._dynamo.external_utils.__file__


def is_compiling_frame() -> bool:
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def create_cache_bypass(reason: str) -> Exception:
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    return BypassAOTAutogradCache(reason)


def get_lowering_state(operator: object) -> bool | None:
    """Return whether Inductor has a lowering for `operator`; None unless it is an overload."""
    from torch._inductor.lowering import lowerings

    return operator in lowerings if isinstance(operator, torch._ops.OpOverload) else None


def create_eager_fallback(operator: Any) -> Callable[..., Any]:
    """Return a lowering that calls the eager kernel of `operator`."""
    from torch._inductor.lowering import fallback_handler

    create_fallback: Callable[..., Any] = fallback_handler
    fallback: Callable[..., Any] = create_fallback(operator, add_to_fallback_set=False)
    return fallback


# torch.compile: whole functions

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
REMOVE_HOOKS_SCRIPT = """\
for module in target.modules():
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()"""


@functools.cache
def get_module_internals() -> frozenset[str]:
    """Return the names of the private attributes that every module has."""
    names = (name for name in vars(torch.nn.Module()) if name.startswith("_"))
    return frozenset({*names, "_compiled_call_impl"})


def get_module_members(module: torch.nn.Module) -> dict[str, Any]:
    """Return the children, parameters, buffers and forward hooks of `module`, by name."""
    hooks = {name: list(vars(module)[name].values()) for name in _MODULE_HOOKS}
    members = {**module._modules, **module._parameters, **module._buffers}
    return members | {name: functions for name, functions in hooks.items() if functions}


def has_module_hooks(modules: Sequence[torch.nn.Module]) -> bool:
    return any(vars(module)[name] for module in modules for name in _MODULE_HOOKS)


def is_call_omitted(function: object) -> bool:
    """Return whether the user has told Dynamo not to call `function` from compiled code."""
    ignored = getattr(torch._dynamo.config, "ignore_logging_functions", ())
    return hasattr(function, "_dynamo_marked_constant") or function in ignored


def replays_side_effects() -> bool:
    return bool(getattr(torch._dynamo.config, "replay_side_effects", True))


def get_function_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())  # type: ignore[no-untyped-call]


def push_function_modes(modes: Sequence[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def get_stance() -> object:
    return torch._dynamo.eval_frame._stance


def is_compiling_context(context: object) -> bool:
    """Return whether `context` is that of `torch.compile`, and not of `disable` or an export."""
    return isinstance(context, torch._dynamo.eval_frame.OptimizeContext) and not context.export


def find_compile_wrappers() -> list[FunctionType]:
    """Return the functions that `torch.compile` has returned so far."""
    from torch._dynamo import eval_frame

    if not eval_frame.always_optimize_code_objects.values:
        return []
    constants = inspect.unwrap(eval_frame._TorchDynamoContext.__call__).__code__.co_consts
    [code] = (value for value in constants if getattr(value, "co_name", "") == "compile_wrapper")
    functions = (value for value in gc.get_referrers(code) if isinstance(value, FunctionType))
    return [
        function
        for function in functions
        if is_compiling_context(get_closure_cell(function, "self").cell_contents)
    ]


def find_compiled_graphs() -> Iterator[tuple[dict[str, Any], str, CodeType]]:
    """Yield the scope and the name of each compiled graph so far, and the code that calls it."""
    from torch._dynamo.utils import CleanupManager

    for key, hooks in list(CleanupManager.instance.values.items()):
        code = CleanupManager.instance.refs[key]()
        for hook in hooks:
            if (
                code is not None
                and hook.name.startswith("__compiled_fn")
                and hook.name in hook.scope
            ):
                yield hook.scope, hook.name, code


def locate_aot_graph(function: Any) -> tuple[dict[str, Any], str, CodeType]:
    """Like `find_compiled_graphs`, for a result of `aot_compile` or `load_compiled_function`."""
    artifacts = function._artifacts
    return function.fn.__globals__, artifacts.backend_id, artifacts.original_code


def is_inductor_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def get_closure_cell(wrapper: FunctionType, name: str = "fn") -> CellType:
    """By default, return the cell with the function that `wrapper` calls under Dynamo."""
    return (wrapper.__closure__ or ())[wrapper.__code__.co_freevars.index(name)]


def get_wrapped_target(function: Any) -> Any:
    """Return the user's module or function for which Dynamo calls `function`."""
    while isinstance(function, FunctionType) and is_dynamo_wrapper(function.__code__):
        function = get_closure_cell(function).cell_contents
    is_call = getattr(function, "__name__", "") in ("_call_impl", "_wrapped_call_impl")
    return getattr(function, "__self__", function) if is_call else function


def is_internal_compile(function: Any) -> bool:
    """Return whether torch itself compiles `function`, as `torch.cond` does."""
    target = get_wrapped_target(function)
    if isinstance(target, torch.fx.GraphModule):
        return is_in_backward()  # Compiled autograd.
    is_local = isinstance(target, FunctionType) and "<locals>" in target.__qualname__
    return is_local and target.__module__.startswith("torch.")


def get_dynamo_callback_getter() -> Callable[[], object]:
    """Return a function whose result is None unless Dynamo evaluates this thread's frames."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


# torch.compile: the forked child. These change torch for the rest of the process.


def simulate_compiling() -> None:
    """Make `torch.compiler.is_compiling()` and its aliases return True.

    Their code is replaced, because callers may have imported them by name.
    """
    predicates = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling
    for predicate in (*predicates, torch._dynamo.is_compiling):
        inspect.unwrap(predicate).__code__ = (lambda: True).__code__
    torch.backends.mha.set_fastpath_enabled(False)


def restore_compiler(stance: Any, backend: Callable[[torch.fx.GraphModule], object]) -> None:
    """Undo a forked child's switch to eager mode, and compile any new graph with `backend`."""
    from torch._dynamo import eval_frame, output_graph

    eval_frame._set_stance(stance)
    setattr(output_graph.OutputGraph, BACKEND_CALLER_NAME, lambda _, module, __: backend(module))
    # Dynamo has guards on the identity of these.
    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        setattr(owner, name, inspect.unwrap(getattr(owner, name)))


def replace_autograd_engine(run_backward: Callable[..., object]) -> None:
    vars(torch.autograd)["_engine_run_backward"] = run_backward


def get_gradient_metadata(node: Any) -> Sequence[Any]:
    """Return the `shape` and `dtype` of each gradient that the autograd `node` takes."""
    metadata: Sequence[Any] = node._input_metadata
    return metadata


def discard_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


@contextlib.contextmanager
def guard_removed_hooks(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Turn on Dynamo's guards on module hooks, and remove those of `modules` during the block."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    tables = [vars(module)[name] for module in modules for name in _MODULE_HOOKS]
    contents = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    yield
    for table, content in zip(tables, contents, strict=True):
        table.update(content)
