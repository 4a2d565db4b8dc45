"""Reports onnxruntime's errors for an exported model, and the results of torch's `verify=True`."""

import collections
import math
from typing import Any

import attrs

from diagnostics import Level, Location
from diagnostics.instrumentation import (
    NOT_CHECKED,
    Pass,
    Recorder,
    get_user_call_site,
    parse_stack_trace,
    select_user_frame,
    summarize_exception,
)
from diagnostics.integrations.onnx.errors import SessionError, parse_node_name
from diagnostics.integrations.rules import EXPORT_DIFFERS, RUNTIME_REFUSES
from diagnostics.integrations.torch.locations import Frames, report_at_location, select_location

_MAX_MODELS = 32
# The limits of torch's own `verify=True`.
_MAX_ABSOLUTE_ERROR, _MAX_RELATIVE_ERROR = 5e-3, 1e-1


def report_session_error(pass_: Pass, error: SessionError, frames: Frames = ()) -> None:
    """Report that onnxruntime rejects the model. `frames` is the stack of the node in `error`."""
    location = attrs.evolve(select_location(frames), logical_name=error.node_name)
    report_at_location(
        pass_.recorder, RUNTIME_REFUSES, location, frames, verb=error.verb, cause=error.cause
    )


def report_verification(pass_: Pass, verdicts: Any, raised: BaseException | None) -> None:
    """Report the result or the exception of `torch.onnx.export(verify=True)`."""
    if raised is not None and _is_from_onnxruntime(raised):
        error = SessionError(str(raised), has_loaded="while running" in str(raised))
        report_session_error(pass_, error)
    elif raised is not None:
        reason = f"torch's verify=True raised {summarize_exception(raised)}"
        pass_.add_result(NOT_CHECKED, NOT_CHECKED.format_message(name=pass_.name, reason=reason))
    for verdict in verdicts or ():
        absolute, relative = verdict.max_abs_diff, verdict.max_rel_diff
        exceeded_count = (absolute >= _MAX_ABSOLUTE_ERROR) + (relative >= _MAX_RELATIVE_ERROR)
        text = f"'{verdict.name}' is off by up to {absolute:.3g}, or {relative:.3g} of its value"
        if math.isnan(absolute):
            text, exceeded_count = f"'{verdict.name}' has a NaN, so torch could not compare it", 1
        if exceeded_count:
            level = Level.ERROR if exceeded_count > 1 else Level.WARNING
            diagnostic = report_at_location(
                pass_.recorder, EXPORT_DIFFERS, get_user_call_site(), (), level, difference=text
            )
            diagnostic.warning(
                "To locate the node or the pass, call record_torch with check_outputs=True "
                "(`diagnostics run --check-outputs`)."
            )


def register_node_locations(recorder: Recorder, model: Any) -> None:
    """Locate a later exception of onnxruntime at the line of the node of `model` that it names."""
    from diagnostics.integrations.onnx.printing import STACK_TRACE_KEY  # It needs onnx-ir.

    finder = recorder.failures.source_finders.setdefault(__name__, _NodeFinder())
    assert isinstance(finder, _NodeFinder)
    nodes = model.graph.all_nodes()
    finder.stack_traces.append(
        {node.name: node.metadata_props.get(STACK_TRACE_KEY) for node in nodes}
    )


class _NodeFinder:
    """Locates an exception of onnxruntime at the source line of the node that it names."""

    def __init__(self) -> None:
        self.stack_traces = collections.deque[dict[str | None, str | None]](maxlen=_MAX_MODELS)

    def __call__(self, cause: BaseException) -> Location | None:
        if not _is_from_onnxruntime(cause):
            return None
        name = parse_node_name(str(cause))
        frames = (
            select_user_frame(parse_stack_trace(traces.get(name))) for traces in self.stack_traces
        )
        locations = list(filter(None, frames))
        # Two models may each have a node of this name.
        is_unique = locations and all(location == locations[0] for location in locations)
        return attrs.evolve(locations[0], logical_name=name) if is_unique else None


def _is_from_onnxruntime(exception: BaseException) -> bool:
    return type(exception).__module__.startswith("onnxruntime")
