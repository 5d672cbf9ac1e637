"""Learning rates for deep stacks."""

from typing import Any

from torch import nn

from .checks import check_number
from .nn.poly import PolyStack


def parameter_groups(
    model: nn.Module,
    lr: float = 0.01,
    *,
    stack_scale: float = 1.0,
    filter_scale: float = 3.0,
    weight_decay: float = 0.0,
) -> list[dict[str, Any]]:
    """Adam's parameter groups, with rates for each PolyStack that suit its depth.

    Args:
        lr: the rate of everything outside of a stack.
        stack_scale, filter_scale: multiply the rates of the stacks' weights, and of their filters,
            biases and norms.
        weight_decay: for everything outside of a stack.

    Example:
        >>> optimizer = torch.optim.Adam(bifurdgl.parameter_groups(model, lr=0.01))
    """
    lr, weight_decay = check_number("lr", lr, 0), check_number("weight_decay", weight_decay, 0)
    rates = {}
    for stack in (part for part in model.modules() if isinstance(part, PolyStack)):
        for name, parameter in stack.named_parameters(recurse=False):
            rates[parameter] = lr * (stack_scale if name == "weight" else filter_scale)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            key = (rates[parameter], 0.0) if parameter in rates else (lr, weight_decay)
            groups.setdefault(key, []).append(parameter)
    return [{"params": p, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]
