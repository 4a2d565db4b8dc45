"""`Stage`: a transformation between two programs, and what an adapter can say about its faults."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from diagnostics.checking.bisection import BisectionResult, find_root_causes
from diagnostics.checking.comparison.formatting import Sides, format_mismatch
from diagnostics.checking.comparison.verdicts import Inconclusive, Mismatch
from diagnostics.checking.divergence import Divergence, find_divergence_by_name
from diagnostics.checking.oracle import Comparator, Oracle
from diagnostics.checking.programs import Program, Sample
from diagnostics.core.locations import Location
from diagnostics.core.passes import Pass
from diagnostics.rules.builtin import CHANGED_OUTPUTS
from diagnostics.rules.rule import Rule


class Workaround(NamedTuple):
    """A setting that was seen to avoid the fault."""

    lines: Sequence[str]
    properties: Mapping[str, object] = {}


class Explanation(NamedTuple):
    """Where a fault is. Every field is optional."""

    frames: Sequence[Location] = ()
    """The stack of the faulty operation, innermost first. The driver selects the user's frame."""
    logical_name: str | None = None
    """The name of the faulty node."""
    divergence: Divergence | None = None
    details: Sequence[str] = ()
    related_locations: Sequence[Location] = ()
    properties: Mapping[str, object] = {}
    pass_: Pass | None = None
    """The pass in the timeline that gets the error, if that is not the pass of the check."""


class Candidate[Inputs, Outputs](NamedTuple):
    """Two programs and inputs on which they may differ, from which to write a reproducer."""

    source: Program[Inputs, Outputs]
    transformed: Program[Inputs, Outputs]
    inputs: Inputs
    description: str = ""
    """Completes "fails ...", such as "on a model of 2 nodes"."""


@attrs.frozen
class Evidence[Inputs, Outputs]:
    """What the driver knows when it asks a stage about a fault."""

    root: Stage[Inputs, Outputs]
    """The stage that was checked."""
    oracle: Oracle[Inputs, Outputs]
    mismatch: Mismatch
    """That of the failing stage's own output, or the observed one if not `is_reproduced`."""
    is_reproduced: bool
    """False if the host's outputs were wrong, but the check's own run of the program passed."""
    skipped_names: Sequence[str] | None
    """The steps without which `root` was seen to pass."""

    @property
    def sample(self) -> Sample[Inputs, Outputs]:
        return self.oracle.samples[self.mismatch.sample_index]


