"""The instrumentor of the `torch.compile` checks: which blocks request them, and its interceptors.

This module must not import torch.
"""

import weakref
from collections.abc import Callable
from typing import Protocol, override

from diagnostics.checking import (
    CallSampler,
    CheckSettings,
    get_tally,
    merge_settings,
    report_unchecked,
)
from diagnostics.instrumentation import (
    Instrumentor,
    Pass,
    Recorder,
    get_current_recorder,
    get_user_call_site,
)
from diagnostics.integrations.torch import _targets


class Interceptor(Protocol):
    """An object through which calls of compiled code reach their check."""

    def uninstall(self) -> None:
        """Restore the function that this object replaced."""


class _CompileInstrumentor(Instrumentor[CheckSettings]):
    """Installs interceptors when checks begin, and removes them when the last block closes."""

    def __init__(self) -> None:
        super().__init__("torch")
        self.on_first_check: Callable[[], object] | None = None
        """Called when a block requests checks, and no open block did before."""
        self._is_started = False

    @override
    def on_block_opened(self) -> None:
        if not self._is_started and is_checking() and self.on_first_check is not None:
            self._is_started = True
            try:
                self.on_first_check()
            except Exception as error:
                self.report_hook_failure(_targets.DECORATE_FUNCTION, error)

    @override
    def on_block_closing(self) -> None:
        if len(self.get_all_settings()) == 1:
            self._is_started = False
            while INTERCEPTORS:
                INTERCEPTORS.pop().uninstall()


INSTRUMENTOR = _CompileInstrumentor()

INTERCEPTORS: weakref.WeakSet[Interceptor] = weakref.WeakSet()


def is_checking() -> bool:
    """Return whether any open block, in any thread, requests checks."""
    settings = INSTRUMENTOR.get_all_settings()
    return bool(settings) and merge_settings(settings).check_outputs


def get_checking_recorder() -> Recorder | None:
    """Return the current recorder, if a block that covers this thread requests checks."""
    recorder = get_current_recorder()
    settings = [] if recorder is None else INSTRUMENTOR.get_settings(recorder)
    return recorder if settings and merge_settings(settings).check_outputs else None


def get_interceptors[T](interceptor_type: type[T]) -> list[T]:
    """Return the installed interceptors of `interceptor_type`."""
    return [item for item in list(INTERCEPTORS) if isinstance(item, interceptor_type)]


def create_sampler(recorder: Recorder, stage_name: str, reference_name: str) -> CallSampler:
    settings = merge_settings(INSTRUMENTOR.get_settings(recorder))
    return CallSampler(recorder, stage_name, reference_name, settings.get_check_calls())


def report_unchecked_artifact(name: str, reason: str) -> None:
    """Warn that the artifact `name` has run, and list it in the coverage table."""
    if (recorder := get_checking_recorder()) is not None:
        get_tally(recorder).get_skipped_calls(name, "eager torch").count += 1
        with (pass_ := Pass.from_location(recorder, name, get_user_call_site())):
            report_unchecked(pass_, reason)
