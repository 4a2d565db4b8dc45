"""`CheckResult`: the verdict of one check and its root causes, as data."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from diagnostics.checking.comparison.formatting import Sides
from diagnostics.checking.comparison.verdicts import Mismatch, Verdict
from diagnostics.checking.programs import InputOrigin
from diagnostics.checking.stages import Explanation, Workaround
from diagnostics.core.diagnostic import Diagnostic
from diagnostics.rules.rule import Rule


class Reproducer(NamedTuple):
    directory: Path | None
    summary: str
    """States that the directory has a script that was seen to fail, or why it has none."""


class RootCauseReport(NamedTuple):
    """The description of one root cause of a mismatch, which becomes one error."""

    rule: Rule
    message: str
    mismatch: Mismatch
    origin: InputOrigin
    """That of the inputs that showed `mismatch`."""
    sides: Sides | None = None
    step_name: str | None = None
    """The rule, pass or optimizer at fault."""
    explanation: Explanation = Explanation()
    workaround: Workaround | None = None
    reproducer: Reproducer | None = None


@attrs.define
class CheckResult:
    stage_names: Sequence[str]
    """The rows of the coverage table that count this check."""
    reference_name: str
    pass_names: Sequence[str]
    output_name: str | None
    verdict: Verdict
    root_causes: Sequence[RootCauseReport] = ()
    """The root causes of a mismatch."""
    provisional: Diagnostic | None = None
    """The error that was recorded before the search, which `report_result` replaces."""
    diagnostics: list[Diagnostic] = attrs.Factory(list)
    """The errors that `report_result` has recorded."""
