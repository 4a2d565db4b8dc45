"""Models the backend as stages for bisection, and locates the first operation that fails.

Trials are ordered by cost. AOTAutograd and the decompositions run with eager kernels. So do
Inductor's graph passes, with every lowering disabled. Only a failure that needs lowerings builds
kernels.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, override

import attrs
from torch import fx

from diagnostics import Location
from diagnostics.checking import (
    BisectionResult,
    Candidate,
    CheckSkippedError,
    Divergence,
    Evidence,
    Explanation,
    Inconclusive,
    InputOrigin,
    Match,
    Mismatch,
    Oracle,
    Program,
    ProgramError,
    Sample,
    ScriptPart,
    Stage,
    Verdict,
    Workaround,
    bisect_range,
    find_root_causes,
    format_list,
    format_skip_setting,
    get_user_line,
    minimize,
)
from diagnostics.instrumentation import parse_stack_trace
from diagnostics.integrations.torch.compiling import observation
from diagnostics.integrations.torch.compiling.captured_graph import is_tensor_node
from diagnostics.integrations.torch.compiling.compile_history import CompileHistory
from diagnostics.integrations.torch.compiling.graph_call import GraphCall, Values
from diagnostics.integrations.torch.compiling.graph_programs import CompiledGraph, EagerGraph
from diagnostics.integrations.torch.compiling.rules import CompileStage
from diagnostics.integrations.torch.compiling.switches import Switch, SwitchKind
from diagnostics.integrations.torch.compiling.trials import (
    DECOMPOSED,
    FUNCTIONAL,
    INDUCTOR,
    Backend,
    ReachedSteps,
    Trial,
)
from diagnostics.integrations.torch.locations import get_node_frames

type GraphProgram = Program[GraphCall, Values]
type GraphEvidence = Evidence[GraphCall, Values]

_DECOMPOSITIONS = frozenset({SwitchKind.DECOMPOSITION})
_GRAPH_PASSES = frozenset({SwitchKind.PATTERN, SwitchKind.GRAPH_PASS})
_LOWERINGS = frozenset({SwitchKind.LOWERING})
_MAX_MINIMIZATION_ATTEMPTS = 8
# Inductor can disable these only together with the pass that calls them.
_ENCLOSING_PASSES = {"remove_no_ops": "constant_fold_uniform_value"}
_SECOND_COMPILE_DETAIL = (
    "The graph has random operators, so this is the result of a second compile with "
    "fallback_random=True."
)
_CACHE_SETTINGS = {
    "AOTAutograd cache": "TORCHINDUCTOR_AUTOGRAD_CACHE=0 TORCHINDUCTOR_FX_GRAPH_CACHE=0",
    "FX graph cache": "TORCHINDUCTOR_FX_GRAPH_CACHE=0",
}


@attrs.define
class SearchContext:
    """The state that all stages of one bisection share."""

    function_name: str
    backend: Backend
    call: GraphCall
    evaluate: Callable[[GraphProgram, GraphCall], Verdict] = attrs.field(init=False)
    """Compares a program with eager torch on `call`, or on the call of a subgraph."""
    cache_name: str | None = None
    """The cache from which the host's compile was served."""
    is_second_compile: bool = False
    """Whether a compile with `fallback_random=True` is checked in place of the host's."""
    history: CompileHistory | None = None
    """Set if reproducers are on, and `call` is the graph's first."""

    def is_passing(self, program: GraphProgram, call: GraphCall | None = None) -> bool | None:
        """Evaluate `program` on `call`, by default the checked one. None if inconclusive."""
        verdict = self.evaluate(program, call or self.call)
        return None if isinstance(verdict, Inconclusive) else isinstance(verdict, Match)


class FailingRange(NamedTuple):
    """The first operation with a wrong result, and the subgraph that ends with it."""

    operation_index: int
    outputs: Sequence[fx.Node]
    call: GraphCall


