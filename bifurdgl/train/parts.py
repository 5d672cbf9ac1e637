"""A graph cut into parts that are small enough to train on."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..checks import check_int, check_number
from ..datasets import Dataset
from ..graph import Adjacency, Graph
from ..graph.adjacency import Edges
from ..graph.reader import read_edges

# On a thin graph, such as a road, a margin would otherwise take thousands of hops to fill.
_MOST_HOPS = 16


class Part(NamedTuple):
    """One part of a graph, with its margin.

    Attributes:
        graph: the edges among `nodes`. Layers normalise them by the whole graph's degrees.
        nodes: the number that each of its nodes has in the whole graph.
        size: how many of the nodes are the part's own. They come first, and the rest are margin.

    Example:
        >>> logits = model(part.graph, feat[part.nodes])[: part.size]
        >>> loss = cross_entropy(logits, labels[part.nodes[: part.size]])
    """

    graph: Adjacency
    nodes: Tensor
    size: int


class Parts(torch.utils.data.Dataset[Part]):
    """Cuts a graph with METIS, so that each node belongs to one part and few edges are cut.

    A part's margin holds the nearest nodes that send messages towards it. They take part in the
    computation, so that the part's own nodes see their surroundings, but should carry no loss.

    Args:
        graph: a `datasets.Dataset`, or any graph that a layer takes.
        batch_nodes: about how many nodes each part owns.
        margin: the margin has at most this many nodes for each of the part's own.

    Example:
        >>> parts = train.Parts(graph, batch_nodes=2500)
        >>> loader = torch.utils.data.DataLoader(parts, batch_size=None, shuffle=True)
    """

    def __init__(self, graph: Dataset | Graph, batch_nodes: int, margin: float = 0.5) -> None:
        check_int("batch_nodes", batch_nodes, 1)
        check_number("margin", margin, 0)
        outgoing = graph.adjacency if isinstance(graph, Dataset) else _as_csr(graph)
        self.num_nodes: int = outgoing.shape[0]
        self._incoming = outgoing.T.tocsr()
        self._is_weighted = bool((outgoing.data != 1).any())
        self._out_degrees = abs(outgoing) @ np.ones(self.num_nodes)
        self.own_nodes = _cut(outgoing, math.ceil(self.num_nodes / batch_nodes))
        self._margins = [self._margin(own, int(margin * len(own))) for own in self.own_nodes]
        self.most_nodes = max(map(len, self.own_nodes)) + max(map(len, self._margins))

    def __len__(self) -> int:
        return len(self.own_nodes)

    def __getitem__(self, index: int) -> Part:
        """Builds the part anew, so that between steps only the nodes' numbers take memory."""
        own = self.own_nodes[index]
        nodes = np.concatenate([own, self._margins[index]])
        rows, count, order = self._incoming[nodes].tocoo(), len(nodes), np.argsort(nodes)
        sources = order[np.searchsorted(nodes[order], rows.col).clip(max=count - 1)]
        kept, sizes = nodes[sources] == rows.col, np.abs(rows.data)
        sources, targets = sources[kept], rows.row[kept]
        weight = torch.from_numpy(rows.data[kept]).double() if self._is_weighted else None
        edges = Edges(torch.from_numpy(sources), torch.from_numpy(targets), count, count, weight)
        graph = Adjacency(edges)
        cut_in = np.bincount(rows.row[~kept], sizes[~kept], count)
        cut_out = (self._out_degrees[nodes] - np.bincount(sources, sizes[kept], count)).clip(0)
        graph.cut_degrees = torch.from_numpy(np.stack([cut_in, cut_out]))
        graph.has_zero_in_degree = not np.bincount(rows.row, sizes, count).all()
        return Part(graph, torch.from_numpy(nodes).long(), len(own))

    def holding(self, nodes: np.ndarray) -> list[int]:
        """The parts that own any of `nodes`."""
        is_given = np.zeros(self.num_nodes, bool)
        is_given[nodes] = True
        return [index for index, own in enumerate(self.own_nodes) if is_given[own].any()]

    def _margin(self, own: np.ndarray, room: int) -> np.ndarray:
        """Ring by ring. Of a ring that does not fit, the nodes with the most edges inwards."""
        nodes = ring = own
        for _ in range(_MOST_HOPS):
            if not (room and len(ring)):
                break
            ring, links = np.unique(self._incoming[ring].indices, return_counts=True)
            is_new = ~np.isin(ring, nodes, assume_unique=True)
            ring = ring[is_new][np.argsort(-links[is_new], kind="stable")[:room]]
            nodes, room = np.concatenate([nodes, ring]), room - len(ring)
        return np.sort(nodes[len(own) :])


def _as_csr(graph: Graph) -> sparse.csr_matrix:
    src, dst, num_src, num_dst, weight, kind = read_edges(graph)
    if kind != "graph" or not num_src:
        raise ValueError(
            f"graph must have one node set, with at least one node, got {num_src} sources and "
            f"{num_dst} destinations ({kind})"
        )
    values = np.ones(len(src), np.float32) if weight is None else weight.numpy(force=True)
    ends = src.numpy(force=True), dst.numpy(force=True)
    return sparse.csr_matrix((values, ends), (num_src, num_src))


def _cut(adjacency: sparse.csr_matrix, count: int) -> list[np.ndarray]:
    """The sorted nodes of each of about `count` parts."""
    import pymetis

    # METIS takes an undirected graph without loops, and does not check that it got one.
    upper = adjacency.astype(bool)
    upper = sparse.triu(upper + upper.T, 1, "csr")
    linked = upper + upper.T
    arrays = (array.astype(pymetis.zero_copy_dtype()) for array in (linked.indptr, linked.indices))
    graph = pymetis.CSRAdjacency(*arrays)
    del upper, linked
    owners = np.asarray(pymetis.part_graph(count, graph).vertex_part)
    nodes = np.argsort(owners, kind="stable").astype(np.int32)
    return [own for own in np.split(nodes, np.bincount(owners).cumsum()) if len(own)]
