"""Wrapping a function of another library and recording its calls as passes.

Besides the public API and `diagnostics.checking`, an adapter imports only these names.
"""

# `diagnostics run` imports `patching` in every program, and needs these only for an adapter.
__lazy_modules__ = [
    "diagnostics.core.hooks",
    "diagnostics.core.ir_diff",
    "diagnostics.core.ir_printer",
    "diagnostics.core.reproducers",
    "diagnostics.core.stack_traces",
    "diagnostics.instrumentation.calls",
]

from diagnostics.core.diagnostic import begin_cause_section, log_exception
from diagnostics.core.dispatch import get_display_name
from diagnostics.core.exceptions import get_cause_chain, get_chain_locations
from diagnostics.core.frames import get_stack_locations
from diagnostics.core.hooks import (
    Check,
    CheckFailure,
    Hook,
    Verifier,
    VerifierError,
    is_false,
)
from diagnostics.core.ir_diff import find_mentioned_line
from diagnostics.core.ir_printer import IrPrinter
from diagnostics.core.notifications import ExceptionGuard, Notification
from diagnostics.core.passes import Pass
from diagnostics.core.recorder import Recorder, RunState, get_current_recorder
from diagnostics.core.reproducers import (
    ReproducerHook,
    add_to_reproducer,
    attach_reproducer,
    create_text_reproducer_hook,
    log_reproducer_hint,
    write_reproducer,
)
from diagnostics.core.source_files import get_source_lines, to_absolute_path
from diagnostics.core.stack_traces import (
    convert_frame_summaries,
    find_user_call,
    find_user_location,
    get_filename,
    get_model_frames,
    get_source_function_name,
    get_user_call_site,
    is_user_file,
    parse_stack_trace,
    select_user_frame,
)
from diagnostics.core.state import suspend_recording
from diagnostics.core.text import strip_colors, summarize_exception, to_text, truncate_text
from diagnostics.core.transform_filter import LIMIT, SKIP
from diagnostics.instrumentation.calls import (
    CallPlan,
    PatchedCall,
    register_planner,
    wrap_with_recording,
)
from diagnostics.instrumentation.patching import (
    Function,
    Instrumentation,
    Instrumentor,
    Patch,
    drop_catching_frame,
    skip_dynamo_frame,
    skip_dynamo_recursively,
    skip_in_stacklevel,
)
from diagnostics.interruptions import reraise_interruption
from diagnostics.rules.builtin import (
    BROKEN_IR,
    CALLBACK_FAILED,
    CANNOT_HOOK,
    CHANGED_OUTPUTS,
    NOT_CHECKED,
)

__all__ = [
    "BROKEN_IR",
    "CALLBACK_FAILED",
    "CANNOT_HOOK",
    "CHANGED_OUTPUTS",
    "LIMIT",
    "NOT_CHECKED",
    "SKIP",
    "CallPlan",
    "Check",
    "CheckFailure",
    "ExceptionGuard",
    "Function",
    "Hook",
    "Instrumentation",
    "Instrumentor",
    "IrPrinter",
    "Notification",
    "Pass",
    "Patch",
    "PatchedCall",
    "Recorder",
    "ReproducerHook",
    "RunState",
    "Verifier",
    "VerifierError",
    "add_to_reproducer",
    "attach_reproducer",
    "begin_cause_section",
    "convert_frame_summaries",
    "create_text_reproducer_hook",
    "drop_catching_frame",
    "find_mentioned_line",
    "find_user_call",
    "find_user_location",
    "get_cause_chain",
    "get_chain_locations",
    "get_current_recorder",
    "get_display_name",
    "get_filename",
    "get_model_frames",
    "get_source_function_name",
    "get_source_lines",
    "get_stack_locations",
    "get_user_call_site",
    "is_false",
    "is_user_file",
    "log_exception",
    "log_reproducer_hint",
    "parse_stack_trace",
    "register_planner",
    "reraise_interruption",
    "select_user_frame",
    "skip_dynamo_frame",
    "skip_dynamo_recursively",
    "skip_in_stacklevel",
    "strip_colors",
    "summarize_exception",
    "suspend_recording",
    "to_absolute_path",
    "to_text",
    "truncate_text",
    "wrap_with_recording",
    "write_reproducer",
]
