"""A matrix polynomial from single hops."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .hop import Addend

# (source, scale, *addends) ↦ scale · A source + Σ s · u, such as `partial(hop, matrix)`.
Operator = Callable[..., Tensor]


def clenshaw(operator: Operator, terms: Sequence[Addend], basis: str = "monomial") -> Tensor:
    """Σₖ pₖ(A) sₖ uₖ for terms (uₖ, sₖ), each (nodes, width), in len(terms) − 1 hops."""
    chebyshev = basis == "chebyshev"
    (current, scale), lagged = terms[-1], None
    for k in reversed(range(len(terms) - 1)):
        addends = [terms[k], lagged] if chebyshev and lagged is not None else [terms[k]]
        lead = 2.0 if chebyshev and k > 0 else 1.0
        lagged = current, -scale
        current, scale = operator(current, lead * scale, *addends), 1.0
    return current if scale == 1 else scale * current
