"""Coefficients for common graph filters, in any basis.

A filter's response is its gain as a function of λ, an eigenvalue of the normalised matrix A. On an
undirected graph λ lies in [−1, 1]. The smoothest mode has λ = 1, and the Laplacian's eigenvalue is
1 − λ. Coefficients are a float64 tensor (order + 1,), for `poly_aggregate` or a layer's `coeffs=`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from . import bases
from .bases import Basis
from .checks import check_int, check_number, check_tensor

_MAX_ORDER = 1000
# Using a coefficient in float32 is expected to add an error of this fraction of its size.
_ROUNDING = 1e-6


def from_response(
    response: Callable[[Tensor], Any], order: int, basis: Basis = "monomial"
) -> Tensor:
    """The polynomial nearest to `response`, which maps a float64 tensor of λ to as many gains.

    Example:
        >>> coeffs = from_response(lambda x: torch.exp(-20 * (x - 0.3) ** 2), 12, "chebyshev")
    """
    _check_order(order)
    if not callable(response):
        raise TypeError(f"response must be a function of λ, got {type(response).__name__}")
    points = chebyshev.chebpts1(4 * _MAX_ORDER)
    gains = torch.as_tensor(response(torch.tensor(points)), dtype=torch.float64).detach().cpu()
    if gains.shape not in ((), points.shape):
        raise ValueError(
            f"response must return one gain for each of {len(points)} values, "
            f"got shape {tuple(gains.shape)}"
        )
    samples = np.broadcast_to(gains.numpy(), points.shape)
    if not np.isfinite(samples).all():
        at = np.isfinite(samples).argmin()
        raise ValueError(f"response must be finite on (-1, 1), got {samples[at]} at {points[at]}")
    return _in_basis(bases.chebyshev_series(samples, order), basis)


def band_pass(order: int, low: float, high: float, basis: Basis = "monomial") -> Tensor:
    """Keeps `low` ≤ λ ≤ `high`. Its gain stays in [0, 1], and its edges sharpen with the order.

    Example:
        >>> coeffs = band_pass(30, 0.2, 0.8, "chebyshev")
        >>> response(coeffs, [-0.5, 0.5, 1], "chebyshev").round().tolist()
        [0.0, 1.0, 0.0]
    """
    _check_order(order)
    if check_number("low", low, -1, 1) >= check_number("high", high, -1, 1):
        raise ValueError(f"low must be below high, got {low} and {high}")
    k, start, end = np.arange(order + 1), math.acos(high), math.acos(low)
    series = (end * np.sinc(k * end / np.pi) - start * np.sinc(k * start / np.pi)) * 2 / np.pi
    series[0] /= 2
    # Jackson's damping removes ripples at the band's edges, where the gain could otherwise peak.
    step = np.pi / (order + 2)
    damping = ((order + 2 - k) * np.cos(k * step) + np.sin(k * step) / np.tan(step)) / (order + 2)
    return _in_basis(series * damping, basis)


def low_pass(order: int, cutoff: float = 0.5, basis: Basis = "monomial") -> Tensor:
    """Keeps the smooth modes, λ ≥ `cutoff`.

    Example:
        >>> smooth = bifurdgl.poly_aggregate(graph, feat, low_pass(6))
    """
    return band_pass(order, _checked_cutoff(cutoff), 1, basis)


def high_pass(order: int, cutoff: float = -0.5, basis: Basis = "monomial") -> Tensor:
    """Keeps the oscillating modes, λ ≤ `cutoff`.

    Example:
        >>> rough = bifurdgl.poly_aggregate(graph, feat, high_pass(6, cutoff=0))
    """
    return band_pass(order, -1, _checked_cutoff(cutoff), basis)


def pagerank(order: int, alpha: float = 0.1, basis: Basis = "monomial") -> Tensor:
    """Personalised PageRank, α / (1 − (1 − α) λ), with teleport probability α.

    Example:
        >>> coeffs = pagerank(10, alpha=0.2, basis="chebyshev")
        >>> ranks = bifurdgl.poly_aggregate(graph, feat, coeffs, basis="chebyshev")
    """
    if not check_number("alpha", alpha, 0, 1):
        raise ValueError("alpha must be above 0, got 0")
    return from_response(lambda x: alpha / (1 - (1 - alpha) * x), order, basis)


def heat(order: int, time: float = 1.0, basis: Basis = "monomial") -> Tensor:
    """The heat kernel, exp(−time · (1 − λ)).

    Example:
        >>> conv = bifurdgl.nn.PolyConv(16, 8, order=4, coeffs=heat(4, time=2.0))
    """
    check_number("time", time, 0)
    return from_response(lambda x: torch.exp(time * (x - 1)), order, basis)


def response(
    coeffs: Tensor | Sequence[float], eigenvalues: Any, basis: Basis = "monomial"
) -> Tensor:
    """P(λ) at each of `eigenvalues`, in float64: what a given or learned filter does.

    Example:
        >>> response([0.5, 0.5], [-1, 0, 1]).tolist()  # P(λ) = 0.5 + 0.5 λ
        [0.0, 0.5, 1.0]
    """
    thetas, points = (
        torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (coeffs, eigenvalues)
    )
    check_tensor("coeffs", thetas, (None,))
    order = check_int("the number of coeffs", len(thetas), 1) - 1
    return torch.from_numpy(bases.values(points.numpy(), order, basis)) @ thetas


def _check_order(order: int) -> None:
    check_number("order", check_int("order", order), 0, _MAX_ORDER)


def _checked_cutoff(cutoff: float) -> float:
    if abs(check_number("cutoff", cutoff)) >= 1:
        raise ValueError(f"cutoff must lie strictly between -1 and 1, got {cutoff}")
    return cutoff


def _in_basis(series: np.ndarray, basis: Basis) -> Tensor:
    """The coefficients that come nearest to a Chebyshev series once they are used in float32."""
    if basis == "chebyshev":
        return torch.from_numpy(series)
    # At a high order, exact monomial or Bernstein coefficients are huge and nearly cancel. Ridge
    # regression keeps them small, which loses a little of the fit but saves more in rounding.
    matrix = bases.to_chebyshev(len(series) - 1, basis)
    sizes = np.linalg.norm(matrix, axis=0)
    left, singular, right = np.linalg.svd(matrix / sizes)
    scaled = right.T @ (singular / (singular**2 + _ROUNDING**2) * (left.T @ series))
    return torch.from_numpy(scaled / sizes)
