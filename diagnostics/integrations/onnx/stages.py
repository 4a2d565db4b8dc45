"""The stages of an ONNX model: a generic transformation, pass calls, and the rules inside them."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs

from diagnostics.checking import (
    Aspect,
    BisectionResult,
    Candidate,
    CheckSkippedError,
    Evidence,
    Explanation,
    Inconclusive,
    Match,
    Mismatch,
    NamedOutputs,
    Oracle,
    Sample,
    ScriptPart,
    Stage,
    Tolerance,
    Workaround,
    compare,
    create_result,
    format_skip_setting,
    format_stage_range,
    report_result,
)
from diagnostics.instrumentation import BROKEN_IR, Pass
from diagnostics.integrations.onnx import scripts
from diagnostics.integrations.onnx.calls import (
    Application,
    NodeChange,
    PassCall,
    PassReplay,
    ReplayError,
    is_pure,
    iter_recorded_calls,
    replay_call,
)
from diagnostics.integrations.onnx.contributions import rank_contributions
from diagnostics.integrations.onnx.differences import ModelDiff
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import Feed
from diagnostics.integrations.onnx.kernels import ReferenceProgram, find_kernel_fault
from diagnostics.integrations.onnx.locations import (
    explain_nodes,
    find_named_nodes,
    find_producers,
    find_replaced_nodes,
    format_change,
    format_node,
    format_table,
    get_node_name,
)
from diagnostics.integrations.onnx.printing import format_model
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.protos import get_producers, get_used_names
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.subgraphs import (
    format_node_count,
    iter_minimized_candidates,
)

type OnnxEvidence = Evidence[Feed, NamedOutputs]
type OnnxOracle = Oracle[Feed, NamedOutputs]
type AnyStage = Stage[Feed, NamedOutputs]

_MAX_GUESSES = 2


class ModelStage(Stage[Feed, NamedOutputs]):
    """A transformation whose programs are both `OnnxProgram`s."""

    reference_name = "the original model"
    uses_reference_evaluator = False
    """Whether the stage folds nodes with `onnx.reference`, which then cannot validate it."""
    _diff: tuple[Feed, ModelDiff] | None = None

    def get_snapshots(self) -> tuple[Snapshot, Snapshot]:
        """Return the models before and after. Raises `CheckSkippedError` if one is unknown."""
        before, after = self.before, self.after
        if not isinstance(before, OnnxProgram) or not isinstance(after, OnnxProgram):
            raise CheckSkippedError("the model could not be serialized")
        return before.snapshot, after.snapshot

    def mark_lossy(self, min_cosine: float) -> None:
        """Judge this stage by cosine similarity, and ignore the outputs at padded tokens."""
        self.min_cosine = min_cosine
        self._before, self._after = (
            attrs.evolve(program, ignores_padding=True)
            for program in (self._before, self._after)
            if isinstance(program, OnnxProgram)
        )

    def get_diff(self, evidence: OnnxEvidence) -> ModelDiff:
        """Return the difference of the two models on the inputs that showed the mismatch."""
        return self._get_diff(evidence.sample.inputs, evidence.oracle.tolerance)

    def _get_diff(self, feed: Feed, tolerance: Tolerance) -> ModelDiff:
        if self._diff is None or self._diff[0] is not feed:
            self._diff = feed, ModelDiff(*self.get_snapshots(), feed, tolerance)
        return self._diff[1]

    @override
    def sample_weight_rounding(self, inputs: Feed) -> Iterator[tuple[NamedOutputs, NamedOutputs]]:
        before, after = self.get_snapshots()
        return OnnxProgram(after).sample_weight_rounding(before, inputs)

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        if evidence.mismatch.aspect is not Aspect.VALUE or self.after is None or self.is_lossy:
            return self
        diff = self.get_diff(evidence)
        if kernel := find_kernel_fault(self.get_snapshots()[1], evidence, diff.value_name):
            return kernel
        if not self.uses_reference_evaluator and self._matches_on_reference(evidence):
            return Inconclusive(
                "the outputs differ on onnxruntime but match on onnx.reference, so one of the two "
                "runtimes is wrong"
            )
        return self

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        before, after = self.get_snapshots()
        if self.is_lossy or isinstance(evidence.mismatch.actual, SessionError):
            return self.explain_contributions(evidence)
        diff = self.get_diff(evidence)
        if diff.value_name is None:
            return Explanation()
        nodes = find_replaced_nodes(diff.value_name, self.get_annotated_model(), after, before)
        return explain_nodes(nodes, diff.divergence)

    def explain_contributions(self, evidence: OnnxEvidence) -> Explanation:
        """Name the node that fails to run, or those that contribute most to the outputs' error."""
        before, after = self.get_snapshots()
        if isinstance(error := evidence.mismatch.actual, SessionError):
            return _explain_failing_node(before, after, error.node_name)
        source, transformed = (
            OnnxProgram(model, ignores_padding=self.is_lossy) for model in (before, after)
        )
        contributions = rank_contributions(source, transformed, evidence.sample.inputs)
        graph = before.restore().graph
        producers = {value.name: node for node in graph for value in node.outputs}
        nodes = [producers[contribution.value_name] for contribution in contributions]
        labels = list(map(format_node, nodes))
        rows = [["Nodes that contribute most", "To the outputs' error", "Own relative error"]]
        for label, (_, output_error, value_error) in zip(labels, contributions, strict=True):
            rows.append([label, f"{output_error:.3g}", f"{value_error:.3g}"])
        return explain_nodes(nodes[:1])._replace(
            details=["\n".join(format_table(rows))] if nodes else [],
            properties={"nodes": list(map(get_node_name, nodes))} if nodes else {},
        )

    def get_annotated_model(self) -> Snapshot:
        """Return the model whose nodes have the source lines, which a tool may have dropped."""
        return self.get_snapshots()[0]

    @override
    def minimize(self, evidence: OnnxEvidence) -> Iterator[Candidate[Any, Any]]:
        """Yield pairs of stored models, so that the script does not run the transformation."""
        for before, after, feed in reversed(self._get_model_pairs(evidence)):
            source = OnnxProgram(before, ignores_padding=self.is_lossy)
            transformed = attrs.evolve(source, snapshot=after, file_name=scripts.AFTER_NAME)
            yield Candidate(source, transformed, feed, format_node_count(before))

    def _get_model_pairs(self, evidence: OnnxEvidence) -> list[tuple[Snapshot, Snapshot, Feed]]:
        """Return both models with their feed, followed by only their changed nodes if possible."""
        pairs = [(*self.get_snapshots(), evidence.sample.inputs)]
        diff = self.get_diff(evidence)
        if not self.is_lossy and diff.value_name is not None:
            with contextlib.suppress(CheckSkippedError):
                pairs.append(diff.extract_changes([diff.value_name]))
        return pairs

    def _matches_on_reference(self, evidence: OnnxEvidence) -> bool:
        """Return whether the two models, or else their changed nodes, match on `onnx.reference`."""
        tolerance = evidence.oracle.tolerance
        for *models, feed in self._get_model_pairs(evidence):
            with contextlib.suppress(CheckSkippedError):
                source, transformed = map(ReferenceProgram, models)
                expected, actual = source.run(feed), transformed.run(feed)
                # The error ratio alone would not do, since its reference runs on onnxruntime.
                verdict = compare(expected, actual, tolerance)
                if not isinstance(verdict, Match) or verdict.non_finite:
                    return False
                sample = Sample(feed, evidence.sample.origin, expected=expected, actual=actual)
                oracle = Oracle(source, [sample], tolerance)
                return not isinstance(oracle.evaluate_observed(transformed), Mismatch)
        return False


