"""One call of the user's function, as the function itself and as Dynamo's bytecode.

Dynamo's bytecode runs each captured graph eagerly here, so both programs use the same kernels and
the same random numbers. They run only in a forked child, where they change torch freely.
"""

import contextlib
import contextvars
import inspect
import random
import sys
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, override

import attrs
import torch
from torch import fx

from diagnostics import Location
from diagnostics.checking import CheckSkippedError, ScriptPart, TracedValue
from diagnostics.instrumentation import get_stack_locations, is_user_file
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.forked_autograd import install_backward
from diagnostics.integrations.torch.compiling.function_scripts import (
    UserSourceBuilder,
    is_user_definition,
)
from diagnostics.integrations.torch.compiling.graph_call import Values, generate_gradients
from diagnostics.integrations.torch.compiling.instrumentor import get_interceptors
from diagnostics.integrations.torch.compiling.interceptors import (
    GraphInterceptor,
    UncheckedGraphInterceptor,
)
from diagnostics.integrations.torch.compiling.isolation import get_cpu_random_state
from diagnostics.integrations.torch.compiling.python_state import (
    ABSENT,
    PythonState,
    get_fingerprint,
)
from diagnostics.integrations.torch.compiling.reproducers import (
    RESULT_LABEL,
    format_modes,
    format_run_function,
)
from diagnostics.integrations.torch.eager.forked import ForkedProgram
from diagnostics.integrations.torch.eager.interpreter import (
    GraphInterpreter,
    NodeObserver,
    NodeTracer,
)
from diagnostics.integrations.torch.eager.program import EagerProgram, Mode
from diagnostics.integrations.torch.eager.tensors import Converter, clone_tensors
from diagnostics.integrations.torch.eager.thread_modes import ThreadModes

_LINE_SEARCH_TIMEOUT_SECONDS = 10
_CALL_FILE_NAME = "call.pkl"
_RUN_COMPILED = 'return run(lambda target: torch.compile(target, backend="eager"))'


@attrs.frozen(eq=False)
class FunctionCall:
    """The inputs of the programs in this module. Nothing is copied, because the fork does that."""

    function: Callable[..., Any]
    compiled: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    compares_gradients: bool
    labels: Collection[str] = ()
    """The values to return even if the call does not change them."""
    modes: ThreadModes = attrs.Factory(ThreadModes.capture)
    thread_count: int = attrs.Factory(torch.get_num_threads)
    stance: object = attrs.Factory(_compat.get_stance)
    # Python reseeds this generator in a forked child.
    python_random_state: tuple[Any, ...] = attrs.Factory(random.getstate)
    torch_random_state: torch.Tensor = attrs.Factory(get_cpu_random_state)
    changed_labels: set[str] = attrs.field(factory=set, init=False)
    """The labels that `observe` has changed in this process. In the host it stays empty."""

    def get_state(self) -> PythonState:
        """Return the values that are reachable from the function and its arguments."""
        target = _compat.get_wrapped_target(self.function)
        roots = {"self" if isinstance(target, torch.nn.Module) else "function": target}
        try:
            signature = inspect.signature(getattr(target, "forward", target))
            return PythonState({**signature.bind(*self.args, **self.kwargs).arguments, **roots})
        except TypeError, ValueError, NameError:
            return PythonState({"args": self.args, **self.kwargs, **roots})

    def observe(
        self, function: Callable[..., Any], convert: Converter | None, mode: Mode
    ) -> Values:
        """Return the result of `function`, and each reachable value that it changes."""
        if self.changed_labels:
            raise CheckSkippedError("an earlier run in this process has changed its state")
        state = self.get_state()
        with _convert_in_place(list(state.get_tensors().values()), convert):
            fingerprints = state.compute_fingerprints()
            random.setstate(self.python_random_state)
            torch.set_rng_state(self.torch_random_state)
            with mode:
                if self.compares_gradients:
                    values = self._observe_gradients(function, state)
                else:
                    values = self._observe_result(function)
            final_state = self.get_state()
            final_fingerprints = final_state.compute_fingerprints()
            self.changed_labels.update(
                label
                for label in final_fingerprints.keys() | fingerprints.keys()
                if final_fingerprints.get(label) != fingerprints.get(label)
            )
            is_replayed = not state.has_omitted_calls and _compat.replays_side_effects()
            for label in sorted({*self.labels, *(self.changed_labels if is_replayed else ())}):
                values.setdefault(label, final_state.values.get(label, ABSENT))
            return {
                label: value.detach() if isinstance(value, torch.Tensor) else value
                for label, value in values.items()
            }

    def run_in_thread[T](self, function: Callable[[], T]) -> T:
        """Run `function` with the host's number of threads, which Dynamo's guards require.

        The forking thread's OpenMP pool would deadlock, but a new thread gets a new pool.
        """
        function_modes = _compat.get_function_modes()
        is_cache_enabled = torch.is_autocast_cache_enabled()

        def run() -> T:
            torch.set_num_threads(self.thread_count)
            install_backward()
            _compat.push_function_modes(function_modes)
            with self.modes.apply():
                torch.set_autocast_cache_enabled(is_cache_enabled)
                return function()

        with ThreadPoolExecutor(1) as executor:
            return executor.submit(contextvars.copy_context().run, run).result()

    def _observe_result(self, function: Callable[..., Any]) -> Values:
        result = function(*self.args, **self.kwargs)
        return PythonState({RESULT_LABEL: result}, follows_code=False).values

    def _observe_gradients(self, function: Callable[..., Any], state: PythonState) -> Values:
        """Return the result of `function`, and the gradient of each tensor in `state`."""
        tensors, values = state.get_tensors(), {}
        output_gradients: dict[int, torch.Tensor] = {}

        def run_forward(*_: Any) -> list[Any]:
            values.update(self._observe_result(function))
            output_gradients.update(generate_gradients(outputs := list(values.values())))
            return outputs

        gradients = observation.observe_backward(
            run_forward,
            list(tensors.values()),
            list(tensors),
            output_gradients,
            contextlib.nullcontext(),
        )
        return values | gradients


