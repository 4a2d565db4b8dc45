"""The rows of `checks.stages` in a timeline: call counts and error metrics for each stage."""

import math
import operator
from collections.abc import Callable, Iterable

from diagnostics.sarif.types import Json

MAX_ROWS = 200

type StageRows = dict[tuple[str, str], Json]

_COUNT_KEYS = ("checked", "differed", "total")
# The function that merges each metric of two rows for the same stage.
_COMBINERS: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(_COUNT_KEYS, operator.add),
    **dict.fromkeys(("error", "threshold"), max),
    **dict.fromkeys(("cosine", "top1Agreement"), min),
}


def merge_stage_rows(rows: StageRows, new_rows: object) -> None:
    """Add `new_rows` to `rows`, which is keyed by name and reference. Invalid rows are ignored."""
    for new_row in new_rows if isinstance(new_rows, Iterable) else ():
        match new_row:
            case {"name": str(name), "reference": str(reference)}:
                if (name, reference) in rows or len(rows) < MAX_ROWS:
                    empty_row = {"name": name, "reference": reference, "checked": 0, "total": 0}
                    _merge_metrics(rows.setdefault((name, reference), empty_row), new_row)


def _merge_metrics(row: Json, new_row: Json) -> None:
    for key, combine in _COMBINERS.items():
        value = new_row.get(key)
        if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
            value = int(value) if key in _COUNT_KEYS else value
            row[key] = combine(row[key], value) if key in row else value
