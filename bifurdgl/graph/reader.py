"""The only reader of users' graphs: DGL graphs, sparse matrices and `edge_index` tensors."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_int, check_tensor
from ..runtime import private
from ..runtime.modes import (
    OLD_COMPILER,
    as_literal,
    can_read,
    is_compiling,
    is_tracing,
    lasting_tensors,
)
from .adjacency import Adjacency, Edges
from .matrix import check_compressed, check_ids, check_size

# A DGLGraph, an Adjacency, a SciPy or torch sparse matrix whose rows are the sources, or a (2, E)
# integer tensor of sources and destinations.
Graph = Any
# Graphs of two kinds can share an index object, as a block and `dgl.block_to_graph` of it do.
_ATTRIBUTES = {kind: f"_bifurdgl_{kind}" for kind in ("graph", "block", "bipartite")}


def is_dgl_graph(graph: Graph) -> bool:
    # By name, so that DGL is never imported here.
    return hasattr(type(graph), "is_block")


def adjacency_of(graph: Graph, num_nodes: int | None = None) -> Adjacency:
    """The graph's Adjacency, kept for a DGL graph. `num_nodes` sizes an `edge_index` only."""
    if isinstance(graph, Adjacency):
        return graph
    if OLD_COMPILER and is_compiling():
        return torch.compiler.disable(adjacency_of)(graph, num_nodes)
    if is_dgl_graph(graph):
        if is_compiling() and is_tracing():
            _read_before_export(graph)
        known = getattr(graph._graph, _ATTRIBUTES[_kind(graph)], None)
        if known is not None:
            return known
    elif isinstance(graph, Tensor) and is_tracing():
        if graph.layout != torch.strided:
            raise TypeError(
                "graph must be an edge_index or prepared beforehand to be traced, got a sparse "
                "tensor; call bifurdgl.prepare(graph) outside the trace"
            )
        return Adjacency(_read_edge_index(as_literal(graph), num_nodes), traced=True)
    # Reading a graph looks at values and addresses, which a compiler cannot trace.
    build = torch.compiler.disable(_new_adjacency) if is_compiling() else _new_adjacency
    return build(graph, num_nodes)


@private.constant_when_compiled
def _read_before_export(graph: Graph) -> None:
    """A strict export cannot step outside its trace, but runs this as it stands."""
    adjacency_of(graph)


def _new_adjacency(graph: Graph, num_nodes: int | None) -> Adjacency:
    with lasting_tensors():
        adjacency = Adjacency(_read(graph, num_nodes))
    if is_dgl_graph(graph):
        # DGL swaps this index object whenever the structure changes, and never copies or pickles
        # its attributes, so nothing that hangs on it can go stale.
        setattr(graph._graph, _ATTRIBUTES[_kind(graph)], adjacency)
    return adjacency


def read_edges(graph: Graph, num_nodes: int | None = None) -> Edges:
    """The graph's edges, with every id checked."""
    with lasting_tensors():
        edges = graph.edges() if isinstance(graph, Adjacency) else _read(graph, num_nodes)
        check_ids(*edges[:4])
    return edges


def _read(graph: Graph, num_nodes: int | None) -> Edges:
    scipy_sparse = sys.modules.get("scipy.sparse")
    if is_dgl_graph(graph):
        edges = _read_dgl(graph)
    elif scipy_sparse and scipy_sparse.issparse(graph):
        edges = _read_scipy(graph)
    elif isinstance(graph, Tensor) and graph.layout != torch.strided:
        edges = _read_torch_sparse(graph)
    elif isinstance(graph, Tensor):
        edge_index = private.outside_transforms(graph)
        if edge_index is None:
            raise ValueError("graph must be the same for every sample of vmap, got a batch")
        edges = _read_edge_index(edge_index, num_nodes)
    else:
        is_distributed = hasattr(type(graph), "local_partition")
        raise TypeError(
            "graph must be a DGLGraph, an Adjacency, a SciPy or torch sparse matrix, "
            f"or a (2, E) edge_index tensor, got {type(graph).__name__}"
            + "; pass its sampled blocks, or its local_partition"
            * is_distributed
        )
    check_size("graph", max(edges.num_src, edges.num_dst), edges.src.shape[0])
    return edges


def _kind(graph: Any) -> str:
    src_type, _, dst_type = graph.canonical_etypes[0]
    return "bipartite" if src_type != dst_type else "block" if graph.is_block else "graph"


def _read_dgl(graph: Any) -> Edges:
    if len(graph.canonical_etypes) != 1:
        raise ValueError(
            f"graph must have one edge type, got {len(graph.canonical_etypes)}; pass graph[etype], "
            "or wrap one layer for each type in dgl.nn.HeteroGraphConv"
        )
    src_type, _, dst_type = graph.canonical_etypes[0]
    index = graph._graph
    try:
        src, dst, _ = index.edges(0, "eid")
    except sys.modules["dgl"].DGLError:  # restricted to formats other than COO
        src, dst = graph.formats(["coo", "csr", "csc"]).edges()
    src_id, dst_id = graph.get_ntype_id_from_src(src_type), graph.get_ntype_id_from_dst(dst_type)
    kind = _kind(graph)
    if kind == "graph" and src_id != dst_id:  # two node sets that share a name
        kind = "bipartite"
    return Edges(src, dst, index.num_nodes(src_id), index.num_nodes(dst_id), None, kind)


