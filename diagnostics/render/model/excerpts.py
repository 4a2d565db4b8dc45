"""Layout of labelled source spans and fixes as rows, in the style of rustc.

The terminal, Markdown and HTML views all render these rows, so their excerpts are identical.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise, takewhile
from operator import eq, itemgetter
from typing import NamedTuple

import attrs

from diagnostics.render.cells import cell_len, chop_cells, set_cell_size
from diagnostics.render.formatting import UNLIMITED_WIDTH
from diagnostics.render.model.locations import ResolvedLocation, SourceSpan, SpanEdge
from diagnostics.render.model.results import Suggestion
from diagnostics.render.safe_text import escape_controls
from diagnostics.sarif.regions import split_lines

_MAX_SOURCE_WIDTH = 240  # Also applies in a pipe, since generated code has very long lines.
_MAX_LABEL_LENGTH = 2000
_MIN_LABEL_WIDTH = 40
_MAX_INDENT = 12
_LINES_AFTER_START = 3
_CONTEXT_LINES = 5
_MAX_CHANGED_LINES = 12
_MAX_LABELS = 40
_UNDERLINE_CHARACTERS = {"primary": "^", "secondary": "-", "added": "+"}


class Row(NamedTuple):
    """One row of an excerpt, with control characters escaped, for a monospaced font."""

    line_number: int | None
    sign: str
    """`|`; `-` or `+` for a line that a fix removes or adds; `...` for omitted lines."""
    pieces: tuple[tuple[str, str], ...] = ()
    """`(text, style)` pairs. The style of source is "", or "marked" inside a primary span. That of
    carets and labels is "primary" or "secondary", and that of a fix is "removed" or "added".
    """


class Excerpt(NamedTuple):
    """The rows from one file. `position` is the `path:line:column` of the first location."""

    position: str
    rows: tuple[Row, ...]


class _Label(NamedTuple):
    span: SourceSpan
    text: str
    style: str

    @property
    def is_multiline(self) -> bool:
        return self.span.start.line < self.span.end.line


def lay_out_excerpts(
    primary: Iterable[ResolvedLocation],
    secondary: Iterable[ResolvedLocation] = (),
    *,
    width: int = UNLIMITED_WIDTH,
    context: bool = False,
) -> list[Excerpt]:
    """Return an excerpt for each file of the locations that have source, in order.

    `width` is the number of cells to the right of the gutter. If `context` is true, context regions
    are included.
    """
    files: list[tuple[ResolvedLocation, dict[int, str], list[_Label]]] = []
    for locations, style in ((primary, "primary"), (secondary, "secondary")):
        for location in locations:
            if (span := location.span) is None:
                continue
            for first, lines, labels in files:
                if len(labels) < _MAX_LABELS and _is_same_source(first, lines, location):
                    break
            else:
                files.append((location, lines := {}, labels := []))
            lines.update(span.lines)
            _add_label(labels, _Label(_trim_span(span), location.message, style))
    return [
        Excerpt(first.position, tuple(_build_rows(lines, labels, width, context)))
        for first, lines, labels in files
    ]


def lay_out_without_carets(span: SourceSpan) -> list[tuple[Row, int | None]] | None:
    """Lay out `span` and its context, or return None unless it is within one line.

    Each row is paired with the cell at which the span starts in it, or with None.
    """
    labels = [_Label(_trim_span(span), "", "primary")]
    start, end = labels[0].span[:2]
    if start.line != end.line or start == end:
        return None
    rows: list[tuple[Row, int | None]] = []
    for line in _fit_lines(dict(span.lines), labels, UNLIMITED_WIDTH, context=True):
        if line is None:
            rows.append((Row(None, "..."), None))
        else:
            row = Row(line.line_number if span.is_numbered else None, "|", tuple(line.pieces))
            rows.append((row, line.cells[start.offset] if line.line_number == start.line else None))
    return rows


def find_verbatim_lines(span: SourceSpan) -> tuple[Sequence[tuple[int, str]], int, int] | None:
    """Return the numbered lines to display for `span`, and its start and end offsets in its line.

    This is a fast path for `lay_out_without_carets`. Return None unless `span` is within one line,
    and no line has to be omitted, truncated, dedented or escaped.
    """
    (line_number, start), (end_number, end), lines, context, is_numbered = span
    if line_number != end_number or not is_numbered:
        return None
    if context or len(lines) > 1:
        line_numbers = context or range(line_number, line_number + 1)
        lines = tuple([line for line in lines if line[0] in line_numbers])
        max_distance = max(line_number - line_numbers[0], line_numbers[-1] - line_number)
        if len(lines) < len(line_numbers) or max_distance > _CONTEXT_LINES:
            return None
    span_text = None
    for current_number, text in lines:
        if not (len(text) < _MAX_SOURCE_WIDTH and text.isascii() and text.isprintable()):
            return None
        if current_number == line_number:
            span_text = text
    if not span_text or (indent := _get_indent_length(span_text)) > _MAX_INDENT:
        return None
    if start == 0 and end == len(span_text):
        start = indent
    return (lines, start, end) if start < end <= len(span_text) else None


def lay_out_suggestion(suggestion: Suggestion, width: int = UNLIMITED_WIDTH) -> list[Excerpt]:
    """Return excerpts of the source after `suggestion`, or `[]` if an edit's source is unknown."""
    edits = [
        (location.path, location.span, text, location.position)
        for location, text in suggestion.edits
        if location.span
    ]
    if len(edits) < len(suggestion.edits) or not all(edit[1].is_numbered for edit in edits):
        return []
    excerpts = []
    for _, file_edits in groupby(
        sorted(edits, key=lambda edit: (edit[0], edit[1].start)), itemgetter(0)
    ):
        _, spans, texts, positions = zip(*file_edits, strict=True)
        labels = list(map(_create_edit_label, spans, texts, strict=False))
        excerpts.append(Excerpt(positions[0], tuple(_build_edit_rows(labels, width))))
    return [excerpt for excerpt in excerpts if excerpt.rows]