class PipelineStage(ModelStage):
    """Pass calls that ran one after another on one model.

    `source` is an earlier model to compare with, which is known to match their input.
    """

    def __init__(self, calls: Sequence[PassCall], source: Snapshot | None = None) -> None:
        before = _create_program(source or calls[0].before)
        super().__init__("ONNX passes", before, _create_program(calls[-1].after))
        self.calls = calls
        self.oracle: OnnxOracle | None = None
        """The oracle of the current search, which `PassStage.guess_steps` uses."""

    @property
    @override
    def subject(self) -> str:
        return format_stage_range(self.calls[0].name, self.calls[-1].name)

    @property
    @override
    def pass_names(self) -> Sequence[str]:
        return [call.name for call in iter_recorded_calls(self.calls)]

    @property
    def has_broken_ir(self) -> bool:
        """Whether the verifier has already reported an error for one of the passes."""
        passes = (call.pass_ for call in iter_recorded_calls(self.calls))
        return any(pass_ and pass_.diagnostic.rule is BROKEN_IR for pass_ in passes)

    @override
    def get_substages(self) -> Sequence[AnyStage]:
        return [PassStage(call, self) for call in self.calls]

    @override
    def run_without(self, names: Collection[str]) -> AnyStage | None:
        replay = PassReplay(set(names))
        if (start := self.calls[0].before) is None:
            return None
        try:
            return _ReplayedStage(self, replay, start, replay.run(self.calls, start).after)
        except ReplayError:
            return None

    @override
    def find_root_causes(self, oracle: OnnxOracle) -> BisectionResult[AnyStage]:
        self.oracle = oracle
        try:
            return super().find_root_causes(oracle)
        finally:
            self.oracle = None


