"""An activation's derivatives at zero, and the bifurcation that they imply (section 3.2)."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..activations import Activation, as_function

_ZERO = 1e-10


class AssumptionError(ValueError):
    """A theorem does not apply here. The message says which of its assumptions fails.

    Example:
        >>> try:
        ...     Branch(Dynamics(graph, activation="relu"))
        ... except AssumptionError as error:
        ...     print(error)
    """


class Expansion(NamedTuple):
    """φ(z) ≈ offset + alpha · z + curvature · z²/2 − gamma · z³/6, from the right of zero.

    Example:
        >>> expand_activation("sin").kind
        'pitchfork'
    """

    offset: float  # φ(0)
    alpha: float  # φ′(0)
    curvature: float  # φ″(0)
    gamma: float  # −φ‴(0)
    # "pitchfork", "transcritical", "subcritical pitchfork", or why there is no law: "not smooth",
    # "linear" (to third order), "flat" (α = 0) or "shifted" (φ(0) ≠ 0).
    kind: str


def in_float64(activation: Activation, device: torch.device) -> Activation:
    """`activation` for float64 inputs. A module is copied, so that the user's stays as it is."""
    if isinstance(activation, torch.nn.Module):
        return copy.deepcopy(activation).to(device, torch.float64).eval().requires_grad_(False)
    return activation


def _either_side(activation: Activation, distance: float) -> Tensor:
    channels = getattr(activation, "num_parameters", 1)  # PReLU may have a slope for each
    sides = torch.tensor([[distance], [-distance]], dtype=torch.float64, device="cpu")
    return sides.repeat(1, channels)


def _derivatives(activation: Activation) -> tuple[list[float], list[float]]:
    """φ and its first three derivatives, to the right of zero and to the left."""
    function = as_function(in_float64(activation, torch.device("cpu")))
    with torch.inference_mode(False), torch.enable_grad():
        # Just either side of zero, since autograd's slope at a kink is a mere convention.
        z = _either_side(activation, 1e-20).requires_grad_()
        terms = [function(z.clone())]
        if not isinstance(terms[0], Tensor) or terms[0].shape != z.shape:
            raise TypeError(f"activation must map a tensor entry by entry, got {activation!r}")
        for _ in range(3):
            slope = None
            if terms[-1].requires_grad:
                total = terms[-1].sum()
                (slope,) = torch.autograd.grad(total, z, create_graph=True, allow_unused=True)
            terms.append(torch.zeros_like(z) if slope is None else slope)
    right, left = torch.stack(terms).detach().mean(2).T.tolist()
    if not all(map(math.isfinite, right + left)):
        raise AssumptionError(f"activation must be differentiable at 0, got {activation!r}")
    return right, left


def expand_activation(activation: Activation) -> Expansion:
    """α, φ″(0) and γ of a named activation or any entrywise callable, by autograd.

    Example:
        >>> expand_activation("tanh")
        Expansion(offset=0.0, alpha=1.0, curvature=0.0, gamma=2.0, kind='pitchfork')
    """
    right, left = _derivatives(activation)
    offset, alpha, curvature, third = (0.0 if abs(term) < _ZERO else term for term in right)
    if offset:
        kind = "shifted"
    elif not alpha:
        kind = "flat"
    elif any(abs(a - b) > _ZERO for a, b in zip(right, left, strict=True)):
        kind = "not smooth"
    elif curvature:
        kind = "transcritical"
    elif third:
        kind = "pitchfork" if third * alpha < 0 else "subcritical pitchfork"
    else:
        kind = "linear"
    return Expansion(offset, alpha, curvature, 0.0 - third, kind)


def slope_at_rest(expansion: Expansion) -> float:
    """α. Raises unless zero is a fixed point that a large enough weight makes unstable."""
    if expansion.offset:
        raise AssumptionError(
            f"the activation must have φ(0) = 0 for zero to be a fixed point, "
            f"got φ(0) = {expansion.offset:.4g}"
        )
    if not expansion.alpha:
        raise AssumptionError("the activation must have a slope at 0, got α = φ′(0) = 0")
    return expansion.alpha


class Slopes(NamedTuple):
    """What an activation does to a faint signal, and how it departs from that for a larger one."""

    right: float
    left: float
    is_odd: bool  # so that its output has no mean
    steepens: bool  # it passes a larger share of an ordinary signal than of a faint one

    @property
    def is_kinked(self) -> bool:
        return abs(self.right - self.left) > _ZERO

    @property
    def mean(self) -> float:
        """The slope that passes the same power of a signal of either sign: 1/√2 for ReLU."""
        return math.hypot(self.right, self.left) / math.sqrt(2) if self.is_kinked else self.right

    @property
    def steepest(self) -> float:
        return max(self.right, self.left) if self.right > 0 else self.mean

    def times(self, z: Tensor) -> Tensor:
        return torch.nn.functional.leaky_relu(z, self.left / self.right).mul_(self.right)


def slopes_at_rest(activation: Activation) -> Slopes:
    """The activation's slopes on either side of zero. Raises where `slope_at_rest` does."""
    right, left = slope_at_rest(expand_activation(activation)), _derivatives(activation)[1][1]
    function = as_function(in_float64(activation, torch.device("cpu")))
    up, down = function(_either_side(activation, 1.0)).mean(1).tolist()
    steepens = math.hypot(up, down) > 1.05 * math.hypot(right, left)
    return Slopes(right, left, abs(up + down) <= _ZERO, steepens)
