"""Many graphs as one, whose spectrum is the union of theirs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_tensor
from ..graph import Adjacency, Edges, adjacency_of, is_dgl_graph, read_edges

# One graph, or a list, data set or loader of them, each alone or in a tuple with its labels.
Graphs = Any
EdgeWeights = Tensor | Sequence[Tensor] | None


def _is_collection(graphs: Graphs) -> bool:
    if is_dgl_graph(graphs) or hasattr(graphs, "shape") or isinstance(graphs, str | Mapping):
        return False
    return isinstance(graphs, Iterable) or hasattr(graphs, "__getitem__")


def _edges_of(item: Any, index: int, graphs: Graphs) -> Edges:
    if isinstance(item, tuple | list) and item:
        item = next(filter(is_dgl_graph, item), item[0])
    where = f"item {index} of the {type(graphs).__name__}"
    try:
        edges = read_edges(item)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} (at {where})") from error
    if edges.kind != "graph":
        raise ValueError(f"graph must have one node set, got a {edges.kind} at {where}")
    return edges


def joined(
    graphs: Graphs, edge_weight: EdgeWeights = None, num_nodes: int | None = None
) -> tuple[Adjacency, Tensor | None]:
    """The graphs side by side, and their edge weights, given as one tensor or one for each."""
    if not _is_collection(graphs):
        if edge_weight is not None:
            check_tensor("edge_weight", edge_weight)
        return adjacency_of(graphs, num_nodes), edge_weight  # type: ignore[return-value]
    if num_nodes is not None:
        raise ValueError(f"num_nodes must be None for several graphs, got {num_nodes!r}")
    # A loader that shuffles would use up the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        parts = [_edges_of(item, index, graphs) for index, item in enumerate(graphs)]
    if not parts:
        raise ValueError(
            f"graph must hold at least one graph, got an empty {type(graphs).__name__}"
        )
    if edge_weight is not None and not isinstance(edge_weight, Tensor):
        edge_weight = _joined_weights(edge_weight, parts)
    return Adjacency(_side_by_side(parts)), edge_weight


def _joined_weights(weights: Sequence[Tensor], parts: list[Edges]) -> Tensor:
    if len(weights) != len(parts):
        raise ValueError(
            f"edge_weight must hold a tensor for each of {len(parts)} graphs, got {len(weights)}"
        )
    for index, (weight, part) in enumerate(zip(weights, parts, strict=True)):
        check_tensor(
            f"edge_weight[{index}]", weight, (len(part.src), 1)[: getattr(weight, "ndim", 1)]
        )
    return torch.cat([weight.flatten().to(weights[0].device) for weight in weights])


def _side_by_side(parts: list[Edges]) -> Edges:
    device, nodes, ends = parts[0].src.device, 0, []
    for part in parts:
        ends.append(torch.stack([part.src, part.dst]).to(device, torch.int64) + nodes)
        nodes += part.num_dst
    weight = None
    if any(part.weight is not None for part in parts):
        values = (torch.ones_like(p.src) if p.weight is None else p.weight for p in parts)
        weight = torch.cat([value.detach().to(device, torch.float64) for value in values])
    src, dst = torch.cat(ends, 1)
    return Edges(src, dst, nodes, nodes, weight)
