"""Conversion of a recorder to a validated SARIF run, for saving and for recovery."""

import datetime
import re
from collections.abc import Iterator, Sequence
from time import perf_counter_ns

from diagnostics.core.interpreters import IS_MAIN_INTERPRETER
from diagnostics.core.locations import freeze_location
from diagnostics.core.notifications import Notification
from diagnostics.core.recorder import Recorder
from diagnostics.core.sarif_locations import NO_SIDECAR_FILES, LocationBuilder, SidecarFiles
from diagnostics.credentials import redact
from diagnostics.rules.rule import SARIF_NAMES, Rule, build_descriptor
from diagnostics.sarif import messages, regions, uris
from diagnostics.sarif.schema import SCHEMA_URI, require_valid
from diagnostics.sarif.types import Json
from diagnostics.sarif.writer import encode_json, encode_log
from diagnostics.storage.to_sarif.results import ResultEncoder, match_encoding
from diagnostics.storage.to_sarif.timeline import TimelineBuilder

_NUMBER = "(?:0|[1-9][0-9]*)"
_PRERELEASE = f"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMANTIC_VERSION = re.compile(  # Semantic Versioning 2.0.0, as SARIF 3.19.12 requires.
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_PRERELEASE}(\.{_PRERELEASE})*)?"
    r"(\+[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?"
)


def encode_runs(
    recorders: Sequence[Recorder],
    sidecar_files: SidecarFiles = NO_SIDECAR_FILES,
    other_runs: Sequence[Json] = (),
    *,
    should_validate: bool = True,
) -> Iterator[bytes]:
    """Return the chunks of a log that has `other_runs` and then one run for each of `recorders`.

    `InvalidSarifError` is raised by this call, not during iteration. Validation may be disabled
    only if the bytes never reach a user or are validated later.
    """
    # jsonschema-rs cannot be imported in a subinterpreter.
    should_validate = should_validate and IS_MAIN_INTERPRETER
    builders = [_RunBuilder(recorder, sidecar_files, should_validate) for recorder in recorders]
    runs = [builder.build_metadata() for builder in builders]
    log = {"$schema": SCHEMA_URI, "version": "2.1.0", "runs": [*other_runs, *runs]}
    if should_validate:
        require_valid(log)
    for run, builder in zip(runs, builders, strict=True):
        run |= builder.build_contents()
    return encode_log(log)


def ensure_rule_index(run: Json, rule: Rule) -> int:
    """Return the index of `rule` in the finished `run`, adding the rule if it is missing."""
    descriptors = run["tool"]["driver"].setdefault("rules", [])
    if all(descriptor.get("id") != rule.id for descriptor in descriptors):
        descriptors.append(build_descriptor(rule))
    return next(
        index for index, descriptor in enumerate(descriptors) if descriptor.get("id") == rule.id
    )


def format_utc_time(recorder: Recorder, clock_ns: int) -> str:
    """Return `clock_ns`, a reading of the clock of `recorder`, as an ISO 8601 time in UTC."""
    unix_ns = recorder.start_unix_ns + clock_ns - recorder.start_ns
    timestamp = datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=unix_ns // 1000)
    return timestamp.isoformat(timespec="microseconds") + "Z"


class _RunBuilder:
    """Builds the SARIF run of one recorder."""

    def __init__(
        self, recorder: Recorder, sidecar_files: SidecarFiles, should_validate: bool
    ) -> None:
        self._recorder = recorder
        self._log_directory = (
            sidecar_files.log_directory
            if sidecar_files.snapshot_directory and recorder.snapshots
            else ""
        )
        self._end_ns = recorder.end_ns or perf_counter_ns()
        self._locations = LocationBuilder(recorder.source_root, sidecar_files)

        # Copy the lists, because other threads may still be recording. A pass that ends between the
        # two copies is in both, so remove duplicates.
        passes = list(recorder.passes)
        unfinished = [pass_.diagnostic for pass_ in passes if pass_.duration_ns is None]
        diagnostics = list(recorder.diagnostics)
        if unfinished:
            diagnostics = list(dict.fromkeys(diagnostics + unfinished))
        self._timeline = TimelineBuilder(recorder, passes, self._end_ns, self._locations)
        encoder = ResultEncoder(self._locations, self._notify, should_validate)
        self._results = encoder.encode_results(diagnostics, self._timeline)
        self._rules = encoder.list_rules()

    def build_metadata(self) -> Json:
        """Return the run without its results and its timeline."""
        recorder = self._recorder
        driver: Json = {"name": recorder.name, "version": recorder.version}
        if _SEMANTIC_VERSION.fullmatch(recorder.version):
            driver["semanticVersion"] = recorder.version
        if information_uri := uris.to_absolute_uri(recorder.information_uri or ""):
            driver["informationUri"] = information_uri
        driver["rules"] = [build_descriptor(rule) for rule in self._rules]
        invocation: Json = {
            "executionSuccessful": recorder.is_successful,
            "startTimeUtc": format_utc_time(recorder, recorder.start_ns),
            "endTimeUtc": format_utc_time(recorder, self._end_ns),
            "machine": recorder.host,
            "processId": recorder.process_id,
        }
        if notifications := list(recorder.notifications.values()):
            rules = {
                notification.rule.id: notification.rule for notification in notifications
            }.values()
            driver["notifications"] = [build_descriptor(rule) for rule in rules]
            invocation["toolExecutionNotifications"] = list(
                map(self._build_notification, notifications)
            )
        bases = {uris.SOURCE_ROOT: uris.build_base_location(recorder.source_root)}
        if self._log_directory:
            bases[uris.LOG_DIRECTORY_BASE] = uris.build_base_location(self._log_directory)
        metadata = {
            "tool": {"driver": driver},
            "invocations": [invocation],
            "originalUriBaseIds": bases,
            "columnKind": regions.COLUMN_KIND,
        }
        return match_encoding(metadata, encode_json(metadata))

    def build_contents(self) -> Json:
        """Return the results and timeline, encoded in a form that only `encode_log` takes."""
        return {
            "results": self._results,
            "properties": {"diagnostics": self._timeline.build()},
        }

    def _build_notification(self, notification: Notification) -> Json:
        rule, _, text, origin = notification
        sarif_notification: Json = {
            "descriptor": {"id": rule.id},
            "level": SARIF_NAMES[rule.level],
            "message": messages.build_message(redact(text)),
        }
        if origin and (location := self._locations.get_location(freeze_location(origin))):
            sarif_notification["locations"] = [location]
        return sarif_notification

    def _notify(self, notification: Notification) -> None:
        self._recorder.add_notification(notification)
