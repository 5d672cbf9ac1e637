"""The drop-in for DGL's APPNPConv."""

import torch
from torch import Tensor, nn

from ..graph import Graph
from ..ops.aggregate import graph_for
from ..ops.normalize import reweighted
from ..ops.terms import Terms
from .dropin import as_count, as_factor, as_floating, is_active, spared, square_matrix, widened
from .filter_bank import propagate


class APPNPConv(nn.Module):
    """k rounds of H ← (1 − α) S H + α X from H = X, with S = Din^-½ · adjacency · Dout^-½.

    In training, each round drops edges of S with probability `edge_drop`.

    Example:
        >>> conv = APPNPConv(k=10, alpha=0.1)
        >>> h = conv(graph, feat)  # (N, 16) to (N, 16)
    """

    def __init__(self, k: int, alpha: float | Tensor, edge_drop: float = 0.0) -> None:
        super().__init__()
        self._k, self._alpha = as_count("k", k), as_factor("alpha", alpha)
        self.edge_drop = nn.Dropout(edge_drop)

    def forward(self, graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ...), and `edge_weight` (E,) and positive."""
        k, alpha, drop = self._k, self._alpha, self.edge_drop
        if not k:
            return feat
        feat = as_floating(feat, self)
        feat = widened(feat, alpha, alpha if isinstance(alpha, Tensor) and alpha.dim() else None)
        adjacency = graph_for(graph, feat)
        matrix = square_matrix(adjacency, feat, edge_weight, "both")
        drops = is_active(drop)
        if not (drops or isinstance(alpha, Tensor)):
            coeffs = (*[alpha * (1 - alpha) ** j for j in range(k)], (1 - alpha) ** k)
            return propagate(matrix, feat, coeffs)
        state = feat = spared(feat, matrix.value)
        thinned, step = matrix, Terms(scale=1 - alpha, shift=alpha)
        for _ in range(k):
            if drops:
                thinned = reweighted(adjacency, matrix, drop(torch.ones_like(matrix.value)))
            state = step.hop(thinned, state, 1.0, own=feat)
        return state

    def extra_repr(self) -> str:
        return f"k={self._k}, alpha={self._alpha}"
