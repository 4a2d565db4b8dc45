"""A session as stages: its exact optimizations, and then its approximate kernels, if it has any."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

import attrs

from diagnostics.checking import (
    Aspect,
    Candidate,
    CheckSkippedError,
    Explanation,
    Inconclusive,
    Match,
    Mismatch,
    NamedOutputs,
    Oracle,
    ScriptPart,
    Tolerance,
    Workaround,
)
from diagnostics.integrations.onnx import scripts, verifier
from diagnostics.integrations.onnx.errors import SessionError
from diagnostics.integrations.onnx.feeds import Feed
from diagnostics.integrations.onnx.programs import OnnxProgram
from diagnostics.integrations.onnx.rules import SESSION_DIFFERS, SESSION_FAILS
from diagnostics.integrations.onnx.samples import OnnxSample
from diagnostics.integrations.onnx.sessions import nodes, optimizers
from diagnostics.integrations.onnx.sessions.options import (
    APPROXIMATION_ENTRIES,
    DISABLE_ENTRY,
    DISABLE_SEPARATOR,
)
from diagnostics.integrations.onnx.snapshots import Snapshot
from diagnostics.integrations.onnx.stages import AnyStage, ModelStage, OnnxEvidence
from diagnostics.integrations.onnx.subgraphs import format_node_count, iter_minimized_candidates

# These replace float nodes between `DequantizeLinear` and `QuantizeLinear` with integer kernels, or
# quantize an operand that the model leaves in float.
APPROXIMATING_OPTIMIZERS = ("QDQSelectorActionTransformer", "WeightBiasQuantization")
_BASIC_LEVEL = 1  # ORT_ENABLE_BASIC
_QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}


@attrs.frozen
class LoadingProgram(OnnxProgram):
    """A session that is only loaded, because there are no inputs if the host's load failed."""

    @override
    def run(self, inputs: Feed, value_names: Sequence[str] = ()) -> NamedOutputs:
        self.load()
        return NamedOutputs(is_loaded=True)

    @override
    def write_script(self, directory: Path, inputs: Feed, role: str) -> ScriptPart | None:
        self.snapshot.save(directory / self.file_name)
        return scripts.create_session_part(repr(self.file_name), self.interface, None, self.config)


class SessionStage(ModelStage):
    """The optimizations that `session` has and `baseline` lacks.

    `after` is `session` itself, or the model that it wrote to `optimized_model_filepath`.
    """

    rule = SESSION_DIFFERS
    sides = "unoptimized", "optimized"
    reference_name = "the unoptimized model"

    def __init__(
        self,
        name: str,
        baseline: OnnxProgram,
        session: OnnxProgram,
        after: OnnxProgram | None = None,
    ) -> None:
        super().__init__(name, baseline, after or session)
        self.baseline, self.session = baseline, session
        self.user_config = session.config
        """The host's settings, which a workaround extends."""

    @property
    @override
    def subject(self) -> str:
        return "onnxruntime's graph optimization"

    @override
    def mark_lossy(self, min_cosine: float) -> None:
        super().mark_lossy(min_cosine)
        self.baseline, self.session = (
            attrs.evolve(program, ignores_padding=True) for program in (self.baseline, self.session)
        )

    @override
    def sample_weight_rounding(self, inputs: Feed) -> Iterator[tuple[NamedOutputs, NamedOutputs]]:
        """Run only the basic optimizers, because later ones add float32-only operators."""
        if self.session.config.level:
            config = self.session.config._replace(level=_BASIC_LEVEL)
            optimized = optimizers.get_optimized_model(attrs.evolve(self.session, config=config))
            yield from OnnxProgram(optimized).sample_weight_rounding(self.session.snapshot, inputs)

    def is_unresolvable(self, sample: OnnxSample, tolerance: Tolerance) -> bool:
        """Return whether the model's quantizers amplify its rounding beyond any error ratio.

        In a deep int8 model, one value that crosses a quantization boundary moves many others.
        """
        operators = self.session.snapshot.count_operators().keys()
        if self.is_lossy or self.has_failed or not operators & _QUANTIZERS:
            return False
        try:
            verdict = Oracle(self.baseline, [sample], tolerance).evaluate(self.session)
        except CheckSkippedError:
            return False
        return isinstance(verdict, Inconclusive) or (
            isinstance(verdict, Match) and bool(verdict.unresolved)
        )

    @override
    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        if isinstance(error := mismatch.actual, SessionError):
            return SESSION_FAILS.format_message(culprit=subject, verb=error.verb, cause=error.cause)
        difference = self.format_difference(mismatch, variation)
        return SESSION_DIFFERS.format_message(culprit=subject, difference=difference)

    @override
    def confirm(self, evidence: OnnxEvidence) -> AnyStage | Inconclusive:
        if not evidence.is_reproduced:
            return Inconclusive(
                f"{self.format_difference(evidence.mismatch)}, but not because of the CPU's "
                "optimizers; the session's provider or options may be the cause"
            )
        workarounds = []
        with contextlib.suppress(CheckSkippedError):
            if evidence.oracle.is_passing(self.session) is False:
                workarounds = optimizers.find_workarounds(self.session, evidence.oracle.is_passing)
        return _OptimizerStage(self, workarounds, evidence.mismatch)


