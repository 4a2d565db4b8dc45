"""Reproducers for a stage that raised, crashed or broke the IR. The engine writes the others.

A script imports a library's pass or rule by name. A user's pass or rule gets only its input model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diagnostics import Diagnostic
from diagnostics.checking import (
    NO_SCRIPT_SUMMARY,
    SCRIPT_NAME,
    ScriptPart,
    Verify,
    format_verified_summary,
    write_failing_script,
    write_script,
)
from diagnostics.instrumentation import add_to_reproducer, get_cause_chain
from diagnostics.integrations.onnx import scripts
from diagnostics.integrations.onnx.calls import Application, PassCall, ReplayError, replay_call
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.stages import PassStage
from diagnostics.integrations.onnx.subgraphs import format_node_count, minimize_model
from diagnostics.integrations.onnx.verifier import find_violation


def write_input(directory: Path, call: PassCall, model: Any) -> None:
    """Write the input of `call` before it runs, because it may crash the process."""
    (call.before or Snapshot.from_model(model)).save(directory / scripts.INPUT_NAME)
    if (part := scripts.create_transform_part(call, None, scripts.INPUT_NAME)) is not None:
        write_script(directory, {"actual": part}, "compute_actual()")


def write_broken_ir_reproducer(
    diagnostic: Diagnostic,
    directory: Path,
    stage: PassStage,
    is_valid: Callable[[OnnxProgram], bool | None] | None,
) -> None:
    """Add a minimized model and a script to `directory`, for a `stage` that broke the IR.

    `is_valid` is None if the verifier is the user's function, which a script cannot call.
    """
    call, application = stage.call, stage.application

    def is_failing(model: Snapshot) -> bool:
        if is_valid is None or not is_valid(OnnxProgram(model)):
            return False
        return is_valid(OnnxProgram(replay_call(call, application, model))) is False

    part = scripts.create_transform_part(call, application)
    part = scripts.add_checker(part) if part and is_valid else None
    assert isinstance(stage.before, OnnxProgram)
    before = stage.before.snapshot
    _write_minimized(
        diagnostic, directory, before, application, is_failing, part, scripts.BROKEN_MODEL_TEXT
    )


def write_invalid_model_reproducer(
    diagnostic: Diagnostic, directory: Path, model: Snapshot, verify: Verify
) -> None:
    """Add a tool's or an export's invalid `model`, minimized, and a script to `directory`.

    There is no script if `verify` is the user's function.
    """
    violation = None if callable(verify) else find_violation(model.restore())

    def is_failing(candidate: Snapshot) -> bool:
        return violation is not None and find_violation(candidate.restore()) == violation

    part = scripts.add_checker(scripts.create_loading_part()) if violation else None
    _write_minimized(
        diagnostic, directory, model, None, is_failing, part, scripts.BROKEN_MODEL_TEXT
    )


def write_exception_reproducer(
    diagnostic: Diagnostic,
    directory: Path,
    call: PassCall,
    application: Application | None,
    cause: BaseException,
) -> None:
    """Add a minimized model and a script to `directory`, for a `call` that raised `cause`."""

    def is_failing(model: Snapshot) -> bool:
        try:
            replay_call(call, application, model)
        except ReplayError as error:
            repeated = get_cause_chain(error)[-1]
            return type(repeated) is type(cause) and str(repeated) == str(cause)
        return False

    assert call.before is not None
    if not is_failing(call.before):  # The rule depends on what other rules have done.
        application = None
    signature = f"{type(cause).__name__}: {cause}".partition("\n")[0].removesuffix(": ")
    part = scripts.create_transform_part(call, application)
    _write_minimized(diagnostic, directory, call.before, application, is_failing, part, signature)


def _write_minimized(
    diagnostic: Diagnostic,
    directory: Path,
    model: Snapshot,
    application: Application | None,
    is_failing: Callable[[Snapshot], bool],
    part: ScriptPart | None,
    signature: str,
) -> None:
    """Write the smallest subgraph of `model` on which `part` fails with `signature`."""

    def write_files(directory: Path) -> None:
        names = application.output_names if application else []
        subgraph = minimize_model(model, None, names, lambda candidate, _: is_failing(candidate))
        (directory / SCRIPT_NAME).unlink(missing_ok=True)
        for candidate in dict.fromkeys([subgraph[0] if subgraph else model, model]):
            candidate.save(directory / scripts.MODEL_NAME)
            if part is None:
                break
            if write_failing_script(directory, part, signature):
                diagnostic.error("%s", format_verified_summary(format_node_count(candidate)))
                return
        diagnostic.error("%s", NO_SCRIPT_SUMMARY)

    add_to_reproducer(directory, write_files)
