"""The `expected-error {{...}}` comments in a source file, in the syntax of clang and MLIR.

They are matched anywhere in a line, so the language's comment syntax does not matter.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.text import to_text
from diagnostics.rules.rule import Level
from diagnostics.sarif.regions import split_lines
from diagnostics.sarif.uris import uri_to_path

# pytest and unittest omit this module's frames from their tracebacks.
__tracebackhide__ = __unittest = True

_LEVELS = {"error": Level.ERROR, "warning": Level.WARNING, "note": Level.NOTE}
# Also matches malformed directives, so that a typo in one cannot make a test pass.
_DIRECTIVE_START = re.compile(
    r"(?<![^\W_])expected-(?:(?:error|warning|note)\b|[\w-]+\s*(?:@\S+\s*)?\{\{)"
)
_DIRECTIVE = re.compile(
    r"expected-(?P<level>error|warning|note)\s*"
    r"(?:@\s*(?P<line>[+-]?[0-9]{1,9}|above|below)\s*)?"
    r"(?:(?P<count>[1-9][0-9]?)\s*)?"
    r"\{\{(?P<text>.*?)\}\}(?!\})"
)
_SYNTAX_HINT = (
    "write expected-error, -warning or -note, an optional offset such as @+1, "
    "and {{a substring of the message}}"
)
_MAX_OTHER_FILE_ENTRIES = 5


class _Entry(NamedTuple):
    """An expected or a reported diagnostic. `line` is 0 if the diagnostic has no line."""

    line: int
    level: Level
    text: str


class Expectations:
    """The diagnostics that the comments in `path` expect. Raises `ValueError` if malformed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._real_path = os.path.realpath(path)
        self._resolve_path: Callable[[str], str] = functools.cache(os.path.realpath)
        with open(path, "rb") as file:
            self._lines = split_lines(_decode_source(file.read()))
        self._expected = [
            expectation
            for line_number in range(1, len(self._lines) + 1)
            for expectation in self._parse_line(line_number)
        ]

    def verify_diagnostics(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Raise `AssertionError` unless the file's `diagnostics` are exactly those expected."""
        reported, related, in_other_files = [], [], []
        for diagnostic in diagnostics:
            if diagnostic.level is not Level.NONE and not diagnostic.is_suppressed:
                file, entry = _get_file_and_entry(diagnostic)
                if self._is_same_file(file, diagnostic):
                    reported.append(entry)
                else:
                    in_other_files.append(_format_entry(file or "<no file>", entry))
                related += [
                    _Entry(location.line or 0, Level.NOTE, location.message or "")
                    for location in get_record(diagnostic).related_locations
                    if self._is_same_file(location.uri or "", diagnostic)
                ]
        missing, unexpected = _find_unmatched(self._expected, reported, related)
        if not (missing or unexpected):
            return
        sections = {
            "Expected, but not reported:": [_format_entry(self._path, entry) for entry in missing],
            "Reported, but not expected:": [
                _format_entry(self._path, entry) for entry in unexpected
            ],
            "Reported in other files:": in_other_files[:_MAX_OTHER_FILE_ENTRIES] if missing else [],
        }
        paragraphs = ("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
        summary = f"The diagnostics in {self._path} do not match its expected-* comments."
        raise AssertionError("\n".join([summary, *paragraphs]))

    def _parse_line(self, line_number: int) -> Iterator[_Entry]:
        text, position = self._lines[line_number - 1], 0
        while directive := _DIRECTIVE_START.search(text, position):
            if not (match := _DIRECTIVE.match(text, directive.start())):
                cause = f"malformed directive {text[directive.start() :].strip()[:80]!r}"
                raise ValueError(f"{self._path}:{line_number}: {cause} ({_SYNTAX_HINT})")
            line = self._resolve_target_line(match["line"] or "+0", line_number)
            # An error at the end of the file may be on the line after its last.
            if not 1 <= line <= len(self._lines) + 1:
                raise ValueError(
                    f"{self._path}:{line_number}: @{match['line']} is outside the file"
                )
            expectation = _Entry(line, _LEVELS[match["level"]], match["text"].strip())
            yield from [expectation] * int(match["count"] or 1)
            position = match.end()

    def _resolve_target_line(self, target: str, line_number: int) -> int:
        """Return the line that `@target` denotes in a directive on `line_number`."""
        if target not in ("above", "below"):
            return line_number + int(target) if target[0] in "+-" else int(target)
        direction = -1 if target == "above" else 1  # As in MLIR, skip lines with other directives.
        line_number += direction
        while 1 <= line_number <= len(self._lines) and _DIRECTIVE_START.search(
            self._lines[line_number - 1]
        ):
            line_number += direction
        return line_number

    def _is_same_file(self, file: str, diagnostic: Diagnostic) -> bool:
        """Return whether `file` is this file. It is relative to `diagnostic`'s source root."""
        if not file or "\0" in file:
            return False
        recorder = get_record(diagnostic).recorder
        path = uri_to_path(file) if file.startswith("file:") else file
        path = self._resolve_path(os.path.join(recorder.source_root if recorder else "", path))
        return os.path.normcase(path) == os.path.normcase(self._real_path)


def _decode_source(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # Old sources are often in Latin-1 or its Windows form.
        return data.decode("cp1252", "replace")


def _get_file_and_entry(diagnostic: Diagnostic) -> tuple[str, _Entry]:
    location = get_record(diagnostic).get_first_location()
    text = to_text(diagnostic.message or diagnostic.rule.message_default_template)
    file, line = (location.uri, location.line) if location else (None, None)
    return file or "", _Entry(line or 0, diagnostic.level, text)


def _find_unmatched(
    expected: Sequence[_Entry], reported: Sequence[_Entry], optional: Sequence[_Entry]
) -> tuple[list[_Entry], list[_Entry]]:
    """Return the entries of `expected` and of `reported` that a maximum matching leaves out.

    Greedy matching is wrong: `{{x}}` could consume the diagnostic that `{{x and y}}` needs. So an
    earlier expectation is reassigned if it has another candidate.

    An entry of `optional` may be matched too, but only after `reported`, and is never returned.
    """
    candidates: dict[tuple[int, Level], list[tuple[int, str]]] = {}
    assignments: dict[int, _Entry] = {}  # By the index of the reported entry.

    def add_candidates(entries: Sequence[_Entry], first_index: int) -> None:
        for index, (line, level, text) in enumerate(entries, first_index):
            candidates.setdefault((line, level), []).append((index, text))

    def assign_candidate(expectation: _Entry, visited: set[int]) -> bool:
        for index, text in candidates.get((expectation.line, expectation.level), ()):
            if index not in visited and expectation.text in text:
                visited.add(index)
                if index not in assignments or assign_candidate(assignments[index], visited):
                    assignments[index] = expectation
                    return True
        return False

    add_candidates(reported, 0)
    missing = [entry for entry in expected if not assign_candidate(entry, set())]
    add_candidates(optional, len(reported))
    missing = [expectation for expectation in missing if not assign_candidate(expectation, set())]
    return sorted(missing), sorted(
        entry for index, entry in enumerate(reported) if index not in assignments
    )


def _format_entry(file: str, entry: _Entry) -> str:
    location = f"{file}:{entry.line}" if entry.line else file
    return f"{location}: {entry.level.name.lower()}: {entry.text!r}"
