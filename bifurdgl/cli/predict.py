"""`bifurdgl predict`: applies a trained model to a graph, which needs no labels."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from .. import datasets, train
from .device import parse_device
from .outputs import check_outputs, output_path


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("predict", help="apply a trained model", description=__doc__)
    add = parser.add_argument
    add("model", type=output_path, help="a file from `bifurdgl train --save`")
    add("graph", help=datasets.SOURCE_HELP)
    add(
        "--predictions",
        type=output_path,
        metavar="FILE",
        required=True,
        help="write the prediction for each node, as CSV",
    )
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--json", action="store_true", help="print one JSON object")
    datasets.add_arguments(parser, for_prediction=True)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = parse_device(arguments.device)
    check_outputs(arguments, "predictions")
    checkpoint = train.load_checkpoint(arguments.model, device)
    options = datasets.given_options(arguments)
    dataset = checkpoint.load_dataset(arguments.graph, **options, mapped=True)
    report = sys.stderr if arguments.json else sys.stdout
    print(dataset.statement, file=report, flush=True)
    checkpoint.write_predictions(arguments.predictions, dataset)
    for warning in (warnings := _warnings(checkpoint, dataset)):
        print(f"bifurdgl predict: warning: {warning}", file=sys.stderr)
    print(f"wrote {dataset.num_nodes:,} predictions to {arguments.predictions}", file=report)
    if arguments.json:
        summary = {
            "dataset": dataset.name,
            "nodes": dataset.num_nodes,
            "edges": dataset.num_edges,
            "kind": checkpoint.kind,
            "predictions": str(arguments.predictions),
            "warnings": warnings,
        }
        print(json.dumps(summary))
    return 0


def _warnings(checkpoint: train.Checkpoint, dataset: datasets.Dataset) -> list[str]:
    if checkpoint.is_structural:
        return [
            "this model's features tell where a node lies in the graph that it was trained on, "
            "so its predictions mean little on another graph"
        ]
    if (checkpoint.feature_names is None) != (dataset.feature_names is None):
        side = "model" if checkpoint.feature_names is None else "graph file"
        return [f"the {side} holds no names for its features, so they were matched by position"]
    return []