class GraphStage(CompileStage[GraphCall]):
    """A component of the compiler, which transforms one version of a graph into another."""

    def __init__(
        self, name: str, search: SearchContext, before: GraphProgram, after: GraphProgram
    ) -> None:
        super().__init__(name, search.function_name, before, after)
        self.search = search
        self.reference_name = get_reference_name(search.is_second_compile)

    @override
    def format_difference(self, mismatch: Mismatch, variation: str = "") -> str:
        label = next(iter(mismatch.path), None)
        if label not in (observation.ALIASED_INPUTS, observation.MUTATED_INPUTS):
            return super().format_difference(mismatch, variation)
        is_mutation = label == observation.MUTATED_INPUTS
        default = "empty" if is_mutation else "no output aliases an input"
        expected, actual = (
            value if isinstance(value, str) else format_list(value or [default])
            for value in (mismatch.expected, mismatch.actual)
        )
        text = f"{expected} in eager torch, but {actual} when compiled"
        return f"{label} is {text}" if is_mutation else text

    def get_minimal_trial(self) -> GraphProgram | None:
        """Return the cheapest program that fails and can compile a subgraph, if there is one."""
        return self.after if isinstance(self.after, Trial) else None

    def get_stack_traces(self) -> Sequence[str]:
        """Return the stack traces of the nodes to which the stage was applied."""
        return ()

    @override
    def explain(self, evidence: GraphEvidence) -> Explanation:
        explanation = self.locate_failure()
        if self.search.is_second_compile:
            explanation = explanation._replace(
                details=[*explanation.details, _SECOND_COMPILE_DETAIL],
                properties={**explanation.properties, "fallbackRandom": True},
            )
        return explanation._replace(frames=explanation.frames or self._get_output_frames(evidence))

    def locate_failure(self) -> Explanation:
        """Return the failing line: that of the stage's nodes, or else one found by bisection."""
        properties = {"stage": self.name}
        stacks = [*map(parse_stack_trace, self.get_stack_traces())]
        is_ambiguous = len(set(map(get_user_line, stacks))) != 1
        trial = self.get_minimal_trial() if is_ambiguous else None
        if trial is None or (failing_range := self._failing_range) is None:
            return Explanation(next(iter(stacks), ()), properties=properties)
        node, divergence = self.search.call.graph.operations[failing_range.operation_index], None
        verdict = self.search.evaluate(trial, failing_range.call)
        is_output_mismatch = isinstance(verdict, Mismatch) and verdict.path[:1] == ("output",)
        if is_output_mismatch and isinstance(verdict, Mismatch) and failing_range.outputs == [node]:
            divergence = Divergence(f"'{node.name}'", verdict._replace(path=verdict.path[1:]))
        return Explanation(get_node_frames(node), divergence=divergence, properties=properties)

    @override
    def minimize(self, evidence: GraphEvidence) -> Iterator[Candidate[Any, Any]]:
        assert evidence.root.before is not None
        assert evidence.root.after is not None
        for call in self.find_minimal_calls():
            count = len(call.graph.operations)
            description = f"on a graph of {count} operation{'s' * (count != 1)}"
            yield Candidate(evidence.root.before, evidence.root.after, call, description)

    def find_minimal_calls(self) -> Iterator[GraphCall]:
        """Yield the call of the smallest failing subgraph, and then the full call."""
        if (trial := self.get_minimal_trial()) and (failing_range := self._failing_range):
            calls = {0: failing_range.call}

            def is_failing_from(start: int) -> bool:
                if call := self._extract_subgraph(
                    start, failing_range.operation_index + 1, failing_range.outputs
                ):
                    calls[start] = call
                return call is not None and self.search.is_passing(trial, call) is False

            # The predicate is inverted: it fails for low start indexes, and passes for high ones.
            yield calls[
                bisect_range(
                    0,
                    failing_range.operation_index + 1,
                    is_failing_from,
                    [failing_range.operation_index],
                )[0]
            ]
        yield self.search.call

    @functools.cached_property
    def _failing_range(self) -> FailingRange | None:
        """The result of bisecting the graph's prefixes, or None if that is inconclusive.

        Compiled code does not expose its intermediate values, so each prefix is compiled.
        """
        graph, trial = self.search.call.graph, self.get_minimal_trial()
        assert trial is not None
        get_prefix = functools.cache(functools.partial(self._extract_subgraph, 0))

        def is_prefix_passing(stop: int, *outputs: fx.Node) -> bool | None:
            call = get_prefix(stop, outputs or tuple(graph.get_live_nodes(stop)))
            return None if call is None else self.search.is_passing(trial, call)

        traces = self.get_stack_traces()
        candidates = [
            index
            for index, node in enumerate(graph.operations)
            if node.meta.get("stack_trace") in traces
        ]
        guesses = [count for index in candidates[:1] for count in (index, index + 1)]
        index, stop = bisect_range(0, len(graph.operations), is_prefix_passing, guesses)
        if stop != index + 1:
            return None
        node = graph.operations[index]
        for outputs in [[node]] * is_tensor_node(node) + [graph.get_live_nodes(stop)]:
            if is_prefix_passing(stop, *outputs) is False:
                return FailingRange(
                    index, outputs, get_prefix(stop, tuple(outputs)) or self.search.call
                )
        return FailingRange(index, [], self.search.call)

    def _extract_subgraph(
        self, start: int, stop: int, outputs: Sequence[fx.Node]
    ) -> GraphCall | None:
        """Return the call of the subgraph from `start` to `stop`, if it can be extracted."""
        call = self.search.call
        if not (outputs and call.graph.can_split_at(start) and call.graph.can_split_at(stop)):
            return None
        return call.extract_subgraph(start, stop, outputs)

    def _get_output_frames(self, evidence: GraphEvidence) -> Sequence[Location]:
        """Return the stack of the output that differs, or else of the first that has one."""
        outputs = self.search.call.graph.outputs
        nodes = dict(zip(observation.get_output_labels(len(outputs)), outputs, strict=True))
        candidates = [*(nodes.get(label) for label in evidence.mismatch.path[:1]), *outputs]
        stacks = (get_node_frames(node) for node in candidates if isinstance(node, fx.Node))
        return next(filter(None, stacks), ())


