"""Replay of one journal into a recorder."""

import itertools
import os
from threading import get_ident

from diagnostics.core.diagnostic import Diagnostic, create_diagnostic, get_record
from diagnostics.core.ir_diff import IrChange
from diagnostics.core.notifications import Notification
from diagnostics.core.options import DEFAULT_VERBOSITY
from diagnostics.core.passes import Pass
from diagnostics.core.record import Record
from diagnostics.core.recorder import Counts, Failure, Recorder
from diagnostics.core.state import Lane
from diagnostics.rules.builtin import JOURNAL_INCOMPLETE, NOT_CHECKED
from diagnostics.rules.rule import Level, Rule, create_stored_rule
from diagnostics.sarif.types import Json
from diagnostics.storage.check_tally import get_tally
from diagnostics.storage.journal import files
from diagnostics.storage.journal.attachments import decode_attachments, decode_frozen_location
from diagnostics.storage.journal.reader import JournalFile
from diagnostics.storage.journal.writer import MESSAGE_FORMS

_MESSAGE_TYPES = {name: form for form, name in MESSAGE_FORMS.items()}
_LEVELS = {level.name.lower(): level for level in Level}


class Replay:
    """Adds the records of `journal` to `recorder`, and tracks the last state of its process.

    `diagnostics_by_id` maps journal ids to the diagnostics of the run's earlier journals, and this
    journal's are added to it. If `is_resumable`, the caller replays the rest of a running process's
    journal later.
    """

    def __init__(
        self,
        journal: JournalFile,
        recorder: Recorder,
        diagnostics_by_id: dict[int, Diagnostic],
        is_resumable: bool = False,
    ):
        self._is_resumable = is_resumable
        self.journal = journal
        self.recorder = recorder
        self.process_id = int(journal.header["processId"])
        self.is_child = bool(journal.header["isChild"])
        self.is_running = False
        self.is_closed = False
        self.has_failed = False
        self.open_passes: dict[int, Pass] = {}
        self.last_active: Diagnostic | None = None
        self.latest_ns = recorder.start_ns + int(journal.header["startNs"])
        self.warnings: list[str] = []
        """Messages for the user, if the journal is damaged or unfinished."""
        self._diagnostics_by_id = diagnostics_by_id
        # Keyed by id and name. An entry without a rule name refers to the first rule with that id.
        self._rules: dict[tuple[str, str | None], Rule] = {}
        self._local_ids: set[int] = set()
        self._checks: Json | None = None  # The most recent check totals.
        self._has_added_checks = False
        self._entry_count = 0
        self.replay_new_entries()

    def add_result(self, rule: Rule, message: str, pass_: Pass | None) -> Diagnostic:
        """Add and return a result about the termination of the process, located at `pass_`."""
        origin = None if pass_ is None else pass_.origin
        result = create_diagnostic(DEFAULT_VERBOSITY, rule, None, message, origin)
        lane = pass_.lane if pass_ else (self.process_id, "MainThread")
        get_record(result).event_origin = pass_, lane, self.latest_ns
        self.recorder.store_recovered(result)
        return result

    def has_errors(self) -> bool:
        """Return whether this journal has an error that is not suppressed."""
        return any(
            get_record(self._diagnostics_by_id[journal_id]).is_active_error()
            for journal_id in self._local_ids
        )

    def replay_new_entries(self) -> None:
        """Replay the entries that have been appended to the journal since the last call."""
        recorder = self.recorder
        first_new_index = len(recorder.diagnostics)
        self.is_running = files.has_running_writer(self.journal.path)
        for entry in itertools.islice(self.journal.read_entries(), self._entry_count, None):
            self._entry_count += 1
            if "startNs" in entry:
                self.latest_ns = max(self.latest_ns, recorder.start_ns + int(entry["startNs"]))
            getattr(self, f"_on_{entry['kind']}")(entry)
        self.last_record_ns = self.latest_ns
        directories = (
            get_record(diagnostic).reproducer
            for diagnostic in recorder.diagnostics[first_new_index:]
        )
        recorder.reproducers.update(filter(None, directories))
        if not (self.is_running and self._is_resumable):
            self._add_warning(self.journal.describe_damage())
            self._add_warning("its process is still running" if self.is_running else None)
        elif recorder.end_ns is None:
            return  # The tally is cumulative, so it is added only once, as late as possible.
        if self._checks is not None and not self._has_added_checks:
            self._has_added_checks = True
            self._add_checks(self._checks)

    def _add_checks(self, checks: Json) -> None:
        """Add the totals in `checks`, and report each postponed check as not checked."""
        get_tally(self.recorder).add_totals(checks)
        for name in checks.get("postponed", ()):
            reason = "the process ended before they were compared"
            self.add_result(NOT_CHECKED, NOT_CHECKED.format_message(name=name, reason=reason), None)
            get_tally(self.recorder).record_unchecked()

    def _add_warning(self, warning: str | None) -> None:
        if warning:
            self.warnings.append(f"{self.journal.path}: {warning}")
            text = f"The journal {os.path.basename(self.journal.path)}: {warning}."
            self.recorder.add_notification(Notification(JOURNAL_INCOMPLETE, text, text))

    def _on_rule(self, entry: Json) -> None:
        text_keys = "shortDescription", "fullDescription", "fullDescriptionMarkdown", "helpUri"
        rule = self._rules[entry["id"], entry["name"]] = create_stored_rule(
            entry["id"],
            entry["name"],
            entry["template"],
            *map(entry.get, text_keys),
            level=_LEVELS[entry["level"]],
            tags=entry["tags"],
        )
        self._rules.setdefault((rule.id, None), rule)

    def _on_pass(self, entry: Json) -> None:
        if entry["id"] not in self._local_ids:
            diagnostic = self._create_diagnostic(entry)
            pass_ = Pass(self.recorder, entry["name"], get_record(diagnostic).origin)
            pass_.set_diagnostic(diagnostic)
            pass_.parent, pass_.lane, pass_.start_ns = self._get_event_origin(entry)
            self.recorder.passes.append(pass_)
            self.open_passes[entry["id"]] = pass_

    def _on_diagnostic(self, entry: Json) -> None:
        if entry["id"] not in self._local_ids:
            diagnostic = self._create_diagnostic(entry)
            get_record(diagnostic).event_origin = self._get_event_origin(entry)
            self.recorder.store_recovered(diagnostic)

    def _on_line(self, entry: Json) -> None:
        if (diagnostic := self._diagnostics_by_id.get(entry["id"])) is not None:
            diagnostic.additional_messages.append(_decode_message(entry["line"]))
            self.last_active = diagnostic

    def _on_head(self, entry: Json) -> None:
        if entry["id"] in self._local_ids:
            self._update_record(get_record(self._diagnostics_by_id[entry["id"]]), entry)
            self.recorder.update_error_count(self._diagnostics_by_id[entry["id"]])

    def _on_end(self, entry: Json) -> None:
        if (pass_ := self.open_passes.pop(entry["id"], None)) is None:
            return
        pass_.duration_ns, pass_.status = int(entry["durationNs"]), entry["status"]
        pass_.overhead_ns, pass_.is_skipped = int(entry.get("overheadNs", 0)), "skipped" in entry
        self.latest_ns = max(self.latest_ns, pass_.start_ns + pass_.duration_ns)
        self.last_active = pass_.diagnostic
        if "changed" in entry:
            pass_.ir = IrChange(None, None, entry["changed"])
        for counts in pass_.get_mutable_counts(), self.recorder.counts:
            _add_counts(counts, entry.get("counters", {}))
        if entry.get("logged", True):
            self.recorder.store_recovered(pass_.diagnostic)

    def _on_count(self, entry: Json) -> None:
        self._checks = entry.get("checks", self._checks)
        self.recorder.is_verified |= entry.get("verified", False)
        if (failure := entry.get("failure")) and (
            diagnostic := self._diagnostics_by_id.get(failure["id"])
        ):
            clock_ns = self.recorder.start_ns + int(failure["startNs"])
            self.recorder.record_failure(Failure(get_record(diagnostic), clock_ns))
        _add_counts(self.recorder.counts, entry["counters"])
        if (pass_ := self._get_parent_pass(entry)) is not None:
            _add_counts(pass_.get_mutable_counts(), entry["counters"])

    def _on_notice(self, entry: Json) -> None:
        rule, origin = self._get_rule(entry), decode_frozen_location(entry.get("place"))
        location = None if origin is None else origin.to_location()
        self.recorder.add_notification(Notification(rule, entry["cause"], entry["text"], location))

    def _on_failed(self, entry: Json) -> None:
        self.has_failed = True

    def _on_closed(self, entry: Json) -> None:
        self.is_closed = True
        self.recorder.counts.clear()  # These totals include counts from outside any pass.
        _add_counts(self.recorder.counts, entry["counters"])

    def _on_opened(self, entry: Json) -> None:
        self.is_closed = False

    def _create_diagnostic(self, entry: Json) -> Diagnostic:
        diagnostic = create_diagnostic(DEFAULT_VERBOSITY, self._get_rule(entry))
        self._diagnostics_by_id[entry["id"]] = self.last_active = diagnostic
        self._local_ids.add(entry["id"])
        get_record(diagnostic).journal_id = int(entry["id"])
        self._update_record(get_record(diagnostic), entry)
        diagnostic.additional_messages = [_decode_message(line) for line in entry.get("lines", ())]
        return diagnostic

    def _update_record(self, record: Record, entry: Json) -> None:
        """Set the fields of `record` that `entry` has, other than its messages and timestamp."""
        if record.associated_pass is not None:
            record.associated_pass.running_callback = entry.get("calling")
        record.rule = self._get_rule(entry)
        record.level = _LEVELS[entry["level"]]
        record.message = entry.get("message")
        record.origin = decode_frozen_location(entry.get("place"))
        record.related_locations = tuple(
            filter(None, map(decode_frozen_location, entry.get("related", ())))
        )
        record.help = tuple(entry.get("help", ()))
        record.suppression = entry.get("suppression")
        record.reproducer = entry.get("reproducer")
        if "raised" in entry:
            record.raised = tuple(entry["raised"])
        if "attachments" in entry:
            decode_attachments(record, entry["attachments"])
        elif record.locations and record.origin:
            record.locations[0] = record.origin.to_location()

    def _get_event_origin(self, entry: Json) -> tuple[Pass | None, Lane, int]:
        """Return the parent pass, the lane and the clock time of `entry`."""
        lane = int(entry["lane"][0]), entry["lane"][1]
        return self._get_parent_pass(entry), lane, self.recorder.start_ns + int(entry["startNs"])

    def _get_parent_pass(self, entry: Json) -> Pass | None:
        diagnostic = self._diagnostics_by_id.get(entry.get("parent") or 0)
        return get_record(diagnostic).associated_pass if diagnostic else None

    def _get_rule(self, entry: Json) -> Rule:
        key = rule_id, name = entry["rule"], entry.get("ruleName")
        if key not in self._rules:  # The entry that defines the rule was damaged.
            self._rules[key] = Rule(rule_id, name or rule_id, "")
        return self._rules[key]


def _decode_message(encoded: str | Json) -> str:
    text: str = (
        encoded if isinstance(encoded, str) else _MESSAGE_TYPES[encoded["form"]](encoded["text"])
    )
    return text


def _add_counts(counts: Counts, values: dict[str, int]) -> None:
    for name, value in values.items():
        key = get_ident(), name
        counts[key] = counts.get(key, 0) + int(value)
