"""The file that lets `bifurdgl train --resume` go on, and the checks that it is this command's."""

from __future__ import annotations

import argparse
import zlib
from typing import Any

import numpy as np
from scipy import sparse

from .. import datasets
from ..train import processes
from ..train.journal import Journal
from .outputs import check_outputs

# These may change between the two commands. The files are compared by their contents.
_FREE = {"run", "resume", "json", "quiet", "save", "graph", "nodes", "data_dir"}


def open_journal(arguments: argparse.Namespace) -> Journal:
    if arguments.save is None:
        if arguments.resume:
            raise ValueError("--resume: expected the --save of the interrupted run, got none")
        return Journal(None, False)
    path = arguments.save.with_name(f"{arguments.save.name}.resume")
    if processes.rank() == 0:
        check_outputs(
            argparse.Namespace(**vars(arguments) | {"resume": path}), "predictions", "resume"
        )
    journal = Journal(path, arguments.resume)
    options = {name: value for name, value in vars(arguments).items() if name not in _FREE}
    options["predictions"] = arguments.predictions and arguments.predictions.name
    settings = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    expect(journal, settings | {"the number of processes": processes.count()})
    return journal


def expect(journal: Journal, settings: dict[str, Any]) -> None:
    """Notes `settings`, or refuses them if the interrupted run had others."""
    for name, value in settings.items():
        if (earlier := journal.notes.setdefault(name, value)) != value:
            raise ValueError(
                f"--resume: expected {name} to be {earlier}, as in the interrupted run, got {value}"
            )


def checksum(dataset: datasets.Dataset) -> str:
    splits = (nodes for stored in dataset.splits.values() for each in stored for nodes in each)
    # Features that are made from the structure depend on the nodes' names.
    features = dataset.node_names.astype(str) if dataset.features is None else dataset.features
    total = 0
    for each in (dataset.adjacency, features, dataset.labels, dataset.targets, *splits):
        for array in _arrays(each):
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return f"{total:08x}"


def _arrays(stored: Any) -> list[np.ndarray]:
    if sparse.issparse(stored):
        return [stored.indptr, stored.indices, stored.data]
    return [] if stored is None else [stored]
