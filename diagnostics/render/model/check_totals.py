"""Totals of the output checks of several runs, and the summary that every view displays."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from diagnostics.render.formatting import format_count
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.timeline import sum_checks
from diagnostics.sarif.types import Json


class StageCoverage(NamedTuple):
    """One row of the coverage table. `error` and `threshold` are relative errors."""

    name: str
    reference: str
    checked: int
    total: int
    differed: int = 0
    error: float | None = None
    threshold: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None

    @property
    def style(self) -> str:
        return "error" if self.differed else "" if self.checked else "warning"

    @property
    def cells(self) -> tuple[str, ...]:
        """The row's text for each column of `CheckTotals.stage_headings`."""
        errors = [] if self.error is None else [f"{self.error:.2g}"]
        if self.cosine is not None:
            errors.append(f"cosine {self.cosine:.4f}")
        if self.top1_agreement is not None:
            errors.append(f"top-1 {self.top1_agreement:.0%}")
        calls = f"{self.checked:,} of {self.total:,}"
        if self.differed:
            calls += f", {self.differed:,} differed"
        threshold = "-" if self.threshold is None else f"{self.threshold:.2g}"
        name, reference = (
            escape_controls(" ".join(text.split())) for text in (self.name, self.reference)
        )
        return name, reference, calls, ", ".join(errors) or "-", threshold

    @property
    def sentence(self) -> str:
        name, reference, calls, error, threshold = self.cells
        metrics = {"calls checked": calls, "error": error, "threshold": threshold}
        parts = (f"{label} {text}" for label, text in metrics.items() if text != "-")
        return f"{name} against {reference}: {'; '.join(parts)}"


class CheckTotals(NamedTuple):
    """The number of checks by outcome. The next five fields describe the checks that matched."""

    agreed: int = 0
    differed: int = 0
    unchecked: int = 0
    outputs: int = 0
    input_sets: int = 0
    passes: int = 0
    largest_difference: float | None = None
    threshold: float | None = None
    stages: Sequence[StageCoverage] = ()

    @property
    def stage_headings(self) -> Sequence[str]:
        return "Stage", "Compared with", "Calls checked", "Error", "Threshold"

    @property
    def style(self) -> str:
        if self.differed or not self.agreed:
            return "error"
        return "warning" if self.unchecked else "good"

    @property
    def sentence(self) -> str:
        """The summary. It starts with "Outputs agree" only if every check ran and matched.

        >>> CheckTotals(1, 0, 0, 2, 2, 14, 1.42e-06).sentence
        'Outputs agree: 2 outputs, 2 sets of inputs, 14 passes; largest difference 1.4e-06'
        >>> CheckTotals(agreed=2, differed=1, unchecked=1, passes=2).sentence
        'Outputs differ: 1 check found a difference, 1 could not be made, 2 agreed (2 passes)'
        """
        extent = self._describe_coverage()
        if self.style == "good":
            return f"Outputs agree: {extent or format_count(self.agreed, 'check')}"
        counts = {
            "found a difference": self.differed,
            "could not be made": self.unchecked,
            f"agreed ({extent})" if extent else "agreed": self.agreed,
        }
        parts: list[str] = []
        for outcome, count in counts.items():
            if count:
                parts.append(
                    f"{count:,} {outcome}" if parts else f"{format_count(count, 'check')} {outcome}"
                )
        if self.differed:
            prefix = "Outputs differ"
        else:
            prefix = "Only partly checked" if self.agreed else "Nothing was checked"
        return f"{prefix}: {', '.join(parts)}" if parts else prefix

    def _describe_coverage(self) -> str:
        checked = sum(stage.checked for stage in self.stages)
        total = sum(stage.total for stage in self.stages)
        # One run of an artifact counts in the row of each stage that produced it.
        scope = f" over {len(self.stages):,} stages" if len(self.stages) > 1 else ""
        cosines = [stage.cosine for stage in self.stages if stage.cosine and not stage.differed]
        sizes = (
            0 < checked < total and f"{checked:,} of {total:,} calls{scope}",
            self.outputs and format_count(self.outputs, "output"),
            self.input_sets and f"{format_count(self.input_sets, 'set')} of inputs",
            self.passes and format_count(self.passes, "pass"),
        )
        max_difference = self.largest_difference
        parts = (
            ", ".join(size for size in sizes if size),
            "" if max_difference is None else f"largest difference {max_difference:.2g}",
            "" if self.threshold is None else f"threshold {self.threshold:.2g}",
            f"lowest cosine of a lossy stage {min(cosines):.4f}" if cosines else "",
        )
        return "; ".join(filter(None, parts))


def sum_check_totals(runs: Iterable[RunReader]) -> CheckTotals | None:
    """Return the totals over `runs`, or None if no run requested output checks."""
    sums = sum_checks(run.timeline or {} for run in runs)
    if sums is None:
        return None
    keys = "agreed", "differed", "unchecked", "outputs", "inputSets", "passes"
    counts = CheckTotals(*(sums.get(key, 0) for key in keys))
    return counts._replace(
        largest_difference=sums.get("largestDifference"),
        threshold=sums.get("threshold"),
        stages=[_read_stage(row) for row in sums.get("stages", ())],
    )


def _read_stage(row: Json) -> StageCoverage:
    stage = StageCoverage(**{key: row[key] for key in StageCoverage._fields if key in row})
    return stage._replace(top1_agreement=row.get("top1Agreement"))
