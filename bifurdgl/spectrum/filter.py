"""A polynomial P, at numbers and at matrices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import bases, native
from ..checks import check_number
from ..csr import Csr, checked_pattern
from ..ops.aggregate import checked_coeffs

OVERFLOW = "P(A) must be finite in float64, but it overflows; scale coeffs down"


class ConvergenceError(RuntimeError):
    """An iteration stopped short of its tolerance, so there is no value to give."""


class Filter(NamedTuple):
    """P's coefficients in a basis that the kernels know, without trailing zeros."""

    coeffs: tuple[float, ...]
    basis: str = "monomial"

    @staticmethod
    def of(coeffs: Tensor | Sequence[float], basis: bases.Basis = "monomial") -> "Filter":
        given = torch.as_tensor(checked_coeffs(coeffs, torch.device("cpu")), dtype=torch.float64)
        converted, name = bases.native_form(given.detach(), basis)
        values = [check_number("each of coeffs", theta) for theta in converted.tolist()]
        while len(values) > 1 and not values[-1]:
            values.pop()
        return Filter(tuple(values), name if len(values) > 2 else "monomial")

    @property
    def order(self) -> int:
        return len(self.coeffs) - 1

    @property
    def series(self) -> Any:
        """P as a NumPy polynomial: call it for the response at eigenvalues of A."""
        kind = np.polynomial.Chebyshev if self.basis == "chebyshev" else np.polynomial.Polynomial
        return kind(self.coeffs)

    def plus(self, constant: float) -> "Filter":
        return Filter((self.coeffs[0] + constant, *self.coeffs[1:]), self.basis)

    def over(self, divisor: float) -> "Filter":
        return Filter(tuple(theta / divisor for theta in self.coeffs), self.basis)

    def at(self, point: Any) -> Any:
        """P at a number, or at each number of an array."""
        if self.basis == "chebyshev":
            return np.polynomial.chebyshev.chebval(point, self.coeffs)
        total = 0.0
        for theta in reversed(self.coeffs):  # ten times as fast as NumPy for one number
            total = total * point + theta
        return total

    def turns(self) -> list[float]:
        """Points that include all those at which P turns on the real line."""
        if self.order == 2:  # the usual case, for which NumPy's polynomials are slow
            return [-self.coeffs[1] / self.coeffs[2] / (4 if self.basis == "chebyshev" else 2)]
        return self.series.deriv().roots().real.tolist() if self.order > 2 else []

    def peak(self, low: float, high: float) -> float:
        """The largest |P| on [low, high]."""
        points = low, high, *(turn for turn in self.turns() if low < turn < high)
        return max(abs(self.at(point)) for point in points)

    def noise(self, growth: Any) -> Any:
        """What rounding leaves of a P(A) that is zero, where A scales a vector by `growth`."""
        growth = np.maximum(growth, 1.0) if self.basis == "chebyshev" else growth
        size = Filter(tuple(map(abs, self.coeffs))).at(growth)
        if not np.isfinite(size).all():
            raise ValueError(OVERFLOW)
        return 1e-14 * size

    def times(self, multiply: Callable[[Any], Any], vector: Any) -> Any:
        """P(A) vector, where multiply(x) = A x."""

        def step(source: Any, scale: float, own: Any, a: float, lag: Any, b: float) -> Any:
            return scale * multiply(source) + a * own + (b * lag if b else 0)

        return self.apply(step, vector) if self.order else self.coeffs[0] * vector

    def apply(self, step: Callable[..., Any], vector: Any) -> Any:
        """P(A) vector for order ≥ 1, where step(x, s, u, a, v, b) = s · A x + a · u + b · v."""
        chebyshev = self.basis == "chebyshev"
        current, scale, lagged = vector, self.coeffs[-1], (None, 0.0)
        for k in reversed(range(self.order)):
            lead = 2.0 if chebyshev and k else 1.0
            following = step(current, lead * scale, vector, self.coeffs[k], *lagged)
            if chebyshev:
                lagged = current, -scale
            current, scale = following, 1.0
        return current


IDENTITY = Filter((0.0, 1.0))


class Product(Protocol):
    """A linear map M, as M vector + scale · addend in a new tensor."""

    def __call__(
        self, vector: Tensor, addend: Tensor | None = None, scale: float = 0.0
    ) -> Tensor: ...


def vector_product(matrix: Csr, polynomial: Filter = IDENTITY, transposed: bool = False) -> Product:
    """v ↦ P(A) v or P(Aᵀ) v, for contiguous vectors of the matrix's dtype and device.

    The matrix is checked once, here: on a small graph a hop's checks cost more than the hop.
    """
    value = matrix.value.contiguous()
    pattern = checked_pattern(matrix.rowptr, matrix.col, matrix.cols, value.device)
    if transposed:
        pattern, value = pattern.transposed(value)
    head = native.DTYPE_CODES[value.dtype], *pattern.fields(value), 1
    run = native.runner("hop", value.device)

    def step(source: Tensor, scale: float, own: Tensor, a: float, lag: Any, b: float) -> Tensor:
        out = torch.empty_like(source)
        addends = own.data_ptr(), native.address(lag), a, b
        run((*head, source.data_ptr(), scale, *addends, out.data_ptr()))
        return out

    step.owned = pattern, value  # type: ignore[attr-defined]  # the memory that `head` points to

    def one_hop(vector: Tensor, addend: Tensor | None = None, scale: float = 0.0) -> Tensor:
        return step(vector, polynomial.coeffs[1], vector, polynomial.coeffs[0], addend, scale)

    def any_order(vector: Tensor, addend: Tensor | None = None, scale: float = 0.0) -> Tensor:
        out = polynomial.apply(step, vector) if polynomial.order else polynomial.coeffs[0] * vector
        return out if addend is None else out.add_(addend, alpha=scale)

    return one_hop if polynomial.order == 1 else any_order


def random_like(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """The same normal draws on every call and device, leaving the global random state alone."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return draws.to(device, torch.float64)
