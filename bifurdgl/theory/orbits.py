"""Measurements: the map iterated, with no use of the laws that they are compared with."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..activations import fused_name
from ..checks import check_int, check_number, check_tensor
from ..ops.route import run_layers
from ..runtime.plan import Settings, Tensors
from ..spectrum import ConvergenceError
from ..spectrum.filter import random_like
from .branch import checked_weight
from .dynamics import Dynamics

OUTCOMES = ("neither", "fixed point", "period 2", "diverged")
_COLUMNS = 64  # runs in one call, whose dense product costs the square of their number
_STEPS = 256  # between two checks for convergence
_HUGE = 1e100


class Orbits(NamedTuple):
    """Where each of S runs ended. An outcome of "neither" means that it had not settled.

    Example:
        >>> iterate(dynamics, [0.9, 1.1]).outcomes
        ['fixed point', 'fixed point']
    """

    state: Tensor  # (N, S), or (N, d) for a weight matrix
    outcomes: list[str]  # of OUTCOMES
    steps: list[int]

    def fixed_points(self) -> Tensor:
        """`state`. Raises ConvergenceError unless every run reached a fixed point."""
        if others := sorted(set(self.outcomes) - {"fixed point"}):
            raise ConvergenceError(f"every run must reach a fixed point, got {', '.join(others)}")
        return self.state


def _advance(
    dynamics: Dynamics, state: Tensor, weights: Tensor, steps: int, field: Tensor | None
) -> Tensor:
    """`steps` layers on `state` (N, S, d), where run s has the weight matrix weights[s]."""
    drive = None if field is None else field[:, None].repeat(1, state[0].numel())
    if fused_name(dynamics.activation) is None:
        # Such an activation may overflow at once, and 0 · ∞ would spread that to the other runs.
        for _ in range(steps):
            mixed = torch.einsum("nsi,sij->nsj", state, weights)
            state = dynamics.step(mixed.flatten(1), 1.0, 0.0 if drive is None else drive).view(
                state.shape
            )
        return state
    weight, coeffs = torch.block_diag(*weights)[None], state.new_tensor([dynamics.filter.coeffs])
    settings = Settings(steps, dynamics.filter.basis, dynamics.activation)
    tensors = Tensors(
        state.flatten(1), weight, coeffs, field=None if drive is None else drive[None]
    )
    return run_layers(dynamics.spectrum.matrix, tensors, settings).view(state.shape)


def _settle(
    dynamics: Dynamics,
    start: Tensor,
    weights: Tensor,
    max_steps: int,
    tol: float,
    field: Tensor | None = None,
) -> tuple[Tensor, list[str], list[int]]:
    def size(states: Tensor) -> Tensor:
        return torch.linalg.vector_norm(states, dim=(0, 2))

    check_int("max_steps", max_steps, 3)
    check_number("tol", tol, 1e-15, 1e-3)
    if not start.isfinite().all():
        raise ValueError("start must be finite, got NaN or infinity")
    # Few enough steps that an unbounded activation cannot overflow between two looks.
    probe = dynamics.filtered(random_like((dynamics.nodes,), dynamics.device))
    gain = float(weights.abs().sum(1).max() * probe.norm())
    stride = max(3, min(_STEPS, int(200 / math.log10(max(gain, 2)))))

    state, vanished = start.clone(), tol * size(start) * (field is None or not field.any())
    codes, steps = [0] * len(weights), [0] * len(weights)
    for group in torch.arange(len(weights), device=state.device).split(_COLUMNS):
        active, done = group, 0
        while len(active) and done + 3 <= max_steps:
            count, own = min(stride, max_steps - done), weights[active]
            first = _advance(dynamics, state[:, active], own, count - 2, field)
            second = _advance(dynamics, first, own, 1, field)
            last = _advance(dynamics, second, own, 1, field)
            length, move, done = size(last), size(last - second), done + count
            is_zero = length <= vanished[active]
            # A fixed point approached from alternate sides also nearly repeats after two steps.
            repeats = (size(last - first) <= tol * length) & (move > math.sqrt(tol) * length)
            code = torch.where(is_zero | (move <= tol * length), 1, 2 * repeats)
            code = torch.where(length < _HUGE, code, 3)
            state[:, active] = torch.where(is_zero[:, None], 0, last)
            for run, outcome in zip(active.tolist(), code.tolist(), strict=True):
                codes[run], steps[run] = outcome, done
            active = active[code == 0]
    return state, [OUTCOMES[code] for code in codes], steps


def _start(dynamics: Dynamics, start: Tensor | None, columns: int) -> Tensor:
    if start is None:
        start = 0.1 * random_like((dynamics.nodes,), dynamics.device, seed=2)
    start = dynamics.checked("start", start).reshape(dynamics.nodes, -1)
    if start.shape[1] not in (1, columns):
        raise ValueError(f"start must have 1 or {columns} columns, got {start.shape[1]}")
    return start.expand(-1, columns).contiguous()


@torch.no_grad()
def iterate(
    dynamics: Dynamics,
    couplings: float | Sequence[float] | Tensor,
    start: Tensor | None = None,
    *,
    field: Tensor | None = None,
    max_steps: int = 100_000,
    tol: float = 1e-10,
) -> Orbits:
    """Iterate x ← φ(w P(A) x + field) for each coupling w, as the columns of one fused stack.

    A run ends once a step, or two, moves it by less than `tol` of its length, which takes about
    10/|μ| steps, or once it has shrunk to `tol` of its start, and is then given as zero.
    `start` is (N,) or (N, S), and by default small, random and seeded. `field` is (N,).

    Example:
        >>> orbits = iterate(Dynamics(graph), [0.9, 1.1])
        >>> orbits.fixed_points().norm(dim=0)  # 0 below the threshold, and a pattern above it
    """
    values = torch.as_tensor(couplings, dtype=torch.float64).to(dynamics.device)
    if values.dim() > 1 or not values.numel() or not values.isfinite().all():
        raise ValueError(f"couplings must be one or more finite numbers, got {couplings}")
    first = _start(dynamics, start, values.numel()).unsqueeze(2)
    field = None if field is None else dynamics.checked_field(field)
    state, outcomes, steps = _settle(
        dynamics, first, values.reshape(-1, 1, 1), max_steps, tol, field
    )
    return Orbits(state.squeeze(2), outcomes, steps)


@torch.no_grad()
def iterate_matrix(
    dynamics: Dynamics,
    weight: Tensor,
    start: Tensor | None = None,
    *,
    max_steps: int = 100_000,
    tol: float = 1e-10,
) -> Orbits:
    """`iterate` for the one run X ← φ(P(A) X W), with `weight` (d, d) and `start` (N, d).

    Example:
        >>> weight = torch.diag(torch.tensor([1.1, 0.5]))
        >>> iterate_matrix(Dynamics(graph), weight).fixed_points()  # (N, 2)
    """
    weights = checked_weight(weight).to(dynamics.device).unsqueeze(0)
    if start is None:
        start = 0.1 * random_like((dynamics.nodes, len(weight)), dynamics.device, seed=2)
    first = _start(dynamics, start, len(weight)).unsqueeze(1)
    state, outcomes, steps = _settle(dynamics, first, weights, max_steps, tol)
    return Orbits(state.squeeze(1), outcomes, steps)


def measure_multiplier(
    dynamics: Dynamics, coupling: float, state: Tensor, steps: int = 1000
) -> float:
    """The long-run factor by which a step scales a small change to the fixed point `state` (N,).

    It is the mean over the later half of `steps`, which should be well above 1 / (spectral gap).

    Example:
        >>> state = iterate(dynamics, 1.1).fixed_points()[:, 0]
        >>> measure_multiplier(dynamics, 1.1, state, steps=100) < 1  # so it is stable
        True
    """
    check_tensor("state", state, (dynamics.nodes,))
    check_int("steps", steps, 2)
    state = dynamics.checked("state", state)
    size, image = 1e-7 * max(float(state.norm()), 1e-3), dynamics.step(state, coupling)
    nudge, lengths = random_like((dynamics.nodes,), dynamics.device, seed=3), []
    for _ in range(steps):
        length = nudge.norm().clamp(min=1e-300)
        nudge = dynamics.step(state + nudge * (size / length), coupling) - image
        lengths.append(nudge.norm() / size)
    return float(torch.stack(lengths[steps // 2 :]).log().mean().exp())


def measure_threshold(dynamics: Dynamics, steps: int = 1000) -> float:
    """The coupling at which a nudge to the zero state neither grows nor decays.

    Example:
        >>> round(measure_threshold(Dynamics(graph, coeffs=(0, 2)), steps=200), 3)
        0.5
    """
    zero = torch.zeros(dynamics.nodes, dtype=torch.float64)
    growth = measure_multiplier(dynamics, 1.0, zero, steps)
    return 1 / growth if growth else math.inf


def measure_potential(
    dynamics: Dynamics, coupling: float, amplitudes: Sequence[float] | Tensor
) -> Tensor:
    """V(a) = ∫₀ᵃ (s − ⟨u, φ(w P(A) s u)⟩) ds along the dominant mode u: equation 3, unexpanded.

    Example:
        >>> measure_potential(dynamics, 1.01, [-1.0, 0.0, 1.0])  # lower on both sides than at 0
    """
    dynamics.require_symmetry()
    mode = dynamics.mode.vector
    ends = torch.as_tensor(amplitudes, dtype=torch.float64).to(mode.device).reshape(-1)
    total = torch.zeros_like(ends)
    for node, weight in zip(*np.polynomial.legendre.leggauss(16), strict=True):
        along = ends * float(node + 1) / 2
        total += float(weight) * (along - mode @ dynamics.step(torch.outer(mode, along), coupling))
    return total * ends / 2
