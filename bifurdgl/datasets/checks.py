"""Size limits, and checks that run before a file's numbers reach native code."""

from __future__ import annotations

import numpy as np

from .dataset import Contents, DatasetError

MAX_INDEX = 2**31 - 1
MAX_FEATURES = 1_000_000
# A declared size costs memory even when the file holds nothing for it.
MAX_NODES_WITHOUT_EDGES = 10_000_000


def check_size(num_nodes: int, num_edges: int) -> None:
    if num_nodes < 1:
        raise DatasetError(f"expected at least one node, got {num_nodes:,}")
    if num_nodes + num_edges > MAX_INDEX:
        raise DatasetError(
            f"expected at most {MAX_INDEX:,} nodes and edges together, "
            f"got {num_nodes:,} nodes and {num_edges:,} edges"
        )
    if num_nodes > 2 * num_edges + MAX_NODES_WITHOUT_EDGES:
        raise DatasetError(
            f"declares {num_nodes:,} nodes for {num_edges:,} edges; "
            f"at most {MAX_NODES_WITHOUT_EDGES:,} nodes may lack an edge"
        )


def check_indices(name: str, indices: np.ndarray, bound: int) -> None:
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise DatasetError(
            f"{name}: expected a vector of integers, got {indices.dtype} of shape {indices.shape}"
        )
    for extreme in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= int(extreme) < bound:
            raise DatasetError(f"{name}: expected values from 0 to {bound - 1:,}, got {extreme}")


def check_real(name: str, values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise DatasetError(f"{name}: expected real numbers, got {values.dtype}")


def finite_float32(name: str, values: np.ndarray) -> np.ndarray:
    check_real(name, values)
    with np.errstate(over="ignore"):
        converted = values.astype(np.float32)
    finite = np.isfinite(converted)
    if not finite.all():
        raise DatasetError(f"{name}: expected finite float32 numbers, got {values[~finite][0]}")
    return converted


def check_contents(contents: Contents) -> None:
    """Every array has one entry for each node or edge, and every edge joins two of the nodes."""
    nodes, edges = contents.num_nodes, contents.sources.size
    check_size(nodes, edges)
    check_indices("edge sources", contents.sources, nodes)
    check_indices("edge targets", contents.targets, nodes)
    masks = [mask for masks in contents.masks.values() for mask in masks]
    for name, array, rows, dimensions in (
        ("edge weights", contents.weights, edges, [1]),
        ("node names", contents.node_names, nodes, [1]),
        ("features", contents.features, nodes, [2]),
        ("labels", contents.labels, nodes, [1, 2]),
        *(("split masks", mask, nodes, [1, 2]) for mask in masks),
    ):
        if array is None:
            continue
        shape = array.shape
        has_usable_width = all(1 <= size <= MAX_FEATURES for size in shape[1:])
        if len(shape) not in dimensions or shape[0] != rows or not has_usable_width:
            shapes = {1: f"({rows},)", 2: f"({rows}, 1 to {MAX_FEATURES:,})"}
            expected = " or ".join(shapes[count] for count in dimensions)
            raise DatasetError(f"{name}: expected shape {expected}, got {shape}")
