"""What the reader returns, and what each file format hands to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse


class DatasetError(ValueError):
    """A graph or node table that cannot be read, with the cause.

    Example:
        >>> datasets.load("edges.csv", weight_column="price")
        DatasetError: edges.csv: --weight-column: expected the title or number of one column, ...
    """


class MissingColumnError(DatasetError):
    """The node table lacks a column that `features` names.

    Example:
        >>> datasets.load("edges.csv", nodes="nodes.csv", features=["height"])
        MissingColumnError: nodes.csv: --features: expected the title or number of one column, ...
    """


class Split(NamedTuple):
    """Three disjoint arrays of node indices.

    Example:
        >>> train_nodes, val_nodes, test_nodes = datasets.minesweeper().splits["file"][0]
    """

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """A graph of N nodes, with whatever its file says about them.

    Attributes:
        name: the file's stem, or the data set's name.
        adjacency: (N, N) CSR, float32; row = source, column = target.
        features: (N, F) float32, CSR when mostly zero and an array otherwise; or None.
            A `numpy.memmap`, from `load(..., mapped=True)`, has the dtype of the file.
        labels: (N,) int64 positions in `class_names`, -1 where unlabelled; or None.
        class_names: (C,) the labels as the file spells them; or None.
        splits: the file's own splits under "file", and Geom-GCN's under "geom".
        node_names: (N,) the nodes as the file spells them.
        notes: what was read, added and dropped, a phrase each.
        targets: (N, T) float32, NaN where unknown, if the file has real numbers or several labels
            for each node in place of one class; `labels` is then None.
        label_names: (T,) the name of each column of `targets`, if these are labels and not amounts.
        feature_names: for each feature, the title of the node table's column that it came from, or
            that column's number if it has no title of its own; None for any other source.
        gaps: the rows and the columns of the features that were missing, and filled in; or None.

    Example:
        >>> dataset = datasets.load("edges.csv", nodes="nodes.csv")
        >>> graph = dgl.from_scipy(dataset.adjacency, eweight_name="weight")
    """

    name: str
    adjacency: sparse.csr_matrix
    features: sparse.csr_matrix | np.ndarray | None
    labels: np.ndarray | None
    class_names: np.ndarray | None
    splits: Mapping[str, Sequence[Split]]
    node_names: np.ndarray
    notes: tuple[str, ...]
    targets: np.ndarray | None = None
    label_names: np.ndarray | None = None
    feature_names: tuple[str, ...] | None = None
    gaps: tuple[np.ndarray, ...] | None = None

    @property
    def num_nodes(self) -> int:
        return int(self.adjacency.shape[0])

    @property
    def num_edges(self) -> int:
        """Directed edges, loops included."""
        return int(self.adjacency.nnz)

    @property
    def statement(self) -> str:
        """One line that says what was read."""
        sizes = [f"{self.num_nodes:,} nodes", f"{self.num_edges:,} directed edges"]
        if self.features is not None:
            sizes.append(f"{self.features.shape[1]:,} features")
        if self.class_names is not None:
            sizes.append(f"{len(self.class_names):,} classes")
        return f"{self.name}: {', '.join(sizes)} ({'; '.join(self.notes)})"


@dataclass(eq=False)
class Contents:
    """A file as stored, unchecked. Labels may be numbers or text; masks are (N,) or (N, splits)."""

    num_nodes: int
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None
    features: sparse.csr_matrix | np.ndarray | None = None
    labels: np.ndarray | None = None
    class_names: np.ndarray | None = None
    masks: dict[str, list[np.ndarray]] = field(default_factory=dict)
    node_names: np.ndarray | None = None
    feature_names: tuple[str, ...] | None = None
    notes: list[str] = field(default_factory=list)