def truncate_to_width(text: str, width: int) -> str:
    """Truncate `text` to `width` cells, with a trailing ellipsis if it is too wide."""
    return text if cell_len(text) <= width else set_cell_size(text, max(width - 1, 0)) + "…"


def _add_label(labels: list[_Label], new: _Label) -> None:
    """Append `new` to `labels`, or merge it with an equal span that has the same text or none."""
    for index, old in enumerate(labels):
        if old.span[:2] == new.span[:2] and old.text in ("", new.text):
            labels[index] = old._replace(text=new.text)
            return
    labels.append(new)


def _is_same_source(first: ResolvedLocation, lines: dict[int, str], new: ResolvedLocation) -> bool:
    """Return whether `new` has the path of `first` and no line that conflicts with `lines`.

    Two in-memory sources, or two snippets of one line, may have the same path.
    """
    if not (first.span and first.span.is_numbered and new.span and new.span.is_numbered):
        return False
    return first.path == new.path and all(
        lines.get(line_number, text) == text for line_number, text in new.span.lines
    )


def _trim_span(span: SourceSpan) -> SourceSpan:
    """Return `span` without its final line break (SARIF 3.30.2) or a full line's indentation."""
    lines, start, end = dict(span.lines), span.start, span.end
    if end.line > start.line and end.offset == 0:
        end = SpanEdge(end.line - 1, len(lines.get(end.line - 1, "")))
    first_line = lines.get(start.line, "")
    if start.offset == 0 and first_line.strip() and end >= (start.line, len(first_line)):
        start = SpanEdge(start.line, _get_indent_length(first_line))
    return SourceSpan(start, max(start, end), span.lines, span.context, span.is_numbered)


def _build_rows(
    lines: dict[int, str], labels: list[_Label], width: int, context: bool
) -> Iterator[Row]:
    """Yield the source and annotation rows for `labels`. `lines` maps line numbers to text."""
    brackets = _assign_brackets(labels)
    margin = max(brackets.values(), default=-2) + 2
    previous = None
    for line in _fit_lines(lines, labels, width - margin, context):
        if line is None:
            yield Row(None, "...")
            continue
        line_number = line.line_number
        canvas = _Canvas()
        for label, column in brackets.items():
            if label.span.start.line < line_number <= label.span.end.line:
                canvas.write(0, column, "|", label.style)
        if previous is not None and line_number > previous + 1:
            yield Row(None, "...", canvas.get_pieces(0))
        previous = line_number
        source, *annotation_rows = _annotate_line(line, canvas, labels, brackets, margin, width)
        yield Row(line_number if labels[0].span.is_numbered else None, "|", source)
        yield from (Row(None, "|", pieces) for pieces in annotation_rows)