class BackendStage(GraphStage):
    """The entire backend. It has substages only if `after` is a `Trial`."""

    @property
    @override
    def subject(self) -> str:
        return f"The backend '{self.search.backend.name}'"

    @override
    def find_root_causes(
        self, oracle: Oracle[GraphCall, Values]
    ) -> BisectionResult[Stage[GraphCall, Values]]:
        oracles = {self.search.call: oracle}

        def evaluate(program: GraphProgram, call: GraphCall) -> Verdict:
            try:
                if call not in oracles:
                    samples = [Sample[GraphCall, Values](call, InputOrigin.CALL)]
                    oracles[call] = Oracle(EagerGraph(), samples, oracle.tolerance)
            except CheckSkippedError as error:
                return Inconclusive(str(error))
            return oracles[call].evaluate(program)

        self.search.evaluate = evaluate
        return find_root_causes(self, oracle.is_passing)

    @override
    def get_substages(self) -> list[Stage[GraphCall, Values]]:
        if not isinstance(full := self.after, Trial) or self.before is None:
            return []
        stages: list[Stage[GraphCall, Values]] = []
        before: GraphProgram = self.before
        for name, trial, kinds in self._get_phases(full):
            stages.append(_PhaseStage(name, self.search, before, trial, kinds))
            before = trial
        return stages

    @override
    def run_without(self, names: Collection[str]) -> Stage[GraphCall, Values] | None:
        if not isinstance(self.after, Trial) or self.before is None:
            return None
        reached_steps = self.after.session.reached_steps.values()
        if not {switch.name for steps in reached_steps for switch in steps}.issuperset(names):
            return None  # One of `names` is a phase, which cannot be disabled.
        trial = attrs.evolve(self.after, disabled_names=frozenset(names))
        return BackendStage(self.name, self.search, self.before, trial)

    @override
    def confirm(self, evidence: GraphEvidence) -> Stage[GraphCall, Values]:
        if evidence.is_reproduced or self.before is None or self.after is None:
            return self
        is_correct = evidence.oracle.is_passing(self.after)
        cache_name = self.search.cache_name if is_correct else None
        return _UnreproducedStage(cache_name or self.name, self.search, self.before, self.after)

    @override
    def locate_failure(self) -> Explanation:
        return super().locate_failure()._replace(properties={})

    def _get_phases(self, full: Trial) -> Iterator[tuple[str, Trial, frozenset[SwitchKind]]]:
        """Yield each phase's name, the trial that ends with it, and the kinds of its steps."""
        backend_name = full.backend_name
        yield "AOTAutograd", attrs.evolve(full, backend_name=FUNCTIONAL), _GRAPH_PASSES
        decomposed = attrs.evolve(full, backend_name=DECOMPOSED)
        if backend_name != FUNCTIONAL:
            name = "Inductor's decompositions" if backend_name == INDUCTOR else "AOTAutograd"
            yield name, decomposed, _DECOMPOSITIONS
        if backend_name != INDUCTOR:
            return
        passes, lowering = "Inductor's graph passes", "Inductor's lowering and code generation"
        unlowered = attrs.evolve(full, disabled_kinds=_LOWERINGS)
        without_passes = attrs.evolve(full, disabled_kinds=_GRAPH_PASSES)
        # Bisection compiles the phases after a failing one, to see whether they undo its error.
        # Unless a cache served it, the host's compile has already shown that they do not.
        is_host_fresh = self.search.cache_name is None
        if self.search.is_passing(decomposed) is False:  # It fails before both phases.
            if not is_host_fresh:
                yield lowering, full, _LOWERINGS
        elif self.search.is_passing(unlowered) is False:
            yield passes, unlowered, _GRAPH_PASSES
        elif self.search.is_passing(without_passes) is None:
            yield lowering, full, _LOWERINGS
        else:  # An error in a graph pass may be visible only in generated code.
            yield lowering, without_passes, _LOWERINGS
            if not is_host_fresh or self.search.is_passing(without_passes):
                yield passes, full, _GRAPH_PASSES


