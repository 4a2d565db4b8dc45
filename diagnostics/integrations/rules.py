"""The rules that the integrations report. Their ids are stable and never reused."""

from diagnostics.rules.rule import Level, Rule

LOG_RECORD = Rule(
    "DIAG101",
    "log-record",
    "{message}.",
    "The program or a library logged a warning or an error.",
    "Records from one logging call are grouped into one diagnostic, with a count and examples. The "
    "level is error if they were logged at ERROR or above. The location is the logging call.",
)
PYTHON_WARNING = Rule(
    "DIAG102",
    "python-warning",
    "{category}: {message}.",
    "The program or a library called warnings.warn.",
    "Warnings of one category from one source line are grouped into one diagnostic, with a count "
    "and examples. Warnings that Python's filters ignore are not recorded.",
)
UNSUPPORTED_OPERATOR = Rule(
    "DIAG103",
    "unsupported-operator",
    "No ONNX translation for the operator {operator}.",
    "torch.onnx.export cannot translate an operator.",
    "The location is the source line of the model that uses the operator. Pass a translation "
    "function to torch.onnx.export in custom_translation_table, or rewrite that line with other "
    "operators.",
    level=Level.ERROR,
)
TRANSLATION_FAILED = Rule(
    "DIAG104",
    "translation-failed",
    "Translating {operator} to ONNX failed: '{cause}'.",
    "An operator's ONNX translation raised an exception.",
    "torch.onnx.export has a translation function for the operator, but it raised an exception for "
    "these arguments. The location is the source line of the model that uses the operator.",
    level=Level.ERROR,
)
LOGGED_LINES = Rule(
    "DIAG105",
    "logged-lines",
    "Messages logged outside any pass.",
    "Log records below WARNING that were emitted while no pass was running.",
    "Inside a pass, such records become log messages of that pass.",
    level=Level.NONE,
)
FIRST_BAD_STEP = Rule(
    "DIAG151",
    "first-bad-step",
    "Step {number}, '{name}', is the first that makes the program fail.",
    "diagnostics bisect found the step that makes a program fail.",
    "The program succeeds if should_run returns True only for the steps before this one, and fails "
    "if it also returns True for this one. Either this step has a bug, or it exposes a bug in "
    "another step.",
    level=Level.ERROR,
)

FIXED_AXIS = Rule(
    "DIAG120",
    "fixed-axis",
    "Axis {axis} of '{input}' was declared dynamic, but is fixed to {size}.",
    "An export specialized an axis that was declared dynamic.",
    "The location is the source line of the model that is valid only for this size. The level is "
    "error if torch rejected the export for this reason, and note if the axis was declared with "
    "Dim.AUTO.",
)
EXPORT_DIFFERS = Rule(
    "DIAG121",
    "export-differs",
    "The ONNX model does not compute what torch does: {difference}.",
    "An exported model's outputs differ from torch's.",
    "With check_outputs, an ONNX model, an ExportedProgram or an AOTInductor package is compared "
    "with the original module. An ONNX model is also compared at other sizes of its dynamic axes. "
    "The location is the source line of the first divergent value, if available. A mismatch found "
    "by torch's verify=True is reported at the torch.onnx.export call, and is a warning if it "
    "exceeds only one of the absolute and relative tolerances.",
    level=Level.ERROR,
)
RUNTIME_REFUSES = Rule(
    "DIAG122",
    "runtime-refuses",
    "The export succeeded, but onnxruntime cannot {verb} the model: {cause}.",
    "onnxruntime cannot load or run an exported model.",
    "A common cause is that onnxruntime has no kernel for an operator with this dtype. The model "
    "may still be valid ONNX and run on another runtime or execution provider. Its outputs were "
    "not compared.",
)
NARROWED_AXIS = Rule(
    "DIAG123",
    "narrowed-axis",
    "Axis {axis} of '{input}' was declared dynamic, but the export holds only for sizes {sizes}.",
    "An export restricted a dynamic axis to a range of sizes.",
    "The location is the source line of the model at which torch assumed the range. The ONNX model "
    "accepts other sizes without raising an error. With check_outputs, the first size outside the "
    "range is tested: the level is error if the outputs differ at that size, and note if they "
    "match or the module itself fails. The level is also note for Dim.AUTO and for an operator's "
    "minimum size, and error if torch rejected the export for this reason.",
)
TRAINING_MODE = Rule(
    "DIAG124",
    "training-mode",
    "The module was exported in training mode{effect}. Call its eval() first.",
    "A module was exported in training mode.",
    "A new module is in training mode until eval() is called on it. In training mode, dropout is "
    "random and batch normalization uses the statistics of the current batch.",
)
GRAPH_BREAK = Rule(
    "DIAG130",
    "graph-break",
    "Graph break: {reason}.",
    "torch.compile could not trace a source line, and runs it eagerly.",
    "The code before and after the line is compiled as separate graphs, or not at all. The level "
    "is error if torch raises an exception, as with fullgraph=True. The graph breaks that occur in "
    "every training step, at backward() and in torch.optim, are notes.",
)
RECOMPILED = Rule(
    "DIAG131",
    "recompiled",
    "'{function}' triggered {count}, first by failing the guard {guard}.",
    "torch.compile recompiled a function because a guard failed.",
    "A guard is an assumption that the compiled code makes about its arguments or globals. One "
    "recompilation is normal when a size first changes, because torch then makes that size "
    "dynamic.",
    level=Level.NOTE,
)
RECOMPILE_LIMIT = Rule(
    "DIAG132",
    "recompile-limit",
    "'{function}' reached torch's {setting} of {limit}, and is not compiled again.",
    "A function reached torch.compile's recompilation limit.",
    "Calls that match none of its compiled versions run eagerly. Keep the guarded values constant, "
    "or increase the limit in torch._dynamo.config. The level is error if torch raises an "
    "exception, as with fullgraph=True.",
)
BACKEND_FAILED = Rule(
    "DIAG133",
    "backend-failed",
    "The backend '{backend}' failed to compile '{function}': {cause}.",
    "The torch.compile backend raised an exception.",
    "The location is the source line that created the failing node, if available, and otherwise "
    "the compiled function. The level is warning if suppress_errors made the function fall back to "
    "eager mode.",
    level=Level.ERROR,
)

# Notifications describe problems in the recording itself, not in the recorded program.

LINES_WITHHELD = Rule(
    "DIAG150",
    "lines-withheld",
    "Some log records are omitted, because a logging filter or formatter that might redact them "
    "did not run.",
    "A log record bypassed the program's filters and formatters.",
    "A filter or a formatter may redact a secret, and neither is called for a record below the "
    "level of its logger or handler. Lower those levels to include such records.",
    level=Level.NOTE,
)
