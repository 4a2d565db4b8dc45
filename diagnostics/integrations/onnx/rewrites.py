"""Names and intercepts the rules of onnxscript's rewriter and the folds of its constant folder.

A rule is tried on every node, about 100,000 times in an export. So `try_rewrite` is not patched:
the rewriter gets copies of the rules, which report only after their pattern has matched.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from diagnostics import Location
from diagnostics.integrations.onnx import _compat
from diagnostics.integrations.onnx.calls import Application, PassCall, Rewrite

_RULE_SUFFIX = "_rule"


class InterceptedRules:
    """A copy of a `RewriteRuleSet`, in which each rule calls `call.should_apply` before it applies.

    An internal error is passed to `on_error`, and the rule then applies normally.
    """

    def __init__(
        self, rule_set: Any, call: PassCall, on_error: Callable[[Exception], None]
    ) -> None:
        self.rule_set = copy.copy(rule_set)
        self._copies = [(rule_set, self.rule_set)]
        self.rule_set.rules = list(rule_set.rules)
        for index, rule in enumerate(rule_set.rules):
            if _compat.get_replacement(rule) is not None:
                interceptor = _RuleInterceptor(rule, call, on_error)
                copied = _compat.intercept_rule(rule, interceptor, interceptor.check_condition)
                self.rule_set.rules[index] = copied
                self._copies.append((rule, copied))

    def copy_state_back(self) -> None:
        """Write changed attributes to the host's objects, since a subclass may have state."""
        for original, copied in self._copies:
            for name, value in vars(copied).items():
                if name not in ("rules", *_compat.INTERCEPTED_ATTRIBUTES):
                    vars(original)[name] = value


class _RuleInterceptor:
    """A proxy for the condition and the replacement of `rule`."""

    def __init__(self, rule: Any, call: PassCall, on_error: Callable[[Exception], None]) -> None:
        self._rule = rule
        self._on_error = on_error
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(_compat.get_replacement(vars(self)["_rule"]), name)

    @functools.cached_property
    def rewrite(self) -> Rewrite:
        return describe_rule(self._rule)

    def check_condition(self, context: Any, /, **bindings: Any) -> Any:
        call = self._call
        try:
            if not call.should_apply(Application(self.rewrite, context.root, call.pass_name)):
                return False
        except Exception as error:
            call.application = None
            self._on_error(error)
        return _compat.get_condition(self._rule)(context, **bindings)

    def get_replacement(self, match: Any) -> Any:
        replacement = _compat.get_replacement(self._rule).get_replacement(match)
        try:
            if replacement is not None:
                self._call.record_change(match.nodes, replacement)
        except Exception as error:
            self._on_error(error)
        return replacement


def describe_fold(constant_folder: Any, node: Any) -> Rewrite | None:
    """Return the fold of `node`, named after its operator, or None if it cannot be folded."""
    functions = _compat.get_fold_functions(constant_folder, node)
    return Rewrite("fold", node.op_type, _locate_function(functions[0])) if functions else None


def describe_rule(rule: Any) -> Rewrite:
    """Name `rule` by its `name`, by its variable `NAME_rule`, or by its replacement function."""
    function = inspect.unwrap(_compat.get_replacement_function(rule))
    name, location = (
        getattr(function, "__name__", type(function).__name__),
        _locate_function(function),
    )
    variables = {} if rule.name else getattr(function, "__globals__", {})
    for variable, value in list(variables.items()):
        if variable.endswith(_RULE_SUFFIX) and _compat.is_same_rule(value, rule):
            name = variable.removesuffix(_RULE_SUFFIX)
            location = _locate_function(variables.get(name)) or location  # The pattern function.
            break
    if name == "<lambda>" and location is not None:
        name = f"{os.path.basename(str(location.uri))}:{location.line}"
    return Rewrite("rule", str(rule.name or name.strip("_") or name), location, rule)


def find_raising_application(call: PassCall, exception: BaseException) -> Application | None:
    """Return the rule or fold of `call` that raised `exception`."""
    rule, node = _compat.find_raising_rule(exception)
    rewrite = getattr(_compat.get_replacement(rule), "rewrite", None)
    latest = call.application
    if latest is not None and latest.node is node and rewrite in (None, latest.rewrite):
        return latest
    return None if rewrite is None or node is None else Application(rewrite, node, call.pass_name)


def _locate_function(function: Any) -> Location | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else Location(code.co_filename, code.co_firstlineno)
