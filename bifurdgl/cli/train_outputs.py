"""The files that `bifurdgl train` writes."""

from __future__ import annotations

import argparse
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from .. import datasets, train
from ..train.metrics import METRICS
from ..train.objectives import targets_of

OPTIONS = ("save", "predictions")


@dataclass
class Outputs:
    """Writes the files of the best run so far. One that cannot be written spares the other."""

    arguments: argparse.Namespace
    dataset: datasets.Dataset
    task: train.Task
    recipe: train.Recipe
    errors: dict[str, str] = field(default_factory=dict)
    _best: tuple[bool, float] | tuple[()] = ()
    _written: set[str] = field(default_factory=set)

    def offer(self, result: train.Result, record: dict[str, Any]) -> None:
        diverged, untrained = result.ending == "diverged", result.best_epoch == 0
        failed = diverged or (untrained and self.recipe.epochs > 0)
        if (rank := (not failed, METRICS[result.metric].sign * result.val_score)) <= self._best:
            return
        self._best = rank
        for option in OPTIONS:
            if (path := getattr(self.arguments, option)) is None:
                continue
            is_older = path.exists() and option not in self._written
            if failed and (is_older or (diverged and untrained)):
                cause = "diverged" if diverged else "never beat the untrained model"
                self.errors[option] = f"--{option}: {path} was left alone, as training {cause}"
                continue
            self.errors[option] = f"--{option}: writing {path} was cut short"
            try:
                if option == "save":
                    self._checkpoint(result, record).save(path)
                else:
                    train.write_predictions(path, self.dataset, result.split, result.logits)
            except OSError as error:
                self.errors[option] = f"--{option}: cannot write {path}: {error.strerror}"
            else:
                del self.errors[option]
                self._written.add(option)

    def _checkpoint(self, result: train.Result, record: dict[str, Any]) -> train.Checkpoint:
        features, names = self.dataset.features, self.dataset.feature_names
        reader = datasets.given_options(self.arguments)
        # These name the training data, and not how a graph is read.
        for option in ("nodes", "data_dir", "label_column", "regression"):
            reader.pop(option, None)
        means = None if features is None else np.ravel(features.mean(0, dtype=np.float64))
        settings = {"split": self.arguments.split, "recipe": asdict(self.recipe)}
        settings |= {"metric": result.metric, "structural_features": features is None}
        return train.Checkpoint(
            model=result.model,
            model_arguments=self.recipe.model_arguments(self.task),
            scaling=self.task.scaling,
            class_names=targets_of(self.dataset)[2],
            reader=reader,
            run=record | settings,
            kind=self.task.kind,
            feature_names=None if names is None else list(names),
            feature_means=None if means is None else torch.from_numpy(means).float(),
        )
