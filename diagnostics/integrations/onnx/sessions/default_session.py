"""Checks an export that the program never runs in a default session, as it will be deployed."""

from diagnostics.checking import InputOrigin, RunDefaults, check_chain
from diagnostics.instrumentation import Pass, Recorder
from diagnostics.integrations.onnx.deferred import cancel_check, defer_check
from diagnostics.integrations.onnx.execution import DEFAULT_SESSION
from diagnostics.integrations.onnx.feeds import Inputs
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.samples import create_sample
from diagnostics.integrations.onnx.sessions.stages import create_session_stages
from diagnostics.integrations.onnx.snapshots import Snapshot, get_model_key

_STAGE_NAME = "default session"


def defer_default_session(
    pass_: Pass,
    model: Snapshot,
    inputs: Inputs,
    origin: InputOrigin = InputOrigin.EXAMPLE,
) -> None:
    """Check `model` on `inputs` when the log is read, unless the program has run it by then."""

    def check_session() -> None:
        session = OnnxProgram(model, DEFAULT_SESSION)
        min_cosine = RunDefaults.settings.get_min_cosine()
        stages = create_session_stages(_STAGE_NAME, session, min_cosine)
        check_chain(pass_, stages, create_sample(session.interface, inputs, origin))

    defer_check(pass_, (_STAGE_NAME, get_model_key(model)), _STAGE_NAME, check_session)


def cancel_default_session(recorder: Recorder, model_key: bytes) -> None:
    """Cancel the deferred check of `model_key`, because the host's session of it is checked."""
    cancel_check(recorder, (_STAGE_NAME, model_key))
