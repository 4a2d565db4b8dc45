"""The coverage table of the checks, as lines for a terminal."""

from collections.abc import Iterator

from diagnostics.render.cells import cell_len, set_cell_size
from diagnostics.render.formatting import Line, format_count
from diagnostics.render.model.check_totals import CheckTotals
from diagnostics.render.terminal.lines import wrap_line

_MAX_BRIEF_ROWS = 12
_COLUMN_SEPARATOR = "  "


def render_coverage(totals: CheckTotals, width: int, verbose: bool) -> Iterator[Line]:
    """Yield aligned columns, or one wrapped sentence per stage if they exceed `width`."""
    stages = totals.stages
    if not verbose and len(stages) > _MAX_BRIEF_ROWS:
        stages = sorted(stages, key=lambda stage: not stage.style)[:_MAX_BRIEF_ROWS]
    if not stages:
        return
    rows = [(totals.stage_headings, "quiet"), *((stage.cells, stage.style) for stage in stages)]
    columns = zip(*(cells for cells, _ in rows), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    if sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1) <= width:
        for cells, style in rows:
            yield [
                (
                    _COLUMN_SEPARATOR.join(map(set_cell_size, cells, widths, strict=True)).rstrip(),
                    style,
                )
            ]
    else:
        for stage in stages:
            yield from wrap_line(
                [(stage.sentence, stage.style)], width, later_margin=[(_COLUMN_SEPARATOR, "")]
            )
    if hidden_count := len(totals.stages) - len(stages):
        yield [(f"… and {format_count(hidden_count, 'more stage')}", "quiet")]
