"""Seeded graphs that need no file: a contextual block model, and a minesweeper board."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ..checks import check_int, check_number
from . import checks
from .assemble import assemble
from .dataset import Contents, Dataset, Split


def contextual_block_model(
    num_nodes: int = 2708,
    num_edges: int = 5278,
    num_features: int = 1433,
    num_classes: int = 7,
    *,
    homophily: float = 0.8,
    words_per_node: int = 18,
    signal: float = 0.2,
    seed: int = 0,
) -> Dataset:
    """A symmetric graph with one loop per node, and 0/1 features that hint at each node's class.

    Each of `num_edges` draws stays within a class with probability `homophily`. Each of a node's
    words is one of its class's with probability `signal`, and otherwise any word.

    Example:
        >>> dataset = contextual_block_model(200, 800, 50, num_classes=4, homophily=0.2)
    """
    if not 2 <= num_classes <= min(num_nodes, num_features):
        raise ValueError(
            f"num_classes: expected 2 to min(num_nodes, num_features), got {num_classes}"
        )
    random = np.random.default_rng(seed)
    labels = np.arange(num_nodes) % num_classes

    def draw_from(classes: np.ndarray, count: int) -> np.ndarray:
        """Item i of `count`, be it a node or a word, belongs to class i mod num_classes."""
        members = (count - classes + num_classes - 1) // num_classes
        return classes + num_classes * random.integers(members)

    sources = random.integers(num_nodes, size=num_edges)
    shift = random.integers(1, num_classes, num_edges) * (random.random(num_edges) >= homophily)
    targets = draw_from((labels[sources] + shift) % num_classes, num_nodes)

    owners = np.repeat(np.arange(num_nodes), words_per_node)
    words = np.where(
        random.random(len(owners)) < signal,
        draw_from(labels[owners], num_features),
        random.integers(num_features, size=len(owners)),
    )
    features = sparse.csr_matrix((np.ones(len(words)), (owners, words)), (num_nodes, num_features))
    features.data[:] = 1
    contents = Contents(num_nodes, sources, targets, features=features, labels=labels)
    contents.notes.append(f"contextual block model, seed {seed}")
    return assemble("generated", contents)


def minesweeper(
    rows: int = 100, columns: int = 100, *, mines: float = 0.2, hidden: float = 0.5, seed: int = 0
) -> Dataset:
    """A board on which each cell is to be classed as safe or a mine (Platonov et al. 2023).

    Cell (r, c) is node r · `columns` + c, and is joined to the eight cells round it. A share
    `mines` of the cells are mines. A cell's ten features are one-hot: they say that 0 to 8 of its
    neighbours are mines or, for a share `hidden` of the cells, that this count is unknown. The data
    set holds ten 50/25/25 splits under "file".

    Example:
        >>> board = datasets.minesweeper(50, 50)
        >>> picture = board.labels.reshape(50, 50)
    """
    cells = check_int("rows", rows, 1) * check_int("columns", columns, 1)
    checks.check_size(cells, 9 * cells)
    random = np.random.default_rng(seed)
    is_mine, is_hidden = (
        random.permutation(cells) < round(check_number(name, share, 0, 1) * cells)
        for name, share in (("mines", mines), ("hidden", hidden))
    )
    adjacency = _board(rows, columns)
    counts = (adjacency @ is_mine).astype(np.int32) - is_mine
    shown = np.where(is_hidden, 9, counts)
    classes, labels = np.unique(is_mine, return_inverse=True)
    quarters = np.tile((np.arange(cells) % 4).astype(np.uint8), (10, 1))
    return Dataset(
        name="minesweeper",
        adjacency=adjacency,
        features=sparse.identity(10, np.float32, format="csr")[shown],
        labels=labels,
        class_names=np.where(classes, "mine", "safe"),
        splits={"file": _Splits(random.permuted(quarters, axis=1, out=quarters))},
        node_names=np.arange(cells),
        notes=(f"a board of {rows} by {columns} cells, seed {seed}", "one loop per node"),
    )


def _board(rows: int, columns: int) -> sparse.csr_matrix:
    """Joins each cell to itself and its neighbours, without the copies of an edge list."""
    cells = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)
    around = np.lib.stride_tricks.sliding_window_view(np.pad(cells, 1, constant_values=-1), (3, 3))
    is_inside = around >= 0
    indices, offsets = around[is_inside], np.pad(is_inside.sum((2, 3)).cumsum(), (1, 0))
    return sparse.csr_matrix((np.ones(len(indices), np.float32), indices, offsets))


class _Splits(Sequence[Split]):
    """Keeps a byte for each cell of each split, and lists a split's nodes when it is asked for."""

    def __init__(self, quarters: np.ndarray) -> None:
        self._quarters = quarters

    def __len__(self) -> int:
        return len(self._quarters)

    def __getitem__(self, index: Any) -> Any:
        quarters = self._quarters[index]
        if isinstance(index, slice):
            return _Splits(quarters)
        return Split(*map(np.flatnonzero, (quarters % 2 == 0, quarters == 1, quarters == 3)))
