"""The drop-in for DGL's GCN2Conv."""

import math

import torch
from torch import Tensor, nn

from ..activations import Activation
from ..checks import check_int, check_number, check_tensor
from ..graph import Graph
from ..ops.aggregate import graph_for
from ..ops.hop import hop
from ..ops.route import as_matrix, dense, for_product
from ..runtime import native
from .dropin import NeedsInEdges, as_floating, spared, square_matrix


class GCN2Conv(NeedsInEdges):
    """φ((1 − β)(P + R) + β (P W₁ + R W₂) + b), with P = (1 − α) S X and R = α X₀.

    S = Din^-½ · adjacency · Din^-½ and β = ln(lambda_ / layer + 1), where `layer` counts from 1.
    W₂ is W₁ unless `project_initial_features` is False.
    """

    def __init__(
        self,
        in_feats: int,
        layer: int,
        alpha: float = 0.1,
        lambda_: float = 1,
        project_initial_features: bool = True,
        allow_zero_in_degree: bool = False,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        super().__init__(allow_zero_in_degree)
        width = self._in_feats = check_int("in_feats", in_feats)
        self.alpha = check_number("alpha", alpha)
        self.beta = math.log(check_number("lambda_", lambda_) / check_int("layer", layer, 1) + 1)
        self._project_initial_features = project_initial_features
        self._bias, self._activation = bias, activation
        self.weight1 = nn.Parameter(torch.empty(width, width))
        self.weight2: Tensor | None
        self.bias: Tensor | None
        second = None if project_initial_features else nn.Parameter(torch.empty(width, width))
        self.register_parameter("weight2", second)
        self.register_parameter("bias", nn.Parameter(torch.empty(width)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.weight1, self.weight2):
            if weight is not None:
                nn.init.normal_(weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, graph: Graph, feat: Tensor, feat_0: Tensor, edge_weight: Tensor | None = None
    ) -> Tensor:
        """`feat` and the first N rows of `feat_0` are (N, ..., in); `edge_weight` is (E,), > 0."""
        first, second, alpha = self.weight1, self.weight2, self.alpha
        feat, feat_0 = as_floating(feat, self), as_floating(feat_0, self)
        adjacency = graph_for(graph, feat, first)
        self._check_in_degrees(adjacency)
        feat = for_product(feat)
        matrix, shape = square_matrix(adjacency, feat, edge_weight), feat.shape
        feat_0 = _fitted(feat_0, feat)
        rows = as_matrix(spared(feat, matrix))
        weight = self._with_identity(first)
        if second is None:
            mixed = hop(matrix, rows, 1 - alpha, (as_matrix(feat_0), alpha))
            mixed = mixed if len(shape) == 2 else mixed.view(shape)
        else:
            mixed = torch.cat([hop(matrix, rows, 1 - alpha).view(shape), feat_0], -1)
            weight = torch.cat([weight, alpha * self._with_identity(second)])
        return dense(mixed, weight, self.bias, self._activation)

    def _with_identity(self, weight: Tensor) -> Tensor:
        """(1 − β) I + β W, in single precision at least, as 1 − β would swallow a small β W."""
        real = native.real_dtype(weight.dtype)
        identity = torch.eye(self._in_feats, dtype=real, device=weight.device)
        return identity.lerp(weight.to(real), self.beta)

    def extra_repr(self) -> str:
        return f"in={self._in_feats}, alpha={self.alpha}, beta={self.beta}"


def _fitted(feat_0: Tensor, feat: Tensor) -> Tensor:
    check_tensor("feat_0", feat_0, device=feat.device)
    if feat_0.shape != feat.shape:
        try:
            feat_0 = feat_0[: feat.shape[0]].expand(feat.shape)
        except (IndexError, RuntimeError) as error:
            raise ValueError(
                f"feat_0 must have feat's shape {tuple(feat.shape)}, or more rows, "
                f"got {tuple(feat_0.shape)}"
            ) from error
    return feat_0.to(feat.dtype)
