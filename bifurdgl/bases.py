"""Polynomial bases. The kernels run monomials and Chebyshev; others are converted to Chebyshev."""

import functools
import math
import operator
import re

import numpy as np
from numpy.polynomial import chebyshev
from torch import Tensor

from .checks import check_number
from .runtime import native
from .runtime.modes import constant
from .runtime.private import constant_when_compiled

# One of NAMES, or "jacobi(α, β)". Being text, it fits a command line or a JSON file as it is.
Basis = str
NAMES = ("monomial", "chebyshev", "legendre", "jacobi", "bernstein")
_JACOBI_PARAMETERS = {"legendre": (0.0, 0.0), "jacobi": (1.0, 1.0)}


def jacobi(alpha: float, beta: float) -> Basis:
    """The basis orthogonal under the weight (1 − λ)^α (1 + λ)^β. Plain "jacobi" has α = β = 1.

    Example:
        >>> conv = bifurdgl.nn.PolyConv(16, 8, order=4, basis=jacobi(0.5, 2))
    """
    basis = f"jacobi({check_number('alpha', alpha)}, {check_number('beta', beta)})"
    _jacobi_parameters(basis)
    return basis


def _jacobi_parameters(basis: Basis) -> tuple[float, float]:
    if isinstance(basis, str) and basis in _JACOBI_PARAMETERS:
        return _JACOBI_PARAMETERS[basis]
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
    match = re.fullmatch(rf"jacobi\({number},{number}\)", str(basis))
    if not match:
        names = ", ".join(map(repr, NAMES))
        raise ValueError(f"basis must be one of {names} or 'jacobi(alpha, beta)', got {basis!r}")
    alpha, beta = map(float, match.groups())
    if not (-1 < alpha < math.inf and -1 < beta < math.inf):
        raise ValueError(f"basis must have finite alpha and beta above -1, got {basis!r}")
    return alpha, beta


def values(points: np.ndarray, order: int, basis: Basis) -> np.ndarray:
    """pₖ at each of `points`, as (..., order + 1)."""
    points, k = np.asarray(points, np.float64), np.arange(order + 1)
    if basis == "monomial":
        return points[..., None] ** k
    if basis == "chebyshev":
        return chebyshev.chebvander(points, order).reshape(*points.shape, order + 1)
    if basis == "bernstein":
        t = (1 - points[..., None]) / 2  # half the Laplacian's eigenvalue
        binomials = np.array([float(math.comb(order, i)) for i in range(order + 1)])
        return binomials * t**k * (1 - t) ** (order - k)
    a, b = _jacobi_parameters(basis)
    terms = [np.ones_like(points), (a - b + (a + b + 2) * points) / 2]
    for n in range(2, order + 1):
        s = 2 * n + a + b
        lead = (s - 1) * (s * (s - 2) * points + a * a - b * b)
        lag = 2 * (n + a - 1) * (n + b - 1) * s
        terms.append((lead * terms[-1] - lag * terms[-2]) / (2 * n * (n + a + b) * (s - 2)))
    return np.stack(terms[: order + 1], -1)


def chebyshev_series(samples: np.ndarray, order: int) -> np.ndarray:
    """The first Chebyshev coefficients of functions sampled, along axis 0, at `chebpts1`."""
    count = len(samples)
    series = chebyshev.chebvander(chebyshev.chebpts1(count), order).T @ samples * (2 / count)
    series[0] /= 2
    return series


def to_chebyshev(order: int, basis: Basis) -> np.ndarray:
    """The matrix whose column k is pₖ in the Chebyshev basis."""
    return chebyshev_series(values(chebyshev.chebpts1(order + 1), order, basis), order)


@functools.lru_cache(maxsize=256)
def _known_conversion(order: int, basis: Basis) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, to_chebyshev(order, basis).tolist()))


@constant_when_compiled
def _conversion(order: int, basis: Basis) -> tuple[tuple[float, ...], ...]:
    return _known_conversion(order, basis)


def native_form(coeffs: Tensor, basis: Basis, by_channel: bool = False) -> tuple[Tensor, str]:
    """The same polynomials, (..., order + 1), in a basis that the kernels know, and its name.

    With `by_channel` they are (..., order + 1, channels). Converted coefficients have single
    precision at least.
    """
    if isinstance(basis, str) and basis in native.BASES:
        return coeffs, basis
    if by_channel:
        return native_form(coeffs.mT, basis)[0].mT, "chebyshev"
    order = operator.index(coeffs.shape[-1]) - 1
    matrix = constant(
        _conversion(order, str(basis)), native.real_dtype(coeffs.dtype), coeffs.device
    )
    # This avoids a matrix product, which autocast or TF32 would round.
    return (matrix * coeffs.unsqueeze(-2)).sum(-1), "chebyshev"


def lazy_filter(order: int, basis: Basis) -> list[float]:
    """The coefficients of 0.9 + 0.1 λ, or of 1 at order 0."""
    if basis == "bernstein":
        return np.linspace(1, 0.8, order + 1).tolist()
    offset, at_one = values(np.array([0, 1]), 1, basis)[:, 1].tolist()
    slope = 0.1 / (at_one - offset)
    return [0.9 - slope * offset, slope] + [0.0] * (order - 1) if order else [1.0]
