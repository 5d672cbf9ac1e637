"""Three kinds of deep stack, with one learning rate and with those of `parameter_groups`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from bifurdgl import datasets, train

from .tables import Record, Table, accuracy, add_a_run, make_parser, markdown

_RESIDUAL = {"keep": 1.0, "activation": "relu"}
MODELS: dict[str, dict[str, Any]] = {
    "plain": {"keep": 0.0, "activation": "sin", "filter_start": "share", "neighbour_share": 0.1},
    "residual": _RESIDUAL,
    "batch-norm": _RESIDUAL | {"feature_norm": "batch"},
}
SHARED = {"feature_norm": None, "delta": 0.05, "dropout": 0.0, "lr": 0.01}
RATES: dict[str, dict[str, Any]] = {"one": {"stack_lr": 0.01, "filter_lr": 0.01}, "groups": {}}
EPOCHS = 100


def render(data: Record) -> str:
    rows = [
        [*key.split("/"), accuracy(cell["runs"], "test_score")]
        for key, cell in data["cells"].items()
        if cell["runs"]
    ]
    header = ["data set", "stack", "layers", "rates", "test"]
    return markdown(header, rows, "Accuracy on Cora and AUC on the board, in %.", data)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("rates", __doc__, ("cora", "board"), list(MODELS), runs=1)
    parser.add_argument("--layers", type=int, nargs="+", default=[16, 64, 256])
    arguments = parser.parse_args(argv)
    table = Table("rates", arguments, render)
    keys = itertools.product(arguments.datasets, arguments.models, arguments.layers, RATES)
    cells = {key: table.cell(*key).setdefault("runs", []) for key in keys}

    @functools.cache
    def load(name: str) -> tuple[datasets.Dataset, train.Task]:
        is_generated = name == "board"
        dataset = (
            datasets.minesweeper(52, 52, seed=1)
            if is_generated
            else datasets.load(name, data_dir=arguments.data_dir)
        )
        return dataset, train.Task.from_dataset(dataset, "standard", arguments.device)

    def run_once(name: str, model: str, layers: int, rates: str, seed: int) -> Record:
        changes = SHARED | MODELS[model] | RATES[rates] | {"epochs": arguments.epochs or EPOCHS}
        recipe, (dataset, task) = train.RECIPES["normalised"](layers, **changes), load(name)
        split = train.choose_split(dataset, "random", seed)
        job = functools.partial(train.run, recipe, task, split, seed)
        return table.job(f"{name} {model} {layers} layers, {rates}", recipe.epochs, job)

    return table.fill(functools.partial(add_a_run, cells, arguments.runs, run_once))


if __name__ == "__main__":
    raise SystemExit(main())
