"""The reader's command-line options, shared by every program that takes a graph."""

from __future__ import annotations

import argparse
import csv
import os
from typing import Any

from .assemble import DIRECTIONS, LOOPS
from .dataset import Dataset
from .reader import load

SOURCE_HELP = "an npz, Matrix Market or DGL file, an edge list, or a data set's name such as cora"
_COLUMNS = {
    "source": "the edge list's sources",
    "target": "the edge list's targets",
    "weight": "the edge list's weights",
    "id": "the node table's names",
    "label": "the node table's labels",
}


def add_arguments(parser: argparse.ArgumentParser, for_prediction: bool = False) -> None:
    """Adds the options of `load`; the caller adds the argument that names the graph.

    `for_prediction` leaves out those that a trained model has already settled.

    Example:
        >>> parser = argparse.ArgumentParser()
        >>> datasets.add_arguments(parser)
    """
    group = parser.add_argument_group("reading the graph")
    if not for_prediction:
        group.add_argument(
            "--direction",
            choices=DIRECTIONS,
            default="symmetric",
            help="add reverse edges (default), keep them as stored, or turn them round",
        )
        group.add_argument(
            "--loops",
            choices=LOOPS,
            default="one",
            help="one self-loop per node (default), those stored, or none",
        )
        group.add_argument(
            "--no-weights", dest="weights", action="store_false", help="ignore edge weights"
        )
        group.add_argument(
            "--regression", action="store_true", help="take whole-number labels for amounts"
        )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether an edge list has a header (default: decide from its first rows)",
    )
    group.add_argument("--nodes", metavar="FILE", help="a table of node names, features and labels")
    for column, meaning in _COLUMNS.items():
        group.add_argument(
            f"--{column}-column", metavar="COLUMN", help=f"title or number of {meaning}"
        )
    group.add_argument(
        "--features",
        type=lambda text: next(csv.reader([text], skipinitialspace=True), []),
        metavar="A,B",
        help="the columns that stand for the model's features, if they have other titles"
        if for_prediction
        else "the node table's columns of features (default: every numeric one)",
    )
    group.add_argument(
        "--data-dir",
        metavar="FOLDER",
        help="where NAME.npz lies (default: $BIFURDGL_DATA, else ./data)",
    )


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load` that have a value among the options that `add_arguments` added.

    Example:
        >>> datasets.given_options(parser.parse_args(["--nodes", "nodes.csv"]))["nodes"]
        'nodes.csv'
    """
    names = ["direction", "loops", "weights", "header", "nodes", "features", "data_dir"]
    names += ["regression", *(f"{column}_column" for column in _COLUMNS)]
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def load_from_arguments(source: str | os.PathLike[str], arguments: argparse.Namespace) -> Dataset:
    """Reads a graph with the options that `add_arguments` added.

    Example:
        >>> dataset = datasets.load_from_arguments("edges.csv", parser.parse_args(["--header"]))
    """
    return load(source, **given_options(arguments))