class _ReplayedStage(ModelStage):
    """A replay of a pipeline. Most replays pass, so the inner snapshots are taken on demand."""

    def __init__(
        self, original: PipelineStage, replay: PassReplay, before: Snapshot, after: Snapshot | None
    ) -> None:
        super().__init__(original.name, OnnxProgram(before), _create_program(after))
        self._original, self._replay = original, replay

    @override
    def get_substages(self) -> Sequence[AnyStage]:
        try:
            root = self._replay.run(self._original.calls, self.get_snapshots()[0], is_traced=True)
        except ReplayError:
            return []
        return [PassStage(call, self._original) for call in root.children]


class PassStage(ModelStage):
    """One pass call. Its rules and folds are bisected, by reruns, only if it is pure."""

    is_step = True

    def __init__(self, call: PassCall, pipeline: PipelineStage | None = None) -> None:
        super().__init__(call.name, _create_program(call.before), _create_program(call.after))
        self.call, self._pipeline = call, pipeline
        self.uses_reference_evaluator = call.name == "FoldConstantsPass"
        self._prefixes: dict[int, tuple[Snapshot | None, Application | None]] = {}

    @property
    def application(self) -> Application | None:
        """The rule or fold that this stage consists of, or None for an entire pass."""
        return None

    @property
    @override
    def subject(self) -> str:
        return str(self.application or f"Pass '{self.call.pass_name}'")

    @override
    def get_substages(self) -> Sequence[AnyStage]:
        return [PassStage(child, self._pipeline) for child in self.call.children]

    @override
    def get_steps(self) -> Sequence[AnyStage]:
        changes = self.call.changes if is_pure(self.call.runner) else []
        starts = [0, *(change.attempt_count for change in changes)]
        return [_ApplicationStage(self, *pair) for pair in zip(changes, starts, strict=False)]

    @override
    def guess_steps(self) -> list[int]:
        """Return the indexes of the changes that produced the divergent value or its ancestors."""
        oracle = self._pipeline.oracle if self._pipeline else None
        if oracle is None or self.after is None:
            return []
        if not isinstance(mismatch := oracle.evaluate(self.after), Mismatch):
            return []
        changes = enumerate(self.call.changes)
        indexes = {name: index for index, change in changes for name in change.output_names}
        feed = oracle.samples[mismatch.sample_index].inputs
        names = self._get_diff(feed, oracle.tolerance).get_upstream_names()
        return [indexes[name] for name in names if name in indexes][:_MAX_GUESSES]

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        diff = self.get_diff(evidence)
        if (application := self.application) is None:
            lines_before, lines_after = map(_get_lines, self.get_snapshots())
            removed, added = (
                [line for line in lines_before if line not in lines_after],
                [line for line in lines_after if line not in lines_before],
            )
            explanation = explain_nodes(find_producers(self.get_snapshots()[0], diff.value_name))
            return explanation._replace(
                divergence=diff.divergence,
                details=format_change(removed, added),
                pass_=self.call.pass_,
            )
        return Explanation(
            application.frames,
            application.location.logical_name if application.location else None,
            diff.find_any_change(application.output_names) or diff.divergence,
            application.format_change(),
            application.locate_definition(),
            pass_=self.call.pass_,
        )

    @override
    def find_workaround(self, evidence: OnnxEvidence) -> Workaround | None:
        """Return a verified `DIAGNOSTICS_SKIP`.

        A pipeline that contains a user's pass cannot be rerun, so then only this pass is verified.
        """
        names, scope = evidence.skipped_names, ""
        if names is None:
            rerun = PipelineStage([self.call]).run_without([self.name])
            if rerun is None or rerun.after is None or not evidence.oracle.is_passing(rerun.after):
                return None
            names, scope = [self.name], " in this pass"
        calls = self._pipeline.calls if self._pipeline else [self.call]
        skipped = set().union(*(call.get_skipped_names() for call in calls))
        names = [*sorted(skipped - set(names)), *names]
        return Workaround([f"{format_skip_setting(names)} avoids it{scope}."])

    @override
    def minimize(self, evidence: OnnxEvidence) -> Iterator[Candidate[Any, Any]]:
        """Prefer a script that runs the library's pass or rule, so that it can verify a fix."""
        replayed = self._minimize_by_replay(evidence) if is_pure(self.call.runner) else ()
        full_input = self.call.before or self.get_snapshots()[0]
        for candidate in itertools.chain(replayed, super().minimize(evidence)):
            assert isinstance(candidate.source, OnnxProgram)
            yield candidate._replace(
                source=_PassInput(candidate.source.snapshot, full_input=full_input)
            )

    def replay_prefix(self, attempt_count: int) -> tuple[Snapshot | None, Application | None]:
        """Return the model after `attempt_count` rules and folds, and the last of those."""
        if attempt_count not in self._prefixes and self.call.before is not None:
            replay = PassReplay(max_attempts=attempt_count)
            with contextlib.suppress(ReplayError):
                after = replay.run([self.call], self.call.before).after
                self._prefixes[attempt_count] = after, replay.last_application
        return self._prefixes.setdefault(attempt_count, (None, None))

    def _minimize_by_replay(self, evidence: OnnxEvidence) -> Iterator[Candidate[Any, Any]]:
        """Yield candidates whose transformed model comes from running this step again."""
        application = self.application
        transform = scripts.create_transform_part(self.call, application)

        def create_candidate(model: Snapshot, feed: Feed) -> Candidate[Feed, NamedOutputs]:
            replayed = replay_call(self.call, application, model)
            after = OnnxProgram(replayed, file_name=scripts.AFTER_NAME)
            if transform is not None:
                after = _ReplayedProgram(replayed, file_name=after.file_name, transform=transform)
            return Candidate(OnnxProgram(model), after, feed, format_node_count(model))

        names = (
            application.output_names if application else [self.get_diff(evidence).value_name or ""]
        )
        return iter_minimized_candidates(evidence, self.get_snapshots()[0], names, create_candidate)


