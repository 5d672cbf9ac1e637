"""The files that `bifurdgl train` writes."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field

import numpy as np
import torch

from .. import datasets, train
from ..train.objectives import targets_of
from .train_summary import Record, has_failed

OPTIONS = ("save", "predictions")


@dataclass
class Outputs:
    """Writes the files of the best run so far. One that cannot be written spares the other."""

    arguments: argparse.Namespace
    dataset: datasets.Dataset
    written: set[str]
    errors: dict[str, str] = field(default_factory=dict)
    unwritten: set[str] = field(default_factory=set)  # though there was something to write

    def write(
        self, result: train.Result, recipe: train.Recipe, task: train.Task, record: Record
    ) -> None:
        diverged, untrained = result.ending == "diverged", result.best_epoch == 0
        for option in OPTIONS:
            if (path := getattr(self.arguments, option)) is None:
                continue
            is_older = path.exists() and option not in self.written
            if has_failed(record) and (is_older or (diverged and untrained)):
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
                self.written.add(option)

    def _checkpoint(
        self, result: train.Result, recipe: train.Recipe, task: train.Task, record: Record
    ) -> train.Checkpoint:
        features, names = self.dataset.features, self.dataset.feature_names
        reader = datasets.given_options(self.arguments)
        # These name the training data, and not how a graph is read.
        for option in ("nodes", "data_dir", "label_column", "regression"):
            reader.pop(option, None)
        means = None if features is None else np.ravel(features.mean(0, dtype=np.float64))
        run = {key: record[key] for key in record if key not in ("recipe_name", "race")}
        run |= {"split": self.arguments.split, "metric": result.metric}
        return train.Checkpoint(
            model=result.model,
            model_arguments=recipe.model_arguments(task),
            scaling=task.scaling,
            class_names=targets_of(self.dataset)[2],
            reader=reader,
            run=run | {"structural_features": features is None},
            kind=task.kind,
            feature_names=None if names is None else list(names),
            feature_means=None if means is None else torch.from_numpy(means).float(),
        )
