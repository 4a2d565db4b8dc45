"""Record what each compiler pass did, at almost no cost, in a SARIF log that is always valid.

The public API is the names here and those of `diagnostics.sarif`, `diagnostics.counters`,
`diagnostics.testing` and `diagnostics.integrations`. Everything else is internal.

PYTEST_DONT_REWRITE: otherwise pytest, which loads the plugin, warns if this was imported first.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from diagnostics.context import DiagnosticContext
from diagnostics.core.diagnostic import Diagnostic, RuntimeErrorWithDiagnostic
from diagnostics.core.formatting import LineOptions
from diagnostics.core.locations import Location, locate
from diagnostics.core.observers import Observer, Subscription, add_observer
from diagnostics.core.options import DiagnosticOptions
from diagnostics.core.pass_info import PassInfo
from diagnostics.core.passes import ExceptionTypes
from diagnostics.core.quiet import LazyString
from diagnostics.core.transform_filter import should_run
from diagnostics.current import current_context, current_diagnostic, record_pass, report
from diagnostics.rules.rule import Level, Rule, Tag, levels
from diagnostics.workers import enable_worker_recording as _enable_worker_recording

_enable_worker_recording()

__all__ = [
    "Diagnostic",
    "DiagnosticContext",
    "DiagnosticOptions",
    "ExceptionTypes",
    "Fix",
    "Graph",
    "InvalidSarifError",
    "LazyString",
    "Level",
    "LineOptions",
    "Location",
    "Observer",
    "PassInfo",
    "Rule",
    "RuleCollection",
    "RuntimeErrorWithDiagnostic",
    "Stack",
    "StackFrame",
    "Subscription",
    "Tag",
    "ThreadFlowLocation",
    "add_observer",
    "current_context",
    "current_diagnostic",
    "diagnose_call",
    "format_argument",
    "levels",
    "locate",
    "record_pass",
    "report",
    "should_run",
]

# The module of each name that many programs never use, which is imported on first access.
_LAZY_NAMES = {
    "Fix": "core.attachments",
    "Graph": "core.attachments",
    "InvalidSarifError": "sarif.errors",
    "RuleCollection": "rules.collection",
    "Stack": "core.attachments",
    "StackFrame": "core.attachments",
    "ThreadFlowLocation": "core.attachments",
    "diagnose_call": "core.calls",
    "format_argument": "core.values",
}

if _TYPE_CHECKING:
    from diagnostics.core.attachments import (
        Fix,
        Graph,
        Stack,
        StackFrame,
        ThreadFlowLocation,
    )
    from diagnostics.core.calls import diagnose_call
    from diagnostics.core.values import format_argument
    from diagnostics.rules.collection import RuleCollection
    from diagnostics.sarif.errors import InvalidSarifError
else:

    def __getattr__(name: str) -> object:
        """Import a public submodule or one of `_LAZY_NAMES`."""
        from importlib import import_module

        if name in ("counters", "sarif", "testing"):
            return import_module(f"diagnostics.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'diagnostics' has no attribute {name!r}")
        module = import_module(f"diagnostics.{_LAZY_NAMES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
