"""Finds the nodes of a model that an optimizer of onnxruntime transformed incorrectly."""

from collections.abc import Sequence

import attrs

from diagnostics.checking import Explanation, Tolerance, bisect_range
from diagnostics.integrations.onnx.differences import ModelDiff
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import Feed
from diagnostics.integrations.onnx.locations import (
    explain_nodes,
    find_named_nodes,
    find_replaced_nodes,
)
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import add_outputs, get_producers, get_used_names
from diagnostics.integrations.onnx.sessions.optimizers import (
    disable_optimizers,
    get_optimized_model,
)
from diagnostics.integrations.onnx.snapshots import Snapshot

# This optimizer renames most values of a convolutional network, which leaves few to compare.
_LAYOUT_OPTIMIZER = "NchwcTransformer"


def explain_difference(
    session: OnnxProgram, optimizers: Sequence[str], feed: Feed, tolerance: Tolerance
) -> Explanation:
    """Return the node whose value first differs, and those that `optimizers` fused into it.

    Reading a value inside a session would prevent the fusions around it. So onnxruntime saves its
    optimized graph, which is then read like any other model.
    """
    if _LAYOUT_OPTIMIZER not in optimizers:
        session = disable_optimizers(session, [_LAYOUT_OPTIMIZER])
    failing = get_optimized_model(session)
    diff = ModelDiff(session.snapshot, failing, feed, tolerance)
    if diff.value_name is None:
        return Explanation()
    passing = get_optimized_model(disable_optimizers(session, optimizers))
    nodes = find_replaced_nodes(diff.value_name, session.snapshot, failing, passing)
    return explain_nodes(nodes, diff.divergence)


def explain_failure(
    session: OnnxProgram, optimizers: Sequence[str], error: SessionError
) -> Explanation:
    """Return the nodes that became the one that fails to run, or that make the load fail."""
    original = session.snapshot
    if not error.has_loaded:
        return _explain_load_failure(session)
    failing = get_optimized_model(session)
    for node in failing.to_proto().graph.node:
        if node.name == error.node_name:
            passing = get_optimized_model(disable_optimizers(session, optimizers))
            return explain_nodes(find_replaced_nodes(node.output[0], original, failing, passing))
    return explain_nodes(find_named_nodes(original, error.node_name))


def _explain_load_failure(session: OnnxProgram) -> Explanation:
    """Return the last node of the shortest prefix that fails to load, and its producers."""

    def is_prefix_loadable(node_count: int) -> bool | None:
        """Return None if the first `node_count` nodes do not load even without optimizations."""
        prefix = _get_prefix(session.snapshot, node_count)
        if attrs.evolve(session, snapshot=prefix).can_load():
            return True
        return False if OnnxProgram(prefix).can_load() else None

    nodes = list(session.snapshot.restore().graph)
    low, high = bisect_range(0, len(nodes), is_prefix_loadable)
    if high != low + 1:
        return Explanation()
    producers = {value.producer() for value in nodes[low].inputs if value is not None}
    related = (node for node in nodes if node in producers and node.op_type != "Constant")
    return explain_nodes([nodes[low], *related])


def _get_prefix(snapshot: Snapshot, node_count: int) -> Snapshot:
    """Return a model of the first `node_count` nodes, whose outputs are their unconsumed values.

    Unlike an extracted subgraph, it needs no types, which cannot be measured without inputs.
    """
    model = snapshot.to_proto()
    graph = model.graph
    del graph.node[node_count:], graph.output[:]
    used_names = set[str]().union(*map(get_used_names, graph.node))
    add_outputs(graph, [name for name in get_producers(graph) if name not in used_names])
    return snapshot.with_proto(model)
