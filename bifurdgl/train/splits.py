"""Which nodes train, validate and test."""

from __future__ import annotations

import numpy as np

from ..datasets import Dataset, Split
from .objectives import targets_of

SPLITS = ("random", "file", "geom")


def random_split(labels: np.ndarray, seed: int) -> Split:
    """60/20/20 of the labelled nodes, with each class divided in those proportions."""
    random = np.random.default_rng(seed)
    nodes = random.permutation(np.flatnonzero(labels >= 0))
    nodes = nodes[np.argsort(labels[nodes], kind="stable")]
    # Dealing in turn divides every class evenly, and rounds only once.
    part = np.array([0, 1, 0, 2, 0])[(np.arange(len(nodes)) + random.integers(5)) % 5]
    return Split(*(np.sort(nodes[part == index]) for index in range(3)))


def choose_split(dataset: Dataset, kind: str, seed: int) -> Split:
    """Divides the labelled nodes into those that train, validate and test.

    "random" draws 60/20/20 from `seed`. "file" and "geom" take a split that the file holds. If it
    holds several, seed 0 takes the first, seed 1 the second, and so on round again.

    Example:
        >>> train_nodes, val_nodes, test_nodes = train.choose_split(dataset, "random", seed=0)
    """
    labels = targets_of(dataset)[1]
    if labels.ndim == 2:
        labels = np.where(np.isnan(labels).all(1), -1, 0)
    if kind == "random":
        split = random_split(labels, seed)
    elif stored := dataset.splits.get(kind):
        split = Split(*(nodes[labels[nodes] >= 0] for nodes in stored[seed % len(stored)]))
    else:
        choices = ["random", *dataset.splits]
        raise ValueError(f"split: expected one of {choices} for {dataset.name}, got {kind!r}")
    sizes = [len(nodes) for nodes in split]
    if 0 in sizes:
        raise ValueError(f"split: expected labelled nodes in train, val and test, got {sizes}")
    if shared := sum(sizes) - np.count_nonzero(np.bincount(np.concatenate(split))):
        raise ValueError(f"split: expected disjoint train, val and test, got {shared} repeats")
    return split
