"""Users' graphs, and the sparse matrices that are made of them."""

from .adjacency import Adjacency, Edges
from .matrix import Matrix, Pattern
from .reader import Graph, adjacency_of, is_dgl_graph, read_edges

__all__ = [
    "Adjacency",
    "Edges",
    "Graph",
    "Matrix",
    "Pattern",
    "adjacency_of",
    "is_dgl_graph",
    "read_edges",
]
