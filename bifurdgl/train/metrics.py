"""Scores of a model's outputs (n, C) against the truth.

The truth is either (n,) class numbers or (n, C) floats, with NaN where a value is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot


def accuracy(outputs: Tensor, truth: Tensor) -> float:
    """The share of nodes with the right class, or of a node's several labels that are right."""
    if truth.ndim == 1:
        return int((outputs.argmax(1) == truth).sum()) / len(truth)
    return int(((outputs > 0) == truth).sum()) / int(truth.isfinite().sum())


def auc(outputs: Tensor, truth: Tensor) -> float:
    """The chance that a positive node outranks a negative one, where a tie counts half.

    It is averaged over the classes or labels that have both kinds of node, and is NaN if none has.
    """
    if truth.ndim == 1 and outputs.shape[1] == 2:
        # Probabilities would round confident outputs into ties.
        outputs, truth = outputs.diff(), truth[:, None]
    elif truth.ndim == 1:
        outputs, truth = outputs.double().log_softmax(1), one_hot(truth, outputs.shape[1])
    areas = []
    for scores, labels in zip(outputs.T, truth.T, strict=True):
        positive, negative = scores[labels == 1], scores[labels == 0].sort().values
        if pairs := len(positive) * len(negative):
            below = (torch.searchsorted(negative, positive, right=tie) for tie in (False, True))
            areas.append(sum(int(counts.sum()) for counts in below) / (2 * pairs))
    return sum(areas) / len(areas) if areas else math.nan


def f1(outputs: Tensor, truth: Tensor) -> float:
    """The mean F1 of the classes or labels that occur, or are predicted (macro-F1)."""
    if truth.ndim == 1:
        count = outputs.shape[1]
        outputs, truth = one_hot(outputs.argmax(1), count), one_hot(truth, count)
    predicted, actual = (outputs > 0) & truth.isfinite(), truth == 1
    return float((2.0 * (predicted & actual).sum(0) / (predicted.sum(0) + actual.sum(0))).nanmean())


def _errors(outputs: Tensor, truth: Tensor) -> Tensor:
    """NaN where the truth is unknown. An output of NaN is infinitely wrong."""
    return outputs.double().nan_to_num(math.inf, math.inf, -math.inf) - truth


def mae(outputs: Tensor, truth: Tensor) -> float:
    return float(_errors(outputs, truth).abs().nanmean())


def rmse(outputs: Tensor, truth: Tensor) -> float:
    return float(_errors(outputs, truth).square().nanmean().sqrt())


def r2(outputs: Tensor, truth: Tensor) -> float:
    """The share of a target's variance that is explained, averaged over the targets that vary."""
    guesses = outputs, truth.double().nanmean(0)
    errors, variances = (_errors(guess, truth).square().nansum(0) for guess in guesses)
    return float((1 - errors / variances)[variances > 0].mean())


class Metric(NamedTuple):
    title: str
    score: Callable[[Tensor, Tensor], float]
    number_format: str = ".1%"
    sign: int = 1  # -1 where less is better

    def show(self, value: float) -> str:
        return format(value, self.number_format)


METRICS = {
    "accuracy": Metric("accuracy", accuracy),
    "auc": Metric("AUC", auc),
    "f1": Metric("F1", f1),
    "r2": Metric("R2", r2, ".3f"),
    "mae": Metric("MAE", mae, ".4g", -1),
    "rmse": Metric("RMSE", rmse, ".4g", -1),
}