@attrs.frozen
class EagerFunction(EagerProgram[FunctionCall]):
    """The function itself."""

    subject = "the uncompiled function"

    simulates_compiling: bool = False
    """Whether `torch.compiler.is_compiling()` returns True while it runs."""

    @override
    def evaluate(self, inputs: FunctionCall, convert: Converter | None, mode: Mode) -> Values:
        if self.simulates_compiling:
            _compat.simulate_compiling()
        numpy_state = _get_numpy_state()
        values = inputs.run_in_thread(lambda: inputs.observe(inputs.function, convert, mode))
        if numpy_state != _get_numpy_state():
            raise CheckSkippedError(
                "it uses numpy.random, which Dynamo replaces with torch's generator"
            )
        return values

    def locate_change(self, call: FunctionCall, label: str) -> list[Location]:
        """Return the stack of the user's line that first changes the value with `label`."""
        deadline = time.monotonic() + _LINE_SEARCH_TIMEOUT_SECONDS
        initial = get_fingerprint(call.get_state().values.get(label, ABSENT))
        stacks: list[list[Location]] = [[]]

        def trace_line(frame: FrameType, event: str, argument: object) -> Any:
            if not is_user_file(frame.f_code.co_filename) or len(stacks) > 1:
                return None
            if time.monotonic() > deadline:
                stacks[:] = [], []
            elif get_fingerprint(call.get_state().values.get(label, ABSENT)) != initial:
                stacks.append([])
            else:
                # After a return, the caller's line is still executing.
                current = frame.f_back if event == "return" else frame
                stacks[0] = (
                    [] if current is None else [_locate_frame(current), *get_stack_locations()]
                )
            return trace_line

        if self.simulates_compiling:
            _compat.simulate_compiling()
        sys.settrace(trace_line)
        call.function(*call.args, **call.kwargs)
        sys.settrace(None)
        return stacks[0]

    @override
    def write_script(self, directory: Path, inputs: FunctionCall, role: str) -> ScriptPart:
        return _write_function_call(directory, inputs, "return run(lambda target: target)")


@attrs.frozen
class TracedFunction(EagerProgram[FunctionCall]):
    """Dynamo's bytecode and guards, around eager graphs."""

    subject = "the compiled function"

    is_retraced: bool = False
    """Whether Dynamo's cached code is discarded first."""
    guards_hooks: bool = False
    """Whether it is traced without module hooks, with guards on them, and then called with them."""

    @override
    def evaluate(self, inputs: FunctionCall, convert: Converter | None, mode: Mode) -> Values:
        return self._run(inputs, None)

    @override
    def run_precise(self, inputs: FunctionCall) -> None:  # type: ignore[override]
        """Return None, because Dynamo does not run compiled code inside a dispatch mode."""

    @override
    def trace_values(self, inputs: FunctionCall) -> list[TracedValue]:
        self._run(inputs, tracer := NodeTracer())
        return tracer.values

    @override
    def write_script(self, directory: Path, inputs: FunctionCall, role: str) -> ScriptPart:
        return _write_function_call(directory, inputs, _RUN_COMPILED)

    def _run(self, call: FunctionCall, observe: NodeObserver | None) -> Values:
        def create_runner(
            module: fx.GraphModule, lifted_tensors: Sequence[Any] = ()
        ) -> Callable[..., Any]:
            def run_graph(*arguments: Any) -> Any:
                with _compat.disable_modes():
                    return GraphInterpreter(module, observe=observe).run(
                        *arguments, *lifted_tensors
                    )

            return _compat.disable_dynamo(run_graph)

        def run() -> Values:
            if self.is_retraced:
                _compat.discard_compiled_code()
            if self.guards_hooks:
                with _compat.guard_removed_hooks(call.get_state().modules):
                    call.compiled(*call.args, **call.kwargs)
            return call.observe(call.compiled, None, contextlib.nullcontext())

        for interceptor in get_interceptors(GraphInterceptor):
            graph = interceptor.check.graph
            interceptor.replace(create_runner(graph.module, graph.lifted_tensors))
        for unchecked in get_interceptors(UncheckedGraphInterceptor):
            unchecked.replace(_compat.disable_dynamo(_reject_unchecked_graph))
        _compat.restore_compiler(call.stance, create_runner)
        return call.run_in_thread(run)


