"""Recompiles a captured graph with a prefix of the backend, or with some steps disabled."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, override

import attrs

from diagnostics.checking import CheckSkippedError, Program, ProgramError, ScriptPart
from diagnostics.instrumentation import reraise_interruption, summarize_exception, suspend_recording
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.compiling.captured_graph import get_dynamic_axes
from diagnostics.integrations.torch.compiling.graph_call import GraphCall, Values
from diagnostics.integrations.torch.compiling.graph_programs import (
    convert_exception,
    write_graph_call,
)
from diagnostics.integrations.torch.compiling.random_replay import isolate_compiler_generators
from diagnostics.integrations.torch.compiling.reporting import get_root_cause
from diagnostics.integrations.torch.compiling.switches import TRIAL_PREDICATE, Switch, SwitchKind

INDUCTOR, FUNCTIONAL, DECOMPOSED = "inductor", "aot_eager", "aot_eager_decomp_partition"

_TIMEOUT_SECONDS = 600

# The steps that a compile reached, in order, each with the stack traces of its nodes.
type ReachedSteps = dict[Switch, list[str]]


class Backend(NamedTuple):
    """The backend of one compile, with the settings that it had."""

    name: str
    is_builtin: bool
    """False for a user-defined backend, which is never called again."""
    options: Mapping[str, Any]
    """Inductor's settings, as passed to `torch.compile`."""
    configs: Mapping[str, Mapping[str, Any]]
    """The global settings of the compiler, by the name of their module."""

    @classmethod
    def capture(cls, compiler: object) -> Self:
        """Describe `compiler`, the callable that Dynamo is about to call, and the settings."""
        return cls(*_compat.describe_backend(compiler), _compat.get_compiler_configs())

    @property
    def is_searchable(self) -> bool:
        """Whether trials can recompile with this backend."""
        return self.is_builtin and self.name in (INDUCTOR, FUNCTIONAL, DECOMPOSED)

    def get_inductor_setting(self, name: str) -> Any:
        return self.options.get(name, self.configs[_compat.INDUCTOR_CONFIG].get(name))

    @property
    def replaces_random_operators(self) -> bool:
        """Whether it is known to generate other random numbers than eager torch."""
        is_decomposing = self.is_builtin and self.name in (INDUCTOR, DECOMPOSED)
        return is_decomposing and not self.get_inductor_setting("fallback_random")

    def enable_fallback_random(self) -> Self:
        """Return a copy with `fallback_random=True`, which keeps eager torch's random operators."""
        setting = {"fallback_random": True}
        inductor_config = {**self.configs[_compat.INDUCTOR_CONFIG], **setting}
        return self._replace(
            options={**self.options, **setting} if self.name == INDUCTOR else self.options,
            configs={**self.configs, _compat.INDUCTOR_CONFIG: inductor_config},
        )

    @property
    def is_autotuning(self) -> bool:
        return any(map(self.get_inductor_setting, ("max_autotune", "max_autotune_gemm")))

    def format_configs(self) -> str:
        """Return the statements with which a script applies `configs`."""
        with _compat.apply_compiler_configs(self.configs):
            return _compat.format_compiler_configs()

    def may_use_cuda_graphs(self) -> bool:
        is_enabled = self.name == INDUCTOR and self.get_inductor_setting("triton.cudagraphs")
        return bool(is_enabled) or self.name == "cudagraphs"


class TrialSession:
    """The state that the trials of one bisection share.

    A trial that fails in another way than the host's compile is inconclusive. `crash_type` is the
    type of the root cause if the backend raised, and `raises` is whether the compiled code did.
    """

    def __init__(
        self, backend: Backend, crash_type: type[BaseException] | None = None, raises: bool = False
    ) -> None:
        self.backend = backend
        self.crash_type = crash_type
        self.raises = raises
        self.reached_steps: dict[tuple[Trial, GraphCall], ReachedSteps] = {}
        self.deadline = time.monotonic() + _TIMEOUT_SECONDS

    def create_trial(self) -> Trial:
        """Return the trial that compiles as the host did."""
        return Trial(self, self.backend.name)


