"""The tangent kernel on either side of the threshold (Corollary 4.1), never as an N × N matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check_number
from ..spectrum import ConvergenceError
from .activation import AssumptionError
from .branch import Branch
from .dynamics import Dynamics, threshold
from .orbits import iterate
from .resolvent import resolvent

_MAX_STEPS = 1_000_000


class RankOneKernel(NamedTuple):
    """K = g gᵀ, with `factor` g = ∂x/∂w. `kernel @ v` takes (N,) or (N, S).

    Example:
        >>> tangent_kernel(dynamics, 1.01).eigenvalue  # above the threshold
    """

    factor: Tensor

    @property
    def eigenvalue(self) -> float:
        return float(self.factor.square().sum())

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return torch.tensordot(self.factor, self.factor @ vectors.to(self.factor), dims=0)


class ResolventKernel(NamedTuple):
    """K = R², with `factor` v ↦ R v for R = (I − α w P(A))⁻¹. `kernel @ v` takes (N,) or (N, S).

    Below the threshold ∂x/∂w is 0, so this is the kernel for a bias on each node, divided by α².

    Example:
        >>> tangent_kernel(dynamics, 0.9) @ feat  # below the threshold
    """

    factor: Callable[[Tensor], Tensor]

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return self.factor(self.factor(vectors))


def _mu(dynamics: Dynamics, coupling: float) -> float:
    dynamics.require_symmetry()
    mu = check_number("coupling", coupling, 0) / threshold(dynamics).coupling - 1
    if abs(mu) < 1e-12:
        raise AssumptionError("the coupling must not be critical: there the kernel is infinite")
    if dynamics.expansion.kind == "not smooth":
        raise AssumptionError("the activation must be differentiable at 0, but it has a kink there")
    return mu


def tangent_kernel(dynamics: Dynamics, coupling: float) -> RankOneKernel | ResolventKernel:
    """The predicted kernel: rank one above the threshold, growing as 1/μ for a pitchfork.

    Example:
        >>> kernel = tangent_kernel(Dynamics(graph), coupling=1.01)
        >>> kernel @ feat
    """
    if _mu(dynamics, coupling) > 0:
        return RankOneKernel(Branch(dynamics).sensitivity(coupling))
    gain = dynamics.expansion.alpha * coupling
    return ResolventKernel(partial(resolvent, dynamics, gain))


def measure_tangent_kernel(dynamics: Dynamics, coupling: float) -> RankOneKernel | ResolventKernel:
    """The kernel from finite differences of iterated fixed points.

    Example:
        >>> measure_tangent_kernel(Dynamics(graph), coupling=1.01) @ feat
    """
    mu = _mu(dynamics, coupling)
    if mu > 0:
        # A transcritical branch is stable on one side of zero only, so start on that side.
        mode, shift = dynamics.mode.vector, 0.01 * coupling * mu / (1 + mu)
        side = -1 if dynamics.expansion.curvature * float(mode.pow(3).sum()) > 0 else 1
        start = side * 0.1 * mode / mode.max()
        couplings, limit = [coupling - shift, coupling + shift], int(min(1e7, 1000 + 100 / mu))
        lower, upper = (
            iterate(dynamics, couplings, start, max_steps=limit, tol=1e-13).fixed_points().T
        )
        return RankOneKernel((upper - lower) / (2 * shift))
    steps = math.ceil(math.log(1e-9) / math.log(max(1 + mu, 1e-3)))
    if steps > _MAX_STEPS:
        raise ConvergenceError(f"μ must be further from 0 to settle in time, got {mu:.3g}")

    def response(vectors: Tensor) -> Tensor:
        vectors = dynamics.checked("vectors", vectors)
        size = 1e-7 * mu**2 / vectors.norm(dim=0).clamp(min=1e-100)
        state, drive = torch.zeros_like(vectors), size * vectors
        for _ in range(steps):
            state = dynamics.step(state, coupling, drive)
        return state / (size * dynamics.expansion.alpha)

    return ResolventKernel(response)
