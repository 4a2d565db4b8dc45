"""Reports why a graph could not be translated to ONNX, at the model's source lines."""

import operator
import traceback
from logging import ERROR, INFO
from typing import Any

import attrs

from diagnostics import Diagnostic, Rule, format_argument
from diagnostics.instrumentation import (
    Recorder,
    begin_cause_section,
    get_cause_chain,
    log_exception,
    summarize_exception,
)
from diagnostics.integrations.rules import TRANSLATION_FAILED, UNSUPPORTED_OPERATOR
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.exporting.programs import iter_nodes
from diagnostics.integrations.torch.locations import (
    get_node_frames,
    get_node_location,
    report_at_location,
)

_MAX_LOCATIONS = 10


def explain_failure(recorder: Recorder, module: Any, registry: Any, raised: Exception) -> None:
    """Report every unsupported operator in `module`, and attribute the exception `raised`.

    Torch itself stops at the first unsupported operator.
    """
    chain = get_cause_chain(raised)
    failing_node = _find_failing_node(chain)
    unsupported: dict[Any, list[Any]] = {}
    for node in iter_nodes(module):
        needs_translation = node.op == "call_function" and node.target is not operator.getitem
        if needs_translation and not _compat.has_translation(node, registry):
            unsupported.setdefault(node.target, []).append(node)

    root_cause = None
    if failing_node is not None and failing_node not in unsupported.get(failing_node.target, ()):
        root_cause = _report_nodes(
            recorder, TRANSLATION_FAILED, [failing_node], cause=summarize_exception(chain[-1])
        )
    for target, nodes in unsupported.items():
        diagnostic = _report_nodes(recorder, UNSUPPORTED_OPERATOR, nodes)
        if registry.is_registered(target):
            diagnostic.info(
                "The operator has a translation, but not for this kind of input (real or complex)."
            )
        diagnostic.info(
            "Add a translation to custom_translation_table, or use other operators here."
        )
        if failing_node in nodes:
            root_cause = diagnostic
    if root_cause is not None and recorder.owns_diagnostic(root_cause):
        log_exception(root_cause, ERROR, raised)
        recorder.failures.register_results(raised, [root_cause])


def _find_failing_node(chain: list[BaseException]) -> Any:
    """Return the FX node that was being translated when an exception in `chain` was raised."""
    for exception in chain:
        for frame, _ in traceback.walk_tb(exception.__traceback__):
            if frame.f_code.co_name == _compat.TRANSLATION_FUNCTION_NAME:
                node = frame.f_locals.get("node")
                return node if getattr(node, "op", None) == "call_function" else None
    return None


def _report_nodes(recorder: Recorder, rule: Rule, nodes: list[Any], **fields: str) -> Diagnostic:
    """Report `rule` for `nodes`, which call one operator, with a location for each line."""
    first_location, *other_locations = {
        attrs.astuple(location): location for location in map(get_node_location, nodes)
    }.values()
    fields["operator"] = _format_operator(nodes[0].target)
    diagnostic = report_at_location(
        recorder, rule, first_location, get_node_frames(nodes[0]), None, **fields
    )
    begin_cause_section(diagnostic)
    for location in other_locations[: _MAX_LOCATIONS - 1]:
        suffix = f", in {location.logical_name}" if location.logical_name else ""
        diagnostic.with_location(attrs.evolve(location, message=f"Also used here{suffix}"))
    if diagnostic.isEnabledFor(INFO):
        inputs = ", ".join(
            format_argument(node.meta.get("val")) for node in nodes[0].all_input_nodes
        )
        diagnostic.info("Inputs: %s", inputs or "none")
        if len(nodes) > 1:
            diagnostic.info("%d nodes call this operator.", len(nodes))
    return diagnostic


def _format_operator(target: Any) -> str:
    """Return `mylib::fancy`, with the overload unless that is the default."""
    name = getattr(target, "name", None)
    return str(name() if callable(name) else getattr(target, "__name__", target))
