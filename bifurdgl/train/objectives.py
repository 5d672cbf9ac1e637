"""The three kinds of target: one class, several labels, or real numbers for each node."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from ..datasets import Dataset

# By kind of target, the metrics that can score it.
KINDS = {
    "classes": ("accuracy", "auc", "f1"),
    "multilabel": ("auc", "f1", "accuracy"),
    "regression": ("r2", "rmse", "mae"),
}
_MANY_CLASSES = 20


def targets_of(dataset: Dataset) -> tuple[str, np.ndarray, list]:
    """The kind of target, each node's, and a name for each of the model's outputs."""
    if dataset.targets is not None and dataset.label_names is not None:
        return "multilabel", dataset.targets, dataset.label_names.tolist()
    if dataset.targets is not None:
        return "regression", dataset.targets, list(range(1, dataset.targets.shape[1] + 1))
    if dataset.labels is None or dataset.class_names is None:
        raise ValueError(
            f"{dataset.name}: expected labels, got none; give a node table (--nodes), "
            "and name its column of labels with --label-column"
        )
    return "classes", dataset.labels, dataset.class_names.tolist()


def check_classes(name: str, labels: np.ndarray, class_names: list) -> None:
    if len(class_names) < 2:
        raise ValueError(
            f"{name}: expected at least two classes, got {class_names}; "
            "a label of -1 means unlabelled"
        )
    # Gephi's column "Label" holds a caption for each node.
    if len(class_names) > max(_MANY_CLASSES, 0.9 * (labelled := int((labels >= 0).sum()))):
        raise ValueError(
            f"{name}: expected classes that nodes share, got {len(class_names):,} for "
            f"{labelled:,} labelled nodes; --label-column names another column, and "
            "--regression takes whole numbers for amounts"
        )


def may_be_amounts(dataset: Dataset) -> bool:
    """Whether the classes are so many whole numbers that they look like ages or counts."""
    names = dataset.class_names
    return names is not None and names.dtype.kind in "iu" and len(names) > _MANY_CLASSES


def mean_and_spread(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column's known values; 0 and 1 where there are too few."""
    mean = targets.double().nanmean(0).nan_to_num()
    spread = (targets - mean).square().nanmean(0).sqrt()
    return mean.float(), torch.where(spread > 0, spread, 1).float()


def loss_against(kind: str, truth: Tensor) -> Callable[[Tensor, Tensor | slice], Tensor]:
    """A function that takes the outputs for some rows of `truth` to their share of the mean loss.

    It reads nothing on the host, so a CUDA graph can replay it.
    """
    if kind == "classes":
        return lambda outputs, rows: (
            cross_entropy(outputs, truth[rows], reduction="sum") / len(truth)
        )
    weights, filled = truth.isfinite() / truth.isfinite().sum(), truth.nan_to_num()
    if kind == "multilabel":
        return lambda outputs, rows: binary_cross_entropy_with_logits(
            outputs, filled[rows], weights[rows], reduction="sum"
        )
    scales = weights.sqrt() / mean_and_spread(truth)[1]
    return lambda outputs, rows: ((outputs - filled[rows]) * scales[rows]).square().sum()


def constant_guess(kind: str, truth: Tensor, outputs: int) -> Tensor:
    """The (outputs,) values that suit the nodes of `truth` best if every node gets the same."""
    if kind == "classes":
        return torch.bincount(truth, minlength=outputs) / len(truth)
    mean = mean_and_spread(truth)[0]
    return mean.logit(1e-6) if kind == "multilabel" else mean
