"""The rules that the library itself reports. Their ids are stable and never reused."""

from diagnostics.rules.rule import Level, Rule

PASS = Rule(
    "DIAG001",
    "pass",
    "Pass '{name}' ran.",
    "A pass logged messages or changed the IR.",
    "This diagnostic contains the pass's log messages and IR changes. A pass that has neither "
    "appears only in the timeline.",
    level=Level.NONE,
)
EXCEPTION = Rule(
    "DIAG002",
    "exception",
    "{cause} (in pass '{name}').",
    "An exception propagated out of a pass or the context.",
    "The message starts with the root cause, and the location is the innermost frame in user code. "
    "The level is warning if an enclosing pass handled the exception, and error otherwise.",
    level=Level.ERROR,
)
BROKEN_IR = Rule(
    "DIAG003",
    "broken-ir",
    "Pass '{name}' broke the IR: {cause}.",
    "A pass produced invalid IR.",
    "The verifier accepted the IR before this pass and rejected it afterwards. The bug is in this "
    "pass, even if a later pass is the one that fails.",
    level=Level.ERROR,
)
BROKEN_INPUT = Rule(
    "DIAG004",
    "broken-input",
    "The input IR is broken: {cause}.",
    "The IR was invalid before a pass started.",
    "The verifier rejected a pass's input, and no verified pass had invalidated it. Check the "
    "original input, or set verify= on the earlier passes too.",
    level=Level.WARNING,
)
PROCESS_DIED = Rule(
    "DIAG005",
    "process-died",
    "The process died in pass '{path}'.",
    "The process terminated without saving its log.",
    "It was killed, crashed in native code or called os._exit. The data recorded up to that point "
    "was recovered from its journal.",
    level=Level.ERROR,
)
CHANGED_OUTPUTS = Rule(
    "DIAG006",
    "changed-outputs",
    "Pass '{name}' changed the outputs: {difference}.",
    "A pass changed the program's outputs.",
    "The program was run before and after this pass, and its outputs differ by more than the "
    "tolerance. If the difference is only rounding error, increase rtol or atol.",
    level=Level.ERROR,
)
NOT_CHECKED = Rule(
    "DIAG007",
    "not-checked",
    "The outputs were not checked around pass '{name}': {reason}.",
    "The outputs could not be compared.",
    "The program could not be run, or its outputs are nondeterministic. The check is inconclusive: "
    "it neither passed nor failed.",
    level=Level.WARNING,
)
JOURNAL_STOPPED = Rule(
    "DIAG008",
    "journal-stopped",
    "The journal stopped before the run ended, so the run's outcome is unknown.",
    "Writing to a journal failed before the run ended.",
    "The disk was full, or the file reached a size limit. The process continued without a journal, "
    "so no failure is attributed to the passes that were running at that point.",
    level=Level.ERROR,
)
NOTHING_CHECKED = Rule(
    "DIAG009",
    "nothing-checked",
    "Output checking was requested, but no outputs were compared.",
    "No outputs were compared.",
    "The program compiled nothing that can be checked, or every check failed to run. See the "
    "not-checked warnings, if any, for the reasons.",
    level=Level.ERROR,
)
PROCESS_STOPPED = Rule(
    "DIAG010",
    "process-stopped",
    "The process was stopped in pass '{path}'.",
    "A process was terminated by its parent or its launcher.",
    "A process pool terminates its workers on exit, and torchrun terminates the remaining ranks "
    "when one fails. No failure is attributed to the pass that was running.",
    level=Level.NOTE,
)
REPORT_LOST = Rule(
    "DIAG011",
    "report-lost",
    "A diagnostic was dropped: its thread has no current context, and several contexts are open.",
    "A thread reported a diagnostic, and the target context is ambiguous.",
    "A thread that has not entered a context records into the only open context. If several are "
    "open, each receives this diagnostic at the original's level, without its message. Enter the "
    "context in the thread with `with context:`, or call `context.report`.",
)

# Notifications describe problems in the recording itself, not in the recorded program.

FORMATTING_FAILED = Rule(
    "DIAG901",
    "formatting-failed",
    "Formatting {subject} raised {cause}.",
    "A value could not be formatted.",
    "A format string did not match its arguments, or converting a value to a string raised an "
    "exception. The log contains a fallback representation.",
)
CALLBACK_FAILED = Rule(
    "DIAG902",
    "callback-failed",
    "{callback} raised {cause}.",
    "An observer, IR printer or location callback raised an exception.",
    "The exception was not propagated to the host program. The callback's output is missing from "
    "the log.",
)
BAD_VALUE = Rule(
    "DIAG903",
    "bad-value",
    "Invalid value '{value}'.",
    "An invalid value was ignored.",
    "Examples are a counter value that is not an integer, and a fix for a location that does not "
    "exist.",
)
LIMIT_REACHED = Rule(
    "DIAG904",
    "limit-reached",
    "The limit of {limit} {category} was reached, so some were counted and not stored.",
    "The context reached its limit on diagnostics or passes.",
    "Beyond the limit, a context stores every error, the next 1,000 warnings and the next 1,000 "
    "notes, and only counts the remaining diagnostics.",
)
JOURNAL_INCOMPLETE = Rule(
    "DIAG905",
    "journal-incomplete",
    "The journal '{path}' is incomplete.",
    "A journal could not be completely written or read.",
    "The disk was full or read-only, a crash truncated a record, or a forked child was still "
    "running when its parent saved the log.",
)
RUN_STOPPED = Rule(
    "DIAG906",
    "run-stopped",
    "The run was stopped by {cause} in {scope}.",
    "The run was interrupted or cancelled, or it exited with a nonzero status.",
    "KeyboardInterrupt, CancelledError or SystemExit with a nonzero status propagated out of the "
    "context, or the process exited with a nonzero status.",
    level=Level.ERROR,
)
WORKER_EXITED = Rule(
    "DIAG907",
    "worker-exited",
    "A child process exited with status {status}.",
    "A worker process exited with a nonzero status.",
    "The worker recorded no error. Its parent determines whether the exit status is a failure.",
)
CANNOT_HOOK = Rule(
    "DIAG951",
    "cannot-hook",
    "Could not record all of '{library}'.",
    "The integration does not fully support this version of a library.",
    "The program's behaviour is unaffected, but some of the library's passes are missing from the "
    "log.",
)
