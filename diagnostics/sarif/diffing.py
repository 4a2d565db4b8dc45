"""Comparison of the results, passes and counters of two logs."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Literal, NamedTuple, get_args

import attrs

from diagnostics.sarif.reader import SEVERITY, RunReader, get_source_location, is_inactive
from diagnostics.sarif.tolerance import is_placeholder
from diagnostics.sarif.types import Json
from diagnostics.sarif.uris import (
    get_item,
    get_relative_path,
    is_rooted,
    is_windows_path,
    to_resolved_path,
    uri_to_path,
)

# In order of importance.
PassChangeKind = Literal["failed", "recovered", "slowed", "quickened", "appeared", "disappeared"]


@attrs.frozen
class ResultChange:
    """A result that is new or fixed."""

    rule: str | None
    level: str
    message: str
    path: str | None
    line: int | None
    tool: str
    count: int = 1


@attrs.frozen
class PassChange:
    """A pass whose status or duration changed."""

    tool: str
    path: str
    change: PassChangeKind
    old_ns: int | None
    new_ns: int | None


@attrs.frozen
class CounterChange:
    """A counter whose total changed."""

    tool: str
    name: str
    old: int | None
    new: int | None


@attrs.frozen
class Diff:
    """The differences between two logs. An entry's attributes are the keys of `diff --format json`.

    Attributes:
        new: An entry for each new occurrence of a result, errors first, with `rule`, `level`,
            `message`, `path`, `line`, `tool` and `count`. `count` is 1 unless more than a million
            occurrences changed.
        fixed: The same for the occurrences that the new log no longer has.
        passes: Entries with `tool`, `path` (as in `export/lower`), `old_ns` and `new_ns` (the total
            duration; None if that log lacks the pass) and `change`: "failed", "recovered",
            "slowed", "quickened", "appeared" or "disappeared". They are sorted in that order.
        counters: Entries with `tool`, `name`, `old` and `new` (None if that log lacks it).
        failures: The reasons why runs of the new log failed. If it is not empty, a result may
            appear fixed only because the tool stopped before reporting it.
    """

    new: list[ResultChange]
    fixed: list[ResultChange]
    passes: list[PassChange]
    counters: list[CounterChange]
    failures: list[str]


# A change in duration must exceed both thresholds, because short durations are mostly noise.
_SIGNIFICANT_PERCENT = 125
_SIGNIFICANT_NS = 10_000_000

_MAX_EXPANDED_OCCURRENCES = 1_000_000
_MAX_PATH_LENGTH = 500  # Recursion can make a pass's path as long as the timeline.

_CHANGE_ORDER = get_args(PassChangeKind)

_Name = tuple[str, str]  # The tool's name, and the pass's path or the counter's name.


class _Totals(NamedTuple):
    durations: Counter[_Name]
    failed: set[_Name]
    counters: Counter[_Name]


def compare_runs(
    old: list[RunReader],
    new: list[RunReader],
    old_root: str | None = None,
    new_root: str | None = None,
) -> Diff:
    """Return the differences between the runs `old` and `new`.

    Files under `old_root` and `new_root` are compared by their paths relative to those roots.
    """
    fixed, added = _find_unmatched(
        _collect_occurrences(old, old_root), _collect_occurrences(new, new_root)
    )
    # Skip tools with an invalid timeline, whose passes would all appear as added or removed.
    skipped_tools = {run.tool_name for run in (*old, *new) if run.timeline_damage}
    before, after = (
        _sum_timelines([run for run in runs if run.tool_name not in skipped_tools])
        for runs in (old, new)
    )
    return Diff(
        new=_build_result_changes(added),
        fixed=_build_result_changes(fixed),
        passes=sorted(
            _iter_pass_changes(before, after), key=lambda change: _CHANGE_ORDER.index(change.change)
        ),
        counters=[
            CounterChange(*name, before.counters.get(name), after.counters.get(name))
            for name in sorted(before.counters.keys() | after.counters.keys())
            if before.counters[name] != after.counters[name]
        ],
        failures=[f"{run.tool_name}: {reason}" for run in new for reason in run.get_failures()],
    )


def is_root_unused(runs: list[RunReader], root: str) -> bool:
    """Return whether `runs` have absolute paths but none under `root`, which suggests a typo."""
    roots = _expand_root(root)
    files = {
        run.resolve_file(get_source_location(result)) for run in runs for result in run.results
    }
    paths = [file.resolved for file in files if file]
    is_used = any(get_relative_path(candidate, path) for candidate in roots for path in paths)
    return not is_used and any(map(is_rooted, paths))


def _expand_root(root: str) -> list[str]:
    """Return `root` as a local directory and as a path or URI in the log, which has priority."""
    return [to_resolved_path(root), posixpath.normpath(uri_to_path(root))]


def _collect_occurrences(runs: list[RunReader], root: str | None) -> list[_Occurrences]:
    """Return an entry for each active result of `runs`.

    Results of level "none" that only describe a pass are omitted; passes are compared separately.
    """
    pass_result_ids = {
        id(get_item(run.results, entry.get("result")))
        for run in runs
        for entry in (run.timeline or {}).get("passes", ())
        if "result" in entry
    }
    roots = [] if root is None else _expand_root(root)
    entries = [
        _Occurrences(run, result, roots)
        for run in runs
        for result in run.results
        if not is_inactive(result)
        and (id(result) not in pass_result_ids or run.get_level(result) != "none")
    ]
    _drop_shared_fingerprints(entries)
    return entries


def _build_result_changes(entries: list[_Occurrences]) -> list[ResultChange]:
    should_expand = sum(entry.unmatched_count for entry in entries) <= _MAX_EXPANDED_OCCURRENCES
    changes = []
    for entry in sorted(entries, key=lambda entry: -SEVERITY[entry.level]):
        tool, rule = entry.rule
        count, repeats = (1, entry.unmatched_count) if should_expand else (entry.unmatched_count, 1)
        path, line = entry.run.get_path_and_line(entry.result)
        change = ResultChange(rule, entry.level, entry.message, path, line, tool, count)
        changes += [change] * repeats
    return changes


def _sum_timelines(runs: list[RunReader]) -> _Totals:
    totals = _Totals(Counter(), set(), Counter())
    for run in runs:
        timeline = run.timeline or {"passes": [], "counters": {}}
        paths: list[str] = []
        for entry in timeline["passes"]:
            parent = f"{paths[entry['parent']]}/" if "parent" in entry else ""
            paths.append((parent + entry["name"])[-_MAX_PATH_LENGTH:])
            totals.durations[run.tool_name, paths[-1]] += int(entry["durationNs"])
            if entry["status"] != "ok":
                totals.failed.add((run.tool_name, paths[-1]))
        for name, value in timeline["counters"].items():
            totals.counters[run.tool_name, name] += int(value)
    return totals


def _iter_pass_changes(before: _Totals, after: _Totals) -> Iterator[PassChange]:
    for name in dict.fromkeys([*after.durations, *before.durations]):
        old, new = before.durations.get(name), after.durations.get(name)
        if name in after.failed and name not in before.failed:
            yield PassChange(*name, "failed", old, new)
        elif old is None or new is None:
            yield PassChange(*name, "appeared" if old is None else "disappeared", old, new)
        elif name in before.failed and name not in after.failed:
            yield PassChange(*name, "recovered", old, new)
        elif _is_significant(min(old, new), max(old, new)):
            yield PassChange(*name, "slowed" if new > old else "quickened", old, new)


def _is_significant(shorter_ns: int, longer_ns: int) -> bool:
    is_long_enough = longer_ns - shorter_ns >= _SIGNIFICANT_NS
    return is_long_enough and 100 * longer_ns >= _SIGNIFICANT_PERCENT * shorter_ns


# Matches "line 3", the numbers in "model.py:3:9", and an object's address in its `repr`.
_POSITION = re.compile(r"\b[Ll]ines? \d+(?:-\d+)?|(\.[A-Za-z]\w*+)(?::\d+)+| at 0x[0-9A-Fa-f]+>")


class _Fingerprint(NamedTuple):
    value: Hashable
    is_complete: bool


class _Occurrences:
    """An active result, with its matching keys and the number of unmatched occurrences."""

    __slots__ = (
        "code",
        "file",
        "fingerprints",
        "is_on_windows",
        "level",
        "line",
        "logical_names",
        "message",
        "normalised_message",
        "result",
        "rule",
        "run",
        "unmatched_count",
    )

    def __init__(self, run: RunReader, result: Json, roots: list[str]) -> None:
        self.run, self.result = run, result
        self.rule = run.tool_name, run.get_rule_id(result)
        self.level = run.get_level(result)
        self.message = run.get_text(result)
        self.unmatched_count: int = max(result.get("occurrenceCount", 1), 1)
        # A snapshot's name is a hash of the IR, so it is unstable.
        physical = get_source_location(result)
        file, region = run.resolve_file(physical), physical.get("region", {})
        self.file = file.portable if file else None
        self.is_on_windows = file is not None and is_windows_path(file.resolved)
        # A message such as "redefines x from line 3" changes when code moves.
        self.normalised_message = _POSITION.sub(lambda match: match[1] or "", self.message)
        for root in roots:
            if file and (relative_path := get_relative_path(root, file.resolved)):
                self.file = relative_path
            if is_rooted(root):  # Messages contain paths too.
                for prefix in f"{root}/", f"{root}/".replace("/", "\\"):
                    self.normalised_message = self.normalised_message.replace(prefix, "")
        self.line = region.get("startLine")
        code = " ".join(region["snippet"].get("text", "").split()) if "snippet" in region else ""
        self.code = "" if code == run.quirks.redacted_snippet else code
        self.fingerprints = list(_iter_fingerprints(result))
        logical_locations = (result.get("locations") or [{}])[0].get("logicalLocations")
        self.logical_names = (
            tuple(
                location.get("fullyQualifiedName", location.get("name"))
                for location in logical_locations
            )
            if logical_locations
            else ()
        )


_KeyFunction = Callable[[_Occurrences], Iterable[Hashable]]


def _iter_fingerprints(result: Json) -> Iterator[_Fingerprint]:
    """Yield the fingerprints of `result`; partial ones count as one (SARIF 3.27.16, 3.27.17)."""
    rule_id = result.get("ruleId")
    for name, value in result.get("fingerprints", {}).items():
        if not is_placeholder(value, rule_id):
            yield _Fingerprint((name, value), is_complete=True)
    partial = result.get("partialFingerprints")
    if partial and not all(is_placeholder(value, rule_id) for value in partial.values()):
        yield _Fingerprint(frozenset(partial.items()), is_complete=False)


def _drop_shared_fingerprints(entries: list[_Occurrences]) -> None:
    """Remove each fingerprint that distinct `entries` share, since it does not identify them."""
    identities: dict[Hashable, Hashable] = {}
    shared = set()
    for entry in entries:
        for fingerprint in entry.fingerprints:
            file = entry.file if fingerprint.is_complete else None
            # Several rules may report the same code.
            for scope, identity in (
                (entry.rule, (file, entry.code, entry.normalised_message, entry.logical_names)),
                (entry.rule[0], (file, entry.code)),
            ):
                if identities.setdefault((scope, fingerprint), identity) != identity:
                    shared.add((scope, fingerprint))
    for entry in entries if shared else ():
        entry.fingerprints = [
            fingerprint
            for fingerprint in entry.fingerprints
            if (entry.rule, fingerprint) not in shared
            and (entry.rule[0], fingerprint) not in shared
        ]


def _find_unmatched(
    old: list[_Occurrences], new: list[_Occurrences]
) -> tuple[list[_Occurrences], list[_Occurrences]]:
    """Match `old` against `new`, and return the entries of each with unmatched occurrences."""
    if any(entry.is_on_windows for entry in (*old, *new)):
        for entry in (*old, *new):
            entry.file = entry.file and entry.file.lower()
    for old_keys, new_keys in _MATCHING_STRATEGIES:
        if old and new:
            _match_occurrences(old, new, old_keys, new_keys)
            old, new = (
                [entry for entry in old if entry.unmatched_count],
                [entry for entry in new if entry.unmatched_count],
            )
    return old, new


def _match_occurrences(
    old: list[_Occurrences], new: list[_Occurrences], old_keys: _KeyFunction, new_keys: _KeyFunction
) -> None:
    """Match entries with equal keys, and decrement `unmatched_count` on both sides."""
    pending: defaultdict[Hashable, list[_Occurrences]] = defaultdict(list)
    for entry in reversed(old):
        for key in old_keys(entry):
            pending[key, entry.level].append(entry)
    for entry in new:
        for key in new_keys(entry):
            # A result whose level increased counts as new, so that a gate detects it.
            for level in _LEVELS_AT_OR_ABOVE[entry.level]:
                candidates = pending.get((key, level))
                while candidates and entry.unmatched_count:
                    matched_count = min(entry.unmatched_count, candidates[-1].unmatched_count)
                    entry.unmatched_count -= matched_count
                    candidates[-1].unmatched_count -= matched_count
                    if not candidates[-1].unmatched_count:
                        candidates.pop()


def _get_same_line_keys(entry: _Occurrences) -> Iterable[Hashable]:
    return (
        (
            entry.rule,
            entry.file,
            entry.normalised_message,
            entry.code,
            entry.logical_names,
            entry.line,
        ),
    )


def _get_fingerprint_keys(entry: _Occurrences) -> Iterable[Hashable]:
    """Yield keys that match a fingerprint together with the file, the code or the message.

    No tool computes equal fingerprints for results that differ in all three.
    """
    for fingerprint in entry.fingerprints:
        yield entry.rule, fingerprint, "file", entry.file
        if fingerprint.is_complete:
            yield entry.rule, fingerprint, "code", entry.code
            yield entry.rule, fingerprint, "message", entry.normalised_message


def _get_same_file_keys(entry: _Occurrences) -> Iterable[Hashable]:
    return ((entry.rule, entry.file, entry.normalised_message, entry.code, entry.logical_names),)


def _get_any_file_keys(entry: _Occurrences) -> Iterable[Hashable]:
    """Return a key without the file. It needs a snippet, the only evidence that code moved."""
    return (
        ((entry.rule, entry.normalised_message, entry.code, entry.logical_names),)
        if entry.code
        else ()
    )


def _get_keys_without_code(entry: _Occurrences) -> Iterable[Hashable]:
    return ((entry.rule, entry.file, entry.normalised_message, entry.logical_names),)


def _get_keys_if_no_code(entry: _Occurrences) -> Iterable[Hashable]:
    return () if entry.code else _get_keys_without_code(entry)


_LEVELS_AT_OR_ABOVE = {
    level: [other for other in SEVERITY if SEVERITY[other] >= SEVERITY[level]] for level in SEVERITY
}
_MATCHING_STRATEGIES: tuple[tuple[_KeyFunction, _KeyFunction], ...] = (
    (_get_fingerprint_keys, _get_fingerprint_keys),
    (_get_same_line_keys, _get_same_line_keys),
    (_get_same_file_keys, _get_same_file_keys),
    (_get_any_file_keys, _get_any_file_keys),
    (_get_keys_if_no_code, _get_keys_without_code),  # One of the logs has no snippets.
    (_get_keys_without_code, _get_keys_if_no_code),
)