def _fit_lines(
    lines: dict[int, str], labels: list[_Label], width: int, context: bool
) -> Iterator[_FittedLine | None]:
    """Yield each line to display, and None where context is omitted above or below them."""
    line_numbers, is_truncated_above, is_truncated_below = _select_lines(lines, labels, context)
    indents = [
        len(_to_display_text(text[: _get_indent_length(text)]))
        for line_number in line_numbers
        if (text := lines.get(line_number, ""))
    ]
    dedent = max(min(indents, default=0) - _MAX_INDENT, 0)
    if is_truncated_above:
        yield None
    for line_number in line_numbers:
        yield _FittedLine(lines.get(line_number, ""), line_number, labels, dedent, width)
    if is_truncated_below:
        yield None


def _assign_brackets(labels: list[_Label]) -> dict[_Label, int]:
    """Return the margin column of the vertical bracket of each multi-line label."""
    brackets: dict[_Label, int] = {}
    multiline = (label for label in labels if label.is_multiline)
    for label in sorted(multiline, key=lambda label: (label.span.start, -label.span.end.line)):
        line = label.span.start.line
        used_columns = (column for other, column in brackets.items() if other.span.end.line >= line)
        brackets.setdefault(label, max(used_columns, default=-1) + 1)
    return brackets


def _select_lines(
    lines: dict[int, str], labels: list[_Label], context: bool
) -> tuple[list[int], bool, bool]:
    """Return the line numbers to display, and whether context is omitted above and below them."""
    line_numbers: set[int] = set()
    context_bounds: list[int] = []
    for span, *_ in labels:
        first, last = span.start.line, span.end.line
        candidates = [
            *range(first, min(first + _LINES_AFTER_START, last) + 1),
            max(last - 1, first),
        ]
        if context and span.context:
            context_bounds += [span.context[0], span.context[-1]]
            candidates += [
                line_number
                for distance in range(1, _CONTEXT_LINES + 1)
                for line_number in (first - distance, last + distance)
                if line_number in span.context
            ]
        line_numbers.update((first, last), lines.keys() & candidates)
    line_numbers |= {
        line_number + 1
        for line_number in line_numbers
        if line_number + 2 in line_numbers and line_number + 1 in lines
    }
    selected = sorted(line_numbers)
    if not context_bounds:
        return selected, False, False
    return selected, min(context_bounds) < selected[0], max(context_bounds) > selected[-1]


class _FittedLine:
    """A source line truncated to `max_width`. `cells` maps each span boundary to its cell."""

    def __init__(
        self, text: str, line_number: int, labels: list[_Label], dedent: int, max_width: int
    ):
        self.line_number = line_number
        edges = [edge for label in labels for edge in (label.span.start, label.span.end)]
        offsets = [
            0,
            *sorted({edge.offset for edge in edges if edge.line == line_number}),
            len(text),
        ]
        segments = [_to_display_text(text[start:end]) for start, end in pairwise(offsets)]
        segments[0] = segments[0][min(dedent, _get_indent_length(segments[0])) :]
        segments = _truncate_segments(segments, min(max_width, _MAX_SOURCE_WIDTH))
        self.cells = dict(zip(offsets[1:], accumulate(map(cell_len, segments)), strict=True))
        self.indent_cells = _get_indent_length("".join(segments))
        primary = [label.span for label in labels if label.style == "primary"]
        self.pieces = [
            (
                segment,
                "marked" * any(span.start <= (line_number, offset) < span.end for span in primary),
            )
            for segment, offset in zip(segments, offsets, strict=False)
            if segment
        ]


