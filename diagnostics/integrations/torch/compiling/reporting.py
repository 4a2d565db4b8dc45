"""The diagnostics of a compile: graph breaks, recompiles and a backend's failure."""

import inspect
import re
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from logging import ERROR
from types import CodeType
from typing import Any

import attrs
import torch

from diagnostics import Diagnostic, Level, Location
from diagnostics.instrumentation import (
    Pass,
    Recorder,
    begin_cause_section,
    get_cause_chain,
    get_source_function_name,
    get_user_call_site,
    is_user_file,
    log_exception,
    select_user_frame,
    to_absolute_path,
    to_text,
    truncate_text,
)
from diagnostics.integrations.rules import BACKEND_FAILED, GRAPH_BREAK, RECOMPILE_LIMIT, RECOMPILED
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.locations import (
    Frames,
    get_exception_frames,
    get_node_frames,
    report_at_location,
    select_location,
    split_paragraphs,
)

_RECOMPILE_LIMIT_MESSAGE = re.compile(
    r"Dynamo recompile limit exceeded.*?the (\w+) cache size limit", re.DOTALL
)
_COMPILE_ID = re.compile(r"^\S*\d+/\d+\S*: ")
_TRAINING_GRAPH_BREAK = re.compile(
    r"Unsupported Tensor\.backward\(\)|torch[\\/]optim[\\/]|\bOptimizer\.zero_grad"
)
_DECORATOR_NAME = re.compile(r"_?(wrap|inner$|decorate)")
_MAX_GUARDS = 10

_FAILING_NODE_FRAMES: ContextVar[Frames] = ContextVar("failing node frames", default=())


def locate_code(code: CodeType) -> Location:
    file = (
        code.co_filename if code.co_filename.startswith("<") else to_absolute_path(code.co_filename)
    )
    return Location(file, code.co_firstlineno, function=get_source_function_name(code.co_name))


def locate_function(target: Any) -> Location:
    """Return the definition of the user's function `target`, or else the user's call."""
    code = getattr(inspect.unwrap(target), "__code__", None)
    location = (
        locate_code(code) if code and is_user_file(code.co_filename) else get_user_call_site()
    )
    return attrs.evolve(location, function=getattr(target, "__name__", type(target).__name__))


def locate_frame(code: CodeType, variables: Mapping[str, Any]) -> Location:
    """Return the location of `code`, or the user's call if `code` is only a wrapper.

    `variables` are the frame's locals, which hold the wrapped function or module.
    """
    first_argument = args[0] if type(args := variables.get("args")) is tuple and args else None
    wrapped = _compat.get_wrapped_target(variables.get("self", variables.get("fn", first_argument)))
    is_module = isinstance(wrapped, torch.nn.Module)
    if is_module and _DECORATOR_NAME.match(get_source_function_name(code.co_name)):
        return attrs.evolve(get_user_call_site(), function=type(wrapped).__name__)
    if _compat.is_dynamo_wrapper(code):
        return attrs.evolve(
            get_user_call_site(), function=getattr(wrapped, "__name__", code.co_name)
        )
    return locate_code(code)


def explain_exception(
    pass_: Pass, code: CodeType, location: Location, raised: Exception
) -> list[Diagnostic]:
    """Return the diagnostics for an exception that ends a compile. Dynamo handles most of them."""
    recorder, is_suppressed = pass_.recorder, _compat.get_dynamo_setting("suppress_errors")
    diagnostics: list[Diagnostic] = []
    if limit := _RECOMPILE_LIMIT_MESSAGE.match(str(get_cause_chain(raised)[-1])):
        diagnostics = [_report_recompile_limit(recorder, code, location, limit[1])]
    elif (failure := _compat.unwrap_backend_error(raised)) is not None:
        diagnostics = _report_backend_failure(pass_, location, *failure, is_suppressed)
    elif _compat.is_graph_break(raised):
        diagnostics = [report_graph_break(recorder, raised)]
    if diagnostics := list(filter(recorder.owns_diagnostic, diagnostics)):
        recorder.failures.register_results(raised, diagnostics)
    is_control_flow = _compat.is_dynamo_control_flow(raised)
    if is_control_flow or (is_suppressed and diagnostics):
        pass_.expect_exception(raised, not is_control_flow)
    return diagnostics


def report_graph_break(recorder: Recorder, raised: Exception) -> Diagnostic:
    """Return the diagnostic for the graph break `raised`, one for each line and reason.

    Dynamo raises the same break again in each enclosing frame.
    """
    frames = get_exception_frames(raised)
    location = select_location(frames)
    reason, *paragraphs = split_paragraphs(raised)
    hints = [text for text in paragraphs if text.startswith(("Explanation: ", "Hint: "))]
    reason = truncate_text(" ".join(reason.split()), 300).rstrip(".")
    key = GRAPH_BREAK.id, location.uri, location.line, reason
    if key not in recorder.unique_diagnostics:
        level = Level.NOTE if _is_training_graph_break(raised, frames) else None
        diagnostic = report_at_location(
            recorder, GRAPH_BREAK, location, frames, level, reason=reason
        )
        recorder.unique_diagnostics[key] = diagnostic
        begin_cause_section(diagnostic)
        for hint in hints:
            diagnostic.warning(" ".join(hint.split()).removeprefix("Explanation: "))
    return recorder.unique_diagnostics[key]


