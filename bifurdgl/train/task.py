"""A data set as tensors on a device, prepared once for any number of runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from ..checks import check_choice
from ..datasets import Dataset, Split
from ..graph import Adjacency, adjacency_of
from ..nn.polygnn import Features
from ..ops.normalize import prepare
from .metrics import METRICS
from .objectives import KINDS, check_classes, targets_of
from .parts import Parts
from .scaling import ScaledFeatures, Scaling
from .structure import structural_features


@dataclass(frozen=True, eq=False)
class Task:
    """A graph, its features and what is to be predicted for its nodes, as tensors.

    Attributes:
        labels: for classes (N,), with -1 where unknown; else (N, outputs), with NaN where unknown.
        num_classes: the number of outputs that a model needs.
        kind: "classes", "multilabel" or "regression".
        metric: what scores and selects a model; None leaves the choice to `metric_for`.
        parts: if given, training takes one step on each part in turn. The features then stay in
            the data set, and are scaled and moved to the device a part at a time.

    Example:
        >>> task = train.Task.from_dataset(dataset, scaling="standard", metric="f1")
        >>> logits = model(task.graph, task.features)
    """

    graph: Adjacency
    features: Features
    labels: torch.Tensor
    num_classes: int
    scaling: Scaling
    kind: str = "classes"
    metric: str | None = None
    parts: Parts | None = None

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        scaling: str = "auto",
        device: torch.device | str = "cpu",
        metric: str | None = None,
        batch_nodes: int | None = None,
    ) -> Task:
        """A data set without features gets them from the structure of its graph.

        With `batch_nodes`, the graph is cut into `Parts` of about that many nodes.
        """
        kind, targets, names = targets_of(dataset)
        if metric is not None:
            check_choice(f"metric, for {kind},", metric, KINDS[kind])
        if kind == "classes":
            check_classes(dataset.name, targets, names)
        dataset = with_features(dataset)
        fitted, device = Scaling.fit(dataset, scaling), torch.device(device)
        labels = torch.as_tensor(targets, device=device)
        parts = None if batch_nodes is None else Parts(dataset, batch_nodes)
        features = _scaled(dataset, fitted, device, lazily=parts is not None)
        if parts is None:
            graph = prepare(dataset.adjacency, device=device)
        else:
            graph = adjacency_of(dataset.adjacency)  # Validation needs no transpose.
        return cls(graph, features, labels, len(names), fitted, kind, metric, parts)

    def rescaled(self, dataset: Dataset, scaling: str) -> Task:
        """This task with `dataset`'s features scaled in another way. The graph is shared."""
        dataset = with_features(dataset)
        fitted = Scaling.fit(dataset, scaling)
        features = _scaled(dataset, fitted, self.labels.device, lazily=self.parts is not None)
        return replace(self, features=features, scaling=fitted)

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


def _scaled(dataset: Dataset, scaling: Scaling, device: torch.device, lazily: bool) -> Features:
    features = ScaledFeatures(dataset, scaling)
    return features if lazily else features.rows(slice(None), device)
