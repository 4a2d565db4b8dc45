"""The objects through which a call of a compiled graph reaches its check.

This module must not import torch. A call that is not checked runs only `__call__` and the sampler.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, override

from diagnostics.instrumentation import (
    drop_catching_frame,
    reraise_interruption,
    skip_dynamo_recursively,
    skip_in_stacklevel,
)
from diagnostics.integrations.torch.compiling.instrumentor import (
    INTERCEPTORS,
    get_checking_recorder,
    report_unchecked_artifact,
)

if TYPE_CHECKING:
    from diagnostics.integrations.torch.compiling.graph_check import GraphCheck

# Keyed by compiled graph, so that a later block can resume the checks.
RETAINED_CHECKS: weakref.WeakKeyDictionary[object, GraphCheck] = weakref.WeakKeyDictionary()


class _GlobalInterceptor:
    """Replaces the compiled graph `scope[name]`, through which Dynamo's bytecode calls it."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self._scope = scope
        self._name = name
        self._compiled: Callable[..., Any] = scope[name]
        scope[name] = self
        INTERCEPTORS.add(self)

    def replace(self, function: Callable[..., Any]) -> None:
        """Make Dynamo's bytecode call `function`, unless the variable was reassigned."""
        if self._scope.get(self._name) is self:
            self._scope[self._name] = function

    def uninstall(self) -> None:
        self.replace(self._compiled)


class UncheckedGraphInterceptor(_GlobalInterceptor):
    """Warns at the first call of compiled code whose graph is not known."""

    def __init__(self, scope: dict[str, Any], name: str, function_name: str, reason: str) -> None:
        self._warning: tuple[str, str] | None = f"compiled {function_name}", reason
        super().__init__(scope, name)

    @skip_dynamo_recursively
    @skip_in_stacklevel
    def __call__(self, *arguments: Any) -> Any:
        if self._warning is not None and get_checking_recorder() is not None:
            warning, self._warning = self._warning, None
            report_unchecked_artifact(*warning)
        try:
            return self._compiled(*arguments)
        except BaseException as error:
            drop_catching_frame(error)
            raise


class GraphInterceptor(_GlobalInterceptor):
    """Passes the sampled calls of a compiled graph to `check`."""

    compile_count = 0
    """The number of graphs that have been intercepted in this process."""

    def __init__(self, scope: dict[str, Any], name: str, check: GraphCheck) -> None:
        self.check = check
        # Guards fix everything else about the inputs: static sizes, strides and aliasing.
        indexes = check.graph.size_indexes
        self._get_signature = operator.itemgetter(*indexes) if indexes else len
        super().__init__(scope, name)
        GraphInterceptor.compile_count += 1

    @override
    def uninstall(self) -> None:
        super().uninstall()
        self.check.sampler = self.check.skipped_backward_calls = None
        with contextlib.suppress(TypeError):  # It is not weakly referenceable.
            RETAINED_CHECKS[self._compiled] = self.check

    @skip_dynamo_recursively
    @skip_in_stacklevel
    def __call__(self, *arguments: Any) -> Any:
        check, pending = self.check, None
        if check.sampler is None or check.sampler.should_check(self._get_signature(arguments)):
            pending = check.begin_call(arguments, self._get_signature(arguments))
        elif check.skipped_backward_calls is not None:
            check.skipped_backward_calls.count += 1
        try:
            outputs = self._compiled(*arguments)
        except BaseException as error:
            drop_catching_frame(error)
            if pending is not None and isinstance(error, Exception):
                reraise_interruption(error)
                self.check.check_exception(pending, self._compiled, error)
            raise
        if pending is not None:
            self.check.check_outputs(pending, self._compiled, arguments, outputs)
        return outputs
