"""A data set as tensors on a device, prepared once for any number of runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ..checks import check_choice
from ..datasets import Dataset, Split
from ..graph import Adjacency
from ..nn.polygnn import SparseFeatures
from ..ops.normalize import prepare
from .metrics import METRICS
from .objectives import KINDS, check_classes, targets_of
from .structure import structural_features

SCALINGS = ("auto", "rows", "columns", "standard", "none")
# Sparse features with more columns are taken for word counts, which standardising would make dense.
_MANY_COLUMNS = 256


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
        if kind not in SCALINGS:
            raise ValueError(f"scaling: expected one of {SCALINGS}, got {kind!r}")
        if kind == "auto":
            kind = "rows" if sparse.issparse(features) else "columns"
        if kind == "standard" and sparse.issparse(features) and features.shape[1] > _MANY_COLUMNS:
            kind = "rows"
        if kind in ("rows", "none"):
            return cls(kind)
        spread, mean = torch.std_mean(_dense(features).double(), dim=0, correction=0)
        scale = torch.where(spread > 0, spread, 1).reciprocal()
        if kind == "columns":
            scale /= features.shape[1] ** 0.5  # Rows then have length 1 on average.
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
    """A graph, its features and what is to be predicted for its nodes, as tensors.

    Attributes:
        labels: for classes (N,), with -1 where unknown; else (N, outputs), with NaN where unknown.
        num_classes: the number of outputs that a model needs.
        kind: "classes", "multilabel" or "regression".
        metric: what scores and selects a model; None leaves the choice to `metric_for`.

    Example:
        >>> task = train.Task.from_dataset(dataset, scaling="standard", metric="f1")
        >>> logits = model(task.graph, task.features)
    """

    graph: Adjacency
    features: torch.Tensor | SparseFeatures
    labels: torch.Tensor
    num_classes: int
    scaling: Scaling
    kind: str = "classes"
    metric: str | None = None

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        scaling: str = "auto",
        device: torch.device | str = "cpu",
        metric: str | None = None,
    ) -> Task:
        """A data set without features gets them from the structure of its graph."""
        kind, targets, names = targets_of(dataset)
        if metric is not None:
            check_choice(f"metric, for {kind},", metric, KINDS[kind])
        if kind == "classes":
            check_classes(dataset.name, targets, names)
        dataset = with_features(dataset)
        fitted, device = Scaling.fit(dataset, scaling), torch.device(device)
        labels = torch.as_tensor(targets, device=device)
        features = fitted.apply(dataset, device)
        graph = prepare(dataset.adjacency, device=device)
        return cls(graph, features, labels, len(names), fitted, kind, metric)

    def rescaled(self, dataset: Dataset, scaling: str) -> Task:
        """This task with `dataset`'s features scaled in another way. The graph is shared."""
        dataset = with_features(dataset)
        fitted = Scaling.fit(dataset, scaling)
        return replace(self, features=fitted.apply(dataset, self.labels.device), scaling=fitted)

    def metric_for(self, *splits: Split) -> str:
        """The task's `metric`, or else the usual one that these splits allow.

        That is AUC for two classes or several labels, accuracy for more, and R² for numbers.
        """
        usual = ("auc",) * (self.kind == "classes" and self.num_classes == 2) + KINDS[self.kind]
        parts = [self.labels[nodes] for split in splits for nodes in (split.val, split.test)]
        for name in usual if self.metric is None else (self.metric,):
            ones = (torch.ones(len(p), self.num_classes, device=p.device) for p in parts)
            if not any(map(math.isnan, map(METRICS[name].score, ones, parts))):
                return name
        raise ValueError(
            f"metric: {name} needs labels that differ among the validation nodes and among the "
            "test nodes, got one label for all; choose another --metric or --split"
        )


def with_features(dataset: Dataset) -> Dataset:
    if dataset.features is not None:
        return dataset
    return replace(dataset, features=structural_features(dataset))


def _features(dataset: Dataset) -> sparse.csr_matrix | np.ndarray:
    if dataset.features is None:
        raise ValueError(
            f"{dataset.name}: expected features, got none; give a node table (--nodes)"
        )
    return dataset.features


def _dense(features: sparse.csr_matrix | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(features if isinstance(features, np.ndarray) else features.toarray())
