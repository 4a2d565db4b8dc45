"""The observer for `DIAGNOSTICS_LOG`, which converts each event to SARIF and prints it."""

from typing import override

from diagnostics.core.diagnostic import Diagnostic, get_record
from diagnostics.core.observers import Observer
from diagnostics.core.sarif_result import format_message_markdown
from diagnostics.core.standalone_result import build_standalone_run
from diagnostics.core.text import matches_any_pattern
from diagnostics.render.terminal.live import LivePrinter
from diagnostics.rules.rule import Level
from diagnostics.storage.to_sarif.timeline import build_outcome


class LiveOutput(Observer):
    def __init__(self, patterns: tuple[str, ...], source_root: str) -> None:
        self._patterns = patterns
        self._source_root = source_root
        self._printer = LivePrinter()

    @override
    def pass_started(self, diagnostic: Diagnostic) -> None:
        if self._matches_patterns(diagnostic):
            self._printer.print_pass_start(_get_label(diagnostic))

    @override
    def pass_ended(self, diagnostic: Diagnostic, duration_ns: int) -> None:
        if (
            self._matches_patterns(diagnostic)
            and (pass_ := get_record(diagnostic).associated_pass) is not None
        ):
            entry = build_outcome(pass_, duration_ns)
            self._printer.print_pass_end(_get_label(diagnostic), entry)

    @override
    def diagnostic_logged(self, diagnostic: Diagnostic) -> None:
        is_pass = diagnostic.pass_info is not None
        if not self._matches_patterns(diagnostic) or (is_pass and diagnostic.level is Level.NONE):
            return
        run, result = build_standalone_run(get_record(diagnostic), self._source_root)
        if is_pass:  # Its messages were printed when they were logged.
            result["message"].pop("markdown", None)
        # At DEBUG every result has a stack, and a traceback is already in the messages.
        result.pop("stacks", None)
        self._printer.print_result(run, result)

    @override
    def diagnostic_updated(self, diagnostic: Diagnostic) -> None:
        if self._matches_patterns(diagnostic):
            run, result = build_standalone_run(get_record(diagnostic), self._source_root)
            self._printer.print_update(run, result)

    @override
    def line_logged(self, diagnostic: Diagnostic, level: int, text: str) -> None:
        if self._matches_patterns(diagnostic):
            self._printer.print_log_message(
                _get_label(diagnostic), level, format_message_markdown(text)
            )

    def _matches_patterns(self, diagnostic: Diagnostic) -> bool:
        """Return whether a pattern matches the rule of `diagnostic` or an enclosing pass."""
        names = [diagnostic.rule.id, diagnostic.rule.name]
        pass_ = get_record(diagnostic).get_innermost_pass()
        while pass_ is not None:
            names += [pass_.name, pass_.diagnostic.rule.id, pass_.diagnostic.rule.name]
            pass_ = pass_.parent
        return matches_any_pattern(self._patterns, *names)


def _get_label(diagnostic: Diagnostic) -> str:
    return diagnostic.rule.id if diagnostic.pass_info is None else diagnostic.pass_info.path
