"""`dominant_mode`, and the choice of solver behind it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import bases
from ..checks import check_choice, check_number, check_tensor
from ..graph import Adjacency, Edges, Graph, Matrix, adjacency_of, is_dgl_graph
from ..ops.normalize import NORMS, normalized, weighted, with_cut_edges
from ..runtime.modes import is_tracing
from .filter import ConvergenceError, Filter, Product, random_like, vector_product
from .lanczos import PeakInsideError, lanczos, reaches

# Lanczos on A beats Lanczos on P(A) at these orders. A steeper P would need too many steps.
_ORDERS_SOLVED_ON_A = range(2, 5)


class Mode(NamedTuple):
    """An eigenpair of P(A). Only a directed graph's can be complex.

    Example:
        >>> value, vector, residual = dominant_mode(graph, [1, -1])
    """

    value: float | complex
    vector: Tensor  # (N,), of unit length, with its largest entry positive
    residual: float  # ‖P(A) vector − value · vector‖


def _length(vector: Tensor) -> float:
    """The Euclidean norm, also where its square would leave float64's range."""
    length = float(torch.linalg.vector_norm(vector))
    if 1e-100 < length < 1e100:
        return length
    largest = float(vector.abs().max())
    return largest * float((vector / largest).norm()) if 0 < largest < math.inf else largest


