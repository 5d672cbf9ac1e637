"""The drop-in for DGL's SAGEConv."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function, is_plain
from ..graph import Graph, Matrix
from ..ops.aggregate import Features, graph_for
from ..ops.normalize import in_degrees
from ..ops.route import dropout
from ..ops.terms import Terms
from .dropin import as_count, dgl_error, dgl_layer, fusable_weight, spared, widened
from .filter_bank import filter_bank
from .messages import add_broadcast, destinations, message_matrix, split_pair, sum_messages

_AGGREGATORS = ("mean", "gcn", "pool", "lstm")
_NORMS = {"mean": "right", "gcn": "looped"}


class Dropout(nn.Dropout):
    """Uses the kernels' masks on a CPU, where torch's take longer than the rest of the layer."""

    def forward(self, feat: Tensor) -> Tensor:
        if not (self.training and self.p and isinstance(feat, Tensor)):
            return feat
        if self.inplace or not (feat.is_cpu and feat.dim() and feat.is_floating_point()):
            return super().forward(feat)
        return dropout(spared(feat, feat), float(self.p))


class SAGEConv(nn.Module):
    """norm(φ(fc_self(X) + fc_neigh(mean of the in-neighbours' X))), after dropout of X.

    "gcn" counts a node among its own neighbours, and has `bias` in place of `fc_self`. "pool" and
    "lstm" run DGL's code. `in_feats` may be a pair, of the sources' and the destinations' widths.

    Example:
        >>> conv = SAGEConv(16, 8, "mean")
        >>> h = conv(graph, feat)  # (N, 16) to (N, 8)
    """

    def __init__(
        self,
        in_feats: int | tuple[int, int],
        out_feats: int,
        aggregator_type: str,
        feat_drop: float = 0.0,
        bias: bool = True,
        norm: Callable[[Tensor], Tensor] | None = None,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        if aggregator_type not in _AGGREGATORS:
            names = ", ".join(map(repr, _AGGREGATORS))
            raise dgl_error(f"aggregator_type must be one of {names}, got {aggregator_type!r}")
        pair = in_feats if isinstance(in_feats, tuple) else (in_feats, in_feats)
        sent, kept = (as_count("in_feats", size) for size in pair)
        width = as_count("out_feats", out_feats)
        self._in_src_feats, self._in_dst_feats, self._out_feats = sent, kept, width
        self._aggre_type, self.norm = aggregator_type, norm
        self.feat_drop, self.activation = Dropout(feat_drop), activation
        # The order of these decides what a seed draws, and the order of `state_dict`.
        if aggregator_type == "pool":
            self.fc_pool = nn.Linear(sent, sent)
        elif aggregator_type == "lstm":
            self.lstm = nn.LSTM(sent, sent, batch_first=True)
        self.fc_neigh = nn.Linear(sent, width, bias=False)
        self.bias: Tensor | None
        if aggregator_type == "gcn":
            self.register_parameter("bias", nn.Parameter(torch.zeros(width)) if bias else None)
        else:
            self.fc_self = nn.Linear(kept, width, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self._aggre_type == "lstm":
            self.lstm.reset_parameters()
        for name in ("fc_pool", "fc_self", "fc_neigh"):
            if hasattr(self, name):
                nn.init.xavier_uniform_(getattr(self, name).weight, nn.init.calculate_gain("relu"))

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (sources, ..., in), or a pair of that and the destinations' features.

        `edge_weight`, (E,) or one for each channel, multiplies the messages but not their count.
        """
        if self._aggre_type not in _NORMS:
            return dgl_layer("SAGEConv", graph).forward(self, graph, feat, edge_weight)
        feat, own = split_pair(feat, self)
        feat, own = self.feat_drop(feat), None if own is None else self.feat_drop(own)
        weight = fusable_weight(self.fc_neigh)
        feat = widened(feat, own, weight)
        adjacency = graph_for(graph, feat, weight)
        own = destinations(adjacency, feat, own)
        own = None if own is None else widened(own, feat, weight)
        matrix, scales = message_matrix(adjacency, _NORMS[self._aggre_type], feat, edge_weight)
        share = None
        if self._aggre_type == "gcn":
            if own is not None and own.shape[1:] != feat.shape[1:]:
                raise dgl_error(
                    "feat must be a pair of one shape after the rows for 'gcn', "
                    f"got {tuple(feat.shape)} and {tuple(own.shape)}"
                )
            share = 1 / (in_degrees(adjacency, feat) + 1).view(-1, *[1] * (feat.dim() - 1))
        if weight is None or scales is not None or not self._is_one_bank(feat, own):
            out = as_function(self.activation)(self._in_steps(matrix, scales, share, feat, own))
        elif share is None:
            both = torch.cat([self.fc_self.weight, self.fc_neigh.weight], 1).T
            out = filter_bank(matrix, Terms(), feat, both, self.fc_self.bias, self.activation, own)
        else:
            terms = Terms(first=1, shift=share)
            out = filter_bank(matrix, terms, feat, weight, self.bias, self.activation, own)
        return out if self.norm is None else self.norm(out)

    def _is_one_bank(self, feat: Tensor, own: Tensor | None) -> bool:
        if own is not None and own.shape[1:] != feat.shape[1:]:
            return False
        if self._aggre_type == "gcn":
            return True
        return is_plain(self.fc_self, nn.Linear) and self.fc_self.in_features == feat.shape[-1]

    def _in_steps(
        self,
        matrix: Matrix,
        scales: Tensor | None,
        share: Tensor | None,
        feat: Tensor,
        own: Tensor | None,
    ) -> Tensor:
        """Calls the inner modules in DGL's order, so `scales` multiply the same channels."""
        early = self._in_src_feats > self._out_feats
        sent = self.fc_neigh(feat) if early else feat
        total = sum_messages(matrix, sent, scales)
        if share is not None:
            kept = sent[: matrix.rows] if own is None else self.fc_neigh(own) if early else own
            total = add_broadcast("feat", (share * kept).to(total.dtype), total)
        total = total if early else self.fc_neigh(total)
        if share is not None:
            return total if self.bias is None else total + self.bias.to(total.dtype)
        own = feat[: matrix.rows] if own is None else own
        if is_plain(self.fc_self, nn.Linear) and own.shape[-1] != self._in_dst_feats:
            raise ValueError(
                f"the destinations' feat must have shape (N, ..., {self._in_dst_feats}), "
                f"got {tuple(own.shape)}"
            )
        return add_broadcast("the destinations' feat", self.fc_self(own), total)

    def _lstm_reducer(self, nodes: Any) -> Any:
        """DGL's `forward` calls this."""
        return dgl_layer("SAGEConv")._lstm_reducer(self, nodes)
