"""The hook that stores snapshots of the IR around a pass, and logs their diff."""

from collections.abc import Callable, Sequence
from logging import DEBUG, ERROR
from typing import override

from diagnostics.core import ir_diff
from diagnostics.core.diagnostic import Diagnostic, add_diff
from diagnostics.core.hooks import Hook
from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.passes import Pass
from diagnostics.core.text import (
    MAX_TEXT_BYTES,
    truncate_middle,
)
from diagnostics.rules.builtin import CALLBACK_FAILED, CHANGED_OUTPUTS
from diagnostics.sarif.regions import split_lines

LineFinder = Callable[[Sequence[str], str], int | None]


class IrPrinter(Hook):
    """Stores snapshots of `ir()` and logs their diff: at DEBUG, or if the pass fails.

    At other verbosities the input IR is available only with reproducers; without it there is no
    diff. `find_line` locates an error message in the IR, and takes precedence over the first
    changed line.
    """

    def __init__(self, ir: Callable[[], str], find_line: LineFinder | None = None) -> None:
        self._ir = ir
        self._find_line = find_line
        self._input_text: str | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        needs_input = pass_.diagnostic.isEnabledFor(DEBUG) or pass_.recorder.options.reproducers
        self._input_text = self._get_ir_text(pass_) if needs_input else None

    @override
    def after_pass(self, pass_: Pass) -> None:
        pass_.ir = self._compare_ir(pass_, has_raised=False)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        pass_.ir = self._compare_ir(pass_, has_raised=True)

    def _compare_ir(self, pass_: Pass, has_raised: bool) -> ir_diff.IrChange | None:
        """Log the diff and return the snapshots, or None if neither is needed for `pass_`."""
        before, self._input_text, error_message = self._input_text, None, pass_.error_message
        is_failing_pass = error_message is not None and pass_.diagnostic in pass_.results
        if not (is_failing_pass or pass_.diagnostic.isEnabledFor(DEBUG)):
            before = None
        if before is None and error_message is None:
            return None
        after = self._get_ir_text(pass_)
        snapshots = pass_.recorder.snapshots
        masked_before = ir_diff.mask_credentials(before, snapshots) if before else ""
        input_snapshot = None if before is None else _store_snapshot(pass_, masked_before)
        if after is None:
            return ir_diff.IrChange(input_snapshot, None, None)
        changed = None if before is None else before != after
        masked_after = ir_diff.mask_credentials(after, snapshots)
        line = None
        if before is not None and changed:
            level = ERROR if is_failing_pass else DEBUG
            line = _log_diff(
                pass_.diagnostic, level, (before, after), (masked_before, masked_after)
            )
        # The message for a changed output has only values, and no names from the IR.
        refers_to_ir = error_message is not None and pass_.diagnostic.rule is not CHANGED_OUTPUTS
        if error_message and refers_to_ir and (self._find_line is not None or line is None):
            find_line = self._find_line or ir_diff.find_mentioned_line
            line = find_line(split_lines(after), error_message) or line
        is_main_location = not has_raised and (refers_to_ir or line is not None)
        if changed is False and line is None:
            return ir_diff.IrChange(
                input_snapshot, input_snapshot, changed, is_main_location=is_main_location
            )
        after, line = _truncate_around_line(masked_after, line or 1)
        return ir_diff.IrChange(
            input_snapshot, _store_snapshot(pass_, after), changed, line, is_main_location
        )

    def _get_ir_text(self, pass_: Pass) -> str | None:
        with ExceptionGuard(pass_.recorder.notify, CALLBACK_FAILED, "The ir() callback of a pass"):
            return str(self._ir())
        return None


def _store_snapshot(pass_: Pass, text: str) -> ir_diff.IrSnapshot:
    return ir_diff.take_snapshot(truncate_middle(text), pass_.recorder.snapshots)


def _truncate_around_line(text: str, line: int) -> tuple[str, int]:
    """Truncate `text` to the size limit but preserve `line`. Return it and the new line number."""
    if line == 1 or truncate_middle(text) is text:
        return text, line
    lines = split_lines(text)
    halves = lines[: line - 1], lines[line - 1 :]
    above, remaining = (
        truncate_middle("\n".join(half), MAX_TEXT_BYTES // 2 - 1) for half in halves
    )
    return f"{above}\n{remaining}", above.count("\n") + 2


def _log_diff(
    diagnostic: Diagnostic, level: int, texts: tuple[str, str], masked_texts: tuple[str, str]
) -> int:
    """Log the diff of `old` and `new`, and return the number of the first changed line."""
    old, new = map(split_lines, texts)
    changes = ir_diff.find_changes(old, new)
    if masked_texts != texts:
        old, new = map(split_lines, masked_texts)
    with diagnostic.log_section(level, "IR diff"):
        if changes:
            add_diff(diagnostic, level, ir_diff.format_unified_diff(old, new, changes))
        else:
            diagnostic.log(level, "Only the line breaks changed.")
    return max(1, min(changes[0].new_start + 1, len(new))) if changes else 1
