"""What the drop-ins for DGL's layers share: DGL's errors, and its choice of matrix."""

import contextlib
import importlib
import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..activations import is_plain
from ..checks import check_int, check_number, check_tensor
from ..graph import Adjacency, Graph, Matrix, is_dgl_graph
from ..ops.aggregate import SUBGRAPH_ADVICE
from ..ops.normalize import normalized
from ..runtime.modes import can_read, needs_grad
from ..runtime.private import assert_in_graph

_NO_IN_EDGES = (
    "graph must give every node an in-edge, got 0-in-degree nodes, which would aggregate zero; "
    "use dgl.add_self_loop(graph), or pass allow_zero_in_degree=True"
)


def dgl_error(message: str) -> Exception:
    """A DGLError for a program that has imported DGL, and so could catch one; else a ValueError."""
    return getattr(sys.modules.get("dgl"), "DGLError", ValueError)(message)


def dgl_layer(name: str, *graphs: Graph) -> Any:
    """DGL's own class, for an aggregator that the kernels lack."""
    for graph in graphs:
        if not is_dgl_graph(graph):
            raise TypeError(
                f"graph must be a DGLGraph for this aggregator_type of {name}, which runs DGL's "
                f"code, got {type(graph).__name__}"
            )
    return getattr(importlib.import_module("dgl.nn"), name)


def as_count(name: str, value: Any, minimum: int = 0) -> int:
    """An integer in any form that torch's layers take, such as `labels.max() + 1`."""
    with contextlib.suppress(TypeError):
        value = operator.index(value)
    return check_int(name, value, minimum)


def as_factor(name: str, value: Any) -> Tensor | float:
    """A tensor, which may be learned or hold one factor for each channel, or else a float."""
    if isinstance(value, Tensor):
        return value
    is_scalar = isinstance(value, bool) or getattr(value, "shape", None) == ()
    return check_number(name, float(value) if is_scalar else value)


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
    """`feat` as a dense tensor. Integers and booleans get the layer's dtype, as DGL takes them."""
    if not isinstance(feat, Tensor):
        return feat
    feat = feat if feat.layout == torch.strided else feat.to_dense()
    if feat.is_floating_point() or feat.is_complex():
        return feat
    parameter = next(layer.parameters(), None)
    return feat.to(torch.get_default_dtype() if parameter is None else parameter.dtype)


def widened(feat: Tensor, partner: object, weight: Tensor | None) -> Tensor:
    """`feat` in the weight's dtype, if DGL would promote it to that by adding `partner`."""
    if weight is None or not (isinstance(feat, Tensor) and isinstance(partner, Tensor)):
        return feat
    reaches = feat.dtype != weight.dtype == torch.promote_types(feat.dtype, partner.dtype)
    return feat.to(weight.dtype) if reaches else feat


def spared(feat: Tensor, factor: Tensor) -> Tensor:
    """A copy of `feat` if `factor`'s gradient needs it, so `h += conv(g, h)` works as in DGL."""
    return feat.clone() if needs_grad(factor) else feat


def spared_for_product(feat: Tensor, weight: Tensor) -> Tensor:
    """`spared` for feat @ weight. A leaf wider than the result is raw input, too big to copy."""
    is_raw = feat.is_leaf and feat.shape[-1] > weight.shape[-1]
    return feat if is_raw or not torch.is_grad_enabled() else feat.clone()


def square_matrix(
    adjacency: Adjacency, feat: Tensor, edge_weight: Tensor | None, unweighted_norm: str = "in"
) -> Matrix:
    """The matrix S of the layers that refuse blocks. With `edge_weight`, degrees are weighted."""
    if adjacency.kind != "graph":
        raise dgl_error(
            "graph must have one node set, got a block or a bipartite graph; use GraphConv, "
            "SAGEConv or GINConv, or " + SUBGRAPH_ADVICE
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


def is_active(dropout: nn.Dropout) -> bool:
    """Whether it drops anything, or has hooks or was replaced, and so must be called."""
    return not is_plain(dropout, nn.Dropout) or bool(dropout.training and dropout.p)


def fusable_weight(linear: nn.Module) -> Tensor | None:
    """A Linear's (in, out) matrix, or None if it has hooks or was replaced, and must be called."""
    return linear.weight.T if is_plain(linear, torch.nn.Linear) else None  # type: ignore[return-value]
