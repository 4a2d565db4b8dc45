"""Reproducers: for a failing pass, a directory beside the log with the input to rerun it."""

__lazy_modules__ = ["shutil", "tempfile"]

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from logging import ERROR
from pathlib import Path
from typing import override

from diagnostics.core.diagnostic import Diagnostic, get_record, notify_changed
from diagnostics.core.hooks import Hook
from diagnostics.core.notifications import ExceptionGuard
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder
from diagnostics.core.reproducer_directories import (
    DIRECTORY_SUFFIX,
    create_numbered_directory,
    remove_manifest_files,
    write_manifest,
)
from diagnostics.core.state import suspend_recording
from diagnostics.rules.builtin import CALLBACK_FAILED
from diagnostics.sarif.io import is_stream
from diagnostics.sarif.markdown import REPRODUCER_HINT

MAX_REPRODUCERS = 50


class ReproducerHook(Hook):
    """Calls `write(directory)` before the pass, so that the pass's input survives a segfault.

    The directory is retained only if this is the innermost failing pass.
    """

    def __init__(self, write: Callable[[Path], object]) -> None:
        self._write = write
        self.directory: Path | None = None

    @override
    def before_pass(self, pass_: Pass) -> None:
        self.directory = None
        if pass_.recorder.options.reproducers:
            self.directory = write_reproducer(pass_.recorder, pass_.name, self._write)
            if self.directory is not None:
                attach_reproducer(pass_.diagnostic, self.directory)

    @override
    def after_pass(self, pass_: Pass) -> None:
        results = [
            result
            for result in pass_.results
            if not _has_other_reproducer(result, excluded=self.directory)
        ]
        if self.directory is None:
            if results and not pass_.recorder.options.reproducers:
                log_reproducer_hint(results[0])
            return
        if not results or results[0] is not pass_.diagnostic:
            attach_reproducer(pass_.diagnostic, None)
        if results and len(pass_.recorder.reproducers) <= MAX_REPRODUCERS:
            attach_reproducer(results[0], self.directory)
        else:
            attach_reproducer(pass_.diagnostic, None)
            discard_reproducer(pass_.recorder, self.directory)

    @override
    def after_pass_failed(self, pass_: Pass, exception: Exception) -> None:
        self.after_pass(pass_)

    def get_attached_directory(self, result: Diagnostic) -> Path | None:
        """Return this hook's directory if it is the reproducer of `result`, or else None."""
        return (
            self.directory
            if self.directory and get_record(result).reproducer == str(self.directory)
            else None
        )


def create_text_reproducer_hook(ir: Callable[[], object]) -> ReproducerHook:
    """Return a hook that saves the text of `ir()` as `input.ir`."""

    def write_input(directory: Path) -> None:
        (directory / "input.ir").write_bytes(str(ir()).encode(errors="backslashreplace"))

    return ReproducerHook(write_input)


def _has_other_reproducer(result: Diagnostic, excluded: Path | None) -> bool:
    return get_record(result).reproducer not in (None, excluded and str(excluded))


def log_reproducer_hint(result: Diagnostic) -> None:
    """Add a message to `result` that explains how to enable reproducers."""
    if REPRODUCER_HINT not in result.additional_messages:
        result.log(ERROR, REPRODUCER_HINT)


def write_reproducer(recorder: Recorder, name: str, write: Callable[[Path], object]) -> Path | None:
    """Return a new directory that `write` has filled. On failure, notify and return None."""
    directory = None
    with ExceptionGuard(recorder.notify, CALLBACK_FAILED, "Writing a reproducer"):
        directory = create_numbered_directory(_get_root_directory(recorder), name)
        recorder.reproducers.add(str(directory))
        add_to_reproducer(directory, write)
        return directory
    if directory is not None:
        discard_reproducer(recorder, directory)
    return None


def add_to_reproducer(directory: Path, write: Callable[[Path], object]) -> None:
    """Call `write(directory)`, and add its files to the manifest for a later run to delete."""
    try:
        with suspend_recording():
            write(directory)
    finally:
        write_manifest(directory)


def attach_reproducer(result: Diagnostic, directory: Path | None) -> None:
    """Set `directory` as the reproducer of `result`. None clears it."""
    if get_record(result).reproducer != (path := None if directory is None else str(directory)):
        get_record(result).reproducer = path
        notify_changed(result)


def discard_reproducer(recorder: Recorder, directory: Path) -> None:
    recorder.reproducers.discard(str(directory))
    remove_manifest_files(directory)


def _get_root_directory(recorder: Recorder) -> Path:
    if recorder.output is not None and not is_stream(recorder.output.path):
        return Path(recorder.output.path + DIRECTORY_SUFFIX)
    if recorder.temporary_directory is None:  # Used until `dump` specifies the log's path.
        name = f"{os.urandom(8).hex()}{DIRECTORY_SUFFIX}"
        recorder.temporary_directory = os.path.join(_get_temporary_root(os.getpid()), name)
    return Path(recorder.temporary_directory)


@functools.cache
def _get_temporary_root(process_id: int) -> str:
    """Return the private directory of `process_id`, which is removed when that process exits."""
    directory = tempfile.mkdtemp(DIRECTORY_SUFFIX)

    @atexit.register
    def remove_directory() -> None:
        if os.getpid() == process_id:
            shutil.rmtree(directory, ignore_errors=True)

    return directory
