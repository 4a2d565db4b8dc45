"""`Run`: the tool, timing, notifications and outcome of one SARIF run."""

import functools
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from diagnostics.render.formatting import format_count
from diagnostics.render.model.locations import LocationResolver, ResolvedLocation, SourceDirectory
from diagnostics.render.model.timeline import read_timeline
from diagnostics.sarif.reader import RunReader
from diagnostics.sarif.regions import split_lines
from diagnostics.sarif.timeline import get_first_invocation, get_start_time, parse_time
from diagnostics.sarif.types import Json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class ToolNotification(NamedTuple):
    """A tool's notification about its execution. `exception` is formatted as lines of text."""

    level: str
    text: str
    locations: tuple[ResolvedLocation, ...] = ()
    exception: tuple[str, ...] = ()
    rule: str = ""
    """The id of the associated rule."""
    descriptor: str = ""
    """The id of the notification's descriptor."""
    invocation_index: int = 0
    """The index in `Run.invocations` of the invocation that it belongs to."""


class Run:
    """A run, with the name and directory of the log that contains it."""

    def __init__(
        self, reader: RunReader, log_name: str = "", log_directory: Path | None = None
    ) -> None:
        self.reader = reader
        self.log_name = log_name
        self.log_directory = log_directory
        self.timeline = read_timeline(reader.timeline)
        self.locations = LocationResolver(reader, SourceDirectory(os.curdir))
        self.failures = reader.get_failures()
        self.was_stopped = reader.was_stopped and not self.failures
        self.invocation = get_first_invocation(reader.run)
        self.invocations: list[Json] = reader.run.get("invocations") or [{}]
        """Every invocation; one empty object if the run has none."""
        self.label = ""
        """The text that distinguishes this run in a report; "" if it is the only run."""

    @property
    def tool(self) -> str:
        driver = self.reader.descriptors.driver
        version = driver.get("version") or driver.get("semanticVersion", "")
        return f"{self.reader.tool_name} {version}".strip()

    @property
    def process(self) -> object:
        """A key that is equal for all runs of one process."""
        process_id = self.invocation.get("processId")
        return (
            self
            if process_id is None
            else (self.log_name, self.invocation.get("machine"), process_id)
        )

    @property
    def title(self) -> str:
        return self.label or self.tool

    @property
    def start_ns(self) -> int | None:
        """The run's start in nanoseconds since the epoch: the origin of its timeline."""
        start = get_start_time(self.reader.run)
        return None if start is None else (start - _EPOCH) // timedelta(microseconds=1) * 1000

    @property
    def duration_ns(self) -> int | None:
        """The wall time of its invocations or, if longer, of its passes; None if it is unknown."""
        starts, ends = (
            [time for item in self.invocations if (time := parse_time(item.get(key)))]
            for key in ("startTimeUtc", "endTimeUtc")
        )
        durations_ns = [pass_.end_ns for pass_ in self.timeline.passes]
        if starts and ends and max(ends) >= min(starts):
            durations_ns.append((max(ends) - min(starts)) // timedelta(microseconds=1) * 1000)
        return max(durations_ns, default=None)

    @property
    def failed_invocation_index(self) -> int:
        """The index of the first invocation that did not succeed, or 0 if there is none."""
        successes = [invocation.get("executionSuccessful") for invocation in self.invocations]
        return successes.index(False) if False in successes else 0

    def format_process_name(self, lane_index: int) -> str:
        """Return the tool, rank, host and process id of the lane at `lane_index`."""
        lane = self.timeline.get_lane(lane_index)
        rank = self.timeline.rank if lane.rank is None else lane.rank
        parts = (
            self.title,
            rank is not None and f"rank {rank}",
            lane.machine or self.invocation.get("machine"),
            lane.process_id is not None and f"pid {lane.process_id}",
        )
        return " · ".join(dict.fromkeys(part for part in parts if part))

    @property
    def reasons(self) -> list[ToolNotification]:
        """The error notifications of a failed run, followed by its exit statuses."""
        exit_statuses = map(_describe_exit_status, self.invocations if self.failures else ())
        return [
            *(
                notification
                for notification in self._notifications
                if notification.level == "error"
            ),
            *(
                ToolNotification("error", text, invocation_index=index)
                for index, text in enumerate(exit_statuses)
                if text
            ),
        ]

    @property
    def notifications(self) -> list[ToolNotification]:
        """The notifications below the level "error", and those for dropped items."""
        notifications = [
            notification for notification in self._notifications if notification.level != "error"
        ]
        for kind, noun in (("diagnostics", "diagnostic"), ("passes", "pass")):
            if dropped := self.timeline.dropped.get(kind):
                text = f"{format_count(dropped, noun)} counted but not stored"
                notifications.append(ToolNotification("warning", text))
        return notifications

    @functools.cached_property
    def _notifications(self) -> list[ToolNotification]:
        invocation_indexes = {
            id(notification): index
            for index, invocation in enumerate(self.invocations)
            for key in ("toolConfigurationNotifications", "toolExecutionNotifications")
            for notification in invocation.get(key, ())
        }
        return [
            ToolNotification(
                level,
                text or "an error" * (level == "error"),
                tuple(self.locations.resolve(location) for location in raw.get("locations", ())),
                tuple(self._format_exception(raw["exception"]) if "exception" in raw else ()),
                self._get_descriptor_id(raw.get("associatedRule", {}), "rules"),
                self._get_descriptor_id(raw.get("descriptor", {}), "notifications"),
                invocation_indexes[id(raw)],
            )
            for level, text, raw in self.reader.iter_raw_notifications()
        ]

    def _get_descriptor_id(self, reference: Json, kind: str) -> str:
        descriptor, _ = self.reader.descriptors.find_descriptor(reference, kind)
        return str(reference.get("id", descriptor.get("id", "")))

    def _format_exception(self, exception: Json) -> Iterator[str]:
        """Yield the lines of `exception`, its stack and its inner exceptions, depth first."""
        pending = [("", exception)]
        while pending:
            prefix, exception = pending.pop()
            fields = filter(None, (exception.get("kind"), exception.get("message")))
            yield from split_lines(prefix + (": ".join(fields) or "an exception"))
            for frame in exception.get("stack", {}).get("frames", ()):
                location = self.locations.resolve(frame.get("location", {}))
                yield "  at " + " ".join(
                    filter(None, (location.function, location.position, location.message))
                )
            pending += [
                ("caused by ", inner) for inner in exception.get("innerExceptions", [])[::-1]
            ]


def _describe_exit_status(invocation: Json) -> str:
    """Return the exit status of `invocation`, or "" if it succeeded (SARIF 3.20.6 to 3.20.10)."""
    if invocation.get("executionSuccessful"):
        return ""
    signal = invocation.get("exitSignalName", invocation.get("exitSignalNumber"))
    status = (
        f"exit code {invocation['exitCode']}" if "exitCode" in invocation else "",
        f"signal {signal}" if signal else "",
    )
    descriptions = (
        invocation.get(key) for key in ("exitCodeDescription", "processStartFailureMessage")
    )
    return ": ".join(filter(None, (", ".join(filter(None, status)), *descriptions)))