class _UnreproducedStage(GraphStage):
    """A mismatch that a fresh compile does not reproduce. After a hit, `name` is the cache's."""

    @property
    @override
    def subject(self) -> str:
        if self.name in _CACHE_SETTINGS:
            return f"The {self.name}"
        return f"The backend '{self.search.backend.name}'"

    @override
    def locate_failure(self) -> Explanation:
        if self.name in _CACHE_SETTINGS:
            detail = "The compiled code came from the cache, and a fresh compile is correct."
            return Explanation(details=[detail], properties={"stage": self.name})
        detail = "Bisection is inconclusive: the mismatch did not reproduce in a fresh compile."
        return Explanation(details=[detail])

    @override
    def find_workaround(self, evidence: GraphEvidence) -> Workaround | None:
        setting = _CACHE_SETTINGS.get(self.name)
        return None if setting is None else _create_workaround(setting, [])

    @override
    def minimize(self, evidence: GraphEvidence) -> Iterator[Candidate[Any, Any]]:
        assert self.before is not None
        if (observed := evidence.sample.actual) is not None:
            program = _UnreproducedGraph(observed, self.search, self.name in _CACHE_SETTINGS)
            description = "by repeating the function's compiles with empty caches"
            yield Candidate(self.before, program, self.search.call, description)


class _UnreproducedGraph(CompiledGraph):
    """The host's results. Only the compiles that filled a cache can make a script repeat them."""

    def __init__(
        self, observed: Values | ProgramError, search: SearchContext, is_cached: bool
    ) -> None:
        super().__init__(None, observed)
        self._search = search
        self._is_cached = is_cached

    @override
    def write_script(self, directory: Path, inputs: GraphCall, role: str) -> ScriptPart:
        if not self._is_cached:
            raise CheckSkippedError("a fresh compile does not reproduce the mismatch")
        if self._search.history is None or inputs.random_state is not None:
            raise CheckSkippedError(
                "a cache's fault can be replayed only in the first forward call of a graph without "
                "random operators"
            )
        return self._search.history.write_script(directory, inputs, self._search.backend)


class _PhaseStage(GraphStage):
    """A phase of the backend, whose steps are the switches of `kinds`."""

    def __init__(
        self,
        name: str,
        search: SearchContext,
        before: GraphProgram,
        trial: Trial,
        kinds: frozenset[SwitchKind],
    ) -> None:
        super().__init__(name, search, before, trial)
        self._trial = trial
        self._kinds = kinds

    def get_reached_steps(self, trial: Trial) -> ReachedSteps:
        return trial.session.reached_steps.get((trial, self.search.call), {})

    def enable_only(self, switches: Iterable[Switch]) -> Trial:
        """Return the phase's trial with all of its steps disabled, except `switches`."""
        kinds = self._trial.disabled_kinds | self._kinds
        return attrs.evolve(self._trial, disabled_kinds=kinds, enabled_switches=frozenset(switches))

    @override
    def get_steps(self) -> list[SwitchStage]:
        switches = [
            switch
            for switch in self.get_reached_steps(self._trial)
            if switch.kind in self._kinds and self._trial.is_enabled(switch)
        ]
        trials = [self.enable_only(switches[:count]) for count in range(len(switches))]
        trials.append(self._trial)
        return [
            SwitchStage(self, switches[: index + 1], trials[index], trials[index + 1])
            for index in range(len(switches))
        ]


