"""A program's last outputs, retained across the passes during which it cannot be run."""

import functools
import inspect
from collections.abc import Callable
from threading import get_ident
from typing import Any

from diagnostics.checking.callbacks.evaluations import Evaluation
from diagnostics.checking.reporting import report_unchecked
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder, RunState
from diagnostics.storage.check_tally import get_tally


class History:
    """One thread's passes over one program."""

    def __init__(self, first_pass: Pass, outputs_identity: object) -> None:
        self._first_name = first_pass.name
        self._outputs_identity = outputs_identity
        self.evaluation: Evaluation | None = None
        self.has_postponed = False
        """Whether a pass since `evaluation` had an input that could not be run."""
        self._parent: Pass | None = None  # Of the pass that made `evaluation`.
        self._timeline_index = 0
        self._postponed: list[tuple[Pass, str]] = []

    def is_continued_by(self, pass_: Pass, outputs_identity: object) -> bool:
        """Return False if `pass_` may belong to another program.

        That is so if `outputs` is other code, if the first pass comes again, or if the parent of
        the last evaluated pass has ended, as when each kernel is compiled in a pass of its own.
        """
        return (
            outputs_identity == self._outputs_identity
            and pass_.name != self._first_name
            and (self._parent is None or self._parent.is_open)
        )

    def store(self, pass_: Pass, evaluation: Evaluation) -> None:
        self.evaluation, self.has_postponed = evaluation, False
        self._parent, self._timeline_index = pass_.parent, len(pass_.recorder.passes)

    def clear(self) -> None:
        self.report_postponed()
        self.evaluation = None

    def postpone(self, pass_: Pass, reason: str) -> None:
        """Defer the check of `pass_` until the program runs again. If it never does, report
        `reason`.
        """
        if not self._postponed:
            get_tally(pass_.recorder).add_pending_check(self, pass_.name)
            pass_.recorder.deferred_checks[self] = self.report_postponed
        self._postponed.append((pass_, reason))
        self.has_postponed = True

    def consume_range(self, pass_: Pass, *, includes_pass: bool) -> list[Pass]:
        """Return the passes from the last evaluation up to `pass_`, and remove them from the
        postponed ones.
        """
        ended = [
            other
            for other in pass_.recorder.passes[self._timeline_index :]
            if other.lane == pass_.lane and not (other.is_skipped or other.is_open)
        ]
        self._pop_postponed()
        return [*ended, pass_] if includes_pass or not ended else ended

    def report_postponed(self) -> None:
        for pass_, reason in self._pop_postponed():
            report_unchecked(pass_, reason)

    def _pop_postponed(self) -> list[tuple[Pass, str]]:
        postponed, self._postponed = self._postponed, []
        for pass_, _ in postponed[:1]:
            get_tally(pass_.recorder).remove_pending_check(self)
            pass_.recorder.deferred_checks.pop(self, None)
        return postponed


class _Histories(RunState):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.by_thread: dict[int, History] = {}


def get_history(pass_: Pass, outputs: Callable[[], object]) -> History:
    """Return this thread's history if `pass_` continues it, and otherwise start a new one."""
    by_thread = pass_.recorder.get_state(_Histories).by_thread
    history, identity = by_thread.get(get_ident()), _get_identity(outputs)
    if history is None or not history.is_continued_by(pass_, identity):
        if history is not None:
            history.clear()
        history = by_thread[get_ident()] = History(pass_, identity)
    return history


def _get_identity(function: Any) -> object:
    """Return a value that is equal for two functions that run the same program.

    A method is identified by its object. A lambda is identified by its code and not by the values
    of its variables, because each pass may get a new lambda with a new IR.
    """
    if isinstance(function, functools.partial):
        return _get_identity(function.func)
    if inspect.ismethod(function):
        return _get_identity(function.__func__), id(function.__self__)
    if not inspect.isfunction(function):
        return id(function)
    code = function.__code__
    return code.co_code, code.co_names, code.co_freevars, code.co_consts
