"""Eager torch with each choice that it is free to make, made differently.

A discontinuous operator may give another result if its operand is within its rounding error of a
boundary. That error is measured against the same operand in float64, so an exact operand never
moves. Ties in `topk` and `sort` may break either way, and `torch.empty` may hold anything.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, override

import torch

from diagnostics.integrations.torch import _compat
from diagnostics.integrations.torch.eager.precision import (
    UNINITIALIZED_OPERATORS,
    Float64Mode,
)
from diagnostics.integrations.torch.eager.tensors import is_inexact

# Each of these tables holds operator names, without the underscore of an in-place variant.
_COMPARISONS = {"gt": torch.gt, "ge": torch.ge, "lt": torch.lt, "le": torch.le}
# By the index of the operand at whose boundaries the result jumps.
_DISCONTINUOUS_OPERANDS = {
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "heaviside"), 0),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "threshold", "hardshrink"), 0),
    **dict.fromkeys(("bucketize", "histc", "quantize_per_tensor", "quantize_per_channel"), 0),
    **dict.fromkeys(("fake_quantize_per_tensor_affine_cachemask", "div", "_to_copy"), 0),
    **dict.fromkeys(("fake_quantize_per_channel_affine_cachemask", "relu"), 0),
    **dict.fromkeys(("searchsorted", "hardtanh_backward", "leaky_relu_backward"), 1),
}
_SELECTIONS = frozenset({"topk", "sort", "argmax", "argmin", "max", "min"})
_POOLINGS = frozenset({"max_pool2d_with_indices", "max_pool3d_with_indices"})
# Runtimes compute these to the last bit of 1, and not of a result that is near zero.
_APPROXIMATED = frozenset({"sigmoid", "silu", "gelu", "softplus", "mish"})

# How many times its measured rounding error an operand may move. A flip that only routes a
# gradient is common in 16 bits, where the source's own error already shows most of the effect.
_FLOAT32_BAND, _NARROW_BAND, _NARROW_GRADIENT_BAND = 8, 6, 2
_OTHER_INTEGER = 100

type _Operands = dict[object, collections.deque[torch.Tensor]]


class Selection(NamedTuple):
    """One call of `topk` or `sort` whose indices were chosen differently."""

    operand: torch.Tensor
    bands: torch.Tensor
    axis: int
    is_sorted: bool
    original_indices: torch.Tensor
    indices: torch.Tensor

    def find_valid_rows(self, indices: torch.Tensor) -> torch.Tensor:
        """Return True for each row whose `indices` are distinct and select equivalent values."""
        values, axis = self.operand.double(), self.axis
        clamped = indices.clamp(0, values.shape[axis] - 1)
        expected, actual = values.gather(axis, self.original_indices), values.gather(axis, clamped)
        band = self.bands.gather(axis, self.original_indices) + self.bands.gather(axis, clamped)
        if not self.is_sorted:
            expected, actual = expected.sort(axis)[0], actual.sort(axis)[0]
            band = band.amax(axis, keepdim=True)
        is_equivalent = ~((expected - actual).abs() > band) & (clamped == indices)
        is_distinct = indices.sort(axis)[0].diff(dim=axis) != 0
        return is_equivalent.all(axis, keepdim=True) & is_distinct.all(axis, keepdim=True)


class OperandRecorder(Float64Mode):  # type: ignore[no-untyped-call]
    """A run in float64 that retains the operand of each discontinuous operator."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: _Operands = collections.defaultdict(collections.deque)

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_name(func)
        if (operand := _get_operand(name, args, kwargs or {})) is not None:
            # A ReLU has the most operands. Only those near zero matter, where float32 suffices.
            dtype = torch.float32 if name == "relu" and self.has_narrow_floats else operand.dtype
            self.operands[name, operand.shape].append(operand.detach().to(dtype, copy=True))
        return super().__torch_dispatch__(func, types, args, kwargs)


