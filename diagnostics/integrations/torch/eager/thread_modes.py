"""The modes of the current thread that decide how its operators run."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from diagnostics.integrations.torch import _compat

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


class ThreadModes(NamedTuple):
    """The settings of a thread that change what an operator computes."""

    is_grad_enabled: bool
    is_inference: bool
    autocast: dict[str, tuple[bool, torch.dtype]]

    @classmethod
    def capture(cls) -> Self:
        autocast = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in _AUTOCAST_DEVICES
        }
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def get_backward_modes(self) -> Self:
        """Return the modes for the backward pass. By default, it keeps the forward's autocast."""
        disabled = {device: (False, dtype) for device, (_, dtype) in self.autocast.items()}
        return self if _compat.has_autocast_in_backward() else self._replace(autocast=disabled)

    @contextlib.contextmanager
    def apply(self) -> Iterator[None]:
        """Apply the modes in the block. All are restored, because a graph may change them."""
        previous, is_cache_enabled = self.capture(), torch.is_autocast_cache_enabled()
        try:
            # The host would reuse a cached cast after it has updated the weight.
            torch.set_autocast_cache_enabled(False)
            with torch.inference_mode(self.is_inference):
                self._set_thread_state()
                yield
        finally:
            previous._set_thread_state()
            torch.set_autocast_cache_enabled(is_cache_enabled)

    def _set_thread_state(self) -> None:
        torch.set_grad_enabled(self.is_grad_enabled)
        self.set_autocast()

    def set_autocast(self) -> None:
        for device, (is_enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


def is_capturing_stream() -> bool:
    """Return whether a CUDA graph is being captured, during which kernels do not run."""
    is_initialized = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(is_initialized and torch.cuda.is_current_stream_capturing())
