"""By what factor each layer of a stack scales a faint signal."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import bases
from ..nn.poly import PolyModule
from ..ops.hop import hop
from ..ops.polynomial import clenshaw
from ..runtime.sharding import whole
from ..spectrum import Filter, Spectrum
from ..spectrum.filter import random_like
from ..spectrum.sample import eigenvalues
from .activation import AssumptionError, Slopes, slopes_at_rest
from .graphs import EdgeWeights, Graphs, joined

_WORK = 2**26  # multiply-adds that the first pass over the spectrum may spend on extra points
_CLOSER_POINTS = 7  # in each later pass, near the best point so far
_SETTLING_LAYERS = 16


class Modes:
    """A graph's spectrum, with a sample of its eigenvalues that is computed on first use."""

    def __init__(self, spectrum: Spectrum) -> None:
        self.spectrum = spectrum

    @cached_property
    def points(self) -> np.ndarray:
        return eigenvalues(self.spectrum)


class Tangent(NamedTuple):
    """X ← keep · X + step · φ₀(P(A) X W), where φ₀ has φ's slope on either side of zero.

    The layers take the entries of `weight` and `coeffs` in turn, and start again at the end.
    """

    weight: Tensor  # (sets, in, out), in float64 on the CPU
    coeffs: np.ndarray  # (sets, order + 1, out), or with one column if they all have one filter
    basis: str
    slopes: Slopes
    keep: float = 0.0
    step: float = 1.0
    layers: int = 1

    @staticmethod
    def of(module: PolyModule, weight: Tensor, slopes: Slopes) -> "Tangent":
        """A PolyConv or PolyStack, as it would be with `weight`."""
        coeffs = whole(module.coeffs).detach().to("cpu", torch.float64)
        columns = weight.shape[-1] if module.channel_filter else 1
        thetas, basis = bases.native_form(
            coeffs.view(-1, module.order + 1, columns).mT, module.basis
        )
        if not thetas.isfinite().all():
            raise ValueError("each of coeffs must be a finite number, got NaN or infinity")
        values = thetas.mT.numpy()
        values = values[:1] if (values == values[:1]).all() else values
        values = values[..., :1] if (values == values[..., :1]).all() else values
        keep, step = getattr(module, "keep", 0.0), getattr(module, "step", 1.0)
        return Tangent(weight, values, basis, slopes, keep, step, getattr(module, "num_layers", 1))

    @property
    def period(self) -> int:
        return max(len(self.weight), len(self.coeffs))

    @property
    def filters(self) -> list[Filter] | None:
        """Each set's filter, unless the columns have their own."""
        if self.coeffs.shape[2] > 1:
            return None
        return [Filter.of(row.tolist(), self.basis) for row in self.coeffs[..., 0]]

    def responses(self, points: np.ndarray) -> np.ndarray:
        """P(λ) as (sets, points, columns)."""
        return Filter(tuple(self.coeffs.swapaxes(0, 1)[:, :, None]), self.basis).at(points[:, None])

    def scaled(self, factor: float | Tensor) -> "Tangent":
        return self._replace(weight=self.weight * factor)

    def gain(self, modes: Modes) -> float:
        """What `layer_gain` describes."""
        if self.slopes.is_kinked:
            return self._measured_gain(modes.spectrum)
        if not self.keep and len(self.coeffs) == 1 and (filters := self.filters):
            # Then the graph and the weights each give a factor of their own.
            constant = self._replace(coeffs=np.ones((1, 1, 1)), basis="monomial")
            return abs(modes.spectrum.value(filters[0])) * float(constant.gains(np.ones(1))[0])
        return self.peak(modes)[0]

    def peak(self, modes: Modes) -> tuple[float, complex]:
        """The largest of `gains` over the spectrum, and the eigenvalue that has it."""
        cost = (self.period + 12) * self.weight.shape[-1] ** 3  # the eigenvalues take about 12
        count = 8 * self.coeffs.shape[1] + 1 + _WORK // cost
        return _search(self.gains, modes.points, count)

    def gains(self, points: np.ndarray) -> np.ndarray:
        """For each λ, the spectral radius of one period's product of M(λ), taken per layer."""
        width = self.weight.shape[-1]
        factors = torch.from_numpy(self.step * self.slopes.right * self.responses(points))
        weights = self.weight.to(factors.dtype)
        product = torch.eye(width, dtype=factors.dtype, device="cpu").repeat(len(points), 1, 1)
        sizes = []
        for layer in range(self.period):
            mixed = product @ weights[layer % len(weights)]
            mixed *= factors[layer % len(factors), :, None]
            product = mixed.add_(product, alpha=self.keep)
            sizes.append(torch.linalg.matrix_norm(product).clamp(min=1e-300))
            product /= sizes[-1][:, None, None]
        if not product.isfinite().all():
            raise ValueError("the layers' product must be finite in float64, but it overflows")
        sizes.append(torch.linalg.eigvals(product).abs().amax(1))
        return (torch.stack(sizes).log().sum(0) / self.period).exp().numpy()

    def _measured_gain(self, spectrum: Spectrum) -> float:
        """A kink mixes the modes, so the map is run on the graph itself, from a random signal."""
        weights = self.weight.to(spectrum.device)
        coeffs = torch.from_numpy(self.coeffs).to(spectrum.device)
        state = random_like((spectrum.nodes, weights.shape[1]), spectrum.device)
        operator, logs = partial(hop, spectrum.matrix), []
        for layer in range(-_SETTLING_LAYERS, max(self.layers, _SETTLING_LAYERS)):
            mixed = state @ weights[layer % len(weights)]
            terms = [(mixed * theta, 1.0) for theta in coeffs[layer % len(coeffs)]]
            drive = self.slopes.times(clenshaw(operator, terms, self.basis))
            state = drive.mul_(self.step).add_(state, alpha=self.keep)
            if not (size := float(state.norm())):
                return 0.0
            state /= size
            logs.append(math.log(size))
        return math.exp(np.mean(logs[_SETTLING_LAYERS:]))


