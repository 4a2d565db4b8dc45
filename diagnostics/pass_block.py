"""The context manager of a `record_pass` call that has `ir`, `verify` or `outputs`."""

import contextlib
from logging import DEBUG
from typing import TYPE_CHECKING, Any

from diagnostics.core.diagnostic import Diagnostic
from diagnostics.core.notifications import create_bad_value_notification
from diagnostics.core.passes import Pass

if TYPE_CHECKING:
    from diagnostics.core.hooks import Hook


class PassBlock:
    """Attaches hooks to a pass. It owns the user's callbacks, so that the timeline does not.

    At INFO, a pass with only `ir` needs no hook unless it raises, so its hooks are created lazily.
    """

    __slots__ = ("_ir", "_outputs", "_pass", "_same", "_verify")

    def __init__(self, pass_: Pass, ir: Any, verify: Any, outputs: Any, same: Any) -> None:
        self._pass = pass_
        self._ir = ir
        self._verify = verify
        self._outputs = outputs
        self._same = same

    def __enter__(self) -> Diagnostic:
        pass_ = self._pass
        if pass_.duration_ns is not None:  # The context manager is being reused.
            self._pass = pass_ = Pass(pass_.recorder, pass_.name, pass_.origin, (), pass_.expected)
        outer_scope = pass_.recorder.get_scope()
        verbosity = outer_scope.verbosity
        if (
            self._verify is self._outputs is None
            and callable(self._ir)
            and verbosity.level > DEBUG
            and not (verbosity.log_patterns or verbosity.options.reproducers)
        ):
            pass_.failure_hook_factory = self._create_hooks
        else:
            pass_.hooks = self._create_hooks()
        return pass_.__enter__(outer_scope)

    def __exit__(
        self, exception_type: object, exception: BaseException | None, traceback: object
    ) -> None:
        pass_ = self._pass
        try:
            pass_.__exit__(exception_type, exception, traceback)
        finally:
            pass_.failure_hook_factory = None

    def _create_hooks(self) -> list[Hook]:
        hooks: list[Hook] = []
        with contextlib.suppress(ImportError):  # Python is shutting down.
            from diagnostics.core.hooks import Verifier
            from diagnostics.storage.check_tally import get_tally

            if self._validate_callback("verify", self._verify):
                hooks.append(Verifier(self._verify))
            if self._validate_callback("outputs", self._outputs):
                from diagnostics.checking.callbacks.hook import OutputCheck

                get_tally(self._pass.recorder).mark_requested()
                same = self._same if self._validate_callback("same", self._same) else None
                hooks.append(OutputCheck(self._outputs, same))
            elif self._outputs is not None:
                get_tally(self._pass.recorder).record_unchecked()
            if self._validate_callback("ir", self._ir):
                from diagnostics.core.ir_printer import IrPrinter
                from diagnostics.core.reproducers import create_text_reproducer_hook

                hooks += [IrPrinter(self._ir), create_text_reproducer_hook(self._ir)]
        return hooks

    def _validate_callback(self, name: str, value: object) -> bool:
        """Return whether `value` is callable. Any other value but None adds a notification."""
        if value is not None and not callable(value):
            message = f"record_pass: {name} must be callable, not {type(value).__name__}."
            self._pass.recorder.notify(create_bad_value_notification(message))
        return callable(value)
