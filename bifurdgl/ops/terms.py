"""The terms of a filter bank, from single hops."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..graph import Matrix
from .hop import Addend, hop
from .polynomial import basis_terms
from .route import as_matrix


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
        if self.order != 1:
            return basis_terms(partial(self.hop, matrix), feat, self.order, self.basis)[
                self.first :
            ]
        if own is None:
            own = feat if matrix.pattern.is_square else feat[: matrix.rows]
        return [own, self.hop(matrix, feat, 1.0, own=own)][self.first :]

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
            out = scale * Terms().hop(matrix, source, lead)
            return sum((factor * addend for addend, factor in addends), out).to(source.dtype)
        if len(addends) == 3:
            (first, first_scale), (second, second_scale), last = addends
            addends = (first.add(second, alpha=second_scale / first_scale), first_scale), last
        flat = [(as_matrix(addend), factor) for addend, factor in addends]
        out = hop(matrix, as_matrix(source), float(lead * scale), *flat)
        return out if source.dim() == 2 else out.view(matrix.rows, *source.shape[1:])
