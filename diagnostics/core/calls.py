"""`diagnose_call`, which records each call of a function as a pass."""

__lazy_modules__ = ["inspect"]

import functools
import inspect
from collections.abc import Callable
from typing import Any

from diagnostics.core import generators, values
from diagnostics.core.callee import SIMPLE_TYPES, Callee
from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.orphan_reports import OrphanPass
from diagnostics.core.passes import ExceptionTypes, parse_exception_types
from diagnostics.core.state import CURRENT_SCOPE, PROCESS
from diagnostics.rules.rule import Level, Rule, parse_level

_CONTEXTS, _get_innermost_scope = PROCESS.contexts, CURRENT_SCOPE.get


def diagnose_call[F: Callable[..., Any]](
    rule: Rule,
    *,
    level: Level = Level.NONE,
    diagnostic_type: type[Diagnostic] = Diagnostic,
    format_argument: Callable[[Any], str] = values.format_argument,
    diagnostic_message_formatter: Callable[..., str] | None = None,
    expected: ExceptionTypes = (),
) -> Callable[[F], F]:
    """Record each call as a pass, with a summary of its arguments and its result at INFO.

    The context is the first argument, or that argument's `diagnostic_context`, or the current
    context. Without one, the function is called unrecorded. If it returns while its diagnostic is
    at ERROR, the error is raised as by `log_and_raise_if_error`.

    The message is the function's name, or the result of `diagnostic_message_formatter(function,
    *args, **kwargs)`. `expected` is as for `record_pass`.

    >>> from diagnostics import DiagnosticContext
    >>> @diagnose_call(Rule("EX100", "lowering", "Lowers one node."))
    ... def lower(op, opset):
    ...     return f"onnx::{op}"
    >>> with DiagnosticContext("my-exporter", "1.0") as context:
    ...     lowered = lower("Relu", 18)
    >>> context.diagnostics[0].additional_messages
    ["lower(op='Relu', opset=18)", "Returned 'onnx::Relu'"]
    """
    if not isinstance(rule, Rule):
        raise TypeError(
            f"diagnose_call: rule must be a Rule, not {rule!r} (write @diagnose_call(RULE))"
        )
    if not (isinstance(diagnostic_type, type) and issubclass(diagnostic_type, Diagnostic)):
        raise TypeError(
            "diagnose_call: diagnostic_type must be a subclass of Diagnostic, "
            f"not {diagnostic_type!r}"
        )
    level, expected_types = (
        parse_level(level, "diagnose_call(level=...)"),
        parse_exception_types(expected),
    )
    # Use the variant that raises, so that the log can explain a missing summary.
    summarize = (
        values.summarize_value if format_argument is values.format_argument else format_argument
    )

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise TypeError(
                f"diagnose_call: the decorated object must be callable, not {function!r}"
            )
        formatters = summarize, diagnostic_message_formatter
        callee = Callee(function, rule, level, diagnostic_type, *formatters, expected_types)
        return functools.update_wrapper(
            _select_wrapper_factory(function)(function, callee), function
        )

    return decorate


def _select_wrapper_factory(
    function: Callable[..., Any],
) -> Callable[[Any, Callee], Callable[..., Any]]:
    """Return the wrapper factory for `function`'s kind: coroutine, generator or function."""
    for candidate in (function, type(function).__call__):
        if inspect.iscoroutinefunction(candidate):
            return generators.wrap_coroutine
        if inspect.isasyncgenfunction(candidate):
            return generators.wrap_async_generator
        if inspect.isgeneratorfunction(candidate):
            return generators.wrap_generator
    return _wrap_function


def _wrap_function(function: Callable[..., Any], callee: Callee) -> Callable[..., Any]:
    is_unbound = callee.bound_first_argument is None

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not PROCESS.subscriptions and (
            not _CONTEXTS
            or (  # An inlined `find_scope`, which takes half the time.
                is_unbound
                and _get_innermost_scope() is PROCESS.default_scope is None
                and not PROCESS.open_scopes
                and args
                and id(type(args[0])) in SIMPLE_TYPES
                and not hasattr(args[0], "diagnostic_context")
            )
        ):
            return function(*args, **kwargs)
        scope = callee.find_scope(args, kwargs) if _CONTEXTS else None
        sample = PROCESS.sample_random() if PROCESS.subscriptions else 1.0
        if scope is None and sample >= PROCESS.max_sample_rate:
            if len(PROCESS.open_scopes) < 2:
                return function(*args, **kwargs)
            with OrphanPass():
                return function(*args, **kwargs)
        pass_ = callee.start_pass(scope, args, kwargs, sample)
        if pass_ is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as exception:
            callee.finish_with_exception(pass_, exception)
            raise
        callee.finish_with_result(pass_, result)
        return result

    return wrapper
