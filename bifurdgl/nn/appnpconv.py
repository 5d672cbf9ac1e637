"""The drop-in for DGL's APPNPConv."""

import torch
from torch import Tensor, nn

from ..activations import is_plain
from ..checks import check_int, check_number
from ..graph import Graph
from ..ops.aggregate import as_tensor, graph_for
from ..ops.hop import hop
from ..ops.normalize import reweighted
from ..ops.route import as_matrix, run_layers
from ..runtime.plan import Settings, Tensors
from .dropin import as_floating, spared, square_matrix


class APPNPConv(nn.Module):
    """k rounds of H ← (1 − α) S H + α X from H = X, with S = Din^-½ · adjacency · Dout^-½.

    In training, each round drops edges of S with probability `edge_drop`.
    """

    def __init__(self, k: int, alpha: float, edge_drop: float = 0.0) -> None:
        super().__init__()
        self._k, self._alpha = check_int("k", k), check_number("alpha", alpha)
        self.edge_drop = nn.Dropout(edge_drop)

    def forward(self, graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ...), and `edge_weight` (E,) and positive."""
        feat = as_floating(feat, self)
        adjacency = graph_for(graph, feat)
        matrix = square_matrix(adjacency, feat, edge_weight, "both")
        k, alpha, drop = self._k, self._alpha, self.edge_drop
        if not k:
            return feat
        feat = spared(feat, matrix)
        if is_plain(drop, nn.Dropout) and not (drop.training and drop.p):
            coeffs = (*[alpha * (1 - alpha) ** j for j in range(k)], (1 - alpha) ** k)
            return run_layers(matrix, Tensors(feat, coeffs=as_tensor(coeffs, feat)), Settings())
        state = start = as_matrix(feat)
        for _ in range(k):
            thinned = reweighted(adjacency, matrix, drop(torch.ones_like(matrix.value)))
            state = hop(thinned, state, 1 - alpha, (start, alpha))
        return state.view(feat.shape)

    def extra_repr(self) -> str:
        return f"k={self._k}, alpha={self._alpha}"
