"""Reporting of a process that terminated without closing the contexts in its journals."""

import os
import signal
import sys
from logging import ERROR
from typing import NamedTuple

from diagnostics.core.attachments import create_stack
from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.frames import select_user_location
from diagnostics.core.locations import Location
from diagnostics.core.notifications import Notification
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Failure
from diagnostics.core.source_files import to_absolute_path
from diagnostics.rules.builtin import JOURNAL_STOPPED, PROCESS_DIED, PROCESS_STOPPED, WORKER_EXITED
from diagnostics.sarif.io import stat_or_none
from diagnostics.storage.journal.replay import Replay
from diagnostics.storage.journal.stack_dump_parser import (
    ThreadStack,
    drop_handler_frames,
    find_innermost_library,
    parse_native_stack,
    parse_threads,
)
from diagnostics.storage.terminations import Termination, describe_exit_status

_STILL_RUNNING = "was still running"


def report_termination(
    replays: list[Replay], observed: Termination | None, is_parent_alive: bool
) -> dict[Replay, Diagnostic]:
    """Finish the `replays` of one process, and return the results that describe its termination.

    `observed` is what `diagnostics run` observed of the termination, if anything. A process gets
    one such result, in the most recently opened context that has an open pass. `is_parent_alive`
    means that the caller is the process's parent, so a SIGTERM did not terminate the whole job.
    """
    termination = observed or _infer_termination(replays)
    results: dict[Replay, Diagnostic] = {}
    unclosed = []
    for replay in replays:
        reproducers = _finish_open_passes(replay, termination)
        if replay.journal.header.get("stopped") and not replay.is_closed:
            results[replay] = _report_stopped_journal(replay, termination)
        elif not replay.is_closed:
            unclosed.append((replay, reproducers))
    if not unclosed:
        return results
    with_open_passes = [pair for pair in unclosed if pair[0].open_passes]
    selected, reproducers = with_open_passes[-1] if with_open_passes else unclosed[0]
    has_parent = selected.is_child or is_parent_alive
    is_stopped = termination.was_stopped or (has_parent and termination.is_external_sigterm)
    if is_stopped and (with_open_passes or not selected.is_child):
        results[selected] = _report_stop(selected)
    elif not is_stopped and (
        with_open_passes or _is_failure_outside_passes(selected, termination, observed)
    ):
        results[selected] = _report_crash(selected, termination, reproducers)
    elif selected.is_child and not is_stopped and termination.status and not selected.has_errors():
        text = f"A child process {describe_exit_status(termination.status, 'exited')}."
        selected.recorder.add_notification(Notification(WORKER_EXITED, text, text))
    for replay, _ in unclosed:
        if not replay.is_child:
            replay.recorder.was_stopped = is_stopped
            has_crashed = selected in results and not is_stopped
            replay.has_failed |= has_crashed or (not is_stopped and replay.has_errors())
    return results


def _infer_termination(replays: list[Replay]) -> Termination:
    """Return the termination that the first stack dump in the journals implies, if there is one."""
    for journal in (replay.journal for replay in replays if replay.journal.stack_dump):
        status = stat_or_none(journal.path)
        return Termination(
            stack_dump=journal.stack_dump, dumped_unix_ns=status and status.st_mtime_ns
        )
    return Termination()


def _is_failure_outside_passes(
    replay: Replay, termination: Termination, observed: Termination | None
) -> bool:
    """Return whether `termination` is a failure although no pass was open.

    Pool workers always exit without closing their context, and other subprocesses may too.
    """
    if termination.fatal_error is not None or termination.was_killed:
        return True
    return not replay.is_child and (observed is None or bool(termination.status))


def _finish_open_passes(replay: Replay, termination: Termination) -> dict[Pass, str | None]:
    """Set the duration of each open pass, and return the reproducer of each one's input."""
    recorder = replay.recorder
    is_up_to_date = not (replay.is_closed or replay.journal.header.get("stopped"))
    is_timed = is_up_to_date and termination.end_unix_ns is not None
    if is_up_to_date:
        replay.latest_ns = max(replay.latest_ns, _get_termination_ns(replay, termination))
    reproducers = {}
    for pass_ in replay.open_passes.values():
        pass_.duration_ns = max(replay.latest_ns - pass_.start_ns, 1)
        pass_.is_terminated = not is_timed
        reproducers[pass_], pass_.record.reproducer = pass_.record.reproducer, None
        recorder.store_recovered(pass_.diagnostic)
    if not replay.is_running:
        recorder.abandoned_reproducers.update(filter(None, reproducers.values()))
    return reproducers


def _get_termination_ns(replay: Replay, termination: Termination) -> int:
    """Return a lower bound on the time of `termination`, on the recorder's clock.

    The parent may detect a crash only after other processes have failed because of it.
    """
    recorder = replay.recorder
    if termination.end_unix_ns is None:
        return replay.last_record_ns
    observed_ns = recorder.start_ns + termination.end_unix_ns - recorder.start_unix_ns
    return max(replay.last_record_ns, observed_ns)


class _InnermostPasses(NamedTuple):
    in_active_thread: Pass | None
    """The innermost open pass of the thread that wrote the last record."""
    in_other_threads: list[Pass]


