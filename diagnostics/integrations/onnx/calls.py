"""The tree of pass calls on a model, and its replay on a copy with some steps skipped."""

import collections
import copy
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, override

import attrs

from diagnostics import Location, locate, should_run
from diagnostics.checking import CheckSkippedError, preserve_random_state
from diagnostics.instrumentation import Pass, reraise_interruption, suspend_recording
from diagnostics.integrations.logging import suppress_logging
from diagnostics.integrations.onnx import _compat

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.snapshots import Snapshot, Weights

OPEN_CALL: ContextVar[PassCall | None] = ContextVar("ONNX pass call", default=None)


class Rewrite(NamedTuple):
    """A rewrite rule, or the folding of one operator."""

    kind: Literal["rule", "fold"]
    name: str
    location: Location | None
    rule: Any = None


class Application:
    """One attempt of a rewrite at one node. If `is_described`, the text of its nodes is stored."""

    def __init__(self, rewrite: Rewrite, node: Any, pass_name: str) -> None:
        self.rewrite = rewrite
        self.node = node
        self.pass_name = pass_name
        self.is_described = False
        self.lines_before: list[str] = []
        self.output_names: list[str] = []
        self.location: Location | None = None
        self.frames: Sequence[Location] = ()
        self._replacement: Any = None

    @override
    def __str__(self) -> str:
        """Return the subject of a sentence, such as `Rule 'add_0' in pass 'RewritePass'`."""
        kind = "Rule" if self.rewrite.kind == "rule" else "Folding"
        return f"{kind} '{self.rewrite.name}' in pass '{self.pass_name}'"

    def record_nodes(self, nodes: Iterable[Any], replacement: Any = None) -> None:
        """Store the text and the location of `nodes`, which must still be in their graph."""
        from diagnostics.integrations.onnx.locations import get_frames
        from diagnostics.integrations.onnx.printing import format_nodes

        matched_nodes = set(nodes)
        ordered_nodes = [node for node in self.node.graph or matched_nodes if node in matched_nodes]
        self.lines_before = format_nodes(ordered_nodes)
        self.output_names = [value.name for node in ordered_nodes for value in node.outputs]
        main_node = next(filter(get_frames, (self.node, *ordered_nodes[::-1])), self.node)
        self.location, self.frames = locate(main_node), get_frames(main_node)
        self._replacement = replacement

    def format_change(self) -> list[str]:
        """Return the old and the new nodes as a detail, once the pass has named the new ones."""
        from diagnostics.integrations.onnx.locations import format_change
        from diagnostics.integrations.onnx.printing import format_initializer, format_nodes

        lines = []
        if self._replacement is not None:
            nodes, values = self._replacement.new_nodes, self._replacement.new_outputs
            constants = [format_initializer(value) for value in values if value.is_initializer()]
            lines = constants + format_nodes(nodes) or [f"%{value.name}" for value in values]
        return format_change(self.lines_before, lines)

    def locate_definition(self) -> list[Location]:
        """Return the related location of the rewrite's source code, if that is known."""
        kind, name, location, _ = self.rewrite
        message = f"The {'rule' if kind == 'rule' else 'folding of'} '{name}' is defined here"
        return [] if location is None else [attrs.evolve(location, message=message)]


class NodeChange(NamedTuple):
    """An application that replaced nodes."""

    name: str
    attempt_count: int
    """The number of rules and folds that the call had attempted, including this one."""
    output_names: list[str]


