"""A data set as tensors on a device, prepared once for any number of runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..datasets import Dataset
from ..graph import Adjacency
from ..nn.polygnn import SparseFeatures
from ..ops.normalize import prepare

SCALINGS = ("auto", "rows", "columns", "none")


@dataclass(frozen=True, eq=False)
class Scaling:
    """How features are scaled: "rows" to length 1, "columns" as (x - shift) * scale, or "none"."""

    kind: str
    shift: torch.Tensor | None = None
    scale: torch.Tensor | None = None

    @classmethod
    def fit(cls, dataset: Dataset, kind: str) -> Scaling:
        """With "auto", sparse features are taken for word counts, and dense ones for measures."""
        features = _features(dataset)
        if kind not in SCALINGS:
            raise ValueError(f"scaling: expected one of {SCALINGS}, got {kind!r}")
        if kind == "auto":
            kind = "rows" if sparse.issparse(features) else "columns"
        if kind != "columns":
            return cls(kind)
        spread, mean = torch.std_mean(_dense(features).double(), dim=0, correction=0)
        # Rows then have length 1 on average, as with "rows".
        scale = torch.where(spread > 0, spread, 1).reciprocal() / features.shape[1] ** 0.5
        return cls(kind, mean, scale)

    def apply(self, dataset: Dataset, device: torch.device) -> torch.Tensor | SparseFeatures:
        features = _features(dataset)
        if self.shift is not None and self.scale is not None:
            return ((_dense(features) - self.shift) * self.scale).float().to(device)
        if self.kind == "rows":
            wide: Any = features.astype(np.float64)
            squares = wide.power(2) if sparse.issparse(wide) else wide**2
            lengths = np.sqrt(np.asarray(squares.sum(axis=1)).reshape(-1))
            features = (sparse.diags(1 / np.where(lengths > 0, lengths, 1)) @ wide).astype("f")
        if sparse.issparse(features):
            return SparseFeatures(features)
        return _dense(features).to(device)


@dataclass(frozen=True, eq=False)
class Task:
    """Node classification on one graph; `labels` is (N,), with -1 where unknown."""

    graph: Adjacency
    features: torch.Tensor | SparseFeatures
    labels: torch.Tensor
    num_classes: int
    scaling: Scaling

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, scaling: str = "auto", device: torch.device | str = "cpu"
    ) -> Task:
        fitted, device = Scaling.fit(dataset, scaling), torch.device(device)
        if dataset.class_names is None or len(dataset.class_names) < 2:
            raise ValueError(
                f"{dataset.name}: expected at least two classes, got {dataset.class_names}"
            )
        labels = torch.as_tensor(dataset.labels, device=device)
        features = fitted.apply(dataset, device)
        graph = prepare(dataset.adjacency, device=device)
        return cls(graph, features, labels, len(dataset.class_names), fitted)


def _features(dataset: Dataset) -> sparse.csr_matrix | np.ndarray:
    if dataset.features is None:
        raise ValueError(
            f"{dataset.name}: expected features, got none; give a node table (--nodes)"
        )
    return dataset.features


def _dense(features: sparse.csr_matrix | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(features if isinstance(features, np.ndarray) else features.toarray())
