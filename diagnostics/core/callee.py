"""`Callee`, which finds the context of a decorated function's call and records that call."""

__lazy_modules__ = ["inspect"]

import annotationlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from logging import DEBUG, INFO
from typing import Any, TypeGuard

from diagnostics.core import values
from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record, raise_if_error
from diagnostics.core.dispatch import evict_when_freed, format_type_name, get_display_name
from diagnostics.core.formatting import LOGGER, CallSummary, forward_to_logger
from diagnostics.core.locations import find_frozen_location
from diagnostics.core.notifications import ExceptionGuard, ignore_notification
from diagnostics.core.observers import select_subscriptions
from diagnostics.core.options import Verbosity, get_configured_level
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import NULL_RECORDER, Recorder, RecorderOwner, get_recorder
from diagnostics.core.state import PROCESS, Scope, get_current_scope, is_recording_suspended
from diagnostics.core.text import SAFE_TEXT_LENGTH, truncate_middle
from diagnostics.credentials import is_secret_flag, is_secret_name
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import CALLBACK_FAILED, FORMATTING_FAILED
from diagnostics.rules.rule import Level, Rule

MAX_ARGUMENTS = 32

_ERROR = Level.ERROR
# Types whose `diagnostic_context` can only be an instance attribute. Keyed by id, so that they can
# be freed.
SIMPLE_TYPES: dict[int, object] = {}
_UNCACHEABLE_TYPES = (RecorderOwner, type, types.ModuleType, *weakref.ProxyTypes)


