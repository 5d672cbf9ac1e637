"""The drop-in for DGL's TAGConv."""

from functools import partial

from torch import Tensor, nn

from ..activations import Activation
from ..checks import check_int
from ..graph import Graph
from ..ops.hop import hop
from .dropin import as_floating, square_matrix
from .filter_bank import FilterBank


class TAGConv(nn.Module):
    """φ(Σⱼ Sʲ X Wⱼ + b) for j = 0 … k, with S = Din^-½ · adjacency · Din^-½.

    `lin.weight`, (out, (k + 1) · in), holds the Wⱼ side by side.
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
        self._in_feats, self._out_feats, self._k = in_feats, out_feats, check_int("k", k)
        self._activation = activation
        self.lin = nn.Linear(in_feats * (self._k + 1), out_feats, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.lin.weight, gain=nn.init.calculate_gain("relu"))

    def forward(self, graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ..., in), and `edge_weight` (E,) and positive."""
        feat, bank = as_floating(feat, self), FilterBank(self.lin, self._k, "monomial")
        matrix = square_matrix(bank.adjacency(graph, feat), feat, edge_weight)
        return bank.apply(matrix, partial(hop, matrix), feat, self._activation)