class Spectrum:
    """A graph's matrix A in float64, with cached results that all filters on it can share.

    Example:
        >>> spectrum = Spectrum(torch.tensor([[0, 1], [1, 0]]))  # A has the eigenvalues 1 and −1
        >>> round(spectrum.value(Filter.of([1, -2])), 3)
        3.0
    """

    def __init__(
        self,
        graph: Graph,
        norm: str = "both",
        edge_weight: Tensor | None = None,
        device: torch.device | str | None = None,
        num_nodes: int | None = None,
        tol: float = 1e-4,
    ) -> None:
        if is_tracing():
            raise RuntimeError(
                "a spectrum must be found outside a trace, got fake or traced tensors"
            )
        self.adjacency = adjacency = adjacency_of(graph, num_nodes)
        if adjacency.kind != "graph" or not adjacency.num_dst:
            raise ValueError(
                "graph must have one node set, with at least one node, for its matrix to have "
                f"eigenvalues; got {adjacency.num_src} sources and {adjacency.num_dst} "
                f"destinations ({adjacency.kind})"
            )
        self.nodes, self.norm = adjacency.num_dst, norm
        self.tol = check_number("tol", tol, 1e-12, 0.1)
        if edge_weight is not None:
            check_tensor("edge_weight", edge_weight)
            device = device or edge_weight.device
        self.device = torch.empty(0, device=device or adjacency.device).device
        self.edge_weight = None if edge_weight is None else edge_weight.detach().to(self.device)
        self.is_weighted = edge_weight is not None or adjacency.weight is not None
        self.matrix = self._normalized(norm)
        if self.is_weighted and not bool(self._weights.value.isfinite().all()):
            raise ValueError("the graph's edge weights must be finite, got NaN or infinity")

    @staticmethod
    def of(matrix: Matrix) -> "Spectrum":
        """The spectrum of `matrix` as it stands."""
        edges = Edges(
            matrix.pattern.col,
            matrix.pattern.row_of_each_entry(),
            matrix.cols,
            matrix.rows,
            matrix.value,
        )
        return Spectrum(Adjacency(edges), "none")

    @torch.no_grad()
    def _normalized(self, norm: str) -> Matrix:
        return normalized(self.adjacency, norm, torch.float64, self.device, self.edge_weight)

    @cached_property
    def _weights(self) -> Matrix:
        with torch.no_grad():
            return weighted(self.adjacency, torch.float64, self.device, self.edge_weight)

    @cached_property
    def _start(self) -> Tensor:
        return random_like((self.nodes,), self.device)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether every edge has its reverse, tested by W x = Wᵀ x for a random x."""
        x, weights, cut = self._start, self._weights, self.adjacency.cut_degrees
        if cut is not None and not torch.allclose(cut[0], cut[1], rtol=1e-9, atol=0):
            return False
        if self.is_weighted:
            # Each node is judged by its own edges, or heavy ones elsewhere would hide a difference.
            gap = vector_product(weights)(x) - vector_product(weights.transposed())(x)
            return bool((gap.abs() <= 1e-13 * self.degrees).all())
        y = random_like((self.nodes,), self.device, seed=1)
        at_x, at_y = map(vector_product(weights), (x, y))
        return abs(float(y.dot(at_x) - x.dot(at_y))) <= 1e-13 * _length(y) * _length(at_x)

    @cached_property
    def degrees(self) -> Tensor:
        sizes = Matrix(self._weights.pattern, self._weights.value.abs())
        return with_cut_edges(self.adjacency, vector_product(sizes)(torch.ones_like(self._start)))

    @cached_property
    def _symmetric_form(self) -> Matrix:
        """D⁻¹W and WD⁻¹ are similar to D^-½ W D^-½, so they have its eigenvalues."""
        return self._normalized("both") if self.norm in ("right", "left") else self.matrix

    @cached_property
    def tops_at_one(self) -> bool:
        """Whether A is a normalised undirected graph's, whose largest eigenvalue is exactly 1."""
        if self.norm == "none" or not self.adjacency.num_edges or not self.is_symmetric:
            return False
        if self.adjacency.cut_degrees is not None:
            return False  # a part loses some signal through its cut edges
        values = self.matrix.value
        return not self.is_weighted or bool((values.min() >= 0) & (values.max() > 0))

    @cached_property
    def _growth(self) -> float:
        if self.norm != "none":
            return 1.0
        return _length(vector_product(self.matrix)(self._start)) / _length(self._start)

    @cached_property
    def in_scipy(self) -> Any:
        """A as a SciPy CSR matrix, with each entry stored once and none of them zero."""
        from scipy.sparse import csr_matrix

        arrays = self.matrix.value, self.matrix.pattern.col, self.matrix.pattern.rowptr
        parts = tuple(array.detach().cpu().numpy() for array in arrays)
        converted = csr_matrix(parts, (self.nodes, self.nodes), copy=True)
        converted.sum_duplicates()
        converted.eliminate_zeros()
        return converted

    @cached_property
    def _directed(self) -> Any:
        from .directed import DirectedSpectrum

        return DirectedSpectrum(self.in_scipy, self.tol)

    def _solve(
        self, polynomial: Filter, with_vector: bool, tol: float
    ) -> tuple[float | complex, Any]:
        if not self.is_symmetric:
            value, vector = self._directed.dominant(polynomial, with_vector)
            value = value.real if abs(value.imag) <= 1e-9 * abs(value) else value
            vector = torch.from_numpy(vector).to(self.device) if with_vector else None
            return value, vector
        at_one, noise = sum(polynomial.coeffs), polynomial.noise(self._growth)
        if self.tops_at_one and at_one > noise and polynomial.peak(-1, 1) <= at_one + noise:
            value, vector = at_one, self.degrees.sqrt() if with_vector else None
        else:
            value, vector = self._lanczos(polynomial, with_vector, tol, noise)
        if vector is not None and self.norm in ("right", "left"):
            power = -0.5 if self.norm == "right" else 0.5
            vector = vector * torch.where(self.degrees == 0, 1, self.degrees) ** power
        return value, vector

    def _lanczos(
        self, polynomial: Filter, with_vector: bool, tol: float, noise: float
    ) -> tuple[float, Tensor | None]:
        if self.norm != "none" and polynomial.order in _ORDERS_SOLVED_ON_A:
            with suppress(PeakInsideError):
                product = vector_product(self._symmetric_form)
                end, vector = lanczos(product, self._start, tol, 1e-14, with_vector, polynomial)
                value = polynomial.at(end)
                return (value if abs(value) > noise else 0.0), vector
        product, unit = self._of_unit_size(polynomial)
        value, vector = lanczos(product, self._start, tol, noise / unit, with_vector)
        return value * unit, vector

    def _of_unit_size(self, polynomial: Filter) -> tuple[Product, float]:
        """v ↦ P(A) v / unit, and a unit that keeps Lanczos' squares within float64's range."""
        unit = 2.0 ** math.frexp(1e14 * polynomial.noise(self._growth))[1]
        return vector_product(self._symmetric_form, polynomial.over(unit)), unit

    def value(self, polynomial: Filter) -> float | complex:
        """P(A)'s eigenvalue of largest magnitude."""
        return self._solve(polynomial, False, self.tol)[0]

    def radii(self, polynomials: Sequence[Filter]) -> dict[Filter, float]:
        """ρ(P(A)) for each distinct P. Those that peak at an end of the spectrum share a solve."""
        distinct = dict.fromkeys(polynomials)
        ends = self.ends() if len(distinct) > 2 and self.is_symmetric else None
        radii = {}
        for polynomial in distinct:
            if ends is not None:
                # The true ends lie within `slack` outside these.
                slack = max(map(abs, ends)) * self.tol / 10
                at_end = max(abs(polynomial.at(end)) for end in ends)
                if 0 < polynomial.peak(ends[0] - slack, ends[1] + slack) <= at_end * (1 + self.tol):
                    radii[polynomial] = at_end
                    continue
            radii[polynomial] = abs(self.value(polynomial))
        return radii

    def ends(self) -> tuple[float, float]:
        """A symmetric A's smallest and largest eigenvalue, within a tenth of `tol`."""

        def farthest_from(centre: float, tol: float) -> float:
            shifted = Filter((-centre, 1.0))
            return centre + self._lanczos(shifted, False, tol, 1e-14 * abs(centre))[0]

        first = 1.0 if self.tops_at_one else farthest_from(0, self.tol / 10)
        second = farthest_from(first, self.tol / 20)
        return min(first, second), max(first, second)

    def has_opposite(self, polynomial: Filter, value: float) -> bool:
        """Whether −`value` is an eigenvalue of P(A), given that `value` is the dominant one."""
        if not self.is_symmetric:
            return self._directed.has_opposite(polynomial, value)
        shifted, level = polynomial.plus(-value), 2 * abs(value)
        if self.tops_at_one and shifted.peak(-1, 1) < level * (1 - self.tol):
            return False
        product, unit = self._of_unit_size(shifted)
        return reaches(product, self._start, level / unit, self.tol)

    def is_repeated(self, polynomial: Filter, mode: Mode, tol: float) -> bool:
        """Whether a symmetric P(A) has a second eigenvalue within `tol` of its dominant `mode`."""
        product, unit = self._of_unit_size(polynomial)
        value = mode.value.real / unit

        def without_mode(vector: Tensor, addend: Tensor | None = None, scale: float = 0) -> Tensor:
            image = product(vector, addend, scale)
            return image.addcmul_(mode.vector, mode.vector.dot(vector), value=-value)

        # Use a new start vector: the usual one's whole part in this eigenspace is `mode` itself.
        start = random_like((self.nodes,), self.device, seed=1)
        return reaches(without_mode, start, abs(value), tol)

    def mode(self, polynomial: Filter, tol: float | None = None) -> Mode:
        value, vector = self._solve(polynomial, True, tol or self.tol)
        vector = vector / vector[vector.abs().argmax()]
        if vector.is_complex() and not isinstance(value, complex):
            vector = vector.real.contiguous()
        vector = vector / torch.linalg.vector_norm(vector)
        product = vector_product(self.matrix, polynomial)
        if vector.is_complex():
            image = torch.complex(*(product(p.contiguous()) for p in (vector.real, vector.imag)))
        else:
            image = product(vector)
        residual = _length(image - value * vector)
        if not residual <= 10 * (self.tol * abs(value) + polynomial.noise(self._growth)):
            raise ConvergenceError(
                f"the eigenvector for {value:.6g} did not converge: its residual is {residual:.3g}"
            )
        return Mode(value, vector, residual)


