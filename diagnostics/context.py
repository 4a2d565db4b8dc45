"""`DiagnosticContext`: one run of one tool. It connects a recorder to the `storage` package."""

__lazy_modules__ = ["json"]

import contextlib
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from string.templatelib import Template
from time import perf_counter_ns
from types import FrameType
from typing import IO, TYPE_CHECKING, Any, Literal, Self, cast, override

from diagnostics.core import environment, unhandled
from diagnostics.core.diagnostic import Diagnostic, raise_if_error
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.observers import Observer, Subscription
from diagnostics.core.options import DiagnosticOptions, Verbosity
from diagnostics.core.orphan_reports import warn_of_lost_run
from diagnostics.core.passes import ExceptionTypes, Pass, create_pass
from diagnostics.core.recorder import Recorder, RecorderOwner, get_current_recorder
from diagnostics.core.scopes import ContextScope, InflightBlock, get_context_scopes
from diagnostics.core.source_files import to_absolute_path
from diagnostics.core.state import (
    PROCESS,
    Scope,
    iter_open_scopes,
    register_fork_hook,
    uses_default_scope,
)
from diagnostics.pass_block import PassBlock
from diagnostics.rules.rule import Level, Rule

if TYPE_CHECKING:
    from sarif_om import Run, SarifLog

    from diagnostics.storage.output import Output