def report_recompile(
    recorder: Recorder, code: CodeType, location: Location, reasons: list[str]
) -> None:
    """Add a recompile of `code` to its diagnostic.

    `reasons` has a failed guard for each earlier compile, the latest first.
    """
    guard = _COMPILE_ID.sub("", reasons[0]).partition("\n")[0] if reasons else "(not known)"
    guard = truncate_text(guard.partition("  #")[0].strip(), 200)
    if (key := _get_recompile_key(code)) not in recorder.unique_diagnostics:
        fields = {"function": location.function, "count": "1 recompile", "guard": guard}
        recorder.unique_diagnostics[key] = report_at_location(
            recorder, RECOMPILED, location, (), None, **fields
        )
    diagnostic = recorder.unique_diagnostics[key]
    guards = diagnostic.properties.setdefault("guards", [])
    count = diagnostic.properties["count"] = diagnostic.properties.get("count", 0) + 1
    if guard not in guards and len(guards) < _MAX_GUARDS:
        guards.append(guard)
        diagnostic.info("Failed guard: %s", guard)
    if count > 1:
        diagnostic.message = RECOMPILED.format_message(
            function=location.function, count=f"{count:,} recompiles", guard=guards[0]
        )


def get_root_cause(error: BaseException) -> BaseException:
    """Return the innermost cause of `error`, following Dynamo's `inner_exception` too."""
    root = get_cause_chain(error)[-1]
    inner = getattr(root, "inner_exception", None)
    return root if inner is None else get_root_cause(inner)


def format_cause(root: BaseException) -> str:
    """Return the type of `root` and its first line, after which Inductor prints its IR."""
    sentence = split_paragraphs(root)[0].partition("\n")[0]
    return f"{type(root).__name__}: {sentence}".rstrip(".: ")


def _is_training_graph_break(raised: Exception, frames: Frames) -> bool:
    """Return whether `raised` is at `backward()` or in torch's optimizers, as in all training."""
    innermost = str(frames[0].uri) if frames else ""
    return _TRAINING_GRAPH_BREAK.search(f"{innermost} {to_text(raised)}") is not None


def _get_recompile_key(code: CodeType) -> object:
    return RECOMPILED.id, code.co_filename, code.co_firstlineno, code.co_name


def _report_recompile_limit(
    recorder: Recorder, code: CodeType, location: Location, setting: str
) -> Diagnostic:
    """Return the diagnostic for `code` reaching the limit in Dynamo's config `setting`."""
    if (key := (RECOMPILE_LIMIT.id, *attrs.astuple(location))) not in recorder.unique_diagnostics:
        limit = _compat.get_dynamo_setting(setting)
        fields = {"function": location.function, "setting": setting, "limit": limit}
        diagnostic = report_at_location(recorder, RECOMPILE_LIMIT, location, **fields)
        recorder.unique_diagnostics[key] = diagnostic
        if (recompiles := recorder.unique_diagnostics.get(_get_recompile_key(code))) is not None:
            begin_cause_section(diagnostic)
            diagnostic.warning(recompiles.message)
    return recorder.unique_diagnostics[key]


def _report_backend_failure(
    pass_: Pass, location: Location, backend_name: str, error: Exception, is_suppressed: bool
) -> list[Diagnostic]:
    """Return the diagnostics for the backend's `error`: warnings if Dynamo `is_suppressed` it."""
    recorder = pass_.recorder
    if existing := recorder.failures.find_and_update_results(error, pass_.start_ns, recorder):
        return existing  # A pass inside the backend has reported it.
    root, frames = get_cause_chain(error)[-1], _FAILING_NODE_FRAMES.get()
    first_paragraph, *paragraphs = split_paragraphs(root)
    diagnostic = report_at_location(
        recorder,
        BACKEND_FAILED,
        select_user_frame(frames) or location,
        frames,
        Level.WARNING if is_suppressed else None,
        backend=backend_name,
        function=location.function,
        cause=format_cause(root),
    )
    if (origin := select_user_frame(get_exception_frames(error))) is not None:
        diagnostic.with_related_location(attrs.evolve(origin, message="The backend raised here"))
    begin_cause_section(diagnostic)
    for paragraph in filter(None, [first_paragraph.partition("\n")[2], *paragraphs]):
        diagnostic.error(paragraph)
    log_exception(diagnostic, ERROR, error)
    return [diagnostic]


def record_failing_node(exception: BaseException) -> None:
    """Store the stack of the node at which the innermost FX interpreter raised `exception`.

    Dynamo clears the nodes' metadata before the exception leaves the compile.
    """
    frames: Frames = ()
    for chained_exception in get_cause_chain(exception):
        for frame, _ in traceback.walk_tb(chained_exception.__traceback__):
            node = frame.f_locals.get("n") if frame.f_code.co_name == "run_node" else None
            frames = (isinstance(node, torch.fx.Node) and get_node_frames(node)) or frames
    _FAILING_NODE_FRAMES.set(frames)