def dominant_mode(
    graph: Graph,
    coeffs: Tensor | Sequence[float] = (0, 1),
    *,
    norm: str = "both",
    edge_weight: Tensor | None = None,
    basis: bases.Basis = "monomial",
    tol: float = 1e-4,
    device: torch.device | str | None = None,
    num_nodes: int | None = None,
) -> Mode:
    """The eigenpair P(A) u = λ u of largest |λ|, where P(A) = Σₖ coeffs[k] · pₖ(A).

    An undirected graph is solved by Lanczos' method on `device`, which is by default the graph's.
    A directed one is solved by SciPy. If both λ and −λ are eigenvalues, it gives the positive one.
    The result is repeatable, and the global random state is left alone.
    `bifurdgl.poly_aggregate` describes the other arguments.

    Raises:
        ConvergenceError: where λ cannot be found within `tol` of its size.

    Example:
        >>> dominant_mode(graph, [1, -1]).value  # the normalised Laplacian's largest eigenvalue
    """
    check_choice("norm", norm, NORMS)
    polynomial = Filter.of(coeffs, basis)
    return Spectrum(graph, norm, edge_weight, device, num_nodes, tol).mode(polynomial)


def laplacian_lambda_max(graph: Graph, *, num_nodes: int | None = None) -> list[float]:
    """The largest eigenvalue of I − Din^-½ A Din^-½ for each graph of a batch, as ChebConv takes.

    A sparse matrix's values count in A and in its in-degrees Din, as they do in ChebConv.
    For a directed graph it is the real part of the eigenvalue of largest magnitude.

    Example:
        >>> conv = bifurdgl.nn.ChebConv(16, 8, k=3)
        >>> h = conv(graph, feat, laplacian_lambda_max(graph))
    """
    adjacency, laplacian = adjacency_of(graph, num_nodes), Filter((1.0, -1.0))
    sizes = graph.batch_num_nodes().tolist() if is_dgl_graph(graph) and graph.is_homogeneous else []
    if len(sizes) < 2:
        return [Spectrum(adjacency, "in").value(laplacian).real]
    if not all(sizes):
        raise ValueError(
            f"every graph of the batch must have a node, but {sizes.index(0)} has none"
        )
    matrix, values, start = Spectrum(adjacency, "in").in_scipy, [], 0
    for size in sizes:
        block, start = matrix[start : start + size, start : start + size], start + size
        if size <= 128 and np.allclose(dense := block.toarray(), dense.T, rtol=1e-12, atol=0):
            values.append(max(0.0, 1 - float(np.linalg.eigvalsh(dense)[0])))
        else:
            values.append(Spectrum(block.T, "none", device=adjacency.device).value(laplacian).real)
    return values