class AlternativeMode(_compat.DispatchMode):
    """Moves each operand by its rounding error in the direction `sign`, which is 1 or -1."""

    supports_higher_order_operators = True

    def __init__(self, precise: OperandRecorder, sign: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.selections: list[Selection] = []
        self._operands = {key: operands.copy() for key, operands in precise.operands.items()}
        self._has_narrow_floats = precise.has_narrow_floats
        self._sign = sign

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _get_name(func), kwargs or {}
        call = functools.partial(func, **kwargs)
        if name in UNINITIALIZED_OPERATORS:
            tensor = call(*args)
            return tensor.fill_(torch.nan if is_inexact(tensor) else _OTHER_INTEGER)
        if name in _APPROXIMATED and args[0].dtype is torch.float32:
            return call(*args).add_(self._sign * torch.finfo(torch.float32).eps)
        if (operand := _get_operand(name, args, kwargs)) is None:
            return call(*args)
        bands = self._measure_bands(name, operand)
        if name in _SELECTIONS:
            return self._swap_near_ties(
                name, call(*args), bands, _compat.bind_arguments(func, args, kwargs)
            )
        if name in _COMPARISONS:
            result = call(*args)
            flipped = _COMPARISONS[name](operand + self._sign * bands, 0)
            return result.copy_(torch.where(bands > 0, flipped, result))
        if name in _POOLINGS:
            generator = torch.Generator().manual_seed(0)
            signs = torch.randint(2, operand.shape, generator=generator, device="cpu") * 2 - 1
            shifted = operand + self._sign * signs.to(bands.device) * bands
            return call(*args)[0], call(shifted, *args[1:])[1]
        if name == "relu":  # Its value is continuous, and only its gradient jumps.
            bands = torch.where(operand.abs() < bands, bands, 0)
        return self._call_shifted(func, call, args, _DISCONTINUOUS_OPERANDS[name], bands)

    def _call_shifted(
        self, func: Any, call: Callable[..., Any], args: Any, index: int, bands: torch.Tensor
    ) -> Any:
        operand = args[index]
        shifted = torch.where(bands > 0, operand + self._sign * bands, operand).to(operand.dtype)
        if func.__name__.partition(".")[0].endswith("_"):
            shifted = operand.copy_(shifted)
        return call(*args[:index], shifted, *args[index + 1 :])

    def _measure_bands(self, name: str, operand: torch.Tensor) -> torch.Tensor:
        """Return how far each element of `operand` may move, which is 0 where it is exact."""
        values = operand.detach().double()
        precise = self._operands.get((name, operand.shape))
        if not precise or not is_inexact(operand):
            return torch.zeros_like(values)
        errors = (values - precise.popleft()).abs().nan_to_num(0, 0, 0)
        if not (is_rounded := errors > 0).any():
            return errors
        # Medians, so that a mask among the values does not widen every band.
        additive = errors[is_rounded].median()
        relative = (errors / values.abs())[is_rounded].nan_to_num(0, 0, 0).median()
        typical = 1.5 * torch.maximum(additive, relative * values.abs())
        band = _FLOAT32_BAND
        if self._has_narrow_floats:
            routes_gradient = name == "relu" or name in _POOLINGS or name.endswith("_backward")
            band = _NARROW_GRADIENT_BAND if routes_gradient else _NARROW_BAND
        return torch.where(is_rounded, errors + band * typical, 0)

    def _swap_near_ties(
        self, name: str, result: Any, bands: torch.Tensor, arguments: dict[str, Any]
    ) -> Any:
        """Return `result` with the neighbours in rank swapped wherever they are within `bands`."""
        operand, axis = arguments["self"], arguments.get("dim")
        indices = result if name.startswith("arg") else result[1]
        if axis is None:
            operand, bands, axis = operand.flatten(), bands.flatten(), 0
        is_descending = arguments.get("largest", arguments.get("descending", name.endswith("max")))
        order = torch.sort(operand, stable=True, dim=axis, descending=is_descending).indices
        ranks = order.argsort(axis)
        is_promoted = ranks % 2 == (self._sign > 0)
        keys = operand
        if is_inexact(operand):
            keys = operand + torch.where(is_promoted == is_descending, bands, -bands)
        # Only these two leave the order of exact ties open.
        if name in ("topk", "sort") and not arguments.get("stable"):
            order = (ranks + operand.shape[axis] * ~is_promoted).argsort(axis)
        keys = keys.gather(axis, order)
        order = order.gather(axis, keys.sort(stable=True, dim=axis, descending=is_descending)[1])
        if name not in ("topk", "sort"):
            other = order.narrow(axis, 0, 1).reshape(indices.shape)
            return other if name.startswith("arg") else (result[0], other)
        other = order.narrow(axis, 0, indices.shape[axis]).contiguous()
        values = result[0]
        if not (is_sorted := arguments.get("sorted", True)):
            other = other.roll(int(self._sign > 0), axis)
            values = operand.gather(axis, other)
        self.selections.append(
            Selection(operand.detach().clone(), bands, axis, is_sorted, indices, other.clone())
        )
        return values, other


def _get_name(operator: Any) -> str:
    """Return `floor` for `aten.floor_.default`."""
    return str(operator.__name__).partition(".")[0].removesuffix("_")


def _get_operand(name: str, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Return the tensor at whose boundaries this call is discontinuous, or None if it is not."""
    if name in _COMPARISONS:
        if not any(map(is_inexact, args[:2])):
            return None
        left, right = (torch.as_tensor(value).detach().double() for value in args[:2])
        return left - right
    operand: torch.Tensor
    if name in _SELECTIONS:
        operand = args[0]
        has_indices = name not in ("max", "min") or (len(args) > 1 and isinstance(args[1], int))
        is_selecting = has_indices and operand.ndim and operand.numel() and "out" not in kwargs
        return operand if is_selecting and not operand.is_complex() else None
    if name not in _DISCONTINUOUS_OPERANDS and name not in _POOLINGS:
        return None
    operand = args[_DISCONTINUOUS_OPERANDS.get(name, 0)]
    if not is_inexact(operand) or operand.is_complex():
        return None
    if name == "_to_copy":  # To an integer or an 8-bit float.
        dtype = kwargs.get("dtype") or operand.dtype
        is_discrete = not dtype.is_complex and (not dtype.is_floating_point or dtype.itemsize == 1)
        return operand if is_discrete and dtype is not torch.bool else None
    if name == "div":
        return operand if kwargs.get("rounding_mode") else None
    return operand if name != "relu" or operand.requires_grad else None
