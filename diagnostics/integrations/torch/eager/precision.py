"""Running eager torch in float64, and on inputs that differ in their last bits."""

import functools
from typing import Any, override

import torch

from diagnostics.checking import CheckSkippedError
from diagnostics.instrumentation import reraise_interruption
from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.tensors import is_inexact, require_device_memory

UNINITIALIZED_OPERATORS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)

_PERTURBATION_ULPS = 2


class Float64Mode(_compat.DispatchMode):
    """Computes every float in float64, including those that the program casts or creates.

    `widen` is the converter for the inputs and weights, which autograd must see in float64 too.
    An operator that has no float64 kernel runs in the widest type that it accepts.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._narrow_dtypes: dict[torch.dtype, None] = {}

    @property
    def has_narrow_floats(self) -> bool:
        """Whether the program, as it normally runs, has used a float of 16 bits or fewer."""
        return bool(self._narrow_dtypes)

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of `tensor`, in the widest type of its kind."""
        self._observe(tensor.dtype, tensor.device)
        return tensor.to(_widen_dtype(tensor.dtype), copy=True)

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.view.dtype and (is_inexact(args[0]) or args[1].is_floating_point):
            raise CheckSkippedError("the program reads the bits of a float")
        schema = _compat.get_schema(func)
        if schema is not None and any(result.alias_info for result in schema.returns):
            # The first argument is viewed or written, so it must keep its memory.
            other_args = _compat.map_leaves(self._widen_value, args[1:])
            return func(*args[:1], *other_args, **kwargs)
        args, kwargs = _compat.map_leaves(self._widen_value, (args, kwargs))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            reraise_interruption(error)
            if schema is None or schema.is_mutable:
                raise
            result = self._call_narrowed(func, args, kwargs, error)
        result = _compat.map_leaves(self._widen_value, result)
        is_uninitialized = func.__name__.partition(".")[0] in UNINITIALIZED_OPERATORS
        return result.zero_() if is_uninitialized else result

    def _call_narrowed(self, func: Any, args: Any, kwargs: Any, error: Exception) -> Any:
        """Call `func` in float32, then in each 16-bit type of the program, or raise `error`."""
        for dtype in torch.float32, *(dtype for dtype in self._narrow_dtypes if dtype.itemsize > 1):
            narrow = functools.partial(_narrow_value, dtype=dtype)
            narrowed_args, narrowed_kwargs = _compat.map_leaves(narrow, (args, kwargs))
            try:
                return func(*narrowed_args, **narrowed_kwargs)
            except Exception as narrowed_error:
                reraise_interruption(narrowed_error)
        raise error

    def _widen_value(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            self._observe(value, None)
            return _widen_dtype(value)
        if not is_inexact(value):
            return value
        dtype = _widen_dtype(value.dtype)
        if not value.is_meta:
            # Activations take up to four times the host's, so stop before the memory runs out.
            require_device_memory(value.device, value.numel() * dtype.itemsize)
        return value if value.dtype is dtype else self.widen(value)

    def _observe(self, dtype: torch.dtype, device: torch.device | None) -> None:
        if dtype.is_floating_point and dtype.itemsize < 4:
            self._narrow_dtypes[dtype] = None
        elif dtype is torch.float32 and device and torch.is_autocast_enabled(device.type):
            self._narrow_dtypes[torch.get_autocast_dtype(device.type)] = None


class Perturbation:
    """A converter that changes each inexact float by a few units in its last place.

    Integers held in floats, such as masks and counts, stay exact. Equal seeds give equal results.
    """

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, flat: torch.Tensor) -> torch.Tensor:
        if not is_inexact(flat) or flat.is_complex():
            return flat.clone()
        noise = torch.rand(flat.shape, generator=self._generator, device="cpu", dtype=torch.float32)
        scale = _PERTURBATION_ULPS * torch.finfo(flat.dtype).eps
        # In place, because `flat` may be the largest weight of the model.
        noise = flat * noise.to(flat.device).mul_(2).sub_(1)
        perturbed = noise.mul_(scale).add_(flat).to(flat.dtype)
        del noise
        return torch.where(perturbed.isfinite() & (flat != flat.round()), perturbed, flat)


def _narrow_value(value: Any, dtype: torch.dtype) -> Any:
    """Return `value`, with `dtype` in place of float64 if it is a tensor or a dtype."""
    if isinstance(value, torch.Tensor) and value.dtype is torch.float64:
        return value.to(dtype)
    return dtype if value is torch.float64 else value


def _widen_dtype(dtype: torch.dtype) -> torch.dtype:
    """An 8-bit float is quantization that the program asks for, so it stays."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point and dtype.itemsize > 1 else dtype