def leads_with_destinations(graph: Graph, adjacency: Adjacency) -> bool:
    """Whether the destinations are the first sources, as a block's are unless its ids say not."""
    if adjacency.kind != "block" or adjacency.num_dst > adjacency.num_src:
        return adjacency.kind == "graph"
    # Only now, as the layers that never ask would pay for it with each new block.
    if adjacency.ids_agree is None and is_dgl_graph(graph) and not is_compiling():
        with lasting_tensors():
            name = sys.modules["dgl"].NID
            src, dst = graph.srcdata.get(name), graph.dstdata.get(name)
            if isinstance(src, Tensor) and isinstance(dst, Tensor) and can_read(src):
                adjacency.ids_agree = bool((src[: len(dst)] == dst).all())
    return adjacency.ids_agree is not False


def _read_scipy(matrix: Any) -> Edges:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise TypeError(
            f"graph must be a real matrix, got shape {matrix.shape} and dtype {matrix.dtype}"
        )
    check_size("graph", max(matrix.shape), 0)
    try:
        # SciPy converts in native code that trusts its indices.
        if hasattr(matrix, "check_format"):
            matrix = matrix.copy()
            matrix.check_format(full_check=True)
            if np.any(matrix.indptr[1:] < matrix.indptr[:-1]):
                raise ValueError("indptr must never fall")
        entries = matrix.tocoo(copy=True)
    except ValueError as error:
        raise ValueError(f"graph must be a valid sparse matrix, but {error}") from error
    src, dst = (torch.from_numpy(ids.astype(np.int64)) for ids in (entries.row, entries.col))
    edges = _matrix_edges(src, dst, torch.from_numpy(entries.data.astype(np.float64)), matrix.shape)
    if edges.weight is None or not (edges.weight < 0).any():
        return edges
    # Repeated entries of both signs would count in the degrees for more than their sum does.
    _, first, group = np.unique(src * matrix.shape[1] + dst, return_index=True, return_inverse=True)
    weight = np.zeros(len(src))
    weight[first] = np.bincount(group, edges.weight.numpy())
    return edges._replace(weight=torch.from_numpy(weight))


def _read_torch_sparse(matrix: Tensor) -> Edges:
    if matrix.dim() != 2 or matrix.dense_dim() or matrix.is_complex():
        raise TypeError(
            f"graph must be a real matrix, got shape {tuple(matrix.shape)} and dtype {matrix.dtype}"
        )
    check_size("graph", max(matrix.shape), 0)
    try:
        _check_invariants(matrix.detach())
    except RuntimeError as error:
        raise ValueError(f"graph must be a valid sparse matrix, but {error}") from error
    entries = matrix.to_sparse_coo().coalesce()
    src, dst = entries.indices()
    return _matrix_edges(src, dst, entries.values().to(torch.float64, copy=True), matrix.shape)


def _check_invariants(matrix: Tensor) -> None:
    """Torch does not check a sparse tensor's indices unless asked to."""
    if matrix.layout == torch.sparse_coo:
        torch.sparse_coo_tensor(
            *private.stored_entries(matrix), matrix.shape, check_invariants=True
        )
        return
    if matrix.layout == torch.sparse_csr:
        pointers, indices = matrix.crow_indices(), matrix.col_indices()
    elif matrix.layout == torch.sparse_csc:
        pointers, indices = matrix.ccol_indices(), matrix.row_indices()
    else:
        raise TypeError(f"graph must have a COO, CSR or CSC layout, got {matrix.layout}")
    groups, members = matrix.shape if matrix.layout == torch.sparse_csr else matrix.shape[::-1]
    # Torch's own check would also refuse unsorted rows, which are fine here.
    check_compressed("graph", pointers, indices, members)
    if pointers.shape[0] != groups + 1 or matrix.values().shape != indices.shape:
        raise RuntimeError(f"its arrays do not fit its shape {tuple(matrix.shape)}")


def _matrix_edges(src: Tensor, dst: Tensor, values: Tensor, shape: tuple[int, ...]) -> Edges:
    if not src.shape == dst.shape == values.shape:
        raise ValueError(
            "graph must have as many rows and columns as values, "
            f"got {len(src)}, {len(dst)} and {len(values)}"
        )
    weighted = values.requires_grad or bool((values != 1).any())
    kind = "graph" if shape[0] == shape[1] else "bipartite"
    return Edges(src, dst, shape[0], shape[1], values if weighted else None, kind)


def _read_edge_index(edge_index: Tensor, num_nodes: int | None) -> Edges:
    check_tensor("graph, as an edge_index,", edge_index, (2, None), (torch.int64, torch.int32))
    if num_nodes is None:
        num_nodes = int(edge_index.max()) + 1 if edge_index.numel() else 0
    elif not is_tracing():  # where it may be a symbol
        num_nodes = check_int("num_nodes", num_nodes)
    return Edges(edge_index[0], edge_index[1], num_nodes, num_nodes)
