"""A node classifier around a PolyStack."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import bases
from ..activations import Activation
from ..checks import check_choice, check_int, check_number, check_tensor
from ..graph import Graph, Matrix, adjacency_of
from ..ops.aggregate import SUBGRAPH_ADVICE, poly_aggregate
from ..ops.hop import hop
from ..ops.normalize import normalized
from ..ops.route import dropout
from .poly import InitialCoeffs, PolyConv, PolyStack

INPUT_LAYERS = ("conv", "linear", "relu")


class SparseFeatures:
    """A SciPy or torch sparse (N, F) matrix, read once for any number of calls on any device."""

    def __init__(self, matrix: Any) -> None:
        if getattr(matrix, "layout", None) == torch.strided or not hasattr(matrix, "shape"):
            raise TypeError(f"feat must be a sparse matrix here, got {type(matrix).__name__}")
        self.shape = tuple(matrix.shape)
        # X is a bipartite graph from nodes to features, so X W is one hop against its edges.
        self.adjacency = adjacency_of(matrix)

    def numel(self) -> int:
        """How many numbers are stored."""
        return self.adjacency.num_edges


class BlockFeatures(ABC):
    """Features (N, F) that come a block of rows at a time, as they may not fit in memory."""

    shape: tuple[int, ...]

    @abstractmethod
    def numel(self) -> int: ...

    @abstractmethod
    def blocks(self, device: torch.device) -> Iterator[tuple[slice, "Features"]]: ...


Features = Tensor | SparseFeatures | BlockFeatures


def project(feat: Features, weight: Tensor, rate: float = 0.0) -> Tensor:
    """dropout(X) W, for X (N, in) and W (in, out). A sparse X draws only for its stored values."""
    if isinstance(feat, Tensor) and feat.layout == torch.strided:
        check_tensor("feat", feat, (None, weight.shape[0]), device=weight.device)
        return dropout(feat, rate) @ weight
    if isinstance(feat, BlockFeatures):
        projected = weight.new_empty(feat.shape[0], weight.shape[1])
        for rows, block in feat.blocks(weight.device):
            projected[rows] = project(block, weight, rate)
        return projected
    if not isinstance(feat, SparseFeatures):
        feat = SparseFeatures(feat)
    if feat.shape[1] != weight.shape[0]:
        raise ValueError(f"feat must have shape (any, {weight.shape[0]}), got {feat.shape}")
    matrix = normalized(feat.adjacency, "none", weight.dtype, weight.device).transposed()
    if rate:
        matrix = Matrix(matrix.pattern, dropout(matrix.value, rate))
    return hop(matrix, weight)


class _InputConv(PolyConv):
    """A PolyConv on features that may be sparse, and whose filter may be a stack's shared one."""

    input_dropout = 0.0

    def forward(self, graph: Graph, feat: Any, edge_weight: Tensor | None = None) -> Tensor:
        projected = project(feat, self.weight, self.input_dropout * self.training)
        options: dict[str, Any] = {"norm": self.norm, "basis": self.basis, "bias": self.bias}
        options["channel_filter"] = self.channel_filter
        coeffs = self.coeffs.reshape((self.order + 1, -1) if self.channel_filter else -1)
        return poly_aggregate(
            graph, projected, coeffs, self.activation, edge_weight=edge_weight, **options
        )


class InputProjection(nn.Module):
    """dropout(X) W + b, then ReLU if asked, for dense or sparse X. `weight` is (in, out)."""

    def __init__(
        self, in_feats: int, out_feats: int, dropout: float, relu: bool, bias: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(in_feats, out_feats))
        self.bias = nn.Parameter(torch.empty(out_feats)) if bias else None
        self.input_dropout, self.relu = dropout, relu
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, graph: Graph, feat: Features, edge_weight: Tensor | None = None) -> Tensor:
        projected = project(feat, self.weight, self.input_dropout * self.training)
        if self.bias is not None:
            projected = projected + self.bias.to(projected.dtype)
        return projected.relu() if self.relu else projected


