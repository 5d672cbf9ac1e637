"""The drop-in for DGL's GraphConv."""

import math

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function
from ..checks import check_int, check_tensor
from ..graph import Adjacency, Graph, Matrix
from ..ops.aggregate import graph_for
from ..ops.hop import hop
from ..ops.normalize import NORMS, normalized, reweighted
from ..ops.route import as_matrix, dense, run_layers
from ..runtime.plan import Settings, Tensors
from .dropin import NeedsInEdges, as_floating, dgl_error, spared


class GraphConv(NeedsInEdges):
    """φ(A X W + b), with A = Din^-½ · adjacency · Dout^-½ under `norm="both"`.

    "right" divides by the in-degree and "left" by the out-degree. Holds `weight` (in, out) and
    `bias` (out,), each unless its flag is False.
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
        shape = check_int("in_feats", in_feats), check_int("out_feats", out_feats)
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
        """`feat` is (sources, ..., in), or a pair whose first item is; one row per destination.

        `weight` stands in for the layer's own, if it has none. `edge_weight`, (E,) or one for each
        channel, multiplies A after normalisation.
        """
        feat = as_floating(feat[0] if isinstance(feat, tuple) else feat, self)
        own, bias = self.weight, self.bias
        if weight is None:
            weight = own
        elif own is None:
            check_tensor("weight", weight, (None, None))
        else:
            raise dgl_error(
                "weight must be None for a layer that has its own, got an external one; build the "
                "layer with weight=False, or pass edge weights as edge_weight="
            )
        adjacency = graph_for(graph, feat, weight)
        self._check_in_degrees(adjacency)
        matrix = normalized(adjacency, self._norm, feat.dtype, feat.device)
        if edge_weight is not None:
            check_tensor("edge_weight", edge_weight, device=feat.device)
            if edge_weight.shape[:1] != (adjacency.num_edges,):
                raise dgl_error(
                    f"edge_weight must have shape ({adjacency.num_edges}, ...), "
                    f"got {tuple(edge_weight.shape)}"
                )
            if edge_weight.dim() > feat.dim() or math.prod(edge_weight.shape[1:]) != 1:
                return self._by_channel(adjacency, matrix, feat, weight, edge_weight)
            matrix = reweighted(adjacency, matrix, edge_weight.flatten())
        if own is None:
            self._check_bias(feat if weight is None else weight)
        tensors = Tensors(spared(feat, matrix, weight, self._activation), weight, bias=bias)
        return run_layers(matrix, tensors, Settings(activation=self._activation))

    def _check_bias(self, last: Tensor) -> None:
        width = last.shape[-1] if last.dim() > 1 else 1
        if self.bias is not None and width != self._out_feats:
            raise ValueError(
                f"feat · weight must have the bias's width {self._out_feats}, got {width}"
            )

    def _by_channel(
        self,
        adjacency: Adjacency,
        matrix: Matrix,
        feat: Tensor,
        weight: Tensor | None,
        edge_weight: Tensor,
    ) -> Tensor:
        # Which side W is on decides what the channels mean, so cost has no say here.
        if weight is not None and self._in_feats > self._out_feats:
            feat, weight = dense(spared(feat, matrix, weight), weight), None
        scales = adjacency.entries(feat.device).take(edge_weight.to(feat.dtype))
        out = _channel_hop(matrix, feat, scales)
        if weight is not None:
            return dense(out, weight, self.bias, self._activation)
        out = out if self.bias is None else out + self.bias.to(out.dtype)
        return as_function(self._activation)(out)

    def extra_repr(self) -> str:
        return f"in={self._in_feats}, out={self._out_feats}, normalization={self._norm}"


def _channel_hop(matrix: Matrix, feat: Tensor, scales: Tensor) -> Tensor:
    """A · feat with each entry's message times its row of `scales`, broadcast after axis 0."""
    value, entries = matrix.value, matrix.pattern.entries
    by_edge, by_row = matrix.pattern.halves()
    # Both steps are hops, whose sums, unlike a scatter's, come in a fixed order.
    messages = hop(Matrix(by_edge, value), as_matrix(feat)).view(entries, *feat.shape[1:])
    try:
        messages = (messages.movedim(0, -1) * scales.movedim(0, -1)).movedim(-1, 0)
    except RuntimeError as error:
        raise dgl_error(
            f"edge_weight's channels must broadcast with {tuple(feat.shape[1:])}, "
            f"got {tuple(scales.shape[1:])}"
        ) from error
    summed = hop(Matrix(by_row, torch.ones_like(value)), as_matrix(messages))
    return summed.view(matrix.rows, *messages.shape[1:])
