"""One result for each exception and its wrappers: its message, and its deduplication."""

from collections.abc import Callable
from logging import DEBUG, ERROR
from typing import TYPE_CHECKING

import attrs

from diagnostics.core.diagnostic import (
    Diagnostic,
    RuntimeErrorWithDiagnostic,
    create_diagnostic,
    get_record,
    is_active_error,
    log_exception,
    notify_changed,
    set_level_and_message,
)
from diagnostics.core.exception_identity import ExceptionIdentity
from diagnostics.core.exceptions import (
    flatten_group,
    get_cause_chain,
    get_chain_locations,
    get_explicit_cause,
    get_notes,
    is_from_process_pool,
)
from diagnostics.core.frames import get_stack_locations, select_user_location
from diagnostics.core.locations import Location, find_explicit_location
from diagnostics.core.notifications import SUPPRESS_ERRORS
from diagnostics.core.options import DiagnosticOptions, find_exception_rule
from diagnostics.core.quiet import LazyString
from diagnostics.core.text import (
    get_type_and_text,
    strip_colors,
    summarize_first_line,
    to_text,
    truncate_middle,
)
from diagnostics.core.tracebacks import format_traceback
from diagnostics.rules.builtin import EXCEPTION, PASS
from diagnostics.rules.rule import Level, Rule

if TYPE_CHECKING:
    from diagnostics.core.recorder import Recorder

_MAX_TRACKED_EXCEPTIONS = 1024


def get_rule_for_exception(exception: BaseException, options: DiagnosticOptions) -> Rule:
    """Return the rule in `exception_rules` for `exception` or a cause, or else `EXCEPTION`."""
    match = _find_custom_rule(exception, options)
    return EXCEPTION if match is None else match[1]


def _find_custom_rule(
    exception: BaseException, options: DiagnosticOptions
) -> tuple[BaseException, Rule] | None:
    """Return the innermost exception of the chain whose class has a rule, and that rule."""
    for chained in reversed(get_cause_chain(exception)) if options.exception_rules else ():
        if (rule := find_exception_rule(options, type(chained))) is not None:
            return chained, rule
    return None


def describe_exception(
    diagnostic: Diagnostic, exception: BaseException, recorder: Recorder, detail: str
) -> None:
    """Set the message and the location of `diagnostic` from `exception`, and log its traceback.

    The message starts with the root cause, and includes `detail`. The location is in the user's
    code if possible.
    """
    record, chain = get_record(diagnostic), get_cause_chain(exception)
    if is_from_process_pool(chain[-1]):
        recorder.failures.pool_results[diagnostic] = len(record.log_messages)
    custom = _find_custom_rule(exception, recorder.options)
    record.message = (
        _format_chain_summary(chain, detail)
        if custom is None
        else _get_exception_message(custom[0])
    )
    record.suppression = None  # The suppression applied to the previous message.
    record.raised = get_type_and_text(chain[-1])
    frame = select_user_location(
        [*get_chain_locations(chain), *get_stack_locations()], recorder.source_root
    )
    if location := _find_explicit_location(chain, frame, recorder) or frame:
        diagnostic.locations = [location, *record.get_explicit_locations()]
    for find_source in list(recorder.failures.source_finders.values()):
        with SUPPRESS_ERRORS:
            if (source := find_source(chain[-1])) is not None:
                diagnostic.locations[:1] = [source]
                diagnostic.with_related_location(
                    frame and attrs.evolve(frame, message="Raised here")
                )
    if diagnostic.source_exception is not exception:
        # An error in the compiler's input needs no traceback of the compiler.
        log_exception(diagnostic, ERROR if custom is None else DEBUG, exception)
    _log_new_notes(diagnostic, chain)


def _log_new_notes(diagnostic: Diagnostic, exceptions: list[BaseException]) -> None:
    """Log the notes that no traceback has shown. Outer frames add more as an exception unwinds."""
    record = get_record(diagnostic)
    for note in get_notes(exceptions):
        if note not in record.exception_notes:
            record.exception_notes += (note,)
            diagnostic.error("note: %s", strip_colors(note))


def _format_chain_summary(chain: list[BaseException], detail: str) -> str:
    details = [detail] if detail else []
    if len(chain) > 1:
        details.append(f"raised as {summarize_first_line(chain[0], 120)}")
    cause = summarize_first_line(chain[-1])
    return f"{cause} ({'; '.join(details)})" if details else cause


def _get_exception_message(exception: BaseException) -> str:
    return truncate_middle(strip_colors(to_text(exception))).strip() or type(exception).__name__


def create_group_member_results(
    exception: BaseException, recorder: Recorder, level: Level
) -> list[Diagnostic]:
    """Return a result for each later member of a group whose first member has a custom rule.

    The caller adds them to `recorder`, after the result of the first member.
    """
    if _find_custom_rule(exception, recorder.options) is None:
        return []
    groups = (
        chained for chained in get_cause_chain(exception) if isinstance(chained, BaseExceptionGroup)
    )
    results = []
    for member in flatten_group(next(groups, exception))[1:]:
        result = create_diagnostic(
            recorder.get_scope().verbosity,
            get_rule_for_exception(member, recorder.options),
            Level.ERROR,
        )
        if recorder.resolve_level(result):
            describe_exception(result, member, recorder, "")
            result.level = min(result.level, level)
            results.append(result)
    return results


