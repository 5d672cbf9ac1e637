"""Argument checks. Each error names the argument, what was expected and what came."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_int(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__} {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
    if not (low <= float(value) <= high and abs(float(value)) < math.inf):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], got {value}")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_tensor(
    name: str,
    tensor: Any,
    shape: tuple[int | None, ...] | None = None,
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES,
    device: torch.device | None = None,
) -> None:
    """Require a dense tensor. `None` in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")
    if shape is not None and tensor.shape != shape and not _has_shape(tensor.shape, shape):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(tensor.shape)}")


def checked_array(
    name: str, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor that must be exactly so, made contiguous for a kernel."""
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        check_tensor(name, tensor, shape, (dtype,), device)
    return tensor.contiguous()


def _has_shape(actual: torch.Size, expected: tuple[int | None, ...]) -> bool:
    if len(actual) != len(expected):
        return False
    for size, wanted in zip(actual, expected, strict=True):
        if wanted is not None and size != wanted:
            return False
    return True


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Require every index to lie in [0, count). Waits for the device."""
    if indices.numel():
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= count:
            raise ValueError(f"{name} must lie in [0, {count}), got {low if low < 0 else high}")
