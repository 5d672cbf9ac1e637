"""A polynomial P, evaluated at numbers and at matrices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import bases
from ..checks import check_number
from ..graph import Matrix
from ..ops.aggregate import checked_coeffs
from ..ops.hop import Addend
from ..ops.polynomial import Operator, clenshaw
from ..runtime import native

OVERFLOW = "P(A) must be finite in float64, but it overflows; scale coeffs down"


class ConvergenceError(RuntimeError):
    """An iteration stopped short of its tolerance, so there is no value to give.

    Example:
        >>> try:
        ...     bifurdgl.theory.iterate(dynamics, 1.001, max_steps=10).fixed_points()
        ... except ConvergenceError as error:
        ...     print(error)
        every run must reach a fixed point, got neither
    """


class Filter(NamedTuple):
    """P's coefficients in a basis that the kernels know, without trailing zeros.

    Example:
        >>> polynomial = Filter.of([1, -1, 0])  # P(λ) = 1 − λ
        >>> polynomial.order, polynomial.at(0.25)
        (1, 0.75)
    """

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
        """Real points that include every local maximum and minimum of P."""
        if self.order == 2:  # the usual case, for which NumPy's polynomials are slow
            return [-self.coeffs[1] / self.coeffs[2] / (4 if self.basis == "chebyshev" else 2)]
        return self.series.deriv().roots().real.tolist() if self.order > 2 else []

    def peak(self, low: float, high: float) -> float:
        """The largest |P| on [low, high]."""
        points = low, high, *(turn for turn in self.turns() if low < turn < high)
        return max(abs(self.at(point)) for point in points)

    def noise(self, growth: Any) -> Any:
        """The size of the rounding error in P(A), if A scales a vector by `growth`."""
        growth = np.maximum(growth, 1.0) if self.basis == "chebyshev" else growth
        size = Filter(tuple(map(abs, self.coeffs))).at(growth)
        if not np.isfinite(size).all():
            raise ValueError(OVERFLOW)
        return 1e-14 * size

    def times(self, multiply: Callable[[Any], Any], vector: Any) -> Any:
        """P(A) vector, where multiply(x) = A x."""

        def step(source: Any, scale: float, *addends: Any) -> Any:
            return sum((s * addend for addend, s in addends if s), scale * multiply(source))

        return self.apply(step, vector)

    def apply(self, operator: Operator, vector: Any) -> Any:
        """P(A) vector, in an array of its own."""
        if not self.order:
            return self.coeffs[0] * vector
        return clenshaw(operator, [(vector, theta) for theta in self.coeffs], self.basis)


IDENTITY = Filter((0.0, 1.0))


class Product(Protocol):
    """A linear map M, as M vector + scale · addend in a new tensor."""

    def __call__(
        self, vector: Tensor, addend: Tensor | None = None, scale: float = 0.0
    ) -> Tensor: ...


def vector_product(matrix: Matrix, polynomial: Filter = IDENTITY) -> Product:
    """v ↦ P(A) v, for contiguous vectors of the matrix's dtype and device.

    The native call is set up once, here, because on a small graph that costs more than the hop.
    """
    fields, value = matrix.fields(), matrix.value
    call = native.extension.HopCall(dtype=native.DTYPES[value.dtype], matrix=fields, width=1)
    run = native.entry("hop", value.device)

    def step(source: Tensor, scale: float, first: Addend, second: Any = (None, 0.0)) -> Tensor:
        out = torch.empty_like(source)
        terms = {"source": source, "scale": scale, "first": first[0], "first_scale": first[1]}
        run(call, {"out": out, "second": second[0], "second_scale": second[1], **terms})
        return out

    step.owned = matrix, fields  # type: ignore[attr-defined]  # the memory that `call` points to

    def one_hop(vector: Tensor, addend: Tensor | None = None, scale: float = 0.0) -> Tensor:
        return step(vector, polynomial.coeffs[1], (vector, polynomial.coeffs[0]), (addend, scale))

    def any_order(vector: Tensor, addend: Tensor | None = None, scale: float = 0.0) -> Tensor:
        out = polynomial.apply(step, vector)
        return out if addend is None else out.add_(addend, alpha=scale)

    return one_hop if polynomial.order == 1 else any_order


def random_like(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """The same normal draws on every call and device, leaving the global random state alone."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return draws.to(device, torch.float64)