@attrs.frozen
class StaleFunction(TracedFunction):
    """The function whose guards accept stale code. Its script must make that code stale again."""

    has_unguarded_hooks: bool = attrs.field(kw_only=True)
    """Whether guards on module hooks were seen to correct it."""

    @override
    def write_script(self, directory: Path, inputs: FunctionCall, role: str) -> ScriptPart:
        is_module = isinstance(_compat.get_wrapped_target(inputs.function), torch.nn.Module)
        if not (is_module and self.has_unguarded_hooks):
            raise CheckSkippedError(
                "the fault depends on the program's state when Dynamo traced the function, which "
                "was not recorded"
            )
        lines = [
            "def compile_without_hooks(target):",
            textwrap.indent(_compat.REMOVE_HOOKS_SCRIPT, "    "),
            '    return torch.compile(target, backend="eager")',
            "",
            "run(compile_without_hooks)  # The next call reuses this code, although it has hooks.",
            _RUN_COMPILED,
        ]
        return _write_function_call(directory, inputs, "\n".join(lines))


def _write_function_call(directory: Path, call: FunctionCall, body: str) -> ScriptPart:
    """Save `call`, and return a script part that applies the compiler's settings and runs `body`.

    In `body`, `run(transform)` makes `call` on `transform` of a new copy of the function or module.
    Raises `CheckSkippedError` if the call cannot be scripted.
    """

    def serialize_call() -> tuple[ScriptPart, bytes]:
        source, target = UserSourceBuilder(), _compat.get_wrapped_target(call.function)
        if isinstance(target, FunctionType) and is_user_definition(target):
            source.add_definition(target, is_entry=True)
        random_states = call.torch_random_state, call.python_random_state
        data = source.serialize((target, call.args, call.kwargs, random_states))
        return source.create_part(""), data

    part, data = ForkedProgram(EagerFunction(), "pickle").run_in_child(serialize_call)
    (directory / _CALL_FILE_NAME).write_bytes(data)
    # Each label but that of a gradient is an expression over the parameters and the result.
    expressions = {
        label: label.replace(RESULT_LABEL, "result", 1)
        for label in call.labels
        if not label.startswith("the gradient of ")
    }
    lines = [
        f'target, args, kwargs, (torch_state, python_state) = load_pickle("{_CALL_FILE_NAME}")',
        'signature = inspect.signature(getattr(target, "forward", target))',
        'variables = {**globals(), "self": target, **signature.bind(*args, **kwargs).arguments}',
        "torch.set_rng_state(torch_state)",
        "random.setstate(python_state)",
        f"with {format_modes(call.modes)}:",
        '    variables["result"] = transform(target)(*args, **kwargs)',
        f"expressions = {expressions}",
        "return {label: eval(text, variables) for label, text in expressions.items()}",
    ]
    return ScriptPart(
        f"{_compat.format_compiler_configs()}\n{body}",
        [*part.imports, "import inspect", "import random"],
        [*part.definitions, format_run_function(lines, "transform")],
    )


@contextlib.contextmanager
def _convert_in_place(tensors: Sequence[torch.Tensor], convert: Converter | None) -> Iterator[None]:
    """In the block, replace the `data` of each of `tensors` with the result of `convert`.

    The function holds references to the tensors, so each must keep its identity.
    """
    if convert is None:
        yield
        return
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, copy in zip(tensors, clone_tensors(tensors, convert), strict=True):
            tensor.data = copy.detach()
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def _reject_unchecked_graph(*arguments: object) -> None:
    raise CheckSkippedError("it calls compiled code whose graph was not captured")


def _locate_frame(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno, function=frame.f_code.co_name)


def _get_numpy_state() -> object:
    """Return the state of numpy's global generator in a comparable form, if it is imported."""
    if (numpy_random := sys.modules.get("numpy.random")) is None:
        return None
    return [
        getattr(field, "tobytes", lambda field=field: field)() for field in numpy_random.get_state()
    ]
