"""Runs and compiles graphs in the host without changing its state or showing in its tools."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

import torch

from diagnostics import Location
from diagnostics.checking import preserve_random_state, skip_on_error
from diagnostics.instrumentation import Pass, Recorder
from diagnostics.integrations.torch import _compat


@contextlib.contextmanager
def open_check(recorder: Recorder, name: str, location: Location) -> Iterator[Pass]:
    """Open the pass of a check. If the block raises, the pass gets a `not-checked` warning."""
    pass_ = Pass.from_location(recorder, name, location)
    with (
        pass_,
        skip_on_error(pass_),
        pass_.track_callback("the comparison with eager torch"),
        hide_operators(),
        preserve_random_state(),
        _suppress_warnings_and_logs(),
    ):
        yield pass_


@contextlib.contextmanager
def hide_operators() -> Iterator[None]:
    """Hide the block from the host's profiler, modes, global hooks and saved-tensor hooks.

    A FLOP counter would count the operators, and activation checkpointing would count the tensors.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_compat.disable_profiler())
        stack.enter_context(_compat.disable_modes())
        stack.enter_context(_compat.disable_global_module_hooks())
        if _compat.has_saved_tensors_hooks():
            detach = torch.Tensor.detach
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(detach, detach))
        yield


def get_cpu_random_state() -> torch.Tensor:
    with hide_operators():
        return torch.get_rng_state()


@contextlib.contextmanager
def _suppress_warnings_and_logs() -> Iterator[None]:
    """Drop warnings, and torch's log records from this thread. The host's call emitted them."""
    thread_id = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    loggers = map(logging.getLogger, _compat.get_logger_names())
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for handler in {handler for logger in loggers for handler in logger.handlers}:
            handler.addFilter(is_from_other_thread)
            stack.callback(handler.removeFilter, is_from_other_thread)
        yield
