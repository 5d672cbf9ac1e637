"""What the drop-ins for DGL's layers share: DGL's errors, and its choice of matrix."""

import sys

import torch
from torch import Tensor, nn

from ..activations import is_plain
from ..checks import check_tensor
from ..graph import Adjacency, Matrix
from ..ops.aggregate import SUBGRAPH_ADVICE
from ..ops.normalize import normalized
from ..ops.route import aggregates_first
from ..runtime.modes import can_read
from ..runtime.private import assert_in_graph

_NO_IN_EDGES = (
    "graph must give every node an in-edge, got 0-in-degree nodes, which would aggregate zero; "
    "use dgl.add_self_loop(graph), or pass allow_zero_in_degree=True"
)


def dgl_error(message: str) -> Exception:
    """A DGLError for a program that has imported DGL, and so could catch one; else a ValueError."""
    return getattr(sys.modules.get("dgl"), "DGLError", ValueError)(message)


class NeedsInEdges(nn.Module):
    """A layer that refuses a graph in which some node would receive no message."""

    def __init__(self, allow_zero_in_degree: bool) -> None:
        super().__init__()
        self._allow_zero_in_degree = allow_zero_in_degree

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        self._allow_zero_in_degree = set_value

    def _check_in_degrees(self, adjacency: Adjacency) -> None:
        if self._allow_zero_in_degree:
            return
        if adjacency.has_zero_in_degree:
            raise dgl_error(_NO_IN_EDGES)
        if adjacency.traced:
            rowptr = adjacency.entries(adjacency.device).pattern.rowptr
            assert_in_graph((rowptr[1:] > rowptr[:-1]).all(), _NO_IN_EDGES)


def as_floating(feat: Tensor, layer: nn.Module) -> Tensor:
    """Whole numbers, such as degrees, in the layer's dtype. DGL's scaling converts them too."""
    if not isinstance(feat, Tensor) or feat.is_floating_point() or feat.is_complex():
        return feat
    parameter = next(layer.parameters(), None)
    return feat.to(torch.get_default_dtype() if parameter is None else parameter.dtype)


def spared(
    feat: Tensor,
    matrix: Matrix,
    weight: Tensor | None = None,
    activation: object = None,
) -> Tensor:
    """`feat`, or a copy if backward would read it: DGL's layers let `h += conv(graph, h)` work.

    A leaf that is wider than the result is taken for the raw features, and is not worth a copy.
    """
    if not torch.is_grad_enabled():
        return feat
    if weight is None:
        is_read = matrix.value.requires_grad or activation is not None
    elif feat.is_leaf and feat.shape[-1] > weight.shape[-1]:
        is_read = False
    else:
        hops_first = aggregates_first(matrix, feat, weight.shape[-1])
        is_read = matrix.value.requires_grad or not hops_first
    return feat.clone() if is_read else feat


def square_matrix(
    adjacency: Adjacency, feat: Tensor, edge_weight: Tensor | None, unweighted_norm: str = "in"
) -> Matrix:
    """S for the layers other than GraphConv. `edge_weight` counts in in- and out-degrees."""
    if adjacency.kind != "graph":
        raise dgl_error(
            "graph must have one node set, got a block or a bipartite graph; use GraphConv, or "
            + SUBGRAPH_ADVICE
        )
    if edge_weight is None:
        return normalized(adjacency, unweighted_norm, feat.dtype, feat.device)
    check_tensor("edge_weight", edge_weight)
    if edge_weight.dim() != 1:
        raise dgl_error(
            f"edge_weight must have shape ({adjacency.num_edges}), got {tuple(edge_weight.shape)}"
        )
    if can_read(edge_weight) and edge_weight.numel():
        lowest = float(edge_weight.detach().min())
        if not lowest > 0:
            raise dgl_error(f"edge_weight must be positive, got {lowest}")
    return normalized(adjacency, "both", feat.dtype, feat.device, edge_weight)


def fusable_weight(linear: nn.Module) -> Tensor | None:
    """A Linear's (in, out) matrix, or None if it has hooks or was replaced, and must be called."""
    return linear.weight.T if is_plain(linear, torch.nn.Linear) else None  # type: ignore[return-value]
