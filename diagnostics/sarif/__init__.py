"""Read, write, validate, merge and compare any tool's SARIF 2.1.0 logs.

>>> from diagnostics import sarif
>>> result = {"ruleId": "EX001", "message": {"text": "No lowering."}}
>>> run = {"tool": {"driver": {"name": "exporter"}}, "results": [result]}
>>> sarif.dump({"version": "2.1.0", "runs": [run]}, "export.sarif")
>>> sarif.load("export.sarif").runs[0].results[0].rule_id
'EX001'
>>> sarif.validate("export.sarif")
[]
>>> len(sarif.diff("export.sarif", sarif.merge(["export.sarif", "export.sarif"])).new)
1
"""

from typing import TYPE_CHECKING

from diagnostics.sarif.errors import InvalidSarifError, Problem, UnreadableError

__all__ = [
    "CounterChange",
    "Diff",
    "InvalidSarifError",
    "Json",
    "PassChange",
    "Problem",
    "ResultChange",
    "UnreadableError",
    "diff",
    "dump",
    "load",
    "merge",
    "validate",
]

if TYPE_CHECKING:
    from diagnostics.sarif.api import diff, dump, load, merge, validate
    from diagnostics.sarif.diffing import CounterChange, Diff, PassChange, ResultChange
    from diagnostics.sarif.types import Json
else:

    def __getattr__(name):
        # Import lazily: every program that records imports this package, but few read a log.
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module_name = "diffing" if name.endswith("Change") else "api"
        return getattr(import_module(f"{__name__}.{module_name}"), name)

    def __dir__():
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


del TYPE_CHECKING