def _find_innermost_passes(replay: Replay) -> _InnermostPasses:
    last_start = get_record(replay.last_active).get_event_origin() if replay.last_active else None
    parents = {pass_.parent for pass_ in replay.open_passes.values()}
    leaves = [pass_ for pass_ in replay.open_passes.values() if pass_ not in parents]
    leaves.sort(key=lambda pass_: last_start is not None and pass_.lane == last_start[1])
    return _InnermostPasses(leaves.pop() if leaves else None, leaves)


def _format_message(replay: Replay, outcome: str, pass_: Pass | None) -> str:
    """Return the sentence that says that the process `outcome` (such as "died") in `pass_`."""
    subject = "A child process" if replay.is_child else "The process"
    if pass_ is not None:
        return f"{subject} {outcome} {pass_.describe_position()}."
    if outcome in ("died", _STILL_RUNNING):
        return f"{subject} {outcome} outside any pass."
    return f"{subject} {outcome}."


def _describe_outcome(replay: Replay, termination: Termination) -> str:
    """Return the verb phrase for `termination`, such as "was terminated"."""
    if termination.fatal_error is not None and not termination.was_killed:
        return f"crashed ({termination.fatal_error})"
    if termination.status is not None:
        return describe_exit_status(termination.status)
    if termination.is_external_sigterm:
        return "was terminated"
    return _STILL_RUNNING if replay.is_running else "died"


def _report_stop(replay: Replay) -> Diagnostic:
    pass_ = _find_innermost_passes(replay).in_active_thread
    return replay.add_result(PROCESS_STOPPED, _format_message(replay, "was stopped", pass_), pass_)


def _report_stopped_journal(replay: Replay, termination: Termination) -> Diagnostic:
    replay.has_failed = True
    if not termination.status:
        return replay.add_result(JOURNAL_STOPPED, JOURNAL_STOPPED.format_message(), None)
    message = _format_message(replay, _describe_outcome(replay, termination), None)
    result = replay.add_result(JOURNAL_STOPPED, message, None)
    result.error(JOURNAL_STOPPED.format_message())
    _add_termination_details(result, termination, replay.recorder.source_root)
    return result


def _report_crash(
    replay: Replay, termination: Termination, reproducers: dict[Pass, str | None]
) -> Diagnostic:
    """Add and return a `process-died` result, with the nearest enclosing pass's reproducer."""
    pass_, other_thread_passes = _find_innermost_passes(replay)
    message = _format_message(replay, _describe_outcome(replay, termination), pass_)
    result = replay.add_result(PROCESS_DIED, message, pass_)
    for other_pass in other_thread_passes:
        result.error("Also open: %s, in thread %s", other_pass.path, other_pass.lane[1])
    _add_termination_details(result, termination, replay.recorder.source_root)
    record = get_record(result)
    while pass_ is not None and record.reproducer is None:
        record.reproducer, pass_ = reproducers.get(pass_), pass_.parent
    if record.reproducer is not None:
        replay.recorder.reproducers.add(record.reproducer)
    clock_ns = _get_termination_ns(replay, termination)
    parent_process_id = replay.journal.header.get("parentProcessId")
    replay.recorder.record_failure(
        Failure(record, clock_ns, termination.is_external_sigterm, parent_process_id)
    )
    return result


def _add_termination_details(
    result: Diagnostic, termination: Termination, source_root: str
) -> None:
    """Add the stacks to `result`, or else the reason why there are none."""
    threads = parse_threads(termination.stack_dump)
    if termination.fatal_error or (
        threads and (termination.status is None or termination.was_killed)
    ):
        _add_stacks(result, threads, termination.stack_dump, source_root)
    elif termination.status is not None and not termination.was_killed:
        result.error("Python's exit handlers did not run, as after os._exit or a native exit().")
    elif sys.platform != "win32" and termination.status == -signal.SIGKILL:
        result.error("SIGKILL leaves no stack trace. It is often sent by the out-of-memory killer.")


def _add_stacks(
    result: Diagnostic, threads: list[ThreadStack], dump: str, source_root: str
) -> None:
    """Add the Python stacks in `threads` and the C stack in `dump` to `result`."""
    native_frames = parse_native_stack(dump)
    if library := find_innermost_library(native_frames):
        result.error("Innermost native library: %s", library)
        result.properties["nativeLibrary"] = library
    candidates = [thread for thread in threads if thread.is_current] or threads
    if candidates and (current_thread := candidates[-1]).frames:
        result.with_stack(create_stack(current_thread.frames, "The Python stack at the signal"))
        if (location := select_user_location(current_thread.frames, source_root)) is not None:
            result.locations = [location]
        other_threads = [thread for thread in threads if thread is not current_thread]
        for thread in [current_thread, *other_threads]:
            title = "Python stack" if thread is current_thread else "Another thread"
            name = f" ({thread.name})" if thread.name else ""
            with result.log_section(ERROR, "%s%s, innermost call first", title, name):
                result.error("\n".join(map(_format_frame, thread.frames)))
    if native_frames := drop_handler_frames(native_frames) or native_frames:
        with result.log_section(ERROR, "C stack, innermost call first"):
            result.error("\n".join(" ".join(frame).strip() for frame in native_frames))


def _format_frame(location: Location) -> str:
    path = str(location.uri).removeprefix(os.path.join(to_absolute_path(), ""))
    return f'File "{path}", line {location.line or "?"}, in {location.function}'
