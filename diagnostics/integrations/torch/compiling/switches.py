"""Puts `should_run` in front of each decomposition, pattern, graph pass and lowering.

It is called only if `DIAGNOSTICS_SKIP` or `DIAGNOSTICS_LIMIT` is set, or during a trial compile.
Then torch's caches of compiled graphs are bypassed: a hit would ignore the switches, and a new
entry would outlive them.
"""

import copy
import enum
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from diagnostics import should_run
from diagnostics.checking import CheckSettings
from diagnostics.instrumentation import (
    LIMIT,
    SKIP,
    Function,
    Instrumentor,
    Patch,
    drop_catching_frame,
    find_user_location,
    skip_in_stacklevel,
)
from diagnostics.integrations.torch import _targets

INSTRUMENTOR = Instrumentor[CheckSettings]("torch")


class SwitchKind(enum.Enum):
    DECOMPOSITION = "decomposition"
    PATTERN = "pattern"
    GRAPH_PASS = "graph pass"
    LOWERING = "lowering"


class Switch(NamedTuple):
    """A step of the compiler that can be skipped."""

    kind: SwitchKind
    target: str
    """The name of the pattern or pass, or the operator that is decomposed or lowered."""

    @property
    def name(self) -> str:
        """The name that is passed to `should_run`."""
        is_per_operator = self.kind in (SwitchKind.DECOMPOSITION, SwitchKind.LOWERING)
        return f"{self.kind.value}:{self.target}" if is_per_operator else self.target


# During a trial compile: receives each step and the stack trace of its node, and returns whether
# the step runs.
TRIAL_PREDICATE: ContextVar[Callable[[Switch, str | None], bool] | None] = ContextVar(
    "trial", default=None
)
_IN_GRAPH_PASSES = ContextVar("in graph passes", default=False)

# Inductor cannot compile without the first two. The third only holds patterns, which have switches.
_PASSES_WITHOUT_SWITCH = ("stable_sort", "decompose_", "pass_pattern_")
_BYPASS_REASON = "diagnostics is skipping steps of the compiler"


def _is_switching() -> bool:
    """Return whether steps are passed to `should_run` in the current compile."""
    if TRIAL_PREDICATE.get() is not None:
        return True
    if not (SKIP.get() or LIMIT.get().setting):
        return False
    from diagnostics.integrations.torch import _compat

    return _compat.is_compiling_frame()


def _should_run_step(kind: SwitchKind, target: object, meta: Mapping[str, Any]) -> bool:
    switch, trace = Switch(kind, str(target)), meta.get("stack_trace")
    if (trial := TRIAL_PREDICATE.get()) is not None:
        return should_run(switch.name) and trial(switch, trace)
    return should_run(switch.name, location=find_user_location(trace, None) if trace else None)


def _replace_while_switching(*targets: str) -> Callable[[Function], Function]:
    """Call the decorated function in place of each target, with the original as first argument."""

    def register(replacement: Function) -> Function:
        def wrap(patch: Patch) -> Function:
            @skip_in_stacklevel
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                try:
                    if patch.is_active and _is_switching():
                        return replacement(patch.original, *args, **kwargs)
                    return patch.original(*args, **kwargs)
                except BaseException as exception:
                    drop_catching_frame(exception)
                    raise

            return wrapper

        INSTRUMENTOR.wrappers.update(dict.fromkeys(targets, wrap))
        return replacement

    return register


@_replace_while_switching(_targets.VALIDATE_INDUCTOR_CACHE)
def _bypass_inductor_cache(original: Function, validator: Any) -> None:
    validator.bypass(_BYPASS_REASON)


@_replace_while_switching(_targets.VALIDATE_AUTOGRAD_CACHE)
def _bypass_autograd_cache(original: Function, *args: Any, **kwargs: Any) -> None:
    from diagnostics.integrations.torch import _compat

    raise _compat.create_cache_bypass(_BYPASS_REASON)


@_replace_while_switching(*_targets.RUN_GRAPH_PASSES)
def _run_graph_passes(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Run the passes with every decomposition enabled, because their traced patterns are cached."""
    with _IN_GRAPH_PASSES.set(True):
        return original(*args, **kwargs)


@_replace_while_switching(_targets.DECOMPOSE_OPERATOR)
def _decompose_operator(
    original: Function, mode: Any, operator: Any, *args: Any, **kwargs: Any
) -> Any:
    if operator in mode.decomposition_table and not _IN_GRAPH_PASSES.get():
        meta = sys.modules["torch.fx.traceback"].get_current_meta()
        if not _should_run_step(SwitchKind.DECOMPOSITION, operator.overloadpacket, meta):
            return NotImplemented
    return original(mode, operator, *args, **kwargs)


@_replace_while_switching(_targets.IS_PASS_DISABLED)
def _is_pass_disabled(original: Function, observer: Any) -> bool:
    if original(observer):
        return True
    name = str(observer.passname)
    return not (
        name.startswith(_PASSES_WITHOUT_SWITCH) or _should_run_step(SwitchKind.GRAPH_PASS, name, {})
    )


@_replace_while_switching(*_targets.UNOBSERVED_GRAPH_PASSES)
def _run_unobserved_pass(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a pass that has no `GraphTransformObserver`, or return `graph` if it is skipped."""
    is_enabled = _should_run_step(SwitchKind.GRAPH_PASS, original.__name__, {})
    return original(graph, *args, **kwargs) if is_enabled else graph


@_replace_while_switching(_targets.APPLY_PATTERNS)
def _apply_patterns(original: Function, patterns: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a copy of `patterns` with switches, because every compile shares the original."""
    switched = copy.copy(patterns)
    entries_by_key = {
        key: [*map(_add_switch, entries)] for key, entries in patterns.patterns.items()
    }
    switched.patterns = defaultdict(list, entries_by_key)
    return original(switched, *args, **kwargs)


def _add_switch(entry: Any) -> Any:
    """Return a copy of the pattern `entry` whose switch precedes `extra_check`, which may raise."""

    def check_match(match: Any) -> Any:
        meta = match.output_node().meta
        return _should_run_step(
            SwitchKind.PATTERN, _get_pattern_name(entry), meta
        ) and entry.extra_check(match)

    switched = copy.copy(entry)
    switched.extra_check = check_match
    return switched


def _get_pattern_name(entry: Any) -> str:
    if name := getattr(entry, "pattern_name", None):
        return str(name)
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        # `register_replacement` keeps the traced function only in the closure of its check.
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(entry).__name__))


@_replace_while_switching(_targets.LOWER_OPERATOR)
def _lower_operator(original: Function, graph: Any, operator: Any, args: Any, kwargs: Any) -> Any:
    """Lower `operator`, or call its eager kernel if the lowering is skipped."""
    from diagnostics.integrations.torch import _compat

    if (has_lowering := _compat.get_lowering_state(operator)) is None:
        return original(graph, operator, args, kwargs)
    if not has_lowering:
        # If its decomposition was switched off, Inductor would refuse to fall back by itself.
        is_lowered = operator not in graph.get_decomp_fn()
    else:
        is_lowered = not _returns_only_tensors(_compat.get_schema(operator)) or _should_run_step(
            SwitchKind.LOWERING, operator.overloadpacket, graph.current_node.meta
        )
    if is_lowered:
        return original(graph, operator, args, kwargs)
    return _compat.create_eager_fallback(operator)(*args, **kwargs)


def _returns_only_tensors(schema: Any) -> bool:
    """Return False for symbolic sizes and scalars, which Inductor must track and cannot fall back
    on.
    """
    results = schema.returns
    return bool(results) and all("Tensor" in str(result.type) for result in results)
