"""The laws of the pattern that grows past the threshold."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import check_number, check_tensor
from .activation import AssumptionError
from .dynamics import Dynamics, threshold
from .resolvent import resolvent

_LEAST_GAP = 1e-5  # eigenvalues nearer than this, relative to their size, count as one

_NO_LAW = {
    "not smooth": "the activation must be three times differentiable at 0, but it has a kink there",
    "linear": "the activation must have φ″(0) ≠ 0 or γ > 0 to saturate, but both are 0",
    "subcritical pitchfork": "the activation's cubic term must oppose its slope, but adds to it",
    "flip": "αλ must be positive for a fixed pattern, but it is negative: the orbit has period 2",
    "steady and flip": (
        "−λ must not be an eigenvalue too, but it is, as on a bipartite graph: "
        "most orbits have period 2; add self-loops"
    ),
}


class Branch:
    """The fixed points x = a · u near the threshold, to leading order in μ = α w λ − 1.

    Their amplitude solves μ a = c aᵖ: p = 3 and c = γ (wλ)³ Σuᵢ⁴ / 6 for a pitchfork (Theorem 3.2),
    p = 2 and c = −φ″(0) (wλ)² Σuᵢ³ / 2 for a transcritical bifurcation (Remark 3.3). The laws hold
    while μ is small compared with the gap to the next eigenvalue.

    Under a weak field h, the map is x ← φ(w P(A) x + h), and the amplitude solves
    μ a + α ⟨u, h⟩ = c aᵖ.

    Raises:
        AssumptionError: naming the assumption that `dynamics` fails.

    Example:
        >>> branch = Branch(Dynamics(graph))
        >>> branch.amplitude(branch.coupling(mu=1e-3))
    """

    def __init__(self, dynamics: Dynamics) -> None:
        dynamics.require_symmetry()
        self.dynamics, self.kind = dynamics, dynamics.expansion.kind
        onset, spectrum = threshold(dynamics), dynamics.spectrum
        for case in (self.kind, onset.instability):
            if case in _NO_LAW:
                raise AssumptionError(_NO_LAW[case])
        if spectrum.is_repeated(dynamics.filter, onset.mode, _LEAST_GAP):
            raise AssumptionError(
                f"the dominant eigenvalue must be simple, but {onset.mode.value:.6g} is repeated "
                f"(within {_LEAST_GAP:g}); on a disconnected graph, take one component at a time"
            )
        mode = onset.mode
        if mode.residual > 1e-8 * abs(mode.value):
            mode = spectrum.mode(dynamics.filter, tol=1e-7)
        self.eigenvalue, self.vector = mode.value.real, mode.vector
        self.power = 3 if self.kind == "pitchfork" else 2
        self.moment = float(self.vector.pow(self.power + 1).sum())  # κ, for a pitchfork
        if abs(self.moment) <= 1e-6 * float(self.vector.abs().pow(self.power + 1).sum()):
            raise AssumptionError(
                "Σuᵢ³ must not be 0 for a transcritical bifurcation, but the mode is balanced"
            )
        self.roughness = float(dynamics.energy(self.vector))  # uᵀLu

    def mu(self, coupling: float) -> float:
        slope = self.dynamics.expansion.alpha * self.eigenvalue
        return slope * check_number("coupling", coupling, 0) - 1

    def coupling(self, mu: float = 0.0) -> float:
        slope = self.dynamics.expansion.alpha * self.eigenvalue
        return (1 + check_number("mu", mu, -1)) / slope

    def _saturation(self, coupling: float) -> float:
        expansion = self.dynamics.expansion
        term = expansion.gamma / 6 if self.power == 3 else -expansion.curvature / 2
        return term * (coupling * self.eigenvalue) ** self.power * self.moment

    def amplitude(self, coupling: float, field: Tensor | None = None) -> float:
        """a = ⟨u, x⟩ at the stable fixed point: 0 up to the threshold. A pitchfork also has −a.

        A weak `field` (N,) picks the sign, and smooths the onset at the threshold. Well below it, a
        is then α ⟨u, h⟩ / |μ|. At a pitchfork's threshold it is the cube root of α ⟨u, h⟩ / c.
        """
        mu = self.mu(coupling)
        if field is not None:
            along = self.vector @ self.dynamics.checked_field(field)
            if push := self.dynamics.expansion.alpha * float(along):
                solve = _cubic_root if self.power == 3 else _quadratic_root
                return solve(mu, self._saturation(coupling), push)
        if mu <= 0:
            return 0.0
        ratio = mu / self._saturation(coupling)
        return math.sqrt(ratio) if self.power == 3 else ratio

    def state(self, coupling: float, field: Tensor | None = None) -> Tensor:
        """The stable fixed point (N,): a · u, plus the other modes' linear response."""
        pattern = self.amplitude(coupling, field) * self.vector
        drive = 0.0 if field is None else self.dynamics.checked_field(field)
        # The other modes are driven by the field, and by the activation's nonlinear terms.
        push = self.dynamics.step(pattern, coupling, drive) - pattern
        gain = self.dynamics.expansion.alpha * coupling
        return pattern + resolvent(self.dynamics, gain, push, self.vector)

    def potential(self, amplitude: Any, coupling: float) -> Any:
        """V(a) = −μ a²/2 + c aᵖ⁺¹/(p + 1), equation 14, for a number or an array of amplitudes."""
        well, degree = -self.mu(coupling) * amplitude**2 / 2, self.power + 1
        return well + self._saturation(coupling) * amplitude**degree / degree

    def multiplier(self, coupling: float) -> float:
        """A step scales a nudge along u by 1 + μ below the threshold, and 1 − (p − 1) μ above."""
        mu = self.mu(coupling)
        return 1 + mu if mu <= 0 else 1 - (self.power - 1) * mu

    def energy(self, coupling: float) -> float:
        """Corollary 3.4: (uᵀLu) a². That is 0 where u is the smoothest mode, as for P(A) = A."""
        return self.roughness * self.amplitude(coupling) ** 2

    def sensitivity(self, coupling: float) -> Tensor:
        """∂x/∂w = a′(w) u, which is (N,)."""
        mu = self.mu(coupling)
        if mu <= 0:
            return torch.zeros_like(self.vector)
        log_slope = ((1 + mu) / mu - self.power) / (coupling * (self.power - 1))
        return log_slope * self.amplitude(coupling) * self.vector


