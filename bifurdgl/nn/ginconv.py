"""The drop-in for DGL's GINConv."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..activations import Activation, as_function, is_plain
from ..graph import Graph
from ..ops.aggregate import Features, graph_for
from ..ops.terms import Terms
from ..runtime.modes import can_read, needs_grad, needs_single_hops
from .dropin import dgl_layer, fusable_weight, spared
from .filter_bank import filter_bank, propagate
from .messages import add_broadcast, destinations, message_matrix, split_pair, sum_messages

_NORMS = {"sum": "none", "mean": "right"}


class GINConv(nn.Module):
    """φ(apply_func((1 + ε) X + the sum or mean of the in-neighbours' X)).

    Holds `eps` (1,), which is a buffer unless `learn_eps`. "max" runs DGL's code.

    Example:
        >>> conv = GINConv(torch.nn.Linear(16, 8), "sum")
        >>> h = conv(graph, feat)  # (N, 16) to (N, 8)
    """

    eps: Tensor

    def __init__(
        self,
        apply_func: Callable[[Tensor], Tensor] | None = None,
        aggregator_type: str = "sum",
        init_eps: float = 0,
        learn_eps: bool = False,
        activation: Activation = None,
    ) -> None:
        super().__init__()
        if aggregator_type not in (*_NORMS, "max"):
            raise KeyError(f"aggregator_type must be sum, mean or max, got {aggregator_type!r}")
        self.apply_func, self.activation = apply_func, activation
        self._aggregator_type = aggregator_type
        eps = torch.tensor([float(init_eps)], dtype=torch.float32)
        if learn_eps:
            self.eps = nn.Parameter(eps)
        else:
            self.register_buffer("eps", eps)

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (sources, ...), or a pair of that and the destinations' features.

        `edge_weight`, (E,) or one for each channel, multiplies the messages but not their count.
        """
        if self._aggregator_type not in _NORMS:
            return dgl_layer("GINConv", graph).forward(self, graph, feat, edge_weight)
        (feat, own), gain = split_pair(feat, self), 1 + self.eps
        first, second, *rest = _steps(self.apply_func, self.activation)
        if isinstance(feat, Tensor):
            dtype = torch.promote_types(feat.dtype, gain.dtype)
            feat = feat.to(dtype if own is None else torch.promote_types(dtype, own.dtype))
        is_alike = own is None or own.shape[1:] == getattr(feat, "shape", ())[1:]
        weight = fusable_weight(first) if isinstance(first, nn.Linear) else None
        if not (is_alike and getattr(edge_weight, "ndim", 1) == 1):
            weight = None  # broadcasting may yet change the width
        adjacency = graph_for(graph, feat, weight)
        own = destinations(adjacency, feat, None if own is None else own.to(feat.dtype))
        matrix, scales = message_matrix(adjacency, _NORMS[self._aggregator_type], feat, edge_weight)
        # Reading a number on a GPU would wait for it.
        is_number = gain.is_cpu and can_read(gain) and not (needs_grad(gain) or needs_single_hops())
        terms, feat = Terms(first=1, shift=float(gain) if is_number else gain), spared(feat, gain)
        if weight is not None and isinstance(first, nn.Linear):
            out = filter_bank(matrix, terms, feat, weight, first.bias, second, own)
            return _through(rest, out)
        if scales is not None or not is_alike:
            kept = gain * (feat[: matrix.rows] if own is None else own)
            out = add_broadcast("the destinations' feat", kept, sum_messages(matrix, feat, scales))
        elif own is None and matrix.pattern.is_square:
            out = propagate(matrix, feat, nn.functional.pad(gain, (0, 1), value=1.0))
        else:
            (out,) = terms.of(matrix, spared(feat, matrix.value), own)
        return _through([first, second, *rest], out)


def _steps(function: Activation, activation: Activation) -> list[Activation]:
    """Opens a Sequential that narrows its input, so that the hop can run at the narrower width."""
    if isinstance(function, nn.Sequential) and is_plain(function, nn.Sequential) and len(function):
        first, widths = function[0], [f.out_features for f in function if isinstance(f, nn.Linear)]
        if isinstance(first, nn.Linear) and first.in_features > max(widths):
            return [*function, activation]
    return [function, activation]


def _through(steps: list[Activation], feat: Tensor) -> Tensor:
    for step in steps:
        feat = as_function(step)(feat)
    return feat
