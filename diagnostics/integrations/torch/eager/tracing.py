"""The intermediate values of Python code that calls torch, with the lines that compute them."""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch.overrides import TorchFunctionMode

from diagnostics import Location
from diagnostics.checking import TracedValue, require_memory, take_snapshot
from diagnostics.instrumentation import get_stack_locations
from diagnostics.integrations.torch import _compat


class TraceBuffer:
    """Copies of intermediate tensors. `add` raises `CheckSkippedError` if memory runs short."""

    def __init__(self) -> None:
        self.values: list[TracedValue] = []
        self._byte_count = self._approved_byte_count = 0

    def add(self, name: str, tensor: torch.Tensor, frames: Sequence[Location]) -> None:
        self._byte_count += tensor.numel() * tensor.element_size()
        if self._byte_count > self._approved_byte_count:
            self._approved_byte_count = 2 * self._byte_count
            require_memory(self._approved_byte_count)
        self.values.append(TracedValue(name, take_snapshot(tensor), frames))


class CallTracer(TorchFunctionMode):
    """Collects a copy of each tensor that a torch function returns, named after the function."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer = TraceBuffer()
        self.values = self._buffer.values

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # An assignment to a slice returns None, and its result is the first argument.
        leaves = _compat.get_leaves(args[:1] if result is None else result)
        if tensors := [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]:
            name, frames = getattr(func, "__name__", "a function"), get_stack_locations()
            for tensor in tensors:
                self._buffer.add(name, tensor, frames)
        return result
