"""Learning rates for deep stacks."""

from typing import Any

from torch import nn

from .checks import check_number
from .nn.poly import PolyStack

# The depths up to which a stack learns at the full rates.
_PLAIN_DEPTH, _DEPTH = 16, 32


def _depth_factor(stack: PolyStack) -> float:
    """A change to every layer adds up along the stack. With nothing to damp it, it compounds."""
    if stack.keep == 0 and stack.feature_norm is None:
        return min(1, _PLAIN_DEPTH / stack.num_layers) ** 2
    # Short steps divide one flow more finely, and do not lengthen it.
    return _DEPTH / max(_DEPTH, stack.num_layers * min(1, abs(stack.step)))


def parameter_groups(
    model: nn.Module,
    lr: float = 0.01,
    *,
    stack_scale: float = 1.0,
    filter_scale: float = 3.0,
    weight_decay: float = 0.0,
) -> list[dict[str, Any]]:
    """Adam's parameter groups, with rates for each PolyStack that suit its depth.

    A stack of L layers learns at min(1, 32 / (L · step)) of the rates below. One with neither
    `keep` nor a `feature_norm`, as in the paper, learns at min(1, 16 / L)² of them.

    Args:
        lr: the rate of everything outside of a stack.
        stack_scale, filter_scale: multiply the rates of the stacks' weights, and of their filters,
            biases and norms.
        weight_decay: for everything outside of a stack.

    Example:
        >>> optimizer = torch.optim.Adam(bifurdgl.parameter_groups(model, lr=0.01))
    """
    lr, weight_decay = check_number("lr", lr, 0), check_number("weight_decay", weight_decay, 0)
    check_number("stack_scale", stack_scale, 0)
    check_number("filter_scale", filter_scale, 0)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    rates = {}
    for stack in (part for part in model.modules() if isinstance(part, PolyStack)):
        for name, parameter in stack.named_parameters():
            scale = stack_scale if "weight" in name.split(".") else filter_scale
            rates[parameter] = lr * scale * _depth_factor(stack)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            key = (rates[parameter], 0.0) if parameter in rates else (lr, weight_decay)
            groups.setdefault(key, []).append(parameter)
    return [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]