class Callee:
    """The metadata of a decorated function, and the methods that record one call of it."""

    def __init__(
        self,
        function: Callable[..., Any],
        rule: Rule,
        level: Level,
        diagnostic_type: type[Diagnostic],
        summarize: Callable[[Any], str],
        format_message: Callable[..., str] | None,
        expected: tuple[type[BaseException], ...],
    ) -> None:
        self._function = function
        self._expected = expected
        self._rule = rule
        self._level = level
        self._diagnostic_type = diagnostic_type
        self._summarize = summarize
        self._format_message = format_message
        self._uses_default_diagnostic = diagnostic_type is Diagnostic and format_message is None
        unwrapped: Any = function
        bound_args: tuple[Any, ...] = ()
        while isinstance(unwrapped, functools.partial):
            unwrapped, bound_args = unwrapped.func, unwrapped.args + bound_args
        self.bound_first_argument = (
            unwrapped.__self__ if inspect.ismethod(unwrapped) else next(iter(bound_args), None)
        )
        self._name = get_display_name(unwrapped)
        self._origin = find_frozen_location(
            unwrapped if inspect.isroutine(unwrapped) else None, ignore_notification
        )
        self._labels = _get_argument_labels(function)
        self._secret_labels = frozenset(filter(is_secret_name, self._labels))
        # True for a name such as `get_token`.
        self._returns_secret = is_secret_name(self._name.rpartition(".")[2])

    def find_scope(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope | None:
        """Return the scope of the context that the first argument is or has, or the current one."""
        first_argument = self.bound_first_argument
        if first_argument is None:
            first_argument = args[0] if args else kwargs.get(self._labels[0][:-1])
        try:
            if id(type(first_argument)) in SIMPLE_TYPES:
                context = getattr(first_argument, "diagnostic_context", None)
            else:
                context = _get_context_candidate(first_argument)
            if context is not None and _is_context(context):
                return get_recorder(context).get_scope()
            return get_current_scope()
        except RecursionError:  # The stack may still suffice for the unrecorded call.
            return None

    def start_pass(
        self, scope: Scope | None, args: tuple[Any, ...], kwargs: dict[str, Any], sample: float
    ) -> Pass | None:
        """Open and return a pass for this call, or None if nothing would record or observe it."""
        pass_ = None
        try:
            sampled = select_subscriptions(sample) if sample < PROCESS.max_sample_rate else ()
            if scope is None or scope.recorder is NULL_RECORDER:
                if not sampled or is_recording_suspended():
                    return None
                scope = NULL_RECORDER.get_scope()
            recorder, rule = scope.recorder, self._rule
            options = recorder.options
            if options.rule_levels and get_configured_level(options, rule, _ERROR) is None:
                return None
            name, verbosity = self._name, scope.verbosity
            if verbosity.log_patterns:
                verbosity = verbosity.derive_for_pass(name, rule)
            if self._uses_default_diagnostic:
                diagnostic = create_diagnostic(verbosity, rule, self._level, name, self._origin)
            else:
                diagnostic = self._create_custom_diagnostic(recorder, verbosity, args, kwargs)
                get_record(diagnostic).origin = self._origin
            pass_ = Pass(recorder, name, self._origin, (), self._expected)
            pass_.start(scope, verbosity, diagnostic, sampled)
            if pass_.record.verbosity <= INFO:
                _add_summary(pass_, self._format_call(recorder, args, kwargs))
            return pass_
        except RecursionError:  # The stack may still suffice for the unrecorded call.
            if pass_ is not None:
                pass_.is_open = False
            return None
        except BaseException as interruption:
            if pass_ is not None and pass_.is_open:
                pass_.finish(interruption)
            raise

    def finish_with_result(self, pass_: Pass, result: object) -> None:
        """End `pass_` with a summary of `result`, and raise if its diagnostic is at ERROR."""
        diagnostic, recorder = pass_.diagnostic, pass_.recorder
        try:
            if pass_.record.verbosity <= INFO:
                try:
                    if self._returns_secret:
                        summary = f"Returned {values.summarize_secret(result, self._summarize)}"
                    else:
                        summary = f"Returned {self._summarize(result)}"
                except Exception as error:
                    summary = f"Returned {_handle_summary_error(recorder, result, error)}"
                _add_summary(pass_, summary)
            is_logged = pass_.finish(None, True)
        except RecursionError:
            pass_.is_open = False
            return
        except BaseException as interruption:
            if pass_.is_open:
                pass_.finish(interruption)
            raise
        # Sampling by an observer must not change the behavior of the call.
        if pass_.record.level is _ERROR and is_logged and recorder is not NULL_RECORDER:
            recorder.exception_logged(diagnostic)
            raise_if_error(diagnostic)

    def finish_with_exception(self, pass_: Pass, exception: BaseException) -> None:
        """End `pass_` with `exception`. A `StopIteration` from `__next__` is not a failure."""
        is_stop_iteration = isinstance(exception, StopIteration | StopAsyncIteration)
        try:
            pass_.finish(None if is_stop_iteration and self._name.endswith("next__") else exception)
        except RecursionError:  # An outer call has enough stack to record it.
            pass_.is_open = False

    def _create_custom_diagnostic(
        self,
        recorder: Recorder,
        verbosity: Verbosity,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Diagnostic:
        """Create the call's diagnostic with the user's `diagnostic_type` and message formatter."""
        message: Any = self._name
        if self._format_message is not None:
            with ExceptionGuard(
                recorder.notify, FORMATTING_FAILED, f"The message formatter of {message}"
            ):
                message = self._format_message(self._function, *args, **kwargs)
        scope = Scope(recorder, verbosity)
        scope.open()  # The public constructor reads its verbosity from the current scope.
        try:
            description = f"Constructing {self._diagnostic_type.__name__}"
            with ExceptionGuard(recorder.notify, CALLBACK_FAILED, description):
                return self._diagnostic_type(self._rule, self._level, message)
            return Diagnostic(self._rule, self._level, message)
        finally:
            scope.close()

    def _format_call(
        self, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str:
        """Return the call as text, such as `lower(op='Relu')`, with secret arguments redacted."""
        labels, secret_labels, summarize = self._labels, self._secret_labels, self._summarize
        if kwargs:
            labels = (labels[: len(args)] + [f"{name}=" for name in kwargs])[:MAX_ARGUMENTS]
            secret_labels = frozenset(filter(is_secret_name, labels))
            args = (*args, *kwargs.values())
        formatted_arguments: list[str] = []
        follows_secret_flag = False
        for label, value in zip(labels, args):  # noqa: B905 (the labels set the limit)
            is_secret = follows_secret_flag or label in secret_labels
            follows_secret_flag = type(value) is str and value[:1] == "-" and is_secret_flag(value)
            try:
                if is_secret:
                    formatted_arguments.append(label + values.summarize_secret(value, summarize))
                else:
                    formatted_arguments.append(f"{label}{summarize(value)}")
            except Exception as error:
                formatted_arguments.append(label + _handle_summary_error(recorder, value, error))
        if len(args) > MAX_ARGUMENTS:
            formatted_arguments.append(f"... {len(args) - MAX_ARGUMENTS} more")
        return f"{self._name}({', '.join(formatted_arguments)})"


def _is_context(value: object) -> TypeGuard[RecorderOwner]:
    try:
        return isinstance(value, RecorderOwner)
    except Exception as error:  # A proxy's `__class__` may raise.
        reraise_interruption(error)
        return False


def _get_context_candidate(argument: object) -> Any:
    """Return `argument.diagnostic_context`, or `argument` if it has no such attribute.

    It never calls `__getattr__`, which might create the attribute as a side effect.
    """
    cls = type(argument)
    is_dynamic = hasattr(cls, "__getattr__")
    has_default_lookup = (
        isinstance(cls.__getattribute__, types.WrapperDescriptorType) and not is_dynamic
    )
    if has_default_lookup and not (
        hasattr(cls, "diagnostic_context") or issubclass(cls, _UNCACHEABLE_TYPES)
    ):
        SIMPLE_TYPES[id(cls)] = evict_when_freed(cls, SIMPLE_TYPES)
    try:
        return (object.__getattribute__ if is_dynamic else getattr)(argument, "diagnostic_context")
    except AttributeError:
        return argument
    except Exception as error:  # An unreadable attribute is not a context.
        reraise_interruption(error)
        return None


def _handle_summary_error(recorder: Recorder, value: object, error: Exception) -> str:
    """Add a notification that summarizing `value` raised `error`, and return its type's name."""
    ExceptionGuard(
        recorder.notify, FORMATTING_FAILED, f"Summarizing {format_type_name(value)}"
    ).report_error(error)
    return format_type_name(value)


def _add_summary(pass_: Pass, text: str) -> None:
    """Add `text` as an INFO message of `pass_`. A faster, specialized `Diagnostic.info`."""
    record, recorder = pass_.record, pass_.recorder
    if len(text) > SAFE_TEXT_LENGTH:
        text = truncate_middle(text)
    message = text if record.verbosity <= DEBUG else CallSummary(text)
    if type(messages := record.log_messages) is list:
        messages.append(message)
    else:
        record.log_messages = [message]
    if recorder.journal is not None:
        recorder.journal.message_added(record, message)
    if pass_.subscriptions and (recorder.subscriptions or PROCESS.subscriptions):
        recorder.dispatch_message(pass_.diagnostic, INFO, message)
    if LOGGER.handlers:
        forward_to_logger(INFO, message, {}, recorder.notify)


def _get_argument_labels(function: Callable[..., Any]) -> list[str]:
    """Return `MAX_ARGUMENTS` labels by position: `name=` for a named parameter, or else ""."""
    try:
        # An annotation may name something that only a type checker imports.
        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        parameters = signature.parameters.values()
        labels = [
            f"{parameter.name}="
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
    except TypeError, ValueError:  # Some builtins have no signature.
        labels = []
    return (labels + [""] * MAX_ARGUMENTS)[:MAX_ARGUMENTS]
