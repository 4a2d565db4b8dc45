"""Rendering of one result in rustc's style: a header, labelled source excerpts, then notes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from operator import eq

from diagnostics.render.cells import cell_len
from diagnostics.render.formatting import (
    UNLIMITED_WIDTH,
    Line,
    format_breadcrumbs,
    format_count,
    get_level_label,
    strip_styles,
)
from diagnostics.render.model.brief import abbreviate_details
from diagnostics.render.model.excerpts import (
    Excerpt,
    lay_out_excerpts,
    lay_out_suggestion,
    truncate_to_width,
)
from diagnostics.render.model.locations import ResolvedLocation
from diagnostics.render.model.messages import Block, classify_diff_line, read_blocks
from diagnostics.render.model.results import ExecutionPath, ExecutionStep, Result, Suggestion
from diagnostics.render.model.runs import ToolNotification
from diagnostics.render.safe_text import escape_controls, split_escaped_lines
from diagnostics.render.terminal.lines import wrap_line
from diagnostics.sarif.markdown import REPRODUCER_HINT

_MAX_BRIEF_LINE_LENGTH = 400
_MAX_BRIEF_LABELS = 10
_MAX_BRIEF_NOTES = 12
_MAX_BRIEF_STEPS = 8
_MAX_BRIEF_FIXES = 3
_MAX_BRIEF_EXCEPTION_LINES = 4
_MAX_FRAMES = 12
_MIN_GUTTER_WIDTH = 2
_OTHER_FILE_ARROW = "+->"  # rustc uses `:::`, but GitHub Actions parses `::` as a command.
_HANGING_INDENT: Line = [("  ", "")]
# A built-in hint names a Python parameter, and then its flag in this form.
_COMMAND_LINE_ALTERNATIVE = re.compile(r" \(`diagnostics run --[\w-]+`\)")


def render_result_lines(
    result: Result, width: int, verbose: bool, *, mentions_flags: bool = True
) -> Iterator[Line]:
    """Yield the lines of `result`, wrapped to `width`.

    `mentions_flags` is false inside a host compiler, whose users do not run our command.
    """
    renderer = ResultRenderer(result, width, verbose, mentions_flags=mentions_flags)
    yield from wrap_line(_render_header(result, verbose), width, later_margin=_HANGING_INDENT)
    yield from renderer.render_source()
    yield from renderer.render_details()
    yield from renderer.render_attachments()


def render_notification(
    notification: ToolNotification,
    prefix: str,
    width: int,
    verbose: bool,
    *,
    mentions_flags: bool = True,
) -> Iterator[Line]:
    """Yield `notification` with `prefix` before its text, then its locations and exception."""
    level = notification.level
    first_line, *remaining_lines = split_escaped_lines(notification.text) or [""]
    style = "strong" if level == "error" else ""
    line = [(get_level_label(level), level), (f": {prefix}: {first_line}", style)]
    yield from wrap_line(line, width, later_margin=_HANGING_INDENT)
    for text in remaining_lines:
        yield from wrap_line([(text, "")], width, _HANGING_INDENT)
    renderer = _GutterRenderer(width, level, notification.locations, mentions_flags)
    for location in notification.locations:
        yield from renderer.render_location(
            location, location.function and f"in {location.function}"
        )
    lines = notification.exception[: None if verbose else _MAX_BRIEF_EXCEPTION_LINES]
    yield from renderer.render_message_blocks([Block("code", lines)] if lines else [])
    yield from renderer.render_omission(len(notification.exception) - len(lines), "line")


def render_blocks(blocks: Iterable[Block], margin: Line, width: int) -> Iterator[Line]:
    """Yield `blocks` with `margin` before each line. Code is not wrapped, so it can be copied."""
    for block in blocks:
        indent = [*margin, ("  " * block.depth, "")]
        for text in block.lines:
            if not text:
                yield [*margin[:-1], (margin[-1][0].rstrip(), margin[-1][1])]
            elif block.kind in ("heading", "text"):
                style = "strong" if block.kind == "heading" else ""
                yield from wrap_line([(text, style)], width, indent)
            else:
                yield [*indent, (text, classify_diff_line(text) if block.kind == "diff" else "")]


def _render_header(result: Result, verbose: bool) -> Line:
    label = result.label + (f"[{result.rule_id}]" if result.rule_id else "")
    name = f" {result.rule_name}" if result.rule_name else ""
    headline = (
        result.headline if verbose else truncate_to_width(result.headline, _MAX_BRIEF_LINE_LENGTH)
    )
    header = [(label, result.level), (f"{name}: {headline}", "strong")]
    if result.occurrences > 1:
        header.append((f" (×{result.occurrences:,})", "quiet"))
    return header


def _elide_common_prefixes(diff: Sequence[str], width: int) -> Iterator[str]:
    """Yield the lines of `diff`, eliding most of a long prefix shared with an opposite line.

    Otherwise a removed line and its replacement would be identical once truncated to `width`.
    """
    for line in diff:
        counterparts = (other[1:] for other in diff if {other[:1], line[:1]} == {"+", "-"})
        matches = (map(eq, line[1:], other, strict=False) for other in counterparts)
        prefix_length = max((sum(takewhile(bool, match)) for match in matches), default=0)
        if cell_len(line) > width and cell_len(line[:prefix_length]) > width * 3 // 4:
            yield f"{line[: width // 4]}…{line[prefix_length - width // 4 :]}"
        else:
            yield line


def _remove_command_line_alternatives(block: Block) -> Block:
    if block.kind != "text":
        return block
    return block._replace(lines=[_COMMAND_LINE_ALTERNATIVE.sub("", line) for line in block.lines])


class _GutterRenderer:
    """Renders lines with a common gutter, wide enough for the line numbers of `locations`."""

    def __init__(
        self, width: int, level: str, locations: Iterable[ResolvedLocation], mentions_flags: bool
    ) -> None:
        self._mentions_flags = mentions_flags
        spans = [location.span for location in locations if location.span]
        max_line = max((max(span.end.line, span.context.stop - 1) for span in spans), default=0)
        self._gutter_width = max(len(str(max_line)), _MIN_GUTTER_WIDTH)
        self._margin = " " * (self._gutter_width + 1)
        self._width = width
        self._content_width = width - self._gutter_width - 3
        self._styles = {"primary": level, "secondary": "gutter", "marked": ""}

    def render_location(self, location: ResolvedLocation, detail: str) -> Iterator[Line]:
        """Yield the `-->` line of `location` with `detail`, then its source excerpt or message."""
        yield from self._render_arrow("-->", location.position, detail)
        for excerpt in lay_out_excerpts([location], width=self._content_width):
            yield from self._render_excerpt(excerpt)
        if location.message and not location.span:
            yield from self._render_footer("note", location.message)

    def render_message_blocks(self, blocks: Sequence[Block]) -> Iterator[Line]:
        if not self._mentions_flags:
            blocks = [_remove_command_line_alternatives(block) for block in blocks]
        if blocks:
            yield self._render_empty_gutter()
            yield from render_blocks(blocks, [(self._margin + "| ", "gutter")], self._width)

    def render_omission(self, count: int, noun: str) -> Iterator[Line]:
        """Yield a note that `count` more of `noun` are omitted, unless `count` is 0 or less."""
        if count > 0:
            yield from self._render_footer("", self._format_omission(count, noun), "quiet")

    def _format_omission(self, count: int, noun: str) -> str:
        return format_count(count, f"more {noun}") + (" with -v" if self._mentions_flags else "")

    def _render_empty_gutter(self) -> Line:
        return [(self._margin + "|", "gutter")]

    def _render_arrow(self, arrow: str, location: str, detail: str) -> Iterator[Line]:
        """Yield `arrow`, `location` and `detail`. `location` is not wrapped, to stay clickable."""
        prefix: Line = [(" " * self._gutter_width + arrow + " ", "gutter")]
        indent: Line = [(" " * (self._gutter_width + 4), "")]
        full_line = [*prefix, (location, ""), (f"  {detail}" if detail else "", "changed")]
        if location and cell_len(escape_controls(strip_styles(full_line))) <= self._width:
            yield full_line
            return
        if location:
            yield [*prefix, (location, "")]
        if detail:
            yield from wrap_line(
                [(detail, "changed")], self._width, indent if location else prefix, indent
            )

    def _render_excerpt(self, excerpt: Excerpt) -> Iterator[Line]:
        yield self._render_empty_gutter()
        for line_number, sign, segments in excerpt.rows:
            style = {"+": "added", "-": "removed"}.get(sign, "gutter")
            if sign == "...":
                line = [(sign.ljust(self._gutter_width + 2), style)]
            else:
                line = [(f"{line_number or '':>{self._gutter_width}} ", "gutter"), (sign, style)]
            if any(text.strip() for text, _ in segments):
                line += [
                    (" ", ""),
                    *((text, self._styles.get(role, role)) for text, role in segments),
                ]
            yield [*line[:-1], (line[-1][0].rstrip(), line[-1][1])]

    def _render_footer(
        self, label: str, text: str, style: str = "", depth: int = 0
    ) -> Iterator[Line]:
        """Yield `= label: text`, wrapped and indented by `depth` levels."""
        indent = self._margin + "  " * depth
        first_margin, later_margin = [(indent + "= ", "gutter")], [(indent + "  ", "")]
        for index, text_line in enumerate(split_escaped_lines(text.strip("\n")) or [""]):
            line = [(f"{label}: " if label and not index else "", "strong"), (text_line, style)]
            yield from wrap_line(
                line, self._width, later_margin if index else first_margin, later_margin
            )


class ResultRenderer(_GutterRenderer):
    """Renders the parts of a result below its header, for the terminal and for Markdown."""

    def __init__(
        self, result: Result, width: int, verbose: bool, *, mentions_flags: bool = True
    ) -> None:
        self._result = result
        self._verbose = verbose
        self._location = result.location
        self._related = result.related_locations
        self._fixes = result.fixes
        self._flows = result.flows
        edit_locations = (location for fix in self._fixes for location, _ in fix.edits)
        step_locations = (step.location for flow in self._flows for step in flow.steps if verbose)
        super().__init__(
            width,
            result.level,
            [self._location, *self._related, *edit_locations, *step_locations],
            mentions_flags,
        )

    def render_source(self) -> Iterator[Line]:
        """Yield the location, the labelled source excerpts and the other related locations."""
        location = self._location
        labels = [related for related in self._related if related.is_label]
        notes = [related for related in self._related if not related.is_label]
        displayed_labels = self._limit_items(labels, _MAX_BRIEF_LABELS)
        displayed_notes = self._limit_items(notes, _MAX_BRIEF_NOTES)
        yield from self._render_arrow("-->", location.position, self._format_logical_location())
        excerpts = lay_out_excerpts(
            [location], displayed_labels, width=self._content_width, context=self._verbose
        )
        for index, excerpt in enumerate(excerpts):
            if index or not location.span:
                yield from [self._render_empty_gutter()] * bool(index)
                yield from self._render_arrow(_OTHER_FILE_ARROW, excerpt.position, "")
            yield from self._render_excerpt(excerpt)
        if location.message and not location.span:
            yield from self._render_footer("note", location.message)
        min_nesting = min((note.nesting for note in notes if note.nesting is not None), default=0)
        for previous, note in pairwise([location, *displayed_notes]):
            depth = 0 if note.nesting is None else note.nesting - min_nesting
            yield from self._render_note(
                note, depth, has_new_location=note.position != previous.position
            )
        omitted_count = len(self._related) - len(displayed_labels) - len(displayed_notes)
        yield from self.render_omission(omitted_count, "related location")

    def render_details(self) -> Iterator[Line]:
        """Yield the message below the headline, abridged unless verbose."""
        if self._verbose:
            yield from self.render_message_blocks(read_blocks(self._result.details))
            return
        blocks, omitted_count = abbreviate_details(self._result)
        yield from self.render_message_blocks([self._truncate_block(block) for block in blocks])
        yield from self.render_omission(omitted_count, "line")

    def render_attachments(self) -> Iterator[Line]:
        """Yield the code flows, stacks, properties, help lines and fixes."""
        result, flows = self._result, self._flows
        for flow in self._limit_items(flows, 1):
            yield from self._render_code_flow(flow)
        yield from self.render_omission(len(flows) - len(self._limit_items(flows, 1)), "code flow")
        if self._verbose:
            stacks = result.stacks
            if stacks and not any(block.is_traceback for block in read_blocks(result.details)):
                for stack in stacks:
                    yield from self._render_stack(stack)
            for name, value in result.properties.items():
                yield from self._render_footer(name, value)
            if tags := result.tags:
                yield from self._render_footer("tags", ", ".join(tags))
            if help_uri := result.rule.get("helpUri"):
                yield [(self._margin + "= ", "gutter"), ("help: ", "strong"), (help_uri, "")]
        for name, text in result.facts:
            if self._mentions_flags or text != REPRODUCER_HINT:
                yield from self._render_footer(name, text)
        for fix in self._limit_items(self._fixes, _MAX_BRIEF_FIXES):
            yield from self._render_fix(fix)
        yield from self.render_omission(
            0 if self._verbose else len(self._fixes) - _MAX_BRIEF_FIXES, "fix"
        )

    def _limit_items[Item](self, items: list[Item], max_count: int) -> list[Item]:
        return items if self._verbose else items[:max_count]

    def _format_logical_location(self) -> str:
        """Return the enclosing pass, node or function, and the run's label if there is one."""
        result = self._result
        scope = format_breadcrumbs(result.pass_names, result.node) or self._location.function
        components = (scope and f"in {scope}", result.run_label and f"({result.run_label})")
        return " ".join(filter(None, components))

    def _render_note(
        self, note: ResolvedLocation, depth: int, has_new_location: bool
    ) -> Iterator[Line]:
        """Yield a related location, with its position and source if `has_new_location`."""
        message = note.message or note.function
        components = (note.position if has_new_location or not message else "", message)
        yield from self._render_footer("note", ": ".join(filter(None, components)), depth=depth)
        if has_new_location and (self._verbose or not note.is_in_ir):
            yield from self._render_unlabelled_source(note, 2 * depth + 2)

    def _render_unlabelled_source(self, location: ResolvedLocation, indent: int) -> Iterator[Line]:
        margin = self._margin + " " * indent
        for excerpt in lay_out_excerpts(
            (), [location._replace(message="")], width=self._content_width - len(margin)
        ):
            _, *rows = self._render_excerpt(excerpt)
            yield from ([(margin, ""), *row] for row in rows)

    def _truncate_block(self, block: Block) -> Block:
        is_wrapped = block.kind == "text" or self._width == UNLIMITED_WIDTH
        max_length = _MAX_BRIEF_LINE_LENGTH if is_wrapped else self._content_width - 2 * block.depth
        lines = (
            _elide_common_prefixes(block.lines, max_length) if block.kind == "diff" else block.lines
        )
        return block._replace(lines=[truncate_to_width(text, max_length) for text in lines])

    def _render_code_flow(self, flow: ExecutionPath) -> Iterator[Line]:
        """Yield the steps of `flow`, numbered because their messages refer to step numbers."""
        yield from self._render_footer("", flow.title, "strong")
        steps = list(enumerate(flow.steps, 1))
        omitted_count = 0 if self._verbose else len(steps) - _MAX_BRIEF_STEPS
        half = _MAX_BRIEF_STEPS // 2
        for step_number, step in steps[:half] if omitted_count > 1 else steps:
            yield from self._render_step(step, f"({step_number}) ")
            if self._verbose:
                yield from self._render_unlabelled_source(
                    step.location, 8 + 2 * (step.location.nesting or 0)
                )
        if omitted_count > 1:
            yield [(f"{self._margin}    … {self._format_omission(omitted_count, 'step')}", "quiet")]
            for step_number, step in steps[-half:]:
                yield from self._render_step(step, f"({step_number}) ")

    def _render_stack(self, stack: ExecutionPath) -> Iterator[Line]:
        yield from self._render_footer("", stack.title, "strong")
        for frame in stack.steps[:_MAX_FRAMES]:
            yield from self._render_step(frame)
        if (omitted_count := len(stack.steps) - _MAX_FRAMES) > 0:
            yield [(f"{self._margin}    … {format_count(omitted_count, 'outer frame')}", "quiet")]

    def _render_step(self, step: ExecutionStep, prefix: str = "") -> Iterator[Line]:
        location = step.location
        state = ", ".join(f"{name}={value}" for name, value in step.state)
        function = location.function and f"in {location.function}"
        fields = (
            location.position,
            step.module,
            function,
            " ".join(location.message.split("\n")),
            state,
        )
        margin = self._margin + "    " + "  " * (location.nesting or 0)
        line = [("  ".join(filter(None, fields)), "")]
        later_margin = [(margin + " " * max(len(prefix), 2), "")]
        yield from wrap_line(line, self._width, [(margin + prefix, "gutter")], later_margin)

    def _render_fix(self, fix: Suggestion) -> Iterator[Line]:
        """Yield the description of `fix` and the source after its edits, or a list of the edits."""
        yield from self._render_footer("fix", fix.description)
        excerpts = lay_out_suggestion(fix, self._content_width)
        edits_other_file = any(location.path != self._location.path for location, _ in fix.edits)
        for excerpt in excerpts:
            yield from self._render_arrow(
                _OTHER_FILE_ARROW, excerpt.position if edits_other_file else "", ""
            )
            yield from self._render_excerpt(excerpt)
        if not excerpts:  # The source text is unavailable.
            for location, text in self._limit_items(list(fix.edits), _MAX_BRIEF_FIXES):
                description = f"replace with {text!r}" if text else "delete"
                if not self._verbose:
                    description = truncate_to_width(description, _MAX_BRIEF_LINE_LENGTH)
                yield from self._render_footer("", f"{location.position}: {description}", depth=1)
            yield from self.render_omission(
                0 if self._verbose else len(fix.edits) - _MAX_BRIEF_FIXES, "edit"
            )
