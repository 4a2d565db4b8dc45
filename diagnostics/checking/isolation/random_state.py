"""Keeps a check from changing the random numbers that the host draws."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class RandomState:
    """The state of the global generators of Python, numpy and torch at one moment."""

    def __init__(self) -> None:
        self._states = [(generator, generator.get_state()) for generator in _find_generators()]

    def has_changed(self) -> bool:
        return any(True for _ in self._find_changed())

    def restore(self) -> None:
        for generator, state in self._find_changed():
            generator.set_state(state)

    def _find_changed(self) -> Iterator[tuple[_Generator, Any]]:
        for generator, state in self._states:
            if _to_comparable(generator.get_state()) != _to_comparable(state):
                yield generator, state


@contextlib.contextmanager
def preserve_random_state() -> Iterator[RandomState]:
    """Restore the global generators when the block ends, unless another thread ran meanwhile.

    That thread may have drawn from them, and restoring would make it draw the same numbers again.
    """
    cpu_times, state = _get_other_cpu_times(), RandomState()
    try:
        yield state
    finally:
        if state.has_changed() and cpu_times == _get_other_cpu_times():
            state.restore()


def _find_generators() -> Iterator[_Generator]:
    """Yield the generators of the modules that the host has imported."""
    if hasattr(random := sys.modules.get("random"), "setstate") and random:
        yield _Generator(random.getstate, random.setstate)
    if hasattr(numpy_random := sys.modules.get("numpy.random"), "set_state") and numpy_random:
        yield _Generator(numpy_random.get_state, numpy_random.set_state)
    if hasattr(torch := sys.modules.get("torch"), "accelerator") and torch:
        yield _Generator(torch.default_generator.get_state, torch.default_generator.set_state)
        yield from _find_accelerator_generators(torch)


def _find_accelerator_generators(torch: Any) -> Iterator[_Generator]:
    """Skip an accelerator that the host has not initialized, and any in a forked child."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return
    backend = torch.get_device_module(accelerator)
    if not getattr(backend, "is_initialized", backend.is_available)():
        return
    for index in range(torch.accelerator.device_count()):
        device = torch.device(accelerator.type, index)
        yield _Generator(
            lambda device=device: backend.get_rng_state(device),  # type: ignore[misc]
            lambda state, device=device: backend.set_rng_state(state, device),  # type: ignore[misc]
        )


def _to_comparable(state: Any) -> object:
    """Convert `state` without an operator that a profiler or a dispatch mode of torch would see."""
    if isinstance(state, tuple):
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in state]
    if hasattr(state, "data_ptr"):
        import ctypes

        return ctypes.string_at(state.data_ptr(), state.nbytes)
    return repr(state)


def _get_other_cpu_times() -> dict[int, object]:
    """Return the CPU time of every other Python thread. Where that is unknown, no two are equal."""
    times: dict[int, object] = {}
    for thread in threading.enumerate():
        if thread.ident != threading.get_ident() and (thread_id := thread.native_id) is not None:
            times[thread_id] = object()
            if sys.platform == "linux":
                # The kernel's id of a thread's CPU clock. `time.pthread_getcpuclockid` would
                # crash the process for a thread that has just ended.
                with contextlib.suppress(OSError):
                    times[thread_id] = time.clock_gettime_ns(~thread_id << 3 | 6)
    return times
