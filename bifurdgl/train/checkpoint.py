"""A trained model in a file, with what it needs to predict for other nodes and graphs."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from .. import datasets
from ..checks import check_choice
from ..datasets import Dataset
from ..graph import adjacency_of
from ..nn import PolyGNN
from .files import read_contents, write_contents
from .inference import whole_graph_logits
from .objectives import KINDS
from .predictions import predicted_columns, write_table
from .scaling import ScaledFeatures, Scaling
from .task import with_features

FORMAT = "bifurdgl.checkpoint"
VERSION = 2
# By format version, the attributes of Checkpoint that are stored as they are.
_FIELDS = {
    1: ("class_names", "reader", "run"),
    2: ("class_names", "reader", "run", "kind", "feature_names", "feature_means"),
}


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A trained model with what it needs to run again.

    Attributes:
        model: the PolyGNN, in evaluation mode.
        model_arguments: what it was constructed with.
        scaling: what was done to the features.
        class_names: the label of each output column; in a regression, its number from 1.
        reader: the options of `datasets.load` that the graph was read with.
        run: the recipe, seed, best epoch and scores, and whether the features were structural.
        kind: "classes", "multilabel" or "regression".
        feature_names: the node table's column for each feature, if the features came from one.
        feature_means: each feature's mean in training, which fills in a missing value.

    Example:
        >>> checkpoint = train.load_checkpoint("model.pt")
        >>> dataset = checkpoint.load_dataset("new_edges.csv", nodes="new_nodes.csv")
        >>> probabilities = checkpoint.logits(dataset).softmax(1)
    """

    model: nn.Module
    model_arguments: dict[str, Any]
    scaling: Scaling
    class_names: list[Any]
    reader: dict[str, Any]
    run: dict[str, Any]
    kind: str = "classes"
    feature_names: list[str] | None = None
    feature_means: Tensor | None = None

    @property
    def is_structural(self) -> bool:
        """Whether the model's features are made from the graph."""
        return bool(self.run.get("structural_features"))

    def load_dataset(self, source: str | os.PathLike[str], **options: Any) -> Dataset:
        """Reads a graph as the training graph was read, but without labels.

        `options` are those of `datasets.load`, and override the stored ones. If `features` names
        other columns than the model's, they stand for the model's, in order.
        """
        stored, columns = dict(self.reader), list(dict.fromkeys(self.feature_names or ()))
        if columns or self.is_structural:
            stored["features"] = columns
        for_edges = stored.keys() & datasets.EDGE_LIST_OPTIONS
        if for_edges and not datasets.is_edge_list(source, options.get("data_dir")):
            stored = {key: stored[key] for key in stored.keys() - for_edges}
        if options.get("nodes") is None:
            stored = {key: stored[key] for key in stored.keys() - datasets.NODE_TABLE_OPTIONS}
        stored["labels"] = False
        try:
            dataset = datasets.load(source, **(stored | options))
        except datasets.MissingColumnError as error:
            if not columns or "features" in options:
                raise
            needed = f"The model was trained on the columns {_listed(columns)}"
            raise datasets.MissingColumnError(f"{error}. {needed}") from error
        if "features" in options and columns:
            given = list(dict.fromkeys(dataset.feature_names or ()))
            if len(given) != len(columns):
                raise ValueError(
                    f"features: expected {len(columns):,} columns to stand for {_listed(columns)}, "
                    f"got {len(given):,}"
                )
            if set(given) != set(columns):
                renamed = dict(zip(given, columns, strict=True))
                names = tuple(renamed[name] for name in dataset.feature_names or ())
                return replace(dataset, feature_names=names)
        return dataset

    def logits(self, dataset: Dataset) -> Tensor:
        """The model's outputs (N, outputs). In a regression these are the predictions themselves.

        Features are matched by name where both sides have names, and otherwise by position.
        """
        if self.is_structural:
            dataset = with_features(replace(dataset, features=None))
        elif dataset.features is not None:
            dataset = replace(dataset, features=self._matched_features(dataset))
        features = ScaledFeatures(dataset, self.scaling)
        return whole_graph_logits(self.model, adjacency_of(dataset.adjacency), features)

    def _matched_features(self, dataset: Dataset) -> sparse.csr_matrix | np.ndarray:
        features: Any = dataset.features
        if self.feature_names is not None and dataset.feature_names is not None:
            order = _positions(self.feature_names, dataset.feature_names, dataset.name)
        else:
            order = np.arange(features.shape[1])
        if len(order) != (expected := self.model_arguments["in_feats"]):
            raise ValueError(f"{dataset.name}: expected {expected} features, got {len(order)}")
        if dataset.gaps is not None and self.feature_means is not None:
            means = np.zeros(features.shape[1], np.float32)
            means[order] = self.feature_means.numpy()
            features = features.toarray() if sparse.issparse(features) else features.copy()
            features[dataset.gaps] = means[dataset.gaps[1]]
        is_in_order = np.array_equal(order, np.arange(features.shape[1]))
        return features if is_in_order else features[:, order]

    def write_predictions(self, path: str | os.PathLike[str], dataset: Dataset) -> None:
        """Writes a CSV file with each node's name and prediction."""
        logits = self.logits(dataset)
        if failed := int((~logits.isfinite()).any(1).sum()):
            raise ValueError(
                f"{dataset.name}: expected finite predictions, got none for {failed:,} nodes; "
                "their features may be far larger than those of training"
            )
        write_table(path, dataset, predicted_columns(self.kind, self.class_names, logits))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces `path` in one step, so that a failed write leaves the old file whole."""
        contents = {
            "model": self.model_arguments,
            "state_dict": {name: value.cpu() for name, value in self.model.state_dict().items()},
            "scaling": vars(self.scaling),
            **{name: getattr(self, name) for name in _FIELDS[VERSION]},
        }
        write_contents(path, FORMAT, VERSION, **contents)


def _positions(wanted: list[str], present: tuple[str, ...], source: str) -> np.ndarray:
    """Where each wanted feature lies. A column of vectors gives several features of one name."""
    places: dict[str, list[int]] = {}
    for position, name in enumerate(present):
        places.setdefault(name, []).append(position)
    counts = Counter(wanted)
    if missing := [name for name in counts if name not in places]:
        raise ValueError(
            f"{source}: expected the features {_listed(missing)}, on which the model was trained, "
            f"got {_listed(list(places))}"
        )
    for name, count in counts.items():
        if len(places[name]) != count:
            raise ValueError(
                f"{source}: expected {count:,} numbers in the feature {name!r}, "
                f"got {len(places[name]):,}"
            )
    return np.concatenate([places[name] for name in counts])


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(map(repr, names[:20])) + more


def load_checkpoint(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Checkpoint:
    """Reads a file from `bifurdgl train --save`, with `weights_only=True`, so it runs no code.

    Example:
        >>> model = train.load_checkpoint("model.pt").model
    """
    contents = read_contents(path, FORMAT, VERSION, "a checkpoint")
    try:
        with torch.random.fork_rng(devices=[]):
            model = PolyGNN(**contents["model"])
        model.load_state_dict(contents["state_dict"])
        rest = {name: contents[name] for name in _FIELDS[contents["version"]]}
        checkpoint = Checkpoint(model, contents["model"], Scaling(**contents["scaling"]), **rest)
        check_choice("kind", checkpoint.kind, KINDS)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path}: expected a whole checkpoint, got {error!r}") from error
    model.to(device).eval()
    return checkpoint
