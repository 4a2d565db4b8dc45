"""The checking engine. An adapter imports only these names, which are not public API.

An adapter builds `Program`s, joins them with a `Stage`, and passes that to `run_and_report` with
`Sample`s of inputs.
"""

from diagnostics.checking.bisection import (
    BisectionResult,
    StageRange,
    bisect_range,
    find_root_cause,
    find_root_causes,
    minimize,
)
from diagnostics.checking.comparison.formatting import format_list, format_mismatch
from diagnostics.checking.comparison.reference import flatten_arrays
from diagnostics.checking.comparison.structure import compare
from diagnostics.checking.comparison.tolerances import WIDE_FLOATS, Tolerance, get_precision
from diagnostics.checking.comparison.values import ArraySnapshot, NamedOutputs, take_snapshot
from diagnostics.checking.comparison.verdicts import (
    Array,
    Aspect,
    Inconclusive,
    Match,
    Mismatch,
    Verdict,
)
from diagnostics.checking.divergence import (
    Divergence,
    find_divergence_by_content,
    find_divergence_by_name,
    get_user_line,
)
from diagnostics.checking.driver import create_result, run_and_report, run_check
from diagnostics.checking.errors import (
    CheckSkippedError,
    InsufficientMemoryError,
    NoReferenceError,
    ProgramError,
)
from diagnostics.checking.inputs import InputFiles, OrderedInputs
from diagnostics.checking.isolation.fork import CHANGES_FILES, ForkedChild, run_in_fork
from diagnostics.checking.isolation.memory import (
    NEGLIGIBLE_BYTES,
    limit_memory,
    release_free_memory,
    require_memory,
)
from diagnostics.checking.isolation.random_state import RandomState, preserve_random_state
from diagnostics.checking.isolation.worker import Worker, WorkerCrashedError
from diagnostics.checking.lineage import (
    Chain,
    Lineage,
    check_chain,
    check_earliest_source,
    get_coverage_rows,
)
from diagnostics.checking.oracle import Oracle
from diagnostics.checking.programs import (
    InputOrigin,
    OutputStream,
    PreciseOutputs,
    Program,
    Sample,
    ScriptPart,
    TracedValue,
    run_or_fail,
)
from diagnostics.checking.reporting import (
    CheckHook,
    get_tolerance,
    report_result,
    report_unchecked,
    skip_on_error,
)
from diagnostics.checking.reproducers import (
    NO_SCRIPT_SUMMARY,
    SCRIPT_NAME,
    format_verified_summary,
    save_arrays,
    write_failing_script,
    write_script,
)
from diagnostics.checking.results import CheckResult
from diagnostics.checking.sampling import CallSampler, CheckCalls
from diagnostics.checking.settings import (
    CheckSettings,
    InputSets,
    RunDefaults,
    Verify,
    create_settings,
    merge_settings,
)
from diagnostics.checking.stages import (
    Candidate,
    Evidence,
    Explanation,
    Stage,
    Workaround,
    format_skip_setting,
    format_stage_range,
)
from diagnostics.storage.check_tally import CallCounter, get_tally

__all__ = [
    "CHANGES_FILES",
    "NEGLIGIBLE_BYTES",
    "NO_SCRIPT_SUMMARY",
    "SCRIPT_NAME",
    "WIDE_FLOATS",
    "Array",
    "ArraySnapshot",
    "Aspect",
    "BisectionResult",
    "CallCounter",
    "CallSampler",
    "Candidate",
    "Chain",
    "CheckCalls",
    "CheckHook",
    "CheckResult",
    "CheckSettings",
    "CheckSkippedError",
    "Divergence",
    "Evidence",
    "Explanation",
    "ForkedChild",
    "Inconclusive",
    "InputFiles",
    "InputOrigin",
    "InputSets",
    "InsufficientMemoryError",
    "Lineage",
    "Match",
    "Mismatch",
    "NamedOutputs",
    "NoReferenceError",
    "Oracle",
    "OrderedInputs",
    "OutputStream",
    "PreciseOutputs",
    "Program",
    "ProgramError",
    "RandomState",
    "RunDefaults",
    "Sample",
    "ScriptPart",
    "Stage",
    "StageRange",
    "Tolerance",
    "TracedValue",
    "Verdict",
    "Verify",
    "Workaround",
    "Worker",
    "WorkerCrashedError",
    "bisect_range",
    "check_chain",
    "check_earliest_source",
    "compare",
    "create_result",
    "create_settings",
    "find_divergence_by_content",
    "find_divergence_by_name",
    "find_root_cause",
    "find_root_causes",
    "flatten_arrays",
    "format_list",
    "format_mismatch",
    "format_skip_setting",
    "format_stage_range",
    "format_verified_summary",
    "get_coverage_rows",
    "get_precision",
    "get_tally",
    "get_tolerance",
    "get_user_line",
    "limit_memory",
    "merge_settings",
    "minimize",
    "preserve_random_state",
    "release_free_memory",
    "report_result",
    "report_unchecked",
    "require_memory",
    "run_and_report",
    "run_check",
    "run_in_fork",
    "run_or_fail",
    "save_arrays",
    "skip_on_error",
    "take_snapshot",
    "write_failing_script",
    "write_script",
]