def _search(
    function: Callable[[np.ndarray], np.ndarray], points: np.ndarray, count: int
) -> tuple[float, complex]:
    """The maximum over `points`, and its place. Tries `count` of them, then more near the best."""
    best, place, reach = -math.inf, points[np.abs(points).argmax()], math.inf
    chosen, distances = [place], np.abs(points - place)
    while True:
        # Each new point is the farthest from those tried, among the ones within reach.
        while len(chosen) < count:
            open_gaps = np.where(np.abs(points - place) <= reach, distances, 0)
            if not (gap := open_gaps.max()):
                break
            chosen.append(points[open_gaps.argmax()])
            distances = np.minimum(distances, np.abs(points - chosen[-1]))
        if not chosen:
            return best, place
        values = function(np.array(chosen))
        if values.max() > best:
            best, place = float(values.max()), chosen[values.argmax()]
        if gap <= 1e-3 * np.abs(points).max():
            return best, place
        chosen, count, reach = [], _CLOSER_POINTS, 2 * gap


@torch.no_grad()
def layer_gain(
    stack: PolyModule,
    graph: Graphs,
    *,
    edge_weight: EdgeWeights = None,
    num_nodes: int | None = None,
) -> float:
    """The factor by which a layer of `stack` now scales a faint signal, which `critical_` sets.

    Below 1 the signal dies out with depth, and above 1 a pattern grows. Near zero, a layer
    multiplies the mode of A whose eigenvalue is λ by M(λ) = keep · I + step · α · W · diag(P(λ)).
    The gain is the largest spectral radius, over A's spectrum, of the product of one period's
    M(λ), taken per layer. Without a `period`, that is the product over all the layers.

    An activation with a kink, such as ReLU, has no such matrices. Its gain is the mean growth of a
    random signal through the layers. Biases, the field and dropout never count.

    Args:
        stack: a PolyStack without a `feature_norm`, or a PolyConv of equal widths.
        graph: one graph, or a list or a loader of graphs.

    Example:
        >>> report = bifurdgl.init.critical_(stack, graph, delta=0.21)
        >>> round(layer_gain(stack, graph), 3)
        1.1
    """
    if not isinstance(stack, PolyModule):
        raise TypeError(
            f"stack must be a PolyStack or PolyConv, got {type(stack).__name__}"
            + "; pass its .stack" * hasattr(stack, "stack")
        )
    if getattr(stack, "feature_norm", None):
        raise AssumptionError(
            f"stack must have no feature_norm to have a gain, got {stack.feature_norm!r}, "
            "which gives a signal of any size the same one"
        )
    weight = whole(stack.weight).detach().to("cpu", torch.float64)
    if weight.shape[-2] != weight.shape[-1] or not weight.isfinite().all():
        raise ValueError(f"stack's weight must be square and finite, got {tuple(weight.shape)}")
    adjacency, weights = joined(graph, edge_weight, num_nodes)
    spectrum = Spectrum(adjacency, stack.norm, weights, stack.weight.device)
    matrices = weight.view(-1, *weight.shape[-2:])
    return Tangent.of(stack, matrices, slopes_at_rest(stack.activation)).gain(Modes(spectrum))
