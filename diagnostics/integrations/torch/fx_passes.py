"""`torch.fx`'s `PassBase`, and its two classes named `PassManager`."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, override

from diagnostics.checking import CheckSettings, merge_settings
from diagnostics.instrumentation import (
    CallPlan,
    Function,
    Instrumentor,
    PatchedCall,
    register_planner,
    wrap_with_recording,
)
from diagnostics.integrations.torch import _targets
from diagnostics.integrations.torch.exporting.current import OpenExport
from diagnostics.integrations.torch.graphs import GraphSubject

INSTRUMENTOR = Instrumentor[CheckSettings](
    "torch", {"torch": "diagnostics.integrations.torch.objects"}
)


@register_planner(INSTRUMENTOR, _targets.FX_PASS)
def _plan_pass(call: PatchedCall) -> CallPlan:
    return _plan_graph_pass(type(call.args[0]).__name__, call.get_argument("graph_module"), call)


@register_planner(INSTRUMENTOR, *_targets.FX_PASS_MANAGERS)
def _plan_manager(call: PatchedCall) -> CallPlan:
    manager, *extra_args = call.args
    return CallPlan(type(manager).__name__, args=(_ManagerView(manager), *extra_args))


def _plan_graph_pass(name: str, module: object, call: PatchedCall) -> CallPlan:
    subject, settings = GraphSubject(module), merge_settings(call.settings)
    if OpenExport.is_open():  # An export is compared end to end.
        settings = settings._replace(check_outputs=False)
    return CallPlan(name, subject.create_hooks(settings), subject.set_result)


class _ManagerView:
    """A proxy for a manager, passed as `self` to its loop, whose `passes` are wrapped.

    Constraints identify passes by identity, so the manager itself must never hold a wrapped one.
    Its methods, which sort and check the passes, stay bound to it and not to this view.
    """

    def __init__(self, manager: Any) -> None:
        object.__setattr__(self, "_viewed", manager)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._viewed, name)
        return _PassesView(value) if name == "passes" else value

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)


class _PassesView:
    """Wraps each pass lazily during iteration, because a pass may append further ones."""

    def __init__(self, passes: Any) -> None:
        self._passes = passes

    def __iter__(self) -> Iterator[Function]:
        return map(_wrap_pass, self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __getitem__(self, index: int | slice) -> Any:
        return self._passes[index]


def _wrap_pass(fx_pass: Function) -> Function:
    """Return `fx_pass` wrapped so that it is recorded, unless a patch already records it."""
    if _is_patched(fx_pass):
        return fx_pass
    name = _get_pass_name(fx_pass)
    wrapper = wrap_with_recording(
        fx_pass,
        INSTRUMENTOR,
        _targets.FX_PASS_MANAGERS[0],
        lambda call: _plan_graph_pass(name, call.args[0], call),
    )
    # The manager uses this name in its error messages.
    wrapper.__name__ = fx_pass.__name__ if inspect.isfunction(fx_pass) else type(fx_pass).__name__
    return wrapper


def _is_patched(fx_pass: object) -> bool:
    call = inspect.getattr_static(type(fx_pass), "__call__", None)
    name = f"{getattr(call, '__module__', '')}:{getattr(call, '__qualname__', '')}"
    return name in (_targets.FX_PASS, *_targets.FX_PASS_MANAGERS)


def _get_pass_name(fx_pass: object) -> str:
    while isinstance(fx_pass, functools.partial):
        fx_pass = fx_pass.func
    return str(fx_pass.__name__) if inspect.isroutine(fx_pass) else type(fx_pass).__name__
