"""The spectral radius of a strongly connected, non-negative matrix B, between proven bounds.

For x ≥ 0, B x ≥ t x shows that ρ ≥ t, and for x > 0, B x ≤ t x shows that ρ ≤ t. Unlike a residual,
these hold however far B is from normal.
"""

import math
from typing import Any

import numpy as np
from scipy.sparse import linalg

from .balance import Scaled, balanced, can_factorise, factorise
from .filter import ConvergenceError

_MOST_SWEEPS = 1000
_MOST_FACTORISATIONS = 200


def perron_pair(matrix: Any, tol: float) -> tuple[float, Any]:
    """ρ within `tol` of its size, and its positive eigenvector."""
    sums = _row_sums(matrix)
    if np.ptp(sums) <= 1e-12 * sums.max():
        return float(sums.max()), np.ones(len(sums))
    pair = _by_arpack(matrix, tol)
    if pair is None and can_factorise(matrix):
        pair = _by_bisection(balanced(matrix), tol)
    if pair is None:
        raise ConvergenceError(
            f"the spectral radius of a strongly connected component of {len(sums):,} nodes of this "
            "directed graph could not be bounded; adding its reverse edges avoids this"
        )
    return pair


def _row_sums(matrix: Any) -> Any:
    return matrix @ np.ones(matrix.shape[0])


def _by_arpack(matrix: Any, tol: float) -> tuple[float, Any] | None:
    if matrix.shape[0] < 3:
        return None
    start = np.ones(matrix.shape[0])
    options = {"v0": start, "tol": tol * 1e-4, "ncv": min(40, len(start)), "maxiter": 30}
    # ARPACK's own test of convergence is not relative for small values.
    size = matrix.data.max()
    try:
        values, vectors = linalg.eigs(matrix / size, 1, which="LR", **options)
    except linalg.ArpackError:
        return None
    radius, vector = float(values[0].real * size), np.abs(vectors[:, 0])
    is_proven = radius > 0 and all(_is_bound(matrix, vector, radius, s) for s in (tol, -tol))
    return (radius, vector) if is_proven else None


def _is_bound(matrix: Any, vector: Any, radius: float, slack: float) -> bool:
    """Whether ρ is below `radius` · (1 + slack), or for a negative slack above it.

    An eigenvector's small entries are rounding, so each sweep moves those that spoil the bound.
    """
    floor = 1e-12 * vector.max()
    trial = np.maximum(vector, floor) if slack > 0 else np.where(vector > floor, vector, 0)
    move = np.maximum if slack > 0 else np.minimum
    for _ in range(_MOST_SWEEPS):
        image = matrix @ trial / radius
        if not 1e-100 < trial.max() < 1e100:
            return False
        if np.all(np.sign(slack) * (trial * (1 + slack) - image) >= 0):
            return True
        trial = move(trial, image / (1 + slack / 2))
    return False


def _by_bisection(scaled: Scaled, tol: float) -> tuple[float, Any] | None:
    """σ > ρ exactly if every pivot of σ − B is positive.

    Each such σ also gives a step of inverse iteration, which is folded into the scaling. So the
    eigenvector is all ones, the row sums bound ρ, and no entry is too small to be accurate.
    """
    low, high, ones = 0.0, math.inf, np.ones(len(scaled.logs))
    tol = max(tol * 1e-4, 1e-13)
    for _ in range(_MOST_FACTORISATIONS):
        sums = _row_sums(scaled.matrix)
        low, high = max(low, sums.min()), min(high, sums.max())
        is_tight = high - low <= tol * high
        vector = scaled.unscaled(ones).real
        if is_tight and np.abs(vector * (sums - high)).max() <= 10 * tol * high:
            return float(high), vector
        shift = high * (1 + tol) if is_tight else math.sqrt(low) * math.sqrt(high)
        try:
            factors = factorise(ones, scaled.matrix / shift)
        except RuntimeError:  # a pivot is exactly 0
            low = shift
            continue
        pivots = factors.U.diagonal()
        if np.any(factors.perm_r != factors.perm_c) or np.any(pivots <= 0):
            low = shift
            continue
        if not np.isfinite(pivots).all():
            return None
        high, solution = min(high, shift), factors.solve(ones)
        if np.isfinite(solution).all():
            scaled = scaled.rescaled(np.log(solution))
    return None
