"""The activations that the kernels fuse, in plain PyTorch, and the names they go by."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .checks import check_choice
from .runtime.private import has_hooks

Activation = str | Callable[[Tensor], Tensor] | None


def fisher_tanh(z: Tensor) -> Tensor:
    """t − t²/2 with t = tanh z. It is bounded, with φ′(0) = 1 and φ″(0) = −1 (transcritical)."""
    t = torch.tanh(z)
    return t - t * t / 2


def identity(z: Tensor) -> Tensor:
    return z


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": identity,
    "sin": torch.sin,
    "tanh": torch.tanh,
    "fisher_tanh": fisher_tanh,
    "relu": torch.relu,
}
NAMES = tuple(_FUNCTIONS)[1:]
_ALIASES = (
    *_FUNCTIONS.items(),
    ("relu", torch.nn.functional.relu),
    ("tanh", torch.nn.functional.tanh),
)
_MODULES = (("none", torch.nn.Identity), ("tanh", torch.nn.Tanh), ("relu", torch.nn.ReLU))
_SKIPPABLE: list[Any] = [torch.nn.Linear, torch.nn.Dropout, torch.nn.Sequential]
_SKIPPABLE += dict(_MODULES).values()
_FORWARDS = {kind: kind.forward for kind in _SKIPPABLE}


def is_plain(module: torch.nn.Module, kind: type) -> bool:
    """Whether `module` is torch's own `kind`, unpatched and without hooks, so it can be fused."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    return type(module).forward is _FORWARDS[kind] and not has_hooks(module)


def fused_name(activation: Activation) -> str | None:
    """The kernels' name for `activation`, or None for a callable that has to run unfused."""
    if activation is None:
        return "none"
    if isinstance(activation, str) and activation in _FUNCTIONS:
        return activation
    if isinstance(activation, torch.nn.Module):
        for name, kind in _MODULES:
            if is_plain(activation, kind):
                return name
        return None
    if not callable(activation):
        check_choice("activation, unless None or a callable,", activation, _FUNCTIONS)
    for name, function in _ALIASES:
        if activation is function:
            return name
    return None


def as_function(activation: Activation) -> Callable[[Tensor], Tensor]:
    if callable(activation):
        return activation
    return _FUNCTIONS[fused_name(activation) or "none"]
