"""Replays the random operators of a graph on private generators.

Setting a global generator would make the host's other threads repeat or lose random numbers. So a
replay passes `generator=` to each random operator, and raises `CheckSkippedError` for an operator
that has no such parameter.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, override

import attrs
import torch
from torch.overrides import TorchFunctionMode

from diagnostics.checking import CheckSkippedError
from diagnostics.integrations.torch import _compat

CPU = torch.device("cpu")

# These produce other values from the same generator state if the dtype is different.
_FACTORIES = frozenset({"rand", "randn", "rand_like", "randn_like", "bernoulli", "multinomial"})
_FILLS = frozenset({"bernoulli_", "normal_", "uniform_", "exponential_", "cauchy_", "log_normal_"})
_DROPOUT = "native_dropout"
_BENCHMARK_INPUT_FACTORIES = frozenset({torch.rand, torch.randn, torch.randint, torch.randn_like})

# The results of random operators, in call order, by operator name and result shape.
type RandomValues = dict[object, list[torch.Tensor]]


@attrs.frozen(eq=False)
class GeneratorState:
    """The state of one random number generator for each device."""

    states: Mapping[torch.device, torch.Tensor]
    process_id: int = attrs.Factory(os.getpid)

    @classmethod
    def capture(cls, devices: Iterable[torch.device]) -> Self:
        """Read the default generators of the CPU and of `devices`."""
        devices = {CPU, *devices} - {torch.device("meta")}
        return cls({device: _get_default_state(device) for device in devices})

    def matches(self, other: GeneratorState) -> bool:
        return all(state.equal(other.states[device]) for device, state in self.states.items())


class PrivateGenerators:
    """One generator for each device, starting from `initial` or else from the default one."""

    def __init__(self, initial: GeneratorState | None = None) -> None:
        self._initial_states = initial.states if initial else {}
        self._generators: dict[torch.device, torch.Generator] = {}

    def get_generator(self, device: torch.device) -> torch.Generator:
        if device.type == "cpu":
            device = CPU
        elif device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device not in self._generators:
            with _compat.disable_modes():
                state = self._initial_states.get(device)
                state = _get_default_state(device) if state is None else state
                self._generators[device] = torch.Generator(device).set_state(state)
        return self._generators[device]

    def get_state(self) -> GeneratorState:
        """Return the current state for the devices of `initial`."""
        devices = self._initial_states
        return GeneratorState(
            {device: self.get_generator(device).get_state() for device in devices}
        )


@contextlib.contextmanager
def replay_random_state(state: GeneratorState | None) -> Iterator[PrivateGenerators]:
    """Run the block's random operators from `state`, and yield the generators that they use.

    If `state` is None, the block runs unchanged.
    """
    generators = PrivateGenerators(state)
    if state is None:
        yield generators
    elif state.process_id != os.getpid():
        # A forked child has its own default generator, which also reaches custom operators.
        torch.set_rng_state(state.states[CPU])
        yield generators
        generators.get_generator(CPU).set_state(torch.get_rng_state())
    else:
        with (
            _compat.redirect_rng_state(generators.get_generator),
            # The redirection applies to this thread only, so the backward pass must run on it.
            torch.autograd.set_multithreading_enabled(False),
            _GeneratorMode(generators),
        ):
            yield generators


@contextlib.contextmanager
def isolate_compiler_generators(may_benchmark: bool) -> Iterator[None]:
    """Keep a compile from restoring the default generators, as AOTAutograd and Inductor do.

    With `may_benchmark`, the random inputs of Inductor's autotuning use private generators too.
    """
    generators = PrivateGenerators()
    with (
        _compat.redirect_rng_state(generators.get_generator),
        _BenchmarkInputMode(generators) if may_benchmark else contextlib.nullcontext(),
    ):
        yield


class _GeneratorMode(_compat.DispatchMode):
    """Passes one of `generators` to each operator that would use a default generator."""

    supports_higher_order_operators = True
    is_transparent = True

    def __init__(self, generators: PrivateGenerators) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generators = generators

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _compat.get_schema(func) is None:
            return self._call_higher_order_operator(func, args, kwargs)
        if not _is_random_operator(func):
            return func(*args, **kwargs)
        if (kernel := _compat.get_composite_kernel(func)) is not None:
            return self._call_in_mode(kernel, *args, **kwargs)
        arguments = _compat.bind_arguments(func, args, kwargs)
        device = _get_operator_device(args, kwargs)
        if device.type == "meta" or not _uses_default_generator(func, arguments):
            return func(*args, **kwargs)
        generator = self._generators.get_generator(device)
        if func is torch.ops.aten.native_dropout.default:
            return self._call_dropout(generator, *arguments.values())
        if (overload := _find_generator_overload(func)) is None:
            raise _create_unsupported_error(func)
        return overload(**{**arguments, "generator": generator})

    def _call_in_mode(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _call_higher_order_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Call `operator`, and re-enter this mode inside the subgraphs among its `args`."""
        if _compat.sets_default_generator(operator):
            raise _create_unsupported_error(operator)

        def wrap_subgraph(value: Any) -> Any:
            is_operator = _compat.get_schema(value) is not None
            is_subgraph = _is_random_operator(value) if is_operator else callable(value)
            return functools.partial(self._call_in_mode, value) if is_subgraph else value

        return operator(*map(wrap_subgraph, args), **kwargs)

    def _call_dropout(
        self, generator: torch.Generator, tensor: torch.Tensor, p: float, train: bool | None
    ) -> Any:
        """Compute `native_dropout`, which has no overload with a generator."""
        dropout = torch.ops.aten.native_dropout.default
        if tensor.is_cpu:  # This kernel dispatches to `bernoulli_`.
            return self._call_in_mode(_compat.get_cpu_kernel(dropout), tensor, p, train)
        if not tensor.is_cuda:
            raise _create_unsupported_error(dropout)
        if p == 1:  # The result is all zeros, and consumes no random numbers.
            return dropout(tensor, p, train)
        output, mask = _compat.call_fused_dropout(tensor, 1 - p, generator)
        return output, mask.bool()


