"""The drop-in for DGL's GCN2Conv."""

import math

import torch
from torch import Tensor, nn

from ..activations import Activation
from ..checks import check_tensor
from ..graph import Graph
from ..ops.aggregate import graph_for
from ..ops.route import for_product
from ..ops.terms import Terms
from ..runtime import native
from .dropin import NeedsInEdges, as_count, as_factor, as_floating, square_matrix, widened
from .filter_bank import filter_bank


class GCN2Conv(NeedsInEdges):
    """φ((1 − β)(P + R) + β (P W₁ + R W₂) + b), with P = (1 − α) S X and R = α X₀.

    S = Din^-½ · adjacency · Din^-½ and β = ln(lambda_ / layer + 1), where `layer` counts from 1.
    W₂ is W₁ unless `project_initial_features` is False.

    Example:
        >>> conv = GCN2Conv(16, layer=1, alpha=0.1)
        >>> h = conv(graph, feat, feat_0=feat)  # (N, 16) to (N, 16)
    """

    def __init__(
        self,
        in_feats: int,
        layer: int,
        alpha: float | Tensor = 0.1,
        lambda_: float = 1,
        project_initial_features: bool = True,
        allow_zero_in_degree: bool = False,
        bias: bool = True,
        activation: Activation = None,
    ) -> None:
        super().__init__(allow_zero_in_degree)
        width = self._in_feats = as_count("in_feats", in_feats)
        self.alpha = as_factor("alpha", alpha)
        strength, depth = float(as_factor("lambda_", lambda_)), float(as_factor("layer", layer))
        if not depth or strength / depth <= -1:
            raise ValueError(
                "layer must count from 1, and lambda_ / layer must be above -1, "
                f"got {layer} and lambda_={lambda_}"
            )
        self.beta = math.log(strength / depth + 1)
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
        feat = widened(widened(feat, feat_0, first), alpha, first)
        adjacency = graph_for(graph, feat, first)
        self._check_in_degrees(adjacency)
        feat = for_product(feat)
        matrix, feat_0 = square_matrix(adjacency, feat, edge_weight), _fitted(feat_0, feat)
        weight, terms = self._with_identity(first), Terms(first=1, scale=1 - alpha, shift=alpha)
        if second is not None:
            feat_0, terms = alpha * feat_0, Terms(scale=1 - alpha)
            weight = torch.cat([self._with_identity(second), weight])
        return filter_bank(matrix, terms, feat, weight, self.bias, self._activation, feat_0)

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
