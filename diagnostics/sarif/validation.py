"""Validation of a log against the schema, the specification and GitHub's limits."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from diagnostics.sarif.checks import SPECIFICATION_CHECKS, CheckedRun, Issue
from diagnostics.sarif.errors import Problem, UnreadableError, create_problem, quote
from diagnostics.sarif.github import limits
from diagnostics.sarif.io import NOT_FINITE_MESSAGE
from diagnostics.sarif.reader import Document, RunReader
from diagnostics.sarif.schema import (
    SCHEMA_URI,
    collect_objects,
    find_json_paths,
    find_violations,
)
from diagnostics.sarif.timeline import find_timeline_problems
from diagnostics.sarif.tolerance import repair_types
from diagnostics.sarif.types import Json

# The last two release candidates are the final schema under an older name.
_FINAL_SCHEMA = re.compile(r"sarif(-schema)?-2\.1\.0(-rtm\.[56])?(\.json)?#?$")


class ValidationResult(NamedTuple):
    """The problems in a log. The log is valid if `errors` is empty."""

    errors: list[Problem]
    warnings: list[Problem]


def check_document(document: Document, *, github: bool = False) -> ValidationResult:
    """Validate the log of `document`, and also its encoding, numbers and trailing text."""
    result = check_log(document.log, github=github)
    if document.encoding == "utf-8-sig":  # RFC 8259, 8.1: writers must not, readers may ignore it.
        cause = "the file starts with a byte order mark, which some readers reject (remove it)"
        (result.errors if github else result.warnings).insert(0, Problem("", cause))
    elif document.encoding != "utf-8":  # SARIF 3.1
        cause = f"invalid encoding: expected UTF-8, got {document.encoding.upper()}"
        result.errors.insert(0, Problem("", cause))
    for literal in dict.fromkeys(document.non_finite):
        result.errors.append(
            Problem("", f"{quote(literal)} {NOT_FINITE_MESSAGE} (write it as a string)")
        )
    if document.trailer:
        cause = (
            f"unexpected text after the JSON: {quote(document.trailer)} (keep it out of the file)"
        )
        result.errors.append(Problem("", cause))
    return result


def check_log(log: Json, *, github: bool = False, specification: bool = True) -> ValidationResult:
    """Validate `log`. Values of the wrong type are reported and then repaired in place.

    `github` adds GitHub's limits, and `specification` the checks that the schema cannot express.
    """
    schema_violations = find_violations(log)
    result = ValidationResult([violation.problem for violation in schema_violations], [])
    if any(violation.keyword in ("type", "enum") for violation in schema_violations):
        try:
            repair_types(log)
        except UnreadableError:
            return result  # The remaining checks require valid types.
    reported = {problem.pointer for problem in result.errors}
    issues = list(_check_log_properties(log, github))
    checks = (SPECIFICATION_CHECKS if specification else ()) + (limits.RUN_CHECKS if github else ())
    for run in log.get("runs") or ():
        reader = RunReader(run)
        checked = CheckedRun(log, run, collect_objects([run], "run"), reader.descriptors, reader)
        issues += (issue for check in checks for issue in check(checked))
    json_paths = find_json_paths(log, {id(issue.owner) for issue in issues})
    order = {identity: position for position, identity in enumerate(json_paths)}
    for issue in sorted(issues, key=lambda issue: order[id(issue.owner)]):
        problem = create_problem((*json_paths[id(issue.owner)], *issue.json_path), issue.message)
        if not issue.json_path or problem.pointer not in reported:
            (result.warnings if issue.is_warning else result.errors).append(problem)
    for index, run in enumerate(log.get("runs") or ()):
        result.warnings.extend(find_timeline_problems(run, ("runs", index)))
    return result


def _check_log_properties(log: Json, github: bool) -> Iterator[Issue]:
    if "$schema" in log and not _FINAL_SCHEMA.search(log["$schema"]):  # SARIF 3.13.3
        cause = f"{quote(log['$schema'])} is not the final 2.1.0 schema (use {SCHEMA_URI})"
        yield Issue(log, ("$schema",), cause, is_warning=True)
    if github:
        yield from limits.check_upload(log)
