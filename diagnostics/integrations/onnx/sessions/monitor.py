"""The state of one of the host's sessions: its model, its settings, and which runs are checked.

`SessionCheck` is imported lazily, because it needs onnx and onnx-ir.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from diagnostics import Location
from diagnostics.checking import CallSampler, CheckSettings, CheckSkippedError, skip_on_error
from diagnostics.instrumentation import Pass, Recorder, get_user_call_site, reraise_interruption
from diagnostics.integrations.onnx.execution import WORKER
from diagnostics.integrations.onnx.sessions.options import get_file_name, read_config, read_model
from diagnostics.integrations.onnx.sessions.run_methods import (
    Arguments,
    RunMethod,
    copy_feed,
    copy_value,
)

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.sessions.check import SessionCheck

PASS_NAME = "onnxruntime.InferenceSession"

# Examining a failure costs a run in the worker, and a server may reject many requests.
_MAX_EXAMINED_FAILURES = 4


class SessionMonitor:
    """The state of one session. It has no reference to the session, so it is freed with it."""

    def __init__(self, session: Any, disabled_optimizers: list[str] | None) -> None:
        self.recorder: Recorder | None = None
        self.generation = -1
        self.is_enabled = self.has_failed_load = False
        self.sampler: CallSampler | None = None
        self.check_count = self.failure_count = 0
        self._settings = CheckSettings()
        self._config = read_config(session, disabled_optimizers)
        self._check: SessionCheck | str | None = None  # A string is the reason for skipping.

    def configure(
        self, recorder: Recorder, settings: CheckSettings | None, generation: int
    ) -> None:
        """Apply the merged `settings` of the open blocks of `recorder`, if there are any."""
        self.is_enabled = settings is not None and settings.check_outputs
        if settings is not None and self.is_enabled:
            if recorder is not self.recorder or settings.check_calls != self._settings.check_calls:
                self.sampler = None
            self._settings = settings
            WORKER.start()
        elif recorder is not self.recorder:
            self.sampler = None
        self.recorder, self.generation = recorder, generation

    def finish_load(self, session: Any) -> None:
        """Read the model now, because the host may replace its file before the first run."""
        if not self.is_enabled:
            return
        with contextlib.suppress(CheckSkippedError):
            self.get_check(session)
        options = session.get_session_options()
        if path := options and options.optimized_model_filepath:
            with self.open_pass(
                "onnxruntime.optimized_model_filepath", get_user_call_site()
            ) as pass_:
                self.get_check(session).add_optimized_model(pass_, path, self._settings)

    def check_failed_load(self, session: Any) -> None:
        """Report a failed load of `session` only if an optimizer caused it."""
        self.has_failed_load = True
        with contextlib.suppress(CheckSkippedError):
            if self.is_enabled and (check := self.get_check(session)).fails_only_when_optimized():
                with self.open_pass(PASS_NAME, get_user_call_site()) as pass_:
                    check.check_load(pass_)

    def get_check(self, session: Any) -> SessionCheck:
        """Return the check of `session`. Raises `CheckSkippedError` if the model cannot be read."""
        if self._check is None:
            try:
                model = read_model(session)
            except CheckSkippedError as error:
                self._check = str(error)
            else:
                from diagnostics.integrations.onnx.sessions.check import SessionCheck

                self._check = SessionCheck(PASS_NAME, get_file_name(session), model, self._config)
        if isinstance(self._check, str):
            raise CheckSkippedError(self._check)
        return self._check

    def create_sampler(self, session: Any) -> CallSampler:
        assert self.recorder is not None
        rows = [(PASS_NAME, "the unoptimized model")]
        with contextlib.suppress(CheckSkippedError):
            rows = self.get_check(session).prepare_chain(self.recorder, self._settings)
        mode = self._settings.get_check_calls()
        self.sampler = CallSampler(self.recorder, *rows[-1], mode, rows[:-1])
        self.check_count = 0
        return self.sampler

    @contextlib.contextmanager
    def open_pass(self, name: str, location: Location) -> Iterator[Pass]:
        """Record a check as a separate pass, so that the host's exception does not propagate
        through it.
        """
        assert self.recorder is not None
        pass_ = Pass.from_location(self.recorder, name, location)
        with pass_, skip_on_error(pass_):
            yield pass_


class SampledRun:
    """One run to check. It is created before the run, so that it can copy the inputs."""

    def __init__(self, monitor: SessionMonitor, method: RunMethod, arguments: Arguments) -> None:
        self.arguments = arguments
        self._monitor, self._method, self._location = monitor, method, get_user_call_site()
        self._feed: dict[str, Any] | Exception
        try:
            self._feed = copy_feed(method.get_feed(arguments))
        except Exception as error:  # Reported only if onnxruntime accepts these inputs.
            reraise_interruption(error)
            self._feed = error.with_traceback(None)

    def check_result(self, result: Any) -> None:
        """Check the run's `result`, and stop the sampling after a mismatch or a skipped check."""
        monitor, sampler = self._monitor, self._monitor.sampler
        if sampler is None:
            return
        monitor.check_count += 1
        should_continue = False
        with sampler.measure_check(), monitor.open_pass(PASS_NAME, self._location) as pass_:
            if isinstance(self._feed, Exception):
                raise self._feed
            outputs = self._method.get_outputs(self.arguments, result)
            actual = {name: copy_value(value) for name, value in outputs}
            check = monitor.get_check(self.arguments["self"])
            should_continue = check.check_run(pass_, self._feed, actual)
        if not should_continue:
            sampler.stop()

    def check_failure(self, is_sampled: bool) -> None:
        """Report the stage that made the model fail on these inputs, if one did."""
        monitor, stages = self._monitor, None
        monitor.failure_count += 1
        if monitor.failure_count <= _MAX_EXAMINED_FAILURES and isinstance(self._feed, dict):
            with contextlib.suppress(CheckSkippedError):
                check = monitor.get_check(self.arguments["self"])
                if stages := check.find_failing_chain(self._feed):
                    with monitor.open_pass(PASS_NAME, self._location) as pass_:
                        check.check_failure(pass_, stages, self._feed)
        if is_sampled and not stages and not monitor.check_count:
            monitor.sampler = None  # The inputs were invalid, so the next run is the first.
