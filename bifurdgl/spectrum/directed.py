"""The dominant eigenpair of P(A) where A is not symmetric, by SciPy on the CPU.

A's eigenvalues are those of its strongly connected components. Solving these apart makes chains
exact, where Arnoldi on the whole of a nilpotent or defective A would converge to a wrong value.

Rounding can move a non-normal matrix's eigenvalues far while its residuals stay tiny. So a value is
given only between Perron's bounds, or after a test of how far rounding could have moved it.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph, linalg

from .balance import balanced, can_factorise
from .filter import ConvergenceError, Filter
from .perron import perron_pair

_DENSE_NODES = 128  # components up to this size are solved densely at once
_DENSE_FALLBACK_NODES = 2500  # and up to this size where ARPACK fails
_NUDGE = 1e-13  # relative to a matrix's size, and some hundred times LAPACK's rounding error

Pair = tuple[complex, Any]


def _operator(matrix: Any, polynomial: Filter) -> Any:
    return linalg.LinearOperator(matrix.shape, partial(polynomial.times, matrix.dot), dtype=float)


def _largest(values: Any) -> Any:
    """Along the last axis, the index of the largest magnitude; in a tie, the most positive."""
    return np.argmax(np.abs(values) + 1e-9 * values.real + 1e-11 * values.imag, axis=-1)


def _dominant_response(polynomial: Filter, eigenvalues: Any) -> Any:
    responses = polynomial.at(eigenvalues)
    return np.take_along_axis(responses, _largest(responses)[..., None], -1)[..., 0]


def _nudged(blocks: Any) -> Any:
    """Dense matrices, disturbed by much more than rounding. A trustworthy eigenvalue stays put."""
    draws = np.random.default_rng(0).standard_normal(blocks.shape[-2:])
    sizes = np.abs(blocks).max((-2, -1), keepdims=True)
    return blocks + _NUDGE * sizes * draws / np.sqrt(len(draws))


def _agree(value: Any, again: Any, tol: float, noise: Any) -> Any:
    """Whether a dominant value keeps its magnitude, beyond what the nudge does to a normal one."""
    return np.abs(np.abs(value) - np.abs(again)) <= tol * np.abs(value) + 1000 * noise


def _dense_pair(block: Any, polynomial: Filter, tol: float) -> Pair | None:
    dense = block.toarray()
    values, vectors = np.linalg.eig(dense)
    place = _largest(polynomial.at(values))
    value = polynomial.at(values[place])
    again = _dominant_response(polynomial, np.linalg.eigvals(_nudged(dense)))
    noise = polynomial.noise(np.abs(values).max())
    if not _agree(value, again, tol, noise):
        return None
    return (value if abs(value) > noise else 0), vectors[:, place]


def _arpack_pair(block: Any, polynomial: Filter, tol: float) -> Pair | None:
    """ARPACK's pair, if a run on the transpose agrees. That also gives its condition number."""
    starts = np.random.default_rng(0).standard_normal((2, block.shape[0]))
    # ARPACK's own test of convergence is not relative for small values.
    unit = np.abs(polynomial.times(block.dot, starts[0])).max() or 1.0
    operator, transposed = (_operator(m, polynomial.over(unit)) for m in (block, block.T))
    solve = partial(linalg.eigs, tol=tol * 1e-5, ncv=40, maxiter=100)
    # Asking for several values keeps ARPACK from settling on the second largest, but the others
    # may lie in a cluster that it cannot resolve.
    for count in (6, 1):
        try:
            values, vectors = solve(operator, count, v0=starts[0])
            left_values, left_vectors = solve(transposed, count, v0=starts[1])
        except linalg.ArpackError:
            if block.shape[0] <= _DENSE_FALLBACK_NODES:
                return None
            continue
        value, right = values[_largest(values)], vectors[:, _largest(values)]
        # A real matrix's pairs are conjugate, and ARPACK may have given either one.
        overlap = max(np.abs(side @ left_vectors).max() for side in (right, right.conj()))
        error = np.linalg.norm(operator @ right - value * right)
        agrees = _agree(value, np.abs(left_values).max(), tol, 0)
        if agrees and error <= tol * abs(value) * overlap:
            return value * unit, right
    return None


