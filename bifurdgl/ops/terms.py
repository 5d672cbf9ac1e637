"""The terms of a filter bank, from single hops."""

from typing import NamedTuple

from torch import Tensor

from ..graph import Matrix
from .hop import Addend, hop


class Terms(NamedTuple):
    """pₖ(M) X for k = first … order, where M X = scale · A X + shift · X.

    `first` is 0 or `order`. A `scale` or `shift` that is a tensor broadcasts with the result.
    At order 1, A may be rectangular, and the destinations may have an X of their `own`.
    """

    order: int = 1
    first: int = 0
    basis: str = "monomial"
    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0

    @property
    def are_numbers(self) -> bool:
        return not (isinstance(self.scale, Tensor) or isinstance(self.shift, Tensor))

    @property
    def is_power(self) -> bool:
        """Whether there is one term, and it is a power of A."""
        return self.are_numbers and (self.first, self.scale, self.shift) == (self.order, 1, 0)

    def of(self, matrix: Matrix, feat: Tensor, own: Tensor | None = None) -> list[Tensor]:
        """Each term, for `feat` (cols, ...). By default, `own` is its first rows."""
        if own is None:
            own = feat if matrix.pattern.is_square else feat[: matrix.rows]
        terms = [own]
        for k in range(self.order):
            if k and self.basis == "chebyshev":
                terms.append(self.hop(matrix, terms[k], 2.0, (terms[k - 1], -1.0)))
            else:
                terms.append(self.hop(matrix, terms[k] if k else feat, 1.0, own=terms[k]))
        return terms[self.first :]

    def hop(
        self,
        matrix: Matrix,
        source: Tensor,
        lead: float,
        *addends: Addend,
        own: Tensor | None = None,
    ) -> Tensor:
        """lead · M source + Σ s · u, for up to two addends (u, s)."""
        scale, shift, own = self.scale, self.shift, source if own is None else own
        if isinstance(shift, Tensor):
            addends = *addends, ((shift * own).to(source.dtype), lead)
        elif shift:
            addends = *addends, (own, lead * shift)
        if isinstance(scale, Tensor):
            out = scale * hop(matrix, source, lead)
            return sum((factor * addend for addend, factor in addends), out).to(source.dtype)
        if len(addends) == 3:
            (first, first_scale), (second, second_scale), last = addends
            addends = (first.add(second, alpha=second_scale / first_scale), first_scale), last
        return hop(matrix, source, float(lead * scale), *addends)