class _BenchmarkInputMode(TorchFunctionMode):
    """Passes one of `generators` to the factories with which autotuning creates its inputs.

    A dispatch mode would not see them, because Inductor disables dispatch modes while it tunes.
    """

    def __init__(self, generators: PrivateGenerators) -> None:
        super().__init__()
        self._generators = generators

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_factory = func in _BENCHMARK_INPUT_FACTORIES and kwargs.get("generator") is None
        if is_factory and not _compat.is_fake_mode_active():
            device = _get_operator_device(args, kwargs)
            if device.type != "meta":
                kwargs = {**kwargs, "generator": self._generators.get_generator(device)}
        return func(*args, **kwargs)


class RandomValueMode(_compat.DispatchMode):
    """Records the result of each random operator, or else substitutes the `recorded` results.

    A run in float64 is a reference only if it has the masks and the noise of the ordinary run.
    """

    supports_higher_order_operators = True

    def __init__(self, recorded: RandomValues | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorded: RandomValues = {}
        self._is_recording = recorded is None
        self._queues = {key: collections.deque(values) for key, values in (recorded or {}).items()}

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if name not in _FACTORIES and name not in _FILLS and name != _DROPOUT:
            return result
        random_tensor = result[1] if name == _DROPOUT else result
        key = name, random_tensor.shape
        if self._is_recording:
            self.recorded.setdefault(key, []).append(random_tensor.clone())
        elif queue := self._queues.get(key):
            random_tensor.copy_(queue.popleft())
            if name == _DROPOUT and args[2] is not False and args[1] < 1:
                result[0].copy_(args[0] * random_tensor / (1 - args[1]))
        return result


@contextlib.contextmanager
def substitute_random_values(
    mode: contextlib.AbstractContextManager[object], recorded: RandomValues
) -> Iterator[None]:
    """Run the block inside `mode`, with `recorded` as the results of its random operators."""
    with mode, RandomValueMode(recorded):
        yield


def _get_default_state(device: torch.device) -> torch.Tensor:
    return _compat.get_default_generator(device).get_state()


def _is_random_operator(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _uses_default_generator(operator: Any, arguments: Mapping[str, Any]) -> bool:
    """Return False for a call with its own generator, or with its dropout turned off."""
    if arguments.get("generator") is not None or arguments.get("train") is False:
        return False
    if operator.__name__.startswith("_fused_sdp_choice"):  # It only selects a kernel.
        return False
    return bool(arguments.get("dropout_p", arguments.get("dropout", True)))


def _get_operator_device(args: Any, kwargs: Mapping[str, Any]) -> torch.device:
    """Return the device of an operator's result: its `device`, or that of its first tensor."""
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return torch.device(kwargs.get("device") or next((tensor.device for tensor in tensors), CPU))


@functools.cache
def _find_generator_overload(operator: Any) -> Any:
    """Return the overload with the parameters of `operator` and a `generator`, or None."""

    def get_parameter_types(overload: Any) -> dict[str, str]:
        parameters = _compat.get_schema(overload).arguments
        return {parameter.name: str(parameter.type) for parameter in parameters}

    required = {**get_parameter_types(operator), "generator": "Optional[Generator]"}
    packet = operator.overloadpacket
    overloads = [operator, *(getattr(packet, name) for name in packet.overloads())]
    return next((item for item in overloads if get_parameter_types(item) == required), None)


def _create_unsupported_error(operator: object) -> CheckSkippedError:
    return CheckSkippedError(
        f"'{operator}' takes no generator, so a replay would change the program's random state"
    )
