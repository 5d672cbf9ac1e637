"""From a graph to its normalised matrix A, where A[v, u] weighs the edges u → v."""

import torch
from torch import Tensor

from ..checks import FLOAT_DTYPES, check_choice, check_tensor
from ..graph import Adjacency, Graph, Matrix, Pattern, adjacency_of
from ..graph.reader import leads_with_destinations
from ..runtime import native
from ..runtime.modes import (
    OLD_COMPILER,
    as_literal,
    is_compiling,
    lasting_tensors,
    refuses_lasting_tensors,
)
from .hop import edge_dot, hop

NORMS = ("both", "right", "left", "none")
# The powers of the destination's and the source's degree that divide an edge.
# "in" is "both" with in-degrees on either side, as DGL's SGConv, TAGConv and others have it.
_POWERS = {"both": (0.5, 0.5), "right": (1, 0), "left": (0, 1), "none": (0, 0), "in": (0.5, 0.5)}
# This one counts a loop at each destination in its degree, as SAGEConv's "gcn" has it.
_POWERS["looped"] = 1, 0


def prepare(
    graph: Graph,
    *,
    norm: str = "both",
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    num_nodes: int | None = None,
) -> Adjacency:
    """Build a graph's Adjacency ahead of time. It is accepted wherever a graph is.

    A DGL graph remembers its Adjacency anyway; other kinds of graph are read anew on every call
    unless prepared. `norm`, `dtype` and `device` say which matrix to build now; any other is built
    on first use. `num_nodes` sizes an `edge_index` whose last nodes have no edges.

    Example:
        >>> graph = prepare(torch.tensor([[0, 1], [1, 2]]), num_nodes=4)  # 0 → 1 and 1 → 2
        >>> bifurdgl.poly_aggregate(graph, torch.ones(4), [0, 1])
        tensor([0., 1., 1., 0.])
    """
    check_choice("norm", norm, NORMS)
    check_choice("dtype", dtype, FLOAT_DTYPES)
    adjacency = adjacency_of(graph, num_nodes)
    if num_nodes not in (None, adjacency.num_src):
        raise ValueError(f"num_nodes must be graph's own {adjacency.num_src}, got {num_nodes!r}")
    if adjacency.weight is not None and adjacency.weight.requires_grad:
        raise ValueError(
            "graph must have constant values to be prepared, got ones that need a gradient; "
            "prepare its indices, and pass the values as edge_weight"
        )
    if not (adjacency.traced or is_compiling()):
        # An empty tensor resolves "cuda" to the indexed device that features will have.
        place = adjacency.device if device is None else torch.empty(0, device=device).device
        leads_with_destinations(graph, adjacency)  # while the graph is at hand
        adjacency.make_ready(place)
        normalized(adjacency, norm, dtype, place)
    return adjacency


def normalized(
    adjacency: Adjacency,
    norm: str,
    dtype: torch.dtype,
    device: torch.device,
    edge_weight: Tensor | None = None,
) -> Matrix:
    """A for features of `dtype`. Weights count in the degrees, by their absolute values."""
    if OLD_COMPILER and is_compiling():
        return torch.compiler.disable(normalized)(adjacency, norm, dtype, device, edge_weight)
    real, stored = native.real_dtype(dtype), adjacency.weight
    if edge_weight is None and (stored is None or not stored.requires_grad):
        key = norm, real, device
        if is_compiling() and not adjacency.traced:
            adjacency.entries(device)  # which makes them ready
        elif key not in adjacency.cache and not adjacency.traced:
            with lasting_tensors():
                adjacency.cache[key] = _constant(adjacency, norm, real, device)
        if (matrix := adjacency.cache.get(key)) is not None:
            return matrix.as_literal() if refuses_lasting_tensors() else matrix
    return _by_weighted_degrees(adjacency, norm, real, device, edge_weight)


def weighted(
    adjacency: Adjacency, real: torch.dtype, device: torch.device, edge_weight: Tensor | None
) -> Matrix:
    """The unnormalised matrix: `edge_weight`, (E,) or (E, 1), times any stored weights."""
    entries, weight = adjacency.entries(device), adjacency.weight
    if weight is not None:
        weight = as_literal(weight).to(device, real)
    if edge_weight is not None:
        if isinstance(edge_weight, Tensor) and edge_weight.dim() == 2:
            edge_weight = edge_weight.squeeze(1)
        check_tensor("edge_weight", edge_weight, (adjacency.num_edges,), device=device)
        weight = edge_weight if weight is None else edge_weight * weight
    if weight is None:
        return Matrix(entries.pattern, torch.ones_like(entries.order, dtype=real))
    return Matrix(entries.pattern, entries.take(weight).to(real))


