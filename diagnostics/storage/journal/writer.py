"""Writing of a journal: one JSON object per line, each with one unbuffered write.

`schemas/journal.schema.json` describes the entries. The frequent ones are formatted with f-strings,
which takes a third of the time of encoding a dict.
"""

import functools
import threading
from collections.abc import Callable
from json.encoder import encode_basestring as _quoted
from time import perf_counter_ns

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.formatting import CallSummary, Heading, Markdown, UnifiedDiff
from diagnostics.core.locations import FrozenLocation, freeze_location
from diagnostics.core.notifications import SUPPRESS_ERRORS, Notification
from diagnostics.core.passes import Pass
from diagnostics.core.record import Record
from diagnostics.core.recorder import Failure, Recorder, sum_counts
from diagnostics.core.state import PROCESS, Lane, get_parent_process_id
from diagnostics.core.text import summarize_exception, to_text
from diagnostics.credentials import redact
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import JOURNAL_INCOMPLETE
from diagnostics.rules.rule import SARIF_NAMES, Level, Rule, get_tag_names
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import encode_json
from diagnostics.storage.check_tally import CheckTally, get_tally
from diagnostics.storage.journal import files
from diagnostics.storage.journal.append_only import AppendOnlyFile
from diagnostics.storage.journal.attachments import encode_attachments

FORMAT = 1
MESSAGE_FORMS: dict[type, str] = {
    Markdown: "markdown",
    Heading: "heading",
    UnifiedDiff: "diff",
    CallSummary: "summary",
}

_NONE = Level.NONE
_PROCESS_TOKEN = files.generate_token()
_MAX_IMMEDIATE_CHANGES = 32
# The last digit is the `stopped` flag, which can be overwritten even if the file cannot grow.
_HEADER_PREFIX = f'{files.FIRST_BYTES.decode()},"format":{FORMAT},"stopped":0'