@attrs.frozen
class Trial(Program[GraphCall, Values]):
    """One way to compile a graph, which neither reads nor writes torch's caches of graphs."""

    session: TrialSession
    backend_name: str
    disabled_kinds: frozenset[SwitchKind] = frozenset()
    enabled_switches: frozenset[Switch] = frozenset()
    """These run although their kind is disabled."""
    disabled_names: frozenset[str] = frozenset()
    settings: tuple[tuple[str, object], ...] = ()
    """Inductor's settings that differ from the host's."""

    def is_enabled(self, switch: Switch) -> bool:
        is_enabled = switch.kind not in self.disabled_kinds or switch in self.enabled_switches
        return is_enabled and switch.name not in self.disabled_names

    @override
    def run(self, inputs: GraphCall) -> Values:
        if time.monotonic() > self.session.deadline:
            raise CheckSkippedError(f"the search took more than {_TIMEOUT_SECONDS} s")
        compiled = self.compile(inputs, has_backward=inputs.output_gradients is not None)
        if self.session.crash_type is not None:
            return {}
        try:
            with self._configure(inputs):
                # Miscompiled code may write to any input, so all of them are copied.
                return _compat.call_with_warning_handler(
                    lambda: inputs.observe(compiled, range(len(inputs.arguments)))
                )
        except Exception as error:
            reraise_interruption(error)
            failure = convert_exception(error)
            raise failure if self.session.raises else CheckSkippedError(str(failure)) from None

    def compile(self, call: GraphCall, has_backward: bool) -> Callable[..., Any]:
        """Compile the graph of `call`, and its backward graph too if `has_backward`.

        Raises `ProgramError` for the session's `crash_type`, and `CheckSkippedError` for any other
        exception.
        """
        options = {**self.session.backend.options, **dict(self.settings)}
        compilers: dict[str, Callable[..., Callable[..., Any]]] = {
            INDUCTOR: functools.partial(_compat.compile_with_inductor, options=options),
            FUNCTIONAL: _compat.compile_with_aot_autograd,
            DECOMPOSED: _compat.compile_with_decompositions,
        }
        dynamic_axes = [*map(get_dynamic_axes, call.graph.inputs)]

        def compile_graph() -> Callable[..., Any]:
            arguments = call.arguments
            with _compat.trace_with_fake_inputs(arguments, dynamic_axes, has_backward) as fakes:
                return compilers[self.backend_name](call.graph.create_module(arguments), fakes)

        try:
            with self._configure(call), call.modes.apply():
                return _compat.call_with_warning_handler(compile_graph)
        except Exception as error:
            reraise_interruption(error)
            if type(root_cause := get_root_cause(error)) is self.session.crash_type:
                raise ProgramError(summarize_exception(root_cause)) from None
            raise CheckSkippedError(
                f"compiling it again raises {summarize_exception(root_cause)}"
            ) from None

    @override
    def write_script(self, directory: Path, inputs: GraphCall, role: str) -> ScriptPart:
        backend = self.session.backend
        options = {**backend.options, **dict(self.settings)}
        arguments = f"backend={backend.name!r}" + f", options={options!r}" * bool(options)
        expression = f"torch.compile(Graph(), {arguments})"
        return write_graph_call(directory, inputs, expression, setup=backend.format_configs())

    @contextlib.contextmanager
    def _configure(self, call: GraphCall) -> Iterator[None]:
        """Apply the backend's settings and this trial's switches, isolated from the host."""
        backend = self.session.backend
        reached_steps = self.session.reached_steps.setdefault((self, call), {})

        def should_run(switch: Switch, trace: str | None) -> bool:
            reached_steps.setdefault(switch, []).extend([trace] if trace else [])
            return self.is_enabled(switch)

        with (
            suspend_recording(),
            TRIAL_PREDICATE.set(should_run),
            _compat.apply_compiler_configs(backend.configs),
            _compat.isolate_compile(),
            isolate_compiler_generators(call.graph.uses_accelerator or backend.is_autotuning),
        ):
            yield
