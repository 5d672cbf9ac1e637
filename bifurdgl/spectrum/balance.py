"""A diagonal similarity that brings a matrix as near to a normal one as it can come.

LAPACK's own balancing looks at one node at a time, so it leaves a long path with unequal weights
each way as it is, and rounding then moves that path's eigenvalues by whole percents.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

_MOST_WORK = 2e10  # multiply-adds in one factorisation, which is a few seconds
_MOST_NEWTON_STEPS = 100


class Scaled(NamedTuple):
    """`matrix` is D⁻¹ A D for D = exp(`logs`), which itself may be far outside float64's range."""

    matrix: Any
    logs: Any

    def rescaled(self, logs: Any) -> "Scaled":
        matrix = self.matrix.copy()
        matrix.data *= np.exp(logs[matrix.indices] - np.repeat(logs, np.diff(matrix.indptr)))
        return Scaled(matrix, self.logs + logs)

    def unscaled(self, vector: Any) -> Any:
        """A's eigenvector for this one of `matrix`, with a largest entry of size 1."""
        with np.errstate(divide="ignore"):
            sizes = self.logs + np.log(np.abs(vector))
        return np.exp(sizes - sizes.max() + 1j * np.angle(vector))


def can_factorise(matrix: Any) -> bool:
    """Whether a sparse LU is affordable, judged by the band that a good numbering leaves."""
    pattern = (abs(matrix) + abs(matrix.T) + scipy.sparse.identity(matrix.shape[0])).tocsr()
    place = np.argsort(csgraph.reverse_cuthill_mckee(pattern, symmetric_mode=True))
    widths = place - np.minimum.reduceat(place[pattern.indices], pattern.indptr[:-1])
    return float(np.square(widths, dtype=float).sum()) <= _MOST_WORK


def factorise(diagonal: Any, matrix: Any) -> Any:
    """The LU of diag(`diagonal`) − `matrix` without pivoting, which an M-matrix does not need."""
    shifted = (scipy.sparse.diags(diagonal) - matrix).tocsc()
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return linalg.splu(shifted, permc_spec="MMD_AT_PLUS_A", **options)


def balanced(matrix: Any) -> Scaled:
    """Minimises the sum of a strongly connected matrix's magnitudes, by Newton's method.

    Each row then weighs as much as its column, and a matrix that can be made symmetric is.
    """
    scaled = Scaled(matrix, np.zeros(matrix.shape[0]))
    for _ in range(_MOST_NEWTON_STEPS):
        sizes = abs(scaled.matrix - scipy.sparse.diags(scaled.matrix.diagonal()))
        rows, columns = (np.asarray(sizes.sum(axis)).ravel() for axis in (1, 0))
        if np.all(np.abs(rows - columns) <= 1e-9 * (rows + columns)):
            break
        # The Hessian is a Laplacian, which is singular without the small addition.
        step = factorise((rows + columns) * (1 + 1e-13), sizes + sizes.T).solve(rows - columns)
        longest = np.abs(np.subtract(*(step[ends] for ends in sizes.nonzero()))).max()
        # No entry changes by more than a factor of e, within which the quadratic model holds.
        scaled = scaled.rescaled(step / max(longest, 1))
    return scaled
