"""What training writes: checkpoints and per-node predictions."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..datasets import Dataset, Split
from ..nn import PolyGNN
from .task import Scaling, with_features

FORMAT = "bifurdgl.checkpoint"
VERSION = 1


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` once it is whole and on disk."""
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A trained model with what it needs to run again.

    Attributes:
        model: the PolyGNN, in evaluation mode.
        model_arguments: what it was constructed with.
        scaling: what was done to the features.
        class_names: the label of each output column.
        reader: the `direction`, `loops` and `weights` that the graph was loaded with, and the
            options that chose the columns of its edges, names and features.
        run: the recipe, seed, best epoch and accuracies, and whether the features were structural.
    """

    model: nn.Module
    model_arguments: dict[str, Any]
    scaling: Scaling
    class_names: list[Any]
    reader: dict[str, Any]
    run: dict[str, Any]

    @torch.no_grad()
    def logits(self, dataset: Dataset) -> torch.Tensor:
        """(N, classes) for a data set with the same feature columns."""
        if self.run.get("structural_features"):
            dataset = with_features(replace(dataset, features=None))
        expected = self.model_arguments["in_feats"]
        if dataset.features is not None and dataset.features.shape[1] != expected:
            raise ValueError(
                f"dataset: expected {expected} features, got {dataset.features.shape[1]}"
            )
        features = self.scaling.apply(dataset, next(self.model.parameters()).device)
        return self.model.eval()(dataset.adjacency, features)

    def save(self, path: str | os.PathLike[str]) -> None:
        contents = {
            "format": FORMAT,
            "version": VERSION,
            "model": self.model_arguments,
            "state_dict": {name: value.cpu() for name, value in self.model.state_dict().items()},
            "scaling": vars(self.scaling),
            "class_names": self.class_names,
            "reader": self.reader,
            "run": self.run,
        }
        # Torch hides the cause of a failed write behind a message of its own.
        buffer = io.BytesIO()
        torch.save(contents, buffer)
        with atomic_path(path) as scratch:
            scratch.write_bytes(buffer.getbuffer())


def load_checkpoint(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Checkpoint:
    """Reads a file from `bifurdgl train --save`, with `weights_only=True`."""
    with open(path, "rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(
                f"{path}: expected a checkpoint, got a damaged or other file"
            ) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path}: expected a checkpoint from `bifurdgl train`, got another file")
    if contents.get("version") != VERSION:
        raise ValueError(
            f"{path}: expected format version {VERSION}, got {contents.get('version')}"
        )
    with torch.random.fork_rng(devices=[]):
        model = PolyGNN(**contents["model"])
    model.load_state_dict(contents["state_dict"])
    rest = (contents[key] for key in ("class_names", "reader", "run"))
    scaling = Scaling(**contents["scaling"])
    return Checkpoint(model.to(device).eval(), contents["model"], scaling, *rest)


def write_predictions(
    path: str | os.PathLike[str], dataset: Dataset, split: Split, logits: torch.Tensor
) -> None:
    """A CSV with each node's name, predicted class, its probability, known label and split."""
    if dataset.class_names is None or dataset.labels is None:
        raise ValueError(f"{dataset.name}: expected labels, got none")
    probability, predicted = logits.softmax(1).cpu().max(1)
    classes = np.array([*map(_cell, dataset.class_names), ""])  # label -1 takes the last
    parts = np.full(dataset.num_nodes, "", dtype=object)
    for name, nodes in split._asdict().items():
        parts[nodes] = name
    columns = {
        "node": map(_cell, dataset.node_names),
        "prediction": classes[predicted.numpy()],
        "probability": (f"{value:.4f}" for value in probability.tolist()),
        "label": classes[dataset.labels],
        "split": parts,
    }
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


def _cell(value: object) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    text = str(value)
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not text[1:].isdigit()
    return f"'{text}" if is_formula else text