class Stage[Inputs, Outputs]:
    """A named transformation from the program `before` to the program `after`.

    An unknown program is None. A subclass may compute both lazily, and overrides only the methods
    that it can do better than the default.
    """

    rule: Rule = CHANGED_OUTPUTS
    sides: Sides | None = None
    """Names the two programs in a message, if "was" and "is now" would mislead."""
    output_name: str | None = "output"
    """What a message calls the outputs. None if their keys are descriptions already."""
    reference_name = "its input"
    """What the coverage table calls `before`."""
    min_cosine: float | None = None
    """Set for a lossy stage, which is then compared by cosine similarity."""
    comparator: Comparator | None = None
    """The user's own comparison, if there is one."""
    is_step = False
    """Whether `name` is a rule, pass or optimizer, which goes into the property `culprit`."""
    has_result = False
    """Set by the driver once a check has covered the stage, whatever the verdict."""
    has_failed = False
    """Set by the driver once the stage has an error, so that later checks do not repeat it."""

    def __init__(
        self,
        name: str,
        before: Program[Inputs, Outputs] | None = None,
        after: Program[Inputs, Outputs] | None = None,
        substages: Sequence[Stage[Inputs, Outputs]] = (),
    ) -> None:
        self.name = name
        self._before = before
        self._after = after
        self._substages = substages

    @property
    def before(self) -> Program[Inputs, Outputs] | None:
        return self._before

    @property
    def after(self) -> Program[Inputs, Outputs] | None:
        return self._after

    @property
    def subject(self) -> str:
        """The stage as the subject of a sentence."""
        return f"Pass '{self.name}'"

    @property
    def pass_names(self) -> Sequence[str]:
        """The passes that a verdict on this stage covers."""
        return [self.name]

    @property
    def covered_stages(self) -> Sequence[Stage[Inputs, Outputs]]:
        """The stages whose rows in the coverage table count a check of this one."""
        return [self]

    @property
    def is_lossy(self) -> bool:
        return self.min_cosine is not None

    def refresh(self) -> bool:
        """Prepare for a check of a later call. Return False if there is no longer a source.

        The host may have modified or deleted what `before` runs, as when it trains a module.
        """
        return True

    def sample_weight_rounding(self, inputs: Inputs) -> Iterable[tuple[Outputs, Outputs]]:
        """Yield pairs of outputs that differ by the rounding of weights that this stage computed.

        Folding rounds 16-bit weights a second time, which the source's own error does not show.
        """
        return ()

    # For the search:

    def get_substages(self) -> Sequence[Stage[Inputs, Outputs]]:
        """Return the stages inside this one, in order. It may change the program between them."""
        return self._substages

    def get_steps(self) -> Sequence[Stage[Inputs, Outputs]]:
        """Return the smallest changes in this stage. Only a few have their programs read."""
        return ()

    def guess_steps(self) -> Iterable[int]:
        """Return indexes into `get_steps()` to try first. A wrong guess costs only time."""
        return ()

    def run_without(self, names: Collection[str]) -> Stage[Inputs, Outputs] | None:
        """Return this stage rerun without the steps in `names`, or None if it cannot be rerun."""
        return None

    def find_root_causes(
        self, oracle: Oracle[Inputs, Outputs]
    ) -> BisectionResult[Stage[Inputs, Outputs]]:
        """Search the checked stage. Override this if its steps have no order to bisect."""
        return find_root_causes(self, oracle.is_passing)

    # For the stage that the search ends at:

    def confirm(self, evidence: Evidence[Inputs, Outputs]) -> Stage[Inputs, Outputs] | Inconclusive:
        """Return the stage that is really at fault, which may be the runtime or a cache.

        `Inconclusive` withdraws the error, so return it only if the mismatch itself is in doubt.
        """
        return self

    def format_message(self, subject: str, mismatch: Mismatch, variation: str) -> str:
        """Return the headline. `variation` says how the check varied the inputs, if it did."""
        return f"{subject} changed the outputs: {self.format_difference(mismatch, variation)}"

    def format_difference(self, mismatch: Mismatch, variation: str = "") -> str:
        text = format_mismatch(mismatch, self.output_name, self.sides)
        return f"with {variation}, {text}" if variation else text

    def explain(self, evidence: Evidence[Inputs, Outputs]) -> Explanation:
        """Locate the fault. By default, it is at the first value that differs under one name."""
        if self.before is None or self.after is None:
            return Explanation()
        inputs = evidence.sample.inputs
        divergence = find_divergence_by_name(
            self.before.trace_values(inputs),
            self.after.trace_values(inputs),
            evidence.oracle.tolerance,
        )
        return Explanation(divergence.frames if divergence else (), divergence=divergence)

    def find_workaround(self, evidence: Evidence[Inputs, Outputs]) -> Workaround | None:
        """Return a setting that a run has verified. The default is that of `DIAGNOSTICS_SKIP`."""
        if evidence.skipped_names is None:
            return None
        return Workaround([f"{format_skip_setting(evidence.skipped_names)} avoids it."])

    def minimize(self, evidence: Evidence[Inputs, Outputs]) -> Iterable[Candidate[Any, Any]]:
        """Yield candidates for a reproducer, smallest first. The first that fails is kept."""
        if self.before is not None and self.after is not None:
            yield Candidate(self.before, self.after, evidence.sample.inputs)


def format_skip_setting(names: Iterable[str]) -> str:
    """Return the shell assignment of `DIAGNOSTICS_SKIP` that skips exactly `names`."""
    # The variable holds globs between commas.
    globs = (re.sub(r"[*?\[]", r"[\g<0>]", name.strip()).replace(",", "?") for name in names)
    return f"DIAGNOSTICS_SKIP={shlex.quote(','.join(globs))}"


def format_stage_range(first_name: str, last_name: str) -> str:
    """Return the subject of a sentence about one unknown pass in a range."""
    if first_name == last_name:
        return f"Pass '{first_name}'"
    return f"A pass from '{first_name}' to '{last_name}'"