class Journal:
    """Appends the events of one run to a file.

    The file is created by `start` or by the first record, so an idle child process leaves none. If
    `is_child`, it holds a worker process's records, which the parent merges into its run.
    """

    def __init__(
        self,
        recorder: Recorder,
        run: str,
        create_file: Callable[[], AppendOnlyFile],
        is_child: bool,
    ) -> None:
        self.run = run
        self.is_child = is_child
        self.path: str | None = None  # Set once the file exists.
        self._recorder = recorder
        self._create_file = create_file
        self._file: AppendOnlyFile | None = None  # None unless the file is writable.
        # After a write error, retains the lock, which shows that the process is running.
        self._stopped_file: AppendOnlyFile | None = None
        self._is_creation_attempted = False
        self._write: Callable[[str], None] = self._write_if_possible
        # For each rule that has been written, by id and name: the JSON that follows `"rule":`.
        self._rule_references: dict[tuple[str, str], str] = {}
        self._dirty_records: dict[Record, None] = {}  # Records with unwritten attachment changes.
        self._lock = threading.RLock()

    def close(self) -> None:
        """Release the file and its lock. Later records are not written."""
        self._write_attachments()
        file = self._file or self._stopped_file
        self._file, self._stopped_file, self._is_creation_attempted = None, None, True
        self._write = self._write_if_possible
        if file is not None:
            file.close()

    def close_in_forked_child(self) -> None:
        """Close the parent's file. Replace the locks, which may have been held at the fork."""
        self._lock, self._dirty_records = threading.RLock(), {}
        if (file := self._file or self._stopped_file) is not None:
            file.reset_lock()
        self.close()

    def start(self) -> None:
        """Create the file, and write everything that the context recorded before it was opened."""
        recorder = self._recorder
        if self._ensure_file() is None or self.is_child:
            return
        passes, records = list(recorder.passes), list(map(get_record, recorder.diagnostics))
        for pass_ in passes:
            self.pass_started(pass_)
        unlogged_passes = dict.fromkeys(passes)
        for record in records:
            if record.associated_pass is not None and record.associated_pass in unlogged_passes:
                self.pass_ended(record.associated_pass, is_logged=True)
                del unlogged_passes[record.associated_pass]
            elif record.get_event_origin() is not None:
                self.diagnostic_logged(record)
        for pass_ in unlogged_passes:
            if pass_.duration_ns is not None:
                self.pass_ended(pass_, is_logged=False)
        for notification in list(recorder.notifications.values()):
            self.notification_added(notification)
        if get_tally(recorder).is_requested:
            self.checks_changed(get_tally(recorder))
        if recorder.is_verified:
            self.verifier_ran()
        if not recorder.is_successful:
            self.run_failed()

    def diagnostic_logged(self, record: Record) -> None:
        event_origin = record.event_origin or record.get_event_origin()
        assert event_origin is not None
        parent, lane, clock_ns = event_origin
        self._write(
            f'{{"kind":"diagnostic",{self._encode_record(record, parent, lane, clock_ns)}}}\n'
        )

    def diagnostic_reported(
        self, record: Record, message: str, parent: Pass | None, lane: Lane, clock_ns: int
    ) -> None:
        """Fast path of `diagnostic_logged` for a record with only a message and a location."""
        key = record.rule.id, record.rule.name
        rule = self._rule_references.get(key) or self._get_rule_reference(record.rule)
        record.journal_id = journal_id = next(PROCESS.journal_ids)
        self._write(
            f'{_encode_report_prefix(rule, record.level, record.origin, lane)},"id":{journal_id},'
            f'"message":{_quoted(redact(message))},'
            f'"parent":{(parent and parent.record.journal_id) or "null"},'
            f'"startNs":{clock_ns - self._recorder.start_ns}}}\n'
        )

    def pass_started(self, pass_: Pass) -> None:
        record, parent = pass_.record, pass_.parent
        # Most passes start with only a name and a location, for which the JSON is cached.
        is_new = (
            not pass_.is_open and pass_.duration_ns is None and type(pass_.diagnostic) is Diagnostic
        )
        if not (is_new and record.level is _NONE and record.message is pass_.name):
            fields = self._encode_record(record, parent, pass_.lane, pass_.start_ns)
            return self._write(f'{{"kind":"pass",{fields},"name":{_quoted(redact(pass_.name))}}}\n')
        key = record.rule.id, record.rule.name
        rule = self._rule_references.get(key) or self._get_rule_reference(record.rule)
        record.journal_id = journal_id = next(PROCESS.journal_ids)
        return self._write(
            f'{_encode_pass_prefix(rule, pass_.name, pass_.origin, pass_.lane)},"id":{journal_id},'
            f'"parent":{(parent and parent.record.journal_id) or "null"},'
            f'"startNs":{pass_.start_ns - self._recorder.start_ns}}}\n'
        )

    def pass_ended(self, pass_: Pass, is_logged: bool) -> None:
        if self._dirty_records:
            self._write_attachments()
        optional_fields = "" if is_logged else ',"logged":false'
        if pass_.ir is not None and pass_.ir.changed is not None:
            optional_fields += f',"changed":{_encode_json(pass_.ir.changed)}'
        if pass_.counts and not self.is_child:
            optional_fields += f',"counters":{_encode_json(sum_counts(pass_.counts))}'
        if pass_.is_skipped:
            optional_fields += ',"skipped":true'
        if pass_.overhead_ns:
            optional_fields += f',"overheadNs":{pass_.overhead_ns}'
        self._write(
            f'{{"kind":"end","id":{pass_.record.journal_id},"durationNs":{pass_.duration_ns},'
            f'"status":"{pass_.status}"{optional_fields}}}\n'
        )

    def message_added(self, record: Record, message: str) -> None:
        if (journal_id := record.journal_id) is not None:
            encoded = _quoted(redact(message)) if type(message) is str else _encode_message(message)
            self._write(f'{{"kind":"line","id":{journal_id},"line":{encoded}}}\n')

    def diagnostic_changed(self, record: Record) -> None:
        if record.journal_id is not None:
            self._write(f'{{"kind":"head",{self._encode_mutable_fields(record)}}}\n')

    def attachments_changed(self, record: Record) -> None:
        """Write all attachments of `record`, or defer that to the end of a pass.

        After `_MAX_IMMEDIATE_CHANGES` changes, they are written only when the change count is a
        power of two, which avoids quadratic cost.
        """
        if record.journal_id is not None:
            record.attachment_changes = count = record.attachment_changes + 1
            self._dirty_records[record] = None
            if count <= _MAX_IMMEDIATE_CHANGES or count.bit_count() == 1:
                self._write_attachments()

    def _write_attachments(self) -> None:
        for record in list(self._dirty_records):
            self._dirty_records.pop(record, None)
            self._write(
                f'{{"kind":"head",{self._encode_mutable_fields(record)}{_encode_attachments_member(record)}}}\n'
            )

    def stat_added(self, pass_: Pass | None, name: str, value: int) -> None:
        parent = pass_ and pass_.record.journal_id
        self._write_entry("count", parent=parent, counters=sum_counts({(0, name): value}))

    def notification_added(self, notification: Notification) -> None:
        rule, cause, text, location = notification
        self._get_rule_reference(rule)
        origin = location and freeze_location(location).redact_credentials()
        self._write_entry(
            "notice", rule=rule.id, cause=redact(cause), text=redact(text), place=origin
        )

    def checks_changed(self, checks: CheckTally) -> None:
        state = checks.get_totals() | {"postponed": list(checks.postponed.values())}
        self._write_entry("count", counters={}, checks=state)

    def failure_recorded(self, failure: Failure) -> None:
        since_start_ns = failure.clock_ns - self._recorder.start_ns
        fields = {"id": failure.record.journal_id, "startNs": since_start_ns}
        self._write_entry("count", counters={}, failure=fields)

    def verifier_ran(self) -> None:
        self._write_entry("count", counters={}, verified=True)

    def run_failed(self) -> None:
        self._write_entry("failed")

    def run_ended(self) -> None:
        self._write_attachments()
        elapsed_ns = perf_counter_ns() - self._recorder.start_ns
        self._write_entry("closed", startNs=elapsed_ns, counters=sum_counts(self._recorder.counts))

    def run_resumed(self) -> None:
        self._write_entry("opened")

    def _encode_mutable_fields(self, record: Record) -> str:
        """Return the JSON members for the fields of `record` that a `head` entry can update."""
        rule, message = record.rule, record.message
        text = "null" if message is None else _quoted(redact(to_text(message)))
        location = record.get_first_location() if record.locations else record.origin
        reference = self._rule_references.get((rule.id, rule.name)) or self._get_rule_reference(
            rule
        )
        optional_fields = (
            f',"reproducer":{_quoted(directory)}' if (directory := record.reproducer) else ""
        )
        if (
            record.associated_pass is not None
            and record.associated_pass.running_callback is not None
        ):
            optional_fields += f',"calling":{_quoted(record.associated_pass.running_callback)}'
        if record.raised is not None:
            optional_fields += f',"raised":{_encode_json(record.raised)}'
        if record.related_locations:
            optional_fields += (
                f',"related":[{",".join(map(_encode_location, record.related_locations))}]'
            )
        if record.help:
            optional_fields += f',"help":{_encode_json(record.format_help())}'
        if record.suppression is not None:
            optional_fields += f',"suppression":{_quoted(redact(record.suppression))}'
        return (
            f'"id":{record.journal_id},"rule":{reference},'
            f'"level":"{SARIF_NAMES[record.level]}",'
            f'"message":{text},'
            f'"place":{_encode_location(location)}{optional_fields}'
        )

    def _encode_record(self, record: Record, parent: Pass | None, lane: Lane, clock_ns: int) -> str:
        """Return the JSON members for all of `record`, assigning a `journal_id` if needed."""
        if record.journal_id is None:
            record.journal_id = next(PROCESS.journal_ids)
        messages = record.log_messages
        optional_fields = (
            f',"lines":[{",".join(map(_encode_message, messages))}]' if messages else ""
        )
        if record.has_attachments() or (record.locations and len(record.locations) > 1):
            optional_fields += _encode_attachments_member(record)
        return (
            f"{self._encode_mutable_fields(record)},"
            f'"parent":{(parent and parent.record.journal_id) or "null"},'
            f'"startNs":{clock_ns - self._recorder.start_ns},'
            f'"lane":{_encode_lane(lane)}{optional_fields}'
        )

    def _get_rule_reference(self, rule: Rule) -> str:
        """Return the JSON that refers to `rule`, and write its definition on first use."""
        if (reference := self._rule_references.get((rule.id, rule.name))) is None:
            self._write_entry(
                "rule",
                id=rule.id,
                name=rule.name,
                template=rule.message_default_template,
                shortDescription=rule.short_description,
                fullDescription=rule.full_description,
                fullDescriptionMarkdown=rule.full_description_markdown,
                helpUri=rule.help_uri,
                level=SARIF_NAMES[rule.level],
                tags=get_tag_names(rule.tags),
            )
            reference = _quoted(rule.id)
            if any(rule_id == rule.id for rule_id, _ in list(self._rule_references)):
                reference += f',"ruleName":{_quoted(rule.name)}'
            self._rule_references[rule.id, rule.name] = reference
        return reference

    def _ensure_file(self) -> AppendOnlyFile | None:
        """Create the file and write its header, at most once. Return None if it is not writable."""
        with self._lock:
            if self._is_creation_attempted:
                return self._file
            try:
                file = self._create_file()
            except (OSError, ValueError) as error:
                self._stop_after_error(error)
                return None
            try:
                file.append_line(f"{_HEADER_PREFIX},{_encode_json(self._build_header(file))[1:]}\n")
            except BaseException as error:
                file.close()
                files.remove_file(file.path)
                if not isinstance(error, OSError):
                    raise
                self._stop_after_error(error)
                return None
            self._file, self._is_creation_attempted, self.path = file, True, file.path
            file.on_write_error, self._write = self._stop_after_error, file.append_line
            return file

    def _build_header(self, file: AppendOnlyFile) -> Json:
        recorder = self._recorder
        return {
            "run": self.run,
            "isChild": self.is_child,
            "isLocked": file.is_locked,
            "name": recorder.name,
            "version": recorder.version,
            "informationUri": recorder.information_uri,
            "sourceRoot": recorder.source_root,
            "host": recorder.host,
            "processId": recorder.process_id,
            "processToken": _PROCESS_TOKEN,
            "parentProcessId": get_parent_process_id(),
            "rank": recorder.rank,
            "startUnixNs": recorder.start_unix_ns,
            "startNs": perf_counter_ns() - recorder.start_ns,
        }

    def _write_entry(self, kind: str, /, **members: object) -> None:
        self._write(f"{_encode_json({'kind': kind, **members})}\n")

    def _write_if_possible(self, line: str) -> None:
        """The value of `_write` before the file is created and after it is closed."""
        if (file := self._ensure_file()) is not None:
            file.append_line(line)

    def _stop_after_error(self, error: Exception) -> None:
        """Stop writing permanently, because a line appended to a truncated one would be invalid."""
        reraise_interruption(error)
        file, self._file, self._is_creation_attempted = self._file, None, True
        self._write = self._write_if_possible
        if file is not None:
            self._stopped_file = file
            file.overwrite(len(_HEADER_PREFIX) - 1, b"1")
        cause = summarize_exception(error)
        text = f"The journal could not be written, so a crash would lose records: {cause}"
        self._recorder.add_notification(Notification(JOURNAL_INCOMPLETE, "unwritable", text))


