"""Extracts nodes of a model as a separate model, and minimizes that model.

A value whose node is excluded becomes an input, with the contents that it had in the full model.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import NodeProto, ValueInfoProto

from diagnostics.checking import (
    Candidate,
    CheckSkippedError,
    Evidence,
    NamedOutputs,
    Oracle,
    Sample,
    minimize,
)
from diagnostics.integrations.onnx.feeds import Feed, adapt_feed
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import (
    create_value_info,
    get_used_names,
    iter_nodes,
    iter_subgraphs,
)
from diagnostics.integrations.onnx.snapshots import Snapshot

type Subgraph = tuple[Snapshot, Feed]

_RADII = (2, 8)
_MAX_ATTEMPTS = 40


def minimize_model(
    snapshot: Snapshot,
    feed: Feed | None,
    value_names: Collection[str],
    is_failing: Callable[[Snapshot, Feed], bool],
) -> Subgraph | None:
    """Return a small subgraph for which `is_failing`, trying the nodes near `value_names` first."""
    extractor = SubgraphExtractor(snapshot, feed)

    def is_subgraph_failing(indexes: list[int]) -> bool:
        try:
            return is_failing(*extractor.extract(indexes))
        except CheckSkippedError:
            return False

    neighborhoods = (extractor.find_neighbors(value_names, radius) for radius in _RADII)
    for indexes in (*neighborhoods, extractor.computing_indexes):
        if indexes and is_subgraph_failing(indexes):
            return extractor.extract(minimize(indexes, is_subgraph_failing, _MAX_ATTEMPTS))
    return None


def iter_minimized_candidates(
    evidence: Evidence[Feed, NamedOutputs],
    snapshot: Snapshot,
    value_names: Collection[str],
    create_candidate: Callable[[Snapshot, Feed], Candidate[Feed, NamedOutputs]],
    *,
    has_inputs: bool = True,
) -> Iterator[Candidate[Feed, NamedOutputs]]:
    """Yield the candidate of a small failing subgraph of `snapshot`, and then that of all of it.

    A candidate fails by the criterion of `evidence.oracle`. `has_inputs` is False if the model is
    only loaded, so that its values cannot be computed.
    """
    sample, oracle = evidence.sample, evidence.oracle

    def is_failing(model: Snapshot, feed: Feed) -> bool:
        source, transformed, *_ = create_candidate(model, feed)
        samples = [Sample[Feed, NamedOutputs](feed, sample.origin)]
        subgraph_oracle = Oracle(source, samples, oracle.tolerance, min_cosine=oracle.min_cosine)
        return subgraph_oracle.is_passing(transformed) is False

    subgraph = minimize_model(
        snapshot, sample.inputs if has_inputs else None, value_names, is_failing
    )
    for model, feed in filter(None, [subgraph, (snapshot, sample.inputs)]):
        with contextlib.suppress(CheckSkippedError):
            yield create_candidate(model, feed)


def format_node_count(snapshot: Snapshot) -> str:
    """Return the description of a reproducer's candidate."""
    count = len(snapshot.to_proto().graph.node)
    return f"on a model of {count:,} node{'s' * (count != 1)}"


