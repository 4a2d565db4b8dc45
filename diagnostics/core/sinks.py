"""The interfaces through which a recorder reaches the `storage` package, which implements them."""

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from diagnostics.core.notifications import Notification
    from diagnostics.core.passes import Pass
    from diagnostics.core.record import Record
    from diagnostics.core.recorder import Failure
    from diagnostics.core.state import Lane


class RunJournal(Protocol):
    """Receives each event of a run as it is recorded."""

    is_child: bool
    """Whether it contains a worker process's shard of the run."""

    def diagnostic_logged(self, record: Record) -> None: ...

    def diagnostic_reported(
        self, record: Record, message: str, parent: Pass | None, lane: Lane, clock_ns: int
    ) -> None: ...

    def pass_started(self, pass_: Pass, /) -> None: ...

    def pass_ended(self, pass_: Pass, /, is_logged: bool) -> None: ...

    def message_added(self, record: Record, line: str) -> None: ...

    def diagnostic_changed(self, record: Record) -> None: ...

    def attachments_changed(self, record: Record) -> None: ...

    def stat_added(self, pass_: Pass | None, /, name: str, value: int) -> None: ...

    def notification_added(self, notification: Notification) -> None: ...

    def checks_changed(self, checks: Any) -> None: ...

    def failure_recorded(self, failure: Failure) -> None: ...

    def verifier_ran(self) -> None: ...

    def run_failed(self) -> None: ...


class RunOutput(Protocol):
    """The destination of a run's journal and log."""

    path: str
    run: str
    """The identifier that the run's processes share."""
    is_child: bool
    """Whether another process saves the run."""

    def merge_worker_journals(self) -> None: ...

    def has_parent_saved(self) -> bool: ...

    def create_open_marker(self) -> None: ...

    def remove_open_marker(self) -> None: ...

    def detach_in_child(self) -> None: ...

    def reset_after_fork(self, is_open: bool) -> None: ...
