"""Features for a graph that has none, made from its edges."""

from __future__ import annotations

import hashlib

import numpy as np
from scipy import sparse

from ..datasets import Dataset

_SIGNALS = 32
_STEPS = (2, 8, 32)
STRUCTURAL_FEATURES = 4 + _SIGNALS * len(_STEPS)


def structural_features(dataset: Dataset) -> np.ndarray:
    """(N, 100) standardised features: four of degree, and 96 of position in the graph.

    A position is a random signal after a few steps of a lazy random walk, so that nodes of one
    community get similar values. Each node's signal is a hash of its name, which makes the result
    independent of the order of the nodes.
    """
    adjacency = dataset.adjacency.astype(np.float64)
    degrees = np.log1p(np.column_stack([adjacency.sum(0).A1, adjacency.sum(1).A1]))
    linked = adjacency + adjacency.T
    totals = linked.sum(1).A1
    mean = (sparse.diags(1 / np.where(totals > 0, totals, 1)) @ linked).astype(np.float32)
    digests = b"".join(
        hashlib.shake_128(str(name).encode()).digest(_SIGNALS) for name in dataset.node_names
    )
    signals = np.frombuffer(digests, np.int8).reshape(-1, _SIGNALS).astype(np.float32)
    blocks = [degrees, mean @ degrees]
    for step in range(1, max(_STEPS) + 1):
        signals = (signals + mean @ signals) / 2
        if step in _STEPS:
            blocks.append(signals)
    features = np.hstack(blocks, dtype=np.float32)
    spread = features.std(0, np.float64)
    # A column that differs only by rounding is constant, and must not be blown up.
    is_varied = spread > 1e-4 * np.abs(features).max(0)
    features -= features.mean(0, np.float64)
    features /= np.where(is_varied, spread, np.inf)
    return features