class DiagnosticContext[DiagnosticT: Diagnostic = Diagnostic](RecorderOwner):
    """Records one run of a tool. Inside `with context`, it is the current context.

    It is reentrant, and any thread may enter it. With `output`, the outermost exit saves the log to
    that path, however the run ends. Until then, a journal beside it preserves the run if the
    process crashes.

    `information_uri` is the tool's home page, which viewers link to. With `propagate`, the run is
    also added to the log of the enclosing context, such as that of a library's host application.

    >>> rule = Rule("EX001", "unsupported-op", "No lowering for {op}.")
    >>> with DiagnosticContext("my-exporter", "1.0", output="export.sarif") as context:
    ...     with context.record_pass("lower"):
    ...         context.report(rule, op="Gelu")
    <Diagnostic warning[EX001] 'No lowering for Gelu.'>
    >>> [result.message.text for result in context.sarif().results]
    ['No lowering for Gelu.']
    """

    def __init__(
        self,
        name: str,
        version: str,
        options: DiagnosticOptions | None = None,
        *,
        output: str | os.PathLike[str] | None = None,
        observers: Iterable[Observer] = (),
        information_uri: str | None = None,
        propagate: bool = False,
    ) -> None:
        for parameter, value in ("name", name), ("version", version):
            if not isinstance(value, str):
                raise TypeError(f"DiagnosticContext: {parameter} must be a string, not {value!r}")
        self._recorder = Recorder(name, version, information_uri and str(information_uri))
        if options is not None:
            self.options = options
        self._working_directory = to_absolute_path()
        self._update_source_root()
        if output is not None:
            from diagnostics.storage.output import Output

            self._recorder.output = Output(to_absolute_path(output), self._recorder)
        self._recorder.subscriptions = self._user_subscriptions = tuple(
            map(Subscription, observers)
        )
        self._recorder.propagates = bool(propagate)
        self._parent_recorder: Recorder | None = None
        self._depth = 0  # The number of open `with` blocks, across all threads.
        self._lock = threading.RLock()
        self._recorder.find_context = PROCESS.add_context(self)

    @override
    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.version}>"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Display the diagnostics in IPython and Jupyter."""
        self.show(buffer := io.StringIO())
        printer.text(f"{self!r}\n{buffer.getvalue()}".rstrip())

    @property
    def name(self) -> str:
        """The tool's name."""
        return self._recorder.name

    @property
    def version(self) -> str:
        """The tool's version."""
        return self._recorder.version

    @property
    def options(self) -> DiagnosticOptions:
        """The context's options, which may be modified or replaced."""
        return self._recorder.options

    @options.setter
    def options(self, options: DiagnosticOptions) -> None:
        if not isinstance(options, DiagnosticOptions):
            raise TypeError(f"DiagnosticContext: expected DiagnosticOptions, not {options!r}")
        self._recorder.options = options

    @property
    def diagnostics(self) -> list[DiagnosticT]:
        """Every logged diagnostic, in order and with duplicates. A pass is logged when it ends."""
        self._recorder.run_deferred_checks()
        return self._recorder.diagnostics

    @property
    def error_count(self) -> int:
        """The number of unsuppressed errors so far, including those of worker processes.

        It takes constant time, apart from reading the new records of worker processes.
        """
        with SUPPRESS_ERRORS, self._lock:
            self._recorder.merge_worker_journals()
        return self._recorder.count_errors()

    def __enter__(self) -> Self:
        log_patterns = environment.LOG.get()
        with self._lock:
            self._recorder.verbosity = verbosity = Verbosity(self.options, log_patterns)
            if self._depth == 0:
                self._open_run(sys._getframe(1))
            self._update_subscriptions(log_patterns)
            self._depth += 1
            PROCESS.context_opened(Scope(self._recorder, verbosity))
        ContextScope(self, verbosity).open()
        return self

    def __exit__(
        self, exception_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        try:
            # Empty if the context was entered in another thread or task.
            scopes = get_context_scopes(self._recorder)
            scope = scopes[0] if scopes else ContextScope(self, Verbosity(self.options))
            # In a nested `with context`, the exception has not left the context yet.
            scope.exit_context(exception if len(scopes) < 2 else None)
        finally:
            with self._lock:
                self._depth -= 1
                if self._depth == 0:
                    self._close_run(exception)

    def report(
        self,
        rule: Rule,
        /,
        *args: object,
        level: Level | None = None,
        location: object = None,
        **fields: object,
    ) -> Diagnostic:
        """Create a diagnostic from `rule`'s message template, log it, and return it.

        `args` and `fields` fill the template. The diagnostic is located at the caller, unless
        `locate(location)` has a file.
        """
        return self._recorder.report(rule, args, fields, level, location, sys._getframe(1))

    def record_pass(
        self,
        name: str | Template,
        *,
        ir: Callable[[], str] | None = None,
        verify: Callable[[], object] | None = None,
        outputs: Callable[[], object] | None = None,
        same: Callable[[Any, Any], object] | None = None,
        expected: ExceptionTypes = (),
        location: object = None,
    ) -> contextlib.AbstractContextManager[Diagnostic, None]:
        """Record a `with` block as a pass, and yield its diagnostic.

        - `ir()` returns the IR as text. At DEBUG it is called before and after the pass, and
          otherwise only if the pass fails.
        - `verify()` raises or returns False if the IR is invalid. The pass that receives valid IR
          and leaves it invalid gets an error.
        - `outputs()` runs the program and returns its outputs. The innermost pass that changes them
          gets an error.
        - `same(before, after)` returns whether two outputs are equivalent. It replaces the built-in
          comparison.
        - `expected` lists exception types that are control flow. They fail neither this pass nor
          the passes inside it.
        - `location` is the location of the pass. The default is the caller.
        """
        pass_ = create_pass(self._recorder, name, sys._getframe(1), location, expected)
        has_no_hooks = ir is None and verify is None and outputs is None
        return pass_ if has_no_hooks else PassBlock(pass_, ir, verify, outputs, same)

    def log(self, diagnostic: DiagnosticT) -> None:
        """Log `diagnostic`. It may still be modified, and logging it again has no effect."""
        self._recorder.log(_require_diagnostic(diagnostic), sys._getframe(1))

    def log_and_raise_if_error(self, diagnostic: DiagnosticT) -> None:
        """Log `diagnostic`, and raise if its level is ERROR.

        The exception is its `source_exception`, or else a `RuntimeErrorWithDiagnostic`.
        """
        if self._recorder.log(_require_diagnostic(diagnostic), sys._getframe(1)):
            raise_if_error(diagnostic)

    def add_inflight_diagnostic(
        self, diagnostic: DiagnosticT
    ) -> contextlib.AbstractContextManager[DiagnosticT, None]:
        """Make `diagnostic` the in-flight diagnostic for a `with` block, without logging it."""
        return InflightBlock(self._recorder, _require_diagnostic(diagnostic))

    def push_inflight_diagnostic(self, diagnostic: DiagnosticT) -> None:
        """Make `diagnostic` the in-flight diagnostic of this thread or task until it is popped."""
        InflightBlock(self._recorder, _require_diagnostic(diagnostic)).__enter__()

    def pop_inflight_diagnostic(self) -> DiagnosticT:
        """Remove and return the last pushed diagnostic. Raises `IndexError` if there is none."""
        for scope in iter_open_scopes(self._recorder):
            diagnostic: Any = scope.diagnostic
            if diagnostic is not None and not isinstance(scope, Pass):
                scope.close()
                return diagnostic  # type: ignore[no-any-return]
        raise IndexError("no diagnostic was pushed in this thread or task")

    def inflight_diagnostic(self, rule: Rule | None = None) -> DiagnosticT:
        """Return the innermost open pass or pushed diagnostic, optionally only of `rule`.

        Raises `AssertionError` if there is none.
        """
        for scope in iter_open_scopes(self._recorder):
            diagnostic: Any = scope.diagnostic
            if diagnostic is not None and (rule is None or diagnostic.rule == rule):
                return diagnostic  # type: ignore[no-any-return]
        rule_suffix = "" if rule is None else f" for the rule {rule.name}"
        raise AssertionError(f"No inflight diagnostic{rule_suffix} in this thread or task")

    def show(
        self,
        file: IO[str] | None = None,
        *,
        verbose: bool = False,
        limit: int | None = 20,
        summary: bool = True,
        format: Literal["text", "concise"] = "text",
        color: bool | None = None,
    ) -> None:
        """Print the diagnostics so far as `diagnostics show` does, without the passes.

        `file` defaults to standard error. Nothing is printed if there is nothing to report. The
        first `limit` errors are printed in order (None for all), and the remainder are counted.
        `summary=False` omits the summary line. `format="concise"` prints one line for each
        diagnostic. `color=None` uses color if `file` is a terminal.
        """
        from diagnostics.render.terminal.report import print_diagnostics
        from diagnostics.storage.to_sarif.run import encode_runs

        if (file := sys.stderr if file is None else file) is not None:
            log = json.loads(
                b"".join(encode_runs(self._collect_recorders()[:1], should_validate=False))
            )
            print_diagnostics(log["runs"][0], file, verbose, limit, summary, format, color)

    def dump(self, path: str | os.PathLike[str], compress: bool = False) -> None:
        """Validate the log and write it atomically to `path`.

        The file is gzipped if `compress` is true or `path` ends in `.gz`.
        """
        from diagnostics.storage.log_file import save_runs

        with self._lock:
            save_runs(self._collect_recorders(), to_absolute_path(path), compress=compress)

    def to_json(self) -> str:
        """Return the validated log as JSON."""
        from diagnostics.storage.to_sarif.run import encode_runs

        return b"".join(encode_runs(self._collect_recorders())).decode()

    def sarif_log(self) -> "SarifLog":
        """Return the validated log as a sarif-om `SarifLog`."""
        from diagnostics.sarif.om import to_model

        return to_model(json.loads(self.to_json()))

    def sarif(self) -> "Run":
        """Return this context's run as a sarif-om `Run`."""
        return self.sarif_log().runs[0]

    def _collect_recorders(self) -> list[Recorder]:
        """Finish pending work, and return this context's recorder and those propagated into it."""
        from diagnostics.storage.propagated_runs import collect_recorders

        recorder = self._recorder
        recorder.run_deferred_checks()
        if self._depth == 0:
            self._update_source_root()
        else:
            unhandled.record_uncaught(recorder)
        with self._lock:
            recorder.merge_worker_journals()
        return collect_recorders(recorder)

    def _update_source_root(self) -> None:
        root = self._working_directory
        if configured_root := self._recorder.options.source_root:
            root = to_absolute_path(os.path.join(root, configured_root))
        self._recorder.source_root = root

    def _update_subscriptions(self, log_patterns: tuple[str, ...]) -> None:
        subscriptions = self._user_subscriptions
        if log_patterns:
            from diagnostics.storage.live import LiveOutput

            subscriptions += (Subscription(LiveOutput(log_patterns, self._recorder.source_root)),)
        self._recorder.subscriptions = subscriptions
        if self._user_subscriptions:
            PROCESS.seen_api_names.clear()

    def _open_run(self, caller: FrameType) -> None:
        """Start the run and its journal. `caller` is the frame of the `with` statement."""
        recorder = self._recorder
        self._parent_recorder = parent = _find_parent_recorder() if recorder.propagates else None
        self._update_source_root()
        recorder.end_ns = None
        unhandled.context_opened(recorder)
        if recorder.temporary_output is not None:
            recorder.temporary_output.create_open_marker()
        for hook in PROCESS.context_open_hooks:
            hook(recorder)
        if parent is not None:
            self._propagate_to(parent)
        if recorder.output is None and environment.DIR.get():
            from diagnostics.storage.output import Output, generate_default_path

            recorder.output = Output(generate_default_path(recorder), recorder)
        if (output := _get_output(recorder)) is not None:
            output.open()
            if output.save is not None:
                from diagnostics.storage import exit_status

                exit_status.start_monitoring(caller)

    def _propagate_to(self, parent: Recorder) -> None:
        """Add this run to the log of `parent`."""
        from diagnostics.storage.propagated_runs import get_propagated_runs

        recorder, fallback_scope = self._recorder, PROCESS.fallback_scope
        if fallback_scope is not None and parent is fallback_scope.recorder:
            return  # `diagnostics run` already collects every context.
        get_propagated_runs(parent).add_run(recorder)
        if recorder.output is None and (parent_output := _get_output(parent)) is not None:
            from diagnostics.storage.output import Output

            # Write a journal beside the parent's log, in case the process crashes.
            recorder.output = output = Output(parent_output.path, recorder, save=None)
            output.host_run = parent_output.run if parent_output.is_child else None

    def _close_run(self, exception: BaseException | None) -> None:
        """End the run, and save its log if it has an output."""
        recorder, output = self._recorder, _get_output(self._recorder)
        try:
            PROCESS.context_closed(recorder)
            recorder.verbosity, recorder.end_ns = None, perf_counter_ns()
            unhandled.context_closed(recorder)
            if recorder.temporary_output is not None:
                recorder.temporary_output.remove_open_marker()
            if output is not None or recorder.temporary_output is not None:
                with SUPPRESS_ERRORS:  # Saving retries this, and reports the error.
                    recorder.merge_worker_journals()
            recorder.finish_states()
            if recorder.propagates and self._parent_recorder is None:
                warn_of_lost_run(recorder)
            self._parent_recorder = None
        finally:
            if output is not None:
                output.close(exception)


def _get_output(recorder: Recorder) -> Output | None:
    """Like `storage.output.get_output`, for code that runs before `storage` is imported."""
    return cast("Output | None", recorder.output)


def _find_parent_recorder() -> Recorder | None:
    """Return the recorder that a new context propagates into, or None if it is ambiguous.

    Propagating contexts of other threads are not candidates.
    """
    if not uses_default_scope():
        return get_current_recorder()
    candidates = [recorder for recorder in list(PROCESS.open_scopes) if not recorder.propagates]
    return candidates[0] if len(candidates) == 1 else None


def _require_diagnostic[DiagnosticT: Diagnostic](diagnostic: DiagnosticT) -> DiagnosticT:
    if not isinstance(diagnostic, Diagnostic):
        raise TypeError(
            f"expected a Diagnostic, not {type(diagnostic).__name__} "
            "(to add a log message, call info() on a diagnostic or on a pass)"
        )
    return diagnostic


def abandon_context(context: RecorderOwner) -> None:
    """In a worker, close the inherited `context`, whose `with` blocks only the parent exits."""
    assert isinstance(context, DiagnosticContext)
    with context._lock:
        context._depth = 0
        context._close_run(None)


def _get_live_contexts() -> list[DiagnosticContext[Any]]:
    return [owner for owner in PROCESS.get_live_contexts() if isinstance(owner, DiagnosticContext)]


def is_any_context_observed() -> bool:
    return any(context._depth and context._user_subscriptions for context in _get_live_contexts())


@register_fork_hook
def _reset_after_fork() -> None:
    contexts = _get_live_contexts()
    for context in contexts:
        context._lock = threading.RLock()  # Another thread may have held the lock at the fork.
        context._recorder.reset_after_fork(is_open=context._depth > 0)
