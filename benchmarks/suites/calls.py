"""The overhead of `diagnose_call`: recorded, sampled, and without a context or observer."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.baselines import compare_with_info
from benchmarks.harness import Row, compare_times, time_statement
from diagnostics import DiagnosticContext, Observer, Rule, add_observer, diagnose_call

RULE = Rule("B001", "call", "A call.")
VALUES = ("conv1", 18, 0.5, None)


def accept_arguments(*args: object) -> int:
    return 1


def lower_node(name: str, opset: int, scale: float) -> int:
    return opset


def wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the minimal wrapper of `function`, which only forwards its arguments."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return wrapper


def time_call(function: Callable[..., Any], argument_count: int, iterations: int) -> float:
    """Return the CPU seconds per call of `function` with `argument_count` literal arguments."""
    argument_list = ", ".join(repr(VALUES[index % len(VALUES)]) for index in range(argument_count))
    return time_statement(f"function({argument_list})", iterations, function=function)


def time_recorded_call(function: Callable[..., Any], argument_count: int) -> float:
    gc.collect()  # Free the previous round's records.
    with DiagnosticContext("benchmark", "1.0"):
        return time_call(diagnose_call(RULE)(function), argument_count, 10_000)


def time_unrecorded_call(argument_count: int) -> float:
    return time_call(diagnose_call(RULE)(accept_arguments), argument_count, 100_000)


def time_call_with_inactive_context(argument_count: int) -> float:
    context = DiagnosticContext("benchmark", "1.0")
    seconds = time_unrecorded_call(argument_count)
    del context
    return seconds


def time_sampled_call(argument_count: int) -> float:
    with add_observer(Observer(), sample_rate=1 / 10_000):
        return time_unrecorded_call(argument_count)


def measure() -> Iterator[Row]:
    subject = partial(time_recorded_call, lower_node, 3)
    yield compare_with_info("A recorded call, 3 arguments", subject)
    unit = "× a forwarding wrapper"
    for count in 1, 4, 16:
        label = f"{count} argument{'s' * (count > 1)}"
        subject = partial(time_recorded_call, accept_arguments, count)
        yield compare_with_info(f"A recorded call, {label}", subject)
        baseline = partial(time_call, wrap_function(accept_arguments), count, 100_000)
        subject = partial(time_unrecorded_call, count)
        yield compare_times(f"No context, {label}", subject, baseline, unit, max_target=1.5)
        subject = partial(time_sampled_call, count)
        yield compare_times(f"Sampled 1 in 10,000, {label}", subject, baseline, unit, max_target=2)
    subject = partial(time_call_with_inactive_context, 4)
    baseline = partial(time_call, wrap_function(accept_arguments), 4, 100_000)
    label = "No current context, but one exists, 4 arguments"
    yield compare_times(label, subject, baseline, unit, max_target=2)
