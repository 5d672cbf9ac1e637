"""Which nodes train, validate and test."""

from __future__ import annotations

import numpy as np

from ..datasets import Dataset, Split
from .task import class_labels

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
    """A random split, or of the file's own splits number `seed` modulo their count."""
    labels = class_labels(dataset)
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
    if shared := sum(sizes) - len(np.unique(np.concatenate(split))):
        raise ValueError(f"split: expected disjoint train, val and test, got {shared} repeats")
    return split
