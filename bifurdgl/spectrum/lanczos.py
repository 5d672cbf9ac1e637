"""Lanczos for the eigenvalue of largest magnitude of a symmetric operator, on any device.

There is no reorthogonalisation: lost orthogonality only repeats Ritz values that have converged.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .filter import OVERFLOW, ConvergenceError, Filter, Product

MAX_STEPS = 20_000
_MISS_CHANCE = 1e-3  # at most, that a random start is nearly orthogonal to an eigenvector
_KEPT_BYTES = 2**28  # a basis larger than this is recomputed instead of stored
_BLAS_NODES = 10_000  # above this, OpenBLAS starts threads that would compete with torch's


class PeakInsideError(ArithmeticError):
    """|P| may be largest inside the spectrum, where Ritz values of A say little."""


# A view of a vector of the basis, its length, and its diagonal and off-diagonal entries.
_Step = tuple[Any, float, float, float]


class _Algebra(NamedTuple):
    """Operations on views of vectors, with the arguments that BLAS has."""

    view: Callable[[Tensor], Any]
    dot: Callable[[Any, Any], float]
    axpy: Callable[[Any, Any, int, float], Any]  # (x, y, length, a) adds a · x to y

    @staticmethod
    def suiting(vector: Tensor) -> "_Algebra":
        """A call to torch costs three times as much as BLAS's work on a short vector."""
        if vector.device.type == "cpu" and len(vector) <= _BLAS_NODES:
            from scipy.linalg.blas import daxpy, ddot

            return _Algebra(Tensor.numpy, ddot, daxpy)
        return _Algebra(
            lambda x: x, lambda x, y: float(x.dot(y)), lambda x, y, _, a: y.add_(x, alpha=a)
        )


class _Candidate(NamedTuple):
    """A Ritz value, which is the answer if no eigenvalue lies outside these edges."""

    value: float
    edges: tuple[float, float]


def _steps(product: Product, start: Tensor, noise: float) -> Iterator[_Step]:
    """Runs until the Krylov space is exhausted, which a `beta` of 0 marks.

    The vectors keep whatever length they get, as scaling each would add a fifth to a step's cost.
    """
    (view, dot, axpy), nodes = _Algebra.suiting(start), len(start)
    previous, current, here = start, start, view(start)
    square, lag = dot(here, here), 0.0
    while True:
        following = product(current, previous, -lag)
        ahead = view(following)
        alpha = dot(ahead, here) / square
        axpy(here, ahead, nodes, -alpha)
        next_square = dot(ahead, ahead)
        lag = next_square / square
        beta = math.sqrt(lag)
        if beta <= noise or beta <= 1e-13 * abs(alpha):
            yield here, math.sqrt(square), alpha, 0.0
            return
        if not 1e-40 < next_square < 1e40:
            if not math.isfinite(next_square):
                raise ValueError(OVERFLOW)
            following /= math.sqrt(next_square)
            lag, next_square = lag / math.sqrt(next_square), 1.0
        yield here, math.sqrt(square), alpha, beta
        previous, current, here, square = current, following, ahead, next_square


def _ritz_ends(alphas: list[float], betas: list[float]) -> tuple[float, float]:
    from scipy.linalg.lapack import dstebz

    if len(alphas) == 1:
        return alphas[0], alphas[0]
    diagonals = np.array(alphas), np.array(betas[:-1])
    low, high = (dstebz(*diagonals, 2, 0, 0, i, i, 0, "E")[1][0] for i in (1, len(alphas)))
    return float(low), float(high)


def _ritz_pair(
    alphas: list[float], betas: list[float], is_highest: bool
) -> tuple[float, list[float]]:
    from scipy.linalg.lapack import dstebz, dstein

    if len(alphas) == 1:
        return alphas[0], [1.0]
    index = len(alphas) if is_highest else 1
    diagonals = np.array(alphas), np.array(betas[:-1])
    _, values, blocks, splits, _ = dstebz(*diagonals, 2, 0, 0, index, index, 0, "B")
    return values[0], dstein(*diagonals, values[:1], blocks, splits)[0][:, 0].tolist()


class _Exclusion:
    """Evidence that no eigenvalue lies beyond an `edge` outside the Ritz values.

    The start's weight beyond it is at most 1 / Σ pⱼ(edge)², for the Lanczos polynomials pⱼ, while
    an eigenvector there would hold about 1 / nodes. A small residual would only show that some
    eigenvalue is near, not that it is the largest.
    """

    def __init__(self, edge: float, nodes: int) -> None:
        self.edge, self.steps = edge, 0
        self._state = 0.0, 1.0, nodes / _MISS_CHANCE**2

    def holds(self, alphas: list[float], betas: list[float]) -> bool:
        """Takes in new steps until there is enough, and `steps` then says how many that took."""
        (lagged, current, missing), edge, step = self._state, self.edge, self.steps
        while missing > 0 and step < len(alphas):
            beta = betas[step]
            following = ((edge - alphas[step]) * current - lagged) / beta if beta else math.inf
            lagged, current = beta * current, following
            missing -= following * following
            step += 1
        self._state, self.steps = (lagged, current, missing), step
        return missing <= 0


