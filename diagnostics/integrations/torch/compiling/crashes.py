"""Attributes an exception of the backend to one of its steps."""

import functools
from pathlib import Path

from diagnostics import Diagnostic
from diagnostics.checking import (
    NO_SCRIPT_SUMMARY,
    Aspect,
    CheckSkippedError,
    Inconclusive,
    Match,
    Mismatch,
    ProgramError,
    Stage,
    Verdict,
    find_root_causes,
    format_verified_summary,
    write_failing_script,
)
from diagnostics.instrumentation import (
    Pass,
    attach_reproducer,
    begin_cause_section,
    find_user_call,
    log_reproducer_hint,
    select_user_frame,
    write_reproducer,
)
from diagnostics.integrations.torch.compiling.attribution import (
    BackendStage,
    GraphProgram,
    GraphStage,
    SearchContext,
    SwitchStage,
)
from diagnostics.integrations.torch.compiling.graph_call import GraphCall, Values
from diagnostics.integrations.torch.compiling.graph_programs import EagerGraph
from diagnostics.integrations.torch.compiling.reporting import format_cause, get_root_cause
from diagnostics.integrations.torch.compiling.trials import Trial, TrialSession


def explain_crash(
    pass_: Pass, diagnostic: Diagnostic, search: SearchContext, error: Exception
) -> None:
    """Add the step, the line, a workaround and a reproducer to the `diagnostic` for `error`."""
    root_cause = get_root_cause(error)
    trial = TrialSession(search.backend, crash_type=type(root_cause)).create_trial()
    search.evaluate = functools.cache(_evaluate_compile)
    root: Stage[GraphCall, Values] = BackendStage(search.backend.name, search, EagerGraph(), trial)
    bisection = find_root_causes(root, search.is_passing)
    stage = bisection.root_causes[0].last
    begin_cause_section(diagnostic)
    if not isinstance(stage, GraphStage) or search.is_passing(stage.after or trial) is not False:
        diagnostic.error("Bisection is inconclusive: a fresh compile did not raise the exception.")
        return
    cause = format_cause(root_cause)
    diagnostic.message = f"{stage.subject} failed to compile '{search.function_name}': {cause}."
    explanation = stage.locate_failure()
    if (location := select_user_frame(explanation.frames)) is not None:
        diagnostic.locations = [location]
        if (user_call := find_user_call(location, explanation.frames)) is not None:
            diagnostic.with_related_location(user_call)
    diagnostic.properties.update(explanation.properties)
    lines = list(explanation.details)
    if isinstance(stage, SwitchStage):
        diagnostic.properties["culprit"] = stage.name
        if (workaround := stage.find_verified_workaround(bisection.skipped_names)) is not None:
            diagnostic.properties.update(workaround.properties)
            lines[:0] = workaround.lines
    for line in lines:
        diagnostic.error("%s", line)
    if not pass_.recorder.options.reproducers:
        log_reproducer_hint(diagnostic)
        return

    def write_script(directory: Path) -> None:
        script_parts = (
            trial.write_script(directory, call, "actual") for call in stage.find_minimal_calls()
        )
        signature = type(root_cause).__name__
        has_failed = any(write_failing_script(directory, part, signature) for part in script_parts)
        diagnostic.error("%s", format_verified_summary() if has_failed else NO_SCRIPT_SUMMARY)

    attach_reproducer(diagnostic, write_reproducer(pass_.recorder, pass_.name, write_script))


def _evaluate_compile(program: GraphProgram, call: GraphCall) -> Verdict:
    """Return a `Mismatch` if compiling `program` raises the crash. No graph is run."""
    try:
        if isinstance(program, Trial):
            program.run(call)
    except ProgramError as error:
        return Mismatch(Aspect.FAILURE, actual=error.with_traceback(None))
    except CheckSkippedError as error:
        return Inconclusive(str(error))
    return Match()
