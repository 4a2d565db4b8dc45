"""The export in progress. Torch's nested exports inside it are not checked separately."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, override

from diagnostics.checking import get_tally, merge_settings
from diagnostics.instrumentation import CallPlan, Hook, Pass, PatchedCall


class ResultHook(Hook):
    """Checks the result of a call of torch, outside the host's profiler and modes."""

    expects_exceptions = True
    """Whether only an uncaught exception counts, as programs often try a call and fall back."""
    _result: Any = None
    _pass: Pass | None = None

    def set_result(self, result: Any, raised: BaseException | None) -> None:
        """Store the call's `result`, or mark `raised` as an exception that the host may handle."""
        self._result = result
        if raised is not None and self._pass is not None and self.expects_exceptions:
            self._pass.expect_exception(raised, is_failure=True)

    def check_result(self, pass_: Pass, result: Any) -> None:
        """Run the checks for the `result` that the call has returned. Subclasses override this."""

    def release(self) -> None:
        """Drop every reference to a model, so that its memory is freed without a collection."""

    @override
    def before_pass(self, pass_: Pass) -> None:
        self._pass = pass_

    @override
    def after_pass(self, pass_: Pass) -> None:
        from diagnostics.integrations.torch import _compat

        try:
            with _compat.disable_profiler(), _compat.disable_modes():
                self.check_result(pass_, self._result)
        finally:
            self.after_pass_left_early(pass_)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        self.after_pass_left_early(pass_)

    @override
    def after_pass_left_early(self, pass_: Pass) -> None:
        self._result = None
        self.release()


class OpenExport(ResultHook):
    """One call of `torch.onnx.export`, of `torch.export` or of AOTInductor."""

    is_onnx = False

    def __init__(self, call: PatchedCall) -> None:
        from diagnostics.integrations.torch.exporting.axes import AxisTrace

        self.settings = merge_settings(call.settings)
        self.axis_trace = AxisTrace()
        if self.settings.check_outputs:
            get_tally(call.recorder).mark_requested()

    @staticmethod
    def is_open() -> bool:
        return OPEN_EXPORT.get() is not None

    def open(self, name: str, earlier_hooks: Sequence[Hook] = ()) -> CallPlan:
        """Make this the current export, and return the plan that records it as the pass `name`."""
        OPEN_EXPORT.set(self)
        return CallPlan(name, [*earlier_hooks, self], self.set_result)

    @override
    def set_result(self, result: Any, raised: BaseException | None) -> None:
        OPEN_EXPORT.set(None)
        super().set_result(result, raised)


OPEN_EXPORT: ContextVar[OpenExport | None] = ContextVar("open export", default=None)
