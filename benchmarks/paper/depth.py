"""Accuracy against depth: our recipe, the paper's initialisation, a He ReLU GCN and GCNII.

Run number i of every cell uses the same split. Every cell gets a first run, shallow ones first,
before any gets a second.
"""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bifurdgl
from bifurdgl import datasets, train
from bifurdgl.nn.polygnn import Features, InputProjection, dropout
from bifurdgl.train.loop import Progress
from bifurdgl.train.recipe import diffusion, ginibre, relu_gcn

from .tables import Record, Table, accuracy, add_a_run, cell_key, make_parser, markdown

DATASETS = ("cora", "citeseer", "chameleon", "pubmed")
RECIPES = {"ours": diffusion, "ginibre": ginibre, "relu": relu_gcn}
TITLES = {
    "ours": "our diffusion",
    "ginibre": "the paper's initialisation",
    "relu": "ReLU GCN, He",
    "gcnii": "GCNII",
}
GCNII_SETTINGS = {"alpha": 0.2, "lambda": 0.5, "dropout": 0.5, "lr": 0.01, "weight decay": 1e-4}
GCNII_EPOCHS = 500
_BLOCK_LAYERS = 64  # deeper GCNIIs recompute their activations, block by block


class GCNII(nn.Module):
    """Chen et al. 2020, with an initial residual and an identity mapping in each layer."""

    def __init__(self, in_feats: int, num_classes: int, layers: int, hidden: int = 64) -> None:
        super().__init__()
        self.first = InputProjection(in_feats, hidden, GCNII_SETTINGS["dropout"], relu=True)
        settings = GCNII_SETTINGS["alpha"], GCNII_SETTINGS["lambda"]
        self.convs = nn.ModuleList(
            bifurdgl.nn.GCN2Conv(hidden, index + 1, *settings, bias=False, activation=torch.relu)
            for index in range(layers)
        )
        for conv in self.convs:  # DGL's standard normal weights blow up with depth
            nn.init.uniform_(conv.weight1, -(hidden**-0.5), hidden**-0.5)
        self.head = nn.Linear(hidden, num_classes)

    def forward(self, graph: bifurdgl.Adjacency, feat: Features) -> torch.Tensor:
        rate = GCNII_SETTINGS["dropout"] * self.training
        hidden = initial = self.first(graph, feat)

        def block(start: int, hidden: torch.Tensor) -> torch.Tensor:
            for conv in self.convs[start : start + _BLOCK_LAYERS]:
                hidden = conv(graph, dropout(hidden, rate), initial)
            return hidden

        for start in range(0, len(self.convs), _BLOCK_LAYERS):
            if self.training and start + _BLOCK_LAYERS < len(self.convs):
                hidden = checkpoint(block, start, hidden, use_reentrant=False)
            else:
                hidden = block(start, hidden)
        return self.head(dropout(hidden, rate))


@functools.cache
def load_task(
    name: str, scaling: str, data_dir: str | None, device: str
) -> tuple[datasets.Dataset, train.Task]:
    dataset = datasets.load(name, data_dir=data_dir)
    return dataset, train.Task.from_dataset(dataset, scaling, device)


def run_once(
    table: Table, arguments: argparse.Namespace, name: str, layers: int, model: str, seed: int
) -> Record:
    changes = {} if arguments.epochs is None else {"epochs": arguments.epochs}
    recipe = RECIPES[model](layers, **changes) if model in RECIPES else None
    scaling = recipe.scaling if recipe else "auto"
    epochs = recipe.epochs if recipe else changes.get("epochs", GCNII_EPOCHS)

    def job(progress: Progress) -> train.Result:
        dataset, task = load_task(name, scaling, arguments.data_dir, arguments.device)
        split = train.choose_split(dataset, "random", seed)
        if recipe:
            fitted = train.recipe_for(RECIPES[model], task, split, layers=layers, **changes)
            return train.run(fitted, task, split, seed, progress)
        torch.manual_seed(seed)
        network = GCNII(task.features.shape[1], task.num_classes, layers).to(arguments.device)
        rates = {"lr": GCNII_SETTINGS["lr"], "weight_decay": GCNII_SETTINGS["weight decay"]}
        groups = [{"params": list(network.parameters()), **rates}]
        return train.fit(
            network, groups, task, split, epochs=epochs, patience=100, progress=progress
        )

    return table.job(f"{name} {layers} layers {model} run {seed + 1}", epochs, job)


def render(data: Record) -> str:
    depths = sorted({int(key.split("/")[1]) for key in data["cells"]})
    rows = []
    for name in DATASETS:
        for model, title in TITLES.items():
            cells = [data["cells"].get(cell_key(name, layers, model), {}) for layers in depths]
            runs = [cell.get("runs") for cell in cells]
            if any(cell_key(name, layers, model) in data["cells"] for layers in depths):
                shown = [f"{accuracy(r)} ({len(r)})" if r else "not run" for r in runs]
                rows.append([name, title, *shown])
    settings = ", ".join(f"{name} {value}" for name, value in GCNII_SETTINGS.items())
    caption = (
        "Test accuracy in %, mean ± standard deviation, with (runs), on symmetrised graphs and "
        "the same random 60/20/20 splits. Each model has one setting for all data sets; "
        f"GCNII's is {settings}, for at most {GCNII_EPOCHS} epochs."
    )
    return markdown(["data set", "model", *(f"{n} layers" for n in depths)], rows, caption, data)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("depth", __doc__, DATASETS, list(TITLES), runs=5)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 16, 64, 256])
    arguments = parser.parse_args(argv)
    table = Table("depth", arguments, render)
    cells = {
        (name, layers, model): table.cell(name, layers, model).setdefault("runs", [])
        for layers in sorted(arguments.layers)
        for name in arguments.datasets
        for model in arguments.models
    }

    def load(runs: list[Record]) -> float:
        """A cell four times as slow gets half the runs of a budget."""
        return math.sqrt(len(runs) * sum(run["seconds"] for run in runs))

    run = functools.partial(run_once, table, arguments)
    return table.fill(functools.partial(add_a_run, cells, arguments.runs, run, load))


if __name__ == "__main__":
    raise SystemExit(main())