def _encode_json(value: object) -> str:
    return encode_json(value).decode()


@functools.lru_cache(1024)
def _encode_lane(lane: Lane) -> str:
    return _encode_json(lane)


@functools.lru_cache(1024)
def _encode_uri(uri: str | None) -> str:
    return "null" if uri is None else _quoted(redact(uri))


def _encode_location(location: FrozenLocation | None) -> str:
    """Return `location` as a JSON array, redacted, and without most of its trailing nulls."""
    if location is None:
        return "null"
    uri, line, message, start_column, end_column, snippet, function, end_line, name = location
    if message or snippet or name:
        return _encode_json(location.redact_credentials())
    if not (start_column or end_column or function or end_line):
        return f"[{_encode_uri(uri)},{line or 'null'}]"
    return (
        f"[{_encode_uri(uri)},{line or 'null'},null,{start_column or 'null'},"
        f"{end_column or 'null'},null,{'null' if function is None else _quoted(function)},"
        f"{end_line or 'null'}]"
    )


@functools.lru_cache(1024)
def _encode_pass_prefix(rule: str, name: str, location: FrozenLocation | None, lane: Lane) -> str:
    """Return the start of a `pass` entry, without the members that differ between calls."""
    name = redact(name)
    return (
        f'{{"kind":"pass","name":{_quoted(name)},"rule":{rule},"level":"none",'
        f'"message":{_quoted(name)},"place":{_encode_location(location)},"lane":{_encode_lane(lane)}'
    )


@functools.lru_cache(1024)
def _encode_report_prefix(
    rule: str, level: Level, location: FrozenLocation | None, lane: Lane
) -> str:
    """Return the start of a `diagnostic` entry, without the members that differ between calls."""
    return (
        f'{{"kind":"diagnostic","rule":{rule},"level":"{SARIF_NAMES[level]}",'
        f'"place":{_encode_location(location)},"lane":{_encode_lane(lane)}'
    )


def _encode_attachments_member(record: Record) -> str:
    with SUPPRESS_ERRORS:  # Invalid attachments are reported when the log is saved.
        return f',"attachments":{_encode_json(encode_attachments(record))}'
    return ""


def _encode_message(message: object) -> str:
    form = MESSAGE_FORMS.get(type(message))
    text = _quoted(redact(message if isinstance(message, str) else to_text(message)))
    return text if form is None else f'{{"form":"{form}","text":{text}}}'
