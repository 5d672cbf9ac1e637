"""What GraphConv, SAGEConv and GINConv share: pairs of features, and weights on the messages."""

import math

import torch
from torch import Tensor, nn

from ..checks import check_tensor
from ..graph import Adjacency, Matrix
from ..ops.aggregate import Features
from ..ops.hop import hop
from ..ops.normalize import normalized, reweighted
from .dropin import as_floating, dgl_error, spared


def split_pair(feat: Features, layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The sources' features, and the destinations' if they are given."""
    if not isinstance(feat, tuple):
        return as_floating(feat, layer), None
    if len(feat) < 2:
        raise ValueError(f"feat must be a tensor or a pair of them, got {len(feat)} items")
    sources, own = as_floating(feat[0], layer), as_floating(feat[1], layer)
    check_tensor("the destinations' feat", own, device=getattr(sources, "device", None))
    return sources, own


def destinations(adjacency: Adjacency, sources: Tensor, own: Tensor | None) -> Tensor | None:
    """`own`, with a row for each destination, or None for the first rows of `sources`."""
    rows = adjacency.num_dst
    if own is None:
        if adjacency.num_src == rows or (adjacency.kind == "block" and adjacency.num_src > rows):
            return None
        own = sources
    if own.dim() < sources.dim() or own.shape[0] == 1:  # as DGL's sum broadcasts it
        own = own[(None,) * (sources.dim() - own.dim())]
        own = own.expand(rows, *own.shape[1:]) if own.shape[0] == 1 else own
    if own.shape[0] != rows:
        raise ValueError(
            f"feat must be a pair whose second item has {rows} rows, one for each destination "
            f"node of graph, got {own.shape[0]}"
        )
    return own


def message_matrix(
    adjacency: Adjacency, norm: str, feat: Tensor, edge_weight: Tensor | None
) -> tuple[Matrix, Tensor | None]:
    """The normalised matrix times `edge_weight`, and None.

    Weights with channels do not fit in the matrix, so they come second, in its entries' order.
    """
    matrix = normalized(adjacency, norm, feat.dtype, feat.device)
    if edge_weight is None:
        return matrix, None
    check_tensor("edge_weight", edge_weight, device=feat.device)
    if edge_weight.shape[:1] != (adjacency.num_edges,):
        raise dgl_error(
            f"edge_weight must have shape ({adjacency.num_edges}, ...), "
            f"got {tuple(edge_weight.shape)}"
        )
    if edge_weight.dim() > feat.dim() or math.prod(edge_weight.shape[1:]) != 1:
        return matrix, adjacency.entries(feat.device).take(edge_weight)
    return reweighted(adjacency, matrix, edge_weight.flatten()), None


def sum_messages(matrix: Matrix, feat: Tensor, scales: Tensor | None) -> Tensor:
    """A · feat, with each entry's message times its row of `scales`, broadcast after axis 0."""
    if scales is None:
        return hop(matrix, spared(feat, matrix.value))
    value, scales = matrix.value, scales.to(feat.dtype)
    by_edge, by_row = matrix.pattern.halves()
    # Both steps are hops, whose sums, unlike a scatter's, come in a fixed order.
    messages = hop(Matrix(by_edge, value), feat)
    try:
        messages = (messages.movedim(0, -1) * scales.movedim(0, -1)).movedim(-1, 0)
    except RuntimeError as error:
        raise dgl_error(
            f"edge_weight's channels must broadcast with {tuple(feat.shape[1:])}, "
            f"got {tuple(scales.shape[1:])}"
        ) from error
    return hop(Matrix(by_row, torch.ones_like(value)), messages)


def add_broadcast(name: str, addend: Tensor, total: Tensor) -> Tensor:
    try:
        return addend + total
    except RuntimeError as error:
        raise ValueError(
            f"{name} must broadcast with the aggregated features' shape {tuple(total.shape)}, "
            f"got {tuple(addend.shape)}"
        ) from error
