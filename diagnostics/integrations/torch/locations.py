"""Locates diagnostics at the model's line, with the user's call as a related location."""

import os
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, override

import attrs

from diagnostics import Diagnostic, Level, Location, Rule, locate
from diagnostics.instrumentation import (
    CALLBACK_FAILED,
    ExceptionGuard,
    Hook,
    Pass,
    Recorder,
    begin_cause_section,
    convert_frame_summaries,
    find_user_call,
    get_cause_chain,
    get_chain_locations,
    get_model_frames,
    get_user_call_site,
    parse_stack_trace,
    select_user_frame,
    strip_colors,
    to_text,
    truncate_text,
)

type Frames = Sequence[Location]  # Innermost first.

_MAX_CAUSE_LENGTH = 1000
_MAX_CALLERS = 8
# Where torch's message stops describing the cause, and starts describing how to debug torch.
_EPILOGUE = re.compile(
    r"^\s*(?:from user code:|Set TORCHDYNAMO_VERBOSE|For more information, run with|While exec"
    r"|Developer debug context:|For more details about this|The error above occurred when)",
    re.MULTILINE,
)


def select_location(frames: Frames) -> Location:
    """Return the model's frame, or the user's call if the model has only torch's modules."""
    return select_user_frame(frames) or get_user_call_site()


def get_node_frames(node: Any) -> list[Location]:
    """Return the stack of the line that made the FX `node`, innermost first."""
    return parse_stack_trace(node.meta.get("stack_trace"))


def get_node_location(node: Any) -> Location:
    """Return the source location of the FX `node`, with its module path as the logical name."""
    location = locate(node)
    name = location.logical_name if location else None
    return attrs.evolve(select_location(get_node_frames(node)), logical_name=name)


def get_exception_frames(exception: BaseException) -> Frames:
    """Return the stack that Dynamo traced, that of an interpreter's node, or else the real one."""
    chain = get_cause_chain(exception)
    traced = [
        convert_frame_summaries(getattr(chained_exception, "real_stack", None))
        for chained_exception in reversed(chain)
    ]
    node_frames = parse_stack_trace(to_text(chain[-1]).partition("Original traceback:")[2])
    return next(filter(None, traced), None) or node_frames or get_chain_locations(chain)


def report_at_location(
    recorder: Recorder,
    rule: Rule,
    location: Location,
    frames: Frames = (),
    level: Level | None = None,
    **fields: object,
) -> Diagnostic:
    """Report `rule` at `location`, and relate the user's call among `frames` to it."""
    diagnostic = recorder.report(rule, (), fields, level, location, sys._getframe())
    _add_user_call(diagnostic, location, frames)
    return diagnostic


def split_paragraphs(exception: BaseException) -> list[str]:
    """Return the paragraphs of the message of `exception`, the cause first.

    Each of Dynamo's hints is one paragraph, and torch's debugging instructions are dropped.
    """
    text = _EPILOGUE.split(strip_colors(to_text(exception)), 1)[0]
    paragraphs = re.split(r"\n\s*\n|\n(?= +(?:Explanation|Hint): )", text)
    return [textwrap.dedent(text).strip("\n") for text in paragraphs if text.strip()] or [""]


class ExceptionLocator(Hook):
    """Moves a pass's exception to the model's line, and shortens its message to the cause."""

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        if pass_.results and pass_.results[0] is pass_.diagnostic:
            with ExceptionGuard(pass_.recorder.notify, CALLBACK_FAILED, "Locating an exception"):
                _explain_exception(pass_, exception)


def _explain_exception(pass_: Pass, exception: Exception) -> None:
    """Relocate the diagnostic of `pass_` to the model's line, and add the model's stack."""
    diagnostic, root = pass_.diagnostic, get_cause_chain(exception)[-1]
    frames = get_exception_frames(exception)
    location, *callers = get_model_frames(frames) or [get_user_call_site()]
    diagnostic.locations[:1] = [location]
    _add_user_call(diagnostic, location, frames)
    sentence, *paragraphs = split_paragraphs(root)
    cause = truncate_text(" ".join(f"{type(root).__name__}: {sentence}".split()), _MAX_CAUSE_LENGTH)
    diagnostic.message = f"{cause.removesuffix(':')} (in pass '{pass_.name}')"
    begin_cause_section(diagnostic)
    for paragraph in paragraphs:
        diagnostic.error(paragraph)
    # A package's decorators are between every two modules in the stack.
    forward_frames = [frame for frame in callers if str(frame.function).endswith("forward")]
    stack = [location, *forward_frames[:_MAX_CALLERS]]
    names = [f"{os.path.basename(str(frame.uri))}:{frame.line}" for frame in stack]
    diagnostic.error("In the model at %s", ", called from ".join(names))


def _add_user_call(diagnostic: Diagnostic, location: Location, frames: Frames) -> None:
    if (call := find_user_call(location, frames)) is not None:
        diagnostic.with_related_location(call)
