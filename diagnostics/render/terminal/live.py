"""Live output on standard error while a program runs, in the format of `show -v`."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable

from diagnostics.render.formatting import Line, format_breadcrumbs
from diagnostics.render.model.messages import read_blocks
from diagnostics.render.model.results import Result
from diagnostics.render.model.runs import Run
from diagnostics.render.model.timeline import read_pass
from diagnostics.render.terminal.concise import render_concise_result
from diagnostics.render.terminal.lines import LineWriter, wrap_line
from diagnostics.render.terminal.pass_tree import get_pass_labels, render_labels
from diagnostics.render.terminal.result import render_blocks, render_result_lines
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.types import Json

_INDENT: Line = [("      ", "")]


class LivePrinter:
    """Prints events as they occur, each with its pass or rule, because threads interleave."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def print_pass_start(self, path: str) -> None:
        line = [(format_breadcrumbs(path.split("/")), "strong")]
        self._print(lambda width: wrap_line(line, width, [("begin ", "gutter")], _INDENT))

    def print_pass_end(self, path: str, entry: Json) -> None:
        """Print the duration and status of the pass at `path`, from its timeline `entry`."""
        pass_ = read_pass(entry)
        line = [
            (format_breadcrumbs(path.split("/")), "strong"),
            (pass_.formatted_duration and f"  {pass_.formatted_duration}", "quiet"),
        ]
        if labels := render_labels(get_pass_labels([pass_]), pass_.counters):
            line += [("  ", ""), *labels]
        self._print(lambda width: wrap_line(line, width, [("  end ", "gutter")], _INDENT))

    def print_result(self, run: Json, result: Json) -> None:
        """Print `result`. `run` needs only the result's rule and the URI base ids."""
        parsed = Result(Run(RunReader(run)), result)
        self._print(lambda width: render_result_lines(parsed, width, verbose=True))

    def print_update(self, run: Json, result: Json) -> None:
        """Print one line with the new level, message or suppression of an earlier result."""
        line = render_concise_result(Result(Run(RunReader(run)), result))
        self._print(lambda width: wrap_line(line, width, [("updated ", "gutter")], _INDENT))

    def print_log_message(self, owner: str, level: int, markdown: str) -> None:
        """Print a log message. `owner` is the path of its pass or the rule id of its diagnostic."""
        style = "error" if level >= logging.ERROR else "warning" if level >= logging.WARNING else ""
        margin = [
            *_INDENT,
            (owner.rpartition("/")[2], style or "quiet"),
            (" | ", style or "gutter"),
        ]
        self._print(lambda width: render_blocks(read_blocks(markdown), margin, width))

    def _print(self, render: Callable[[int], Iterable[Line]]) -> None:
        """Call `render` with the width of standard error, and write its lines atomically."""
        if sys.stderr is None:
            return
        writer = LineWriter(sys.stderr)
        lines = list(render(writer.width))
        # One lock per process, because a fork can copy the parent's lock while it is held.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            writer.write_lines(lines)