def _with_true_tails(matrix: Any, vector: Any) -> Any:
    """An eigenvector whose tiny entries are accurate too, since undoing a scaling magnifies them.

    It is one step of inverse iteration, from a vector that is 1 at the largest entry and else 0.
    """
    shift = np.vdot(vector, matrix @ vector) / np.vdot(vector, vector) * (1 + 1e-12j)
    load = np.zeros(len(vector), dtype=complex)
    load[np.abs(vector).argmax()] = 1
    return linalg.spsolve((matrix - shift * scipy.sparse.identity(len(vector))).tocsc(), load)


def _signed_pair(block: Any, polynomial: Filter, tol: float) -> Pair:
    """The dominant pair of a strongly connected block where Perron's theorem does not apply."""
    nodes = block.shape[0]

    def solve(matrix: Any) -> Pair | None:
        pair = _arpack_pair(matrix, polynomial, tol) if nodes > _DENSE_NODES else None
        if pair is None and nodes <= _DENSE_FALLBACK_NODES:
            return _dense_pair(matrix, polynomial, tol)
        return pair

    if pair := solve(block):
        return pair
    scaled = balanced(block) if can_factorise(block) else None
    if scaled and (pair := solve(scaled.matrix)):
        return pair[0], scaled.unscaled(_with_true_tails(scaled.matrix, pair[1]))
    solvers = "ARPACK" if nodes > _DENSE_FALLBACK_NODES else "LAPACK"
    raise ConvergenceError(
        f"{solvers} could not settle the eigenvalue on a strongly connected component of {nodes:,} "
        "nodes of this directed graph; add its reverse edges, or use weights and coeffs of one sign"
    )


def _is_nonnegative(matrix: Any, polynomial: Filter) -> bool:
    """Whether no term of P(A) is negative, or none of −P(A), so that Perron's theorem applies."""
    coeffs = polynomial.series.convert(kind=np.polynomial.Polynomial).coef
    return (min(coeffs) >= 0 or max(coeffs) <= 0) and matrix.data.min(initial=0) >= 0