class PassCall:
    """One call of a pass, or of a `RewriteRuleSet` on its own, by the host or in a replay."""

    def __init__(self, runner: Any, model: Any, parent: PassCall | None) -> None:
        passes = sys.modules["onnx_ir.passes"]
        self.runner = runner
        self.name = type(runner).__name__
        self.parent = parent
        self.replay: PassReplay | None = parent.replay if parent else None
        self.children: list[PassCall] = []
        self.pass_: Pass | None = None
        self.is_container = type(runner) in (passes.Sequential, passes.PassManager)
        self.only_runs_passes = self.is_container and all(
            type(inner).__call__ is passes.PassBase.__call__ for inner in runner.passes
        )
        # The rewriter and the constant folder call cleanup passes on a model that is mid-edit.
        self.is_rewriting: bool = False
        self.is_cleanup: bool = parent is not None and (parent.is_rewriting or parent.is_cleanup)
        self.attempt_count = 0  # Counts rules and folds.
        self.changes: list[NodeChange] = []  # Filled only after `begin`.
        self.counts: collections.Counter[str] = collections.Counter()
        self.application: Application | None = None  # The latest attempt.
        # Snapshots are taken only if something is checked, in which case there are `weights`.
        self.weights: Weights | None = None
        self.before: Snapshot | None = None
        self.after: Snapshot | None = None
        self.skip_reason = "the model could not be serialized"
        self._model_id = id(model)
        self._is_traced = False
        if parent is not None and not self.is_cleanup:
            # A pass may also call others on a subgraph, which computes something else.
            is_wrapped = parent.is_container or parent.name == _compat.FUNCTIONAL_PASS_NAME
            is_same_model = is_wrapped or parent.runner is None or parent._model_id == id(model)
            self.weights = parent.weights if is_same_model else None
        self._decisions: dict[str, list[bool]] = {}
        self._original: PassCall | None = None  # In a replay, the host's call that it repeats.

    @property
    def pass_name(self) -> str:
        """The name in messages. A rule set that a user's pass applies has the name of that pass."""
        return self.name if self.pass_ is None or callable(self.runner) else self.pass_.name

    def get_skipped_names(self) -> set[str]:
        """Return the names of the passes, rules and folds inside this call that never ran."""
        names = {name for name, decisions in self._decisions.items() if not any(decisions)}
        return names.union(*(child.get_skipped_names() for child in self.children))

    def should_run(self, name: str, location: Location | None = None) -> bool:
        """Return whether to run the pass or rule `name`. A replay repeats the host's decisions."""
        decisions = self._decisions.setdefault(name, [])
        if self.replay is None:
            decisions.append(should_run(name, location=location))
        else:
            recorded = (self._original and self._original._decisions.get(name)) or [True]
            has_run = recorded[min(len(decisions), len(recorded) - 1)]
            decisions.append(has_run and name not in self.replay.skipped_names)
        return decisions[-1]

    def should_apply(self, application: Application) -> bool:
        """Return whether `application` may proceed. If so, it becomes the latest attempt."""
        if not self.should_run(application.rewrite.name, application.rewrite.location):
            return False
        is_limited = self.parent is not None and self.parent.runner is None
        if (
            self.replay
            and is_limited
            and not self.replay.accept_attempt(application, self.attempt_count)
        ):
            return False
        self.application = application
        self.attempt_count += 1
        return True

    def record_change(self, nodes: Iterable[Any], replacement: Any) -> None:
        """Record that the latest application is about to replace `nodes`."""
        if (application := self.application) is not None:
            kind, name, *_ = application.rewrite
            self.counts[f"{kind}.{name}"] += 1
            if self._is_traced:
                names = [value.name for value in application.node.outputs]
                self.changes.append(NodeChange(name, self.attempt_count, names))
            if application.is_described:
                application.record_nodes(nodes, replacement)

    def record_start(self, model: Any) -> None:
        """Add this call to the tree, and take a snapshot of its input `model`.

        `runner` is replaced with a copy, because a pass may have state that the call changes.
        """
        self.runner, self._is_traced = _copy_pass(self.runner), True
        if (parent := self.parent) is None or self.is_cleanup:
            self.before = self._take_snapshot(model)
            return
        if self.replay is not None:
            index = sum(call.name == self.name for call in parent.children)
            originals = parent._original.children if parent._original else []
            same_name_calls = [call for call in originals if call.name == self.name]
            self._original = same_name_calls[index] if index < len(same_name_calls) else None
            self.pass_ = (self._original or parent).pass_
        self.before = parent._get_current_snapshot() or self._take_snapshot(model)
        parent.children.append(self)

    def record_end(self, model: Any) -> None:
        """Take a snapshot of `model`, which the call has returned."""
        self.application = None  # Its node would keep the host's model alive.
        self.after = self._get_current_snapshot() or self._take_snapshot(model)

    def release(self) -> None:
        """Break the tree's cycles, so that its weights are freed without a garbage collection."""
        for child in self.children:
            child.release()
        self.children, self.before, self.after, self.weights = [], None, None, None

    def _get_current_snapshot(self) -> Snapshot | None:
        """Return the latest snapshot, if nothing can have changed the model since."""
        if not self.only_runs_passes:
            return None
        return self.children[-1].after if self.children else self.before

    def _take_snapshot(self, model: Any) -> Snapshot | None:
        if self.weights is None:
            return None
        from diagnostics.integrations.onnx.snapshots import Snapshot

        try:
            return Snapshot.from_model(model, self.weights)
        except CheckSkippedError as error:
            self.skip_reason = str(error)
            return None


