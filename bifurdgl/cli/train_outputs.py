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
    errors: dict[str, str] = field(default_factory=dict)
    best: tuple[bool, float] | tuple[()] = ()
    written: list[str] = field(default_factory=list)
    unwritten: set[str] = field(default_factory=set)  # though there was something to write

    def offer(
        self, result: train.Result, recipe: train.Recipe, task: train.Task, record: dict[str, Any]
    ) -> None:
        diverged, untrained = result.ending == "diverged", result.best_epoch == 0
        failed = diverged or (untrained and recipe.epochs > 0)
        if result.ending == "interrupted" and self.best[:1] == (True,):
            return  # If it is resumed, it may yet end worse than the finished run.
        if (rank := (not failed, METRICS[result.metric].sign * result.val_score)) <= self.best:
            return
        self.best = rank
        for option in OPTIONS:
            if (path := getattr(self.arguments, option)) is None:
                continue
            is_older = path.exists() and option not in self.written
            if failed and (is_older or (diverged and untrained)):
                cause = "diverged" if diverged else "never beat the untrained model"
                self.errors[option] = f"--{option}: {path} was left alone, as training {cause}"
                continue
            self.errors[option] = f"--{option}: writing {path} was cut short"
            self.unwritten.add(option)
            try:
                if option == "save":
                    self._checkpoint(result, recipe, task, record).save(path)
                else:
                    train.write_predictions(path, self.dataset, result.split, result.logits)
            except OSError as error:
                self.errors[option] = f"--{option}: cannot write {path}: {error.strerror}"
            else:
                del self.errors[option]
                self.unwritten.remove(option)
                self.written.append(option)

    def _checkpoint(
        self, result: train.Result, recipe: train.Recipe, task: train.Task, record: dict[str, Any]
    ) -> train.Checkpoint:
        features, names = self.dataset.features, self.dataset.feature_names
        reader = datasets.given_options(self.arguments)
        # These name the training data, and not how a graph is read.
        for option in ("nodes", "data_dir", "label_column", "regression"):
            reader.pop(option, None)
        means = None if features is None else np.ravel(features.mean(0, dtype=np.float64))
        settings = {"split": self.arguments.split, "recipe": asdict(recipe)}
        settings |= {"metric": result.metric, "structural_features": features is None}
        return train.Checkpoint(
            model=result.model,
            model_arguments=recipe.model_arguments(task),
            scaling=task.scaling,
            class_names=targets_of(self.dataset)[2],
            reader=reader,
            run=record | settings,
            kind=task.kind,
            feature_names=None if names is None else list(names),
            feature_means=None if means is None else torch.from_numpy(means).float(),
        )
