"""The public functions, which convert sarif-om objects and paths to and from dictionaries."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from diagnostics.sarif.diffing import Diff, compare_runs
from diagnostics.sarif.errors import InvalidSarifError, Problem, SizeLimitError
from diagnostics.sarif.io import DEPTH_LIMIT_MESSAGE, MAX_SIZE, write_atomically
from diagnostics.sarif.merging import join_logs, relink_reproducers, set_log_directory
from diagnostics.sarif.om import from_model, get_sarif_om_name, to_model
from diagnostics.sarif.reader import read_document, read_log, read_runs, require_sarif_log
from diagnostics.sarif.schema import find_violations
from diagnostics.sarif.tolerance import Repair, iter_repair_warnings, repair_types
from diagnostics.sarif.types import Json
from diagnostics.sarif.validation import check_document, check_log
from diagnostics.sarif.writer import encode_log, find_unencodable

# sarif-om has no type annotations, so a `SarifLog` is `Any` to a type checker.
SarifLog = Any


def load(path: str | os.PathLike[str], *, max_size: int = MAX_SIZE) -> SarifLog:
    """Read any tool's log, gzipped or not, as a sarif-om `SarifLog`.

    The log need not be valid. Invalid values, such as an unknown level or a number in a string, are
    repaired, with one `UserWarning` for each kind. A `level` that a result inherits from its rule
    is None. A property bag's keys are its attributes: see `vars(bag)`.

    Raises `UnreadableError` if the file is not SARIF 2.1.0 or decompresses to more than `max_size`
    bytes, and `OSError` if it cannot be opened.
    """
    with _add_max_size_hint():
        return to_model(_read_and_warn(path, max_size))


def dump(log: SarifLog | Json, path: str | os.PathLike[str]) -> None:
    """Write a `SarifLog` or a dictionary to `path` atomically; gzipped if it ends in `.gz`.

    Raises `InvalidSarifError`, and writes nothing, if `log` violates the schema. A malformed URI or
    timestamp, which many tools write, is written unchanged; `validate` reports it.
    """
    data = _copy_as_json(log)
    if problems := [
        violation.problem for violation in find_violations(data) if violation.keyword != "format"
    ]:
        raise InvalidSarifError(problems)
    write_atomically(path, encode_log(data))


def validate(
    log_or_path: SarifLog | Json | str | os.PathLike[str], *, max_size: int = MAX_SIZE
) -> list[Problem]:
    """Return the log's violations of the schema and the specification; `[]` if it is valid.

    Raises the same exceptions as `load` for a file that cannot be read as SARIF.

    >>> for problem in validate({"version": "2.1.0", "runs": [{}]}):
    ...     print(problem.pointer, problem.message)
    /runs/0 'tool' is a required property
    """
    if isinstance(log_or_path, str | os.PathLike):
        with _add_max_size_hint():
            return check_document(read_document(log_or_path, max_size)).errors
    try:
        return check_log(_copy_as_json(log_or_path)).errors
    except InvalidSarifError as error:
        return error.problems


def merge(logs: Iterable[SarifLog | Json | str | os.PathLike[str]]) -> SarifLog:
    """Return one `SarifLog` with every run of `logs`, in order. The inputs are not modified.

    The result refers to snapshots and reproducers at their original paths. The `diagnostics merge`
    command also copies the snapshots.
    """
    if isinstance(logs, str | os.PathLike | dict) or not isinstance(logs, Iterable):
        raise TypeError(
            f"logs: expected an iterable of logs or paths, got {type(logs).__name__}"
            " (call merge([first, second]))"
        )
    return to_model(join_logs([_load_working_copy(log) for log in logs]))


def diff(
    old: SarifLog | Json | str | os.PathLike[str], new: SarifLog | Json | str | os.PathLike[str]
) -> Diff:
    """Return the differences between two logs or files. Moved code does not count as a change."""
    return compare_runs(read_runs(_load_working_copy(old)), read_runs(_load_working_copy(new)))


@contextlib.contextmanager
def _add_max_size_hint() -> Iterator[None]:
    try:
        yield
    except SizeLimitError as error:
        raise SizeLimitError(f"{error} (increase max_size)") from None


def _load_working_copy(log_or_path: Any) -> Json:
    """Return a mutable copy of the log, with the guarantees of `read_log`."""
    if isinstance(log_or_path, str | os.PathLike):
        log = _read_and_warn(log_or_path, MAX_SIZE)
        set_log_directory(log, os.path.dirname(log_or_path))
        relink_reproducers(log, os.path.dirname(log_or_path), None)
    else:
        log = require_sarif_log(_copy_as_json(log_or_path))
        _warn_about_repairs(repair_types(log), "")
    return log


def _read_and_warn(path: str | os.PathLike[str], max_size: int) -> Json:
    repairs: list[Repair] = []
    log = read_log(path, max_size, repairs)
    _warn_about_repairs(repairs, f"{path}: ")
    return log


def _warn_about_repairs(repairs: list[Repair], prefix: str) -> None:
    for warning in iter_repair_warnings(repairs):
        warnings.warn(f"{prefix}{warning}", stacklevel=4)


def _copy_as_json(log: Any) -> Json:
    """Return a deep copy of `log` as a dictionary.

    Raises `InvalidSarifError` if any of its values is not JSON serializable.
    """
    if not isinstance(log, Mapping) and get_sarif_om_name(log.__class__) != "SarifLog":
        type_name = type(log).__name__
        raise TypeError(
            f"expected a dict or a SarifLog, as context.sarif_log() returns, got {type_name}"
        )
    try:
        data = from_model(log)
    except RecursionError:
        raise InvalidSarifError(
            [Problem("", f"{DEPTH_LIMIT_MESSAGE}, or there is a circular reference")]
        ) from None
    if problems := list(find_unencodable(data)):
        raise InvalidSarifError(problems)
    return data
