"""The IR as text: snapshots, diffs, and the line that an error message refers to.

The diff takes linear time. `difflib` takes minutes on a large IR with many changes.
"""

import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diagnostics.credentials import redact

CONTEXT_LINES = 2
MAX_DIFF_LINES = 1000

_TOKEN = r"\w+"
# `n61` or `conv_out`, or anything in quotes.
_NAME = r"\b[^\W\d]\w*[\d_]\w*|(?<=['\"`%])\w+"
_MAX_NAME_FREQUENCY = 8
_MULTILINE_STRING_MARKERS = ('"""', "'''", "\\\n")


class IrSnapshot(NamedTuple):
    """The compressed text of an IR, and the content-addressed name of its file."""

    file_name: str
    compressed: bytes

    def decompress(self) -> bytes:
        return zlib.decompress(self.compressed)


class IrChange(NamedTuple):
    """The effect of a pass on the IR. `line` is the line of `after` that a result points to."""

    before: IrSnapshot | None
    after: IrSnapshot | None
    changed: bool | None
    line: int = 1
    is_main_location: bool = False


def get_snapshot_file_name(data: bytes) -> str:
    import hashlib  # It loads OpenSSL, and most runs take no snapshot.

    return f"{hashlib.sha256(data).hexdigest()[:16]}.ir"


def take_snapshot(text: str, cache: dict[str, IrSnapshot]) -> IrSnapshot:
    """Return the snapshot of `text`. Equal texts share one entry of `cache`."""
    data = _encode_text(text)
    name = get_snapshot_file_name(data)
    return cache.get(name) or cache.setdefault(name, IrSnapshot(name, zlib.compress(data, 1)))


def mask_credentials(text: str, snapshots: dict[str, IrSnapshot]) -> str:
    """Return `text` with asterisks for its credentials, so that lines and columns stay valid.

    A text that is in `snapshots` has been masked already, and is not scanned again. That is the
    usual case for the input of a pass, which is the output of the previous pass.
    """
    if get_snapshot_file_name(_encode_text(text)) in snapshots:
        return text
    # `redact` rejects a line without a keyword quickly, but a large IR has a keyword somewhere.
    has_multiline_string = any(marker in text for marker in _MULTILINE_STRING_MARKERS)
    chunks = [text] if has_multiline_string else text.split("\n")
    return "\n".join([redact(chunk, preserve_columns=True) for chunk in chunks])


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


class Change(NamedTuple):
    """`old[old_start:old_end]` became `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


class _LineIndex:
    """Finds the next occurrence of a line. The full index is built only if it is needed."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self.last_indexes = dict(zip(lines, range(len(lines)), strict=True))
        self._positions: dict[str, list[int]] | None = None

    def find_next(self, line: str, start: int) -> int:
        """Return the first index of `line` at or after `start`, which must exist."""
        if len(self.last_indexes) == len(self._lines):
            return self.last_indexes[line]
        try:
            return self._lines.index(line, start, start + 50)
        except ValueError:
            if self._positions is None:
                self._positions = {}
                for position, text in enumerate(self._lines):
                    self._positions.setdefault(text, []).append(position)
            positions = self._positions[line]
            return positions[bisect_left(positions, start)]


def find_changes(old: Sequence[str], new: Sequence[str]) -> list[Change]:
    """Return the changes from `old` to `new`, resynchronizing at the nearest common line."""
    old_index, new_index = _LineIndex(old), _LineIndex(new)
    last_in_old, last_in_new = old_index.last_indexes.get, new_index.last_indexes.get
    old_count, new_count = len(old), len(new)
    changes: list[Change] = []
    i = j = 0
    while True:
        while i < old_count and j < new_count and old[i] == new[j]:
            i, j = i + 1, j + 1
        if i == old_count and j == new_count:
            return changes
        old_start, new_start = i, j
        while True:
            while i < old_count and last_in_new(old[i], -1) < j:
                i += 1
            while j < new_count and last_in_old(new[j], -1) < i:
                j += 1
            if i == old_count or j == new_count:
                i, j = old_count, new_count
                break
            if old[i] == new[j]:
                break
            if last_in_new(old[i], -1) >= j:
                added, removed = (
                    new_index.find_next(old[i], j) - j,
                    old_index.find_next(new[j], i) - i,
                )
                if old[i + 1 : i + 4] == new[j + 1 : j + 4]:
                    i, j = i + 1, j + 1  # One line replaced by another that both texts have.
                elif added < removed:
                    j += added
                else:
                    i += removed
        changes.append(Change(old_start, i, new_start, j))


def format_unified_diff(old: Sequence[str], new: Sequence[str], changes: Sequence[Change]) -> str:
    """Format `changes` as a unified diff, truncated at about `MAX_DIFF_LINES` lines."""
    diff_lines: list[str] = []
    omitted_count = sum(
        change.old_end - change.old_start + change.new_end - change.new_start for change in changes
    )
    for hunk in _group_into_hunks(changes):
        if len(diff_lines) >= MAX_DIFF_LINES:
            break
        leading_context = min(CONTEXT_LINES, hunk[0].old_start)
        trailing_context = min(CONTEXT_LINES, len(old) - hunk[-1].old_end)
        position = hunk[0].old_start - leading_context
        old_range = _format_range(position, hunk[-1].old_end + trailing_context)
        new_range = _format_range(
            hunk[0].new_start - leading_context, hunk[-1].new_end + trailing_context
        )
        diff_lines.append(f"@@ -{old_range} +{new_range} @@")
        for old_start, old_end, new_start, new_end in hunk:
            if len(diff_lines) >= MAX_DIFF_LINES:
                break
            max_per_side = MAX_DIFF_LINES // 2
            removed = old[old_start : min(old_end, old_start + max_per_side)]
            added = new[new_start : min(new_end, new_start + max_per_side)]
            diff_lines += [f" {line}" for line in old[position:old_start]]
            diff_lines += [f"-{line}" for line in removed] + [f"+{line}" for line in added]
            omitted_count -= len(removed) + len(added)
            position = old_end
        else:
            diff_lines += [f" {line}" for line in old[position : position + trailing_context]]
    if omitted_count:
        diff_lines.append(f"... {omitted_count:,} more changed lines")
    return "\n".join(diff_lines)


def _group_into_hunks(changes: Sequence[Change]) -> Iterator[list[Change]]:
    hunk: list[Change] = []
    for change in changes:
        if hunk and change.old_start - hunk[-1].old_end > 2 * CONTEXT_LINES:
            yield hunk
            hunk = []
        hunk.append(change)
    if hunk:
        yield hunk


def _format_range(start: int, end: int) -> str:
    return f"{start + 1 if end > start else start},{end - start}"


def find_mentioned_line(lines: Sequence[str], message: str) -> int | None:
    """Return the number of the line that `message` most likely refers to, or None.

    Among the lines that contain an identifier from `message`, it shares the rarest tokens with it.
    """
    find_tokens = re.compile(_TOKEN).findall
    tokens, names = set(find_tokens(message)), set(re.findall(_NAME, message))
    if not names:
        return None
    shared_tokens = [tokens.intersection(find_tokens(line)) for line in lines]
    frequency = Counter(token for line in shared_tokens for token in line)
    names = {name for name in names if frequency[name] <= _MAX_NAME_FREQUENCY}
    scores = {
        line_number: sum(1 / frequency[token] for token in sorted(line))
        for line_number, line in enumerate(shared_tokens, 1)
        if line & names
    }
    return max(scores, key=scores.__getitem__, default=None)