@attrs.define
class PassReplay:
    """Runs calls again on a copy of their model, without some passes, rules or folds."""

    skipped_names: Collection[str] = ()
    only_name: str | None = None  # If set, no other rule or fold may apply.
    max_attempts: int | None = None
    last_application: Application | None = None  # The attempt that reached `max_attempts`.

    def accept_attempt(self, application: Application, attempt_count: int) -> bool:
        """Return whether `application` may proceed after `attempt_count` earlier attempts."""
        is_excluded = self.only_name not in (None, application.rewrite.name)
        if attempt_count == self.max_attempts or is_excluded:
            return False
        if attempt_count + 1 == self.max_attempts:
            self.last_application, application.is_described = application, True
        return True

    def run(self, calls: Sequence[PassCall], start: Snapshot, is_traced: bool = False) -> PassCall:
        """Run `calls` on a copy of `start`, and return a root call whose `after` is the result.

        With `is_traced`, each inner call has snapshots too. Raises `ReplayError`.
        """
        if not all(is_pure(call.runner, self.skipped_names) for call in calls):
            raise ReplayError("a pass may have side effects")
        root, original = PassCall(None, None, None), PassCall(None, None, None)
        original.children = list(calls)
        root.replay, root._original, root.pass_ = self, original, calls[0].pass_
        root.before, root.weights = start, start.weights if is_traced else None
        try:
            model = start.restore()
            with (
                OPEN_CALL.set(root),
                preserve_random_state(),
                suspend_recording(),
                suppress_logging("onnx_ir", "onnxscript"),
            ):
                for call in calls:
                    if callable(runner := _copy_pass(call.runner)):
                        model = runner(model).model
                    else:
                        runner.apply_to_model(model)
            root.after = start.from_model(model, start.weights)
        except Exception as error:
            reraise_interruption(error)
            raise ReplayError("a pass raised when it was run again") from error
        return root


class ReplayError(CheckSkippedError):
    """A pass has side effects, or it raised, in which case its exception is `__cause__`."""


def replay_call(call: PassCall, application: Application | None, model: Snapshot) -> Snapshot:
    """Run `call` on `model`, with only the rule of `application`, if any. Raises `ReplayError`."""
    rewrite = application.rewrite if application else None
    only_name = rewrite.name if rewrite and rewrite.rule else None
    after = PassReplay(only_name=only_name).run([call], model).after
    assert after is not None
    return after


def iter_recorded_calls(calls: Iterable[PassCall]) -> Iterator[PassCall]:
    """Yield `calls` and their descendants, except containers and unrecorded calls."""
    for call in calls:
        if not call.is_container and (call.parent is None or call.pass_ is not call.parent.pass_):
            yield call
        yield from iter_recorded_calls(call.children)


def is_pure(runner: Any, skipped_names: Collection[str] = ()) -> bool:
    """Return whether running `runner` again changes nothing but its argument, the model.

    Only the passes and rule sets of onnx-ir and onnxscript are known to be pure. A user's pass may
    write a file or count its calls, unless it is in `skipped_names` and so does not run.
    """
    base, runner_type = sys.modules["onnx_ir.passes"].PassBase, type(runner)
    is_skippable = isinstance(runner, base) and runner_type.__call__ is base.__call__
    if runner_type.__name__ in skipped_names and is_skippable:
        return True
    package = runner_type.__module__.partition(".")[0]
    if package not in ("onnx_ir", "onnxscript") or "call" in vars(runner):
        return False
    nested = [field for field in vars(runner).values() if isinstance(field, base)]
    return all(is_pure(inner, skipped_names) for inner in (*nested, *getattr(runner, "passes", ())))


def _copy_pass(value: Any) -> Any:
    """Return a copy of the pass `value`, with its nested passes and built-in containers.

    Other attributes are shared, because one may be an entire model.
    """
    if isinstance(value, sys.modules["onnx_ir.passes"].PassBase):
        copied = copy.copy(value)
        vars(copied).update({name: _copy_pass(field) for name, field in vars(value).items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_copy_pass, value))
    return value.copy() if isinstance(value, dict | set | collections.deque) else value