class _OptimizerStage(SessionStage):
    """The root cause in a session: the first optimizer of the first of `workarounds`, if any."""

    def __init__(
        self, parent: SessionStage, workarounds: list[list[str]], mismatch: Mismatch
    ) -> None:
        self._workarounds = workarounds
        self._optimizers = workarounds[0] if workarounds else []
        super().__init__((self._optimizers or [parent.name])[0], parent.baseline, parent.session)
        self.is_step, self.user_config = bool(workarounds), parent.user_config
        self.rule = SESSION_FAILS if mismatch.aspect is Aspect.FAILURE else SESSION_DIFFERS

    @property
    @override
    def subject(self) -> str:
        return f"onnxruntime's optimizer '{self.name}'" if self.is_step else super().subject

    @override
    def explain(self, evidence: OnnxEvidence) -> Explanation:
        explanation = Explanation()
        with contextlib.suppress(CheckSkippedError):
            if isinstance(error := evidence.mismatch.actual, SessionError):
                explanation = nodes.explain_failure(self.session, self._optimizers, error)
            else:
                feed, tolerance = evidence.sample.inputs, evidence.oracle.tolerance
                explanation = nodes.explain_difference(
                    self.session, self._optimizers, feed, tolerance
                )
        validity = "The model is valid, and works with onnxruntime's optimizations off."
        if violation := verifier.find_violation(self.session.snapshot.restore()):
            validity = (
                "The model works with onnxruntime's optimizations off. But an optimizer may be "
                f"misled, since onnx.checker rejects it: {violation}"
            )
        return explanation._replace(details=[validity, *explanation.details])

    @override
    def find_workaround(self, evidence: OnnxEvidence) -> Workaround | None:
        """Return lists for `disabled_optimizers`, each including the user's own list."""
        if not self._workarounds:
            level = "graph_optimization_level = ORT_DISABLE_ALL"
            return Workaround([f"No disabled_optimizers was found that avoids it. {level} does."])
        disabled = self.user_config.disabled_optimizers
        first, *alternatives = ([*disabled, *names] for names in self._workarounds)
        condition = " They must be disabled together." if len(self._optimizers) > 1 else ""
        lines = [
            f"InferenceSession(..., disabled_optimizers={json.dumps(first)}) avoids it.{condition}"
        ]
        properties: dict[str, object] = {"disabledOptimizers": first}
        entry = DISABLE_ENTRY, DISABLE_SEPARATOR.join(first)
        config = self.session.config
        verified = DISABLE_ENTRY, DISABLE_SEPARATOR.join([*config.disabled_optimizers, *first])
        config = config._replace(disabled_optimizers=(), entries=(*config.entries, verified))
        if evidence.oracle.is_passing(attrs.evolve(self.session, config=config)):
            arguments = ", ".join(map(json.dumps, entry))
            lines.append(f"So does SessionOptions.add_session_config_entry({arguments}).")
            properties["sessionConfigEntries"] = dict([entry])
        lines += [f"So does disabled_optimizers={json.dumps(names)}." for names in alternatives]
        return Workaround(lines, properties)

    @override
    def minimize(self, evidence: OnnxEvidence) -> Iterator[Candidate[Any, Any]]:
        def create_candidate(model: Snapshot, feed: Feed) -> Candidate[Feed, NamedOutputs]:
            baseline = attrs.evolve(self.baseline, snapshot=model)
            session = attrs.evolve(self.session, snapshot=model)
            return Candidate(baseline, session, feed, format_node_count(model))

        has_inputs = not isinstance(self.session, LoadingProgram)
        return iter_minimized_candidates(
            evidence, self.session.snapshot, (), create_candidate, has_inputs=has_inputs
        )


def create_session_stages(
    name: str, session: OnnxProgram, min_cosine: float, after: OnnxProgram | None = None
) -> list[SessionStage]:
    """Return the stages from the unoptimized model to its `session`, or to the saved model `after`.

    Approximate kernels are a lossy stage of their own, so that they excuse no other optimizer.
    """
    snapshot, config = session.snapshot, session.config
    unoptimized = OnnxProgram(snapshot)
    entries = [entry for entry in config.entries if entry[0] not in APPROXIMATION_ENTRIES]
    exact_config = config._replace(entries=tuple(entries))
    if config.level and "DequantizeLinear" in snapshot.count_operators():
        exact_config = exact_config.disable_optimizers(APPROXIMATING_OPTIMIZERS)
    if exact_config == config:
        return [SessionStage(name, unoptimized, session, after)]
    exact_session = OnnxProgram(snapshot, exact_config)
    exact = SessionStage(name, unoptimized, exact_session)
    exact.user_config = config
    lossy = SessionStage(f"{name} (approximate kernels)", exact_session, session, after)
    lossy.mark_lossy(min_cosine)
    lossy.reference_name = "exact kernels"
    return [exact, lossy]