class DirectedSpectrum:
    def __init__(self, matrix: Any, tol: float) -> None:
        self.matrix, self.tol = matrix, tol
        _, self.labels = csgraph.connected_components(self.matrix, connection="strong")
        self.sizes = np.bincount(self.labels)
        self.members = np.argsort(self.labels, kind="stable")
        self.starts = np.cumsum(self.sizes) - self.sizes
        self._perron: dict[tuple[int, int], tuple[float, Any]] = {}

    def _nodes(self, component: int) -> Any:
        return self.members[self.starts[component] :][: self.sizes[component]]

    @cached_property
    def _small_eigenvalues(self) -> list[tuple[Any, Any]]:
        """For each small size, its components and their eigenvalues, plain and after a nudge."""
        entries = self.matrix.tocoo()
        place = np.argsort(self.members) - self.starts[self.labels]
        label = self.labels[entries.row]
        inner_size = np.where(label == self.labels[entries.col], self.sizes[label], 0)
        groups = []
        for size in np.unique(self.sizes[self.sizes <= _DENSE_NODES]):
            components, inside = np.flatnonzero(self.sizes == size), inner_size == size
            blocks = np.zeros((len(components), size, size))
            where = place[entries.row[inside]], place[entries.col[inside]]
            blocks[(np.searchsorted(components, label[inside]), *where)] = entries.data[inside]
            groups.append((components, np.linalg.eigvals(np.stack([blocks, _nudged(blocks)]))))
        return groups

    def _pair(self, component: int, polynomial: Filter) -> Pair:
        nodes = self._nodes(component)
        block = self.matrix[nodes][:, nodes]
        if not polynomial.order or len(nodes) == 1:
            return polynomial.at(block[0, 0]), np.ones(len(nodes))
        if not _is_nonnegative(block, polynomial):
            return _signed_pair(block, polynomial, self.tol)
        # Such a P peaks at A's spectral radius, and magnifies its error by at most its order.
        key = component, polynomial.order
        if key not in self._perron:
            self._perron[key] = perron_pair(block, self.tol / polynomial.order)
        radius, vector = self._perron[key]
        return polynomial.at(radius), vector

    @cached_property
    def _periods(self) -> Any:
        """The greatest common divisor of the lengths of each component's cycles."""
        rows, columns = self.matrix.nonzero()
        inside = self.labels[rows] == self.labels[columns]
        ends = rows[inside], columns[inside]
        inner = scipy.sparse.csr_matrix((np.ones(inside.sum()), ends), self.matrix.shape)
        depth = csgraph.dijkstra(inner, indices=self.members[self.starts], min_only=True)
        periods = np.zeros(len(self.sizes), dtype=int)
        np.gcd.at(periods, self.labels[ends[0]], (depth[ends[0]] + 1 - depth[ends[1]]).astype(int))
        return periods

    def has_opposite(self, polynomial: Filter, value: float) -> bool:
        if not _is_nonnegative(self.matrix, polynomial):
            shifted = polynomial.plus(-value)
            return abs(self.dominant(shifted, False)[0]) >= abs(value) * (2 - self.tol)
        # A's largest eigenvalues are its radius times the roots of unity of its period. Every term
        # of P must change sign at one of them.
        is_top = np.abs(self._values(polynomial)[0]) >= abs(value) * (1 - self.tol)
        for period in np.unique(self._periods[is_top]):
            responses = polynomial.at(np.exp(2j * np.pi * np.arange(period) / max(period, 1)))
            if np.isclose(responses, -polynomial.at(1.0), rtol=1e-9, atol=0).any():
                return True
        return False

    def _values(self, polynomial: Filter) -> tuple[Any, dict[int, Pair]]:
        """Each component's dominant value, and the pairs that were found on the way."""
        values = np.zeros(len(self.sizes), dtype=complex)
        is_open = self.sizes > _DENSE_NODES
        for components, eigenvalues in self._small_eigenvalues:
            value, again = _dominant_response(polynomial, eigenvalues)
            noise = polynomial.noise(np.abs(eigenvalues[0]).max(1))
            values[components] = np.where(np.abs(value) > noise, value, 0)
            is_open[components] = ~_agree(value, again, self.tol / 100, noise)
        pairs = {c: self._pair(c, polynomial) for c in np.flatnonzero(is_open).tolist()}
        for component, pair in pairs.items():
            values[component] = pair[0]
        return values, pairs

    def dominant(self, polynomial: Filter, with_vector: bool) -> Pair:
        values, pairs = self._values(polynomial)
        component = int(_largest(values))
        if not with_vector:
            return complex(values[component]), None

        # The eigenvector starts in the last component with this value that messages reach.
        tied = (np.abs(values - values[component]) <= 1e-9 * abs(values[component]))[self.labels]
        forward = self.matrix.T.tocsr()
        while True:
            reached = csgraph.breadth_first_order(forward, self._nodes(component)[0], True, False)
            after = reached[self.labels[reached] != component]
            if not tied[after].any():
                break
            component = self.labels[after[tied[after]][-1]]
        value, own = pairs.get(component) or self._pair(component, polynomial)
        value = value if values[component] else 0
        vector = np.zeros(len(self.labels), dtype=complex)
        vector[self._nodes(component)] = own
        if len(after):
            block = self.matrix[after][:, after]
            shifted = linalg.LinearOperator(
                block.shape, lambda v: value * v - polynomial.times(block.dot, v), dtype=complex
            )
            inflow = polynomial.times(self.matrix.dot, vector)[after]
            for _ in range(2):  # each pass gains five digits
                missing = inflow - shifted @ vector[after]
                vector[after] += linalg.gmres(shifted, missing, atol=0, restart=50, maxiter=50)[0]
        return complex(value), vector
