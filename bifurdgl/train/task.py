"""A data set as tensors on a device, prepared once for any number of runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..datasets import Dataset
from ..graph import Adjacency
from ..nn.polygnn import SparseFeatures
from ..ops.normalize import prepare
from .structure import structural_features

SCALINGS = ("auto", "rows", "columns", "none")
_MANY_CLASSES = 20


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
        """A data set without features gets them from the structure of its graph."""
        num_classes = _count_classes(dataset)
        dataset = with_features(dataset)
        fitted, device = Scaling.fit(dataset, scaling), torch.device(device)
        labels = torch.as_tensor(dataset.labels, device=device)
        features = fitted.apply(dataset, device)
        graph = prepare(dataset.adjacency, device=device)
        return cls(graph, features, labels, num_classes, fitted)


def with_features(dataset: Dataset) -> Dataset:
    if dataset.features is not None:
        return dataset
    return replace(dataset, features=structural_features(dataset))


def class_labels(dataset: Dataset) -> np.ndarray:
    """Each node's class. Any other kind of target is refused."""
    if dataset.targets is not None:
        count = dataset.targets.shape[1]
        got = "real numbers" if count == 1 else f"{count:,} values for each node"
        raise ValueError(
            f"{dataset.name}: expected one class for each node, got {got}; regression and "
            "multi-label targets cannot be trained, and --label-column names another column"
        )
    if dataset.labels is None:
        raise ValueError(
            f"{dataset.name}: expected labels, got none; give a node table (--nodes), "
            "and name its column of labels with --label-column"
        )
    return dataset.labels


def _count_classes(dataset: Dataset) -> int:
    labelled = int((class_labels(dataset) >= 0).sum())
    names = [] if dataset.class_names is None else dataset.class_names.tolist()
    if len(names) < 2:
        raise ValueError(
            f"{dataset.name}: expected at least two classes, got {names}; "
            "a label of -1 means unlabelled"
        )
    # Gephi's column "Label" holds a caption for each node.
    if len(names) > max(_MANY_CLASSES, 0.9 * labelled):
        raise ValueError(
            f"{dataset.name}: expected classes that nodes share, got {len(names):,} for "
            f"{labelled:,} labelled nodes; --label-column names another column"
        )
    return len(names)


def _features(dataset: Dataset) -> sparse.csr_matrix | np.ndarray:
    if dataset.features is None:
        raise ValueError(
            f"{dataset.name}: expected features, got none; give a node table (--nodes)"
        )
    return dataset.features


def _dense(features: sparse.csr_matrix | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(features if isinstance(features, np.ndarray) else features.toarray())
