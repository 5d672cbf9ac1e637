"""A script that turns a Matrix Market or DGL file into an npz archive, with SciPy or DGL.

It imports nothing from bifurdgl, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import numpy as np


def matrix_market_arrays(path: str) -> dict[str, Any]:
    from scipy import io, sparse

    rows, cols, entries, _, field, _ = io.mminfo(path)
    if rows != cols:
        raise ValueError(f"expected a square matrix, got {rows:,} by {cols:,}")
    if entries > 2 * os.path.getsize(path):
        raise ValueError(f"declares {entries:,} entries, more than the file holds")
    matrix = sparse.coo_matrix(io.mmread(path))
    weights = {} if field == "pattern" else {"edge_weights": matrix.data}
    return {"edge_index": np.stack([matrix.row, matrix.col]), "num_nodes": rows, **weights}


def dgl_file_arrays(path: str) -> dict[str, Any]:
    import dgl

    if sys.platform == "linux":
        import resource

        # DGL fills whatever memory a damaged file declares.
        allowed = 4 * 2**30 + 16 * os.path.getsize(path)
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
    graphs, _ = dgl.load_graphs(path)
    if len(graphs) != 1:
        raise ValueError(f"expected one graph, got {len(graphs):,}; save one, or dgl.batch of them")
    if not graphs[0].is_homogeneous:
        raise ValueError("expected one node type and one edge type; save dgl.to_homogeneous(graph)")
    return dgl_arrays(graphs[0].formats(["coo"]))


def dgl_arrays(graph: Any) -> dict[str, Any]:
    arrays = {"edge_index": np.stack(graph.edges(order="eid")), "num_nodes": graph.num_nodes()}
    for prefix, data in (("node_", graph.ndata), ("edge_", graph.edata)):
        for name, value in data.items():
            value = value.float() if "bfloat" in str(value.dtype) else value
            arrays.setdefault(prefix + name.removeprefix(prefix), value.numpy())
    return arrays


if __name__ == "__main__":
    kind, source, destination = sys.argv[1:]
    try:
        read = dgl_file_arrays if kind == "DGL" else matrix_market_arrays
        np.savez(destination, **read(source))
    except Exception as error:  # The last line of output is the cause.
        sys.exit(str(error).partition("\n")[0] or type(error).__name__)
