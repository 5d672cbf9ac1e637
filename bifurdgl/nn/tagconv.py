"""The drop-in for DGL's TAGConv."""

from torch import Tensor, nn

from ..activations import Activation
from ..graph import Graph
from ..ops.aggregate import graph_for
from ..ops.terms import Terms
from .dropin import as_count, as_floating, fusable_weight, square_matrix
from .filter_bank import through_linear


class TAGConv(nn.Module):
    """φ(Σⱼ Sʲ X Wⱼ + b) for j = 0 … k, with S = Din^-½ · adjacency · Din^-½.

    `lin.weight`, (out, (k + 1) · in), holds the Wⱼ side by side.

    Example:
        >>> conv = TAGConv(16, 8, k=2)
        >>> h = conv(graph, feat)  # (N, 16) to (N, 8)
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        k: int = 2,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        self._in_feats, self._out_feats, self._k = in_feats, out_feats, as_count("k", k)
        self._activation = activation
        self.lin = nn.Linear(in_feats * (self._k + 1), out_feats, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.lin.weight, gain=nn.init.calculate_gain("relu"))

    def forward(self, graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ..., in), and `edge_weight` (E,) and positive."""
        feat, linear = as_floating(feat, self), self.lin
        weight = fusable_weight(linear)
        matrix = square_matrix(graph_for(graph, feat, weight, self._k + 1), feat, edge_weight)
        return through_linear(matrix, Terms(self._k), feat, linear, weight, self._activation)