class PolyGNN(nn.Module):
    """`num_layers` of PolyStack's layers, then a linear head.

    `forward(graph, feat)` maps (N, in_feats) to logits (N, num_classes). `feat` is a dense tensor,
    a sparse matrix, or a `SparseFeatures`, which saves reading that matrix on every call.

    Args:
        input_layer: with "conv", the first of the layers takes the raw features, as in the paper's
            Poly(A)-sh (`share_filter=True`) and Poly(A)-pl. "linear" puts a projection in front of
            all of them, and "relu" a projection and a ReLU.
        input_bias: whether that projection has a bias.
        field: if true, the stack's field is its input times a learned matrix.
        dropout: after each graph layer.
        input_dropout, head_dropout: on the features, and before the head.
        signal_scale: multiplies the stack's input and divides its output. L sine layers saturate
            near √(3/L), so a scale in proportion to 1/√L makes them act alike at any depth.
        skip: this multiple of the stack's input is added to its output.
        The other arguments are PolyStack's. A first layer of "conv" takes only PolyConv's.

    Holds `first`, `stack` (None if `first` is the only layer), `field` (or None) and `head`.

    Example:
        >>> model = PolyGNN(1433, 64, 7, num_layers=2, order=2, dropout=0.5)
        >>> logits = model(graph, feat)
    """

    def __init__(
        self,
        in_feats: int,
        hidden_feats: int,
        num_classes: int,
        num_layers: int,
        order: int = 1,
        activation: Activation = "sin",
        *,
        input_layer: str = "conv",
        input_bias: bool = False,
        keep: float = 0.0,
        step: float = 1.0,
        channel_filter: bool = False,
        period: int | None = None,
        feature_norm: str | None = None,
        field: bool = False,
        share_filter: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        head_dropout: float = 0.0,
        signal_scale: float = 1.0,
        skip: float = 0.0,
        checkpoint: bool = False,
        bias: bool = False,
        norm: str = "both",
        basis: bases.Basis = "monomial",
        learn_filter: bool = True,
        coeffs: InitialCoeffs = None,
    ) -> None:
        super().__init__()
        sizes = check_int("in_feats", in_feats, 1), check_int("hidden_feats", hidden_feats, 1)
        check_choice("input_layer", input_layer, INPUT_LAYERS)
        self.dropout = check_number("dropout", dropout, 0, 1)
        input_dropout = check_number("input_dropout", input_dropout, 0, 1)
        self.head_dropout = check_number("head_dropout", head_dropout, 0, 1)
        self.signal_scale = check_number("signal_scale", signal_scale, 1e-12)
        self.skip = check_number("skip", skip)
        layer: dict[str, Any] = {"order": order, "activation": activation, "bias": bias}
        layer |= {"norm": norm, "basis": basis, "learn_filter": learn_filter, "coeffs": coeffs}
        layer["channel_filter"] = channel_filter

        self.first: _InputConv | InputProjection
        stacked = check_int("num_layers", num_layers, 1)
        if input_layer == "conv":
            self.first, stacked = _InputConv(*sizes, **layer), stacked - 1
            self.first.input_dropout = input_dropout
        else:
            self.first = InputProjection(*sizes, input_dropout, input_layer == "relu", input_bias)
        self.stack: PolyStack | None = None
        self.field: nn.Linear | None = None
        if stacked:
            layer |= {"share_filter": share_filter, "dropout": dropout, "checkpoint": checkpoint}
            layer |= {"keep": keep, "step": step, "period": period, "feature_norm": feature_norm}
            self.stack = PolyStack(hidden_feats, stacked, **layer)
            if field:
                self.field = nn.Linear(hidden_feats, hidden_feats, bias=False)
            if share_filter and learn_filter and input_layer == "conv":
                self.first.coeffs = self.stack.coeffs
        self.head = nn.Linear(hidden_feats, check_int("num_classes", num_classes, 1))

    def reset_parameters(self) -> None:
        for part in (self.first, self.stack, self.field, self.head):
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        graph: Graph,
        feat: Features,
        edge_weight: Tensor | None = None,
        *,
        all_layers: bool = False,
    ) -> Tensor:
        """With `all_layers`, the logits after each of the stack's layers: (L, N, classes)."""
        if all_layers and self.stack is None:
            raise ValueError("all_layers needs a model with a stack, got one with a single layer")
        hidden = self.first(graph, feat, edge_weight)
        if isinstance(self.first, PolyConv):
            hidden = dropout(hidden, self.dropout * self.training)
        if self.stack is not None:
            if hidden.shape[0] != feat.shape[0]:
                raise ValueError(
                    "graph must have one node set for a model of several layers, got "
                    f"{feat.shape[0]} sources and {hidden.shape[0]} destinations; {SUBGRAPH_ADVICE}"
                )
            scale = self.signal_scale
            start = hidden if scale == 1 else hidden * scale
            field = None if self.field is None else self.field(start)
            deep = self.stack(graph, start, edge_weight, field=field, all_layers=all_layers)
            deep = deep if scale == 1 else deep / scale
            hidden = deep.add(hidden, alpha=self.skip) if self.skip else deep
        return self.head(dropout(hidden, self.head_dropout * self.training))
