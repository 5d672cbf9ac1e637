"""The drop-in for DGL's GraphConv."""

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function
from ..checks import check_tensor
from ..graph import Graph, Matrix
from ..ops.aggregate import graph_for
from ..ops.normalize import NORMS
from ..ops.route import dense
from ..ops.terms import Terms
from .dropin import NeedsInEdges, as_count, as_floating, dgl_error, spared_for_product
from .filter_bank import filter_bank
from .messages import add_broadcast, message_matrix, sum_messages

_ONE_HOP = Terms(first=1)


class GraphConv(NeedsInEdges):
    """φ(A X W + b), with A = Din^-½ · adjacency · Dout^-½ under `norm="both"`.

    "right" divides by the in-degree and "left" by the out-degree. Holds `weight` (in, out) and
    `bias` (out,), each unless its flag is False.

    Example:
        >>> conv = GraphConv(16, 8, activation=torch.relu)
        >>> h = conv(graph, feat)  # (N, 16) to (N, 8)
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        norm: str = "both",
        weight: bool = True,
        bias: bool = True,
        activation: Activation = None,
        allow_zero_in_degree: bool = False,
    ) -> None:
        super().__init__(allow_zero_in_degree)
        if norm not in NORMS:
            raise dgl_error(f"norm must be one of {', '.join(map(repr, NORMS))}, got {norm!r}")
        shape = as_count("in_feats", in_feats), as_count("out_feats", out_feats)
        self._in_feats, self._out_feats = shape
        self._norm, self._activation = norm, activation
        self.weight: Tensor | None
        self.bias: Tensor | None
        self.register_parameter("weight", nn.Parameter(torch.empty(shape)) if weight else None)
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[1])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        graph: Graph,
        feat: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        """`feat`, or a pair's first item, is (sources, ..., in). The result is (destinations, ...).

        `weight` stands in for the layer's own, if it has none. `edge_weight`, (E,) or one for each
        channel, multiplies A after normalisation.
        """
        feat = as_floating(feat[0] if isinstance(feat, tuple) else feat, self)
        own, bias = self.weight, self.bias
        if weight is None:
            weight = own
        elif own is None:
            check_tensor("weight", weight)
        else:
            raise dgl_error(
                "weight must be None for a layer that has its own, got an external one; build the "
                "layer with weight=False, or pass edge weights as edge_weight="
            )
        is_matrix = weight is not None and weight.dim() == 2
        adjacency = graph_for(graph, feat, weight if is_matrix else None)
        self._check_in_degrees(adjacency)
        matrix, scales = message_matrix(adjacency, self._norm, feat, edge_weight)
        if weight is not None and is_matrix and scales is None and _fits(bias, weight):
            return filter_bank(matrix, _ONE_HOP, feat, weight, bias, self._activation)
        return as_function(self._activation)(self._in_steps(matrix, scales, feat, weight))

    def _in_steps(
        self, matrix: Matrix, scales: Tensor | None, feat: Tensor, weight: Tensor | None
    ) -> Tensor:
        # Edge weights by channel scale X or X W, whichever is sent, so keep DGL's order here.
        early = self._in_feats > self._out_feats
        if weight is not None and early:
            feat = _product(spared_for_product(feat, weight), weight)
        out = sum_messages(matrix, feat, scales)
        out = _product(out, weight) if weight is not None and not early else out
        if self.bias is None:
            return out
        return add_broadcast("bias", self.bias if weight is None else self.bias.to(out.dtype), out)

    def extra_repr(self) -> str:
        return f"in={self._in_feats}, out={self._out_feats}, normalization={self._norm}"


def _fits(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is None or bias.shape == weight.shape[1:]


def _product(feat: Tensor, weight: Tensor) -> Tensor:
    """An external weight may also be a vector or a batch of matrices, as `torch.matmul` takes."""
    if weight.dim() == 2 and feat.dim() > 1 and feat.shape[-1] == weight.shape[0]:
        return dense(feat, weight)
    try:
        return feat @ weight
    except RuntimeError as error:
        raise ValueError(
            f"weight must be able to multiply features of shape {tuple(feat.shape)} and dtype "
            f"{feat.dtype}, got {tuple(weight.shape)} and {weight.dtype}"
        ) from error
