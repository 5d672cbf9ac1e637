"""The map x ← φ(w P(A) x) on a graph, and where its zero state loses stability."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .. import bases
from ..activations import Activation, as_function
from ..checks import check_choice, check_int, check_number, check_tensor
from ..graph import Graph
from ..ops.aggregate import as_tensor, poly_aggregate
from ..ops.normalize import NORMS
from ..ops.route import run_layers
from ..runtime.plan import Settings, Tensors
from ..spectrum import Filter, Mode, Spectrum
from .activation import AssumptionError, expand_activation, in_float64, slope_at_rest


def dirichlet_energy(graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
    """xᵀ(I − A)x in float64 for each column x of `feat` (N, ...), with A normalised on both sides.

    Sum the result for the energy of a feature matrix.

    Example:
        >>> dirichlet_energy(graph, feat).sum() / feat.square().sum()  # near 0 if smooth
    """
    check_tensor("feat", feat)
    feat = feat.double()
    rough = poly_aggregate(graph, feat, (1, -1), edge_weight=edge_weight)
    return (feat * rough).sum(0).clamp(min=0)


class Dynamics:
    """x ← φ(w P(A) x), in float64: what every prediction and measurement here is about.

    The arguments are `bifurdgl.dominant_mode`'s, and an activation. States are (N,) or (N, S).

    Example:
        >>> dynamics = Dynamics(graph, coeffs=(1, -1), activation="tanh")
        >>> threshold(dynamics).coupling
    """

    def __init__(
        self,
        graph: Graph,
        coeffs: Tensor | Sequence[float] = (0, 1),
        activation: Activation = "sin",
        *,
        norm: str = "both",
        edge_weight: Tensor | None = None,
        basis: bases.Basis = "monomial",
        tol: float = 1e-4,
        device: torch.device | str | None = None,
        num_nodes: int | None = None,
    ) -> None:
        check_choice("norm", norm, NORMS)
        self.filter = Filter.of(coeffs, basis)
        self.expansion = expand_activation(activation)
        self.spectrum = Spectrum(graph, norm, edge_weight, device, num_nodes, tol)
        self.nodes, self.device = self.spectrum.nodes, self.spectrum.device
        self.activation = in_float64(activation, self.device)

    @cached_property
    def mode(self) -> Mode:
        """The mode that the filter selects (section 4.2): P(A)'s eigenpair of largest magnitude."""
        return self.spectrum.mode(self.filter)

    def checked(self, name: str, state: Tensor) -> Tensor:
        check_tensor(name, state)
        if state.dim() not in (1, 2) or len(state) != self.nodes:
            expected = f"({self.nodes},) or ({self.nodes}, columns)"
            raise ValueError(f"{name} must have shape {expected}, got {tuple(state.shape)}")
        return state.detach().to(self.device, torch.float64)

    def checked_field(self, field: Tensor) -> Tensor:
        check_tensor("field", field, (self.nodes,))
        if not field.isfinite().all():
            raise ValueError("field must be finite, got NaN or infinity")
        return self.checked("field", field)

    def filtered(self, state: Tensor) -> Tensor:
        """P(A) state."""
        coeffs, basis = self.filter
        tensors = Tensors(state, coeffs=as_tensor(coeffs, state))
        return run_layers(self.spectrum.matrix, tensors, Settings(basis=basis))

    def step(self, state: Tensor, coupling: float | Tensor, drive: float | Tensor = 0.0) -> Tensor:
        """φ(coupling · P(A) state + drive)."""
        filtered = self.filtered(self.checked("state", state))
        return as_function(self.activation)(coupling * filtered + drive)

    def energy(self, state: Tensor) -> Tensor:
        """Each column's Dirichlet energy."""
        graph, weights = self.spectrum.adjacency, self.spectrum.edge_weight
        return dirichlet_energy(graph, self.checked("state", state), weights)

    def frequency(self, state: Tensor) -> Tensor:
        """xᵀAx / xᵀx for each column. For a mode it is A's eigenvalue, so 1 is the smoothest."""
        state = self.checked("state", state)
        image = run_layers(self.spectrum.matrix, Tensors(state), Settings())
        return (state * image).sum(0) / state.square().sum(0)

    def require_symmetry(self) -> None:
        if not self.spectrum.is_symmetric:
            raise AssumptionError("A must be symmetric, but the graph is directed")
        if self.spectrum.norm in ("left", "right") and self.spectrum.degrees.diff().any():
            raise AssumptionError(f"A must be symmetric, but norm={self.spectrum.norm!r} is not")


class Threshold(NamedTuple):
    """The coupling w at which the zero state becomes unstable, and what grows in its place.

    Example:
        >>> onset = threshold(Dynamics(graph))
        >>> onset.instability, onset.variance(width=64)
        ('steady', 0.015625)
    """

    coupling: float  # 1 / |α λ|
    mode: Mode
    # "steady": a fixed pattern. "flip": a period-2 orbit. "rotation": a complex pair of modes.
    # "steady and flip": both ±λ are eigenvalues, as on a bipartite graph.
    instability: str

    def variance(self, width: int, delta: float = 0.0) -> float:
        """Corollary 5.2: (1 + delta) / (width · λ² α²), for independent weights."""
        gain = 1 + check_number("delta", delta, -1)
        return gain * self.coupling**2 / check_int("width", width, 1)


def threshold(dynamics: Dynamics) -> Threshold:
    """The critical coupling w = 1 / (|α| ρ(P(A))) of Theorem 3.2, which holds on any graph.

    Example:
        >>> threshold(Dynamics(graph, coeffs=(0, 2))).coupling
        0.5
    """
    alpha, mode = slope_at_rest(dynamics.expansion), dynamics.mode
    if not mode.value:
        raise AssumptionError(
            "P(A) must have an eigenvalue other than zero, but on this graph it has none"
        )
    if isinstance(mode.value, complex):
        instability = "rotation"
    elif dynamics.spectrum.has_opposite(dynamics.filter, mode.value):
        instability = "steady and flip"
    else:
        instability = "steady" if alpha * mode.value > 0 else "flip"
    return Threshold(1 / abs(alpha * mode.value), mode, instability)