class SwitchStage(GraphStage):
    """One decomposition, pattern, graph pass or lowering: the last of `switches`."""

    is_step = True

    def __init__(
        self, phase: _PhaseStage, switches: Sequence[Switch], before: Trial, after: Trial
    ) -> None:
        *self._earlier_switches, self._switch = switches
        super().__init__(self._switch.name, phase.search, before, after)
        self._phase = phase
        self._trial = after

    @property
    @override
    def subject(self) -> str:
        kind, target = self._switch
        if kind in (SwitchKind.DECOMPOSITION, SwitchKind.LOWERING):
            return f"Inductor's {kind.value} of {target}"
        compiler_name = "AOTAutograd" if self._phase.name == "AOTAutograd" else "Inductor"
        return f"{compiler_name}'s {kind.value} '{target}'"

    @override
    def get_minimal_trial(self) -> Trial:
        if self._switch.kind is not SwitchKind.LOWERING:
            return self._trial
        return self._phase.enable_only([self._switch, *self._required_lowerings])

    @override
    def get_stack_traces(self) -> Sequence[str]:
        return self._phase.get_reached_steps(self._trial).get(self._switch, [])

    @override
    def locate_failure(self) -> Explanation:
        details = [f"Failing stage: {self._phase.name}"]
        if self._required_lowerings:
            names = ", ".join(switch.target for switch in self._required_lowerings)
            details.append(f"It fails only together with the lowering of {names}.")
        properties = {"stage": self._phase.name}
        return super().locate_failure()._replace(details=details, properties=properties)

    @override
    def find_workaround(self, evidence: GraphEvidence) -> Workaround | None:
        return self.find_verified_workaround(evidence.skipped_names)

    def find_verified_workaround(self, skipped_names: Sequence[str] | None) -> Workaround | None:
        """Return the `DIAGNOSTICS_SKIP` setting for `skipped_names`, or None if that is None.

        It is preceded by an Inductor setting, if a trial with that setting passes too.
        """
        if skipped_names is None:
            return None
        skip_setting = format_skip_setting(skipped_names)
        full = self._trial.session.create_trial()
        full = attrs.evolve(full, settings=self._trial.settings)
        for name, value, setting in self._get_inductor_settings(skipped_names):
            if self.search.is_passing(attrs.evolve(full, settings=(*full.settings, (name, value)))):
                return _create_workaround(setting, [skip_setting])
        return _create_workaround(skip_setting, [])

    def _get_inductor_settings(self, names: Sequence[str]) -> Iterator[tuple[str, object, str]]:
        """Yield the name and value of each setting that may work, and how the user sets it."""
        backend = self.search.backend
        if backend.name != INDUCTOR or self._phase.name == "AOTAutograd":
            return
        if self._switch.kind is SwitchKind.PATTERN:
            yield "pattern_matcher", False, "torch._inductor.config.pattern_matcher = False"
        elif self._switch.kind is SwitchKind.GRAPH_PASS:
            passes = [_ENCLOSING_PASSES.get(name, name).upper() for name in names]
            if (existing := backend.get_inductor_setting("disabled_passes")) is not None:
                value = ",".join(filter(None, [existing, *passes]))
                yield "disabled_passes", value, f"TORCHINDUCTOR_DISABLED_PASSES={value}"

    @functools.cached_property
    def _required_lowerings(self) -> list[Switch]:
        """The earlier lowerings without which this one passes, as when a fusion is wrong."""

        def is_failing_with(lowerings: Sequence[Switch]) -> bool:
            trial = self._phase.enable_only([self._switch, *lowerings])
            return self.search.is_passing(trial) is False

        is_lowering = self._switch.kind is SwitchKind.LOWERING
        if not is_lowering or not self._earlier_switches or is_failing_with([]):
            return []
        return minimize(self._earlier_switches, is_failing_with, _MAX_MINIMIZATION_ATTEMPTS)


def get_reference_name(is_second_compile: bool) -> str:
    """Return the label of a graph check's reference in the coverage table."""
    suffix = ", on a second compile with fallback_random=True" * is_second_compile
    return CompileStage.reference_name + suffix


def _create_workaround(setting: str, alternatives: Sequence[str]) -> Workaround:
    """Return a workaround that lists `setting` first, and then each of `alternatives`."""
    lines = [f"{line} avoids it." for line in (setting, *alternatives)]
    return Workaround(lines, {"workaround": setting})
