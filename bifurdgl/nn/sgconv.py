"""The drop-in for DGL's SGConv."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..graph import Adjacency, Graph
from ..ops.aggregate import graph_for
from ..ops.route import dense
from ..ops.terms import Terms
from ..runtime.modes import autocast_dtype, is_watched, lasting_tensors, needs_single_hops
from ..runtime.private import version_of, without_compiled_call
from .dropin import NeedsInEdges, as_count, as_floating, fusable_weight, square_matrix
from .filter_bank import filter_bank, propagate


class SGConv(NeedsInEdges):
    """fc(norm(Sᵏ X)), with S = Din^-½ · adjacency · Din^-½.

    With `cached`, Sᵏ X is reused while the layer gets the same graph, features and edge weights,
    and they are unchanged and need no gradient.

    Example:
        >>> conv = SGConv(16, 8, k=2)
        >>> h = conv(graph, feat)  # (N, 16) to (N, 8)
    """

    def __init__(
        self,
        in_feats: int,
        out_feats: int,
        k: int = 1,
        cached: bool = False,
        bias: bool = True,
        norm: Callable[[Tensor], Tensor] | None = None,
        allow_zero_in_degree: bool = False,
    ) -> None:
        super().__init__(allow_zero_in_degree)
        self.fc = nn.Linear(in_feats, out_feats, bias=bias)
        self._k, self._cached, self.norm = as_count("k", k), cached, norm
        self._cached_h: Tensor | None = None
        self._cached_for: tuple[list[weakref.ref[Any]], list[object]] = [], []
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.fc.weight)
        if self.fc.bias is not None:
            nn.init.zeros_(self.fc.bias)

    def forward(self, graph: Graph, feat: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """`feat` is (N, ..., in), and `edge_weight` (E,) and positive."""
        fc, norm, feat = self.fc, self.norm, as_floating(feat, self)
        weight = fusable_weight(fc)
        adjacency = graph_for(graph, feat, weight if norm is None else None)
        self._check_in_degrees(adjacency)
        if norm is None and weight is not None and self._k and not self._cached:
            matrix = square_matrix(adjacency, feat, edge_weight)
            return filter_bank(matrix, Terms(self._k, self._k), feat, weight, fc.bias)
        smooth = self._remembered if self._cached else self._smoothed
        feat = smooth(adjacency, feat, edge_weight)
        if isinstance(norm, nn.Module):  # it may learn, or differ in training, so is never cached
            feat = norm(feat.clone() if feat is self._cached_h else feat)
        return fc(feat) if weight is None else dense(feat, weight, fc.bias)

    def _smoothed(self, adjacency: Adjacency, feat: Tensor, edge_weight: Tensor | None) -> Tensor:
        if self._k:
            matrix = square_matrix(adjacency, feat, edge_weight)
            feat = propagate(matrix, feat, (0,) * self._k + (1,))
        else:
            feat = feat.clone()
        return feat if self.norm is None or isinstance(self.norm, nn.Module) else self.norm(feat)

    def _remembered(self, adjacency: Adjacency, feat: Tensor, edge_weight: Tensor | None) -> Tensor:
        tensors = [t for t in (feat, edge_weight, adjacency.weight) if isinstance(t, Tensor)]
        if is_watched() or needs_single_hops() or any(t.requires_grad for t in tensors):
            return self._smoothed(adjacency, feat, edge_weight)
        inputs, cached = [adjacency, *tensors], self._cached_h

        def state(result: Tensor) -> list[object]:
            # The cached result is checked too, as a hook may have written to it.
            stamps = [
                (version_of(t), t.data_ptr(), t.shape, t.stride()) for t in (*tensors, result)
            ]
            return [self._k, self.norm, autocast_dtype(feat), *stamps]

        known, known_state = self._cached_for
        if (
            cached is None
            or state(cached) != known_state
            or any(ref() is not given for ref, given in zip(known, inputs, strict=True))
        ):
            with lasting_tensors(), torch.enable_grad():
                cached = self._smoothed(adjacency, feat, edge_weight)
            if not cached.requires_grad:  # it needs a gradient if `norm` uses a parameter
                self._cached_h = cached
                self._cached_for = [*map(weakref.ref, inputs)], state(cached)
        return cached

    def __getstate__(self) -> dict[str, Any]:
        return without_compiled_call({**self.__dict__, "_cached_h": None, "_cached_for": ([], [])})
