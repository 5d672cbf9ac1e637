"""Scales features a block of rows at a time, so that they need never be in memory at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse

from ..datasets import Dataset
from ..nn.polygnn import BlockFeatures, Features, SparseFeatures

SCALINGS = ("auto", "rows", "columns", "standard", "none")
# Sparse features with more columns are taken for word counts, which standardising would make dense.
_MANY_COLUMNS = 256
_BLOCK_VALUES = 1 << 22
Stored: TypeAlias = sparse.csr_matrix | np.ndarray


@dataclass(frozen=True, eq=False)
class Scaling:
    """How features are scaled: "rows" to length 1, "none", or else as (x - shift) * scale."""

    kind: str
    shift: torch.Tensor | None = None
    scale: torch.Tensor | None = None

    @classmethod
    def fit(cls, dataset: Dataset, kind: str) -> Scaling:
        """With "auto", sparse features are taken for word counts, and dense ones for measures."""
        features = _features(dataset)
        nodes, columns = features.shape
        if kind not in SCALINGS:
            raise ValueError(f"scaling: expected one of {SCALINGS}, got {kind!r}")
        if kind == "auto":
            kind = "rows" if sparse.issparse(features) else "columns"
        if kind == "standard" and _are_words(features):
            kind = "rows"
        if kind in ("rows", "none"):
            return cls(kind)
        blocks = list(_blocks(nodes, columns))
        mean, variance = torch.zeros(2, columns, dtype=torch.float64)
        for rows in blocks:
            mean += _dense(features[rows]).double().sum(0)
        mean = mean / nodes
        for rows in blocks:
            variance += (_dense(features[rows]) - mean).square().sum(0) / nodes
        scale = torch.where(variance > 0, variance, 1).rsqrt()
        if kind == "columns":
            scale /= columns**0.5  # Rows then have length 1 on average.
        return cls(kind, mean, scale)

    def apply(self, features: Stored, device: torch.device) -> torch.Tensor | SparseFeatures:
        if self.shift is not None and self.scale is not None:
            return ((_dense(features) - self.shift) * self.scale).float().to(device)
        if self.kind == "rows":
            wide: Any = features.astype(np.float32).astype(np.float64)
            squares = wide.power(2) if sparse.issparse(wide) else wide**2
            lengths = np.sqrt(np.asarray(squares.sum(axis=1)).reshape(-1))
            features = (sparse.diags(1 / np.where(lengths > 0, lengths, 1)) @ wide).astype("f")
        if sparse.issparse(features):
            return SparseFeatures(features)
        return _dense(features).to(device)


class ScaledFeatures(BlockFeatures):
    """A data set's features, which are read and scaled only as they are asked for."""

    def __init__(self, dataset: Dataset, scaling: Scaling) -> None:
        self._stored, self._scaling = _features(dataset), scaling
        self.shape = self._stored.shape

    def numel(self) -> int:
        return self._stored.size if self._scaling.shift is None else math.prod(self.shape)

    def rows(self, nodes: np.ndarray | slice, device: torch.device) -> Features:
        return self._scaling.apply(self._stored[nodes], device)

    def blocks(self, device: torch.device) -> Iterator[tuple[slice, Features]]:
        blocks = _blocks(self.shape[0], self.numel() // self.shape[0])
        return ((rows, self.rows(rows, device)) for rows in blocks)


def scaled_numbers(features: Stored) -> int:
    """How many numbers the features usually hold once they are scaled."""
    return features.size if _are_words(features) else features.shape[0] * features.shape[1]


def _are_words(features: Stored) -> bool:
    return sparse.issparse(features) and features.shape[1] > _MANY_COLUMNS


def _blocks(nodes: int, columns: int) -> Iterator[slice]:
    # A block's projection counts too, and has some tens of columns.
    length = _BLOCK_VALUES // max(columns, 32) + 1
    return (slice(start, start + length) for start in range(0, nodes, length))


def _features(dataset: Dataset) -> Stored:
    if dataset.features is None:
        raise ValueError(
            f"{dataset.name}: expected features, got none; give a node table (--nodes)"
        )
    return dataset.features


def _dense(features: Stored) -> torch.Tensor:
    array = features if isinstance(features, np.ndarray) else features.toarray()
    # A mapped file is read-only, and may be unaligned or of any dtype.
    return torch.from_numpy(np.require(array, np.float32, ["A", "W", "E"]))