class _ApplicationStage(PassStage):
    """One rule or fold at one node. `start` is the attempt count of the previous change."""

    def __init__(self, parent: PassStage, change: NodeChange, start: int) -> None:
        super().__init__(parent.call, parent._pipeline)
        self.name = change.name
        self._parent, self._attempt_counts = parent, (start, change.attempt_count)

    @property
    @override
    def before(self) -> OnnxProgram | None:
        return _create_program(self._parent.replay_prefix(self._attempt_counts[0])[0])

    @property
    @override
    def after(self) -> OnnxProgram | None:
        return _create_program(self._parent.replay_prefix(self._attempt_counts[1])[0])

    @functools.cached_property
    @override
    def application(self) -> Application | None:
        return self._parent.replay_prefix(self._attempt_counts[1])[1]


@attrs.frozen
class _PassInput(OnnxProgram):
    """A subgraph, whose reproducer also gets `full_input`, the complete input of the pass."""

    full_input: Snapshot = attrs.field(kw_only=True)

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        self.full_input.save(directory / scripts.INPUT_NAME)
        return super().write_script(directory, inputs, role)


@attrs.frozen
class _ReplayedProgram(OnnxProgram):
    """A model that a script recreates from the source program's file."""

    transform: ScriptPart = attrs.field(kw_only=True, eq=False)

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        inputs_name = self.write_inputs(directory, inputs)
        return scripts.add_session(self.transform, self.interface, inputs_name)


def report_unchanged(pass_: Pass, stage: ModelStage) -> None:
    """Report a match without a run, for a stage whose two models are the same."""
    match = Match(len(stage.get_snapshots()[1].to_proto().graph.output), sample_count=0)
    report_result(pass_, create_result(stage, match))


def _explain_failing_node(before: Snapshot, after: Snapshot, node_name: str | None) -> Explanation:
    """Name the node of `before` from which the node `node_name` of `after` was made."""
    failing = find_named_nodes(after, node_name)
    original_names = get_producers(before.to_proto().graph)
    # A quantizer replaces one node with several, of which the last defines the original value.
    descendants = {value.name for node in failing for value in node.outputs}
    for name, node in get_producers(after.to_proto().graph).items():
        if name in descendants or descendants & get_used_names(node):
            if name in original_names:
                return explain_nodes(find_producers(before, name))
            descendants.add(name)
    return explain_nodes(failing)


def _create_program(snapshot: Snapshot | None) -> OnnxProgram | None:
    return None if snapshot is None else OnnxProgram(snapshot)


def _get_lines(snapshot: Snapshot) -> dict[str, None]:
    """Return the lines of the model's text, as an ordered set."""
    return dict.fromkeys(line.strip() for line in format_model(snapshot.restore()).splitlines())