def _cubic_root(mu: float, c: float, push: float) -> float:
    """The root of μ a + push = c a³ on the side of the push."""
    size = abs(push)
    # From above, Newton's steps fall all the way to the root.
    root = size / -mu if mu < 0 else math.sqrt(mu / c) + (size / c) ** (1 / 3)
    while (closer := (2 * c * root**3 + size) / (3 * c * root**2 - mu)) < root:
        root = closer
    return math.copysign(root, push)


def _quadratic_root(mu: float, c: float, push: float) -> float:
    """The stable root of μ a + push = c a²."""
    if (discriminant := mu * mu + 4 * c * push) < 0:
        raise AssumptionError(
            "the field must push towards the side on which the activation saturates, but it "
            "pushes the other way, and leaves no fixed point near zero"
        )
    spread = math.sqrt(discriminant)
    return (mu + spread) / (2 * c) if mu > 0 else 2 * push / (spread - mu)


class RankOnePattern(NamedTuple):
    """X = amplitude · node_vector feature_vectorᵀ; both vectors have unit length.

    Example:
        >>> pattern = rank_one_pattern(branch, weight)
        >>> pattern.state()  # (N, d)
    """

    amplitude: float
    node_vector: Tensor
    feature_vector: Tensor
    mu: float

    def state(self) -> Tensor:
        return self.amplitude * torch.outer(self.node_vector, self.feature_vector)


def rank_one_pattern(branch: Branch, weight: Tensor) -> RankOnePattern:
    """Theorem 5.1: the fixed point of X ← φ(P(A) X W) for `weight` (d, d).

    The features follow W's left eigenvector v. Where the paper has Σvⱼ⁴, which holds for a
    symmetric W, the amplitude takes Σ rⱼ vⱼ³ / ⟨r, v⟩, with the right eigenvector r.

    Example:
        >>> weight = torch.diag(torch.tensor([1.01, 0.5]))
        >>> rank_one_pattern(Branch(Dynamics(graph)), weight).amplitude
    """
    matrix = checked_weight(weight).cpu()
    values, vectors = torch.linalg.eig(matrix.T)
    sizes, order = values.abs().sort(descending=True)
    value = complex(values[order[0]])
    assumption = "W's dominant eigenvalue must be real, positive and simple, but "
    if abs(value.imag) > 1e-12 * abs(value):
        raise AssumptionError(f"{assumption}it is {value:.4g}: the state rotates")
    if len(sizes) > 1 and sizes[1] >= sizes[0] * (1 - _LEAST_GAP):
        raise AssumptionError(f"{assumption}another is as large: no one pattern is selected")
    if value.real <= 0:
        raise AssumptionError(f"{assumption}it is {value.real:.4g}: the state flips or vanishes")
    left = vectors[:, order[0]].real
    left = left * left[left.abs().argmax()].sign()
    right = torch.linalg.svd(matrix - value.real * torch.eye(len(matrix), dtype=matrix.dtype)).Vh[
        -1
    ]
    moment = float(right @ left**branch.power / (right @ left))
    if (moment if branch.power == 3 else abs(moment)) <= 1e-12:
        raise AssumptionError(
            f"the leading nonlinear term must damp W's dominant mode, but its share is {moment:.3g}"
        )
    amplitude = branch.amplitude(value.real) / (math.sqrt(moment) if branch.power == 3 else moment)
    features = left.to(branch.vector.device)
    return RankOnePattern(amplitude, branch.vector, features, branch.mu(value.real))


def checked_weight(weight: Tensor) -> Tensor:
    check_tensor("weight", weight, (None, None))
    if weight.shape[0] != weight.shape[1] or not weight.numel() or not weight.isfinite().all():
        raise ValueError(f"weight must be square and finite, got shape {tuple(weight.shape)}")
    return weight.detach().double()
