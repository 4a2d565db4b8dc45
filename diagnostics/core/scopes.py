"""The scopes other than passes: a `with context` block, and an in-flight diagnostic."""

from time import perf_counter_ns

from diagnostics.core import unhandled
from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.options import Verbosity
from diagnostics.core.recorder import Recorder, RecorderOwner, get_recorder
from diagnostics.core.state import (
    CURRENT_SCOPE,
    Scope,
    iter_open_scopes,
)


class ContextScope(Scope):
    """The scope of one `with context` block."""

    __slots__ = ("_context", "_start_ns")

    def __init__(self, context: RecorderOwner, verbosity: Verbosity) -> None:
        recorder = get_recorder(context)
        super().__init__(recorder, verbosity, recorder.get_scope().current_pass)
        self._context: object = context  # Keeps the context alive while it is open.
        self._start_ns = perf_counter_ns()

    def exit_context(self, exception: BaseException | None) -> None:
        """Record `exception`, if any, run the deferred checks, and close the scope."""
        try:
            if exception is not None:
                unhandled.record_escaped(self.recorder, exception, self._start_ns)
            if self.recorder.deferred_checks and not isinstance(exception, KeyboardInterrupt):
                self.recorder.run_deferred_checks()
        finally:
            self._context = None
            # Ctrl-C can interrupt a pass before it closes, which would leave the context current.
            scope = CURRENT_SCOPE.get()
            while scope is not None and scope is not self:
                can_discard = scope.recorder is self.recorder or not scope.is_open
                scope = scope.outer if can_discard else None
            if scope is self:
                CURRENT_SCOPE.set(self)
            self.close()


def get_context_scopes(recorder: Recorder) -> list[ContextScope]:
    return [scope for scope in iter_open_scopes(recorder) if isinstance(scope, ContextScope)]


class InflightBlock[DiagnosticT: Diagnostic]:
    """A context manager in which `diagnostic` is the in-flight diagnostic.

    It is a class, because `contextmanager` assigns to the exception, which fails for a frozen one.
    """

    def __init__(self, recorder: Recorder, diagnostic: DiagnosticT) -> None:
        self._recorder = recorder
        self._diagnostic = diagnostic

    def __enter__(self) -> DiagnosticT:
        outer_scope = self._recorder.get_scope()
        self._scope = Scope(
            self._recorder, outer_scope.verbosity, outer_scope.current_pass, self._diagnostic
        )
        self._scope.open()
        return self._diagnostic

    def __exit__(self, *exception: object) -> None:
        self._scope.close()