def reweighted(adjacency: Adjacency, matrix: Matrix, factors: Tensor) -> Matrix:
    """`matrix` with each edge's entry times its factor, of (E,) in edge-id order."""
    by_entry = adjacency.entries(factors.device).take(factors.to(matrix.value.dtype))
    return Matrix(matrix.pattern, matrix.value * by_entry)


def in_degrees(adjacency: Adjacency, feat: Tensor) -> Tensor:
    """Each destination's degree as `normalized` counts it, in the dtype of `feat`'s sums."""
    real = native.real_dtype(feat.dtype)
    if adjacency.weight is None:
        degrees = adjacency.entries(feat.device).pattern.rowptr.diff().to(real)
    else:
        matrix = weighted(adjacency, real, feat.device, None)
        sizes = Matrix(matrix.pattern, matrix.value.abs())
        degrees = hop(sizes, matrix.value.new_ones(matrix.cols))
    return with_cut_edges(adjacency, degrees)


def with_cut_edges(adjacency: Adjacency, degrees: Tensor, of_sources: bool = False) -> Tensor:
    """The degrees that the nodes of a part have in the whole graph, given those within it."""
    if adjacency.cut_degrees is None:
        return degrees
    return degrees + as_literal(adjacency.cut_degrees)[int(of_sources)].to(degrees).view_as(degrees)


def _constant(adjacency: Adjacency, norm: str, real: torch.dtype, device: torch.device) -> Matrix:
    pattern = adjacency.entries(device).pattern
    if norm == "in" and not pattern.is_square:
        raise ValueError(f"norm 'in' needs one node set, got {pattern.cols} and {pattern.rows}")
    counts_suffice = adjacency.weight is None and adjacency.cut_degrees is None
    if not counts_suffice or device.type != "cpu" or norm == "looped":
        value = _by_weighted_degrees(adjacency, norm, real, device, None).value
        return Matrix(pattern, value, is_constant=True)
    (of_row, of_column), transpose = _POWERS[norm], pattern.transpose
    if norm == "in" or transpose is None:
        return _by_counts(pattern, real, of_row, of_column, pattern if norm == "in" else None)
    # Each pattern has the other's degrees at hand, which is faster than reordering the values.
    transposed = _by_counts(transpose.pattern, real, of_column, of_row, pattern)
    return _by_counts(pattern, real, of_row, of_column, transpose.pattern).knowing(transposed)


def _by_counts(
    pattern: Pattern, real: torch.dtype, of_row: float, of_column: float, columns: Pattern | None
) -> Matrix:
    """The rows of `columns` have the columns' degrees. Without it, they are counted."""
    value = torch.empty_like(pattern.col, dtype=real)
    native.extension.normalize(
        torch.get_num_threads(),
        dtype=native.DTYPES[real],
        matrix=pattern.fields(),
        row_power=of_row,
        column_power=of_column,
        column_degrees=None if columns is None else columns.rowptr,
        out=value,
    )
    return Matrix(pattern, value, is_constant=True)


def _by_weighted_degrees(
    adjacency: Adjacency,
    norm: str,
    real: torch.dtype,
    device: torch.device,
    edge_weight: Tensor | None,
) -> Matrix:
    """Built from hops, whose sums, unlike a scatter's, come in a fixed order on every device."""
    if norm == "none":
        return weighted(adjacency, real, device, edge_weight)
    # In float64, and dividing by roots rather than multiplying by their inverses, neither a
    # degree nor a step of its derivative can overflow unless the result does.
    matrix = weighted(adjacency, torch.float64, device, edge_weight)
    pattern, weight = matrix.pattern, matrix.value
    # Not abs(), whose slope at 0 would hide a zero weight's effect on the degrees.
    sizes = Matrix(pattern, torch.where(weight < 0, -weight, weight))

    def divisor(power: float, of_sources: bool) -> Tensor:
        if not power:
            return weight.new_ones((pattern.cols if of_sources else pattern.rows, 1))
        by_node = sizes.transposed() if of_sources else sizes
        degree = hop(by_node, weight.new_ones((by_node.cols, 1)))
        degree = with_cut_edges(adjacency, degree, of_sources)
        degree = degree + 1 if norm == "looped" else torch.where(degree == 0, 1, degree)
        return degree if power == 1 else degree.sqrt()

    of_row, of_column = _POWERS[norm]
    divisors = edge_dot(pattern, divisor(of_row, False), divisor(of_column, norm != "in"))
    return Matrix(pattern, (weight / divisors).to(real))
