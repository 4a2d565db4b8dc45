"""Routes the sampled calls of a compiled function to its `FunctionCheck`.

This module must not import torch. It is imported before a block opens, because that is when its
`uncompiled` functions are registered with Dynamo.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, override

from diagnostics.instrumentation import (
    drop_catching_frame,
    skip_dynamo_frame,
    skip_dynamo_recursively,
    skip_in_stacklevel,
)
from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.compiling.instrumentor import (
    INSTRUMENTOR,
    INTERCEPTORS,
    get_checking_recorder,
)
from diagnostics.integrations.torch.compiling.interceptors import GraphInterceptor

if TYPE_CHECKING:
    from diagnostics.integrations.torch.compiling.function_check import FunctionCheck


class FunctionInterceptor:
    """Replaces the function that `wrapper`, a result of `torch.compile`, calls under Dynamo.

    The wrapper itself stays the host's object, so this also works for one that already exists.
    """

    def __init__(self, wrapper: FunctionType) -> None:
        from diagnostics.integrations.torch import _compat

        cell = _compat.get_closure_cell(wrapper)
        self.function: Callable[..., Any] = cell.cell_contents
        # A cycle would keep the host's model alive until the next garbage collection.
        self._wrapper = weakref.ref(wrapper)
        self._get_callback = _compat.get_dynamo_callback_getter()
        self._check: FunctionCheck | None = None
        cell.cell_contents = self
        INTERCEPTORS.add(self)

    def uninstall(self) -> None:
        from diagnostics.integrations.torch import _compat

        if (wrapper := self._wrapper()) is not None:
            _compat.get_closure_cell(wrapper).cell_contents = self.function

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the function: cloudpickle's copy of the closure must not need this library."""
        return operator.getitem, ((self.function,), 0)

    @skip_dynamo_frame
    @skip_in_stacklevel
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Without a callback, as under `force_eager` or an export, the function runs uncompiled.
        is_deferred = self._get_callback() is not None and self._begin_call(args, kwargs)
        try:
            result = self.function(*args, **kwargs)
        except BaseException as error:
            _drop_catching_frame(error)
            raise
        if is_deferred:
            self._check_call(args, kwargs)
        return result

    @skip_dynamo_recursively
    def _begin_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Check the call if it is sampled. Return True to defer the check until after the call.

        The first call is deferred, because a forked child would otherwise have to trace the
        function too.
        """
        if self._check is None:
            if (recorder := get_checking_recorder()) is None:
                return False
            try:
                from diagnostics.integrations.torch.compiling import function_check

                self._check = function_check.get_function_check(recorder, self.function)
            except Exception as error:
                INSTRUMENTOR.report_hook_failure(_targets.DECORATE_FUNCTION, error)
                self.uninstall()
                return False
        # A recompile indicates a new kind of input, so the next call is sampled.
        if not self._check.sampler.should_check(GraphInterceptor.compile_count):
            return False
        if not self._check.has_run:
            return True
        self._check_call(args, kwargs)
        return False

    @skip_dynamo_recursively
    def _check_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        recorder, wrapper = get_checking_recorder(), self._wrapper()
        if self._check is not None and recorder is not None and wrapper is not None:
            self._check.check_call(recorder, self.function, wrapper, args, kwargs)


def intercept_function(wrapper: FunctionType) -> None:
    """Install a `FunctionInterceptor`, unless `wrapper` has one or is internal to torch."""
    from diagnostics.integrations.torch import _compat

    function = _compat.get_closure_cell(wrapper).cell_contents
    if not isinstance(function, FunctionInterceptor) and not _compat.is_internal_compile(function):
        FunctionInterceptor(wrapper)


@skip_dynamo_recursively
def _drop_catching_frame(error: BaseException) -> None:
    drop_catching_frame(error)