def _favoured(first: float, second: float, tol: float) -> bool:
    """Whether `first` has the larger magnitude, or is the more positive of a tie."""
    return abs(first) >= abs(second) * (1 - tol / 2 if first > second else 1 / (1 - tol / 2))


def _largest_end(low: float, high: float, tol: float) -> _Candidate:
    value = high if _favoured(high, low, tol) else low
    return _Candidate(value, (value * (1 + tol), -value * (1 + tol)))


def _end_with_largest_response(low: float, high: float, tol: float, response: Filter) -> _Candidate:
    end, other = (high, low) if _favoured(response.at(high), response.at(low), tol) else (low, high)
    size = abs(response.at(end))
    level = size * (1 + tol)

    def edge_beyond(point: float, gap: float) -> float:
        """About the farthest place, up to `gap` away, at which |P| is still below the level."""
        here = abs(response.at(point))
        while (there := abs(response.at(point + gap))) > level:
            gap *= max(0.25, 0.99 * (level - here) / (there - here))
        return point + gap

    # Even where P is flat the end itself is pinned down, or its vector would be poor.
    edges = edge_beyond(end, tol * (end - other)), edge_beyond(other, other - end)
    for turn in response.turns():
        if min(edges) <= turn <= max(edges) and abs(response.at(turn)) >= size * (1 - tol):
            raise PeakInsideError
    return _Candidate(end, edges)


def lanczos(
    product: Product,
    start: Tensor,
    tol: float,
    noise: float,
    with_vector: bool,
    response: Filter | None = None,
) -> tuple[float, Tensor | None]:
    """The dominant eigenvalue within `tol` of its size, the positive one of a tie, and its vector.

    Values up to `noise` are taken for zero. With a `response` P, it is the eigenvalue λ whose P(λ)
    is dominant, which takes fewer hops than Lanczos on P(A) but may raise `PeakInsideError`.
    """
    nodes = len(start)
    room = _KEPT_BYTES // (8 * nodes) if with_vector else 0
    basis: list[_Step] = []
    alphas: list[float] = []
    betas: list[float] = []
    # Finding Ritz values costs as much as several steps, so it waits until no eigenvalue can lie
    # beyond the edge that the last ones gave.
    awaited, next_look = _Exclusion(0.0, nodes), 12
    for step in _steps(product, start, noise):
        alphas.append(step[2])
        betas.append(step[3])
        if len(basis) < room:
            basis.append(step)
        if len(alphas) < next_look and not awaited.holds(alphas, betas):
            continue
        low, high = _ritz_ends(alphas, betas)
        if response is None:
            value, edges = _largest_end(low, high, tol)
        else:
            value, edges = _end_with_largest_response(low, high, tol, response)
        near, far = (_Exclusion(edge, nodes) for edge in edges)
        awaited = far if near.holds(alphas, betas) else near
        if awaited.holds(alphas, betas):
            break
        if len(alphas) >= MAX_STEPS:
            raise ConvergenceError(
                f"Lanczos did not settle the eigenvalue to {tol:g} of its size "
                f"in {len(alphas):,} steps"
            )
        next_look = min(2 * len(alphas), MAX_STEPS)

    vector = None
    if with_vector:
        # Later steps may have begun to repeat this Ritz value, which would spoil its vector.
        early, weights = _ritz_pair(alphas[: near.steps], betas[: near.steps], value == high)
        if abs(early - value) > abs(near.edge - value):  # the start all but missed this mode
            weights = _ritz_pair(alphas, betas, value == high)[1]
        again = basis if len(weights) <= room else _steps(product, start, noise)
        vector = start.new_zeros(nodes)
        view, _, axpy = _Algebra.suiting(start)
        total = view(vector)
        for weight, (member, length, _, _) in zip(weights, again, strict=False):
            axpy(member, total, nodes, weight / length)
    return (value if abs(value) > noise else 0.0), vector


def reaches(product: Product, start: Tensor, level: float, tol: float) -> bool:
    """Whether an eigenvalue is as large as `level`, within `tol`. A clear answer comes cheaply."""
    step = 0.1
    while True:
        step = max(step / 5, tol / 2)
        size = abs(lanczos(product, start, step, 1e-13 * level, False)[0])
        if size >= level * (1 - tol):
            return True
        if size * (1 + step) < level * (1 - tol) or step == tol / 2:
            return False
