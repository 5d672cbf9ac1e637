"""The table of predictions, with one row for each node."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from ..datasets import Dataset, Split
from .files import atomic_path
from .objectives import targets_of

Columns = dict[str, Iterable[str]]


def write_predictions(
    path: str | os.PathLike[str], dataset: Dataset, split: Split, logits: Tensor
) -> None:
    """Writes a CSV file with each node's name, prediction, known label and part of the split.

    Example:
        >>> train.write_predictions("predictions.csv", dataset, result.split, result.logits)
    """
    kind, truth, names = targets_of(dataset)
    if kind == "classes":
        known: Columns = {"label": _classes(names, truth)}
    elif kind == "multilabel":
        known = {"label": _lists(names, truth == 1)}
    else:
        known = _amounts("label", truth)
    parts = np.full(dataset.num_nodes, "", dtype=object)
    for name, nodes in split._asdict().items():
        parts[nodes] = name
    write_table(path, dataset, {**predicted_columns(kind, names, logits), **known, "split": parts})


def predicted_columns(kind: str, names: list[Any], logits: Tensor) -> Columns:
    logits = logits.detach().cpu()
    if kind == "regression":
        return _amounts("prediction", logits.numpy())
    if kind == "multilabel":
        shares = zip(names, logits.sigmoid().T, strict=True)
        probabilities = {f"probability_{name}": _shares(column) for name, column in shares}
        return {"prediction": _lists(names, (logits > 0).numpy()), **probabilities}
    probability, predicted = logits.softmax(1).max(1)
    return {"prediction": _classes(names, predicted.numpy()), "probability": _shares(probability)}


def write_table(path: str | os.PathLike[str], dataset: Dataset, columns: Columns) -> None:
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["node", *columns])
        names = dataset.node_names.tolist()
        names = names if dataset.node_names.dtype.kind in "iu" else map(_cell, names)
        writer.writerows(zip(names, *columns.values(), strict=True))


def _classes(names: list[Any], numbers: np.ndarray) -> Iterable[str]:
    return np.array([*map(_cell, names), ""], object)[numbers]  # -1 takes the last


def _lists(names: list[Any], chosen: np.ndarray) -> Iterable[str]:
    texts = np.array(names, dtype=str)
    return (_cell("|".join(texts[row])) for row in chosen)


def _amounts(title: str, values: np.ndarray) -> Columns:
    texts = np.where(np.isnan(values), "", values.astype(str)).T
    titles = [title] if len(texts) == 1 else [f"{title}_{i + 1}" for i in range(len(texts))]
    return dict(zip(titles, texts, strict=True))


def _shares(values: Tensor) -> Iterable[str]:
    return map("{:.4f}".format, values.tolist())


def _cell(value: object) -> str:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    text = str(value)
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not text[1:].isdigit()
    return f"'{text}" if is_formula else text