def _truncate_segments(segments: list[str], max_width: int) -> list[str]:
    """Truncate a line's `segments`, split at span boundaries, keeping every boundary visible."""
    *leading, last = segments
    leading_width = sum(map(cell_len, leading))
    if leading and leading_width >= max_width:
        sizes = [cell_len(segment) for segment in segments]
        max_segment_width = next(
            (
                limit
                for limit in range(max_width, 1, -1)
                if sum(min(size, limit) for size in sizes) <= max_width
            ),
            1,
        )
        leading = (
            [truncate_to_width(leading[0][::-1], max_segment_width)[::-1]]
            + [
                segment
                if cell_len(segment) <= max_segment_width
                else truncate_to_width(segment, max_segment_width - max_segment_width // 2)
                # Drops the second ellipsis.
                + truncate_to_width(segment[::-1], max_segment_width // 2 + 1)[-2::-1]
                for segment in leading[1:]
            ]
        )
        leading_width = sum(map(cell_len, leading))
    return [*leading, truncate_to_width(last.rstrip(), max_width - leading_width)]


class _Canvas:
    """A grid of styled cells, in which a later write overwrites an earlier one."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[int, tuple[str, str]]] = {}

    def write(self, row: int, cell: int, text: str, style: str) -> None:
        """Write `text` starting at `cell` of `row`. It must not be overwritten afterwards."""
        cells = self._rows.setdefault(row, {})
        cells.update(dict.fromkeys(range(cell, cell + cell_len(text)), ("", style)))
        if text:
            cells[cell] = cells.get(cell, ("",))[0] + text, style

    def fill(self, rows: Iterable[int], cells: Iterable[int], character: str, style: str) -> None:
        styled_cells = dict.fromkeys(cells, (character, style))
        for row in rows:
            self._rows.setdefault(row, {}).update(styled_cells)

    def get_pieces(self, row: int, length: int = 0) -> tuple[tuple[str, str], ...]:
        """Return `row`, padded to `length` cells, as `(text, style)` pairs."""
        cells = self._rows.get(row, {})
        row_cells = [
            cells.get(index, (" ", "")) for index in range(max(max(cells, default=-1) + 1, length))
        ]
        return tuple(
            ("".join(text for text, _ in group), style)
            for style, group in groupby(row_cells, itemgetter(1))
        )


@attrs.define
class _Underline:
    """One span's underline on one line. `bracket` is the margin column that it connects to."""

    start: int
    end: int
    text: str
    style: str
    bracket: int | None = None
    opens: bool = False
    row: int = 1
    """The canvas row of the horizontal connector to `bracket`."""


def _annotate_line(
    line: _FittedLine,
    canvas: _Canvas,
    labels: list[_Label],
    brackets: dict[_Label, int],
    margin: int,
    width: int,
) -> list[tuple[tuple[str, str], ...]]:
    """Return the rows for `line`: its source, its carets, and the labels below them."""
    underlines = list(_iter_underlines(line, labels, brackets, margin))
    if (
        len(underlines) == 1
        and underlines[0].opens
        and underlines[0].start <= margin + line.indent_cells
    ):
        underline = underlines.pop()  # A span that starts at the indentation needs no extra row.
        canvas.fill([0], [underline.bracket or 0], "/", underline.style)
    underlines.sort(key=lambda underline: (-underline.start, underline.end))
    texts = _lay_out_labels(underlines, width)
    height = max(
        [
            1 + bool(underlines),
            *(underline.row + 1 for underline in underlines),
            *(row + 1 for row, *_ in texts),
        ]
    )

    for underline in underlines:
        if underline.bracket is not None:
            canvas.fill(
                [underline.row], range(underline.bracket + 1, underline.start), "_", underline.style
            )
    for label, column in brackets.items():
        if label.span.start.line < line.line_number < label.span.end.line:
            canvas.fill(range(1, height), [column], "|", label.style)
    for underline in underlines:
        if underline.bracket is not None:
            rows = (
                range(underline.row + 1, height) if underline.opens else range(1, underline.row + 1)
            )
            canvas.fill(rows, [underline.bracket], "|", underline.style)
            canvas.fill(range(2, underline.row + 1), [underline.start], "|", underline.style)
    for row, _, _, owner in texts:
        top = min(other[0] for other in texts if other[3] is owner)
        canvas.fill(range(2, min(row, top)), [owner.start], "|", owner.style)
    # Render short spans over long ones, and a primary span over an equal secondary one.
    for underline in sorted(
        underlines,
        key=lambda underline: (underline.start - underline.end, underline.style == "primary"),
    ):
        canvas.fill(
            [1],
            range(underline.start, underline.end),
            _UNDERLINE_CHARACTERS[underline.style],
            underline.style,
        )
    for row, cell, text, owner in texts:
        canvas.write(row, cell, text, owner.style)
    source = (*canvas.get_pieces(0, margin), *line.pieces)
    return [source, *(canvas.get_pieces(row) for row in range(1, height))]


def _iter_underlines(
    line: _FittedLine, labels: list[_Label], brackets: dict[_Label, int], margin: int
) -> Iterator[_Underline]:
    for label in dict.fromkeys(labels):
        (first, start), (last, end) = label.span.start, label.span.end
        text = truncate_to_width(label.text.strip(), _MAX_LABEL_LENGTH)
        if first == last == line.line_number:
            cell = margin + line.cells[start]
            yield _Underline(cell, max(margin + line.cells[end], cell + 1), text, label.style)
        elif first == line.line_number:
            cell = margin + line.cells[start]
            yield _Underline(cell, cell + 1, "", label.style, brackets[label], opens=True)
        elif last == line.line_number:
            cell = margin + max(line.cells[end] - 1, 0)
            yield _Underline(cell, cell + 1, text, label.style, brackets[label])


def _lay_out_labels(
    underlines: list[_Underline], width: int
) -> list[tuple[int, int, str, _Underline]]:
    """Return the row, cell, text and underline of each label line.

    `underlines` must be sorted from right to left.
    """
    texts: list[tuple[int, int, str, _Underline]] = []
    open_row: int | None = 1  # The row that the next label may share, if it ends before `limit`.
    free_row, limit, has_connector = 2, width + 2, False
    for underline in underlines:
        if underline.bracket is not None and (has_connector or free_row > 2):
            underline.row, free_row, open_row = free_row, free_row + 1, None
        if underline.text:
            lines = [_to_display_text(line) for line in split_lines(underline.text)]
            is_covered = any(
                other.start <= underline.start and other.end > underline.end for other in underlines
            )
            cell = underline.end + 1 if open_row == 1 else underline.start
            fits = len(lines) == 1 and max(cell, underline.end) + cell_len(lines[0]) + 2 <= limit
            if open_row is not None and fits and not (open_row == 1 and is_covered):
                texts.append((open_row, cell, lines[0], underline))
            else:
                is_leftmost = (
                    underline is underlines[-1] and not has_connector and underline.bracket is None
                )
                needed = min(max(map(cell_len, lines)), _MIN_LABEL_WIDTH, width // 2)
                cell = (
                    min(underline.start, max(width - needed, 0)) if is_leftmost else underline.start
                )
                rows = [row for line in lines for row in _wrap_text(line, max(width - cell, 10))]
                first = max(free_row, 3)
                texts += [(row, cell, text, underline) for row, text in enumerate(rows, first)]
                free_row = first + len(rows)
                open_row = first if len(rows) == 1 and cell == underline.start else None
        if underline.bracket is not None:
            has_connector = True
            open_row = None
        limit = underline.start
    return texts


def _wrap_text(text: str, max_width: int) -> list[str]:
    if cell_len(text) <= max_width:
        return [text]
    return [chunk for row in textwrap.wrap(text, max_width) for chunk in chop_cells(row, max_width)]


def _create_edit_label(span: SourceSpan, text: str) -> _Label:
    """Return the label that replaces `span` with `text`, reduced to an insertion if possible."""
    (line, start), (last, end) = span.start, span.end
    old = dict(span.lines).get(line, "")[start:end]
    prefix_length = _get_common_prefix_length(old, text)
    if line != last or len(text) <= len(old) or not text.endswith(old[prefix_length:]):
        return _Label(span, text, "added")
    insertion_point = SpanEdge(line, start + prefix_length)
    return _Label(
        span._replace(start=insertion_point, end=insertion_point),
        text[prefix_length:][: len(text) - len(old)],
        "added",
    )


def _get_common_prefix_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def _build_edit_rows(edits: list[_Label], width: int) -> Iterator[Row]:
    """Yield the rows for `edits`, which are in file order. Edits on the same line form one hunk."""
    hunks: list[list[_Label]] = []
    for edit in edits:
        if hunks and edit.span.start.line <= hunks[-1][-1].span.end.line:
            hunks[-1].append(edit)
        else:
            hunks.append([edit])
    shift, previous_end = 0, None
    for hunk in hunks:
        lines = {line_number: text for edit in hunk for line_number, text in edit.span.lines}
        first, last = hunk[0].span.start.line, max(edit.span.end.line for edit in hunk)
        if previous_end is not None and first > previous_end + 1:
            yield Row(None, "...")
        new_lines, added = _apply_hunk(hunk, lines, first + shift)
        if len(new_lines) == 1 and all(edit.span.start == edit.span.end for edit in hunk):
            yield from _build_rows({first + shift: new_lines[0]}, added, width, context=False)
        else:
            yield from _build_diff_rows(lines, range(first, last + 1), new_lines, shift, width)
        shift, previous_end = shift + len(new_lines) - (last - first + 1), last


def _apply_hunk(
    hunk: list[_Label], lines: dict[int, str], line_number: int
) -> tuple[list[str], list[_Label]]:
    """Return the lines after applying `hunk`, and labels for the inserted text.

    The labels are valid only if the result is a single line.
    """
    text, cursor, added = "", SpanEdge(hunk[0].span.start.line, 0), []
    for span, inserted, style in hunk:
        text += lines.get(span.start.line, "")[cursor.offset : span.start.offset]
        start, end = SpanEdge(line_number, len(text)), SpanEdge(line_number, len(text + inserted))
        added.append(_Label(SourceSpan(start, end, ()), "", style))
        text, cursor = text + inserted, max(cursor, span.end)
    return split_lines(text + lines.get(cursor.line, "")[cursor.offset :] + "\n"), added


def _build_diff_rows(
    lines: dict[int, str], old: range, new: list[str], shift: int, width: int
) -> Iterator[Row]:
    """Yield `-` rows for the line numbers `old` and `+` rows for `new`, except unchanged lines."""
    while old and new and lines.get(old[-1], "") == new[-1]:
        old, new = old[:-1], new[:-1]
    while old and new and lines.get(old[0]) == new[0]:
        old, new = old[1:], new[1:]
    removed = [
        (line_number, lines[line_number])
        for line_number in old[:_MAX_CHANGED_LINES]
        if line_number in lines
    ]
    added = list(enumerate(new[:_MAX_CHANGED_LINES], old.start + shift))
    is_one_edit = len(removed) == len(old) == len(new) == 1
    prefix_length = _get_common_prefix_length(removed[0][1], new[0]) if is_one_edit else 0
    for sign, style, rows, count in (
        ("-", "removed", removed, len(old)),
        ("+", "added", added, len(new)),
    ):
        for line_number, text in rows:
            segments = [
                _to_display_text(text[:prefix_length]),
                _to_display_text(text[prefix_length:]),
            ]
            max_width = min(width, _MAX_SOURCE_WIDTH)
            if cell_len("".join(segments)) > max_width:  # Keep the edit visible.
                segments[0] = truncate_to_width(segments[0][::-1], max_width // 2)[::-1]
            yield Row(
                line_number, sign, ((truncate_to_width("".join(segments), max_width), style),)
            )
        if len(rows) < count:
            yield Row(None, "...")


def _to_display_text(text: str) -> str:
    if len(text) > 4 * _MAX_LABEL_LENGTH:  # Only both ends can be displayed, and escaping is slow.
        text = f"{text[: 2 * _MAX_LABEL_LENGTH]}…{text[-2 * _MAX_LABEL_LENGTH :]}"
    return escape_controls(text.replace("\t", "    "))


def _get_indent_length(text: str) -> int:
    return len(text) - len(text.lstrip(" \t"))