def _find_explicit_location(
    chain: list[BaseException], frame: Location | None, recorder: Recorder
) -> Location | None:
    """Return the explicit location of the innermost exception in `chain` that has one.

    If that location has no file, its message and logical name are combined with `frame`.
    """
    for chained in reversed(chain):
        if (location := find_explicit_location(chained, recorder.notify)) is not None:
            if location.uri or frame is None:
                return location
            return attrs.evolve(frame, message=location.message, logical_name=location.logical_name)
    return None


def _get_start_ns(diagnostic: Diagnostic) -> int:
    event_origin = get_record(diagnostic).get_event_origin()
    return 0 if event_origin is None else event_origin[2]


class ExceptionRegistry:
    """The exceptions for which one context has a result."""

    def __init__(self) -> None:
        self._identities: dict[int, ExceptionIdentity] = {}
        self._user_diagnostics: dict[int, Diagnostic] = {}
        # Results for exceptions from a process pool, each with its message count before the
        # exception was logged.
        self.pool_results: dict[Diagnostic, int] = {}
        # By integration: a function that may find a better location for a root cause than its
        # traceback has.
        self.source_finders: dict[str, Callable[[BaseException], Location | None]] = {}

    def register_results(self, exception: BaseException, results: list[Diagnostic]) -> None:
        """Record that `results` describe `exception`."""
        if len(self._identities) >= _MAX_TRACKED_EXCEPTIONS:
            self._identities = dict(list(self._identities.items())[_MAX_TRACKED_EXCEPTIONS // 2 :])
        self._identities.pop(id(exception), None)
        self._identities[id(exception)] = ExceptionIdentity(exception, results)

    def register_user_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Record that the user logged `diagnostic.source_exception`, which may be raised later."""
        if len(self._user_diagnostics) >= _MAX_TRACKED_EXCEPTIONS:
            self._user_diagnostics = {}
        self._user_diagnostics[id(diagnostic.source_exception)] = diagnostic

    def find_and_update_results(
        self, exception: BaseException, since_ns: int, recorder: Recorder
    ) -> list[Diagnostic]:
        """Return the results that describe `exception` or its causes, and log new wrappers."""
        results: dict[Diagnostic, None] = {}
        wrappers: list[BaseException] = []
        seen: set[int] = set()
        pending = [(exception, False)]
        while pending:
            chained, is_in_group = pending.pop()
            if id(chained) in seen:
                continue
            seen.add(id(chained))
            if existing := self._find_existing_results(chained, since_ns, recorder):
                results |= dict.fromkeys(existing)
                _log_new_notes(existing[0], get_cause_chain(chained))
                continue
            if not is_in_group:  # A group's traceback shows its members.
                wrappers.append(chained)
            if isinstance(chained, BaseExceptionGroup):
                pending += [(member, True) for member in reversed(chained.exceptions)]
            elif (cause := get_explicit_cause(chained)) is not None:
                pending.append((cause, is_in_group))
        if results and wrappers:
            first_result = next(iter(results))
            with first_result.log_section(ERROR, "Raised again as"):
                for wrapper in reversed(wrappers):
                    first_result.error(LazyString(format_traceback, wrapper, chain=False))
            get_record(first_result).exception_notes += get_notes(wrappers)
            location = next(iter(first_result.locations), None)
            explicit_location = _find_explicit_location(
                get_cause_chain(exception), location, recorder
            )
            if (
                explicit_location
                and explicit_location != location
                and first_result.source_exception is None
            ):
                first_result.locations[:1] = [explicit_location]
                notify_changed(first_result)
            if first_result.rule is EXCEPTION and (
                custom := _find_custom_rule(exception, recorder.options)
            ):
                first_result.rule, first_result.message = (
                    custom[1],
                    _get_exception_message(custom[0]),
                )
            self.register_results(exception, list(results))
        return list(results)

    def merge_worker_results(self, worker_results: list[Diagnostic], recorder: Recorder) -> None:
        """Merge the two results of an exception that a worker recorded and a pool re-raised here.

        The worker's result has the location, and the parent's says whether the exception was
        handled.
        """
        for parent_result, message_count in reversed(list(self.pool_results.items())):
            candidates = [
                result for result in worker_results if result.raised == parent_result.raised
            ]
            # Take the latest: the parent may have handled an equal exception of an earlier task.
            worker_result = max(candidates, key=_get_start_ns, default=None)
            if worker_result is None:
                continue
            worker_results = [result for result in worker_results if result is not worker_result]
            del self.pool_results[parent_result]
            get_record(worker_result).level = parent_result.level
            recorder.update_error_count(worker_result)
            recorder.replace_failure(get_record(parent_result), get_record(worker_result))
            record = get_record(parent_result)
            if record.associated_pass is None:
                recorder.remove_result(parent_result)
            else:  # Reset it to a pass that an inner pass's exception propagated through.
                record.rule = PASS if record.associated_pass.is_with_block else record.rule
                record.locations = record.stacks = None
                del record.get_mutable_messages()[message_count:]
                set_level_and_message(parent_result, Level.NONE, record.associated_pass.name)

    def _find_existing_results(
        self, exception: BaseException, since_ns: int, recorder: Recorder
    ) -> list[Diagnostic]:
        identity = self._identities.get(id(exception))
        if identity is not None and identity.matches_exception(exception, since_ns):
            return identity.results
        if isinstance(exception, RuntimeErrorWithDiagnostic):
            diagnostic: Diagnostic | None = exception.diagnostic
        elif (diagnostic := self._user_diagnostics.get(id(exception))) is not None:
            diagnostic = diagnostic if diagnostic.source_exception is exception else None
        return (
            [diagnostic]
            if diagnostic and recorder.owns_diagnostic(diagnostic) and is_active_error(diagnostic)
            else []
        )