class SubgraphExtractor:
    """Extracts subgraphs of `snapshot` by node index. Constants are included with their consumers.

    Without a `feed`, only the types of the values are known, and a subgraph's feed is empty.
    """

    def __init__(self, snapshot: Snapshot, feed: Feed | None) -> None:
        self._snapshot, self._feed = snapshot, feed
        self._model = snapshot.to_proto()
        graph = self._model.graph
        self._nodes = list(graph.node)
        self._used_names = [get_used_names(node) for node in self._nodes]
        self._producers = {
            name: index for index, node in enumerate(self._nodes) for name in node.output if name
        }
        self._consumers = collections.defaultdict(set)
        for index, names in enumerate(self._used_names):
            for name in names:
                self._consumers[name].add(index)
        self.computing_indexes = [
            index for index, node in enumerate(self._nodes) if node.op_type != "Constant"
        ]
        self._constants = {tensor.name for tensor in graph.initializer}
        self._constants.update(node.output[0] for node in self._nodes if node.op_type == "Constant")
        try:
            inferred = onnx.shape_inference.infer_shapes(self._model).graph.value_info
        except onnx.shape_inference.InferenceError, onnx.checker.ValidationError:
            inferred = graph.value_info
        self._types: dict[str, ValueInfoProto] = {
            value.name: value for value in (*inferred, *graph.input, *graph.output)
        }
        self._values = {} if feed is None else adapt_feed(graph, feed)

    def find_neighbors(self, names: Collection[str], radius: int) -> list[int]:
        """Return the nodes that compute `names`, and those up to `radius` values away."""
        indexes = {
            index
            for index in self.computing_indexes
            if not set(names).isdisjoint(_get_defined_names(self._nodes[index]))
        }
        for _ in range(radius):
            for name in self._get_adjacent_names(indexes) - self._constants:
                indexes |= self._consumers[name]
                indexes.update([self._producers[name]] if name in self._producers else [])
        return sorted(indexes)

    def extract(self, indexes: Sequence[int], output_names: Sequence[str] = ()) -> Subgraph:
        """Return the nodes at `indexes`. By default, each value that leaves them is an output.

        Raises `CheckSkippedError` if an input or an output is not a tensor of a known type.
        """
        full_graph, included = self._model.graph, set(indexes)
        used = set(output_names).union(*(self._used_names[index] for index in indexes))
        defined = [name for index in indexes for name in self._nodes[index].output if name]
        final_names = {value.name for value in full_graph.output}
        outputs = (
            list(output_names)
            or [name for name in defined if name in final_names or self._consumers[name] - included]
            or [name for name in defined if name not in used]
        )
        inputs = [value.name for value in full_graph.input if value.name in used]
        inputs += sorted((used & self._producers.keys()) - self._constants - set(defined))
        self._compute_values(self._get_adjacent_names(indexes) | used)
        included.update(
            self._producers[name] for name in used & self._constants & self._producers.keys()
        )
        internal_names = set(defined) - set(outputs)
        graph = onnx.helper.make_graph(
            [self._nodes[index] for index in sorted(included)],
            full_graph.name,
            [self._get_value_info(name) for name in inputs],
            [self._get_value_info(name) for name in outputs],
            [tensor for tensor in full_graph.initializer if tensor.name in used],
            value_info=[value for value in full_graph.value_info if value.name in internal_names],
        )
        model = onnx.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import, graph=graph
        )
        called = {(node.domain, node.op_type) for node in iter_nodes(graph)}
        if any((function.domain, function.name) in called for function in self._model.functions):
            model.functions.extend(self._model.functions)
        feed = {name: self._values[name] for name in inputs if name in self._values}
        if not all(isinstance(value, np.ndarray) for value in feed.values()):
            raise CheckSkippedError("an input of the subgraph is not a tensor")
        return self._snapshot.with_proto(model), feed

    def _compute_values(self, names: set[str]) -> None:
        """Run the full model for those of `names` that are not cached yet."""
        missing = (names & self._producers.keys()) - self._constants - self._values.keys()
        if self._feed is not None and missing:
            self._values |= OnnxProgram(self._snapshot).run(self._feed, sorted(missing))

    def _get_adjacent_names(self, indexes: Iterable[int]) -> set[str]:
        names = (self._used_names[index] | set(self._nodes[index].output) for index in indexes)
        return set().union(*names) - {""}

    def _get_value_info(self, name: str) -> ValueInfoProto:
        declared, value = self._types.get(name), self._values.get(name)
        if declared is not None and declared.type.tensor_type.HasField("shape"):
            return declared
        if isinstance(value, np.ndarray):
            return create_value_info(name, value)
        if name in self._constants:
            return ValueInfoProto(name=name)
        raise CheckSkippedError(f"the type of the value {name!r} is not known")


def _get_defined_names(node: NodeProto) -> Iterable[str]:
    """Yield the outputs of `node` and of the nodes in its subgraphs."""
    yield from node.output
    for graph in iter_subgraphs(node):
        for inner in iter_nodes(graph):
            yield from inner.output
