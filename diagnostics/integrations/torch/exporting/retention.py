"""Keeps the sources of recent exports alive for later checks, within a fixed amount of memory.

Beyond that amount, a module and its graphs live only as long as the host keeps the module.
"""

import collections
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from diagnostics.instrumentation import Recorder, RunState
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.modules import is_dense

_MAX_BYTES = 2**29
_MAX_ENTRIES = 8


class _Entry(NamedTuple):
    objects: Sequence[object]
    storage_sizes: dict[int, int]


class Retention(RunState):
    """A bounded queue of strong references to the sources of exports."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._entries = collections.deque[_Entry](maxlen=_MAX_ENTRIES)
        self._dependents = weakref.WeakKeyDictionary[object, Sequence[object]]()

    def retain(self, objects: Sequence[object], tensors: Iterable[object]) -> None:
        """Keep `objects`, which hold `tensors`, alive until later entries evict them.

        Nothing is retained if a tensor is on an accelerator.
        """
        tensors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
        if not all(tensor.is_cpu and is_dense(tensor) for tensor in tensors):
            return
        sizes = {
            _compat.get_storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors
        }
        if sum(sizes.values()) <= _MAX_BYTES:
            self._entries.append(_Entry(objects, sizes))
        while self._count_bytes() > _MAX_BYTES:
            self._entries.popleft()

    def attach(self, owner: object, dependents: Sequence[object]) -> None:
        """Keep `dependents` alive for as long as `owner` is. They replace any earlier ones."""
        self._dependents[owner] = dependents

    def _count_bytes(self) -> int:
        sizes = collections.ChainMap(*(entry.storage_sizes for entry in self._entries))
        return sum(sizes.values())
