"""Two versions of a model: the values that differ, and the nodes that compute them."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from diagnostics.checking import (
    CheckSkippedError,
    Divergence,
    Tolerance,
    TracedValue,
    find_divergence_by_name,
)
from diagnostics.integrations.onnx.feeds import Feed
from diagnostics.integrations.onnx.programs import MAX_VALUES_PER_RUN, OnnxProgram
from diagnostics.integrations.onnx.protos import find_ancestors, get_producers, get_used_names
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.subgraphs import SubgraphExtractor

_RELATIVE_TOLERANCE_ONLY = Tolerance(1e-2, 0.0)


class ModelDiff:
    """Compares the intermediate values of `before` and `after`, whose outputs differ on `feed`.

    The name of a `Divergence` is the value's name with the prefix %.
    """

    def __init__(self, before: Snapshot, after: Snapshot, feed: Feed, tolerance: Tolerance) -> None:
        self._snapshots, self._feed, self._tolerance = (before, after), feed, tolerance
        self._graphs = before.to_proto().graph, after.to_proto().graph
        self._values: tuple[dict[str, Any], ...] = {}, {}
        self._candidates, self._unchanged_names = _partition_values(*self._graphs)

    @functools.cached_property
    def divergence(self) -> Divergence | None:
        """The earliest value that both models have and that differs."""
        candidates, earliest = self._candidates, None
        while candidates:
            # Read the first candidates and evenly spaced later ones. Then repeat on the interval
            # that ends at the first divergent value.
            spaced = candidates[:: -(len(candidates) // MAX_VALUES_PER_RUN + 1)][::-1]
            batch = list(dict.fromkeys(candidates[:MAX_VALUES_PER_RUN] + spaced))
            if (divergence := self._find_divergence(batch, self._tolerance)) is None:
                break
            earliest, index = divergence, batch.index(divergence.name[1:])
            start = candidates.index(batch[index - 1]) + 1 if index else 0
            candidates = candidates[start : candidates.index(batch[index])]
        return earliest

    @property
    def value_name(self) -> str | None:
        """The name of the divergent value in the models, without the prefix %."""
        return self.divergence and self.divergence.name[1:]

    def find_any_change(self, names: Collection[str]) -> Divergence | None:
        """Return the first of `names` that differs, with no absolute tolerance: 1e-9 differs from
        0.
        """
        shared = [name for name in self._candidates if name in names]
        return self._find_divergence(shared, _RELATIVE_TOLERANCE_ONLY) if shared else None

    def get_upstream_names(self) -> list[str]:
        """Return the divergent value and its ancestors in the earlier model, nearest first."""
        producers = get_producers(self._graphs[0])
        names = [] if self.value_name is None else [self.value_name]
        seen = set(names)
        for name in names:  # The list grows during the iteration.
            unseen = get_used_names(producers[name]) - seen if name in producers else set()
            seen |= unseen
            names += sorted(unseen)
        return names

    def extract_changes(self, names: Sequence[str]) -> tuple[Snapshot, Snapshot, Feed]:
        """Return both models with only the changed nodes that compute `names`, and their feed."""
        (before, before_feed), (after, after_feed) = (
            SubgraphExtractor(snapshot, self._feed).extract(
                find_ancestors(graph, names, self._unchanged_names), names
            )
            for snapshot, graph in zip(self._snapshots, self._graphs, strict=True)
        )
        return before, after, {**after_feed, **before_feed}

    def _find_divergence(self, names: list[str], tolerance: Tolerance) -> Divergence | None:
        """Return the first of `names` that exceeds `tolerance`. None too if a model cannot run."""
        try:
            before_values, after_values = self._read_values(0, names), self._read_values(1, names)
            changed = [
                name
                for name in names
                if not _are_identical(before_values[name], after_values[name])
            ]
            expected, actual = (
                [TracedValue(f"%{name}", values[name]) for name in changed]
                for values in (before_values, after_values)
            )
            return find_divergence_by_name(expected, actual, tolerance)
        except CheckSkippedError:
            return None

    def _read_values(self, model_index: int, names: Sequence[str]) -> dict[str, Any]:
        """Return at least the values in `names`. The latest batch of each model is cached."""
        values = self._values[model_index]
        if not values.keys() >= set(names):
            values.clear()
            values |= OnnxProgram(self._snapshots[model_index]).run(self._feed, names)
        return values


def _are_identical(before: Any, after: Any) -> bool:
    """Return whether both are equal arrays. Most values are, and this is faster than `compare`."""
    are_arrays = isinstance(before, np.ndarray) and isinstance(after, np.ndarray)
    return are_arrays and before.dtype == after.dtype and np.array_equal(before, after)


def _partition_values(before: GraphProto, after: GraphProto) -> tuple[list[str], set[str]]:
    """Return the shared values that are downstream of a change, and the unchanged values."""

    def get_operation(node: NodeProto) -> tuple[object, ...]:
        return node.op_type, node.domain, node.input, node.attribute

    producers = get_producers(before)
    weights = {tensor.name: tensor for tensor in before.initializer}
    changed = {tensor.name for tensor in after.initializer if weights.get(tensor.name) != tensor}
    candidates = [tensor.name for tensor in after.initializer if tensor.name in producers]
    unchanged: set[str] = set()
    for node in after.node:
        names = [name for name in node.output if name]
        is_same = all(
            name in producers and get_operation(producers[name]) == get_operation(node)
            for name in names
        )
        # A node that calls a function changes with that function, which is not inspected.
        if not is_same or node.domain or changed & get_used_names(node):
            changed.update(names)
            candidates += [name for name in names if name in producers]
        elif node.op_type != "Constant":
            unchanged.update(names)
    return candidates, unchanged
