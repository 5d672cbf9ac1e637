"""φ(Σₖ pₖ(M) X Wₖ + b): one weight matrix for each term, as TAGConv and ChebConv have it."""

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function
from ..graph import Adjacency, Graph, Matrix
from ..ops.aggregate import graph_for
from ..ops.polynomial import Operator, basis_terms, clenshaw
from ..ops.route import aggregates_first, as_matrix, dense, for_product
from .dropin import fusable_weight, spared


class FilterBank:
    """One call's view of a `linear` whose inputs are the `order` + 1 terms side by side."""

    def __init__(self, linear: nn.Linear, order: int, basis: str) -> None:
        self.linear, self.order, self.basis = linear, order, basis
        self.weight = fusable_weight(linear)
        self.by_term = None
        if self.weight is not None:
            inputs, width = self.weight.shape
            self.by_term = self.weight.view(order + 1, inputs // (order + 1), width)

    def adjacency(self, graph: Graph, feat: Tensor) -> Adjacency:
        return graph_for(graph, feat, self.by_term)

    def apply(
        self, matrix: Matrix, operator: Operator, feat: Tensor, activation: Activation
    ) -> Tensor:
        """`operator` multiplies by M, at the cost of one hop with `matrix`."""
        feat, by_term = for_product(feat), self.by_term
        if by_term is not None and not aggregates_first(matrix, feat, by_term.shape[2], ties=True):
            feat = spared(feat, matrix, by_term)
            return as_function(activation)(self._projecting_first(operator, feat, by_term))
        terms = basis_terms(operator, as_matrix(spared(feat, matrix)), self.order, self.basis)
        if feat.dim() != 2:
            terms = [term.view(feat.shape) for term in terms]
        joined = torch.cat(terms, -1)
        if self.weight is None:
            return as_function(activation)(self.linear(joined))
        return dense(joined, self.weight, self.linear.bias, activation)

    def _projecting_first(self, operator: Operator, feat: Tensor, by_term: Tensor) -> Tensor:
        count, _, width = by_term.shape
        bias: Tensor | None = self.linear.bias
        if bias is not None:  # it rides on the first term, as p₀ = 1
            bias = nn.functional.pad(bias, (0, (count - 1) * width))
        projected = dense(feat, by_term.transpose(0, 1).flatten(1), bias)
        parts = projected.unflatten(-1, (count, width)).unbind(-2)
        out = clenshaw(operator, [(as_matrix(part), 1.0) for part in parts], self.basis)
        return out if feat.dim() == 2 else out.view(*feat.shape[:-1], width)
