"""Tracebacks and stacks in Python's format, without this library's frames.

`traceback` is used only for the layout. If it also read the source files, it would swallow a
timeout that a signal handler raises meanwhile.
"""

import itertools
import traceback
from types import FrameType

from diagnostics.core.source_files import get_source_lines, is_internal_file
from diagnostics.core.text import strip_colors, summarize_exception
from diagnostics.credentials import redact
from diagnostics.interruptions import reraise_interruption

_MAX_GROUP_MEMBERS = 1000


def format_traceback(exception: BaseException, *, chain: bool = True) -> str:
    """Return the redacted traceback of `exception`, with its causes if `chain` is true."""
    try:
        summary = traceback.TracebackException.from_exception(
            exception, limit=0, compact=True, max_group_width=_MAX_GROUP_MEMBERS
        )
        _add_frames(summary, exception)
        return redact(strip_colors("".join(summary.format(chain=chain)))).rstrip("\n")
    except Exception as error:
        reraise_interruption(error)
        return summarize_exception(exception)


def format_stack(innermost: FrameType) -> str:
    summaries = []
    frame: FrameType | None = innermost
    while frame is not None:
        summaries.append(_summarize_frame(frame, frame.f_lineno, None))
        frame = frame.f_back
    return "".join(traceback.StackSummary(reversed(summaries)).format()).rstrip("\n")


def _add_frames(summary: traceback.TracebackException, exception: BaseException) -> None:
    """Add the host's frames to the `summary` of `exception`, of its causes and of its members."""
    pending = [(summary, exception)]
    while pending:
        current_summary, current = pending.pop()
        entry = current.__traceback__
        while entry is not None:
            if not is_internal_file(entry.tb_frame.f_code.co_filename):
                current_summary.stack.append(
                    _summarize_frame(entry.tb_frame, entry.tb_lineno, entry.tb_lasti)
                )
            entry = entry.tb_next
        linked = [
            (current_summary.__cause__, current.__cause__),
            (current_summary.__context__, current.__context__),
        ]
        if isinstance(current, BaseExceptionGroup):
            linked += zip(current_summary.exceptions or (), current.exceptions, strict=False)
        pending += [
            (linked_summary, linked_exception)
            for linked_summary, linked_exception in linked
            if linked_summary is not None and linked_exception is not None
        ]


def _summarize_frame(
    frame: FrameType, line: int | None, offset: int | None
) -> traceback.FrameSummary:
    """Return the summary of `frame`. With an instruction `offset`, its expression is underlined."""
    code, end_line, start, end = frame.f_code, None, None, None
    if offset is not None and offset >= 0:
        positions = itertools.islice(code.co_positions(), offset // 2, None)
        _, end_line, start, end = next(positions, (None, None, None, None))
    last_line = end_line or line  # Python shows every line of the expression.
    text = "".join(get_source_lines(code.co_filename)[line - 1 : last_line]) if line else ""
    return traceback.FrameSummary(
        code.co_filename,
        line,
        code.co_name,
        lookup_line=False,
        line=text,
        end_lineno=end_line or line,
        colno=start,
        end_colno=end,
    )
